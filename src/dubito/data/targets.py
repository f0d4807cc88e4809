"""What is to be predicted: a label or a quantity."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self, TypeAlias

import numpy as np
import pandas as pd

from dubito.arrays import Array, Bools, Floats, Ints
from dubito.data.categories import Vocabulary, case_twin_notes, merge_spellings
from dubito.data.cells import Cells, Dialect, category_gaps, marked, marker_notes, name_row, spell
from dubito.data.column import TextFormat
from dubito.data.dates import holds_dates
from dubito.data.frames import as_series, name_of
from dubito.data.numbers import holds_numbers, holds_plain_numerals, parse_numbers, read_numerals
from dubito.data.numerals import MOSTLY, find_unit, is_numeral
from dubito.errors import InputError, listed

MAX_CLASSES = 1000
_FEW_CLASSES = 10  # more whole numbers than this are taken for a quantity
_LARGEST_TARGET = 1e150  # its square must be a float
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_PLAIN_FLOAT = re.compile(r"(?:0|-?[1-9][0-9]{0,14})\.0")


@dataclass(frozen=True, eq=False)
class Labels:
    """The classes of a classifier."""

    classes: Array  # sorted, in the user's spelling and dtype
    name: str | None = None
    missing: tuple[str, ...] = ()  # the user's markers for a gap
    order: tuple[str, ...] = ()  # of ordinal labels, lowest first; some may not be among `classes`

    task: ClassVar[str] = "classification"

    @classmethod
    def infer(cls, y: Any) -> Self:
        """The classes among these targets. Missing ones are passed over."""
        series = _as_target(y)
        series = series[~missing_targets(series)]
        labels = cls(_distinct_labels(series), name_of(series))
        if not 2 <= (count := len(labels.classes)) <= MAX_CLASSES:
            raise InputError(
                f"The target has {count:,} class{'es' * (count != 1)} "
                f"({listed(labels.classes.tolist(), 3)}), and a classifier needs at least two and "
                f"at most {MAX_CLASSES:,}. Check that it is the right column. For a quantity, use "
                "--task regression (in Python, Regressor)."
            )
        if isinstance(series.dtype, pd.CategoricalDtype) and series.dtype.ordered:
            return labels.in_order(series.dtype.categories.tolist())
        return labels

    def in_order(self, order: Sequence[object]) -> Self:
        """The same classes as ordinal labels, lowest first. Two classes are left unordered."""
        labels = replace(self, order=tuple(map(spell, order)))
        if len({*labels.order}) < len(order):
            raise InputError(f"The order {listed(order, 20)} has a label twice. Give each once.")
        return labels if labels.grades is not None else self

    @cached_property
    def grades(self) -> Ints | None:
        """[class] its place in the `order`, if there is one."""
        if not self.order:
            return None
        vocabulary = Vocabulary(self.order)
        places = [vocabulary.find(spell(label)) for label in self.classes.astype(object)]
        if None in places:
            raise InputError(
                f"The label {self.labels[places.index(None)]!r} has no place in the order "
                f"{listed(self.order, 20)}. List every label, from the lowest to the highest."
            )
        return np.array(places, np.int64) if len(places) > 2 else None

    def encode(self, y: Any) -> Ints:
        """[row] positions in `classes`."""
        if (is_unknown := (codes := self.find(y)) < 0).any():
            cells = Cells.of(_as_target(y)[is_unknown])
            raise InputError(
                f"The target has {cells.quote(cells.counts() > 0)}, which is none of the model's "
                f"classes: {listed(self.classes.tolist(), 20)}. Correct or remove such rows."
            )
        return codes

    def find(self, y: Any) -> Ints:
        """[row] positions in `classes`, or -1 for a label that is none of them."""
        cells = Cells.of(_as_target(y))
        vocabulary = Vocabulary([spell(label) for label in self.classes.astype(object)])
        found = [vocabulary.find(text) for text in cells.spellings]
        return np.array([-1 if code is None else code for code in found], np.int64)[cells.index]

    @property
    def labels(self) -> list[Any]:
        """The classes as Python objects."""
        return [*self.classes.tolist()]

    def strata(self, targets: Array) -> Ints | None:
        """[row] what a split should balance: the encoded labels."""
        return targets

    def notes(self, y: pd.Series, targets: Array) -> list[str]:
        """What the user should know about the training labels."""
        return case_twin_notes("The target", tuple(map(str, self.classes)))


@dataclass(frozen=True)
class Quantity:
    """The number that a regressor predicts."""

    name: str | None = None
    format: TextFormat = field(default_factory=TextFormat)
    missing: tuple[str, ...] = ()  # the user's markers for a gap

    task: ClassVar[str] = "regression"
    labels: ClassVar[Sequence[Any]] = ()

    @classmethod
    def infer(cls, y: Any) -> Self:
        """Checks that these targets are numbers. Missing ones are passed over."""
        series = _as_target(y)
        written = parse_numbers(series.rename(name_of(series) or "y")).format
        return cls(name_of(series), replace(written, separator=Dialect.of(series).separator))

    def encode(self, y: Any) -> Floats:
        """[row] float64, in the target's own units."""
        series = _as_target(y)
        values = parse_numbers(series.rename(name_of(series) or "y"), self.format).values
        unusable = ~(np.abs(values) <= _LARGEST_TARGET)
        if unusable.any():
            row = int(unusable.argmax())
            raise InputError(
                f"The target is {values[row]} in {name_row(series, row)}, but must be a finite "
                f"number within ±{_LARGEST_TARGET:g}. Correct or remove such rows."
            )
        return values

    def strata(self, targets: Array) -> Ints | None:
        """A quantity has no classes for a split to balance."""
        return None

    def notes(self, y: pd.Series, targets: Array) -> list[str]:
        """What the user should know about the training values."""
        return marker_notes("The target", y, targets)


