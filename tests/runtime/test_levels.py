"""What is familiar in a table of categories: small groups are, and junk codes are not."""

import numpy as np
import pandas as pd
import pytest

from dubito import Classifier, Config, Regressor

BRIEF = {"method": "plain", "config": Config(epochs=2), "random_state": 0}


def unfamiliar(model, X):
    return (model.assess(X)["decision"] == "unfamiliar").mean()


def branches(rng, codes):
    return pd.DataFrame({"a": rng.normal(size=len(codes)), "branch": [f"B{i}" for i in codes]})


@pytest.fixture(scope="module", params=[100, 500], ids=["short", "long"])
def by_branch(request):
    """A model of ten rows for each branch and one row of another, and ordinary rows."""
    rng, levels = np.random.default_rng(0), request.param
    X = branches(rng, [levels, *rng.permutation(np.arange(10 * levels) % levels)])
    model = Regressor(**BRIEF).fit(X, X["a"] + rng.normal(0, 0.3, len(X)))
    return model, branches(rng, rng.integers(levels, size=2_000))


def test_evenly_filled_levels_are_familiar(by_branch):
    model, X = by_branch
    assert model.false_alarm_ == 0.01
    assert unfamiliar(model, X) < 0.02
    assert not model.drift(X)["drifted"].any()


@pytest.mark.filterwarnings("ignore:The column 'branch' is empty or unknown")
def test_junk_codes_are_unfamiliar_and_have_drifted(by_branch):
    model, X = by_branch
    junk = X.assign(branch="X-" + X["branch"])
    assert unfamiliar(model, junk) > 0.95
    verdict = model.drift(junk).loc["branch"]
    assert verdict["drifted"]
    assert verdict["psi"] > 1


def test_a_column_that_falls_to_few_codes_has_drifted(by_branch):
    model, X = by_branch
    assert model.drift(X.assign(branch="B0")).loc["branch", "drifted"]


def test_a_new_code_is_ordinary_where_training_met_many():
    rng = np.random.default_rng(0)
    X, new = (branches(rng, rng.zipf(1.3, 2_000)) for _ in range(2))
    model = Regressor(**BRIEF).fit(X, X["a"] + rng.normal(0, 0.3, len(X)))
    assert unfamiliar(model, new[~new["branch"].isin(X["branch"])]) < 0.1
    assert not model.drift(new)["drifted"].any()


def test_a_small_group_that_is_unlike_the_rest_is_familiar():
    def drivers(rng, rows):
        """One in thirty is young, and only they are students, with cheap and varied cars."""
        is_young = rng.random(rows) < 1 / 30
        return pd.DataFrame(
            {
                "age": np.where(is_young, "young", rng.choice(["middle", "old"], rows)),
                "job": np.where(is_young, "student", rng.choice(["office", "shop"], rows)),
                "value": np.where(is_young, rng.normal(5, 3, rows), rng.normal(20, 2, rows)),
                "miles": rng.normal(size=rows),
            }
        )

    rng = np.random.default_rng(0)
    X, new = drivers(rng, 12_000), drivers(rng, 30_000)
    model = Classifier(**BRIEF).fit(X, X["miles"] + rng.normal(size=len(X)) > 0)
    young = new[new["age"] == "young"]
    assert unfamiliar(model, new) < 0.015
    assert unfamiliar(model, young) < 0.04
    assert unfamiliar(model, young.assign(miles=10 + young["miles"])) > 0.95


@pytest.mark.parametrize("levels", [333, 500])
def test_a_long_category_of_thin_levels_raises_no_more_alarms_than_asked(levels):
    rng = np.random.default_rng(0)
    X, new = (branches(rng, rng.integers(levels, size=rows)) for rows in (2_000, 5_000))
    model = Regressor(**BRIEF).fit(X, X["a"] + rng.normal(0, 0.3, len(X)))
    assert unfamiliar(model, new) < 0.015
    assert not model.drift(new[:1_000])["drifted"].any()
