"""What is to be predicted: a label or a quantity."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from decimal import Decimal
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import pandas as pd

from dubito.arrays import Array, Bools, Floats, Ints
from dubito.data import parsing
from dubito.data.cells import Cells, Dialect, category_gaps, name_row, spell
from dubito.data.frames import as_series
from dubito.data.names import listed
from dubito.data.numerals import find_unit, is_numeral
from dubito.data.parsing import TextFormat, parse_numbers
from dubito.data.vocabulary import Vocabulary, marked, merge_spellings
from dubito.errors import InputError

MAX_CLASSES = 1000
_FEW_CLASSES = 10  # more whole numbers than this are taken for a quantity
_LARGEST_TARGET = 1e150  # its square must be a float
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_PLAIN_FLOAT = re.compile(r"(?:0|-?[1-9][0-9]{0,14})\.0")
_LABEL_TYPES: dict[str, Callable[[str], object]] = {
    "timestamp": pd.Timestamp,
    "timedelta": pd.Timedelta,
    "decimal": Decimal,
    "date": date.fromisoformat,
}


@dataclass(frozen=True, eq=False)
class Labels:
    """The classes of a classifier."""

    classes: Array  # sorted, in the user's spelling and dtype
    name: str | None = None
    missing: tuple[str, ...] = ()  # the user's markers for a gap

    @classmethod
    def infer(cls, y: Any) -> Self:
        """The classes among these targets. Missing ones are passed over."""
        column = _as_target(y)
        column = column[~missing_targets(column)]
        labels = cls(_distinct_labels(column), _name_of(column))
        if not 2 <= (count := len(labels.classes)) <= MAX_CLASSES:
            raise InputError(
                f"The target has {count:,} class{'es' * (count != 1)} "
                f"({listed(labels.classes.tolist(), 3)}), and a classifier needs at least two and "
                f"at most {MAX_CLASSES:,}. Check that it is the right column. For a quantity, use "
                "--task regression (in Python, Regressor)."
            )
        return labels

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

    def to_json(self, *, full: bool = False) -> dict[str, Any]:
        """Plain data, for the model file and for a checkpoint's identity."""
        classes, dtype = [*map(_label_to_json, self.classes.tolist())], self.classes.dtype.str
        record = {"kind": "labels", "name": self.name, "classes": classes, "dtype": dtype}
        return {**record, "missing": self.missing} if self.missing else record

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels) and self.to_json() == other.to_json()


@dataclass(frozen=True)
class Quantity:
    """The number that a regressor predicts."""

    name: str | None = None
    format: TextFormat = field(default_factory=TextFormat)
    missing: tuple[str, ...] = ()  # the user's markers for a gap

    @classmethod
    def infer(cls, y: Any) -> Self:
        """Checks that these targets are numbers. Missing ones are passed over."""
        column = _as_target(y)
        written = parse_numbers(column.rename(_name_of(column) or "y")).format
        return cls(_name_of(column), replace(written, separator=Dialect.of(column).separator))

    def encode(self, y: Any) -> Floats:
        """[row] float64, in the target's own units."""
        column = _as_target(y)
        values = parse_numbers(column.rename(_name_of(column) or "y"), self.format).values
        unusable = ~(np.abs(values) <= _LARGEST_TARGET)
        if unusable.any():
            row = int(unusable.argmax())
            raise InputError(
                f"The target is {values[row]} in {name_row(column, row)}, but must be a finite "
                f"number within ±{_LARGEST_TARGET:g}. Correct or remove such rows."
            )
        return values

    def to_json(self, *, full: bool = False) -> dict[str, Any]:
        """Plain data. A checkpoint's identity hashes it, and the model file has it in `full`."""
        record = {"kind": "quantity", "name": self.name, "habit": self.format.to_json(full)}
        return {**record, "missing": self.missing} if self.missing else record


Target: TypeAlias = Labels | Quantity


def target_from_json(record: Mapping[str, Any]) -> Target:
    """The inverse of either `to_json`."""
    missing = tuple(map(str, record.get("missing", ())))
    if record["kind"] == "labels":
        if np.dtype(record["dtype"]).kind not in "biufO":  # text of a fixed width can be any size
            raise ValueError(f"its labels have the type {record['dtype']!r}")
        labels = [*map(_label_from_json, record["classes"])]
        return Labels(np.array(labels, dtype=record["dtype"]), record["name"], missing)
    return Quantity(record["name"], TextFormat.from_json(record["habit"]), missing)


