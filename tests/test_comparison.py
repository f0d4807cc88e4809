import json

import numpy as np
import pandas as pd
import pytest

import dubito
from dubito import comparison
from dubito.cli import main

BRIEF = {"config": dubito.Config(epochs=10), "random_state": 0}


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=400), "row": rng.permutation(400) / 7})
    return X, 2 * X["x"] + 0.5 * rng.normal(size=400)


@pytest.fixture
def fits(monkeypatch):
    """Each fitted estimator, with the rows that it was given."""
    seen, fit = [], dubito.Regressor.fit

    def keeping(estimator, X, y, **more):
        fit(estimator, X, y, **more)
        seen.append((estimator._fitted(), X.index))
        return estimator

    monkeypatch.setattr(comparison.Regressor, "fit", keeping)
    return seen


def test_the_scores_are_of_rows_that_no_method_saw(table, fits):
    X, y = table
    y[:5] = np.nan
    scores = dubito.compare(X, y, ["plain", "bayes"], **BRIEF)
    (plain, rows), (bayes, same) = fits
    assert rows.equals(same)
    test = y.dropna().index.difference(rows)
    assert len(test) == pytest.approx(100, abs=2)
    nlls = [-model.log_likelihood(X.loc[test], y[test]) for model in (plain, bayes)]
    np.testing.assert_allclose(scores["nll"][["plain", "bayes"]], np.mean(nlls, axis=1))
    gaps = nlls[0] - nlls[1]
    np.testing.assert_allclose(scores["nll_gap"], [0, abs(gaps.mean())])
    np.testing.assert_allclose(scores["nll_gap_error"], [0, gaps.std() / len(gaps) ** 0.5])


@pytest.mark.parametrize("random_state", [None, np.random.RandomState(0)])
def test_all_the_methods_get_one_seed(table, fits, random_state):
    config = dubito.Config(epochs=1)
    dubito.compare(*table, ["plain", "bayes"], config=config, random_state=random_state)
    assert fits[0][0].record.seed == fits[1][0].record.seed


def test_groups_stay_whole_and_the_latest_rows_are_held_out(table, fits):
    groups = np.arange(400) % 20
    dubito.compare(*table, "plain", groups=groups, **BRIEF)
    assert len(set(groups[fits[0][1]])) == 15
    dubito.compare(*table, "plain", time="row", **BRIEF)
    assert table[0]["row"][fits[1][1]].max() == 299 / 7


def test_the_other_arguments_of_fit_reach_each_fit(table, fits):
    X, rng = table[0][["x"]], np.random.default_rng(1)
    X = X.assign(years=rng.uniform(0.5, 2, 400), region=rng.choice(["north", "south"], 400))
    claims = rng.poisson(X["years"] / 2)  # so few values that they look like labels
    dubito.compare(X, claims, "plain", exposure="years", subgroups="region", **BRIEF)
    ((model, _),) = fits
    assert ("years", "exposure") in [column[:2] for column in model.schema.describe()]
    assert model.counting.subgroups.names == ("region",)


@pytest.mark.slow
def test_images_are_compared_too():
    images = np.random.default_rng(0).integers(256, size=(80, 8, 8), dtype=np.uint8)
    settings = dubito.Config(epochs=1, widths=[0.25])
    assert "accuracy" in dubito.compare(images, np.arange(80) % 2, ["plain"], config=settings)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"methods": ["plain", "forest"]}, "one of auto"),
        ({"methods": []}, "is empty"),
        ({"task": "ranking"}, "task must be"),
        ({"random_state": -1}, "The seed"),
        ({"checkpoint_dir": "somewhere"}, "for one fit"),
    ],
)
def test_bad_options_are_refused_before_any_fit(table, fits, options, words):
    with pytest.raises(dubito.InputError, match=words):
        dubito.compare(*table, **options)
    assert not fits


@pytest.mark.slow
def test_the_command(table, tmp_path, capfd):
    table[0].assign(high=table[1] > 0).to_csv(tmp_path / "rows.csv", index=False)
    flags = ["--target", "high", "--methods", "plain,laplace", "--effort", "quick", "--json"]
    assert main(["compare", str(tmp_path / "rows.csv"), *flags]) == 0
    scores = json.loads(capfd.readouterr().out)
    assert scores.keys() == {"plain", "laplace"}
    assert scores["plain"]["accuracy"] > 0.8
