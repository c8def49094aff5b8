"""Trains a preset on random data, and prints the seconds of each step as a JSON object."""

import argparse
import json
import os
import random
import resource
import time
from collections.abc import Callable

import torch

from . import cyclegan, ddpm, hisd, lofgan, pggan, pix2pix, stylegan2
from .training import Trainer, optimizers

PRESETS: dict[str, Callable[[torch.device], Trainer]] = {
    "pix2pix-facades": pix2pix.facades,
    "lofgan-flowers": lofgan.flowers,
    "ddpm-128": ddpm.at_128,
    "cyclegan-horse2zebra": cyclegan.horse2zebra,
    "hisd-celebahq": hisd.celebahq,
    "pggan-celebahq": pggan.celebahq,
    "stylegan2-paper256": stylegan2.paper256,
}
# Past this share of the machine's memory it fails, where the kernel might kill something else.
MEMORY_SHARE = 0.8


def tune(trainer: Trainer, settings: str) -> None:
    """What a user who cares about speed turns on, short of half precision."""
    torch.backends.cuda.matmul.allow_tf32 = True
    for optimizer in optimizers(trainer):
        for group in optimizer.param_groups:
            group["fused"] = True
    if settings == "compile":
        # It chooses the layouts by itself. Each network is called in a few ways.
        torch._dynamo.config.recompile_limit = 64
        for network in trainer.networks:
            network.compile(dynamic=False)
        return
    for part in vars(trainer).values():
        if isinstance(part, torch.nn.Module):
            part.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]


def time_steps(trainer: Trainer, batch: int, steps: int, device: torch.device) -> list[float]:
    on_card = device.type == "cuda"

    def now() -> float:
        if on_card:
            torch.cuda.synchronize()
        return time.perf_counter()

    seconds = []
    for step in range(steps):
        if on_card and step == 1:
            # cuDNN's search for algorithms reserves memory that training never needs again.
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        # A loader would prepare this in the background, so it is not timed.
        inputs = trainer.random_batch(batch)
        started = now()
        losses = trainer.step([tensor.to(device) for tensor in inputs])
        seconds.append(now() - started)
        for name, loss in losses.items():
            if not loss.isfinite():
                raise SystemExit(f"step {step + 1}: the loss `{name}` is {loss.item()}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m baseline", description=__doc__)
    parser.add_argument("case", choices=PRESETS)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--settings", choices=["eager", "channels_last", "compile"], required=True)
    options = parser.parse_args()
    if min(options.batch, options.steps, options.threads) < 1:
        parser.error("--batch, --steps and --threads must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"PyTorch {torch.__version__} finds no CUDA device")

    # A card's driver maps far more than it uses.
    if options.device == "cpu":
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        hard_limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
        if hard_limit == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (int(MEMORY_SHARE * memory), hard_limit))
    torch.manual_seed(0)
    random.seed(0)
    torch.set_num_threads(options.threads)
    torch.backends.cudnn.benchmark = True
    device = torch.device(options.device)
    trainer = PRESETS[options.case](device)
    if options.settings != "eager":
        tune(trainer, options.settings)
    seconds = time_steps(trainer, options.batch, options.steps, device)
    report = {"case": options.case, "torch": torch.__version__, "step_seconds": seconds}
    if device.type == "cuda":
        report["peak_reserved_bytes"] = torch.cuda.max_memory_reserved()
    print(json.dumps(report))


if __name__ == "__main__":
    main()
