"""Working out what kind of column each one is."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from dubito.anonymity import SHARED_BY
from dubito.arrays import Bools, Floats
from dubito.data import parsing
from dubito.data.cells import Cells, Dialect, category_gaps
from dubito.data.columns import (
    CategoryColumn,
    Column,
    DateColumn,
    NumberColumn,
    Scaling,
    UnusedColumn,
)
from dubito.data.dates import DAY, date_patterns, far_days, varying_cycles
from dubito.data.names import warn
from dubito.data.numerals import DURATION, MULTIPLES, find_unit, is_numeral, split_unit
from dubito.errors import InputError

KINDS = ("number", "category", "date", "id", "ignore")

AS_ASKED = "as asked"
MIXED_UNITS = "not all of its cells are numbers in one unit"

_NEARLY_UNIQUE = 0.9
_MOSTLY = 0.8
_FEW_VALUES = 12  # up to so many numbers beside a word are a scale, as in 0, 1, 2, 3+
_MANY_LEVELS = 32  # beyond this, a value is more likely a name than a class
_WORDS_OF_PROSE = 5
_TIME_TYPES = ("date", "datetime", "datetime64", "timedelta", "timedelta64")
# Opening hours look like a time with a zone, and Nov-23 may be a day or a month.
_DOUBTFUL_DATE = re.compile(r"\d\d?:\d\d ?-\d\d?:\d\d|[A-Za-z]+\.?-\d\d")
_DATE_NAME = re.compile(r"(?i:(?<![a-z])dat(?:e|um)|^day$|timestamp|_at$)|[a-z]Date")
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
    if kind == "date" or (kind is None and parsing.holds_dates(column)):
        return _date(name, column, is_stated=kind is not None)
    if kind == "number" or parsing.holds_numbers(column) or parsing.holds_plain_numerals(column):
        return _number(name, column, is_stated=kind is not None)
    return _from_text(name, column)


def _holds_categories(column: pd.Series) -> bool:
    """Truth values, or a declared category. Dates and durations need their own encoding."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.dtype.categories.inferred_type not in _TIME_TYPES
    return column.dtype.kind == "b"


def _from_text(name: str, column: pd.Series) -> Column:
    cells = Cells.of(column)
    filled = cells.filled
    if not filled.any() or cells.are_codes():
        return _category(name, cells)
    if all(map(is_numeral, cells.texts(filled))):
        return _number(name, column)
    dates = parsing.read_dates(cells.spellings).readable
    if dates[filled].all() and not any(map(_DOUBTFUL_DATE.fullmatch, cells.spellings)):
        return _date(name, column)
    unit = find_unit(cells.texts(filled))
    is_timedelta = unit == DURATION and any(":" in text for text in cells.spellings)
    # A few values, such as "36 months" and "60 months" or 0, 1, 2 and 3+, are better as levels.
    is_measured = is_timedelta or _is_varied(cells, filled)
    is_readable = parsing.read_numerals(cells.spellings, unit).readable
    if (is_measured or cells.have_fractions()) and is_readable[filled].all():
        return _number(name, column)
    numerals = parsing.read_numerals(cells.spellings).readable
    if not (_ID_NAME.search(name) or _SERIAL_NAME.search(name)):
        _refuse_stray_words(name, cells, numerals, filled & ~numerals, "number")
        _refuse_stray_words(name, cells, dates & ~numerals, filled & ~dates, "date")
    words = filled & ~cells.where(is_numeral)
    is_mostly_numbers = _share(cells, filled & ~words, words) >= _MOSTLY
    if is_mostly_numbers and not (is_measured or unit) and cells.tally(words).total() == 1:
        return _number(name, column, is_stated=True)
    category = _category(name, cells)
    if is_mostly_numbers and isinstance(category, CategoryColumn):
        cause = repr(word) if (word := cells.first(words)) in category.levels else "some text"
        return replace(category, remark=f"{category.remark}; not a number because of {cause}")
    if is_measured and _has_mixed_units(cells.texts(filled)[:500]):
        return replace(category, remark=f"{category.remark}; {MIXED_UNITS}")
    if is_measured and parsing.read_numerals(cells.texts(words)[:500], MULTIPLES).readable.all():
        warn(
            f"Column {name!r} is read as text, since it has {cells.quote(words)}. If such letters "
            f"mean thousands or millions, give --column-types '{name}=number' (column_types)."
        )
    return category


