"""Timing a model on one made-up row, as it would run if the machine had nothing else to do.

Other work slows a call in two ways. It takes turns on the core, which the thread's own clock leaves
out. And it slows the core itself, through shared caches and a lower frequency. So a call is timed
against a fixed reference computation just before and after it. Over the calmest of its turns,

    latency = median(call / reference) * the reference's best time in this process
"""

import math
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from dubito.data.columns import DateColumn, NumberColumn
from dubito.data.inputs import Schema
from dubito.data.schema import TableSchema

# The thread that calls ONNX Runtime works or spins until the others are done, so its clock covers
# them too. On Windows that clock ticks only 64 times a second.
_CLOCK = time.perf_counter if sys.platform == "win32" else time.thread_time
_KEPT_TURNS, _MOST_TURNS = 3, 12
_CALM = 1.1  # times the reference's best
_CALL_SECONDS, _REFERENCE_SECONDS = 0.008, 0.002  # of a turn; a slow spell lasts far longer
_MATRIX = np.full((60, 60), 0.01, np.float32)  # too small for BLAS to share among threads


def _reference() -> None:
    """Arithmetic, which load slows less than it does Python. So no timing is corrected too far."""
    for _ in range(30):
        _MATRIX @ _MATRIX


@dataclass
class Stopwatch:
    """It remembers the machine's best pace, so that a busy spell changes no later reading."""

    clock: Callable[[], float] = _CLOCK
    reference: Callable[[], object] = _reference
    best: float = math.inf  # seconds for the reference

    def milliseconds(self, call: Callable[[], object]) -> float:
        """What `call` takes at that pace."""
        call()  # sessions open on the first call
        turns, before = [], self._pace()
        for _ in range(_MOST_TURNS):
            took, after = statistics.median(self._turn(call, _CALL_SECONDS)), self._pace()
            turns.append(((before + after) / 2, took))
            calmest, before = sorted(turns)[:_KEPT_TURNS], after
            if len(calmest) == _KEPT_TURNS and calmest[-1][0] <= _CALM * self.best:
                break
        return 1000 * self.best * statistics.median(took / pace for pace, took in calmest)

    def _pace(self) -> float:
        seconds = min(self._turn(self.reference, _REFERENCE_SECONDS))
        self.best = min(self.best, seconds)
        return seconds

    def _turn(self, call: Callable[[], object], seconds: float) -> list[float]:
        """The times of the calls that fill a turn. The first finds the caches cold."""
        readings = [self.clock()]
        while readings[-1] - readings[0] < seconds:
            call()
            readings.append(self.clock())
        return [end - start for start, end in pairwise(readings)]


STOPWATCH = Stopwatch()
"""Shared, so that all the timings of a fit are at one pace."""


def median_ms(answer: Callable[[Any], object], schema: Schema) -> float:
    """What `answer` takes for one row, as a caller would hand it over."""
    row = _raw_row(schema)
    return STOPWATCH.milliseconds(lambda: answer(row.copy()))  # pandas caches a frame's columns


def _raw_row(schema: Schema) -> Any:
    if not isinstance(schema, TableSchema):
        return np.zeros((1, *schema.shape), getattr(schema, "dtype", np.uint8))
    cells = {column.name: _typical(column) for column in schema.measured}
    cells |= {column.name: next(iter(column.levels), None) for column in schema.categories}
    return pd.DataFrame([cells])


def _typical(column: NumberColumn | DateColumn) -> object:
    if isinstance(column, DateColumn):
        return pd.Timestamp(0)
    return f"{round(column.scaling.center)}%" if column.has_percent else column.scaling.center
