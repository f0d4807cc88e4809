"""Columns that give the target away."""

import numpy as np
import pandas as pd

from dubito.arrays import Array, Floats
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet

SUSPICIOUS = 0.95
"""A column that alone explains this share of the target's variation is worth a warning."""

_FEWEST_ROWS, _MOST_ROWS = 30, 5000
_MOST_WARNINGS = 5


def find_leaks(data: TrainingSet) -> dict[str, float]:
    """The suspicious columns, each with the share of the target's variation that it explains.

    Sort the rows by a column. If neighbours then agree on the target, the target is a function of
    that column, whatever its form: a threshold, a code, or a cell that is merely filled in.
    """
    if (table := data.inputs.table) is None:
        return {}
    # One row of each group, since copies of a row would agree by any column.
    rows = np.unique(data.groups, return_index=True)[1]
    # Shuffled, since ties would otherwise keep the order of a file that is sorted by its target.
    rows = np.random.default_rng(0).permutation(rows)[:_MOST_ROWS]
    if len(rows) < _FEWEST_ROWS:
        return {}
    table, layout = table.take(rows), table.layout
    explained = _explained_labels if isinstance(data.target, Labels) else _explained_ranks
    leaks: dict[str, float] = {}
    for name, column in zip(
        layout.number_sources + layout.category_sources,
        [*table.numbers.T, *table.codes.T],
        strict=True,
    ):
        share = explained(data.targets[rows[np.argsort(column, kind="stable")]])
        if share >= leaks.get(name, SUSPICIOUS):
            leaks[name] = share
    return leaks


def leak_warnings(leaks: dict[str, float]) -> list[str]:
    """A sentence for each of the worst few."""
    return [
        f"Column {name!r} alone explains {leaks[name]:.0%} of the target's variation. If it is not "
        "known until the answer is, it gives the target away: leave it out."
        for name in sorted(leaks, key=leaks.__getitem__, reverse=True)[:_MOST_WARNINGS]
    ]


def _explained_labels(labels: Array) -> float:
    """1 - (how often neighbours differ) / (how often any two rows differ)."""
    by_chance = 1 - ((np.bincount(labels) / len(labels)) ** 2).sum()
    return float(1 - np.mean(labels[1:] != labels[:-1]) / by_chance) if by_chance else 0.0


def _explained_ranks(values: Floats) -> float:
    """The same with squared differences, of ranks so that a few wild values do not decide."""
    ranks = pd.Series(values).rank().to_numpy()
    by_chance = 2 * ranks.var()
    return float(1 - np.mean(np.diff(ranks) ** 2) / by_chance) if by_chance else 0.0
