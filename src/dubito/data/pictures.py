"""One image, from a file, an array or Pillow, as upright 8-bit pixels; and statistics of pixels."""

import base64
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dubito.arrays import Array, Floats, Ints, Pixels
from dubito.errors import InputError, warn

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff")
UNREAD_SUFFIXES = (".gif", ".heic", ".heif", ".avif", ".jxl")
KINDS = "PNG, JPEG, WebP, BMP or TIFF"
MAX_PIXELS = 80_000_000
MOST_CHANNELS = 4
FULL_WHITE = 65535  # the largest value of 16 bits
REGIONS = ("top", "bottom", "left", "right")

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF")  # no other decoder ever sees a file
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations
_DEEP_MODES = ("I", "F")  # and I;16 in its byte orders
_ROUNDING = 1e-3  # resampling leaves floats a little outside 0 to 1
_LARGEST_FRAME = 2048
_MOST_STRETCH = 16  # of an image's long side over its short one, beyond which it is cut first

# For `pixel_statistics`.
_OPPONENTS = np.array([[4, 6, -3], [4, 0, 6], [4, -6, -3]], np.float32) / 12  # [RGB, channel]
_REGION_SHARE = 0.45  # of the side. Resizing smears an edge in the middle over both halves
_MOST_LINES = 8  # in the top region, and in the bottom one
_FINEST = 32  # steps along a side; detail is measured at this scale
_GREY = np.array([127.5, 0, 0], np.float32)  # [channel]
_REACH = 135.5  # a little past black and white, so that the logit is finite
_LEAST_DETAIL, _LEAST_VARIANCE = 0.5**2, 1.5**2  # less than this is rounding to 8 bits

Picture: TypeAlias = Path | Array | Image.Image


class Shape(NamedTuple):
    """The size of an upright image."""

    height: int
    width: int
    channels: int  # 1 or 3


@dataclass(frozen=True)
class Framing:
    """A backbone's preprocessing: resize, then keep the middle `height` x `width` pixels.

    Attributes:
        resized: The shorter side, which keeps the proportions, or a height and a width.
        resample: One of Pillow's filters.
        channels: 3 for RGB, or 1 for grey.
    """

    height: int
    width: int
    resized: int | tuple[int, int]
    resample: int = Image.Resampling.BICUBIC.value
    channels: int = 3

    def __post_init__(self) -> None:
        check_channels(self.channels)
        height, width = self._size_for(1, 1)
        fits = 0 < self.height <= height and 0 < self.width <= width
        if not fits or max(height, width) > _LARGEST_FRAME:
            raise InputError(
                f"Images cannot be resized to {height} x {width} pixels and then cropped to "
                f"{self.height} x {self.width}. Choose another backbone."
            )

    @property
    def shape(self) -> tuple[int, int, int]:
        """The size of a framed image."""
        return self.height, self.width, self.channels

    def scaled_to(self, height: int, width: int) -> Self:
        """A frame of another size, around the same share of the image."""
        down, across = height / self.height, width / self.width
        resized: int | tuple[int, int]
        if isinstance(self.resized, int):
            resized = round(self.resized * max(down, across))
        else:
            resized = round(self.resized[0] * down), round(self.resized[1] * across)
        return replace(self, height=height, width=width, resized=resized)

    def applied_to(self, image: Image.Image) -> Image.Image:
        """Pixel for pixel what the Pillow processors of transformers give."""
        if isinstance(self.resized, int):  # enlarged whole, a thin strip could fill the memory
            longest = _MOST_STRETCH * min(image.size)
            image = _middle(image, min(image.height, longest), min(image.width, longest))
        height, width = self._size_for(image.height, image.width)
        return _middle(image.resize((width, height), self.resample), self.height, self.width)

    def _size_for(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.resized, int):
            return self.resized
        short = min(height, width)
        return self.resized * height // short, self.resized * width // short


def check_channels(channels: int) -> None:
    """Refuses anything but grey and RGB."""
    if channels not in (1, 3):
        raise InputError(f"Images have 1 or 3 channels, not {channels!r}.")


def is_image_name(name: object) -> bool:
    """Whether this is a path with the suffix of an image format, readable or not."""
    is_path = isinstance(name, str | os.PathLike)
    return is_path and str(name).rstrip().lower().endswith(SUFFIXES + UNREAD_SUFFIXES)


