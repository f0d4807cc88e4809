"""The schema of a table: finding its columns in later rows, reading them and encoding them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain, compress, count, islice
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from dubito.arrays import Array, Bools, Floats, Ints
from dubito.data.categories import CategoryColumn
from dubito.data.cells import Dialect, is_marker, is_total, name_row, spell, without_markers
from dubito.data.column import Column, UnusedColumn, scaled
from dubito.data.dates import DateColumn
from dubito.data.encoded import UNSEEN, Encoded, EncodedTable, Learned, Schema, TableLayout
from dubito.data.frames import as_frame, check_distinct, column_names, lone_row, match_names
from dubito.data.images import as_images
from dubito.data.kinds import infer_columns, warn_of_unused
from dubito.data.terms import EMPTY, Encoder, TermLayout
from dubito.data.text import TextColumn
from dubito.errors import InputError, listed, warn

_FEW_ROWS = 32
_CELLS_AT_ONCE = 100_000
_FEWEST_EMPTY, _BY_CHANCE = 5, 1e-4  # rows and probability, for a warning of an empty column
_MOST_NOTES, _MOST_NAMED = 10, 30  # columns
_PROBES, _ODD_SHARE = 203, 0.3  # rows, and the share of them that have about two odd cells


@dataclass(frozen=True)
class TableSchema(Schema):
    """The columns of the training table, in its order.

    A row is encoded in two steps. `read_values` parses its cells into values: a float for each
    number or date, a code for each category, and the term ids of each text. `encode_values` then
    scales and expands those. Only the second step is arithmetic, which the exports can trace.
    """

    columns: tuple[Column | UnusedColumn, ...]
    integer_labels: bool = False  # the frame numbered its columns from 0, as an array does
    missing: tuple[str, ...] = ()  # the user's markers for a gap
    missing_shares: dict[str, float] = field(default_factory=dict)  # in training
    always_familiar: tuple[str, ...] = ()  # the columns whose new values are expected
    monotone: dict[str, int] = field(default_factory=dict)  # of the mean, or of the second label

    kind: ClassVar[str] = "table"

    @classmethod
    def infer(
        cls,
        frame: pd.DataFrame,
        column_types: Mapping[Any, str] | None = None,
        missing: tuple[str, ...] = (),
        owners: Ints | None = None,
    ) -> Self:
        """The schema of these training rows. See `infer_columns`."""
        columns = infer_columns(frame, column_types, missing, owners)
        return cls(columns, frame.columns.inferred_type == "integer", missing)

    @classmethod
    def learn(
        cls,
        frame: pd.DataFrame,
        column_types: Mapping[Any, str] | None,
        missing: tuple[str, ...],
        encoder: Encoder | None = None,
        owners: Ints | None = None,
    ) -> Learned:
        """Infers the columns of the training rows, and encodes those rows."""
        schema = cls.infer(frame, column_types, missing, owners)
        warn_of_unused(schema.columns)
        if encoder and not schema.texts:
            raise InputError(
                "--backbone (backbone) is for images or text, and this table has no column of text "
                "or of paths to existing images. Leave it out, or give --column-types NAME=text."
            )
        if encoder:
            schema = schema._with([column.with_words(encoder.words) for column in schema.texts])
        table = schema._with([column.for_training() for column in schema.categories]).encode(frame)
        if schema.texts:
            table = table.with_axes([x for text in schema.texts for x in text.phrases()], encoder)
        shares = zip(schema._sources, schema._gaps(table).mean(axis=0).tolist(), strict=True)
        missing_shares = {name: round(share, 4) for name, share in shares if share}
        notes = schema._notes(frame, table)
        return Learned(replace(schema, missing_shares=missing_shares), table, notes)

    @property
    def names(self) -> tuple[str, ...]:
        """Every column of the training table, used or not."""
        return tuple(column.name for column in self.columns)

    @property
    def identifiers(self) -> tuple[str, ...]:
        """The columns that are passed through to the output."""
        return tuple(column.name for column in self.columns if column.kind == "id")

    @cached_property
    def used(self) -> list[Column]:
        """The columns that the model sees."""
        return [column for column in self.columns if isinstance(column, Column)]

    @cached_property
    def measured(self) -> list[Column]:
        """The columns that become numbers. Any texts come last."""
        return [*self._plain, *self.texts]

    @cached_property
    def texts(self) -> list[TextColumn]:
        """The columns that are read as terms."""
        return [column for column in self.columns if isinstance(column, TextColumn)]

    @cached_property
    def categories(self) -> list[CategoryColumn]:
        """The columns that become codes."""
        return [column for column in self.columns if isinstance(column, CategoryColumn)]

    @cached_property
    def valued(self) -> list[Column]:
        """The used columns in the order of a row's values."""
        return [*self._plain, *self.categories, *self.texts]

    @cached_property
    def value_count(self) -> int:
        """How many values a row is read as."""
        return sum(column.slots or 1 for column in self.valued)

    @cached_property
    def layout(self) -> TableLayout:
        """What each encoded column is."""
        starts = accumulate((column.width for column in self.measured), initial=0)
        dates = (column.calendar(i) for column, i in zip(self.measured, starts, strict=False))
        owners = [column for column in self.measured for _ in range(column.width)]
        names = [column.name for column in owners]
        coded = enumerate([*self.texts, *self.categories], len(names) - len(self.texts))
        lexicons = {place: lexicon for place, column in coded if (lexicon := column.lexicon)}
        return TableLayout(
            tuple(names),
            tuple(column.name for column in self.categories),
            tuple(column.cardinality for column in self.categories),
            tuple(filter(None, dates)),
            tuple(column.new_code for column in self.categories),
            tuple(column.pooled_code for column in self.categories),
            TermLayout.of(lexicons) if lexicons else None,
            directions=tuple(self.monotone.get(column.name, 0) for column in owners),
            exposure=next((i for i, c in enumerate(owners) if c.kind == "exposure"), None),
        )

    @property
    def network_input(self) -> tuple[str, int]:
        return "columns", len(self.used)

    @property
    def table(self) -> Self:
        return self

    def read(self, X: Any) -> tuple[EncodedTable, pd.Index]:
        if type(X) is dict and (values := self.read_record(X)) is not None:
            return self.encode_values(*self._split([values])), pd.RangeIndex(1)
        frame = as_table(X, self)
        table = self.encode(frame)
        if len(table) >= _FEWEST_EMPTY:
            self._warn_of_empty_columns(table)
        return table, frame.index

    def encode(self, frame: pd.DataFrame) -> EncodedTable:
        """The rows as arrays. The order of the columns, and any further ones, do not matter."""
        values, codes = self.read_values(frame)
        if len(frame) == 1 or self.layout.terms:
            return self.encode_values(values, codes)
        numbers = np.empty((len(frame), len(self.layout.number_sources)), dtype=np.float32)
        size = max(_CELLS_AT_ONCE // len(self.used), 1)
        for rows in (slice(start, start + size) for start in range(0, len(frame), size)):
            numbers[rows] = self.encode_values(values[rows], codes[rows]).numbers
        return EncodedTable(numbers, codes, self.layout)

    def read_values(self, frame: pd.DataFrame) -> tuple[Floats, Ints]:
        """[row, value] unscaled numbers and times, and [row, value] codes and then term ids."""
        positions = self.locate(frame)
        if absent := [column.name for column in self.used if column.name not in positions]:
            raise InputError(
                f"The table lacks the column{'s' * (len(absent) > 1)} {listed(absent)}, which "
                f"the model needs. It has {listed(column_names(frame), _MOST_NAMED)}."
            )
        places = [positions[column.name] for column in self.valued]
        has_markers = bool(self.missing or (frame.attrs and Dialect.of(frame).missing))
        if 0 < len(frame) <= _FEW_ROWS and not has_markers:  # cell by cell is faster
            cells = frame.to_numpy(object).tolist()
            rows: list[Any] = [self._read_cells([row[i] for i in places]) for row in cells]
            if None not in rows:
                return self._split(rows)
        return self._read_columns(frame, places, has_markers)

    def by_column(self, *blocks: Array) -> Iterator[Array]:
        """Cuts `blocks` [row, value], laid side by side, into a view for each `valued` column."""
        columns = iter(self.valued)
        for block in blocks:
            start = 0
            while start < block.shape[1]:
                slots = next(columns).slots
                yield block[:, start : start + slots] if slots else block[:, start]
                start += slots or 1

    def read_record(self, record: Mapping[Any, Any]) -> list[float] | None:
        """One row's values, in the order of `valued`. None if a cell needs parsing."""
        try:
            cells = [record[column.name] for column in self.valued]
        except KeyError:
            return None
        if self.missing:
            cells = [None if is_marker(cell, self.missing) else cell for cell in cells]
        return self._read_cells(cells)

    def encode_values(self, values: Floats, codes: Ints) -> EncodedTable:
        """Encodes the result of `read_values`. The exports trace this."""
        (centres, scales, dates, order), terms = self._encoding, None
        if self.layout.terms:
            values, codes, terms = self._split_terms(values, codes)
        # ONNX runtimes differ in how they clip NaN.
        numbers = np.where(np.isnan(values), np.nan, scaled(values, centres, scales))
        if dates:
            waves = (date.encode(values[:, i]) for i, date in dates.items())
            numbers = np.hstack([numbers, *waves])[:, order]
        return EncodedTable(numbers.astype(np.float32), codes, self.layout, terms=terms)

    def locate(self, frame: pd.DataFrame) -> dict[str, int]:
        """The position in the frame of each of the schema's columns that it has."""
        if frame.columns.tolist() == [*self._positions]:
            return self._positions
        check_distinct(labels := column_names(frame))
        is_unnamed = frame.columns.inferred_type == "integer"
        if not is_unnamed or (self.integer_labels and {*labels} >= {*self.names}):
            return match_names(self.names, labels)
        if frame.columns.equals(pd.RangeIndex(len(self.columns))):
            return self._positions
        if all(name.isdecimal() for name in self.names):
            # A file without a header counts its columns from 1, and pandas counts from 0.
            shift = 0 if self.integer_labels else 1
            return match_names(self.names, [str(int(label) + shift) for label in labels])
        raise InputError(
            f"X has {len(labels)} features, but the model is expecting {len(self.names)} features "
            f"as input: {listed(self.names)}. Give them in this order, or name the columns."
        )

    def passed_through(self, X: Any) -> dict[str, Any]:
        frame = as_table(X, self)
        return {name: frame[name] for name in self.identifiers if name in frame}

    def describe(self) -> list[tuple[str, str, str]]:
        return [(column.name, column.kind, column.remark) for column in self.columns]

    def example(self) -> pd.DataFrame:
        return pd.DataFrame([{column.name: column.example() for column in self.used}])

    def blank(self) -> EncodedTable:
        """One row of median numbers, unseen categories and no terms."""
        numbers = np.zeros((1, len(self.layout.number_sources)), np.float32)
        codes, layout = np.zeros((1, len(self.categories)), np.int64), self.layout
        terms = np.full((1, len(layout.terms.owners)), EMPTY, np.int32) if layout.terms else None
        return EncodedTable(numbers, codes, layout, terms=terms)

    def probe(self, rng: np.random.Generator) -> tuple[dict[str, Array], EncodedTable]:
        """Mostly ordinary cells, with some gaps, wild numbers and new categories."""
        is_odd = rng.random((len(self.used), _PROBES)) < min(2 / len(self.used), 0.5)
        is_odd &= rng.random(_PROBES) < _ODD_SHARE
        pairs = zip(self.used, is_odd, strict=True)
        cells = {column.name: column.probe(odd, self.missing, rng) for column, odd in pairs}
        return cells, self.encode(pd.DataFrame(cells))

    def trace(self, inputs: dict[str, Any]) -> EncodedTable:
        return self.trace_values([c.trace(inputs[c.name], self.missing) for c in self.valued])

    def trace_values(self, columns: Sequence[Any]) -> EncodedTable:
        """`encode_values`, from the traced values [row] of each of the `valued` columns."""
        nothing, width = np.column_stack(columns[:1])[:, :0], len(self._plain)  # [row, 0]
        blocks: Any = (
            np.column_stack(part or [nothing]).astype(dtype)
            for part, dtype in ((columns[:width], np.float64), (columns[width:], np.int64))
        )
        return self.encode_values(*blocks)

    def _split_terms(self, values: Floats, codes: Ints) -> tuple[Floats, Ints, Ints]:
        """The values with each text's word count added, the categories' codes, and all terms."""
        assert self.layout.terms is not None
        own, ids = codes[:, : len(self.categories)], codes[:, len(self.categories) :]
        bags = zip(self.texts, self.layout.texts, strict=True)
        values = np.hstack([values, *(text.sizes(ids[:, bag.slots]) for text, bag in bags)])
        for place, column in enumerate(self.categories):
            if column.rare:
                code, term = column.split_rare(own[:, place : place + 1])
                own = np.hstack([own[:, :place], code, own[:, place + 1 :]])
                ids = np.hstack([ids, term])
        return values, own, self.layout.terms.numbered(ids)

    def _with(self, changed: Sequence[Column]) -> Self:
        by_name = {column.name: column for column in changed}
        return replace(self, columns=tuple(by_name.get(x.name, x) for x in self.columns))

    @cached_property
    def _plain(self) -> list[Column]:
        """The columns that are read as a number or a time."""
        return [column for column in self.used if column.width and not column.slots]

    def _notes(self, frame: pd.DataFrame, table: EncodedTable) -> list[str]:
        """What the user should know about the training rows, given as a frame and encoded."""
        ends = [*accumulate(column.width for column in self.measured)]
        parts = *np.hsplit(table.numbers, ends)[:-1], *table.codes.T
        notes = [
            note
            for column, part in zip((*self.measured, *self.categories), parts, strict=True)
            for note in column.notes(frame.iloc[:, self._positions[column.name]], part)
        ][:_MOST_NOTES]
        if is_total(label := spell(frame.iat[-1, 0])):
            last = f"{label!r} in {name_row(frame.iloc[:, 0], len(frame) - 1)}"
            notes.append(f"The table ends with {last}. If that sums up the others, remove it.")
        return notes

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}

    @property
    def _sources(self) -> tuple[str, ...]:
        return self.layout.number_sources + self.layout.category_sources

    def _gaps(self, table: EncodedTable) -> Bools:
        """[row, encoded column] whether it is missing, or unseen in a category that had no gaps."""
        codes = [
            column.missing_code if column.has_missing else UNSEEN for column in self.categories
        ]
        return np.hstack([np.isnan(table.numbers), table.codes == np.array(codes, np.int64)])

    def _warn_of_empty_columns(self, table: EncodedTable) -> None:
        """Warns of a column that is empty in a whole batch. Novelty sees only one row at a time."""
        if not self._gaps(table.take(slice(_FEWEST_EMPTY))).all(axis=0).any():
            return
        empty = compress(self._sources, np.asarray(self._gaps(table).all(axis=0)))
        names = (name for name in dict.fromkeys(empty) if name not in self.always_familiar)
        lost = [n for n in names if self.missing_shares.get(n, 0) ** len(table) < _BY_CHANCE]
        if lost:
            warn(
                f"The column{'s' * (len(lost) > 1)} {listed(lost)} {'are' if lost[1:] else 'is'} "
                f"empty or unknown in all of these {len(table):,} rows, unlike in training, so the "
                "answers are made without that input. Check the source of the data."
            )

    def _read_cells(self, cells: list[Any]) -> list[Any] | None:
        values: list[Any] = [c.read_cell(x) for c, x in zip(self.valued, cells, strict=True)]
        if None in values:
            return None
        first = len(values) - len(self.texts)
        return [*values[:first], *chain(*values[first:])] if self.texts else values

    def _split(self, rows: list[list[float]]) -> tuple[Floats, Ints]:
        values, width = np.array(rows, np.float64), len(self._plain)
        return values[:, :width], values[:, width:].astype(np.int64)

    def _read_columns(
        self, frame: pd.DataFrame, places: list[int], has_markers: bool
    ) -> tuple[Floats, Ints]:
        """`read_values` a column at a time. Those that need no parsing are copied as one block."""
        values = np.empty((len(frame), len(self._plain)), order="F")
        codes = np.empty((len(frame), self.value_count - len(self._plain)), np.int64)
        is_number = [isinstance(x, np.dtype) and x.kind in "iufb" for x in frame.dtypes.tolist()]
        plain = [] if has_markers else self._plain
        block = [i for i, x in enumerate(plain) if x.takes_any_number and is_number[places[i]]]
        if block:
            values[:, block] = frame.take([places[i] for i in block], axis=1).to_numpy(np.float64)
        parts = [*self.by_column(values, codes)]
        for i in sorted({*range(len(places))} - {*block}):
            series = frame.iloc[:, places[i]]
            series = without_markers(series, self.missing) if has_markers else series
            parts[i][:] = self.valued[i].read(series)
        return values, codes

    @cached_property
    def _encoding(self) -> tuple[Floats, Floats, dict[int, DateColumn], Ints]:
        """The centres and scales [measured column], the dates by position, and an order [number].

        The dates' numbers are appended to the scaled block, and the order moves them into place.
        """
        measured: list[Any] = self.measured
        dates = {i: column for i, column in enumerate(measured) if isinstance(column, DateColumn)}
        later, order = count(len(measured)), list[int]()
        for i, column in enumerate(measured):
            order += islice(later, column.width) if i in dates else [i]
        scalings = np.array([(c.scaling.center, c.scaling.scale) for c in measured]).reshape(-1, 2)
        return scalings[:, 0].copy(), scalings[:, 1].copy(), dates, np.array(order, np.int64)


