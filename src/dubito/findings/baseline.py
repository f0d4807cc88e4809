"""A linear model scored on the network's own held-out rows: the figure to beat."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge

from dubito import metrics
from dubito.arrays import Floats, Ints, Pixels
from dubito.data.encoded import EncodedImages, EncodedTable, EncodedTensors, TableLayout
from dubito.data.splits import assign_folds
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.predictive.classification import Classification
from dubito.predictive.regression import ValueTask
from dubito.runtime.model import HeldOut, Model

_MOST_CELLS = 1_000_000  # in the training rows of all folds together: about a second
_FEWEST_ROWS, _FOLDS = 200, 3
_MOST_CLASSES = 20
_MOST_NUMBERS = 200  # of a thumbnail: 14 x 14 in grey, 8 x 8 in colour
_FARTHEST = 10.0  # in robust scales; one wild cell must not ruin a linear fit


@dataclass(frozen=True)
class _Fold:
    """The baseline trains on `train`, and answers for `test`: positions in the training set."""

    table: EncodedTable  # of all the rows
    train: Ints
    test: Ints


def compare_with_baseline(
    model: Model, data: TrainingSet, held_out: HeldOut
) -> tuple[dict[str, float], dict[str, float]]:
    """The held-out scores of the network, and those of the baseline."""
    network = dict(model.held_out_scores)
    if isinstance(model.task, Classification):
        for positive in range(model.task.outputs if model.task.outputs <= _MOST_CLASSES else 0):
            about = model.task.tallies.scores_about(positive)
            network |= {f"{name}[{positive}]": score for name, score in about.items()}
    baseline = baseline_scores(data, held_out, np.random.default_rng(model.record.seed))
    if isinstance(model.task, ValueTask) and not model.task.has_density:
        baseline.pop("nll", None)  # a density, which does not compare with a probability
    return network, baseline


def baseline_scores(
    data: TrainingSet, held_out: HeldOut, rng: np.random.Generator
) -> dict[str, float]:
    """Scores of a logistic or a ridge regression, named as the model's own are."""
    table = data.inputs
    if isinstance(table, EncodedImages):
        table = thumbnail_table(table)
    elif isinstance(table, EncodedTensors):
        table = _coarse_table(table)
    folds = list(_folds(data, table, held_out, rng))
    score = _logistic_scores if isinstance(data.target, Labels) else _ridge_scores
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the user cannot act on it
        warnings.filterwarnings("ignore", "The number of unique classes")
        scores = score(data, folds)
    return {name: value for name, value in scores.items() if np.isfinite(value)}


def _scores_by_class(labels: Ints, probabilities: Floats, weights: Floats) -> dict[str, float]:
    """The scores that depend on a positive label, for each: the reader chooses it later."""
    classes = probabilities.shape[1]
    scores = {
        f"{score.__name__}[{positive}]": score(
            labels, probabilities, positive=positive, sample_weight=weights
        )
        for positive in range(classes if classes <= _MOST_CLASSES else 0)
        for score in (metrics.f1, metrics.auroc)
    }
    return {name: value for name, value in scores.items() if np.isfinite(value)}