def missing_targets(y: Any, markers: Sequence[str] = ()) -> Bools:
    """[row] whether the target is missing or one of `markers`. Among labels, `None` is a label."""
    column = _as_target(y)
    missing = marked(column, markers)
    column = column[~missing] if missing.any() else column
    if parsing.holds_numbers(column):
        missing[~missing] = np.isnan(parse_numbers(column).values)
        return missing
    cells = Cells.of(column)
    numbers = np.zeros(0) if parsing.holds_plain_numerals(column) else _numbers(cells)
    # Labels such as "none, 1, 2" are a scale. Among measurements "none" is a gap.
    is_measured = len(numbers) > _FEW_CLASSES or (numbers != np.floor(numbers)).any()
    are_numbers = is_measured and not np.isnan(numbers).any()
    gaps = ~cells.filled if are_numbers else category_gaps(cells.spellings)
    missing[~missing] = gaps[cells.index]
    return missing


def infer_task(y: Any) -> tuple[Literal["classification", "regression"], str]:
    """The task that these targets suggest, and the reason."""
    column = _as_target(y)
    column = column[~missing_targets(column)]
    cells = Cells.of(column)
    counts, values = cells.tally(cells.where(bool)), _numbers(cells)
    numbers = np.unique(values[~np.isnan(values)])
    # A stray word among many numbers is a fault, which the regression will name.
    share = np.count_nonzero(~np.isnan(values)) / max(len(counts), 1)
    is_numeric = share >= (0.8 if len(numbers) > _FEW_CLASSES else 1)
    if isinstance(column.dtype, pd.CategoricalDtype) or cells.are_codes() or not is_numeric:
        labels = {*merge_spellings(counts).values()}
        return "classification", f"the target has {len(labels):,} labels"
    if (numbers != np.floor(numbers)).any():
        return "regression", "the target has fractional values"
    if len(numbers) <= 2 or len(numbers) <= min(_FEW_CLASSES, len(column) // 2):
        return "classification", f"the target has only {len(numbers)} different whole numbers"
    return "regression", f"the target has {len(numbers):,} different numbers"


def _numbers(cells: Cells) -> Floats:
    """Of the filled spellings; NaN for a word. A few such as "5 mg" or "3+" are words too."""
    texts, dialect = cells.texts(cells.filled), Dialect.of(cells.column)
    is_few = len(texts) <= _FEW_CLASSES and not cells.have_fractions()
    texts = [text * is_numeral(text) for text in texts] if is_few else texts
    return parsing.read_numerals(texts, find_unit(texts)).under(
        dialect.decimal or dialect.seen_decimal
    )


def _as_target(y: Any) -> pd.Series:
    column = as_series(y)
    if parsing.holds_dates(column):
        raise InputError("The target holds dates. Turn it into a number of days, or into text.")
    return column


def _name_of(column: pd.Series) -> str | None:
    return None if column.name is None else str(column.name)


def _distinct_labels(column: pd.Series) -> Array:
    values = pd.Series(np.asarray(column.drop_duplicates())).infer_objects().to_numpy()
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == np.floor(values))).all():
        raise InputError(
            "Unknown label type: continuous. The target has fractional or infinite values, so use "
            "--task regression (in Python, Regressor), or give the labels as text."
        )
    if values.dtype.kind in "iufb":
        return np.unique(values)
    cells = Cells.of(column)
    labels = {*merge_spellings(cells.tally(cells.where(bool))).values()}
    if Dialect.of(column).from_file:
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


def _label_to_json(label: object) -> object:
    """A label of a type that is not listed here is saved as its text."""
    match label:
        case bool() | int() | float() | str():
            return label
        case pd.Interval():
            ends = [_label_to_json(np.asarray(end).item()) for end in (label.left, label.right)]
            return {"interval": ends, "closed": label.closed}
        case pd.Period():
            return {"period": str(label.start_time), "freq": label.freqstr}
        case pd.Timestamp() | pd.Timedelta() | Decimal():
            return {type(label).__name__.lower(): str(label)}
    return {"date": str(label)} if type(label) is date else spell(label)


def _label_from_json(record: Any) -> object:
    match record:
        case {"interval": [left, right], "closed": closed}:
            ends: Any = _label_from_json(left), _label_from_json(right)
            return pd.Interval(ends[0], ends[1], closed)
        case {"period": start, "freq": freq}:
            return pd.Period(start, freq)
        case dict():
            ((kind, text),) = record.items()
            return _LABEL_TYPES[kind](text)
    return record


def _typed(labels: list[str]) -> Array:
    """A file has no dtypes, so take the one that prints these labels as they were written."""
    for form, number in ((_PLAIN_INTEGER, int), (_PLAIN_FLOAT, float)):
        if labels and all(map(form.fullmatch, labels)):
            return np.sort(np.array([*map(number, labels)]))
    return np.array([False, True]) if labels == ["False", "True"] else np.array(labels, object)
