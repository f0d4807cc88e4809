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
def test_a_busy_spell_changes_no_timing(ms):
    machine = Machine(lambda now: 1)
    assert machine.timed(ms) == pytest.approx(ms)
    machine.slowdown = lambda now: 3
    assert machine.timed(ms) == pytest.approx(ms)


def test_a_quiet_moment_at_the_end_corrects_the_turns_before_it():
    machine = Machine(lambda now: 2 if now < 0.026 else 1)
    assert machine.timed(1) == pytest.approx(1)


def test_calm_turns_are_waited_for_where_load_slows_the_two_unlike():
    machine = Machine(lambda now: 2 if 0.005 < now < 0.07 else 1)
    took = machine.stopwatch.milliseconds(lambda: machine.work(machine.slowdown(machine.now)))
    assert took == pytest.approx(1)


def test_a_machine_that_is_always_slow_is_taken_for_slow():
    assert Machine(lambda now: 2).timed(1) == pytest.approx(2)
