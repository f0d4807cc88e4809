"""Labels, prediction sets, the costs of mistakes and the limit on errors."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import compress, zip_longest
from typing import NamedTuple, Self

import numpy as np

from dubito.arrays import Array, Bools, Floats, Ints, looked_up
from dubito.errors import InputError, warn
from dubito.predictive.conformal import (
    Design,
    Thresholds,
    band_counts,
    band_means,
    bands_of,
    bands_within,
    least_confidence,
    level_thresholds,
    rows_available,
    rows_needed,
)
from dubito.predictive.mixture import (
    TINY,
    ClassMixture,
    ClassSummary,
    Components,
    fit_temperature_and_shifts,
)
from dubito.predictive.policy import CostMatrix, Policy, class_number, cost_matrix
from dubito.predictive.task import Acceptance, AnsweredRows, Answers, Scores, Task

_CLOSE = 0.5  # the second label's probability over the first's, from which a person should look
_ANY_LABEL = 1000.0  # a threshold above the nonconformity of even an impossible label


class Choice(NamedTuple):
    """The label that each row is given. All are [row]."""

    labels: Ints
    confidence: Floats  # the label's probability
    expected_cost: Floats | None


def choose(probabilities: Floats, policy: Policy) -> Choice:
    """The label of least expected cost, which without costs is the likeliest."""
    return _cheapest(probabilities, policy.costs)


def _cheapest(probabilities: Floats, costs: CostMatrix | None) -> Choice:
    if costs is None:
        return Choice(probabilities.argmax(axis=1), probabilities.max(axis=1), None)
    # Added class by class: a matrix product rounds a row differently in different batches.
    terms = (probabilities[:, i, None] * row for i, row in enumerate(np.array(costs)))
    expected = reduce(np.add, terms)  # [row, decided class]
    labels = expected.argmin(axis=1)
    confidence = np.take_along_axis(probabilities, labels[:, None], 1)[:, 0]
    return Choice(labels, confidence, expected.min(axis=1))


def base_rates(labels: Array, weights: Floats, classes: int) -> Floats:
    """[class] shares of the weighted `labels`. One more row is spread over all, so none is 0."""
    counts = np.bincount(labels, weights / weights.mean(), classes) + 1 / classes
    shares: Floats = counts / counts.sum()
    return shares


def plausibility(probabilities: Floats, grades: Ints | None = None) -> Floats:
    """[row, class] the conformity of each label: its probability, or 1 for the likeliest.

    The likeliest label is in every set, so no set is empty. Scoring it 1 lets the threshold know
    that, where adding it to the sets afterwards would cover more than was asked.
    With `grades`, a label is at least as plausible as the lesser of any two on either side of it.
    """
    is_likeliest = probabilities.argmax(axis=1)[:, None] == np.arange(probabilities.shape[1])
    own = np.where(is_likeliest, 1.0, probabilities)
    return own if grades is None else without_holes(own, grades)


def without_holes(values: Floats, grades: Ints) -> Floats:
    """[row, class] each raised to the lesser of the highest below its grade and the highest above.

    The classes that reach any threshold are then a run of grades. The running maxima double their
    reach in each step, which keeps the export's graph short.
    """
    order = np.argsort(grades)
    places, below, above = np.argsort(order), values, values
    for step in 2 ** np.arange((len(order) - 1).bit_length()):
        below = np.maximum(below, below[:, order.take(places - step, mode="clip")])
        above = np.maximum(above, above[:, order.take(places + step, mode="clip")])
    return np.minimum(below, above)


def is_close_call(probabilities: Floats) -> Bools:
    """[row] whether the second label is at least half as likely as the first."""
    is_rival = probabilities >= _CLOSE * probabilities.max(axis=1, keepdims=True)
    is_close: Bools = is_rival.sum(axis=1) > 1
    return is_close


def nonconformity(probabilities: Floats, labels: Ints, grades: Ints | None = None) -> Floats:
    """[row] minus the log of the true label's plausibility."""
    of_truth = plausibility(probabilities, grades)[np.arange(len(labels)), labels]
    return -np.log(np.maximum(of_truth, TINY))


