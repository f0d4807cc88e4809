"""Tables, images and tensors as the arrays that a network sees, and the contract of a schema."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd

from dubito.arrays import Array, Bools, Floats, Ints, Pixels
from dubito.data.pictures import pixel_statistics
from dubito.data.terms import Bag, Encoder, TermLayout
from dubito.errors import InputError

if TYPE_CHECKING:
    from dubito.data.features import Backbone
    from dubito.data.table import TableSchema

UNSEEN = 0
"""The code of a category that the training rows did not have."""

FARTHEST = 1e6
"""Scaled numbers, infinities included, are clipped to this distance from zero."""

Axes: TypeAlias = tuple[str, ...]
"""For each axis of a row, a name if its length is free, and else "". It is () if none is free."""

_CELLS_PER_BATCH = 4_000_000
_CELLS_OF_SLOT = 16  # since each term becomes a vector
_PIXELS_PER_BATCH = 256 * 32 * 32  # each pixel becomes hundreds of activations
_VALUES_PER_BATCH, _MOST_ROWS = 256 * 3 * 32 * 32, 256
_VALUES_PER_TOKEN = 128  # a whole number usually becomes a long vector
_PROBED_VALUES, _FEWEST_PROBES, _MOST_PROBES = 64 * 32 * 32, 3, 64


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
    terms: TermLayout | None = None  # of the texts and the long categories
    directions: tuple[int, ...] = ()  # of each number: 1 or -1 if it is monotone, else 0
    exposure: int | None = None  # its position among the numbers

    @property
    def is_free(self) -> Bools:
        """[number] whether its effect is the network's to learn: not monotone, nor an exposure."""
        stated = [*np.flatnonzero(self.directions), self.exposure]
        return np.array([i not in stated for i in range(len(self.number_sources))], bool)

    @property
    def texts(self) -> list[Bag]:
        """Where the terms of each text lie."""
        return self.terms.texts if self.terms else []


