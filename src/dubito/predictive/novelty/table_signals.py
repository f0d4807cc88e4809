"""Signals on a table's own cells. Each can name the columns that make a row strange."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from dubito.anonymity import SHARED_BY, SMALLEST_CLUSTER
from dubito.arrays import Array, Bools, Floats, Ints, group_maxima, looked_up
from dubito.data.encoded import EncodedTable
from dubito.data.terms import EMPTY, UNKNOWN, rows_with_each
from dubito.predictive.geometry import (
    MOST_AXES,
    Affine,
    Gaps,
    Prototypes,
    Whitening,
    ends,
    filled,
    span,
)
from dubito.predictive.mixture import EPSILON
from dubito.predictive.novelty.detector import FEW_VALUES, MOST_LEVELS, ColumnSignal, SignalInputs
from dubito.predictive.novelty.network_signals import Uncertainty

_COMMON = 0.25  # the share of fresh rows that makes a new value ordinary
_SPIKE = 0.8  # a number that is one value this often has two levels: that value, and any other
_FAR = 3.0  # standard deviations; a level of one row in ten lies there
_NATS_OF_TEXT = 8.0  # a text of wholly new terms outweighs the range of the log uncertainty
_PRIOR_WORDS = 2  # usual ones that are added to a text, since one new word means little


@dataclass(frozen=True)
class OutOfRange(ColumnSignal):
    """How far a number lies beyond its ends or into a wide gap, as a share of the range."""

    low: Floats  # [number]
    high: Floats  # [number]
    gaps: Gaps | None = None

    @classmethod
    def fit(cls, table: EncodedTable) -> Self:
        """From the reference rows."""
        ordered = np.sort(filled(table.numbers), axis=0)
        low, high = ends(ordered)
        gaps = Gaps.find(ordered, low, high)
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
        return type(self)(low, high, gaps)

    def measure(self, rows: SignalInputs) -> Floats:
        if not len(self.low):
            return np.zeros_like(rows.cells().codes[:, :1], float)
        return _logged(self._distances(rows.cells()).max(axis=1, keepdims=True))

    def blame(self, table: EncodedTable) -> Floats:
        distances = self._distances(table)
        if self.gaps is not None:
            distances = group_maxima(distances, np.r_[np.arange(len(self.low)), self.gaps.columns])
        return np.hstack([_logged(distances), np.zeros_like(table.codes, float)])

    def _distances(self, table: EncodedTable) -> Floats:
        """[row, number + gap]"""
        numbers, spans = filled(table.numbers), span(self.low, self.high)
        beyond = np.maximum(np.maximum(self.low - numbers, numbers - self.high), 0) / spans
        parts = [beyond]
        if self.gaps is not None:
            parts.append(self.gaps.depths(numbers) / spans[self.gaps.columns])
        return np.hstack(parts)


@dataclass(frozen=True)
class Unseen(ColumnSignal):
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

    def measure(self, rows: SignalInputs) -> Floats:
        worst: Floats = self.blame(rows.cells()).max(axis=1, keepdims=True)
        return worst

    def blame(self, table: EncodedTable) -> Floats:
        starts = np.cumsum([0, *table.layout.cardinalities])[:-1]
        gaps = np.isnan(table.numbers) * self.gap_surprise
        return np.hstack([gaps, looked_up(table.codes + starts, self.level_surprise)])


@dataclass(frozen=True)
class Wording(ColumnSignal):
    """A text with more terms than is usual that the reference rows seldom had.

    A question that is out of scope may have only common words. Among many labels it shows by
    fitting none of them, so there the answer's uncertainty is added.
    """

    text: int  # which of the table's
    is_known: Bools  # [id]
    usual: float  # the share of terms that are known
    counts_uncertainty: bool

    @classmethod
    def fit(
        cls, table: EncodedTable, text: int, counts_uncertainty: bool, owners: Ints | None = None
    ) -> Self:
        """From the reference rows. Their `owners` [row] count as they did when terms were kept."""
        bag, ids = table.text(text)
        is_known = rows_with_each(ids, bag.ids.stop, owners) >= SHARED_BY
        is_known[[EMPTY, UNKNOWN]] = False
        terms = bag.kinds * max(int(np.count_nonzero(ids[:, :: bag.kinds])), 1)
        return cls(text, is_known, float(is_known[ids].sum() / terms), counts_uncertainty)

    def measure(self, rows: SignalInputs) -> Floats:
        bag, ids = rows.cells().text(self.text)
        words = (ids[:, :: bag.kinds] > EMPTY).sum(axis=1, keepdims=True)
        known = looked_up(ids, self.is_known / bag.kinds).sum(axis=1, keepdims=True)
        measures: Floats = _NATS_OF_TEXT * (self.usual * words - known) / (words + _PRIOR_WORDS)
        return measures + Uncertainty().measure(rows) if self.counts_uncertainty else measures

    def blame(self, table: EncodedTable) -> Floats:
        is_own = np.arange(table.columns) == table.layout.texts[self.text].column
        blame: Floats = np.zeros_like(table.numbers[:, :1], float) + is_own
        return blame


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
        margin = span(low, high) / 4
        low, high = low - margin, high + margin
        for text in table.layout.texts:  # a text's length is left out of the distances
            low[text.column] = high[text.column] = 0
        std = np.clip(_softened(filled(table.numbers)), low, high).std(axis=0)
        common = [_common_levels(whole, slot) for slot in range(whole.codes.shape[1])]
        common = [levels if len(levels) else np.array([-1]) for levels in common]  # never set
        categories = np.repeat(np.arange(len(common)), [len(levels) for levels in common])
        levels = np.concatenate([np.empty(0, np.int64), *common])
        return cls(low, high, np.where(std > EPSILON, std, 1.0), categories, levels, True)

    def __call__(self, table: EncodedTable) -> Floats:
        numbers = _softened(filled(table.numbers)) if self.is_softened else filled(table.numbers)
        numbers = np.clip(numbers, self.low, self.high) / self.scale
        return np.hstack([numbers, table.codes[:, self.categories] == self.levels])


@dataclass(frozen=True)
class Combination(ColumnSignal):
    """Ordinary values that do not go together: distance from all rows, and from the nearest."""

    coordinates: Coordinates
    whitening: Whitening
    prototypes: Prototypes

    width = 2

    @classmethod
    def fit(
        cls, table: EncodedTable, whole: EncodedTable, ranges: OutOfRange, rng: np.random.Generator
    ) -> Self:
        """From the reference rows."""
        coordinates = Coordinates.fit(table, whole, ranges)
        points, numbers = coordinates(table), table.numbers.shape[1]
        owners = np.r_[np.arange(numbers), numbers + coordinates.categories]
        slack, local = _rare_directions(table, whole, points, owners)
        whitening = Whitening.fit(points, slack=slack)
        local = local @ whitening.matrix
        return cls(coordinates, whitening, Prototypes.fit(whitening(points), rng, local.T @ local))

    def measure(self, rows: SignalInputs) -> Floats:
        _, lengths, distances = self._distances(rows.cells())
        return np.log1p(np.hstack([lengths, distances.min(axis=1, keepdims=True)]))

    def blame(self, table: EncodedTable) -> Floats:
        points, _, distances = self._distances(table)
        nearest = looked_up(distances.argmin(1), self.prototypes.centers)
        pulls = self.whitening.pull(points) + self.whitening.pull(points - nearest)
        numbers = table.numbers.shape[1]
        by_category = group_maxima(pulls[:, numbers:], self.coordinates.categories)
        return np.hstack([pulls[:, :numbers], by_category])

    def _distances(self, table: EncodedTable) -> tuple[Floats, Floats, Floats]:
        """The whitened points, their squared lengths [row, 1], and [row, prototype]."""
        cells, (whiten, *maps) = self.coordinates(table), self._maps
        points = whiten(cells)
        lengths = (points * points).sum(axis=1, keepdims=True)
        parts = (affine(cells if self._is_folded else points) for affine in maps)
        return points, lengths, self.prototypes.distances(lengths, *parts)

    @property
    def _is_folded(self) -> bool:
        """Whether the prototypes read the coordinates, whose many zeros compiled code skips."""
        return len(self.whitening.matrix) <= 2 * MOST_AXES

    @cached_property
    def _maps(self) -> list[Affine]:
        matrix, maps = self.whitening.matrix, self.prototypes.maps
        whiten = Affine(matrix, -self.whitening.mean @ matrix)
        return [whiten, *(affine.after(whiten) if self._is_folded else affine for affine in maps)]


def _softened(numbers: Floats) -> Floats:
    """asinh, in operators that an export has."""
    numbers = numbers.astype(np.float64)
    return np.sign(numbers) * np.log(abs(numbers) + np.sqrt(numbers * numbers + 1))


def _logged(distances: Floats) -> Floats:
    """A logarithmic scale, on which a tenth of a column's range is already far."""
    return np.log1p(10 * distances)


