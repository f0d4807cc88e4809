"""Numbers that act as categories: a stormy day, a round amount, a code."""

from typing import final

import numpy as np
import torch
from torch import Tensor, nn

from dubito.data.encoded import EncodedTable
from dubito.nn.inputs import TableTensors
from dubito.nn.layers import float_buffer, index_buffer

_FEWEST_DISTINCT = 32  # for fewer, a few ramps or splits tell all the values apart
_FEWEST_ROWS, _MOST_VALUES = 10, 1_024
_FEWEST_REPEATED = 8
_END_ROWS = 5  # `Calendar` takes its ends from so many
_ROUNDING = 1e-4  # in scaled units; a value that has been stored as float32 is still that value


@final
class RepeatedValues(nn.Module):
    """One-hot flags for the values that many training rows share, in columns of many values.

    A column's outermost values get none, since dates past the training period are held there.
    """

    def __init__(self, table: EncodedTable) -> None:
        super().__init__()
        found = []
        for j, column in enumerate(table.numbers.T):
            values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
            below = counts.cumsum() - counts
            is_inner = np.minimum(below, counts.sum() - counts - below) >= _END_ROWS
            common = np.flatnonzero(is_inner & (counts >= _FEWEST_ROWS))
            common = common[np.diff(values[common], prepend=-np.inf) > 2 * _ROUNDING]
            if len(values) >= _FEWEST_DISTINCT and len(common) >= _FEWEST_REPEATED:
                found += [(-counts[i], j, values[i]) for i in common]
        kept = sorted(found)[:_MOST_VALUES]
        self.columns = index_buffer([j for _, j, _ in kept])  # [value]
        self.values = float_buffer([value for *_, value in kept])

    def __len__(self) -> int:
        return len(self.values)

    def forward(self, table: TableTensors) -> Tensor:
        """-> [row, value]"""
        return (
            (table.numbers.index_select(1, self.columns) - self.values).abs() < _ROUNDING
        ).float()

    def codes(self, table: TableTensors) -> Tensor:
        """[row, column that has such values] 0, or one more than the number of the row's value."""
        in_column: Tensor = self.columns[:, None] == self.columns.unique()
        return (
            self.forward(table) @ (in_column * torch.arange(1.0, len(self) + 1)[:, None])
        ).long()
