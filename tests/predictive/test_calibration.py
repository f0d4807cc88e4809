import numpy as np
import pytest

from dubito.predictive.calibration import fit_widening
from dubito.predictive.class_mixture import ClassMixture
from dubito.predictive.gaussian_mixture import GaussianMixture
from dubito.predictive.transform import TargetTransform


def standard_normal(rows):
    return GaussianMixture(
        np.zeros((1, rows)), np.ones((1, rows)), np.ones(1), TargetTransform(0, 1)
    )


@pytest.mark.parametrize("temperature", [0.5, 3])
def test_finds_a_planted_temperature(temperature):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (8000, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    mixture = ClassMixture(temperature * logits[None], np.ones(1))
    assert fit_widening(mixture, labels, np.ones(8000)) == pytest.approx(temperature, rel=0.04)


def test_the_scale_is_the_weighted_root_mean_square():
    targets, weights = np.tile([1.0, 4.0], 2000), np.tile([1.5, 0.5], 2000)
    exact = np.sqrt(np.average(targets**2, weights=weights))
    assert fit_widening(standard_normal(4000), targets, weights) == pytest.approx(exact, rel=0.01)


def test_few_rows_change_little():
    few, many = (fit_widening(standard_normal(n), np.full(n, 0.5), np.ones(n)) for n in (2, 2000))
    assert 0.8 < few < 1
    assert many == pytest.approx(0.5, rel=0.01)


def test_separated_classes_do_not_become_certain():
    mixture = ClassMixture(np.tile([2.0, 0.0], (1, 30, 1)), np.ones(1))
    factor = fit_widening(mixture, np.zeros(30, int), np.ones(30))
    assert 0.9 < mixture.widened(factor).probabilities[0, 0] < 0.99