def _common_levels(table: EncodedTable, slot: int) -> Ints:
    """The codes of a category that distances tell apart: those whose share new rows will repeat.

    A level that is among the commonest by luck will have fewer rows, and a shared code more.
    """
    counts = np.bincount(table.codes[:, slot], minlength=table.layout.cardinalities[slot])
    counts[[table.layout.new_codes[slot], table.layout.pooled_codes[slot]]] = 0
    order = np.argsort(-counts, kind="stable")
    cut = counts[order[FEW_VALUES:]].max(initial=0)
    return order[: np.count_nonzero(counts > cut + _FAR * np.sqrt(cut))]


def _rare_directions(
    table: EncodedTable, whole: EncodedTable, points: Floats, owners: Ints
) -> tuple[Floats, Floats]:
    """[direction, axis] to widen the covariance of `points` [row, axis] by, and each cluster's.

    A level with a share p lies at a squared Mahalanobis distance of 1 / p, though a value that the
    reference rows had is not strange by itself. Each rare value gives the direction to its rows on
    its own axes, and on all axes unless the rows are so few that this would reveal them. It has no
    cluster of its own, so the clusters are widened along the whole of its column.
    `owners` [axis] are the encoded columns behind the axes.
    """
    present = (value for value in _rare_values(table, whole) if value[1].any())
    rarest = sorted(present, key=lambda value: value[1].sum())[:MOST_LEVELS]
    center = points.mean(axis=0)
    directions = [np.empty((0, len(center)))]
    for column, rows, levels in rarest:
        shift = (points[rows].mean(axis=0) - center) * np.sqrt(2 / levels)
        directions.append(shift * (owners == column))
        if rows.sum() >= SMALLEST_CLUSTER:
            directions.append(shift)
    axes = np.flatnonzero(np.isin(owners, [column for column, _, _ in rarest]))
    along_columns = points.std(axis=0) * (np.arange(len(center)) == axes[:, None])
    return np.vstack(directions), np.vstack([*directions, along_columns])


