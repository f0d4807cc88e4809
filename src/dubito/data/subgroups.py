"""Columns that a fit is told about: those of `subgroups`, and those of `always_familiar`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from dubito.anonymity import SHARED_BY
from dubito.arrays import Floats, Ints, looked_up
from dubito.data.categories import MAX_LEVELS, CategoryColumn
from dubito.data.cells import spell, without_markers
from dubito.data.column import Column
from dubito.data.encoded import FARTHEST, Encoded, EncodedTable, Schema
from dubito.data.frames import as_frame, column_names, find_name
from dubito.data.table import UNUSED_KINDS, TableSchema
from dubito.errors import InputError, counted, listed, warn

if TYPE_CHECKING:
    from dubito.data.training import TrainingSet

NEW = 0
"""The level of any value that the fit did not keep, a gap among them if training had none."""

_MISSING = "(missing)"
_GAP = 2 * FARTHEST  # stands for a missing number
_SAME_VALUE = 1e-4  # in scaled units; a value that has been stored as float32 is still that value
_LEVELLED_KINDS = ("number", "category", "boolean")


@dataclass(frozen=True)
class Subgroups:
    """Columns within whose levels the guarantees hold. Their levels are numbered on from 1."""

    names: tuple[str, ...]
    labels: tuple[tuple[str, ...], ...]  # [column][level]
    cells: tuple[Floats, ...]  # [column][level] the scaled number or the code, rising
    others: tuple[CategoryColumn, ...]  # those of the columns that the network does not see

    @classmethod
    def learn(
        cls, columns: dict[str, pd.Series], schema: TableSchema, table: EncodedTable
    ) -> tuple[Self, Ints]:
        """From the training rows, as given and as encoded. It gives their levels too."""
        used, others = {column.name: column for column in schema.used}, []
        cells, found = [], []
        for name, given in columns.items():
            series = without_markers(given, schema.missing)
            column = used.get(name) or CategoryColumn.fit(name, series, is_stated=True)
            is_levelled = column.kind in (*_LEVELLED_KINDS, "exposure")
            if not (is_levelled and isinstance(column, Column) and series.nunique() <= MAX_LEVELS):
                raise InputError(
                    f"Subgroups need a category or a number with 2 to {MAX_LEVELS} values, and "
                    f"{name!r} is {'a date' if column.kind == 'date' else 'not one'}. Add a column "
                    "that puts its values into a few bands, and name that."
                )
            if name not in used and isinstance(column, CategoryColumn):
                others.append(column)
            cells.append(_cells_of(table, name) if name in used else column.read(series) * 1.0)
            found.append(_levels_of(column, series, cells[-1]))
        labels = tuple(tuple(levels.values()) for levels in found)
        own = cls(tuple(columns), labels, tuple(np.array([*x], float) for x in found), (*others,))
        return own, own._numbered(cells)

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


def with_subgroups(data: "TrainingSet", X: Any, names: Any) -> "TrainingSet":
    """The training set with the levels of these columns of `X`, which is the table as given."""
    if not (names := name_list(names, "subgroups")):
        return data
    schema, frame = _table_schema(data, "subgroups"), as_frame(X)
    available = column_names(frame)
    places = (find_name(str(name), available) for name in names)
    columns = {available[place]: frame.iloc[data.kept, place] for place in places}
    assert isinstance(data.inputs, EncodedTable)
    subgroups, levels = Subgroups.learn(columns, schema, data.inputs)
    for (name, series), is_rare in zip(columns.items(), (levels == NEW).T, strict=True):
        if is_rare.any():
            warn(
                f"In {counted(int(is_rare.sum()), 'row')}, {name!r} has a value too rare to be a "
                f"subgroup: {listed([*map(spell, series[is_rare].unique())])}. Such rows take "
                "the safe side, as new values do. Merge them with another level."
            )
    return replace(data, subgroups=subgroups, levels=levels)


def with_familiar(data: "TrainingSet", names: Any) -> "TrainingSet":
    """The training set, whose schema has these columns as `always_familiar`."""
    if not (names := name_list(names, "always_familiar")):
        return data
    schema = _table_schema(data, "always_familiar")
    columns = [schema.columns[find_name(str(name), schema.names)] for name in names]
    for column in columns:
        if column.kind not in (*_LEVELLED_KINDS, "date", *UNUSED_KINDS):
            raise InputError(
                f"always_familiar is for numbers, dates and categories, and {column.name!r} is "
                f"{column.kind}. Leave it out."
            )
    found = tuple(dict.fromkeys(column.name for column in columns))
    return replace(data, schema=replace(schema, always_familiar=found))


def name_list(names: Any, what: str) -> list[Any]:
    """From None, a column's name or number, or a list of them."""
    if names is None:
        return []
    is_many = isinstance(names, Iterable) and not isinstance(names, str | pd.DataFrame)
    given = list(names) if is_many else [names]
    are_names = all(isinstance(name, str | int | np.integer) for name in given)
    if not are_names or len({*given}) < len(given):
        raise InputError(
            f"{what} takes the names of columns of X, each once, as in ['region']. To use other "
            "values, add them to X as a column."
        )
    return given


def _table_schema(data: "TrainingSet", what: str) -> TableSchema:
    if not isinstance(data.schema, TableSchema):
        raise InputError(
            f"{what} is for a table that dubito encodes, and not for images or for the inputs of "
            "a trained network. Leave it out."
        )
    return data.schema


def _cells_of(table: EncodedTable, name: str) -> Floats:
    """[row] a column's codes or scaled numbers."""
    if name in (categories := table.layout.category_sources):
        return table.codes[:, categories.index(name)].astype(np.float64)
    numbers = table.numbers[:, table.layout.number_sources.index(name)].astype(np.float64)
    return np.where(np.isnan(numbers), _GAP, numbers)


def _levels_of(column: Column, series: pd.Series, cells: Floats) -> dict[float, str]:
    """The label of each of the `cells` [row] that a model file may name, rising."""
    if isinstance(column, CategoryColumn):
        gap = {column.missing_code: _MISSING} if column.has_missing else {}
        return {float(code): x for code, x in (dict(enumerate(column.levels, 1)) | gap).items()}
    values, firsts, counts = np.unique(cells, return_index=True, return_counts=True)
    return {
        value: _MISSING if value == _GAP else spell(series.iloc[first])
        for value, first, count in zip(values.tolist(), firsts, counts, strict=True)
        if count >= SHARED_BY
    }
