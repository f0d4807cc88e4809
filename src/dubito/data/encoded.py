"""Tables and images as arrays: what the networks and the novelty signals see."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self, TypeAlias

import numpy as np
import pandas as pd

from dubito.arrays import Array, Floats, Ints, Pixels

UNSEEN = 0
"""The code of a category that the training rows did not have."""

FARTHEST = 1e6
"""Scaled numbers, infinities included, are clipped to this distance from zero."""

_CELLS_PER_BATCH = 4_000_000
_PIXELS_PER_BATCH = 256 * 32 * 32  # each pixel becomes hundreds of activations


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
class EncodedImages:
    """Images of one size, in memory or mapped from a file. Each image is a row."""

    pixels: Pixels  # [stored image, height, width, channel] with 1 or 3 channels
    chosen: Ints | None = None  # [row] positions in `pixels`; None for all of them

    row_block: ClassVar[int] = 1  # padding would multiply the cost of answering one image
    table: ClassVar[None] = None
    columns: ClassVar[int] = 0

    def __len__(self) -> int:
        return len(self.pixels if self.chosen is None else self.chosen)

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

    def take(self, rows: Array | slice) -> Self:
        """The images at these positions. No pixel is copied."""
        return type(self)(self.pixels, self._positions()[rows])

    def load(self) -> Pixels:
        """[row, height, width, channel] a copy in memory."""
        return np.ascontiguousarray(self.pixels[self._positions()])

    def batches(self) -> Iterator[Pixels]:
        """The same as `load`, a bounded part at a time."""
        for start in range(0, len(self), self.batch_size):
            yield self.take(slice(start, start + self.batch_size)).load()

    def feeds(self) -> dict[str, Array]:
        """The inputs of a frozen network's graph, by name."""
        return {"images": np.ascontiguousarray(self.pixels) if self.chosen is None else self.load()}

    def patterns(self) -> Ints:
        """[row] dense ids, equal for identical images."""
        digests = [
            hashlib.sha256(image.tobytes()).digest() for batch in self.batches() for image in batch
        ]
        ids = {digest: number for number, digest in enumerate(dict.fromkeys(digests))}
        return np.array([ids[digest] for digest in digests], dtype=np.int64)

    def _positions(self) -> Ints:
        return np.arange(len(self.pixels)) if self.chosen is None else self.chosen


Encoded: TypeAlias = EncodedTable | EncodedImages
