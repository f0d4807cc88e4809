"""A column of any dtype as numbers or as timestamps, or a refusal that names the cell."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dubito.arrays import Bools, Floats
from dubito.data import dates, numerals
from dubito.data.cells import CODE, Cells, Dialect, may_be_gap
from dubito.data.names import warn
from dubito.data.numerals import DURATION, find_unit
from dubito.errors import InputError

_SECOND = np.timedelta64(1, "s")
_USUAL_GAPS = pa.array(["", "?", "NA", "N/A", "null", "NULL"])
_TRUTH_DIGITS = {"true": "1", "false": "0"}  # as pandas turns them into numbers
_MOST_STRAY_WORDS = 20
_DOUBTS = {
    numerals.DECIMAL_MARKS: "whose mark may set off decimals or thousands. Give the decimal mark "
    "with --decimal . or --decimal , (in Python, pandas.read_csv has decimal= and thousands=).",
    dates.DATE_ORDERS: "which may have the day or the month first. Say which with --date-order dmy "
    "or --date-order mdy (in Python, convert the column with pandas.to_datetime and its format=).",
}


@dataclass(frozen=True)
class TextFormat:
    """How the training rows wrote a column's values. Later cells are read and checked by it."""

    convention: str | None = None  # a decimal mark or a date order
    separator: str | None = None  # of the training file
    gaps: tuple[str, ...] = ()  # stray words that were read as missing, if several rows had them
    unit: str | None = field(default=None, compare=False)  # "kg", DURATION, MULTIPLES, of COUNTS
    currencies: tuple[str, ...] = field(default=(), compare=False)
    patterns: tuple[str, ...] = field(default=(), compare=False)  # of dates: "Mmm 99, 9999"
    has_lone_gaps: bool = field(default=False, compare=False)  # so any stray word is missing
    far_days: tuple[float, ...] = field(default=(), compare=False)  # from 1970; they mark a gap
    is_local: bool = field(default=False, compare=False)  # times go by their clock, and not by UTC
    zones: tuple[float, ...] = field(default=(), compare=False)  # seconds ahead of UTC

    def to_json(self, full: bool) -> dict[str, Any]:
        """Without `full`, only the three fields that a checkpoint's identity covers."""
        parts = ((part, getattr(self, part.name)) for part in fields(self))
        return {part.name: value for part, value in parts if part.compare or (full and value)}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        """The inverse of `to_json`."""
        parts: Any = {key: tuple(x) if isinstance(x, list) else x for key, x in record.items()}
        return cls(**parts)


@dataclass(frozen=True)
class Parsed:
    """A column's values, and how they were written."""

    values: Floats  # [row] float64, NaN if missing
    format: TextFormat = field(default_factory=TextFormat)
    has_percent: bool = False
    has_bounds: bool = False


@dataclass(frozen=True)
class Readings:
    """Each spelling's value under two rival conventions; NaN where one does not allow it."""

    conventions: tuple[str, str]
    values: Floats  # [spelling, convention]

    @property
    def readable(self) -> Bools:
        """[spelling] valid under some convention."""
        return np.asarray(~np.isnan(self.values).all(axis=1))

    @property
    def ambiguous(self) -> Bools:
        """[spelling] valid under both conventions, with two different values."""
        first, second = self.values.T
        return np.asarray((first < second) | (first > second))

    def shown(self) -> list[str]:
        """The conventions that some spelling needs."""
        valid = ~np.isnan(self.values)
        needed = np.asarray((valid & ~valid[:, ::-1]).any(axis=0))
        return [name for name, is_needed in zip(self.conventions, needed, strict=True) if is_needed]

    def settle(self, presumed: str | None, seen: str | None) -> str | None:
        """The convention that all the evidence agrees on, if there is one.

        `presumed` comes from training. The rows can contradict it but never replace it, so other
        rows in a batch may cause a refusal, but cannot change a cell's value.
        """
        evidence: Sequence[str | None] = self.shown() or (seen,)
        candidates = {*evidence, presumed} - {None}
        return candidates.pop() if len(candidates) == 1 else None

    def under(self, convention: str | None) -> Floats:
        """[spelling] the value under this convention, or else the only one that it has."""
        preferred = int(convention == self.conventions[1])
        values = self.values[:, preferred]
        return np.where(np.isnan(values), self.values[:, 1 - preferred], values)


def read_numerals(spellings: Sequence[str], unit: str | None = None) -> Readings:
    """Each spelling with a decimal point and with a decimal comma, as `read_quantity` has it."""
    values = [numerals.read_quantity(text, unit) for text in spellings]
    return Readings(numerals.DECIMAL_MARKS, np.array(values, np.float64).reshape(-1, 2))


