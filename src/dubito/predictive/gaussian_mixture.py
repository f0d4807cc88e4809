"""A mixture of distributions that are Gaussian in the transformed target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import numpy as np

from dubito.arrays import Array, Floats
from dubito.predictive.mixture import Components, log_weighted_sum
from dubito.predictive.transform import TargetTransform

_LARGEST_LOG_STD = 20.0
_LARGEST_RESIDUAL = 1e100  # its square, summed over rows, is finite

# Two successive Fibonacci numbers give a lattice that covers the unit square evenly.
_DRAWS, _STRIDE = 377, 233
_LEVELS = (np.arange(_DRAWS) + 0.5) / _DRAWS


@dataclass(frozen=True)
class ValueSummary:
    """Moments in the target's units, and what intervals are built from. All are [row]."""

    mean: Floats
    aleatoric_std: Floats
    epistemic_std: Floats
    center: Floats  # the mean of z
    spread: Floats  # the unit of the conformity score, in z

    @property
    def std(self) -> Floats:
        """The whole standard deviation."""
        return np.hypot(self.aleatoric_std, self.epistemic_std)


@dataclass(frozen=True)
class GaussianMixture:
    """Gaussian components in z, which `transform` ties to the target."""

    means: Floats  # [component, row]
    stds: Floats  # [component, row]
    weights: Floats  # [component]
    transform: TargetTransform
    members: int = 1

    @classmethod
    def of(cls, components: Components, transform: TargetTransform) -> Self:
        """From outputs that are a mean and a log standard deviation."""
        means, log_stds = components.outputs.transpose(2, 0, 1).astype(np.float64, order="C")
        stds = np.exp(np.clip(log_stds, -_LARGEST_LOG_STD, _LARGEST_LOG_STD))
        return cls(means, stds, components.weights, transform, components.members)

    def followed_by(self, others: Sequence[Self]) -> Self:
        """These rows, then those of the `others`."""
        means = np.hstack([part.means for part in (self, *others)])
        return replace(self, means=means, stds=np.hstack([part.stds for part in (self, *others)]))

    def widened(self, factor: float) -> Self:
        """Each member stretched about its own mean; the gaps between members stay."""
        centers = self._member_means()
        means = centers + factor * (self.means - centers)
        return replace(self, means=means, stds=factor * self.stds)

    def log_likelihood(self, targets: Array) -> Floats:
        """Log density of each row's target, in the target's own units."""
        gaps = np.clip(
            self.transform.forward(targets) - self.means, -_LARGEST_RESIDUAL, _LARGEST_RESIDUAL
        )
        each = -0.5 * (gaps / self.stds) ** 2 - np.log(self.stds * np.sqrt(2 * np.pi))
        return log_weighted_sum(each, self.weights) + self.transform.log_jacobian(targets)

    def losses(self, targets: Array) -> dict[str, Floats]:
        """Negative log-likelihood and continuous ranked probability score."""
        from dubito.metrics import crps_by_row  # SciPy and scikit-learn: not needed to predict

        return {"nll": -self.log_likelihood(targets), "crps": crps_by_row(targets, self.draws())}

    def draws(self) -> Floats:
        """[row, draw] evenly spread values of the target: a sample without randomness."""
        component = np.searchsorted(np.cumsum(self.weights), _LEVELS)
        levels = _LEVELS[np.arange(_DRAWS) * _STRIDE % _DRAWS]
        noise = np.array([NormalDist().inv_cdf(level) for level in levels])
        return self.transform.inverse(
            self.means.T[:, component] + self.stds.T[:, component] * noise
        )

    def disagreement(self) -> Floats:
        """Standard deviation of the components' means, in z."""
        return np.sqrt(self.weights @ (self.means - self.weights @ self.means) ** 2)

    def uncertainty(self) -> Floats:
        """Standard deviation of the mixture, in z."""
        return np.sqrt(self.weights @ self.stds**2 + self.disagreement() ** 2)

    def summary(self) -> ValueSummary:
        """Moments, and the center and spread of intervals."""
        center, centers = self.weights @ self.means, self._member_means()
        within = self.weights @ (self.stds**2 + (self.means - centers) ** 2)
        between = self.weights @ (centers - center) ** 2
        # Cross-validation scores a row with few members, so its scores already allow for their
        # ordinary disagreement. A sum would count that twice; the larger part lets intervals
        # widen only where members disagree by more than their own spread.
        spread = np.sqrt(np.maximum(within, between))
        mean, aleatoric, epistemic = self.transform.moments(self.means, self.stds, self.weights)
        return ValueSummary(mean, aleatoric, epistemic, center, spread)

    def _member_means(self) -> Floats:
        """[component, row] the mean of the member that each component belongs to."""
        components, rows = self.means.shape
        each = components // self.members
        shares = self.weights[:each] * self.members
        return np.repeat(shares @ self.means.reshape(self.members, each, rows), each, axis=0)
