"""Working out what kind of column each one is."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from dubito.arrays import Bools, Floats
from dubito.data.cells import Cells, Dialect, category_gaps, may_be_gap
from dubito.data.columns import (
    CategoryColumn,
    Column,
    DateColumn,
    NumberColumn,
    Scaling,
    UnusedColumn,
)
from dubito.data.dates import date_patterns
from dubito.data.numerals import CODE, DURATION, split_unit
from dubito.data.parsing import (
    holds_dates,
    holds_numbers,
    holds_plain_numerals,
    parse_dates,
    parse_numbers,
    read_dates,
    read_numerals,
    unit_of,
    unreadable,
)
from dubito.errors import InputError

KINDS = ("number", "category", "date", "id", "ignore")

AS_ASKED = "as asked"
MIXED_UNITS = "not all of its cells are numbers in one unit"

_NEARLY_UNIQUE = 0.9
_MOSTLY = 0.8
_FEW_VALUES = 12  # up to so many numbers beside a word are a scale, as in 0, 1, 2, 3+
_MAX_STRAY_WORDS = 20
_MANY_LEVELS = 32  # beyond this, a value is more likely a name than a class
_WORDS_OF_PROSE = 5
_TIME_TYPES = ("date", "datetime", "datetime64", "timedelta", "timedelta64")
_FRACTION = re.compile(r"[-+]?[0-9]*[.,][0-9]+")
_ID_NAME = re.compile(
    r"(?i:(?:^|[\W_])(?:id|uid|uuid|identifier)[\W_]*$|^id[\W_]"
    r"|^(?:row|user|customer|client|patient|member|account|order|case|subject)id$)|[a-z]I[dD]$"
)
_SERIAL_NAME = re.compile(
    r"(?i:(?:^|[\W_])(?:key|no|nr|number)[\W_]*$|^(?:row|index|idx|#|unnamed: \d+)$)"
    r"|[a-z](?:No|Key|Number)$"
)


def infer_column(name: str, column: pd.Series, kind: str | None = None) -> Column:
    """Learns a column from the training rows, as the given kind or as the one that fits."""
    if kind in ("id", "ignore"):
        return UnusedColumn(name, AS_ASKED, kind)
    if kind == "category" or (kind is None and _holds_categories(column)):
        return _category(name, Cells.of(column), may_be_id=False)
    if kind == "number" or (
        kind is None and (holds_numbers(column) or holds_plain_numerals(column))
    ):
        return _number(name, column, is_asked=kind is not None)
    if kind == "date" or holds_dates(column):
        return _date(name, column, is_asked=kind is not None)
    return _from_text(name, column)


def _holds_categories(column: pd.Series) -> bool:
    """Truth values, or a declared category. Dates and durations need their own encoding."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.dtype.categories.inferred_type not in _TIME_TYPES
    return column.dtype.kind == "b"


def _from_text(name: str, column: pd.Series) -> Column:
    cells = Cells.of(column)
    filled = np.array([not may_be_gap(text) for text in cells.spellings])
    if not filled.any() or _holds_codes(cells):
        return _category(name, cells)
    numerals = read_numerals(cells.spellings).readable
    if numerals[filled].all():
        return _number(name, column)
    dates = read_dates(cells.spellings).readable
    if dates[filled].all():
        return _date(name, column)
    if (unit := unit_of(cells)) and read_numerals(cells.spellings, unit).readable[filled].all():
        is_timedelta = unit == DURATION and any(":" in text for text in cells.spellings)
        # A few values, such as "36 months" and "60 months", are better kept as levels.
        if is_timedelta or _is_varied(cells, filled):
            return _number(name, column)
    if not (_ID_NAME.search(name) or _SERIAL_NAME.search(name)):
        _refuse_stray_words(name, column, cells, numerals, filled & ~numerals, "number")
        _refuse_stray_words(name, column, cells, dates & ~numerals, filled & ~dates, "date")
    category = _category(name, cells)
    is_mostly_numbers = _share(cells, numerals, filled & ~numerals) >= _MOSTLY
    if is_mostly_numbers and isinstance(category, CategoryColumn):
        word = cells.first(filled & ~numerals)
        cause = repr(word) if word in category.levels else "some text"
        return replace(category, remark=f"{category.remark}; not a number because of {cause}")
    if _is_varied(cells, filled) and _has_mixed_units(cells, filled):
        return replace(category, remark=f"{category.remark}; {MIXED_UNITS}")
    return category


def _has_mixed_units(cells: Cells, filled: Bools) -> bool:
    """Whether most cells are such as "500 g" and "1.2 kg". Seats such as 12A and 14B are not."""
    sample = [cells.spellings[position] for position in np.flatnonzero(filled)[:500]]
    units = [parts[1] for parts in map(split_unit, sample) if parts]
    is_measured = len(units) >= _MOSTLY * len(sample) and len({*units}) <= len(units) // 4
    return is_measured and any(" " in text or "." in text for text in sample)


def _holds_codes(cells: Cells) -> bool:
    """00123 is a code, unless it stands among fractions."""
    has_code = any(map(CODE.fullmatch, cells.spellings))
    return has_code and not any(map(_FRACTION.fullmatch, cells.spellings))


def _names_individuals(name: str, distinct: int, rows: int) -> bool:
    """A patient_id is an identifier even if each patient has a few rows."""
    return bool(_ID_NAME.search(name)) and distinct > _MANY_LEVELS and 10 * distinct >= rows


def _share(cells: Cells, values: Bools, words: Bools) -> float:
    counts = cells.counts()
    return float(counts[values].sum() / counts[values | words].sum())


