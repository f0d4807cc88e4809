"""Subgroups, grades, familiar columns and added rows: from the fit to both exports."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

import dubito
from dubito.cli import main

GRADES = ["none", "mild", "severe", "fatal"]
FAST = {
    "method": "plain",
    "config": dubito.Config(epochs=12, learning_rate=0.02),
    "random_state": 0,
}
TOLD = {"column_types": {"region": "ignore"}, "always_familiar": ["year", "plan"]}
LEVELS = ["region=east", "region=north", "region=south", "band=1", "band=2", "band=(missing)"]
KINDS = ("gaussian", "histogram", "grades")

pytestmark = pytest.mark.filterwarnings("ignore:Some rows have a value")


def draw(rows, seed):
    """The north is noisier, which no input shows, and its sizes are far more spread."""
    rng = np.random.default_rng(seed)
    region = rng.choice(["north", "south", "east"], rows, p=[0.2, 0.4, 0.4])
    is_north = region == "north"
    X = pd.DataFrame(
        {
            "region": region,
            "x": rng.normal(size=rows),
            "size": rng.normal(size=rows) * np.where(is_north, 1.5, 1),
            "band": rng.choice([1, 2, np.nan], rows),
            "year": rng.integers(2018, 2023, rows),
            "plan": rng.choice(["a", "b"], rows),
        }
    )
    y = X["x"] + 0.2 * (X["year"] - 2020) + rng.normal(size=rows) * np.where(is_north, 1.2, 0.4)
    # The second grade is rare, so that it would leave holes.
    grades = pd.cut(y, [-np.inf, -0.1, 0.05, 1.3, np.inf], labels=GRADES)
    return X, {"gaussian": y, "histogram": (8 * y).clip(0).round(), "grades": grades}


@pytest.fixture(scope="module")
def models():
    X, targets = draw(2000, seed=0)
    X.loc[:7, "region"] = "isles"
    fresh, fresh_targets = draw(3000, seed=1)
    fitted = {}
    for name, y in targets.items():
        kind = dubito.Classifier if name == "grades" else dubito.Regressor
        with pytest.warns(dubito.DubitoWarning, match=r"in a subgroup.*: 'region=isles'\."):
            fitted[name] = kind(**FAST, **TOLD, false_alarm=0.05).fit(
                X, y, subgroups=["region", "band"], calibration=(fresh, fresh_targets[name])
            )
    return fitted


@pytest.fixture(scope="module")
def new():
    return draw(8000, seed=2)


@pytest.fixture(scope="module")
def odd(new):
    """Rows with a small, a new and a missing level, and with new values where they are expected."""
    X = new[0][:300].astype({"year": float})
    X.loc[:29, "region"] = ["isles", "abroad", None] * 10
    X.loc[30:39, "band"] = 7
    X.loc[40:59, "year"], X.loc[40:59, "plan"] = [2023, np.nan] * 10, ["c", None] * 10
    X.loc[60:69, "x"] = 40
    return X


@pytest.mark.parametrize("kind", KINDS)
def test_coverage_and_false_alarms_hold_in_each_level(models, new, kind):
    X, y = new[0], new[1][kind]
    scores, answers = models[kind].evaluate(X, y), models[kind].assess(X)
    assert scores.index.tolist() == ["all", *LEVELS]
    assert scores["coverage"].min() > 0.875
    assert kind != "gaussian" or scores["coverage"].max() < 0.925
    assert scores["unfamiliar"].max() < 0.07
    north = X["region"] == "north"
    if kind == "grades":
        is_covered = [*map(tuple.__contains__, answers["prediction_set"][north], y[north])]
    else:
        is_covered = y[north].between(answers["lower"][north], answers["upper"][north])
        np.testing.assert_array_equal(models[kind].predict_interval(X), answers[["lower", "upper"]])
    assert scores.loc["region=north", "coverage"] == pytest.approx(np.mean(is_covered))


def test_without_subgroups_the_north_fares_worse_and_the_network_is_the_same(new):
    X, targets = draw(1500, seed=0)
    without, within = (
        dubito.Regressor(**FAST, **TOLD, false_alarm=0.05).fit(X, targets["gaussian"], subgroups=s)
        for s in (None, "region")
    )
    scores = without.evaluate(new[0], new[1]["gaussian"], by="region").loc["region=north"]
    assert scores["coverage"] < 0.7
    assert scores["unfamiliar"] > 0.08
    inputs = new[0].drop(columns="region")
    np.testing.assert_array_equal(without.predict(inputs), within.predict(inputs))
    with pytest.raises(dubito.InputError, match=r"lacks the column 'region'.*subgroups"):
        within.assess(inputs)
    np.testing.assert_array_equal(*map(within.predict_interval, (X.to_numpy(), X)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_small_new_or_missing_level_takes_the_safe_side(models, new, odd, kind):
    with pytest.warns(dubito.DubitoWarning) as caught:
        answers = models[kind].assess(odd[:40])
    said = " ".join(str(each.message) for each in caught)
    assert "'region=isles'" in said
    assert "did not keep in 'region', 'band'" in said
    if kind == "grades":
        assert {*answers["prediction_set"]} == {(*GRADES,)}
    else:
        hardest = models[kind].assess(new[0][:30].assign(region="north"))
        assert (answers["upper"][:30] > hardest["upper"]).all()
        assert np.isfinite(answers[["lower", "upper"]]).all(axis=None)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_quantiles_never_cross(models, odd, kind):
    quantiles = models[kind].predict_quantiles(odd, [0.02, 0.3, 0.49, 0.5, 0.51, 0.7, 0.98])
    assert (np.diff(quantiles) >= 0).all()


def test_acceptance_knows_of_the_wider_subgroup(models, new):
    model = models["gaussian"]
    accepted = (model.assess(new[0], max_width=2.5)["decision"] == "accept").mean()
    stated = float(model.acceptance(max_width=2.5).split("%")[0].split()[-1]) / 100
    assert 0.7 < accepted < 0.85
    assert stated == pytest.approx(accepted, abs=0.03)


@pytest.mark.parametrize("per_class", [False, True])
def test_sets_of_grades_have_no_holes(models, new, per_class):
    sets = {*models["grades"].assess(new[0], per_class=per_class)["prediction_set"]}
    assert sets <= {(*GRADES[low:high],) for high in range(5) for low in range(high)}
    assert ("none", "mild", "severe") in sets


def test_a_mistake_in_grades_costs_its_distance(models, new):
    model, X, y = models["grades"], new[0], new[1]["grades"]
    p = pd.DataFrame(model.predict_proba(X), columns=model.classes_)[GRADES].to_numpy()
    medians, answers = (p.cumsum(axis=1) < 0.5).sum(axis=1), model.assess(X)
    assert model.predict(X).tolist() == answers["prediction"].tolist()
    assert answers["prediction"].tolist() == [GRADES[i] for i in medians]
    expected = (p * abs(np.arange(4) - medians[:, None])).sum(axis=1)
    np.testing.assert_allclose(answers["expected_cost"], expected)
    scores = model.evaluate(X, y).loc["all"]
    assert scores["cost"] == pytest.approx(abs(y.cat.codes - medians).mean())
    assert scores["accuracy"] == pytest.approx(model.score(X, y))
    doubled = model.assess(X, costs=dict.fromkeys(GRADES, 2))
    np.testing.assert_allclose(doubled["expected_cost"], 2 * expected)
    assert 0 < model.evaluate(X, y, max_error=0.15).loc["all", "accepted_error"] < 0.15


@pytest.mark.parametrize("kind", KINDS)
def test_new_values_in_a_familiar_column_raise_no_alarm(models, new, kind):
    model, X = models[kind], new[0][:1000]
    usual = model.assess(X.assign(year=2022), reasons=True)
    wild = model.assess(X.assign(year=20230), reasons=True)
    pd.testing.assert_frame_equal(wild, usual)
    later = X.assign(year=2023, plan="c")
    answers = model.assess(later, reasons=True)
    assert answers["novelty"].tolist() == usual["novelty"].tolist()
    assert not answers["reason"].str.contains("year|plan").any()
    assert not model.drift(later)["drifted"].any()
    assert model.drift(later.assign(x=X["x"] + 1))["drifted"][["x", "prediction"]].all()


@pytest.mark.parametrize("kind", KINDS)
def test_the_file_and_both_exports_give_the_same_answers(models, odd, kind, served, tmp_path):
    model, options = models[kind], {"per_class": True} if kind == "grades" else {"coverage": 0.8}
    model.save(tmp_path / "model.dubito")
    loaded, expected = dubito.load(tmp_path / "model.dubito"), model.assess(odd, **options)
    assert loaded.always_familiar == ("year", "plan")
    for copy in (loaded, pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(copy.assess(odd, **options), expected)
    found = served(loaded, **options)(odd)
    if kind == "grades":
        found["prediction_set"] = [
            (*sorted(model.classes_[mask], key=GRADES.index),) for mask in found["prediction_set"]
        ]
    in_onnx = pd.DataFrame({name: found[name] for name in expected if name != "novelty_columns"})
    in_c = pd.DataFrame([*map(loaded.compiled(**options), odd.to_dict("records"))])
    for answers in (in_onnx, in_c):
        pd.testing.assert_frame_equal(answers, expected[answers.columns], atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_added_rows_give_a_small_level_its_own_threshold(models, new, kind):
    model, (X, targets) = pickle.loads(pickle.dumps(models[kind])), draw(400, seed=3)
    X["region"], y = X["region"].replace("south", "isles"), targets[kind]
    before, isles = model.assess(new[0]), new[0][new[0]["region"] == "south"].assign(region="isles")
    model.calibrate(X, y, add=True)
    assert "3,400 held-out rows" in model.acceptance()
    scores = model.evaluate(
        pd.concat([new[0], isles]), new[1][kind].iloc[np.r_[:8000, isles.index]]
    )
    assert scores["coverage"].between(0.86, 0.995 if kind == "histogram" else 0.97).all()  # a spike
    assert model.assess(new[0])["prediction"].equals(before["prediction"])
    for rows, fault in ((X, "already"), (X[:19], "At least 20"), (X.assign(x=90), "cannot join")):
        with pytest.raises(dubito.InputError, match=fault):
            model.calibrate(rows, y[: len(rows)], add=True)


@pytest.mark.parametrize(
    ("parameters", "subgroups", "fault"),
    [
        ({}, ["regoin"], "no column 'regoin'. Did you mean 'region'"),
        ({}, ["x"], "2 to 253 values, and 'x' is not one"),
        ({}, ["north", "south"] * 150, "names of columns"),
        ({"always_familiar": "yaer"}, None, "no column 'yaer'"),
        ({"always_familiar": [1.5]}, None, "names of columns"),
    ],
)
def test_bad_columns_are_refused(parameters, subgroups, fault):
    X, targets = draw(300, seed=0)
    with pytest.raises(dubito.InputError, match=fault):
        dubito.Regressor(**FAST, **parameters).fit(X, targets["gaussian"], subgroups=subgroups)


def test_images_have_no_subgroups():
    images = np.random.default_rng(0).integers(255, size=(20, 8, 8), dtype=np.uint8)
    with pytest.raises(dubito.InputError, match="subgroups is for a table"):
        dubito.Classifier(**FAST).fit(images, [0, 1] * 10, subgroups="site")


def test_the_commands_do_the_same(tmp_path, monkeypatch, capsys):
    def run(words):
        status = main(words.split())
        return status, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("old", "new")):
        X, targets = draw(600, seed)
        X.assign(grade=targets["grades"]).to_csv(f"{name}.csv", index=False)
    fit = "fit old.csv --target grade -o m.dubito --method plain --effort quick --seed 0"
    fit += " --ignore region --subgroups region --always-familiar year --order none,mild,severe"
    status, _, said = run(fit)
    assert (status, "'fatal' has no place in the order" in said) == (2, True)
    assert run(f"{fit},fatal")[0] == 0
    assert run("calibrate m.dubito new.csv -o m.dubito --add")[0] == 0
    facts = json.loads(run("show m.dubito --json")[1])
    assert (facts["order"], facts["always_familiar"]) == (GRADES, ["year"])
    assert facts["subgroups"] == {"region": ["east", "north", "south"]}
    assert facts["held_out_rows"] > 600
    printed = json.loads(run("evaluate m.dubito new.csv --json")[1])
    scores = dubito.load("m.dubito").evaluate(X, targets["grades"])
    assert scores.loc["region=north"].to_dict() == pytest.approx(
        printed.pop("by")["region"]["north"]
    )
    assert scores.loc["all", [*printed]].to_dict() == pytest.approx(printed)
