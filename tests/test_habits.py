"""What users of scikit-learn and pandas expect to work."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import dubito
from dubito.data.training import TrainingSet

FAST = {"method": "plain", "config": dubito.Config(epochs=2), "random_state": 0}


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "size": rng.normal(size=300),
            "rooms": rng.integers(5, size=300),
            "city": rng.choice([*"abcdef"], 300),
            "sold": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(99, size=300), "D"),
        },
        index=np.arange(300) + 1000,
    )
    return X, X["size"] + (X["city"] == "a")


def test_one_row_may_be_a_dict_or_a_series(table):
    X, y = table
    model = dubito.Regressor(**FAST).fit(X, y)
    expected = model.assess(X[5:6], reasons=True)
    pd.testing.assert_frame_equal(model.assess(X.iloc[5], reasons=True), expected)
    assert model.predict(X.iloc[5].to_dict()) == expected["prediction"].item()
    assert model.explain(X.iloc[5].to_dict()).sum(axis=1).item() == pytest.approx(
        expected["prediction"].item()
    )
    np.testing.assert_array_equal(model.predict(X[:3].to_dict("list")), model.predict(X[:3]))
    with pytest.raises(dubito.InputError, match="lacks the columns"):
        model.predict({"size": 1.0})


def test_a_sparse_encoder_can_come_first(table):
    X, y = table[0][["city", "rooms"]], table[1]
    fits = [
        make_pipeline(OneHotEncoder(sparse_output=is_sparse), dubito.Regressor(**FAST)).fit(X, y)
        for is_sparse in (True, False)
    ]
    np.testing.assert_array_equal(fits[0].predict(X), fits[1].predict(X))
    with pytest.raises(dubito.InputError, match="the limit is 50,000,000"):
        dubito.Regressor(**FAST).fit(sparse.eye(10_000, format="csr"), np.arange(10_000))


def test_routed_groups_reach_the_fit_unasked(table, monkeypatch):
    prepare, seen = TrainingSet.prepare, []

    def spy(*arguments, **options):
        seen.append(len(set(options["groups"])))
        return prepare(*arguments, **options)

    monkeypatch.setattr(TrainingSet, "prepare", spy)
    search = GridSearchCV(dubito.Regressor(**FAST), {}, cv=GroupKFold(2), error_score="raise")
    with sklearn.config_context(enable_metadata_routing=True):
        search.fit(*table, groups=np.arange(300) % 60)
    assert seen == [30, 30, 60]
