"""Thresholds that a new row's conformity score meets with a stated probability."""

import math
from functools import lru_cache
from statistics import NormalDist

import numpy as np

from dubito.arrays import Floats

_ROUNDING = 1e-9  # so that a target at the very edge of a bin is covered


@lru_cache  # each call of `assess` asks, and rounding to decimals is slow
def allowed_misses(rows: int, coverage: float) -> int:
    """floor((rows + 1)(1 - coverage)): the threshold is this far in from the worst score.

    At 0, no held-out score is bad enough to promise `coverage`.
    """
    return min(math.floor(round((rows + 1) * (1 - coverage), 9)), rows)


def plausibility(probabilities: Floats) -> Floats:
    """[row, class] the conformity of each label: its probability, or 1 for the likeliest.

    The likeliest label is in every set, so no set is empty. Scoring it 1 lets the threshold know
    that, where adding it to the sets afterwards would cover more than was asked.
    """
    is_likeliest = probabilities.argmax(axis=1)[:, None] == np.arange(probabilities.shape[1])
    return np.where(is_likeliest, 1.0, probabilities)


def least_plausibility(sorted_scores: Floats, coverage: float) -> float:
    """The plausibility that a label needs to be in the set; 0 if the rows are too few to say."""
    misses = allowed_misses(len(sorted_scores), coverage)
    return float(sorted_scores[misses - 1]) if misses else 0.0


def largest_residual(sorted_residuals: Floats, coverage: float) -> float:
    """The half-width, in spreads, of an interval.

    With too few rows the guarantee would need an infinite one. The largest residual is then
    extended as a Gaussian tail would be.
    """
    rows = len(sorted_residuals)
    if misses := allowed_misses(rows, coverage):
        return float(sorted_residuals[-misses])
    stretch = max(float(sorted_residuals[-1]) / _gaussian_half_width(rows / (rows + 1)), 1.0)
    return stretch * _gaussian_half_width(coverage)


def calibrated_level(sorted_ranks: Floats, level: float) -> float:
    """The level at which to read a distribution, so that its quantile at `level` is conformal.

    `sorted_ranks` are the held-out targets' own levels. With too few rows, the outermost is
    extended in proportion.
    """
    if level > 0.5:
        return 1 - calibrated_level(1 - sorted_ranks[::-1], 1 - level)
    rows = len(sorted_ranks)
    if misses := allowed_misses(rows, 1 - level):
        return float(sorted_ranks[misses - 1]) - _ROUNDING
    return min(float(sorted_ranks[0]) * (rows + 1), 1.0) * level - _ROUNDING


def _gaussian_half_width(coverage: float) -> float:
    return -NormalDist().inv_cdf((1 - coverage) / 2)
