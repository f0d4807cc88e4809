"""Small stand-ins for images, for the report's comparisons."""

import numpy as np

from dubito.data.encoded import EncodedImages

_TILES = 4  # along each side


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
