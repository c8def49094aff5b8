"""The U-Net that DDPM trains, with the layers of denoising-diffusion-pytorch 2.3.1."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

LEARNED_POSITIONS = 4


class Sinusoids(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.count = width // 2

    def forward(self, times: Tensor) -> Tensor:
        exponents = torch.arange(self.count, device=times.device) / (self.count - 1)
        angles = times[:, None] * 10000**-exponents
        return torch.cat([angles.sin(), angles.cos()], dim=1)


class ChannelNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.g = nn.Parameter(torch.ones(1, width, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1) * (self.g * math.sqrt(x.shape[1]))


class NormalisedConv(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm = ChannelNorm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.proj(x))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, time_width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.SiLU(), nn.Linear(time_width, 2 * outputs))
        self.block1 = NormalisedConv(inputs, outputs)
        self.block2 = NormalisedConv(outputs, outputs)
        self.res_conv = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        gain, shift = self.mlp(time)[:, :, None, None].chunk(2, dim=1)
        hidden = F.silu(self.block1(x) * (1 + gain) + shift)
        return F.silu(self.block2(hidden)) + self.res_conv(x)


class Attention(nn.Module):
    """What the two kinds share. Each adds its result to its input."""

    def __init__(self, width: int, heads: int, head_size: int) -> None:
        super().__init__()
        self.heads, self.head_size = heads, head_size
        self.norm = ChannelNorm(width)
        self.to_qkv = nn.Conv2d(width, 3 * heads * head_size, 1, bias=False)

    def project(self, x: Tensor) -> Sequence[Tensor]:
        """Queries, keys and values, each of [images, heads, features, positions]."""
        projected = self.to_qkv(self.norm(x)).reshape(len(x), 3, self.heads, self.head_size, -1)
        return list(projected.unbind(1))

    def learned(self, images: int) -> Sequence[Tensor]:
        """The keys and the values that come before every image's own."""
        return [part.expand(images, -1, -1, -1) for part in self.mem_kv]


class LinearAttention(Attention):
    def __init__(self, width: int, heads: int, head_size: int) -> None:
        super().__init__(width, heads, head_size)
        self.mem_kv = nn.Parameter(torch.randn(2, heads, head_size, LEARNED_POSITIONS))
        self.to_out = nn.Sequential(nn.Conv2d(heads * head_size, width, 1), ChannelNorm(width))

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.project(x)
        learned_keys, learned_values = self.learned(len(x))
        keys = torch.cat([learned_keys, keys], dim=3).softmax(dim=3)
        values = torch.cat([learned_values, values], dim=3)
        summary = values @ keys.mT / math.sqrt(self.head_size)
        attended = summary @ queries.softmax(dim=2)
        return x + self.to_out(attended.reshape(len(x), -1, *x.shape[2:]))


class FullAttention(Attention):
    def __init__(self, width: int, heads: int, head_size: int) -> None:
        super().__init__(width, heads, head_size)
        self.mem_kv = nn.Parameter(torch.randn(2, heads, LEARNED_POSITIONS, head_size))
        self.to_out = nn.Conv2d(heads * head_size, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = (part.mT for part in self.project(x))
        learned_keys, learned_values = self.learned(len(x))
        # The fused kernels need each position's features to be adjacent.
        attended = F.scaled_dot_product_attention(
            queries.contiguous(),
            torch.cat([learned_keys, keys], dim=2),
            torch.cat([learned_values, values], dim=2),
        )
        return x + self.to_out(attended.mT.reshape(len(x), -1, *x.shape[2:]))


class UNet(nn.Module):
    def __init__(
        self,
        width: int = 64,
        multipliers: Sequence[int] = (1, 2, 4, 8),
        channels: int = 3,
        heads: int = 4,
        head_size: int = 32,
    ) -> None:
        super().__init__()
        time_width = 4 * width
        stages = list(pairwise([width, *(width * multiplier for multiplier in multipliers)]))
        deepest, middle = len(stages) - 1, stages[-1][1]

        def stage(level: int, inputs: int, outputs: int, last: nn.Module) -> nn.Module:
            blocks = [Residual(inputs, outputs, time_width) for _ in range(2)]
            attention = FullAttention if level == deepest else LinearAttention
            return nn.ModuleList([*blocks, attention(outputs, heads, head_size), last])

        self.init_conv = nn.Conv2d(channels, width, 7, padding=3)
        self.time_mlp = nn.Sequential(
            Sinusoids(width),
            nn.Linear(width, time_width),
            nn.GELU(),
            nn.Linear(time_width, time_width),
        )
        self.downs, self.ups = nn.ModuleList(), nn.ModuleList()
        for level, (narrow, wide) in enumerate(stages):
            if level == deepest:
                down = nn.Conv2d(narrow, wide, 3, padding=1)
            else:
                down = nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(4 * narrow, wide, 1))
            up = nn.Conv2d(wide, narrow, 3, padding=1)
            if level > 0:
                up = nn.Sequential(nn.Upsample(scale_factor=2), up)
            self.downs.append(stage(level, narrow, narrow, down))
            self.ups.insert(0, stage(level, wide + narrow, wide, up))
        self.mid_block1 = Residual(middle, middle, time_width)
        self.mid_attn = FullAttention(middle, heads, head_size)
        self.mid_block2 = Residual(middle, middle, time_width)
        self.final_res_block = Residual(2 * width, width, time_width)
        self.final_conv = nn.Conv2d(width, channels, 1)

    def forward(self, x: Tensor, times: Tensor) -> Tensor:
        time = self.time_mlp(times)
        x = self.init_conv(x)
        skips = [x]

        def with_skip(x: Tensor) -> Tensor:
            return torch.cat([x, skips.pop()], dim=1)

        for first, second, attention, down in self.downs:
            skips.append(first(x, time))
            skips.append(attention(second(skips[-1], time)))
            x = down(skips[-1])
        x = self.mid_block2(self.mid_attn(self.mid_block1(x, time)), time)
        for first, second, attention, up in self.ups:
            x = first(with_skip(x), time)
            x = up(attention(second(with_skip(x), time)))
        return self.final_conv(self.final_res_block(with_skip(x), time))
