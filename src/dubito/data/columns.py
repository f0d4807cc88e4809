"""The kinds of column: what each learns from the training rows, and how it encodes later ones."""

from collections import Counter
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd

from dubito.anonymity import SMALLEST_CLUSTER, shared_quantile
from dubito.arrays import Floats, Ints
from dubito.data.cells import GAPS, Cells, Dialect, category_gaps, may_be_gap, spell
from dubito.data.dates import DAY, phase
from dubito.data.encoded import FARTHEST, UNSEEN, DateLayout
from dubito.data.names import warn
from dubito.data.numerals import DURATION
from dubito.data.parsing import TextFormat, parse_dates, parse_numbers
from dubito.data.vocabulary import Vocabulary, are_truths, merge_spellings
from dubito.errors import InputError

MAX_LEVELS = 253
_MOST_POOLED = 20_000
_DAYS_AND_STEPS = {"month": (365.25, 12), "weekday": (7.0, 7), "hour": (1.0, 24)}
_LARGEST = 1e300  # leaves room to subtract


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
        if not (lower and upper):  # the range would be the other quartile, and so a row's value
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


def scaled(values: Floats, center: float | Floats, scale: float | Floats) -> Floats:
    """In float64, where large and close values still differ."""
    with np.errstate(over="ignore"):
        return np.minimum(np.maximum((values - center) / scale, -FARTHEST), FARTHEST)


@dataclass(frozen=True)
class NumberColumn:
    """A measurement."""

    name: str
    remark: str
    scaling: Scaling
    format: TextFormat
    has_percent: bool

    kind = "number"
    width = 1

    def encode(self, column: pd.Series) -> Floats:
        """[row, 1]"""
        unit = self.format.unit or ("%" if self.has_percent else None)
        parsed = parse_numbers(column, replace(self.format, unit=unit))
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
        if unit == DURATION and is_plain and Dialect.of(column).from_file:
            warn(
                f"Column {self.name!r} held durations in training, and its plain numbers are read "
                "as seconds. If they are days or milliseconds, write them as '1 days 02:30:00'."
            )
        return self.scaling.apply(parsed.values)[:, None]


@dataclass(frozen=True)
class DateColumn:
    """A date or a time: its place on the time line, and on each cycle that varied in training."""

    name: str
    remark: str
    scaling: Scaling
    format: TextFormat
    cycles: tuple[str, ...]

    kind = "date"

    @property
    def width(self) -> int:
        """How many numbers a row gives."""
        return 1 + 2 * len(self.cycles)

    @property
    def is_time_of_day(self) -> bool:
        """A clock time without a date is read as a time on the first day of 1970."""
        return 0 <= self.scaling.center < DAY and self.cycles == ("hour",)

    def layout(self, start: int) -> DateLayout:
        """What its numbers are, if they begin at the position `start`."""
        cycles = tuple(_DAYS_AND_STEPS[cycle] for cycle in self.cycles)
        return DateLayout(start, DAY / self.scaling.scale, cycles)

    def encode(self, column: pd.Series) -> Floats:
        """[row, width]"""
        return self.encode_seconds(parse_dates(column, self.format).values)

    def encode_seconds(self, seconds: Floats) -> Floats:
        """[row, width] from times [row] in seconds since 1970."""
        angles = [2 * np.pi * phase(seconds, cycle) for cycle in self.cycles]
        waves = [wave(angle) for angle in angles for wave in (np.sin, np.cos)]
        numbers = np.column_stack([self.scaling.apply(seconds), *waves])
        for day in self.format.far_days:
            numbers = np.where((np.floor(seconds / DAY) == day)[:, None], np.nan, numbers)
        return numbers


