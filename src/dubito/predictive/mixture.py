"""What every method yields: a weighted mixture of predictive distributions, and its calibration.

The categorical mixture is here too, since both a classifier and a histogram are built on it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from dubito.arrays import Array, Floats, Ints

TINY = float(np.finfo(np.float64).tiny)
"""Stands in for a probability that has underflowed, so that it has a logarithm."""

EPSILON = 1e-6
"""A standardised quantity below this is mostly rounding error."""

_FALLBACK_SCALE = 3.0  # the remoteness at which the network keeps 1 / e of its weight
_PRIOR_STD = 0.35  # of the temperature's logarithm
_LARGEST_TEMPERATURE = 100.0
_ROUNDS = 3  # of fitting the shifts and the temperature in turn

Summary_co = TypeVar("Summary_co", covariant=True)


@dataclass(frozen=True)
class Components:
    """A network's raw outputs. Members own equal runs of components, equally weighted."""

    outputs: Floats  # [component, row, output]
    weights: Floats  # [component], summing to 1
    members: int = 1
    remoteness: Floats | None = None  # [row] from the training rows; None if it is 0 for all

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The rows of all the `parts`, end to end."""
        remoteness = np.concatenate(
            [np.zeros(p.outputs.shape[1]) if p.remoteness is None else p.remoteness for p in parts]
        )
        outputs = np.concatenate([part.outputs for part in parts], axis=1)
        return replace(
            parts[0], outputs=outputs, remoteness=remoteness if remoteness.any() else None
        )

    def of_members(self, chosen: Ints) -> Self:
        """For each row, only the components of the members `chosen` [row, repeat]."""
        components, rows, _ = self.outputs.shape
        each, repeats = components // self.members, chosen.shape[1]
        picked = chosen.T[:, None, :] * each + np.arange(each)[:, None]  # [repeat, each, row]
        outputs = self.outputs[picked.reshape(repeats * each, rows), np.arange(rows)]
        weights = np.tile(self.weights[:each], repeats)
        return type(self)(outputs, weights / weights.sum(), repeats, self.remoteness)


class Mixture(Protocol[Summary_co]):
    """A predictive distribution for each of some rows."""

    def tempered(self, temperature: float) -> Self:
        """The same mixture, less sure of itself if `temperature` is above 1."""

    def log_likelihood(self, targets: Array) -> Floats:
        """Natural log of the probability or density of each row's encoded target."""

    def losses(self, targets: Array) -> dict[str, Floats]:
        """The scores of each row that need the components, by name."""

    def location(self) -> Floats:
        """[row, axis] the network's own answer, in standard deviations of the target's marginal."""

    def disagreement(self) -> Floats:
        """The epistemic part of each row's uncertainty, free of the target's units."""

    def uncertainty(self) -> Floats:
        """The whole of each row's uncertainty, free of the target's units."""

    def summary(self) -> Summary_co:
        """All that answers need, as a record of arrays without the component axis."""


def fallback(remoteness: Floats) -> tuple[Floats, Floats]:
    """[row] the weight that the network keeps, and the variance added around its answer.

    The target's marginal distribution takes the rest of the weight, and the variance is a share of
    the marginal's. The weight stays near 1 at first, so that a near row keeps its mean, and then
    falls faster than an extrapolated answer can grow.
    """
    return np.exp(-((remoteness / _FALLBACK_SCALE) ** 2)), remoteness / (1 + remoteness)


def kept_by_classes(remoteness: Floats) -> Floats:
    """[row] the weight that a network keeps if its answers cannot widen, as classes cannot.

    Giving a share s to the marginal adds about 2s of variance.
    """
    kept, variance = fallback(remoteness)
    return kept * (1 - variance / 2)


class _Softmax(NamedTuple):
    """The parts of a softmax. The odds are against each component's likeliest class."""

    log_odds: Floats  # [class, component, row]
    odds: Floats  # [class, component, row]
    totals: Floats  # [component, row] of the odds


@dataclass(frozen=True)
class ClassSummary:
    """Class probabilities, and their entropy in two parts."""

    probabilities: Floats  # [row, class]
    aleatoric: Floats  # [row] nats: the components' mean entropy
    epistemic: Floats  # [row] nats: the mutual information of label and component


