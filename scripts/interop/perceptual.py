"""The papers' metrics, with their real weights, against the public implementations."""

import itertools
import json
import os
from pathlib import Path
from typing import Any
from unittest import mock

import lpips
import numpy as np
import prdc
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from pytorch_fid.fid_score import calculate_frechet_distance
from safetensors.torch import load_file
from skimage import data, metrics
from torch import Tensor
from torch.nn.functional import interpolate
from transformers import AutoModel

from .workspace import Workspace, require, require_close

DINOV2 = os.environ.get("GANTRAIN_DINOV2", "facebook/dinov2-small")
IMAGENET = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
FEW_SHOT = """recipe = "lofgan"
data.path = "classes"
model = { resolution = 64, classes = 1, generator_width = 8, discriminator_width = 4 }
eval = { protocol = "few-shot", support = 4, per_class = 10 }
"""


def write_crops(folder: Path, count: int, size: tuple[int, int], noise: float = 0.0) -> None:
    """Parts of scikit-image's photographs. With noise, they are the same parts."""
    photos = [data.astronaut(), data.coffee(), data.chelsea(), data.rocket()]
    places, grain = np.random.default_rng(0), np.random.default_rng(1)
    folder.mkdir(parents=True)
    for index in range(count):
        photo = photos[index % len(photos)]
        top, left = (places.integers(photo.shape[axis] - size[axis]) for axis in (0, 1))
        crop = photo[top : top + size[0], left : left + size[1]]
        crop = np.clip(crop + grain.normal(0, noise * (1 + index % 5), crop.shape), 0, 255)
        Image.fromarray(crop.astype(np.uint8)).save(folder / f"{index:03}.png")


def read(folder: Path) -> Tensor:
    arrays = [np.array(Image.open(path)) for path in sorted(folder.iterdir())]
    return torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2).float()


def score(space: Workspace, count: int, size: tuple[int, int], flags: str) -> Any:
    if not (space.folder / "real").exists():
        write_crops(space.folder / "real", count, size)
        write_crops(space.folder / "fake", count, size, 9.0)
    return json.loads(space.run(f"eval --real real --fake fake --json {flags}"))


def check_pixels(space: Workspace) -> None:
    gaussian = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
    for window, options in [("uniform", {}), ("gaussian", gaussian)]:
        scores = score(space, 8, (75, 98), f"--metrics psnr,ssim --set eval.ssim_window={window}")
        pairs = list(
            zip(
                *(read(space.folder / own).double().numpy() for own in ["real", "fake"]),
                strict=True,
            )
        )
        ssim = [
            metrics.structural_similarity(*own, data_range=255, channel_axis=0, **options)
            for own in pairs
        ]
        require_close(f"SSIM, {window}", scores["ssim"], float(np.mean(ssim)), 1e-6)
    psnr = [metrics.peak_signal_noise_ratio(*own, data_range=255) for own in pairs]
    require_close("PSNR", scores["psnr"], float(np.mean(psnr)), 1e-6)


def check_dinov2(space: Workspace, count: int = 24) -> None:
    flags = f"--metrics fd_dinov2,precision,recall --features dinov2 --dinov2 {DINOV2}"
    scores = score(space, count, (260, 180), f"{flags} --save-features features")
    network = AutoModel.from_pretrained(DINOV2).eval().requires_grad_(False)
    sets = []
    for folder, side in [("real", "real"), ("fake", "generated")]:
        images = interpolate(read(space.folder / folder) / 255, 224, mode="bicubic", antialias=True)
        expected = network((images - IMAGENET[0]) / IMAGENET[1]).pooler_output.double().numpy()
        gap = np.abs(np.load(space.folder / f"features/dinov2-{side}.npy") - expected).max()
        require(
            f"{side} features: {gap:.1e} apart, in values up to {expected.max():.1f}", gap <= 1e-3
        )
        sets.append(expected)
    x, y = sets
    distance = calculate_frechet_distance(x.mean(0), np.cov(x.T), y.mean(0), np.cov(y.T))
    require_close("FD", scores["fd_dinov2"], distance, 1e-4)
    shares = prdc.compute_prdc(x, y, nearest_k=3)
    for name in ["precision", "recall"]:
        require_close(name, scores[name], shares[name], 1e-9)


def load_lpips() -> Any:
    # The package's weights are in PyTorch's old format, which new versions load only on request.
    with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
        network = lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False)
    weights = load_file(hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors"))
    own = {name: weights["features." + name.split(".", 1)[1]] for name in network.net.state_dict()}
    network.net.load_state_dict(own)
    return network


def check_lpips(space: Workspace) -> None:
    network = load_lpips().requires_grad_(False)
    scores = score(space, 6, (75, 98), "--metrics lpips")
    expected = network(*(read(space.folder / own) / 127.5 - 1 for own in ["real", "fake"]))
    require_close("LPIPS of pairs", scores["lpips"], expected.mean().item(), 1e-4)

    for name in ["seen", "unseen"]:
        write_crops(space.folder / "classes" / name, 8, (64, 64))
    (space.folder / "few.toml").write_text(FEW_SHOT)
    scores = json.loads(space.run("eval few.toml --metrics lpips --json"))
    space.run("sample few.toml --split test --out generated")
    small = interpolate(read(space.folder / "generated"), 32, mode="bilinear")
    images = (small + 0.5).floor()[:, None] / 127.5 - 1
    distances = [network(*pair, normalize=True) for pair in itertools.combinations(images, 2)]
    require_close("LPIPS within a class", scores["lpips"], torch.cat(distances).mean().item(), 1e-4)
