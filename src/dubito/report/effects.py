"""Effect curves: the mean answer as one column takes each of its values (partial dependence)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from dubito.arrays import Array, Floats
from dubito.data.columns import CategoryColumn, NumberColumn
from dubito.data.encoded import EncodedTable
from dubito.data.schema import TableSchema
from dubito.report.style import BLUE, GREY, Plot, embedded, new_axes

_POINTS = 15
_MOST_LEVELS = 7
_TAIL = 0.02  # of the rows at each end, where a curve would rest on little


@dataclass(frozen=True)
class Effect:
    """Of one column."""

    column: str
    values: Array  # [point] numbers in the column's units, or the names of levels
    answers: Floats  # [point]

    @property
    def is_curve(self) -> bool:
        """Whether the values are numbers."""
        return self.values.dtype.kind == "f"


def effects(
    table: EncodedTable,
    schema: TableSchema,
    names: Iterable[str],
    answer: Callable[[EncodedTable], float],
    most: int,
) -> list[Effect]:
    """Of the first `most` of `names` that are numbers or categories, and vary in these rows."""
    columns, found = {column.name: column for column in schema.columns}, []
    grid: Array
    for name in names:
        column = columns[name]
        if isinstance(column, NumberColumn):
            part, slot = "numbers", table.layout.number_sources.index(name)
            grid = _grid(table.numbers[:, slot])
            values = column.scaling.center + column.scaling.scale * grid.astype(np.float64)
        elif isinstance(column, CategoryColumn):
            part, slot = "codes", table.layout.category_sources.index(name)
            counts = np.bincount(table.codes[:, slot], minlength=column.cardinality)
            counts = counts[1 : 1 + len(column.levels)]
            commonest = np.argsort(-counts, kind="stable")[:_MOST_LEVELS]
            commonest = commonest[counts[commonest] > 0]
            grid, values = 1 + commonest, np.array(column.levels, dtype=object)[commonest]
        else:
            continue
        if len(grid) > 1:
            answers = [answer(_with_value(table, part, slot, value)) for value in grid]
            found.append(Effect(name, values, np.array(answers)))
        if len(found) == most:
            break
    return found


def effect_plot(effect: Effect, limits: tuple[float, float], mean: float) -> Plot:
    """All share their `limits`, so that their sizes can be compared."""
    axes = new_axes(3.1, 2.1)
    axes.axhline(mean, color=GREY, linewidth=1, linestyle="--")
    axes.plot(effect.values, effect.answers, "o-", color=BLUE, markersize=3)
    axes.set_ylim(*limits)
    axes.locator_params(nbins=4)
    return Plot(effect.column, "", embedded(axes))


def _grid(values: Floats) -> Floats:
    known = values[~np.isnan(values)]
    if len(distinct := np.unique(known)) <= _POINTS // 2:
        return distinct
    low, high = np.quantile(known, [_TAIL, 1 - _TAIL]).tolist()
    return np.unique(np.linspace(low, high, _POINTS))


def _with_value(table: EncodedTable, part: str, slot: int, value: float) -> EncodedTable:
    cells = getattr(table, part).copy()
    cells[:, slot] = value
    return replace(table, **{part: cells})
