"""What the model knows about its images."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from numbers import Integral
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import pandas as pd

from dubito.arrays import Ints
from dubito.data.encoded import Encoded, EncodedImages
from dubito.data.images.collection import Images, find_images
from dubito.data.images.pictures import FULL_WHITE, Shape
from dubito.errors import InputError

DEFAULT_SIDE = 64
SMALLEST_SIDE, LARGEST_SIDE = 8, 1024
_FEW_IMAGES = 5_000
_SMALLEST_PHOTO = 32
_SAMPLE = 64  # images
_MOST_FLAT = 0.5  # share of pixels that equal their neighbour; digits and drawings have more

ImageSize: TypeAlias = int | tuple[int, int]
"""The side of a square, or a height and a width."""


@dataclass(frozen=True)
class ImageSchema:
    """The size and the channels to which every image is converted."""

    height: int
    width: int
    channels: int
    column: str | None = None  # that held the paths, if a table did
    white: int = FULL_WHITE  # of images that have 16 bits

    kind: ClassVar[str] = "images"

    def __post_init__(self) -> None:
        checked_size((self.height, self.width))
        if self.channels not in (1, 3):
            raise InputError(f"Images have 1 or 3 channels, not {self.channels!r}.")

    @classmethod
    def infer(cls, images: Images, image_size: ImageSize | None = None) -> tuple[Self, list[str]]:
        """The schema of these training images, and a note if they have to be resized."""
        shapes = images.shapes()
        sizes = np.unique(shapes[:, :2], axis=0)
        height, width = checked_size(image_size) or _default_size(shapes[:, :2])
        schema = cls(height, width, int(shapes[:, 2].max()), images.column, images.white)
        if sizes.tolist() == [[height, width]]:
            return schema, []
        before = f"{len(sizes):,} sizes" if len(sizes) > 1 else "{} x {}".format(*sizes[0])
        note = f"Resized the images from {before} to {height} x {width} pixels."
        remedy = " To choose the size, use --image-size (in Python, image_size)."
        return schema, [note + remedy * (image_size is None)]

    @property
    def shape(self) -> Shape:
        """Of every encoded image."""
        return Shape(self.height, self.width, self.channels)

    @property
    def network_input(self) -> tuple[str, int]:
        """What enters the network, and how many of them."""
        return "channels", self.channels

    def read(self, X: Any) -> tuple[EncodedImages, pd.Index]:
        """The caller's images in the model's shape, and their index."""
        if isinstance(X, np.ndarray) and X.dtype == np.uint8:
            pixels = X[..., None] if X.ndim == 3 else X
            if pixels.shape[1:] == self.shape:  # as a camera gives them, with nothing to look into
                return EncodedImages(pixels), pd.RangeIndex(len(X))
        images = replace(find_images(X, self.column), white=self.white)
        return images.encode(self.shape), images.index

    def passed_through(self, X: Any) -> dict[str, Any]:
        """What an output should show of each row: the path, if there is one."""
        return find_images(X, self.column).shown()

    def blank(self) -> EncodedImages:
        """One black image."""
        return EncodedImages(np.zeros((1, *self.shape), np.uint8))

    def describe(self) -> list[tuple[str, str, str]]:
        """A name, a kind and a remark, as a table's schema gives for each column."""
        colours = "grey" if self.channels == 1 else "colour"
        colours += f"; {self.white:,} is white in 16 bits" * (self.white != FULL_WHITE)
        return [(self.column or "images", "image", f"{self.height} x {self.width}, {colours}")]

    def to_json(self) -> dict[str, Any]:
        """Plain data, for the model file."""
        return {key: value for key, value in asdict(self).items() if value != FULL_WHITE}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """The inverse of `to_json`."""
        white = max(record.get("white", FULL_WHITE), 255)
        return cls(record["height"], record["width"], record["channels"], record["column"], white)


def checked_size(image_size: object) -> tuple[int, int] | None:
    """The height and the width that the parameter asks for."""
    if image_size is None:
        return None
    sides = image_size if isinstance(image_size, list | tuple) else (image_size, image_size)
    if len(sides) != 2 or not all(
        isinstance(side, Integral) and SMALLEST_SIDE <= int(side) <= LARGEST_SIDE for side in sides
    ):
        raise InputError(
            f"image_size must be a side, or a height and a width, of {SMALLEST_SIDE} to "
            f"{LARGEST_SIDE} pixels, not {image_size!r}."
        )
    return int(sides[0]), int(sides[1])


def backbone_advice(inputs: Encoded) -> list[str]:
    """A note that a pretrained network would do better, if these are a few photographs."""
    if not isinstance(inputs, EncodedImages) or len(inputs) > _FEW_IMAGES:
        return []
    if max(inputs.shape[:2]) < _SMALLEST_PHOTO:
        return []
    pixels = inputs.take(slice(None, None, 1 + len(inputs) // _SAMPLE)).load()
    flat = (pixels[:, :, 1:] == pixels[:, :, :-1]).all(axis=3).mean(axis=(1, 2))
    if np.median(flat) > _MOST_FLAT:
        return []
    return [
        f"{len(inputs):,} photographs are few to learn from scratch. A pretrained network usually "
        "does far better: add --backbone facebook/dinov2-small (in Python, backbone)."
    ]


def _default_size(sizes: Ints) -> tuple[int, int]:
    """The median of `sizes` [row, 2], shrunk in proportion if it is large."""
    typical = np.median(sizes, axis=0)
    height, width = np.rint(typical * min(DEFAULT_SIDE / typical.max(), 1))
    return max(int(height), SMALLEST_SIDE), max(int(width), SMALLEST_SIDE)