def as_table(X: Any, schema: TableSchema | None = None) -> pd.DataFrame:
    """The rows for a model of a table. One row may be a dict or a series."""
    if isinstance(X, pd.DataFrame):
        return as_frame(X)
    if as_images(X) is not None:
        raise InputError(
            "This model is for a table, and was given images. Give rows with the columns of the "
            "fit, or fit a model on images."
        )
    row = lone_row(X, [column.name for column in schema.used] if schema else ())
    return as_frame(X if row is None else row)


def as_rows_of(schema: TableSchema, X: Any, name: str, reader: str) -> pd.DataFrame:
    """`as_table`, where an array must have the width of the fit, since its columns have no names.

    A refusal calls the rows `name`, and the model `reader`.
    """
    frame, width = as_table(X, schema), len(schema.names)
    is_array = frame is not X and isinstance(frame.columns, pd.RangeIndex)
    if is_array and frame.shape[1] != width:
        raise InputError(
            f"{name} has {frame.shape[1]} features, but {reader} is expecting {width} features as "
            "input. Give the columns of the fit, in order."
        )
    return frame


def cells_of(inputs: Encoded, columns: TableSchema) -> EncodedTable:
    """Encoded rows as a table of `columns`, also if they reach the user's network as a tensor."""
    if isinstance(inputs, EncodedTable):
        return inputs
    return EncodedTable(inputs.load(), np.zeros((len(inputs), 0), np.int64), columns.layout)
