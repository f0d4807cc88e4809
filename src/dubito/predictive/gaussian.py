"""The Gaussian likelihood, in the target's own units or in a transform of them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from dubito.anonymity import shared_moments
from dubito.arrays import Array, Floats, Ints, where_needed
from dubito.predictive.mixture import EPSILON, Components, fallback, log_weighted_sum, weighted_std
from dubito.predictive.value_task import LEVELS, ValueSummary, ValueTask, evenly_spread

# Limits that keep every answer finite, however wild the network's outputs are.
_LARGEST = 1e300  # a difference of two such answers is finite too
_LARGEST_SQUARED = 1e100  # its square, summed over rows, is finite
_LARGEST_LOG_STD = 20.0
_LARGEST_ANGLE = math.log(_LARGEST_SQUARED)  # so that its sinh can be squared

_WIDEST_ANGLE_STD = 3.0  # moments grow as exp(std ** 2), and beyond this describe only the tail
_WIDEST_NOISE = 1.5  # times the spread of the target itself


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
            return _clamped((bent - self.center) / self.scale)

    def inverse(self, z: Floats) -> Floats:
        """From z to the target's units."""
        with np.errstate(over="ignore"):
            bent = self.center + self.scale * z.astype(np.float64)
            return _clamped(bent if self.knee is None else self.knee * np.sinh(bent))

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
                _clamped(offset + unit * mean),
                _clamped(unit * np.sqrt(within)),
                _clamped(unit * np.sqrt(between)),
            )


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
        return cls(center, max(spread, EPSILON), *shared_moments(targets, weights))


