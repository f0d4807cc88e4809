"""What simpler predictors achieve on the rows of a fit.

A linear model on the network's own held-out rows gives the figure to beat. A single column that
predicts the target almost perfectly is probably a leak.
"""

import math
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge

from dubito import metrics
from dubito.arrays import Array, Floats, Ints
from dubito.data.encoded import Encoded, EncodedImages, EncodedTable
from dubito.data.splits import assign_folds
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.predictive.classification import Classification
from dubito.predictive.domain import Domain
from dubito.predictive.value_task import ValueTask
from dubito.runtime.labelled import HeldOut
from dubito.runtime.model import Model

_MOST_CELLS = 1_000_000  # in the training rows of all folds together
_FEWEST_ROWS, _FOLDS = 200, 3
_MOST_CLASSES = 20  # that each get an F1 and an AUROC of their own
_MOST_MEANS = 200  # of an image or a tensor: 14 x 14 in grey, 8 x 8 in colour
_FARTHEST = 10.0  # in robust scales; one wild cell must not ruin a linear fit
_TOLERANCE = 1e-3  # of the logistic solver; a finer one doubles the time and gains nothing
_LEAK_SHARE = 0.95  # of the target's variation, explained by one column alone
_FEWEST_LEAK_ROWS, _MOST_LEAK_ROWS = 30, 5000


def find_leaks(data: TrainingSet) -> dict[str, float]:
    """The columns that give the target away, each with the share of its variation explained.

    Sort the rows by a column. If neighbours then agree on the target, the target is a function of
    that column, whatever its form: a threshold, a code, or a cell that is merely filled in.
    """
    # One row of each group, since copies of a row would agree by any column.
    rows = np.unique(data.groups, return_index=True)[1]
    # Shuffled, since ties would otherwise keep the order of a file that is sorted by its target.
    rows = np.random.default_rng(0).permutation(rows)[:_MOST_LEAK_ROWS]
    targets, table = data.targets[rows], data.inputs.table
    if table is None or len(rows) < _FEWEST_LEAK_ROWS or not np.ptp(targets):
        return {}
    # The distance of two labels is 0 or 1. That of two numbers is the squared gap of their ranks.
    if is_labels := isinstance(data.target, Labels):
        by_chance = 1 - ((np.bincount(targets) / len(rows)) ** 2).sum()
    else:
        targets = pd.Series(targets).rank().to_numpy()
        by_chance = 2 * targets.var()
    table = Domain().timeless(table.take(rows)) or table  # an exposure is no leak
    leaks: dict[str, float] = {}
    names = table.layout.number_sources + table.layout.category_sources
    for name, column in zip(names, [*table.numbers.T, *table.codes.T], strict=True):
        steps = np.diff(targets[np.argsort(column, kind="stable")])
        share = float(1 - np.mean(steps != 0 if is_labels else steps**2) / by_chance)
        if share >= leaks.get(name, _LEAK_SHARE):
            leaks[name] = share
    return leaks


def compare_with_baseline(
    model: Model, data: TrainingSet, held_out: HeldOut
) -> tuple[dict[str, float], dict[str, float]]:
    """The held-out scores of the network and of the baseline, named as `Findings` keeps them."""
    network, task = dict(model.held_out_scores), model.task
    baseline = baseline_scores(data, held_out, np.random.default_rng(model.record.seed))
    if isinstance(task, Classification) and task.outputs <= _MOST_CLASSES:
        for i in range(task.outputs):
            network |= {f"{name}[{i}]": x for name, x in task.tallies.scores_about(i).items()}
    if isinstance(task, ValueTask) and not task.has_density:
        baseline.pop("nll", None)  # a density, which does not compare with a probability
    return network, baseline


def baseline_scores(
    data: TrainingSet, held_out: HeldOut, rng: np.random.Generator
) -> dict[str, float]:
    """Scores of a logistic or a ridge regression, named as the model's own are."""
    trains, tests = zip(*_folds(data, held_out, rng), strict=True)
    used, rows = np.unique(np.concatenate(trains + tests)), np.concatenate(tests)
    features, answers = _features(data.inputs.take(used)), []
    is_labels = isinstance(data.target, Labels)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        warnings.filterwarnings("ignore", "The number of unique classes")
        for train, test in zip(trains, tests, strict=True):
            x_train, x_test = (features[used.searchsorted(part)] for part in (train, test))
            answers.append((_logistic if is_labels else _ridge)(data, train, x_train, x_test))
    score = _label_scores if is_labels else _value_scores
    scores = score(data.targets[rows], np.concatenate(answers), data.weights[rows])
    return {name: value for name, value in scores.items() if np.isfinite(value)}


