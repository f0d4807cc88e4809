import numpy as np
import pytest
from scipy.spatial import distance

from dubito.anonymity import SMALLEST_CLUSTER
from dubito.predictive.geometry import Prototypes, Whitening


def test_whitened_length_is_mahalanobis_distance():
    rng = np.random.default_rng(0)
    points = rng.multivariate_normal([5, -2], [[2, 1], [1, 1]], 5000)
    precision = np.linalg.inv(np.cov(points.T))
    exact = distance.cdist(points[:9], [points.mean(axis=0)], "mahalanobis", VI=precision)[:, 0]
    whitened = Whitening.fit(points)(points[:9])
    assert np.linalg.norm(whitened, axis=1) == pytest.approx(exact, rel=0.02)


def test_prototypes_see_the_hole_in_a_ring():
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, 2 * np.pi, 1000)
    ring = np.sqrt(2) * np.column_stack([np.cos(angles), np.sin(angles)])
    prototypes = Prototypes.fit(ring, rng)

    def nearest(points):
        lengths = (points**2).sum(axis=1, keepdims=True)
        return prototypes.distances(lengths, *(each(points) for each in prototypes.maps)).min(1)

    assert nearest(np.zeros((1, 2))) > 2 * nearest(ring).max()


@pytest.mark.parametrize("seed", range(5))
def test_a_prototype_averages_many_distinct_rows(seed):
    # Each row has an axis of its own, so a mean shows how many rows went into it.
    rows = np.diag(np.geomspace(1, 100, 150))
    repeated = np.vstack([rows, np.tile(rows[-1], (50, 1))])
    centers = Prototypes.fit(repeated, np.random.default_rng(seed)).centers
    assert (centers / rows.diagonal()).max() <= 1 / SMALLEST_CLUSTER + 1e-9
