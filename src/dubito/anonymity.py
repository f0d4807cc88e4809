"""Summaries of a column that are no one row's own value, and so may go into a model file."""

import numpy as np

from dubito.arrays import Floats

SHARED_BY = 3
"""So many rows make a value neither a typo nor one row's own."""

SMALLEST_CLUSTER = 10
"""A stored mean averages at least this many rows, so that it gives none of them away."""


def shared_quantile(values: Floats, level: float) -> float:
    """The quantile or, where that would be one row's value, a mean of it and its neighbours."""
    ordered, quantile = np.sort(values), float(np.quantile(values, level))
    first, last = (int(np.searchsorted(ordered, quantile, side)) for side in ("left", "right"))
    if last - first != 1:
        return quantile
    around = ordered[max(first - SHARED_BY + 1, 0) : first + SHARED_BY]
    return float((around / len(around)).sum())  # in this order it cannot overflow


def microaggregated(values: Floats) -> Floats:
    """The values, rising. Those that few rows share become the means of runs of such values."""
    distinct, counts = np.unique(values, return_counts=True)
    is_shared = counts >= SHARED_BY
    shared, own = (distinct[part].repeat(counts[part]) for part in (is_shared, ~is_shared))
    if not (runs := len(own) // SHARED_BY):
        return shared
    run = np.arange(len(own)) * runs // len(own)
    means = np.bincount(run, own) / np.bincount(run)
    return np.sort(np.r_[shared, means[run].astype(values.dtype)])
