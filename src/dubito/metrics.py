"""Scores of predictions and of their uncertainty, as plain functions on arrays.

`labels` [row] are class numbers, that is, columns of `probabilities` [row, class]. Under
`sample_weight` [row], a row of weight 2 counts as two rows.

Examples:
    >>> labels, probabilities = [0, 1, 1], [[0.8, 0.2], [0.3, 0.7], [0.6, 0.4]]
    >>> round(accuracy(labels, probabilities), 3), round(nll(labels, probabilities), 3)
    (0.667, 0.499)
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, special
from sklearn.metrics import f1_score, mean_tweedie_deviance, roc_auc_score

from dubito.arrays import Array, Floats, Ints
from dubito.data.frames import as_array
from dubito.errors import InputError

__all__ = [
    "accuracy",
    "aurc",
    "auroc",
    "brier",
    "crps",
    "delta_certainty",
    "deviance",
    "ece",
    "f1",
    "fpr_at_95",
    "gini",
    "interval_coverage",
    "interval_score",
    "interval_width",
    "nll",
    "ood_auroc",
    "rce",
    "risk_coverage",
    "rmse",
    "set_coverage",
    "set_size",
    "tce",
]

_REGRESSION_BINS = 10
_ROUNDING = 0.05  # of probabilities that were written with two digits, or in half precision


def accuracy(
    labels: ArrayLike, probabilities: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> float:
    """Share of rows whose likeliest class is the true one."""
    labels, probabilities = _labelled(labels, probabilities)
    return _mean(probabilities.argmax(axis=1) == labels, sample_weight)


def f1(
    labels: ArrayLike,
    probabilities: ArrayLike,
    *,
    positive: int | None = None,
    sample_weight: ArrayLike | None = None,
) -> float:
    """F1 of the class `positive`: by default the second of two, or the mean over more."""
    labels, probabilities = _labelled(labels, probabilities)
    predicted = probabilities.argmax(axis=1)
    scored = _scored_classes(np.union1d(labels, predicted), probabilities, positive)
    options = {"sample_weight": _shares(sample_weight, labels), "zero_division": 0.0}
    return float(f1_score(labels, predicted, labels=scored, average="macro", **options))


def auroc(
    labels: ArrayLike,
    probabilities: ArrayLike,
    *,
    positive: int | None = None,
    sample_weight: ArrayLike | None = None,
) -> float:
    """Area under the ROC curve of a class against the rest; `positive` is as for `f1`.

    NaN if the rows do not have both that class and another.
    """
    labels, probabilities = _labelled(labels, probabilities)
    shares = _shares(sample_weight, labels)
    areas = [
        roc_auc_score(labels == i, probabilities[:, i], sample_weight=shares)
        for i in _scored_classes(np.unique(labels), probabilities, positive)
        if shares[labels == i].any() and shares[labels != i].any()
    ]
    return float(np.mean(areas)) if areas else math.nan


def nll(
    labels: ArrayLike, probabilities: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> float:
    """Mean negative log probability of the true class, in nats."""
    labels, probabilities = _labelled(labels, probabilities)
    of_truth = probabilities[np.arange(len(labels)), labels]
    return _mean(-np.log(np.maximum(of_truth, np.finfo(float).tiny)), sample_weight)


def brier(
    labels: ArrayLike, probabilities: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> float:
    """Squared error of the probabilities, summed over classes: from 0 to 2, for two classes too."""
    labels, probabilities = _labelled(labels, probabilities)
    truth = labels[:, None] == np.arange(probabilities.shape[1])
    return _mean(((probabilities - truth) ** 2).sum(axis=1), sample_weight)


def ece(
    labels: ArrayLike,
    probabilities: ArrayLike,
    *,
    bins: int = 10,
    sample_weight: ArrayLike | None = None,
) -> float:
    """Expected calibration error: the mean gap of confidence and accuracy in equal-width bins."""
    labels, probabilities = _labelled(labels, probabilities)
    confidence, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    excess = _shares(sample_weight, labels) * (confidence - right)
    gaps, _ = np.histogram(np.minimum(confidence, 1), bins, (0, 1), weights=excess)
    return float(np.abs(gaps).sum())


def set_coverage(
    labels: ArrayLike, sets: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> float:
    """Share of rows whose set holds the true class. `sets` [row, class] are booleans."""
    labels, sets = _by_class(labels, sets)
    return _mean(sets[np.arange(len(labels)), labels], sample_weight)


def set_size(sets: ArrayLike, *, sample_weight: ArrayLike | None = None) -> float:
    """Mean number of classes in a set."""
    return _mean(_rows(sets=(sets, 2))[0].sum(axis=1), sample_weight)


def rmse(y: ArrayLike, mean: ArrayLike, *, sample_weight: ArrayLike | None = None) -> float:
    """Root mean squared error."""
    y, mean = _rows(y=(y, 1), mean=(mean, 1))
    errors = (y - mean) * np.sqrt(_shares(sample_weight, y))
    return float(linalg.norm(errors))  # this norm does not overflow


def deviance(
    y: ArrayLike,
    mean: ArrayLike,
    *,
    power: float = 1.0,
    exposure: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
) -> float:
    """Mean Tweedie deviance: Poisson's at a `power` of 1, and the gamma's at 2.

    With `exposure`, it compares the rates, and weighs each row by its exposure.
    """
    rates, expected, shares = _rates(y, mean, exposure, sample_weight)
    try:
        return float(mean_tweedie_deviance(rates, expected, sample_weight=shares, power=power))
    except ValueError as error:
        raise InputError(f"{error} Choose a power that suits these values.") from error


def gini(
    y: ArrayLike,
    mean: ArrayLike,
    *,
    exposure: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
) -> float:
    """Twice the area between the diagonal and the Lorenz curve. 0 is no better than chance.

    The curve is the share of `y` against the share of the exposure, from the lowest predicted rate
    to the highest. NaN if `y` has no total above 0.
    """
    rates, expected, shares = _rates(y, mean, exposure, sample_weight)
    level = np.unique(expected, return_inverse=True)[1]  # equal rates go together
    widths, totals = np.bincount(level, shares), np.bincount(level, shares * rates)
    if not totals.sum() > 0:
        return math.nan
    return float(1 - widths @ (2 * totals.cumsum() - totals) / totals.sum())


def crps(y: ArrayLike, draws: ArrayLike, *, sample_weight: ArrayLike | None = None) -> float:
    """Mean continuous ranked probability score of forecasts given as `draws` [row, draw]."""
    return _mean(crps_by_row(y, draws), sample_weight)


def crps_by_row(y: ArrayLike, draws: ArrayLike) -> Floats:
    """E|X - y| - E|X - X'| / 2 for each row; sorting makes the second term a weighted sum."""
    y, draws = _rows(y=(y, 1), draws=(draws, 2))
    errors, count = np.sort(draws, axis=1) - y[:, None], draws.shape[1]
    half_gap = errors @ ((2 * np.arange(count) + 1 - count) / count**2)
    scores: Floats = np.abs(errors).mean(axis=1) - half_gap
    return scores


