"""Finding, or making, the gantrain binary and a Python that has PyTorch."""

import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path

from .process import BenchError, execute, say


def program(name: str) -> str:
    """An absolute path, since children run in other folders."""
    found = shutil.which(os.path.expanduser(name))
    if found is None:
        raise BenchError(f"{name} is not a program that can be run")
    # Following links would lead out of a virtual environment.
    return os.path.abspath(found)


def build_gantrain(device: str) -> str:
    command = ["cargo", "build", "--release", *(["--features", "cuda"] if device == "cuda" else [])]
    say(" ".join(command))
    for line in execute([*command, "--message-format=json-render-diagnostics"]).output.splitlines():
        message = json.loads(line) if line.startswith("{") else {}
        if message.get("executable") and message["target"]["name"] == "gantrain":
            return str(message["executable"])
    raise BenchError("cargo built no gantrain binary; name one with --binary")


def python_with_torch() -> str:
    # Importing it would add to the peak of every child, which starts as a copy of this process.
    if importlib.util.find_spec("torch"):
        return sys.executable
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache.absolute() / "gantrain-bench"
    python, complete = str(folder / "bin" / "python"), folder / "torch-installed"
    if complete.exists() and os.path.exists(python):
        say(f"using the PyTorch in {folder}")
        return python
    say(f"installing PyTorch in {folder}, which can take several GB; --python names another")
    execute([sys.executable, "-m", "venv", "--clear", str(folder)])
    execute([python, "-m", "pip", "install", "torch"])
    complete.touch()
    return python
