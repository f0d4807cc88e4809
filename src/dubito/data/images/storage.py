"""Keeping an array that arrives in pieces: in memory, or on disk if it is large."""

import math
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np

from dubito.arrays import Array
from dubito.errors import InputError

BLOCK = 2**20
MOST_IN_MEMORY = 512 * 2**20
MAX_STORED_BYTES = 64 * 2**30


def store(pieces: Iterable[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """The array whose bytes these are. EOFError if there are more or fewer than its shape needs."""
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_STORED_BYTES:
        raise InputError(
            f"The images would take {size / 2**30:,.0f} GB, and the limit is "
            f"{MAX_STORED_BYTES // 2**30} GB. Use fewer, or a smaller --image-size (image_size)."
        )
    pieces = _exactly(size, pieces)
    if size <= MOST_IN_MEMORY:
        content = bytearray()
        for piece in pieces:
            content += piece
        return np.frombuffer(content, dtype).reshape(shape)
    # The file has no name, so it goes with the last array that maps it, however the process ends.
    with tempfile.TemporaryFile() as file:
        for piece in pieces:
            try:
                file.write(piece)  # through the map, a full disk would be a crash and not an error
            except OSError as error:
                raise InputError(
                    f"Cannot keep {size / 2**20:,.0f} MB of images in {tempfile.gettempdir()}: "
                    f"{error.strerror}. Set TMPDIR to a folder with more room."
                ) from error
        file.flush()
        return np.memmap(file, dtype, "r", shape=shape)


def _exactly(size: int, pieces: Iterable[bytes]) -> Iterable[bytes]:
    seen = 0
    for piece in pieces:
        seen += len(piece)
        if seen > size:
            break
        yield piece
    if seen != size:
        raise EOFError(f"it does not hold the {size:,} bytes that it announces")
