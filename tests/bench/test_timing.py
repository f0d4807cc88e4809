import pytest

from dubito_bench.timing import compared, interleaved


def test_contenders_take_turns_and_a_drift_cancels_in_their_ratio():
    now, calls = [0.0], []

    def taking(name, seconds):
        def contender():
            load = 1 + len(calls) // 2  # the machine slows down from round to round
            calls.append(name)
            now[0] += seconds * load

        return contender

    contenders = {"slow": taking("slow", 3.0), "fast": taking("fast", 1.0)}
    timings = interleaved(contenders, rounds=3, clock=lambda: now[0])
    assert calls[2:] == ["slow", "fast", "fast", "slow", "slow", "fast"]
    figures = compared(timings, "slow", over="fast")
    assert [figures[name] for name in ("ratio_q1", "ratio", "ratio_q3")] == pytest.approx([3] * 3)
    assert (figures["fast_ms_q1"], figures["fast_ms"]) == pytest.approx((2500, 3000))
