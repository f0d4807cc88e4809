import numpy as np
import pytest

from dubito.data.encoded import EncodedTable, TableLayout
from dubito.report.importance import each_column_shuffled, permutation_importance


def table_of(numbers, names):
    codes = np.arange(len(numbers))[:, None] % 2
    return EncodedTable(numbers, codes, TableLayout(tuple(names), ("kind",), (2,)))


@pytest.mark.parametrize("width", [3, 400])
def test_the_rises_are_those_of_theory(width):
    rng = np.random.default_rng(0)
    table = table_of(rng.normal(size=(2000, width)), [f"x{i}" for i in range(width)])

    def truth(rows):
        return 3 * rows.numbers[:, 2] + rows.numbers[:, 0] + rows.codes[:, 0]

    def loss(rows):
        return np.mean((truth(rows) - truth(table)) ** 2)

    rises = permutation_importance(table, loss, [rng.permutation(2000)])
    # Shuffling a term adds twice its variance to the squared error.
    assert list(rises)[:3] == ["x2", "x0", "kind"]
    assert list(rises.values())[:4] == pytest.approx([18, 2, 0.5, 0], rel=0.12)


def test_the_parts_of_one_column_move_together():
    values = np.arange(100.0)
    table = table_of(np.column_stack([values] * 3), ["date", "date", "x"])
    first, second, other = each_column_shuffled(table, np.random.default_rng(0)).numbers.T
    assert (first == second).all()
    assert (first == other).mean() < 0.1
    assert sorted(other) == values.tolist()
