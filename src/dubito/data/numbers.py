"""Columns of numbers: from any dtype or spelling to floats, or a refusal that names the cell."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dubito.arrays import Array, Bools, Floats
from dubito.data import numerals
from dubito.data.cells import (
    CODE,
    Cells,
    Dialect,
    is_plain_number,
    marker_notes,
    marker_numbers,
    name_row,
)
from dubito.data.column import (
    KEY_NAME,
    Column,
    Parsed,
    RawColumn,
    Readings,
    Scaling,
    TextFormat,
    UnusedColumn,
    cast_text,
    is_nearly_unique,
    missing_remark,
    names_individuals,
    why_useless,
)
from dubito.data.encoded import FARTHEST
from dubito.data.numerals import DURATION, find_unit, is_numeral, same_currency
from dubito.errors import InputError, listed, warn

LEAST_EXPOSURE = 1e-30
"""The smallest scaled exposure that is accepted. It is near the lower limit of float32."""

_TRUTH_DIGITS = {"true": "1", "false": "0"}  # as pandas turns them into numbers
_DATE_NAME = re.compile(r"(?i:(?<![a-z])dat(?:e|um)|^day$|timestamp|_at$)|[a-z]Date")
_DECIMAL_ADVICE = (
    "whose mark may set off decimals or thousands. Give the decimal mark with --decimal . or "
    "--decimal , (in Python, pandas.read_csv has decimal= and thousands=)."
)


@dataclass(frozen=True)
class NumberColumn(Column):
    """A measurement."""

    scaling: Scaling
    format: TextFormat = field()
    has_percent: bool

    kind = "number"
    width = 1

    @staticmethod
    def recognises(raw: RawColumn) -> bool:
        cells = raw.cells
        texts = cells.texts(cells.filled)
        if all(map(is_numeral, texts)):
            return True
        # A few values, such as "36 months" and "60 months" or 0, 1, 2 and 3+, are better as levels.
        unit = find_unit(texts)
        is_timedelta = unit == DURATION and any(":" in text for text in texts)
        is_measured = is_timedelta or cells.are_varied(cells.filled) or cells.have_fractions()
        return is_measured and bool(read_numerals(texts, unit).readable.all())

    @classmethod
    def fit(cls, raw: RawColumn) -> Self | UnusedColumn:
        name, series, is_stated = raw.name, raw.series, raw.is_stated
        values, written, has_percent, has_bounds = parse_numbers(series, is_stated=is_stated)
        if not is_stated and (reason := _why_identifier(name, series, values)):
            return UnusedColumn(name, reason, "id")
        if reason := why_useless(values):
            return UnusedColumn(name, reason)
        scaling, signs = Scaling.fit(values), written.currencies
        are_serial = 36_526 <= scaling.center < 51_136 and scaling.scale < 5000  # 2000 to 2039
        if are_serial and not is_stated and _DATE_NAME.search(name):
            warn(
                f"Column {name!r} may hold serial dates. State date or number with "
                "--column-types (column_types)."
            )
        if not all(same_currency(first, second) for first in signs for second in signs):
            warn(f"Column {name!r} mixes {listed(signs)}, read as one. Convert it.")
        remark = f"median {scaling.center:.6g}" + missing_remark(np.isnan(values))
        remark += "; decimal comma" * (written.convention == ",")
        if written.unit and series.dtype.kind != "m":
            remark += "; in seconds" if written.unit == DURATION else f"; in {written.unit}"
        remark += "; bounds at their limits" * has_bounds
        written = replace(written, separator=Dialect.of(series).separator)
        return cls(name, remark, scaling, written, has_percent)

    def read(self, series: pd.Series) -> Floats:
        unit = self.format.unit or ("%" if self.has_percent else None)
        parsed = parse_numbers(series, replace(self.format, unit=unit))
        could_be_shares = abs(self.scaling.center) <= 1 and self.scaling.scale <= 1
        sizes = np.abs(parsed.values[np.isfinite(parsed.values)]) if unit else np.zeros(0)
        # A spreadsheet shows 5% and exports that as text, but stores 0.05.
        are_shares = (sizes <= 1).all() and (sizes % 1).any() and not could_be_shares
        is_doubtful = are_shares if self.has_percent else could_be_shares
        if parsed.has_percent != self.has_percent and is_doubtful:
            raise InputError(
                f"Column {self.name!r} has {'no ' * self.has_percent}per cent signs, unlike in "
                "training, so 5% could be written 5 or 0.05. Write it as it was in training."
            )
        # pandas writes a duration to a workbook as days, and to JSON as milliseconds.
        is_plain = not parsed.format.unit and sizes.any()
        if unit == DURATION and is_plain and Dialect.of(series).from_file:
            warn(
                f"Column {self.name!r} held durations in training, and its plain numbers are read "
                "as seconds. If they are days or milliseconds, write them as '1 days 02:30:00'."
            )
        return parsed.values

    def read_cell(self, cell: Any) -> float | None:
        if self.has_percent:
            return None
        return math.nan if cell is None else float(cell) if is_plain_number(cell) else None

    def trace(self, cells: Any, markers: tuple[str, ...]) -> Any:
        return self.unmarked(cells, markers)

    def marker_values(self, markers: tuple[str, ...]) -> list[float]:
        return marker_numbers(markers)

    def probe(self, is_odd: Bools, markers: tuple[str, ...], rng: np.random.Generator) -> Array:
        values, numbers = self.scaling.probe(is_odd, rng), marker_numbers(markers)
        values[np.flatnonzero(is_odd)[: len(numbers)]] = numbers[: is_odd.sum()]
        return values

    def example(self) -> object:
        return f"{round(self.scaling.center)}%" if self.has_percent else self.scaling.center

    def notes(self, series: pd.Series, encoded: Array) -> list[str]:
        return marker_notes(f"Column {self.name!r}", series, encoded[:, 0])

    @property
    def takes_any_number(self) -> bool:
        return not self.has_percent and self.format.unit != DURATION


@dataclass(frozen=True)
class ExposureColumn(NumberColumn):
    """The amount of risk that a row stands for, such as the years of an insurance policy.

    It is not centred, and its scale is a power of two, so encoding keeps its proportions.
    """

    kind = "exposure"

    @staticmethod
    def recognises(raw: RawColumn) -> bool:
        return False

    @classmethod
    def fit(cls, raw: RawColumn) -> Self:
        name, series = raw.name, raw.series
        values, written, has_percent, _ = parse_numbers(series.rename(name))
        _check_exposures(name, series, values, (values > 0) & np.isfinite(values))
        scaling = Scaling(0.0, 2.0 ** round(math.log2((values / len(values)).sum())))
        written = replace(written, separator=Dialect.of(series).separator)
        return cls(name, "the mean is in proportion to it", scaling, written, has_percent)

    def read(self, series: pd.Series) -> Floats:
        values = super().read(series)
        _check_exposures(self.name, series, values, self._is_usable(values))
        return values

    def read_cell(self, cell: Any) -> float | None:
        value = super().read_cell(cell)
        return value if value is not None and self._is_usable(value) else None

    def unmarked(self, values: Any, markers: tuple[str, ...]) -> Any:
        """An export cannot refuse a row, so what `read` refuses becomes a gap."""
        return super().unmarked(np.where(self._is_usable(values), values, np.nan), markers)

    def probe(self, is_odd: Bools, markers: tuple[str, ...], rng: np.random.Generator) -> Array:
        return self.scaling.scale * rng.lognormal(0, np.where(is_odd, 3, 0.5))

    def example(self) -> object:
        return f"{self.scaling.scale:g}%" if self.has_percent else self.scaling.scale

    def notes(self, series: pd.Series, encoded: Array) -> list[str]:
        return []

    @property
    def takes_any_number(self) -> bool:
        return False

    def _is_usable(self, values: Any) -> Any:
        scale = self.scaling.scale
        return (values > LEAST_EXPOSURE * scale) & (values <= FARTHEST * scale)


def read_numerals(spellings: Sequence[str], unit: str | None = None) -> Readings:
    """Each spelling with a decimal point and with a decimal comma, as `read_quantity` has it."""
    values = [numerals.read_quantity(text, unit) for text in spellings]
    return Readings(numerals.DECIMAL_MARKS, np.array(values, np.float64).reshape(-1, 2))


def holds_numbers(series: pd.Series) -> bool:
    """Whether the dtype is one of numbers, truth values or durations."""
    if series.dtype.kind == "c":
        raise InputError(
            f"Complex data not supported: split column {series.name!r} into two real columns."
        )
    return series.dtype.kind in "iufbm"


def holds_plain_numerals(series: pd.Series) -> bool:
    """A quick test for numbers as a program writes them, which spares reading each spelling."""
    cast = cast_text(series, pa.float64())
    return cast is not None and not _has_match(cast[1], CODE)


def parse_numbers(
    series: pd.Series, trained: TextFormat | None = None, *, is_stated: bool = False
) -> Parsed:
    """The column as numbers. Without the format of training, it is inferred from the cells."""
    if series.dtype.kind == "m" and (trained is None or trained.unit in (None, DURATION)):
        seconds = series.astype("timedelta64[us]").to_numpy() / np.timedelta64(1, "s")
        return Parsed(seconds, TextFormat(unit=DURATION))
    if holds_numbers(series) and series.dtype.kind != "m":
        return Parsed(series.to_numpy(dtype=np.float64, na_value=np.nan))
    dialect = Dialect.of(series)
    # A file with another separator comes from another program, which may use the other mark.
    is_alike = trained and (not dialect.from_file or dialect.separator == trained.separator)
    presumed = trained.convention if trained and is_alike else None
    if (plain := _plain_numbers(series, dialect, presumed)) is not None:
        return plain

    cells = (trained or TextFormat()).cells(series)
    unit = trained.unit if trained else find_unit(cells.texts(cells.filled), is_number=True)
    readings = read_numerals([_TRUTH_DIGITS.get(x.lower(), x) for x in cells.spellings], unit)
    noun = "a duration" if unit == DURATION else f"a number in {unit}" if unit else "a number"
    has_other_unit = unit and unit != DURATION and cells.first(readings.unread(cells))[:1].isdigit()
    remedy = "Convert the values to the unit that it had in training." if has_other_unit else ""
    written = readings.stray_words(cells, trained, is_stated, noun, remedy)
    customary, seen = _customary_decimal(dialect, cells, readings), dialect.seen_decimal
    evidence = (presumed or customary, seen) if trained else (None, seen or customary)
    decimal = dialect.decimal or readings.agreed_convention(*evidence)
    values, decimal = readings.resolve(cells, decimal, _DECIMAL_ADVICE)

    texts = cells.texts(readings.readable)
    currencies, has_percent = numerals.currencies_in(texts), any("%" in text for text in texts)
    _check_symbols(cells, trained, currencies + ("%",) * has_percent)
    sides = np.array([numerals.split_bound(text)[0] for text in cells.spellings])[cells.index]
    if not trained and len(limits := np.intersect1d(values[sides == "<"], values[sides == ">"])):
        raise InputError(
            f"Column {series.name!r} has both <{limits[0]:g} and >{limits[0]:g}, which would be "
            "one number. Write a number for each, or state that the column is a category."
        )
    written = replace(written, convention=decimal, unit=unit, currencies=currencies)
    return Parsed(values, written, has_percent, bool((sides != "").any()))


def _plain_numbers(series: pd.Series, dialect: Dialect, trained: str | None) -> Parsed | None:
    if (cast := cast_text(series, pa.float64())) is None:
        return None
    numbers, text = cast
    marks = {dialect.decimal} if dialect.decimal else {trained, dialect.seen_decimal} - {None}
    is_point = marks == {"."} or (not marks and dialect.separator != ";")
    if not is_point and _has_match(text, numerals.MAYBE_THOUSANDS):
        return None
    has_point = pc.any(pc.match_substring(text, ".")).as_py()
    return Parsed(numbers.to_numpy(zero_copy_only=False), TextFormat("." if has_point else None))


def _has_match(text: pa.Array, pattern: re.Pattern[str]) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, pattern.pattern)).as_py())


def _check_symbols(cells: Cells, trained: TextFormat | None, symbols: Sequence[str]) -> None:
    """Refuses a currency or per cent sign in a column that had another sign or a unit."""
    known = trained and (trained.currencies or ((trained.unit,) if trained.unit else ()))
    for symbol in symbols:
        if known and not any(same_currency(symbol, other) for other in known):
            quoted = cells.quote(np.array([symbol in text for text in cells.spellings]))
            raise InputError(
                f"Column {cells.series.name!r} has {quoted}, but in training it was in "
                f"{' and '.join(known)}. Convert the values, or fit again."
            )


def _customary_decimal(dialect: Dialect, cells: Cells, readings: Readings) -> str | None:
    """The decimal mark that is usual beside the file's separator. None if either is usual."""
    if dialect.separator in (None, ","):
        return "."
    doubts = cells.texts(readings.ambiguous)
    return "." if dialect.separator != ";" and any("." in text for text in doubts) else None


