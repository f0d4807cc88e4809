"""A made-up machine stands in for the real one: no test here depends on real time."""

from functools import partial

import pytest

from dubito.runtime.latency import Stopwatch


class Machine:
    """Work takes `slowdown(now)` times as long as it should."""

    def __init__(self, slowdown):
        self.now, self.slowdown = 0.0, slowdown
        self.stopwatch = Stopwatch(lambda: self.now, partial(self.work, 0.2))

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
    assert machine.stopwatch.at_best(1.6 * ms) == pytest.approx(ms)


def test_a_spell_that_ends_within_a_reading_does_not_spoil_it():
    assert Machine(lambda now: 2 if now < 0.026 else 1).timed(1) == pytest.approx(2)


def test_a_rare_disturbance_is_no_slow_spell():
    machine = Machine(lambda now: 5 if 0.1 < now < 0.12 else 1)
    assert [machine.timed(1) for _ in range(10)][-1] == pytest.approx(1)


def test_a_machine_that_is_always_slow_is_taken_for_slow():
    machine = Machine(lambda now: 2)
    assert machine.stopwatch.at_best(machine.timed(1)) == pytest.approx(2)
