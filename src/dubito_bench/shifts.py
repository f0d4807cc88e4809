"""Test images, changed: harmlessly, by rotation, and by the corruptions of Michaelis et al."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image
from scipy import ndimage

from dubito.arrays import Array, Ints
from dubito.errors import InputError

LEVELS = (1, 2, 3, 4, 5)
CORRUPTIONS = 15  # the library's common ones

_LEAST_SIDE = 32  # that the library takes
_OWN_GENERATOR = ("impulse_noise", "glass_blur")


def _jpeg(images: Array) -> Array:
    def one(pixels: Array) -> Array:
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG", quality=75)
        return np.asarray(Image.open(file))

    return np.stack([one(pixels) for pixels in images])


HARMLESS: dict[str, Callable[[Array], Array]] = {
    "blur": lambda images: ndimage.gaussian_filter(images, 0.7, axes=(1, 2)),
    "dim": lambda images: (0.7 * images).astype(np.uint8),
    "move": lambda images: np.roll(images, (1, 1), axis=(1, 2)),
    "jpeg": _jpeg,
}


def rotated(images: Array, degrees: float) -> Array:
    turned: Array = ndimage.rotate(images, degrees, axes=(1, 2), reshape=False, order=1)
    return turned


def corrupted(images: Array, level: int, each: int) -> tuple[Array, Ints]:
    """`each` images under each corruption, and the rows that they came from.

    The corruptions take their images in turn, so that few of them repeat.
    """
    try:
        from imagecorruptions import corrupt, get_corruption_names
    except ImportError as error:
        raise InputError("The corruptions need: pip install 'dubito[bench]'.") from error

    def one(number: int, pixels: Array, name: str) -> Array:
        side = len(pixels)
        margin = max(0, _LEAST_SIDE - side + 1) // 2
        padded = np.pad(pixels, [(margin, margin)] * 2 + [(0, 0)] * (pixels.ndim - 2))
        seeded = {"seed": number} if name in _OWN_GENERATOR else {}
        colour = corrupt(padded, level, name, **seeded)[margin:, margin:][:side, :side]
        return np.asarray(colour if pixels.ndim == 3 else Image.fromarray(colour).convert("L"))

    names = np.repeat(get_corruption_names("common"), each)
    rows = np.arange(len(names)) % len(images)
    with _global_seed(level):
        return np.stack(list(map(one, range(len(rows)), images[rows], names))), rows


@contextmanager
def _global_seed(seed: int) -> Iterator[None]:
    """The library draws from NumPy's global generator."""
    state = np.random.get_state()  # noqa: NPY002
    np.random.seed(seed)  # noqa: NPY002
    try:
        yield
    finally:
        np.random.set_state(state)  # noqa: NPY002