def _folds(
    data: TrainingSet, table: EncodedTable, held_out: HeldOut, rng: np.random.Generator
) -> Iterator[_Fold]:
    members = held_out.members
    fold_of = np.zeros(len(held_out.rows), int) if members is None else members[:, 0]
    if members is None and len(held_out.rows) == len(data):  # nothing was trained
        fold_of = assign_folds(data.groups, None, _FOLDS, rng)
    tests = [held_out.rows[fold_of == fold] for fold in np.unique(fold_of)]
    outputs = len(data.target.classes) if isinstance(data.target, Labels) else 1
    width = table.columns + outputs
    most_rows = max(_MOST_CELLS // (width * len(tests)), _FEWEST_ROWS)
    for test in tests:
        train = np.setdiff1d(np.arange(len(data)), test)
        yield _Fold(table, rng.permutation(train)[:most_rows], test)


def _logistic_scores(data: TrainingSet, folds: list[_Fold]) -> dict[str, float]:
    rows = np.concatenate([fold.test for fold in folds])
    labels, weights = data.targets[rows], data.weights[rows]
    probabilities = np.concatenate([_probabilities(data, fold) for fold in folds])
    scores = (metrics.nll, metrics.accuracy, metrics.f1, metrics.auroc, metrics.brier, metrics.ece)
    return {
        score.__name__: score(labels, probabilities, sample_weight=weights) for score in scores
    } | _scores_by_class(labels, probabilities, weights)


def _probabilities(data: TrainingSet, fold: _Fold) -> Floats:
    """[test row, class]. A class that the fold did not train on counts as half a row."""
    labels = data.targets[fold.train]
    seen = np.unique(labels)
    probabilities = np.full((len(fold.test), data.targets.max() + 1), 0.5 / len(labels))
    if len(seen) == 1:
        probabilities[:, seen] = 1.0
    else:
        train, test = _designs(fold)
        linear = LogisticRegression().fit(train, labels, data.weights[fold.train])
        probabilities[:, seen] = linear.predict_proba(test)
    normalised: Floats = probabilities / probabilities.sum(axis=1, keepdims=True)
    return normalised


def _ridge_scores(data: TrainingSet, folds: list[_Fold]) -> dict[str, float]:
    rows = np.concatenate([fold.test for fold in folds])
    means = np.concatenate([_means(data, fold) for fold in folds])
    rmse = metrics.rmse(data.targets[rows], means, sample_weight=data.weights[rows])
    # Its noise is Gaussian, and is set on the held-out rows as the network's is.
    nll = 0.5 * (1 + np.log(2 * np.pi)) + np.log(rmse) if rmse else -np.inf
    return {"nll": float(nll), "rmse": rmse}


def _means(data: TrainingSet, fold: _Fold) -> Floats:
    train, test = _designs(fold)
    y = data.targets[fold.train]
    center, scale = y.mean(), y.std() or 1.0
    linear = Ridge(solver="sparse_cg", max_iter=200)
    linear.fit(train, (y - center) / scale, data.weights[fold.train])
    means: Floats = center + scale * linear.predict(test)
    return means


def _designs(fold: _Fold) -> tuple[sparse.csr_matrix, sparse.csr_matrix]:
    """Standardised numbers, a flag for each gap and one-hot codes, to train and to test."""
    table, split = fold.table.take(np.concatenate([fold.train, fold.test])), len(fold.train)
    numbers = np.nan_to_num(np.clip(table.numbers, -_FARTHEST, _FARTHEST).astype(np.float64))
    spread = numbers[:split].std(axis=0)
    one_hot = [
        sparse.identity(levels, format="csr")[codes]
        for levels, codes in zip(table.layout.cardinalities, table.codes.T, strict=True)
    ]
    dense = np.hstack([numbers / np.where(spread > 0, spread, 1), np.isnan(table.numbers)])
    design = sparse.hstack([sparse.csr_matrix(dense), *one_hot], format="csr")
    return design[:split], design[split:]


def thumbnail_table(images: EncodedImages) -> EncodedTable:
    """Each image as a row of block means, less the mean image."""
    side = math.isqrt(_MOST_NUMBERS // images.shape[2])
    numbers = np.concatenate([_block_means(batch, side) for batch in images.batches()])
    numbers = (numbers - numbers.mean(axis=0)) / 255
    layout = TableLayout(("pixels",) * numbers.shape[1], (), ())
    return EncodedTable(numbers, np.empty((len(images), 0), np.int64), layout)


def _coarse_table(tensors: EncodedTensors) -> EncodedTable:
    """Each row as the means of runs of its values, standardised."""
    size = math.prod(tensors.values.shape[1:])
    starts = np.unique(np.arange(_MOST_NUMBERS) * size // _MOST_NUMBERS)
    flat = (batch.reshape(len(batch), size) for batch in tensors.batches())
    sums = np.concatenate([np.add.reduceat(part, starts, 1, np.float64) for part in flat])
    numbers = (sums - sums.mean(axis=0)) / (sums.std(axis=0) + 1e-12)
    layout = TableLayout(("inputs",) * len(starts), (), ())
    return EncodedTable(numbers, np.empty((len(tensors), 0), np.int64), layout)


def _block_means(pixels: Pixels, side: int) -> Floats:
    """[image, number]"""
    means = pixels.astype(np.float32)
    for axis in (1, 2):
        blocks = np.array_split(means, min(side, means.shape[axis]), axis)
        means = np.stack([block.mean(axis) for block in blocks], axis)
    return means.reshape(len(pixels), -1)
