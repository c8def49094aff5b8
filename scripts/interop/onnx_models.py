"""ONNX exports against `gantrain sample`, used as docs/onnx.md says."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from PIL import Image
from safetensors.numpy import load_file

from .workspace import Workspace, require

Array = NDArray[Any]
SEEDS = 4


@dataclass(frozen=True)
class Case:
    preset: str
    settings: str = ""
    task: str = ""
    # The heights and widths of the inputs, besides the training size.
    sizes: tuple[tuple[int, int], ...] = ()
    steps: int = 3

    def __str__(self) -> str:
        return " ".join(f"{self.preset} {self.settings} {self.task}".split())


ANY = ((32, 32), (45, 70), (64, 21), (5, 9))
DDIM = "sample.timesteps=5 sample.eta=0.0"
FADING = "schedule.steady_kimg=0.016 schedule.fade_kimg=0.2 schedule.read_every=1"
CASES = [
    Case("quickstart", "fit.memory=1G schedule.start_resolution=16"),
    Case("quickstart", f"fit.memory=1G {FADING}"),
    Case("quickstart", "fit.memory=1G model.variant=lsgan schedule.start_resolution=8"),
    Case("pix2pix-small", "model.generator=unet_64 model.init=kaiming", sizes=ANY),
    Case("pix2pix-small", "sample.statistics=running model.init=kaiming", sizes=ANY),
    Case("pix2pix-small", "train.precision=f64 model.generator=resnet_2blocks", sizes=ANY),
    Case("cyclegan-small", sizes=ANY),
    Case("cyclegan-small", "train.precision=bf16", "--set train.precision=f32", ANY[:1]),
    Case("cyclegan-small", task="--reverse", sizes=ANY),
    Case("lofgan-small", sizes=((32, 32),)),
    Case("hisd-small", sizes=ANY[:3]),
    Case("hisd-small", task="--tag TAG", sizes=ANY[:3]),
    Case("ddpm-small", DDIM),
    Case("ddpm-small", f"{DDIM} model.variant=group_norm diffusion.objective=pred_x0"),
    Case("stylegan2-small"),
    Case("stylegan2-small", "model.classes=10", "--truncation 0.7"),
    Case("stylegan2-small", "model.classes=10 model.conv_clamp=1.0", "--class 3"),
]
PAPER_CASES = [
    Case("pggan-celebahq", steps=0),
    Case("pix2pix-facades", sizes=((256, 256), (300, 517)), steps=0),
    Case("cyclegan-horse2zebra", sizes=((256, 256), (301, 190)), steps=0),
    Case("lofgan-flowers", sizes=((128, 128),), steps=0),
    Case("hisd-celebahq", sizes=((128, 128), (150, 97)), steps=0),
    Case("stylegan2-paper256", steps=0),
    # Untrained, it magnifies rounding so much that gantrain's own f32 is two shades from its f64.
    Case("ddpm-128", f"{DDIM} train.precision=f64", steps=0),
]


def read(space: Workspace, name: str) -> Array:
    return np.atleast_3d(np.asarray(Image.open(space.folder / name))).transpose(2, 0, 1)


def require_same(what: str, output: Array, pictures: list[Array]) -> None:
    shades = np.clip(np.round((output + 1) * 127.5), 0, 255)
    gap, spread = np.abs(shades - np.stack(pictures)).max(), np.ptp(shades)
    require(f"{what}: {gap:.0f} shades apart, in a range of {spread:.0f}", gap <= 1 < spread / 8)


def write_inputs(space: Workspace, count: int, channels: int, size: tuple[int, int]) -> list[str]:
    names = [f"in-{size[0]}x{size[1]}-{index}.png" for index in range(count)]
    for index, name in enumerate(names):
        coarse = np.random.default_rng(index).integers(0, 256, (9, 9, channels), np.uint8)
        image = Image.fromarray(coarse.squeeze())
        image.resize(size[::-1], Image.Resampling.BICUBIC).save(space.folder / name)
    return names


def ddim(session: Any, x: Array, steps: int) -> Array:
    notes = session.get_modelmeta().custom_metadata_map
    kept = np.append(np.cumprod(1 - np.array(json.loads(notes["trained_betas"]))), 1.0)
    times = [step * (len(kept) - 1) // steps - 1 for step in range(steps, -1, -1)]
    for now, then in zip(times[:-1], times[1:], strict=True):
        inputs = {"sample": x.astype(np.float32), "timestep": np.full(len(x), now)}
        (output,) = session.run(None, inputs)
        signal, noise = kept[now] ** 0.5, (1 - kept[now]) ** 0.5
        image = {
            "epsilon": (x - noise * output) / signal,
            "sample": output,
            "v_prediction": signal * x - noise * output,
        }[notes["prediction_type"]].clip(-1, 1)
        x = kept[then] ** 0.5 * image + (1 - kept[then]) ** 0.5 * (x - signal * image) / noise
    return x


def check(space: Workspace, case: Case) -> None:
    space.run(f"init {case.preset} run.toml")
    source = "run.toml " + " ".join(f"--set {setting}" for setting in case.settings.split())
    if case.steps:
        space.run(f"{source} --steps {case.steps} --set train.sample_count=1")
        source = "runs/run"
    if "TAG" in case.task:
        space.run(f"export {source} --out all.onnx")
        notes = {own.key: own.value for own in onnx.load(space.folder / "all.onnx").metadata_props}
        source += " " + case.task.replace("TAG", notes["attributes"].splitlines()[-1])
    else:
        source += " " + case.task
    space.run(f"export {source} --format onnx --out g.onnx --example example.safetensors")
    onnx.checker.check_model(space.folder / "g.onnx", full_check=True)
    session = onnxruntime.InferenceSession(space.folder / "g.onnx")
    example = load_file(space.folder / "example.safetensors")
    images = [own for own in session.get_inputs() if own.name.startswith("image")]

    if not images:
        space.run(f"sample {source} --count {SEEDS} --out out")
        pictures = [read(space, f"out/seed-{seed:06}.png") for seed in range(SEEDS)]
        if "timestep" not in example:
            return require_same("from latents", session.run(None, example)[0], pictures)
        require_same("by DDIM", ddim(session, example["sample"], 5), pictures)
        wide = np.tile(example["sample"][:1], (1, 1, 1, 2))
        (output,) = session.run(None, {"sample": wide, "timestep": np.array([7])})
        require("another size runs", output.shape == wide.shape and np.isfinite(output).all())

    for size in case.sizes:
        # A model without other inputs gets a batch of images, and any other a batch of seeds.
        names = write_inputs(space, len(images) if example else 2, images[0].shape[1], size)
        values = [read(space, name).astype(np.float32) / 127.5 - 1 for name in names]
        out = f"out-{size[0]}"
        count = SEEDS if example else 1
        space.run(f"sample {source} --input {' '.join(names)} --out {out} --count {count}")
        pictures = [read(space, str(path)) for path in sorted((space.folder / out).iterdir())]
        batches = [np.stack([own] * SEEDS) for own in values] if example else [np.stack(values)]
        inputs = {own.name: batch for own, batch in zip(images, batches, strict=True)}
        require_same(f"{size[1]}x{size[0]}", session.run(None, inputs | example)[0], pictures)
    return None
