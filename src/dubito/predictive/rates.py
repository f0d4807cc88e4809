"""Counts and amounts whose mean is in proportion to an exposure: the collective risk model.

A row has a Poisson number of claims, whose mean is its exposure times its frequency times a gamma
frailty. So a count is negative binomial. An amount is the sum of the claims' sizes: 0 if there is
none, and else the gamma that has the sum's mean and variance.

The outputs are the log rate, the exposure, for an amount the log of a claim's mean size and of its
coefficient of variation, and the log of the frailty's standard deviation. But for the exposure,
they are 0 for the training rows as a whole. The mean depends on the first two alone.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from dubito.arrays import Array, Floats, Ints
from dubito.data.numbers import LEAST_EXPOSURE
from dubito.predictive.mixture import (
    TINY,
    Components,
    kept_by_classes,
    log_weighted_sum,
    weighted_std,
)
from dubito.predictive.policy import Policy
from dubito.predictive.task import AnsweredRows, Answers, Scores
from dubito.predictive.value_task import LEAST_RANK, LEVELS, RankedTask, ValueSummary

_LOG_FACTOR_RANGE = (-15.0, 15.0)  # of a rate or a size, against the portfolio's
_LOG_SPREAD_RANGE = (-7.0, 3.0)
_LEAST_VARIANCE = 1e-12  # as a share of the squared mean
_IMPOSSIBLE = -40.0  # the log-likelihood of a negative target: finite, so that a mean is too
_DEVIANCES = {1.0: "poisson_deviance", 1.5: "tweedie_deviance", 2.0: "gamma_deviance"}
_LINEAR, _CUBIC = 1.5976, 0.070566  # of a normal's log-odds, to 1.4e-4 (Bowling et al., 2009)

_lgamma = np.vectorize(math.lgamma, otypes=[float])  # an install for serving has no SciPy


class Claims(NamedTuple):
    """A distribution for each cell of some arrays, which are NumPy's or PyTorch's as `xp` is."""

    xp: Any
    mean: Any
    count: Any  # the expected number of claims
    size_variance: Any  # of a claim over its mean; None if the target is the count itself
    frailty: Any  # its variance

    @property
    def variance(self) -> Any:
        """The variance of the target divided by its mean: its squared coefficient of variation."""
        sizes = 0 if self.size_variance is None else self.size_variance
        return self.frailty + (1 + sizes) / self.count

    @property
    def log_none(self) -> Any:
        """The log probability of no claim."""
        return -self.xp.log1p(self.frailty * self.count) / self.frailty

    @property
    def gamma(self) -> tuple[Any, Any, Any]:
        """The chance of a claim, and the mean and the shape of the amount if there is one."""
        chance = -self.xp.expm1(self.log_none)
        variance = (chance * (1 + self.variance) - 1).clip(_LEAST_VARIANCE, None)
        return chance, self.mean / chance, 1 / variance

    def log_prob(self, y: Any) -> Any:
        """The log probability of a count or of no claim, or an amount's log density; `y` >= 0."""
        log, lgamma = self.xp.log, getattr(self.xp, "lgamma", _lgamma)
        if self.size_variance is None:
            shape, odds = 1 / self.frailty, self.frailty * self.count
            ways = lgamma(y + shape) - lgamma(shape) - lgamma(y + 1)
            return ways + y * log(odds / (1 + odds)) + self.log_none
        (chance, mean, shape), amount = self.gamma, self.xp.where(y > 0, y, 1)
        z = shape * amount / mean
        density = shape * log(z) - z - lgamma(shape) - log(amount)
        return self.xp.where(y > 0, log(chance) + density, self.log_none)


