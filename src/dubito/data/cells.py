"""A column as text: its distinct spellings, and which of them mean that a cell is missing."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import date, datetime
from decimal import Decimal
from functools import cached_property, lru_cache
from itertools import compress
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from dubito.arrays import Array, Bools, Floats, Ints
from dubito.data.numerals import HALF_WIDTH, read_numeral, unambiguous
from dubito.errors import InputError

GAPS = frozenset({"", "?", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "null", "\\n"})
"""Missing in a column of any kind, in any letter case."""

DOUBTFUL_GAPS = frozenset(
    {"na", "n.a.", "none", "nat", "nil", "missing", ".", "-", "--", "---", "\u2013", "\u2014"}
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
"""Missing among numbers or dates, but possibly a true value among categories."""

TRUTHS = {
    **dict.fromkeys(("true", "t", "yes", "y"), True),
    **dict.fromkeys(("false", "f", "no", "n"), False),
}

CODE = re.compile(r"^(?:0[0-9]+|[0-9]{19,})$")  # padded with zeros, or too long for a float

FEW_VALUES = 12
"""Up to this many distinct numbers may be an ordinal scale, such as 0, 1, 2 and 3+."""

_FRACTION = re.compile(r"[-+]?[0-9]*[.,][0-9]+")
_WHOLE = re.compile(r"([-+]?[0-9]+)(?:[.,]0{1,2})?")
_DECIMAL = re.compile(r"[-+]?[0-9]*[.,][0-9]+(?:e[-+]?[0-9]+)?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[ t]\d\d:\d\d:\d\d)?")
_NOT_CODES = {*GAPS, *DOUBTFUL_GAPS, *TRUTHS}
_NUMPY_NUMBERS = (np.float32, np.int32, np.int64, np.bool_)
_ATTRIBUTE = "dubito"


@dataclass(frozen=True)
class Dialect:
    """What the reader knows of a file. It travels in the `attrs` of the frame and its columns."""

    from_file: bool = False
    separator: str | None = None
    decimal: str | None = None  # this and the next two are as the user stated them
    date_order: str | None = None
    missing: tuple[str, ...] = ()
    seen_decimal: str | None = None  # as the first rows of the file show it, in any column
    seen_date_order: str | None = None

    @classmethod
    def of(cls, data: pd.DataFrame | pd.Series) -> Self:
        """The dialect that came with a frame or a column; empty if no reader made it."""
        return cls(**data.attrs.get(_ATTRIBUTE, {}))

    def attach(self, frame: pd.DataFrame) -> None:
        """Stores it as a plain dict, since pandas writes `attrs` to Parquet as JSON."""
        frame.attrs[_ATTRIBUTE] = asdict(self)


@dataclass(frozen=True)
class Cells:
    """A column, factorised. Each distinct spelling is then parsed once, and not once a row."""

    spellings: list[str]  # as `spell` gives them; the last is "", for cells that hold nothing
    index: Ints  # [row] positions in spellings
    originals: Array  # the value behind each spelling but the last
    series: pd.Series

    @classmethod
    def of(cls, series: pd.Series) -> Self:
        """The cells of a column of any dtype."""
        try:
            index, distinct = series.array.factorize()
        except (TypeError, NotImplementedError):  # lists or records, which cannot be hashed
            index, distinct = pd.factorize(np.array([spell(cell) for cell in series], dtype=object))
        values = np.asarray(distinct, dtype=object)
        index = np.where(index < 0, len(values), index)
        return cls([*map(spell, values), ""], index, values, series)

    def counts(self) -> Ints:
        """[spelling] how many rows hold it."""
        return np.bincount(self.index, minlength=len(self.spellings))

    def texts(self, chosen: Bools) -> list[str]:
        """The chosen spellings."""
        return [*compress(self.spellings, chosen)]

    def tally(self, chosen: Bools) -> Counter[str]:
        """How many rows hold each of the chosen spellings."""
        rows: Counter[str] = Counter()
        for text, count in compress(zip(self.spellings, self.counts(), strict=True), chosen):
            rows[text] += int(count)
        return +rows

    def where(self, test: Callable[[str], object]) -> Bools:
        """[spelling] whether it passes the test."""
        return np.array([bool(test(text)) for text in self.spellings])

    @cached_property
    def filled(self) -> Bools:
        """[spelling] whether it is a value, and not a gap, in a column of numbers or dates."""
        return ~self.where(may_be_gap)

    def are_codes(self) -> bool:
        """Whether the integers are codes like 00123: most are, or several are and none is short."""
        if not (codes := self.tally(self.where(CODE.fullmatch))):
            return False
        numbers, width = self.tally(self.where(str.isdecimal)), min(map(len, codes))
        share, is_even = codes.total() / numbers.total(), min(map(len, numbers)) == width
        is_padded = codes.total() > 1 if width > 2 else len(codes) > 2 and share > 0.05
        return (share > 0.5 or (is_even and is_padded)) and not self.have_fractions()

    def have_fractions(self) -> bool:
        """Whether several rows hold a number with decimals, which rules out codes and scales."""
        return self.tally(self.where(_FRACTION.fullmatch)).total() > 1

    def first(self, chosen: Bools) -> str:
        """The text of the first row that holds one of the chosen spellings."""
        return self.spellings[int(self.index[chosen[self.index].argmax()])]

    def quote(self, chosen: Bools) -> str:
        """Names the first of the chosen cells and its row, for a message."""
        row, text = int(chosen[self.index].argmax()), self.first(chosen)
        shown = text if len(text) <= 60 else text[:57] + "..."
        return f"{shown!r} in {name_row(self.series, row)}"

    def are_varied(self, chosen: Bools) -> bool:
        """Whether the chosen spellings are too many for an ordinal scale."""
        distinct, rows = chosen.sum(), self.counts()[chosen].sum()
        return bool(distinct > FEW_VALUES or (distinct >= 5 and 2 * distinct > rows))


def spell(value: object) -> str:
    """A cell as normalised text: no outer or doubled spaces, and 1 for 1.0."""
    if isinstance(value, str):
        if not value.isascii():
            value = unicodedata.normalize("NFC", value).replace("\u200b", "").replace("\ufeff", "")
        return " ".join(value.split())
    if isinstance(value, bytes):
        return spell(value.decode(errors="replace"))
    if isinstance(value, float | np.floating | Decimal):
        return unambiguous(repr(float(value)).removesuffix(".0"))
    return "" if value is None or value is pd.NA or value is pd.NaT else str(value)


def plain_form(text: str) -> str:
    """One form for 1, 1.0 and 1,00, and for full-width and ASCII letters."""
    text = text.translate(HALF_WIDTH)
    match = _WHOLE.fullmatch(text)
    return match[1] if match else text


def value_key(text: str) -> str:
    """A key that survives other programs' rewriting: 007 and 7, 1.50 and 1,5, "A." and "a"."""
    text = plain_form(text.removesuffix(".")).casefold()
    if _WHOLE.fullmatch(text):
        return "-" * text.startswith("-") + (text.lstrip("+-0") or "0")
    if _DECIMAL.fullmatch(text):
        return repr(read_numeral(text.replace(",", "."))[0]).removesuffix(".0")
    return text.replace("t", " ").removesuffix(" 00:00:00") if _ISO_DATE.fullmatch(text) else text


