"""Tables, images and tensors as arrays: what the networks and the novelty signals see."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self, TypeAlias

import numpy as np
import pandas as pd

from dubito.arrays import Array, Floats, Ints, Pixels
from dubito.data.images.statistics import pixel_statistics

UNSEEN = 0
"""The code of a category that the training rows did not have."""

FARTHEST = 1e6
"""Scaled numbers, infinities included, are clipped to this distance from zero."""

_CELLS_PER_BATCH = 4_000_000
_PIXELS_PER_BATCH = 256 * 32 * 32  # each pixel becomes hundreds of activations
_VALUES_PER_BATCH, _FEWEST_VALUES = 3 * _PIXELS_PER_BATCH, 3 * 32 * 32  # a token may become as many


@dataclass(frozen=True)
class DateLayout:
    """A date's numbers: its trend, then a sine and a cosine for each cycle."""

    trend: int  # its position among the numbers
    day: float  # the length of one day, in the trend's units
    cycles: tuple[tuple[float, int], ...]  # the days of each, and its steps, such as 12 months


@dataclass(frozen=True)
class TableLayout:
    """What each encoded column is. One of the user's columns may give several, as a date does."""

    number_sources: tuple[str, ...]  # the user's column behind each number
    category_sources: tuple[str, ...]  # the user's column behind each code
    cardinalities: tuple[int, ...]  # codes of each category, UNSEEN included
    dates: tuple[DateLayout, ...] = ()  # those on the calendar; a time of day alone is not
    new_codes: tuple[int, ...] = ()  # of each category: the code that a new value gets
    pooled_codes: tuple[int, ...] = ()  # the code that its rarer levels share, or the one above


@dataclass(frozen=True)
class EncodedTable:
    """Rows of scaled numbers and category codes."""

    numbers: Floats  # [row, number] float32: less the median, over a robust scale; NaN if missing
    codes: Ints  # [row, category] int64; a missing cell is a level if training rows had one
    layout: TableLayout

    # A batch is padded to whole blocks: kernels round a lone row and a ragged end differently.
    row_block: ClassVar[int] = 8

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def table(self) -> Self:
        """The columns, for whatever looks at them one by one."""
        return self

    @property
    def statistics(self) -> Floats | None:
        """Those of the pixels, if the rows stand for images."""
        return None

    @property
    def columns(self) -> int:
        """How many encoded columns there are."""
        return int(self.numbers.shape[1] + self.codes.shape[1])

    @property
    def batch_size(self) -> int:
        """The most rows to run through a network at once."""
        return max(_CELLS_PER_BATCH // self.columns, 1)

    def take(self, rows: Array | slice) -> Self:
        """The rows at these positions."""
        return type(self)(self.numbers[rows], self.codes[rows], self.layout)

    def feeds(self) -> dict[str, Array]:
        """The inputs of a frozen network's graph, by name."""
        return {
            "numbers": self.numbers.astype(np.float32, copy=False),
            "codes": self.codes.astype(np.int64, copy=False),
        }

    def patterns(self) -> Ints:
        """[row] dense ids, equal for rows that the network cannot tell apart."""
        # Bytes are compared, so give NaN and zero one form each.
        numbers = np.where(np.isnan(self.numbers), np.inf, self.numbers + 0.0)
        cells = np.hstack([numbers, self.codes], dtype=np.float32, casting="unsafe")
        rows = np.ascontiguousarray(cells).view(f"V{cells.itemsize * cells.shape[1]}").ravel()
        return pd.factorize(np.unique(rows, return_inverse=True)[1])[0]


@dataclass(frozen=True, eq=False)
class _Stack:
    """Rows of one shape, in memory or mapped from a file."""

    values: Array  # [stored row, ...]
    chosen: Ints | None = None  # [row] positions in `values`; None for all of them

    feed: ClassVar[str]  # the name of the graph's input
    row_block: ClassVar[int] = 1  # padding would multiply the cost of answering one image
    table: ClassVar[None] = None
    columns: ClassVar[int] = 0

    def __len__(self) -> int:
        return len(self.values if self.chosen is None else self.chosen)

    @property
    def batch_size(self) -> int:
        """The most rows to run through a network at once."""
        return max(_VALUES_PER_BATCH // max(math.prod(self.values.shape[1:]), _FEWEST_VALUES), 1)

    def take(self, rows: Array | slice) -> Self:
        """The rows at these positions. No value is copied."""
        return type(self)(self.values, self._positions()[rows])

    def load(self) -> Array:
        """[row, ...] a copy in memory."""
        return np.ascontiguousarray(self.values[self._positions()])

    def batches(self) -> Iterator[Array]:
        """The same as `load`, a bounded part at a time."""
        for start in range(0, len(self), self.batch_size):
            yield self.take(slice(start, start + self.batch_size)).load()

    def feeds(self) -> dict[str, Array]:
        """The inputs of a frozen network's graph, by name."""
        is_whole = self.chosen is None
        return {self.feed: np.ascontiguousarray(self.values) if is_whole else self.load()}

    def patterns(self) -> Ints:
        """[row] dense ids, equal for identical rows."""
        digests = [
            hashlib.sha256(row.tobytes()).digest() for part in self.batches() for row in part
        ]
        ids = {digest: number for number, digest in enumerate(dict.fromkeys(digests))}
        return np.array([ids[digest] for digest in digests], dtype=np.int64)

    def _positions(self) -> Ints:
        return np.arange(len(self.values)) if self.chosen is None else self.chosen


class EncodedTensors(_Stack):
    """Rows in the layout and the scale that the user's own network takes."""

    feed = "inputs"
    statistics = None


class EncodedImages(_Stack):
    """Images of one size. Each image is a row."""

    feed = "images"

    @property
    def pixels(self) -> Pixels:
        """[stored image, height, width, channel] with 1 or 3 channels."""
        return self.values

    @property
    def shape(self) -> tuple[int, int, int]:
        """Height, width and channels."""
        _, height, width, channels = self.pixels.shape
        return height, width, channels

    @property
    def batch_size(self) -> int:
        """The most images to run through a network at once."""
        height, width, _ = self.shape
        return max(_PIXELS_PER_BATCH // (height * width), 1)

    @property
    def statistics(self) -> Floats:
        """[row, statistic] of the pixels."""
        return pixel_statistics(self.pixels if self.chosen is None else self.load())


Encoded: TypeAlias = EncodedTable | EncodedImages | EncodedTensors
