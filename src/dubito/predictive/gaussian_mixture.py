"""A mixture of distributions that are Gaussian in the transformed target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from dubito.anonymity import shared_moments
from dubito.arrays import Array, Floats
from dubito.predictive.fallback import Shares
from dubito.predictive.mixture import Components, joined_remoteness, log_weighted_sum
from dubito.predictive.transform import LARGEST, TargetTransform, clamped

_LARGEST_LOG_STD = 20.0
_LEAST_SPREAD = 1e-6
_WIDEST_NOISE = 1.5  # times the spread of the target itself
_LARGEST_RESIDUAL = 1e100  # its square, summed over rows, is finite

# Two successive Fibonacci numbers give a lattice that covers the unit square evenly.
_DRAWS, _STRIDE = 377, 233
_THIRD_STRIDE = 97  # keeps it even in a third dimension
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
class Marginal:
    """The training targets as one Gaussian in z, with their own moments in the target's units."""

    center: float
    spread: float
    mean: float
    std: float

    @classmethod
    def fit(cls, targets: Floats, weights: Floats, transform: TargetTransform) -> Self:
        """From weighted targets in their own units."""
        center, spread = shared_moments(transform.forward(targets), weights)
        return cls(center, max(spread, _LEAST_SPREAD), *shared_moments(targets, weights))


class _Blend(NamedTuple):
    """The components together, one wider Gaussian about their mean, and the marginal."""

    shares: Floats  # [3, row]
    center: Floats  # [row] of the first two, in z
    wider: Floats  # [row] the second's standard deviation, in z
    added: Floats  # [row] the variance in z that it adds to the first two together
    marginal: Marginal


@dataclass(frozen=True)
class GaussianMixture:
    """Gaussian components in z, which `transform` ties to the target.

    Far from the training rows they give way to a wider Gaussian, and then to the `marginal`.
    """

    means: Floats  # [component, row]
    stds: Floats  # [component, row]
    weights: Floats  # [component]
    transform: TargetTransform
    members: int = 1
    marginal: Marginal | None = None  # needed with `remoteness`
    remoteness: Floats | None = None  # [row]

    @classmethod
    def of(
        cls, components: Components, transform: TargetTransform, marginal: Marginal | None = None
    ) -> Self:
        """From outputs that are a mean and a log standard deviation."""
        outputs = components.outputs.transpose(2, 0, 1).astype(np.float64, order="C")
        means, stds = outputs[0], np.exp(clamped(outputs[1], _LARGEST_LOG_STD))
        if marginal is not None and transform.knee is not None:
            # The mean grows as exp(std ** 2), so extrapolated noise would make it run away.
            stds = np.minimum(stds, _WIDEST_NOISE * marginal.spread)
        return cls(
            means,
            stds,
            components.weights,
            transform,
            components.members,
            marginal,
            components.remoteness,
        )

    def followed_by(self, others: Sequence[Self]) -> Self:
        """These rows, then those of the `others`."""
        parts = (self, *others)
        return replace(
            self,
            means=np.hstack([part.means for part in parts]),
            stds=np.hstack([part.stds for part in parts]),
            remoteness=joined_remoteness([(p.remoteness, p.means.shape[1]) for p in parts]),
        )

    def widened(self, factor: float) -> Self:
        """Each member stretched about its own mean; the gaps between members stay."""
        centers = self._member_means()
        means = centers + factor * (self.means - centers)
        return replace(self, means=means, stds=factor * self.stds)

    def log_likelihood(self, targets: Array) -> Floats:
        """Log density of each row's target, in the target's own units."""
        z = self.transform.forward(targets)
        logs = log_weighted_sum(_log_normal(z - self.means, self.stds), self.weights)
        if (blend := self._blend) is not None:
            wider = _log_normal(z - blend.center, blend.wider)
            marginal = _log_normal(z - blend.marginal.center, blend.marginal.spread)
            logs = log_weighted_sum(np.stack([logs, wider, marginal]), blend.shares)
        return logs + self.transform.log_jacobian(targets)

    def losses(self, targets: Array) -> dict[str, Floats]:
        """Negative log-likelihood and continuous ranked probability score."""
        from dubito.metrics import crps_by_row  # SciPy and scikit-learn: not needed to predict

        return {"nll": -self.log_likelihood(targets), "crps": crps_by_row(targets, self.draws())}

    def draws(self) -> Floats:
        """[row, draw] evenly spread values of the target: a sample without randomness."""
        component = np.searchsorted(np.cumsum(self.weights), _LEVELS)
        levels = _LEVELS[np.arange(_DRAWS) * _STRIDE % _DRAWS]
        noise = np.array([NormalDist().inv_cdf(level) for level in levels])
        z = self.means.T[:, component] + self.stds.T[:, component] * noise
        if (blend := self._blend) is not None:
            part = _LEVELS[np.arange(_DRAWS) * _THIRD_STRIDE % _DRAWS]
            first, second, _ = np.cumsum(blend.shares, axis=0)[:, :, None]
            wider = blend.center[:, None] + blend.wider[:, None] * noise
            marginal = blend.marginal.center + blend.marginal.spread * noise
            z = np.where(part < first, z, np.where(part < second, wider, marginal))
        return self.transform.inverse(z)

    def location(self) -> Floats:
        """The mean of z."""
        assert self.marginal is not None
        return (self.weights @ self.means)[:, None] / self.marginal.spread

    def disagreement(self) -> Floats:
        """Standard deviation of the components' means, in z."""
        return self._disagreement

    def uncertainty(self) -> Floats:
        """Standard deviation of the components together, in z."""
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
        own = ValueSummary(mean, aleatoric, epistemic, center, spread)
        if self.remoteness is None:
            return own
        return _blended(own, self._blend_at(center, within + between), self.transform)

    @cached_property
    def _disagreement(self) -> Floats:
        return np.sqrt(self.weights @ (self.means - self.weights @ self.means) ** 2)

    @cached_property
    def _blend(self) -> _Blend | None:
        if self.remoteness is None:
            return None
        return self._blend_at(self.weights @ self.means, self.uncertainty() ** 2)

    def _blend_at(self, center: Floats, variance: Floats) -> _Blend:
        """From the components' own moments [row] in z."""
        assert self.marginal is not None
        assert self.remoteness is not None
        shares = Shares.of(self.remoteness)
        added = shares.variance * self.marginal.spread**2
        # While little is added, a small share takes all of it: a tail, which spares the peak.
        widened = shares.kept * added / (added + variance)
        parts = np.column_stack([shares.kept - widened, widened, 1 - shares.kept]).T
        return _Blend(
            np.maximum(parts, 0), center, np.sqrt(2 * variance + added), added, self.marginal
        )

    def _member_means(self) -> Floats:
        """[component, row] the mean of the member that each component belongs to."""
        components, rows = self.means.shape
        each = components // self.members
        shares = self.weights[:each] * self.members
        return (shares @ self.means.reshape(self.members, each, rows)).repeat(each, axis=0)


