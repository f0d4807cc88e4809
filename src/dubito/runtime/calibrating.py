"""The steps that calibrate a trained network on rows that its weights never saw."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dubito.arrays import Array, Floats, Ints
from dubito.data.encoded import Encoded, EncodedTable
from dubito.data.training import TrainingSet
from dubito.predictive.classification import Classification
from dubito.predictive.conformal import Design
from dubito.predictive.domain import Calendar, Domain, Region
from dubito.predictive.familiar import Familiar
from dubito.predictive.geometry import ends, filled, span
from dubito.predictive.mixture import Components
from dubito.predictive.novelty.detector import Detector, SignalInputs, has_columns, measure
from dubito.predictive.novelty.fitting import fit_detector, fit_tolerant_detector
from dubito.predictive.novelty.known_bad import MOST_PROBED, KnownBad
from dubito.predictive.task import Task
from dubito.runtime.labelled import HeldOut, Sample, StandIn, design_of
from dubito.runtime.network import CELLS_AT_ONCE, FrozenNetwork, joined, passes

# Beyond these sizes a random sample does as well, and keeps time, memory and the file small.
_MOST_HELD_OUT = 50_000
_MOST_REFERENCE = 20_000  # rows that teach the novelty signals
_MOST_CELLS = 10_000_000
_FEWEST_ROWS = 200  # that set the temperature, however large the mixture is
_MANY_LABELS = 10  # among fewer, a text that fits none is more likely mixed than out of scope

# A column's effect is measured by moving it in a few rows.
_MOVED_ROWS = 128
_STEP = 0.05  # of its range
_FEWEST_MOVES, _MOST_MOVES = 8, 128


class Novelty(NamedTuple):
    """A detector, and the scores that it gives to rows that it has not learnt."""

    detector: Detector
    of_held_out: Floats  # [row]
    of_known_bad: Floats | None = None  # [example]


def some_rows(
    inputs: Encoded, task: Task[Any], rng: np.random.Generator, most: int = _MOST_HELD_OUT
) -> Ints:
    """The positions of all the rows, or of a random `most`, or of fewer if they are very wide."""
    return _some(len(inputs), min(most, _MOST_CELLS // max(inputs.columns, task.outputs)), rng)


def sampled_rows(
    data: TrainingSet, held_out: HeldOut, task: Task[Any], rng: np.random.Generator
) -> tuple[HeldOut, Ints]:
    """Enough of the held-out rows, and of the others. Cross-validation leaves no others."""
    others = np.setdiff1d(np.arange(len(data)), held_out.rows)
    most = _MOST_HELD_OUT if len(others) else _MOST_REFERENCE
    held_out = held_out.take(some_rows(data.inputs.take(held_out.rows), task, rng, most))
    return held_out, others[some_rows(data.inputs.take(others), task, rng, _MOST_REFERENCE)]


def with_domain(
    network: FrozenNetwork,
    task: Task[Any],
    data: TrainingSet,
    trained: Ints,
    rng: np.random.Generator,
    *,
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
    effects = _effects(network, task, table, rng)
    region = Region.fit(network.domain.timeless(table) or table, *effects, rng)
    return replace(network, domain=replace(network.domain, region=region)), task


def outputs_and_targets(
    network: FrozenNetwork, task: Task[Any], sample: Sample, rng: np.random.Generator
) -> tuple[Components, Array, Floats]:
    """The arguments of `task.calibrated`, for as many rows as fit in memory at once."""
    components = len(network.component_weights)
    if sample.members is not None:
        components = components // network.members * sample.members.shape[1]
    most = max(CELLS_AT_ONCE // (components * task.width), _FEWEST_ROWS)
    sample = sample.take(_some(len(sample.inputs), most, rng))
    parts = [chunk.components for chunk in sample.passes(network, task)]
    return Components.joined(parts), sample.targets, sample.weights


def balanced(network: FrozenNetwork, task: Task[Any], data: TrainingSet) -> Task[Any]:
    """On all the rows, since a few held-out ones would give a skewed target's total badly."""
    rows = some_rows(data.inputs, task, np.random.default_rng(0), _MOST_REFERENCE)

    def mixtures() -> Iterator[Any]:
        yield from (chunk.mixture for chunk in passes(network, task, data.inputs.take(rows)))

    return task.balanced(mixtures(), data.targets[rows], data.weights[rows])


