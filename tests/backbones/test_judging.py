import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.preprocessing import normalize

from dubito.backbones import judging
from dubito.backbones.judging import distortion, held_out_nll, separation


def test_the_likelihood_is_that_of_fitting_again_without_each_row(monkeypatch):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(30, 5))
    values = features[:, 0] + rng.normal(size=30)
    monkeypatch.setattr(judging, "_PENALTIES", np.array([0.5, 1e6]))
    rows, standard = normalize(features - features.mean(0)), (values - values.mean()) / values.std()
    errors = cross_val_predict(Ridge(0.5), rows, standard, cv=LeaveOneOut()) - standard
    expected = np.log(2 * np.pi * np.mean(errors**2)) / 2 + 0.5
    assert held_out_nll(features, values) == pytest.approx(expected)


@pytest.mark.parametrize("classes", [2, 7])
def test_noise_scores_as_chance_does_and_clusters_as_certainty(classes):
    rng = np.random.default_rng(0)
    labels, noise = np.arange(210) % classes, rng.normal(size=(210, 300))
    assert held_out_nll(noise, labels) == pytest.approx(np.log(classes), abs=0.05)
    assert separation(noise, labels) == pytest.approx(0.5, abs=0.1)
    clusters = noise + rng.normal(size=(classes, 300))[labels]
    assert held_out_nll(clusters, labels) < 0.01
    assert separation(clusters, labels) > 0.99


def test_distortion_ignores_a_common_shift():
    features = np.random.default_rng(0).normal(size=(20, 4))
    assert distortion(features + 5, features) == pytest.approx(0, abs=1e-12)
    assert distortion(features / 2, features) == pytest.approx(0.25)
