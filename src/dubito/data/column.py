"""What every kind of column does, and the parsing and scaling that the kinds share.

A kind is a subclass of `Column` in a file of its own, with an entry in `kinds.COLUMN_TYPES`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dubito.anonymity import SHARED_BY, shared_quantile
from dubito.arrays import Array, Bools, Floats, Ints
from dubito.data.cells import Cells, may_be_gap
from dubito.data.encoded import FARTHEST, DateLayout
from dubito.data.terms import Lexicon
from dubito.errors import InputError, warn

UNUSED_KINDS = ("id", "ignore")

_ID_NAME = re.compile(
    r"(?i:(?:^|[\W_])(?:id|uid|uuid|identifier)[\W_]*$|^id[\W_]"
    r"|^(?:row|user|customer|client|patient|member|account|order|case|subject)id$)|[a-z]I[dD]$"
)
KEY_NAME = re.compile(
    rf"{_ID_NAME.pattern}|[a-z](?:No|Key|Number)$"
    r"|(?i:(?:^|[\W_])(?:key|no|nr|number)[\W_]*$|^(?:row|index|idx|#|unnamed: \d+)$)"
)
"""Names that suggest an identifier, also weakly, as account_no does."""

_NEARLY_UNIQUE = 0.9
_MANY_LEVELS = 32  # beyond this, a value is more likely a name than a class
_MOST_STRAY_WORDS = 20
_USUAL_GAPS = pa.array(["", "?", "NA", "N/A", "null", "NULL"])
_STRAY_ADVICE = "Correct the cell, or leave it empty. If it marks a gap, give --missing (missing)."
_LARGEST = 1e300  # leaves room to subtract
_ODD_NUMBERS = (np.nan, np.nan, 30.0, -1e4, np.inf)  # for probes, in units of the column's scale


@dataclass(frozen=True)
class TextFormat:
    """How the training rows wrote a column's values. Later cells are read and checked by it."""

    convention: str | None = None  # a decimal mark or a date order
    separator: str | None = None  # of the training file
    gaps: tuple[str, ...] = ()  # stray words that several rows had, which are read as missing
    has_lone_gaps: bool = False  # a stray word of one row cannot be stored, so any word is a gap
    unit: str | None = None  # such as "kg", `numerals.DURATION` or "serial days"
    currencies: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()  # the forms of the dates, such as "Mmm 99, 9999"
    far_days: tuple[float, ...] = ()  # days from 1970 that mark a gap
    is_local: bool = False  # times are read as local time, and not converted to UTC
    zones: tuple[float, ...] = ()  # seconds ahead of UTC

    def cells(self, series: pd.Series) -> Cells:
        """The cells, with the words that training read as missing made empty."""
        cells = Cells.of(series)
        return replace(cells, spellings=["" if x in self.gaps else x for x in cells.spellings])


@dataclass(frozen=True, eq=False)
class RawColumn:
    """A column of the training table, and what the user has said about it."""

    name: str
    series: pd.Series  # with a gap in place of each of the user's markers
    is_stated: bool = False  # whether its kind was given, and so is not to be doubted
    owners: Ints | None = None  # [row] the user's groups

    @cached_property
    def cells(self) -> Cells:
        """The series, factorised."""
        return Cells.of(self.series)


@dataclass(frozen=True)
class UnusedColumn:
    """A column that the model does not see. An identifier is passed through to the output."""

    name: str
    remark: str
    kind: str = "ignore"  # or "id"


