"""All that the benchmarks need from how the product fits and freezes a network.

The other modules keep to the estimators, `dubito.runtime` and the public `dubito.nn`.
"""

from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar
from unittest import mock

from dubito.architecture import Architecture
from dubito.data.training import TrainingSet
from dubito.estimators import Classifier, Regressor
from dubito.fit import candidates
from dubito.fit.cost import ladder
from dubito.fit.latency import HEADROOM, untrained_model
from dubito.fit.pipeline import fit_model
from dubito.fit.problem import Problem
from dubito.job import Parameters
from dubito.progress import Silent
from dubito.runtime.latency import STOPWATCH
from dubito.runtime.model import Model

Estimator = Classifier | Regressor
Fitted = TypeVar("Fitted", bound=Estimator)


def model_of(estimator: Estimator) -> Model:
    """The runtime model inside a fitted estimator."""
    return estimator._current()


def without_fallback(estimator: Fitted) -> Fitted:
    """A copy that gives the network's own answers, however far a row is from the training rows."""
    model = model_of(estimator)
    network = replace(model.network, domain=replace(model.network.domain, region=None))
    return copy(estimator)._adopt(replace(model, network=network))


class Plan(NamedTuple):
    """What a fit is about to train."""

    problem: Problem
    architectures: list[Architecture]
    draws: int


class _PlannedError(Exception):
    pass


def plan(estimator: Estimator, X: Any, y: Any) -> Plan:
    """A fit, stopped before any training. It refuses and warns of settings as a whole one does."""
    data = TrainingSet.prepare(X, y, target_type=estimator._target_type)
    parameters = Parameters.checked(**estimator.get_params(deep=False))
    options = replace(parameters.options, max_latency_ms=1.0)
    stop = mock.patch.object(candidates, "measure_budget", side_effect=_PlannedError)
    with stop as asked, suppress(_PlannedError):
        fit_model(data, options, Silent())
    _, architectures, draws, problem, _ = asked.call_args.args
    return Plan(problem, architectures, draws)


def latency_range(estimator: Estimator, X: Any, y: Any) -> tuple[float, float, float]:
    """Milliseconds for a row: the template's, the smallest network's, and the least budget."""
    problem, architectures, draws = plan(estimator, X, y)
    top, *_, bottom = ladder(architectures[0])
    STOPWATCH.watch()  # as a fit does before it advises a budget
    template, smallest = (
        untrained_model(shape, draws, problem).latency_ms() for shape in (top, bottom)
    )
    return template, smallest, smallest / HEADROOM
