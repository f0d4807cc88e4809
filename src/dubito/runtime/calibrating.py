"""Setting calibration, conformal thresholds and novelty ranks from rows that no weight saw."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from dubito.arrays import Array, Floats, Ints
from dubito.data.encoded import Encoded, EncodedTable
from dubito.data.images.features import EncodedFeatures
from dubito.data.training import TrainingSet
from dubito.predictive.calendar import Calendar
from dubito.predictive.calibration import fit_widening
from dubito.predictive.design import Design
from dubito.predictive.fallback import Region
from dubito.predictive.novelty.adapting import adapted, have_drifted
from dubito.predictive.novelty.allowances import Allowances
from dubito.predictive.novelty.detector import DEFAULT_RATES, USUAL_TAIL, Detector, measure
from dubito.predictive.novelty.images import tolerant_detector
from dubito.predictive.novelty.known_bad import Examples, KnownBad
from dubito.predictive.novelty.reference import cross_measure, fit_signals, scaled_detector
from dubito.predictive.novelty.signal import Evidence, Signal
from dubito.predictive.policy import Policy
from dubito.predictive.profile import AnswerProfile
from dubito.predictive.task import Task
from dubito.runtime.assessing import expectations_of
from dubito.runtime.domain import Domain
from dubito.runtime.effects import measure_effects
from dubito.runtime.network import FrozenNetwork
from dubito.runtime.passes import (
    Pass,
    StandIn,
    joined_columns,
    joined_records,
    passes,
    whole_mixture,
)

# Beyond these sizes a random sample does as well, and keeps time, memory and the file small.
_MOST_HELD_OUT = 50_000
_MOST_REFERENCE = 20_000
_MOST_CONTRASTED = 2_000  # training rows, against the unfamiliar examples
_TABLE_CELLS = 10_000_000
_MIXTURE_CELLS = 4_000_000
_FEWEST_SAMPLED = 200


@dataclass(frozen=True)
class HeldOut:
    """The rows of a `TrainingSet` that can judge the network."""

    rows: Ints  # positions
    members: Ints | None  # [row, repeat] those that did not train on the row; None for all
    stand_in: StandIn | None = None  # answers for a network that has learnt every row


@dataclass(frozen=True)
class Sample:
    """Rows with targets, and the members that may answer for each."""

    inputs: Encoded
    targets: Array
    design: Design
    members: Ints | None = None
    remoteness: Floats | None = None  # [row] from the rows that those members trained on
    stand_in: StandIn | None = None

    @classmethod
    def of(cls, data: TrainingSet, held_out: HeldOut, some: Ints | slice = slice(None)) -> Self:
        """The held-out rows, or `some` of them."""
        rows = held_out.rows[some]
        taken = data.inputs.take(rows), data.targets[rows], design_of(data).take(rows)
        return cls(*taken, _part(held_out.members, some), None, held_out.stand_in)

    @property
    def weights(self) -> Floats:
        """[row]"""
        return self.design.weights

    def across_folds(self, domain: Domain) -> Self:
        """A training row is near to itself, so its remoteness is taken from the other folds."""
        table = domain.timeless(self.inputs)
        if self.members is None or domain.region is None or table is None:
            return self
        remoteness, folds = np.zeros(len(table)), self.members[:, 0]
        for fold in folds == np.unique(folds)[:, None]:
            others = domain.region.around(table.take(~fold))
            remoteness[fold] = others.remoteness(table.take(fold))
        return replace(self, remoteness=remoteness)

    def passes(self, network: FrozenNetwork, task: Task[Any]) -> Iterator[Pass]:
        """Each row as it is answered without having been learnt."""
        return passes(network, task, self.inputs, self.members, self.remoteness, self.stand_in)

    def take(self, rows: Ints) -> Self:
        """The rows at these positions."""
        known = _part(self.members, rows), _part(self.remoteness, rows)
        taken = self.inputs.take(rows), self.targets[rows], self.design.take(rows)
        return type(self)(*taken, *known, self.stand_in)


@dataclass(frozen=True)
class Calibrated:
    """All that a model learns from held-out rows."""

    network: FrozenNetwork
    task: Task[Any]
    detector: Detector
    scores: dict[str, float]
    false_alarm: float
    answers: AnswerProfile


class Asked(NamedTuple):
    """The model's own rates. A `false_alarm` of None is the lowest that suits the rows."""

    coverage: float
    false_alarm: float | None

    def policy(self, detector: Detector) -> Policy:
        """With the rate that this detector allows."""
        rates = [rate for rate in DEFAULT_RATES if rate >= detector.tail and detector.allows(rate)]
        rate = (
            min(rates, default=DEFAULT_RATES[-1]) if self.false_alarm is None else self.false_alarm
        )
        return Policy(coverage=self.coverage, false_alarm=rate)


def design_of(data: TrainingSet) -> Design:
    """Of all the training rows."""
    return Design(data.weights, data.owners, data.groups)


