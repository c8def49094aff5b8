"""ADA's blits, geometry and colour."""

import math
import random
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# As in benchmark/cases.py.
PROBABILITY = 0.5
SYM6 = [
    *(0.015404109327027373, 0.0034907120842174702, -0.11799011114819057, -0.048311742585633),
    *(0.4910559419267466, 0.787641141030194, 0.3379294217276218, -0.07263752278646252),
    *(-0.021060292512300564, 0.04472490177066578, 0.0017677118642428036, -0.007800708325034148),
]

# One image's parameters, under the names of tests/golden.
Draws = Mapping[str, Any]


def draw(side: int) -> Draws:
    def maybe(value: float, probability: float = PROBABILITY) -> float:
        return value if random.random() < probability else 0

    def angle(probability: float = 1 - math.sqrt(1 - PROBABILITY)) -> float:
        return maybe(random.uniform(-math.pi, math.pi), probability)

    whole, part = maybe(side / 8), maybe(1 / 8)
    spreads = {"scale": 0.2, "aniso": 0.2, "contrast": 0.5, "saturation": 1}
    choices = {"xflip": 2, "rotate90": 4, "lumaflip": 2}
    return {
        **{name: 2 ** maybe(random.gauss(0, spread)) for name, spread in spreads.items()},
        **{name: maybe(random.randrange(count)) for name, count in choices.items()},
        "xint": [round(random.uniform(-whole, whole)) for _ in "xy"],
        "xfrac": [random.gauss(0, part) for _ in "xy"],
        "rotate_pre": angle(),
        "rotate_post": angle(),
        "hue": angle(PROBABILITY),
        "brightness": maybe(random.gauss(0, 0.2)),
    }


def scaling(x: float, y: float) -> Tensor:
    return torch.tensor([[x, 0.0, 0], [0, y, 0], [0, 0, 1]])


def shift(x: float, y: float) -> Tensor:
    return torch.tensor([[1.0, 0, x], [0, 1, y], [0, 0, 1]])


def rotation(angle: float) -> Tensor:
    cosine, sine = math.cos(angle), math.sin(angle)
    return torch.tensor([[cosine, -sine, 0], [sine, cosine, 0], [0, 0, 1]])


def geometry(own: Draws, side: int) -> Tensor:
    factors = [
        scaling(1 - 2 * own["xflip"], 1),
        rotation(own["rotate90"] * math.pi / 2),
        shift(*(-pixels for pixels in own["xint"])),
        scaling(1 / own["scale"], 1 / own["scale"]),
        rotation(own["rotate_pre"]),
        scaling(1 / own["aniso"], own["aniso"]),
        rotation(own["rotate_post"]),
        shift(*(-side * share for share in own["xfrac"])),
    ]
    return reduce(torch.matmul, factors)


def colour(own: Draws) -> Tensor:
    mean = torch.ones(3, 3) / 3
    cross = torch.tensor([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    chroma = math.cos(own["hue"]) * (torch.eye(3) - mean) + math.sin(own["hue"]) * cross
    matrix: Tensor = (1 - 2 * own["lumaflip"]) * mean + own["saturation"] * chroma
    return float(own["contrast"]) * matrix


def warp(images: Tensor, matrices: Tensor) -> Tensor:
    side = images.shape[3]
    centre, doubled = (side - 1) / 2, 2 * side + 12
    corners = torch.tensor([[x, y, 1] for x in (-centre, centre) for y in (-centre, centre)])
    x, y, _ = (matrices @ corners.T).unbind(1)
    margins = [min(max(math.ceil(own.max() + 6 - centre), 0), side - 1) for own in (-x, x, -y, y)]
    taps = (images.new_tensor(SYM6) / sum(SYM6)).repeat(3, 1, 1, 1)
    images = F.pad(images, margins, mode="reflect")
    images = F.conv_transpose2d(images, 2 * taps, None, (1, 2), (0, 5), groups=3)
    images = F.conv_transpose2d(images, 2 * taps.mT, None, (2, 1), (5, 0), groups=3)

    # From -1 to 1 across the result, to the same across the doubled images.
    height, width = images.shape[2:]
    start = shift(0.25, 0.25) @ scaling(doubled / 4, doubled / 4)
    origin = shift(centre + margins[0] + 0.25, centre + margins[2] + 0.25)
    whole = shift(-1, -1) @ scaling(4 / width, 4 / height) @ origin @ matrices @ start
    grid = F.affine_grid(whole[:, :2].to(images.device), [len(images), 3, doubled, doubled], False)
    images = F.grid_sample(images, grid, align_corners=False)[:, :, 1:, 1:]
    images = F.conv2d(images, taps, stride=(1, 2), groups=3)
    return F.conv2d(images, taps.mT, stride=(2, 1), groups=3)


def apply(images: Tensor, draws: Sequence[Draws]) -> Tensor:
    images = warp(images, torch.stack([geometry(own, images.shape[3]) for own in draws]))
    matrices = torch.stack([colour(own) for own in draws]).to(images.device)
    brightness = images.new_tensor([own["brightness"] for own in draws])[:, None, None]
    return (matrices @ (images.flatten(2) + brightness)).reshape(images.shape)
