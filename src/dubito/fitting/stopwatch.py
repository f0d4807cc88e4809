"""The timings behind `max_latency_ms`. A checkpoint keeps them, so a resumed fit decides alike."""

import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import TypeVar

import numpy as np
import torch

from dubito.architecture import Architecture
from dubito.errors import DubitoWarning, InputError
from dubito.fitting.devices import torch_settings
from dubito.fitting.freezing.network import freeze
from dubito.fitting.latency import HEADROOM, LatencyBudget
from dubito.fitting.plan import Plan
from dubito.fitting.problem import Problem
from dubito.fitting.runner import Runner
from dubito.fitting.shrinking import ladder
from dubito.runtime.model import HeldOut, Model
from dubito.runtime.record import FitRecord
from dubito.search.cost import Work, work

_RUNGS_TIMED = 6
_ROUNDS, _ENOUGH_SECONDS = 15, 2.0
_SLOW_ROUND = 0.75  # a quantile: the limit should also hold in the machine's slower spells
_MOCK_ROWS = 300

T = TypeVar("T")


def measure_budget(limit_ms: float, plan: Plan, problem: Problem, runner: Runner) -> LatencyBudget:
    """Fit the cost model to untrained networks, or refuse a limit that none could meet."""
    top = plan.candidates[0].architecture
    if plan.search:  # whatever it finds will have at least this many
        top = replace(top, bayesian_layers=min(plan.search.space.bayesian_layers))
    rungs = list(ladder(top))
    spread = np.linspace(len(rungs) - 1, 0, _RUNGS_TIMED).round().astype(int)
    others = (candidate.architecture for candidate in plan.candidates[1:])
    probes = list(dict.fromkeys([*(rungs[i] for i in spread), *others]))  # the least comes first

    def measure() -> list[float]:
        models = [untrained_model(probe, plan.draws, problem) for probe in probes]
        # Turns spread any disturbance over them all.
        turns = _in_rounds(lambda: [model.latency_ms() for model in models])
        _check_possible(limit_ms, np.median(turns, axis=0).min())
        return list(np.quantile(turns, _SLOW_ROUND, axis=0))

    shape = cache(problem.inputs.shape)

    def work_of(architecture: Architecture) -> Work:
        outputs = problem.likelihood.n_outputs
        return work(architecture, shape(architecture.bins), outputs, plan.draws)

    timings = _remembered("cost model", measure, runner)
    return LatencyBudget.fitted(limit_ms, work_of, dict(zip(probes, timings, strict=True)))


def measured_ms(model: Model, stage: str, runner: Runner) -> float:
    """The latency of what `stage` trained."""

    def measure() -> list[float]:
        return [float(np.quantile(_in_rounds(model.latency_ms), _SLOW_ROUND))]

    return _remembered(f"timing after {stage}", measure, runner)[0]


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
        kept=data.kept[rows],
    )
    with torch_settings(torch.device("cpu"), None):
        generator = torch.Generator().manual_seed(0)
        network = problem.inputs.network(architecture, problem.likelihood, generator)
        frozen = freeze(network, draws, generator)
    with warnings.catch_warnings(action="ignore", category=DubitoWarning):
        return Model.assemble(
            few,
            frozen,
            architecture=architecture,
            transform=problem.transform,
            held_out=HeldOut(np.arange(0, len(rows), 2), None),
            record=FitRecord(method="", effort="", seed=0, rows=len(rows), repeated_rows=0),
            coverage=0.5,
            false_alarm=0.0,
            calibrate_spread=False,
        )


def _in_rounds(measure: Callable[[], T]) -> list[T]:
    """Fewer rounds of a slow model, whose timings also vary less."""
    began, readings = time.monotonic(), [measure()]
    while len(readings) < _ROUNDS and time.monotonic() - began < _ENOUGH_SECONDS:
        readings.append(measure())
    return readings


def _check_possible(limit_ms: float, least_ms: float) -> None:
    if least_ms > limit_ms:
        raise InputError(
            f"max_latency_ms is {limit_ms:g}, but on this machine the smallest model of this "
            f"method takes {least_ms:.3g} ms for one row. Allow {least_ms / HEADROOM:.3g} or more."
        )


def _remembered(name: str, measure: Callable[[], list[float]], runner: Runner) -> list[float]:
    if runner.checkpoints and (saved := runner.checkpoints.load(name)):
        return list(saved["milliseconds"].tolist())
    timings = measure()
    if runner.checkpoints:
        tensor = torch.tensor(timings, dtype=torch.float64, device="cpu")
        runner.checkpoints.save(name, {"milliseconds": tensor})
    return timings
