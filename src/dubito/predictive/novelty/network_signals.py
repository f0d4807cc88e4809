"""Signals for rows that have no columns: on a network's features, its answers, and the pixels."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dubito.arrays import Floats, Ints
from dubito.data.encoded import EncodedTable
from dubito.predictive.geometry import MOST_AXES, Whitening, ends
from dubito.predictive.mixture import EPSILON
from dubito.predictive.novelty.detector import ColumnSignal, Signal, SignalInputs

_MOST_LAYER_AXES = 256

_ROWS_PER_AXIS = 4
_RIDGE = 8.0  # in mean variances. The strong axes tell kinds of image apart; the rest is noise
_UNCERTAINTY_WEIGHT = 0.4  # against the direction's, in standard deviations

_LEAST_SPREAD = 0.15  # of a pixel statistic, even if the reference images are all alike
# The least and the largest z-score that count, and the unit of their square. The upper limit keeps
# a few odd but sound images from outranking all foreign ones. Beside a backbone there is none,
# since no other signal there is unbounded.
_Z_SCORES, _QUIET_Z_SCORES = (2.0, 5.0, 40.0), (3.0, np.inf, 100.0)


@dataclass(frozen=True)
class LayerDistance(Signal):
    """Mahalanobis distance on consecutive features. Early layers see texture, late ones shape.

    With a `floor` it is on their logarithms. A filter that hardly fires, as on a smooth image, is
    then as far out as one that fires hard.
    """

    features: Ints  # their positions
    whitening: Whitening
    floor: float | None = None

    @classmethod
    def fit(
        cls,
        reference: SignalInputs,
        features: Ints,
        *,
        is_logged: bool = False,
        ridge_rows: int = 0,
    ) -> Self:
        """In float32, as features are: their own rounding is as large as that of the product."""
        points, floor = reference.features[:, features].astype(np.float64), None
        if is_logged:
            floor = float(abs(points).mean()) + EPSILON  # weaker responses count about alike
            points = np.log(abs(points) + floor)
        wide = Whitening.fit(points, _MOST_LAYER_AXES, ridge_rows=ridge_rows)
        whitening = Whitening(wide.mean.astype(np.float32), wide.matrix.astype(np.float32))
        return cls(features, whitening, floor)

    def measure(self, rows: SignalInputs) -> Floats:
        points = rows.features[:, self.features[0] : self.features[-1] + 1]
        if self.floor is not None:
            points = np.log(abs(points) + self.floor)
        logged: Floats = np.log1p((self.whitening(points) ** 2).sum(axis=1, keepdims=True))
        return logged


@dataclass(frozen=True)
class Uncertainty(Signal):
    """The mixture's whole uncertainty. Most rows have almost none, hence the logarithm."""

    def measure(self, rows: SignalInputs) -> Floats:
        logged: Floats = np.log(rows.uncertainty[:, None] + EPSILON)
        return logged


@dataclass(frozen=True)
class Disagreement(Signal):
    """The mixture's epistemic part."""

    unit: float

    @classmethod
    def fit(cls, disagreement: Floats) -> Self:
        """From the reference rows' `disagreement` [row]."""
        return cls(float(disagreement.mean()) + 1e-4)  # a lone component never disagrees

    def measure(self, rows: SignalInputs) -> Floats:
        # The root of a rounding error would break ties, differently on each machine.
        disagreement = np.maximum(rows.disagreement[:, None] - EPSILON, 0)
        measures: Floats = np.log1p((disagreement / self.unit) ** 2)
        return measures


@dataclass(frozen=True)
class Resemblance(Signal):
    """The log odds that a row is one of the fit's made-up outliers, up to a constant."""

    of_features: Floats  # [feature, 1]
    of_uncertainty: float

    @classmethod
    def fit(cls, ordinary: SignalInputs, outliers: SignalInputs) -> Self:
        """A logistic regression on every layer's features, and on `Uncertainty`."""
        from sklearn.linear_model import LogisticRegression  # prediction does without it

        kinds = (ordinary, outliers)
        points = np.vstack([np.hstack([k.features, Uncertainty().measure(k)]) for k in kinds])
        is_outlier, units = np.arange(len(points)) >= len(ordinary), points.std(axis=0) + EPSILON
        regression = LogisticRegression(solver="newton-cholesky")
        regression.fit((points - points.mean(axis=0)) / units, is_outlier)
        weights = regression.coef_[0] / units
        return cls(weights[:-1, None].astype(np.float32), float(weights[-1]))

    def measure(self, rows: SignalInputs) -> Floats:
        doubt = Uncertainty().measure(rows)
        return rows.features @ self.of_features + self.of_uncertainty * doubt


