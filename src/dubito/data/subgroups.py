"""The columns named in `subgroups`, and the level of each row in them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Self

import numpy as np
import pandas as pd

from dubito.anonymity import SHARED_BY
from dubito.arrays import Floats, Ints, looked_up
from dubito.data.categories import MAX_LEVELS, CategoryColumn
from dubito.data.cells import spell, without_markers
from dubito.data.column import Column, RawColumn
from dubito.data.encoded import FARTHEST, Encoded, EncodedTable, Schema
from dubito.data.table import TableSchema
from dubito.errors import InputError, counted, listed, warn

NEW = 0
"""The level of any value that the fit did not keep. That includes a gap, if training had none."""

_MISSING = "(missing)"
_GAP = 2 * FARTHEST  # stands for a missing number
_SAME_VALUE = 1e-4  # in scaled units; a value that has been stored as float32 is still that value
_KINDS = ("number", "exposure", "category", "boolean")


@dataclass(frozen=True)
class Subgroups:
    """Columns within whose levels the guarantees hold. All levels share one numbering, from 1."""

    names: tuple[str, ...]
    labels: tuple[tuple[str, ...], ...]  # [column][level]
    cells: tuple[Floats, ...]  # [column][level] the scaled number or the code, rising
    others: tuple[CategoryColumn, ...]  # those of the columns that the network does not see

    @classmethod
    def learn(
        cls, columns: dict[str, pd.Series], schema: TableSchema, table: EncodedTable
    ) -> tuple[Self, Ints]:
        """From the training rows, as given and as encoded. Also their levels [row, column]."""
        used = {column.name: column for column in schema.used}
        labels, known, others, cells = [], [], [], []
        for name, given in columns.items():
            series = without_markers(given, schema.missing)
            column = _fit_for_levels(name, series, used.get(name))
            if name not in used and isinstance(column, CategoryColumn):
                others.append(column)
                cells.append(column.read(series) * 1.0)
            else:
                cells.append(_cells_of(table, name))
            found = _levels_of(column, series, cells[-1])
            labels.append(tuple(found.values()))
            known.append(np.array([*found], float))
        subgroups = cls(tuple(columns), tuple(labels), tuple(known), tuple(others))
        levels = subgroups._numbered(cells)
        for (name, series), is_rare in zip(columns.items(), (levels == NEW).T, strict=True):
            if is_rare.any():
                warn(
                    f"In {counted(int(is_rare.sum()), 'row')}, {name!r} has a value too rare to be "
                    f"a subgroup: {listed([*map(spell, series[is_rare].unique())])}. Such rows "
                    "take the safe side, as new values do. Merge them with another level."
                )
        return subgroups, levels

    @cached_property
    def level_names(self) -> list[str]:
        """[level] as in `region=north`."""
        pairs = zip(self.names, self.labels, strict=True)
        return ["", *(f"{name}={label}" for name, labels in pairs for label in labels)]

    def widened(self, schema: Schema) -> TableSchema:
        """The model's schema, with the `others` as categories. Each keeps its place in an array."""
        assert isinstance(schema, TableSchema)
        columns = {column.name: column for column in (*schema.columns, *self.others)}
        familiar = (*schema.always_familiar, *(column.name for column in self.others))
        return replace(schema, columns=tuple(columns.values()), always_familiar=familiar)

    def split(self, rows: Encoded, schema: Schema) -> tuple[EncodedTable, Ints]:
        """From rows of the `widened` schema, those of `schema` and their levels [row, column].

        The exports trace this.
        """
        assert isinstance(rows, EncodedTable)
        assert isinstance(schema, TableSchema)
        levels = self._numbered([_cells_of(rows, name) for name in self.names])
        if not self.others:
            return rows, levels
        slots = [*map(rows.layout.category_sources.index, schema.layout.category_sources)]
        codes = rows.codes[:, slots or slice(0)]
        return replace(rows, codes=codes, layout=schema.layout), levels

    def _numbered(self, cells: Sequence[Floats]) -> Ints:
        """[row, column] from each column's `cells` [row]."""
        pairs = zip(cells, self._lookups, strict=True)
        return np.column_stack(
            [looked_up(np.searchsorted(edges, own), levels) for own, (edges, levels) in pairs]
        )

    @cached_property
    def _lookups(self) -> list[tuple[Floats, Ints]]:
        """For each column, an edge on either side of each level, and the level after each edge."""
        lookups, firsts = [], accumulate(map(len, self.cells), initial=1)
        for cells, first in zip(self.cells, firsts, strict=False):
            margin = (np.diff(cells) / 3).min(initial=_SAME_VALUE)
            levels = np.full(2 * len(cells) + 1, NEW)
            levels[1::2] = first + np.arange(len(cells))
            lookups.append((np.add.outer(cells, [-margin, margin]).ravel(), levels))
        return lookups


def _fit_for_levels(name: str, series: pd.Series, used: Column | None) -> Column:
    """The model's column if it has one, and else a category. It must have few values."""
    column = used or CategoryColumn.fit(RawColumn(name, series, is_stated=True))
    if isinstance(column, Column) and column.kind in _KINDS and series.nunique() <= MAX_LEVELS:
        return column
    raise InputError(
        f"Subgroups need a category or a number with 2 to {MAX_LEVELS} values, and "
        f"{name!r} is {'a date' if column.kind == 'date' else 'not one'}. Add a column "
        "that puts its values into a few bands, and name that."
    )


def _cells_of(table: EncodedTable, name: str) -> Floats:
    """[row] a column's codes or scaled numbers."""
    if name in (categories := table.layout.category_sources):
        return table.codes[:, categories.index(name)].astype(np.float64)
    numbers = table.numbers[:, table.layout.number_sources.index(name)].astype(np.float64)
    return np.where(np.isnan(numbers), _GAP, numbers)


def _levels_of(column: Column, series: pd.Series, cells: Floats) -> dict[float, str]:
    """The label of each value among `cells` [row] that is common enough to store, in order."""
    if isinstance(column, CategoryColumn):
        gap = {column.missing_code: _MISSING} if column.has_missing else {}
        return {float(code): x for code, x in (dict(enumerate(column.levels, 1)) | gap).items()}
    values, firsts, counts = np.unique(cells, return_index=True, return_counts=True)
    return {
        value: _MISSING if value == _GAP else spell(series.iloc[first])
        for value, first, count in zip(values.tolist(), firsts, counts, strict=True)
        if count >= SHARED_BY
    }
