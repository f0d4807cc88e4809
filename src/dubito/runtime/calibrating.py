"""From a trained network, and rows that its weights never saw, to a calibrated model.

`assemble` does this at the end of a fit, and `recalibrated` does it again with fresh rows.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dubito.architecture import Architecture
from dubito.arrays import Array, Floats, Ints
from dubito.data.encoded import Encoded, EncodedTable
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.predictive.classification import Classification
from dubito.predictive.conformal import FEWEST_ROWS, Design
from dubito.predictive.domain import Calendar, Domain, Familiar
from dubito.predictive.mixture import Components
from dubito.predictive.novelty.detector import (
    DEFAULT_RATES,
    Detector,
    SignalInputs,
    has_columns,
    measure,
)
from dubito.predictive.novelty.fitting import (
    adapted,
    fit_detector,
    fit_tolerant_detector,
    have_drifted,
)
from dubito.predictive.novelty.known_bad import MOST_PROBED, KnownBad
from dubito.predictive.profile import AnswerProfile, Profile, data_digest
from dubito.predictive.task import Scores, Task
from dubito.predictive.value_task import ValueTask
from dubito.runtime.labelled import Counting, HeldOut, Sample, StandIn, design_of
from dubito.runtime.model import Model
from dubito.runtime.network import CELLS_AT_ONCE, FrozenNetwork, joined, passes
from dubito.runtime.record import FitRecord

# Beyond these sizes a random sample does as well, and keeps time, memory and the file small.
_MOST_HELD_OUT = 50_000
_MOST_REFERENCE = 20_000  # rows that teach the novelty signals
_MOST_CELLS = 10_000_000
_TEMPERATURE_ROWS = 200  # the fewest that set the temperature, however large the mixture is
_MANY_LABELS = 10  # among fewer, a text that fits none is more likely mixed than out of scope


def assemble(
    data: TrainingSet,
    network: FrozenNetwork,
    *,
    architecture: Architecture,
    task: Task[Any],
    held_out: HeldOut,
    record: FitRecord,
    coverage: float,
    false_alarm: float | None,
    calibrate_spread: bool = True,
    harmless: Encoded | None = None,
    outliers: Encoded | None = None,
) -> Model:
    """Calibrate a trained network on its held-out rows.

    Without `calibrate_spread`, probabilities and spread stay as the network gave them.
    `harmless` are training images after changes that should not make them unfamiliar, and
    `outliers` are such as the network was trained against.
    """
    rng = np.random.default_rng(record.seed)
    held_out, others = _sampled_rows(data, held_out, task, rng)
    trained = others if len(others) else held_out.rows
    network, task = _with_domain(network, task, data, trained, rng, record.effort != "paper")
    sample = Sample.of(data, held_out).across_folds(network.domain)
    if calibrate_spread:
        task = task.calibrated(*_outputs_and_targets(network, task, sample, rng))
    task = _balanced(network, task, data)
    detector, novelty_scores, of_known_bad = _fit_novelty(
        network, task, data, held_out, others, rng, false_alarm, harmless, outliers
    )
    model = Model(
        schema=data.schema,
        target=data.target,
        architecture=architecture,
        record=record,
        network=network,
        task=task,
        detector=detector,
        coverage=float(coverage),
        false_alarm=detector.default_rate() if false_alarm is None else float(false_alarm),
        counting=Counting.of(data),
    )
    model, answers = _with_thresholds(model, sample, novelty_scores)
    scores = model.held_out_scores
    if of_known_bad is not None:
        is_caught = model.policy().unfamiliar(detector.ranks(of_known_bad))
        scores = scores | {"known_bad_caught": float(is_caught.mean())}
    profile = Profile.fit(data, _some_rows(data.inputs, task, rng), answers)
    return replace(model, held_out_scores=scores, profile=profile)


def recalibrated(
    model: Model, sample: Sample, *, keeps_rate: bool = True, add: bool = False
) -> Model:
    """The same network, with calibration, coverage and novelty ranks set from fresh rows.

    Without `keeps_rate`, the rate of false alarms becomes the default that suits these rows.
    With `add`, the earlier rows still count, and so the temperature stays.
    """
    add, digest = add and model.is_calibrated, data_digest(sample.inputs, sample.targets)
    _check_fresh(model, len(sample.targets), digest, add)
    network, task, detector = model.network, model.task, model.detector
    rng = np.random.default_rng(model.record.seed)
    sample = sample.take(_some_rows(sample.inputs, task, rng))
    # Drift is judged before the temperature moves, and with it the signals on probabilities.
    policy = model.policy(false_alarm=model.false_alarm or DEFAULT_RATES[0])
    has_drifted = model.is_calibrated and have_drifted(
        detector, _signal_inputs(network, task, sample.inputs), sample.design, policy, add=add
    )
    if isinstance(task, ValueTask):
        task.check_bounds(sample.targets)
    if not add:
        task = task.recalibrated(*_outputs_and_targets(network, task, sample, rng))
    fresh = _signal_inputs(network, task, sample.inputs)
    if has_drifted and not detector.fixed_scale:
        detector = adapted(detector, fresh, sample.design)
    else:
        detector = detector.reranked(measure(detector.signals, fresh), sample.design, add=add)
    rate = model.false_alarm if keeps_rate else detector.default_rate()
    model = replace(model, task=task, detector=detector, false_alarm=rate, is_calibrated=True)
    model, answers = _with_thresholds(model, sample, add=add)
    if model.profile is not None and not add:
        model = replace(model, profile=replace(model.profile, answers=answers))
    earlier = model.calibrations if add else ()
    return replace(model, calibrations=(*earlier, digest.hex())).with_positive(model.positive)


def _check_fresh(model: Model, rows: int, digest: bytes, add: bool) -> None:
    """Refuse rows that the model has seen, and an addition that is too small."""
    if model.profile is not None and digest == model.profile.digest.tobytes():
        raise InputError(
            "These are the rows of the fit, on which the model does better than it will on "
            "others. Calibrate on rows that it has never seen."
        )
    if add and digest.hex() in model.calibrations:
        raise InputError(
            "The model is already calibrated on these rows, and adding them would count them "
            "twice. Give others."
        )
    if add and rows < FEWEST_ROWS:
        raise InputError(
            f"At least {FEWEST_ROWS} rows must be added at once, so that the model's summaries "
            f"give none of them away, and these are {rows}. Wait for more."
        )


def _with_thresholds(
    model: Model, sample: Sample, novelty_scores: Floats | None = None, *, add: bool = False
) -> tuple[Model, AnswerProfile]:
    """The model with its thresholds and held-out scores from these rows, and their answers.

    Rows that the detector has learnt need cross-fitted `novelty_scores`.
    """
    policy, outcomes = model.policy(), model.held_out_outcomes(sample)
    model.detector.check_rows(policy.false_alarm)
    task = model.task.with_held_out(
        outcomes.summary, sample.targets, sample.design, policy.coverage, add=add
    )
    if novelty_scores is not None:
        outcomes = replace(outcomes, novelty=model.detector.ranks(novelty_scores, outcomes.levels))
    scores = replace(outcomes, task=task).scores(policy, None)
    del scores["unfamiliar"]  # these rows set the threshold, so it says nothing
    if add:
        scores = _pooled(model.held_out_scores, scores, len(sample.targets) / task.held_out_rows)
    if (domain := model.network.domain).familiar is not None:  # as `drift` will see a batch
        outcomes = model.held_out_outcomes(replace(sample, inputs=domain.blanked(sample.inputs)))
    model = replace(model, task=task, held_out_scores=scores)
    model.check_subgroups(policy)
    return model, AnswerProfile.fit(outcomes.expectations)


def _sampled_rows(
    data: TrainingSet, held_out: HeldOut, task: Task[Any], rng: np.random.Generator
) -> tuple[HeldOut, Ints]:
    """A sample of the held-out rows, and one of the others. Cross-validation leaves no others."""
    others = np.setdiff1d(np.arange(len(data)), held_out.rows)
    most = _MOST_HELD_OUT if len(others) else _MOST_REFERENCE
    held_out = held_out.take(_some_rows(data.inputs.take(held_out.rows), task, rng, most))
    return held_out, others[_some_rows(data.inputs.take(others), task, rng, _MOST_REFERENCE)]


def _with_domain(
    network: FrozenNetwork,
    task: Task[Any],
    data: TrainingSet,
    trained: Ints,
    rng: np.random.Generator,
    fall_back: bool,
) -> tuple[FrozenNetwork, Task[Any]]:
    """On a table, the network learns where its `trained` rows lie, and the task its fallback."""
    if (table := data.inputs.table) is None:
        return network, task
    familiar = Familiar.fit(table, trained, data.schema.table)
    network = replace(network, domain=Domain(Calendar.fit(table), familiar=familiar))
    if not (fall_back and has_columns(table)):
        return network, task
    task, table = task.with_marginal(data.targets, data.weights), table.take(trained)

    def locations(rows: EncodedTable) -> Floats:
        return np.vstack([chunk.mixture.location() for chunk in passes(network, task, rows)])

    return replace(network, domain=network.domain.with_region(table, locations, rng)), task


def _outputs_and_targets(
    network: FrozenNetwork, task: Task[Any], sample: Sample, rng: np.random.Generator
) -> tuple[Components, Array, Floats]:
    """The arguments of `task.calibrated`, for as many rows as fit in memory at once."""
    components = len(network.component_weights)
    if sample.members is not None:
        components = components // network.members * sample.members.shape[1]
    most = max(CELLS_AT_ONCE // (components * task.width), _TEMPERATURE_ROWS)
    sample = sample.take(_some(len(sample.inputs), most, rng))
    parts = [chunk.components for chunk in sample.passes(network, task)]
    return Components.joined(parts), sample.targets, sample.weights


def _balanced(network: FrozenNetwork, task: Task[Any], data: TrainingSet) -> Task[Any]:
    """`task.balanced`, on all the rows: a few held-out ones would misjudge a skewed total."""
    rows = _some_rows(data.inputs, task, np.random.default_rng(0), _MOST_REFERENCE)
    mixtures = (chunk.mixture for chunk in passes(network, task, data.inputs.take(rows)))
    return task.balanced(mixtures, data.targets[rows], data.weights[rows])


class _Novelty(NamedTuple):
    """A detector, and the scores that it gives to rows that it has not learnt."""

    detector: Detector
    of_held_out: Floats  # [row]
    of_known_bad: Floats | None  # [example]


def _fit_novelty(
    network: FrozenNetwork,
    task: Task[Any],
    data: TrainingSet,
    held_out: HeldOut,
    others: Ints,
    rng: np.random.Generator,
    false_alarm: float | None,
    harmless: Encoded | None,
    outliers: Encoded | None,
) -> _Novelty:
    """The signals learn from `harmless` images or the `others`, and held-out rows set the ranks.

    Without such rows, the held-out ones do both, by cross-fitting. So do all the rows of a table
    that is not ordered in time, since its signals look at the cells alone.
    """
    seen = partial(_signal_inputs, network, task)
    ranked, members, design = held_out.rows, held_out.members, design_of(data)
    is_exchangeable_table = has_columns(data.inputs.table) and data.times is None
    # A signal then looks at the answers too, which must be to rows that were not learnt.
    shows_scope = _shows_scope(task, data.inputs)
    is_cross_fitted = harmless is None and (
        (is_exchangeable_table and not shows_scope) or not len(others)
    )
    if is_cross_fitted:
        ranked = np.r_[ranked, rng.permutation(others)][: max(_MOST_REFERENCE, len(ranked))]
        stand_in = held_out.stand_in if shows_scope else None
        rows = seen(data.inputs.take(ranked), None if len(others) else members, stand_in)
        detector, measures = fit_detector(
            rows, design.take(ranked), rng, false_alarm=false_alarm, is_final=True
        )
    else:
        if harmless is None:
            rows, meets_all = seen(data.inputs.take(others)), members is None
            detector, _ = fit_detector(
                rows, design.take(others), rng, false_alarm=false_alarm, disagreement=meets_all
            )
        else:
            strange = None if outliers is None else seen(outliers)
            detector = fit_tolerant_detector(seen(harmless), strange, rng)
        chunks = passes(network, task, data.inputs.take(ranked))
        measures = np.vstack([measure(detector.signals, c.signal_inputs()) for c in chunks])
        detector = detector.reranked(measures, design.take(ranked))

    of_known_bad = None
    if data.unfamiliar is not None:
        # The held-out rows may be too few to learn from, but only they are ranked.
        more = np.setdiff1d(others, ranked)
        known, bad = np.r_[ranked, more[_some(len(more), MOST_PROBED, rng)]], seen(data.unfamiliar)
        groups = data.groups[known], data.unfamiliar.patterns()
        signal, of_known, of_bad = KnownBad.cross_fitted(
            seen(data.inputs.take(known)), bad, groups, rng
        )
        of_bad = np.hstack([measure(detector.signals, bad), of_bad])
        measures = np.hstack([measures, of_known[: len(ranked)]])
        detector = detector.joined_by(signal, of_known)
        if is_cross_fitted:
            again = Detector.fit(detector.signals, measures, design.take(ranked), detector.tail)
            detector = replace(again, allowances=detector.allowances)
        else:
            detector = detector.reranked(measures, design.take(ranked))
        of_known_bad = detector.scores(of_bad, bad.table)
    if (columns := data.schema.table) is not None:
        detector = replace(detector, blameless=columns.always_familiar)
    table = network.domain.timeless(data.inputs.take(held_out.rows))
    return _Novelty(detector, detector.scores(measures[: len(held_out.rows)], table), of_known_bad)


def _pooled(earlier: Scores, fresh: Scores, share: float) -> Scores:
    """The mean of each held-out score over two batches. `share` of the rows are `fresh`."""

    def mean(name: str) -> float:
        power = 2 if name.endswith("rmse") else 1
        both = np.array([earlier.get(name, fresh[name]), fresh[name]])
        return float(np.average(both**power, weights=[1 - share, share]) ** (1 / power))

    return {name: mean(name) for name in fresh}


def _signal_inputs(
    network: FrozenNetwork,
    task: Task[Any],
    inputs: Encoded,
    members: Ints | None = None,
    stand_in: StandIn | None = None,
) -> SignalInputs:
    """What the signals look at, for all the rows. Each is answered by its `members` alone."""
    parts = []
    members, rows = members if network.members > 1 or stand_in else None, len(inputs)
    sample = Sample(inputs, np.zeros(rows), Design.simple(rows), members, stand_in=stand_in)
    for chunk in sample.passes(network, task):
        own = vars(chunk.signal_inputs())
        parts.append({name: part for name, part in own.items() if isinstance(part, np.ndarray)})
    table = network.domain.timeless(inputs)
    groups, scope = network.feature_groups, _shows_scope(task, inputs)
    return SignalInputs(**joined(parts), table=table, feature_groups=groups, shows_scope=scope)


def _shows_scope(task: Task[Any], inputs: Encoded) -> bool:
    """Whether uncertainty marks a text that is out of scope, as it does among many labels."""
    has_text = inputs.table is not None and bool(inputs.table.layout.texts)
    return has_text and isinstance(task, Classification) and task.outputs >= _MANY_LABELS


def _some_rows(
    inputs: Encoded, task: Task[Any], rng: np.random.Generator, most: int = _MOST_HELD_OUT
) -> Ints:
    """The positions of all the rows, or of a random `most`, or of fewer if they are very wide."""
    return _some(len(inputs), min(most, _MOST_CELLS // max(inputs.columns, task.outputs)), rng)


def _some(rows: int, most: int, rng: np.random.Generator) -> Ints:
    """All positions, or a random `most` of them."""
    return np.arange(rows) if rows <= most else np.sort(rng.choice(rows, most, replace=False))