@dataclass(frozen=True, eq=False)
class Portfolio:
    """The training rows as a whole."""

    unit: float  # the exposure that is encoded as 1
    mean: float  # of the target, at that exposure
    logs: Floats  # of an amount's claims at that exposure and their variation, then of the frailty
    power: float  # of the Tweedie deviance that suits the target

    @property
    def is_count(self) -> bool:
        """Whether the target is the number of claims, and not their amount."""
        return len(self.logs) == 1

    @property
    def outputs(self) -> int:
        """How many numbers a network gives for each component and row."""
        return 2 + len(self.logs)

    @property
    def n_scales(self) -> int:
        """How many of the last outputs a temperature multiplies."""
        return 1 if self.is_count else 2

    def claims(self, outputs: Sequence[Any], xp: Any = np) -> Claims:
        """The distributions that a network's `outputs` describe, given as one array each."""
        (log_rate, exposure, *others), logs = outputs, self.logs.tolist()
        rate = xp.exp(log_rate.clip(*_LOG_FACTOR_RANGE))
        relative = exposure.clip(LEAST_EXPOSURE, 1 / LEAST_EXPOSURE) * rate

        def variance(place: int) -> Any:
            return xp.exp(2 * (others[place] + logs[place]).clip(*_LOG_SPREAD_RANGE))

        mean = self.mean * relative
        if self.is_count:
            return Claims(xp, mean, mean, None, variance(0))
        count = relative * xp.exp(logs[0] - others[0].clip(*_LOG_FACTOR_RANGE))
        return Claims(xp, mean, count, variance(1), variance(2))

    def quantile(self, parameters: Floats, level: Floats | float) -> Floats:
        """[row] the quantile at `level`; or [level, row], from levels [level, 1]."""
        chance, mean, spread = self._above_zero(parameters)
        share = np.clip((level - 1 + chance) / chance, LEAST_RANK, 1 - LEAST_RANK)
        values = mean * np.maximum(1 - spread**2 + spread * _normal_quantile(share), 0) ** 3
        return np.where(level > 1 - chance, np.floor(values) + 1 if self.is_count else values, 0)

    def ranks_around(self, parameters: Floats, y: Floats) -> tuple[Floats, Floats]:
        """[row] the probability below each value and that up to it, just as `quantile` has them."""
        chance, mean, spread = self._above_zero(parameters)

        def up_to(values: Floats) -> Floats:
            z = (_cube_root(np.maximum(values / mean, TINY)) - 1 + spread**2) / spread
            return 1 - chance * _normal_cdf(-z)

        if not self.is_count:
            return np.where(y > 0, up_to(y), 0), np.where(y < 0, 0, up_to(y))
        below, within = (np.where(k > 0, up_to(k), (1 - chance) * (k == 0)) for k in (y - 1, y))
        return below, within

    def _above_zero(self, parameters: Floats) -> tuple[Floats, Floats, Floats]:
        """The chance of a value above 0, its mean, and the standard deviation of its cube root.

        A gamma's cube root is close to normal (Wilson and Hilferty, 1931), which gives an export
        its quantiles in closed form. A count is such a gamma, rounded up.
        """
        chance, mean, std = (parameters[:, i] for i in range(3))
        mean = np.maximum(mean - 0.5, 0.5) if self.is_count else mean
        return chance, mean, np.minimum(std / mean / 3, 1)


