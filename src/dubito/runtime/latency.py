"""Timing a model on one made-up row, at a pace that the machine can be trusted to keep.

Other work slows a call in two ways. It takes turns on the core, which the thread's own clock leaves
out. And it slows the core itself, for seconds at a time: a virtual machine may spend half its life
at 0.6 of its speed. So a call is timed against a reference computation just before and after it:

    latency = median(call / reference) * the reference's time in this process's slow spells
"""

import math
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from dubito.errors import InputError, warn

# The thread that calls ONNX Runtime works or spins until the others are done, so its clock covers
# them too. On Windows that clock ticks only 64 times a second.
_CLOCK = time.perf_counter if sys.platform == "win32" else time.thread_time
_TURNS, _REMEMBERED = 5, 2_000
_WATCH_SECONDS, _GLANCES = 5.0, 100
_SLOW_SPELL = 0.9  # a quantile of the reference's times
_CALL_SECONDS, _REFERENCE_SECONDS = 0.008, 0.002  # of a turn; a slow spell lasts far longer
_MATRIX = np.full((60, 60), 0.01, np.float32)  # too small for BLAS to share among threads


def _reference() -> None:
    """Small products called from Python, which load slows about as much as it does a model."""
    for _ in range(30):
        _MATRIX @ _MATRIX


@dataclass
class Stopwatch:
    """Times calls against the reference, whose own times (`paces`) it remembers."""

    clock: Callable[[], float] = _CLOCK
    reference: Callable[[], object] = _reference
    paces: deque[float] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))  # seconds
    sleep: Callable[[float], object] = time.sleep
    has_watched: bool = False

    def watch(self, deadline: float = math.inf) -> None:
        """Sample the reference for some seconds, once: a lone reading may miss the slow spells."""
        if not self.has_watched:
            seconds = min(_WATCH_SECONDS, max(deadline - time.monotonic(), 0) / 20)
            for _ in range(math.ceil(_GLANCES * seconds / _WATCH_SECONDS)):
                self._pace()
                self.sleep(_WATCH_SECONDS / _GLANCES)
            self.has_watched = seconds == _WATCH_SECONDS

    def milliseconds(self, call: Callable[[], object]) -> float:
        """What `call` takes in a slow spell."""
        call()  # sessions open on the first call
        ratios, before = [], self._pace()
        for _ in range(_TURNS):
            took, after = statistics.median(self._turn(call, _CALL_SECONDS)), self._pace()
            ratios.append(2 * took / (before + after))
            before = after
        return statistics.median(ratios) * self.reference_ms

    @property
    def reference_ms(self) -> float:
        """What the reference takes in a slow spell."""
        return 1000 * float(np.quantile(self.paces or [self._pace()], _SLOW_SPELL))

    def check(self, least_ms: float, limit_ms: float, message: str) -> None:
        """Refuse a limit that `least_ms` exceeds at the best pace seen; warn of one that it may."""
        if least_ms / self.reference_ms * 1000 * min(self.paces) > limit_ms:
            raise InputError(message)
        if least_ms > limit_ms:
            warn(message)

    def _pace(self) -> float:
        self.paces.append(min(self._turn(self.reference, _REFERENCE_SECONDS)))
        return self.paces[-1]

    def _turn(self, call: Callable[[], object], seconds: float) -> list[float]:
        """The times of the calls that fill a turn. The first finds the caches cold."""
        readings = [self.clock()]
        while readings[-1] - readings[0] < seconds:
            call()
            readings.append(self.clock())
        return [end - start for start, end in pairwise(readings)]


STOPWATCH = Stopwatch()
"""Shared, so that each timing gains from what the others saw of the machine."""
