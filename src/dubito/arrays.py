"""The array types that cross the parts of the package, and two operations that NumPy lacks."""

from functools import singledispatch
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]
Ints: TypeAlias = NDArray[np.integer[Any]]
Bools: TypeAlias = NDArray[np.bool_]
Pixels: TypeAlias = NDArray[np.uint8]
Array: TypeAlias = NDArray[Any]


@singledispatch
def looked_up(positions: Any, table: Array) -> Array:
    """`table[positions]`, as a function, which an export can follow where it cannot an index."""
    entries: Array = table[positions]
    return entries


def group_maxima(values: Floats, groups: Ints) -> Floats:
    """[row, group] the largest of `values` [row, column] in each of `groups` [column], from 0."""
    sizes = np.bincount(groups)
    within = np.minimum(np.arange(sizes.max(initial=1))[:, None], sizes - 1)  # the last repeats
    members = np.argsort(groups, kind="stable")[np.cumsum(sizes) - sizes + within]
    largest: Floats = values[:, members].max(axis=1)
    return largest
