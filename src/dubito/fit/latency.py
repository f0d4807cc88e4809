"""Keeping a model within `max_latency_ms`, by a cost model fitted to timings on this machine.

`runtime.latency` times for the machine's slow spells. A checkpoint keeps the timings, so that a
resumed fit decides alike.
"""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self, TypeVar

import numpy as np
import torch
from scipy.optimize import nnls

from dubito.architecture import Architecture, Shape
from dubito.arrays import Floats
from dubito.errors import DubitoWarning
from dubito.fit.cost import Work, ladder, work
from dubito.fit.devices import torch_settings
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.freezing.network import freeze
from dubito.runtime.latency import STOPWATCH
from dubito.runtime.model import HeldOut, Model
from dubito.runtime.record import FitRecord

HEADROOM = 0.85  # of the limit is planned for, since timings vary
_NEGLIGIBLE = 0.05  # of the fixed cost, such as a backbone's, which no smaller network would save
_RUNGS_TIMED = 6
_ROUNDS, _ENOUGH_SECONDS = 9, 2.0
_SLOW_ROUND = 0.75  # a quantile: what error the reference leaves should fall on the safe side
_MOCK_ROWS = 300

T = TypeVar("T")


@dataclass(frozen=True)
class LatencyBudget:
    """milliseconds = `rates` @ (1, convolutional multiply-adds, dense ones, layers)"""

    limit_ms: float
    rates: Floats
    work: Callable[[Architecture], Work]

    @classmethod
    def fitted(
        cls,
        limit_ms: float,
        work: Callable[[Architecture], Work],
        timings: dict[Architecture, float],
    ) -> Self:
        """Least squares in relative error, with no negative rate."""
        counts = np.array([(1, *work(architecture)) for architecture in timings], dtype=float)
        relative = counts / np.array(list(timings.values()))[:, None]
        units = np.maximum(relative.max(axis=0), 1e-12)
        return cls(limit_ms, nnls(relative / units, np.ones(len(counts)))[0] / units, work)

    def expected_ms(self, architecture: Architecture) -> float:
        return float(self.rates @ (1, *self.work(architecture)))

    def allows(self, architecture: Architecture) -> bool:
        fixed = float(self.rates[0])
        negligible = min(_NEGLIGIBLE * fixed, HEADROOM * (self.limit_ms - fixed))
        return self.expected_ms(architecture) <= max(HEADROOM * self.limit_ms, fixed + negligible)

    def corrected(self, architecture: Architecture, measured_ms: float) -> Self:
        """After `architecture` took longer than was expected of it."""
        error = max(1.0, measured_ms / self.expected_ms(architecture))
        return replace(self, rates=error * self.rates)

    def largest_allowed(self, top: Architecture, *, keep_members: bool = False) -> Architecture:
        """The first rung from `top` down that is allowed, or else the last."""
        rungs = [replace(r, members=top.members) if keep_members else r for r in ladder(top)]
        return next(filter(self.allows, rungs), rungs[-1])

    def restrained(self, architectures: Sequence[Architecture]) -> list[Architecture]:
        """Each within the budget, and all with as many members, since they share folds."""
        allowed = [self.largest_allowed(architecture) for architecture in architectures]
        members = min(architecture.members for architecture in allowed)
        return [replace(architecture, members=members) for architecture in allowed]


def measure_budget(
    limit_ms: float, architectures: Sequence[Architecture], draws: int, problem: Problem, run: Run
) -> LatencyBudget:
    """Fit the cost model to untrained networks, or refuse a limit that none could meet."""
    rungs = list(ladder(architectures[0]))
    spread = np.linspace(len(rungs) - 1, 0, _RUNGS_TIMED).round().astype(int)
    probes = list(dict.fromkeys([*(rungs[i] for i in spread), *architectures[1:]]))

    def measure() -> list[float]:
        models = [untrained_model(probe, draws, problem) for probe in probes]
        STOPWATCH.watch(run.deadline)
        # Taking turns spreads any disturbance over them all.
        turns = _in_rounds(lambda: [model.latency_ms() for model in models])
        _check_possible(limit_ms, np.median(turns, axis=0).min())
        return list(np.quantile(turns, _SLOW_ROUND, axis=0))

    @cache
    def shape(bins: int, repeats: bool) -> Shape:
        return problem.embedded_shape(replace(architectures[0], bins=bins, repeats=repeats))

    def work_of(architecture: Architecture) -> Work:
        inputs = shape(architecture.bins, architecture.repeats)
        return work(architecture, inputs, problem.likelihood.n_outputs, draws)

    timings = _remembered("cost model", measure, run)
    return LatencyBudget.fitted(limit_ms, work_of, dict(zip(probes, timings, strict=True)))


def measured_ms(model: Model, stage: str, run: Run) -> float:
    """The latency of what `stage` trained."""

    def measure() -> list[float]:
        return [float(np.quantile(_in_rounds(model.latency_ms), _SLOW_ROUND))]

    return _remembered(f"timing after {stage}", measure, run)[0]


def untrained_model(architecture: Architecture, draws: int, problem: Problem) -> Model:
    """A whole model that takes as long as a trained one. It is thrown away after its timing."""
    data = problem.data
    rows = np.arange(0, len(data), 1 + len(data) // _MOCK_ROWS)
    few = replace(
        data,
        inputs=data.inputs.take(rows),
        targets=data.targets[rows],
        weights=data.weights[rows],
        groups=data.groups[rows],
        owners=data.owners[rows],
        kept=data.kept[rows],
    )
    with torch_settings(torch.device("cpu"), None):
        generator = torch.Generator().manual_seed(0)
        network = problem.network(architecture, generator)
        frozen = freeze(network, draws, generator, data.inputs)
    with warnings.catch_warnings(action="ignore", category=DubitoWarning):
        return Model.assemble(
            few,
            frozen,
            architecture=architecture,
            task=problem.likelihood.task(data.target),
            held_out=HeldOut(np.arange(0, len(rows), 2), None),
            record=FitRecord(method="", effort="", seed=0, rows=len(rows), repeated_rows=0),
            coverage=0.5,
            false_alarm=0.0,
            calibrate_spread=False,
        )


def _in_rounds(measure: Callable[[], T]) -> list[T]:
    """Fewer rounds of a slow model, whose timings also vary less."""
    began, readings = time.thread_time(), [measure()]
    while len(readings) < _ROUNDS and time.thread_time() - began < _ENOUGH_SECONDS:
        readings.append(measure())
    return readings


def _check_possible(limit_ms: float, least_ms: float) -> None:
    message = (
        f"max_latency_ms is {limit_ms:g}, but on this machine the smallest model of this "
        f"method takes {least_ms:.3g} ms for one row. Allow {least_ms / HEADROOM:.3g} or more."
    )
    STOPWATCH.check(least_ms, limit_ms, message)


def _remembered(name: str, measure: Callable[[], list[float]], run: Run) -> list[float]:
    if run.checkpoints and (saved := run.checkpoints.load(name)):
        return list(saved["milliseconds"].tolist())
    timings = measure()
    if run.checkpoints:
        tensor = torch.tensor(timings, dtype=torch.float64, device="cpu")
        run.checkpoints.save(name, {"milliseconds": tensor})
    return timings
