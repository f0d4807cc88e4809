"""Tables, images and the user's own arrays as tensors, behind one interface."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, Self, TypeAlias, TypeVar, final

import numpy as np
import torch
from torch import Tensor, nn

from dubito.data.encoded import Encoded, EncodedImages, EncodedTable, EncodedTensors

_MOST_RESIDENT_BYTES = 1 << 30


class TableTensors(NamedTuple):
    """An `EncodedTable` as tensors."""

    numbers: Tensor  # [row, number]
    codes: Tensor  # [row, category]
    terms: Tensor = torch.empty(0, 0, device="cpu")  # [row, slot], or this where there are none

    @classmethod
    def of(cls, table: EncodedTable) -> Self:
        return cls(*map(torch.as_tensor, table.feeds().values()))

    def take(self, rows: Tensor) -> Self:
        terms = self.terms[rows] if self.terms.shape[1] else self.terms
        return type(self)(self.numbers[rows], self.codes[rows], terms)


class ImageTensors(NamedTuple):
    """A batch of images."""

    pixels: Tensor  # [row, channel, h, w] from 0 to 1

    @classmethod
    def of_stored(cls, images: Tensor) -> Self:
        """From [row, h, w, channel] uint8."""
        return cls(images.permute(0, 3, 1, 2).float() / 255)

    def take(self, rows: Tensor) -> Self:
        return type(self)(self.pixels[rows])


class PlainTensors(tuple[Tensor, ...]):
    """A batch that the user's own network takes as it is: [row, ...] for each of its inputs."""

    def __new__(cls, *values: Tensor) -> Self:
        return super().__new__(cls, values)

    def __getnewargs__(self) -> tuple[Tensor, ...]:
        return tuple(self)

    def take(self, rows: Tensor | slice) -> Self:
        return type(self)(*(part[rows] for part in self))


Batch: TypeAlias = TableTensors | ImageTensors | PlainTensors


class Rows(Protocol):
    """Inputs from which batches are taken."""

    def take(self, rows: Tensor) -> Batch: ...


@final
class ImageStore:
    """Images that stay uint8 until they are batched: on the device if they fit, else in place."""

    def __init__(self, images: EncodedImages) -> None:
        self.images, self.device = images, torch.get_default_device()
        height, width, channels = images.shape
        fits = len(images) * height * width * channels <= _MOST_RESIDENT_BYTES
        if self.device.type == "cpu" and isinstance(images.pixels, np.memmap):
            fits = False  # they were put on disk to spare the memory
        self.resident = torch.from_numpy(images.load()).to(self.device) if fits else None

    def take(self, rows: Tensor) -> ImageTensors:
        if self.resident is None:
            stored = torch.from_numpy(self.images.take(rows.cpu().numpy()).load()).to(self.device)
        else:
            stored = self.resident[rows]
        return ImageTensors.of_stored(stored)


@dataclass(frozen=True)
class StoredRows:
    """Rows of any kind, which stay where they are until they are batched."""

    inputs: Encoded

    @property
    def batch_of(self) -> Callable[..., Batch]:
        """From the arrays of `Encoded.feeds`."""
        if isinstance(self.inputs, EncodedImages):
            return ImageTensors.of_stored
        return PlainTensors if isinstance(self.inputs, EncodedTensors) else TableTensors

    def take(self, rows: Tensor) -> Batch:
        feeds = self.inputs.take(rows.cpu().numpy()).feeds()
        return self.batch_of(*map(torch.as_tensor, feeds.values()))


@final
class AsGiven(nn.Module):
    """The embedding of a batch that needs none."""

    def forward(self, batch: Batch) -> Tensor | tuple[Tensor, ...]:
        inputs = tuple(part.contiguous() for part in batch)
        return inputs if len(inputs) > 1 else inputs[0]


def as_inputs(embedded: Tensor | tuple[Tensor, ...]) -> PlainTensors:
    """What the user's network takes, from the output of an embedding."""
    return PlainTensors(embedded) if isinstance(embedded, Tensor) else PlainTensors(*embedded)


RowsT = TypeVar("RowsT", bound=Rows, covariant=True)


@dataclass(frozen=True)
class Examples(Generic[RowsT]):
    """Rows, their targets, and how much each counts for each member."""

    inputs: RowsT
    targets: Tensor  # [row]
    weights: Tensor  # [member, row] of mean 1 for each member; 0 hides a row from a member

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: Tensor) -> "Examples[Batch]":
        return Examples(self.inputs.take(rows), self.targets[rows], self.weights[:, rows])

    def chunks(self, size: int) -> "Iterator[Examples[Batch]]":
        """All the rows in order, so many at a time."""
        return map(self.take, torch.arange(len(self)).split(size))


def tensors_of(rows: Encoded) -> tuple[Tensor, ...]:
    """Copies of its `feeds`."""
    return tuple(map(torch.tensor, rows.feeds().values()))


def joined(*batches: Batch) -> Batch:
    """The rows of all of them, in order."""
    return type(batches[0])(*map(torch.cat, zip(*batches, strict=True)))


def as_images(batch: ImageTensors) -> EncodedImages:
    """Back to stored pixels."""
    pixels = (255 * batch.pixels).round().clamp(0, 255).to(torch.uint8)
    return EncodedImages(pixels.permute(0, 2, 3, 1).contiguous().cpu().numpy())
