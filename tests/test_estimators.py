import pickle
import random
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_wine
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import dubito
from dubito import Classifier, Config, InputError, Regressor

FAST = {
    "method": "plain",
    "effort": "quick",
    "config": Config(epochs=10, learning_rate=0.02),
    "random_state": 0,
}

EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "repeating a row changes the random batches and splits, which a weight does not"
    ),
    "check_sample_weight_equivalence_on_sparse_data": "the same, since sparse input is made dense",
    "check_classifiers_one_label_sample_weights": (
        "the check leaves 5 rows, and the refusal is about having too few, not about the classes"
    ),
}


@pytest.mark.slow
@parametrize_with_checks(
    [Classifier(**FAST), Regressor(**FAST)], expected_failed_checks=lambda _: EXPECTED_FAILURES
)
@pytest.mark.filterwarnings("ignore::dubito.DubitoWarning")  # the checks' tables are tiny
def test_scikit_learn_checks(estimator, check):
    must_learn = check.func.__name__.endswith(("_train", "_classes", "_multioutput"))
    check(estimator if must_learn else clone(estimator).set_params(config=Config(epochs=1)))


@pytest.fixture(scope="module")
def wine():
    X, y = load_wine(return_X_y=True, as_frame=True)
    return X.set_axis(X.index + 1000), y.map({0: "barolo", 1: "grignolino", 2: "barbera"})


@pytest.fixture(scope="module")
def diabetes():
    return load_diabetes(return_X_y=True)


@pytest.fixture(scope="module")
def classifier(wine):
    return Classifier(**FAST).fit(*wine)


@pytest.fixture(scope="module")
def regressor(diabetes):
    return Regressor(**FAST).fit(*diabetes)


def test_the_classifier_agrees_with_itself(classifier, wine):
    X, y = wine
    probabilities, answers = classifier.predict_proba(X), classifier.assess(X)
    of_truth = probabilities[np.arange(len(y)), np.searchsorted(classifier.classes_, y)]
    assert classifier.score(X, y) > 0.9
    assert answers.index.equals(X.index)
    assert answers["prediction"].tolist() == classifier.predict(X).tolist()
    np.testing.assert_allclose(answers["confidence"], probabilities.max(axis=1))
    np.testing.assert_allclose(classifier.log_likelihood(X, y), np.log(of_truth), atol=1e-9)


def test_the_regressor_agrees_with_itself(regressor, diabetes):
    X, y = diabetes
    (mean, std), answers = regressor.predict(X, return_std=True), regressor.assess(X)
    assert regressor.score(X, y) > 0.3
    np.testing.assert_array_equal(answers[["prediction", "std"]], np.column_stack([mean, std]))
    np.testing.assert_array_equal(answers[["lower", "upper"]], regressor.predict_interval(X))


def test_columns_go_by_name_and_an_array_by_place(classifier, wine):
    X, _ = wine
    expected = classifier.predict_proba(X)
    rearranged = X[X.columns[::-1]].assign(extra=1)
    assert classifier.feature_names_in_.tolist() == list(X)
    np.testing.assert_array_equal(classifier.predict_proba(rearranged), expected)
    np.testing.assert_array_equal(classifier.predict_proba(X.to_numpy()), expected)
    with pytest.raises(InputError, match="X has 14 features"):
        classifier.predict(rearranged.to_numpy())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dubito.DubitoWarning")  # half of wine holds out few rows
def test_they_work_inside_scikit_learn(wine, diabetes):
    pipeline = make_pipeline(StandardScaler(), Regressor(**FAST))
    assert cross_val_score(pipeline, *diabetes, cv=2).min() > 0.2
    configs = [Config(epochs=1, learning_rate=1e-7), FAST["config"]]
    search = GridSearchCV(Classifier(**FAST), {"config": configs}, scoring="neg_log_loss", cv=2)
    assert search.fit(*wine).best_params_ == {"config": FAST["config"]}


def test_one_seed_gives_one_model(classifier, wine):
    X, y = wine
    same, other = clone(classifier), clone(classifier).set_params(random_state=1)
    np.testing.assert_array_equal(same.fit(X, y).predict_proba(X), classifier.predict_proba(X))
    assert (other.fit(X, y).predict_proba(X) != classifier.predict_proba(X)).any()


@pytest.mark.slow
@pytest.mark.parametrize("random_state", [None, np.random.RandomState(0)], ids=["none", "own"])
def test_global_random_state_is_left_alone(wine, random_state):
    def states():
        numpy_state = np.random.get_state()  # noqa: NPY002
        return random.getstate(), pickle.dumps(numpy_state), torch.get_rng_state().tolist()

    before = states()
    Classifier(effort="quick", config=Config(epochs=1), random_state=random_state).fit(*wine)
    assert states() == before


