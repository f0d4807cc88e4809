"""One plain sentence for each row that is not accepted."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from dubito.anonymity import SHARED_BY
from dubito.arrays import Array, Floats
from dubito.data.categories import CategoryColumn
from dubito.data.cells import spell
from dubito.data.encoded import UNSEEN, EncodedTable, Schema
from dubito.data.numbers import NumberColumn
from dubito.data.pictures import REGIONS, statistic_names
from dubito.data.table import TableSchema, as_table
from dubito.data.text import TextColumn
from dubito.errors import counted
from dubito.predictive.novelty.detector import Detector, Signal, SignalInputs, measure
from dubito.predictive.novelty.known_bad import KnownBad
from dubito.predictive.novelty.network_signals import (
    Direction,
    Disagreement,
    LayerDistance,
    PixelRarity,
    Resemblance,
    Uncertainty,
)
from dubito.predictive.novelty.table_signals import Wording
from dubito.predictive.policy import Policy
from dubito.predictive.profile import Profile, TableProfile

_MOST_LABELS = _MOST_WORDS = 4
_LONGEST_VALUE = 60  # characters
_PLAIN_FAULT = 4.5  # standard deviations; what one can see in the pixels is the more useful cause
_CAUSES: dict[type, str] = {
    KnownBad: "resembles the examples that were given as unfamiliar",
    LayerDistance: "gives features inside the network unlike those of training",
    Direction: "shows the backbone something unlike the training images",
    Resemblance: "resembles the made-up outliers, which belong to no class",
    Uncertainty: "leaves the network far less sure than ordinary ones do",
    Disagreement: "makes the network's draws and depths disagree",
    Wording: "has a wording unlike those of training",
}
_FAULTS = {  # if the statistic is too low, and if it is too high
    "level": ("is much darker", "is much brighter"),
    "contrast": ("has far less contrast", "has far more contrast"),
    "roughness": ("is much smoother", "is much noisier"),
    **{
        region: (f"has far less detail at the {region}", f"has far more detail at the {region}")
        for region in REGIONS
    },
}


def reasons_for(
    X: Any,
    inputs: Any,
    answers: Mapping[str, Array],
    causes: Iterable[str],
    schema: Schema,
    profile: Profile | None,
    policy: Policy,
) -> Array:
    """[row] from the rows as given and as encoded, and the columns of `assess`; "" if accepted.

    `causes` has one for each unfamiliar row.
    """
    decisions, causes = answers["decision"], iter(causes)
    what = "the image" if schema.kind in ("images", "features") else "the row"
    reasons = np.full(len(decisions), "", dtype=object)
    flagged = np.flatnonzero(decisions != "accept")
    cells = None
    if isinstance(schema, TableSchema) and len(flagged):
        cells = _Cells(X, inputs, schema, None if profile is None else profile.table)
    for row in flagged.tolist():
        answer = {name: column[row] for name, column in answers.items()}
        if answer["decision"] == "refer":
            beyond = None if cells is None else cells.furthest_beyond(row)
            reasons[row] = _doubt(answer, policy) + (f", and {beyond}" if beyond else "")
            continue
        cause, named = next(causes), answer["novelty_columns"]
        if cells is not None and named and cause != _CAUSES[KnownBad]:
            reasons[row] = cells.strangeness(row, named, by_wording=cause == _CAUSES[Wording])
            if cause == _CAUSES[Wording] and answer.get("confidence", 1) < 0.5:
                reasons[row] += (
                    f"; no label fits it, and the likeliest has {answer['confidence']:.0%}"
                )
        else:
            cause = cause or "as a whole is unlike those of training"
            reasons[row] = f"{what} {cause}: {_rank(answer['novelty'])}"
    return reasons


def novelty_causes(detector: Detector, rows: SignalInputs) -> list[str]:
    """For each row, a phrase to follow "the image". It is empty if a table's cells say it best."""
    if not len(rows):
        return []
    signals = detector.signals
    highest = [signals[i] for i in np.argmax(detector.alarms(measure(signals, rows)), axis=0)]
    causes = [_cause(signal) for signal in highest]
    for pixels in (signal for signal in signals if isinstance(signal, PixelRarity)):
        for row, deviations in enumerate(pixels.deviations(rows)):
            is_plain = abs(deviations).max() > _PLAIN_FAULT
            if highest[row] is pixels or (is_plain and not isinstance(highest[row], KnownBad)):
                causes[row] = _fault(deviations)
    return causes


