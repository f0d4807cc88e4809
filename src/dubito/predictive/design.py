"""How much evidence some rows are, given their weights and their groups."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from dubito.arrays import Array, Floats, Ints


@dataclass(frozen=True)
class Design:
    """As a survey's. Rows of one group may all err together, so they count as one."""

    weights: Floats  # [row]
    groups: Ints  # [row] as the user stated them
    copies: Ints  # [row] equal for rows that may be copies of each other

    @classmethod
    def simple(cls, rows: int) -> Self:
        """Of independent rows that weigh alike."""
        return cls(np.ones(rows), np.arange(rows), np.arange(rows))

    def take(self, rows: Array | slice) -> Self:
        """Of the rows at these positions."""
        return type(self)(self.weights[rows], self.groups[rows], self.copies[rows])

    def standard_error(self, values: Floats) -> float:
        """Of the weighted mean of `values` [row]."""
        shares, groups = self.weights / self.weights.sum(), len(np.unique(self.groups))
        totals = np.bincount(self.groups, shares * (values - shares @ values))
        return float(np.sqrt(totals @ totals * groups / max(groups - 1, 1)))

    @cached_property
    def effective_rows(self) -> int:
        """Kish's (sum w)^2 / sum w^2 over the groups, with the weights or without if fewer."""
        if not len(self.weights):
            return 0
        totals = (np.bincount(self.groups, w) for w in (self.weights / self.weights.max(), None))
        kish = min(total.sum() ** 2 / (total @ total) for total in totals)
        return min(math.floor(round(kish, 6)), len(np.unique(self.copies)))