def _folds(
    data: TrainingSet, held_out: HeldOut, rng: np.random.Generator
) -> Iterator[tuple[Ints, Ints]]:
    """The positions of the rows to train on and to test on, as the network divided them."""
    members = held_out.members
    fold_of = np.zeros(len(held_out.rows), int) if members is None else members[:, 0]
    if members is None and len(held_out.rows) == len(data):  # the network trained on no row
        fold_of = assign_folds(data.groups, None, _FOLDS, rng)
    width = (data.inputs.columns or _MOST_MEANS) + (len(data.target.labels) or 1)
    folds = np.unique(fold_of)
    most_rows = max(_MOST_CELLS // (width * len(folds)), _FEWEST_ROWS)
    for fold in folds:
        test = held_out.rows[fold_of == fold]
        yield rng.permutation(np.setdiff1d(np.arange(len(data)), test))[:most_rows], test


def _features(inputs: Encoded) -> Array:
    """[row, feature] standardised numbers. A table adds its gaps, codes and terms."""
    if isinstance(inputs, EncodedTable):
        gaps = np.isnan(inputs.numbers)
        numbers = _standardised(np.nan_to_num(inputs.numbers.clip(-_FARTHEST, _FARTHEST)))
        dense = np.hstack([numbers, gaps[:, gaps.any(axis=0)]])
        codes = zip(inputs.layout.cardinalities, inputs.codes.T, strict=True)
        one_hot = [sparse.identity(levels, format="csr")[column] for levels, column in codes]
        if inputs.terms is not None and inputs.layout.terms:
            one_hot.append(inputs.layout.terms.matrix(inputs.terms))
        return sparse.hstack([dense, *one_hot], format="csr") if one_hot else dense
    if isinstance(inputs, EncodedImages):
        side = math.isqrt(_MOST_MEANS // inputs.shape[2])
        means = [block_means(batch, side, side) for batch in inputs.batches()]
    else:
        means = [block_means(x.reshape(len(x), -1), _MOST_MEANS) for x in inputs.batches()]
    return _standardised(np.concatenate(means))


def _standardised(numbers: Floats) -> Floats:
    centred = numbers - numbers.mean(axis=0, dtype=np.float64)
    spread = centred.std(axis=0)
    return np.asarray(centred / np.where(spread > 0, spread, 1))


def block_means(values: Array, *blocks: int) -> Floats:
    """[row, mean] over at most so many `blocks` along each of the axes after the first."""
    for axis, most in enumerate(blocks, start=1):
        parts = np.array_split(values, min(most, values.shape[axis]), axis)
        values = np.stack([part.mean(axis, np.float64) for part in parts], axis)
    return values.reshape(len(values), -1)


def _logistic(data: TrainingSet, train: Ints, x_train: Array, x_test: Array) -> Floats:
    """[test row, class] probabilities. A class that `train` lacks counts as half a row."""
    labels = data.targets[train]
    probabilities = np.full((x_test.shape[0], data.targets.max() + 1), 0.5 / len(train))
    if len(seen := np.unique(labels)) == 1:
        probabilities[:, seen] = 1.0
    else:
        linear = LogisticRegression(tol=_TOLERANCE).fit(x_train, labels, data.weights[train])
        probabilities[:, seen] = linear.predict_proba(x_test)
    return np.asarray(probabilities / probabilities.sum(axis=1, keepdims=True))


def _ridge(data: TrainingSet, train: Ints, x_train: Array, x_test: Array) -> Floats:
    """[test row] means."""
    y = data.targets[train]
    center, scale = y.mean(), y.std() or 1.0
    linear = Ridge(solver="sparse_cg", max_iter=200)
    linear.fit(x_train, (y - center) / scale, data.weights[train])
    return np.asarray(center + scale * linear.predict(x_test))


def _label_scores(labels: Ints, probabilities: Floats, weights: Floats) -> dict[str, float]:
    scores = {
        score.__name__: score(labels, probabilities, sample_weight=weights)
        for score in (metrics.nll, metrics.accuracy, metrics.brier, metrics.ece)
    }
    classes = probabilities.shape[1]
    for score in (metrics.f1, metrics.auroc):
        scores[score.__name__] = score(labels, probabilities, sample_weight=weights)
        for i in range(classes if classes <= _MOST_CLASSES else 0):
            of_class = score(labels, probabilities, positive=i, sample_weight=weights)
            scores[f"{score.__name__}[{i}]"] = of_class
    return scores


def _value_scores(targets: Floats, means: Floats, weights: Floats) -> dict[str, float]:
    """The noise is Gaussian, and its scale is set on the held-out rows as the network's is."""
    rmse = metrics.rmse(targets, means, sample_weight=weights)
    nll = math.log(rmse * math.sqrt(2 * math.pi * math.e)) if rmse else -math.inf
    return {"nll": nll, "rmse": rmse}
