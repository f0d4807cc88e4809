"""Drives the jobs of one fit: their seeds, progress, checkpoints, retries and share of the time."""

import hashlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from dubito.errors import InputError, TrainingError
from dubito.fitting.checkpoints import Checkpoints
from dubito.nn.inputs import default_device
from dubito.nn.jobs import DivergedError, Job
from dubito.progress import Progress

SAVE_INTERVAL = 5.0
"""Seconds between snapshots: the most work that a kill can cost, unless they are slow to write."""

_QUICK_SAVE, _MOST_STRETCH = 0.25, 6.0  # seconds; the interval stretches for a slower save

_SLOWDOWNS = (1.0, 0.1, 0.01)  # of the learning rate, after each divergence

JobT = TypeVar("JobT", bound=Job)


@dataclass
class Runner:
    """Each stage's randomness comes from the seed and its name, so no stage disturbs another."""

    seed: int
    progress: Progress
    checkpoints: Checkpoints | None = None
    deadline: float = math.inf  # on the clock of time.monotonic
    notes: list[str] = field(default_factory=list)

    def seed_for(self, purpose: str) -> int:
        return int.from_bytes(hashlib.sha256(f"{self.seed} {purpose}".encode()).digest()[:7])

    def generator(self, purpose: str) -> torch.Generator:
        return torch.Generator(default_device()).manual_seed(self.seed_for(purpose))

    def note(self, message: str) -> None:
        """Tell the user now, and keep it for the model's record."""
        if message not in self.notes:
            self.notes.append(message)
            self.progress.note(message)

    def run(
        self,
        stage: str,
        make_job: Callable[[float, torch.Generator], JobT],
        steps: int,
        time_share: float,
    ) -> JobT:
        """Run `make_job(slowdown, generator)` to its end, within a share of the time left."""
        now = time.monotonic()
        deadline = now + time_share * (self.deadline - now)
        for retry, slowdown in enumerate(_SLOWDOWNS):
            name = f"{stage} retry {retry}" if retry else stage
            if retry:
                self.note(f"The {stage} diverged, and ran again at {slowdown:g} times the rate.")
            try:
                job = make_job(slowdown, self.generator(name))
                self._drive(name, job, steps, deadline)
            except DivergedError:
                continue
            return job
        raise TrainingError(
            f"The {stage} diverged, even at {_SLOWDOWNS[-1]:g} times the learning rate. "
            "Set a lower learning_rate in the config."
        )

    def _drive(self, stage: str, job: Job, steps: int, deadline: float) -> None:
        index, done = self._resume(stage, job)
        began = saved = time.monotonic()
        done_before, stretch = done, 1.0
        while done < 1 and not job.finished:
            now = time.monotonic()
            # When the clock runs ahead of the steps, the whole schedule follows the clock.
            by_clock = done_before + (1 - done_before) * (now - began) / max(deadline - began, 1e-9)
            done = min(1.0, max((index + 1) / steps, by_clock))
            job.step(index, done)
            index += 1
            self.progress.update(stage, min(done, 0.999))
            if done == 1 or job.finished or now - saved >= stretch * SAVE_INTERVAL:
                saving = time.monotonic()
                self._save(stage, job, index, done)
                saved = time.monotonic()
                stretch = min(max(1.0, (saved - saving) / _QUICK_SAVE), _MOST_STRETCH)
        job.conclude()
        if index < steps and not job.finished:
            self.note("time_limit shortened the plan, so another run may give another model.")
        self.progress.update(stage, 1.0)

    def _resume(self, stage: str, job: Job) -> tuple[int, float]:
        snapshot = self.checkpoints and self.checkpoints.load(stage)
        if not snapshot:
            return 0, 0.0
        index, done = snapshot.pop("position").tolist()
        try:
            job.restore(snapshot)
        except (KeyError, RuntimeError, ValueError) as error:
            raise InputError(
                f"The checkpoint of the {stage} does not fit this plan. Finish the fit with the "
                "version of dubito that began it, or name an empty checkpoint directory."
            ) from error
        self.progress.note(f"Resuming the {stage} from its checkpoint, after {index:.0f} steps.")
        return int(index), done

    def _save(self, stage: str, job: Job, index: int, done: float) -> None:
        if self.checkpoints:
            position = torch.tensor([index, done], dtype=torch.float64, device="cpu")
            self.checkpoints.save(stage, job.snapshot() | {"position": position})
