"""A column of any dtype as numbers or as timestamps, or a refusal that names the cell."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dubito.arrays import Bools, Floats
from dubito.data.cells import Cells, Dialect, may_be_gap
from dubito.data.dates import DATE_ORDERS, read_date
from dubito.data.numerals import (
    CODE,
    DECIMAL_MARKS,
    DURATION,
    MAYBE_THOUSANDS,
    currencies_in,
    find_unit,
    read_numeral,
    read_quantity,
    same_currency,
    split_unit,
)
from dubito.errors import InputError

_SECOND = np.timedelta64(1, "s")
_USUAL_GAPS = pa.array(["", "?", "NA", "N/A", "null", "NULL"])
_TRUTH_DIGITS = {"true": "1", "false": "0"}  # as pandas turns them into numbers
_SERIAL_DATE = re.compile(r"\d{5}(?:[.,]\d+)?")
_EPOCH_NUMBER = re.compile(r"-?\d{9,19}")


@dataclass(frozen=True)
class TextFormat:
    """How the training rows wrote a column's values. Later cells are read and checked by it."""

    convention: str | None = None  # a decimal mark or a date order
    separator: str | None = None  # of the training file
    gaps: tuple[str, ...] = ()  # further words that the user had read as missing
    unit: str | None = field(default=None, compare=False)  # such as "kg", or DURATION
    currencies: tuple[str, ...] = field(default=(), compare=False)
    patterns: tuple[str, ...] = field(default=(), compare=False)  # of dates: "Mmm 99, 9999"

    def to_json(self, full: bool) -> dict[str, Any]:
        """Without `full`, only the three fields that a checkpoint's identity covers."""
        record = {"convention": self.convention, "separator": self.separator, "gaps": self.gaps}
        extra = {"unit": self.unit, "currencies": self.currencies, "patterns": self.patterns}
        return {**record, **{key: value for key, value in extra.items() if full and value}}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        """The inverse of `to_json`."""
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in record.items()
        }
        return cls(**fields)


@dataclass(frozen=True)
class Parsed:
    """A column's values, and how they were written."""

    values: Floats  # [row] float64, NaN if missing
    format: TextFormat = field(default_factory=TextFormat)
    has_percent: bool = False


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

    def settle(self, *, presumed: str | None, seen: str | None) -> str | None:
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
    """Each spelling with a decimal point and with a decimal comma. It may carry `unit`."""
    values = [read_quantity(text, unit) if unit else read_numeral(text) for text in spellings]
    return Readings(DECIMAL_MARKS, np.array(values, np.float64).reshape(-1, 2))


def read_dates(spellings: Sequence[str]) -> Readings:
    """Each spelling with the day first and with the month first."""
    values = [read_date(text) for text in spellings]
    return Readings(DATE_ORDERS, np.array(values, np.float64).reshape(-1, 2))


def unit_of(cells: Cells) -> str | None:
    """The unit that most filled cells carry, or DURATION."""
    return find_unit([text for text in cells.spellings if not may_be_gap(text)])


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
    if text is None or _cast(text, pa.float64()) is None:
        return False
    return not _has_match(text, CODE)


def parse_numbers(column: pd.Series, trained: TextFormat | None = None) -> Parsed:
    """The column as numbers. Without the format of training, it is inferred from the cells."""
    if holds_numbers(column):
        if column.dtype.kind == "m":
            if trained and trained.unit not in (None, DURATION):
                raise InputError(
                    f"Column {column.name!r} holds durations, but in training it was in "
                    f"{trained.unit}. Give numbers in that unit."
                )
            seconds = column.astype("timedelta64[us]").to_numpy() / _SECOND
            return Parsed(seconds, TextFormat(unit=DURATION))
        return Parsed(column.to_numpy(dtype=np.float64, na_value=np.nan))
    dialect = Dialect.of(column)
    presumed = _trained_decimal(trained, dialect)
    if (plain := _plain_numbers(column, dialect, presumed)) is not None:
        return plain
    cells = _cells(column, trained)
    unit = trained.unit if trained else unit_of(cells)
    texts = [_TRUTH_DIGITS.get(text.lower(), text) for text in cells.spellings]
    readings = read_numerals(texts, unit)
    if (faulty := unreadable(cells, readings)).any():
        raise _not_a_number(column, cells, faulty, unit)
    decimal = dialect.decimal
    if decimal is None:
        customary = _customary_decimal(dialect, cells, readings)
        if trained:
            decimal = readings.settle(presumed=presumed or customary, seen=dialect.seen_decimal)
        else:
            decimal = readings.settle(presumed=None, seen=dialect.seen_decimal or customary)
    if decimal is None and readings.ambiguous.any():
        raise InputError(
            f"Column {column.name!r} has {cells.quote(column, readings.ambiguous)}, whose mark "
            "may set off decimals or thousands. Give the decimal mark with --decimal . or "
            "--decimal , (in Python, pandas.read_csv has decimal= and thousands=)."
        )
    is_shown = readings.ambiguous.any() or readings.shown()
    written = TextFormat(decimal if is_shown else None, unit=unit, currencies=currencies_in(texts))
    has_percent = any(text.endswith(("%", "%)")) for text in texts)
    if trained:
        _check_symbols(column, cells, trained, written.currencies + ("%",) * has_percent)
    return Parsed(readings.under(decimal)[cells.index], written, has_percent)


