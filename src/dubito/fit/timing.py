"""Timing whole models on this machine, for `max_latency_ms`."""

import copy
import time
import warnings
from dataclasses import replace

import numpy as np
import torch

from dubito.architecture import Architecture
from dubito.errors import DubitoWarning
from dubito.fit.budget import HEADROOM, Budget, ladder
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.workers import torch_settings
from dubito.nn.freezing import freeze
from dubito.nn.inputs import default_device
from dubito.runtime.calibrating import assemble
from dubito.runtime.labelled import HeldOut
from dubito.runtime.latency import STOPWATCH
from dubito.runtime.model import Model
from dubito.runtime.record import FitRecord

_MODELS_TIMED, _ROUNDS, _MOCK_ROWS = 4, 7, 300


def measure_budget(limit_ms: float, problem: Problem, run: Run) -> Budget:
    """Time untrained models down the ladder, and refuse a limit that none could meet."""
    rungs = list(ladder(max(problem.servable, key=problem.cost)))
    spread = np.linspace(0, len(rungs) - 1, _MODELS_TIMED).round().astype(int)
    probes = sorted({rungs[i] for i in spread}, key=problem.cost)

    def measure() -> list[float]:
        models = [untrained_model(probe, problem) for probe in probes]
        STOPWATCH.watch(run.deadline)
        least = min(measured := timings(models))
        message = (
            f"max_latency_ms is {limit_ms:g}, but on this machine the smallest model of this "
            f"method takes {least:.3g} ms for one row. Allow {least / HEADROOM:.3g} or more."
        )
        STOPWATCH.check(least, limit_ms, message)
        return measured

    costs = [problem.cost(probe) for probe in probes]
    return Budget(limit_ms, problem.cost, costs, run.remembered("cost model", measure))


def untrained_model(architecture: Architecture, problem: Problem) -> Model:
    """A whole model that takes as long as a trained one. It is thrown away after its timing."""
    data = problem.data
    rows = np.arange(0, len(data), 1 + len(data) // _MOCK_ROWS)
    by_row = ("targets", "weights", "groups", "owners", "kept")
    few = replace(
        data, inputs=data.inputs.take(rows), **{n: getattr(data, n)[rows] for n in by_row}
    )
    network = problem.network(architecture, torch.Generator(default_device()).manual_seed(0))
    with torch_settings(torch.device("cpu"), None):
        network, generator = copy.deepcopy(network).cpu(), torch.Generator().manual_seed(0)
        frozen = freeze(network, problem.recipe.draws, generator, data.inputs)
    with warnings.catch_warnings(action="ignore", category=DubitoWarning):
        return assemble(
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


def timings(models: list[Model]) -> list[float]:
    """Milliseconds for one row: the upper quartile of some rounds, to be on the safe side.

    Taking turns spreads any disturbance over them all. Slow models vary less, and get fewer rounds.
    """
    began, rounds = time.thread_time(), list[list[float]]()
    while not rounds or (len(rounds) < _ROUNDS and time.thread_time() - began < 2):
        rounds.append([model.latency_ms() for model in models])
    return list(np.quantile(rounds, 0.75, axis=0))
