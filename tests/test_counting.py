"""Weights, groups and missing labels count alike in the fit and in all that comes after it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import KFold, cross_validate

import dubito
from dubito import Classifier, Config, InputError, Regressor, metrics

FAST = {"method": "plain", "config": Config(epochs=15, learning_rate=0.02), "random_state": 0}


def policies(rows, seed):
    """A quarter of the rows weigh nine times as much, and are four times as noisy."""
    rng = np.random.default_rng(seed)
    is_heavy, x = rng.random(rows) < 0.25, rng.normal(size=rows)
    X = pd.DataFrame({"x": x, "exposure": np.where(is_heavy, 9.0, 1.0)})
    return X, pd.Series(x + np.where(is_heavy, 1.0, 0.25) * rng.normal(size=rows))


@pytest.fixture(scope="module")
def fitted():
    return Regressor(**FAST).fit(*policies(1_500, 0), sample_weight="exposure")


@pytest.fixture
def weighted(fitted, tmp_path):
    fitted.save(tmp_path / "model.dubito")
    return dubito.load(tmp_path / "model.dubito")


def coverage_by_weight(model):
    X, y = policies(20_000, 2)
    return metrics.interval_coverage(y, model.predict_interval(X), sample_weight=X["exposure"])


def test_a_column_of_weights_is_no_input(fitted):
    assert fitted.feature_names_in_.tolist() == ["x"]


def test_calibrate_finds_the_fits_weights_unless_told_to_count_each_row_once(weighted):
    fresh = policies(4_000, 1)
    assert coverage_by_weight(weighted.calibrate(*fresh)) == pytest.approx(0.9, abs=0.025)
    assert coverage_by_weight(weighted.calibrate(*fresh, sample_weight=1)) < 0.8


def test_rows_without_the_fits_weights_are_refused(weighted):
    X, y = policies(300, 1)
    with pytest.raises(InputError, match=r"weighted by 'exposure'.*sample_weight=1"):
        weighted.calibrate(X[["x"]], y)


def test_calibrate_refuses_rows_without_a_target_and_says_how_to_leave_them_out(weighted):
    X, y = policies(1_000, 1)
    y = y.mask(y > 1)
    with pytest.raises(InputError, match=r"have no target.*X\[y.notna\(\)\]"):
        weighted.calibrate(X, y)
    assert f"{y.count()} held-out" in weighted.calibrate(X[y.notna()], y[y.notna()]).acceptance()


@pytest.mark.slow
def test_a_report_totals_by_weight(tmp_path):
    def claims(seed):
        """Short policies claim three times as much for each unit of exposure."""
        rng = np.random.default_rng(seed)
        is_short, x = rng.random(3_000) < 0.5, rng.normal(size=3_000)
        X = pd.DataFrame({"x": x, "exposure": np.where(is_short, 0.05, 1.0)})
        return X, (5 + x) * np.where(is_short, 3, 1) + rng.normal(size=3_000)

    model, page = Regressor(**FAST).fit(*claims(0), sample_weight="exposure"), tmp_path / "a.html"
    model.report(page, *claims(1))
    assert "predictions are too" not in page.read_text(encoding="utf-8")
    model.report(page, *claims(1), sample_weight=1)
    assert "predictions are too low" in page.read_text(encoding="utf-8")


def test_a_whole_weight_is_so_many_copies_of_a_row():
    rng = np.random.default_rng(0)
    labels, probabilities = rng.integers(3, size=60), rng.dirichlet(np.ones(3), 60)
    y, mean, std = rng.normal(size=60), rng.normal(size=60), rng.uniform(0.5, 2, 60)
    intervals, weights = np.c_[mean - std, mean + std], rng.integers(1, 5, 60)
    of_labels = metrics.accuracy, metrics.f1, metrics.auroc, metrics.nll, metrics.brier, metrics.ece
    for score, *arguments in (
        *((score, labels, probabilities) for score in of_labels),
        (metrics.set_coverage, labels, probabilities > 0.3),
        (metrics.set_size, probabilities > 0.3),
        (metrics.rmse, y, mean),
        (metrics.crps, y, rng.normal(size=(60, 8))),
        (metrics.rce, y, mean, std),
        (metrics.tce, y, mean, std),
        (metrics.interval_coverage, y, intervals),
        (metrics.interval_width, intervals),
    ):
        copied = score(*(each.repeat(weights, axis=0) for each in arguments))
        assert score(*arguments, sample_weight=weights) == pytest.approx(copied), score.__name__


def patients(count, visits=10):
    rng = np.random.default_rng(0)
    who = np.arange(count * visits) // visits
    X = pd.DataFrame({"x": rng.normal(size=len(who)), "patient": who})
    return X, X["x"] + rng.normal(size=count)[who]


@pytest.mark.filterwarnings("ignore::dubito.DubitoWarning")  # of the few groups
def test_groups_that_name_a_column_are_those_values_even_inside_a_cross_validation():
    (X, y), model = patients(60), Regressor(**FAST)
    folds = cross_validate(
        model, X, y, cv=KFold(2), params={"groups": "patient"}, return_estimator=True
    )
    by_value = clone(model).fit(X[["x"]][300:], y[300:], groups=X["patient"][300:])
    assert np.array_equal(folds["estimator"][0].predict_interval(X), by_value.predict_interval(X))


def test_a_guarantee_counts_groups_and_not_rows(weighted):
    X, y = patients(30)
    weighted.set_params(false_alarm=0.1).calibrate(X, y, sample_weight=1)
    weighted.predict_interval(X, 0.99)  # which 300 rows allow
    weighted.calibrate(X, y, sample_weight=1, groups="patient")
    with pytest.warns(dubito.DubitoWarning, match="needs 99 held-out rows"):
        weighted.predict_interval(X, 0.99)


def test_one_index_in_two_orders_is_refused_wherever_rows_meet_targets(weighted, tmp_path):
    X, y = policies(200, 1)
    for call in (
        lambda: Regressor(**FAST).fit(X, y[::-1]),
        lambda: Classifier(**FAST).fit(X, y > 0, sample_weight=X["exposure"][::-1]),
        lambda: Classifier(**FAST).fit(X, y > 0, groups=(X["x"] > 0)[::-1]),
        lambda: weighted.calibrate(X, y[::-1]),
        lambda: weighted.score(X, y[::-1]),
        lambda: weighted.log_likelihood(X, y[::-1]),
        lambda: weighted.report(tmp_path / "page.html", X, y[::-1]),
    ):
        with pytest.raises(InputError, match=r"different orders.*\.loc\[X.index\].*to_numpy"):
            call()
    assert weighted.score(X, y[::-1].loc[X.index]) == weighted.score(X, y)


@pytest.mark.slow
def test_an_estimator_with_a_dask_client_can_be_cloned_and_pickled():
    from distributed import Client

    local = {"processes": False, "n_workers": 0, "dashboard_address": None}
    with Client(**local) as client:
        model = Regressor(scheduler=client)
        assert clone(model).scheduler is client
        assert pickle.loads(pickle.dumps(model)).scheduler == client.scheduler.address
