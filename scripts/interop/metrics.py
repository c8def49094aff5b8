"""FID against the pytorch-fid package, and KID and SWD against their definitions."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image
from pytorch_fid import fid_score, inception
from scipy import ndimage
from torch import Tensor

from .workspace import Workspace, require_close

CONFIG = """recipe = "pggan"
data = {{ path = "real" }}
model = {{ resolution = 64, latent_size = 16, fmap_base = 256, fmap_max = 16 }}
train = {{ batch_size = 4, seed = {seed} }}
"""


def evaluate(space: Workspace, count: int, flags: str) -> Any:
    """Two untrained generators stand for the data and the model, in real/ and fake/."""
    for seed, name in enumerate(["real", "fake"]):
        (space.folder / f"{name}.toml").write_text(CONFIG.format(seed=seed))
        space.run(f"sample {name}.toml --count {count} --out {name}")
    return json.loads(space.run(f"eval fake.toml --count {count} --json {flags}"))


def pictures(folder: Path) -> Tensor:
    arrays = [np.array(Image.open(path)) for path in sorted(folder.iterdir())]
    return torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2)


def generate_weights(path: Path) -> None:
    """In the published file's format, with statistics that keep every layer alive."""
    network = torchvision.models.inception_v3(
        num_classes=1008, aux_logits=False, init_weights=False
    )
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
            torch.nn.init.uniform_(layer.weight, 0.5, 1.5)
            torch.nn.init.uniform_(layer.bias, 0.0, 1.0)
    with torch.no_grad():
        network(
            torch.nn.functional.interpolate(2 * torch.rand(8, 3, 24, 24) - 1, 299, mode="bilinear")
        )
    torch.save(network.state_dict(), path, _use_new_zipfile_serialization=False)


def check_fid(space: Workspace, count: int = 200) -> None:
    torch.hub.set_dir(space.folder)
    path = space.folder / "checkpoints" / inception.FID_WEIGHTS_URL.rsplit("/")[-1]
    path.parent.mkdir()
    if space.inception:
        shutil.copy(space.inception, path)
    else:
        generate_weights(path)
    scores = evaluate(space, count, f"--metrics fid,kid --inception checkpoints/{path.name}")
    network = inception.InceptionV3()
    x, y = (
        fid_score.get_activations(
            sorted((space.folder / name).iterdir()), network, 20, num_workers=0
        )
        for name in ["real", "fake"]
    )
    fid = fid_score.calculate_frechet_distance(x.mean(0), np.cov(x.T), y.mean(0), np.cov(y.T))
    require_close("FID", scores["fid"], fid, 1e-4)
    xx, yy, xy = ((a @ b.T / x.shape[1] + 1) ** 3 for a, b in [(x, x), (y, y), (x, y)])
    within = sum(gram.sum() - gram.trace() for gram in [xx, yy]) / (count * (count - 1))
    require_close("KID", scores["kid"], within - 2 * xy.mean(), 1e-4)


def descriptors(folder: Path) -> dict[int, Tensor]:
    taps = np.array([1, 4, 6, 4, 1]) / 16
    blur = np.outer(taps, taps)[None, None]
    level, found = pictures(folder).float().numpy(), {}
    while (side := level.shape[-1]) >= 16:
        coarse, spread = ndimage.convolve(level, blur, mode="mirror")[..., ::2, ::2], 0 * level
        spread[..., ::2, ::2] = coarse
        detail = level - (side > 16) * ndimage.convolve(spread, 4 * blur, mode="mirror")
        windows = torch.from_numpy(detail).unfold(2, 7, 1).unfold(3, 7, 1)
        rows, columns = torch.randint(side - 6, (2, 128 * len(level)))
        patches = windows[torch.arange(len(rows)) // 128, :, rows, columns]
        patches -= patches.mean((0, 2, 3), keepdim=True)
        found[side], level = (patches / patches.std((0, 2, 3), keepdim=True)).flatten(1), coarse
    return found


def check_swd(space: Workspace) -> None:
    """The patches and directions are other random ones, so the two agree only roughly."""
    scores = evaluate(space, 512, "")
    real, fake = (descriptors(space.folder / name) for name in ["real", "fake"])
    directions = torch.nn.functional.normalize(torch.randn(512, 147))
    for side in real:
        a, b = ((directions @ patches[side].T).sort().values for patches in [real, fake])
        require_close(
            f"SWD at {side} px",
            scores["swd_levels"][str(side)],
            1e3 * (a - b).abs().mean().item(),
            0.15,
        )
