"""A set of images: finding it in what the caller gave, and converting it to one shape."""

import math
import os
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import numpy as np
import pandas as pd
from PIL import Image

from dubito.arrays import Array, Ints, Pixels, spooled
from dubito.data.encoded import Encoded, EncodedImages, Learned, Schema, probe_count
from dubito.data.frames import as_frame, as_series, name_of
from dubito.data.pictures import (
    FULL_WHITE,
    MOST_CHANNELS,
    Framing,
    Picture,
    Shape,
    brightest,
    check_channels,
    framed_pixels,
    is_image_name,
    pixels_of,
    shape_of,
)
from dubito.errors import InputError, listed

FOLDER = "dubito.folder"
"""The key in a frame's `attrs` of the folder from which its relative paths start."""

MAX_STORED_BYTES = 64 * 2**30
SMALLEST_SIDE, LARGEST_SIDE = 8, 1024
_DEFAULT_SIDE = 64
_SNIFFED = 20  # items that tell what a column or a list holds
_FEW_PHOTOS, _SMALLEST_PHOTO, _PHOTO_SAMPLE = 5_000, 32, 64  # images, pixels, images
_MOST_FLAT = 0.5  # share of pixels that equal their neighbour; digits and drawings have more

ImageSize: TypeAlias = int | tuple[int, int]
"""The side of a square, or a height and a width."""

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Images:
    """Images of any sizes and modes. None is decoded until it is needed."""

    items: Array  # [image, height, width, ...], or [image] of paths, arrays or Pillow images
    chosen: Ints  # [row] positions in `items`
    index: pd.Index
    column: str | None = None  # of the caller's table
    folder: Path = Path()
    white: int = FULL_WHITE  # the value of white in images of 16 bits

    @classmethod
    def of_series(cls, series: pd.Series) -> Self:
        """From a column of paths, arrays or Pillow images."""
        name, folder = name_of(series), Path(series.attrs.get(FOLDER, ""))
        return cls(series.to_numpy(object), np.arange(len(series)), series.index, name, folder)

    def __len__(self) -> int:
        return len(self.chosen)

    def take(self, rows: Ints) -> Self:
        """The images at these positions."""
        return replace(self, chosen=self.chosen[rows], index=self.index[rows])

    def shown(self) -> dict[str, Any]:
        """What an output should show of each row: its path as the caller spelled it, if any."""
        items = self.items[self.chosen] if self.items.ndim == 1 else [None]
        if not all(isinstance(item, str | os.PathLike) for item in items):
            return {}
        # A file's name need not be valid text, and an output must be.
        return {"path": [str(path).encode(errors="replace").decode() for path in items]}

    def any_file_exists(self) -> bool:
        """Whether one of the first few paths names a file."""
        sample = self.items[self.chosen[:_SNIFFED]]
        return any(is_image_name(item) and self._path(item).exists() for item in sample)

    def shapes(self) -> Ints:
        """[row, 3] each image's own height, width and channels."""
        return np.array(list(self._each(shape_of)))

    def common_size(self) -> tuple[int, int]:
        """The one size that they all have. A trained network gets them without resizing."""
        (height, width), *others = np.unique(self.shapes()[:, :2], axis=0).tolist()
        if others or min(height, width) < SMALLEST_SIDE or max(height, width) > LARGEST_SIDE:
            sizes = f"{1 + len(others):,} sizes" if others else f"{height} x {width} pixels"
            raise InputError(
                f"The network came trained, and these images, of {sizes}, must be resized for it. "
                "Give the size that it was trained on, with --image-size (in Python, image_size)."
            )
        return height, width

    def with_white_level(self) -> Self:
        """With `white` set by the bits that 16-bit images use: 4,095 for a 12-bit sensor."""
        may_be_deep = self.items.dtype.name in ("uint16", "object")
        peak = max(self._each(brightest), default=0) if may_be_deep else 0
        return replace(self, white=2 ** max(peak.bit_length(), 8) - 1 if peak else FULL_WHITE)

    def encode(self, shape: Shape) -> EncodedImages:
        """Every image in this shape. An array that has it already is not copied."""
        stack = self.items[..., None] if self.items.ndim == 3 else self.items
        if stack.dtype == np.uint8 and stack.shape[1:] == shape:
            return EncodedImages(stack, self.chosen)
        read = partial(pixels_of, shape=shape, white=self.white)
        pieces = (pixels.tobytes() for pixels in self._each(read))
        return EncodedImages(store(pieces, (len(self), *shape), np.dtype(np.uint8)))

    def framed(self, framing: Framing) -> Iterator[Pixels]:
        """Each [height, width, channel], decoded only when it is asked for."""
        return self._each(partial(framed_pixels, framing=framing, white=self.white))

    def _each(self, read: Callable[[Picture], Result]) -> Iterator[Result]:
        for position in self.chosen:
            picture = self._picture(position)
            try:
                yield read(picture)
            except InputError as error:
                name = picture if isinstance(picture, Path) else f"image {position + 1:,}"
                raise InputError(f"Cannot read {name}. {error}") from error

    def _picture(self, position: int) -> Picture:
        item = self.items[position]
        if isinstance(item, str | os.PathLike) and str(item).strip():
            return self._path(item)
        if isinstance(item, Image.Image):
            return item
        if not np.ndim(item):
            raise InputError(
                f"Image {position + 1:,} is missing: in its place is {item!r}. "
                "Give its path, or leave that row out."
            )
        return np.asarray(item)

    def _path(self, item: object) -> Path:
        return self.folder / str(item).strip()


