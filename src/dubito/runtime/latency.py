"""Timing a model on one made-up row, as it would run if the machine had nothing else to do.

Other work slows a call in two ways. It takes turns on the core, which the thread's own clock leaves
out. And it slows the core itself, through shared caches and a lower frequency. So a call is timed
against a fixed reference computation just before and after it, which is slowed alike:

    latency = median(call / reference) * the reference's best time in this process
"""

import math
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dubito.data.columns import DateColumn, NumberColumn
from dubito.data.inputs import Schema
from dubito.data.schema import TableSchema

# The thread that calls ONNX Runtime works or spins until the others are done, so its clock covers
# them too. On Windows that clock ticks only 64 times a second.
_CLOCK = time.perf_counter if sys.platform == "win32" else time.thread_time
_TURNS = 3
_CALL_SECONDS, _REFERENCE_SECONDS = 0.008, 0.002  # of a turn; a slow spell lasts far longer
_MATRIX = np.full((48, 48), 0.01, np.float32)  # too small for BLAS to share among threads


def _reference() -> None:
    """Like an answer, it is part arithmetic and part interpreter."""
    values = _MATRIX
    for _ in range(8):
        values = np.hstack(np.split(np.tanh(values @ _MATRIX + 1), 2, axis=1))


@dataclass
class Stopwatch:
    """It remembers the machine's best pace, so that a busy spell changes no later reading."""

    clock: Callable[[], float] = _CLOCK
    reference: Callable[[], object] = _reference
    best: float = math.inf  # seconds for the reference

    def milliseconds(self, call: Callable[[], object]) -> float:
        """What `call` takes at that pace."""
        call()  # sessions open on the first call
        ratios, before = [], self._pace()
        for _ in range(_TURNS):
            took, after = self._turn(call, _CALL_SECONDS), self._pace()
            ratios.append(took / statistics.fmean((before, after)))
            before = after
        return 1000 * statistics.median(ratios) * self.best

    def _pace(self) -> float:
        seconds = self._turn(self.reference, _REFERENCE_SECONDS)
        self.best = min(self.best, seconds)
        return seconds

    def _turn(self, call: Callable[[], object], seconds: float) -> float:
        """The median of the calls that fill a turn, since the first finds the caches cold."""
        readings = [self.clock()]
        while readings[-1] - readings[0] < seconds:
            call()
            readings.append(self.clock())
        return float(np.median(np.diff(readings)))


STOPWATCH = Stopwatch()
"""Shared, so that all the timings of a fit are at one pace."""


def median_ms(answer: Callable[[Any], object], schema: Schema) -> float:
    """What `answer` takes for one row, as a caller would hand it over."""
    row = _raw_row(schema)
    return STOPWATCH.milliseconds(lambda: answer(row.copy()))  # pandas caches a frame's columns


def _raw_row(schema: Schema) -> Any:
    if not isinstance(schema, TableSchema):
        return np.zeros((1, *schema.shape), np.uint8)
    cells = {column.name: _typical(column) for column in schema.measured}
    cells |= {column.name: next(iter(column.levels), None) for column in schema.categories}
    return pd.DataFrame([cells])


def _typical(column: NumberColumn | DateColumn) -> object:
    if isinstance(column, DateColumn):
        return pd.Timestamp(0)
    return f"{round(column.scaling.center)}%" if column.has_percent else column.scaling.center
