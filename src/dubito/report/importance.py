"""Permutation importance: how much worse the answers get when one column is shuffled."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from dubito.arrays import Array, Floats, Ints
from dubito.data.encoded import EncodedTable
from dubito.predictive.design import Design

_MOST_COLUMNS = 80
_BLOCKS = 40
_BY_CHANCE = 0.05  # that any column of noise is ranked


class Importance(NamedTuple):
    """The rise in the mean loss."""

    rise: float
    standard_error: float


def permutation_importance(
    table: EncodedTable,
    losses: Callable[[EncodedTable], Floats],
    design: Design,
    orders: Sequence[Ints],
) -> dict[str, Importance]:
    """For each of the user's columns whose rise in `losses` [row] is beyond chance, largest first.

    `orders` are the shuffles to try. In a wide table, blocks of columns are shuffled first, and
    only the columns of the blocks that matter most are then measured one by one.
    """
    untouched = losses(table)

    def importance(columns: Sequence[str]) -> Importance:
        rises = np.mean([losses(_shuffled(table, columns, o)) for o in orders], axis=0) - untouched
        mean = float(np.average(rises, weights=design.weights))
        return Importance(mean, design.standard_error(rises))

    names = _names(table)
    z = -NormalDist().inv_cdf(_BY_CHANCE / len(names))
    while len(names) > _MOST_COLUMNS:
        blocks = sorted((names[i::_BLOCKS] for i in range(_BLOCKS)), key=importance, reverse=True)
        names = [name for block in blocks[: _BLOCKS // 4] for name in block]
    found = sorted(((importance([name]), name) for name in names), reverse=True)
    return {name: each for each, name in found if each.rise > z * each.standard_error}


def each_column_shuffled(table: EncodedTable, rng: np.random.Generator) -> EncodedTable:
    """Ordinary values in new combinations."""
    layout = table.layout
    orders = {name: rng.permutation(len(table)) for name in _names(table)}
    numbers, codes = table.numbers.copy(), table.codes.copy()
    for values, sources in ((numbers, layout.number_sources), (codes, layout.category_sources)):
        for slot, source in enumerate(sources):
            values[:, slot] = values[orders[source], slot]
    return replace(table, numbers=numbers, codes=codes)


def _names(table: EncodedTable) -> list[str]:
    return list(dict.fromkeys(table.layout.number_sources + table.layout.category_sources))


def _shuffled(table: EncodedTable, columns: Sequence[str], order: Ints) -> EncodedTable:
    """All that one column gives moves together, so that a date stays a date."""
    chosen = set(columns)

    def moved(values: Array, sources: Sequence[str]) -> Array:
        return np.where([source in chosen for source in sources], values[order], values)

    return replace(
        table,
        numbers=moved(table.numbers, table.layout.number_sources),
        codes=moved(table.codes, table.layout.category_sources),
    )
