"""Distances from a cloud of points, kept as statistics and never as the points."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from dubito.anonymity import SMALLEST_CLUSTER
from dubito.arrays import Floats, Ints

_MOST_AXES = 64
_MOST_PROTOTYPES = 32
_ROWS_PER_PROTOTYPE = 30
_LOCAL_AXES = 8
_PRIOR_ROWS = 2.0  # a cluster's covariance is shrunk towards the whole cloud's by this many rows
_LLOYD_STEPS = 6


@dataclass(frozen=True)
class Whitening:
    """An affine map after which length is Mahalanobis distance."""

    mean: Floats  # [input]
    matrix: Floats  # [input, axis]

    @classmethod
    def fit(cls, points: Floats, most_axes: int = _MOST_AXES, slack: Floats | None = None) -> Self:
        """From `points` [row, input]. Wide ones are first projected onto random axes.

        Each direction of `slack` [direction, input] adds its own square to the covariance.
        """
        rows, width = points.shape
        mean = points.mean(axis=0, dtype=np.float64)
        rng = np.random.default_rng(0)  # every fold of a cross-fit must get the same axes
        basis = np.eye(width) if width <= most_axes else rng.standard_normal((width, most_axes))
        centered = points @ basis.astype(points.dtype) - mean @ basis
        covariance = centered.T @ centered / rows
        # The fewer the rows, the less their thin directions can be believed.
        ridge = (0.003 + 0.3 * len(covariance) / rows) * covariance.diagonal().mean() + 1e-8
        if slack is not None:
            covariance += (slack @ basis).T @ (slack @ basis)
        variances, axes = np.linalg.eigh(covariance)
        return cls(mean, basis @ axes / np.sqrt(np.maximum(variances, 0) + ridge))

    def __call__(self, points: Floats) -> Floats:
        return (points - self.mean) @ self.matrix

    def pull(self, gaps: Floats) -> Floats:
        """[row, input] how much of each squared whitened gap one input alone could remove."""
        pulls: Floats = (gaps @ self.matrix.T) ** 2 / (self.matrix**2).sum(axis=1)
        return pulls


@dataclass(frozen=True)
class Prototypes:
    """Cluster means, each with a covariance that is a few axes plus a sphere."""

    centers: Floats  # [prototype, axis]
    precisions: Floats  # [prototype] of the sphere
    slack: Floats  # [prototype, local axis, axis] precision matrix = precision I - slack' slack
    costs: Floats  # [prototype] log determinant less twice the log share of rows; the least is 0

    @classmethod
    def fit(cls, points: Floats, rng: np.random.Generator, added: Floats | float = 0.0) -> Self:
        """From whitened `points` [row, axis]. `added` [axis, axis] widens every covariance."""
        points = _distinct(points, rng)
        cluster = _clusters(points, rng)
        shapes = [_local_shape(points[cluster == number], added) for number in np.unique(cluster)]
        centers, precisions, slack, costs = (np.array(part) for part in zip(*shapes, strict=True))
        return cls(centers, precisions, slack, costs - costs.min())

    def distances(self, points: Floats) -> Floats:
        """[row, prototype] squared local Mahalanobis distance plus the prototype's cost."""
        axes, offsets, owners = self._local_axes
        along = points @ axes
        along -= offsets
        along *= along
        sphere = self.precisions * _squared_distances(points, self.centers)
        squared: Floats = np.maximum(sphere - along @ owners, 0)
        return squared + self.costs

    @cached_property
    def _local_axes(self) -> tuple[Floats, Floats, Floats]:
        """Every local axis, its prototype's center along it, and which prototype that is."""
        count, local, axes = self.slack.shape
        offsets = np.einsum("pla,pa->pl", self.slack, self.centers).ravel()
        return self.slack.reshape(-1, axes).T.copy(), offsets, np.eye(count).repeat(local, axis=0)


def cluster_means(points: Floats, rng: np.random.Generator, rows_each: int) -> Floats:
    """[cluster, axis] of about `rows_each` distinct `points` [row, axis] each, or more."""
    points = _distinct(points, rng)
    cluster = _clusters(points, rng, rows_each)
    return np.array([points[cluster == number].mean(axis=0) for number in np.unique(cluster)])


def _distinct(points: Floats, rng: np.random.Generator) -> Floats:
    keys = (points @ rng.standard_normal(points.shape[1])).astype(np.float32)
    return points[np.unique(keys, return_index=True)[1]]


def _clusters(
    points: Floats, rng: np.random.Generator, rows_each: int = _ROWS_PER_PROTOTYPE
) -> Ints:
    """[row] k-means clusters, less the small ones. scikit-learn's cannot bound their size."""
    count = int(np.clip(len(points) // rows_each, 1, _MOST_PROTOTYPES))
    centers = rng.choice(points, count, replace=False)
    for _ in range(_LLOYD_STEPS):
        nearest = _squared_distances(points, centers).argmin(axis=1)
        belongs = nearest == np.arange(len(centers))[:, None]  # [cluster, row]
        sizes = belongs.sum(axis=1)
        kept = sizes >= min(SMALLEST_CLUSTER, len(points))
        centers = belongs[kept] @ points / sizes[kept, None]
    # Hand the rows of the last small clusters to those kept, which can then only grow.
    strays = ~kept[nearest]
    nearest[strays] = np.flatnonzero(kept)[_squared_distances(points[strays], centers).argmin(1)]
    clusters: Ints = nearest
    return clusters


def _local_shape(points: Floats, added: Floats | float) -> tuple[Floats, float, Floats, float]:
    """One prototype's fields: probabilistic PCA of its rows."""
    rows, axes = points.shape
    center = points.mean(axis=0)
    scatter, directions = np.linalg.eigh((points - center).T @ (points - center) + rows * added)
    variances = (scatter + _PRIOR_ROWS) / (rows + _PRIOR_ROWS)  # rising
    thin = max(axes - _LOCAL_AXES, 1)
    variances[:thin] = sphere = variances[:thin].mean()
    slack = directions[:, thin:] * np.sqrt(np.maximum(1 / sphere - 1 / variances[thin:], 0))
    return center, 1 / sphere, slack.T, np.log(variances).sum() - 2 * np.log(rows)


def _squared_distances(points: Floats, centers: Floats) -> Floats:
    squared: Floats = (points**2).sum(axis=1)[:, None] - 2 * points @ centers.T
    squared += (centers**2).sum(axis=1)
    return squared
