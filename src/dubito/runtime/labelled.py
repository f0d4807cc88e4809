"""Rows with targets that the network has not learnt: the fit's held-out rows, or fresh ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from dubito.arrays import Array, Floats, Ints
from dubito.data.encoded import Encoded, Schema
from dubito.data.frames import as_series, check_aligned, match_names, one_per_row
from dubito.data.subgroups import Subgroups
from dubito.data.targets import Target, missing_targets
from dubito.data.training import TrainingSet, group_ids, read_weights
from dubito.errors import InputError, listed, warn
from dubito.predictive.conformal import Design
from dubito.predictive.domain import Domain
from dubito.predictive.mixture import Components
from dubito.predictive.task import Task
from dubito.runtime.network import FrozenNetwork, Pass, passes

StandIn = Callable[[Encoded], Floats]
"""From rows to outputs [member, row, output] that replace a network's components."""


@dataclass(frozen=True)
class HeldOut:
    """The rows of a `TrainingSet` that can judge the network."""

    rows: Ints  # positions
    members: Ints | None  # [row, repeat] those that did not train on the row; None for all
    stand_in: StandIn | None = None  # answers for a network that has learnt every row

    def take(self, rows: Ints) -> Self:
        """The held-out rows at these positions among them."""
        return replace(self, rows=self.rows[rows], members=_part(self.members, rows))


@dataclass(frozen=True)
class Sample:
    """Rows with targets, and the members that may answer for each."""

    inputs: Encoded
    targets: Array
    design: Design
    members: Ints | None = None
    remoteness: Floats | None = None  # [row] from the rows that those members trained on
    stand_in: StandIn | None = None

    @classmethod
    def of(cls, data: TrainingSet, held_out: HeldOut) -> Self:
        """The held-out rows."""
        rows = held_out.rows
        inputs, design = data.inputs.take(rows), design_of(data).take(rows)
        return cls(inputs, data.targets[rows], design, held_out.members, stand_in=held_out.stand_in)

    @property
    def weights(self) -> Floats:
        """[row] the weight of each."""
        return self.design.weights

    def across_folds(self, domain: Domain) -> Self:
        """A training row is near to itself, so its remoteness is taken from the other folds."""
        table = domain.timeless(self.inputs)
        if self.members is None or domain.region is None or table is None:
            return self
        remoteness, folds = np.zeros(len(table)), self.members[:, 0]
        for fold in folds == np.unique(folds)[:, None]:
            others = domain.region.around(table.take(~fold))
            remoteness[fold] = others.remoteness(table.take(fold))
        return replace(self, remoteness=remoteness)

    def passes(self, network: FrozenNetwork, task: Task[Any]) -> Iterator[Pass]:
        """Each row as it is answered without having been learnt."""
        for chunk in passes(network, task, self.inputs):
            components = chunk.components
            if self.stand_in is not None:
                members = len(outputs := self.stand_in(chunk.inputs))
                weights = np.full(members, 1 / members)
                components = Components(outputs, weights, members, components.remoteness)
            if self.members is not None:
                components = components.of_members(self.members[chunk.rows])
            if self.remoteness is not None:
                known = self.remoteness[chunk.rows]
                components = replace(components, remoteness=known if known.any() else None)
            yield replace(chunk, components=components)

    def take(self, rows: Ints) -> Self:
        """The rows at these positions."""
        inputs, targets, design = self.inputs.take(rows), self.targets[rows], self.design.take(rows)
        members, remoteness = _part(self.members, rows), _part(self.remoteness, rows)
        return type(self)(inputs, targets, design, members, remoteness, self.stand_in)


@dataclass(frozen=True)
class Counting:
    """What a model remembers of its fit's `sample_weight`, `groups` and `subgroups`."""

    is_weighted: bool = False
    weight_column: str | None = None
    group_column: str | None = None
    group_size: int = 1  # Kish's mean, rounded
    subgroups: Subgroups | None = None

    @classmethod
    def of(cls, data: TrainingSet) -> Self:
        """As the training rows were counted."""
        sizes, is_weighted = np.bincount(data.owners), bool(np.ptp(data.weights))
        weight_column = data.weight_column if is_weighted else None
        group_size = round(float(sizes @ sizes) / len(data))
        return cls(is_weighted, weight_column, data.group_column, group_size, data.subgroups)

    def read(
        self, X: Any, schema: Schema, widened: Schema | None = None
    ) -> tuple[Encoded, Ints | None, pd.Index]:
        """The encoded rows, the levels [row, column] of any subgroups, and the index.

        `widened` is `subgroups.widened(schema)`, if the caller has it at hand.
        """
        if self.subgroups is None:
            inputs, index = schema.read(X)
            return inputs, None, index
        try:
            rows, index = (widened or self.subgroups.widened(schema)).read(X)
        except InputError as error:
            schema.read(X)  # a fault in the network's own inputs needs no more words
            raise InputError(
                f"{error} Sets, intervals and decisions depend on the fit's subgroups, "
                f"{listed(self.subgroups.names)}, even where those are no inputs."
            ) from error
        return *self.subgroups.split(rows, schema), index

    def design(
        self, X: Any, rows: int, sample_weight: Any, groups: Any, levels: Ints | None
    ) -> Design:
        """`sample_weight` and `groups` are a column's name, values, or None for the fit's."""
        weights, groups = self._weights(X, rows, sample_weight), self._groups(X, rows, groups)
        return Design(weights, groups, np.arange(rows), levels, _level_count(self.subgroups))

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
        """[row] group ids. If none are given, the groups are taken to be of the fit's size."""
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

    With `whole`, a row without a target is refused and not left out.
    """
    check_aligned(X, y, "y")
    inputs, levels, answers = X, None, as_series(y)
    if not isinstance(X, Encoded):
        inputs, levels, _ = counting.read(X, schema)
    known = ~missing_targets(answers, target.missing)
    check_lengths(len(inputs), len(known))
    lacking = f"{(~known).sum():,} of the {len(known):,} rows have no target"
    if whole and known.any() and not known.all():
        raise InputError(
            f"{lacking}. Labels that come late are seldom a fair sample, so calibrating on the "
            "others can bend every answer. Wait for them or, to leave those rows out on "
            "purpose, give X[y.notna()] and y[y.notna()] (--drop-unlabelled)."
        )
    design = counting.design(X, len(known), sample_weight, groups, levels)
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


def design_of(data: TrainingSet) -> Design:
    """The sampling design of all the training rows."""
    return Design(data.weights, data.owners, data.groups, data.levels, _level_count(data.subgroups))


def _level_count(subgroups: Subgroups | None) -> int:
    return 0 if subgroups is None else len(subgroups.level_names)


def _part(values: Array | None, rows: Ints) -> Array | None:
    return None if values is None else values[rows]