@dataclass(frozen=True)
class HeldOutLabels:
    """What a classifier keeps of its held-out rows. Counts are weighted, and in whole rows."""

    count: int
    sets: tuple[Thresholds, ...]  # of `nonconformity`: for each class, and last for all
    # The default predictions, in bands of rising confidence.
    floors: Floats  # [band] where it starts
    rows: Floats  # [band]
    wrong: Floats  # [band]
    clear: Floats  # [2] the rows that are no close call, and the wrong ones among them
    # Costs decide by all the probabilities, so for them each likeliest label has its own bands.
    probabilities: Floats  # [band, class] the mean
    labels: Floats  # [band, class] rows of each true label
    # Each class against the rest.
    outcomes: Floats  # [3, class] rows that have it, that are given it, and both
    auroc: Floats  # [class] or -1 where it is undefined

    @classmethod
    def of(
        cls,
        probabilities: Floats,
        labels: Ints,
        design: Design,
        coverage: float,
        grades: Ints | None = None,
        earlier: Self | None = None,
    ) -> Self:
        """From `probabilities` [row, class] of rows that no weight saw, and any `earlier` rows."""
        weights, classes = design.weights, np.arange(probabilities.shape[1])
        given, confidence, _ = _cheapest(probabilities, _default_costs(classes, grades))
        is_wrong, is_clear = given != labels, ~is_close_call(probabilities)
        is_true, is_given = labels[:, None] == classes, given[:, None] == classes
        scores, everyone = nonconformity(probabilities, labels, grades), np.zeros_like(labels)
        pools = zip_longest([*is_true.T, np.ones_like(is_wrong)], earlier.sets if earlier else ())
        if earlier is None:
            floors = _floors(bands := bands_of(confidence), confidence)
        else:  # a limit on errors must count every row above a floor, so the bands stay
            floors, bands = earlier.floors, earlier.floors.searchsorted(confidence, "right") - 1
        by_label = bands_within(probabilities.argmax(axis=1), probabilities.max(axis=1))

        def totals(*columns: Bools) -> Floats:
            return band_counts(everyone, np.column_stack(columns).astype(float), weights).ravel()

        found = cls(
            len(labels),
            tuple(Thresholds.of(scores[i], design.take(i), 1 - coverage, old) for i, old in pools),
            floors,
            band_counts(bands, np.ones(len(labels)), weights),
            band_counts(bands, is_wrong.astype(float), weights),
            totals(is_clear, is_clear & is_wrong),
            band_means(by_label, probabilities, weights).round(4),
            band_counts(by_label, is_true.astype(float), weights),
            totals(is_true, is_given, is_true & is_given).reshape(3, -1),
            np.array([_auroc(is_true[:, i], probabilities[:, i], weights) for i in classes]),
        )
        return found if earlier is None else found._with_counts_of(earlier)

    def _with_counts_of(self, earlier: Self) -> Self:
        """With the `earlier` counts added. AUROC becomes the mean of the two, weighted by rows."""
        count, unreached = self.count + earlier.count, (0, len(earlier.rows) - len(self.rows))
        both = np.array([self.auroc, earlier.auroc])
        mean = np.array([self.count, earlier.count]) @ both / count
        return replace(
            self,
            count=count,
            rows=np.pad(self.rows, unreached) + earlier.rows,
            wrong=np.pad(self.wrong, unreached) + earlier.wrong,
            clear=self.clear + earlier.clear,
            probabilities=np.vstack([earlier.probabilities, self.probabilities]),
            labels=np.vstack([earlier.labels, self.labels]),
            outcomes=self.outcomes + earlier.outcomes,
            auroc=np.where(both.min(axis=0) < 0, both.max(axis=0), mean),
        )

    def scores_about(self, positive: int) -> Scores:
        """F1 and AUROC of one class, as far as they are defined."""
        rows, given, found = self.outcomes[:, positive].tolist()
        scores = {"f1": 2 * found / max(rows + given, 1), "auroc": float(self.auroc[positive])}
        return {name: score for name, score in scores.items() if score >= 0}


