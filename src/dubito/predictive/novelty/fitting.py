"""Choosing and fitting a detector's signals, and adapting them to fresh rows that have drifted."""

import math
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np

from dubito.arrays import Floats, Ints
from dubito.data.splits import assign_folds, separable
from dubito.errors import InputError, warn
from dubito.predictive.conformal import Design
from dubito.predictive.novelty.detector import (
    DEFAULT_RATES,
    FOLDS,
    MOST_NAMED,
    WIDEST_TAIL,
    Allowances,
    Detector,
    Signal,
    SignalInputs,
    has_columns,
    measure,
)
from dubito.predictive.novelty.network_signals import (
    Direction,
    Disagreement,
    LayerDistance,
    PixelRarity,
    Resemblance,
    Uncertainty,
)
from dubito.predictive.novelty.table_signals import Combination, OutOfRange, Unseen, Wording
from dubito.predictive.policy import Policy

_MATCHED = np.linspace(0.005, 0.995, 100)
# Under augmentation, a distance inside the network is weaker evidence than the other signals, and
# no signal is sure by itself, so the maximum is softer. Measured on MNIST, Fashion-MNIST, CIFAR-10.
_DISTANCE_WEIGHT = 0.5
_IMAGE_SHARPNESS = 0.25
_BROKEN = 3.0  # a cell is broken if it alone scores this, as a drifted column's tail seldom does


def fit_detector(
    reference: SignalInputs,
    design: Design,
    rng: np.random.Generator,
    *,
    false_alarm: float | None = None,
    disagreement: bool = False,
    is_final: bool = False,
) -> tuple[Detector, Floats]:
    """A detector ranked against the `reference` rows, and their measures [row, measure].

    It is cross-fitted: no row is measured by statistics that it helped to make. `disagreement` is a
    fair signal only if held-out rows meet all the members, as new rows do.

    If the ranks are final, each fold takes the ridge of all the rows. Its own larger one would
    shorten its distances, and new rows would raise too many alarms.
    """
    signals = _fit_signals(reference, design.groups, reference, rng, disagreement)
    groups = separable(design.copies)
    # A column's range shrinks with the rows that are left out, which dulls that signal.
    folds = 2 * FOLDS if has_columns(reference.table) else FOLDS
    fold = assign_folds(groups, None, min(folds, int(groups.max()) + 1), rng)
    measures = np.empty((len(reference), sum(signal.width for signal in signals)))
    for own in fold == np.unique(fold)[:, None]:
        ridge_rows = len(reference) * is_final
        learnt, unseen = reference.take(~own), reference.take(own)
        others = _fit_signals(learnt, design.groups[~own], reference, rng, disagreement, ridge_rows)
        pairs = zip(others, signals, strict=True)
        measures[own] = np.hstack([_on_final_scale(*pair, learnt, unseen) for pair in pairs])
    if not has_columns(reference.table):
        return Detector.fit(signals, measures, design), measures
    tail = float(np.clip(false_alarm or 0, DEFAULT_RATES[0], WIDEST_TAIL))
    detector = Detector.fit(signals, measures, design, tail)
    rate = detector.default_rate() if false_alarm is None else false_alarm or DEFAULT_RATES[0]
    allowances = Allowances.fit(reference.cells(), detector.scores(measures), rate)
    return replace(detector, allowances=allowances), measures


def _on_final_scale(
    of_fold: Signal, final: Signal, learnt: SignalInputs, unseen: SignalInputs
) -> Floats:
    """[row, measure] a fold's measures of its `unseen` rows, to stand for the final signal's.

    Each fit of k-means ends at other clusters, and so has distances on a scale of its own. The two
    scales are matched by their quantiles on the rows that both have `learnt`.
    """
    measures = of_fold.measure(unseen)
    if not isinstance(final, Combination):
        return measures
    start, end = (np.quantile(s.measure(learnt), _MATCHED, axis=0).T for s in (of_fold, final))
    shifts = np.column_stack([*map(np.interp, measures.T, start, end - start)])
    return measures + shifts


def fit_tolerant_detector(
    harmless: SignalInputs, outliers: SignalInputs | None, rng: np.random.Generator
) -> Detector:
    """For images, on a scale that `harmless` changes set. It is still to be `reranked`.

    `outliers` are such as the network was trained to know nothing about.
    """
    reference, design = harmless, Design.simple(len(harmless))
    if outliers is not None:
        # That training draws foreign images to the centre of the head's features, where its draws
        # agree. So the last distance and the disagreement would point the wrong way.
        reference = replace(harmless, feature_groups=harmless.feature_groups[:-1])
    detector, _ = fit_detector(reference, design, rng, disagreement=outliers is None)
    if outliers is not None:
        resemblance = Resemblance.fit(harmless, outliers)
        detector = detector.joined_by(resemblance, resemblance.measure(harmless))
    is_distance = [isinstance(signal, LayerDistance | Disagreement) for signal in detector.signals]
    unit = detector.unit / np.where(is_distance, _DISTANCE_WEIGHT, 1)
    return replace(detector, unit=unit, fixed_scale=True, sharpness=_IMAGE_SHARPNESS)