def _log_normal(gaps: Floats, stds: Floats | float) -> Floats:
    gaps = np.clip(gaps, -_LARGEST_RESIDUAL, _LARGEST_RESIDUAL)
    logs: Floats = -0.5 * (gaps / stds) ** 2 - np.log(stds * np.sqrt(2 * np.pi))
    return logs


def _blended(own: ValueSummary, blend: _Blend, transform: TargetTransform) -> ValueSummary:
    """The summary of the whole blend. All variance beyond the components' noise is epistemic."""
    (first, second, lost), marginal, unit = blend.shares, blend.marginal, transform.unit
    kept = first + second
    wider_mean, wider_std, _ = transform.moments(blend.center[None], blend.wider[None], np.ones(1))
    mean = first * own.mean + second * wider_mean + lost * marginal.mean

    def squared(length: Floats | float) -> Floats:
        return np.minimum(np.abs(length / unit), _LARGEST_RESIDUAL) ** 2

    beyond_noise = np.maximum(squared(wider_std) - squared(own.aleatoric_std), 0)
    epistemic = (
        first * (squared(own.epistemic_std) + squared(own.mean - mean))
        + second * (beyond_noise + squared(wider_mean - mean))
        + lost * (squared(marginal.std) + squared(marginal.mean - mean))
    )
    apart = own.center - marginal.center
    variance = kept * (own.spread**2 + blend.added) + lost * (marginal.spread**2 + kept * apart**2)
    return ValueSummary(
        mean,
        np.sqrt(kept) * own.aleatoric_std,
        unit * np.minimum(np.sqrt(epistemic), LARGEST / max(unit, 1.0)),
        marginal.center + kept * apart,
        np.sqrt(variance),
    )