def plain_number(value: float, digits: int = 4) -> str:
    """As in 2,590 or 0.125."""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:,.{digits}g}"


def unscaled(scaled: float, column: NumberColumn) -> float:
    """In the column's own units, without the rounding that float32 left."""
    center, scale = column.scaling.center, column.scaling.scale
    return round(center + scale * float(scaled), 5 - math.floor(math.log10(scale))) + 0.0


def usual_ends(profile: TableProfile, slot: int, column: NumberColumn) -> list[float]:
    """The low and the high one. They are means, so for whole numbers they are rounded."""
    ends = [unscaled(end, column) for end in profile.edges[slot, [0, -1]]]
    return ends if profile.tally.fractions[slot] else [round(end) for end in ends]


def usual_range(profile: TableProfile, slot: int, column: NumberColumn) -> str:
    """As in "80 to 1,610"."""
    ends = usual_ends(profile, slot, column)
    # Enough digits to tell the ends apart, as for a range of 2016.5 to 2017.7.
    size, span = max(map(abs, ends)), ends[1] - ends[0]
    digits = 3 + math.ceil(math.log10(size / span)) if 0 < span < size else 4
    low, high = (plain_number(end, digits) for end in ends)
    return f"only {low}" if low == high else f"{low} to {high}"


def _cause(signal: Signal) -> str:
    if isinstance(signal, LayerDistance) and signal.floor is not None:
        return "has a texture unlike those of training"
    return _CAUSES.get(type(signal), "")


def _fault(deviations: Floats) -> str:
    """From an image's z-scores [statistic]. A dark frame is flat too, and is called dark."""
    names = statistic_names(1 if len(deviations) == len(statistic_names(1)) else 3)
    sizes = abs(deviations)
    far = np.flatnonzero(sizes >= min(sizes.max(), max(_PLAIN_FAULT, sizes.max() / 3)))
    kinds = [*_FAULTS][:3]

    def place(number: int) -> tuple[bool, int, float]:
        kind, is_colour = names[number]
        return is_colour, kinds.index(kind) if kind in kinds else len(kinds), -sizes[number]

    kind, is_colour = names[worst := min(far.tolist(), key=place)]
    if is_colour:
        return "has colours unlike those of training"
    return f"{_FAULTS[kind][bool(deviations[worst] > 0)]} than those of training"


def _rank(novelty: float) -> str:
    share = "all" if novelty == 1 else f"{math.floor(1000 * novelty) / 10:g}%"
    return f"stranger than {share} of the held-out ones"


def _doubt(answer: Mapping[str, Any], policy: Policy) -> str:
    """Which rule referred the row."""
    if "lower" in answer:
        lower, upper = answer["lower"], answer["upper"]
        return (
            f"the interval from {plain_number(lower)} to {plain_number(upper)} is wider than "
            f"{plain_number(policy.max_width or 0)}"
        )
    if policy.refer_cost is not None and answer["expected_cost"] > policy.refer_cost:
        return (
            f"deciding is expected to cost {plain_number(answer['expected_cost'], 3)}, against "
            f"{plain_number(policy.refer_cost)} for a referral"
        )
    confidence, labels = f"{answer['confidence']:.1%}", answer["prediction_set"]
    if policy.refer_cost is None and len(labels) > 1:
        named = [repr(label) for label in labels]
        choices = _joined(named, "or") if len(named) <= _MOST_LABELS else f"any of {len(named)}"
        return f"the label could be {choices}, with {confidence} for the prediction"
    limit = 100 * (policy.max_error or 0)
    return f"a confidence of {confidence} is too low to keep errors under {limit:g}%"


def _joined(parts: Sequence[str], word: str = "and") -> str:
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])} {word} {parts[-1]}"


@dataclass(frozen=True)
class _Cell:
    statement: str  # as in "distance is 2,590"
    usual: str = ""  # what training saw in its column
    is_new: bool = False  # whether training saw nothing like it


