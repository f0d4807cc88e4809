"""Text, stated effects, subgroups and teachers in one model."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor

import dubito

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::dubito.DubitoWarning")]

WORDS = [
    *("car", "van", "parked", "street", "garage", "night", "city", "work", "daily", "weekend"),
    *("old", "new", "red", "blue", "small", "large", "family", "single", "north", "south"),
]


def policies(rows, seed):
    rng = np.random.default_rng(seed)
    is_sporty = rng.random(rows) < 0.3
    X = pd.DataFrame(
        {
            "note": [" ".join([*rng.choice(WORDS, 6), *["racing"] * int(x)]) for x in is_sporty],
            "age": rng.uniform(18, 80, rows),
            "years": rng.uniform(0.1, 1, rows),
            "sex": rng.choice(["f", "m"], rows),
            "region": rng.choice(["a", "b", "c"], rows),
            "model_year": rng.integers(2010, 2020, rows),
        }
    )
    rate = np.exp(2 - 0.03 * (X["age"] - 18) + 0.5 * (X["region"] == "b"))
    return X, rng.poisson(rate * X["years"] * (1 + 2 * is_sporty))


class Watched(HistGradientBoostingRegressor):
    def fit(self, X, y, sample_weight=None):
        assert [*X] == ["note 0", "age", "region", "model_year"]
        assert X["age"].between(17.9, 80.1).all()
        return super().fit(X, y, sample_weight)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = dubito.Regressor(
        effort="quick",
        monotone={"age": -1},
        column_types={"sex": "ignore", "note": "text"},
        always_familiar=["model_year"],
        teachers=[Watched(loss="poisson", max_iter=30, max_leaf_nodes=4)],
        random_state=0,
        n_jobs=1,
    ).fit(*policies(1500, 0), exposure="years", subgroups=["sex", "region"])
    assert not any("refused" in note for note in model._model.record.notes)
    model.save(path := tmp_path_factory.mktemp("together") / "model.dubito")
    return dubito.load(path)


def test_each_promise_holds_beside_the_others(model):
    X, y = policies(3000, 1)
    mean = model.predict(X)
    assert mean.sum() == pytest.approx(y.sum(), rel=0.1)
    np.testing.assert_allclose(model.predict(X.assign(years=X["years"] / 2)), mean / 2, rtol=1e-4)
    assert (model.predict(X.assign(age=X["age"] + 7)) <= mean).all()
    is_sporty = X["note"].str.contains("racing")
    assert mean[is_sporty].mean() > 2 * mean[~is_sporty].mean()
    assert model.evaluate(X, y)["coverage"].min() > 0.86
    later = X.assign(model_year=2031)
    assert (model.assess(later)["decision"] == "unfamiliar").mean() < 0.05
    assert not model.drift(later)["drifted"].any()


def test_both_exports_give_the_same_answers(model, tmp_path):
    X, _ = policies(30, 2)
    expected = model.assess(X)
    model.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    feeds = {
        port.name: X[port.name].to_numpy(object if "string" in port.type else float)
        for port in session.get_inputs()
    }
    names = ["prediction", "lower", "upper", "novelty"]
    np.testing.assert_allclose(np.transpose(session.run(names, feeds)), expected[names], atol=1e-3)
    compiled = pd.DataFrame(map(model.compiled(), X.to_dict("records")))
    np.testing.assert_allclose(compiled[names], expected[names], atol=1e-3)
