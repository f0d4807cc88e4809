"""Several signals on one scale, combined, and ranked against ordinary held-out rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Self

import numpy as np
import pandas as pd

from dubito.arrays import Array, Floats, group_maxima, looked_up
from dubito.data.encoded import EncodedTable
from dubito.predictive.conformal import Thresholds
from dubito.predictive.design import Design
from dubito.predictive.novelty.allowances import Allowances
from dubito.predictive.novelty.signal import ColumnSignal, Evidence, Signal
from dubito.predictive.policy import warn

DEFAULT_RATES = (0.01, 0.02, 0.05)
"""Of false alarms. A table takes the first that its rows allow, and other inputs the last."""
USUAL_TAIL, _FEWEST_IN_TAIL = 0.1, 5
_UNLUCKY = 0.02  # the share of fits that may have over twice the false alarms asked for
_LEAST_UNIT = 0.1  # for a measure that is the same on all ordinary rows
_SHARPNESS = 4.0
_MOST_NAMED = 3
_SCALE_FOLDS = 10
_WILD = 5.0  # units of score above the strangest ordinary row


def measure(signals: Sequence[Signal], evidence: Evidence) -> Floats:
    """[row, measure] all the signals' measures side by side."""
    return np.hstack(measure_each(signals, evidence))


def measure_each(signals: Sequence[Signal], evidence: Evidence) -> list[Floats]:
    """For each signal, its [row, measure]."""
    return [signal.measure(evidence) for signal in signals]


@dataclass(frozen=True)
class Detector:
    """Scores rows, ranks the scores, and names columns."""

    signals: tuple[Signal, ...]
    typical: Floats  # [measure] the median on ordinary rows
    unit: Floats  # [measure] from there to the mean of their `tail`
    thresholds: Thresholds  # of the scores of ordinary held-out rows
    p_values: Floats  # [step] the least `false_alarm` at which each of them may be used
    fixed_scale: bool = False  # `typical` and `unit` are to be kept even after a drift
    sharpness: float = _SHARPNESS  # of the soft maximum
    tail: float = (
        USUAL_TAIL  # the signals get equal parts of the alarms at about this share of rows
    )
    allowances: Allowances | None = None

    @classmethod
    def ranked_against(
        cls,
        signals: Sequence[Signal],
        measures: Floats,
        design: Design | None = None,
        tail: float = USUAL_TAIL,
    ) -> Self:
        """`measures` [row, measure] must be of rows that the signals were not fitted on.

        They set the scale too, so each is ranked on the scale of the other folds.
        """
        design = design or Design.simple(len(measures))
        fold = np.unique(design.copies, return_inverse=True)[1] % _SCALE_FOLDS
        scaled = np.empty_like(measures)
        for own in fold == np.unique(fold)[:, None]:
            typical, unit = _scale(measures if own.all() else measures[~own], tail)
            scaled[own] = (measures[own] - typical) / unit
        ranking = _ranking(_combined(scaled), design)
        return cls(tuple(signals), *_scale(measures, tail), *ranking, tail=tail)

    def joined_by(self, signal: Signal, measures: Floats) -> Self:
        """With one more signal, scaled by its ordinary `measures`. It is still to be `reranked`."""
        typical, unit = map(np.append, (self.typical, self.unit), _scale(measures, self.tail))
        return replace(self, signals=(*self.signals, signal), typical=typical, unit=unit)

    def reranked(self, measures: Floats, design: Design) -> Self:
        """The same signals on the same scale, ranked against other ordinary rows."""
        thresholds, p_values = _ranking(self.scores(measures), design)
        return replace(self, thresholds=thresholds, p_values=p_values)

    def coarse(self, false_alarm: float) -> Self:
        """Without any exact threshold that an older file gave it."""
        thresholds = self.thresholds.coarse(false_alarm)
        kept = np.isin(self.thresholds.misses, thresholds.misses)
        return replace(self, thresholds=thresholds, p_values=self.p_values[kept])

    def scores(self, measures: Floats, table: EncodedTable | None = None) -> Floats:
        """[row] about 1 for the strangest of ordinary rows, and unbounded above.

        Rows are ranked without their `table`, and so without allowances. That is the safe side.
        """
        scores = _combined((measures - self.typical) / self.unit, self.sharpness)
        if self.allowances is None or table is None:
            return scores
        return scores - self.allowances(table)

    def ranks(self, scores: Floats) -> Floats:
        """[row] 1 - p, for the conformal p of the highest threshold that each score passes.

        It is 1 far beyond all of them, so that a wild row is flagged however few they are.
        """
        edges, ranks = self._steps
        return looked_up(np.searchsorted(edges, scores), ranks)

    @cached_property
    def _steps(self) -> tuple[Floats, Floats]:
        """Scores, rising, and the rank of a score that passes so many of them."""
        bars = self.thresholds.bars
        return np.r_[bars[::-1], bars[0] + _WILD], np.r_[0.0, 1 - self.p_values[::-1], 1.0]

    def allows(self, false_alarm: float, misses: int = 1) -> bool:
        """Whether the rows are enough for a bar under `false_alarm` that so many of them reach."""
        return bool((1 - self.p_values[self.thresholds.misses >= misses] > 1 - false_alarm).any())

    def check_rows(self, false_alarm: float) -> None:
        """Warn if the ordinary rows are too few for any rank to be under `false_alarm`."""
        if false_alarm and not self.allows(false_alarm):
            needed = math.log(_UNLUCKY) / math.log1p(-min(2 * false_alarm, 1 - _UNLUCKY))
            warn(
                f"false_alarm={false_alarm} needs {math.ceil(max(needed, 1 / false_alarm))} "
                f"held-out rows or groups, and there are {self.thresholds.rows}, so only a row far "
                "stranger than all of them will be called unfamiliar. Raise false_alarm, or "
                "calibrate on more rows."
            )

    def alarms(self, parts: Sequence[Floats]) -> Iterator[Floats]:
        """For each signal, [row] the highest of its part of the measures, on the common scale."""
        start = 0
        for measures in parts:
            own = slice(start, start := start + measures.shape[1])
            yield ((measures - self.typical[own]) / self.unit[own]).max(axis=1)

    def columns(self, table: EncodedTable, parts: Sequence[Floats]) -> Array:
        """[row] a tuple of the user's columns that make each row strange, the worst first.

        `parts` are the rows' `measure_each`.
        """
        worst = self.worst_columns(table, parts).tolist()
        return np.fromiter((tuple(filter(_is_name, names)) for names in worst), dtype=object)

    def worst_columns(self, table: EncodedTable, parts: Sequence[Floats]) -> Array:
        """[row, place] the same names, with None in the places left over."""
        layout = table.layout
        groups, names = pd.factorize(np.array(layout.number_sources + layout.category_sources, "O"))
        blame = group_maxima(self._blame(parts, table), groups)
        worst = np.argsort(-blame, axis=1, kind="stable")[:, :_MOST_NAMED]
        named = np.take_along_axis(blame, worst, 1) > blame.max(axis=1, keepdims=True) / 2
        return looked_up(np.where(named, worst, len(names)), np.array([*names.tolist(), None]))

    def _blame(self, parts: Sequence[Floats], table: EncodedTable) -> Floats:
        """[row, encoded column] each signal's blame, weighted by how alarmed that signal is."""
        weighted = []
        for signal, alarm in zip(self.signals, self.alarms(parts), strict=True):
            if isinstance(signal, ColumnSignal):
                blame = signal.blame(table)
                # Below half way to the ordinary tail, a signal has nothing to point at.
                strength = np.maximum(alarm - 0.5, 0) / (blame.max(axis=1) + 1e-12)
                weighted.append(strength[:, None] * blame)
        total: Floats = reduce(np.add, weighted)
        return total


