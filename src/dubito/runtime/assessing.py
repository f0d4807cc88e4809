"""From passes of the network to the columns of `assess` and the scores of `evaluate`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from dubito.arrays import Array, Floats
from dubito.predictive.novelty.detector import Detector, measure
from dubito.predictive.policy import Policy
from dubito.predictive.task import Task
from dubito.runtime.passes import Pass, joined_columns, joined_records


def assess_table(
    chunks: Iterable[Pass], task: Task[Any], detector: Detector, policy: Policy
) -> tuple[dict[str, Array], Any]:
    """The columns of `assess`, and the summary of the mixture behind them."""
    detector.check_rows(policy.false_alarm)
    summaries, novelties = [], []
    for chunk in chunks:
        summaries.append(chunk.mixture.summary())
        novelties.append(_novelty_columns(chunk, detector, policy))
    summary = joined_records(summaries)
    return task.spelled_out(decided(task, summary, joined_columns(novelties), policy)), summary


def decided(
    task: Task[Any], summary: Any, novelty: dict[str, Array], policy: Policy
) -> dict[str, Array]:
    """The task's answers, the columns on novelty, and the decision that follows from both."""
    answers = task.answers(summary, policy)
    decision = policy.decide(novelty["novelty"], answers.doubtful)
    return answers.columns | novelty | {"decision": decision}


def evaluate_table(
    chunks: Iterable[Pass],
    targets: Array,
    task: Task[Any],
    detector: Detector,
    policy: Policy,
    *,
    foreign: Iterable[Pass] | None,
    positive_label: object,
) -> dict[str, float]:
    """Every score of the task, and how well novelty tells the `foreign` rows apart."""
    from dubito import metrics  # SciPy and scikit-learn: not needed to predict

    detector.check_rows(policy.false_alarm)
    summaries, novelties, losses = [], [], []
    for chunk in chunks:
        summaries.append(chunk.mixture.summary())
        novelties.append(_novelty_scores(chunk, detector))
        losses.append(chunk.mixture.losses(targets[chunk.rows]))
    summary, ordinary = joined_records(summaries), np.concatenate(novelties)
    novelty = detector.ranks(ordinary)
    scores = {name: float(loss.mean()) for name, loss in joined_columns(losses).items()}
    scores |= task.scores(summary, targets, policy, novelty, positive_label)
    scores["unfamiliar"] = float(policy.unfamiliar(novelty).mean())
    if foreign is None:
        return scores
    seen = [(chunk.mixture.summary(), _novelty_scores(chunk, detector)) for chunk in foreign]
    strange = np.concatenate([novelty_scores for _, novelty_scores in seen])
    return scores | {
        "ood_auroc": metrics.ood_auroc(ordinary, strange),
        "ood_fpr_at_95": metrics.fpr_at_95(ordinary, strange),
        "ood_unfamiliar": float(policy.unfamiliar(detector.ranks(strange)).mean()),
        **task.shift_scores(summary, joined_records([shifted for shifted, _ in seen])),
    }


def _novelty_scores(chunk: Pass, detector: Detector) -> Floats:
    return detector.scores(measure(detector.signals, chunk.evidence()))


def _novelty_columns(chunk: Pass, detector: Detector, policy: Policy) -> dict[str, Array]:
    evidence = chunk.evidence()
    scores = detector.scores(measure(detector.signals, evidence))
    ranks = detector.ranks(scores)
    unfamiliar = policy.unfamiliar(ranks)
    names = np.empty(len(scores), dtype=object)
    names.fill(())
    if evidence.table is not None and unfamiliar.any():
        names[unfamiliar] = detector.columns(evidence.take(unfamiliar))
    return {"novelty_score": scores, "novelty": ranks, "novelty_columns": names}
