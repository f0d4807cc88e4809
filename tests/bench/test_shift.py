import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_pinball_loss

from dubito_bench.datasets import Split
from dubito_bench.results import Results
from dubito_bench.suites import shift
from dubito_bench.table_scores import catboost_intervals, interval_scores


@pytest.mark.slow
def test_the_fallback_is_measured_against_the_same_fit_without_it(workspace):
    fit = {"method": "plain", "effort": "quick", "config": {"epochs": 20}}
    figures = shift.between_clusters(workspace, 0, "matern", fit)
    assert figures["own_epistemic"] == 0 < figures["epistemic"]
    scores = shift.both_ways(workspace, 0, "yacht", fit, gap=False)
    assert scores["nll"] == pytest.approx(scores["own_nll"], abs=0.1)


def test_the_interval_score_is_the_two_ends_pinball_loss():
    y, intervals = pd.Series([0.0, 5, 9]), np.array([[1.0, 2], [-1, 6], [3, 7]])
    losses = (
        mean_pinball_loss(y, end, alpha=level)
        for end, level in zip(intervals.T, (0.05, 0.95), strict=True)
    )
    assert interval_scores(y, intervals, 0.9) == pytest.approx(
        {"interval_score": 20 * sum(losses), "above": 1 / 3, "negative": 1 / 3}
    )


@pytest.mark.slow
def test_catboosts_intervals_are_conformal():
    pytest.importorskip("catboost")
    rng = np.random.default_rng(0)
    x = rng.normal(size=6000)
    split = Split.of(pd.DataFrame({"x": x, "y": rng.lognormal(x)}), np.arange(3000))
    lower, upper = catboost_intervals(split, 0, pd.Series(np.arange(3000) // 2), 0.9).T
    assert split.y_test.between(lower, upper).mean() == pytest.approx(0.9, abs=0.04)


def test_without_results_no_aim_is_met():
    assert "| met |" not in shift.SUITE.report(Results("reduced", ()))