def read_dates(spellings: Sequence[str], unit: str | None = None) -> Readings:
    """Each spelling with the day first and with the month first."""
    values = [dates.read_date(text, unit) for text in spellings]
    return Readings(dates.DATE_ORDERS, np.array(values, np.float64).reshape(-1, 2))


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
    cast = _cast(column, pa.float64())
    return cast is not None and not _has_match(cast[1], CODE)


def parse_numbers(
    column: pd.Series, trained: TextFormat | None = None, *, is_stated: bool = False
) -> Parsed:
    """The column as numbers. Without the format of training, it is inferred from the cells."""
    if column.dtype.kind == "m" and (trained is None or trained.unit in (None, DURATION)):
        seconds = column.astype("timedelta64[us]").to_numpy() / _SECOND
        return Parsed(seconds, TextFormat(unit=DURATION))
    if holds_numbers(column) and column.dtype.kind != "m":
        return Parsed(column.to_numpy(dtype=np.float64, na_value=np.nan))
    dialect = Dialect.of(column)
    # A file with another separator comes from another program, which may use the other mark.
    is_alike = trained and (not dialect.from_file or dialect.separator == trained.separator)
    presumed = trained.convention if trained and is_alike else None
    if (plain := _plain_numbers(column, dialect, presumed)) is not None:
        return plain
    cells = _cells(column, trained)
    unit = trained.unit if trained else find_unit(cells.texts(cells.filled), is_number=True)
    readings = read_numerals([_TRUTH_DIGITS.get(x.lower(), x) for x in cells.spellings], unit)
    noun = "a duration" if unit == DURATION else f"a number in {unit}" if unit else "a number"
    written = _stray_words(cells, readings, trained, is_stated, noun)
    customary, seen = _customary_decimal(dialect, cells, readings), dialect.seen_decimal
    evidence = (presumed or customary, seen) if trained else (None, seen or customary)
    decimal = dialect.decimal or readings.settle(*evidence)
    values, decimal = _settled(cells, readings, decimal)
    texts = cells.texts(readings.readable)
    currencies, has_percent = numerals.currencies_in(texts), any("%" in text for text in texts)
    _check_symbols(cells, trained, currencies + ("%",) * has_percent)
    written = replace(written, convention=decimal, unit=unit, currencies=currencies)
    sides = np.array([numerals.split_bound(text)[0] for text in cells.spellings])[cells.index]
    if not trained and len(limits := np.intersect1d(values[sides == "<"], values[sides == ">"])):
        raise InputError(
            f"Column {column.name!r} has both <{limits[0]:g} and >{limits[0]:g}, which would be "
            "one number. Write a number for each, or state that the column is a category."
        )
    return Parsed(values, written, has_percent, bool((sides != "").any()))


def parse_dates(
    column: pd.Series,
    trained: TextFormat | None = None,
    *,
    is_stated: bool = False,
    is_local: bool = False,
) -> Parsed:
    """The column as seconds since 1970: in UTC, or by each time's own clock if it `is_local`."""
    written, offsets = TextFormat(), np.full(len(column), np.nan)
    if holds_dates(column):
        seconds = _seconds(times := pa.array(column.array))
        if getattr(times.type, "tz", None):
            offsets = (_seconds(pa.array(times.to_pandas().dt.tz_localize(None))) - seconds).round()
    elif cast := _cast(column, pa.timestamp("us")):
        seconds = _seconds(cast[0])
    else:
        dialect, cells = Dialect.of(column), _cells(column, trained)
        unit = trained.unit if trained else dates.find_count(cells.spellings) if is_stated else None
        readings = read_dates(cells.spellings, unit)
        written = _stray_words(cells, readings, trained, is_stated, "a date")
        presumed = trained.convention if trained else None
        order = dialect.date_order or readings.settle(presumed, dialect.seen_date_order)
        seconds, order = _settled(cells, readings, order)
        written = replace(written, convention=order, unit=unit)
        offsets = np.array([*map(dates.utc_offset, cells.spellings)], np.float64)[cells.index]
    if not (trained.is_local if trained else is_local):
        return Parsed(seconds, written)
    zones, rows = np.unique(offsets[~np.isnan(offsets)], return_counts=True)
    if trained and trained.zones and len(zones) and not np.isin(zones, trained.zones).any():
        warn(
            f"Column {column.name!r} is in the time zone UTC{zones[0] / 3600:+g}, but in training "
            f"it was in UTC{trained.zones[0] / 3600:+g}. Its times are read by their own clock. "
            "Unless that is the local time of the rows, convert them to the zone of training."
        )
    written = replace(written, is_local=True, zones=tuple(zones[rows > 1].tolist()))
    return Parsed(seconds + np.nan_to_num(offsets), written)


