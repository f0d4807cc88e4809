"""What the model knows about the columns of its table."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from dubito.arrays import Bools, Floats
from dubito.data.cells import Dialect, is_plain_number
from dubito.data.columns import (
    CategoryColumn,
    Column,
    DateColumn,
    NumberColumn,
    UnusedColumn,
    column_from_json,
    column_to_json,
    scaled,
)
from dubito.data.encoded import UNSEEN, EncodedTable, TableLayout
from dubito.data.frames import as_frame, lone_row
from dubito.data.images.collection import as_images
from dubito.data.kinds import KINDS, infer_column
from dubito.data.names import check_distinct, find_name, listed, match_names, warn
from dubito.data.vocabulary import without_markers
from dubito.errors import InputError

_FEW_ROWS = 32
_FEWEST_EMPTY, _BY_CHANCE = 5, 1e-4  # rows and probability, for a warning of an empty column


@dataclass(frozen=True)
class TableSchema:
    """The columns of the training table, in its order, each with its kind and its encoding."""

    columns: tuple[Column, ...]
    integer_labels: bool = False  # the frame numbered its columns from 0, as an array does
    missing: tuple[str, ...] = ()  # the user's markers for a gap
    missing_shares: dict[str, float] = field(default_factory=dict, compare=False)  # in training

    kind: ClassVar[str] = "table"

    @classmethod
    def infer(
        cls,
        frame: pd.DataFrame,
        column_types: Mapping[Any, str] | None = None,
        missing: tuple[str, ...] = (),
    ) -> Self:
        """Learns the columns from training rows. `column_types` overrules the kinds found."""
        names = [str(label) for label in frame.columns]
        check_distinct(names)
        if not names:
            raise InputError(
                f"The table has 0 feature(s) (shape={frame.shape}) while a minimum of 1 is "
                "required. It needs a column besides the target."
            )
        kinds = stated_kinds(column_types, names)
        columns = tuple(
            infer_column(name, without_markers(column, missing), kinds.get(name))
            for name, (_, column) in zip(names, frame.items(), strict=True)
        )
        if all(isinstance(column, UnusedColumn) for column in columns):
            reasons = [f"{column.name}: {column.remark}" for column in columns]
            raise InputError(
                f"No column is left to learn from ({listed(reasons)}). If one was misjudged, "
                "give its kind with --column-types NAME=KIND (in Python, column_types)."
            )
        return cls(columns, frame.columns.inferred_type == "integer", missing)

    def with_missing_shares(self, table: EncodedTable) -> Self:
        """The schema, remembering how often each column is empty in these training rows."""
        shares = zip(self._sources, self._gaps(table).mean(axis=0).tolist(), strict=True)
        return replace(self, missing_shares={name: round(s, 4) for name, s in shares if s})

    @property
    def names(self) -> tuple[str, ...]:
        """Every column of the training table, used or not."""
        return tuple(column.name for column in self.columns)

    @property
    def identifiers(self) -> tuple[str, ...]:
        """The columns that are passed through to the output."""
        return tuple(column.name for column in self.columns if column.kind == "id")

    @property
    def network_input(self) -> tuple[str, int]:
        """What enters the network, and how many of them."""
        return "columns", len({*self._sources})

    @cached_property
    def layout(self) -> TableLayout:
        """What each encoded column is."""
        starts = np.cumsum([0, *(column.width for column in self.measured)])
        return TableLayout(
            tuple(column.name for column in self.measured for _ in range(column.width)),
            tuple(column.name for column in self.categories),
            tuple(column.cardinality for column in self.categories),
            tuple(
                column.layout(int(start))
                for column, start in zip(self.measured, starts, strict=False)
                if isinstance(column, DateColumn) and not column.is_time_of_day
            ),
            tuple(column.new_code for column in self.categories),
            tuple(column.pooled_code for column in self.categories),
        )

    def read(self, X: Any) -> tuple[EncodedTable, pd.Index]:
        """The caller's rows as arrays, and their index."""
        frame = as_table(X)
        table = self.encode(frame)
        if len(table) >= _FEWEST_EMPTY:
            self._warn_of_empty_columns(table)
        return table, frame.index

    def passed_through(self, X: Any) -> dict[str, Any]:
        """What an output should show of each row: the identifiers that it has."""
        frame = as_table(X)
        return {name: frame[name] for name in self.identifiers if name in frame}

    def blank(self) -> EncodedTable:
        """One row of median numbers and unseen categories."""
        numbers = np.zeros((1, len(self.layout.number_sources)), np.float32)
        return EncodedTable(numbers, np.zeros((1, len(self.categories)), np.int64), self.layout)

    def encode(self, frame: pd.DataFrame) -> EncodedTable:
        """The rows as arrays. The order of the columns, and any further ones, do not matter."""
        positions = self.locate(frame)
        if absent := [*{name: 0 for name in self._sources if name not in positions}]:
            raise InputError(
                f"The table lacks the column{'s' * (len(absent) > 1)} {listed(absent)}, which "
                f"the model needs. It has {listed([str(label) for label in frame.columns], 30)}."
            )
        has_markers = bool(self.missing or (frame.attrs and Dialect.of(frame).missing))
        is_few = len(frame) <= _FEW_ROWS and not has_markers
        if is_few and (table := self._encode_cells(frame, positions)) is not None:
            return table
        series = [column for _, column in frame.items()]
        if has_markers:
            series = [without_markers(column, self.missing) for column in series]
        numbers = np.empty((len(frame), len(self.layout.number_sources)), dtype=np.float32)
        start = 0
        for column in self.measured:
            numbers[:, start : start + column.width] = column.encode(series[positions[column.name]])
            start += column.width
        codes = np.empty((len(frame), len(self.categories)), dtype=np.int64)
        for slot, category in enumerate(self.categories):
            codes[:, slot] = category.encode(series[positions[category.name]])
        return EncodedTable(numbers, codes, self.layout)

    def for_training(self) -> Self:
        """What encodes the training rows, each as the others would have taught it to."""
        columns = (c.for_training() if isinstance(c, CategoryColumn) else c for c in self.columns)
        return replace(self, columns=tuple(columns))

    def locate(self, frame: pd.DataFrame) -> dict[str, int]:
        """The position in the frame of each of the schema's columns that it has."""
        if (labels := frame.columns.tolist()) == [*self._positions]:
            return self._positions
        labels = [str(label) for label in labels]
        check_distinct(labels)
        is_unnamed = frame.columns.inferred_type == "integer"
        if is_unnamed and not (self.integer_labels and {*labels} >= {*self.names}):
            return self._locate_unnamed(frame)
        return match_names(self.names, labels)

    def describe(self) -> list[tuple[str, str, str]]:
        """Each column's name, its kind and a short remark."""
        return [(column.name, column.kind, column.remark) for column in self.columns]

    def to_json(self, *, full: bool = False) -> dict[str, Any]:
        """Plain data. A checkpoint's identity hashes it, and the model file has it in `full`."""
        columns = [column_to_json(column, full) for column in self.columns]
        extra = {"missing": self.missing, "missing_shares": full and self.missing_shares}
        record = {"columns": columns, "integer_labels": self.integer_labels}
        return {**record, **{key: value for key, value in extra.items() if value}}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """The inverse of `to_json`."""
        return cls(
            tuple(map(column_from_json, record["columns"])),
            record["integer_labels"],
            tuple(map(str, record.get("missing", ()))),
            {name: float(share) for name, share in record.get("missing_shares", {}).items()},
        )

    @cached_property
    def measured(self) -> list[NumberColumn | DateColumn]:
        """The columns that become numbers."""
        return [column for column in self.columns if isinstance(column, NumberColumn | DateColumn)]

    @cached_property
    def categories(self) -> list[CategoryColumn]:
        """The columns that become codes."""
        return [column for column in self.columns if isinstance(column, CategoryColumn)]

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}

    @property
    def _sources(self) -> tuple[str, ...]:
        return self.layout.number_sources + self.layout.category_sources

    def _gaps(self, table: EncodedTable) -> Bools:
        """[row, encoded column]. In a category that had no gaps, they are unseen values."""
        codes = [
            column.missing_code if column.has_missing else UNSEEN for column in self.categories
        ]
        return np.hstack([np.isnan(table.numbers), table.codes == np.array(codes, np.int64)])

    def _warn_of_empty_columns(self, table: EncodedTable) -> None:
        """A gap is ordinary in any one row, so novelty cannot tell that a column is lost."""
        if not self._gaps(table.take(slice(_FEWEST_EMPTY))).all(axis=0).any():
            return
        names = compress(self._sources, np.asarray(self._gaps(table).all(axis=0)))
        lost = [*{n: 0 for n in names if self.missing_shares.get(n, 0) ** len(table) < _BY_CHANCE}]
        if lost:
            warn(
                f"The column{'s' * (len(lost) > 1)} {listed(lost)} {'are' if lost[1:] else 'is'} "
                f"empty or unknown in all of these {len(table):,} rows, unlike in training, so the "
                "answers are made without that input. Check the source of the data."
            )

    def _encode_cells(self, frame: pd.DataFrame, positions: dict[str, int]) -> EncodedTable | None:
        """A fast path for a few rows, where making a series costs more than reading its cells.

        None if any cell needs parsing: a date, a number as text, a rare type.
        """
        if self._scalings is None:
            return None
        rows = frame.to_numpy(object).tolist()
        numbers = [row[positions[column.name]] for row in rows for column in self.measured]
        levels = [(c, row[positions[c.name]]) for row in rows for c in self.categories]
        if not all(map(is_plain_number, numbers + [x for _, x in levels if type(x) is not str])):
            return None
        values = np.array(numbers, np.float64).reshape(len(rows), len(self.measured))
        codes = np.array([column.code_of(cell) for column, cell in levels], np.int64)
        return EncodedTable(
            scaled(values, *self._scalings).astype(np.float32),
            codes.reshape(len(rows), len(self.categories)),
            self.layout,
        )

    @cached_property
    def _scalings(self) -> tuple[Floats, Floats] | None:
        """Centers and scales [number], if that is all there is to encoding the numbers."""
        if not all(isinstance(c, NumberColumn) and not c.has_percent for c in self.measured):
            return None
        scalings = [column.scaling for column in self.measured]
        return np.array([s.center for s in scalings]), np.array([s.scale for s in scalings])

    def _locate_unnamed(self, frame: pd.DataFrame) -> dict[str, int]:
        width = frame.shape[1]
        if frame.columns.equals(pd.RangeIndex(len(self.columns))):
            return self._positions
        if all(name.isdecimal() for name in self.names):
            # A file without a header counts its columns from 1, and pandas counts from 0.
            shift = 0 if self.integer_labels else 1
            return match_names(self.names, [str(int(label) + shift) for label in frame.columns])
        raise InputError(
            f"X has {width} features, but the model is expecting {len(self.columns)} features as "
            f"input: {listed(self.names)}. Give them in this order, or name the columns."
        )


def as_table(X: Any) -> pd.DataFrame:
    """The rows for a model of a table. One row may be a dict or a series."""
    if isinstance(X, pd.DataFrame):
        return as_frame(X)
    if as_images(X) is not None:
        raise InputError(
            "This model is for a table, and was given images. Give rows with the columns of the "
            "fit, or fit a model on images."
        )
    row = lone_row(X)
    return as_frame(X if row is None else row)


def stated_kinds(column_types: Mapping[Any, str] | None, names: list[str]) -> dict[str, str]:
    """The user's `column_types`, checked, under the table's own `names`."""
    if column_types is None:
        return {}
    if not isinstance(column_types, Mapping):
        raise InputError(
            f"column_types must map columns to kinds, as in {{'zip': 'category'}}, "
            f"but is {column_types!r}."
        )
    for name, kind in column_types.items():
        if kind not in KINDS:
            raise InputError(
                f"{kind!r}, given for column {name!r}, is no kind of column. "
                f"Choose from {listed(KINDS)}."
            )
    return {names[find_name(str(name), names)]: kind for name, kind in column_types.items()}
