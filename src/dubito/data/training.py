"""The caller's inputs and targets, checked and made ready for training."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from dubito.arrays import Array, Floats, Ints
from dubito.data.cells import Cells, category_gaps, name_row
from dubito.data.encoded import Encoded, EncodedTable
from dubito.data.frames import as_frame, as_series
from dubito.data.images.schema import ImageSize
from dubito.data.inputs import (
    Extractor,
    RawImages,
    Reader,
    Schema,
    as_raw,
    marker_notes,
    only_for_images,
    suspected_marker,
)
from dubito.data.names import find_name
from dubito.data.parsing import parse_numbers
from dubito.data.targets import Labels, Quantity, Target, missing_targets
from dubito.data.times import Times, order_notes
from dubito.data.vocabulary import as_markers, case_twin_notes, without_markers
from dubito.errors import InputError

MIN_ROWS = 8
"""The fewest rows, and groups of rows, that can be split for training and for calibration."""

_FEWEST_EXTRACTED = 32  # images, whatever the time limit

_INDEXED = pd.DataFrame, pd.Series


@dataclass(frozen=True)
class TrainingSet:
    """The usable rows, encoded."""

    schema: Schema
    target: Target
    inputs: Encoded
    targets: Array  # [row] positions in the classes, or float64 quantities
    weights: Floats  # [row] with mean 1
    groups: Ints  # [row] dense ids; a split keeps each group on one side
    owners: Ints  # [row] the groups as the user stated them; else each row is its own
    kept: Ints  # [row] positions in the caller's X
    repeated_rows: int  # rows whose encoded inputs equal an earlier row's
    notes: tuple[str, ...]  # what the user should know about how the data was taken
    times: Times | None = None  # if the latest rows are to be held out
    unfamiliar: Encoded | None = None  # examples for the detector; no network sees them
    weight_column: str | None = None  # the names that the weights and the groups came under
    group_column: str | None = None

    def __len__(self) -> int:
        return len(self.targets)

    def with_target(self, target: Target) -> Self:
        """The same rows under a target that may have more classes."""
        if not (isinstance(self.target, Labels) and isinstance(target, Labels)):
            return self
        targets = target.encode(self.target.classes)[self.targets]
        return replace(self, target=target, targets=targets)

    def with_unfamiliar(self, X: Any) -> Self:
        """With examples of rows that must be called unfamiliar, read as new rows are."""
        try:
            examples = self.schema.read(X)[0]
        except InputError as error:
            raise InputError(f"In the unfamiliar examples: {error}") from error
        if len(examples) < 2 or not examples.patterns().any():
            raise InputError(
                "At least 2 different unfamiliar examples are needed, to learn from one and to "
                "test on another. Give more, or none."
            )
        return replace(self, unfamiliar=examples)

    @classmethod
    def prepare(
        cls,
        X: Any,
        y: Any,
        *,
        target_type: type[Labels] | type[Quantity],
        column_types: Mapping[Any, str] | None = None,
        missing: Any = (),
        image_size: ImageSize | None = None,
        extractor: Extractor | None = None,
        reader: Reader = as_raw,
        sample_weight: Any = None,
        groups: Any = None,
        time: Any = None,
    ) -> Self:
        """Leaves out rows without a target or a weight, and learns the schema from the rest."""
        markers = as_markers(missing)
        raw = reader(X, column_types, image_size, markers)
        check_aligned(X, y, "y")
        answers = one_per_row(None, as_series(y), "y", len(raw))
        weights = read_weights(X, sample_weight, len(raw))
        unanswered = missing_targets(answers, markers)
        weightless = (weights == 0) & ~unanswered
        kept = np.flatnonzero(~(unanswered | weightless))
        notes = _left_out_notes(int(unanswered.sum()), int(weightless.sum()))
        owners = None if groups is None else one_per_row(X, groups, "groups", len(raw))
        times = None
        if time is not None:
            moments = one_per_row(X, time, "time", len(raw)).iloc[kept]
            times = Times.read(without_markers(moments, markers))
        if len(kept) < len(raw):
            raw, answers, weights = raw.take(kept), answers.iloc[kept], weights[kept]
        _check_enough_rows(len(kept), notes)
        target = replace(target_type.infer(answers), missing=markers)
        if extractor is None:
            learned = raw.learn()
        elif isinstance(raw, RawImages):
            order, fewest = _stratified_order(target, answers)
            learned, reached = raw.learn_through(extractor, target.encode(answers), order, fewest)
            kept, answers, weights = kept[reached], answers.iloc[reached], weights[reached]
            times = times and times.take(reached)
        else:
            raise only_for_images("--backbone (backbone)")
        stated = np.arange(len(kept)) if owners is None else group_ids(owners.iloc[kept])
        targets, patterns = target.encode(answers), learned.inputs.patterns()
        by_chance = _repeat_by_chance(learned.inputs, patterns, targets)
        joined, group_notes = _join_groups(patterns, stated, by_chance)
        group_notes += times.notes(joined) if times else order_notes(learned.schema, learned.inputs)
        weights = weights / weights.max()  # so that the sum cannot overflow
        return cls(
            schema=learned.schema,
            target=target,
            inputs=learned.inputs,
            targets=targets,
            weights=weights / weights.mean(),
            groups=joined,
            owners=stated,
            kept=kept,
            repeated_rows=len(patterns) - _count(patterns),
            notes=(*notes, *group_notes, *learned.notes, *_target_notes(target, answers, targets)),
            times=times,
            weight_column=_column_name(sample_weight, X, target.name),
            group_column=_column_name(groups, X, target.name),
        )


def one_per_row(X: Any, given: Any, what: str, rows: int) -> pd.Series:
    """The column of `X` that `given` names, or else `given` itself as a value for each row."""
    if isinstance(given, str | int | np.integer):
        if len(getattr(X, "shape", (0, 0))) != 2:
            raise InputError(
                f"{what} is {given!r}, but X has no columns. Give a value for each row."
            )
        frame = as_frame(X)
        return frame.iloc[:, find_name(str(given), [str(label) for label in frame.columns])]
    check_aligned(X, given, what)
    series = as_series(given, what)
    if len(series) != rows:
        raise InputError(
            f"X has {rows:,} rows but {what} has {len(series):,}: inconsistent numbers of samples."
        )
    return series


def check_aligned(X: Any, values: Any, what: str) -> None:
    """Rows are paired by position, which one index in two orders would contradict."""
    if not all(isinstance(part, _INDEXED) for part in (X, values)):
        return
    ours, theirs = X.index, values.index
    if len(ours) == len(theirs) and not ours.equals(theirs) and {*ours} == {*theirs}:
        raise InputError(
            f"X and {what} have the same index in different orders. To pair their rows by index, "
            f"give {what}.loc[X.index]. To pair them by position, give {what}.to_numpy()."
        )


def paired(X: Any, **by_row: Any) -> dict[str, Any]:
    """Each checked against the caller's own `X`. If that has no index, they lose theirs."""
    for what, values in by_row.items():
        check_aligned(X, values, what)
        if isinstance(values, _INDEXED) and not isinstance(X, _INDEXED):
            by_row[what] = values.reset_index(drop=True)
    return by_row


