"""From passes of the network to the columns of `assess` and the scores of `evaluate`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dubito.arrays import Array, Floats, Ints
from dubito.predictive.novelty.detector import Detector, measure
from dubito.predictive.policy import Policy
from dubito.predictive.task import Task
from dubito.runtime.network import Pass, joined, mapped


@dataclass(frozen=True)
class Scored:
    """The part of `assess` that no policy changes."""

    summary: Any
    measures: Floats  # [row, measure] of the novelty signals
    novelty_scores: Floats  # [row]

    @classmethod
    def of(cls, detector: Detector, chunk: Pass) -> Self:
        """The export traces this too."""
        measures = measure(detector.signals, chunk.signal_inputs())
        return cls(chunk.mixture.summary(), measures, detector.scores(measures, chunk.table))


def decided(
    task: Task[Any],
    summary: Any,
    novelty: dict[str, Array],
    policy: Policy,
    levels: Ints | None = None,
) -> dict[str, Array]:
    """The task's answers, the columns on novelty, and the decision that follows from both."""
    answers = task.answers(summary, policy, levels)
    decision = policy.decide(novelty["novelty"], answers.doubtful)
    return answers.columns | novelty | {"decision": decision}


@dataclass(frozen=True)
class Outcomes:
    """What a model made of some rows. Any part of them can be scored, under any policy."""

    task: Task[Any]
    summary: Any
    novelty_scores: Floats  # [row]
    novelty: Floats  # [row]
    targets: Array  # [row]; NaN for foreign rows
    weights: Floats  # [row]
    losses: dict[str, Array]  # each [row]
    levels: Ints | None = None  # [row, column] of the subgroups

    @classmethod
    def of(
        cls,
        chunks: Iterable[Pass],
        targets: Array | None,
        task: Task[Any],
        detector: Detector,
        weights: Floats | None = None,
        levels: Ints | None = None,
    ) -> Self:
        """From one pass over the rows. Foreign rows have no `targets`."""
        parts = []
        for chunk in chunks:
            scored = Scored.of(detector, chunk)
            losses = {} if targets is None else chunk.mixture.losses(targets[chunk.rows])
            parts.append((scored.summary, scored.novelty_scores, losses))
        summary, scores, losses = joined(parts)
        targets = np.full(len(scores), np.nan) if targets is None else targets
        weights = np.ones(len(scores)) if weights is None else weights
        ranks = detector.ranks(scores, levels)
        return cls(task, summary, scores, ranks, targets, weights, losses, levels)

    def take(self, rows: Array | slice) -> Self:
        """Of the rows at these positions."""
        by_row = {name: x for name, x in vars(self).items() if name != "task" and x is not None}
        return type(self)(self.task, **mapped(lambda values: values[rows], by_row))

    @property
    def expectations(self) -> Floats:
        """[row, class] the probabilities, or [row, 1] the mean."""
        return self.task.expectations(self.summary)

    def answers(self, policy: Policy) -> dict[str, Array]:
        """The task's columns of `assess`, with each set as a mask, and the decision."""
        return decided(self.task, self.summary, {"novelty": self.novelty}, policy, self.levels)

    def scores(self, policy: Policy, positive_label: object) -> dict[str, float]:
        """Every score of the task."""
        scores = {name: self.mean(loss) for name, loss in self.losses.items()}
        rows = self.summary, self.targets, self.weights
        scores |= self.task.scores(*rows, policy, self.novelty, positive_label, self.levels)
        return scores | {"unfamiliar": self.mean(policy.unfamiliar(self.novelty))}

    def mean(self, values: Array) -> float:
        """Of `values` [row], by the rows' weights."""
        return float(np.average(values, weights=self.weights))

    def scores_against(self, foreign: Self, policy: Policy) -> dict[str, float]:
        """How well novelty tells the `foreign` rows from these."""
        from dubito import metrics  # SciPy and scikit-learn: not needed to predict

        return {
            "ood_auroc": metrics.ood_auroc(self.novelty_scores, foreign.novelty_scores),
            "ood_fpr_at_95": metrics.fpr_at_95(self.novelty_scores, foreign.novelty_scores),
            "ood_unfamiliar": float(policy.unfamiliar(foreign.novelty).mean()),
            **self.task.shift_scores(self.summary, foreign.summary),
        }
