"""A made-up machine stands in for the real one: no test here depends on real time."""

import math
from functools import partial

import pytest

from dubito.errors import DubitoWarning, InputError
from dubito.runtime.latency import Stopwatch


class Machine:
    """Work takes `slowdown(now)` times as long as it should."""

    def __init__(self, slowdown):
        self.now, self.slowdown = 0.0, slowdown
        self.stopwatch = Stopwatch(lambda: self.now, partial(self.work, 0.2), sleep=self.sleep)

    def sleep(self, seconds):
        self.now += seconds

    def work(self, ms):
        self.now += ms / 1000 * self.slowdown(self.now)

    def timed(self, ms):
        return self.stopwatch.milliseconds(partial(self.work, ms))


@pytest.mark.parametrize("ms", [0.05, 1, 150])
def test_once_both_kinds_of_spell_are_known_either_gives_the_slow_time(ms):
    machine = Machine(lambda now: 1)
    assert machine.timed(ms) == pytest.approx(ms)
    for slowdown in (1.6, 1, 1.6):
        machine.slowdown = lambda now, slowdown=slowdown: slowdown
        assert machine.timed(ms) == pytest.approx(1.6 * ms)


def test_watching_finds_a_slow_spell_that_no_reading_meets():
    machine = Machine(lambda now: 1.6 if 2 < now < 3 else 1)
    machine.stopwatch.watch()
    assert machine.timed(1) == pytest.approx(1.6)
    machine.stopwatch.watch()
    assert machine.now < 6


def test_there_is_no_watching_when_time_is_up():
    machine = Machine(lambda now: 1)
    machine.stopwatch.watch(deadline=-math.inf)
    assert machine.now == 0


def test_a_limit_is_refused_only_if_the_best_pace_breaks_it():
    machine = Machine(lambda now: 1.6 if now > 2 else 1)
    machine.stopwatch.watch()
    check = partial(machine.stopwatch.check, machine.timed(1), message="slow")
    check(1.61)
    with pytest.warns(DubitoWarning, match="slow"):
        check(1.01)
    with pytest.raises(InputError, match="slow"):
        check(0.99)


def test_a_spell_that_ends_within_a_reading_does_not_spoil_it():
    assert Machine(lambda now: 2 if now < 0.026 else 1).timed(1) == pytest.approx(2)


def test_a_rare_disturbance_is_no_slow_spell():
    machine = Machine(lambda now: 5 if 0.1 < now < 0.12 else 1)
    assert [machine.timed(1) for _ in range(10)][-1] == pytest.approx(1)


def test_a_machine_that_is_always_slow_is_taken_for_slow():
    assert Machine(lambda now: 2).timed(1) == pytest.approx(2)
