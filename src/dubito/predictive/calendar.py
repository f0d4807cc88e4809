"""Dates outside the training period, which every row will have once a model is in use."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dubito.arrays import Bools, Floats, Ints
from dubito.data.encoded import FARTHEST, EncodedTable

_YEAR = 365.25  # days
_ORDINARY_YEARS = 5  # before and after the training period
_END_ROWS = 2  # an end skips this many, which may be mistyped, and averages the next few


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
            inset = min(_END_ROWS, len(order) // 20)
            start, end = (
                table.numbers[rows[inset : inset + _END_ROWS + 1]].mean(axis=0, dtype=np.float64)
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
        is_early, is_late = self._sides(table)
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

    def _sides(self, table: EncodedTable) -> tuple[Bools, Bools]:
        """[row, number] whether a held number's date is before the period, and after it."""
        moments = table.numbers[:, self.trends]
        return (
            self.is_held & (moments < self.first[self.trends]),
            self.is_held & (moments > self.last[self.trends]),
        )


def _steps_seen(waves: Floats, steps: int) -> int:
    """How many of a cycle's steps have rows, from their sines and cosines [row, 2]."""
    phases = np.arctan2(waves[:, 0], waves[:, 1]) / (2 * np.pi)
    return len(np.unique(np.round(phases * steps) % steps))
