"""Drives the stages of one fit: their seeds, progress, checkpoints, retries and time."""

import hashlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from dubito.architecture import Architecture
from dubito.errors import TrainingError
from dubito.fit.checkpoints import Checkpoints
from dubito.fit.stage import DivergedError, Stage
from dubito.nn.inputs import default_device
from dubito.progress import Progress

if TYPE_CHECKING:
    from dubito.fit.latency import LatencyBudget

SAVE_INTERVAL = 5.0
"""Seconds between snapshots: the most work that a kill can cost, unless they are slow to write."""

_QUICK_SAVE, _MOST_STRETCH = 0.25, 6.0  # seconds; the interval stretches for a slower save

_SLOWDOWNS = (1.0, 0.1, 0.01)  # of the learning rate, after each divergence
_START_TIME_SHARE = 0.5  # of a stage's time, for a head start
_SHORTENED = "time_limit shortened the plan, so another run may give another model."

StageT = TypeVar("StageT", bound=Stage)
T = TypeVar("T")

# The run, with the start and the end of the time that it allows to the work in hand.
_ALLOWANCE: ContextVar[tuple["Run", float, float] | None] = ContextVar("allowance", default=None)


class OutOfTimeError(Exception):
    """Work that the fit can do without has spent its time."""


def is_late(share: float = 1.0) -> bool:
    """Whether the work in hand has spent this share of its time, and so must be cut short."""
    if (allowance := _ALLOWANCE.get()) is None:
        return False
    run, began, deadline = allowance
    if late := time.monotonic() > began + share * (deadline - began):
        run.note(_SHORTENED)
    return late


def check_clock(share: float = 1.0) -> None:
    """For work that is of no use unless it is whole."""
    if is_late(share):
        raise OutOfTimeError


