"""Keeping false alarms from falling on small groups.

Any distance punishes a group for being small, or for being unlike the others. But a combination of
values that training saw often is not strange. So where the training rows of such a combination
would raise too many alarms, its scores are lowered until they do not.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dubito.arrays import Bools, Floats, Ints
from dubito.data.encoded import EncodedTable
from dubito.predictive.bands import FEWEST_ROWS
from dubito.predictive.support import filled

_FEW_VALUES = 16  # a number with no more is a set of levels
_MOST_LEVELS, _MOST_SUBGROUPS = 512, 64
_EXCESS = 2  # a subgroup may have so many times the false alarms of all rows
_BY_CHANCE = 0.01
_ROUNDING = 1e-4  # in scaled units; a value that has been stored as float32 is still that value


@dataclass(frozen=True)
class Allowances:
    """A subgroup is the rows that have all of some levels."""

    columns: Ints  # [level] among the numbers and then the categories
    values: Floats  # [level]
    members: Floats  # [level, subgroup] 1 if the subgroup needs the level
    amounts: Floats  # [subgroup] taken off the score

    @classmethod
    def fit(cls, table: EncodedTable, scores: Floats, false_alarm: float) -> Self | None:
        """From cross-fitted `scores` [row], the worst subgroup first. None if none needs one."""
        columns, values = _levels(table)
        has = _has(table, columns, values).astype(np.float32)  # [row, level]
        bar, scores, pairs = np.quantile(scores, 1 - false_alarm), scores.copy(), has.T @ has
        members: list[Bools] = []
        amounts: list[float] = []
        while len(values) and len(amounts) < _MOST_SUBGROUPS:
            if not (levels := _worst_subgroup(has, pairs, scores > bar, false_alarm)):
                break
            own = has[:, levels].all(axis=1)
            highest = np.quantile(scores[own], 1 - _EXCESS * false_alarm, method="higher")
            amounts.append(np.floor(100 * (highest - bar) + 1) / 100)
            members.append(np.isin(np.arange(len(values)), levels))
            scores[own] -= amounts[-1]
        if not amounts:
            return None
        used = np.any(members, axis=0)
        return cls(
            columns[used], values[used], np.transpose(members)[used] * 1.0, np.array(amounts)
        )

    def __call__(self, table: EncodedTable) -> Floats:
        """[row]"""
        met = _has(table, self.columns, self.values).astype(np.float64) @ self.members
        total: Floats = ((met > self.members.sum(axis=0) - 0.5) * self.amounts).sum(axis=1)
        return total


def _cells(table: EncodedTable) -> Floats:
    return np.hstack([filled(table.numbers).astype(np.float32), table.codes.astype(np.float32)])


def _has(table: EncodedTable, columns: Ints, values: Floats) -> Bools:
    has: Bools = abs(_cells(table)[:, columns] - values) < _ROUNDING
    return has


def _levels(table: EncodedTable) -> tuple[Ints, Floats]:
    """The commonest that enough rows have: each one's column, and its value."""
    found = []
    for column, cells in enumerate(_cells(table).T):
        values, counts = np.unique(cells, return_counts=True)
        if column >= table.numbers.shape[1] or len(values) <= _FEW_VALUES:
            found += [
                (-n, column, v) for v, n in zip(values, counts, strict=True) if n >= FEWEST_ROWS
            ]
    kept = np.array(sorted(found)[:_MOST_LEVELS]).reshape(-1, 3)
    return kept[:, 1].astype(np.int64), kept[:, 2].astype(np.float32)


def _worst_subgroup(has: Floats, pairs: Floats, is_alarm: Bools, false_alarm: float) -> list[int]:
    """The levels of the pair with the surest excess, narrowed for as long as it gets surer."""
    from scipy.special import bdtrc  # slow to import, and only a fit needs it

    def chances(alarms: Floats, rows: Floats) -> Floats:
        """Of so many alarms, or 1 where they are no excess."""
        is_excess = (rows >= FEWEST_ROWS) & (alarms > np.maximum(_EXCESS * false_alarm * rows, 2))
        tails = np.ones(rows.shape)
        tails[is_excess] = bdtrc(alarms[is_excess] - 1, rows[is_excess].astype(int), false_alarm)
        return tails

    tails = chances(has[is_alarm].T @ has[is_alarm], pairs)
    levels, least = [*divmod(int(tails.argmin()), len(tails))], tails.min()
    while True:
        own = has[:, levels].all(axis=1)
        tails = chances(has[own & is_alarm].sum(axis=0), has[own].sum(axis=0))
        if not tails.min() < _BY_CHANCE * least:
            return levels if least < _BY_CHANCE else []
        levels, least = [*levels, int(tails.argmin())], tails.min()
