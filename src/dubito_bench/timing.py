"""Measuring time and memory. Contenders are interleaved, so that load falls on all alike."""

import resource
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from dubito.arrays import Floats

Contender = Callable[[], object]
Clock = Callable[[], float]

_TURN_SECONDS = 0.02
_PAUSE_SECONDS = 0.005


def quartiles(name: str, values: Floats) -> dict[str, float]:
    """The median and the quartiles, as entries of a record."""
    lower, median, upper = np.quantile(values, (0.25, 0.5, 0.75)).tolist()
    return {name: median, f"{name}_q1": lower, f"{name}_q3": upper}


def compared(milliseconds: Mapping[str, Floats], name: str, over: str) -> dict[str, float]:
    """Every contender's time, and a ratio within each round, where the two met the same load."""
    figures = quartiles("ratio", milliseconds[name] / milliseconds[over])
    for contender, rounds in milliseconds.items():
        figures |= quartiles(f"{contender}_ms", rounds)
    return figures


def interleaved(
    contenders: Mapping[str, Contender], *, rounds: int = 15, clock: Clock = time.perf_counter
) -> dict[str, Floats]:
    """The milliseconds [round] of a call of each contender. The first place rotates.

    A turn is the median of as many calls as fill a fiftieth of a second, and at least one. A pause
    before it lets the previous contender's threads go idle.
    """
    names = list(contenders)
    for contender in contenders.values():
        contender()  # sessions open and caches fill on the first call
    seconds: dict[str, Floats] = {name: np.empty(rounds) for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(_PAUSE_SECONDS)
            seconds[name][number] = _turn(contenders[name], clock)
    return {name: 1000 * rounds for name, rounds in seconds.items()}


def _turn(contender: Contender, clock: Clock) -> float:
    readings = [clock()]
    while readings[-1] - readings[0] < _TURN_SECONDS:
        contender()
        readings.append(clock())
    return float(np.median(np.diff(readings)))


@contextmanager
def metered() -> Iterator[dict[str, float]]:
    """Filled at the end of the block. Except on Linux, the peak counts earlier work too."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # forget this process's earlier peak
    cost: dict[str, float] = {}
    began, cpu_began = time.perf_counter(), time.process_time()
    yield cost
    cost["fit_minutes"] = (time.perf_counter() - began) / 60
    cost["cpu_minutes"] = (time.process_time() - cpu_began) / 60
    unit = 1 if sys.platform == "darwin" else 1024
    cost["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