def _why_identifier(name: str, series: pd.Series, values: Floats) -> str | None:
    known = values[~np.isnan(values)]
    if name.isdecimal() or len(known) < 2 or (known != np.floor(known)).any():
        return None
    if KEY_NAME.search(name):
        distinct = series.nunique()  # of the cells, since long identifiers collide as floats
        if is_nearly_unique(distinct, len(known)) or names_individuals(name, distinct, len(known)):
            return f"{distinct:,} different whole numbers"
    counts_rows = known[0] in (0, 1) and np.array_equal(values, known[0] + np.arange(len(values)))
    is_written_whole = str(series.iloc[-1]).strip().isdecimal()  # 7, and not 7.0
    return "counts the rows" if counts_rows and is_written_whole else None


def _check_exposures(name: str, series: pd.Series, values: Floats, is_usable: Bools) -> None:
    if is_usable.all():
        return
    value = values[row := int(is_usable.argmin())]
    rule = "near the size that it had in training" if 0 < value < np.inf else "finite and above 0"
    raise InputError(
        f"The exposure {name!r} is {'missing' if np.isnan(value) else f'{value:g}'} in "
        f"{name_row(series, row)}, but must be {rule}. Correct or remove such rows "
        f"({np.count_nonzero(~is_usable):,} of {len(values):,})."
    )