def may_be_gap(text: str) -> bool:
    """Whether this is missing in a column of numbers or dates."""
    folded = text.lower()
    return folded in GAPS or folded in DOUBTFUL_GAPS


def category_gaps(spellings: Sequence[str]) -> Bools:
    """[spelling] whether it is missing in a column of categories.

    `NA` is a value beside other short codes in capitals, such as `EU` or `APAC`.
    """
    capitals = (text for text in spellings if text.isupper() and text.isalpha())
    has_codes = any(2 <= len(x) <= 5 and x.lower() not in _NOT_CODES for x in capitals)
    return np.array([x.lower() in GAPS or (x == "NA" and not has_codes) for x in spellings], bool)


def is_plain_number(cell: Any) -> bool:
    """Whether `float` reads this as a column of numbers would."""
    if isinstance(cell, float):
        return True
    return abs(cell) < 2**63 if isinstance(cell, int) else isinstance(cell, _NUMPY_NUMBERS)


def is_total(cell: object) -> bool:
    """Whether this first cell marks a row that sums up the others."""
    return spell(cell).lower().rstrip(":") in ("total", "totals", "grand total", "sum")


def name_row(series: pd.Series, position: int) -> str:
    """A row for a message: counted from 1 in a file, and by its index in a frame."""
    label = series.index[position]
    if Dialect.of(series).from_file and isinstance(label, int | np.integer):
        return f"row {label + 1}"
    return f"row {label} (by index)"


