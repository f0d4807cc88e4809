"""Tables: inferring the kind of each column, finding the columns in later rows, and encoding."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import accumulate, chain, compress, count, islice
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from dubito.arrays import Array, Bools, Floats, Ints
from dubito.data.categories import CategoryColumn
from dubito.data.cells import Cells, Dialect, is_marker, is_total, name_row, spell, without_markers
from dubito.data.column import KEY_NAME, Column, UnusedColumn, is_plain_number, scaled
from dubito.data.dates import DateColumn, holds_dates, read_dates
from dubito.data.encoded import UNSEEN, Encoded, EncodedTable, Learned, Schema, TableLayout
from dubito.data.frames import (
    as_frame,
    check_distinct,
    column_names,
    find_name,
    lone_row,
    match_names,
)
from dubito.data.images import as_images
from dubito.data.numbers import NumberColumn, holds_numbers, holds_plain_numerals, read_numerals
from dubito.data.numerals import MOSTLY, MULTIPLES, find_unit, is_numeral, split_unit
from dubito.data.stated import ExposureColumn
from dubito.data.terms import EMPTY, Encoder, TermLayout
from dubito.data.text import TextColumn
from dubito.errors import InputError, listed, warn

COLUMN_TYPES: dict[str, type[Column]] = {
    "date": DateColumn,
    "number": NumberColumn,
    "text": TextColumn,
    "category": CategoryColumn,
    "exposure": ExposureColumn,
}
"""By the name that `column_types` takes, in the order in which they may claim a column of text."""

UNUSED_KINDS = ("id", "ignore")

_AS_ASKED = "as asked"
_MIXED_UNITS = "not all of its cells are numbers in one unit"
_TIME_TYPES = ("date", "datetime", "datetime64", "timedelta", "timedelta64")
_FEW_ROWS = 32
_CELLS_AT_ONCE = 100_000
_FEWEST_EMPTY, _BY_CHANCE = 5, 1e-4  # rows and probability, for a warning of an empty column
_MOST_NOTES, _MOST_NAMED = 10, 30  # columns
_PROBES, _ODD_SHARE = 203, 0.3  # rows, and the share of them that have about two odd cells


@dataclass(frozen=True)
class TableSchema(Schema):
    """The columns of the training table, in its order."""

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
        """Learns the columns from training rows, whose `owners` [row] are the user's groups.

        `column_types` overrules the kinds found.
        """
        kinds = stated_kinds(frame, column_types)
        columns = tuple(
            _infer_column(name, without_markers(series, missing), kind, owners)
            for (name, kind), (_, series) in zip(kinds.items(), frame.items(), strict=True)
        )
        if not (schema := cls(columns, frame.columns.inferred_type == "integer", missing)).used:
            reasons = [f"{column.name}: {column.remark}" for column in columns]
            raise InputError(
                f"No column is left to learn from ({listed(reasons)}). If one was misjudged, "
                "give its kind with --column-types NAME=KIND (in Python, column_types)."
            )
        return schema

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
        _warn_of_unused_columns(schema)
        if encoder and not schema.texts:
            raise InputError(
                "--backbone (backbone) is for images or text, and this table has no column of text "
                "or of paths to existing images. Leave it out, or give --column-types NAME=text."
            )
        if encoder:
            schema = schema._with([column.borrowing(encoder.words) for column in schema.texts])
        table = schema._with([column.for_training() for column in schema.categories]).encode(frame)
        if schema.texts:
            table = table.with_axes([x for text in schema.texts for x in text.phrases()], encoder)
        notes = [
            note
            for column, part in schema._parts(table)
            for note in column.notes(frame.iloc[:, schema._positions[column.name]], part)
        ][:_MOST_NOTES]
        if is_total(label := spell(frame.iat[-1, 0])):
            last = f"{label!r} in {name_row(frame.iloc[:, 0], len(frame) - 1)}"
            notes.append(f"The table ends with {last}. If that sums up the others, remove it.")
        shares = zip(schema._sources, schema._gaps(table).mean(axis=0).tolist(), strict=True)
        missing_shares = {name: round(share, 4) for name, share in shares if share}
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
        frame = as_table(X)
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
        """[row, column] numbers and times as they are; and codes, followed by the texts' slots."""
        positions = self.locate(frame)
        if absent := [column.name for column in self.used if column.name not in positions]:
            raise InputError(
                f"The table lacks the column{'s' * (len(absent) > 1)} {listed(absent)}, which "
                f"the model needs. It has {listed(column_names(frame), _MOST_NAMED)}."
            )
        places, width = [positions[column.name] for column in self.valued], len(self._plain)
        has_markers = bool(self.missing or (frame.attrs and Dialect.of(frame).missing))
        if 0 < len(frame) <= _FEW_ROWS and not has_markers:  # a series costs more than its cells
            cells = frame.to_numpy(object).tolist()
            rows: list[Any] = [self._read_cells([row[i] for i in places]) for row in cells]
            if None not in rows:
                return self._split(rows)
        values = np.empty((len(frame), width), order="F")
        codes = np.empty((len(frame), self.value_count - width), np.int64)
        parts = [*self.by_column(values, codes)]
        block = [] if has_markers else self._plain_numbers(frame, places)
        if block:
            values[:, block] = frame.take([places[i] for i in block], axis=1).to_numpy(np.float64)
        for i in sorted({*range(len(places))} - {*block}):
            series = frame.iloc[:, places[i]]
            series = without_markers(series, self.missing) if has_markers else series
            parts[i][:] = self.valued[i].read(series)
        return values, codes

    def by_column(self, *blocks: Array) -> Iterator[Array]:
        """From `blocks` [row, value] end to end, what `read` gives for each `valued` column."""
        columns = iter(self.valued)
        for block in blocks:
            start = 0
            while start < block.shape[1]:
                slots = next(columns).slots
                yield block[:, start : start + slots] if slots else block[:, start]
                start += slots or 1

    def read_record(self, record: Mapping[Any, Any]) -> list[float] | None:
        """One row's values, in the order of `valued`. None if that takes pandas."""
        try:
            cells = [record[column.name] for column in self.valued]
        except KeyError:
            return None
        if self.missing:
            cells = [None if _is_marker(cell, self.missing) else cell for cell in cells]
        return self._read_cells(cells)

    def encode_values(self, values: Floats, codes: Ints) -> EncodedTable:
        """From `read_values`, all numbers as one block. The exports trace this."""
        (centres, scales, dates, order), terms = self._encoding, None
        if self.layout.terms:
            values, codes, terms = self._separated(values, codes)
        # Runtimes differ in what a maximum makes of NaN.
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
        frame = as_table(X)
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

    def _separated(self, values: Floats, codes: Ints) -> tuple[Floats, Ints, Ints]:
        """The values with the size of each text, the categories' own codes, and all the terms."""
        assert self.layout.terms is not None
        own, ids = codes[:, : len(self.categories)], codes[:, len(self.categories) :]
        bags = zip(self.texts, self.layout.texts, strict=True)
        values = np.hstack([values, *(text.sizes(ids[:, bag.slots]) for text, bag in bags)])
        for place, column in enumerate(self.categories):
            if column.rare:
                code, term = column.separated(own[:, place : place + 1])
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

    def _parts(self, table: EncodedTable) -> list[tuple[Column, Array]]:
        """Each used column with a view of its numbers [row, width] or its codes [row]."""
        ends = [*accumulate(column.width for column in self.measured)]
        numbers = np.hsplit(table.numbers, ends)[:-1]
        return [*zip((*self.measured, *self.categories), (*numbers, *table.codes.T), strict=True)]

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
        names = (name for name in empty if name not in self.always_familiar)
        lost = [*{n: 0 for n in names if self.missing_shares.get(n, 0) ** len(table) < _BY_CHANCE}]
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

    def _plain_numbers(self, frame: pd.DataFrame, places: list[int]) -> list[int]:
        """The measured columns that the frame holds as numbers already."""
        dtypes = frame.dtypes.tolist()
        are_numbers = [isinstance(dtype, np.dtype) and dtype.kind in "iufb" for dtype in dtypes]
        return [
            i
            for i, column in enumerate(self.measured)
            if isinstance(column, NumberColumn)
            and column.takes_any_number
            and are_numbers[places[i]]
        ]

    @cached_property
    def _encoding(self) -> tuple[Floats, Floats, dict[int, DateColumn], Ints]:
        """Centres and scales [measured column]; the dates; and [number] where each is found."""
        measured: list[Any] = self.measured
        dates = {i: column for i, column in enumerate(measured) if isinstance(column, DateColumn)}
        later, order = count(len(measured)), list[int]()
        for i, column in enumerate(measured):
            order += islice(later, column.width) if i in dates else [i]
        scalings = np.array([(c.scaling.center, c.scaling.scale) for c in measured]).reshape(-1, 2)
        return scalings[:, 0].copy(), scalings[:, 1].copy(), dates, np.array(order, np.int64)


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


