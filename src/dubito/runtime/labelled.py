"""Fresh rows with targets, counted as the fit counted its own: by their weights and groups."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from dubito.arrays import Floats, Ints
from dubito.data.encoded import Encoded
from dubito.data.frames import as_series
from dubito.data.inputs import Schema
from dubito.data.names import match_names
from dubito.data.targets import Target, missing_targets
from dubito.data.training import TrainingSet, check_aligned, group_ids, one_per_row, read_weights
from dubito.errors import InputError
from dubito.predictive.design import Design
from dubito.predictive.policy import warn
from dubito.runtime.calibrating import Sample


@dataclass(frozen=True)
class Counting:
    """What a model remembers of its fit's `sample_weight` and `groups`."""

    is_weighted: bool = False
    weight_column: str | None = None
    group_column: str | None = None
    group_size: int = 1  # Kish's mean, rounded

    @classmethod
    def of(cls, data: TrainingSet) -> Self:
        """Of the training rows."""
        sizes, is_weighted = np.bincount(data.owners), bool(np.ptp(data.weights))
        weight_column = data.weight_column if is_weighted else None
        group_size = round(float(sizes @ sizes) / len(data))
        return cls(is_weighted, weight_column, data.group_column, group_size)

    def design(self, X: Any, rows: int, sample_weight: Any, groups: Any) -> Design:
        """Each of the two is a column's name, a value for each row, or None for the fit's."""
        weights = self._weights(X, rows, sample_weight)
        return Design(weights, self._groups(X, rows, groups), np.arange(rows))

    def _weights(self, X: Any, rows: int, given: Any) -> Floats:
        if given is None and self.is_weighted:
            given = column_in(X, self.weight_column)
            remedy = (
                "Give sample_weight (--weight COL), or sample_weight=1 (--unweighted) to count "
                "each row once."
            )
            if self.weight_column is None:
                warn(f"The fit had weights, and these rows have none. {remedy}")
            elif given is None:
                raise InputError(
                    f"The fit was weighted by {self.weight_column!r}, which these rows lack. "
                    + remedy
                )
        return read_weights(X, given, rows)

    def _groups(self, X: Any, rows: int, given: Any) -> Ints:
        """Unless they are known, they are taken to be as large as the fit's."""
        given = column_in(X, self.group_column) if given is None else given
        if given is None:
            return np.arange(rows) // self.group_size
        return group_ids(one_per_row(X, given, "groups", rows))


def labelled(
    schema: Schema,
    target: Target,
    counting: Counting,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    groups: Any = None,
    *,
    whole: bool = False,
) -> tuple[Sample, Ints]:
    """The rows that have a target and a weight, and their positions.

    If they must be `whole`, a row without a target is refused.
    """
    check_aligned(X, y, "y")
    inputs, answers = X if isinstance(X, Encoded) else schema.read(X)[0], as_series(y)
    known = ~missing_targets(answers, target.missing)
    check_lengths(len(inputs), len(known))
    lacking = f"{(~known).sum():,} of the {len(known):,} rows have no target"
    if whole and known.any() and not known.all():
        raise InputError(
            f"{lacking}. Labels that come late are seldom a fair sample, so calibrating on the "
            "others can bend every answer. Wait for them or, to leave those rows out on "
            "purpose, give X[y.notna()] and y[y.notna()] (--drop-unlabelled)."
        )
    design = counting.design(X, len(known), sample_weight, groups)
    if not len(kept := np.flatnonzero(known & (design.weights > 0))):
        raise InputError("No row has a target. Give rows whose outcome is known.")
    if not known.all():
        warn(f"{lacking}, and are left out.")
    design = design.take(kept)
    return Sample(inputs.take(kept), target.encode(answers.iloc[kept]), design), kept


def check_lengths(rows: int, targets: int) -> None:
    if rows != targets:
        raise InputError(f"X has {rows} rows and y has {targets}. Give one target for each row.")


def column_in(X: Any, name: str | None) -> pd.Series | None:
    """The column of that name, if `X` is a table that has it."""
    labels = [str(label) for label in getattr(X, "column_names", getattr(X, "columns", ()))]
    if name is None or name not in (found := match_names([name], labels)):
        return None
    return one_per_row(X, labels[found[name]], name, len(X))
