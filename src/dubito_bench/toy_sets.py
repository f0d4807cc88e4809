"""The made-up sets of Antorán et al."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from sklearn.gaussian_process.kernels import Matern

from dubito.arrays import Array, Floats, Ints

_TEST_ROWS = 500
_GRID_POINTS = 100
_AWAY = 0.5  # from the nearest training point
_SPIRAL_NOISE = 0.2


@dataclass(frozen=True)
class Curve:
    """Points along one input, split in two, and a grid that reaches past them. All are [row]."""

    x: Floats
    y: Floats
    x_test: Floats
    y_test: Floats

    @property
    def grid(self) -> Floats:
        margin = np.ptp(self.x) / 3
        return np.linspace(self.x.min() - margin, self.x.max() + margin, _GRID_POINTS)

    @property
    def is_away(self) -> Array:
        """Which points of the grid lie far from the training points."""
        away: Array = np.abs(self.grid[:, None] - self.x).min(axis=1) > _AWAY
        return away


def _wiggle(rng: np.random.Generator, rows: int) -> tuple[Floats, Floats]:
    x = rng.normal(5, 2.5, rows)
    return x, rng.normal(np.sin(np.pi * x) + 0.2 * np.cos(4 * np.pi * x) - 0.3 * x, 0.25)


def _clusters(rng: np.random.Generator, rows: int) -> tuple[Floats, Floats]:
    x = _within(rng, rows, (-1, 0), (1.7, 2.5), (4, 5))
    return x, rng.normal(x - 0.1 * x**2 + np.cos(np.pi * x / 2), 0.25)


def _matern(rng: np.random.Generator, rows: int) -> tuple[Floats, Floats]:
    x = _within(rng, rows, (-2, -1), (0.5, 2.5))
    covariance = Matern(length_scale=0.5, nu=1.5)(x[:, None]) + 0.15**2 * np.eye(rows)
    return x, np.linalg.cholesky(covariance) @ rng.normal(size=rows)


def _within(rng: np.random.Generator, rows: int, *ranges: tuple[float, float]) -> Floats:
    low, high = rng.choice(ranges, rows).T
    return np.asarray(rng.uniform(low, high))


CURVES: dict[str, Callable[[np.random.Generator, int], tuple[Floats, Floats]]] = {
    "clusters": _clusters,
    "matern": _matern,
    "wiggle": _wiggle,
}


def curve(name: str, seed: int, rows: int = 300) -> Curve:
    x, y = CURVES[name](np.random.default_rng(seed), rows + _TEST_ROWS)
    return Curve(x[:rows], y[:rows], x[rows:], y[rows:])


def spirals(rng: np.random.Generator, rows: int) -> tuple[Floats, Ints]:
    """Points [row, 2] of about unit spread on two arms of two turns, and the arm of each."""
    t, arm = 4 * np.pi * np.sqrt(rng.random(rows)), np.arange(rows) % 2
    points = (t * (1 - 2 * arm))[:, None] * np.c_[np.cos(t), np.sin(t)]
    return rng.normal(points, _SPIRAL_NOISE) / (2 * np.pi), arm
