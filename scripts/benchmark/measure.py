"""Training once in a process of its own, and reading the time and the memory that it took."""

import json
import tempfile
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from .cases import Run
from .process import ROOT, BenchError, execute


@dataclass(frozen=True)
class Figures:
    seconds: float  # for one step
    peak_bytes: int

    @staticmethod
    def of_steps(seconds: Sequence[float], peak_bytes: int) -> "Figures":
        """The first step allocates the optimizer's state and searches for plans and kernels."""
        return Figures(median(seconds[1:]), peak_bytes)

    @staticmethod
    def of_rounds(rounds: Sequence["Figures"]) -> "Figures":
        peak = median(figures.peak_bytes for figures in rounds)
        return Figures(median(figures.seconds for figures in rounds), round(peak))


def measure_gantrain(binary: str, run: Run, device: str, threads: int) -> Figures:
    with tempfile.TemporaryDirectory(prefix="gantrain-bench-") as temporary:
        out = Path(temporary) / "run"
        command = [binary, str(ROOT / "configs" / f"{run.preset}.toml"), "--out", str(out)]
        command += ["--data", "synthetic", "--steps", str(run.steps), "--device", device]
        for setting in (f"batch_size={run.batch}", "log_every=1", "sample_count=1"):
            command += ["--set", f"train.{setting}"]
        if run.preset.startswith("ddpm"):
            command += ["--set", "sample.timesteps=2"]
        if run.auto_fit:
            command.append("--auto-fit")
        if run.budget:
            command += ["--memory", run.budget]
        if run.only_remedy:
            command += ["--set", f"fit.remedies=['{run.only_remedy}']"]
        if run.ranks > 1:
            command += ["--ranks", str(run.ranks)]
        finished = execute(command, environment={"RAYON_NUM_THREADS": str(run.threads or threads)})
        try:
            fit = tomllib.loads((out / "fit.toml").read_text())
            metrics = (out / "metrics.jsonl").read_text().splitlines()
        except OSError as error:
            raise BenchError(f"{binary} left no {Path(error.filename).name}") from error
    if not fit["exact"]:
        raise BenchError(f"{run} changed the experiment to fit: {fit['deviations']}")
    # `seconds` is a running total, with previews and checkpoints. This is the step alone, with
    # its wait for the batch.
    seconds = [json.loads(line)["step_seconds"] for line in metrics]
    if len(seconds) != run.steps:
        raise BenchError(f"{run} logged {len(seconds)} steps")
    if device == "cuda":
        return Figures.of_steps(seconds, max(entry["peak_bytes"] for entry in fit["pass"]))
    return Figures.of_steps(seconds, finished.peak_resident_bytes)


def measure_pytorch(python: str, run: Run, device: str, threads: int) -> Figures:
    """On a card, the faster of its default and its tuned settings."""
    choices: list[list[str]] = [[], ["--tuned"]] if device == "cuda" else [[]]
    all_figures = [measure_baseline(python, run, device, threads, flags) for flags in choices]
    return min(all_figures, key=lambda figures: figures.seconds)


def measure_baseline(python: str, run: Run, device: str, threads: int, flags: list[str]) -> Figures:
    command = [python, "-m", "baseline", run.preset, "--batch", str(run.batch), *flags]
    command += ["--steps", str(run.steps), "--device", device, "--threads", str(threads)]
    pools = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads))
    finished = execute(command, ROOT / "scripts", pools)
    try:
        report = json.loads(finished.output.splitlines()[-1])
    except (IndexError, ValueError) as error:
        raise BenchError(f"`{python} -m baseline` printed no result") from error
    peak = report["peak_reserved_bytes"] if device == "cuda" else finished.peak_resident_bytes
    return Figures.of_steps(report["step_seconds"], peak)
