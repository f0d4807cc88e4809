"""From passes of the network to the columns of `assess` and the scores of `evaluate`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dubito.arrays import Array, Floats, Ints
from dubito.data.subgroups import NEW, Subgroups
from dubito.errors import listed, warn
from dubito.predictive.classification import Classification
from dubito.predictive.conformal import FEWEST_ROWS, rows_needed
from dubito.predictive.novelty.detector import Detector, measure, rows_to_rank
from dubito.predictive.policy import Policy
from dubito.predictive.task import AnsweredRows, Scores, Task
from dubito.runtime.network import Pass, joined, mapped

_MOST_NAMED = 20  # subgroups in one warning
_REMEDY = "Merge such levels, or calibrate on more rows."


@dataclass(frozen=True)
class Scored:
    """The part of `assess` that no policy changes."""

    summary: Any
    measures: Floats  # [row, measure] of the novelty signals
    novelty_scores: Floats  # [row]

    @classmethod
    def of(cls, detector: Detector, chunk: Pass) -> Self:
        """From one chunk of rows, whose arrays may be traced ones."""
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


def warn_of_subgroups(
    subgroups: Subgroups, task: Task[Any], detector: Detector, policy: Policy, levels: Ints | None
) -> None:
    """Warn of subgroups too small for the policy: among `levels` [row, column], or among all."""
    safe_side = "its intervals reach as far as the worst of all held-out errors"
    if isinstance(task, Classification):
        safe_side = "its sets hold every label"
    present = np.arange(len(task.by_level[0].own)) if levels is None else np.unique(levels)
    known = present[present != NEW].tolist()
    share = (1 - policy.coverage) / len(task.by_level[:2])  # of misses, in one tail or both

    def named(short: Iterable[int]) -> str:
        return listed([subgroups.level_names[level] for level in short], _MOST_NAMED)

    if short := named(i for i in known if math.isinf(task.by_level[0].own[i].bar(share))):
        warn(
            f"coverage={policy.coverage} needs {max(rows_needed(share), FEWEST_ROWS)} held-out "
            f"rows or groups in a subgroup. With fewer, {safe_side}: {short}. {_REMEDY}"
        )
    rate = policy.false_alarm
    if rate and (short := named(i for i in known if not detector.can_flag(rate, i))):
        warn(
            f"false_alarm={rate} needs {max(rows_to_rank(rate), FEWEST_ROWS)} held-out rows or "
            f"groups in a subgroup. With fewer, only its wildest rows are called unfamiliar: "
            f"{short}. {_REMEDY}"
        )
    if levels is not None and NEW in present:
        names = np.array(subgroups.names)[(levels == NEW).any(axis=0)].tolist()
        warn(
            f"Some rows have a value that the fit did not keep in {listed(names)}, or a gap where "
            f"it had none. Nothing is known of such a subgroup, so {safe_side}."
        )


@dataclass(frozen=True)
class Outcomes(AnsweredRows[Any]):
    """What a model made of some rows. Any part of them can be scored, under any policy."""

    task: Task[Any]
    novelty_scores: Floats  # [row]
    losses: dict[str, Array]  # each [row]

    @classmethod
    def of(
        cls,
        task: Task[Any],
        detector: Detector,
        chunks: Iterable[Pass],
        levels: Ints | None,
        targets: Array | None = None,
        weights: Floats | None = None,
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
        return cls(summary, ranks, targets, weights, levels, task, scores, losses)

    def take(self, rows: Array | slice) -> Self:
        """The outcomes of the rows at these positions."""
        by_row = {name: x for name, x in vars(self).items() if name != "task" and x is not None}
        return replace(self, **mapped(lambda values: values[rows], by_row))

    @property
    def expectations(self) -> Floats:
        """[row, class] the probabilities, or [row, 1] the mean."""
        return self.task.expectations(self.summary)

    def answers(self, policy: Policy) -> dict[str, Array]:
        """The task's columns of `assess`, with each set as a mask, and the decision."""
        return decided(self.task, self.summary, {"novelty": self.novelty}, policy, self.levels)

    def scores(self, policy: Policy, positive_label: object) -> Scores:
        """Every score of the task."""
        scores = {name: self.mean(loss) for name, loss in self.losses.items()}
        scores |= self.task.scores(self, policy, positive_label)
        return scores | {"unfamiliar": self.mean(policy.unfamiliar(self.novelty))}

    def scores_against(self, foreign: Self, policy: Policy) -> Scores:
        """How well novelty tells the `foreign` rows from these."""
        from dubito import metrics  # SciPy and scikit-learn: not needed to predict

        return {
            "ood_auroc": metrics.ood_auroc(self.novelty_scores, foreign.novelty_scores),
            "ood_fpr_at_95": metrics.fpr_at_95(self.novelty_scores, foreign.novelty_scores),
            "ood_unfamiliar": float(policy.unfamiliar(foreign.novelty).mean()),
            **self.task.shift_scores(self.summary, foreign.summary),
        }
