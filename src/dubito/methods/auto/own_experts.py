"""The user's own scikit-learn estimators, cloned and fitted on the folds as more experts."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from dubito.arrays import Array, Floats, Ints
from dubito.data.numbers import NumberColumn
from dubito.data.table import TableSchema
from dubito.data.targets import Labels, Target
from dubito.errors import InputError, gist
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.methods.auto.experts import FIXED_EMBEDDING, LEAST_PROBABILITY, CrossFitted, as_array
from dubito.nn.inputs import Batch
from dubito.nn.likelihoods import Likelihood, Rate


def own_experts(problem: Problem) -> dict[str, Callable[[Run], CrossFitted | None]]:
    """What fits each of `teachers`, under its name in the search's results."""
    return {
        f"{type(teacher).__name__} {i}": partial(_fitted, problem, teacher)
        for i, teacher in enumerate(problem.options.teachers, start=1)
    }


def _fitted(problem: Problem, teacher: Any, run: Run) -> CrossFitted | None:
    """On the table's own columns or, if it refuses those, on the numbers that a network gets."""
    schema, faults = problem.data.schema, list[str]()
    views: list[Callable[[Batch], Any]] = [partial(as_array, problem.embedding(FIXED_EMBEDDING))]
    if isinstance(schema, TableSchema):
        views.insert(0, partial(_as_frame, schema))
    template = _seeded_clone(teacher, run.seed_for(run.name) % 2**31)
    _, weights = _targets_and_weights(problem)
    if np.ptp(weights) and not has_fit_parameter(template, "sample_weight"):
        run.note(f"The teacher {run.name} takes no sample_weight, so it learnt without weights.")
    for view in views:
        try:
            estimators = run.in_time(_on_folds(problem, template, view), problem.members)
            if len(estimators) < problem.members:
                run.note(f"The teacher {run.name} did not finish in time, and was left out.")
                return None
            expert = _expert(problem, view, estimators)
        except Exception as error:  # the user's estimator may raise anything
            faults.append(f"{type(error).__name__}: {gist(error)}")
            continue
        if faults:
            run.note(
                f"The teacher {run.name} refused the table's columns ({faults[0]}), so it got "
                "scaled numbers and one-hot categories."
            )
        return expert
    raise InputError(
        f"The teacher {run.name} fails on this table. {'. On plain numbers: '.join(faults)}. Give "
        "an estimator for this task that fits these rows; a classifier needs predict_proba."
    )


def _on_folds(problem: Problem, template: Any, view: Callable[[Batch], Any]) -> Iterator[Any]:
    y, weights = _targets_and_weights(problem)
    is_weighted = np.ptp(weights) and has_fit_parameter(template, "sample_weight")
    for rows in map(np.flatnonzero, problem.rows.trains):
        estimator, X = copy.deepcopy(template), view(_batch(problem, rows))
        estimator.fit(X, y[rows], **({"sample_weight": weights[rows]} if is_weighted else {}))
        yield estimator


def _targets_and_weights(problem: Problem) -> tuple[Array, Floats]:
    """The target as the user gave it, so that a teacher's own loss applies, and the weights.

    Under an exposure they are each row's rate, and its exposure as a weight.
    """
    data, table = problem.data, problem.data.inputs.table
    if data.target.labels:
        return np.array(data.target.labels)[data.targets], data.weights
    if table is None or table.layout.exposure is None:
        return data.targets, data.weights
    exposures = table.numbers[:, table.layout.exposure].astype(float)
    return data.targets / exposures, data.weights * exposures


