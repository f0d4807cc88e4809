"""Whatever holds the caller's images, as one collection that decodes nothing until asked."""

import math
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
from PIL import Image

from dubito.arrays import Array, Ints, Pixels
from dubito.data.encoded import EncodedImages
from dubito.data.frames import as_frame, as_series
from dubito.data.images import pictures
from dubito.data.images.framing import Framing
from dubito.data.images.pictures import FULL_WHITE, MOST_CHANNELS, Picture, Shape, is_image_name
from dubito.data.names import listed
from dubito.errors import InputError

FOLDER = "dubito.folder"
"""The key in a frame's `attrs` of the folder from which its relative paths start."""

MOST_IN_MEMORY = 512 * 2**20
MAX_STORED_BYTES = 64 * 2**30
_SAMPLE = 20  # items that tell what a column or a list holds

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Images:
    """Images of any sizes and modes."""

    items: Array  # [image, height, width, ...], or [image] of paths, arrays or Pillow images
    chosen: Ints  # [row] positions in `items`
    index: pd.Index
    column: str | None = None  # of the caller's table
    folder: Path = Path()
    white: int = FULL_WHITE  # of those that have 16 bits

    @classmethod
    def of_series(cls, series: pd.Series) -> Self:
        """From a column of paths, arrays or Pillow images."""
        name = None if series.name is None else str(series.name)
        folder = Path(series.attrs.get(FOLDER, ""))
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
        """Going by the first few."""
        sample = self.items[self.chosen[:_SAMPLE]]
        return any(is_image_name(item) and self._path(item).exists() for item in sample)

    def shapes(self) -> Ints:
        """[row, 3] each image's own height, width and channels."""
        return np.array(list(self._each(pictures.shape_of)))

    def on_own_scale(self) -> Self:
        """With the white of as many bits as those of 16 use: 4,095 for a sensor of 12."""
        may_be_deep = self.items.dtype.name in ("uint16", "object")
        peak = max(self._each(pictures.brightest), default=0) if may_be_deep else 0
        return replace(self, white=2 ** max(peak.bit_length(), 8) - 1 if peak else FULL_WHITE)

    def encode(self, shape: Shape) -> EncodedImages:
        """Every image in this shape. An array that has it already is not copied."""
        stack = self.items[..., None] if self.items.ndim == 3 else self.items
        if stack.dtype == np.uint8 and stack.shape[1:] == shape:
            return EncodedImages(stack, self.chosen)
        read = partial(pictures.pixels_of, shape=shape, white=self.white)
        pieces = (pixels.tobytes() for pixels in self._each(read))
        return EncodedImages(store(pieces, (len(self), *shape), np.dtype(np.uint8)))

    def framed(self, framing: Framing) -> Iterator[Pixels]:
        """Each [height, width, channel], decoded only when it is asked for."""
        return self._each(partial(pictures.framed_pixels, framing=framing, white=self.white))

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


def as_images(X: Any) -> Images | None:
    """An array of images, or a list or series of paths, arrays or Pillow images. Else None."""
    if isinstance(X, str | os.PathLike | Image.Image):
        return _lone_image(X)
    if getattr(X, "ndim", 0) >= 3:
        return _stack(np.asarray(X))
    if isinstance(X, list | tuple):
        holds_images = _holds_images(X[:_SAMPLE])
        series = pd.Series(np.fromiter(X, object), dtype=object) if holds_images else None
    else:
        series = as_series(X, "X") if len(getattr(X, "shape", ())) == 1 and len(X) else None
    if series is None or not _holds_images(series.iloc[:_SAMPLE]):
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
    sample = frame.iloc[:_SAMPLE, texts].to_numpy(object)
    return [
        Images.of_series(frame.iloc[:, position])
        for position, cells in zip(texts, sample.T, strict=True)
        if 2 * sum(map(is_image_name, cells)) > len(cells)
    ]


def store(pieces: Iterable[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array from its bytes, on disk if it is large. EOFError if they do not match the shape."""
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