@dataclass(frozen=True)
class RateMixture:
    """Far from the training rows its components give way to the portfolio, at the same exposure."""

    portfolio: Portfolio
    outputs: Floats  # [output, component, row]
    weights: Floats  # [component]
    remoteness: Floats | None = None  # [row]

    def tempered(self, temperature: float) -> Self:
        """The frailty and the sizes vary more, and the mean stays."""
        is_scale = np.arange(self.portfolio.outputs, 0, -1) <= self.portfolio.n_scales
        return replace(self, outputs=self.outputs + math.log(temperature) * is_scale[:, None, None])

    def log_likelihood(self, targets: Array) -> Floats:
        """Log probability of a count or of 0, and log density of any other amount."""
        claims, shares = self._parts
        logs = log_weighted_sum(claims.log_prob(np.maximum(targets, 0)), shares)
        return np.where(targets < 0, _IMPOSSIBLE, logs)

    def losses(self, targets: Array) -> dict[str, Floats]:
        """Negative log-likelihood and continuous ranked probability score."""
        from dubito.metrics import crps_by_row  # SciPy and scikit-learn: not needed to predict

        draws = self.portfolio.quantile(self.summary().parameters, LEVELS[:, None]).T
        return {"nll": -self.log_likelihood(targets), "crps": crps_by_row(targets, draws)}

    def location(self) -> Floats:
        """The mean log rate."""
        location: Floats = self.weights @ self.outputs[0]
        return location[:, None]

    def disagreement(self) -> Floats:
        """Standard deviation of the components' log rates."""
        return weighted_std(self.outputs[0], self.weights)

    def uncertainty(self) -> Floats:
        """The disagreement and the frailty's standard deviation, added in quadrature."""
        frailty = self.weights @ self.portfolio.claims([*self.outputs]).frailty
        std: Floats = np.sqrt(self.disagreement() ** 2 + frailty)
        return std

    def summary(self) -> ValueSummary:
        """The parameters are the chance of a claim, the mean and std given one, and exposure."""
        claims, shares = self._parts
        mean = (shares * claims.mean).sum(axis=0)
        ratios = claims.mean / mean  # variances are shares of the squared mean, and cannot overflow
        variances, own = shares * claims.variance * ratios**2, len(self.weights)
        noise, doubt = variances[:own].sum(axis=0), (shares * (ratios - 1) ** 2).sum(axis=0)
        if self.remoteness is not None:  # the portfolio stands for not knowing
            doubt = doubt + variances[own]
        chance = np.maximum((shares * -np.expm1(claims.log_none)).sum(axis=0), LEAST_RANK)
        variation = np.sqrt(np.maximum(chance * (1 + noise + doubt) - 1, _LEAST_VARIANCE))
        exposure = self.portfolio.unit * self.outputs[1, 0]
        parameters = np.column_stack([chance, mean / chance, variation * mean / chance, exposure])
        return ValueSummary(mean, mean * np.sqrt(noise), mean * np.sqrt(doubt), parameters)

    @cached_property
    def _parts(self) -> tuple[Claims, Floats]:
        """The components and then any fallback, with their shares [part, row or 1]."""
        outputs, shares = self.outputs, self.weights[:, None]
        if self.remoteness is not None:
            kept = kept_by_classes(self.remoteness)[None]
            is_exposure = np.arange(self.portfolio.outputs)[:, None, None] == 1
            outputs = np.concatenate([outputs, outputs[:, :1] * is_exposure], axis=1)
            shares = np.concatenate([shares * kept, 1 - kept])
        return self.portfolio.claims([*outputs]), shares


