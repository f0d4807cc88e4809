import numpy as np
import pytest

from dubito.data.encoded import EncodedTable, TableLayout
from dubito.predictive.conformal import Design
from dubito.review.effects import each_column_shuffled, partial_dependence, permutation_importance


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
        return (truth(rows) - truth(table)) ** 2

    rises = permutation_importance(table, loss, Design.simple(2000), [rng.permutation(2000)])
    # Shuffling a term adds twice its variance to the squared error.
    assert list(rises) == ["x2", "x0", "kind"]
    assert [each.rise for each in rises.values()] == pytest.approx([18, 2, 0.5], rel=0.12)
    assert rises["x2"].standard_error == pytest.approx(18 * np.sqrt(2 / 2000), rel=0.2)


def test_a_column_whose_rise_is_noise_is_not_ranked():
    rng = np.random.default_rng(0)
    table = table_of(rng.normal(size=(2000, 30)), [f"x{i}" for i in range(30)])
    y = table.numbers[:, 0] + 3 * rng.normal(size=2000)

    def loss(rows):
        return (y - rows.numbers[:, 0] - 0.02 * rows.numbers[:, 1:].sum(axis=1)) ** 2

    assert list(
        permutation_importance(table, loss, Design.simple(2000), [rng.permutation(2000)])
    ) == ["x0"]


def test_the_parts_of_one_column_move_together():
    values = np.arange(100.0)
    table = table_of(np.column_stack([values] * 3), ["date", "date", "x"])
    first, second, other = each_column_shuffled(table, np.random.default_rng(0)).numbers.T
    assert (first == second).all()
    assert (first == other).mean() < 0.1
    assert sorted(other) == values.tolist()


def test_an_effect_is_the_mean_prediction_with_the_column_set(cost_model, visits):
    X, model = visits(100, seed=1)[0], cost_model._model
    table, names = model.schema.encode(X), ["dose", "ward"]
    found = [*partial_dependence(table, model.schema, names, lambda x: model.predict(x).mean())]
    assert [effect.is_curve for effect in found] == [True, False]
    for effect in found:
        expected = [model.predict(X.assign(**{effect.column: v})).mean() for v in effect.values]
        np.testing.assert_allclose(effect.answers, expected, rtol=1e-5)
