"""The columns of `always_familiar`, whose new values are expected."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dubito.arrays import Bools, Floats, Ints
from dubito.data.encoded import FARTHEST, UNSEEN, EncodedTable
from dubito.data.table import TableSchema
from dubito.predictive.geometry import ends, filled


@dataclass(frozen=True)
class Familiar:
    """Where they are among the encoded columns, and the training range of their numbers."""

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
        """The rows for the network. No warning would follow a wild value, so none may reach it."""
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
