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
from dubito.predictive.novelty.signal import ColumnSignal, Evidence, Signal
from dubito.predictive.policy import warn

_TAIL = 0.1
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
    unit: Floats  # [measure] from there to the mean of their highest tenth
    ordinary: Floats  # [row] the scores of ordinary held-out rows, rising
    fixed_scale: bool = False  # `typical` and `unit` are to be kept even after a drift
    sharpness: float = _SHARPNESS  # of the soft maximum
    is_conformal: bool = False  # format 1 ranked by a plain share, and keeps its decisions

    @classmethod
    def ranked_against(cls, signals: Sequence[Signal], measures: Floats) -> Self:
        """`measures` [row, measure] must be of rows that the signals were not fitted on.

        They set the scale too, so each is ranked on the scale of the other folds.
        """
        fold = np.arange(len(measures)) % _SCALE_FOLDS
        scaled = np.empty_like(measures)
        for own in fold == np.unique(fold)[:, None]:
            typical, unit = _scale(measures if own.all() else measures[~own])
            scaled[own] = (measures[own] - typical) / unit
        return cls(tuple(signals), *_scale(measures), np.sort(_combined(scaled)), is_conformal=True)

    def joined_by(self, signal: Signal, measures: Floats) -> Self:
        """With one more signal, scaled by its ordinary `measures`. It is still to be `reranked`."""
        typical, unit = map(np.append, (self.typical, self.unit), _scale(measures))
        return replace(self, signals=(*self.signals, signal), typical=typical, unit=unit)

    def reranked(self, measures: Floats) -> Self:
        """The same signals on the same scale, ranked against other ordinary rows."""
        return replace(self, ordinary=np.sort(self.scores(measures)), is_conformal=True)

    def scores(self, measures: Floats) -> Floats:
        """[row] about 1 for the strangest of ordinary rows, and unbounded above."""
        return _combined((measures - self.typical) / self.unit, self.sharpness)

    def ranks(self, scores: Floats) -> Floats:
        """[row] 1 - p, for the conformal p = (1 + ordinary scores at least as high) / (n + 1).

        It is 1 far beyond all of them, so that a wild row is flagged however few they are.
        """
        edges, ranks = self._steps
        return looked_up(np.searchsorted(edges, scores), ranks)

    @cached_property
    def _steps(self) -> tuple[Floats, Floats]:
        """Scores, rising, and the rank of a score that passes so many of them."""
        rows = len(self.ordinary)
        ranks = np.arange(rows + 1) / (rows + self.is_conformal)
        return np.append(self.ordinary, self.ordinary[-1] + _WILD), np.append(ranks, 1.0)

    def check_rows(self, false_alarm: float) -> None:
        """Warn if the ordinary rows are too few for any rank to be under `false_alarm`."""
        rows = len(self.ordinary)
        if false_alarm and rows / (rows + 1) <= 1 - false_alarm:
            warn(
                f"false_alarm={false_alarm} needs {math.floor(round(1 / false_alarm, 9))} held-out "
                f"rows, and there are {rows}, so only a row far stranger than all of them will be "
                "called unfamiliar. Raise false_alarm, or calibrate on more rows."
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


def _scale(measures: Floats) -> tuple[Floats, Floats]:
    """`typical` and `unit`"""
    typical = np.median(measures, axis=0)
    tail = np.sort(measures, axis=0)[-max(int(_TAIL * len(measures)), 1) :]
    return typical, np.maximum(tail.mean(axis=0) - typical, _LEAST_UNIT)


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