def shape_of(picture: Picture) -> Shape:
    """The image's own size. Of a file, little more than the header is read."""
    if isinstance(picture, np.ndarray):
        height, width, channels = _with_channels(picture).shape
        return Shape(height, width, 3 if channels >= 3 else 1)
    with _opened(picture) as image:
        width, height = image.size
        # Pillow turns a TIFF by itself.
        if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS:
            width, height = height, width
        return Shape(height, width, 1 if _is_grey(image) else 3)


def brightest(picture: Picture) -> int:
    """The largest value of an image of 16 bits. Any other gives 0."""
    if isinstance(picture, np.ndarray):
        colours = _with_channels(picture)[..., : shape_of(picture).channels]
        return int(colours.max()) if picture.dtype.name == "uint16" else 0
    with _opened(picture) as image:
        if image.mode.startswith("I"):
            return min(int(np.asarray(image).max()), FULL_WHITE)
        # Pillow gives only the upper 8 bits of a colour.
        if ";16" in str(getattr(image, "tile", "")) and np.asarray(image)[..., :3].max() < 16:
            warn("A colour file of 16 bits is nearly black. Scale it up, or give uint16 arrays.")
        return 0


def pixels_of(picture: Picture, shape: Shape, white: int = FULL_WHITE) -> Pixels:
    """[height, width, channel]. The whole image is kept, and stretched if need be."""
    with _opened(picture, white) as image:
        if image is not picture:  # a large JPEG decodes much faster at a fraction of its size
            image.draft(None, (4 * max(shape),) * 2)
        plain, size = _plain(image, shape.channels, white), (shape.width, shape.height)
        return np.asarray(plain.resize(size, Image.Resampling.BICUBIC)).reshape(shape)


def framed_pixels(picture: Picture, framing: Framing, white: int = FULL_WHITE) -> Pixels:
    """[height, width, channel]. A file is decoded whole, as when the backbone was trained."""
    with _opened(picture, white) as image:
        plain = _plain(image, framing.channels, white)
        return np.asarray(framing.applied_to(plain)).reshape(framing.shape)


def png_text(pixels: Pixels) -> str:
    """An image [height, width, channel] as a PNG file in base64, which JSON or a page can hold."""
    file = io.BytesIO()
    _from_pixels(pixels).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def pixel_statistics(pixels: Pixels) -> Floats:
    """[row, statistic] of `pixels` [row, height, width, 1 or 3], as `statistic_names` lists them.

    A classifier learns to overlook brightness, contrast and occlusion, so its features can hide
    that a frame is broken. These statistics do not. They read at most 32 lines of any image.

    The level is the logit of the mean, and the contrast the log of the standard deviation. A
    region's detail is the log of the root mean squared step between neighbouring lines. Roughness
    is that step over the standard deviation, which is largest in white noise.
    """
    _, height, width, channels = pixels.shape
    plan = _plan(height, width)
    own = _planes(pixels[:, plan.lines, plan.columns])  # [row * channel, cell]
    steps = _planes(pixels[:, plan.neighbours, plan.columns]) - own
    mean = own.mean(axis=1, keepdims=True)
    centred = own - mean
    level = mean.reshape(-1, channels) - _GREY[:channels]
    variance = (centred * centred).mean(axis=1).reshape(-1, channels) + _LEAST_VARIANCE
    detail = ((steps * steps) @ plan.regions).reshape(-1, channels * len(REGIONS)) + _LEAST_DETAIL
    roughness = 2 * np.sqrt(detail[:, :2].mean(axis=1, keepdims=True) / variance[:, :1])
    logit = np.log((_REACH + level) / (_REACH - level))
    return np.hstack([roughness, logit, np.log(np.hstack([variance, detail])) / 2])


def statistic_names(channels: int) -> list[tuple[str, bool]]:
    """Each one's kind or region, and whether it is of a colour rather than of the brightness.

    The colours are red against blue, and green against purple.
    """
    is_colour = [channel > 0 for channel in range(channels)]
    return [
        ("roughness", False),
        *((kind, each) for kind in ("level", "contrast") for each in is_colour),
        *((region, each) for each in is_colour for region in REGIONS),
    ]


