"""Each column's signed part in a row's answer: Shapley values against the model's prototypes.

A coalition is a set of columns. Its value is the model's answer when those columns come from the
row and the others from a prototype (Lundberg and Lee, 2017), averaged over the prototypes. Narrow
tables get exact values. Wider ones get an average over fixed orders of the columns, each walked
forwards and backwards, which is exact up to interactions of pairs (Mitchell et al., 2022).
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import comb
from typing import Any

import numpy as np
import pandas as pd

from dubito.anonymity import SMALLEST_CLUSTER
from dubito.arrays import Bools, Floats, Ints
from dubito.data.encoded import EncodedTable
from dubito.data.table import cells_of
from dubito.data.targets import Labels
from dubito.data.terms import EMPTY, UNKNOWN
from dubito.data.text import TextColumn
from dubito.errors import InputError
from dubito.predictive.policy import class_number
from dubito.review import free_name, profile_of
from dubito.runtime.model import Model

BASE = "base"

_MOST_COLUMNS = 2000
_EVALUATIONS = 1024  # of the network for one row, unless one pair of orders needs more
_CELLS = 2_000_000  # of mixed rows at a time
_MOST_WORDS = 5


def explain(model: Model, X: Any, label: object = None) -> pd.DataFrame:
    """`base`, a part for each column, and then the words that weigh most in each text.

    A `label` of None is each row's own prediction.
    """
    if (schema := model.schema.table) is None:
        raise InputError(
            "explain divides an answer among the columns of a table, and this model is not for a "
            "table. To learn why a row was not accepted, use assess with reasons=True (--reasons)."
        )
    profile = profile_of(model, "explain").table
    if profile is None or not len(background := profile.background(schema)):
        raise InputError(
            f"explain needs prototypes, each an average of {SMALLEST_CLUSTER} distinct training "
            "rows, and this model learned from fewer. Fit it on more rows."
        )
    inputs, index = model.schema.read(X)
    table = cells_of(inputs, schema)

    def answer(rows: EncodedTable) -> Floats:
        return model.expectations(rows if schema is model.schema else rows.numbers)

    if label is None:
        outputs = answer(table).argmax(axis=1)
    elif isinstance(model.target, Labels):
        outputs = np.full(len(table), class_number(label, model.target.classes, "The label"))
    else:
        raise InputError(f"A regressor has no label to explain, such as {label!r}. Omit it.")
    base, parts = shapley_values(answer, table, background, outputs)
    unused = np.zeros(len(table))
    columns: dict[str, Any] = {BASE: base}
    for name in schema.names:
        columns[free_name(name, (BASE,), schema.names)] = parts.get(name, unused)
    for number, text in enumerate(schema.texts):
        name = free_name(f"{text.name}_words", schema.names, [*columns])
        rows = ((table.take(slice(i, i + 1)), output) for i, output in enumerate(outputs))
        columns[name] = [_top_words(answer, *row, number, text) for row in rows]
    return pd.DataFrame(columns, index=index)


def _top_words(
    answer: Callable[[EncodedTable], Floats],
    row: EncodedTable,
    output: int,
    number: int,
    column: TextColumn,
) -> str:
    """As in "great +0.21, stale -0.08": what the answer would lose without each known word."""
    bag, ids = row.text(number)
    words = ids[0, :: bag.kinds]
    known = np.unique(words[words > UNKNOWN])
    is_gone = np.repeat(words == np.r_[-1, known][:, None], bag.kinds, axis=1)  # [1 + word, slot]
    is_gone[:, bag.kinds + 1 :: bag.kinds] |= is_gone[:, : -bag.kinds : bag.kinds]  # its next pair
    without = row.take(np.zeros(len(is_gone), np.int64))
    without.text(number)[1][is_gone] = EMPTY
    answers = answer(without)[:, output]
    losses = answers[0] - answers[1:]
    order = np.argsort(-abs(losses), kind="stable")[:_MOST_WORDS]
    return ", ".join(f"{column.terms[0][known[i] - bag.ids.start]} {losses[i]:+.2g}" for i in order)


def shapley_values(
    answer: Callable[[EncodedTable], Floats],
    table: EncodedTable,
    background: EncodedTable,
    outputs: Ints,
) -> tuple[Floats, dict[str, Floats]]:
    """[row] the mean answer on the `background`, and the part of each of the user's columns.

    `answer` gives [row, output], and `outputs` [row] says which of those to explain.
    """
    layout = table.layout
    owners, names = pd.factorize(np.array(layout.number_sources + layout.category_sources, "O"))
    if len(names) > _MOST_COLUMNS:
        raise InputError(
            f"The model has {len(names):,} columns, and explain takes at most {_MOST_COLUMNS:,}. "
            "The report's permutation importance has no such limit."
        )
    on_background, parts = answer(background), np.zeros((len(table), len(names)))
    cells = sum(part.shape[1] for part in table.feeds().values())
    for prototype, (coalitions, weights) in enumerate(_games(len(names), len(background))):
        is_own = coalitions[:, owners]  # [coalition, encoded column]
        step = max(_CELLS // (len(is_own) * max(cells, on_background.shape[1])), 1)
        for start in range(0, len(table), step):
            rows = slice(start, start + step)
            mixed = _mixed(table.take(rows), background.take(np.array([prototype])), is_own)
            answers = answer(mixed)[np.arange(len(mixed)), outputs[rows].repeat(len(is_own))]
            # Less the empty coalition's, so that a large mean does not swamp small parts.
            gains = answers.reshape(-1, len(is_own)) - on_background[prototype, outputs[rows], None]
            parts[rows] += [row @ weights for row in gains]  # by row, so any batch rounds alike
    parts /= len(background)
    return on_background.mean(axis=0)[outputs], dict(zip(names.tolist(), parts.T, strict=True))


def _games(columns: int, prototypes: int) -> Iterator[tuple[Bools, Floats]]:
    """For each prototype, the coalitions to try and their weights, both [coalition, column].

    They are the same for every row and every call.
    """
    budget, rng = _EVALUATIONS // prototypes, np.random.default_rng(0)
    for _ in range(prototypes):
        if 2**columns <= budget:
            yield _every_coalition(columns)
        else:
            orders = [rng.permutation(columns) for _ in range(max(budget // (2 * columns), 1))]
            yield _along_orders([*orders, *(order[::-1] for order in orders)])


def _every_coalition(columns: int) -> tuple[Bools, Floats]:
    """Shapley's formula: a column that joins s others has the weight 1 / (d C(d - 1, s))."""
    coalitions = (np.arange(1, 2**columns)[:, None] >> np.arange(columns) & 1).astype(bool)
    sizes = coalitions.sum(axis=1, keepdims=True)
    joining = np.array([*(1 / (columns * comb(columns - 1, s)) for s in range(columns)), 0])
    return coalitions, np.where(coalitions, joining[sizes - 1], -joining[sizes])


