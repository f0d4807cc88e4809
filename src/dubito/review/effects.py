"""What drives a model on a table: permutation importance, and partial dependence."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dubito.arrays import Array, Floats, Ints
from dubito.data.categories import CategoryColumn
from dubito.data.encoded import EncodedTable
from dubito.data.numbers import NumberColumn
from dubito.data.table import TableSchema
from dubito.predictive.conformal import Design
from dubito.review.concerns import z_bound
from dubito.review.evidence import Evidence

_SHUFFLED_CELLS = 60_000  # rows times columns times shuffles
_FEWEST_ROWS, _MOST_SHUFFLES = 200, 5
_MOST_COLUMNS, _BLOCKS = 80, 40
_POINTS, _MOST_LEVELS = 15, 7
_TAIL = 0.02  # of the rows at each end, where a curve would rest on little


class Importance(NamedTuple):
    """The rise in the mean loss when a column is shuffled."""

    rise: float
    standard_error: float


@dataclass(frozen=True)
class Effect:
    """The mean answer as one column takes each of its values."""

    column: str
    values: Array  # [point] numbers in the column's units, or the names of levels
    answers: Floats  # [point]

    @property
    def is_curve(self) -> bool:
        """Whether the values are numbers."""
        return self.values.dtype.kind == "f"


def nll_importance(evidence: Evidence) -> dict[str, Importance]:
    """The permutation importance for the model's NLL, on as many rows as are affordable."""
    model, rng = evidence.model, np.random.default_rng(0)
    if not isinstance(model.schema, TableSchema):
        return {}
    affordable = max(_SHUFFLED_CELLS // evidence.sample.inputs.columns, _FEWEST_ROWS)
    sample, rows = evidence.subsample(affordable), min(affordable, evidence.rows)
    orders = [rng.permutation(rows) for _ in range(min(affordable // rows, _MOST_SHUFFLES))]

    def losses(table: EncodedTable) -> Floats:
        # Shuffling any column makes rows remote, which says nothing of that column's use.
        moved = replace(sample, inputs=table, remoteness=np.zeros(rows))
        chunks = moved.passes(model.network, model.task)
        return -np.concatenate([c.mixture.log_likelihood(sample.targets[c.rows]) for c in chunks])

    assert isinstance(sample.inputs, EncodedTable)
    return permutation_importance(sample.inputs, losses, sample.design, orders)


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
        shuffles = [losses(_reordered(table, dict.fromkeys(columns, order))) for order in orders]
        rises = np.mean(shuffles, axis=0) - untouched
        return Importance(np.average(rises, weights=design.weights), design.standard_error(rises))

    names = _names(table)
    z = z_bound(len(names))
    while len(names) > _MOST_COLUMNS:
        blocks = sorted((names[i::_BLOCKS] for i in range(_BLOCKS)), key=importance, reverse=True)
        names = [name for block in blocks[: _BLOCKS // 4] for name in block]
    found = sorted(((importance([name]), name) for name in names), reverse=True)
    return {name: each for each, name in found if each.rise > z * each.standard_error}


def each_column_shuffled(table: EncodedTable, rng: np.random.Generator) -> EncodedTable:
    """Ordinary values in new combinations."""
    return _reordered(table, {name: rng.permutation(len(table)) for name in _names(table)})


def _names(table: EncodedTable) -> list[str]:
    return list(dict.fromkeys(table.layout.number_sources + table.layout.category_sources))


def _reordered(table: EncodedTable, orders: Mapping[str, Ints]) -> EncodedTable:
    """All that one of the user's columns gives moves together, so that a date stays a date."""
    numbers, codes, layout = table.numbers.copy(), table.codes.copy(), table.layout
    for values, sources in ((numbers, layout.number_sources), (codes, layout.category_sources)):
        for slot, source in enumerate(sources):
            if source in orders:
                values[:, slot] = values[orders[source], slot]
    terms, names = table.terms, layout.number_sources + layout.category_sources
    if terms is not None and layout.terms:
        rows = (orders.get(names[bag.column], slice(None)) for bag in layout.terms.bags)
        terms = np.hstack(
            [terms[own, bag.slots] for own, bag in zip(rows, layout.terms.bags, strict=True)]
        )
    return replace(table, numbers=numbers, codes=codes, terms=terms)


def partial_dependence(
    table: EncodedTable,
    schema: TableSchema,
    names: Iterable[str],
    answer: Callable[[EncodedTable], float],
) -> Iterator[Effect]:
    """Of each of `names` that is a number or a category, and varies in these rows."""
    columns = {column.name: column for column in schema.columns}
    grid: Array
    for name in names:
        if isinstance(column := columns[name], NumberColumn):
            part, slot = "numbers", table.layout.number_sources.index(name)
            grid = _grid(table.numbers[:, slot])
            values = column.scaling.center + column.scaling.scale * grid.astype(np.float64)
        elif isinstance(column, CategoryColumn):
            part, slot = "codes", table.layout.category_sources.index(name)
            codes, counts = np.unique(table.codes[:, slot], return_counts=True)
            grid = codes[np.argsort(-counts, kind="stable")]
            grid = grid[(grid > 0) & (grid <= len(column.levels))][:_MOST_LEVELS]
            values = np.array(column.levels, dtype=object)[grid - 1]
        else:
            continue
        if len(grid) > 1:
            cells, answers = getattr(table, part).copy(), []
            sources = table.layout.number_sources + table.layout.category_sources
            others = table.without_terms(np.array(sources) == name)
            for value in grid:
                cells[:, slot] = value
                answers.append(answer(replace(others, **{part: cells})))
            yield Effect(name, values, np.array(answers))


def _grid(values: Floats) -> Floats:
    known = values[~np.isnan(values)]
    if len(distinct := np.unique(known)) <= _POINTS // 2:
        return distinct
    low, high = np.quantile(known, [_TAIL, 1 - _TAIL]).tolist()
    return np.unique(np.linspace(low, high, _POINTS))
