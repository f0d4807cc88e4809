"""Small stand-ins for images, for the report's comparisons."""

import math

import numpy as np

from dubito.arrays import Floats, Pixels
from dubito.data.encoded import EncodedImages, EncodedTable, TableLayout

_MOST_NUMBERS = 200  # 14 x 14 in grey, 8 x 8 in colour
_TILES = 4  # along each side


def thumbnail_table(images: EncodedImages) -> EncodedTable:
    """Each image as a row of block means, less the mean image."""
    side = math.isqrt(_MOST_NUMBERS // images.shape[2])
    numbers = np.concatenate([_block_means(batch, side) for batch in images.batches()])
    numbers = (numbers - numbers.mean(axis=0)) / 255
    layout = TableLayout(("pixels",) * numbers.shape[1], (), ())
    return EncodedTable(numbers, np.empty((len(images), 0), np.int64), layout)


def tiles_shuffled(images: EncodedImages, rng: np.random.Generator) -> EncodedImages:
    """Ordinary parts in new places. A rim that fills no tile stays where it is."""
    pixels = images.load()
    count, height, width, channels = pixels.shape
    high, wide = height // _TILES, width // _TILES
    covered = pixels[:, : _TILES * high, : _TILES * wide]
    grid = covered.reshape(count, _TILES, high, _TILES, wide, channels).swapaxes(2, 3)
    tiles = grid.reshape(count, _TILES**2, high, wide, channels)
    order = rng.random((count, _TILES**2)).argsort(axis=1)
    moved = tiles[np.arange(count)[:, None], order]
    covered[:] = moved.reshape(grid.shape).swapaxes(2, 3).reshape(covered.shape)
    return EncodedImages(pixels)


def _block_means(pixels: Pixels, side: int) -> Floats:
    """[image, number]"""
    means = pixels.astype(np.float32)
    for axis in (1, 2):
        blocks = np.array_split(means, min(side, means.shape[axis]), axis)
        means = np.stack([block.mean(axis) for block in blocks], axis)
    return means.reshape(len(pixels), -1)