class PictureSchema(Schema):
    """What the schemas of images share, with a backbone or without."""

    column: str | None  # that held the paths, if a table did
    white: int  # the value of white in images of 16 bits

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """The size to which every image is converted."""

    @abstractmethod
    def encode_frames(self, frames: Pixels) -> Encoded:
        """From images [row, height, width, channel] that have this shape already."""

    @property
    def image_shape(self) -> Shape:
        return self.shape

    def passed_through(self, X: Any) -> dict[str, Any]:
        return find_images(X, self.column).shown()

    def example(self) -> Pixels:
        return np.zeros((1, *self.shape), np.uint8)

    def blank(self) -> Encoded:
        return self.encode_frames(self.example())

    def probe(self, rng: np.random.Generator) -> tuple[dict[str, Array], Encoded]:
        """Random patches, from as large as the image to as small as a pixel."""
        height, width, _ = self.shape
        noise = rng.integers(256, size=(probe_count(height * width), *self.shape), dtype=np.uint8)
        sides = np.geomspace(max(height, width), 1, len(noise)).astype(int)
        pairs = zip(noise, sides, strict=True)
        frames = np.stack([x[np.arange(height) // n][:, np.arange(width) // n] for x, n in pairs])
        return {EncodedImages.feed: frames}, self.encode_frames(frames)


@dataclass(frozen=True)
class ImageSchema(PictureSchema):
    """The size and the channels to which every image is converted."""

    height: int
    width: int
    channels: int
    column: str | None = None
    white: int = FULL_WHITE

    kind: ClassVar[str] = "images"

    def __post_init__(self) -> None:
        checked_size((self.height, self.width))
        check_channels(self.channels)

    @classmethod
    def learn(cls, images: Images, image_size: ImageSize | None) -> Learned:
        """Converts the training images to one size: by default their median, shrunk if large."""
        images = images.with_white_level()
        shapes = images.shapes()
        sizes, median = np.unique(shapes[:, :2], axis=0), np.median(shapes[:, :2], axis=0)
        default = np.rint(median * min(_DEFAULT_SIDE / median.max(), 1)).clip(SMALLEST_SIDE)
        height, width = checked_size(image_size) or default.astype(int).tolist()
        schema = cls(height, width, int(shapes[:, 2].max()), images.column, images.white)
        notes = []
        if sizes.tolist() != [[height, width]]:
            before = f"{len(sizes):,} sizes" if len(sizes) > 1 else "{} x {}".format(*sizes[0])
            note = f"Resized the images from {before} to {height} x {width} pixels."
            remedy = " To choose the size, use --image-size (in Python, image_size)."
            notes.append(note + remedy * (image_size is None))
        return Learned(schema, images.encode(schema.shape), notes)

    @property
    def shape(self) -> Shape:
        return Shape(self.height, self.width, self.channels)

    @property
    def network_input(self) -> tuple[str, int]:
        return "channels", self.channels

    def read(self, X: Any) -> tuple[EncodedImages, pd.Index]:
        if isinstance(X, np.ndarray) and X.dtype == np.uint8:
            pixels = X[..., None] if X.ndim == 3 else X
            if pixels.shape[1:] == self.shape:  # a fast path for a camera's frames
                return EncodedImages(pixels), pd.RangeIndex(len(X))
        images = replace(find_images(X, self.column), white=self.white)
        return images.encode(self.shape), images.index

    def describe(self) -> list[tuple[str, str, str]]:
        colours = "grey" if self.channels == 1 else "colour"
        colours += f"; {self.white:,} is white in 16 bits" * (self.white != FULL_WHITE)
        return [(self.column or "images", "image", f"{self.height} x {self.width}, {colours}")]

    def encode_frames(self, frames: Pixels) -> EncodedImages:
        return EncodedImages(frames)

    def trace(self, inputs: dict[str, Any]) -> Encoded:
        return EncodedImages(inputs[EncodedImages.feed])


def as_images(X: Any) -> Images | None:
    """An array of images, or a list or series of paths, arrays or Pillow images. Else None."""
    if isinstance(X, str | os.PathLike | Image.Image):
        return _lone_image(X)
    if getattr(X, "ndim", 0) >= 3:
        return _stack(np.asarray(X))
    if isinstance(X, list | tuple):
        holds_images = _holds_images(X[:_SNIFFED])
        series = pd.Series(np.fromiter(X, object), dtype=object) if holds_images else None
    else:
        series = as_series(X, "X") if len(getattr(X, "shape", ())) == 1 and len(X) else None
    if series is None or not _holds_images(series.iloc[:_SNIFFED]):
        return None
    return Images.of_series(series)


def find_images(X: Any, column: str | None) -> Images:
    """The rows for a model of images. In a table, their paths are looked for first in `column`."""
    if (images := as_images(X)) is not None:
        return images
    if isinstance(X, list | tuple | pd.Series) and not len(X):
        return Images.of_series(pd.Series(X, dtype=object))
    frame = as_frame(X)
    if column is not None and column in frame:
        return Images.of_series(frame[column])
    if not len(frame):
        return find_images([], column)
    if len(found := path_columns(frame)) != 1:
        names = listed([images.column for images in found])
        raise InputError(
            f"This model is for images, and was given a table of shape {frame.shape} with "
            f"{f'paths in {names}' if found else 'no column of their paths'}. Give one column of "
            "paths, or an array (n, height, width) or (n, height, width, channels)."
        )
    return found[0]


def path_columns(frame: pd.DataFrame) -> list[Images]:
    """The images of each column that holds their paths."""
    texts = [i for i, dtype in enumerate(frame.dtypes) if dtype.kind in "OU"]
    sample = frame.iloc[:_SNIFFED, texts].to_numpy(object)
    return [
        Images.of_series(frame.iloc[:, position])
        for position, cells in zip(texts, sample.T, strict=True)
        if 2 * sum(map(is_image_name, cells)) > len(cells)
    ]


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
    if not isinstance(inputs, EncodedImages) or len(inputs) > _FEW_PHOTOS:
        return []
    if max(inputs.shape[:2]) < _SMALLEST_PHOTO:
        return []
    pixels = inputs.take(slice(None, None, 1 + len(inputs) // _PHOTO_SAMPLE)).load()
    flat = (pixels[:, :, 1:] == pixels[:, :, :-1]).all(axis=3).mean(axis=(1, 2))
    if np.median(flat) > _MOST_FLAT:
        return []
    return [
        f"{len(inputs):,} photographs are few to learn from scratch. A pretrained network usually "
        "does far better: add --backbone facebook/dinov2-small "
        "(in Python, backbone='facebook/dinov2-small')."
    ]


def store(pieces: Iterable[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array from its bytes, on disk if it is large. EOFError if they do not match the shape."""
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_STORED_BYTES:
        raise InputError(
            f"The images would take {size / 2**30:,.0f} GB, and the limit is "
            f"{MAX_STORED_BYTES // 2**30} GB. Use fewer, or a smaller --image-size (image_size)."
        )
    return spooled(_exactly(size, pieces)).view(dtype).reshape(shape)


def _exactly(size: int, pieces: Iterable[bytes]) -> Iterable[bytes]:
    seen = 0
    for piece in pieces:
        seen += len(piece)
        if seen > size:
            break
        yield piece
    if seen != size:
        raise EOFError(f"it does not hold the {size:,} bytes that it announces")


def _holds_images(items: Collection[Any]) -> bool:
    return any(
        is_image_name(item) or isinstance(item, os.PathLike | Image.Image) or _is_grid(item)
        for item in items
    )


def _is_grid(item: Any) -> bool:
    if isinstance(item, list):
        return bool(item) and all(isinstance(line, list) for line in item)
    return bool(getattr(item, "ndim", 0) >= 2)


def _lone_image(X: str | os.PathLike[str] | Image.Image) -> Images | None:
    if isinstance(X, Image.Image) or is_image_name(X):
        return as_images([X])
    if Path(X).is_dir():
        raise InputError(f"X is a folder. Read it first: X, y = dubito.read_images({str(X)!r}).")
    return None


def _stack(array: Array) -> Images:
    if array.ndim > 4 or (array.ndim == 3 and array.shape[2] <= MOST_CHANNELS):
        raise InputError(
            f"X has the shape {array.shape}. Images are (n, height, width) or (n, height, width, "
            "channels), so give a single one as X[None]. A table is (rows, columns)."
        )
    return Images(array, np.arange(len(array)), pd.RangeIndex(len(array)))
