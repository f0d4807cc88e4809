"""Signals on a table's own cells. Each can name the columns that make a row strange."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dubito.arrays import Floats, Ints, group_maxima, looked_up
from dubito.data.encoded import EncodedTable
from dubito.predictive.novelty.geometry import Prototypes, Whitening
from dubito.predictive.novelty.rarity import common_levels, rare_directions
from dubito.predictive.novelty.signal import Evidence, Signal
from dubito.predictive.support import Gaps, ends, filled

_WIDE_GAP = 0.1  # of a column's range
_COMMON = 0.25  # the share of fresh rows that makes a new value ordinary


def fit_table_signals(
    table: EncodedTable, whole: EncodedTable, rng: np.random.Generator
) -> list[Signal]:
    """Every signal of this module, fitted on the reference rows in `table`.

    Which levels are common, and how often one is new, is judged on the `whole` of them. A fold
    would choose just the levels that its own held-out rows lack, and those would look too ordinary.
    """
    ranges = OutOfRange.fit(table)
    return [ranges, Unseen.fit(table, whole), Combination.fit(table, whole, ranges, rng)]


@dataclass(frozen=True)
class OutOfRange:
    """How far a number lies beyond its ends or into a wide gap, as a share of the range."""

    low: Floats  # [number]
    high: Floats  # [number]
    gaps: Gaps | None = None

    @classmethod
    def fit(cls, table: EncodedTable) -> Self:
        """From the reference rows."""
        ordered = np.sort(filled(table.numbers), axis=0)
        low, high = ends(ordered)
        gaps = Gaps.find(ordered, low, high, _WIDE_GAP)
        return cls(low, high, gaps if len(gaps.columns) else None)

    def including(self, fresh: EncodedTable) -> Self:
        """With the ends moved, and the gaps closed, where many `fresh` rows lie."""
        numbers = filled(fresh.numbers)
        low, high = ends(np.sort(numbers, axis=0))
        low = np.where((numbers < self.low).mean(axis=0) >= _COMMON, low, self.low)
        high = np.where((numbers > self.high).mean(axis=0) >= _COMMON, high, self.high)
        if (gaps := self.gaps) is not None:
            is_open = (gaps.depths(numbers) > 0).mean(axis=0) < _COMMON
            gaps = Gaps(gaps.columns[is_open], gaps.starts[is_open], gaps.stops[is_open])
            gaps = gaps if is_open.any() else None
        return replace(self, low=low, high=high, gaps=gaps)

    @property
    def span(self) -> Floats:
        """[number] the length of each range; 1 for a column that is constant here."""
        return np.where(self.high > self.low, self.high - self.low, 1.0)

    def measure(self, evidence: Evidence) -> Floats:
        worst = self._distances(evidence.cells()).max(axis=1, keepdims=True)
        return _logged(worst)

    def blame(self, table: EncodedTable) -> Floats:
        distances = self._distances(table)[:, 1:]
        if self.gaps is not None:
            distances = group_maxima(distances, np.r_[np.arange(len(self.low)), self.gaps.columns])
        return np.hstack([_logged(distances), np.zeros_like(table.codes, float)])

    def _distances(self, table: EncodedTable) -> Floats:
        """[row, 1 + number + gap] the first is 0, for a table without numbers."""
        numbers = filled(table.numbers)
        beyond = np.maximum(np.maximum(self.low - numbers, numbers - self.high), 0) / self.span
        parts = [np.zeros_like(beyond.sum(axis=1, keepdims=True)), beyond]
        if self.gaps is not None:
            parts.append(self.gaps.depths(numbers) / self.span[self.gaps.columns])
        return np.hstack(parts)


@dataclass(frozen=True)
class Unseen:
    """A category, or a gap in a number, that the reference rows never had."""

    gap_surprise: Floats  # [number] nats; 0 where the reference had gaps
    level_surprise: Floats  # [level] nats, all categories end to end; 0 for a level it knew

    @classmethod
    def fit(cls, table: EncodedTable, whole: EncodedTable) -> Self:
        """Good-Turing: a new row is new about as often as one of these would be without itself.

        The schema keeps no level of one row, so a fold of the reference must not know one either.
        """
        most, layout = np.log(len(whole) + 1), table.layout
        surprises = [np.empty(0)]
        for slot, levels in enumerate(layout.cardinalities):
            own, counts = (np.bincount(t.codes[:, slot], minlength=levels) for t in (table, whole))
            is_new = np.arange(levels) == layout.new_codes[slot]
            surprise = most - np.log1p(counts[is_new | (counts <= 2)].sum())
            surprises.append((is_new | (own <= 1)) * surprise)
        return cls(most * ~np.isnan(table.numbers).any(axis=0), np.concatenate(surprises))

    def including(self, fresh: EncodedTable) -> Self:
        """With no surprise at what many `fresh` rows have."""
        sized = zip(fresh.codes.T, fresh.layout.cardinalities, strict=True)
        counts = np.concatenate([np.empty(0), *(np.bincount(c, minlength=n) for c, n in sized)])
        return type(self)(
            self.gap_surprise * (np.isnan(fresh.numbers).mean(axis=0) < _COMMON),
            self.level_surprise * (counts < _COMMON * len(fresh)),
        )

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
    is_softened: bool = False  # long tails are pulled in, or they would hide every relation

    @classmethod
    def fit(cls, table: EncodedTable, whole: EncodedTable, ranges: OutOfRange) -> Self:
        """Numbers are clipped a little outside their range; beyond is `OutOfRange`'s business."""
        low, high = _softened(ranges.low), _softened(ranges.high)
        margin = np.where(high > low, high - low, 1.0) / 4
        low, high = low - margin, high + margin
        std = np.clip(_softened(filled(table.numbers)), low, high).std(axis=0)
        common = [common_levels(whole, slot) for slot in range(whole.codes.shape[1])]
        common = [levels if len(levels) else np.array([-1]) for levels in common]  # never set
        categories = np.repeat(np.arange(len(common)), [len(levels) for levels in common])
        levels = np.concatenate([np.empty(0, np.int64), *common])
        return cls(low, high, np.where(std > 1e-6, std, 1.0), categories, levels, True)

    def __call__(self, table: EncodedTable) -> Floats:
        numbers = _softened(filled(table.numbers)) if self.is_softened else filled(table.numbers)
        numbers = np.clip(numbers, self.low, self.high) / self.scale
        return np.hstack([numbers, table.codes[:, self.categories] == self.levels])


@dataclass(frozen=True)
class Combination:
    """Ordinary values that do not go together: distance from all rows, and from the nearest."""

    coordinates: Coordinates
    whitening: Whitening
    prototypes: Prototypes

    @classmethod
    def fit(
        cls, table: EncodedTable, whole: EncodedTable, ranges: OutOfRange, rng: np.random.Generator
    ) -> Self:
        """From the reference rows."""
        coordinates = Coordinates.fit(table, whole, ranges)
        points = coordinates(table)
        numbers = table.numbers.shape[1]
        slack, local = rare_directions(
            table, whole, points, np.r_[np.arange(numbers), numbers + coordinates.categories]
        )
        whitening = Whitening.fit(points, slack=slack)
        local = local @ whitening.matrix
        return cls(coordinates, whitening, Prototypes.fit(whitening(points), rng, local.T @ local))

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


def _softened(numbers: Floats) -> Floats:
    """asinh, in operators that an export has."""
    numbers = numbers.astype(np.float64)
    size = np.log(abs(numbers) + np.sqrt(numbers * numbers + 1))
    return np.where(numbers < 0, -size, size)


def _logged(distances: Floats) -> Floats:
    """A tenth of the range is already far."""
    logged: Floats = np.log1p(10 * distances)
    return logged