def _rare_values(table: EncodedTable, whole: EncodedTable) -> Iterator[tuple[int, Bools, int]]:
    """Each value that is rare in `whole`: its column, its rows in `table`, and a level count."""
    for column, (cells, own) in _columns_of_levels(table, whole):
        levels, counts = np.unique(cells, return_counts=True)
        for level in levels[counts < len(cells) / max(2 * len(levels), 1 + _FAR**2)]:
            yield column, own == level, len(levels)


def _columns_of_levels(
    table: EncodedTable, whole: EncodedTable
) -> Iterator[tuple[int, list[Array]]]:
    """Each category, and each number that acts as one, with its levels in `whole` and `table`."""
    numbers = [filled(rows.numbers) for rows in (whole, table)]
    distinct = 1 + np.count_nonzero(np.diff(np.sort(numbers[0], axis=0), axis=0), axis=0)
    has_spike = (numbers[0] == 0).mean(axis=0) >= _SPIKE  # 0 is the median
    for column in np.flatnonzero((distinct <= FEW_VALUES) | has_spike).tolist():
        cells = [each[:, column] for each in numbers]
        yield column, cells if distinct[column] <= FEW_VALUES else [each != 0 for each in cells]
    for slot, both in enumerate(zip(whole.codes.T, table.codes.T, strict=True)):
        common = _common_levels(whole, slot)
        yield len(distinct) + slot, [np.where(np.isin(each, common), each, -1) for each in both]