def calibrate_on_held_out(
    network: FrozenNetwork,
    task: Task[Any],
    data: TrainingSet,
    held_out: HeldOut,
    asked: Asked,
    *,
    calibrate_spread: bool,
    fall_back: bool,
    harmless: Encoded | None,
    outliers: Encoded | None,
    rng: np.random.Generator,
) -> Calibrated:
    """Fit the novelty signals too: on `harmless`, on the other rows, or by cross-fitting."""
    others = np.setdiff1d(np.arange(len(data)), held_out.rows)
    most = _MOST_HELD_OUT if len(others) else _MOST_REFERENCE
    picked = _some(len(held_out.rows), _affordable(most, data.inputs, task), rng)
    sample = Sample.of(data, held_out, picked)
    rows, members = held_out.rows[picked], sample.members
    if len(others):
        others = others[_some(len(others), _affordable(_MOST_REFERENCE, data.inputs, task), rng)]
    if (table := data.inputs.table) is not None:
        network = replace(network, domain=Domain(Calendar.fit(table)))
        if fall_back and not isinstance(table, EncodedFeatures):
            task = task.with_marginal(data.targets, data.weights)
            trained = table.take(others if len(others) else rows)
            network = _with_region(network, task, trained, rng)
            sample = sample.across_folds(network.domain)
    if calibrate_spread:
        task = _with_fitted_widening(network, task, sample, rng)
    task = _balanced(network, task, data)
    # A table's signals look at its cells alone, so every row can rank them if it is cross-fitted.
    is_table = table is not None and not isinstance(table, EncodedFeatures)
    is_cross_fitted = harmless is None and (not len(others) or (is_table and data.times is None))
    ranked = (
        np.r_[rows, rng.permutation(others)][: max(_MOST_REFERENCE, len(rows))]
        if is_cross_fitted
        else rows
    )
    design = design_of(data).take(ranked)
    if harmless is not None:
        strange = None if outliers is None else _evidence(network, task, outliers)
        detector = tolerant_detector(_evidence(network, task, harmless), strange, rng)
    elif is_cross_fitted or is_table:
        own = ranked if is_cross_fitted else others
        reference = _evidence(
            network, task, data.inputs.take(own), None if len(others) else members
        )
        measures = cross_measure(reference, data.groups[own], rng)
        parts = fit_signals(reference, rng), measures, design_of(data).take(own)
        tail = float(np.clip(asked.false_alarm or 0, DEFAULT_RATES[0], USUAL_TAIL))
        detector = Detector.ranked_against(*parts, tail if is_table else USUAL_TAIL)
        if is_table:
            rate = asked.policy(detector).false_alarm or DEFAULT_RATES[0]
            allowances = Allowances.fit(reference.cells(), detector.scores(measures), rate)
            detector = replace(detector, allowances=allowances)
    else:
        reference, groups = _evidence(network, task, data.inputs.take(others)), data.groups[others]
        detector = scaled_detector(reference, groups, rng, disagreement=members is None)
    if not is_cross_fitted:
        measures = _measures(network, task, detector.signals, sample.inputs)
        detector = detector.reranked(measures, design)
    if data.unfamiliar is None:
        return _judged(network, task, sample, detector, measures[: len(rows)], asked)

    # The held-out rows may be too few to learn from, but only they are ranked.
    more = np.setdiff1d(others, ranked)
    known = np.r_[ranked, more[_some(len(more), _MOST_CONTRASTED, rng)]]
    ordinary = Examples(_evidence(network, task, data.inputs.take(known)), data.groups[known])
    bad = Examples(_evidence(network, task, data.unfamiliar), data.unfamiliar.patterns())
    signal, of_ordinary, of_bad = KnownBad.cross_fitted(ordinary, bad, rng)
    of_bad = np.hstack([measure(detector.signals, bad.evidence), of_bad])
    measures = np.hstack([measures, of_ordinary[: len(ranked)]])
    detector = detector.joined_by(signal, of_ordinary)
    if is_cross_fitted:
        again = Detector.ranked_against(detector.signals, measures, design, detector.tail)
        detector = replace(again, allowances=detector.allowances)
    else:
        detector = detector.reranked(measures, design)
    judged = _judged(network, task, sample, detector, measures[: len(rows)], asked)
    novelty = detector.ranks(detector.scores(of_bad, bad.evidence.table))
    caught = asked.policy(detector).unfamiliar(novelty).mean()
    return replace(judged, scores=judged.scores | {"known_bad_caught": float(caught)})