def columns_of(schema: Schema) -> TableSchema | None:
    """The same as `schema.table`."""
    return schema.table


def cells_of(inputs: Encoded, columns: TableSchema) -> EncodedTable:
    """Encoded rows as a table of `columns`, also if they reach the user's network as a tensor."""
    if isinstance(inputs, EncodedTable):
        return inputs
    return EncodedTable(inputs.load(), np.zeros((len(inputs), 0), np.int64), columns.layout)


def stated_kinds(
    frame: pd.DataFrame, column_types: Mapping[Any, str] | None
) -> dict[str, str | None]:
    """Each column of a training table, with the kind that the user stated for it or None."""
    check_distinct(names := column_names(frame))
    if not isinstance(column_types, Mapping | None):
        raise InputError(
            f"column_types must map columns to kinds, as in {{'zip': 'category'}}, "
            f"but is {column_types!r}."
        )
    kinds: dict[str, str | None] = dict.fromkeys(names)
    for name, kind in (column_types or {}).items():
        if kind not in (choices := (*COLUMN_TYPES, *UNUSED_KINDS)):
            raise InputError(
                f"{kind!r}, given for column {name!r}, is no kind of column. "
                f"Choose from {listed(choices)}."
            )
        kinds[names[find_name(str(name), names)]] = kind
    return kinds


