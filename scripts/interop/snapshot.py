"""StyleGAN2's snapshots, laid out as the reference pickles them, with the baseline's networks.

python -m interop.snapshot ../tests/weights    writes the tests' snapshot and its picture
"""

import pickle
import sys
import types
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from baseline import stylegan2

from .weights import SEED, round_trip
from .workspace import Workspace

TRUNCATION = 0.7


def rebuild(meta: dict[str, Any]) -> None:
    raise AssertionError(f"a snapshot was run: {meta}")


class Persistent:
    """Pickles as a call that would rebuild the module."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __reduce__(self) -> tuple[Any, ...]:
        inner = OrderedDict((name, Persistent(own)) for name, own in self.module.named_children())
        state = {key: vars(self.module)[key] for key in ("_parameters", "_buffers")}
        state |= {"_modules": inner, "conv_clamp": getattr(self.module, "clamp", None)}
        state["activation"] = "lrelu"
        return rebuild, ({"type": "class", "version": 6, "module_src": "#" * 300, "state": state},)


def save(path: Path, networks: dict[str, nn.Module]) -> None:
    rebuild.__module__ = "torch_utils.persistence"
    rebuild.__qualname__ = "_reconstruct_persistent_obj"
    for name in ("torch_utils", rebuild.__module__):
        sys.modules[name] = types.ModuleType(name)
    setattr(sys.modules[rebuild.__module__], rebuild.__qualname__, rebuild)
    contents = {name: Persistent(network) for name, network in networks.items()}
    path.write_bytes(pickle.dumps(contents | {"augment_pipe": None}, protocol=4))


def completed(network: nn.Module) -> nn.Module:
    """Adds the reference's buffers, and moves what starts as a constant."""
    taps = torch.tensor([1, 3, 3, 1]) / 8
    for name, layer in network.named_modules():
        if isinstance(layer, stylegan2.Mapping):
            layer.register_buffer("w_avg", torch.randn(len(layer["fc0"].bias)))
        if hasattr(layer, "noise_strength"):
            side = int(name.split(".")[1][1:])
            layer.register_buffer("noise_const", torch.randn(side, side))
        is_block = isinstance(layer, nn.ModuleDict) and "conv1" in layer
        if is_block or isinstance(layer, stylegan2.Conv) or hasattr(layer, "noise_strength"):
            layer.register_buffer("resample_filter", taps.outer(taps))
    for name, weight in network.named_parameters():
        weight.data += 0.1 * torch.randn_like(weight)
        weight.data *= 0.2 if "torgb.weight" in name else 1
    # The weights of the convolutions then have strides.
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
    return network


def generator(sizes: stylegan2.Sizes) -> nn.Module:
    parts = {"mapping": stylegan2.Mapping(sizes), "synthesis": stylegan2.Synthesis(sizes)}
    return completed(nn.ModuleDict(parts))


def draw(network: nn.Module, sizes: stylegan2.Sizes) -> Tensor:
    z = torch.from_numpy(np.random.RandomState(SEED).randn(1, sizes.z_dim)).float()
    w = network.get_buffer("mapping.w_avg").lerp(network.get_submodule("mapping")(z), TRUNCATION)
    noise = [own[None, None] for name, own in network.named_buffers() if "noise_const" in name]
    ws = w[:, None].expand(-1, 2 * len(sizes.sides), -1)
    image: Tensor = network.get_submodule("synthesis")(ws, noise)
    return image


def check_stylegan2(space: Workspace) -> None:
    sizes = stylegan2.Sizes(256, 512, 512, 8, 16384, 512, 256.0, 8)
    own, average = generator(sizes), generator(sizes)
    critic = completed(stylegan2.Discriminator(sizes))
    save(space.folder / "network-snapshot.pkl", {"G": own, "G_ema": average, "D": critic})
    space.run("import network-snapshot.pkl --out in.toml")
    networks = {"gen": own, "gen_ema": average, "dis": critic}
    round_trip(space, networks, f"--truncation {TRUNCATION}", lambda: draw(average, sizes))


def write_for_tests(folder: Path) -> None:
    torch.manual_seed(0)
    sizes = stylegan2.Sizes(8, 5, 4, 1, 24, 4, 1.5, 4)
    average, critic = generator(sizes), completed(stylegan2.Discriminator(sizes))
    save(folder / "network-snapshot.pkl", {"G": generator(sizes), "G_ema": average, "D": critic})
    shades = (127.5 * draw(average, sizes)[0].detach() + 128).clamp(0, 255).to(torch.uint8)
    Image.fromarray(shades.permute(1, 2, 0).numpy()).save(folder / "network-snapshot.png")


if __name__ == "__main__":
    write_for_tests(Path(sys.argv[1]))
