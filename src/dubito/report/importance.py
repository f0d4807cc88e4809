"""Permutation importance: how much worse the answers get when one column is shuffled."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from dubito.arrays import Array, Ints
from dubito.data.encoded import EncodedTable

_MOST_COLUMNS = 80
_BLOCKS = 40


def permutation_importance(
    table: EncodedTable, loss: Callable[[EncodedTable], float], orders: Sequence[Ints]
) -> dict[str, float]:
    """The mean rise in `loss` for each of the user's columns, largest first.

    `orders` are the shuffles to try. In a wide table, blocks of columns are shuffled first, and
    only the columns of the blocks that matter most are then measured one by one.
    """
    untouched = loss(table)

    def rise(columns: Sequence[str]) -> float:
        return float(np.mean([loss(_shuffled(table, columns, o)) for o in orders])) - untouched

    names = _names(table)
    while len(names) > _MOST_COLUMNS:
        blocks = sorted((names[i::_BLOCKS] for i in range(_BLOCKS)), key=rise, reverse=True)
        names = [name for block in blocks[: _BLOCKS // 4] for name in block]
    rises = {name: rise([name]) for name in names}
    return dict(sorted(rises.items(), key=lambda item: -item[1]))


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
