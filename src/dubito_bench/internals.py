"""All that the benchmarks need from how the product fits and freezes a network.

The other modules keep to the estimators, `dubito.runtime` and the public `dubito.nn`.
"""

from copy import copy
from dataclasses import replace
from typing import Any, TypeVar

import torch

from dubito.data.encoded import Encoded
from dubito.data.training import TrainingSet
from dubito.estimators import Classifier, Regressor
from dubito.fit.budget import HEADROOM, ladder
from dubito.fit.pipeline import pose, untrained_model
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.job import Parameters
from dubito.methods.outliers import make_outliers
from dubito.nn.inputs import ImageTensors, as_images
from dubito.predictive.mixture import Components
from dubito.progress import Silent
from dubito.runtime.latency import STOPWATCH
from dubito.runtime.model import Model
from dubito.runtime.network import passes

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


def plan(estimator: Estimator, X: Any, y: Any, seed: int = 0) -> Problem:
    """What a fit would train. It refuses and warns of settings as a whole one does."""
    data = TrainingSet.prepare(X, y, target_type=estimator._target_type)
    options = Parameters.checked(**estimator.get_params(deep=False)).options
    return pose(data, options, Run(seed, Silent()))


def draw_variances(estimator: Estimator, X: Any, y: Any, X_test: Any) -> tuple[float, float]:
    """The two of equation 4: on `X_test`, and on outliers that the fit to `X, y` never saw."""
    model = model_of(estimator)
    problem, test = plan(estimator, X, y, model.record.seed), model.schema.read(X_test)[0]
    first, *rest = make_outliers(problem, Run(model.record.seed + 1, Silent()))
    outliers: Encoded = (
        replace(test.table, numbers=first.numpy(), codes=rest[0].numpy())
        if test.table is not None
        else as_images(ImageTensors(first))
    )

    def variance(rows: Encoded) -> float:
        chunks = passes(model.network, model.task, rows)
        outputs = torch.tensor(Components.joined([each.components for each in chunks]).outputs)
        return float(problem.likelihood.prediction(outputs.float()).var(0, correction=0).mean())

    return variance(test), variance(outliers)


def latency_range(estimator: Estimator, X: Any, y: Any) -> tuple[float, float, float]:
    """Milliseconds for a row: the largest network's, the smallest's, and the least budget."""
    problem = plan(estimator, X, y)
    top, *_, bottom = ladder(max(problem.servable, key=problem.cost))
    STOPWATCH.watch()  # as a fit does before it advises a budget
    largest, smallest = (untrained_model(shape, problem).latency_ms() for shape in (top, bottom))
    return largest, smallest, smallest / HEADROOM
