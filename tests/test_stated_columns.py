"""Columns that a fit is told about, where two such statements meet."""

import numpy as np
import pandas as pd
import pytest

import dubito

pytestmark = pytest.mark.filterwarnings("ignore::dubito.DubitoWarning")


def regressor(**parameters):
    config = dubito.Config(epochs=10)
    return dubito.Regressor(method="plain", config=config, random_state=0, **parameters)


def test_rarer_levels_of_a_familiar_category_do_not_drift_the_prediction():
    rng = np.random.default_rng(0)
    shops = rng.permutation(np.repeat(np.arange(300), np.where(np.arange(300) < 253, 7, 6)))
    X = pd.DataFrame({"shop": [f"s{i}" for i in shops], "x": rng.normal(size=len(shops))})
    y = X["x"] + 5 * (shops >= 253) * (-1) ** shops
    model = regressor(always_familiar=["shop"]).fit(X, y)
    even, odd = (X.head(300).assign(shop=shop) for shop in ("s260", "s261"))
    assert model.predict(even).mean() > model.predict(odd).mean()
    pd.testing.assert_frame_equal(model.drift(even).iloc[1:], model.drift(odd).iloc[1:])


def test_an_exposure_of_few_values_can_name_subgroups():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"years": rng.choice([0.25, 1], 400), "x": rng.normal(size=400)})
    y = rng.poisson(3 * X["years"])
    model = regressor().fit(X, y, exposure="years", subgroups=["years"])
    rows = model.evaluate(X, y)["rows"]
    assert rows.to_dict() == {"all": 400} | {
        f"years={k:g}": n for k, n in X["years"].value_counts().items()
    }


def test_of_two_ordered_labels_a_direction_is_that_of_the_higher(tmp_path):
    X = pd.DataFrame({"x": np.linspace(-2, 2, 300)})
    y = pd.cut(X["x"], 2, labels=["low", "high"])  # sorted, low would come second
    settings = {"method": "plain", "config": dubito.Config(epochs=60), "random_state": 0}
    model = dubito.Classifier(monotone={"x": +1}, **settings).fit(X, y)
    assert model.score(X, y) > 0.9
    model.save(path := tmp_path / "model.dubito")
    assert dubito.load(path).fit(X, y).score(X, y) > 0.9
