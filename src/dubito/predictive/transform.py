"""The map between a numeric target and the units in which the network's noise is Gaussian."""

from dataclasses import dataclass

import numpy as np

from dubito.arrays import Floats

LARGEST = 1e300
"""No answer is larger, so that a difference of two answers is finite too."""

_LARGEST_ANGLE = 150.0  # sinh of it, squared, is far from overflow
_WIDEST_ANGLE_STD = 3.0  # moments grow as exp(std ** 2), and beyond this describe only the tail


@dataclass(frozen=True)
class TargetTransform:
    """z = (y - center) / scale or, with a knee, z = (asinh(y / knee) - center) / scale.

    The second is linear within `knee` of zero and logarithmic beyond, for long-tailed targets.
    """

    center: float
    scale: float
    knee: float | None = None

    @property
    def unit(self) -> float:
        """A length in the target's units. Moments are squared in it, where they cannot overflow."""
        return self.scale if self.knee is None else self.knee

    def forward(self, y: Floats) -> Floats:
        """From the target's units to z."""
        y = np.asarray(y, dtype=np.float64)
        with np.errstate(over="ignore"):
            bent = y if self.knee is None else np.arcsinh(y / self.knee)
            return clamped((bent - self.center) / self.scale)

    def inverse(self, z: Floats) -> Floats:
        """From z to the target's units."""
        with np.errstate(over="ignore"):
            bent = self.center + self.scale * z.astype(np.float64)
            return clamped(bent if self.knee is None else self.knee * np.sinh(bent))

    def log_jacobian(self, y: Floats) -> Floats:
        """log dz/dy: add it to a log density of z to get that of y."""
        y = np.asarray(y, dtype=np.float64)
        stretch = np.ones_like(y) if self.knee is None else np.hypot(y, self.knee)
        log_slope: Floats = -np.log(self.scale) - np.log(stretch)
        return log_slope

    def moments(
        self, means: Floats, stds: Floats, weights: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Mean, within-component and between-component standard deviation of y, each [row].

        `means` and `stds` [component, row] are those of Gaussians in z.
        """
        if self.knee is None:
            offset, unit, variances = self.center, self.scale, stds**2
        else:
            offset, unit = 0.0, self.knee
            means, variances = _sinh_moments(self.center + self.scale * means, self.scale * stds)
        mean = weights @ means
        within, between = weights @ variances, weights @ (means - mean) ** 2
        with np.errstate(over="ignore"):  # the unit comes last, so that it is never squared
            return (
                clamped(offset + unit * mean),
                clamped(unit * np.sqrt(within)),
                clamped(unit * np.sqrt(between)),
            )


def _sinh_moments(mean: Floats, std: Floats) -> tuple[Floats, Floats]:
    """Mean and variance of sinh(u) for Gaussian u: Johnson's S_U distribution."""
    mean = clamped(mean, _LARGEST_ANGLE)
    growth = np.expm1(np.minimum(std, _WIDEST_ANGLE_STD) ** 2)
    return np.sqrt(1 + growth) * np.sinh(mean), growth * ((1 + growth) * np.cosh(2 * mean) + 1) / 2


def clamped(values: Floats, limit: float = LARGEST) -> Floats:
    """Within the `limit` either way. `clip` is slow on a few rows."""
    return np.minimum(np.maximum(values, -limit), limit)
