"""Held-out rows in bands of like rows. A model keeps each band's totals, and nothing of one row."""

import numpy as np

from dubito.arrays import Floats, Ints

FEWEST_ROWS = 20
_MOST_BANDS = 200


def bands_of(values: Floats, total: int | None = None) -> Ints:
    """[row] numbers from 0 that rise with `values`. Equal values stay together.

    A band has at least `FEWEST_ROWS`, unless it is the only one, and more if the `total` is large.
    """
    fewest = max(FEWEST_ROWS, (total or len(values)) // _MOST_BANDS)
    ordered, floors, start = np.sort(values), [], 0
    while start + 2 * fewest <= len(ordered):
        start = int(np.searchsorted(ordered, ordered[start + fewest - 1], "right"))
        if start + fewest <= len(ordered):
            floors.append(ordered[start])
    return np.searchsorted(floors, values, "right")


def band_totals(bands: Ints, values: Floats, weights: Floats) -> Floats:
    """[band, ...] of `values` [row, ...], with the weights scaled to a mean of 1."""
    totals = np.zeros((bands.max() + 1, *values.shape[1:]))
    np.add.at(totals, bands, (values.T * (weights / weights.mean())).T)
    return totals


def band_counts(bands: Ints, is_counted: Floats, weights: Floats) -> Floats:
    """The same in whole rows, since an exact sum of known weights would tell which were added.

    From the highest band down, the running total is rounded up.
    """
    running = np.ceil(band_totals(bands, is_counted, weights)[::-1].cumsum(axis=0).round(6))
    counts: Floats = np.diff(running, axis=0, prepend=0)[::-1].copy()
    return counts


def band_means(bands: Ints, values: Floats, weights: Floats) -> Floats:
    """[band, ...] weighted."""
    sizes = band_totals(bands, np.ones(len(bands)), weights)
    return (band_totals(bands, values, weights).T / sizes).T
