"""A mixture of categorical distributions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from dubito.arrays import Array, Floats
from dubito.predictive.fallback import Shares
from dubito.predictive.mixture import joined_remoteness, log_weighted_sum

_TINY = 1e-300  # has a logarithm, where a probability underflows


class _Softmax(NamedTuple):
    """Each class against the likeliest of its component."""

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

    @cached_property
    def probabilities(self) -> Floats:
        """[row, class]"""
        return self._blended.T.copy()

    def followed_by(self, others: Sequence[Self]) -> Self:
        """These rows, then those of the `others`."""
        parts = (self, *others)
        remoteness = joined_remoteness([(part.remoteness, part.logits.shape[1]) for part in parts])
        return replace(self, logits=np.hstack([p.logits for p in parts]), remoteness=remoteness)

    def widened(self, factor: float) -> Self:
        """Every component at `factor` times its temperature."""
        return replace(self, temperature=self.temperature * factor)

    def log_likelihood(self, targets: Array) -> Floats:
        """Log probability of each row's class number."""
        log_odds, _, totals = self._softmax
        of_target = log_odds[targets, :, np.arange(len(targets))].T - np.log(totals)
        logs = log_weighted_sum(of_target, self.weights)
        if self._kept is not None:
            both = np.stack([logs, np.log(self._base_rates[targets])])
            logs = log_weighted_sum(both, np.stack([self._kept, 1 - self._kept]))
        return np.minimum(logs, 0.0)

    def log_normalisers(self) -> Floats:
        """[row] the components' mean of log sum_class exp(logit / temperature + shift)."""
        log_odds, _, totals = self._softmax
        first = self.logits[:, :, 0].astype(np.float64) / self.temperature
        first += 0 if self.shifts is None else self.shifts[0]
        normalisers: Floats = self.weights @ (first - log_odds[0] + np.log(totals))
        return normalisers

    def losses(self, targets: Array) -> dict[str, Floats]:
        """Negative log-likelihood, which stays exact where a probability underflows."""
        return {"nll": -self.log_likelihood(targets)}

    def location(self) -> Floats:
        """The probabilities, over the standard deviation of a one-hot label."""
        location: Floats = self._mixed.T / np.sqrt(1 - self._base_rates @ self._base_rates)
        return location

    def disagreement(self) -> Floats:
        """The root of the mutual information, which grows like a standard deviation."""
        return np.sqrt(self.summary().epistemic)

    def uncertainty(self) -> Floats:
        """The entropy of the mixed probabilities."""
        summary = self.summary()
        return summary.aleatoric + summary.epistemic

    def summary(self) -> ClassSummary:
        """Probabilities and the split of their entropy."""
        return self._summary

    @cached_property
    def _summary(self) -> ClassSummary:
        log_odds, odds, totals = self._softmax
        each = np.log(totals) - _summed(odds * log_odds, axis=0) / totals  # [component, row]
        aleatoric = _summed(self.weights[:, None] * each, axis=0)
        if self._kept is not None:  # the base rates stand for not knowing, so they are epistemic
            aleatoric = self._kept * aleatoric
        whole = -_summed(self._blended * np.log(np.maximum(self._blended, _TINY)), axis=0)
        return ClassSummary(self.probabilities, aleatoric, np.maximum(whole - aleatoric, 0.0))

    @property
    def _base_rates(self) -> Floats:
        assert self.base_rates is not None
        return self.base_rates

    @cached_property
    def _kept(self) -> Floats | None:
        """[row] the weight of the components together."""
        return None if self.remoteness is None else Shares.of(self.remoteness).kept_by_classes

    @cached_property
    def _blended(self) -> Floats:
        """[class, row]"""
        if self._kept is None:
            return self._mixed
        return self._kept * self._mixed + (1 - self._kept) * self._base_rates[:, None]

    @cached_property
    def _mixed(self) -> Floats:
        """[class, row] of the components alone."""
        _, odds, totals = self._softmax
        return np.minimum(_summed(odds * (self.weights[:, None] / totals), axis=1), 1.0)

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


def base_rates(labels: Array, weights: Floats, classes: int) -> Floats:
    """[class] shares of the weighted `labels`. One more row is spread over all, so none is 0."""
    counts = np.bincount(labels, weights / weights.mean(), classes) + 1 / classes
    shares: Floats = counts / counts.sum()
    return shares


def _summed(values: Floats, axis: int) -> Floats:
    """Of `values` [..., row], in order, so that a row's rounding is the same in any batch."""
    is_lone = values.shape[-1] == 1  # `sum` would then add in pairs
    total: Floats = values.cumsum(axis).take(-1, axis) if is_lone else values.sum(axis=axis)
    return total
