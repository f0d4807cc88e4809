"""The signal for a backbone's features, whose meaning lies in their direction."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dubito.arrays import Floats
from dubito.data.encoded import EncodedTable
from dubito.predictive.novelty.signal import Evidence

_MOST_AXES = 64
_ROWS_PER_AXIS = 4
_LONGEST_QUANTILE = 0.99
_TINY = 1e-6


@dataclass(frozen=True)
class Direction:
    """Two measures of a row: how odd its direction is, and by how much it is too long.

    A foreign image excites few of the features that tell the classes apart, so it lies near the
    centre, where a plain distance would call it ordinary.
    """

    axes: Floats  # [feature, axis] the principal ones
    slack: Floats  # [axis] 1 - (variance off the axes) / (variance along this one)
    longest: float

    @classmethod
    def fit(cls, table: EncodedTable) -> Self:
        """Probabilistic PCA of the reference rows' directions (Tipping and Bishop, 1999)."""
        from sklearn.utils.extmath import randomized_svd  # prediction does without scikit-learn

        directions, lengths = _directions_and_lengths(table.numbers)
        rows, width = directions.shape
        count = max(min(_MOST_AXES, rows // _ROWS_PER_AXIS, width // 2), 1)
        _, spreads, axes = randomized_svd(directions, count, n_iter=3, random_state=0)
        variances = spreads**2 / rows + _TINY
        off_axes = max(1 - variances.sum(), _TINY) / max(width - count, 1)
        longest = float(np.quantile(lengths, _LONGEST_QUANTILE))
        return cls(axes.T, np.maximum(1 - off_axes / variances, 0), longest)

    def measure(self, evidence: Evidence) -> Floats:
        directions, lengths = _directions_and_lengths(evidence.cells().numbers)
        along = directions @ self.axes
        mahalanobis = 1 - (along**2 * self.slack).sum(axis=1, keepdims=True)  # squared, scaled
        excess = np.maximum(lengths / self.longest, 1)
        logged: Floats = np.log(np.hstack([mahalanobis, excess]) + _TINY)
        return logged

    def blame(self, table: EncodedTable) -> Floats:
        """None of the features is anything that a user could look at."""
        return np.zeros_like(table.numbers, float)


def _directions_and_lengths(points: Floats) -> tuple[Floats, Floats]:
    """[row, feature] and [row, 1]"""
    points = points.astype(np.float64)
    lengths = np.sqrt((points**2).sum(axis=1, keepdims=True)) + _TINY
    return points / lengths, lengths
