"""Labels, prediction sets, the costs of mistakes and the limit on errors."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import NamedTuple, Self

import numpy as np

from dubito.arrays import Array, Bools, Floats, Ints, looked_up
from dubito.errors import InputError
from dubito.predictive.calibration import fit_temperature_and_shifts
from dubito.predictive.class_mixture import ClassMixture, ClassSummary, base_rates
from dubito.predictive.conformal import allowed_misses, least_plausibility, plausibility
from dubito.predictive.costs import class_number
from dubito.predictive.mixture import Components
from dubito.predictive.policy import Policy, rows_needed, warn
from dubito.predictive.risk import least_confidence
from dubito.predictive.task import Acceptance, Answers


@dataclass(frozen=True)
class HeldOutLabels:
    """How held-out rows fared, in order of confidence. It holds none of their inputs."""

    probabilities: Floats = field(default_factory=lambda: np.empty((0, 2)))  # [row, class]
    labels: Ints = field(default_factory=lambda: np.empty(0, np.int64))  # [row]
    conformity: Floats = field(default_factory=lambda: np.empty(0))  # [row] of the true label
    novelty: Floats = field(default_factory=lambda: np.empty(0))  # [row]


class Choice(NamedTuple):
    """The label that each row is given. All are [row]."""

    labels: Ints
    confidence: Floats  # the label's probability
    expected_cost: Floats | None


def choose(probabilities: Floats, policy: Policy) -> Choice:
    """The label of least expected cost, which without costs is the likeliest."""
    if policy.costs is None:
        return Choice(probabilities.argmax(axis=1), probabilities.max(axis=1), None)
    # Added class by class: a matrix product rounds a row differently in different batches.
    terms = (probabilities[:, i, None] * row for i, row in enumerate(np.array(policy.costs)))
    expected = reduce(np.add, terms)  # [row, decided class]
    labels = expected.argmin(axis=1)
    confidence = np.take_along_axis(probabilities, labels[:, None], 1)[:, 0]
    return Choice(labels, confidence, expected.min(axis=1))


@dataclass(frozen=True)
class Classification:
    """The task of choosing among `classes`."""

    classes: Array
    temperature: float = 1.0
    held_out: HeldOutLabels = field(default_factory=HeldOutLabels)
    shifts: Floats | None = None  # [class] of the logits, after a change of base rates
    base_rates: Floats | None = None  # [class] what a remote row falls back on

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def mixture(self, components: Components) -> ClassMixture:
        return ClassMixture(
            components.outputs,
            components.weights,
            self.temperature,
            self.shifts,
            self.base_rates,
            components.remoteness,
        )

    def with_widening(self, widening: float) -> Self:
        return replace(self, temperature=widening)

    def with_marginal(self, targets: Array, weights: Floats) -> Self:
        return replace(self, base_rates=base_rates(targets, weights, self.outputs))

    def balanced(self, mixtures: object, targets: Array, weights: Floats) -> Self:
        return self

    def recalibrated(self, raw: ClassMixture, targets: Array) -> Self:
        fitted = fit_temperature_and_shifts(raw, targets)
        task = replace(self, temperature=fitted.temperature, shifts=fitted.shifts)
        return (
            task if self.base_rates is None else task.with_marginal(targets, np.ones(len(targets)))
        )

    def with_held_out(self, summary: ClassSummary, targets: Array, novelty: Floats) -> Self:
        order = np.argsort(summary.probabilities.max(axis=1), kind="stable")  # hides file order
        probabilities, labels = summary.probabilities[order], targets[order].astype(np.int64)
        conformity = plausibility(probabilities)[np.arange(len(labels)), labels]
        held_out = HeldOutLabels(probabilities, labels, conformity, novelty[order])
        return replace(self, held_out=held_out)

    def predictions(self, summary: ClassSummary) -> Array:
        return looked_up(summary.probabilities.argmax(axis=1), self.classes)

    def answers(self, summary: ClassSummary, policy: Policy) -> Answers:
        choice, sets, doubtful = self._judge(summary.probabilities, policy)
        columns = {
            "prediction": looked_up(choice.labels, self.classes),
            "confidence": choice.confidence,
            "aleatoric": summary.aleatoric,
            "epistemic": summary.epistemic,
            "prediction_set": sets,
        }
        if choice.expected_cost is not None:
            columns["expected_cost"] = choice.expected_cost
        return Answers(columns, doubtful)

    def spelled_out(self, columns: dict[str, Array]) -> dict[str, Array]:
        sets = columns["prediction_set"]
        tuples = self._lone_labels[sets.argmax(axis=1)]
        if np.count_nonzero(sets) > len(sets):
            several = sets.sum(axis=1) > 1
            tuples[several] = _as_tuples(sets[several], self.classes)
        return columns | {"prediction_set": tuples}

    def probability_columns(self, summary: ClassSummary) -> dict[str, Array]:
        return {f"p_{label}": summary.probabilities[:, i] for i, label in enumerate(self.classes)}

    def acceptance(self, policy: Policy) -> Acceptance:
        rows = self.held_out
        bars = self._set_thresholds(policy)
        least = self._least_confidence(bars, policy)
        if math.isinf(least):
            return Acceptance(self._unreachable(policy), is_reachable=False)
        choice, candidates = self._candidates(bars, policy)
        accepted = candidates & (choice.confidence >= least)
        sentence = f"This accepts {accepted.mean():.1%} of the {len(accepted):,} held-out rows"
        if least:
            sentence += f" (confidence at least {least:.3f})"
        if accepted.any():
            wrong = choice.labels != rows.labels
            sentence += f", with {wrong[accepted].mean():.1%} errors among them"
        if costs := _mean_costs(rows.labels, choice.labels, accepted, policy):
            sentence += f". A row costs {costs['cost']:.4g} if every prediction is acted on"
        if "cost_with_referrals" in costs:
            sentence += f", and {costs['cost_with_referrals']:.4g} with referrals"
        return Acceptance(sentence + ".")

    def scores(
        self,
        summary: ClassSummary,
        targets: Array,
        policy: Policy,
        novelty: Floats,
        positive: object,
    ) -> dict[str, float]:
        from dubito import metrics  # SciPy and scikit-learn: not needed to predict

        probabilities, positive_class = summary.probabilities, self._class_number(positive)
        choice, sets, doubtful = self._judge(probabilities, policy)
        wrong = choice.labels != targets
        decided = choice.labels[:, None] == np.arange(self.outputs)  # [row, class]
        accepted = ~doubtful & ~policy.unfamiliar(novelty)
        scores = {
            "accuracy": metrics.accuracy(targets, decided),
            "f1": metrics.f1(targets, decided, positive=positive_class),
            "auroc": metrics.auroc(targets, probabilities, positive=positive_class),
            "brier": metrics.brier(targets, probabilities),
            "ece": metrics.ece(targets, probabilities),
            "coverage": metrics.set_coverage(targets, sets),
            "set_size": metrics.set_size(sets),
            "aurc": metrics.aurc(wrong, choice.confidence),
            "accepted": float(accepted.mean()),
            "accepted_error": float(wrong[accepted].mean()) if accepted.any() else math.nan,
            **_mean_costs(targets, choice.labels, accepted, policy),
        }
        if policy.per_class:
            scores |= {
                f"coverage_{self.classes[i]}": float(sets[targets == i, i].mean())
                for i in np.unique(targets)
            }
        return {name: score for name, score in scores.items() if not math.isnan(score)}

    def shift_scores(self, ordinary: ClassSummary, shifted: ClassSummary) -> dict[str, float]:
        from dubito.metrics import delta_certainty

        return {"delta_certainty": delta_certainty(ordinary.probabilities, shifted.probabilities)}

    def _judge(self, probabilities: Floats, policy: Policy) -> tuple[Choice, Bools, Bools]:
        """The labels, the sets [row, class], and which rows to refer."""
        bars = self._set_thresholds(policy)
        least = self._least_confidence(bars, policy)
        if math.isinf(least):
            warn(self._unreachable(policy))
        choice, sets = choose(probabilities, policy), plausibility(probabilities) >= bars
        doubtful = _doubtful(choice, sets, policy)
        return choice, sets, doubtful | (choice.confidence < least) if least else doubtful

    @cached_property
    def _lone_labels(self) -> Array:
        """[class] each label as a set of its own."""
        return np.fromiter(zip(self.classes.tolist()), dtype=object)

    @cached_property
    def _conformity(self) -> list[Floats]:
        """The held-out scores, rising: those of each class, and last all of them."""
        order = np.argsort(self.held_out.conformity)
        scores, labels = self.held_out.conformity[order], self.held_out.labels[order]
        return [*(scores[labels == i] for i in range(self.outputs)), scores]

    def _set_thresholds(self, policy: Policy) -> Floats:
        """[class], or [1] for all: the plausibility that puts a label in a set."""
        if policy.max_width is not None:
            raise InputError("max_width limits a regressor's intervals. Use max_error instead.")
        *by_class, scores = self._conformity
        pools = by_class if policy.per_class else [scores]
        if short := [i for i, p in enumerate(pools) if not allowed_misses(len(p), policy.coverage)]:
            whose = f" of each class; {self.classes[short].tolist()} have fewer"
            warn(
                f"coverage={policy.coverage} needs {rows_needed(1 - policy.coverage)} held-out rows"
                + (whose if policy.per_class else f", and there are {len(scores)}")
                + f", so every set holds {'those' if policy.per_class else 'all'} labels. "
                "Lower the coverage, or calibrate on more rows."
            )
        return np.array([least_plausibility(pool, policy.coverage) for pool in pools])

    def _candidates(self, bars: Floats, policy: Policy) -> tuple[Choice, Bools]:
        """The held-out rows' labels, and those that would be accepted without `max_error`."""
        rows = self.held_out
        choice = choose(rows.probabilities, policy)
        doubtful = _doubtful(choice, plausibility(rows.probabilities) >= bars, policy)
        return choice, ~doubtful & ~policy.unfamiliar(rows.novelty)

    def _least_confidence(self, bars: Floats, policy: Policy) -> float:
        if policy.max_error is None:
            return 0.0
        if (least := self._last_limit.get(policy)) is None:
            choice, candidates = self._candidates(bars, policy)
            wrong = (choice.labels != self.held_out.labels)[candidates]
            least = least_confidence(choice.confidence[candidates], wrong, policy.max_error)
            self._last_limit.clear()
            self._last_limit[policy] = least
        return least

    @cached_property
    def _last_limit(self) -> dict[Policy, float]:
        """A service asks row after row under one policy, and the answer takes milliseconds."""
        return {}

    def _unreachable(self, policy: Policy) -> str:
        return (
            f"max_error={policy.max_error} cannot be met: the {len(self.held_out.labels):,} "
            "held-out rows show no confidence above which errors are surely that rare, so no row "
            "is accepted. Allow more errors, or calibrate on more rows."
        )

    def _class_number(self, label: object) -> int | None:
        return None if label is None else class_number(label, self.classes, "The positive label")


