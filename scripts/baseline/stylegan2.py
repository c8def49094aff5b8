"""StyleGAN2-ADA (Karras et al., 2020) without labels: the networks and the four phases."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from . import stylegan2_augment as augmentation
from .training import Losses, apply_gradients, eager, follow, frozen, random_images

GAIN = math.sqrt(2)
MIXING = 0.9
PATH_WEIGHT = 2.0
PATH_DECAY = 0.01
AVERAGE_DECAY = 0.998


@dataclass(frozen=True)
class Sizes:
    resolution: int
    z_dim: int
    w_dim: int
    mapping_layers: int
    channel_base: int
    channel_max: int
    conv_clamp: float | None
    group: int

    @property
    def sides(self) -> list[int]:
        return [1 << power for power in range(2, self.resolution.bit_length())]

    def width(self, side: int) -> int:
        return min(self.channel_base // side, self.channel_max)


class Draws(NamedTuple):
    latents: Sequence[Tensor]
    cutoff: int
    noise: Sequence[Tensor]


def limited(x: Tensor, clamp: float | None) -> Tensor:
    return x if clamp is None else x.clamp(-clamp, clamp)


def activate(x: Tensor, clamp: float | None = None) -> Tensor:
    return limited(F.leaky_relu(x, 0.2) * GAIN, clamp)


def blur_weight(x: Tensor, gain: float) -> Tensor:
    taps = x.new_tensor([1, 3, 3, 1]) / 8
    return (gain * taps.outer(taps)).repeat(x.shape[1], 1, 1, 1)


def blur(x: Tensor, padding: int, stride: int = 1, gain: float = 1) -> Tensor:
    return F.conv2d(x, blur_weight(x, gain), None, stride, padding, groups=x.shape[1])


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int, rate: float = 1, bias: float = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / rate)
        self.bias = nn.Parameter(torch.full((outputs,), float(bias)))
        self.rate, self.scale = rate, rate / math.sqrt(inputs)

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight.T, beta=self.rate, alpha=self.scale)


class Mapping(nn.ModuleDict):
    def __init__(self, sizes: Sizes) -> None:
        inputs = [sizes.z_dim] + [sizes.w_dim] * (sizes.mapping_layers - 1)
        super().__init__(
            {f"fc{at}": Dense(own, sizes.w_dim, 0.01) for at, own in enumerate(inputs)}
        )

    def forward(self, z: Tensor) -> Tensor:
        x = z * torch.rsqrt(z.square().mean(dim=1, keepdim=True) + 1e-8)
        for layer in self.values():
            x = activate(layer(x))
        return x


class Modulated(nn.Module):
    """Scales the activations, as the reference does in training. A 1x1 kernel makes the image."""

    def __init__(self, sizes: Sizes, inputs: int, outputs: int, kernel: int = 3) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.affine, self.clamp = Dense(sizes.w_dim, inputs, bias=1), sizes.conv_clamp
        if kernel == 3:
            self.noise_strength = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor, w: Tensor, noise: Tensor | None = None) -> Tensor:
        styles = self.affine(w)
        x = x * styles[:, :, None, None]
        if noise is None:
            return limited(F.conv2d(x, self.weight / math.sqrt(x.shape[1]), self.bias), self.clamp)
        if noise.shape[2] > x.shape[2]:
            x = blur(F.conv_transpose2d(x, self.weight.transpose(0, 1), stride=2), 1, gain=4)
        else:
            x = F.conv2d(x, self.weight, padding=1)
        scales = torch.rsqrt(styles.square() @ self.weight.square().sum(dim=(2, 3)).T + 1e-8)
        x = torch.addcmul(noise * self.noise_strength, x, scales[:, :, None, None])
        return activate(x + self.bias[:, None, None], self.clamp)


class Synthesis(nn.ModuleDict):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        for side in sizes.sides:
            width, block = sizes.width(side), nn.ModuleDict()
            if side > 4:
                block["conv0"] = Modulated(sizes, sizes.width(side // 2), width)
            else:
                block.const = nn.Parameter(torch.randn(width, 4, 4))
            block["conv1"] = Modulated(sizes, width, width)
            block["torgb"] = Modulated(sizes, width, 3, 1)
            self[f"b{side}"] = block

    def forward(self, ws: Tensor, noise: Sequence[Tensor]) -> Tensor:
        x, slot = self["b4"].get_parameter("const").expand(len(ws), -1, -1, -1), 0
        details = []
        for block in self.values():
            *layers, to_rgb = block.children()
            for layer in layers:
                x, slot = layer(x, ws[:, slot], noise[slot]), slot + 1
            details.append(to_rgb(x, ws[:, slot]))
        image: Tensor = details[0]
        for detail in details[1:]:
            image = F.conv_transpose2d(image, blur_weight(image, 4), None, 2, 1, groups=3) + detail
        return image


class Conv(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, has_bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs)) if has_bias else None
        self.scale, self.padding = 1 / math.sqrt(inputs * kernel**2), kernel // 2

    def forward(self, x: Tensor, stride: int = 1) -> Tensor:
        padding = self.padding if stride == 1 else 0
        return F.conv2d(x, self.weight * self.scale, self.bias, stride, padding)


class Discriminator(nn.ModuleDict):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        for side in sizes.sides[1:]:
            inputs, outputs = sizes.width(side), sizes.width(side // 2)
            layers = {"conv0": Conv(inputs, inputs, 3), "conv1": Conv(inputs, outputs, 3)}
            self[f"b{side}"] = nn.ModuleDict(layers | {"skip": Conv(inputs, outputs, 1, False)})
        self.at(sizes.resolution)["fromrgb"] = Conv(3, sizes.width(sizes.resolution), 1)
        width = sizes.width(4)
        head = {"conv": Conv(width + 1, width, 3), "fc": Dense(16 * width, width)}
        self["b4"] = nn.ModuleDict(head | {"out": Dense(width, 1)})

    def at(self, side: int) -> nn.ModuleDict:
        return self[f"b{side}"]

    def forward(self, images: Tensor) -> Tensor:
        clamp, size = self.sizes.conv_clamp, min(self.sizes.group, len(images))
        x = activate(self.at(self.sizes.resolution)["fromrgb"](images), clamp)
        for block in map(self.at, reversed(self.sizes.sides[1:])):
            y = activate(block["conv1"](blur(activate(block["conv0"](x), clamp), 2), 2), clamp)
            x = (y + block["skip"](blur(x, 1, stride=2))) / GAIN
        variance = x.unflatten(0, (size, -1)).var(dim=0, correction=0)
        deviation = (variance + 1e-8).sqrt().mean(dim=(1, 2, 3), keepdim=True)
        x = torch.cat([x, deviation.repeat(size, 1, 4, 4)], dim=1)
        x = activate(self.at(4)["fc"](activate(self.at(4)["conv"](x), clamp).flatten(1)))
        return self.at(4)["out"](x)


class Trainer:
    def __init__(
        self, sizes: Sizes, gamma: float, intervals: tuple[int, int], device: torch.device
    ) -> None:
        """`intervals` are those of the path length and of R1."""
        self.sizes, self.gamma, self.intervals, self.device = sizes, gamma, intervals, device
        self.networks: list[nn.Module] = [Mapping(sizes), Synthesis(sizes), Discriminator(sizes)]
        self.mapping, self.synthesis, self.discriminator = (own.to(device) for own in self.networks)
        self.generator = nn.ModuleDict({"mapping": self.mapping, "synthesis": self.synthesis})
        self.average = copy.deepcopy(self.generator).requires_grad_(False)
        self.generator_adam, self.discriminator_adam = (
            torch.optim.Adam(network.parameters(), lr=0.002, betas=(0.0, 0.99))
            for network in (self.generator, self.discriminator)
        )
        self.path_mean, self.steps = torch.zeros((), device=device), 0

    def random_batch(self, size: int) -> Sequence[Tensor]:
        return [random_images(size, 3, self.sizes.resolution, self.sizes.resolution)]

    def draw(self, count: int) -> Draws:
        sides = [side for side in self.sizes.sides for _ in range(2)]
        mixes = torch.rand(()) < MIXING
        return Draws(
            [torch.randn(count, self.sizes.z_dim, device=self.device) for _ in range(2)],
            int(torch.randint(1, len(sides), ())) if mixes else len(sides),
            [torch.randn(count, 1, side, side, device=self.device) for side in sides[1:]],
        )

    def draw_direction(self, images: Tensor) -> Tensor:
        return torch.randn_like(images)

    def draw_augmentation(self, count: int, is_real: bool) -> Sequence[augmentation.Draws]:
        return [augmentation.draw(self.sizes.resolution) for _ in range(count)]

    def fakes(self, count: int) -> tuple[Tensor, Tensor]:
        latents, cutoff, noise = self.draw(count)
        first, second = (self.mapping(z)[:, None] for z in latents)
        rest = 2 * len(self.sizes.sides) - cutoff
        ws = torch.cat([first.expand(-1, cutoff, -1), second.expand(-1, rest, -1)], dim=1)
        return self.synthesis(ws, noise), ws

    def scores(self, images: Tensor, is_real: bool) -> Tensor:
        draws = self.draw_augmentation(len(images), is_real)
        return self.discriminator(augmentation.apply(images, draws))

    def step(self, batch: Sequence[Tensor]) -> Losses:
        (reals,) = batch
        losses = {}
        with frozen(self.discriminator):
            losses["Gmain"] = F.softplus(-self.scores(self.fakes(len(reals))[0], False)).mean()
            losses["Gmain"].backward()
        apply_gradients(self.generator_adam)
        if self.steps % self.intervals[0] == 0:
            losses["Gpl"] = self.backward_of_path_length(max(len(reals) // 2, 1))
            apply_gradients(self.generator_adam)

        with torch.no_grad():
            fakes = self.fakes(len(reals))[0]
        losses["Dmain"] = reals.new_zeros(())
        for images, sign in [(fakes, 1), (reals, -1)]:
            loss = F.softplus(sign * self.scores(images, images is reals)).mean()
            loss.backward()
            losses["Dmain"] += loss.detach()
        apply_gradients(self.discriminator_adam)
        if self.steps % self.intervals[1] == 0:
            losses["Dr1"] = self.backward_of_r1(reals.detach().requires_grad_())
            apply_gradients(self.discriminator_adam)
        follow(self.average, self.generator, AVERAGE_DECAY)
        self.steps += 1
        return {name: loss.detach() for name, loss in losses.items()}

    def backward_of_path_length(self, count: int) -> Tensor:
        with eager():
            images, ws = self.fakes(count)
        along = (images * self.draw_direction(images)).sum() / self.sizes.resolution
        (slopes,) = torch.autograd.grad(along, ws, create_graph=True)
        lengths = slopes.square().sum(dim=2).mean(dim=1).sqrt()
        mean = self.path_mean.lerp(lengths.mean(), PATH_DECAY)
        self.path_mean = mean.detach()
        penalty = self.intervals[0] * PATH_WEIGHT * (lengths - mean).square().mean()
        penalty.backward()
        return penalty

    def backward_of_r1(self, reals: Tensor) -> Tensor:
        with eager():
            scores = self.scores(reals, True)
        (slopes,) = torch.autograd.grad(scores.sum(), reals, create_graph=True)
        penalty = self.intervals[1] * self.gamma / 2 * slopes.square().sum() / len(reals)
        penalty.backward(inputs=list(self.discriminator.parameters()))
        return penalty


def paper256(device: torch.device) -> Trainer:
    """As configs/stylegan2-paper256.toml, at the short intervals of benchmark/cases.py."""
    return Trainer(Sizes(256, 512, 512, 8, 16384, 512, 256.0, 8), 1.0, (2, 4), device)
