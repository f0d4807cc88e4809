import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import bernoulli, norm

from dubito.data.targets import Labels, Quantity
from dubito.data.training import TrainingSet
from dubito.review.baseline import baseline_scores, block_means
from dubito.runtime.labelled import HeldOut


def by_folds(rows):
    return HeldOut(np.arange(rows), np.arange(rows)[:, None] % 4)


def by_one_split(rows):
    return HeldOut(np.arange(rows // 2), None)


def scores(X, y, target_type, split=by_folds):
    data = TrainingSet.prepare(X, y, target_type=target_type)
    return baseline_scores(data, split(len(y)), np.random.default_rng(0))


@pytest.mark.parametrize("split", [by_folds, by_one_split])
def test_it_reaches_the_noise_of_a_linear_problem(split):
    rng = np.random.default_rng(0)
    x, kind = rng.normal(size=3000), rng.integers(0, 3, 3000)
    X = [[value, "abc"[level]] for value, level in zip(x, kind, strict=True)]
    signal = 2 * x + 2 * (kind == 1)
    values = scores(X, 1000 * (signal + rng.normal(size=3000)), Quantity, split)
    labels = scores(X, rng.random(3000) < expit(signal), Labels, split)
    assert values["rmse"] == pytest.approx(1000, rel=0.05)
    assert values["nll"] == pytest.approx(norm(scale=1000).entropy(), abs=0.05)
    assert labels["nll"] == pytest.approx(bernoulli(expit(signal)).entropy().mean(), abs=0.03)


@pytest.mark.parametrize("split", [by_folds, by_one_split])
def test_it_is_never_scored_on_its_own_training_rows(split):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 300))  # so wide that it can learn any labels by heart
    assert scores(X, rng.integers(0, 2, 200), Labels, split)["accuracy"] < 0.65


def test_a_class_with_one_row_leaves_the_scores_finite():
    X = np.random.default_rng(0).normal(size=(20, 2))
    assert 0 < scores(X, ["rare"] + ["common"] * 19, Labels)["nll"] < 1


def test_thumbnails_are_block_means():
    pixels = np.random.default_rng(0).integers(256, size=(5, 16, 24, 3), dtype=np.uint8)
    means = pixels.reshape(5, 8, 2, 8, 3, 3).mean(axis=(2, 4)).reshape(5, -1)
    np.testing.assert_allclose(block_means(pixels, 8, 8), means)