class _Decided(NamedTuple):
    """The held-out rows under a policy, before any limit on errors. All are [band]."""

    confidence: Floats
    rows: Floats
    wrong: Floats
    is_referred: Bools


@dataclass(frozen=True)
class Classification(Task[ClassSummary]):
    """The task of choosing among `classes`."""

    classes: Array
    held_out: HeldOutLabels | None = None
    shifts: Floats | None = None  # [class] of the logits, after a change of base rates
    base_rates: Floats | None = None  # [class] what a remote row falls back on
    grades: Ints | None = None  # [class] its place, if the labels have an order

    @cached_property
    def default_costs(self) -> CostMatrix | None:
        """The costs of a policy that states none: the distance between grades, if there are any."""
        return _default_costs(self.classes, self.grades)

    @cached_property
    def order(self) -> Ints:
        """The classes' numbers as a set lists them: by grade, if they have one."""
        return np.arange(self.outputs) if self.grades is None else np.argsort(self.grades)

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

    def with_marginal(self, targets: Array, weights: Floats) -> Self:
        return replace(self, base_rates=base_rates(targets, weights, self.outputs))

    def recalibrated(self, components: Components, targets: Array, weights: Floats) -> Self:
        raw = ClassMixture(components.outputs, components.weights)
        temperature, shifts = fit_temperature_and_shifts(raw, targets, weights)
        task = replace(self, temperature=temperature, shifts=shifts)
        return task if self.base_rates is None else task.with_marginal(targets, weights)

    def with_held_out(
        self,
        summary: ClassSummary,
        targets: Array,
        design: Design,
        coverage: float,
        *,
        add: bool = False,
    ) -> Self:
        probabilities, labels = summary.probabilities, targets.astype(np.int64)
        earlier = self.held_out if add else None
        held_out = HeldOutLabels.of(probabilities, labels, design, coverage, self.grades, earlier)
        scores = [nonconformity(probabilities, labels, self.grades)]
        by_level = level_thresholds(scores, design, [1 - coverage], self.by_level if add else ())
        return replace(self, held_out=held_out, by_level=by_level)

    @property
    def tallies(self) -> HeldOutLabels:
        """`held_out`, which a calibrated task has."""
        assert self.held_out is not None
        return self.held_out

    @property
    def held_out_rows(self) -> int:
        return self.tallies.count

    def expectations(self, summary: ClassSummary) -> Floats:
        return summary.probabilities

    def answers(
        self, summary: ClassSummary, policy: Policy, subgroups: Ints | None = None
    ) -> Answers:
        choice, sets, doubtful = self._judge(summary.probabilities, policy, subgroups)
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
        # Rows share few distinct sets, so the tuple of each is built once, from its mask as bytes.
        sets = columns["prediction_set"].take(self.order, axis=1)
        masks = sets.view(f"V{self.outputs}").ravel().tolist()
        labels = self.classes[self.order].tolist()
        tuples = {mask: tuple(compress(labels, mask)) for mask in set(masks)}
        return columns | {"prediction_set": np.fromiter(map(tuples.get, masks), object)}

    def probability_columns(self, summary: ClassSummary) -> dict[str, Array]:
        return {f"p_{label}": summary.probabilities[:, i] for i, label in enumerate(self.classes)}

    def acceptance(self, policy: Policy) -> Acceptance:
        self._set_thresholds(policy)  # refuses and warns as `assess` would
        held, decided = self.tallies, self._decided(policy)
        if math.isinf(least := self._least_confidence(policy)):
            return Acceptance(self._unreachable(policy), is_reachable=False)
        is_accepted = ~decided.is_referred & (decided.confidence >= least)
        rows, wrong = decided.rows[is_accepted].sum(), decided.wrong[is_accepted].sum()
        if self._has_default_costs(policy) and policy.max_error is None:
            rows, wrong = held.clear
        familiar = 1 - policy.false_alarm
        share = familiar * rows / decided.rows.sum()
        sentence = f"This accepts about {share:.1%} of the {held.count:,} held-out rows"
        if least:
            sentence += f" (confidence at least {least:.3f})"
        if rows:
            sentence += f", with {wrong / rows:.1%} errors among them"
        if policy.costs is not None:
            labels = choose(held.probabilities, policy).labels
            paid = (held.labels * np.array(policy.costs).T[labels]).sum(axis=1) / decided.rows.sum()
            sentence += f". A row costs {paid.sum():.3g} if every prediction is acted on"
            if policy.refer_cost is not None:
                cost = familiar * paid[is_accepted].sum() + (1 - share) * policy.refer_cost
                sentence += f", and {cost:.3g} with referrals"
        return Acceptance(sentence + ".")

    def scores(self, rows: AnsweredRows[ClassSummary], policy: Policy, positive: object) -> Scores:
        from dubito import metrics  # SciPy and scikit-learn: not needed to predict

        probabilities, targets, weights = rows.summary.probabilities, rows.targets, rows.weights
        positive_class = None
        if positive is not None:
            positive_class = class_number(positive, self.classes, "The positive label")
        choice, sets, doubtful = self._judge(probabilities, policy, rows.levels)
        wrong = choice.labels != targets
        decided = choice.labels[:, None] == np.arange(self.outputs)  # [row, class]
        accepted = ~doubtful & ~policy.unfamiliar(rows.novelty)

        def mean(values: Array, among: Bools | slice = slice(None)) -> float:
            own = weights[among]
            return float(own @ values[among] / own.sum()) if len(own) else math.nan

        scores = {
            "accuracy": mean(~wrong),
            "f1": metrics.f1(targets, decided, positive=positive_class, sample_weight=weights),
            "auroc": metrics.auroc(
                targets, probabilities, positive=positive_class, sample_weight=weights
            ),
            "brier": metrics.brier(targets, probabilities, sample_weight=weights),
            "ece": metrics.ece(targets, probabilities, sample_weight=weights),
            "coverage": mean(sets[np.arange(len(targets)), targets]),
            "set_size": mean(sets.sum(axis=1)),
            "aurc": metrics.aurc(wrong, choice.confidence, sample_weight=weights),
            "accepted": mean(accepted),
            "accepted_error": mean(wrong, accepted),
        }
        if policy.costs is not None:
            paid = np.array(policy.costs)[targets, choice.labels]
            scores["cost"] = mean(paid)
            if policy.refer_cost is not None:
                scores["cost_with_referrals"] = mean(np.where(accepted, paid, policy.refer_cost))
        if policy.per_class:
            scores |= {
                f"coverage_{self.classes[i]}": mean(sets[:, i], targets == i)
                for i in np.unique(targets)
            }
        return {name: score for name, score in scores.items() if not math.isnan(score)}

    def shift_scores(self, ordinary: ClassSummary, shifted: ClassSummary) -> Scores:
        from dubito.metrics import delta_certainty

        return {"delta_certainty": delta_certainty(ordinary.probabilities, shifted.probabilities)}

    def _judge(
        self, probabilities: Floats, policy: Policy, subgroups: Ints | None
    ) -> tuple[Choice, Bools, Bools]:
        """The labels, the sets [row, class], and which rows to refer."""
        bars, least = self._set_thresholds(policy), self._least_confidence(policy)
        if math.isinf(least):
            warn(self._unreachable(policy))
        if subgroups is not None:
            own = self.by_level[0].bars(1 - policy.coverage, subgroups).clip(0, _ANY_LABEL)
            bars = np.minimum(np.exp(-own)[:, None], bars if policy.per_class else 1.0)
        sets = plausibility(probabilities, self.grades) >= bars
        if policy.per_class and self.grades is not None:  # unequal thresholds can open a hole
            sets = without_holes(sets.astype(np.float64), self.grades) > 0
        choice = choose(probabilities, policy)
        doubtful = _doubtful(choice, probabilities, policy)
        if least:
            doubtful = doubtful | (choice.confidence < least)
        return choice, sets, doubtful

    def _set_thresholds(self, policy: Policy) -> Floats:
        """[class], or [1] for all: the plausibility that puts a label in a set."""
        if policy.max_width is not None:
            raise InputError("max_width limits a regressor's intervals. Use max_error instead.")
        (*by_class, overall), misses = self.tallies.sets, 1 - policy.coverage
        bars = [pool.bar(misses) for pool in (by_class if policy.per_class else [overall])]
        if short := [i for i, bar in enumerate(bars) if math.isinf(bar)]:
            available = rows_available(overall.rows, self.held_out_rows)
            lack, which = f", and there are {available}", "all"
            if policy.per_class:
                lack, which = f" of each class; {self.classes[short].tolist()} have fewer", "those"
            warn(
                f"coverage={policy.coverage} needs {rows_needed(misses)} held-out rows{lack}, so "
                f"every set holds {which} labels. Lower the coverage, or calibrate on more rows."
            )
        return np.exp(np.negative(bars))

    def _has_default_costs(self, policy: Policy) -> bool:
        return policy.costs == self.default_costs and policy.refer_cost is None

    def _decided(self, policy: Policy) -> _Decided:
        held = self.tallies
        if self._has_default_costs(policy):
            return _Decided(held.floors, held.rows, held.wrong, np.zeros(len(held.rows), bool))
        choice, rows = choose(held.probabilities, policy), held.labels.sum(axis=1)
        wrong = rows - held.labels[np.arange(len(rows)), choice.labels]
        is_referred = _doubtful(choice, held.probabilities, policy)
        return _Decided(choice.confidence, rows, wrong, is_referred)

    def _least_confidence(self, policy: Policy) -> float:
        """The confidence above which errors keep to `max_error`; infinite if there is none."""
        if policy.max_error is None:
            return 0.0
        if (least := self._last_limit.get(policy)) is None:
            confidence, rows, wrong, is_referred = self._decided(policy)
            worth = self.tallies.sets[-1].rows / rows.sum()  # effective rows for each row
            # The limit must hold even if every false alarm takes away a right answer.
            limit, kept = policy.max_error * (1 - policy.false_alarm), ~is_referred
            least = least_confidence(
                confidence[kept], worth * rows[kept], worth * wrong[kept], limit
            )
            self._last_limit.clear()
            self._last_limit[policy] = least
        return least

    @cached_property
    def _last_limit(self) -> dict[Policy, float]:
        """A cache of one entry: a service keeps one policy, and its tests take milliseconds."""
        return {}

    def _unreachable(self, policy: Policy) -> str:
        return (
            f"max_error={policy.max_error} cannot be met: the {self.held_out_rows:,} "
            "held-out rows show no confidence above which errors are surely that rare, so no row "
            "is accepted. Allow more errors, or calibrate on more rows."
        )


