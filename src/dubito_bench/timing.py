"""Measuring time and memory. Contenders are interleaved, so that load falls on all alike."""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dubito.arrays import Floats

Contender = Callable[[], object]
Clock = Callable[[], float]

_TURN_SECONDS = 0.02
_PAUSE_SECONDS = 0.005


@dataclass(frozen=True)
class Quartiles:
    """A median between its quartiles."""

    lower: float
    median: float
    upper: float

    @classmethod
    def of(cls, values: Floats) -> "Quartiles":
        return cls(*np.quantile(values, (0.25, 0.5, 0.75)).tolist())

    def figures(self, name: str) -> dict[str, float]:
        """The three as entries of a record."""
        return {name: self.median, f"{name}_q1": self.lower, f"{name}_q3": self.upper}


@dataclass(frozen=True)
class Timings:
    """What one call of each contender took in each round."""

    seconds: dict[str, Floats]  # [round]

    def milliseconds(self, name: str) -> Quartiles:
        return Quartiles.of(1000 * self.seconds[name])

    def ratio(self, name: str, over: str) -> Quartiles:
        """Taken within each round, where the two met the same load."""
        return Quartiles.of(self.seconds[name] / self.seconds[over])

    def figures(self, name: str, over: str) -> dict[str, float]:
        """Every contender's time, and one ratio, as entries of a record."""
        figures = self.ratio(name, over).figures("ratio")
        for contender in self.seconds:
            figures |= self.milliseconds(contender).figures(f"{contender}_ms")
        return figures


def interleaved(
    contenders: Mapping[str, Contender], *, rounds: int = 15, clock: Clock = time.perf_counter
) -> Timings:
    """Give each contender one turn a round. The first place rotates.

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
    return Timings(seconds)


def _turn(contender: Contender, clock: Clock) -> float:
    readings = [clock()]
    while readings[-1] - readings[0] < _TURN_SECONDS:
        contender()
        readings.append(clock())
    return float(np.median(np.diff(readings)))


def _peak_mb(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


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
    cost["peak_mb"] = _peak_mb(resource.getrusage(resource.RUSAGE_SELF))


def command_cost(*arguments: object, **environment: str) -> dict[str, float]:
    """The time and peak memory of a `dubito` command, in a process of its own."""
    command = [sys.executable, "-m", "dubito", *map(str, arguments), "--quiet"]
    began = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ | environment), 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return {
        "wall_seconds": time.perf_counter() - began,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_mb": _peak_mb(usage),
    }
