"""Thresholds that a new row's nonconformity score stays under with a stated probability."""

import math
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Self

import numpy as np

from dubito.arrays import Floats, Ints
from dubito.predictive.design import Design

# The shares of misses that people ask for. Each gets a threshold of its own.
_USUAL_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.025, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)
_ROWS_PER_STEP, _MOST_STEPS = 4, 200  # of the thresholds between those
_SLACK = 2 * float(np.finfo(np.float32).eps)  # so that an export's rounding cannot split a tie


@dataclass(frozen=True)
class Thresholds:
    """A new row's score is above `bars[i]` with probability at most `misses[i] / (rows + 1)`.

    A held-out row's exact score, beside that row's inputs, would give its target away. So only
    some ranks are kept, and each is rounded up by about the distance between neighbouring scores.
    """

    rows: int = 0  # effective
    misses: Ints = field(default_factory=lambda: np.empty(0, np.int64))  # [step] rising from 1
    bars: Floats = field(default_factory=lambda: np.empty(0))  # [step] falling
    is_exact: bool = False  # every score as it was, which no file may hold

    @classmethod
    def of(cls, scores: Floats, design: Design, share: float) -> Self:
        """From held-out `scores` [row] on a logarithmic scale. `share` of misses is kept too.

        They hold for a row drawn by its weight, and for one drawn without regard to it.
        """
        if not (rows := design.effective_rows):
            return cls()
        every = max(_ROWS_PER_STEP, rows // _MOST_STEPS)
        asked = [allowed_misses(rows, 1 - each) for each in (share, *_USUAL_SHARES)]
        misses = np.union1d(
            np.clip([1, 2, 3, rows, *asked], 1, rows), np.arange(every, rows, every)
        )
        worst_first = np.argsort(-scores, kind="stable")
        places = np.minimum(
            *(
                np.searchsorted(np.cumsum(weights / weights.sum()), (misses - 1 + 1e-6) / rows)
                for weights in (design.weights[worst_first], np.ones(len(scores)))
            )
        )
        bars = _rounded_up(scores[worst_first].astype(np.float64), places)
        return cls(rows, misses, np.maximum.accumulate(bars[::-1])[::-1].copy())

    @classmethod
    def exact(cls, scores: Floats) -> Self:
        """Of independent rows that weigh alike."""
        return cls(len(scores), 1 + np.arange(len(scores)), _eased(np.sort(scores)[::-1]), True)

    def coarse(self, share: float, precision: float | None = None) -> Self:
        """Fit to be stored. With `precision`, the bar for `share` of misses moves by no more."""
        if not self.is_exact:
            return self
        coarse = self.of(self.bars, Design.simple(self.rows), share)
        if precision is None or not self.rows:
            return coarse
        asked = max(allowed_misses(self.rows, 1 - share), 1)
        bar = math.ceil(self.bars[asked - 1] / precision) * precision
        bars = np.where(coarse.misses < asked, np.maximum(coarse.bars, bar), coarse.bars)
        return replace(coarse, bars=np.where(coarse.misses < asked, bars, np.minimum(bars, bar)))

    def bar(self, share: float) -> float:
        """What a new score exceeds at most this `share` of the time; infinite if rows are few."""
        step = int(self.misses.searchsorted(allowed_misses(self.rows, 1 - share), "right"))
        return float(self.bars[step - 1]) if step else math.inf


@lru_cache  # each call of `assess` asks, and rounding to decimals is slow
def allowed_misses(rows: int, coverage: float) -> int:
    """floor((rows + 1)(1 - coverage)): the threshold is this far in from the worst score.

    At 0, no held-out score is bad enough to promise `coverage`.
    """
    return min(math.floor(round((rows + 1) * (1 - coverage), 9)), rows)


def _rounded_up(falling: Floats, places: Ints) -> Floats:
    """The scores at `places`, each to a power of two near the spacing of its neighbours."""
    padded = np.pad(falling, _ROWS_PER_STEP, constant_values=(np.inf, -np.inf))
    above, scores, below = (padded[places + i * _ROWS_PER_STEP] for i in range(3))
    spacing = np.minimum(np.minimum(above - scores, scores - below) / _ROWS_PER_STEP, 1)
    step = 2 ** np.floor(np.log2(np.maximum(spacing, _SLACK)))  # a shared score hardly moves
    return _eased(np.ceil(scores / step) * step)


def _eased(scores: Floats) -> Floats:
    eased: Floats = scores + _SLACK * np.maximum(np.abs(scores), 1)
    return eased