def _default_costs(classes: Array, grades: Ints | None) -> CostMatrix | None:
    return None if grades is None else cost_matrix({}, classes, grades)


def _doubtful(choice: Choice, probabilities: Floats, policy: Policy) -> Bools:
    """[row] whether a referral is cheaper (Chow's rule) or, by default, the call is close."""
    if policy.refer_cost is not None and choice.expected_cost is not None:
        return choice.expected_cost > policy.refer_cost
    if policy.max_error is None:
        return is_close_call(probabilities)
    return np.zeros_like(choice.confidence, bool)


def _floors(bands: Ints, confidence: Floats) -> Floats:
    """[band] where each starts: half-way from the band below, so that it is no row's value."""
    ordered, starts = np.sort(confidence), np.bincount(bands).cumsum()[:-1]
    return np.append(0.0, (ordered[starts - 1] + ordered[starts]) / 2)


def _auroc(is_true: Bools, stated: Floats, weights: Floats) -> float:
    """Written out, since an install for serving has no scikit-learn to open an old file with."""
    place = np.unique(stated, return_inverse=True)[1]
    true, false = (np.bincount(place, weights * own) for own in (is_true, ~is_true))
    pairs = true.sum() * false.sum()
    return float(true @ (false.cumsum() - false / 2) / pairs) if pairs else -1.0
