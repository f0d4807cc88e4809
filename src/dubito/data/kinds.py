"""Deciding the kind of each training column: as the user states it, or as its cells suggest."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import pandas as pd

from dubito.arrays import Bools, Ints
from dubito.data.categories import CategoryColumn
from dubito.data.cells import Cells, without_markers
from dubito.data.column import KEY_NAME, UNUSED_KINDS, Column, RawColumn, UnusedColumn
from dubito.data.dates import DateColumn, holds_dates, read_dates
from dubito.data.frames import check_distinct, column_names, find_name
from dubito.data.numbers import (
    ExposureColumn,
    NumberColumn,
    holds_numbers,
    holds_plain_numerals,
    read_numerals,
)
from dubito.data.numerals import MOSTLY, MULTIPLES, find_unit, is_numeral, split_unit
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

_AS_ASKED = "as asked"
_MIXED_UNITS = "not all of its cells are numbers in one unit"
_TIME_TYPES = ("date", "datetime", "datetime64", "timedelta", "timedelta64")
_MOST_NAMED = 30  # columns


def infer_columns(
    frame: pd.DataFrame,
    column_types: Mapping[Any, str] | None,
    missing: tuple[str, ...],
    owners: Ints | None,
) -> tuple[Column | UnusedColumn, ...]:
    """Each column, fitted to the training rows. `owners` [row] are the user's groups."""
    kinds = stated_kinds(frame, column_types)
    columns = tuple(
        _infer_column(RawColumn(name, without_markers(series, missing), owners=owners), kind)
        for (name, kind), (_, series) in zip(kinds.items(), frame.items(), strict=True)
    )
    if not any(isinstance(column, Column) for column in columns):
        reasons = [f"{column.name}: {column.remark}" for column in columns]
        raise InputError(
            f"No column is left to learn from ({listed(reasons)}). If one was misjudged, "
            "give its kind with --column-types NAME=KIND (in Python, column_types)."
        )
    return columns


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


def with_exposure(column_types: Any, exposure: object) -> Any:
    """`column_types`, with an entry added for the column that `exposure` names."""
    if exposure is None or not isinstance(column_types, Mapping | None):  # see `stated_kinds`
        return column_types
    if not isinstance(exposure, str | Integral):
        raise InputError(
            "exposure takes the name of a column of X, since every prediction needs it too. Add "
            "these values to X as a column, and give its name."
        )
    kinds = dict(column_types or {})
    if kinds.get(exposure, "number") not in ("number", ExposureColumn.kind):
        raise InputError(
            f"Column {exposure!r} is the exposure, so it cannot be of the kind "
            f"{kinds[exposure]!r} too. Leave it out of column_types."
        )
    return kinds | {exposure: ExposureColumn.kind}


def warn_of_unused(columns: Sequence[Column | UnusedColumn]) -> None:
    """Names the columns that were left out without the user's asking."""
    unused = [c for c in columns if c.kind in UNUSED_KINDS and c.remark != _AS_ASKED]
    shown = ", ".join(f"{column.name!r} ({column.remark})" for column in unused[:_MOST_NAMED])
    if rest := unused[_MOST_NAMED:]:
        shown += f" and {len(rest):,} more, which `dubito show` lists"
    if unused:
        warn(
            f"Left out of the model: {shown}. To use such a column, or to confirm that it is an "
            "id or ignored, give --column-types NAME=KIND (in Python, column_types)."
        )


def _infer_column(raw: RawColumn, kind: str | None) -> Column | UnusedColumn:
    """By the stated kind, else by the dtype, else by the text of the cells."""
    if kind in UNUSED_KINDS:
        return UnusedColumn(raw.name, _AS_ASKED, kind)
    if kind is not None or _holds_categories(raw.series):
        return COLUMN_TYPES[kind or "category"].fit(replace(raw, is_stated=True))
    if holds_dates(raw.series):
        return DateColumn.fit(raw)
    if holds_numbers(raw.series) or holds_plain_numerals(raw.series):
        return NumberColumn.fit(raw)
    if not raw.cells.filled.any() or raw.cells.are_codes():
        return CategoryColumn.fit(raw)
    for column_type in COLUMN_TYPES.values():
        if column_type.recognises(raw):
            return column_type.fit(raw)
    return _unrecognised(raw)


def _holds_categories(series: pd.Series) -> bool:
    """Whether the dtype is boolean, or categorical with levels that are not dates or durations."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        return series.dtype.categories.inferred_type not in _TIME_TYPES
    return series.dtype.kind == "b"


def _unrecognised(raw: RawColumn) -> Column | UnusedColumn:
    """A category, unless it is nearly a column of numbers or dates. The user is then told why."""
    name, cells = raw.name, raw.cells
    filled, texts = cells.filled, cells.texts(cells.filled)
    if not KEY_NAME.search(name):
        numbers = read_numerals(cells.spellings).readable
        dates = read_dates(cells.spellings).readable
        _refuse_stray_words(name, cells, numbers, filled & ~numbers, "number")
        _refuse_stray_words(name, cells, dates & ~numbers, filled & ~dates, "date")
    words, is_varied = filled & ~cells.where(is_numeral), cells.are_varied(filled)
    is_mostly_numbers = _share(cells, filled & ~words, words) >= MOSTLY
    is_scale = is_mostly_numbers and not (is_varied or find_unit(texts))
    if is_scale and cells.tally(words).total() == 1:  # as "five" among 1 to 5
        return NumberColumn.fit(replace(raw, is_stated=True))
    column = CategoryColumn.fit(raw)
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
    """Of the rows that hold one of the `values` or of the `words`, the share with a value."""
    counts = cells.counts()
    return float(counts[values].sum() / counts[values | words].sum())


def _has_mixed_units(sample: list[str]) -> bool:
    """Whether most cells are such as "500 g" and "1.2 kg". Seats such as 12A and 14B are not."""
    units = [parts[1] for parts in map(split_unit, sample) if parts]
    is_measured = len(units) >= MOSTLY * len(sample) and len({*units}) <= len(units) // 4
    return is_measured and any(" " in text or "." in text for text in sample)
