"""Conformal thresholds that hold within each subgroup.

Each level has thresholds from its own rows, and a row takes the highest of its levels' (Barber,
Candès, Ramdas and Tibshirani, 2021). With several columns, that alone would cover too much: one
hard region raises the threshold of both sexes, and so of every easy region. So the scores are first
shifted by a sum of one term for each level, fitted to the quantile that is asked for (Jung, Noarov,
Ramalingam and Roth, 2023). After that the levels' thresholds nearly agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Self

import numpy as np

from dubito.arrays import Floats, Ints, looked_up
from dubito.predictive.conformal import FEWEST_ROWS, Design, Thresholds, bands_within

_ROUNDS = 4  # of fitting each column's shifts in turn
_BEYOND_ALL = 1e6  # stands for an infinite threshold, since scores are logarithms


@dataclass(frozen=True)
class LevelThresholds:
    """Those of one nonconformity score."""

    shifts: Floats  # [level]
    own: tuple[Thresholds, ...]  # [level] of its rows' scores, less all their shifts

    @classmethod
    def of(cls, scores: Floats, design: Design, share: float, earlier: Self | None = None) -> Self:
        """As `Thresholds.of`. `earlier` rows count too, and keep their shifts."""
        assert design.levels is not None
        shifts = _shifts(scores, design, share) if earlier is None else earlier.shifts
        shifted = scores - shifts[design.levels].sum(axis=1)
        return cls(shifts, within_levels(shifted, design, share, earlier.own if earlier else ()))

    def bars(self, share: float, levels: Ints) -> Floats:
        """[row] from `levels` [row, column]. It is beyond any score if a level has too few rows."""
        own = np.minimum([each.bar(share) for each in self.own], _BEYOND_ALL)
        shifts = looked_up(levels, self.shifts).sum(axis=1)
        bars: Floats = shifts + looked_up(levels, own).max(axis=1)
        return bars


def level_thresholds(
    scores: Sequence[Floats],
    design: Design,
    shares: Sequence[float],
    earlier: Sequence[LevelThresholds],
) -> tuple[LevelThresholds, ...]:
    """For each of a task's `scores` [row], and the `shares` that it may miss, or none."""
    if design.levels is None:
        return ()
    each = zip_longest(scores, shares, earlier)
    return tuple(LevelThresholds.of(new, design, share, known) for new, share, known in each)


def within_levels(
    scores: Floats, design: Design, share: float, earlier: Sequence[Thresholds] = ()
) -> tuple[Thresholds, ...]:
    """[level] Level 0 has none, and nor has one whose rows are so few that they would show."""
    if design.levels is None:
        return ()
    found = [Thresholds()]
    for level in range(1, design.level_count):
        own = (design.levels == level).any(axis=1)
        known = earlier[level] if earlier else Thresholds()
        has_enough = known.rows or own.sum() >= FEWEST_ROWS
        found.append(
            Thresholds.of(scores[own], design.take(own), share, known) if has_enough else known
        )
    return tuple(found)


def bands_by_level(levels: Ints, values: Floats) -> tuple[Ints, Ints]:
    """[row] bands of rows that share their `levels`, and [band, column] the commonest in each."""
    bands = bands_within(np.unique(levels, axis=0, return_inverse=True)[1].ravel(), values)
    parts = (levels[bands == band].T for band in range(bands.max() + 1))
    return bands, np.array([[np.bincount(column).argmax() for column in own] for own in parts])


def _shifts(scores: Floats, design: Design, share: float) -> Floats:
    """[level] a quantile regression on the levels, by coordinate descent. One column needs none."""
    shifts, levels = np.zeros(design.level_count), design.levels
    assert levels is not None
    for column in [*levels.T] * _ROUNDS if levels.shape[1] > 1 else ():
        residuals = scores - shifts[levels].sum(axis=1)
        own = within_levels(residuals, replace(design, levels=column[:, None]), share)
        shifts += np.nan_to_num([each.bar(share) for each in own], posinf=0)
    return shifts