def test_coverage_and_false_alarms_can_be_set_after_the_fit(regressor, diabetes):
    X, _ = diabetes
    changed = pickle.loads(pickle.dumps(regressor)).set_params(coverage=0.5, false_alarm=0.4)
    pd.testing.assert_frame_equal(
        changed.assess(X), regressor.assess(X, coverage=0.5, false_alarm=0.4)
    )
    assert (np.diff(changed.predict_interval(X)) < np.diff(regressor.predict_interval(X))).all()
    with pytest.raises(InputError, match="coverage is 90"):
        changed.set_params(coverage=90).predict_interval(X)


@pytest.mark.filterwarnings("ignore:The model's answers are at least 0")
def test_calibrating_follows_noisier_rows_and_keeps_the_weights(regressor, diabetes):
    X, y = diabetes
    noisy = y + np.random.default_rng(0).normal(0, 100, len(y))
    fresh = pickle.loads(pickle.dumps(regressor)).calibrate(X[::2], noisy[::2])

    def coverage(model):
        lower, upper = model.predict_interval(X[1::2]).T
        return np.mean((lower <= noisy[1::2]) & (noisy[1::2] <= upper))

    assert coverage(regressor) < 0.75
    assert coverage(fresh) == pytest.approx(0.9, abs=0.06)
    assert np.corrcoef(fresh.predict(X), regressor.predict(X))[0, 1] > 0.99


@pytest.mark.filterwarnings("error:.* needs [0-9]+ held-out rows")
def test_only_the_rows_that_calibrate_can_be_too_few(diabetes):
    X, y = diabetes
    model = Regressor(**FAST, coverage=0.95, false_alarm=0.02)
    with pytest.warns(dubito.DubitoWarning, match="needs .* held-out rows"):
        model.fit(X[:40], y[:40])
    model.set_params(bounds=(0, None)).fit(X[:40], y[:40], calibration=(X[40:], y[40:]))
    with pytest.warns(dubito.DubitoWarning, match="needs .* held-out rows"):
        model.fit(X[40:], y[40:], calibration=(X[:12], y[:12]))


def test_loading_restores_the_answers_and_the_parameters(tmp_path, diabetes):
    X, y = diabetes
    model = Regressor(**FAST, column_types={1: "category"}, time_limit=600, verbose=False)
    model.set_params(checkpoint_dir=tmp_path / "private").fit(X, y).set_params(coverage=0.8)
    model.save(tmp_path / "model.dubito")
    loaded = dubito.load(tmp_path / "model.dubito")
    assert isinstance(loaded, Regressor)
    assert loaded.get_params() == model.get_params() | {"checkpoint_dir": None}
    assert loaded.architecture_ == model.architecture_
    pd.testing.assert_frame_equal(loaded.assess(X), model.assess(X))


@pytest.mark.slow
def test_loading_and_predicting_import_no_torch(tmp_path, classifier):
    classifier.save(tmp_path / "model.dubito")
    program = (
        "import sys, dubito; assert 'pandas' not in sys.modules;"
        "dubito.load(sys.argv[1]).assess([[1.0] * 13]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.dubito"], check=True)


def test_every_public_name_is_there():
    assert all(getattr(dubito, name) for name in dubito.__all__)
    assert set(dubito.__all__) <= set(dir(dubito))
    assert not hasattr(dubito, "Clasifier")


@pytest.mark.parametrize(
    ("parameter", "value"),
    [("method", "magic"), ("coverage", 90), ("random_state", -1), ("config", {}), ("verbose", "x")],
)
def test_a_bad_parameter_is_named(wine, parameter, value):
    with pytest.raises(InputError, match=parameter):
        Classifier(**FAST | {parameter: value}).fit(*wine)


def test_an_unfitted_model_cannot_be_saved(tmp_path):
    with pytest.raises(NotFittedError):
        Classifier().save(tmp_path / "model.dubito")


@pytest.mark.parametrize(("verbose", "speaks"), [("auto", False), (True, True)])
def test_only_a_verbose_fit_writes_to_a_log(capfd, wine, verbose, speaks):
    Classifier(**FAST, verbose=verbose).fit(*wine)
    output = capfd.readouterr()
    assert (output.out, bool(output.err), "malic_acid" in output.err) == ("", speaks, speaks)


def test_score_reads_the_targets_as_fit_does(wine):
    X, y = wine
    classifier = Classifier(**FAST).fit(X, y)
    right = (classifier.predict(X) == y).to_numpy()
    untidy = [None, "merlot", *y[2:].str.upper()]
    assert classifier.score(X, untidy) == pytest.approx(right[2:].sum() / (len(y) - 1))

    X, y = X.drop(columns="proline"), X["proline"]
    prices = ["?", *y[1:].map("${:,.2f}".format)]
    regressor = Regressor(**FAST).fit(X, prices)
    errors = regressor.predict(X[1:]) - y[1:]
    assert regressor.score(X, prices) == pytest.approx(1 - (errors**2).mean() / y[1:].var(ddof=0))