@dataclass(frozen=True)
class CategoryColumn:
    """One of several values. The codes are UNSEEN, the levels, "other", pooled, "missing"."""

    name: str
    remark: str
    levels: tuple[str, ...]
    has_other: bool  # the values not named here have rows enough for a code; else they are UNSEEN
    has_missing: bool
    # The other ways in which training rows wrote a level or a gap. An export cannot tidy text.
    variants: tuple[str, ...] = field(default=(), compare=False)
    folds_i: bool = field(default=True, compare=False)  # Turkish capitals match
    # Levels beyond the commonest share a code. Their names tell them from new values.
    pooled: tuple[str, ...] = ()
    thin: int = 0  # so many last ones have only two rows

    @classmethod
    def fit(cls, name: str, cells: Cells) -> Self:
        """Keeps the common values as levels, and pools the rest. One row's value is not kept."""
        gaps = category_gaps(cells.spellings)
        counts, has_missing = cells.tally(~gaps), bool(cells.tally(gaps))
        level_of, levels = merge_spellings(counts), Counter[str]()
        for text, level in level_of.items():
            levels[level] += counts[text]
        named = sorted(levels, key=lambda level: (-levels[level], level.casefold(), level))
        named = [level for level in named if levels[level] > 1]
        kept = sorted(named[:MAX_LEVELS], key=lambda level: (level.casefold(), level))
        pooled = named[MAX_LEVELS:][:_MOST_POOLED]
        if pooled and levels[pooled[0]] == 2:  # all are thin, so no row would train their code
            pooled = []
        thin = sum(levels[level] == 2 for level in pooled)
        remark = _describe_levels(kept, pooled=len(levels) - len(kept))
        variants = _variants(cells, level_of, {*kept, *pooled})
        others = levels.total() - sum(levels[level] for level in kept + pooled) + 2 * thin
        has_other = others >= SMALLEST_CLUSTER
        column = cls(name, remark, tuple(kept), has_other, has_missing, variants)
        return replace(column, pooled=tuple(pooled), thin=thin)

    def for_training(self) -> Self:
        """Without either of its rows a thin level would be new, so they stand for new values."""
        return replace(self, pooled=self.pooled[: len(self.pooled) - self.thin], thin=0)

    @property
    def kind(self) -> str:
        """A boolean is a category that takes any spelling of yes and no."""
        return "boolean" if are_truths(self.levels) else "category"

    @property
    def cardinality(self) -> int:
        """How many codes there are."""
        return 1 + len(self.levels) + self.has_other + bool(self.pooled) + self.has_missing

    def encode(self, column: pd.Series) -> Ints:
        """[row]"""
        cells = Cells.of(column)
        return np.array([self.code(text) for text in cells.spellings], dtype=np.int64)[cells.index]

    def code(self, text: str) -> int:
        """Of one cell, as `spell` gives it."""
        if text.lower() in GAPS:
            return self.missing_code
        if (position := self._vocabulary.find(text)) is not None:
            return 1 + position if position < len(self.levels) else self.pooled_code
        if may_be_gap(text) and (self.has_missing or not self.has_other):
            return self.missing_code
        return self.new_code

    @property
    def new_code(self) -> int:
        """Of a new value, and of one that a single training row had."""
        return 1 + len(self.levels) if self.has_other else UNSEEN

    @property
    def pooled_code(self) -> int:
        """Of the levels in `pooled` or, where there are none, of a new value."""
        return 1 + len(self.levels) + self.has_other if self.pooled else self.new_code

    def code_of(self, cell: Any) -> int:
        """Of one cell as it was given. The spellings of training are looked up at once."""
        code = self._known_codes.get(cell)
        return self.code(spell(cell)) if code is None else code

    @cached_property
    def _known_codes(self) -> dict[str, int]:
        return {text: self.code(spell(text)) for text in (*self.levels, *self.variants)}

    @cached_property
    def missing_code(self) -> int:
        """Of an empty cell."""
        if self.has_missing:
            return self.cardinality - 1
        # pandas.read_csv reads these two levels as missing, and training had no other gaps.
        blanked = [code for code, level in enumerate(self.levels, 1) if level in ("None", "NA")]
        return blanked[0] if len(blanked) == 1 else UNSEEN

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.levels + self.pooled, folds_i=self.folds_i)


@dataclass(frozen=True)
class UnusedColumn:
    """A column that the model does not see. An identifier is passed through to the output."""

    name: str
    remark: str
    kind: str  # "id" or "ignore"


Column: TypeAlias = NumberColumn | DateColumn | CategoryColumn | UnusedColumn


def column_to_json(column: Column, full: bool) -> dict[str, Any]:
    """Plain data. `full` is as for `TextFormat.to_json`."""
    record: dict[str, Any] = {"kind": column.kind}
    for part in fields(column):
        value = getattr(column, part.name)
        if isinstance(value, TextFormat):
            record["habit"] = value.to_json(full)  # its key in every model format
        elif full or part.name not in ("folds_i", "pooled", "thin"):
            record[part.name] = dict(vars(value)) if isinstance(value, Scaling) else value
    return record


def column_from_json(record: dict[str, Any]) -> Column:
    """The inverse of `column_to_json`."""
    name, remark, kind = (str(record[key]) for key in ("name", "remark", "kind"))
    if kind in ("id", "ignore"):
        return UnusedColumn(name, remark, kind)
    if kind in ("category", "boolean"):
        levels, variants = tuple(record["levels"]), tuple(record.get("variants", ()))
        has_other, has_missing = record["has_other"], record["has_missing"]
        later = record.get("folds_i", False), tuple(record.get("pooled", ())), record.get("thin", 0)
        return CategoryColumn(name, remark, levels, has_other, has_missing, variants, *later)
    scaling, written = Scaling(**record["scaling"]), TextFormat.from_json(record["habit"])
    if kind == "date":
        return DateColumn(name, remark, scaling, written, tuple(record["cycles"]))
    return NumberColumn(name, remark, scaling, written, record["has_percent"])


def _variants(cells: Cells, level_of: dict[str, str], kept: set[str]) -> tuple[str, ...]:
    """`level_of` has every spelling but those of gaps. One row's stay out."""
    written = zip(map(str, cells.originals), cells.spellings, cells.counts(), strict=False)
    own = {raw for raw, x, n in written if n > 1 and (x not in level_of or level_of[x] in kept)}
    return tuple(sorted(own - kept))


def _describe_levels(levels: list[str], pooled: int) -> str:
    count = f"{len(levels)} level{'s' * (len(levels) != 1)}"
    if pooled:
        return f"{count}, and {pooled:,} rare value{'s' * (pooled > 1)} pooled"
    return spelled if len(spelled := ", ".join(levels)) <= 40 else count