class _Blend(NamedTuple):
    """The components together, one wider Gaussian about their mean, and the marginal."""

    shares: Floats  # [3, row]
    kept: Floats  # [row] the first two together, without the rounding of their split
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

    def tempered(self, temperature: float) -> Self:
        """Each member stretched about its own mean; the gaps between members stay."""
        centers = self._member_means()
        means = centers + temperature * (self.means - centers)
        return replace(self, means=means, stds=temperature * self.stds)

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
        # One coordinate of each draw picks its part of the mixture, and the other is its noise.
        ranks = evenly_spread(len(LEVELS)).argsort().argsort()
        noise = np.array([NormalDist().inv_cdf(level) for level in LEVELS[ranks]])
        first, second = np.ones((2, 1, 1))
        if (blend := self._blend) is not None:
            first, second, _ = np.cumsum(blend.shares, axis=0)[:, :, None]
        component = np.searchsorted(np.cumsum(self.weights)[:-1], LEVELS / (first + EPSILON))
        means, stds = (np.take_along_axis(x.T, component, 1) for x in (self.means, self.stds))
        z = means + stds * noise
        if blend is not None:
            wider = blend.center[:, None] + blend.wider[:, None] * noise
            marginal = blend.marginal.center + blend.marginal.spread * noise
            z = np.where(first > LEVELS, z, np.where(second > LEVELS, wider, marginal))
        return self.transform.inverse(z)

    def location(self) -> Floats:
        """The mean of z."""
        assert self.marginal is not None
        return (self.weights @ self.means)[:, None] / self.marginal.spread

    def disagreement(self) -> Floats:
        """Standard deviation of the components' means, in z."""
        return weighted_std(self.means, self.weights)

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
        moments = self.transform.moments(self.means, self.stds, self.weights)
        if self.remoteness is None:
            return ValueSummary(*moments, np.column_stack([center, spread]))
        own = (*moments, center, spread)
        parts = where_needed(
            self.remoteness > 0, partial(self._blended, *own), np.column_stack(own)
        )
        return ValueSummary(parts[:, 0], parts[:, 1], parts[:, 2], parts[:, 3:])

    def _blended(
        self, mean: Floats, noise: Floats, epistemic: Floats, center: Floats, spread: Floats
    ) -> Floats:
        """[row, 5] these parts of the summary, after the fallback."""
        blend = self._blend
        assert blend is not None
        kept, marginal = blend.kept, blend.marginal
        apart = center - marginal.center
        beyond = blend.shares[2] * (marginal.spread**2 + kept * apart**2)
        spread = np.sqrt(kept * (spread**2 + blend.added) + beyond)
        moments = self._blended_moments(blend, mean, noise, epistemic)
        return np.column_stack([*moments, marginal.center + kept * apart, spread])

    @cached_property
    def _blend(self) -> _Blend | None:
        if self.remoteness is None:
            return None
        assert self.marginal is not None
        (kept, added), variance = fallback(self.remoteness), self.uncertainty() ** 2
        added = added * self.marginal.spread**2
        # While little is added, a small share takes all of it: a tail, which spares the peak.
        widened = kept * added / (added + variance)
        shares = np.maximum(np.column_stack([kept - widened, widened, 1 - kept]).T, 0)
        center, wider = self.weights @ self.means, np.sqrt(2 * variance + added)
        return _Blend(shares, kept, center, wider, added, self.marginal)

    def _blended_moments(
        self, blend: _Blend, own_mean: Floats, noise: Floats, own_epistemic: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """The mean and two stds after the fallback, all of whose added variance is epistemic."""
        (first, second, third), marginal, unit = blend.shares, blend.marginal, self.transform.unit
        wider = blend.center[None], blend.wider[None], np.ones(1)
        wider_mean, wider_std, _ = self.transform.moments(*wider)
        # In this form, with no knee, the noise does not reach even the last bit of a monotone mean.
        mean = blend.kept * own_mean + second * (wider_mean - own_mean) + third * marginal.mean

        def squared(length: Floats | float) -> Floats:
            return np.minimum(np.abs(length / unit), _LARGEST_SQUARED) ** 2

        beyond_noise = np.maximum(squared(wider_std) - squared(noise), 0)
        epistemic = (
            first * (squared(own_epistemic) + squared(own_mean - mean))
            + second * (beyond_noise + squared(wider_mean - mean))
            + third * (squared(marginal.std) + squared(marginal.mean - mean))
        )
        epistemic_std = unit * np.minimum(np.sqrt(epistemic), _LARGEST / max(unit, 1.0))
        return mean, np.sqrt(blend.kept) * noise, epistemic_std

    def _member_means(self) -> Floats:
        """[component, row] the mean of the member that each component belongs to."""
        components, rows = self.means.shape
        each = components // self.members
        if each == 1:
            return self.means
        shares = self.weights[:each] * self.members
        return (shares @ self.means.reshape(self.members, each, rows)).repeat(each, axis=0)


@dataclass(frozen=True)
class Regression(ValueTask):
    """Predicting a number with Gaussian noise. A row's parameters are its center and spread."""

    transform: TargetTransform
    marginal: Marginal | None = None  # what a remote row falls back on

    @property
    def outputs(self) -> int:
        return 2

    @property
    def likelihood(self) -> str:
        knee = self.transform.knee
        return "Gaussian" if knee is None else f"Gaussian in asinh(y / {knee:.3g})"

    def mixture(self, components: Components) -> GaussianMixture:
        """From outputs that are a mean and a log standard deviation."""
        outputs = components.outputs.transpose(2, 0, 1).astype(np.float64, order="C")
        means, stds = outputs[0], np.exp(_clamped(outputs[1], _LARGEST_LOG_STD))
        if self.marginal is not None and self.transform.knee is not None:
            # The mean grows as exp(std ** 2), so extrapolated noise would make it run away.
            stds = np.minimum(stds, _WIDEST_NOISE * self.marginal.spread)
        return GaussianMixture(
            means,
            stds,
            components.weights,
            self.transform,
            components.members,
            self.marginal,
            components.remoteness,
        ).tempered(self.temperature)

    def with_marginal(self, targets: Array, weights: Floats) -> Self:
        return replace(self, marginal=Marginal.fit(targets, weights, self.transform))

    def nonconformity(self, parameters: Floats, targets: Array) -> list[Floats]:
        center, spread = parameters.T
        errors = _clamped(self.transform.forward(targets) - center, _LARGEST_SQUARED)
        return [log_residuals(np.abs(errors) / spread)]

    def dispersion(self, parameters: Floats) -> Floats:
        center, spread = parameters.T
        return self.transform.inverse(center + spread) - self.transform.inverse(center - spread)

    def unbounded_quantile(
        self, parameters: Floats, level: float, subgroups: Ints | None = None
    ) -> Floats:
        spreads = np.sign(level - 0.5) * self._half_width(abs(2 * level - 1), subgroups)
        return self.transform.inverse(parameters[:, 0] + spreads * parameters[:, 1])

    def standardised(self, summary: ValueSummary, targets: Array) -> Floats:
        return (targets - summary.mean) / summary.std

    def _half_width(self, coverage: float, subgroups: Ints | None) -> float | Floats:
        """Half the width of an interval, in units of the row's spread.

        With too few rows the guarantee would need an infinite one. The largest residual is then
        extended as a Gaussian tail would be.
        """
        (residuals,) = self.held_out.tails
        if math.isfinite(bar := residuals.bar(1 - coverage)):
            if subgroups is not None:
                return np.exp(self.level_bars(0, 1 - coverage, subgroups))
            return math.exp(bar)
        quantile = NormalDist().inv_cdf
        expected = -quantile(0.5 / (residuals.rows + 1))  # of the largest residual
        return -quantile((1 - coverage) / 2) * max(math.exp(residuals.bars[0]) / expected, 1.0)


def log_residuals(residuals: Floats) -> Floats:
    """The nonconformity of |z - center| / spread."""
    return np.log(np.clip(residuals, 1 / _LARGEST_SQUARED, _LARGEST_SQUARED))


def _log_normal(gaps: Floats, stds: Floats | float) -> Floats:
    gaps = _clamped(gaps, _LARGEST_SQUARED)
    logs: Floats = -0.5 * (gaps / stds) ** 2 - np.log(stds * np.sqrt(2 * np.pi))
    return logs


def _sinh_moments(mean: Floats, std: Floats) -> tuple[Floats, Floats]:
    """Mean and variance of sinh(u) for Gaussian u: Johnson's S_U distribution."""
    mean = _clamped(mean, _LARGEST_ANGLE)
    growth = np.expm1(np.minimum(std, _WIDEST_ANGLE_STD) ** 2)
    return np.sqrt(1 + growth) * np.sinh(mean), growth * ((1 + growth) * np.cosh(2 * mean) + 1) / 2


def _clamped(values: Floats, limit: float = _LARGEST) -> Floats:
    """Clipped to the range from -limit to limit."""
    return values.clip(-limit, limit)
