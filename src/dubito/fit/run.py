"""Driving the stages of a fit: their seeds, progress, checkpoints, retries and time."""

import hashlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import torch

from dubito.errors import TrainingError
from dubito.fit.budget import Budget
from dubito.fit.checkpoints import Checkpoints
from dubito.fit.training import DivergedError, Stage
from dubito.progress import Progress

SAVE_INTERVAL = 5.0
"""Seconds between snapshots: the most work that a kill can cost, unless they are slow to write."""

_QUICK_SAVE = 0.25  # seconds; after a slower snapshot the interval stretches in proportion
_SLOWDOWNS = (1.0, 0.1, 0.01)  # of the learning rate, after each divergence
_SHORTENED = "time_limit shortened the plan, so another run may give another model."

StageT = TypeVar("StageT", bound=Stage)
T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    """A fit, or a named part of one, with the time that it may take.

    A part's randomness comes from the seed and its name, so no part disturbs another, and its
    result does not depend on where it runs.
    """

    seed: int
    progress: Progress
    checkpoints: Checkpoints | None = None
    name: str = "training"
    deadline: float = math.inf  # on the clock of time.monotonic
    budget: Budget = field(default_factory=Budget)
    executor: Executor | None = None  # for parts that are independent of each other
    workers: int = 1  # how many of them it runs at once
    notes: list[str] = field(default_factory=list)  # shared by all the parts

    def part(self, name: str, share: float = 1.0) -> Self:
        """A part that may take this share of the time left."""
        now = time.monotonic()
        return replace(self, name=name, deadline=now + share * (self.deadline - now))

    def is_late(self) -> bool:
        """Whether the time is up. The user is then told that work was cut short."""
        if late := time.monotonic() > self.deadline:
            self.note(_SHORTENED)
        return late

    def seed_for(self, purpose: str) -> int:
        return int.from_bytes(hashlib.sha256(f"{self.seed} {purpose}".encode()).digest()[:7])

    def generator(self, purpose: str) -> torch.Generator:
        return torch.Generator(torch.get_default_device()).manual_seed(self.seed_for(purpose))

    def note(self, message: str) -> None:
        """Tell the user now, and keep it for the model's record."""
        if message not in self.notes:
            self.notes.append(message)
            self.progress.note(message)

    def remembered(self, name: str, measure: Callable[[], Sequence[T]]) -> Sequence[T]:
        """Numbers that depend on the clock. A resumed fit gets the saved ones, to decide alike."""
        if self.checkpoints and (saved := self.checkpoints.load(name)) and "readings" in saved:
            return list(saved["readings"].tolist())
        readings = measure()
        if self.checkpoints:
            kept = torch.tensor(readings, dtype=torch.float64, device="cpu")
            self.checkpoints.save(name, {"readings": kept})
        return readings

    def in_time(self, work: Iterator[T], pieces: int, *, least: int = 0) -> list[T]:
        """As many pieces of some work as time allows, for work that no checkpoint holds.

        A resumed fit does as many again, since its saved stages were built on those.
        """
        done: list[T] = []

        def advance() -> None:
            done.append(next(work))
            self.progress.update(self.name, len(done) / (pieces + 1))

        def count() -> list[float]:
            while len(done) < pieces and (len(done) < least or not self.is_late()):
                advance()
            return [len(done)]

        (wanted,) = self.remembered(self.name, count)
        while len(done) < wanted:
            advance()
        if len(done) < pieces:
            self.note(_SHORTENED)
        self.progress.update(self.name, 1.0)
        return done

    def stage(self, make: Callable[[torch.Generator], StageT], steps: int) -> StageT:
        """Run a stage to its end. If it diverges, it starts again at a lower learning rate."""
        for retry, slowdown in enumerate(_SLOWDOWNS):
            attempt = replace(self, name=f"{self.name} retry {retry}") if retry else self
            if retry:
                self.note(
                    f"The {self.name} diverged, and ran again at {slowdown:g} times the rate."
                )
            stage, index, done = attempt._resumed(make)
            stage.slowdown = slowdown
            try:
                attempt._drive(stage, index, done, steps)
            except DivergedError:
                continue
            return stage
        raise TrainingError(
            f"The {self.name} diverged, even at {slowdown:g} times the rate. {stage.remedy}"
        )

    def _resumed(self, make: Callable[[torch.Generator], StageT]) -> tuple[StageT, int, float]:
        """The stage, with the steps that it has taken and the share of its plan that is done."""
        name = self.name
        if self.checkpoints and (snapshot := self.checkpoints.load(name)):
            stage, (index, done) = make(self.generator(name)), snapshot.pop("position").tolist()
            if self.checkpoints.restore(name, stage, snapshot):
                self.progress.note(
                    f"Resuming the {name} from its checkpoint, after {index:.0f} steps."
                )
                return stage, int(index), done
            self.note(f"The checkpoint of the {name} does not fit this plan, so it was done again.")
        return make(self.generator(name)), 0, 0.0

    def _drive(self, stage: Stage, index: int, done: float, steps: int) -> None:
        began, done_before = time.monotonic(), done
        next_save = began + SAVE_INTERVAL
        while done < 1 and not stage.finished:
            now = time.monotonic()
            # When the clock runs ahead of the steps, the whole schedule follows the clock.
            elapsed = (now - began) / (self.deadline - began) if now < self.deadline else 1.0
            done = min(1.0, max((index + 1) / steps, done_before + (1 - done_before) * elapsed))
            stage.step(index, done)
            index += 1
            self.progress.update(self.name, min(done, 0.999))
            if self.checkpoints and (done == 1 or stage.finished or now >= next_save):
                saving = time.monotonic()
                position = torch.tensor([index, done], dtype=torch.float64, device="cpu")
                self.checkpoints.save(self.name, stage.snapshot() | {"position": position})
                saved = time.monotonic()
                next_save = saved + SAVE_INTERVAL * max(1, (saved - saving) / _QUICK_SAVE)
        stage.conclude()
        if index < steps and not stage.finished:
            self.note(_SHORTENED)
        self.progress.update(self.name, 1.0)