@dataclass(frozen=True)
class Column(ABC):
    """An input of the model. Its fields are saved, so none may hold a single row's cell."""

    name: str
    remark: str  # for `dubito show`

    format = TextFormat()  # a kind that parses its cells makes this a field

    @property
    @abstractmethod
    def kind(self) -> str:
        """Its name for the user."""

    @property
    @abstractmethod
    def width(self) -> int:
        """How many numbers a row gives. A category gives none, and one code instead."""

    @property
    def slots(self) -> int:
        """How many term ids `read` gives for a cell. With 0, it gives a single value."""
        return 0

    @property
    def lexicon(self) -> Lexicon | None:
        """The terms that it gives, if any."""
        return None

    @property
    def takes_any_number(self) -> bool:
        """Whether cells of a numeric dtype need no check, and so may bypass `read`."""
        return False

    @staticmethod
    def recognises(raw: RawColumn) -> bool:
        """Whether a column of text, whose kind was not stated, is of this kind."""
        return False

    @classmethod
    @abstractmethod
    def fit(cls, raw: RawColumn) -> Self | UnusedColumn:
        """Learns the column from training rows, or finds it to be of no use."""

    @abstractmethod
    def read(self, series: pd.Series) -> Array:
        """[row] each cell's value: a number or a time in seconds, with NaN for a gap, or a code.

        A kind that has `slots` gives [row, slot].
        """

    @abstractmethod
    def read_cell(self, cell: Any) -> float | None:
        """A fast `read` of one cell, without pandas. None if the cell needs parsing."""

    @abstractmethod
    def trace(self, cells: Any, markers: tuple[str, ...]) -> Any:
        """`read`, for a traced input [row] of the export. `markers` are the user's gaps."""

    @abstractmethod
    def probe(self, is_odd: Bools, markers: tuple[str, ...], rng: np.random.Generator) -> Array:
        """[row] made-up inputs of the export, as float64 or text: ordinary unless `is_odd`."""

    @abstractmethod
    def example(self) -> object:
        """An ordinary cell, as a caller would give it."""

    def notes(self, series: pd.Series, encoded: Array) -> list[str]:
        """What the user should know about the training cells."""
        return []

    def export_warnings(self) -> list[str]:
        """What the export cannot read of the training cells."""
        return []

    def calendar(self, start: int) -> DateLayout | None:
        """If it is a date, the layout of its encoded numbers, the first of which is at `start`."""
        return None

    def marker_values(self, markers: tuple[str, ...]) -> list[float]:
        """The values that `read` would give for those of the user's markers that it can parse."""
        return []

    def unmarked(self, values: Any, markers: tuple[str, ...]) -> Any:
        """Traced `values` [row], with a gap in place of each marker."""
        for value in self.marker_values(markers):
            values = np.where(values == value, np.nan, values)
        return values


@dataclass(frozen=True)
class Scaling:
    """A centre and a scale that a few wild values do not move."""

    center: float
    scale: float

    @classmethod
    def fit(cls, values: Floats) -> Self:
        """The median and the interquartile range of the finite values."""
        finite = np.clip(values[np.isfinite(values)], -_LARGEST, _LARGEST)
        if not len(finite):
            return cls(0.0, 1.0)
        lower, upper = np.quantile(finite, (0.25, 0.75)).tolist()
        if not (lower and upper):  # with a quartile of 0, the range would reveal the other
            lower, upper = (shared_quantile(finite, level) for level in (0.25, 0.75))
        center = shared_quantile(finite, 0.5)
        distances = np.abs(finite[finite != center] - center)
        if 2 * len(distances) > len(finite) and upper > lower:
            return cls(center, upper - lower)
        # One value fills the column, as zero does in capital gains: measure the others from it.
        scale = shared_quantile(distances, 0.5) if len(distances) else abs(center) or 1.0
        return cls(center, float(10 ** np.floor(np.log10(scale))) if len(distances) == 1 else scale)

    def apply(self, values: Floats) -> Floats:
        """[row] in the units that a network sees."""
        return scaled(values, self.center, self.scale)

    def probe(self, is_odd: Bools, rng: np.random.Generator) -> Floats:
        """[row] made-up values near the centre. Odd ones are wild or missing."""
        odd, ordinary = rng.choice(_ODD_NUMBERS, len(is_odd)), rng.normal(0, 0.5, len(is_odd))
        with np.errstate(over="ignore"):
            return self.center + self.scale * np.where(is_odd, odd, ordinary)


def scaled(values: Floats, center: float | Floats, scale: float | Floats) -> Floats:
    """Scaled and clipped. The arithmetic is in float64, where large, close values still differ."""
    with np.errstate(over="ignore"):
        return ((values - center) / scale).clip(-FARTHEST, FARTHEST)


