"""Rows in the layout and the scale that the user's own network takes: one array for each input."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import pandas as pd

from dubito.arrays import Array, Ints
from dubito.errors import InputError

Axes: TypeAlias = tuple[str, ...]
"""For each axis of a row, its name if it may have any length, and else "". () if none may."""

_VALUES_PER_BATCH, _MOST_ROWS = 256 * 3 * 32 * 32, 256
_VALUES_PER_TOKEN = 128  # a whole number usually becomes a long vector


@dataclass(frozen=True, eq=False)
class EncodedTensors:
    """In memory, or mapped from a file. Where an input's rows differ in shape, each is an array."""

    values: tuple[Array, ...]  # for each input, [stored row, ...] or [stored row] of arrays
    chosen: Ints | None = None  # [row] positions in `values`; None for all of them
    axes: tuple[Axes, ...] = ()  # for each input

    row_block: ClassVar[int] = 1  # padding would multiply the cost of answering one row
    table: ClassVar[None] = None
    statistics: ClassVar[None] = None
    columns: ClassVar[int] = 0

    def __len__(self) -> int:
        return len(self.values[0] if self.chosen is None else self.chosen)

    @property
    def is_ragged(self) -> bool:
        """Whether the stored rows differ in shape."""
        return any(part.dtype == object for part in self.values)

    @property
    def is_free(self) -> bool:
        """Whether some axis may have any length."""
        return any(map(any, self.axes))

    @property
    def batch_size(self) -> int:
        """The most rows to run through a network at once. Ragged ones go alone, and unpadded."""
        if self.is_ragged:
            return 1
        size = sum(
            math.prod(part.shape[1:]) * (_VALUES_PER_TOKEN if part.dtype.kind == "i" else 1)
            for part in self.values
        )
        return int(np.clip(_VALUES_PER_BATCH // max(size, 1), 1, _MOST_ROWS))

    def take(self, rows: Array | slice) -> Self:
        """The rows at these positions. No value is copied."""
        positions = np.arange(len(self)) if self.chosen is None else self.chosen
        return replace(self, chosen=positions[rows])

    def typical(self, count: int) -> Self:
        """So many rows of about the median size."""
        order = np.argsort(sum(shapes.prod(axis=1) for shapes in self.shapes()), kind="stable")
        return self.take(order[max(len(self) - count, 0) // 2 :][:count])

    def extremes(self) -> Self:
        """The shortest and the longest rows, along each axis of each input."""
        ends = [f(shapes, 0) for shapes in self.shapes() for f in (np.argmin, np.argmax)]
        return self.take(np.unique(np.concatenate(ends)))

    def shapes(self) -> list[Ints]:
        """For each input, [row, axis] the shape of each row."""
        positions = self.take(slice(None)).chosen
        return [
            np.array([row.shape for row in part[positions]])
            if part.dtype == object
            else np.tile(np.array(part.shape[1:], int), (len(self), 1))
            for part in self.values
        ]

    def feeds(self) -> dict[str, Array]:
        """The inputs of a frozen network's graph, by name. Zeros pad rows to the longest."""
        names = ("inputs", *(f"inputs_{i}" for i in range(1, len(self.values))))
        return dict(zip(names, map(self._batch, self.values), strict=True))

    arrays = feeds

    def with_arrays(self, *values: Array) -> Self:
        """Other rows of this kind, from their `arrays`."""
        return type(self)(values, None, self.axes)

    def padded(self) -> Self:
        """With one shape for all the rows."""
        return self.with_arrays(*self.feeds().values()) if self.is_ragged else self

    def shuffled(self, rng: np.random.Generator) -> Self:
        """Each value comes from the same place in some other row."""
        return self.with_arrays(*(rng.permuted(x, axis=0) for x in self.feeds().values()))

    def load(self) -> Array:
        """[row, value] float32: all the inputs, flat and side by side."""
        parts = (x.reshape(len(x), math.prod(x.shape[1:])) for x in self.feeds().values())
        return np.hstack([*parts], dtype=np.float32)

    def batches(self) -> Iterator[Array]:
        """The same as `load`, a bounded part at a time."""
        return (chunk.load() for chunk in chunks(self.padded()))

    def patterns(self) -> Ints:
        """[row] dense ids, equal for identical rows."""
        digests = [
            hashlib.sha256(b"".join(part.tobytes() for part in row)).digest()
            for chunk in chunks(self)
            for row in zip(*chunk.feeds().values(), strict=True)
        ]
        return pd.factorize(np.array(digests, dtype=object))[0]

    def _batch(self, part: Array) -> Array:
        rows = part if self.chosen is None else part[self.chosen]
        if part.dtype != object:
            return rows.astype(rows.dtype, order="C", copy=False)
        longest = np.max([row.shape for row in (rows if len(rows) else part[:1])], axis=0)
        batch = np.zeros((len(rows), *longest), part[0].dtype)
        for place, row in zip(batch, rows, strict=True):
            place[tuple(map(slice, row.shape))] = row
        return batch


def chunks(rows: Any) -> Iterator[Any]:
    """Tensors or images, as many at a time as a network may take."""
    size = rows.batch_size
    return (rows.take(slice(start, start + size)) for start in range(0, len(rows), size))


@contextmanager
def refusing_length(rows: object) -> Iterator[None]:
    """Around a network's pass over these rows. Only a failure shows where a free axis ends."""
    try:
        yield
    except Exception as error:  # the errors of PyTorch and ONNX Runtime share no other base
        if not (isinstance(rows, EncodedTensors) and rows.is_free):
            raise
        pairs = zip(rows.feeds().values(), rows.axes, strict=True)
        shapes = ", ".join(dict.fromkeys(str(x.shape[1:]) for x, axes in pairs if any(axes)))
        raise InputError(
            f"The network fails on a row of shape {shapes}. Shorten rows that are longer than its "
            "table of positions, and pad those that are shorter than its kernels."
        ) from error


def row_shapes(rows: object, arrays: Mapping[str, Array]) -> dict[str, list[int | str]]:
    """The shape of one row of each of `arrays`, with a name for each axis that is free."""
    axes = rows.axes if isinstance(rows, EncodedTensors) else ()
    return {
        key: [name or length for length, name in zip_longest(arrays[key].shape[1:], own or ())]
        for key, own in zip_longest(arrays, axes)
    }