def _is_varied(cells: Cells, values: Bools) -> bool:
    """Whether the chosen spellings are too many for a scale."""
    distinct, rows = values.sum(), cells.counts()[values].sum()
    return bool(distinct > _FEW_VALUES or (distinct >= 5 and 2 * distinct > rows))


def _refuse_stray_words(
    name: str, column: pd.Series, cells: Cells, values: Bools, words: Bools, kind: str
) -> None:
    """Many different values beside a few words are either faulty measurements or codes."""
    if _is_varied(cells, values) and (_share(cells, values, words) >= _MOSTLY or words.sum() <= 2):
        raise InputError(
            f"Column {name!r} holds {kind}s, but also {cells.quote(column, words)}. Correct such "
            f"cells, or have them read as missing with --missing or with --column-types "
            f"'{name}={kind}' (in Python, missing, or column_types={{{name!r}: {kind!r}}}). If "
            "the column holds codes, make it a category or an id in the same way."
        )


def _category(name: str, cells: Cells, *, may_be_id: bool = True) -> Column:
    gaps = category_gaps(cells.spellings)
    values = [cells.spellings[position] for position in np.flatnonzero(~gaps)]
    if not values:
        return UnusedColumn(name, "empty", "ignore")
    missing = int(cells.counts()[gaps].sum())
    rows = len(cells.index) - missing
    if may_be_id and _names_individuals(name, len(values), rows):
        return UnusedColumn(name, f"{len(values):,} different values", "id")
    category = CategoryColumn.fit(name, cells)
    is_unique = len(values) >= max(5, _NEARLY_UNIQUE * rows)
    if (may_be_id and is_unique) or not category.levels:
        if np.mean([text.count(" ") + 1 for text in values]) >= _WORDS_OF_PROSE:
            return UnusedColumn(name, "free text", "ignore")
        return UnusedColumn(name, "nearly every row has its own value", "id")
    if category.cardinality == 2:
        return UnusedColumn(name, "constant", "ignore")
    return replace(category, remark=category.remark + _missing_remark(missing))


def _number(name: str, column: pd.Series, *, is_asked: bool = False) -> Column:
    gaps: tuple[str, ...] = ()
    if is_asked and not holds_numbers(column):
        column, gaps = _mask_stray_words(column, "number")
    parsed = parse_numbers(column)
    if not is_asked and (reason := _identifier_reason(name, column, parsed.values)):
        return UnusedColumn(name, reason, "id")
    if reason := _useless_reason(parsed.values):
        return UnusedColumn(name, reason, "ignore")
    scaling = Scaling.fit(parsed.values)
    remark = f"median {scaling.center:.6g}" + _missing_remark(int(np.isnan(parsed.values).sum()))
    written = replace(parsed.format, separator=Dialect.of(column).separator, gaps=gaps)
    if written.convention == ",":
        remark += "; decimal comma"
    if written.unit and column.dtype.kind != "m":
        remark += "; in seconds" if written.unit == DURATION else f"; in {written.unit}"
    return NumberColumn(name, remark, scaling, written, parsed.has_percent)


def _date(name: str, column: pd.Series, *, is_asked: bool = False) -> Column:
    gaps: tuple[str, ...] = ()
    if is_asked and not holds_dates(column):
        column, gaps = _mask_stray_words(column, "date")
    parsed = parse_dates(column)
    if reason := _useless_reason(parsed.values):
        return UnusedColumn(name, reason, "ignore")
    cycles = DateColumn.varying_cycles(parsed)
    remark = ", ".join(("time", *cycles)) + _missing_remark(int(np.isnan(parsed.values).sum()))
    if order := parsed.format.convention:
        remark += "; day first" if order == "dmy" else "; month first"
    spellings = [] if holds_dates(column) else Cells.of(column).spellings
    patterns = date_patterns(text for text in spellings if not may_be_gap(text))
    written = replace(parsed.format, gaps=gaps, patterns=patterns)
    return DateColumn(name, remark, Scaling.fit(parsed.values), written, cycles)


def _mask_stray_words(column: pd.Series, kind: str) -> tuple[pd.Series, tuple[str, ...]]:
    """A few words in a column of a stated kind are missing values. More are left to be refused."""
    cells = Cells.of(column)
    texts = cells.spellings
    readings = read_numerals(texts, unit_of(cells)) if kind == "number" else read_dates(texts)
    stray = unreadable(cells, readings)
    words = sorted({cells.spellings[position] for position in np.flatnonzero(stray)})
    if not readings.readable.any() or not 0 < len(words) <= _MAX_STRAY_WORDS:
        return column, ()
    return column.mask(stray[cells.index]), tuple(words)


def _useless_reason(values: Floats) -> str | None:
    if np.isnan(values).all():
        return "empty"
    return "constant" if (values == values[0]).all() else None


def _identifier_reason(name: str, column: pd.Series, values: Floats) -> str | None:
    known = values[~np.isnan(values)]
    if name.isdecimal() or len(known) < 2 or (known != np.floor(known)).any():
        return None
    if _ID_NAME.search(name) or _SERIAL_NAME.search(name):
        distinct = column.nunique()  # of the cells, since long identifiers collide as floats
        is_unique = distinct >= max(5, _NEARLY_UNIQUE * len(known))
        if is_unique or _names_individuals(name, distinct, len(known)):
            return f"{distinct:,} different whole numbers"
    counts_rows = known[0] in (0, 1) and np.array_equal(values, known[0] + np.arange(len(values)))
    is_written_whole = str(column.iloc[-1]).strip().isdecimal()  # 7, and not 7.0
    return "counts the rows" if counts_rows and is_written_whole else None


def _missing_remark(missing: int) -> str:
    return f"; {missing:,} missing" if missing else ""
