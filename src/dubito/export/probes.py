"""Made-up inputs on which an export is checked. A model holds no rows of its own."""

import numpy as np
import pandas as pd

from dubito.arrays import Array, Pixels
from dubito.data.columns import CategoryColumn, DateColumn, NumberColumn
from dubito.data.images.pictures import Shape
from dubito.data.schema import TableSchema
from dubito.data.tensors import TensorSchema
from dubito.data.vocabulary import marker_numbers

_ROWS = 203
_ODD_SHARE = 0.3  # of rows, each with about two odd cells
_ODD_NUMBERS = (np.nan, np.nan, 30.0, -1e4, np.inf)  # in units of the column's scale
_TIMES = (-2e9, 7e9)  # seconds: the years 1906 to 2191
_IMAGE_PIXELS, _FEWEST_IMAGES, _MOST_IMAGES = 64 * 32 * 32, 3, 64


def made_up_rows(schema: TableSchema, rng: np.random.Generator) -> pd.DataFrame:
    """Mostly ordinary cells, with some gaps, wild numbers and new categories."""
    used: list[NumberColumn | DateColumn | CategoryColumn] = [*schema.measured, *schema.categories]
    is_odd = rng.random((len(used), _ROWS)) < min(2 / len(used), 0.5)
    is_odd &= rng.random(_ROWS) < _ODD_SHARE
    return pd.DataFrame(
        {
            column.name: _cells(column, odd, schema.missing, rng)
            for column, odd in zip(used, is_odd, strict=True)
        }
    )


def made_up_images(shape: Shape, rng: np.random.Generator) -> Pixels:
    """Patches, from as large as the image to as small as a pixel."""
    height, width, _ = shape
    count = int(np.clip(_IMAGE_PIXELS // (height * width), _FEWEST_IMAGES, _MOST_IMAGES))
    noise = rng.integers(256, size=(count, *shape), dtype=np.uint8)
    sides = np.geomspace(max(height, width), 1, count).astype(int)
    return np.stack(
        [
            image[np.arange(height) // side][:, np.arange(width) // side]
            for image, side in zip(noise, sides, strict=True)
        ]
    )


def made_up_tensors(schema: TensorSchema, rng: np.random.Generator) -> Array:
    """Noise of several sizes, or any tokens."""
    count = int(np.clip(_IMAGE_PIXELS // np.prod(schema.shape), _FEWEST_IMAGES, _MOST_IMAGES))
    if np.dtype(schema.dtype).kind != "f":
        return rng.integers(schema.tokens or 2, size=(count, *schema.shape))
    return np.stack([rng.normal(0, std, schema.shape) for std in np.geomspace(0.1, 1, count)])


def _cells(
    column: NumberColumn | DateColumn | CategoryColumn,
    is_odd: Array,
    markers: tuple[str, ...],
    rng: np.random.Generator,
) -> Array:
    if isinstance(column, CategoryColumn):
        usual = rng.choice(np.array(column.levels or ("",), object), _ROWS)
        return np.where(
            is_odd, rng.choice(np.array(["", "?", "never seen", *markers], object), _ROWS), usual
        )
    units = np.where(is_odd, rng.choice(_ODD_NUMBERS, _ROWS), rng.normal(0, 0.5, _ROWS))
    with np.errstate(over="ignore"):
        values: Array = column.scaling.center + column.scaling.scale * units
    if isinstance(column, NumberColumn):
        numbers = marker_numbers(markers)
        values[np.flatnonzero(is_odd)[: len(numbers)]] = numbers[: is_odd.sum()]
        return values
    return values.clip(*_TIMES).astype("M8[s]").astype(str).astype(object)