@dataclass
class Run:
    """Each stage's randomness comes from the seed and its name, so no stage disturbs another."""

    seed: int
    progress: Progress
    checkpoints: Checkpoints | None = None
    deadline: float = math.inf  # on the clock of time.monotonic
    is_hurried: bool = False  # the time limit leaves no time for trials or a search
    executor: Executor | None = None  # for stages that are independent of each other
    has_used_executor: bool = False
    cores: int = 1
    # Local processes, each with what is done once it has started.
    helpers: list[tuple[Executor, Future[None]]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    budget: "LatencyBudget | None" = None
    # Cheaper networks for the last stage, one for each time that the model proved too slow.
    fallbacks: list[Architecture] = field(default_factory=list)
    results: dict[str, Any] = field(default_factory=dict)  # see `once`

    @property
    def final_stage(self) -> str:
        """The name of the stage whose network is served."""
        return f"training of fallback {len(self.fallbacks)}" if self.fallbacks else "training"

    @property
    def is_shortened(self) -> bool:
        """Whether the time limit has cut any work short."""
        return _SHORTENED in self.notes

    def deadline_of(self, time_share: float) -> float:
        """For work that may take this share of the time left."""
        now = time.monotonic()
        return now + time_share * (self.deadline - now)

    def share_until(self, deadline: float) -> float:
        """Of the time left: the inverse of `deadline_of`. Without a time limit, 1."""
        now = time.monotonic()
        if self.deadline <= max(deadline, now):
            return 1.0
        return max(deadline - now, 0.0) / (self.deadline - now)

    @contextmanager
    def allowing(self, deadline: float) -> Iterator[None]:
        """Sets the time that `is_late` watches, for work that has no steps to count."""
        token = _ALLOWANCE.set((self, time.monotonic(), deadline) if deadline < math.inf else None)
        try:
            yield
        finally:
            _ALLOWANCE.reset(token)

    def seed_for(self, purpose: str) -> int:
        return int.from_bytes(hashlib.sha256(f"{self.seed} {purpose}".encode()).digest()[:7])

    def generator(self, purpose: str) -> torch.Generator:
        return torch.Generator(default_device()).manual_seed(self.seed_for(purpose))

    def note(self, message: str) -> None:
        """Tell the user now, and keep it for the model's record."""
        if message not in self.notes:
            self.notes.append(message)
            self.progress.note(message)

    def once(self, name: str, work: Callable[[], T]) -> T:
        """Under a latency budget a method may be called again, and should not repeat its work."""
        if self.budget is None:
            return work()
        if name not in self.results:
            self.results[name] = work()
        return cast(T, self.results[name])

    def in_time(
        self, name: str, pieces: Sequence[T], time_share: float, *, least: int = 0
    ) -> Iterator[T]:
        """The pieces of some work that no checkpoint holds, until its share of the time is spent.

        A resumed fit does as many of them again, since its saved stages were built on those.
        """
        saved = self.checkpoints and self.checkpoints.load(name)
        deadline, count = math.inf if saved else self.deadline_of(time_share), 0
        for piece in pieces[: int(saved["pieces"])] if saved else pieces:
            if count >= least and time.monotonic() > deadline:
                break
            yield piece
            count += 1
        if count < len(pieces):
            self.note(_SHORTENED)
        if self.checkpoints and deadline < math.inf:
            self.checkpoints.save(name, {"pieces": torch.tensor(count, device="cpu")})

    def if_in_time(self, name: str, work: Callable[[], T], time_share: float) -> T | None:
        """The result of work that no checkpoint holds, or None if `check_clock` ends it.

        A resumed fit has the same outcome, since its saved stages were built on that.
        """
        saved = (self.checkpoints and self.checkpoints.load(name)) or {}
        if not saved.get("is_done", True):
            self.note(_SHORTENED)
            return None
        deadline, result = math.inf if "is_done" in saved else self.deadline_of(time_share), None
        with self.allowing(deadline), suppress(OutOfTimeError):
            check_clock()
            result = work()
        if self.checkpoints and deadline < math.inf:
            self.checkpoints.save(name, {"is_done": torch.tensor(result is not None, device="cpu")})
        return result

    def stage(
        self,
        name: str,
        make: Callable[[float, torch.Generator], StageT],
        steps: int,
        time_share: float,
        *,
        has_own_rate: bool = False,
    ) -> StageT:
        """Run `make(factor on the rate, generator)` to its end, within a share of the time left.

        `has_own_rate` says that the user's `learning_rate` does not reach it.
        """
        return self.once(name, lambda: self._retrying(name, make, steps, time_share, has_own_rate))

    def _retrying(
        self,
        name: str,
        make: Callable[[float, torch.Generator], StageT],
        steps: int,
        time_share: float,
        has_own_rate: bool,
    ) -> StageT:
        deadline = self.deadline_of(time_share)
        for retry, slowdown in enumerate(_SLOWDOWNS):
            attempt = f"{name} retry {retry}" if retry else name
            if retry:
                self.note(f"The {name} diverged, and ran again at {slowdown:g} times the rate.")
            try:
                with self.allowing(self.deadline_of(_START_TIME_SHARE * time_share)):
                    stage, index, done = self._resumed(attempt, partial(make, slowdown))
                self._drive(attempt, stage, index, done, steps, deadline)
            except DivergedError:
                continue
            return stage
        remedy = (
            "No setting reaches that rate, so try another random_state, or the method 'ensemble'."
            if has_own_rate
            else "Set a lower learning_rate in the config."
        )
        raise TrainingError(
            f"The {name} diverged, even at {_SLOWDOWNS[-1]:g} times the learning rate. {remedy}"
        )

    def _drive(
        self, name: str, stage: Stage, index: int, done: float, steps: int, deadline: float
    ) -> None:
        began = saved = time.monotonic()
        done_before, stretch = done, 1.0
        while done < 1 and not stage.finished:
            now = time.monotonic()
            # When the clock runs ahead of the steps, the whole schedule follows the clock.
            by_clock = done_before + (1 - done_before) * (now - began) / max(deadline - began, 1e-9)
            done = min(1.0, max((index + 1) / steps, by_clock))
            stage.step(index, done)
            index += 1
            self.progress.update(name, min(done, 0.999))
            if done == 1 or stage.finished or now - saved >= stretch * SAVE_INTERVAL:
                saving = time.monotonic()
                self._save(name, stage, index, done)
                saved = time.monotonic()
                stretch = min(max(1.0, (saved - saving) / _QUICK_SAVE), _MOST_STRETCH)
        stage.conclude()
        if index < steps and not stage.finished:
            self.note(_SHORTENED)
        self.progress.update(name, 1.0)

    def _resumed(
        self, name: str, make: Callable[[torch.Generator], StageT]
    ) -> tuple[StageT, int, float]:
        """The stage, with the steps that it has taken and the share of its plan that is done."""
        if self.checkpoints and (snapshot := self.checkpoints.load(name)):
            stage, (index, done) = make(self.generator(name)), snapshot.pop("position").tolist()
            if self.checkpoints.restore(name, stage, snapshot):
                self.progress.note(
                    f"Resuming the {name} from its checkpoint, after {index:.0f} steps."
                )
                return stage, int(index), done
            self.note(f"The checkpoint of the {name} does not fit this plan, so it was done again.")
        return make(self.generator(name)), 0, 0.0

    def _save(self, name: str, stage: Stage, index: int, done: float) -> None:
        if self.checkpoints:
            position = torch.tensor([index, done], dtype=torch.float64, device="cpu")
            self.checkpoints.save(name, stage.snapshot() | {"position": position})