def parse_dates(column: pd.Series, trained: TextFormat | None = None) -> Parsed:
    """The column as seconds since 1970. A timestamp with a time zone is taken in UTC."""
    if (seconds := _plain_timestamps(column)) is not None:
        return Parsed(seconds)
    dialect, cells = Dialect.of(column), _cells(column, trained)
    readings = read_dates(cells.spellings)
    if (faulty := unreadable(cells, readings)).any():
        remedy = "Correct the cell, or leave it empty if the value is unknown."
        if _EPOCH_NUMBER.fullmatch(cells.first(faulty)):
            remedy = (
                "If it counts seconds or milliseconds from 1970, write dates as text (in pandas, "
                'to_json with date_format="iso", or to_datetime with unit=).'
            )
        elif _SERIAL_DATE.fullmatch(cells.first(faulty)):
            remedy = "If it is a spreadsheet's serial number, format the cells as dates there."
        quoted = cells.quote(column, faulty)
        raise InputError(f"Column {column.name!r} has {quoted}, which is not a date. {remedy}")
    order = dialect.date_order or readings.settle(
        presumed=trained.convention if trained else None, seen=dialect.seen_date_order
    )
    if order is None and readings.ambiguous.any():
        raise InputError(
            f"Column {column.name!r} has {cells.quote(column, readings.ambiguous)}, which may "
            "have the day or the month first. Say which with --date-order dmy or --date-order mdy "
            "(in Python, convert the column with pandas.to_datetime and its format=)."
        )
    is_shown = readings.ambiguous.any() or readings.shown()
    return Parsed(readings.under(order)[cells.index], TextFormat(order if is_shown else None))


def unreadable(cells: Cells, readings: Readings) -> Bools:
    """[spelling] neither a value nor a gap."""
    faulty = ~readings.readable
    for position in np.flatnonzero(faulty):
        faulty[position] = not may_be_gap(cells.spellings[position])
    return faulty


def _cells(column: pd.Series, trained: TextFormat | None) -> Cells:
    """The cells, with the words that training read as missing made empty."""
    cells, gaps = Cells.of(column), trained.gaps if trained else ()
    return replace(cells, spellings=["" if text in gaps else text for text in cells.spellings])


def _not_a_number(column: pd.Series, cells: Cells, faulty: Bools, unit: str | None) -> InputError:
    found = f"Column {column.name!r} has {cells.quote(column, faulty)}"
    if unit and unit != DURATION and split_unit(cells.first(faulty)):
        return InputError(f"{found}, but its unit is {unit!r}. Convert the values to that unit.")
    return InputError(
        f"{found}, which is not a {DURATION if unit == DURATION else 'number'}. Correct the cell, "
        "or leave it empty if the value is unknown. If the file marks gaps so, give --missing."
    )


def _check_symbols(
    column: pd.Series, cells: Cells, trained: TextFormat, symbols: Collection[str]
) -> None:
    """Refuses a currency or per cent sign in a column that had another currency or a unit."""
    known = trained.currencies or ((trained.unit,) if trained.unit else ())
    for symbol in symbols:
        if known and not any(same_currency(symbol, other) for other in known):
            has_it = np.array([symbol in text for text in cells.spellings])
            raise InputError(
                f"Column {column.name!r} has {cells.quote(column, has_it)}, but in training it "
                f"was in {' and '.join(known)}. Convert the values, or fit again."
            )


def _trained_decimal(trained: TextFormat | None, dialect: Dialect) -> str | None:
    """A file with another separator comes from another program, which may use the other mark."""
    if trained is None or (dialect.from_file and dialect.separator != trained.separator):
        return None
    return trained.convention


def _customary_decimal(dialect: Dialect, cells: Cells, readings: Readings) -> str | None:
    """Semicolons go with either mark. Tabs do too, but there 1.234 is rarely a thousand."""
    if dialect.separator in (None, ","):
        return "."
    doubts = (cells.spellings[position] for position in np.flatnonzero(readings.ambiguous))
    return "." if dialect.separator != ";" and any("." in text for text in doubts) else None


def _arrow_text(column: pd.Series) -> pa.Array | None:
    """The column for Arrow's fast conversions, with the usual gaps as null; None if not text."""
    try:
        text = pa.array(column.array, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):  # cells of mixed types
        return None
    if not (pa.types.is_string(text.type) or pa.types.is_large_string(text.type)):
        return None
    text = pc.ascii_trim_whitespace(text)
    return pc.if_else(pc.is_in(text, _USUAL_GAPS), pa.scalar(None, text.type), text)


def _cast(text: pa.Array | pa.ChunkedArray, to: pa.DataType) -> pa.Array | None:
    """Arrow's conversion of text that a program wrote; None if it does not accept every cell."""
    try:
        text[:32].cast(to)  # a cast that fails is slow, so try a few cells first
        return text.cast(to)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def _has_match(text: pa.Array, pattern: re.Pattern[str]) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, pattern.pattern)).as_py())


def _plain_numbers(column: pd.Series, dialect: Dialect, trained: str | None) -> Parsed | None:
    text = _arrow_text(column)
    if text is None or (numbers := _cast(text, pa.float64())) is None:
        return None
    marks = {dialect.decimal} if dialect.decimal else {trained, dialect.seen_decimal} - {None}
    is_point = marks == {"."} or (not marks and dialect.separator != ";")
    if not is_point and _has_match(text, MAYBE_THOUSANDS):
        return None
    has_point = pc.any(pc.match_substring(text, ".")).as_py()
    return Parsed(numbers.to_numpy(zero_copy_only=False), TextFormat("." if has_point else None))


def _plain_timestamps(column: pd.Series) -> Floats | None:
    if holds_dates(column):
        times = pa.array(column.array).cast(pa.timestamp("us"), safe=False)
    elif (text := _arrow_text(column)) is None or (
        times := _cast(text, pa.timestamp("us"))
    ) is None:
        return None
    return np.asarray((times.to_numpy(zero_copy_only=False) - np.datetime64(0, "s")) / _SECOND)
