from dataclasses import replace

import numpy as np
from sklearn.metrics import roc_auc_score

from dubito.predictive.novelty.detector import measure
from dubito.predictive.novelty.images import tolerant_detector
from dubito.predictive.novelty.network_signals import Resemblance
from dubito.predictive.novelty.signal import Evidence


def evidence(rng, rows, shift=0.0, head=1.0):
    """Two layers of 30 features with unequal scales, and a head of 10."""
    features = rng.normal(size=(rows, 70)) * np.r_[np.geomspace(0.5, 2, 60), np.full(10, head)]
    features[:, 0] += 0.5 * shift
    return Evidence(features, rng.random(rows), rng.random(rows), None, (30, 30, 10))


def auroc(score, ordinary, strange):
    return roc_auc_score(np.arange(1000) >= 500, np.r_[score(ordinary), score(strange)])


def test_resemblance_finds_the_log_odds_of_two_gaussians():
    rng = np.random.default_rng(0)
    signal = Resemblance.fit(evidence(rng, 20_000), evidence(rng, 20_000, shift=1))
    truth = np.r_[0.5 / 0.5**2, np.zeros(69)]  # the gap between the means over the variance
    np.testing.assert_allclose(signal.of_features[:, 0], truth, atol=0.1)


def test_outliers_teach_the_detector_what_distances_miss():
    rng = np.random.default_rng(0)
    harmless, outliers = evidence(rng, 1500), evidence(rng, 1000, shift=3, head=0.2)
    fresh = evidence(rng, 500), evidence(rng, 500, shift=3, head=0.2)

    def auroc_with(outliers):
        detector = tolerant_detector(harmless, outliers, rng)
        return auroc(lambda rows: detector.scores(measure(detector.signals, rows)), *fresh)

    assert auroc_with(None) < 0.65
    assert auroc_with(outliers) > 0.85


def test_backstops_have_less_say_if_the_network_is_far_surer_of_its_own_images():
    rng = np.random.default_rng(0)
    harmless = replace(evidence(rng, 300), statistics=rng.normal(size=(300, 7)))
    outliers = evidence(rng, 200, shift=3)

    def units(times):
        unsure = replace(outliers, uncertainty=times * outliers.uncertainty)
        return tolerant_detector(harmless, unsure, np.random.default_rng(0)).unit

    np.testing.assert_allclose(units(10)[:5], units(30)[:5])
    np.testing.assert_allclose(units(1e5)[4], units(10)[4] / 0.35)  # the pixels'