def marker_list(missing: Any) -> list[Any]:
    """The values of the argument `missing`, which may be a single one."""
    is_many = isinstance(missing, Iterable) and not isinstance(missing, str | bytes | Mapping)
    values = list(missing) if is_many else [missing]
    if not all(value is None or isinstance(value, str | Real | date) for value in values):
        raise InputError(f"missing must list text or numbers, as ('***', -200), not {missing!r}.")
    return [value for value in values if not pd.isna(value)]


def as_markers(missing: Any) -> tuple[str, ...]:
    """The argument `missing` as text, in a fixed order."""
    return tuple(sorted({*map(spell, marker_list(missing))} - {""}))


@lru_cache
def marker_numbers(markers: tuple[str, ...]) -> list[float]:
    """The values of the markers that are numbers, each also rounded to float32."""
    numbers = np.array([read_numeral(value_key(text))[0] for text in markers])
    with np.errstate(over="ignore"):
        both = np.append(numbers, numbers.astype(np.float32))
    return sorted({*both[~np.isnan(both)].tolist()})


def marked(series: pd.Series, markers: Sequence[str]) -> Bools:
    """[row] whether the cell is one of these markers, or of those given for its file."""
    keys = {*map(value_key, (*markers, *Dialect.of(series).missing))}
    if not keys or series.dtype.kind == "b":
        return np.zeros(len(series), bool)
    if series.dtype.kind in "iuf":
        return np.isin(series.to_numpy(np.float64, na_value=np.nan), marker_numbers(tuple(keys)))
    cells = Cells.of(series)
    return cells.where(lambda text: value_key(text) in keys)[cells.index]


def is_marker(cell: Any, markers: tuple[str, ...]) -> bool:
    """`marked`, for one cell of a type that `Column.read_cell` reads. Any other gives False."""
    if isinstance(cell, str | datetime):  # NaT too
        return _is_marker_text(cell if isinstance(cell, str) else spell(cell), markers)
    is_number = is_plain_number(cell) and not isinstance(cell, bool | np.bool_)
    return is_number and cell in marker_numbers(markers)


@lru_cache(4096)
def _is_marker_text(text: str, markers: tuple[str, ...]) -> bool:
    return value_key(spell(text)) in map(value_key, markers)


def without_markers(series: pd.Series, markers: Sequence[str]) -> pd.Series:
    """The column with a gap in place of each marker."""
    is_marked = marked(series, markers)
    if not is_marked.any():
        return series
    # Whole numbers must not become floats, which would make other labels of them.
    is_whole = isinstance(series.dtype, np.dtype) and series.dtype.kind in "iu"
    return (series.convert_dtypes() if is_whole else series).mask(is_marked)


def marker_notes(place: str, series: pd.Series, values: Floats) -> list[str]:
    """A note on an extreme value that repeats far from all others, as -999 for a gap does."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if len(distinct) <= FEW_VALUES:
        return []
    for end, nearest, others in ((0, 1, distinct[1:]), (-1, -2, distinct[:-1])):
        tail = len(others) // 20
        spread = float(others[-1 - tail]) - float(others[tail])
        is_far = abs(float(distinct[end]) - float(distinct[nearest])) > spread
        text = spell(series.iloc[int((values == distinct[end]).argmax())]).removesuffix(".0")
        if counts[end] >= 3 and is_far and text.strip("0.,"):  # zero is usually meant
            return [
                f"{place} often has {text}, far from its other values. If that marks a gap, give "
                f"--missing={text} (in Python, missing={text!r})."
            ]
    return []
