"""Timing contenders by turns, so that whatever else the machine does falls on all of them."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from dubito.arrays import Floats

Contender = Callable[[], object]
Clock = Callable[[], float]

_TURN_SECONDS = 0.02
_REST_SECONDS = 0.005


@dataclass(frozen=True)
class Spread:
    """A median between its quartiles."""

    lower: float
    median: float
    upper: float

    @classmethod
    def of(cls, values: Floats) -> "Spread":
        return cls(*np.quantile(values, (0.25, 0.5, 0.75)).tolist())

    def figures(self, name: str) -> dict[str, float]:
        """The three as entries of a record."""
        return {name: self.median, f"{name}_q1": self.lower, f"{name}_q3": self.upper}


@dataclass(frozen=True)
class Timings:
    """What one call of each contender took in each round."""

    seconds: dict[str, Floats]  # [round]

    def milliseconds(self, name: str) -> Spread:
        return Spread.of(1000 * self.seconds[name])

    def ratio(self, name: str, over: str) -> Spread:
        """Taken within each round, where the two met the same load."""
        return Spread.of(self.seconds[name] / self.seconds[over])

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

    A turn is the median of as many calls as fill a fiftieth of a second, and at least one. A rest
    before it lets the threads of the turn before fall asleep.
    """
    names = list(contenders)
    for contender in contenders.values():
        contender()  # sessions open and caches fill on the first call
    seconds: dict[str, Floats] = {name: np.empty(rounds) for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(_REST_SECONDS)
            seconds[name][number] = _turn(contenders[name], clock)
    return Timings(seconds)


def _turn(contender: Contender, clock: Clock) -> float:
    readings = [clock()]
    while readings[-1] - readings[0] < _TURN_SECONDS:
        contender()
        readings.append(clock())
    return float(np.median(np.diff(readings)))
