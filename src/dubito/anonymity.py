"""Statistics of a column that reveal no single row's value, and so may go into a model file."""

from typing import Any

import numpy as np

from dubito.arrays import Floats

SHARED_BY = 3
"""A value that at least this many rows have is neither a typo nor private, and may be stored."""

SMALLEST_CLUSTER = 10
"""A stored mean averages at least this many rows, so that it gives none of them away."""

_DOMINANT = 0.1  # one row's share of a variance, above which the moments are blurred


def shared_quantile(values: Floats, level: float) -> float:
    """The quantile or, where that would be one row's value, a mean of it and its neighbours."""
    ordered, quantile = np.sort(values), float(np.quantile(values, level))
    first, last = (int(np.searchsorted(ordered, quantile, side)) for side in ("left", "right"))
    if last - first != 1:
        return quantile
    around = ordered[max(first - SHARED_BY + 1, 0) : first + SHARED_BY]
    return float((around / len(around)).sum())  # in this order it cannot overflow


def microaggregated(values: Floats) -> Floats:
    """The values, sorted. Each that too few rows share becomes the mean of a run of such values."""
    distinct, counts = np.unique(values, return_counts=True)
    is_shared = counts >= SHARED_BY
    shared, own = (distinct[part].repeat(counts[part]) for part in (is_shared, ~is_shared))
    if not (runs := len(own) // SHARED_BY):
        return shared
    run = np.arange(len(own)) * runs // len(own)
    means = np.bincount(run, own) / np.bincount(run)
    return np.sort(np.r_[shared, means[run].astype(values.dtype)])


def winsorised(ordered: Floats) -> Floats:
    """Sorted values [row, ...], with the few extremes at each end clipped to the next value."""
    inset = min(SHARED_BY - 1, len(ordered) // 8)
    pulled: Floats = np.clip(ordered, ordered[inset], ordered[-1 - inset])
    return pulled


def blurred(statistic: Any, reach: Any) -> Floats:
    """Rounded to a power of two near `reach`, the most by which one row can move it.

    If all values but one are known, such as zeros, an exact mean would reveal the remaining one.
    """
    step = np.ldexp(1.0, np.frexp(reach)[1] - 1)
    rounded: Floats = np.where(np.greater(reach, 0), np.round(statistic / step) * step, statistic)
    return rounded


def shared_mean(values: Floats, weights: Floats | None = None) -> Floats:
    """[...] the mean of `values` [row, ...], blurred. It is exact if all the values are equal."""
    spread = np.ptp(values, axis=0)
    weights = np.ones(len(values)) if weights is None else weights
    mean = weights / weights.sum() @ values
    shared: Floats = np.where(spread > 0, blurred(mean, spread / len(values)), values[0])
    return shared


def shared_moments(values: Floats, weights: Floats | None = None) -> tuple[float, float]:
    """The mean and the standard deviation, blurred if a single row dominates them."""
    size = float(np.abs(values).max()) or 1.0  # so that huge and tiny values can be squared
    weights = np.ones(len(values)) if weights is None else weights
    shares, scaled = weights / weights.sum(), values / size
    mean = shares @ scaled
    squares = shares * (scaled - mean) ** 2
    std = np.sqrt(squares.sum())
    if squares.max() <= _DOMINANT * squares.sum():
        return float(size * mean), float(size * std)
    reaches = np.abs(shares * (scaled - mean)).max(), std - np.sqrt(squares.sum() - squares.max())
    mean, std = blurred(size * np.array([mean, std]), size * np.array(reaches))
    return float(mean), float(std)
