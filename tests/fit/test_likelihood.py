"""Which likelihood a target gets, and what a user then sees."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy import stats

import dubito
from dubito import Config, DubitoWarning, InputError, Regressor
from dubito.config import FitOptions
from dubito.data.targets import Quantity
from dubito.data.training import TrainingSet
from dubito.fit import likelihood as targets
from dubito.fit.checkpoints import Checkpoints
from dubito.fit.run import Run
from dubito.progress import Silent

KINDS = {
    "counts": lambda x, rng: rng.poisson(np.exp(0.5 * x)).astype(float),
    "claims": lambda x, rng: (rng.logistic(size=len(x)) < x - 1) * rng.lognormal(5, 1, len(x)),
    "shares": lambda x, rng: rng.normal(0.5 + 0.3 * x, 0.3).clip(0, 1),
    "tails": lambda x, rng: x + rng.standard_t(1.5, len(x)),
    "sharp": lambda x, rng: rng.lognormal(x, 0.05),
    "normal": lambda x, rng: rng.normal(x),
    "ratings": lambda x, rng: np.round(rng.normal(5 + 0.5 * x, 0.7)),
}


def draw(kind, rows=600, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["a", "b"])
    return X, KINDS[kind](X["a"].to_numpy(), rng)


def chosen(kind, checkpoints=None, **options):
    data = TrainingSet.prepare(*draw(kind), target_type=Quantity)
    likelihood = targets.choose_likelihood(
        data,
        FitOptions(**options),
        lambda: np.arange(0, len(data), 7),
        Run(0, Silent(), checkpoints),
    )
    return likelihood.task(data.target).likelihood


def fitted(kind, rows=600, method="plain", epochs=15, **options):
    model = Regressor(method=method, config=Config(epochs=epochs), random_state=0, **options)
    return model.fit(*draw(kind, rows))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("counts", "of whole numbers"),
        ("claims", "chance of 0"),
        ("shares", "chance of 0 and 1"),
        ("tails", "histogram"),
        ("sharp", "Gaussian in asinh"),
    ],
)
def test_each_kind_of_target_gets_its_likelihood(kind, name):
    assert name in chosen(kind, method="dun")
    assert chosen(kind, method="dun", effort="paper") == "Gaussian"


@pytest.mark.parametrize("kind", ["normal", "ratings"])
def test_a_plainly_gaussian_target_costs_no_trial(kind, monkeypatch):
    monkeypatch.delattr(targets, "_best")
    assert chosen(kind) == "Gaussian"


def test_one_far_row_does_not_swamp_a_score_in_the_trial(monkeypatch):
    scores, crps = [], targets._held_out_crps
    monkeypatch.setattr(targets, "_held_out_crps", lambda *a: scores.append(crps(*a)) or scores[-1])
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(300, 1))
    X[1] = 40
    y = X[:, 0] * rng.lognormal(0, 0.2, len(X))
    data = TrainingSet.prepare(X, y, target_type=Quantity)
    targets.choose_likelihood(data, FitOptions(), lambda: np.arange(0, len(y), 7), Run(0, Silent()))
    assert max(scores) < np.abs(y - np.median(y)).mean()  # that of one number for every row


def test_rows_that_calibrate_are_not_in_the_trial(monkeypatch):
    seen, features = [], targets._features
    monkeypatch.setattr(targets, "_features", lambda *a: (seen.extend(a[1]), features(*a))[1])
    chosen("tails")
    assert seen
    assert all(row % 7 for row in seen)


def test_a_checkpoint_keeps_the_likelihood_that_it_began_with(tmp_path):
    data = TrainingSet.prepare(*draw("claims"), target_type=Quantity)

    def opened(**options):
        return Checkpoints.open(tmp_path, data, FitOptions(**options), print)

    assert "histogram" in chosen("claims")
    begun = opened()
    begun.keep_likelihood("asinh")
    begun.save("training", {})
    assert all("asinh" in chosen("claims", opened()) for _ in range(2))
    with pytest.raises(InputError, match="bounds"):
        opened(bounds=(0, 1e9))


@pytest.mark.slow
def test_counts_are_learnt_saved_exported_and_reported(tmp_path):
    fitted("counts", 2000).save(tmp_path / "model.dubito")
    model, (X, y) = dubito.load(tmp_path / "model.dubito"), draw("counts", 2000, seed=1)
    rate = np.exp(0.5 * X["a"])
    assert model.log_likelihood(X, y).mean() == pytest.approx(
        stats.poisson.logpmf(y, rate).mean(), abs=0.03
    )
    assert np.abs(model.predict(X) - rate).mean() < 0.12
    quantiles = model.predict_quantiles(X, [0.05, 0.5, 0.95])
    assert (quantiles == quantiles.round()).all()
    assert quantiles.min() == 0
    intervals = model.predict_interval(X)  # an upper end takes the misses that 0 leaves
    assert (np.diff(intervals) < np.diff(quantiles[:, ::2])).mean() > 0.5
    assert 0.88 < dubito.metrics.interval_coverage(y, intervals) < 0.93
    assert np.abs(quantiles[:, 1] - stats.poisson.median(rate)).mean() < 0.2

    far = pd.DataFrame({"a": [500.0, 0.0], "b": [0.0, 0.0]})
    answers = model.assess(far)
    assert answers["prediction"][0] == pytest.approx(draw("counts", 2000)[1].mean(), rel=0.01)
    assert answers["epistemic_std"][0] > 1
    model.export_onnx(tmp_path / "model.onnx", quantiles=[0.5])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    names = ["prediction", "std", "upper", "q_0.5"]
    served = session.run(names, {name: far[name].to_numpy() for name in far})
    answers["q_0.5"] = model.predict_quantiles(far, 0.5)
    np.testing.assert_allclose(np.transpose(served), answers[names], rtol=1e-4)

    assert "accepts" in model.acceptance(max_width=3)
    model.calibrate(X, y).report(tmp_path / "report.html", *draw("counts", 200, seed=2))
    assert model.held_out_scores_["rce"] < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "nas", "dun", "laplace", "mimo"])
def test_every_method_keeps_the_total_and_the_bounds_of_claims(method):
    model, (X, y) = fitted("claims", method=method, epochs=4), draw("claims")
    answers = model.assess(X)
    assert answers["prediction"].mean() == pytest.approx(y.mean(), rel=0.05)
    assert answers["lower"].min() == 0
    assert answers["std"].max() < y.max()


@pytest.mark.slow
def test_counts_in_images_get_the_histogram():
    rng = np.random.default_rng(0)
    y = rng.poisson(0.7, 300)
    images = (rng.integers(30, size=(300, 8, 8)) + 30 * y[:, None, None]).astype(np.uint8)
    model = Regressor(method="plain", config=Config(epochs=2), random_state=0).fit(images, y)
    assert set(model.predict_interval(images).ravel()) <= set(range(100))


@pytest.mark.slow
def test_stated_bounds_hold_for_a_gaussian_too(tmp_path):
    X, y = draw("normal")
    low, high = y.min() - 0.01, y.max() + 0.01
    fitted("normal", bounds=(low, high)).save(tmp_path / "model.dubito")
    model = dubito.load(tmp_path / "model.dubito")
    assert model.bounds == (low, high)
    quantiles = model.predict_quantiles(1.2 * X, [0.05, 0.25, 0.5, 0.95])
    assert (quantiles.min(), quantiles.max()) == (low, high)
    assert (np.diff(quantiles) >= 0).all()
    np.testing.assert_allclose(quantiles[:, ::3], model.predict_interval(1.2 * X))
    X, y = draw("normal", 2000, seed=1)
    assert (y < model.predict_quantiles(X, [0.25])[:, 0]).mean() == pytest.approx(0.25, abs=0.05)
    with pytest.warns(DubitoWarning, match="held-out rows"):
        model.predict_quantiles(X, [0.9999])
    for levels in ([], [0], [50], ["half"], [np.nan]):
        with pytest.raises(InputError, match="level"):
            model.predict_quantiles(X, levels)


@pytest.mark.parametrize("bounds", [(1, 0), (0,), "none", ("a", 1), (np.nan, 1), 3, None, (0, 1)])
def test_bad_bounds_are_refused(bounds):
    with pytest.raises(InputError, match="bounds"):
        fitted("normal", bounds=bounds)


def test_a_classifier_has_no_bounds():
    X, y = draw("normal")
    with pytest.raises(InputError, match="for a regressor"):
        dubito.Classifier(bounds=(0, 1)).fit(X, y > 0)