def _infer_column(
    name: str, series: pd.Series, kind: str | None, owners: Ints | None
) -> Column | UnusedColumn:
    """As the stated kind, else as the dtype says, else as the cells read."""
    if kind in UNUSED_KINDS:
        return UnusedColumn(name, _AS_ASKED, kind)
    if kind == TextColumn.kind:
        return TextColumn.fit(name, series, owners=owners)
    if kind is not None or _holds_categories(series):
        return COLUMN_TYPES[kind or "category"].fit(name, series, is_stated=True)
    if holds_dates(series):
        return DateColumn.fit(name, series)
    if holds_numbers(series) or holds_plain_numerals(series):
        return NumberColumn.fit(name, series)
    cells = Cells.of(series)
    if not cells.filled.any() or cells.are_codes():
        return CategoryColumn.fit(name, series)
    for column_type in COLUMN_TYPES.values():
        if column_type is TextColumn:
            if TextColumn.recognises(_once_in_each_group(cells, owners)):
                return TextColumn.fit(name, series, owners=owners)
        elif column_type.recognises(cells):
            return column_type.fit(name, series)
    return _unclaimed_text(name, cells)


def _once_in_each_group(cells: Cells, owners: Ints | None) -> Cells:
    """A patient's note is no level for being in each of that patient's rows."""
    if owners is None:
        return cells
    return Cells.of(cells.series[~pd.MultiIndex.from_arrays([owners, cells.index]).duplicated()])


