"""NumPy functions that ONNX lacks, or ONNX Runtime lacks in float64, made of those that it has."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from dubito.arrays import Floats, looked_up


def _power(base: Any, exponent: int) -> Any:
    """Of a whole exponent from 1."""
    return reduce(np.multiply, [base] * exponent)


def _hypot(first: Any, second: Any) -> Any:
    """Without squaring either, which could overflow."""
    larger = np.maximum(np.maximum(abs(first), abs(second)), np.finfo(np.float64).tiny)
    return larger * np.sqrt((first / larger) ** 2 + (second / larger) ** 2)


def _searchsorted(rising: Floats, values: Any, side: str = "left") -> Any:
    """Bisection, unrolled."""
    steps = len(rising).bit_length()
    padded = np.r_[-np.inf, rising, np.full(2**steps - len(rising) - 1, np.inf)]
    precedes = np.less if side == "left" else np.less_equal
    count = np.zeros_like(values, np.int64)
    for bit in reversed(range(steps)):
        further = count + 2**bit
        count = np.where(precedes(looked_up(further, padded), values), further, count)
    return np.minimum(count, len(rising))


def _repeat(values: Any, repeats: int, axis: int) -> Any:
    return values[(slice(None),) * axis + (np.arange(values.shape[axis]).repeat(repeats),)]


def _column_stack(parts: Sequence[Any]) -> Any:
    return np.hstack([part[:, None] if part.ndim == 1 else part for part in parts])


COMPOSITES: dict[Any, Callable[..., Any]] = {
    np.power: _power,
    np.square: lambda x: x * x,
    np.hypot: _hypot,
    np.log1p: lambda x: np.log(1 + x),
    np.expm1: lambda x: np.exp(x) - 1,
    np.sinh: lambda x: (np.exp(x) - np.exp(-x)) / 2,
    np.cosh: lambda x: (np.exp(x) + np.exp(-x)) / 2,
    np.cos: lambda x: np.sin(x + np.pi / 2),
    np.remainder: lambda x, period: x - np.floor(x / period) * period,
    np.clip: lambda x, low, high: np.minimum(np.maximum(x, low), high),
    np.searchsorted: _searchsorted,
    np.repeat: _repeat,
    np.hstack: lambda parts: np.concatenate(parts, axis=min(parts[0].ndim - 1, 1)),
    np.column_stack: _column_stack,
}
