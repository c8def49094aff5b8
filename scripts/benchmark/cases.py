"""What is compared with what."""

from dataclasses import dataclass, replace
from typing import Literal

# The last two also have fused Adam, and on a card TF32 for matrix products.
PYTORCH_SETTINGS = ("eager", "channels_last", "compile")
# Of 16 steps of StyleGAN2, 12 have no regulariser, 3 have the path length, and 1 has R1 as well.
# It is timed with intervals of 2 and 4, so that each kind of step comes soon, and these are the
# kinds' shares, each with its places among 4 steps.
LAZY_SHARES = ((12 / 16, (1, 3)), (3 / 16, (2,)), (1 / 16, (0,)))
LAZY_SETTINGS = ("loss.pl_interval=2", "loss.r1_interval=4", "augment.p=0.5")


@dataclass(frozen=True)
class Run:
    preset: str
    batch: int
    steps: int
    trainer: Literal["gantrain", "PyTorch"] = "gantrain"
    settings: str | None = None  # one of PYTORCH_SETTINGS
    auto_fit: bool = False
    budget: str | None = None
    only_remedy: str | None = None
    precision: str | None = None
    side: int | None = None  # of the pictures, in place of the preset's
    ranks: int = 1
    threads: int | None = None  # for each rank, in place of --threads

    @property
    def has_lazy_updates(self) -> bool:
        return self.preset.startswith("stylegan2")

    def __str__(self) -> str:
        flags = " --auto-fit" * self.auto_fit + (f" --memory {self.budget}" if self.budget else "")
        flags += f" --ranks {self.ranks}" if self.ranks > 1 else ""
        flags += f" at {self.side} px" if self.side else ""
        flags += f" in {self.precision}" if self.precision else ""
        flags += f", only {self.only_remedy}" if self.only_remedy else ""
        flags += f" ({self.settings})" if self.settings else ""
        return f"{self.trainer}{flags}, batch {self.batch}, {self.steps} steps"


@dataclass(frozen=True)
class Case:
    """Its ratios are the subject's figures over the reference's."""

    subject: Run
    reference: Run
    rounds: int = 1

    def resized(self, batch: int | None, steps: int | None, rounds: int | None) -> "Case":
        """`batch` is the reference's. The subject's stays in proportion to it."""

        def resize(run: Run) -> Run:
            multiple = run.batch // self.reference.batch
            count = max(steps or run.steps, STYLEGAN2.steps if run.has_lazy_updates else 0)
            return replace(run, batch=batch * multiple if batch else run.batch, steps=count)

        return Case(resize(self.subject), resize(self.reference), rounds or self.rounds)


def fitted(run: Run, budget: str | None = None) -> Run:
    return replace(run, auto_fit=True, budget=budget)


def preferring(first: str, second: str, run: Run) -> Case:
    """The executor tries `first` before `second`, which is right if the time ratio is at most 1."""
    return Case(replace(run, only_remedy=first), replace(run, only_remedy=second))


PIX2PIX = Run("pix2pix-facades", batch=1, steps=12)
LOFGAN = Run("lofgan-flowers", batch=8, steps=3)
CYCLEGAN = Run("cyclegan-horse2zebra", batch=1, steps=4)
DDPM = Run("ddpm-128", batch=8, steps=4)
HISD = Run("hisd-celebahq", batch=8, steps=3)
PGGAN = Run("pggan-celebahq", batch=3, steps=3)
STYLEGAN2 = Run("stylegan2-paper256", batch=8, steps=5)

AGAINST_PYTORCH = {
    run.preset: Case(run, replace(run, trainer="PyTorch"), rounds=3)
    for run in (PIX2PIX, LOFGAN, DDPM, CYCLEGAN, HISD, PGGAN, STYLEGAN2)
}

LONG_PIX2PIX = replace(PIX2PIX, steps=40)
SMALL_DDPM = fitted(DDPM, "1536MiB")
ONE_THREAD = replace(DDPM, threads=1)
LARGE_PIX2PIX = replace(PIX2PIX, side=2048, steps=3)
FITTING = {
    # Rounds are for differences that are near the drift between two runs.
    "auto-fit-spare": Case(fitted(LONG_PIX2PIX), LONG_PIX2PIX, rounds=3),
    "lofgan-3072": Case(fitted(LOFGAN, "3072MiB"), LOFGAN),
    "ddpm-1536": Case(SMALL_DDPM, DDPM, rounds=3),
    "ddpm-batch-80": Case(replace(SMALL_DDPM, batch=80, steps=2), SMALL_DDPM),
    "ddpm-2-ranks": Case(replace(ONE_THREAD, ranks=2), ONE_THREAD, rounds=2),
    "ddpm-bf16": Case(replace(DDPM, precision="bf16"), DDPM, rounds=3),
    "pix2pix-bf16": Case(replace(PIX2PIX, precision="bf16"), PIX2PIX, rounds=3),
    "pix2pix-384": Case(fitted(PIX2PIX, "384MiB"), PIX2PIX),
    "pix2pix-2048": Case(fitted(LARGE_PIX2PIX, "640MiB"), LARGE_PIX2PIX),
    # These two do not fit whole on many machines, so they stand beside a smaller picture.
    "pix2pix-4096": Case(fitted(replace(LARGE_PIX2PIX, side=4096), "768MiB"), LARGE_PIX2PIX),
    "cyclegan-2048": Case(fitted(replace(CYCLEGAN, side=2048, steps=1), "384MiB"), CYCLEGAN),
    "order-ddpm": preferring("split", "recompute", fitted(replace(DDPM, steps=3), "3072MiB")),
    "order-cyclegan": preferring("recompute", "offload", fitted(CYCLEGAN, "1000MiB")),
}
