"""A scratch folder to run gantrain in."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from benchmark.process import BenchError, execute


@dataclass(frozen=True)
class Workspace:
    binary: str
    folder: Path
    inception: Path | None

    def run(self, arguments: str) -> str:
        return execute([self.binary, *shlex.split(arguments)], self.folder).output


def require(what: str, holds: bool) -> None:
    if not holds:
        raise BenchError(f"failed: {what}")
    print(f"  {what}", flush=True)


def require_close(what: str, found: float, expected: float, share: float) -> None:
    gap = abs(found - expected) / abs(expected)
    require(f"{what}: {found:.6g} against {expected:.6g} ({gap:.1e} apart)", gap <= share)