class _Cells:
    """The cells of a batch, to be set against training. Without a profile no range is known."""

    def __init__(
        self, X: Any, table: EncodedTable, schema: TableSchema, profile: TableProfile | None
    ) -> None:
        self._frame, self._table, self._profile = as_table(X, schema), table, profile
        self._positions, layout = schema.locate(self._frame), schema.layout
        self._columns = {column.name: column for column in schema.columns}
        self._slots = {
            name: slot
            for sources in (layout.number_sources, layout.category_sources)
            for slot, name in reversed(list(enumerate(sources)))  # a date's first
        }
        self._numbers = [c.name for c in schema.measured if isinstance(c, NumberColumn)]
        self._known = {c.name: {*compress(c.terms[0], c.is_known())} for c in schema.texts}

    def strangeness(self, row: int, names: Sequence[str], *, by_wording: bool) -> str:
        """Of the columns that made a row unfamiliar."""
        texts = (x for x in map(self._columns.get, names) if isinstance(x, TextColumn))
        if (text := next(texts, None)) and (wording := self._wording(row, text, by_wording)):
            return wording
        cells = [self._cell(row, name) for name in names]
        for cell in cells:
            if cell.is_new:
                return f"{cell.statement}; training saw {cell.usual}"
        parts = [cell.statement + (f" (usually {cell.usual})" * bool(cell.usual)) for cell in cells]
        company = "together" if len(parts) > 1 else "beside the row's other values"
        return f"{_joined(parts)}, which training seldom saw {company}"

    def furthest_beyond(self, row: int) -> str | None:
        """The number that lies furthest outside its usual range, if any does."""
        if self._profile is None or not self._numbers:
            return None
        slots = [self._slots[name] for name in self._numbers]
        values, edges = self._table.numbers[row, slots], self._profile.edges[slots]
        beyond = np.nan_to_num(np.maximum(edges[:, 0] - values, values - edges[:, -1]))
        if beyond.max() <= 0:
            return None
        cell = self._cell(row, self._numbers[int(beyond.argmax())])
        return f"{cell.statement}; training saw {cell.usual}" if cell.is_new else None

    def _wording(self, row: int, column: TextColumn, is_cause: bool) -> str | None:
        """None for a gap, and for mostly known words unless they are the cause."""
        if np.isnan(self._table.numbers[row, self._slots[column.name]]):
            return None
        words = column.words(self._frame.iat[row, self._positions[column.name]])
        new = [word for word in words if word not in self._known[column.name]]
        if not is_cause and 2 * len(new) <= len(words):
            return None
        if not new:
            return f"{column.name} has known words, which training seldom saw together"
        named = [repr(word[:_LONGEST_VALUE]) for word in dict.fromkeys(new)][:_MOST_WORDS]
        return (
            f"{column.name} has {counted(len(words), 'word')}, and under {SHARED_BY} training rows "
            f"had {len(new)} of them: {', '.join(named)}{', ...' * (len({*new}) > len(named))}"
        )

    def _cell(self, row: int, name: str) -> _Cell:
        column, slot, profile = self._columns[name], self._slots[name], self._profile
        text = spell(self._frame.iat[row, self._positions[name]])
        text = text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
        if isinstance(column, CategoryColumn):
            statement = f"{name} is {text!r}" if text else f"{name} is missing"
            if self._table.codes[row, slot] == UNSEEN:
                return _Cell(statement, "no such value" if text else "no gap there", is_new=True)
            return _Cell(statement)
        value = self._table.numbers[row, slot]
        if np.isnan(value):
            is_new = profile is not None and not profile.tally.bins[slot, -1]
            return _Cell(f"{name} is missing", "no gap there" * is_new, is_new)
        if isinstance(column, TextColumn) and profile is not None:
            sizes = (
                column.scaling.center + column.scaling.scale * x
                for x in (value, *profile.edges[slot, [0, -1]])
            )
            size, low, high = map(round, sizes)
            return _Cell(
                f"{name} has {counted(size, 'word')}", f"{low} to {high}", not low <= size <= high
            )
        if not isinstance(column, NumberColumn):
            return _Cell(f"{name} is {text}")
        statement = f"{name} is {_as_number(text)}"
        if profile is None:
            return _Cell(statement)
        low, high = usual_ends(profile, slot, column)
        is_new = not low <= unscaled(value, column) <= high
        return _Cell(statement, usual_range(profile, slot, column), is_new)


def _as_number(text: str) -> str:
    """With commas between thousands if it is a plain number, and else as it was written."""
    try:
        return plain_number(float(text), 6)
    except ValueError:
        return text
