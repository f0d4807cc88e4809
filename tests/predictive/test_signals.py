"""Signals and detectors on made-up features, where the right answer is known."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from dubito.data.encoded import TableLayout
from dubito.data.features import EncodedFeatures
from dubito.data.pictures import pixel_statistics
from dubito.predictive.conformal import Design
from dubito.predictive.novelty.detector import Detector, SignalInputs, measure
from dubito.predictive.novelty.fitting import fit_detector, fit_tolerant_detector
from dubito.predictive.novelty.network_signals import Direction, PixelRarity, Resemblance


def without_a_table(features):
    return SignalInputs(features, np.zeros(len(features)), np.ones(len(features)))


@pytest.mark.parametrize("copies", [1, 5])
def test_cross_fitting_keeps_false_alarms_down_where_statistics_overfit(copies):
    rng = np.random.default_rng(0)
    reference = without_a_table(np.repeat(rng.normal(size=(200, 50)), copies, axis=0))
    design = replace(Design.simple(len(reference)), copies=np.repeat(range(200), copies))
    cross_fitted, _ = fit_detector(reference, design, rng)
    signals = cross_fitted.signals
    fresh = measure(signals, without_a_table(rng.normal(size=(2000, 50))))

    def false_alarms(detector):
        return np.mean(detector.ranks(detector.scores(fresh)) > 0.95)

    assert false_alarms(Detector.fit(signals, measure(signals, reference), design)) > 0.3
    assert 0.01 < false_alarms(cross_fitted) < 0.08


@pytest.mark.parametrize(("rows", "rate"), [(21, 0.05), (43, 0.05), (101, 0.01), (300, 0.01)])
def test_on_few_rows_hardly_any_fit_has_twice_the_false_alarms(rows, rate):
    rng = np.random.default_rng(0)
    scaled = Detector.fit([], rng.normal(size=(500, 4)), Design.simple(500))
    fresh = scaled.scores(rng.normal(size=(20_000, 4)))
    ranked = [scaled.reranked(rng.normal(size=(rows, 4)), Design.simple(rows)) for _ in range(400)]
    found = np.array([np.mean(detector.ranks(fresh) > 1 - rate) for detector in ranked])
    assert (found > 2 * rate).mean() <= 0.03
    assert found.mean() < rate
    assert (found.mean() > rate / 4) == ranked[0].can_flag(rate) == (rows * rate > 2)


def table(points):
    layout = TableLayout(("images",) * points.shape[1], (), ())
    return EncodedFeatures(points.astype(np.float32), np.zeros((len(points), 0), int), layout)


def of_backbone(points, uncertainty=1.0):
    zeros = np.zeros(len(points))
    return SignalInputs(zeros[:, None], zeros, zeros + uncertainty, table(points))


def measures(reference, points):
    return Direction.fit(of_backbone(reference)).measure(of_backbone(points))


def test_the_first_measure_is_a_ridge_mahalanobis_distance():
    rng = np.random.default_rng(0)
    reference, new = rng.normal(size=(400, 4)) @ rng.normal(size=(4, 8)), rng.normal(size=(20, 8))
    known, asked = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (reference, new))
    precision = np.linalg.inv(known.T @ known / len(known) + np.eye(8))  # 8 mean variances
    expected = (asked @ precision * asked).sum(axis=1)
    np.testing.assert_allclose(np.exp(measures(reference, new)[:, 0]), expected, rtol=1e-3)


def test_of_two_rows_in_one_direction_the_uncertain_one_is_the_stranger():
    rng = np.random.default_rng(0)
    reference = rng.normal(size=(100, 8))
    signal = Direction.fit(of_backbone(reference, rng.random(100) ** 8))
    sure, unsure = signal.measure(of_backbone(reference[[0, 0]], np.array([1e-4, 0.5])))[:, 0]
    assert unsure > sure


def test_rows_between_the_clusters_and_rows_far_beyond_them_stand_out():
    rng = np.random.default_rng(0)
    ordinary = rng.normal(size=(5, 200))[np.arange(400) % 5] + rng.normal(size=(400, 200))
    reference, held = ordinary[:300], ordinary[300:]
    central = 0.5 * rng.normal(size=(100, 200))  # nearer to the mean than any ordinary row
    found = measures(reference, np.vstack([held, central, 3 * held])).reshape(3, 100, 2)
    for kind, which in ((1, 0), (2, 1)):
        assert roc_auc_score(np.arange(200) >= 100, found[[0, kind], :, which].ravel()) > 0.99


@pytest.mark.parametrize("shape", [(7, 1), (7, 2), (7, 500)])
def test_the_smallest_sets_give_finite_measures(shape):
    reference = np.random.default_rng(0).normal(size=shape)
    assert np.isfinite(measures(reference, np.vstack([reference, 0 * reference]))).all()


def layers(rng, rows, shift=0.0, head=1.0):
    """Two layers of 30 features with unequal scales, and a head of 10."""
    features = rng.normal(size=(rows, 70)) * np.r_[np.geomspace(0.5, 2, 60), np.full(10, head)]
    features[:, 0] += 0.5 * shift
    return SignalInputs(features, rng.random(rows), rng.random(rows), None, (30, 30, 10))


def auroc(score, ordinary, strange):
    return roc_auc_score(np.arange(1000) >= 500, np.r_[score(ordinary), score(strange)])


def test_resemblance_finds_the_log_odds_of_two_gaussians():
    rng = np.random.default_rng(0)
    signal = Resemblance.fit(layers(rng, 20_000), layers(rng, 20_000, shift=1))
    truth = np.r_[0.5 / 0.5**2, np.zeros(69)]  # the gap between the means over the variance
    np.testing.assert_allclose(signal.of_features[:, 0], truth, atol=0.1)


def test_outliers_teach_the_detector_what_distances_miss():
    rng = np.random.default_rng(0)
    harmless, outliers = layers(rng, 1500), layers(rng, 1000, shift=3, head=0.2)
    fresh = layers(rng, 500), layers(rng, 500, shift=3, head=0.2)

    def auroc_with(outliers):
        detector = fit_tolerant_detector(harmless, outliers, rng)
        return auroc(lambda rows: detector.scores(measure(detector.signals, rows)), *fresh)

    assert auroc_with(None) < 0.65
    assert auroc_with(outliers) > 0.85


def test_beside_a_backbone_a_blank_frame_is_flagged_however_few_rows_are_held_out():
    def frames(pixels):
        zeros = np.zeros(len(pixels))
        return SignalInputs(zeros[:, None], zeros, zeros, statistics=pixel_statistics(pixels))

    images = np.random.default_rng(0).integers(60, 200, (65, 16, 16, 3), dtype=np.uint8)
    signal = PixelRarity.fit(pixel_statistics(images[:50]), is_quiet=True)
    detector = Detector.fit([signal], signal.measure(frames(images[50:60])), Design.simple(10))
    asked = np.concatenate([images[60:], 0 * images[:1]])
    ranks = detector.ranks(detector.scores(signal.measure(frames(asked))))
    assert (ranks > 0.95).tolist() == [False] * 5 + [True]
