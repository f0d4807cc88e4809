"""A column of any dtype as numbers or as moments, or a refusal that names the cell."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dubito.arrays import Bools, Floats
from dubito.data.cells import Cells, may_be_gap
from dubito.data.dates import read_dates
from dubito.data.notation import Notation, Readings
from dubito.data.numerals import CODE, MAYBE_THOUSANDS, cast_plain, read_numerals
from dubito.errors import InputError

_SECOND = np.timedelta64(1, "s")
_USUAL_GAPS = pa.array(["", "?", "NA", "N/A", "null", "NULL"])
_TRUTH_DIGITS = {"true": "1", "false": "0"}  # as pandas turns them into numbers


@dataclass(frozen=True)
class Habit:
    """How the training rows spelled a column. It settles later cells that are ambiguous alone."""

    convention: str | None = None  # a decimal mark or a date order
    separator: str | None = None  # of the training file
    gaps: tuple[str, ...] = ()  # further words that the user had read as missing

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        return cls(record["convention"], record["separator"], tuple(record["gaps"]))


@dataclass(frozen=True)
class Parsed:
    """A column's values, and what its spelling showed."""

    values: Floats  # [row] float64, NaN if missing
    convention: str | None = None
    has_percent: bool = False


def holds_numbers(column: pd.Series) -> bool:
    """Whether the dtype is one of numbers, truth values or durations."""
    if column.dtype.kind == "c":
        raise InputError(
            f"Complex data not supported: split column {column.name!r} into two real columns."
        )
    return column.dtype.kind in "iufbm"


def holds_dates(column: pd.Series) -> bool:
    """Whether the dtype is one of dates."""
    return column.dtype.kind == "M"


def holds_plain_numerals(column: pd.Series) -> bool:
    """A quick test for numbers as a program writes them, which spares reading each spelling."""
    text = _arrow_text(column)
    if text is None or cast_plain(text, pa.float64()) is None:
        return False
    return not _has_match(text, CODE)


def parse_numbers(column: pd.Series, habit: Habit | None = None) -> Parsed:
    """The column as numbers. Training rows have no habit yet, and speak for themselves."""
    if holds_numbers(column):
        if column.dtype.kind == "m":
            return Parsed(column.astype("timedelta64[us]").to_numpy() / _SECOND)
        return Parsed(column.to_numpy(dtype=np.float64, na_value=np.nan))
    notation = Notation.of(column)
    trained = _trained_decimal(habit, notation)
    if (plain := _plain_numbers(column, notation, trained)) is not None:
        return plain
    cells = Cells.of(column)
    readings = read_numerals([_TRUTH_DIGITS.get(text.lower(), text) for text in cells.spellings])
    _refuse_text(column, cells, readings, habit.gaps if habit else (), "a number")
    decimal = notation.decimal
    if decimal is None:
        customary = _customary_decimal(notation, cells, readings)
        if habit:
            decimal = readings.settle(presumed=trained or customary, seen=notation.seen_decimal)
        else:
            decimal = readings.settle(presumed=None, seen=notation.seen_decimal or customary)
    if decimal is None and readings.ambiguous.any():
        raise InputError(
            f"Column {column.name!r} has {cells.quote(column, readings.ambiguous)}, whose mark "
            "may set off decimals or thousands. Give the decimal mark with --decimal . or "
            "--decimal , (in Python, pandas.read_csv has decimal= and thousands=)."
        )
    has_percent = any(text.endswith("%") for text in cells.spellings)
    is_shown = readings.ambiguous.any() or readings.shown()
    return Parsed(readings.under(decimal)[cells.index], decimal if is_shown else None, has_percent)


def parse_dates(column: pd.Series, habit: Habit | None = None) -> Parsed:
    """The column as seconds since 1970. A moment with a time zone is taken in UTC."""
    if (moments := _plain_moments(column)) is not None:
        return Parsed(moments)
    notation = Notation.of(column)
    cells = Cells.of(column)
    readings = read_dates(cells.spellings)
    _refuse_text(column, cells, readings, habit.gaps if habit else (), "a date")
    order = notation.date_order or readings.settle(
        presumed=habit.convention if habit else None, seen=notation.seen_date_order
    )
    if order is None and readings.ambiguous.any():
        raise InputError(
            f"Column {column.name!r} has {cells.quote(column, readings.ambiguous)}, which may "
            "have the day or the month first. Say which with --date-order dmy or --date-order mdy "
            "(in Python, convert the column with pandas.to_datetime and its format=)."
        )
    is_shown = readings.ambiguous.any() or readings.shown()
    return Parsed(readings.under(order)[cells.index], order if is_shown else None)


def unreadable(cells: Cells, readings: Readings, gaps: Collection[str] = ()) -> Bools:
    """[spelling] neither a value nor a way to say that there is none."""
    faulty = ~readings.readable
    for position in np.flatnonzero(faulty):
        text = cells.spellings[position]
        faulty[position] = not (may_be_gap(text) or text in gaps)
    return faulty


def _refuse_text(
    column: pd.Series, cells: Cells, readings: Readings, gaps: Collection[str], what: str
) -> None:
    faulty = unreadable(cells, readings, gaps)
    if faulty.any():
        raise InputError(
            f"Column {column.name!r} has {cells.quote(column, faulty)}, which is not {what}. "
            "Correct the cell, or leave it empty if the value is unknown."
        )


def _trained_decimal(habit: Habit | None, notation: Notation) -> str | None:
    """A file with another separator comes from another program, so the habit says nothing."""
    if habit is None or (notation.from_file and notation.separator != habit.separator):
        return None
    return habit.convention


def _customary_decimal(notation: Notation, cells: Cells, readings: Readings) -> str | None:
    """Semicolons go with either mark. Tabs do too, but there 1.234 is rarely a thousand."""
    if notation.separator in (None, ","):
        return "."
    doubts = (cells.spellings[position] for position in np.flatnonzero(readings.ambiguous))
    return "." if notation.separator != ";" and any("." in text for text in doubts) else None


def _arrow_text(column: pd.Series) -> pa.Array | None:
    """The column for Arrow's fast conversions, with the usual gaps as null; None if not text."""
    try:
        text = pa.array(column.array, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):  # cells of mixed types
        return None
    if not (pa.types.is_string(text.type) or pa.types.is_large_string(text.type)):
        return None
    text = pc.ascii_trim_whitespace(text)
    return pc.if_else(pc.is_in(text, _USUAL_GAPS), None, text)


def _has_match(text: pa.Array, pattern: re.Pattern[str]) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, pattern.pattern)).as_py())


def _plain_numbers(column: pd.Series, notation: Notation, trained: str | None) -> Parsed | None:
    text = _arrow_text(column)
    if text is None or (numbers := cast_plain(text, pa.float64())) is None:
        return None
    marks = {notation.decimal} if notation.decimal else {trained, notation.seen_decimal} - {None}
    is_point = marks == {"."} or (not marks and notation.separator != ";")
    if not is_point and _has_match(text, MAYBE_THOUSANDS):
        return None
    has_point = pc.any(pc.match_substring(text, ".")).as_py()
    return Parsed(numbers.to_numpy(zero_copy_only=False), "." if has_point else None)


def _plain_moments(column: pd.Series) -> Floats | None:
    if holds_dates(column):
        moments = pa.array(column.array).cast(pa.timestamp("us"), safe=False)
    elif (text := _arrow_text(column)) is not None:
        moments = cast_plain(text, pa.timestamp("us"))
    else:
        return None
    if moments is None:
        return None
    return np.asarray((moments.to_numpy(zero_copy_only=False) - np.datetime64(0, "s")) / _SECOND)
