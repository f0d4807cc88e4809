import subprocess

import pytest

from dubito_bench.timing import command_cost, interleaved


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
    figures = timings.figures("slow", over="fast")
    assert [figures[name] for name in ("ratio_q1", "ratio", "ratio_q3")] == pytest.approx([3] * 3)
    assert (figures["fast_ms_q1"], figures["fast_ms"]) == pytest.approx((2500, 3000))


@pytest.mark.slow
def test_a_command_is_metered_and_one_that_fails_gives_no_cost(synthetic_data, tmp_path):
    quick = ("--method", "plain", "--effort", "quick", "-o", tmp_path / "model.dubito")
    cost = command_cost("fit", synthetic_data / "tables/loan.csv", "--target", "y", *quick)
    assert (tmp_path / "model.dubito").exists()
    assert min(cost["wall_seconds"], cost["cpu_seconds"]) > 0
    assert 50 < cost["peak_mb"] < 50_000  # so the unit is right
    with pytest.raises(subprocess.CalledProcessError, match="status 2"):
        command_cost("fit", tmp_path / "absent.csv", "--target", "y")
