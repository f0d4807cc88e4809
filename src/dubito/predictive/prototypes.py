"""A few made-up rows that stand for a table, with equal weight: the background of `explain`.

Plain cluster means would be too alike, and would all have the commonest level of a category. So
the clusters give only the order. Each column is sorted and cut into as many slices as there are
clusters, and the cluster with the lowest values takes the mean of the lowest slice. The prototypes
then have the table's means, most of its spread, and roughly its correlations.
"""

import numpy as np

from dubito.anonymity import SMALLEST_CLUSTER, shared_mean, winsorised
from dubito.arrays import Floats, Ints
from dubito.data.encoded import EncodedTable

_MOST = 16
_MOST_CLUSTERED = 200  # columns
_WILD_SHARE = 0.002  # of the values at each end, which are pulled in before averaging
_POWER_STEPS = 20


def prototypes(table: EncodedTable) -> EncodedTable:
    """Up to 16, each an average of at least 10 rows. A table of fewer rows has none."""
    if len(table) < SMALLEST_CLUSTER:
        return table.take(slice(0))
    points = _points(table)
    clusters: list[Ints] = [np.arange(len(table))]
    while len(clusters) < _MOST and min(map(len, clusters)) >= 2 * SMALLEST_CLUSTER:
        clusters = [half for rows in clusters for half in _halves(points, rows)]
    numbers = np.array([_slice_means(values, clusters) for values in table.numbers.T], np.float32)
    codes = np.array([_levels(codes, clusters) for codes in table.codes.T], np.int64)
    shape = -1, len(clusters)  # a table may have no numbers, or no categories
    return EncodedTable(numbers.reshape(shape).T, codes.reshape(shape).T, table.layout)


def _points(table: EncodedTable) -> Floats:
    """[row, axis] standardised numbers, and whether each category has its commonest level."""
    usual = [codes == np.bincount(codes).argmax() for codes in table.codes.T[:_MOST_CLUSTERED]]
    numbers = np.clip(np.nan_to_num(table.numbers[:, :_MOST_CLUSTERED]), -3, 3)
    points = np.column_stack([numbers, *usual])
    standardised: Floats = points / np.maximum(points.std(axis=0), 0.1)
    return standardised


def _halves(points: Floats, rows: Ints) -> list[Ints]:
    """`rows` cut at the median of their first principal component."""
    centered = points[rows] - points[rows].mean(axis=0)
    scatter, axis = centered.T @ centered, np.linspace(1, 2, points.shape[1])
    for _ in range(_POWER_STEPS):
        axis = scatter @ axis
        axis /= np.abs(axis).max() or 1
    return np.array_split(rows[np.argsort(centered @ axis, kind="stable")], 2)


def _slice_means(values: Floats, clusters: list[Ints]) -> Floats:
    """[cluster] with gaps in as large a share as the column has them."""
    is_gap, means = np.isnan(values), np.full(len(clusters), np.nan)
    known = np.sort(values[~is_gap])
    slices = min(round(len(clusters) * len(known) / len(values)), len(known) // SMALLEST_CLUSTER)
    if not slices:
        return means
    filled = np.argsort([is_gap[rows].mean() for rows in clusters], kind="stable")[:slices]
    centers = [np.nan_to_num(values[clusters[cluster]]).mean() for cluster in filled]
    wild = int(_WILD_SHARE * len(known))
    known = winsorised(np.clip(known, known[wild], known[-1 - wild]))
    rising = [shared_mean(part) for part in np.array_split(known, slices)]
    means[filled[np.argsort(centers, kind="stable")]] = rising
    return means


def _levels(codes: Ints, clusters: list[Ints]) -> Ints:
    """[cluster] levels in their shares, each given to the clusters where it is commonest."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and only a fit needs it

    counts = np.bincount(codes)
    by_frequency = np.argsort(-counts, kind="stable")
    middles = (np.arange(len(clusters)) + 0.5) * len(codes) / len(clusters)
    places = by_frequency[np.searchsorted(np.cumsum(counts[by_frequency]), middles)]
    overlap = [np.bincount(codes[rows], minlength=len(counts))[places] for rows in clusters]
    levels: Ints = places[linear_sum_assignment(overlap, maximize=True)[1]]
    return levels
