"""Signals on a table's own cells. Each can name the columns that make a row strange."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dubito.arrays import Floats, Ints, group_maxima, looked_up
from dubito.data.encoded import EncodedTable
from dubito.predictive.novelty.geometry import SMALLEST_CLUSTER, Prototypes, Whitening
from dubito.predictive.novelty.signal import Evidence, Signal

_END_SHARE = 0.005
_MOST_LEVELS = 16  # of one category, in distances


def fit_table_signals(table: EncodedTable, rng: np.random.Generator) -> list[Signal]:
    """Every signal of this module, fitted on the reference rows."""
    ranges = OutOfRange.fit(table)
    return [ranges, Unseen.fit(table), Combination.fit(table, ranges, rng)]


@dataclass(frozen=True)
class OutOfRange:
    """How far a number lies beyond its column's ends, in lengths of that range."""

    low: Floats  # [number]
    high: Floats  # [number]

    @classmethod
    def fit(cls, table: EncodedTable) -> Self:
        """An end is a mean of the outermost values: one typo moves it little, and it is no row."""
        ordered = np.sort(_filled(table.numbers), axis=0)
        few = min(SMALLEST_CLUSTER, len(table) // 4)
        count = max(few, int(_END_SHARE * len(table)), 2)
        return cls(*(end.mean(0, dtype=np.float64) for end in (ordered[:count], ordered[-count:])))

    @property
    def span(self) -> Floats:
        """[number] the length of each range; 1 for a column that is constant here."""
        return np.where(self.high > self.low, self.high - self.low, 1.0)

    def measure(self, evidence: Evidence) -> Floats:
        worst: Floats = self.blame(evidence.cells()).max(axis=1, keepdims=True)
        return worst

    def blame(self, table: EncodedTable) -> Floats:
        beyond = np.maximum(self.low - table.numbers, table.numbers - self.high) / self.span
        beyond = np.where(np.isnan(table.numbers), 0, np.maximum(beyond, 0))
        # A tenth of the range is already far.
        return np.hstack([np.log1p(10 * beyond), np.zeros_like(table.codes, float)])


@dataclass(frozen=True)
class Unseen:
    """A category, or a gap in a number, that the reference rows never had."""

    gap_surprise: Floats  # [number] nats; 0 where the reference had gaps
    level_surprise: Floats  # [level] nats, all categories end to end; 0 for a level it had

    @classmethod
    def fit(cls, table: EncodedTable) -> Self:
        """Good-Turing: something new is about as likely as what was seen exactly once."""
        most = np.log(len(table) + 1)
        surprises = [np.empty(0)]
        for codes, levels in zip(table.codes.T, table.layout.cardinalities, strict=True):
            counts = np.bincount(codes, minlength=levels)
            surprises.append((counts == 0) * (most - np.log1p(np.count_nonzero(counts == 1))))
        return cls(most * ~np.isnan(table.numbers).any(axis=0), np.concatenate(surprises))

    def measure(self, evidence: Evidence) -> Floats:
        worst: Floats = self.blame(evidence.cells()).max(axis=1, keepdims=True)
        return worst

    def blame(self, table: EncodedTable) -> Floats:
        starts = np.cumsum([0, *table.layout.cardinalities])[:-1]
        gaps = np.isnan(table.numbers) * self.gap_surprise
        return np.hstack([gaps, looked_up(table.codes + starts, self.level_surprise)])


@dataclass(frozen=True)
class Coordinates:
    """Rows as points: standardised numbers, and an indicator for each common level."""

    low: Floats  # [number]
    high: Floats  # [number]
    scale: Floats  # [number]
    categories: Ints  # [indicator] the category that each indicator looks at
    levels: Ints  # [indicator] the code that sets it

    @classmethod
    def fit(cls, table: EncodedTable, ranges: OutOfRange) -> Self:
        """Numbers are clipped a little outside their range; beyond is `OutOfRange`'s business."""
        low, high = ranges.low - ranges.span / 4, ranges.high + ranges.span / 4
        std = np.clip(_filled(table.numbers), low, high).std(axis=0)
        common = [_common_levels(codes) for codes in table.codes.T]
        categories = np.repeat(np.arange(len(common)), [len(levels) for levels in common])
        levels = np.concatenate([np.empty(0, np.int64), *common])
        return cls(low, high, np.where(std > 1e-6, std, 1.0), categories, levels)

    def __call__(self, table: EncodedTable) -> Floats:
        numbers = np.clip(_filled(table.numbers), self.low, self.high) / self.scale
        return np.hstack([numbers, table.codes[:, self.categories] == self.levels])


@dataclass(frozen=True)
class Combination:
    """Ordinary values that do not go together: distance from all rows, and from the nearest."""

    coordinates: Coordinates
    whitening: Whitening
    prototypes: Prototypes

    @classmethod
    def fit(cls, table: EncodedTable, ranges: OutOfRange, rng: np.random.Generator) -> Self:
        """From the reference rows."""
        coordinates = Coordinates.fit(table, ranges)
        points = coordinates(table)
        whitening = Whitening.fit(points)
        return cls(coordinates, whitening, Prototypes.fit(whitening(points), rng))

    def measure(self, evidence: Evidence) -> Floats:
        points = self.whitening(self.coordinates(evidence.cells()))
        nearest = self.prototypes.distances(points).min(axis=1)
        squared: Floats = np.column_stack([(points**2).sum(axis=1), nearest])
        return np.log1p(squared)

    def blame(self, table: EncodedTable) -> Floats:
        points = self.whitening(self.coordinates(table))
        nearest = looked_up(self.prototypes.distances(points).argmin(1), self.prototypes.centers)
        pulls = self.whitening.pull(points) + self.whitening.pull(points - nearest)
        numbers = table.numbers.shape[1]
        by_category = group_maxima(pulls[:, numbers:], self.coordinates.categories)
        return np.hstack([pulls[:, :numbers], by_category])


def _filled(numbers: Floats) -> Floats:
    """Gaps become the median, which is 0."""
    filled: Floats = np.where(np.isnan(numbers), 0, numbers)
    return filled


def _common_levels(codes: Ints) -> Ints:
    return np.argsort(-np.bincount(codes), kind="stable")[:_MOST_LEVELS]
