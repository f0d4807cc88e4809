"""The array types that cross the parts of the package, and operations that NumPy lacks."""

import tempfile
from collections.abc import Callable, Iterable
from functools import singledispatch
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dubito.errors import InputError

Floats: TypeAlias = NDArray[np.floating[Any]]
Ints: TypeAlias = NDArray[np.integer[Any]]
Bools: TypeAlias = NDArray[np.bool_]
Pixels: TypeAlias = NDArray[np.uint8]
Array: TypeAlias = NDArray[Any]

MOST_IN_MEMORY = 512 * 2**20


@singledispatch
def looked_up(positions: Any, table: Array) -> Array:
    """`table[positions]`, as a function, since a traced array cannot index a NumPy one."""
    entries: Array = table[positions]
    return entries


@singledispatch
def where_needed(is_needed: Any, compute: Callable[[], Array], otherwise: Array) -> Array:
    """[row, column] `compute()` in the rows that need it. If none does, it is not run.

    A traced formula cannot branch, but its graph can.
    """
    return np.where(is_needed[:, None], compute(), otherwise) if is_needed.any() else otherwise


def group_maxima(values: Floats, groups: Ints) -> Floats:
    """[row, group] the largest of `values` [row, column] in each of `groups` [column], from 0."""
    sizes = np.bincount(groups)
    if np.array_equal(groups, np.arange(len(groups))):
        return values
    within = np.minimum(np.arange(sizes.max(initial=1))[:, None], sizes - 1)  # the last repeats
    members = np.argsort(groups, kind="stable")[np.cumsum(sizes) - sizes + within]
    largest: Floats = values[:, members].max(axis=1)
    return largest


def spooled(pieces: Iterable[bytes]) -> Array:
    """[byte] the pieces end to end: in memory or, if they are large, mapped from a file."""
    content, rest = bytearray(), iter(pieces)
    while len(content) <= MOST_IN_MEMORY:
        if (piece := next(rest, None)) is None:
            return np.frombuffer(content, np.uint8)
        content += piece
    # The file has no name, so the system frees it with its last map, however the process ends.
    with tempfile.TemporaryFile() as file:
        for block in chain[bytes | bytearray]([content], rest):
            try:
                file.write(block)  # through the map, a full disk would be a crash and not an error
            except OSError as error:
                raise InputError(
                    f"Cannot keep the inputs in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with more room."
                ) from error
        file.flush()
        return np.memmap(file, np.uint8, "r")
