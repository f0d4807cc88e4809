"""What `auto` could have served on a table, from the same teacher, with less of a search."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch

from dubito.architecture import Architecture, Layer
from dubito.fit.candidates import Trained
from dubito.fit.devices import torch_settings
from dubito.fit.pipeline import finish
from dubito.methods.auto.search import StudentSearch
from dubito.methods.auto.student import train_student
from dubito.runtime.model import Model

_FIXED = Architecture(layers=(Layer(64),) * 2, bins=32, bayesian_layers=1)


@dataclass
class Watched:
    """The last search for a student, and the processor time that it took."""

    search: StudentSearch | None = None
    seconds: float = 0.0

    def rivals(self, *, students: bool) -> Iterator[tuple[str, tuple[Model, int]]]:
        """Each under its name, with its multiply-adds."""
        if (search := self.search) is None:
            return
        problem, run, teacher = search.problem, search.run, search.teacher
        with torch_settings(torch.device("cpu"), 1):
            rivals = {"one_setting": teacher.served(problem, draws=2, rule="mode")}
            if students:
                for name, shape in ("fixed", _FIXED), ("random", self._best_of_random(search)):
                    rivals[name] = train_student(problem, run, teacher, search.lessons, shape)[0]
            models = {name: _served(trained, search) for name, trained in rivals.items()}
        yield from models.items()

    def _best_of_random(self, searched: StudentSearch) -> Architecture:
        search, rng = replace(searched, divergences={}), np.random.default_rng(searched.run.seed)
        search.lessons, began = searched.lessons, time.process_time()
        counts = [len(options) for options in search.space.options.values()]
        while not search.divergences or time.process_time() - began < self.seconds:
            search.losses([tuple(rng.integers(counts).tolist())])
        return min(search.divergences, key=search.loss)


def _served(trained: Trained, search: StudentSearch) -> tuple[Model, int]:
    return finish(trained, search.run).model, search.cost(
        trained.network.architecture, trained.draws
    )


@contextmanager
def watching_students() -> Iterator[Watched]:
    watched, best = Watched(), StudentSearch.best

    def timed(search: StudentSearch, allowed: float) -> Architecture | None:
        if allowed > 0:
            _ = search.lessons  # their labelling is no part of the search
        began = time.process_time()
        found = best(search, allowed)
        watched.search, watched.seconds = search, time.process_time() - began
        return found

    with mock.patch.object(StudentSearch, "best", timed):
        yield watched
