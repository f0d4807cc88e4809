"""A column as text: its distinct spellings, and which of them mean that a cell is missing."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from decimal import Decimal
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd

from dubito.arrays import Array, Bools, Ints
from dubito.data.numerals import unambiguous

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

_FRACTION = re.compile(r"[-+]?[0-9]*[.,][0-9]+")
_NOT_CODES = {*GAPS, *DOUBTFUL_GAPS, *TRUTHS}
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
        """As a plain dict, since pandas writes `attrs` to Parquet as JSON."""
        frame.attrs[_ATTRIBUTE] = asdict(self)


@dataclass(frozen=True)
class Cells:
    """Parsing works on the distinct spellings, which are often far fewer than the rows."""

    spellings: list[str]  # as `spell` gives them; the last is "", for cells that hold nothing
    index: Ints  # [row] positions in spellings
    originals: Array  # the value behind each spelling but the last
    column: pd.Series

    @classmethod
    def of(cls, column: pd.Series) -> Self:
        """The cells of a column of any dtype."""
        try:
            index, distinct = column.array.factorize()
        except (TypeError, NotImplementedError):  # lists or records, which cannot be hashed
            index, distinct = pd.factorize(np.array([spell(cell) for cell in column], dtype=object))
        values = np.asarray(distinct, dtype=object)
        index = np.where(index < 0, len(values), index)
        return cls([*map(spell, values), ""], index, values, column)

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
        """[spelling] whether it is no gap in a column of numbers or dates."""
        return ~self.where(may_be_gap)

    def are_codes(self) -> bool:
        """Whether the whole numbers are such as 00123: most of them, or several of one width."""
        if not (codes := self.tally(self.where(CODE.fullmatch))):
            return False
        numbers, width = self.tally(self.where(str.isdecimal)), min(map(len, codes))
        share, is_even = codes.total() / numbers.total(), min(map(len, numbers)) == width
        is_padded = codes.total() > 1 if width > 2 else len(codes) > 2 and share > 0.05
        return (share > 0.5 or (is_even and is_padded)) and not self.have_fractions()

    def have_fractions(self) -> bool:
        """Whether several rows hold a number with decimals, as codes and scales do not."""
        return self.tally(self.where(_FRACTION.fullmatch)).total() > 1

    def first(self, chosen: Bools) -> str:
        """The text of the first row that holds one of the chosen spellings."""
        return self.spellings[int(self.index[chosen[self.index].argmax()])]

    def quote(self, chosen: Bools) -> str:
        """Names the first of the chosen cells and its row, for a message."""
        row, text = int(chosen[self.index].argmax()), self.first(chosen)
        shown = text if len(text) <= 60 else text[:57] + "..."
        return f"{shown!r} in {name_row(self.column, row)}"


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


def is_plain_number(cell: Any) -> bool:
    """Whether `numpy.float64` reads this as a column of numbers would. None is NaN."""
    return type(cell) in (float, bool) or cell is None or (type(cell) is int and abs(cell) < 2**63)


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


def is_total(cell: object) -> bool:
    """Whether this first cell marks a row that sums up the others."""
    return spell(cell).lower().rstrip(":") in ("total", "totals", "grand total", "sum")


def name_row(column: pd.Series, position: int) -> str:
    """A row for a message: counted from 1 in a file, and by its index in a frame."""
    label = column.index[position]
    if Dialect.of(column).from_file and isinstance(label, int | np.integer):
        return f"row {label + 1}"
    return f"row {label} (by index)"