@dataclass(frozen=True)
class EncodedTable:
    """Rows of scaled numbers, category codes and any terms."""

    numbers: Floats  # [row, number] float32: less the median, over a robust scale; NaN if missing
    codes: Ints  # [row, category] int64; a missing cell is a level if training rows had one
    layout: TableLayout
    terms: Ints | None = field(default=None, kw_only=True)  # [row, slot] int32

    # A batch is padded to whole blocks: kernels round a lone row and a ragged end differently.
    row_block: ClassVar[int] = 8
    has_named_columns: ClassVar[bool] = True

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def table(self) -> Self:
        """The rows as a table. Images and tensors have None."""
        return self

    @property
    def statistics(self) -> Floats | None:
        """[row, statistic] of the pixels, if the rows are the features of images."""
        return None

    @property
    def columns(self) -> int:
        """How many encoded columns there are."""
        return int(self.numbers.shape[1] + self.codes.shape[1])

    @property
    def batch_size(self) -> int:
        """The most rows to run through a network at once."""
        slots = 0 if self.terms is None else self.terms.shape[1]
        return max(_CELLS_PER_BATCH // (self.columns + _CELLS_OF_SLOT * slots), 1)

    def take(self, rows: Array | slice) -> Self:
        """The rows at these positions."""
        terms = None if self.terms is None else self.terms[rows]
        return type(self)(self.numbers[rows], self.codes[rows], self.layout, terms=terms)

    def without_stated(self) -> Self:
        """With 0 for each monotone number and for the exposure. Gaps stay."""
        is_stated = any(self.layout.directions) or self.layout.exposure is not None
        return replace(self, numbers=self.numbers * self.layout.is_free) if is_stated else self

    def without_terms(self, columns: Bools) -> Self:
        """Without the terms of these `columns` [number + category], whose codes may be replaced."""
        if self.terms is None or self.layout.terms is None:
            return self
        is_kept = ~columns[self.layout.terms.columns]
        return replace(self, terms=self.terms * is_kept.astype(np.int32))

    def feeds(self) -> dict[str, Array]:
        """The inputs of a frozen network's graph, by name."""
        feeds: dict[str, Array] = {
            "numbers": self.numbers.astype(np.float32, copy=False),
            "codes": self.codes.astype(np.int64, copy=False),
        }
        return feeds if self.terms is None else feeds | {"terms": self.terms}

    def arrays(self) -> dict[str, Array]:
        """All that it holds of its rows, by name."""
        return self.feeds() | ({} if self.statistics is None else {"statistics": self.statistics})

    def with_arrays(self, *arrays: Any) -> Self:
        """Other rows of this kind, from their `arrays`."""
        return replace(self, **dict(zip(self.arrays(), arrays, strict=True)))

    def text(self, number: int) -> tuple[Bag, Ints]:
        """Where the terms of one of the texts lie, and their ids [row, slot]."""
        assert self.terms is not None
        bag = self.layout.texts[number]
        return bag, self.terms[:, bag.slots]

    def with_axes(self, phrases: Sequence[str], encoder: Encoder | None) -> Self:
        """As training rows, whose layout has the axes of their texts. See `TermLayout`."""
        assert self.layout.terms is not None
        assert self.terms is not None
        terms = self.layout.terms.with_axes(self.terms, phrases, encoder)
        return replace(self, layout=replace(self.layout, terms=terms))

    def patterns(self) -> Ints:
        """[row] dense ids, equal for rows that the network cannot tell apart."""
        # Bytes are compared, so give NaN and zero one form each.
        numbers, *others = self.feeds().values()
        numbers = np.where(np.isnan(numbers), np.inf, numbers + 0.0)
        cells = np.hstack([numbers, *others], dtype=np.float32, casting="unsafe")
        rows = np.ascontiguousarray(cells).view(f"V{cells.itemsize * cells.shape[1]}").ravel()
        return pd.factorize(np.unique(rows, return_inverse=True)[1])[0]


@dataclass(frozen=True, eq=False)
class _StoredRows(ABC):
    """Rows in memory or mapped from a file, of which any can be selected without a copy."""

    values: Any
    chosen: Ints | None = None  # [row] positions in `values`; None for all of them

    row_block: ClassVar[int] = 1  # padding would multiply the cost of answering one row
    table: ClassVar[None] = None
    columns: ClassVar[int] = 0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def feeds(self) -> dict[str, Array]:
        """The inputs of a frozen network's graph, by name."""

    @property
    def positions(self) -> Ints:
        """[row] where each is stored in `values`."""
        return np.arange(len(self)) if self.chosen is None else self.chosen

    def take(self, rows: Array | slice) -> Self:
        """The rows at these positions. No value is copied."""
        return replace(self, chosen=self.positions[rows])

    def arrays(self) -> dict[str, Array]:
        """All that it holds of its rows, by name."""
        return self.feeds()

    def patterns(self) -> Ints:
        """[row] dense ids, equal for identical rows."""
        digests = [
            hashlib.sha256(b"".join(part.tobytes() for part in row)).digest()
            for chunk in chunks(self)
            for row in zip(*chunk.feeds().values(), strict=True)
        ]
        return pd.factorize(np.array(digests, dtype=object))[0]


@dataclass(frozen=True, eq=False)
class EncodedImages(_StoredRows):
    """Images of one size. Each image is a row."""

    values: Array  # [stored row, ...]

    feed: ClassVar[str] = "images"  # the name of the graph's input

    def __len__(self) -> int:
        return len(self.values if self.chosen is None else self.chosen)

    def load(self) -> Array:
        """[row, ...] a copy in memory."""
        return np.ascontiguousarray(self.values[self.positions])

    def batches(self) -> Iterator[Array]:
        """The same as `load`, a bounded part at a time."""
        return (chunk.load() for chunk in chunks(self))

    def feeds(self) -> dict[str, Array]:
        if self.chosen is not None:
            return {self.feed: self.load()}
        return {self.feed: self.values.astype(self.values.dtype, order="C", copy=False)}

    def with_arrays(self, values: Array) -> Self:
        """Other rows of this kind, from their `arrays`."""
        return type(self)(values)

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


@dataclass(frozen=True, eq=False)
class EncodedTensors(_StoredRows):
    """One array for each input of the user's own network, in the layout and scale that it takes."""

    values: tuple[Array, ...]  # for each input, [stored row, ...], or [stored row] if ragged
    axes: tuple[Axes, ...] = ()  # for each input

    statistics: ClassVar[None] = None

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

    def typical(self, count: int) -> Self:
        """`count` rows of about the median size."""
        order = np.argsort(sum(shapes.prod(axis=1) for shapes in self.shapes()), kind="stable")
        return self.take(order[max(len(self) - count, 0) // 2 :][:count])

    def extremes(self) -> Self:
        """The shortest and the longest rows, along each axis of each input."""
        ends = [f(shapes, 0) for shapes in self.shapes() for f in (np.argmin, np.argmax)]
        return self.take(np.unique(np.concatenate(ends)))

    def shapes(self) -> list[Ints]:
        """For each input, [row, axis] the shape of each row."""
        return [
            np.array([row.shape for row in part[self.positions]])
            if part.dtype == object
            else np.tile(np.array(part.shape[1:], int), (len(self), 1))
            for part in self.values
        ]

    def feeds(self) -> dict[str, Array]:
        """The inputs of a frozen network's graph, by name. Zeros pad rows to the longest."""
        names = ("inputs", *(f"inputs_{i}" for i in range(1, len(self.values))))
        return dict(zip(names, map(self._batch, self.values), strict=True))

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

    def _batch(self, part: Array) -> Array:
        rows = part if self.chosen is None else part[self.chosen]
        if part.dtype != object:
            return rows.astype(rows.dtype, order="C", copy=False)
        longest = np.max([row.shape for row in (rows if len(rows) else part[:1])], axis=0)
        batch = np.zeros((len(rows), *longest), part[0].dtype)
        for place, row in zip(batch, rows, strict=True):
            place[tuple(map(slice, row.shape))] = row
        return batch


Encoded: TypeAlias = EncodedTable | EncodedImages | EncodedTensors


class Schema(ABC):
    """What a model knows about its inputs. Each kind of data is a subclass."""

    kind: ClassVar[str]
    backbone: "Backbone | None" = None

    @property
    @abstractmethod
    def network_input(self) -> tuple[str, int]:
        """What enters the network, such as "columns" or "channels", and how many of them."""

    @property
    def table(self) -> "TableSchema | None":
        """The named columns, if the rows came as a table."""
        return None

    @property
    def image_shape(self) -> tuple[int, int, int] | None:
        """The height, width and channels to which each row is converted, if it is an image."""
        return None

    @abstractmethod
    def read(self, X: Any) -> tuple[Encoded, pd.Index]:
        """The caller's rows as arrays, and their index."""

    def passed_through(self, X: Any) -> dict[str, Any]:
        """What an output should show of each row: its identifiers or its path."""
        return {}

    @abstractmethod
    def describe(self) -> list[tuple[str, str, str]]:
        """The name, the kind and a short remark of each input."""

    @abstractmethod
    def example(self) -> Any:
        """One made-up row, as a caller would give it."""

    @abstractmethod
    def blank(self) -> Encoded:
        """One made-up row, encoded."""

    @abstractmethod
    def probe(self, rng: np.random.Generator) -> tuple[dict[str, Array], Encoded]:
        """Made-up rows to check an export on: its inputs by name, and the same rows encoded."""

    @abstractmethod
    def trace(self, inputs: dict[str, Any]) -> Encoded:
        """Encodes traced inputs, which have the names, types and shapes of those of `probe`."""


class Learned(NamedTuple):
    """The schema that training inputs gave, those inputs encoded, and notes for the user."""

    schema: Schema
    inputs: Encoded
    notes: list[str]


def probe_count(values: int) -> int:
    """How many made-up images or tensors check an export, given the `values` in each."""
    return min(max(_PROBED_VALUES // values, _FEWEST_PROBES), _MOST_PROBES)


def chunks(rows: Any) -> Iterator[Any]:
    """Tensors or images, as many at a time as a network may take."""
    size = rows.batch_size
    return (rows.take(slice(start, start + size)) for start in range(0, len(rows), size))


@contextmanager
def refusing_length(rows: object) -> Iterator[None]:
    """Blames the rows' length if a network fails on them. A free axis has no declared limit."""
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
