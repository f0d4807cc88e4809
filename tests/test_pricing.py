"""Monotone columns and an exposure, as a user meets them."""

import numpy as np
import pandas as pd
import pytest
import torch

import dubito
from dubito import Classifier, Config, InputError, Regressor
from dubito.cli import main
from dubito.data.targets import Quantity
from dubito.data.training import TrainingSet
from dubito.review.evidence import Evidence
from dubito.review.plots import lift
from dubito_bench.suites.pricing import routes, sweeps

MONOTONE = {"value": 1, "age": -1}
BRIEF = {"method": "plain", "config": Config(epochs=1), "random_state": 0, "n_jobs": 1}


def policies(rows, seed):
    """The inputs, their true rate, and a target of each kind."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(rows, 3)), columns=["value", "age", "other"])
    X = X.assign(region=rng.choice([*"abc"], rows), exposure=np.exp(rng.uniform(-4, 2, rows)))
    rate = np.exp(0.5 * X["value"] - 0.5 * np.tanh(X["age"]) + 0.4 * (X["region"] == "a"))
    counts = rng.poisson(rate * X["exposure"])
    targets = {
        "counts": counts,
        "amounts": rng.gamma(2 * counts, 500).round(),
        "sizes": rng.gamma(2 * X["exposure"] + 1, rate),
        "skewed": rate * rng.lognormal(0, 0.05, rows),
        "labels": np.where(rng.logistic(size=rows) < np.log(rate), "yes", "no"),
    }
    X.loc[::20, "age"] = np.nan
    return X, rate, targets


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    (X, _, y), path = policies(2000, 0), tmp_path_factory.mktemp("pricing") / "model.dubito"
    model = Regressor(**BRIEF | {"config": Config(epochs=12)}, monotone=MONOTONE)
    model.fit(X, y["counts"], exposure="exposure").save(path)
    return dubito.load(path)


def assert_monotone(answer, X, monotone=MONOTONE):
    for name, direction in monotone.items():
        answers = answer(sweeps(X, name, 60, np.random.default_rng(0))).reshape(60, -1)
        assert (direction * np.diff(answers) >= -1e-12 * np.abs(answers[:, 1:])).all()
        assert np.median(direction * (answers[:, -1] - answers[:, 0])) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "target", "exposure"),
    [
        ("auto", "amounts", "exposure"),
        ("nas", "labels", None),
        ("dun", "counts", None),
        ("ensemble", "labels", None),
        ("dropout", "skewed", None),
        ("bayes", "amounts", None),
        ("laplace", "sizes", "exposure"),
        ("mimo", "counts", "exposure"),
    ],
)
def test_every_method_keeps_a_direction_that_the_rows_go_against(method, target, exposure):
    (X, _, y), against = policies(300, 0), {"value": -1, "age": -1}
    kind = Classifier if target == "labels" else Regressor
    model = kind(**BRIEF | {"method": method}, monotone=against)
    model.fit(X, y[target], exposure=exposure)
    if target == "labels":
        assert_monotone(lambda rows: model.predict_proba(rows)[:, 1], X, against)
        return
    assert_monotone(model.predict, X, against)
    if exposure:
        doubled = model.predict(X.assign(exposure=2 * X["exposure"]))
        assert doubled == pytest.approx(2 * model.predict(X), rel=1e-12)
        deviance = {"counts": "poisson", "amounts": "tweedie", "sizes": "gamma"}[target]
        assert f"{deviance}_deviance" in model.held_out_scores_


def test_the_rate_is_learnt_and_the_interval_suits_each_exposure(model):
    X, rate, y = policies(5000, 1)
    answers = model.assess(X)
    assert np.abs(np.log(answers["prediction"] / X["exposure"] / rate)).mean() < 0.15
    is_covered = (answers["lower"] <= y["counts"]) & (y["counts"] <= answers["upper"])
    assert is_covered.groupby(pd.qcut(X["exposure"], 5), observed=True).mean().min() > 0.87
    assert (answers["upper"][X["exposure"] < 0.02] == 0).mean() > 0.9
    assert model.monotone == MONOTONE
    assert model.explain(X[:2]).sum(axis=1).to_numpy() == pytest.approx(model.predict(X[:2]))


@pytest.mark.parametrize("factor", [1e-9, 0.37, 1e4])
def test_an_exposure_changes_neither_the_rate_nor_novelty_nor_drift(model, factor):
    X = policies(400, 1)[0]
    X.loc[:9, "other"] *= 5  # these rows fall back
    other = X.assign(exposure=factor * X["exposure"])
    before, after = model.assess(X), model.assess(other)
    assert (after["prediction"] / before["prediction"]).to_numpy() == pytest.approx(factor, 2e-7)
    assert after["novelty_score"].equals(before["novelty_score"])
    pd.testing.assert_frame_equal(model.drift(other), model.drift(X))


def test_calibrating_follows_the_rate_only_if_it_has_moved(model):
    X, rate, y = policies(2000, 2)
    before, tripled = model.predict(X), np.random.default_rng(0).poisson(3 * rate * X["exposure"])
    moved = Regressor()._adopt(model._model).calibrate(X, tripled)
    assert moved.predict(X).sum() == pytest.approx(tripled.sum(), rel=0.01)
    assert_monotone(moved.predict, X)
    same = (
        Regressor()
        ._adopt(model._model)
        .calibrate(X, y["counts"] * before.sum() / y["counts"].sum())
    )
    assert same.predict(X) == pytest.approx(before)


@pytest.mark.slow
def test_both_exports_keep_the_directions_and_give_nan_without_an_exposure(model):
    X, answer_by = policies(200, 1)[0], routes(model)
    for answer in answer_by.values():
        assert_monotone(answer, X)
    assert np.isnan(answer_by["onnx"](X[:4].assign(exposure=[0, -1, np.nan, np.inf]))).all()


@pytest.mark.slow
def test_the_report_has_the_lift_and_actual_over_expected_by_subgroup(model, tmp_path):
    X, _, y = policies(300, 1)
    model.report(tmp_path / "report.html", X, y["counts"], by="region")
    page, own = (tmp_path / "report.html").read_text(), X["region"] == "a"
    assert all(text in page for text in ("Lift", "Poisson deviance", "never raises the mean"))
    assert f"{y['counts'][own].sum() / model.predict(X[own]).sum():.3f}" in page
    _, actual, _ = lift(Evidence.of_new_rows(model._model, X, y["counts"]))
    assert actual.mean() == pytest.approx(y["counts"].sum() / X["exposure"].sum(), rel=0.05)
    assert actual[-1] > 3 * actual[0]


@pytest.mark.slow
def test_the_commands_take_both_and_follow_the_positive_label(tmp_path):
    (X, _, y), file, data = policies(300, 0), tmp_path / "m.dubito", tmp_path / "rows.csv"
    (config := tmp_path / "brief.toml").write_text("epochs = 1")

    def fitted(target, *flags):
        X.assign(y=y[target]).to_csv(data, index=False)
        given = [data, "-o", file, "--target", "y", "--method", "plain", "--config", config, *flags]
        return main(["fit", *map(str, given)]) or dubito.load(file)

    counts = fitted("counts", "--exposure", "exposure", "--monotone", "age=-1")
    assert "poisson_deviance" in counts.held_out_scores_
    labels = fitted("labels", "--monotone", "value=+1", "--positive-label", "no")
    assert_monotone(lambda rows: labels.predict_proba(rows)[:, 0], X, {"value": 1})
    assert fitted("labels", "--monotone", "value=up") == 2


@pytest.mark.parametrize(
    ("value", "said"), [(0, "0"), (-2, "-2"), (None, "missing"), (np.inf, "inf")]
)
def test_a_bad_exposure_is_refused_in_a_fit_and_after_it(model, value, said):
    X, _, y = policies(50, 0)
    X.loc[3, "exposure"] = value
    for call in (model.predict, lambda X: Regressor().fit(X, y["counts"], exposure="exposure")):
        with pytest.raises(InputError, match=f"'exposure' is {said} in row 3"):
            call(X)
    with pytest.raises(InputError, match="above 0"):
        model.assess(X.loc[3].to_dict())


@pytest.mark.parametrize(
    ("parameters", "exposure", "target", "message"),
    [
        ({"monotone": {"region": 1}}, None, "counts", "Only a number"),
        ({"monotone": {"exposure": 1}}, "exposure", "counts", "Only a number"),
        ({"monotone": {"agee": 1}}, None, "counts", "Did you mean 'age'"),
        ({"monotone": {"age": 2}}, None, "counts", "Give 1"),
        ({"monotone": [1, 0, -1]}, None, "counts", "must map columns"),
        ({"monotone": {"age": 1}, "column_types": {"age": "ignore"}}, None, "counts", "no input"),
        ({"monotone": {"age": 1}}, None, "region", "one label of two"),
        ({"monotone": {"age": 1}, "network": torch.nn.Linear(1, 1)}, None, "counts", "yours"),
        ({}, "years", "counts", "no column 'years'"),
        ({}, np.ones(50), "counts", "name of a column"),
        ({}, "exposure", "labels", "A probability"),
        ({}, "exposure", "value", "count or an amount"),
        ({"bounds": (0, 99)}, "exposure", "counts", "no bounds"),
    ],
)
def test_what_cannot_be_kept_is_refused(parameters, exposure, target, message):
    X, _, y = policies(50, 0)
    kind = Classifier if target in ("labels", "region") else Regressor
    with pytest.raises(InputError, match=message):
        kind(**parameters).fit(X, (y | dict(X))[target], exposure=exposure)


def test_an_exposure_is_not_a_weight_too():
    X, _, y = policies(50, 0)
    with pytest.raises(InputError, match="counts for more already"):
        Regressor().fit(X, y["counts"], sample_weight="exposure", exposure="exposure")


def test_a_checkpoint_is_not_resumed_under_other_directions(tmp_path):
    X, _, y = policies(100, 0)
    model = Classifier(**BRIEF, monotone={"age": 1}, checkpoint_dir=tmp_path).fit(X, y["labels"])
    with pytest.raises(InputError, match="other monotone directions"):
        model.set_params(monotone={"age": -1}).fit(X, y["labels"])


def test_rows_that_differ_only_in_a_rare_level_are_not_copies():
    titles = ["Untitled"] * 30 + [f"Study {i}" for i in range(30)]
    X = pd.DataFrame({"artist": np.arange(60) % 10, "title": titles})
    assert TrainingSet.prepare(X, np.arange(60.0), target_type=Quantity).repeated_rows == 20
