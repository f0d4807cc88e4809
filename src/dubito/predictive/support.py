"""Where each number's training values lie: between two ends, and outside a few wide gaps."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dubito.anonymity import SHARED_BY, SMALLEST_CLUSTER, shared_mean, winsorised
from dubito.arrays import Floats, Ints

_END_SHARE = 0.005
_MOST_GAPS = 256
_GRID = 256  # steps in a range; a gap must be several of them wide


def filled(numbers: Floats) -> Floats:
    """Missing cells become the median, which is 0."""
    values: Floats = np.where(np.isnan(numbers), 0, numbers)
    return values


def ends(ordered: Floats) -> tuple[Floats, Floats]:
    """[number] the low and the high end of each sorted column of `ordered` [row, number].

    An end is a mean of the outermost values, so one typo does not move it and it is no row. It
    reaches at least as far as any value that several rows share, however rare that is.
    """
    few = min(SMALLEST_CLUSTER, len(ordered) // 4)
    count = max(few, int(_END_SHARE * len(ordered)), 2)
    pulled = winsorised(ordered)
    low, high = shared_mean(pulled[:count]), shared_mean(pulled[-count:])
    values = ordered[SHARED_BY - 1 :]
    is_shared = values == ordered[: len(values)]
    return (
        np.minimum(low, values.min(axis=0, where=is_shared, initial=np.inf)),
        np.maximum(high, values.max(axis=0, where=is_shared, initial=-np.inf)),
    )


@dataclass(frozen=True)
class Gaps:
    """Stretches between neighbouring training values."""

    columns: Ints  # [gap] positions among the numbers
    starts: Floats  # [gap]
    stops: Floats  # [gap]

    @classmethod
    def find(cls, ordered: Floats, low: Floats, high: Floats, least: float) -> Self:
        """Those between the ends that take more than the share `least` of that range."""
        inside = np.clip(ordered, low, high)
        shares = np.diff(inside, axis=0) / np.where(high > low, high - low, 1.0)
        rows, columns = np.nonzero(shares > least)
        widest = np.argsort(-shares[rows, columns], kind="stable")[:_MOST_GAPS]
        rows, columns = rows[widest], columns[widest]
        # The edges move inwards onto a grid, so that they are no row's own cells.
        origin, step = low[columns], (high - low)[columns] / _GRID
        starts = np.ceil((inside[rows, columns] - origin) / step)
        stops = np.floor((inside[rows + 1, columns] - origin) / step)
        return cls(columns, origin + step * starts, origin + step * stops)

    def depths(self, numbers: Floats) -> Floats:
        """[row, gap] (x - start)(stop - x) / (stop - start) in a gap, and 0 outside it.

        Near an edge that is the distance from it, and in the middle a quarter of the width.
        """
        past = numbers[:, self.columns] - self.starts
        depths: Floats = np.maximum(past - past * past / (self.stops - self.starts), 0)
        return depths
