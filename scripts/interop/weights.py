"""Checkpoints go from PyTorch to gantrain, and after some training back, with the same pictures.

The networks are those of scripts/baseline at the papers' sizes, saved as their repositories do.
"""

import copy
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

from baseline import cyclegan, ddpm, hisd, lofgan, pix2pix
from baseline.ddpm_unet import UNet

from .keys import Key
from .workspace import Workspace, require

SEED = 7


def varied(network: nn.Module) -> nn.Module:
    """Biases and statistics start as constants, which would hide a mix-up among them."""
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point() and tensor.squeeze().dim() == 1:
            tensor += (0.2 if name.endswith("running_var") else 0.02) * torch.rand_like(tensor)
    network.eval()
    return network


def photo(space: Workspace, name: str, side: int) -> Tensor:
    coarse = torch.randint(256, (9, 9, 3), dtype=torch.uint8).numpy()
    image = Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)
    image.save(space.folder / name)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1


def normals(stream: int, count: int) -> Tensor:
    return torch.tensor([Key().at(SEED).at(stream).at(index).normal() for index in range(count)])


def round_trip(
    space: Workspace, networks: dict[str, nn.Module], flags: str, draw: Callable[[], Tensor]
) -> None:
    """`in.toml` names the checkpoints. `networks` are by the name of their exported file."""

    def compare(what: str, source: str) -> None:
        space.run(f"sample {source} --seeds {SEED} --out out.png {flags}")
        found = torch.from_numpy(np.array(Image.open(space.folder / "out.png"))).permute(2, 0, 1)
        with torch.no_grad():
            expected = ((draw()[0] + 1) * 127.5).clamp(0, 255)
        # Rounding to a whole shade accounts for 0.5.
        gap, spread = (found - expected).abs().max().item(), expected.std().item()
        require(f"{what}: within {gap:.3f} of a shade, spread {spread:.0f}", gap < 0.6 < spread)

    compare("imported", "in.toml")
    space.run(
        "in.toml --steps 2 --data synthetic --set train.batch_size=1 --set train.sample_count=1"
    )
    space.run("export runs/in --out exported")
    for name, network in networks.items():
        network.load_state_dict(
            load_file(space.folder / f"exported/{name}.safetensors"), strict=True
        )
    compare("trained and exported", "runs/in")


def check_pix2pix(space: Workspace) -> None:
    networks = {"G": varied(pix2pix.Generator(dropout=False)), "D": varied(pix2pix.Discriminator())}
    for name, network in networks.items():
        # The published checkpoints are older than PyTorch's zip format.
        torch.save(
            network.state_dict(),
            space.folder / f"net_{name}.pth",
            _use_new_zipfile_serialization=False,
        )
    command = "--dataroot x --model pix2pix --no_dropout"
    space.run(f"import --weights net_G.pth net_D.pth --out in.toml -- {command}")
    image = photo(space, "in.png", 256)
    # As in the paper, batch norm uses the image's own statistics.
    round_trip(space, networks, "--input in.png", lambda: networks["G"].train()(image))


def check_cyclegan(space: Workspace) -> None:
    networks = {f"G_{side}": varied(cyclegan.Generator()) for side in "BA"}
    networks |= {f"D_{side}": varied(cyclegan.Discriminator()) for side in "BA"}
    for name, network in networks.items():
        torch.save(network.state_dict(), space.folder / f"latest_net_{name}.pth")
    files = " ".join(f"latest_net_{name}.pth" for name in networks)
    space.run(f"import --weights {files} --out in.toml -- --dataroot x")
    image = photo(space, "in.png", 200)
    round_trip(space, networks, "--input in.png --reverse", lambda: networks["G_B"](image))


def check_lofgan(space: Workspace) -> None:
    networks = {"gen": varied(lofgan.Generator()), "dis": varied(lofgan.Discriminator())}
    shots = torch.stack([photo(space, f"{shot}.png", 128) for shot in range(3)], dim=1)
    key = Key().at(SEED)
    shares = torch.tensor([[1 - key.named("shares").at(0).at(shot).uniform() for shot in range(3)]])
    cells = [cell for cell in range(64) if key.named("cells").at(0).shuffle(cell, 64) < 32]
    draws = lofgan.Draws(shares / shares.sum(), key.named("base").below(3), torch.tensor([cells]))
    with torch.no_grad():
        for _ in range(30):
            networks["gen"].train()(shots, draws)
    for name, network in networks.items():
        torch.save({name: network.state_dict()}, space.folder / f"{name}_00100000.pt")
    space.run("import lofgan-flowers --weights gen_00100000.pt dis_00100000.pt --out in.toml")
    round_trip(
        space,
        networks,
        "--input 0.png 1.png 2.png",
        lambda: networks["gen"].eval()(shots, draws)[0],
    )


def check_hisd(space: Workspace) -> None:
    own, average = (varied(hisd.Generator(hisd.Sizes())) for _ in range(2))
    critic = varied(hisd.Discriminator(hisd.Sizes()))
    torch.save({"gen": own.state_dict(), "gen_test": average.state_dict()}, space.folder / "gen.pt")
    torch.save({"dis": critic.state_dict()}, space.folder / "dis.pt")
    space.run("import hisd-celebahq --weights gen.pt dis.pt --out in.toml")
    image, reference = photo(space, "in.png", 128), photo(space, "style.png", 128)

    def draw() -> Tensor:
        invented = average.mappers[2](normals(2, 32)[None], 1)
        return average(image, [(2, invented), (0, average.extractors(reference, 0))])

    flags = "--input in.png --tag HairColor=blond --reference Bangs=style.png"
    round_trip(space, {"gen": own, "gen_ema": average, "dis": critic}, flags, draw)


def check_ddpm(space: Workspace) -> None:
    # Near pure noise, predicting the noise multiplies rounding by ten thousand.
    own, average = (ddpm.Diffusion(varied(UNet()), objective="pred_v") for _ in range(2))
    wrapper = nn.ModuleDict({"online_model": copy.deepcopy(own), "ema_model": average})
    optimizer = torch.optim.Adam(own.parameters())
    own(torch.rand(1, 3, 16, 16), torch.tensor([5]), torch.randn(1, 3, 16, 16)).backward()
    optimizer.step()
    averages = {"initted": torch.tensor(True), "step": torch.tensor(9), **wrapper.state_dict()}
    saved = {"step": 9, "model": own.state_dict(), "opt": optimizer.state_dict(), "ema": averages}
    torch.save(saved | {"scaler": None, "version": "2.3.1"}, space.folder / "model-9.pt")
    space.run("import ddpm-128 --weights model-9.pt --out in.toml")
    noise = normals(0, 3 * 128 * 128).reshape(1, 3, 128, 128)
    flags = "--set sample.timesteps=4 --set diffusion.objective=pred_v"
    round_trip(
        space,
        {"unet": own.model, "unet_ema": average.model},
        flags,
        lambda: 2 * average.sample(noise, 4) - 1,
    )