def fit_novelty(
    network: FrozenNetwork,
    task: Task[Any],
    data: TrainingSet,
    held_out: HeldOut,
    others: Ints,
    rng: np.random.Generator,
    *,
    false_alarm: float | None,
    harmless: Encoded | None,
    outliers: Encoded | None,
) -> Novelty:
    """The signals learn from `harmless` images or the `others`, and held-out rows set the ranks.

    Without such rows, the held-out ones do both, by cross-fitting. So do all the rows of a table
    that is not ordered in time, since its signals look at the cells alone.
    """
    seen = partial(signal_inputs, network, task)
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
            taught = seen(data.inputs.take(others)), design.take(others), rng
            detector, _ = fit_detector(
                *taught, false_alarm=false_alarm, disagreement=members is None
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
    return Novelty(detector, detector.scores(measures[: len(held_out.rows)], table), of_known_bad)


def pooled_scores(
    earlier: dict[str, float], fresh: dict[str, float], share: float
) -> dict[str, float]:
    """The mean of each held-out score over two batches. `share` of the rows are `fresh`."""

    def mean(name: str) -> float:
        power = 2 if name.endswith("rmse") else 1
        both = np.array([earlier.get(name, fresh[name]), fresh[name]])
        return float(np.average(both**power, weights=[1 - share, share]) ** (1 / power))

    return {name: mean(name) for name in fresh}


def signal_inputs(
    network: FrozenNetwork,
    task: Task[Any],
    inputs: Encoded,
    members: Ints | None = None,
    stand_in: StandIn | None = None,
) -> SignalInputs:
    """Of all the rows at once. With `members` [row, repeat], each row meets only those."""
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
    """Whether the rows have a text, and many labels."""
    has_text = inputs.table is not None and bool(inputs.table.layout.texts)
    return has_text and isinstance(task, Classification) and task.outputs >= _MANY_LABELS


def _effects(
    network: FrozenNetwork, task: Task[Any], table: EncodedTable, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """The `slopes` and `swaps` of `Region.fit`, from moving each column in some training rows.

    A small step finds a rough function's slope, and a swap finds a jump between clusters. In a wide
    table, columns move together and share their effect.
    """

    def locations(rows: EncodedTable) -> Floats:
        return np.vstack([chunk.mixture.location() for chunk in passes(network, task, rows)])

    rows, donors = map(table.take, rng.integers(len(table), size=(2, _MOVED_ROWS)))
    # A date's trend is one value to distances, and so it stays still.
    timeless = (network.domain.timeless(each) or each for each in (rows, donors, table))
    still, swapped, values = (filled(each.numbers) for each in timeless)
    low, high = ends(np.sort(values, axis=0))
    spans, width = span(low, high), len(low)
    stepped = np.clip(still + _STEP * spans * rng.choice([-1, 1], still.shape), low, high)
    moves = np.stack([np.where((low <= still) & (still <= high), stepped, still), swapped]) - still
    moves *= ~np.isnan(rows.numbers)  # [kind, row, number]

    before = locations(rows)
    probes = np.clip(_MOST_CELLS // (_MOVED_ROWS * table.columns), _FEWEST_MOVES, _MOST_MOVES)
    probe_of = np.arange(table.columns) % probes
    slopes, swaps = np.zeros(width), np.zeros(table.columns)
    for moved in probe_of == np.unique(probe_of)[:, None]:
        own = moves * moved[:width]
        numbers = np.vstack(list(rows.numbers + own)).astype(np.float32)
        codes = np.vstack([rows.codes, np.where(moved[width:], donors.codes, rows.codes)])
        twice = rows.take(np.tile(np.arange(len(rows)), 2))
        after = locations(replace(twice, numbers=numbers, codes=codes))
        changes = ((after.reshape(2, *before.shape) - before) ** 2).sum(axis=2).mean(axis=1)
        lengths = ((own / spans) ** 2).sum(axis=2).mean(axis=1)
        steepest = np.divide(changes, lengths, out=np.zeros(2), where=lengths > 0).max()
        slopes[moved[:width]] = np.sqrt(steepest)
        swaps[moved] = np.sqrt(changes[1] / moved.sum())
    return slopes / spans, swaps


def _some(rows: int, most: int, rng: np.random.Generator) -> Ints:
    """All positions, or a random `most` of them."""
    return np.arange(rows) if rows <= most else np.sort(rng.choice(rows, most, replace=False))
