#!/usr/bin/env python3
"""Measures indexing a large folder, and the time that training waits for images."""

import argparse
import io
import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

from PIL import Image

CONFIGS = Path(__file__).resolve().parent.parent / "configs"


def jpeg(width: int, height: int, seed: int) -> bytes:
    """Enlarged noise, which takes about as many bytes as a photograph."""
    size = (max(width // 4, 1), max(height // 4, 1))
    pixels = random.Random(seed).randbytes(3 * size[0] * size[1])
    file = io.BytesIO()
    image = Image.frombytes("RGB", size, pixels).resize((width, height))
    image.save(file, "JPEG", quality=90)
    return file.getvalue()


def train(gantrain: Path, preset: str, data: Path, *settings: str) -> tuple[float, int]:
    """Returns the seconds and the peak resident MiB. The run lands beside the data."""
    command = [str(gantrain), str(CONFIGS / f"{preset}.toml"), "--device", "cpu"]
    command += ["--data", str(data), "--out", f"{data}-run", *settings]
    command += ["--set", "train.log_every=1", "--set", "train.sample_count=1"]
    started = time.monotonic()
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"this failed: {' '.join(command)}")
    return time.monotonic() - started, usage.ru_maxrss // 1024


def indexing(gantrain: Path, folder: Path, count: int) -> None:
    """One flat folder. Its files are hard links, so they take no room."""
    folder.mkdir()
    for index in range(count):
        path = folder / f"{index * 7919 % count:09}.jpg"
        if index % 50_000 == 0:
            original = path
            original.write_bytes(jpeg(8, 8, index))
        else:
            path.hardlink_to(original)
    roomy = ["--memory", "1G", "--steps", "1"]
    seconds, resident = train(gantrain, "quickstart", folder, *roomy)
    print(f"{count} files: first step done after {seconds:.2f} s, in {resident} MiB")


def waiting(
    gantrain: Path, folder: Path, preset: str, size: tuple[int, int], *settings: str
) -> None:
    """Over the second half of the run, when the first epoch is past."""
    folder.mkdir()
    for index in range(64):
        (folder / f"{index}.jpg").write_bytes(jpeg(*size, index))
    train(gantrain, preset, folder, *settings)
    lines = Path(f"{folder}-run/metrics.jsonl").read_text().splitlines()
    steps = [json.loads(line) for line in lines[len(lines) // 2 :]]
    waited, total = (sum(step[key] for step in steps) for key in ["data_seconds", "step_seconds"])
    print(f"{preset} at {steps[0]['stage']}: waits for {waited / total:.3%} of the time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gantrain", type=Path, help="a release build")
    gantrain: Path = parser.parse_args().gantrain
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for count in [100_000, 1_000_000]:
            indexing(gantrain, scratch / str(count), count)
        pairs, faces = scratch / "pairs", scratch / "faces"
        waiting(gantrain, pairs, "pix2pix-facades", (512, 256), "--steps", "10")
        at_8_px = ["--steps", "12", "--set", "schedule.start_resolution=8"]
        waiting(gantrain, faces, "pggan-celebahq", (1024, 1024), *at_8_px)


if __name__ == "__main__":
    main()
