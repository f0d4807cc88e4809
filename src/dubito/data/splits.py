"""Splitting rows: the groups that must stay whole, balanced folds, and the latest rows by time."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from dubito.arrays import Array, Bools, Floats, Ints
from dubito.data.cells import name_row
from dubito.data.column import TextFormat
from dubito.data.dates import parse_dates
from dubito.data.encoded import Encoded, EncodedTable
from dubito.data.frames import name_of
from dubito.data.numbers import holds_numbers, holds_plain_numerals, parse_numbers
from dubito.errors import InputError, counted

MIN_ROWS = 8
"""The fewest rows, and groups of rows, that can be split for training and for calibration."""

LATEST_SHARE = 1 / 7
"""The share of the rows that a fit with times holds out."""

_FEWEST_STEPS, _ORDERED_STEPS = 10, 0.95
_MOST_EARLY = 0.2  # the share of early held-out rows that gets a note
_PLACED_SINGLY = 2000  # the groups after these are small enough to be dealt out in runs


@dataclass(frozen=True)
class Times:
    """When each row happened: for holding out the latest rows, and for scores by period."""

    values: Floats  # [row] seconds since 1970 for dates, else the user's own numbers
    are_dates: bool
    name: str | None

    @classmethod
    def read(cls, series: pd.Series, trained: TextFormat | None = None) -> Self:
        """From dates, or from numbers that rise with time. No row may lack one."""
        name = name_of(series)
        series = series.rename(name or "time")
        are_dates = not (holds_numbers(series) or holds_plain_numerals(series))
        values = (parse_dates(series, trained) if are_dates else parse_numbers(series)).values
        if (gaps := ~np.isfinite(values)).any():
            raise InputError(
                f"The time column {series.name!r} has {counted(int(gaps.sum()), 'gap')}"
                f", first in {name_row(series, int(gaps.argmax()))}. A row without a time is "
                "neither earlier nor later: fill in the times, or remove those rows."
            )
        return cls(values, are_dates, name)

    def take(self, rows: Array) -> Self:
        """The times of the rows at these positions."""
        return replace(self, values=self.values[rows])

    def latest(self, groups: Ints, rows: int, rng: np.random.Generator) -> Bools:
        """[row] a mask of about the `rows` latest. Groups stay whole, each at its mean time."""
        sizes = np.bincount(groups)
        # Mean ranks, so that a wild date or the rounding of large numbers decides nothing.
        means = np.bincount(groups, np.unique(self.values, return_inverse=True)[1]) / sizes
        order = np.lexsort((rng.random(len(sizes)), -means))
        count = np.clip(np.searchsorted(np.cumsum(sizes[order]), rows) + 1, 1, len(sizes) - 1)
        return np.isin(groups, order[:count])

    def notes(self, groups: Ints) -> list[str]:
        """A note if whole groups bring early rows into the held-out set. Refuses equal times."""
        if np.ptp(self.values) == 0:
            raise InputError(
                f"Every row has the time {self.spell(self.values[0])}, so none is later than "
                "another. Give another time column, or none."
            )
        held = self.latest(groups, round(LATEST_SHARE * len(groups)), np.random.default_rng(0))
        recent = np.sort(self.values)[-min(2 * held.sum(), len(held))]
        if (early := np.mean(self.values[held] < recent)) < _MOST_EARLY:
            return []
        return [
            f"Groups and repeated rows stay whole, and they span time, so {early:.0%} of the "
            "held-out rows are not among the latest. Check the model on a later period."
        ]

    def spell(self, value: float) -> str:
        """One moment, for a message."""
        if not self.are_dates:
            return f"{value:.10g}"
        return str(np.datetime64(int(value), "s")).removesuffix("T00:00:00").replace("T", " ")


def order_notes(inputs: Encoded) -> list[str]:
    """For a fit without times: the suggestion of a date column that orders the rows."""
    if (table := inputs.table) is None:
        return []
    for date in table.layout.dates:
        name, trend = table.layout.number_sources[date.trend], table.numbers[:, date.trend]
        steps = np.sign(np.diff(trend[~np.isnan(trend)]))
        moves = np.count_nonzero(steps)
        if moves >= _FEWEST_STEPS and abs(steps.sum()) >= _ORDERED_STEPS * moves:
            return [
                f"The rows are in the order of {name!r}. If the model is for later rows, name "
                "it with --time (in Python, time): the latest rows then validate and calibrate."
            ]
    return []


def join_groups(
    stated: Ints, patterns: Ints, inputs: Encoded, targets: Array
) -> tuple[Ints, list[str]]:
    """[row] the `stated` groups, joined where rows have equal inputs, and a note on those rows."""
    if _count(stated) < MIN_ROWS:
        raise InputError(
            f"The rows fall into {_count(stated)} groups, and at least {MIN_ROWS} are needed to "
            "hold some out. Use finer groups, or none."
        )
    if not (repeats := repeated_rows(patterns)):
        return stated, []
    joined = patterns if _count(stated) == len(stated) else _connect(patterns, stated)
    found = f"Found {counted(repeats, 'row')} with the same inputs as an earlier row"
    if _count(joined) >= MIN_ROWS and not _repeat_by_chance(inputs.table, patterns, targets):
        return joined, [f"{found}; repeats stay on one side of every split."]
    # A few yes-or-no columns allow only a few patterns, however many people answered. Holding
    # whole patterns out would judge the model on unseen inputs, which new rows will not have.
    return stated, [
        f"{found}. Too few differ to keep repeats on one side of a split, so if they are copies, "
        "the held-out scores are too good."
    ]


def repeated_rows(patterns: Ints) -> int:
    """How many rows have the pattern of an earlier one."""
    return len(patterns) - _count(patterns)


def separable(groups: Ints) -> Ints:
    """[row] groups numbered from 0. If there is only one, each row is a group of its own."""
    numbers = np.unique(groups, return_inverse=True)[1]
    return numbers if numbers.any() else np.arange(len(numbers))


def assign_folds(groups: Ints, strata: Ints | None, folds: int, rng: np.random.Generator) -> Ints:
    """[row] fold numbers. No fold is empty if there are at least as many groups as folds.

    scikit-learn's StratifiedGroupKFold does the same, but takes minutes on large tables.
    """
    group = np.unique(groups, return_inverse=True)[1]
    stratum = np.zeros_like(group) if strata is None else np.unique(strata, return_inverse=True)[1]
    sizes = np.bincount(group)
    shuffled = rng.permutation(len(group))
    typical = np.empty_like(sizes)  # [group] the stratum of one of its rows, taken at random
    typical[group[shuffled]] = stratum[shuffled]
    order = np.lexsort((rng.random(len(sizes)), typical, -sizes))
    large, small = np.split(order, [max(_PLACED_SINGLY, folds)])

    fold_of = np.empty_like(sizes)  # [group]
    load = np.zeros((folds, int(stratum.max(initial=0)) + 1))  # [fold, stratum] rows so far
    totals = np.bincount(stratum)
    by_group, ends = stratum[np.argsort(group, kind="stable")], np.cumsum(sizes)
    for one in large:
        mix = np.bincount(by_group[ends[one] - sizes[one] : ends[one]], minlength=len(totals))
        fold_of[one] = _neediest_fold(load, mix / totals)
        load[fold_of[one]] += mix
    for level in np.unique(typical[small]):
        run = rng.permutation(small[typical[small] == level])
        fold_of[run] = _deal(sizes[run], load[:, level], load.sum(axis=1))
        load[:, level] += np.bincount(fold_of[run], weights=sizes[run], minlength=folds)
    return rng.permutation(folds)[fold_of[group]]


def _neediest_fold(load: Floats, shares: Floats) -> int:
    """An empty fold; else the one with least of this group's strata; else the smallest."""
    rows = load.sum(axis=1)
    return int(np.lexsort((rows, load @ shares, rows > 0))[0])


