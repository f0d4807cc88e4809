"""Ranking a detector against fresh rows, without letting strange ones blind it."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from dubito.arrays import Bools, Floats
from dubito.predictive.novelty.detector import Detector, measure, measure_each
from dubito.predictive.novelty.signal import Evidence
from dubito.predictive.novelty.table_signals import OutOfRange, Unseen
from dubito.predictive.policy import warn

_LEVEL = 0.05  # the false alarms at which fresh rows are judged
_MOST_NAMED = 3
_ROWS_FOR_NAMES = 1_000
_BROKEN = 0.99  # a cell is broken if it alone outscores this share of ordinary rows
_LEAST_BROKEN = 5.0  # and this score, which a drifted column's tail seldom reaches


def adapted(detector: Detector, fresh: Evidence) -> Detector:
    """The detector for rows like the `fresh` ones. It warns if they look unfamiliar.

    Ranked as they are, rows that have all drifted in one column would hide a fault in any other.
    So what many of them share becomes ordinary, in that column alone. A broken cell that few of
    them have stays strange: its rows are left out of the ranks.
    """
    measures = measure(detector.signals, fresh)
    is_strange = detector.ranks(detector.scores(measures)) > 1 - _LEVEL
    # The bar is itself an estimate, from the old held-out rows.
    chance = math.sqrt(_LEVEL * (1 / len(fresh) + 1 / len(detector.ordinary)))
    if is_strange.mean() <= 1.5 * _LEVEL + 3 * chance:
        return detector.reranked(measures)
    warn(_complaint(detector, fresh, is_strange))
    if detector.fixed_scale:
        return detector.reranked(measures)
    signals = tuple(
        signal.including(fresh.cells()) if isinstance(signal, OutOfRange | Unseen) else signal
        for signal in detector.signals
    )
    detector = replace(detector, signals=signals)
    parts = measure_each(signals, fresh)
    measures, is_sound = np.hstack(parts), ~_has_broken_cell(detector, parts)
    return Detector.ranked_against(signals, measures[is_sound] if is_sound.any() else measures)


def _has_broken_cell(detector: Detector, parts: list[Floats]) -> Bools:
    """[row] from each signal's measures."""
    is_broken = np.zeros(len(parts[0]), bool)
    bar = max(float(np.quantile(detector.ordinary, _BROKEN)), _LEAST_BROKEN)
    for signal, alarm in zip(detector.signals, detector.alarms(parts), strict=True):
        if isinstance(signal, OutOfRange | Unseen):
            is_broken |= alarm > bar
    return is_broken


def _complaint(detector: Detector, fresh: Evidence, is_strange: Bools) -> str:
    some = fresh.take(np.flatnonzero(is_strange)[:_ROWS_FOR_NAMES])
    worst = Counter[str]()
    if some.table is not None:
        columns = detector.columns(some.table, measure_each(detector.signals, some))
        worst.update(names[0] for names in columns if names)
    names = ", ".join(repr(name) for name, _ in worst.most_common(_MOST_NAMED))
    return (
        f"{is_strange.mean():.0%} of the {len(fresh):,} rows given to calibrate look unfamiliar, "
        f"against {_LEVEL:.0%} of ordinary rows{f', mostly in {names}' if names else ''}. What "
        "many of them share now counts as ordinary. Check these rows for a fault, and if the data "
        "has truly changed, fit again."
    )
