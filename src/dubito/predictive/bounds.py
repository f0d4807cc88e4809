"""The values that a numeric target cannot pass, and those that it piles up on."""

from typing import TypeAlias

import numpy as np

from dubito.anonymity import SMALLEST_CLUSTER
from dubito.arrays import Floats

Bounds: TypeAlias = tuple[float | None, float | None]
"""The lowest and the highest value; None where there is no bound."""

UNBOUNDED: Bounds = (None, None)

_ATOM_SHARE = 0.05
_FEWEST_ROWS = 30  # fewer may all be positive by chance


def atoms_of(y: Floats) -> Floats:
    """The values that many of the rows share, the commonest first."""
    values, counts = np.unique(y, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return values[order[counts[order] >= max(_ATOM_SHARE * len(y), SMALLEST_CLUSTER)]]


def found_bounds(y: Floats) -> Bounds:
    """An extreme that many rows share; else 0 for a target of one sign, and 1 for a share."""
    if len(y) < _FEWEST_ROWS:
        return UNBOUNDED
    least, most, atoms = float(y.min()), float(y.max()), atoms_of(y)
    low = 0.0 if least >= 0 else None
    high = 0.0 if most <= 0 else 1.0 if least >= 0 and most <= 1 else None
    return least if least in atoms else low, most if most in atoms else high


def clipped(values: Floats, bounds: Bounds) -> Floats:
    """Each value, or the bound that it passes."""
    low, high = bounds
    values = values if low is None else np.maximum(values, low)
    return values if high is None else np.minimum(values, high)


def described(bounds: Bounds) -> str:
    """As in `from 0 to 1`; empty if there are none."""
    low, high = bounds
    if low is None:
        return "" if high is None else f"at most {high:g}"
    return f"at least {low:g}" if high is None else f"from {low:g} to {high:g}"
