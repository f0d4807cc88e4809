"""Values that the reference rows did have, but seldom. Such a value alone is not strange.

A level with a share p lies at a squared Mahalanobis distance of 1 / p. Widening the covariance
towards it brings it in, and leaves distances in other directions as they are.
"""

from collections.abc import Iterator

import numpy as np

from dubito.anonymity import SMALLEST_CLUSTER
from dubito.arrays import Bools, Floats, Ints
from dubito.data.encoded import EncodedTable
from dubito.predictive.support import filled

_MOST_LEVELS = 16  # of one category, in distances; its other levels count as one
_FEW_VALUES = 8  # a number with no more is a set of levels
_SPIKE = 0.8  # a number that is one value this often has two levels: that value, and any other
_FAR = 3.0  # standard deviations; a level of one row in ten lies there
_SELDOM = 0.02  # of the rows: too few for a cluster
_MOST_RARE = 256


def common_levels(table: EncodedTable, slot: int) -> Ints:
    """The codes of a category that distances tell apart: those whose share new rows will repeat.

    A level that is among the commonest by luck will have fewer rows, and a shared code more.
    """
    counts = np.bincount(table.codes[:, slot], minlength=table.layout.cardinalities[slot])
    counts[[table.layout.new_codes[slot], table.layout.pooled_codes[slot]]] = 0
    order = np.argsort(-counts, kind="stable")
    cut = counts[order[_MOST_LEVELS:]].max(initial=0)
    return order[counts[order] > cut + _FAR * np.sqrt(cut)]


def rare_directions(
    table: EncodedTable, whole: EncodedTable, points: Floats, owners: Ints
) -> tuple[Floats, Floats]:
    """[direction, axis] to widen the covariance of `points` [row, axis] by, and a cluster's.

    `owners` [axis] are the encoded columns behind the axes. Each rare value gives the way to its
    rows on its own axes, and on all axes unless the rows are so few that this would reveal them.
    It has no cluster of its own, so the others must not insist on their level of its column.
    """
    present = (value for value in _rare_values(table, whole) if value[1].any())
    rarest = sorted(present, key=lambda value: value[1].sum())[:_MOST_RARE]
    center, spread = points.mean(axis=0), points.std(axis=0)
    directions = [np.empty((0, len(center)))]
    for column, rows, levels in rarest:
        shift = (points[rows].mean(axis=0) - center) * np.sqrt(2 / levels)
        directions.append(shift * (owners == column))
        if rows.sum() >= SMALLEST_CLUSTER:
            directions.append(shift)
    axes = np.flatnonzero(np.isin(owners, [column for column, _, _ in rarest]))
    loose = spread * (np.arange(len(center)) == axes[:, None])
    return np.vstack(directions), np.vstack([*directions, loose])


def _rare_values(table: EncodedTable, whole: EncodedTable) -> Iterator[tuple[int, Bools, int]]:
    """Those of `whole`: each one's encoded column, its rows in `table`, and its column's levels."""
    numbers, own = filled(whole.numbers), filled(table.numbers)
    distinct = 1 + np.count_nonzero(np.diff(np.sort(numbers, axis=0), axis=0), axis=0)
    has_spike = (numbers == 0).mean(axis=0) >= _SPIKE  # 0 is the median
    for column in np.flatnonzero((distinct <= _FEW_VALUES) | has_spike).tolist():
        values, cells = numbers[:, column], own[:, column]
        if distinct[column] > _FEW_VALUES:
            values, cells = ((part != 0).astype(np.float32) for part in (values, cells))
        levels, counts = np.unique(values, return_counts=True)
        is_far = np.abs(levels - values.mean()) > _FAR * values.std()
        for level in levels[is_far | (counts < _SELDOM * len(values))]:
            yield column, cells == level, len(levels)
    for slot, both in enumerate(zip(whole.codes.T, table.codes.T, strict=True)):
        common = common_levels(whole, slot)
        codes, kept = (np.where(np.isin(part, common), part, -1) for part in both)
        levels, counts = np.unique(codes, return_counts=True)
        for level in levels[counts < len(codes) / max(2 * len(levels), 1 + _FAR**2)]:
            yield numbers.shape[1] + slot, kept == level, len(levels)
