from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from dubito.data.encoded import EncodedTable, TableLayout
from dubito.errors import InputError
from dubito.predictive.profile import prototypes
from dubito.review.shapley import explain, shapley_values
from dubito.runtime.file import load_model, save_model


def table_of(numbers):
    names = tuple(f"x{i}" for i in range(numbers.shape[1]))
    return EncodedTable(numbers, np.empty((len(numbers), 0), int), TableLayout(names, (), ()))


def by_definition(answer, row, background):
    """Each column's mean gain over every order in which the columns can join."""
    parts, orders = np.zeros(len(row)), list(permutations(range(len(row))))
    for order in orders:
        mixed = background.copy()
        for column in order:
            before = answer(mixed).mean()
            mixed[:, column] = row[column]
            parts[column] += answer(mixed).mean() - before
    return parts / len(orders)


def test_a_small_table_gets_the_exact_values(classifier, people):
    X = people(3, seed=2)[0]
    table, background = (
        classifier.schema.encode(X),
        classifier.profile.table.background(classifier.schema),
    )

    def answer(cells):
        rows = replace(table, numbers=cells[:, :3].astype("f4"), codes=cells[:, 3:].astype(int))
        return classifier.probabilities(rows)[:, 1]

    rows, others = (np.hstack([part.numbers, part.codes]) for part in (table, background))
    parts = explain(classifier, X, "yes")
    assert list(parts) == ["base", *X.columns]
    np.testing.assert_allclose(parts["base"], answer(others).mean())
    expected = [by_definition(answer, row, others) for row in rows]
    np.testing.assert_allclose(parts[X.columns], expected, atol=1e-9)


@pytest.mark.parametrize(("third", "tolerance"), [(0, 1e-9), (1, 0.15)])
def test_a_wide_table_is_exact_for_pairs_and_near_for_more(third, tolerance):
    rng = np.random.default_rng(0)
    rows, background = rng.normal(size=(20, 20)), rng.normal(size=(16, 20))

    def answer(x):
        return 2 * x[:, 0] + x[:, 0] * x[:, 1] + third * np.tanh(x[:, 1] + x[:, 2] + x[:, 3])

    _, parts = shapley_values(
        lambda t: answer(t.numbers)[:, None],
        table_of(rows),
        table_of(background),
        np.zeros(20, int),
    )
    found = np.column_stack(list(parts.values()))
    expected = [by_definition(answer, row, background[:, :4]) for row in rows[:, :4]]
    np.testing.assert_allclose(found[:, :4], expected, atol=tolerance)
    np.testing.assert_allclose(found[:, 4:], 0, atol=1e-12)


def test_parts_sum_to_the_answer_in_any_batch_and_after_a_reload(model, people, tmp_path):
    X = people(9, seed=2)[0].set_axis(list("abcdefghi"))
    X.loc["c", ["age", "city"]] = np.nan, "Oslo"
    parts, answers = explain(model, X), model.assess(X)
    np.testing.assert_allclose(parts.sum(axis=1), answers.get("confidence", answers["prediction"]))
    save_model(model, tmp_path / "model")
    alone = explain(load_model(tmp_path / "model"), X[2:3])
    pd.testing.assert_frame_equal(alone, parts[2:3], rtol=1e-9)  # a batch may round otherwise
    assert explain(model, X[:0]).shape == (0, 5)


def test_a_date_is_one_part_and_a_column_may_be_called_base(fit, people):
    X, _, y = people(300, seed=0)
    X = X.rename(columns={"age": "base"}).assign(day=pd.date_range("2024", periods=300), same=1)
    parts = explain(fit(X, y), X[:2])
    assert list(parts) == ["base", "height", "weight", "input_base", "city", "day", "same"]
    assert not parts["same"].any()


def test_prototypes_keep_the_shares_and_the_means_and_are_no_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(800, 1)) + 0.3 * rng.normal(size=(800, 3))
    x[:200, 2] = np.nan
    codes = rng.permutation(np.repeat([1, 2, 3], [500, 250, 50]))[:, None]
    table = EncodedTable(x.astype("f4"), codes, TableLayout(("a", "b", "c"), ("d",), (4,)))
    found = prototypes(table)
    np.testing.assert_allclose(np.nanmean(found.numbers, 0), np.nanmean(x, 0), atol=0.01)
    np.testing.assert_allclose(np.nanstd(found.numbers, 0), np.nanstd(x, 0), rtol=0.05)
    assert np.corrcoef(found.numbers[:, :2].T)[0, 1] > 0.85
    assert np.isnan(found.numbers[:, 2]).mean() == 0.25
    assert np.bincount(found.codes[:, 0]).tolist() == [0, 10, 5, 1]
    assert not np.isin(found.numbers, table.numbers).any()
    assert [len(prototypes(table.take(slice(n)))) for n in (9, 10, 39, 159, 160)] == [
        0,
        1,
        2,
        8,
        16,
    ]


def test_what_cannot_be_explained_is_refused(classifier, regressor, people):
    X = people(2, seed=2)[0]
    with pytest.raises(InputError, match="'maybe' is not a class"):
        explain(classifier, X, "maybe")
    with pytest.raises(InputError, match="no label to explain"):
        explain(regressor, X, "yes")
    with pytest.raises(InputError, match=r"format 1.*prototypes"):
        explain(replace(classifier, profile=None), X)
