"""Ranking a detector against fresh rows, without letting strange ones blind it."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from dubito.arrays import Bools, Floats
from dubito.predictive.design import Design
from dubito.predictive.novelty.detector import Detector, measure, measure_each
from dubito.predictive.novelty.signal import Evidence
from dubito.predictive.novelty.table_signals import OutOfRange, Unseen
from dubito.predictive.policy import Policy, warn

_MOST_NAMED = 3
_ROWS_FOR_NAMES = 1_000
_BROKEN = 3.0  # a cell is broken if it alone scores this, as a drifted column's tail seldom does


def have_drifted(detector: Detector, fresh: Evidence, design: Design, policy: Policy) -> bool:
    """Whether `assess` would call too many `fresh` rows unfamiliar. If so it warns."""
    scores = detector.scores(measure(detector.signals, fresh), fresh.table)
    is_strange, rate = policy.unfamiliar(detector.ranks(scores)), policy.false_alarm
    # The bar is itself an estimate, from the old held-out rows.
    chance = math.sqrt(rate * (1 / design.effective_rows + 1 / detector.thresholds.rows))
    if is_strange.mean() <= 1.5 * rate + 3 * chance:
        return False
    warn(_complaint(detector, fresh, is_strange, rate))
    return True


def adapted(detector: Detector, fresh: Evidence, design: Design) -> Detector:
    """The detector for rows like the `fresh` ones, which have drifted.

    Ranked as they are, rows that have all drifted in one column would hide a fault in any other.
    So what many of them share becomes ordinary, in that column alone. A broken cell that few of
    them have stays strange: its rows are left out of the ranks.
    """
    if detector.fixed_scale:
        return detector.reranked(measure(detector.signals, fresh), design)
    signals = tuple(
        signal.including(fresh.cells()) if isinstance(signal, OutOfRange | Unseen) else signal
        for signal in detector.signals
    )
    detector = replace(detector, signals=signals)
    parts = measure_each(signals, fresh)
    measures, is_sound = np.hstack(parts), ~_has_broken_cell(detector, parts)
    kept = is_sound if is_sound.any() else ~is_sound
    ranked = Detector.ranked_against(signals, measures[kept], design.take(kept), detector.tail)
    return replace(ranked, allowances=detector.allowances)


def _has_broken_cell(detector: Detector, parts: list[Floats]) -> Bools:
    """[row] from each signal's measures."""
    is_broken = np.zeros(len(parts[0]), bool)
    bar = max(min(detector.thresholds.bar(0.01), detector.thresholds.bars[0]), _BROKEN)
    for signal, alarm in zip(detector.signals, detector.alarms(parts), strict=True):
        if isinstance(signal, OutOfRange | Unseen):
            is_broken |= alarm > bar
    return is_broken


def _complaint(detector: Detector, fresh: Evidence, is_strange: Bools, rate: float) -> str:
    some = fresh.take(np.flatnonzero(is_strange)[:_ROWS_FOR_NAMES])
    worst = Counter[str]()
    if some.table is not None:
        columns = detector.columns(some.table, measure_each(detector.signals, some))
        worst.update(names[0] for names in columns if names)
    names = ", ".join(repr(name) for name, _ in worst.most_common(_MOST_NAMED))
    return (
        f"{is_strange.mean():.0%} of the {len(fresh):,} rows given to calibrate look unfamiliar, "
        f"against {100 * rate:g}% of ordinary rows{f', mostly in {names}' if names else ''}. What "
        "many of them share now counts as ordinary. Check these rows for a fault, and if the data "
        "has truly changed, fit again."
    )
