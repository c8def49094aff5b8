"""What a step costs the host, and what it holds on the card, measured on the stand-in driver.

    python3 -m benchmark.stand_in costs BINARY
    python3 -m benchmark.stand_in peaks BINARY

`scripts/test-gpu` builds the binary and the stand-ins, and runs this.
"""

import json
import os
import struct
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

from .process import ROOT, BenchError, execute, say

MIB = 1 << 20
STEPS, WARM_UP = 40, 10
# The place of `peak` in `struct Control`.
PEAK_OFFSET = 8 * 8
LAST_STAGE = ["--set", "schedule.start_resolution=1024"]
# Each case's arguments, and its targets for milliseconds, launches and waits.
COSTS = {
    "pix2pix-facades": ([], (15, 500, 2)),
    "ddpm-128": (["--set", "train.batch_size=32"], (40, 1500, 1)),
    "pggan-celebahq": (LAST_STAGE, (40, 1500, 2)),
    "stylegan2-paper256": (["--set", "train.batch_size=32"], (60, 2500, 3)),
}
# Each of StyleGAN2's regularisers comes a whole number of times in so many steps.
LAZY_STEPS = 16
PEAKS = {
    "pix2pix-facades": [],
    "cyclegan-horse2zebra": [],
    "ddpm-128": ["--set", "sample.timesteps=3"],
    "lofgan-flowers": [],
    "lofgan-animal": [],
    "lofgan-vggface": [],
    "hisd-celebahq": [],
    "hisd-celebahq-256": [],
    "pggan-celebahq": LAST_STAGE,
    "pggan-lsgan-celeba": ["--set", "schedule.start_resolution=128"],
    "stylegan2-cifar": [],
    "stylegan2-paper256": [],
}
CARDS_GIB = (4, 8, 24)
# `GPU_CONTEXT`, which the stand-in does not take, less the driver's share of its free memory.
CONTEXT_MIB = 1024 - 64
MOST_ABOVE = 0.15


def arguments(preset: str, out: Path, steps: int) -> list[str]:
    config = str(ROOT / "configs" / f"{preset}.toml")
    return [config, "--out", str(out), "--data", "synthetic", "--steps", str(steps)]


def train(command: Sequence[str], folder: Path, card_mib: int) -> int:
    """Returns the most that the driver had allocated."""
    control = folder / "control"
    control.write_bytes(bytes(4096))
    environment = {
        "STAND_IN_CONTROL": str(control),
        "STAND_IN_TRACE": str(folder / "trace"),
        "STAND_IN_MIB": str(card_mib),
    }
    execute([*command, "--device", "cuda"], environment=environment)
    peak: int = struct.unpack_from("Q", control.read_bytes(), PEAK_OFFSET)[0]
    return peak


def traced(
    binary: str, preset: str, steps: int, folder: Path
) -> tuple[list[dict[str, Any]], list[list[int]]]:
    """The metrics, and at each read the totals of launches, waits and the stand-in's own time."""
    settings = ["--set", "train.log_every=1", "--set", "train.sample_count=1", *COSTS[preset][0]]
    settings += ["--set", "sample.timesteps=2"] * preset.startswith("ddpm")
    folder.mkdir()
    train([binary, *arguments(preset, folder / "run", steps), *settings], folder, 80 << 10)
    lines, trace = (
        (folder / own).read_text().splitlines() for own in ("run/metrics.jsonl", "trace")
    )
    return [json.loads(line) for line in lines], [list(map(int, line.split())) for line in trace]


def host_seconds(steps: Sequence[dict[str, Any]]) -> list[float]:
    # The stand-in runs beside the training thread, so taking its time off could take off too much.
    return [step["step_seconds"] - step["data_seconds"] for step in steps]


def median_step(binary: str, preset: str, folder: Path) -> list[float]:
    steps, reads = traced(binary, preset, STEPS, folder / "all")
    # Each update reads its results once, so that many reads on is one step later.
    updates = len(steps[0]["grad_norm"])
    reads = reads[WARM_UP * updates : STEPS * updates : updates]
    counts = (median(b[at] - a[at] for a, b in pairwise(reads)) for at in range(3))
    return [median(host_seconds(steps[WARM_UP:])), *counts]


def mean_step(binary: str, preset: str, folder: Path) -> list[float]:
    """Where steps differ: what a longer run adds to a shorter."""
    # Compiling a kernel waits for the card, so both runs must find theirs in the cache.
    traced(binary, preset, 5, folder / "first")
    _, short = traced(binary, preset, LAZY_STEPS, folder / "short")
    steps, long = traced(binary, preset, 3 * LAZY_STEPS, folder / "long")
    counts = ((long[-1][at] - short[-1][at]) / (2 * LAZY_STEPS) for at in range(3))
    return [fmean(host_seconds(steps[LAZY_STEPS:])), *counts]


def costs(binary: str, preset: str, folder: Path) -> bool:
    measure = mean_step if preset.startswith("stylegan2") else median_step
    seconds, launches, waits, own_ns = measure(binary, preset, folder)
    figures = {
        "host_ms": round(1000 * seconds, 1),
        "launches": round(launches),
        "waits": round(waits, 1),
    }
    print(
        json.dumps({"case": preset, **figures, "stand_in_ms": round(own_ns / 1e6, 1)}), flush=True
    )
    targets = COSTS[preset][1]
    return all(figure <= most for figure, most in zip(figures.values(), targets, strict=True))


def peaks(binary: str, preset: str, card_gib: int, folder: Path) -> bool:
    plan = [binary, "plan", *arguments(preset, folder / "plan", 3), *PEAKS[preset]]
    execute([*plan, "--for-gpu", f"{card_gib}GiB"])
    fit = folder / "plan/fit.toml"
    planned = max(entry["peak_bytes"] for entry in tomllib.loads(fit.read_text())["pass"])
    run = [binary, *arguments(preset, folder / "run", 3), *PEAKS[preset], "--fit", str(fit)]
    measured = train(run, folder, (card_gib << 10) - CONTEXT_MIB)
    above = planned / measured - 1
    sizes = {"planned_mib": planned // MIB, "measured_mib": measured // MIB}
    line = {"case": preset, "card_gib": card_gib, **sizes, "above": round(above, 3)}
    print(json.dumps(line), flush=True)
    return bool(0 <= above <= MOST_ABOVE)


def main() -> None:
    mode, binary = sys.argv[1:]
    only = os.environ.get("GANTRAIN_PRESETS", "")
    cases = [(preset, 0) for preset in COSTS]
    if mode == "peaks":
        cases = [(preset, card) for preset in PEAKS for card in CARDS_GIB]
    missed = []
    for preset, card in (case for case in cases if only in case[0]):
        with tempfile.TemporaryDirectory(prefix="gantrain-stand-in-") as name:
            folder = Path(name)
            if not (peaks(binary, preset, card, folder) if card else costs(binary, preset, folder)):
                missed.append(preset)
    if missed:
        say(f"over the target: {', '.join(missed)}")
        sys.exit(1)


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"error: {error}")
