"""Where a cloud of rows lies: its ranges, gaps, covariance and clusters, and never its points."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from dubito.anonymity import SHARED_BY, SMALLEST_CLUSTER, shared_mean, winsorised
from dubito.arrays import Floats, Ints
from dubito.predictive.conformal import FEWEST_ROWS

END_SHARE = 0.005
"""The share of a column's values, at each end, that may be wild."""

MOST_AXES = 64
"""Of a space in which distances are measured."""

_WIDE_GAP = 0.1  # of a column's range
_GRID = 256  # steps in a range, onto which the edges of a gap are rounded
_MOST_CLUSTERS = 32
_LLOYD_STEPS = 6
_LOCAL_AXES = 8  # of a cluster's covariance


def filled(numbers: Floats) -> Floats:
    """Missing cells become the median, which is 0."""
    return np.where(np.isnan(numbers), 0, numbers)


def ends(ordered: Floats) -> tuple[Floats, Floats]:
    """[number] the low and the high end of each sorted column of `ordered` [row, number].

    An end is a mean of the outermost values, so one typo does not move it and it is no single
    row's value. It reaches at least as far as any value that several rows share.
    """
    few = min(SMALLEST_CLUSTER, len(ordered) // 4)
    count = max(few, int(END_SHARE * len(ordered)), 2)
    pulled = winsorised(ordered)
    low, high = shared_mean(pulled[:count]), shared_mean(pulled[-count:])
    values = ordered[SHARED_BY - 1 :]
    is_shared = values == ordered[: len(values)]
    return (
        np.minimum(low, values.min(axis=0, where=is_shared, initial=np.inf)),
        np.maximum(high, values.max(axis=0, where=is_shared, initial=-np.inf)),
    )


def span(low: Floats, high: Floats) -> Floats:
    """[number] the length of each range; 1 for a column that is constant."""
    return np.where(high > low, high - low, 1.0)


@dataclass(frozen=True)
class Gaps:
    """Stretches between neighbouring training values."""

    columns: Ints  # [gap] positions among the numbers
    starts: Floats  # [gap]
    stops: Floats  # [gap]

    @classmethod
    def find(cls, ordered: Floats, low: Floats, high: Floats) -> Self:
        """The wide gaps between the ends of each sorted column of `ordered` [row, number]."""
        inside = np.clip(ordered, low, high)
        rows, columns = np.nonzero(np.diff(inside, axis=0) > _WIDE_GAP * span(low, high))
        # The edges move inwards onto a grid, so that they are not the values of single rows.
        origin, step = low[columns], (high - low)[columns] / _GRID
        starts = np.ceil((inside[rows, columns] - origin) / step)
        stops = np.floor((inside[rows + 1, columns] - origin) / step)
        return cls(columns, origin + step * starts, origin + step * stops)

    def depths(self, numbers: Floats) -> Floats:
        """[row, gap] (x - start)(stop - x) / (stop - start) in a gap, and 0 outside it.

        Near an edge that is the distance from it, and in the middle a quarter of the width.
        """
        past = numbers[:, self.columns] - self.starts
        return np.maximum(past - past * past / (self.stops - self.starts), 0)


class Affine(NamedTuple):
    """points @ matrix + shift"""

    matrix: Floats
    shift: Floats

    def __call__(self, points: Floats) -> Floats:
        mapped: Floats = points @ self.matrix
        mapped += self.shift
        return mapped

    def after(self, first: "Affine") -> "Affine":
        """The two as one map."""
        return Affine(first.matrix @ self.matrix, self(first.shift))


@dataclass(frozen=True)
class Whitening:
    """An affine map after which length is Mahalanobis distance."""

    mean: Floats  # [input]
    matrix: Floats  # [input, axis]

    @classmethod
    def fit(
        cls,
        points: Floats,
        most_axes: int = MOST_AXES,
        slack: Floats | None = None,
        ridge_rows: int = 0,
    ) -> Self:
        """From `points` [row, input]. Wide ones are first projected onto random axes.

        Each direction of `slack` [direction, input] adds its own square to the covariance. The
        ridge is that for `ridge_rows`, or else for these.
        """
        rows, width = points.shape
        mean = points.mean(axis=0, dtype=np.float64)
        rng = np.random.default_rng(0)  # every fold of a cross-fit must get the same axes
        basis = np.eye(width) if width <= most_axes else rng.standard_normal((width, most_axes))
        centered = points @ basis.astype(points.dtype) - mean @ basis
        covariance = centered.T @ centered / rows
        # Few rows underestimate the smallest variances, so they get a larger ridge.
        share = 0.003 + 0.3 * len(covariance) / (ridge_rows or rows)
        ridge = share * covariance.diagonal().mean() + 1e-8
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
        shapes = [_local_shape(cluster, added) for cluster in clusters(points, rng)]
        centers, precisions, slack, costs = (np.array(part) for part in zip(*shapes, strict=True))
        return cls(centers, precisions, slack, costs - costs.min())

    def distances(self, lengths: Floats, across: Floats, along: Floats) -> Floats:
        """[row, prototype] squared local Mahalanobis distance plus the prototype's cost.

        It takes the whitened points' squared `lengths` [row, 1], and their images under `maps`.
        """
        count, local, _ = self.slack.shape
        squared = self.precisions * lengths + across
        if local:
            squared -= (along * along).reshape(-1, local, count).sum(axis=1)
        return np.maximum(squared, 0) + self.costs

    @cached_property
    def maps(self) -> tuple[Affine, Affine]:
        """Two maps of a point: to the linear term of each sphere, and onto each local axis."""
        squares = self.precisions * (self.centers**2).sum(axis=1)
        offsets = np.einsum("pla,pa->lp", self.slack, self.centers).ravel()
        axes = self.slack.transpose(2, 1, 0).reshape(self.centers.shape[1], -1)
        return Affine(-2 * self.centers.T * self.precisions, squares), Affine(axes, -offsets)


def clusters(points: Floats, rng: np.random.Generator) -> list[Floats]:
    """The distinct `points` [row, axis] of each k-means cluster.

    A cluster is never so small that its mean would reveal a row, which scikit-learn cannot promise.
    """
    keys = (points @ rng.standard_normal(points.shape[1])).astype(np.float32)
    points = points[np.unique(keys, return_index=True)[1]]
    count = int(np.clip(len(points) // FEWEST_ROWS, 1, _MOST_CLUSTERS))
    centers = rng.choice(points, count, replace=False)
    for _ in range(_LLOYD_STEPS):
        nearest = squared_distances(points, centers).argmin(axis=1)
        belongs = nearest == np.arange(len(centers))[:, None]  # [cluster, row]
        sizes = belongs.sum(axis=1)
        kept = sizes >= min(SMALLEST_CLUSTER, len(points))
        centers = belongs[kept] @ points / sizes[kept, None]
    # Hand the rows of the last small clusters to those kept, which can then only grow.
    strays = ~kept[nearest]
    nearest[strays] = np.flatnonzero(kept)[squared_distances(points[strays], centers).argmin(1)]
    return [points[nearest == number] for number in np.flatnonzero(kept)]


def _local_shape(points: Floats, added: Floats | float) -> tuple[Floats, float, Floats, float]:
    """One prototype's fields: probabilistic PCA of its rows."""
    rows, axes = points.shape
    center = points.mean(axis=0)
    scatter, directions = np.linalg.eigh((points - center).T @ (points - center) + rows * added)
    variances = (scatter + 1) / (rows + 1)  # rising; as if with one more row from the whole cloud
    thin = max(axes - _LOCAL_AXES, 1)
    variances[:thin] = sphere = variances[:thin].mean()
    slack = directions[:, thin:] * np.sqrt(np.maximum(1 / sphere - 1 / variances[thin:], 0))
    return center, 1 / sphere, slack.T, np.log(variances).sum() - 2 * np.log(rows)


def squared_distances(points: Floats, centers: Floats) -> Floats:
    """[row, center]"""
    squared: Floats = (points**2).sum(axis=1)[:, None] - 2 * points @ centers.T
    squared += (centers**2).sum(axis=1)
    return squared
