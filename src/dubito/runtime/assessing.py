"""From passes of the network to the columns of `assess` and the scores of `evaluate`."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from dubito.arrays import Array, Floats
from dubito.data.encoded import Encoded
from dubito.predictive.novelty.detector import Detector, measure_each
from dubito.predictive.policy import Policy
from dubito.predictive.task import Task
from dubito.runtime.domain import Domain
from dubito.runtime.passes import Pass, joined_columns, joined_records


@dataclass(frozen=True)
class Scored:
    """The part of `assess` that no policy changes."""

    summary: Any
    parts: tuple[Floats, ...]  # each signal's [row, measure], if there are columns to name
    novelty_scores: Floats  # [row]

    @classmethod
    def of(cls, detector: Detector, chunk: Pass) -> Self:
        """The export traces this too."""
        parts = tuple(measure_each(detector.signals, chunk.evidence()))
        scores = detector.scores(np.hstack(parts), chunk.table)
        return cls(chunk.mixture.summary(), () if chunk.table is None else parts, scores)


def assess_table(
    chunks: Iterable[tuple[Encoded, Scored]],
    domain: Domain,
    task: Task[Any],
    detector: Detector,
    policy: Policy,
) -> tuple[dict[str, Array], Any]:
    """The columns of `assess`, and the summary of the mixture behind them."""
    detector.check_rows(policy.false_alarm)
    summaries, novelties = [], []
    for inputs, scored in chunks:
        summaries.append(scored.summary)
        novelties.append(_novelty_columns(inputs, scored, domain, detector, policy))
    summary = joined_records(summaries)
    return task.spelled_out(decided(task, summary, joined_columns(novelties), policy)), summary


def decided(
    task: Task[Any], summary: Any, novelty: dict[str, Array], policy: Policy
) -> dict[str, Array]:
    """The task's answers, the columns on novelty, and the decision that follows from both."""
    answers = task.answers(summary, policy)
    decision = policy.decide(novelty["novelty"], answers.doubtful)
    return answers.columns | novelty | {"decision": decision}


def expectations_of(task: Task[Any], summary: Any) -> Floats:
    """[row, class] the probabilities, or [row, 1] the mean."""
    return np.column_stack(
        [*task.probability_columns(summary).values()] or [task.predictions(summary)]
    )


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

    @classmethod
    def of(
        cls,
        chunks: Iterable[Pass],
        targets: Array | None,
        task: Task[Any],
        detector: Detector,
        weights: Floats | None = None,
    ) -> Self:
        """From one pass over the rows. Foreign rows have no `targets`."""
        summaries, novelties, losses = [], [], []
        for chunk in chunks:
            scored = Scored.of(detector, chunk)
            summaries.append(scored.summary)
            novelties.append(scored.novelty_scores)
            losses.append({} if targets is None else chunk.mixture.losses(targets[chunk.rows]))
        summary, scores = joined_records(summaries), np.concatenate(novelties)
        targets = np.full(len(scores), np.nan) if targets is None else targets
        weights = np.ones(len(scores)) if weights is None else weights
        novelty = detector.ranks(scores)
        return cls(task, summary, scores, novelty, targets, weights, joined_columns(losses))

    def take(self, rows: Array | slice) -> Self:
        """Of the rows at these positions."""
        parts = {part.name: getattr(self.summary, part.name)[rows] for part in fields(self.summary)}
        return type(self)(
            self.task,
            replace(self.summary, **parts),
            self.novelty_scores[rows],
            self.novelty[rows],
            self.targets[rows],
            self.weights[rows],
            {name: loss[rows] for name, loss in self.losses.items()},
        )

    @property
    def expectations(self) -> Floats:
        """[row, class] the probabilities, or [row, 1] the mean."""
        return expectations_of(self.task, self.summary)

    def answers(self, policy: Policy) -> dict[str, Array]:
        """The task's columns of `assess`, with each set as a mask, and the decision."""
        return decided(self.task, self.summary, {"novelty": self.novelty}, policy)

    def scores(self, policy: Policy, positive_label: object) -> dict[str, float]:
        """Every score of the task."""
        scores = {name: self.mean(loss) for name, loss in self.losses.items()}
        rows = self.summary, self.targets, self.weights
        scores |= self.task.scores(*rows, policy, self.novelty, positive_label)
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


def _novelty_columns(
    inputs: Encoded, scored: Scored, domain: Domain, detector: Detector, policy: Policy
) -> dict[str, Array]:
    ranks = detector.ranks(scored.novelty_scores)
    names = np.empty(len(ranks), dtype=object)
    names.fill(())
    if scored.parts and (unfamiliar := policy.unfamiliar(ranks)).any():
        table = domain.timeless(inputs.take(unfamiliar))
        assert table is not None
        names[unfamiliar] = detector.columns(table, [part[unfamiliar] for part in scored.parts])
    return {"novelty_score": scored.novelty_scores, "novelty": ranks, "novelty_columns": names}
