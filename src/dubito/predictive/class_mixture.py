"""A mixture of categorical distributions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from dubito.arrays import Array, Floats
from dubito.predictive.mixture import log_weighted_sum


@dataclass(frozen=True)
class ClassSummary:
    """Class probabilities, and their entropy in two parts."""

    probabilities: Floats  # [row, class]
    aleatoric: Floats  # [row] nats: the components' mean entropy
    epistemic: Floats  # [row] nats: the mutual information of label and component


@dataclass(frozen=True)
class ClassMixture:
    """Softmax components."""

    logits: Floats  # [component, row, class]
    weights: Floats  # [component]

    @cached_property
    def probabilities(self) -> Floats:
        """[row, class]"""
        return np.minimum(self._average(np.exp(self._log_probabilities)), 1.0)

    def followed_by(self, others: Sequence[Self]) -> Self:
        """These rows, then those of the `others`."""
        return replace(self, logits=np.hstack([part.logits for part in (self, *others)]))

    def widened(self, factor: float) -> Self:
        """Every component at the temperature `factor`."""
        return replace(self, logits=self.logits / factor)

    def log_likelihood(self, targets: Array) -> Floats:
        """Log probability of each row's class number."""
        of_target = self._log_probabilities[:, np.arange(len(targets)), targets]
        return np.minimum(log_weighted_sum(of_target, self.weights), 0.0)

    def losses(self, targets: Array) -> dict[str, Floats]:
        """Negative log-likelihood, which stays exact where a probability underflows."""
        return {"nll": -self.log_likelihood(targets)}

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
        mixed, each = self.probabilities, self._log_probabilities
        total = -(mixed * np.log(np.where(mixed > 0, mixed, 1.0))).sum(axis=1)
        aleatoric = np.abs(self._average(np.exp(each) * each).sum(axis=1))
        return ClassSummary(mixed, aleatoric, np.maximum(total - aleatoric, 0.0))

    @cached_property
    def _log_probabilities(self) -> Floats:
        # NumPy reduces a short last axis slowly, so the classes go first for the sums.
        by_class = np.moveaxis(self.logits, 2, 0).astype(np.float64, order="C")
        by_class -= by_class.max(axis=0)
        by_class -= np.log(np.exp(by_class).sum(axis=0))
        return np.ascontiguousarray(np.moveaxis(by_class, 0, 2))

    def _average(self, values: Floats) -> Floats:
        # Not a matrix product, whose rounding would depend on the number of rows.
        average: Floats = (self.weights[:, None, None] * values).sum(axis=0)
        return average