@dataclass(frozen=True)
class Direction(ColumnSignal):
    """For a backbone's features: how odd their direction is, and by how much they are too long.

    A foreign image excites few of the features that tell the classes apart, so it lies near the
    centre, where a plain distance would call it ordinary.
    """

    axes: Floats  # [feature, axis] the principal ones
    slack: Floats  # [axis] the share of a row's square along this axis that is forgiven
    longest: float
    of_uncertainty: float = 0.0  # the weight of `Uncertainty` in the first measure

    width = 2

    @classmethod
    def fit(cls, reference: SignalInputs) -> Self:
        """A ridge Mahalanobis distance among the reference rows' directions.

        The head's uncertainty is added to it: for an unseen class each is weak evidence, and their
        errors differ.
        """
        from sklearn.utils.extmath import randomized_svd  # prediction does without scikit-learn

        directions, lengths = _directions_and_lengths(reference.cells().numbers)
        rows, width = directions.shape
        count = max(min(MOST_AXES, rows // _ROWS_PER_AXIS, width // 2), 1)
        _, spreads, axes = randomized_svd(directions, count, n_iter=3, random_state=0)
        variances = spreads**2 / rows
        longest = ends(np.sort(lengths, axis=0))[1].item()
        alone = cls(axes.T, variances / (variances + _RIDGE / width), longest)
        own, doubt = (signal.measure(reference)[:, 0].std() for signal in (alone, Uncertainty()))
        return replace(alone, of_uncertainty=float(_UNCERTAINTY_WEIGHT * own / max(doubt, 1.0)))

    def measure(self, rows: SignalInputs) -> Floats:
        directions, lengths = _directions_and_lengths(rows.cells().numbers)
        along = directions @ self.axes
        mahalanobis = 1 - (along**2 * self.slack).sum(axis=1, keepdims=True)  # squared, scaled
        oddness = np.log(mahalanobis + EPSILON) + self.of_uncertainty * Uncertainty().measure(rows)
        return np.hstack([oddness, np.log(np.maximum(lengths / self.longest, 1) + EPSILON)])

    def blame(self, table: EncodedTable) -> Floats:
        """None of the features is anything that a user could look at."""
        return np.zeros_like(table.numbers, float)


@dataclass(frozen=True)
class PixelRarity(Signal):
    """The largest squared z-score among the pixels' statistics, within bounds.

    One is enough, since a fault may touch a single region. Their Mahalanobis distance misses dark
    and noisy frames, which lie along the directions in which photographs vary most.
    """

    center: Floats  # [statistic]
    scale: Floats  # [statistic]
    is_quiet: bool = False  # beside a backbone, whose own signal should rank first

    @classmethod
    def fit(cls, statistics: Floats, *, is_quiet: bool = False) -> Self:
        """From those of the reference images [row, statistic]."""
        scale = 1 / np.hypot(statistics.std(axis=0), _LEAST_SPREAD)
        return cls(statistics.mean(axis=0), scale, is_quiet)

    def deviations(self, rows: SignalInputs) -> Floats:
        """[row, statistic] signed, in standard deviations."""
        assert rows.statistics is not None
        return (rows.statistics - self.center) * self.scale

    def measure(self, rows: SignalInputs) -> Floats:
        furthest = abs(self.deviations(rows)).max(axis=1, keepdims=True)
        least, most, unit = _QUIET_Z_SCORES if self.is_quiet else _Z_SCORES
        rarity: Floats = furthest.clip(least, most) ** 2 / unit
        return rarity


def _directions_and_lengths(points: Floats) -> tuple[Floats, Floats]:
    """[row, feature] and [row, 1]"""
    points = points.astype(np.float64)
    lengths = np.sqrt((points**2).sum(axis=1, keepdims=True)) + EPSILON
    return points / lengths, lengths
