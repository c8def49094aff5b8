"""CycleGAN (Zhu et al., 2017): a residual generator, and pix2pix's discriminator on one image."""

from torch import Tensor, nn

from . import pix2pix
from .pix2pix import Norm, initialise, norm_layer


def normalised(conv: nn.Module, norm: Norm) -> list[nn.Module]:
    return [conv, norm_layer(norm, conv.out_channels), nn.ReLU(inplace=True)]


class Residual(nn.Module):
    def __init__(self, width: int, norm: Norm, dropout: bool) -> None:
        super().__init__()
        first, second = (nn.Conv2d(width, width, 3, bias=norm == "instance") for _ in range(2))
        self.conv_block = nn.Sequential(nn.ReflectionPad2d(1), *normalised(first, norm))
        if dropout:
            self.conv_block.append(nn.Dropout(0.5))
        self.conv_block.extend([nn.ReflectionPad2d(1), second, norm_layer(norm, width)])

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv_block(x)


class Generator(nn.Module):
    def __init__(
        self,
        width: int = 64,
        blocks: int = 9,
        norm: Norm = "instance",
        dropout: bool = False,
        in_channels: int = 3,
        out_channels: int = 3,
    ) -> None:
        super().__init__()
        bias = norm == "instance"
        first = nn.Conv2d(in_channels, width, 7, bias=bias)
        layers = [nn.ReflectionPad2d(3), *normalised(first, norm)]
        for narrow in (width, 2 * width):
            layers += normalised(nn.Conv2d(narrow, 2 * narrow, 3, 2, 1, bias=bias), norm)
        layers += [Residual(4 * width, norm, dropout) for _ in range(blocks)]
        for narrow in (2 * width, width):
            up = nn.ConvTranspose2d(2 * narrow, narrow, 3, 2, 1, output_padding=1, bias=bias)
            layers += normalised(up, norm)
        layers += [nn.ReflectionPad2d(3), nn.Conv2d(width, out_channels, 7), nn.Tanh()]
        self.model = nn.Sequential(*layers)
        self.apply(initialise)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)


class Discriminator(pix2pix.Discriminator):
    def __init__(
        self, width: int = 64, stages: int = 3, norm: Norm = "instance", in_channels: int = 3
    ) -> None:
        super().__init__(width, stages, norm, in_channels)