def _column_name(given: Any, X: Any, target: str | None) -> str | None:
    """A series keeps the name of the column that it was computed from, and is not that column."""
    name = given if isinstance(given, str) else getattr(given, "name", None)
    if not name or str(name) == target:
        return None
    if name in list(getattr(X, "columns", ())) and not isinstance(given, str):
        return str(name) if list(X[name]) == list(given) else None
    return str(name)


def read_weights(X: Any, sample_weight: Any, rows: int) -> Floats:
    """[row] from None, one weight for all, or as for `one_per_row`."""
    if sample_weight is None or isinstance(sample_weight, Real):  # a number is no column's name
        sample_weight = np.full(rows, 1.0 if sample_weight is None else sample_weight)
    column = one_per_row(X, sample_weight, "sample_weight", rows)
    weights = parse_numbers(column.rename(str(column.name or "sample_weight"))).values
    faulty = ~np.isfinite(weights) | (weights < 0)
    if faulty.any():
        row = int(faulty.argmax())
        raise InputError(
            f"The weight in {name_row(column, row)} is {weights[row]}. "
            "Each weight must be a finite number, zero or more."
        )
    if rows and not weights.any():
        raise InputError("Every weight is zero. Some rows need a weight above zero.")
    return weights


def _left_out_notes(unanswered: int, weightless: int) -> list[str]:
    reasons = {"without a target": unanswered, "of zero weight": weightless}
    return [f"Left out {_rows(count)} {reason}." for reason, count in reasons.items() if count]