def _fit_signals(
    reference: SignalInputs,
    owners: Ints,
    whole: SignalInputs,
    rng: np.random.Generator,
    disagreement: bool,
    ridge_rows: int = 0,
) -> list[Signal]:
    """The signals that suit these rows, which are some folds of the `whole`.

    Which levels are common, and how often one is new, is judged on the whole. A fold would choose
    just the levels that its own held-out rows lack, and those would look too ordinary.
    """
    table, is_image = reference.table, reference.statistics is not None
    signals: list[Signal]
    if table is None:  # without cells to look at, look inside the network
        stops = np.cumsum(reference.feature_groups or reference.features.shape[1:])
        layers = np.split(np.arange(stops[-1]), stops[:-1])
        distance = partial(LayerDistance.fit, reference, ridge_rows=ridge_rows)
        signals = [*map(distance, layers), Uncertainty()]
        if is_image:  # texture
            signals.append(distance(np.hstack(layers[:2]), is_logged=True))
    elif has_columns(table):
        ranges, cells = OutOfRange.fit(table), whole.cells()
        signals, texts = [ranges, Unseen.fit(table, cells)], len(table.layout.texts)
        if table.columns > texts:
            signals.append(Combination.fit(table, cells, ranges, rng))
        wordings = (Wording.fit(table, i, reference.shows_scope, owners) for i in range(texts))
        return [*signals, *wordings]
    else:
        signals = [Direction.fit(reference)]
    if reference.statistics is not None:
        signals.append(PixelRarity.fit(reference.statistics, is_quiet=table is not None))
    return [*signals, Disagreement.fit(reference.disagreement)] if disagreement else signals


def have_drifted(
    detector: Detector, fresh: SignalInputs, design: Design, policy: Policy, *, add: bool = False
) -> bool:
    """Whether `assess` would call too many `fresh` rows unfamiliar.

    If so it warns, or refuses to `add` them, since the earlier ranks rest on the same signals.
    """
    measures, rate = measure(detector.signals, fresh), policy.false_alarm
    ranks = detector.ranks(detector.scores(measures, fresh.table), design.levels)
    is_strange = policy.unfamiliar(ranks)
    # The threshold is itself an estimate, from the old held-out rows.
    chance = math.sqrt(rate * (1 / design.effective_rows + 1 / detector.thresholds.rows))
    if is_strange.mean() <= 1.5 * rate + 3 * chance:
        return False
    worst = Counter[str]()
    if fresh.table is not None:
        columns = detector.worst_columns(fresh.table.take(is_strange), measures[is_strange])
        worst.update(name for name in columns[:, 0] if name is not None)
    names = ", ".join(repr(name) for name, _ in worst.most_common(MOST_NAMED))
    found = (
        f"{is_strange.mean():.0%} of the {len(fresh):,} rows given to calibrate look unfamiliar, "
        f"against {100 * rate:g}% of ordinary rows{f', mostly in {names}' if names else ''}."
    )
    if add:
        raise InputError(
            f"{found} So they cannot join the earlier rows. Check them for a fault, and if the "
            "data has truly changed, calibrate on them alone, without add (--add)."
        )
    warn(
        f"{found} What many of them share now counts as ordinary. Check these rows for a fault, "
        "and if the data has truly changed, fit again."
    )
    return True


def adapted(detector: Detector, fresh: SignalInputs, design: Design) -> Detector:
    """The detector for rows like the `fresh` ones, which have drifted.

    Ranked as they are, rows that have all drifted in one column would hide a fault in any other.
    So what many of them share becomes ordinary, in that column alone. A broken cell that few of
    them have stays strange: its rows are left out of the ranks.
    """
    signals = [
        signal.including(fresh.cells()) if isinstance(signal, OutOfRange | Unseen) else signal
        for signal in detector.signals
    ]
    measures, is_sound = measure(signals, fresh), np.ones(len(fresh), bool)
    bar = max(min(detector.thresholds.bar(DEFAULT_RATES[0]), detector.thresholds.bars[0]), _BROKEN)
    for signal, alarm in zip(signals, detector.alarms(measures), strict=True):
        if isinstance(signal, OutOfRange | Unseen):
            is_sound &= alarm <= bar
    kept = is_sound if is_sound.any() else ~is_sound
    ranked = Detector.fit(signals, measures[kept], design.take(kept), detector.tail)
    return replace(ranked, allowances=detector.allowances, blameless=detector.blameless)