def _holds_categories(series: pd.Series) -> bool:
    """Truth values, or a declared category. Dates and durations need their own encoding."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        return series.dtype.categories.inferred_type not in _TIME_TYPES
    return series.dtype.kind == "b"


def _unclaimed_text(name: str, cells: Cells) -> Column | UnusedColumn:
    """A category, unless it is nearly a column of numbers or dates. The user is then told why."""
    filled, texts = cells.filled, cells.texts(cells.filled)
    if not KEY_NAME.search(name):
        numbers, dates = (
            read_numerals(cells.spellings).readable,
            read_dates(cells.spellings).readable,
        )
        _refuse_stray_words(name, cells, numbers, filled & ~numbers, "number")
        _refuse_stray_words(name, cells, dates & ~numbers, filled & ~dates, "date")
    words, is_varied = filled & ~cells.where(is_numeral), cells.are_varied(filled)
    is_mostly_numbers = _share(cells, filled & ~words, words) >= MOSTLY
    is_scale = is_mostly_numbers and not (is_varied or find_unit(texts))
    if is_scale and cells.tally(words).total() == 1:  # as "five" among 1 to 5
        return NumberColumn.fit(name, cells.series, is_stated=True)
    column = CategoryColumn.fit(name, cells.series)
    if is_mostly_numbers and isinstance(column, CategoryColumn):
        cause = repr(word) if (word := cells.first(words)) in column.levels else "some text"
        return replace(column, remark=f"{column.remark}; not a number because of {cause}")
    if is_varied and _has_mixed_units(texts[:500]):
        if isinstance(column, CategoryColumn):
            warn(
                f"Column {name!r} is read as a category, since {_MIXED_UNITS}. Convert them, or "
                "declare any markers for a gap with --missing (in Python, missing)."
            )
        return replace(column, remark=f"{column.remark}; {_MIXED_UNITS}")
    if is_varied and read_numerals(cells.texts(words)[:500], MULTIPLES).readable.all():
        warn(
            f"Column {name!r} is read as text, since it has {cells.quote(words)}. If such letters "
            f"mean thousands or millions, give --column-types '{name}=number' "
            f"(in Python, column_types={{{name!r}: 'number'}})."
        )
    return column


def _refuse_stray_words(name: str, cells: Cells, values: Bools, words: Bools, kind: str) -> None:
    """Refuses a few words among many different values: they may be faults, or all may be codes."""
    is_faulty = words.any() and cells.are_varied(values)
    if is_faulty and (_share(cells, values, words) >= MOSTLY or words.sum() <= 2):
        raise InputError(
            f"Column {name!r} holds {kind}s, but also {cells.quote(words)}. Correct such "
            f"cells, or have them read as missing with --missing or with --column-types "
            f"'{name}={kind}' (in Python, missing, or column_types={{{name!r}: {kind!r}}}). If "
            "the column holds codes, make it a category or an id in the same way."
        )


def _share(cells: Cells, values: Bools, words: Bools) -> float:
    counts = cells.counts()
    return float(counts[values].sum() / counts[values | words].sum())


def _has_mixed_units(sample: list[str]) -> bool:
    """Whether most cells are such as "500 g" and "1.2 kg". Seats such as 12A and 14B are not."""
    units = [parts[1] for parts in map(split_unit, sample) if parts]
    is_measured = len(units) >= MOSTLY * len(sample) and len({*units}) <= len(units) // 4
    return is_measured and any(" " in text or "." in text for text in sample)


def _warn_of_unused_columns(schema: TableSchema) -> None:
    unused = [c for c in schema.columns if c.kind in UNUSED_KINDS and c.remark != _AS_ASKED]
    shown = ", ".join(f"{column.name!r} ({column.remark})" for column in unused[:_MOST_NAMED])
    if rest := unused[_MOST_NAMED:]:
        shown += f" and {len(rest):,} more, which `dubito show` lists"
    if unused:
        warn(
            f"Left out of the model: {shown}. To use such a column, or to confirm that it is an "
            "id or ignored, give --column-types NAME=KIND (in Python, column_types)."
        )


def _is_marker(cell: Any, markers: tuple[str, ...]) -> bool:
    if isinstance(cell, datetime):  # NaT too
        return is_marker(spell(cell), markers)
    return (type(cell) is str or is_plain_number(cell)) and is_marker(cell, markers)
