import pytest

from dubito_bench.results import Results
from dubito_bench.suites import shift


@pytest.mark.slow
def test_the_fallback_is_measured_against_the_same_fit_without_it(workspace):
    fit = {"method": "plain", "effort": "quick", "config": {"epochs": 20}}
    figures = shift.between_clusters(workspace, 0, "matern", fit)
    assert figures["own_epistemic"] == 0 < figures["epistemic"]
    scores = shift.both_ways(workspace, 0, "yacht", fit, gap=False)
    assert scores["nll"] == pytest.approx(scores["own_nll"], abs=0.1)


def test_without_results_no_aim_is_met():
    assert "| met |" not in shift.SUITE.report(Results("reduced", ()))