Target: TypeAlias = Labels | Quantity


def missing_targets(y: Any, markers: Sequence[str] = ()) -> Bools:
    """[row] whether the target is missing or one of `markers`. Among labels, `None` is a label."""
    series = _as_target(y)
    missing = marked(series, markers)
    series = series[~missing] if missing.any() else series
    if holds_numbers(series):
        missing[~missing] = np.isnan(parse_numbers(series).values)
        return missing
    cells = Cells.of(series)
    numbers = np.zeros(0) if holds_plain_numerals(series) else _numbers(cells)
    # Labels such as "none, 1, 2" are a scale. Among measurements "none" is a gap.
    is_measured = len(numbers) > _FEW_CLASSES or (numbers != np.floor(numbers)).any()
    are_numbers = is_measured and not np.isnan(numbers).any()
    gaps = ~cells.filled if are_numbers else category_gaps(cells.spellings)
    missing[~missing] = gaps[cells.index]
    return missing


def infer_task(y: Any) -> tuple[Literal["classification", "regression"], str]:
    """The task that these targets suggest, and the reason."""
    series = _as_target(y)
    series = series[~missing_targets(series)]
    cells = Cells.of(series)
    counts, values = cells.tally(cells.where(bool)), _numbers(cells)
    numbers = np.unique(values[~np.isnan(values)])
    # A stray word among many numbers is a fault, which the regression will name.
    share = np.count_nonzero(~np.isnan(values)) / max(len(counts), 1)
    is_numeric = share >= (MOSTLY if len(numbers) > _FEW_CLASSES else 1)
    if isinstance(series.dtype, pd.CategoricalDtype) or cells.are_codes() or not is_numeric:
        labels = {*merge_spellings(counts).values()}
        return "classification", f"the target has {len(labels):,} labels"
    if (numbers != np.floor(numbers)).any():
        return "regression", "the target has fractional values"
    if len(numbers) <= 2 or len(numbers) <= min(_FEW_CLASSES, len(series) // 2):
        return "classification", f"the target has only {len(numbers)} different whole numbers"
    return "regression", f"the target has {len(numbers):,} different numbers"


def _numbers(cells: Cells) -> Floats:
    """Each filled spelling's value, or NaN for a word. In a short scale "3+" is a word too."""
    texts, dialect = cells.texts(cells.filled), Dialect.of(cells.series)
    is_few = len(texts) <= _FEW_CLASSES and not cells.have_fractions()
    texts = [text * is_numeral(text) for text in texts] if is_few else texts
    return read_numerals(texts, find_unit(texts)).under(dialect.decimal or dialect.seen_decimal)


def _as_target(y: Any) -> pd.Series:
    series = as_series(y)
    if holds_dates(series):
        raise InputError("The target holds dates. Turn it into a number of days, or into text.")
    return series


def _distinct_labels(series: pd.Series) -> Array:
    values = pd.Series(np.asarray(series.drop_duplicates())).infer_objects().to_numpy()
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == np.floor(values))).all():
        raise InputError(
            "Unknown label type: continuous. The target has fractional or infinite values, so use "
            "--task regression (in Python, Regressor), or give the labels as text."
        )
    if values.dtype.kind in "iufb":
        return np.unique(values)
    cells = Cells.of(series)
    labels = {*merge_spellings(cells.tally(cells.where(bool))).values()}
    if Dialect.of(series).from_file:
        return _typed(sorted(labels))
    # Predictions must compare equal to the caller's own labels, in type and in outer spaces.
    originals = dict(zip(cells.spellings[-2::-1], cells.originals[::-1], strict=True))
    own = [originals[text] for text in labels]
    own = [label.item() if isinstance(label, np.generic) else label for label in own]
    try:
        own.sort()
    except TypeError:  # of mixed types
        own.sort(key=str)
    return np.fromiter(own, dtype=object)


def _typed(labels: list[str]) -> Array:
    """A file has no dtypes, so take the one that prints these labels as they were written."""
    for form, number in ((_PLAIN_INTEGER, int), (_PLAIN_FLOAT, float)):
        if labels and all(map(form.fullmatch, labels)):
            return np.sort(np.array([*map(number, labels)]))
    return np.array([False, True]) if labels == ["False", "True"] else np.array(labels, object)