def _deal(sizes: Ints, load: Floats, rows: Floats) -> Ints:
    """[group] fold numbers by water-filling: each fold gets a run that makes up its shortfall."""
    ascending = np.sort(load)
    level = ((np.cumsum(ascending) + sizes.sum()) / np.arange(1, len(load) + 1)).min()
    smallest_first = np.argsort(rows, kind="stable")
    bounds = np.cumsum(np.maximum(level - load, 0)[smallest_first])
    middles = np.cumsum(sizes) - sizes / 2
    return smallest_first[np.minimum(np.searchsorted(bounds, middles), len(load) - 1)]


def _repeat_by_chance(table: EncodedTable | None, patterns: Ints, targets: Array) -> bool:
    """Whether most rows repeat only because the columns take few values, as in a factorial trial.

    Copies would share their target, and would stop repeating once each column was shuffled.
    """
    repeats = repeated_rows(patterns)
    if table is None or 2 * repeats <= len(patterns):
        return False
    is_disputed = pd.Series(targets).groupby(patterns).transform("nunique") > 1
    rng = np.random.default_rng(0)
    numbers, codes = (rng.permuted(part, axis=0) for part in (table.numbers, table.codes))
    terms = None if table.terms is None else rng.permutation(table.terms)
    shuffled = EncodedTable(numbers, codes, table.layout, terms=terms).patterns()
    return bool(is_disputed.mean() > 0.5) and 2 * repeated_rows(shuffled) > repeats


def _connect(first: Ints, second: Ints) -> Ints:
    """[row] the finest grouping that keeps the groups of both whole."""
    # Imported here, since prediction loads this module and has no use for them.
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    nodes = _count(first) + _count(second)
    links = coo_matrix((np.ones(len(first)), (first, _count(first) + second)), shape=(nodes, nodes))
    component: Ints = connected_components(links, directed=False)[1]
    return pd.factorize(component[first])[0]


def _count(ids: Ints) -> int:
    return int(ids.max()) + 1