def _along_orders(orders: list[Ints]) -> tuple[Bools, Floats]:
    """The columns join one by one, and each is credited with the change that it makes."""
    places = np.argsort(orders, axis=1)[:, None, :]  # [order, 1, column]
    steps = np.arange(places.shape[2])[:, None]  # [step, 1]
    weights = (places == steps).astype(float) - (places == steps + 1)
    return np.vstack(list(places <= steps)), np.vstack(list(weights)) / len(orders)


def _mixed(rows: EncodedTable, prototype: EncodedTable, is_own: Bools) -> EncodedTable:
    """[row * coalition] each row's own cells where `is_own`, and elsewhere the prototype's."""
    count, split = len(rows) * len(is_own), rows.numbers.shape[1]
    numbers = np.where(is_own[:, :split], rows.numbers[:, None], prototype.numbers)
    codes = np.where(is_own[:, split:], rows.codes[:, None], prototype.codes)
    mixed = EncodedTable(
        numbers.reshape(count, split), codes.reshape(count, codes.shape[2]), rows.layout
    )
    if rows.terms is None or rows.layout.terms is None:
        return mixed
    terms = np.where(is_own[:, rows.layout.terms.columns], rows.terms[:, None], EMPTY)
    return replace(mixed, terms=terms.reshape(count, -1))
