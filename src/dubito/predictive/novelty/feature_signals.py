"""The signal for a backbone's features, whose meaning lies in their direction."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dubito.arrays import Floats
from dubito.data.encoded import EncodedTable
from dubito.predictive.novelty.network_signals import Uncertainty
from dubito.predictive.novelty.signal import Evidence

_MOST_AXES = 64
_ROWS_PER_AXIS = 4
_RIDGE = 8.0  # in mean variances. The strong axes tell kinds of image apart; the rest is noise
_UNCERTAINTY_SAY = 0.4  # against the direction's, in standard deviations
_LONGEST_QUANTILE = 0.99
_TINY = 1e-6


@dataclass(frozen=True)
class Direction:
    """Two measures of a row: how odd its direction is, and by how much it is too long.

    A foreign image excites few of the features that tell the classes apart, so it lies near the
    centre, where a plain distance would call it ordinary.
    """

    axes: Floats  # [feature, axis] the principal ones
    slack: Floats  # [axis] the share of a row's square along this axis that is forgiven
    longest: float
    of_uncertainty: float = 0.0  # in format 1 that was a signal by itself

    @classmethod
    def fit(cls, reference: Evidence) -> Self:
        """A ridge Mahalanobis distance among the reference rows' directions.

        The head's uncertainty is added to it: for an unseen class each is weak evidence, and their
        errors differ.
        """
        from sklearn.utils.extmath import randomized_svd  # prediction does without scikit-learn

        directions, lengths = _directions_and_lengths(reference.cells().numbers)
        rows, width = directions.shape
        count = max(min(_MOST_AXES, rows // _ROWS_PER_AXIS, width // 2), 1)
        _, spreads, axes = randomized_svd(directions, count, n_iter=3, random_state=0)
        variances = spreads**2 / rows
        longest = float(np.quantile(lengths, _LONGEST_QUANTILE))
        alone = cls(axes.T, variances / (variances + _RIDGE / width), longest)
        own, doubt = (signal.measure(reference)[:, 0].std() for signal in (alone, Uncertainty()))
        return replace(alone, of_uncertainty=float(_UNCERTAINTY_SAY * own / max(doubt, 1.0)))

    def measure(self, evidence: Evidence) -> Floats:
        directions, lengths = _directions_and_lengths(evidence.cells().numbers)
        along = directions @ self.axes
        mahalanobis = 1 - (along**2 * self.slack).sum(axis=1, keepdims=True)  # squared, scaled
        oddness = np.log(mahalanobis + _TINY) + self.of_uncertainty * Uncertainty().measure(
            evidence
        )
        return np.hstack([oddness, np.log(np.maximum(lengths / self.longest, 1) + _TINY)])

    def blame(self, table: EncodedTable) -> Floats:
        """None of the features is anything that a user could look at."""
        return np.zeros_like(table.numbers, float)


def _directions_and_lengths(points: Floats) -> tuple[Floats, Floats]:
    """[row, feature] and [row, 1]"""
    points = points.astype(np.float64)
    lengths = np.sqrt((points**2).sum(axis=1, keepdims=True)) + _TINY
    return points / lengths, lengths
