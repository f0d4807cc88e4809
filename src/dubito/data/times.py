"""When each row happened: for holding out the latest rows, and for scores by period."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from dubito.arrays import Array, Bools, Floats, Ints
from dubito.data.cells import name_row
from dubito.data.encoded import EncodedTable
from dubito.data.parsing import (
    TextFormat,
    holds_numbers,
    holds_plain_numerals,
    parse_dates,
    parse_numbers,
)
from dubito.data.schema import TableSchema
from dubito.errors import InputError

LATEST_SHARE = 1 / 7
"""Of the rows, which a fit with times holds out."""

_FEWEST_STEPS, _ORDERED_STEPS = 10, 0.95
_MOST_EARLY = 0.2  # of the held-out rows, before it is worth a note


@dataclass(frozen=True)
class Times:
    """A moment for each row."""

    values: Floats  # [row] seconds since 1970 for dates, else the user's own numbers
    are_dates: bool
    name: str | None

    @classmethod
    def read(cls, column: pd.Series, trained: TextFormat | None = None) -> Self:
        """From dates, or from numbers that rise with time. No row may lack one."""
        name = None if column.name is None else str(column.name)
        column = column.rename(name or "time")
        are_dates = not (holds_numbers(column) or holds_plain_numerals(column))
        values = (parse_dates(column, trained) if are_dates else parse_numbers(column)).values
        if (gaps := ~np.isfinite(values)).any():
            raise InputError(
                f"The time column {column.name!r} has {gaps.sum():,} gap{'s' * int(gaps.sum() > 1)}"
                f", first in {name_row(column, int(gaps.argmax()))}. A row without a time is "
                "neither earlier nor later: fill in the times, or remove those rows."
            )
        return cls(values, are_dates, name)

    def take(self, rows: Array) -> Self:
        """Of the rows at these positions."""
        return replace(self, values=self.values[rows])

    def latest(self, groups: Ints, rows: int, rng: np.random.Generator) -> Bools:
        """[row] about so many of the latest. Groups stay whole, each at its mean time."""
        sizes = np.bincount(groups)
        # Of ranks, so that a wild date or the rounding of large numbers decides nothing.
        means = np.bincount(groups, np.unique(self.values, return_inverse=True)[1]) / sizes
        order = np.lexsort((rng.random(len(sizes)), -means))
        count = np.clip(np.searchsorted(np.cumsum(sizes[order]), rows) + 1, 1, len(sizes) - 1)
        return np.isin(groups, order[:count])

    def notes(self, groups: Ints) -> list[str]:
        """Refuses times that order nothing, and says if groups keep them from doing so."""
        if np.ptp(self.values) == 0:
            raise InputError(
                f"Every row has the time {self.spell(self.values[0])}, so none is later than "
                "another. Give another time column, or none."
            )
        held = self.latest(groups, round(LATEST_SHARE * len(groups)), np.random.default_rng(0))
        recent = np.sort(self.values)[-min(2 * held.sum(), len(held))]
        if (early := np.mean(self.values[held] < recent)) < _MOST_EARLY:
            return []
        return [
            f"Groups and repeated rows stay whole, and they span time, so {early:.0%} of the "
            "held-out rows are not among the latest. Check the model on a later period."
        ]

    def spell(self, value: float) -> str:
        """One moment, for a message."""
        if not self.are_dates:
            return f"{value:.10g}"
        return str(np.datetime64(int(value), "s")).removesuffix("T00:00:00").replace("T", " ")


def order_notes(schema: object, table: object) -> list[str]:
    """For a fit without times: the suggestion of a date column that orders the rows."""
    if not (isinstance(schema, TableSchema) and isinstance(table, EncodedTable)):
        return []
    for name, kind, _ in schema.describe():
        if kind == "date":
            dates = table.numbers[:, table.layout.number_sources.index(name)]
            steps = np.sign(np.diff(dates[~np.isnan(dates)]))
            moves = np.count_nonzero(steps)
            if moves >= _FEWEST_STEPS and abs(steps.sum()) >= _ORDERED_STEPS * moves:
                return [
                    f"The rows are in the order of {name!r}. If the model is for later rows, name "
                    "it with --time (time in fit): the latest rows then validate and calibrate."
                ]
    return []