class Parsed(NamedTuple):
    """A column's values, and how they were written."""

    values: Floats  # [row] float64, NaN if missing
    format: TextFormat = TextFormat()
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

    def unread(self, cells: Cells) -> Bools:
        """[spelling] neither valid nor a gap."""
        stray = ~self.readable
        stray[stray] = [not may_be_gap(text) for text in cells.texts(stray)]
        return stray

    def implied(self) -> list[str]:
        """Each convention for which there is a spelling that is valid under it alone."""
        valid = ~np.isnan(self.values)
        needed = np.asarray((valid & ~valid[:, ::-1]).any(axis=0))
        return [name for name, is_needed in zip(self.conventions, needed, strict=True) if is_needed]

    def agreed_convention(self, presumed: str | None, seen: str | None) -> str | None:
        """The convention that all the evidence agrees on, if there is one.

        `presumed` comes from training. The rows can contradict it but never replace it, so other
        rows in a batch may cause a refusal, but cannot change a cell's value.
        """
        evidence: Sequence[str | None] = self.implied() or (seen,)
        candidates = {*evidence, presumed} - {None}
        return candidates.pop() if len(candidates) == 1 else None

    def under(self, convention: str | None) -> Floats:
        """[spelling] the value under this convention, or else the only one that it has."""
        preferred = int(convention == self.conventions[1])
        values = self.values[:, preferred]
        return np.where(np.isnan(values), self.values[:, 1 - preferred], values)

    def resolve(
        self, cells: Cells, convention: str | None, advice: str
    ) -> tuple[Floats, str | None]:
        """[row] the values under the convention, and that convention if any cell depends on it."""
        is_ambiguous = self.ambiguous.any()
        if convention is None and is_ambiguous:
            quoted = cells.quote(self.ambiguous)
            raise InputError(f"Column {cells.series.name!r} has {quoted}, {advice}")
        matters = is_ambiguous or self.implied()
        return self.under(convention)[cells.index], convention if matters else None

    def stray_words(
        self, cells: Cells, trained: TextFormat | None, is_stated: bool, noun: str, remedy: str
    ) -> TextFormat:
        """Refuses cells that are not `noun`. If the kind was stated, a few are read as gaps."""
        if not (words := cells.tally(stray := self.unread(cells))):
            return TextFormat()
        fault = f"Column {cells.series.name!r} has {cells.quote(stray)}, which is not {noun}."
        are_gaps = trained.has_lone_gaps if trained else is_stated and self.readable.any()
        if not are_gaps or len(words) > _MOST_STRAY_WORDS:
            raise InputError(f"{fault} {remedy or _STRAY_ADVICE}")
        shared = sorted(word for word in words if words[word] > 1)  # no one row's cell is stored
        if trained or re.search(r"\d", "".join(shared)):  # with a digit, it may have been a value
            warn(f"{fault} Such cells are read as missing, here in {words.total():,} of the rows.")
        return TextFormat(gaps=tuple(shared), has_lone_gaps=len(shared) < len(words))


def cast_text(series: pd.Series, to: pa.DataType) -> tuple[pa.Array, pa.Array] | None:
    """Arrow's fast conversion of text that a program wrote, and that text; None if it fails."""
    with suppress(pa.ArrowException, TypeError, ValueError, OverflowError):
        text = pc.ascii_trim_whitespace(pa.array(series.array, from_pandas=True))
        text = pc.if_else(pc.is_in(text, _USUAL_GAPS), pa.scalar(None, text.type), text)
        text[:32].cast(to)  # a cast that fails is slow, so try a few cells first
        return text.cast(to), text
    return None


def is_nearly_unique(distinct: int, rows: int) -> bool:
    """Whether nearly every row has its own value, as in a column of identifiers."""
    return distinct >= max(5, _NEARLY_UNIQUE * rows)


def names_individuals(name: str, distinct: int, rows: int) -> bool:
    """A patient_id is an identifier even if each patient has a few rows."""
    return bool(_ID_NAME.search(name)) and distinct > _MANY_LEVELS and 10 * distinct >= rows


def why_useless(values: Floats) -> str | None:
    """The reason to ignore a column of these numbers or times, if there is one."""
    if (count := np.count_nonzero(~np.isnan(values))) < min(SHARED_BY, len(values) // 2 + 1):
        return "nearly empty" if count else "empty"  # its centre and scale would reveal the cells
    return "constant" if (values == values[0]).all() else None


def missing_remark(is_missing: Bools) -> str:
    """The end of a column's remark."""
    return f"; {is_missing.sum():,} missing" if is_missing.any() else ""
