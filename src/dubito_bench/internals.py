"""All that the benchmarks need from how the product fits and freezes a network.

The other modules keep to the estimators, `dubito.runtime` and the public `dubito.nn`.
"""

from copy import copy
from dataclasses import replace
from typing import Any, TypeVar

from dubito.data.training import TrainingSet
from dubito.estimators import Classifier, Regressor
from dubito.fit.budget import HEADROOM, ladder
from dubito.fit.pipeline import pose
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.timing import untrained_model
from dubito.job import Parameters
from dubito.progress import Silent
from dubito.runtime.latency import STOPWATCH
from dubito.runtime.model import Model

Estimator = Classifier | Regressor
Fitted = TypeVar("Fitted", bound=Estimator)


def model_of(estimator: Estimator) -> Model:
    """The runtime model inside a fitted estimator."""
    return estimator._fitted()


def without_fallback(estimator: Fitted) -> Fitted:
    """A copy that gives the network's own answers, however far a row is from the training rows."""
    model = model_of(estimator)
    network = replace(model.network, domain=replace(model.network.domain, region=None))
    return copy(estimator)._adopt(replace(model, network=network))


def plan(estimator: Estimator, X: Any, y: Any) -> Problem:
    """What a fit would train. It refuses and warns of settings as a whole one does."""
    data = TrainingSet.prepare(X, y, target_type=estimator._target_type)
    options = Parameters.checked(**estimator.get_params(deep=False)).options
    return pose(data, options, Run(0, Silent()))


def latency_range(estimator: Estimator, X: Any, y: Any) -> tuple[float, float, float]:
    """Milliseconds for a row: the largest network's, the smallest's, and the least budget."""
    problem = plan(estimator, X, y)
    top, *_, bottom = ladder(max(problem.servable, key=problem.cost))
    STOPWATCH.watch()  # as a fit does before it advises a budget
    largest, smallest = (untrained_model(shape, problem).latency_ms() for shape in (top, bottom))
    return largest, smallest, smallest / HEADROOM