def _from_pixels(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


@contextmanager
def _opened(picture: Picture, white: int = FULL_WHITE) -> Iterator[Image.Image]:
    """A fault in opening or in decoding becomes an InputError."""
    if isinstance(picture, np.ndarray):
        picture = _from_pixels(_eight_bit(_with_channels(picture), white))
    if isinstance(picture, Image.Image):
        yield picture
        return
    if not picture.is_file():
        raise InputError("There is no such file. Check the path.")
    too_large = InputError(f"It has more than {MAX_PIXELS:,} pixels, the limit. Make it smaller.")
    try:
        # Given a path, Pillow maps the file, which garbles a TIFF that lies on its side.
        with picture.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except (InputError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise too_large from error
    except UnidentifiedImageError as error:
        raise InputError(f"It is not a {KINDS} file. Convert or remove it.") from error
    except Exception as error:  # the errors of Pillow's decoders share no other base
        raise InputError(f"It is damaged or unreadable ({error}). Repair or remove it.") from error


def _is_grey(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        colours = np.reshape(image.getpalette() or [], (-1, 3))
        return bool((colours == colours[:, :1]).all())
    return Image.getmodebase(image.mode) == "L"


def _plain(image: Image.Image, channels: int, white: int) -> Image.Image:
    """Turned as its EXIF tag says, opaque, with 8 bits a channel and zero for black."""
    # Pillow inverts a TIFF whose zero is white only if it has at most 8 bits.
    is_inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(_DEEP_MODES):  # Pillow's own conversion would clip at 255
        pixels = _eight_bit(np.asarray(image), white, is_deep=True)
        image = Image.fromarray(255 - pixels if is_inverted else pixels)
    if image.mode == "LAB":  # Pillow has no direct way from there to grey
        image = image.convert("RGB")
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")


def _with_channels(array: Array) -> Array:
    """[height, width, channel]"""
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim == 3 and array.size and array.shape[2] <= MOST_CHANNELS:
        return array
    raise InputError(
        f"Its shape is {array.shape}, and not (height, width) or (height, width, channels) with at "
        f"most {MOST_CHANNELS} channels. If it has the channels first, use X.transpose(0, 2, 3, 1)."
    )


def _eight_bit(values: Array, white: int, *, is_deep: bool = False) -> Pixels:
    """`white` is for uint16, and for other whole numbers if the image `is_deep`."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind not in "biuf":
        raise InputError(f"Its values are of type {values.dtype}. Give uint8, or floats in 0 to 1.")
    is_deep |= values.dtype.name == "uint16"
    limit = 1 if values.dtype.kind in "bf" else FULL_WHITE if is_deep else 255
    low, high, white = float(values.min()), float(values.max()), min(white, limit)
    if not -_ROUNDING <= low <= high <= limit + _ROUNDING:
        raise InputError(
            f"Its {values.dtype.name} values run from {low:g} to {high:g}, and must lie in 0 to "
            f"{limit}. Give uint8, or floats in 0 to 1 that are not standardised."
        )
    if high > white + _ROUNDING:
        warn(f"Values above {white:,}, the white of the training images, are read as white.")
    return np.asarray(np.rint(values.astype(np.float32) * (255 / white)).clip(0, 255), np.uint8)


def _middle(image: Image.Image, height: int, width: int) -> Image.Image:
    top, left = (image.height - height) // 2, (image.width - width) // 2
    return image.crop((left, top, left + width, top + height))


class _Plan(NamedTuple):
    lines: Ints  # [line]
    neighbours: Ints  # [line]
    columns: slice
    regions: Floats  # [cell, region]


def _planes(pixels: Any) -> Any:
    _, lines, columns, channels = pixels.shape
    values = pixels.astype(np.float32)
    if channels == 3:
        opponents = values.reshape(-1, 3) @ _OPPONENTS
        values = opponents.reshape(-1, lines * columns, 3).transpose(0, 2, 1)
    return values.reshape(-1, lines * columns)


@lru_cache(maxsize=8)
def _plan(height: int, width: int) -> _Plan:
    lag, stride = max(height // _FINEST, 1), width // _FINEST
    reach = int(_REGION_SHARE * height) - lag
    top = np.linspace(0, reach - 1, min(max(reach // 2, 2), _MOST_LINES)).round().astype(np.int64)
    lines, neighbours = (np.r_[half, height - 1 - half] for half in (top, top + lag))
    columns = slice(None, None, stride if stride > 1 else None)
    across, down = np.meshgrid((np.arange(width)[columns] + 0.5) / width, lines / height)
    masks = [down < 0.5, down > 0.5, across < _REGION_SHARE, across > 1 - _REGION_SHARE]
    shares = np.column_stack([mask.ravel() / mask.sum() for mask in masks]).astype(np.float32)
    return _Plan(lines, neighbours, columns, shares)
