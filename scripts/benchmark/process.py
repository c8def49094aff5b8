"""Running a child, and learning its peak resident memory or why it failed."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LINES_SHOWN = 15
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


class BenchError(Exception):
    """Its message is all that the user needs."""


@dataclass(frozen=True)
class Finished:
    output: str
    peak_resident_bytes: int


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def execute(
    command: Sequence[str], folder: Path = ROOT, environment: Mapping[str, str] | None = None
) -> Finished:
    # Files, since a full pipe would block the child while this process is in wait4.
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
    ):
        try:
            child = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
            )
        except OSError as error:
            raise BenchError(f"cannot run {command[0]}: {error.strerror}") from error
        try:
            # The usage covers the children that it waited for, such as gantrain's worker.
            _, status, usage = os.wait4(child.pid, 0)
        except KeyboardInterrupt:
            child.kill()
            child.wait()
            raise
        code = child.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if code != 0:
            ending = f"exited with {code}" if code > 0 else f"was killed by signal {-code}"
            last_lines = (errors.read() or output.read()).splitlines()[-LINES_SHOWN:]
            raise BenchError("\n  ".join([f"`{shlex.join(command)}` {ending}", *last_lines]))
        return Finished(output.read(), usage.ru_maxrss * MAXRSS_UNIT)
