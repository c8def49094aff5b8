"""The real TensorBoard reads the event files, and a real browser the pages."""

import io
import json
import os
import shlex
import shutil
from html.parser import HTMLParser
from pathlib import Path

from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmark.process import execute
from benchmark.tools import program

from .workspace import Workspace, require

TRAIN = "quickstart.toml --auto-fit --set train.log_every=1 --set eval.every=3 --set eval.count=16"
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>&amp;"
CHROMIUM = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-sync "
    "--disable-background-networking --disable-component-update --dump-dom"
)


def check_tensorboard(space: Workspace) -> None:
    run = space.folder / "runs/quickstart"
    space.run("init quickstart")
    for steps in [3, 6]:
        space.run(f"{TRAIN} --steps {steps}")
    # As after a kill, steps 4 to 6 are taken again.
    shutil.rmtree(run / "checkpoints/step-00000006")
    space.run(f"{TRAIN} --steps 9")
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    for name in lines[0]["loss"]:
        events = board.Scalars(f"loss/{name}")
        agree = all(
            event.step == line["step"]
            and abs(event.value - line["loss"][name]) <= 1e-6 * abs(event.value)
            for event, line in zip(events, lines, strict=True)
        )
        require(f"loss/{name} has each of the {len(lines)} steps once", agree)
    require("eval/swd is there", [event.step for event in board.Scalars("eval/swd")] == [3, 6, 9])
    for name in ["learning_rate/generator", "time/images_per_second"]:
        require(f"{name} is there", len(board.Scalars(name)) == len(lines))
    shown = board.Images("samples")[-1]
    is_same = shown.encoded_image_string == (run / "samples/step-00000009.png").read_bytes()
    size = Image.open(io.BytesIO(shown.encoded_image_string)).size
    require("the last preview is there", is_same and size == (shown.width, shown.height))


class Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.tags: list[str] = []
        self.texts: list[tuple[str, str]] = []
        self.sources: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.tags.append(tag)
        self.sources += [value or "" for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data: str) -> None:
        self.texts += [(tag, data) for tag in self.tags[-1:]]


def rendered(space: Workspace, path: Path) -> Page:
    """What Chromium makes of a page, which must have pictures and fetch nothing."""
    flags = [*CHROMIUM.split(), f"--user-data-dir={space.folder / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    page = Page()
    page.feed(execute([program("chromium"), *flags, path.as_uri()]).output)
    require("it has charts and samples", "svg" in page.tags and "img" in page.tags)
    require("it fetches nothing", all(source.startswith("data:") for source in page.sources))
    require("no name became markup", "b" not in page.tags)
    return page


def check_report(space: Workspace) -> None:
    space.run("init quickstart")
    space.run(f"{TRAIN} --steps 6 --out {shlex.quote(MARKUP)}")
    page = rendered(space, space.folder / MARKUP / "report.html")
    require("the run's name is text", ("h1", MARKUP) in page.texts)


def check_comparison(space: Workspace) -> None:
    space.run("init quickstart")
    space.run(f"{TRAIN} --steps 6 --out {shlex.quote(MARKUP)}")
    branch = f"--from {shlex.quote(MARKUP)} --set optimizer.learning_rate=0.001"
    space.run(f"{TRAIN} --steps 12 {branch} --out slow")
    space.run(f"compare {shlex.quote(MARKUP)} slow --html page.html")
    page = rendered(space, space.folder / "page.html")
    require(
        "the names are text",
        {("td", MARKUP), ("li", MARKUP), ("td", f"{MARKUP}@6")} <= set(page.texts),
    )
    require("the changed rate is there", {("td", "0.004"), ("td", "0.001")} <= set(page.texts))
    require("each run has its pictures", page.tags.count("img") == 2)
