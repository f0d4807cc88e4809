"""Far from the training rows, an answer widens, and then falls back on the target's distribution.

A network's own uncertainty need not grow there, since all its components may agree on a wrong
answer. So a row's *remoteness* is measured on its cells: the variance, as a share of the target's,
that the answer could have gained on the way from the training rows. `Shares` turns that into the
weights with which a mixture blends in the target's marginal distribution.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from dubito.anonymity import SMALLEST_CLUSTER, blurred
from dubito.arrays import Array, Floats, Ints
from dubito.data.encoded import UNSEEN, EncodedTable
from dubito.predictive.novelty.geometry import cluster_means
from dubito.predictive.support import Gaps, ends, filled

# These four were chosen on the gap splits of boston, energy, kin8nm and naval.
_GAIN = 3.0  # on every squared distance
_LETTING_GO = 3.0  # the remoteness at which the network keeps 1 / e of its weight
_LEAST_SLOPE_IN_GAP = 1.0  # standard deviations of the target over a column's range
_WITHIN_REACH = 0.99  # of the training rows lie within the smallest radius of a prototype

_LEAST_SLOPE = 0.1  # so that a wild value counts in a column that the network hardly uses
_WIDE_GAP = 0.05  # of a column's range
_MOST_AXES = 32
_ROWS_PER_PROTOTYPE = 15
_SLACK = 1e-4  # more than float32 rounds away


@dataclass(frozen=True)
class Shares:
    """What remoteness does to an answer. All are [row]."""

    kept: Floats  # the weight that stays with the network; the marginal has the rest
    variance: Floats  # added around the network's answer, as a share of the target's

    @classmethod
    def of(cls, remoteness: Floats) -> Self:
        """The weight falls late, so that a near row keeps its mean, and fast, to stop a runaway."""
        return cls(np.exp(-((remoteness / _LETTING_GO) ** 2)), remoteness / (1 + remoteness))

    @property
    def kept_by_classes(self) -> Floats:
        """Classes cannot widen. Giving a share s to the base rates adds about 2s of variance."""
        return self.kept * (1 - self.variance / 2)


@dataclass(frozen=True)
class Effects:
    """How far the answer moves with each column, in standard deviations of the target."""

    slopes: Floats  # [number] for one unit
    swaps: Floats  # [number + category] when the cell is swapped for another row's


@dataclass(frozen=True)
class Region:
    """Where the training rows lie, with each column counted by its effect on the answer."""

    low: Floats  # [number]
    high: Floats  # [number]
    slopes: Floats  # [number]
    gaps: Gaps
    gap_slopes: Floats  # [gap]
    unknown: Floats  # [number + category] the variance for a gap or a level that training lacked
    axes: Ints  # the numbers with most effect
    centers: Floats  # [prototype, axis] times the slopes
    radii: Floats  # [prototype]

    @classmethod
    def fit(cls, table: EncodedTable, effects: Effects, rng: np.random.Generator) -> Self:
        """From the rows that the network trained on."""
        numbers = filled(table.numbers).astype(np.float64)
        ordered = np.sort(numbers, axis=0)
        low, high = ends(ordered)
        span = np.where(high > low, high - low, 1.0)
        slopes = np.maximum(effects.slopes, _LEAST_SLOPE / span)
        gaps = Gaps.find(ordered, low, high, _WIDE_GAP)
        gap_slopes = np.hypot(slopes, _LEAST_SLOPE_IN_GAP / span)[gaps.columns]
        is_known = np.r_[np.isnan(table.numbers).any(axis=0), np.zeros(table.codes.shape[1], bool)]
        axes = np.sort(np.argsort(-slopes * span, kind="stable")[:_MOST_AXES])
        reach = _reach(ordered)
        return cls(
            *reach,
            slopes,
            gaps,
            gap_slopes,
            np.where(is_known, 0, effects.swaps**2 / 2),
            axes,
            *_prototypes(np.clip(numbers, *reach)[:, axes] * slopes[axes], rng),
        )

    def around(self, table: EncodedTable) -> Self:
        """The region of other rows, with each column counted as here."""
        effects = Effects(self.slopes, np.sqrt(2 * self.unknown))
        return self.fit(table, effects, np.random.default_rng(0))

    def remoteness(self, table: EncodedTable) -> Floats:
        """[row] 0 among the training rows, and 1 where the answer may be a deviation off."""
        is_gap = np.isnan(table.numbers)
        unknown: Floats = np.concatenate([is_gap, table.codes == UNSEEN], axis=1) @ self.unknown
        if not len(self.low):
            return unknown
        numbers = np.where(is_gap, 0, table.numbers).astype(np.float64)
        beyond = numbers - np.minimum(np.maximum(numbers, self.low), self.high)
        by_columns = (beyond * beyond) @ self.slopes**2
        if len(self.gap_slopes):
            by_columns += self.gaps.depths(numbers) ** 2 @ self.gap_slopes**2
        points = (numbers[:, self.axes] * self.slopes[self.axes]).T  # rows last reduce faster
        squared = -2 * self.centers @ points
        squared += (points * points).sum(axis=0)
        squared += self._squared_centers
        outside = (np.sqrt(np.maximum(squared, 0)) - self.radii[:, None]).min(axis=0)
        # Both measure the same way from the rows, so they are not added.
        remoteness: Floats = unknown + _GAIN * np.maximum(by_columns, np.maximum(outside, 0) ** 2)
        return remoteness

    def remoteness_of_batch(self, table: EncodedTable) -> Floats:
        """The same, several times faster: most rows can be seen to be at 0 in float32."""
        if not len(self.low):
            return self.remoteness(table)
        columns, least, most, starts, stops, slopes, centers, reach = self._screen
        # [cell, row] in float32, where a gap fails every test
        cells = np.concatenate([table.numbers.T, table.codes.T], dtype=np.float32)
        in_gaps, points = cells.take(columns, axis=0), cells.take(self.axes, axis=0) * slopes
        room = centers @ np.concatenate([points, points * points])
        tests = [least <= cells, cells <= most, (in_gaps <= starts) | (stops <= in_gaps)]
        tests.append((room > reach).any(axis=0, keepdims=True))
        is_inside: Any = np.concatenate(tests).all(axis=0)
        remoteness = np.zeros(len(is_inside))
        if not is_inside.all():
            remoteness[~is_inside] = self.remoteness(table.take(~is_inside))
        return remoteness

    @cached_property
    def _screen(self) -> tuple[Array, ...]:
        """A point p is within the radius r of a center c if 2 c.p - p.p > c.c - r r."""
        codes = np.ones(len(self.unknown) - len(self.low))
        least, most = np.r_[self.low, (UNSEEN + 1) * codes], np.r_[self.high, np.inf * codes]
        bounds = (least, most, self.gaps.starts, self.gaps.stops, self.slopes[self.axes])
        centers = np.hstack([2 * self.centers, np.full_like(self.centers, -1 - _SLACK)])
        reach = (1 + _SLACK) * self._squared_centers - (1 - _SLACK) * self.radii[:, None] ** 2
        parts = (*(part[:, None] for part in bounds), centers, reach)
        return self.gaps.columns, *(part.astype(np.float32) for part in parts)

    @cached_property
    def _squared_centers(self) -> Floats:
        squared: Floats = (self.centers**2).sum(axis=1, keepdims=True)
        return squared


def _reach(ordered: Floats) -> tuple[Floats, Floats]:
    """[number] the second value from each end, and on by half of the tail that it ends.

    So a long tail reaches further than a sharp edge, and one typo not at all.
    """
    second = min(1, len(ordered) // 8)
    inner = min(SMALLEST_CLUSTER, len(ordered) // 4)
    tails = ((side[second], side[second] - side[inner]) for side in (ordered, ordered[::-1]))
    low, high = (blurred(end + tail / 2, np.abs(tail) / 2) for end, tail in tails)
    return low, high


def _prototypes(points: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Centers [prototype, axis], and radii [prototype] that take in all their `points`."""
    if not points.shape[1]:
        return np.zeros((1, 0)), np.zeros(1)
    centers = cluster_means(points, rng, _ROWS_PER_PROTOTYPE)
    squared = (points**2).sum(axis=1)[:, None] - 2 * points @ centers.T + (centers**2).sum(axis=1)
    distances = np.sqrt(np.maximum(squared.min(axis=1), 0))
    radii = np.full(len(centers), np.quantile(distances, _WITHIN_REACH))
    np.maximum.at(radii, squared.argmin(axis=1), distances)
    # Beyond the farthest row, which an exact radius would give away, and where rounding decides.
    return centers, blurred(1.03 * radii, 0.04 * radii)
