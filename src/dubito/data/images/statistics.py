"""A few statistics of an image's pixels, by region and by scale. They need no network.

A classifier learns to overlook brightness, contrast and occlusion, so its features can hide that a
frame is broken. These do not. They read at most 32 lines, whatever the size of the image.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from dubito.arrays import Floats, Ints, Pixels

REGIONS = ("top", "bottom", "left", "right")

_OPPONENTS = np.array([[4, 6, -3], [4, 0, 6], [4, -6, -3]], np.float32) / 12  # [RGB, channel]
_REGION_SHARE = 0.45  # of the side. Resizing smears an edge in the middle over both halves
_MOST_LINES = 8  # in the top region, and in the bottom one
_FINEST = 32  # steps along a side; detail is measured at this scale
_GREY = np.array([127.5, 0, 0], np.float32)  # [channel]
_REACH = 135.5  # a little past black and white, so that the logit is finite
_LEAST_DETAIL, _LEAST_VARIANCE = 0.5**2, 1.5**2  # less than this is rounding to 8 bits


class _Plan(NamedTuple):
    lines: Ints  # [line]
    neighbours: Ints  # [line]
    columns: slice
    whole: Floats  # [cell, 1] takes the mean
    regions: Floats  # [cell, region]


def pixel_statistics(pixels: Pixels) -> Floats:
    """[row, statistic] of `pixels` [row, height, width, 1 or 3], as `statistic_names` lists them.

    The level is the logit of the mean, and the contrast the log of the standard deviation. A
    region's detail is the log of the root mean squared step between neighbouring lines. Roughness
    is that step over the standard deviation, which is largest in white noise.
    """
    _, height, width, channels = pixels.shape
    plan = _plan(height, width)
    own = _planes(pixels[:, plan.lines, plan.columns])  # [row * channel, cell]
    steps = _planes(pixels[:, plan.neighbours, plan.columns]) - own
    mean = own @ plan.whole
    centred = own - mean
    level = mean.reshape(-1, channels) - _GREY[:channels]
    variance = ((centred * centred) @ plan.whole).reshape(-1, channels) + _LEAST_VARIANCE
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
    masks = [down >= 0, down < 0.5, down > 0.5, across < _REGION_SHARE, across > 1 - _REGION_SHARE]
    shares = np.column_stack([mask.ravel() / mask.sum() for mask in masks]).astype(np.float32)
    return _Plan(lines, neighbours, columns, shares[:, :1].copy(), shares[:, 1:].copy())
