"""One image, from a file, an array or Pillow, as upright 8-bit pixels of a given shape."""

import base64
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dubito.arrays import Array, Pixels
from dubito.data.images.framing import Framing
from dubito.data.names import warn
from dubito.errors import InputError

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff")
UNREAD_SUFFIXES = (".gif", ".heic", ".heif", ".avif", ".jxl")
KINDS = "PNG, JPEG, WebP, BMP or TIFF"
MAX_PIXELS = 80_000_000
MOST_CHANNELS = 4
FULL_WHITE = 65535  # of 16 bits

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF")  # no other decoder ever sees a file
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations
_DEEP_MODES = ("I", "F")  # and I;16 in its byte orders
_ROUNDING = 1e-3  # resampling leaves floats a little outside 0 to 1

Picture: TypeAlias = Path | Array | Image.Image


class Shape(NamedTuple):
    """Of an upright image."""

    height: int
    width: int
    channels: int  # 1 or 3


def is_image_name(name: object) -> bool:
    """Whether this is a path that ends as an image's does, be it of a kind that is read or not."""
    is_path = isinstance(name, str | os.PathLike)
    return is_path and str(name).rstrip().lower().endswith(SUFFIXES + UNREAD_SUFFIXES)


def shape_of(picture: Picture) -> Shape:
    """Of a file, this needs little more than the header."""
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


def png_text(pixels: Pixels) -> str:
    """An image [height, width, channel] as a PNG file in base64, which JSON or a page can hold."""
    file = io.BytesIO()
    _from_pixels(pixels).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
