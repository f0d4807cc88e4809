import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from dubito.data.encoded import TableLayout
from dubito.data.images.features import EncodedFeatures
from dubito.predictive.novelty.feature_signals import Direction
from dubito.predictive.novelty.signal import Evidence


def table(points):
    layout = TableLayout(("images",) * points.shape[1], (), ())
    return EncodedFeatures(points.astype(np.float32), np.zeros((len(points), 0), int), layout)


def evidence(points, uncertainty=1.0):
    zeros = np.zeros(len(points))
    return Evidence(zeros[:, None], zeros, zeros + uncertainty, table(points))


def measures(reference, points):
    return Direction.fit(evidence(reference)).measure(evidence(points))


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
    signal = Direction.fit(evidence(reference, rng.random(100) ** 8))
    sure, unsure = signal.measure(evidence(reference[[0, 0]], np.array([1e-4, 0.5])))[:, 0]
    assert unsure > sure


def test_rows_between_the_clusters_and_rows_far_beyond_them_stand_out():
    rng = np.random.default_rng(0)
    ordinary = rng.normal(size=(5, 200))[np.arange(400) % 5] + rng.normal(size=(400, 200))
    reference, held = ordinary[:300], ordinary[300:]
    central = 0.5 * rng.normal(size=(100, 200))  # nearer to the mean than any ordinary row
    found = measures(reference, np.vstack([held, central, 3 * held])).reshape(3, 100, 2)
    for kind, measure in ((1, 0), (2, 1)):
        assert roc_auc_score(np.arange(200) >= 100, found[[0, kind], :, measure].ravel()) > 0.99


@pytest.mark.parametrize("shape", [(7, 1), (7, 2), (7, 500)])
def test_the_smallest_sets_give_finite_measures(shape):
    reference = np.random.default_rng(0).normal(size=shape)
    assert np.isfinite(measures(reference, np.vstack([reference, 0 * reference]))).all()
