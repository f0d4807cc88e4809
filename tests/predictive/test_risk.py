import numpy as np
import pytest
from scipy.special import bdtr

from dubito.predictive.risk import RISK, binomial_cdf, least_confidence


def of_rows(confidence, wrong, max_error):
    return least_confidence(confidence, np.ones(len(wrong)), wrong, max_error)


@pytest.mark.parametrize("case", [(0, 9, 0.1), (9, 9, 0.5), (3, 200, 0.05), (4900, 10**5, 0.05)])
def test_the_binomial_tail_is_scipys(case):
    assert binomial_cdf(*case) == pytest.approx(bdtr(*case), rel=1e-8)


def test_the_limit_holds_on_the_population_without_giving_up_much():
    rng, true_errors = np.random.default_rng(0), []
    for _ in range(200):
        confidence = rng.uniform(0.6, 1, 3000)
        least = of_rows(confidence, rng.random(3000) > confidence, 0.1)
        true_errors.append((1 - least) / 2)  # calibrated rows, uniform above the threshold
    assert np.mean(np.array(true_errors) > 0.1) <= RISK  # the plain rate would fail half the time
    assert np.median(true_errors) > 0.07


def test_a_few_faultless_rows_prove_nothing():
    assert of_rows(np.ones(50), np.zeros(50, bool), 0.02) == np.inf
    assert of_rows(np.ones(500), np.zeros(500, bool), 0.02) == 1


def test_tied_rows_are_not_split():
    assert of_rows(np.full(1000, 0.9), np.arange(1000) >= 800, 0.05) == np.inf


def test_confident_errors_do_not_end_the_search():
    assert of_rows(np.linspace(1, 0.5, 2000), np.arange(2000) < 10, 0.05) == 0.5