def _expert(problem: Problem, view: Callable[[Batch], Any], estimators: list[Any]) -> CrossFitted:
    """Checked on each fold's own rows, which for a number also fit a line from its `_terms`.

    The networks may learn a transform of the target, whose mean is not the transform of the mean.
    """
    data, folds = problem.data, [*map(np.flatnonzero, problem.rows.validates)]
    terms_of = partial(_terms, data.target, problem.likelihood)
    pairs = zip(estimators, folds, strict=True)
    terms = np.vstack([terms_of(each, view(_batch(problem, rows))) for each, rows in pairs])
    if not np.isfinite(terms).all():
        raise ValueError("its answers are not finite")
    if problem.n_classes or isinstance(problem.likelihood, Rate):
        return CrossFitted(view, terms_of, estimators)
    rows = np.concatenate(folds)
    roots, sizes = np.sqrt(data.weights[rows]), abs(terms).max(axis=0) + np.finfo(float).tiny
    encoded = problem.likelihood.encode(data.targets[rows]).cpu().numpy()
    # Under a plain Gaussian the terms are collinear, but for the rounding of float32.
    line = np.linalg.lstsq(terms / sizes * roots[:, None], encoded * roots, rcond=1e-5)[0] / sizes
    return CrossFitted(view, partial(_on_line, line, terms_of), estimators)


def _on_line(line: Floats, terms_of: Callable[..., Floats], estimator: Any, X: Any) -> Floats:
    return terms_of(estimator, X) @ line[:, None]


def _terms(target: Target, likelihood: Likelihood, estimator: Any, X: Any) -> Floats:
    """[row, term] log-probabilities or a log-rate; or 1 and the prediction, raw and encoded."""
    if isinstance(target, Labels):
        probabilities = np.zeros((len(X), len(target.classes)))
        probabilities[:, target.encode(estimator.classes_)] = estimator.predict_proba(X)
        return np.log(probabilities + LEAST_PROBABILITY)
    means = np.asarray(estimator.predict(X), np.float64).reshape(len(X))
    encoded = likelihood.encode(means).cpu().numpy()
    if isinstance(likelihood, Rate):
        return np.column_stack([np.log(np.maximum(encoded, LEAST_PROBABILITY))])
    return np.column_stack([np.ones(len(X)), means, encoded])


def _batch(problem: Problem, rows: Ints) -> Batch:
    return problem.tensors(rows).take(torch.arange(len(rows)))


def _seeded_clone(teacher: Any, seed: int) -> Any:
    """Unfitted, and with a seed wherever it had none."""
    try:
        fresh = clone(teacher)
    except RuntimeError:  # CatBoost copies a list such as `cat_features`, which `clone` refuses
        fresh = type(teacher)(**teacher.get_params(deep=False))
    if fresh is teacher:
        raise InputError(
            f"The teacher {type(teacher).__name__} cannot be fitted again, and may have seen the "
            "rows that calibrate. Give the estimator itself."
        )
    unseeded = (
        k for k, v in fresh.get_params().items() if k.endswith("random_state") and v is None
    )
    fresh.set_params(**dict.fromkeys(unseeded, seed))
    return fresh


def _as_frame(schema: TableSchema, batch: Batch) -> pd.DataFrame:
    """Numbers in their own units, and categories by name.

    A date stays its trend and its waves, a text gives only its size, and an exposure is left out.
    """
    numbers, codes = (iter(part.cpu().numpy().T) for part in batch[:2])
    columns: dict[str, dict[str, Any]] = {}
    for column in schema.measured:
        parts = [next(numbers) for _ in range(column.width)]
        if isinstance(column, NumberColumn):
            values = column.scaling.center + column.scaling.scale * parts[0].astype(float)
            is_whole = column.scaling.apply(values.round()).astype(np.float32) == parts[0]
            values = np.where(is_whole, values.round(), values)  # or a 0 might come back as -1e-8
            columns[column.name] = {} if column.kind == "exposure" else {column.name: values}
        else:
            columns[column.name] = {f"{column.name} {i}": part for i, part in enumerate(parts)}
    for category in schema.categories:  # rare levels and gaps have codes of their own
        others = [f"(other {i})" for i in range(category.cardinality - len(category.levels))]
        names = pd.Index([others[0], *category.levels, *others[1:]])
        columns[category.name] = {category.name: pd.Categorical.from_codes(next(codes), names)}
    return pd.DataFrame({k: v for each in schema.used for k, v in columns[each.name].items()})