def calibrate_on_fresh(
    network: FrozenNetwork,
    task: Task[Any],
    detector: Detector,
    sample: Sample,
    asked: Asked,
    rng: np.random.Generator,
    *,
    so_far: Policy | None,
) -> Calibrated:
    """Keep the signals, which these rows had no part in, and set everything else again.

    The rows are first looked at as `assess` has looked at rows `so_far`, if it has.
    """
    most = _affordable(_MOST_HELD_OUT, sample.inputs, task)
    sample = sample.take(_some(len(sample.inputs), most, rng))
    # Before the temperature moves, and with it the signals that rest on the probabilities.
    has_drifted = so_far is not None and have_drifted(
        detector, _evidence(network, task, sample.inputs), sample.design, so_far
    )
    task = _with_fitted_widening(network, task, sample, rng, base_rates=True)
    evidence = _evidence(network, task, sample.inputs)
    if has_drifted:
        detector = adapted(detector, evidence, sample.design)
    else:
        detector = detector.reranked(measure(detector.signals, evidence), sample.design)
    return _judged(network, task, sample, detector, measure(detector.signals, evidence), asked)


def _with_region(
    network: FrozenNetwork, task: Task[Any], trained: EncodedTable, rng: np.random.Generator
) -> FrozenNetwork:
    """The network that knows where its `trained` rows lie."""
    effects = measure_effects(network, task, trained, rng)
    region = Region.fit(network.domain.timeless(trained) or trained, effects, rng)
    return replace(network, domain=replace(network.domain, region=region))


def _with_fitted_widening(
    network: FrozenNetwork,
    task: Task[Any],
    sample: Sample,
    rng: np.random.Generator,
    *,
    base_rates: bool = False,
) -> Task[Any]:
    components = len(network.component_weights)
    if sample.members is not None:
        components = components // network.members * sample.members.shape[1]
    most = max(_MIXTURE_CELLS // (components * task.outputs), _FEWEST_SAMPLED)
    sample = sample.take(_some(len(sample.inputs), most, rng))
    raw = whole_mixture(sample.passes(network, task.with_widening(1.0)))
    if base_rates:
        return task.recalibrated(raw, sample.targets, sample.weights)
    return task.with_widening(fit_widening(raw, sample.targets, sample.weights))


def _balanced(network: FrozenNetwork, task: Task[Any], data: TrainingSet) -> Task[Any]:
    """On all the rows, since a few held-out ones would give a skewed target's total badly."""
    most = _affordable(_MOST_REFERENCE, data.inputs, task)
    rows = _some(len(data), most, np.random.default_rng(0))

    def mixtures() -> Iterator[Any]:
        yield from (chunk.mixture for chunk in passes(network, task, data.inputs.take(rows)))

    return task.balanced(mixtures(), data.targets[rows], data.weights[rows])


def _judged(
    network: FrozenNetwork,
    task: Task[Any],
    sample: Sample,
    detector: Detector,
    measures: Floats,
    asked: Asked,
) -> Calibrated:
    policy, weights = asked.policy(detector), sample.weights
    detector.check_rows(policy.false_alarm)
    novelty = detector.ranks(detector.scores(measures, network.domain.timeless(sample.inputs)))
    summaries, losses = [], []
    for chunk in sample.passes(network, task):
        summaries.append(chunk.mixture.summary())
        losses.append(chunk.mixture.losses(sample.targets[chunk.rows]))
    summary = joined_records(summaries)
    task = task.with_held_out(summary, sample.targets, sample.design, policy.coverage)
    scores = {
        name: float(np.average(loss, 0, weights)) for name, loss in joined_columns(losses).items()
    }
    scores |= task.scores(summary, sample.targets, weights, policy, novelty, None)
    answers = AnswerProfile.fit(expectations_of(task, summary))
    return Calibrated(network, task, detector, scores, policy.false_alarm, answers)


def _evidence(
    network: FrozenNetwork, task: Task[Any], inputs: Encoded, members: Ints | None = None
) -> Evidence:
    chunks = [chunk.evidence() for chunk in passes(network, task, inputs, members)]
    statistics: list[Any] = [chunk.statistics for chunk in chunks]
    return Evidence(
        np.concatenate([chunk.features for chunk in chunks]),
        np.concatenate([chunk.disagreement for chunk in chunks]),
        np.concatenate([chunk.uncertainty for chunk in chunks]),
        network.domain.timeless(inputs),
        network.feature_groups,
        None if statistics[0] is None else np.concatenate(statistics),
    )


def _measures(
    network: FrozenNetwork, task: Task[Any], signals: Sequence[Signal], inputs: Encoded
) -> Floats:
    return np.vstack(
        [measure(signals, chunk.evidence()) for chunk in passes(network, task, inputs)]
    )


def _affordable(most: int, inputs: Encoded, task: Task[Any]) -> int:
    """`most` rows, or fewer if they are very wide."""
    return min(most, _TABLE_CELLS // max(inputs.columns, task.outputs))


def _part(values: Array | None, rows: Ints | slice) -> Array | None:
    return None if values is None else values[rows]


def _some(rows: int, most: int, rng: np.random.Generator) -> Ints:
    """All positions, or a random `most` of them."""
    return np.arange(rows) if rows <= most else np.sort(rng.choice(rows, most, replace=False))