def _has_mixed_units(sample: list[str]) -> bool:
    """Whether most cells are such as "500 g" and "1.2 kg". Seats such as 12A and 14B are not."""
    units = [parts[1] for parts in map(split_unit, sample) if parts]
    is_measured = len(units) >= _MOSTLY * len(sample) and len({*units}) <= len(units) // 4
    return is_measured and any(" " in text or "." in text for text in sample)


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


def _refuse_stray_words(name: str, cells: Cells, values: Bools, words: Bools, kind: str) -> None:
    """Many different values beside a few words are either faulty measurements or codes."""
    is_faulty = words.any() and _is_varied(cells, values)
    if is_faulty and (_share(cells, values, words) >= _MOSTLY or words.sum() <= 2):
        raise InputError(
            f"Column {name!r} holds {kind}s, but also {cells.quote(words)}. Correct such "
            f"cells, or have them read as missing with --missing or with --column-types "
            f"'{name}={kind}' (in Python, missing, or column_types={{{name!r}: {kind!r}}}). If "
            "the column holds codes, make it a category or an id in the same way."
        )


def _category(name: str, cells: Cells, *, may_be_id: bool = True) -> Column:
    gaps = category_gaps(cells.spellings)
    values = cells.texts(~gaps)
    if not values:
        return UnusedColumn(name, "empty", "ignore")
    rows = int(cells.counts()[~gaps].sum())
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
    return replace(category, remark=category.remark + _missing_remark(gaps[cells.index]))


def _number(name: str, column: pd.Series, *, is_stated: bool = False) -> Column:
    parsed = parsing.parse_numbers(column, is_stated=is_stated)
    if not is_stated and (reason := _identifier_reason(name, column, parsed.values)):
        return UnusedColumn(name, reason, "id")
    if reason := _useless_reason(parsed.values):
        return UnusedColumn(name, reason, "ignore")
    scaling = Scaling.fit(parsed.values)
    are_serial = 36_526 <= scaling.center < 51_136 and scaling.scale < 5000  # 2000 to 2039
    if are_serial and not is_stated and _DATE_NAME.search(name):
        warn(f"Column {name!r} may hold serial dates. State date or number with --column-types.")
    written = replace(parsed.format, separator=Dialect.of(column).separator)
    remark = f"median {scaling.center:.6g}" + _missing_remark(np.isnan(parsed.values))
    remark += "; decimal comma" * (written.convention == ",")
    if written.unit and column.dtype.kind != "m":
        remark += "; in seconds" if written.unit == DURATION else f"; in {written.unit}"
    remark += "; bounds at their limits" * parsed.has_bounds
    return NumberColumn(name, remark, scaling, written, parsed.has_percent)


def _date(name: str, column: pd.Series, *, is_stated: bool = False) -> Column:
    parsed = parsing.parse_dates(column, is_stated=is_stated, is_local=True)
    if reason := _useless_reason(parsed.values):
        return UnusedColumn(name, reason, "ignore")
    markers, written = far_days(parsed.values), parsed.format
    seconds = np.where(np.isin(parsed.values // DAY, markers), np.nan, parsed.values)
    cycles = varying_cycles(seconds)
    remark = ", ".join(("time", *cycles)) + _missing_remark(np.isnan(seconds))
    remark += {"dmy": "; day first", "mdy": "; month first", None: ""}[written.convention]
    remark += f"; in {written.unit}" * bool(written.unit)
    texts = column[:0] if parsing.holds_dates(column) else column[~np.isnan(seconds)]
    written = replace(written, far_days=markers, patterns=date_patterns(Cells.of(texts).spellings))
    return DateColumn(name, remark, Scaling.fit(seconds), written, cycles)


def _useless_reason(values: Floats) -> str | None:
    if (count := np.count_nonzero(~np.isnan(values))) < min(SHARED_BY, len(values) // 2 + 1):
        return "nearly empty" if count else "empty"  # its centre and scale would give the cells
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


def _missing_remark(is_missing: Bools) -> str:
    return f"; {is_missing.sum():,} missing" if is_missing.any() else ""