@dataclass(frozen=True)
class RateRegression(RankedTask):
    """Predicting a count or an amount at each row's exposure."""

    portfolio: Portfolio
    shift: float = 0.0  # added to the log rate

    most_misses = 1.0  # long policies must not take the misses that short ones leave

    @property
    def outputs(self) -> int:
        return self.portfolio.outputs

    @property
    def likelihood(self) -> str:
        name = "negative binomial" if self.portfolio.is_count else "gamma with a spike at 0"
        return f"{name}, in proportion to the exposure"

    @property
    def has_density(self) -> bool:
        return False

    def mixture(self, components: Components) -> RateMixture:
        outputs = components.outputs.transpose(2, 0, 1).astype(np.float64, order="C")
        outputs = outputs + self.shift * (np.arange(self.outputs) == 0)[:, None, None]
        mixture = RateMixture(self.portfolio, outputs, components.weights, components.remoteness)
        return mixture.tempered(self.temperature)

    def balanced(self, mixtures: Iterable[RateMixture], targets: Array, weights: Floats) -> Self:
        # These rows may be a sample, and rare claims need them all. The portfolio has their rate.
        summaries = [mixture.summary() for mixture in mixtures]
        expected = weights @ np.concatenate([summary.mean for summary in summaries])
        exposure = weights @ np.concatenate([*map(self.exposures, summaries)])
        return self._scaled(self.portfolio.mean * exposure / self.portfolio.unit / expected)

    def recalibrated(self, components: Components, targets: Array, weights: Floats) -> Self:
        """Scales the rate by actual over expected, shrunk towards 1 by its sampling variance."""
        summary = self.mixture(components).summary()
        expected = weights @ summary.mean
        excess = weights @ targets / expected - 1
        by_chance = ((weights * summary.std / expected) ** 2).sum()
        task = self._scaled(1 + excess - by_chance / excess) if excess**2 > by_chance else self
        return task.calibrated(components, targets, weights)

    def exposures(self, summary: ValueSummary) -> Floats:
        """[row] each exposure, in the user's units."""
        return summary.parameters[:, -1]

    def expectations(self, summary: ValueSummary) -> Floats:
        """The rate, since a batch of shorter policies is no change in the model's answers."""
        return (summary.mean / self.exposures(summary))[:, None]

    def ranks_around(self, parameters: Floats, targets: Array) -> tuple[Floats, Floats]:
        return self.portfolio.ranks_around(parameters, targets)

    def nominal_quantile(self, parameters: Floats, level: Floats | float) -> Floats:
        return self.portfolio.quantile(parameters, level)

    def dispersion(self, parameters: Floats) -> Floats:
        chance, mean, std, _ = parameters.T
        whole: Floats = np.sqrt(chance) * np.hypot(std, np.sqrt(np.maximum(1 - chance, 0)) * mean)
        return whole

    def answers(
        self, summary: ValueSummary, policy: Policy, subgroups: Ints | None = None
    ) -> Answers:
        """An export cannot refuse a row without an exposure. It gives NaN, and does not accept."""
        answers = super().answers(summary, policy, subgroups)
        is_known = self.exposures(summary) > 0
        columns = {name: np.where(is_known, x, np.nan) for name, x in answers.columns.items()}
        return Answers(columns, answers.doubtful | ~is_known)

    def scores(self, rows: AnsweredRows[ValueSummary], policy: Policy, positive: object) -> Scores:
        from dubito import metrics  # SciPy and scikit-learn: not needed to predict

        targets, weights, mean = rows.targets, rows.weights, rows.summary.mean
        exposure, power = self.exposures(rows.summary), self.portfolio.power
        scores = super().scores(rows, policy, positive)
        scores["actual_over_expected"] = float(weights @ targets / (weights @ mean))
        if targets.min() > 0 or (targets.min() == 0 and power < 2):
            scores[_DEVIANCES[power]] = metrics.deviance(
                targets, mean, power=power, exposure=exposure, sample_weight=weights
            )
        if weights @ targets > 0:
            scores["gini"] = metrics.gini(targets, mean, exposure=exposure, sample_weight=weights)
        return scores

    def _scaled(self, factor: float) -> Self:
        return replace(self, shift=self.shift + math.log(max(factor, LEAST_RANK)))


def _cube_root(values: Floats) -> Floats:
    return np.exp(np.log(values) / 3)


def _normal_cdf(z: Floats) -> Floats:
    """An approximation that has an exact inverse in the operators of an export."""
    z = np.clip(z, -10, 10)
    ranks: Floats = 1 / (1 + np.exp(-z * (_LINEAR + _CUBIC * z**2)))
    return ranks


def _normal_quantile(ranks: Floats) -> Floats:
    """The inverse of `_normal_cdf`, by Cardano's formula."""
    half, third = np.log(ranks / (1 - ranks)) / (2 * _CUBIC), _LINEAR / (3 * _CUBIC)
    root = _cube_root(half + np.sqrt(half**2 + third**3))
    return root - third / root
