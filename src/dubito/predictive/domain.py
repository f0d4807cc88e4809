"""What a network was trained on: the period of its dates, and the region of its rows.

A network's own uncertainty need not grow far from the training rows, since all its components may
agree on a wrong answer. So a row's *remoteness* is measured on its cells: the variance, as a share
of the target's, that the answer could have gained on the way from the training rows. A mixture
falls back on the target's marginal distribution as that grows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dubito.anonymity import SHARED_BY, SMALLEST_CLUSTER, blurred
from dubito.arrays import Bools, Floats, Ints
from dubito.data.encoded import FARTHEST, UNSEEN, Encoded, EncodedTable
from dubito.data.table import TableSchema
from dubito.predictive.geometry import (
    MOST_AXES,
    Gaps,
    clusters,
    ends,
    filled,
    span,
    squared_distances,
)
from dubito.predictive.mixture import EPSILON

Locate = Callable[[EncodedTable], Floats]
"""From rows to the network's answers [row, axis], as `Mixture.location` gives them."""

_YEAR = 365.25  # days
_ORDINARY_YEARS = 5  # before and after the training period
_GAIN = 3.0  # on every squared distance; chosen on the gap splits of the UCI tables
_LEAST_SLOPE = 0.1  # so that a wild value counts in a column that the network hardly uses

# A column's effect is measured by moving it in a few rows.
_MOVED_ROWS = 128
_STEP = 0.05  # of its range
_FEWEST_MOVES, _MOST_MOVES = 8, 128
_MOVED_CELLS = 10_000_000  # over all the moves