def rce(
    y: ArrayLike, mean: ArrayLike, std: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> float:
    """Regression calibration error of Antorán et al. (2020): sum_s p_s |p_s - 0.1|.

    p_s is the share of rows in the s-th tenth of u = 2 Phi(|y - mean| / std) - 1.
    """
    shares = _residual_shares(y, mean, std, sample_weight)
    return float(shares @ np.abs(shares - 1 / _REGRESSION_BINS))


def tce(
    y: ArrayLike, mean: ArrayLike, std: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> float:
    """Tail calibration error: `rce` over the two end bins, weighted by their counts."""
    ends = _residual_shares(y, mean, std, sample_weight)[[0, -1]]
    gaps = np.abs(ends - 1 / _REGRESSION_BINS)
    return float(np.average(gaps, weights=ends if ends.any() else None))


def interval_coverage(
    y: ArrayLike, intervals: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> float:
    """Share of rows within their `intervals` [row, 2], ends included."""
    y, intervals = _rows(y=(y, 1), intervals=(intervals, 2))
    return _mean((intervals[:, 0] <= y) & (y <= intervals[:, 1]), sample_weight)


def interval_width(intervals: ArrayLike, *, sample_weight: ArrayLike | None = None) -> float:
    """Mean width of `intervals` [row, 2]."""
    return _mean(np.diff(_rows(intervals=(intervals, 2))[0])[:, 0], sample_weight)


def interval_score(
    y: ArrayLike, intervals: ArrayLike, coverage: float, *, sample_weight: ArrayLike | None = None
) -> float:
    """Winkler's score: the width, plus 2 / (1 - coverage) times any miss. Lower is better."""
    y, intervals = _rows(y=(y, 1), intervals=(intervals, 2))
    if not 0 < coverage < 1:
        raise InputError(f"coverage is {coverage!r}. Give a number between 0 and 1, such as 0.9.")
    lower, upper = intervals.T
    misses = np.maximum(lower - y, 0) + np.maximum(y - upper, 0)
    return _mean(upper - lower + 2 / (1 - coverage) * misses, sample_weight)


def risk_coverage(
    losses: ArrayLike, confidence: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> tuple[Floats, Floats]:
    """Share of rows kept, most confident first, and the mean loss of those kept.

    Rows of equal confidence share their losses, so the order of the rows does not matter.
    """
    losses, confidence = _rows(losses=(losses, 1), confidence=(confidence, 1))
    shares = _shares(sample_weight, losses)
    order = np.argsort(-confidence, kind="stable")
    order = order[shares[order] > 0]
    level, shares = np.unique(-confidence[order], return_inverse=True)[1], shares[order]
    shared = (np.bincount(level, shares * losses[order]) / np.bincount(level, shares))[level]
    return np.cumsum(shares), np.cumsum(shares * shared) / np.cumsum(shares)


def aurc(
    losses: ArrayLike, confidence: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> float:
    """Area under the risk-coverage curve. Lower is better."""
    kept, risk = risk_coverage(losses, confidence, sample_weight=sample_weight)
    return float(np.diff(kept, prepend=0) @ risk)


def ood_auroc(ordinary: ArrayLike, foreign: ArrayLike) -> float:
    """The chance that a foreign row's novelty score is above an ordinary row's."""
    (ordinary,), (foreign,) = _rows(ordinary=(ordinary, 1)), _rows(foreign=(foreign, 1))
    is_foreign = np.repeat([False, True], [len(ordinary), len(foreign)])
    return float(roc_auc_score(is_foreign, np.concatenate([ordinary, foreign])))


def fpr_at_95(ordinary: ArrayLike, foreign: ArrayLike) -> float:
    """Share of foreign rows that pass under the novelty score that 95% of ordinary rows pass."""
    (ordinary,), (foreign,) = _rows(ordinary=(ordinary, 1)), _rows(foreign=(foreign, 1))
    return float(np.mean(foreign <= np.quantile(ordinary, 0.95, method="inverted_cdf")))


def delta_certainty(ordinary: ArrayLike, foreign: ArrayLike) -> float:
    """The drop in mean top probability from ordinary to foreign rows (Wang et al., 2022)."""
    (ordinary,), (foreign,) = _rows(ordinary=(ordinary, 2)), _rows(foreign=(foreign, 2))
    _check_probabilities(ordinary, "ordinary")
    _check_probabilities(foreign, "foreign")
    return float(ordinary.max(axis=1).mean() - foreign.max(axis=1).mean())


def _rows(**named: tuple[ArrayLike, int]) -> list[Floats]:
    """Each (values, axes) as floats, checked to have that many axes and the same rows."""
    arrays: list[Floats] = []
    for name, (values, axes) in named.items():
        try:
            array = np.asarray(as_array(values), dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must be numbers: {error}.") from error
        if array.ndim != axes or not array.size or (arrays and len(array) != len(arrays[0])):
            rows = len(arrays[0]) if arrays else "one or more"
            raise InputError(f"{name} has shape {array.shape}. Give {rows} rows, in {axes}-D.")
        if not np.isfinite(array).all():
            raise InputError(f"{name} has missing or infinite values. Leave those rows out.")
        arrays.append(array)
    return arrays


def _shares(sample_weight: ArrayLike | None, rows: Array) -> Floats:
    """[row] summing to 1."""
    if sample_weight is None:
        return np.full(len(rows), 1 / len(rows))
    _, weights = _rows(rows=(rows, 1), sample_weight=(sample_weight, 1))
    if weights.min() < 0 or not weights.any():
        raise InputError("sample_weight must be at least 0 in every row, and above 0 in some.")
    shares: Floats = weights / weights.sum()
    return shares


def _rates(
    y: ArrayLike, mean: ArrayLike, exposure: ArrayLike | None, sample_weight: ArrayLike | None
) -> tuple[Floats, Floats, Floats]:
    """[row] the actual and the expected rate, and each row's share of the weighted exposure."""
    y, mean = _rows(y=(y, 1), mean=(mean, 1))
    _, exposure = _rows(y=(y, 1), exposure=(np.ones(len(y)) if exposure is None else exposure, 1))
    if exposure.min() <= 0:
        raise InputError("exposure must be above 0 in every row. Leave the others out.")
    return y / exposure, mean / exposure, _shares(_shares(sample_weight, y) * exposure, y)


def _mean(values: Array, sample_weight: ArrayLike | None) -> float:
    weights = None if sample_weight is None else _shares(sample_weight, values)
    return float(np.average(values, weights=weights))


def _labelled(labels: ArrayLike, probabilities: ArrayLike) -> tuple[Ints, Floats]:
    labels, probabilities = _by_class(labels, probabilities)
    _check_probabilities(probabilities, "probabilities")
    return labels, probabilities


def _check_probabilities(rows: Floats, name: str) -> None:
    is_wrong = (rows.min(axis=1) < -_ROUNDING) | (np.abs(rows.sum(axis=1) - 1) > _ROUNDING)
    if is_wrong.any():
        row = rows[is_wrong.argmax()]
        raise InputError(
            f"Each row of {name} must be at least 0 and sum to 1, but one runs from "
            f"{row.min():.3g} to {row.max():.3g} and sums to {row.sum():.3g}. If these are logits, "
            "apply a softmax first."
        )


def _by_class(labels: ArrayLike, by_class: ArrayLike) -> tuple[Ints, Floats]:
    labels, by_class = _rows(labels=(labels, 1), probabilities=(by_class, 2))
    if len(strays := np.setdiff1d(labels, np.arange(by_class.shape[1]))):
        raise InputError(
            f"labels has {strays[0]:g}. Give class numbers from 0 to {by_class.shape[1] - 1}."
        )
    return labels.astype(np.int64), by_class


def _scored_classes(present: Ints, probabilities: Floats, positive: int | None) -> list[int]:
    classes = probabilities.shape[1]
    if positive is None:
        return [1] if classes == 2 else [int(number) for number in present]
    if positive not in range(classes):
        raise InputError(f"positive is {positive!r}. Give a class number from 0 to {classes - 1}.")
    return [positive]


def _residual_shares(
    y: ArrayLike, mean: ArrayLike, std: ArrayLike, sample_weight: ArrayLike | None
) -> Floats:
    y, mean, std = _rows(y=(y, 1), mean=(mean, 1), std=(std, 1))
    with np.errstate(over="ignore"):
        levels = 2 * special.ndtr(np.abs(y - mean) / np.maximum(std, np.finfo(float).tiny)) - 1
    shares: Floats = np.histogram(
        levels, _REGRESSION_BINS, (0, 1), weights=_shares(sample_weight, y)
    )[0]
    return shares