def _cells(column: pd.Series, trained: TextFormat | None) -> Cells:
    """The cells, with the words that training read as missing made empty."""
    cells, gaps = Cells.of(column), trained.gaps if trained else ()
    return replace(cells, spellings=["" if text in gaps else text for text in cells.spellings])


def _stray_words(
    cells: Cells, readings: Readings, trained: TextFormat | None, is_stated: bool, noun: str
) -> TextFormat:
    """Refuses cells that cannot be read. Where the kind is stated, a few such words are gaps."""
    stray = ~readings.readable
    stray[stray] = [not may_be_gap(text) for text in cells.texts(stray)]
    if not (words := cells.tally(stray)):
        return TextFormat()
    fault = f"Column {cells.column.name!r} has {cells.quote(stray)}, which is not {noun}."
    are_gaps = trained.has_lone_gaps if trained else is_stated and readings.readable.any()
    if not are_gaps or len(words) > _MOST_STRAY_WORDS:
        remedy = "Correct the cell, or leave it empty. If the file marks gaps so, give --missing."
        if noun == "a date" and dates.find_count([*words]):
            remedy = 'If it counts days or seconds, write dates (in pandas, date_format="iso").'
        elif noun.startswith("a number in") and cells.first(stray)[0].isdigit():
            remedy = "Convert the values to the unit that it had in training."
        raise InputError(f"{fault} {remedy}")
    shared = sorted(word for word in words if words[word] > 1)  # a model holds no one row's cell
    if trained or re.search(r"\d", "".join(shared)):  # with a digit, it may have been a value
        warn(f"{fault} Such cells are read as missing, here in {words.total():,} of the rows.")
    return TextFormat(gaps=tuple(shared), has_lone_gaps=len(shared) < len(words))


def _settled(cells: Cells, readings: Readings, convention: str | None) -> tuple[Floats, str | None]:
    """[row] the values under the convention, and that if any cell depends on it."""
    if convention is None and readings.ambiguous.any():
        fault = f"Column {cells.column.name!r} has {cells.quote(readings.ambiguous)}"
        raise InputError(f"{fault}, {_DOUBTS[readings.conventions]}")
    is_shown = readings.ambiguous.any() or readings.shown()
    return readings.under(convention)[cells.index], convention if is_shown else None


def _check_symbols(cells: Cells, trained: TextFormat | None, symbols: Sequence[str]) -> None:
    """Refuses a currency or per cent sign in a column that had another sign or a unit."""
    known = trained and (trained.currencies or ((trained.unit,) if trained.unit else ()))
    for symbol in symbols:
        if known and not any(numerals.same_currency(symbol, other) for other in known):
            quoted = cells.quote(np.array([symbol in text for text in cells.spellings]))
            raise InputError(
                f"Column {cells.column.name!r} has {quoted}, but in training it was in "
                f"{' and '.join(known)}. Convert the values, or fit again."
            )


def _customary_decimal(dialect: Dialect, cells: Cells, readings: Readings) -> str | None:
    """Semicolons go with either mark. Tabs do too, but there 1.234 is rarely a thousand."""
    if dialect.separator in (None, ","):
        return "."
    doubts = cells.texts(readings.ambiguous)
    return "." if dialect.separator != ";" and any("." in text for text in doubts) else None


def _cast(column: pd.Series, to: pa.DataType) -> tuple[pa.Array, pa.Array] | None:
    """Arrow's fast conversion of text that a program wrote, and that text; None if it fails."""
    with suppress(pa.ArrowException, TypeError, ValueError, OverflowError):
        text = pc.ascii_trim_whitespace(pa.array(column.array, from_pandas=True))
        text = pc.if_else(pc.is_in(text, _USUAL_GAPS), pa.scalar(None, text.type), text)
        text[:32].cast(to)  # a cast that fails is slow, so try a few cells first
        return text.cast(to), text
    return None


def _has_match(text: pa.Array, pattern: re.Pattern[str]) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, pattern.pattern)).as_py())


def _plain_numbers(column: pd.Series, dialect: Dialect, trained: str | None) -> Parsed | None:
    if (cast := _cast(column, pa.float64())) is None:
        return None
    numbers, text = cast
    marks = {dialect.decimal} if dialect.decimal else {trained, dialect.seen_decimal} - {None}
    is_point = marks == {"."} or (not marks and dialect.separator != ";")
    if not is_point and _has_match(text, numerals.MAYBE_THOUSANDS):
        return None
    has_point = pc.any(pc.match_substring(text, ".")).as_py()
    return Parsed(numbers.to_numpy(zero_copy_only=False), TextFormat("." if has_point else None))


def _seconds(times: pa.Array) -> Floats:
    moments = times.cast(pa.timestamp("us"), safe=False).to_numpy(zero_copy_only=False)
    return np.asarray((moments - np.datetime64(0, "s")) / _SECOND)