@dataclass(frozen=True)
class Calendar:
    """The training period of each date.

    A date's trend is held at the ends of that period. So are the waves of a cycle that the period
    does not cover, such as the months of one spring: to a network they are just another trend.
    """

    is_held: Bools  # [number]
    trends: Ints  # [number] the position of the trend that a held number belongs to
    first: Floats  # [number] float32, at the start of the period
    last: Floats  # [number] float32, at its end
    years: Floats  # [number] float32: years in one unit of a trend; 0 for other numbers

    @classmethod
    def fit(cls, table: EncodedTable) -> Self | None:
        """From the training rows; None if they have no date."""
        if not table.layout.dates:
            return None
        width = table.numbers.shape[1]
        is_held, trends = np.zeros(width, bool), np.arange(width)
        first, last, years = np.zeros((3, width), np.float32)
        for date in table.layout.dates:
            moments = table.numbers[:, date.trend]
            order = np.argsort(moments)[: np.count_nonzero(~np.isnan(moments))]
            if not len(order):
                continue
            # An end skips the outermost rows, which may be mistyped, and averages the next few.
            inset = min(SHARED_BY - 1, len(order) // 20)
            start, end = (
                table.numbers[rows[inset : inset + SHARED_BY]].mean(axis=0, dtype=np.float64)
                for rows in (order, order[::-1])
            )
            days = (end - start)[date.trend] / date.day
            held = [date.trend]
            for number, (period, steps) in enumerate(date.cycles):
                waves = [date.trend + 2 * number + 1, date.trend + 2 * number + 2]
                if days < period and _steps_seen(table.numbers[:, waves][order], steps) < steps:
                    held += waves
            is_held[held], trends[held] = True, date.trend
            first[held], last[held] = start[held], end[held]
            # Trends are clipped at FARTHEST, which must still be absurd if the period is minutes.
            years[date.trend] = max(1 / (_YEAR * date.day), 2 * _ORDINARY_YEARS / FARTHEST)
        return cls(is_held, trends, first, last, years)

    def held(self, table: EncodedTable) -> EncodedTable:
        """The rows for the network: no trend runs on past the training period."""
        moments = table.numbers[:, self.trends]
        is_early = self.is_held & (moments < self.first[self.trends])
        is_late = self.is_held & (moments > self.last[self.trends])
        numbers = np.where(is_early, self.first, np.where(is_late, self.last, table.numbers))
        return replace(table, numbers=numbers)

    def timeless(self, table: EncodedTable) -> EncodedTable:
        """The rows to measure distances on: a held number is 0 unless its date is absurd.

        The trend is then the years by which the date is too early or too late.
        """
        is_gap = np.isnan(table.numbers)
        numbers = np.where(is_gap, self.first, table.numbers)
        years = self.years * np.maximum(self.first - numbers, numbers - self.last)
        absurdity = np.maximum(years - _ORDINARY_YEARS, 0)
        return replace(table, numbers=np.where(self.is_held & ~is_gap, absurdity, table.numbers))


@dataclass(frozen=True)
class Familiar:
    """The columns of `always_familiar`, whose new values are expected, and their usual range."""

    numbers: Bools  # [number]
    codes: Bools  # [category]
    low: Floats  # [number] float32; other numbers have no limit
    high: Floats  # [number] float32

    @classmethod
    def fit(cls, table: EncodedTable, trained: Ints, schema: TableSchema | None) -> Self | None:
        """From the rows that the network has `trained` on; None if there is no such column."""
        if schema is None or not (names := schema.always_familiar):
            return None
        sources = table.layout.number_sources, table.layout.category_sources
        numbers, codes = (np.array([name in names for name in part], bool) for part in sources)
        # A date is held by the calendar, and the mean must stay in proportion to an exposure.
        free = {column.name for column in schema.measured if column.kind in ("date", "exposure")}
        is_held = numbers & np.array([name not in free for name in sources[0]], bool)
        limits = np.outer([-FARTHEST, FARTHEST], np.ones(len(numbers))).astype(np.float32)
        limits[:, is_held] = ends(np.sort(filled(table.numbers[:, is_held][trained]), axis=0))
        return cls(numbers, codes, *limits)

    def held(self, table: EncodedTable) -> EncodedTable:
        """The rows with these numbers clipped to their range, since a wild one raises no alarm."""
        if not self.numbers.any():
            return table
        # Not a clip, since runtimes differ in what a maximum makes of NaN.
        numbers = np.where(table.numbers > self.high, self.high, table.numbers)
        return replace(table, numbers=np.where(table.numbers < self.low, self.low, numbers))

    def blanked(self, table: EncodedTable) -> EncodedTable:
        """The rows with one value in each of these columns: the median, or the first level."""
        if self.numbers.any():
            table = replace(table, numbers=np.where(self.numbers, np.float32(0), table.numbers))
        if self.codes.any():
            table = replace(table, codes=np.where(self.codes, UNSEEN + 1, table.codes))
            table = table.without_terms(np.r_[self.numbers, self.codes])
        return table


@dataclass(frozen=True)
class Region:
    """Where the training rows lie, with each column counted by its effect on the answer.

    A monotone column does not count, or the fallback would turn its effect back towards the mean.
    """

    low: Floats  # [number]
    high: Floats  # [number]
    slopes: Floats  # [number]
    gaps: Gaps
    gap_slopes: Floats  # [gap]
    unknown: Floats  # [number + category] the variance for a gap or a level that training lacked
    axes: Ints  # the numbers with most effect
    centers: Floats  # [cluster, axis] times the slopes
    radii: Floats  # [cluster]

    @classmethod
    def fit(
        cls, table: EncodedTable, slopes: Floats, swaps: Floats, rng: np.random.Generator
    ) -> Self:
        """From the rows that the network trained on, and how far its answer moves with each column.

        `slopes` [number] are for one unit, and `swaps` [number + category] for a cell that is
        swapped for another row's. Both are in standard deviations of the target.
        """
        numbers = filled(table.without_stated().numbers).astype(np.float64)
        ordered = np.sort(numbers, axis=0)
        low, high = ends(ordered)
        slopes = np.maximum(slopes, _LEAST_SLOPE / span(low, high))
        gaps = Gaps.find(ordered, low, high)
        is_known = np.r_[np.isnan(table.numbers).any(axis=0), np.zeros(table.codes.shape[1], bool)]
        unknown = np.where(is_known, 0, swaps**2 / 2)
        axes = np.sort(np.argsort(-slopes * span(low, high), kind="stable")[:MOST_AXES])
        reach = _reach(ordered)
        balls = _balls(np.clip(numbers, *reach)[:, axes] * slopes[axes], rng)
        return cls(*reach, slopes, gaps, slopes[gaps.columns], unknown, axes, *balls)

    def around(self, table: EncodedTable) -> Self:
        """The region of other rows, with each column counted as here."""
        return self.fit(table, self.slopes, np.sqrt(2 * self.unknown), np.random.default_rng(0))

    def remoteness(self, table: EncodedTable) -> Floats:
        """[row] 0 among the training rows, and 1 where the answer may be off by one deviation."""
        is_gap = np.isnan(table.numbers)
        unknown: Floats = np.concatenate([is_gap, table.codes == UNSEEN], axis=1) @ self.unknown
        if not len(self.low):
            return unknown
        numbers = np.where(is_gap, 0, table.without_stated().numbers).astype(np.float64)
        beyond = numbers - np.minimum(np.maximum(numbers, self.low), self.high)
        by_columns = (beyond * beyond) @ self.slopes**2
        if len(self.gap_slopes):
            by_columns += self.gaps.depths(numbers) ** 2 @ self.gap_slopes**2
        points = (numbers[:, self.axes] * self.slopes[self.axes]).T  # rows last reduce faster
        squared = -2 * self.centers @ points
        squared += (points * points).sum(axis=0)
        squared += (self.centers**2).sum(axis=1, keepdims=True)
        outside = (np.sqrt(np.maximum(squared, 0)) - self.radii[:, None]).min(axis=0)
        # The two are estimates of one distance, so they are not added.
        distance = np.maximum(by_columns, np.maximum(outside, 0) ** 2)
        # A value on the edge of a gap is at 0, whatever the rounding.
        remoteness: Floats = unknown + _GAIN * np.maximum(distance - EPSILON**2, 0)
        return remoteness


@dataclass(frozen=True)
class Domain:
    """The period and the region of the training rows."""

    calendar: Calendar | None = None  # None without dates
    region: Region | None = None  # None where answers never fall back
    familiar: Familiar | None = None  # None unless some columns are always familiar

    def held(self, inputs: Encoded) -> Encoded:
        """The rows as the network is to see them."""
        if self.familiar is not None and inputs.table is not None:
            inputs = self.familiar.held(inputs.table)
        if self.calendar is None or inputs.table is None:
            return inputs
        return self.calendar.held(inputs.table)

    def timeless(self, inputs: Encoded) -> EncodedTable | None:
        """The rows as distances are to see them, if they are a table.

        Ordinary dates, the exposure and the columns that are always familiar have one value each.
        """
        return None if inputs.table is None else self._timeless(inputs.table)

    def blanked(self, inputs: Encoded) -> Encoded:
        """The rows, all alike in the columns that are always familiar."""
        if self.familiar is None or inputs.table is None:
            return inputs
        return self.familiar.blanked(inputs.table)

    def with_region(self, table: EncodedTable, locations: Locate, rng: np.random.Generator) -> Self:
        """With the region of these training rows."""
        slopes, swaps = self._effects(table, locations, rng)
        return replace(self, region=Region.fit(self._timeless(table), slopes, swaps, rng))

    def _timeless(self, table: EncodedTable) -> EncodedTable:
        if (exposure := table.layout.exposure) is not None:
            is_other = np.arange(table.numbers.shape[1]) != exposure
            table = replace(table, numbers=table.numbers * is_other)
        if self.calendar is not None:
            table = self.calendar.timeless(table)
        return table if self.familiar is None else self.familiar.blanked(table)

    def _effects(
        self, table: EncodedTable, locations: Locate, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """The `slopes` and `swaps` of `Region.fit`, from moving each column in some training rows.

        A small step finds a rough function's slope, and a swap finds a jump between clusters. In a
        wide table, columns move together and share their effect.
        """
        rows, donors = map(table.take, rng.integers(len(table), size=(2, _MOVED_ROWS)))
        # A date's trend is one value to distances, and so it stays still.
        still, swapped, values = (filled(self._timeless(x).numbers) for x in (rows, donors, table))
        low, high = ends(np.sort(values, axis=0))
        spans, width = span(low, high), len(low)
        stepped = np.clip(still + _STEP * spans * rng.choice([-1, 1], still.shape), low, high)
        stepped = np.where((low <= still) & (still <= high), stepped, still)
        moves = np.stack([stepped, swapped]) - still
        moves *= ~np.isnan(rows.numbers)  # [kind, row, number]

        before = locations(rows)
        affordable = _MOVED_CELLS // (_MOVED_ROWS * table.columns)
        probe_of = np.arange(table.columns) % np.clip(affordable, _FEWEST_MOVES, _MOST_MOVES)
        slopes, swaps = np.zeros(width), np.zeros(table.columns)
        for moved in probe_of == np.unique(probe_of)[:, None]:
            own = moves * moved[:width]
            numbers = np.vstack(list(rows.numbers + own)).astype(np.float32)
            codes = np.vstack([rows.codes, np.where(moved[width:], donors.codes, rows.codes)])
            twice = rows.take(np.tile(np.arange(len(rows)), 2))
            after = locations(replace(twice, numbers=numbers, codes=codes))
            changes = ((after.reshape(2, *before.shape) - before) ** 2).sum(axis=2).mean(axis=1)
            lengths = ((own / spans) ** 2).sum(axis=2).mean(axis=1)
            steepest = np.divide(changes, lengths, out=np.zeros(2), where=lengths > 0).max()
            slopes[moved[:width]] = np.sqrt(steepest)
            swaps[moved] = np.sqrt(changes[1] / moved.sum())
        return slopes / spans, swaps


def _steps_seen(waves: Floats, steps: int) -> int:
    """How many of a cycle's steps have rows, from their sines and cosines [row, 2]."""
    phases = np.arctan2(waves[:, 0], waves[:, 1]) / (2 * np.pi)
    return len(np.unique(np.round(phases * steps) % steps))


def _reach(ordered: Floats) -> tuple[Floats, Floats]:
    """[number] the second value from each end, and on by half of the tail that it ends.

    So a long tail reaches further than a sharp edge, and one typo not at all.
    """
    second = min(1, len(ordered) // 8)
    inner = min(SMALLEST_CLUSTER, len(ordered) // 4)
    tails = ((side[second], side[second] - side[inner]) for side in (ordered, ordered[::-1]))
    low, high = (blurred(end + tail / 2, np.abs(tail) / 2) for end, tail in tails)
    return low, high


def _balls(points: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Centers [cluster, axis], and radii [cluster] that take in all the `points`."""
    if not points.shape[1]:
        return np.zeros((1, 0)), np.zeros(1)
    centers = np.array([cluster.mean(axis=0) for cluster in clusters(points, rng)])
    squared, radii = squared_distances(points, centers), np.zeros(len(centers))
    np.maximum.at(radii, squared.argmin(axis=1), np.sqrt(np.maximum(squared.min(axis=1), 0)))
    # A little beyond the farthest row, whose distance an exact radius would reveal.
    return centers, blurred(1.03 * radii, 0.04 * radii)