@dataclass(frozen=True)
class ClassMixture:
    """Softmax components, which give way to the base rates far from the training rows."""

    logits: Floats  # [component, row, class]
    weights: Floats  # [component]
    temperature: float = 1.0
    shifts: Floats | None = None  # [class] added to the logits after the temperature
    base_rates: Floats | None = None  # [class] needed with `remoteness`
    remoteness: Floats | None = None  # [row]

    def tempered(self, temperature: float) -> Self:
        return replace(self, temperature=self.temperature * temperature)

    def log_likelihood(self, targets: Array) -> Floats:
        """Log probability of each row's class number, exact even where it would underflow."""
        log_odds, _, totals = self._softmax
        of_target = log_odds[targets, :, np.arange(len(targets))].T - np.log(totals)
        logs = log_weighted_sum(of_target, self.weights)
        if self.kept is not None:
            both = np.stack([logs, np.log(self._base_rates[targets])])
            logs = log_weighted_sum(both, np.stack([self.kept, 1 - self.kept]))
        return np.minimum(logs, 0.0)

    def losses(self, targets: Array) -> dict[str, Floats]:
        return {"nll": -self.log_likelihood(targets)}

    def location(self) -> Floats:
        """The probabilities, over the standard deviation of a one-hot label."""
        return self.mixed.T / np.sqrt(1 - self._base_rates @ self._base_rates)

    def disagreement(self) -> Floats:
        """The root of the mutual information, which grows like a standard deviation."""
        return np.sqrt(self._summary.epistemic)

    def uncertainty(self) -> Floats:
        """The entropy of the mixed probabilities."""
        return self._summary.aleatoric + self._summary.epistemic

    def summary(self) -> ClassSummary:
        return self._summary

    def component_means(self, values: Floats) -> Floats:
        """[component, row] each component's expectation of `values` [class]."""
        _, odds, totals = self._softmax
        return values @ odds.transpose(1, 0, 2) / totals

    @cached_property
    def probabilities(self) -> Floats:
        """[row, class] of the whole mixture."""
        return self._blended.T.copy()

    @cached_property
    def mixed(self) -> Floats:
        """[class, row] the probabilities of the components alone, without the base rates."""
        _, odds, totals = self._softmax
        return np.minimum(_summed(odds * (self.weights[:, None] / totals), axis=1), 1.0)

    @cached_property
    def kept(self) -> Floats | None:
        """[row] the weight of the components together; None if it is 1 for all rows."""
        return None if self.remoteness is None else kept_by_classes(self.remoteness)

    @property
    def _base_rates(self) -> Floats:
        assert self.base_rates is not None
        return self.base_rates

    @cached_property
    def _blended(self) -> Floats:
        """[class, row] `mixed`, blended with the base rates at remote rows."""
        if self.kept is None:
            return self.mixed
        return self.kept * self.mixed + (1 - self.kept) * self._base_rates[:, None]

    @cached_property
    def _summary(self) -> ClassSummary:
        log_odds, odds, totals = self._softmax
        each = np.log(totals) - _summed(odds * log_odds, axis=0) / totals  # [component, row]
        aleatoric = _summed(self.weights[:, None] * each, axis=0)
        if self.kept is not None:  # the base rates stand for not knowing, so they are epistemic
            aleatoric = self.kept * aleatoric
        whole = -_summed(self._blended * np.log(np.maximum(self._blended, TINY)), axis=0)
        return ClassSummary(self.probabilities, aleatoric, np.maximum(whole - aleatoric, 0.0))

    @cached_property
    def _softmax(self) -> _Softmax:
        # NumPy reduces a short last axis slowly, so the classes go first.
        log_odds = self.logits.transpose(2, 0, 1).astype(np.float64, order="C")
        if self.shifts is not None:
            log_odds += self.temperature * self.shifts[:, None, None]
        log_odds -= log_odds.max(axis=0)
        log_odds *= 1 / self.temperature
        odds = np.exp(log_odds)
        return _Softmax(log_odds, odds, _summed(odds, axis=0))


