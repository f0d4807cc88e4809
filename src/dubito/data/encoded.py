"""A table as arrays: what the networks and the novelty signals see."""

from dataclasses import dataclass
from typing import Self

from dubito.arrays import Array, Floats, Ints

UNSEEN = 0
"""The code of a category that the training rows did not have."""

FARTHEST = 1e6
"""Scaled numbers, infinities included, are clipped to this distance from zero."""


@dataclass(frozen=True)
class TableLayout:
    """What each encoded column is. One of the user's columns may give several, as a date does."""

    number_sources: tuple[str, ...]  # the user's column behind each number
    category_sources: tuple[str, ...]  # the user's column behind each code
    cardinalities: tuple[int, ...]  # codes of each category, UNSEEN included


@dataclass(frozen=True)
class EncodedTable:
    """Rows of scaled numbers and category codes."""

    numbers: Floats  # [row, number] float32: less the median, over a robust scale; NaN if missing
    codes: Ints  # [row, category] int64; a missing cell is a level if training rows had one
    layout: TableLayout

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: Array | slice) -> Self:
        """The rows at these positions."""
        return type(self)(self.numbers[rows], self.codes[rows], self.layout)