def _doubtful(choice: Choice, sets: Bools, policy: Policy) -> Bools:
    """Where a referral is cheaper (Chow's rule) or, if it has no price, the set is ambiguous."""
    if policy.refer_cost is None or choice.expected_cost is None:
        several: Bools = sets.sum(axis=1) > 1
        return several
    return choice.expected_cost > policy.refer_cost


def _mean_costs(targets: Ints, labels: Ints, accepted: Bools, policy: Policy) -> dict[str, float]:
    """What a row costs if every label is acted on, and if those not accepted are referred."""
    if policy.costs is None:
        return {}
    paid = np.array(policy.costs)[targets, labels]
    costs = {"cost": float(paid.mean())}
    if policy.refer_cost is not None:
        costs["cost_with_referrals"] = float(np.where(accepted, paid, policy.refer_cost).mean())
    return costs


def _as_tuples(sets: Bools, classes: Array) -> Array:
    """[row] a tuple of labels. Rows share few distinct sets, so each is built once."""
    packed = np.ascontiguousarray(np.packbits(sets, axis=1))
    keys = packed.view(f"V{packed.shape[1]}").ravel()
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    tuples = (tuple(classes[sets[row]].tolist()) for row in first)
    return np.fromiter(tuples, dtype=object, count=len(first))[which]