def fit_temperature(mixture: Mixture[Any], targets: Array, weights: Floats) -> float:
    """The argument of `mixture.tempered` that makes the weighted held-out targets most likely.

    A log-normal prior keeps it near 1 when rows are few, and away from 0 when the classes are
    perfectly separated and the likelihood alone has no maximum.
    """
    from scipy.optimize import minimize_scalar  # slow to import, and not needed to predict

    weights = _in_effective_rows(weights)

    def negative_log_posterior(log_temperature: float) -> float:
        fit = weights @ mixture.tempered(np.exp(log_temperature)).log_likelihood(targets)
        return float(0.5 * (log_temperature / _PRIOR_STD) ** 2 - fit)

    limit = np.log(_LARGEST_TEMPERATURE)
    best = minimize_scalar(negative_log_posterior, bounds=(-limit, limit), options={"xatol": 1e-3})
    return float(np.exp(best.x))


def fit_temperature_and_shifts(
    raw: ClassMixture, labels: Array, weights: Floats
) -> tuple[float, Floats]:
    """Bias-corrected temperature scaling (Alexandari, Kundaje and Shrikumar, 2020).

    The shifts [class] are to be added to those that `raw` has. They have a Gaussian prior, as wide
    as the counts of the classes are further from the expected ones than chance explains. So base
    rates that have not moved get no shift.
    """
    weights, temperature = _in_effective_rows(weights), fit_temperature(raw, labels, weights)
    probabilities = raw.tempered(temperature).mixed.T
    counts = np.bincount(labels, weights, probabilities.shape[1])
    # A shift b moves a count by about b times its variance.
    variances = weights @ (probabilities * (1 - probabilities)) + 1
    chi_square = ((counts - weights @ probabilities) ** 2 / variances).sum()
    prior_variance = float((chi_square - len(counts)) / variances.sum())
    if prior_variance <= 0:
        return temperature, np.zeros(len(counts))
    shifts = fit_shifts(probabilities, labels, weights, prior_variance)
    for _ in range(_ROUNDS):
        shifted = replace(raw, shifts=shifts if raw.shifts is None else raw.shifts + shifts)
        temperature = fit_temperature(shifted, labels, weights)
        probabilities = shifted.tempered(temperature).mixed.T
        shifts = fit_shifts(probabilities, labels, weights, prior_variance, applied=shifts)
    return temperature, shifts


def fit_shifts(
    probabilities: Floats,
    labels: Array,
    weights: Floats,
    prior_variance: float,
    applied: Floats | None = None,
) -> Floats:
    """[class] the likeliest shifts of the log `probabilities` [row, class], under a Gaussian prior.

    But for the prior, each class is then expected as often as it occurs. The result includes any
    shifts that were `applied` already.
    """
    from scipy.optimize import minimize  # slow to import, and not needed to predict

    counts = np.bincount(labels, weights, probabilities.shape[1])
    start = np.zeros(len(counts)) if applied is None else applied
    unshifted = np.log(np.maximum(probabilities.T, TINY)) - start[:, None]

    def loss_and_gradient(shifts: Floats) -> tuple[float, Floats]:
        logits, pull = unshifted + shifts[:, None], shifts / prior_variance
        normalisers = log_weighted_sum(logits, np.ones(len(shifts)))
        loss = weights @ normalisers - counts @ shifts + pull @ shifts / 2
        return float(loss), np.exp(logits - normalisers) @ weights - counts + pull

    best: Floats = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B").x
    return best


def log_weighted_sum(log_values: Floats, weights: Floats) -> Floats:
    """log sum_c weights[c] exp(log_values[c, row]). The weights may be [c, row] too.

    Importing SciPy's logsumexp would double the start-up time.
    """
    with np.errstate(divide="ignore"):  # a weight may be zero
        terms = log_values + np.log(weights).reshape(len(weights), -1)
    largest = terms.max(axis=0)
    total: Floats = largest + np.log(np.exp(terms - largest).sum(axis=0))
    return total


def weighted_std(values: Floats, weights: Floats) -> Floats:
    """[row] the standard deviation of `values` [component, row] over the components."""
    return np.sqrt(weights @ (values - weights @ values) ** 2)


def _summed(values: Floats, axis: int) -> Floats:
    """The sum of `values` [..., row], added in order, so that a row rounds alike in any batch."""
    is_lone = values.shape[-1] == 1  # `sum` would then add in pairs
    total: Floats = values.cumsum(axis).take(-1, axis) if is_lone else values.sum(axis=axis)
    return total


def _in_effective_rows(weights: Floats) -> Floats:
    """The weights, scaled to sum to Kish's effective sample size, to weigh against a prior."""
    weights = weights.astype(np.float64)
    scaled: Floats = weights * (weights.sum() / (weights @ weights))
    return scaled