def _ranking(scores: Floats, design: Design) -> tuple[Thresholds, Floats]:
    """`thresholds` and `p_values`.

    Above the k-th highest of n scores lie k / (n + 1) of new rows on average, but in one fit a
    share that follows Beta(k, n + 1 - k). For a small k, the p-value is raised to allow for that.
    """
    from scipy.special import betaincinv  # slow to import, and not needed to predict

    thresholds = Thresholds.of(scores, design, DEFAULT_RATES[0])
    k, n = thresholds.misses, thresholds.rows
    return thresholds, np.maximum(k / (n + 1), betaincinv(k, n + 1 - k, 1 - _UNLUCKY) / 2)


def _scale(measures: Floats, tail: float) -> tuple[Floats, Floats]:
    """`typical` and `unit`"""
    typical = np.median(measures, axis=0)
    count = max(int(tail * len(measures)), min(_FEWEST_IN_TAIL, int(USUAL_TAIL * len(measures))), 1)
    highest = np.sort(measures, axis=0)[-count:]
    return typical, np.maximum(highest.mean(axis=0) - typical, _LEAST_UNIT)


def _is_name(name: str | None) -> bool:
    return name is not None


def _combined(scaled: Floats, sharpness: float = _SHARPNESS) -> Floats:
    """A soft maximum: one alarmed signal is enough, and the others break ties."""
    sharpened = sharpness * scaled.T.copy()  # [measure, row], which NumPy reduces faster
    largest = sharpened.max(axis=0)
    scores = (largest + np.log(np.exp(sharpened - largest).sum(axis=0))) / sharpness
    # Rounded, so that the last bits of a matrix product cannot change a rank between batches.
    rounded: Floats = scores.astype(np.float32).astype(np.float64)
    return rounded
