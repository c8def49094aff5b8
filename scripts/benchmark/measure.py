"""Training once in a process of its own, and reading the time and the memory that it took."""

import json
import tempfile
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from .cases import LAZY_SETTINGS, LAZY_SHARES, Run
from .process import ROOT, BenchError, execute


@dataclass(frozen=True)
class Figures:
    seconds: float  # for one step
    peak_bytes: int
    rounds: Sequence[float] = ()  # the seconds of each, if this is their median

    @staticmethod
    def of_steps(run: Run, seconds: Sequence[float], peak_bytes: int) -> "Figures":
        """The first step allocates the optimizer's state and searches for plans and kernels."""
        if not run.has_lazy_updates:
            return Figures(median(seconds[1:] or seconds), peak_bytes)
        timed = list(enumerate(seconds))[1:]
        kinds = (
            share * median(own for step, own in timed if step % 4 in places)
            for share, places in LAZY_SHARES
        )
        return Figures(sum(kinds), peak_bytes)

    @staticmethod
    def of_rounds(rounds: Sequence["Figures"]) -> "Figures":
        peak = median(figures.peak_bytes for figures in rounds)
        seconds = [figures.seconds for figures in rounds]
        return Figures(median(seconds), round(peak), seconds)


def measure_gantrain(binary: str, run: Run, device: str, threads: int) -> Figures:
    with tempfile.TemporaryDirectory(prefix="gantrain-bench-") as temporary:
        out = Path(temporary) / "run"
        command = [binary, str(ROOT / "configs" / f"{run.preset}.toml"), "--out", str(out)]
        command += ["--data", "synthetic", "--steps", str(run.steps), "--device", device]
        for setting in (f"batch_size={run.batch}", "log_every=1", "sample_count=1"):
            command += ["--set", f"train.{setting}"]
        if run.preset.startswith("ddpm"):
            command += ["--set", "sample.timesteps=2"]
        if run.preset.startswith("pggan"):
            command += ["--set", "schedule.start_resolution=1024"]
        for setting in LAZY_SETTINGS if run.has_lazy_updates else ():
            command += ["--set", setting]
        for key in ("load_size", "crop_size") if run.side else ():
            command += ["--set", f"data.{key}={run.side}"]
        if run.precision:
            command += ["--set", f"train.precision={run.precision}"]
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
        return Figures.of_steps(run, seconds, max(entry["peak_bytes"] for entry in fit["pass"]))
    return Figures.of_steps(run, seconds, finished.peak_resident_bytes)


def check_same_work(python: str, run: Run) -> str:
    return execute(
        [python, "-m", "baseline.same_work", run.preset], ROOT / "scripts"
    ).output.strip()


def measure_pytorch(python: str, run: Run, device: str, threads: int) -> Figures:
    command = [python, "-m", "baseline", run.preset, "--batch", str(run.batch)]
    command += ["--settings", str(run.settings)]
    command += ["--steps", str(run.steps), "--device", device, "--threads", str(threads)]
    pools = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"]
    finished = execute(command, ROOT / "scripts", dict.fromkeys(pools, str(threads)))
    try:
        report = json.loads(finished.output.splitlines()[-1])
    except (IndexError, ValueError) as error:
        raise BenchError(f"`{python} -m baseline` printed no result") from error
    peak = report["peak_reserved_bytes"] if device == "cuda" else finished.peak_resident_bytes
    return Figures.of_steps(run, report["step_seconds"], peak)