def _check_enough_rows(rows: int, notes: list[str]) -> None:
    if rows < MIN_ROWS:
        fault = f"The data has {_rows(rows)} to learn from (n_samples={rows})"
        raise InputError(" ".join([f"{fault}, and at least {MIN_ROWS} are needed.", *notes]))


def _stratified_order(target: Target, answers: pd.Series) -> tuple[Ints, int]:
    """An order of the rows whose every prefix is a stratified sample, and the shortest usable."""
    order = np.random.default_rng(0).permutation(len(answers))
    if not isinstance(target, Labels):
        return order, _FEWEST_EXTRACTED
    labels = pd.Series(target.encode(answers)[order])
    by_class = labels.groupby(labels)
    # Two rows of every class come first, and then each class in proportion.
    place = (by_class.cumcount() - 1).clip(lower=0) / by_class.transform("size")
    return order[np.argsort(place, kind="stable")], max(2 * by_class.ngroups, _FEWEST_EXTRACTED)


def _repeat_by_chance(table: Encoded, patterns: Ints, targets: Array) -> bool:
    """Whether most rows repeat only because the columns take few values, as in a factorial trial.

    Copies would share their target, and would stop repeating once each column was shuffled.
    """
    repeats = len(patterns) - _count(patterns)
    if 2 * repeats <= len(patterns) or not isinstance(table, EncodedTable):
        return False
    is_disputed = pd.Series(targets).groupby(patterns).transform("nunique") > 1
    rng = np.random.default_rng(0)
    numbers, codes = (rng.permuted(part, axis=0) for part in (table.numbers, table.codes))
    shuffled = EncodedTable(numbers, codes, table.layout).patterns()
    return bool(is_disputed.mean() > 0.5) and 2 * (len(patterns) - _count(shuffled)) > repeats


def _join_groups(patterns: Ints, stated: Ints, by_chance: bool) -> tuple[Ints, list[str]]:
    if _count(stated) < MIN_ROWS:
        raise InputError(
            f"The rows fall into {_count(stated)} groups, and at least {MIN_ROWS} are needed to "
            "hold some out. Use finer groups, or none."
        )
    repeats = len(patterns) - _count(patterns)
    if not repeats:
        return stated, []
    joined = patterns if _count(stated) == len(stated) else _connect(patterns, stated)
    found = f"Found {_rows(repeats)} with the same inputs as an earlier row"
    if _count(joined) >= MIN_ROWS and not by_chance:
        return joined, [f"{found}; repeats stay on one side of every split."]
    # A few yes-or-no columns allow only a few patterns, however many people answered. Holding
    # whole patterns out would judge the model on unseen inputs, which new rows will not have.
    return stated, [
        f"{found}. Too few differ to keep repeats on one side of a split, so if they are copies, "
        "the held-out scores are too good."
    ]


def group_ids(owners: pd.Series) -> Ints:
    """[row] dense ids. A row without a group is a group of its own."""
    cells = Cells.of(owners)
    ids = pd.factorize(np.array(cells.spellings, dtype=object))[0][cells.index]
    alone = category_gaps(cells.spellings)[cells.index]
    return pd.factorize(np.where(alone, -1 - np.arange(len(ids)), ids))[0]


def _connect(first: Ints, second: Ints) -> Ints:
    """[row] the finest grouping that keeps the groups of both whole."""
    # Imported here, since prediction loads this module and has no use for them.
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    nodes = _count(first) + _count(second)
    links = coo_matrix((np.ones(len(first)), (first, _count(first) + second)), shape=(nodes, nodes))
    component: Ints = connected_components(links, directed=False)[1]
    return pd.factorize(component[first])[0]


def _target_notes(target: Target, answers: pd.Series, values: Array) -> list[str]:
    if isinstance(target, Labels):
        return case_twin_notes("The target", tuple(map(str, target.classes)))
    row = suspected_marker(values)
    return [] if row is None else marker_notes("The target", answers.iloc[row])


def _count(ids: Ints) -> int:
    return int(ids.max()) + 1


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
