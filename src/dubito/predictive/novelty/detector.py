"""Several signals on one scale, combined, and ranked against ordinary held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np
import pandas as pd

from dubito.arrays import Array, Floats, group_maxima, looked_up
from dubito.data.encoded import EncodedTable
from dubito.predictive.novelty.signal import ColumnSignal, Evidence, Signal
from dubito.predictive.policy import rows_needed, warn

_TAIL = 0.1
_LEAST_UNIT = 0.1  # for a measure that is the same on all ordinary rows
_SHARPNESS = 4.0
_MOST_NAMED = 3


def measure(signals: Sequence[Signal], evidence: Evidence) -> Floats:
    """[row, measure] all the signals' measures side by side."""
    return np.hstack([signal.measure(evidence) for signal in signals])


@dataclass(frozen=True)
class Detector:
    """Scores rows, ranks the scores, and names columns."""

    signals: tuple[Signal, ...]
    typical: Floats  # [measure] the median on ordinary rows
    unit: Floats  # [measure] from there to the mean of their highest tenth
    ordinary: Floats  # [row] the scores of ordinary held-out rows, rising
    fixed_scale: bool = False  # `typical` and `unit` came from other rows, and are to be kept
    sharpness: float = _SHARPNESS  # of the soft maximum

    @classmethod
    def ranked_against(cls, signals: Sequence[Signal], measures: Floats) -> Self:
        """`measures` [row, measure] must be of rows that the signals were not fitted on."""
        typical = np.median(measures, axis=0)
        tail = np.sort(measures, axis=0)[-max(int(_TAIL * len(measures)), 1) :]
        unit = np.maximum(tail.mean(axis=0) - typical, _LEAST_UNIT)
        return cls(tuple(signals), typical, unit, np.sort(_combined((measures - typical) / unit)))

    def reranked(self, measures: Floats) -> Self:
        """The same signals, ranked against other ordinary rows."""
        if self.fixed_scale:
            return replace(self, ordinary=np.sort(self.scores(measures)))
        return self.ranked_against(self.signals, measures)

    def scores(self, measures: Floats) -> Floats:
        """[row] about 1 for the strangest of ordinary rows, and unbounded above."""
        return _combined((measures - self.typical) / self.unit, self.sharpness)

    def ranks(self, scores: Floats) -> Floats:
        """[row] the share of ordinary held-out rows with a lower score."""
        return np.searchsorted(self.ordinary, scores, side="left") / len(self.ordinary)

    def check_rows(self, false_alarm: float) -> None:
        """Warn if the ordinary rows are too few to honour `false_alarm`."""
        rows = len(self.ordinary)
        if false_alarm and rows < rows_needed(false_alarm):
            warn(
                f"false_alarm={false_alarm} needs {rows_needed(false_alarm)} held-out rows, and "
                f"there are {rows}, so about 1 ordinary row in {rows + 1} will be called "
                "unfamiliar. Raise false_alarm, or calibrate on more rows."
            )

    def columns(self, evidence: Evidence) -> Array:
        """[row] a tuple of the user's columns that make each row strange, the worst first."""
        worst = self.worst_columns(evidence).tolist()
        return np.fromiter((tuple(filter(_is_name, names)) for names in worst), dtype=object)

    def worst_columns(self, evidence: Evidence) -> Array:
        """[row, place] the same names, with None in the places left over."""
        if evidence.table is None:
            return looked_up(np.zeros_like(evidence.uncertainty[:, None], int), np.array([None]))
        layout = evidence.table.layout
        groups, names = pd.factorize(np.array(layout.number_sources + layout.category_sources, "O"))
        blame = group_maxima(self._blame(evidence, evidence.table), groups)
        worst = np.argsort(-blame, axis=1, kind="stable")[:, :_MOST_NAMED]
        named = np.take_along_axis(blame, worst, 1) > blame.max(axis=1, keepdims=True) / 2
        return looked_up(np.where(named, worst, len(names)), np.array([*names.tolist(), None]))

    def _blame(self, evidence: Evidence, table: EncodedTable) -> Floats:
        """[row, encoded column] each signal's blame, weighted by how alarmed that signal is."""
        start, weighted = 0, []
        for signal in self.signals:
            measures = signal.measure(evidence)
            own = slice(start, start := start + measures.shape[1])
            if isinstance(signal, ColumnSignal):
                alarm = ((measures - self.typical[own]) / self.unit[own]).max(axis=1)
                blame = signal.blame(table)
                # Below half way to the ordinary tail, a signal has nothing to point at.
                strength = np.maximum(alarm - 0.5, 0) / (blame.max(axis=1) + 1e-12)
                weighted.append(strength[:, None] * blame)
        total: Floats = reduce(np.add, weighted)
        return total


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
