"""The collective risk model, and intervals whose ends share their misses."""

import numpy as np
import pytest
import torch
from scipy import stats

from dubito import metrics
from dubito.nn.likelihoods import Rate
from dubito.predictive.conformal import Design
from dubito.predictive.histogram import Bins, HistogramRegression
from dubito.predictive.mixture import Components
from dubito.predictive.rates import Portfolio

COUNTS = Rate(Portfolio(1.0, 0.5, np.log([0.4]), 1.0))
AMOUNTS = Rate(Portfolio(1.0, 50.0, np.log([0.5, 0.8, 0.4]), 1.5))
BOTH = pytest.mark.parametrize("rate", [COUNTS, AMOUNTS], ids=["counts", "amounts"])


def outputs_at(rate, exposures, log_rate=0.0):
    outputs = np.zeros((len(exposures), rate.n_outputs))
    outputs[:, 0], outputs[:, 1] = log_rate, exposures
    return outputs


def mixture_of(rate, *outputs, remoteness=None):
    weights = np.full(len(outputs), 1 / len(outputs))
    return rate.task(None).mixture(Components(np.stack(outputs), weights, 1, remoteness))


def simulated(rate, exposure, rows=200_000):
    """Claim by claim, as the portfolios above describe them."""
    rng = np.random.default_rng(0)
    claims = rng.poisson(0.5 * exposure * rng.gamma(1 / 0.16, 0.16, rows))
    return claims.astype(float) if rate is COUNTS else rng.gamma(claims / 0.64, 64)


def test_a_count_is_negative_binomial_in_training_and_in_the_answers():
    y, exposures = np.array([0.0, 1, 3, 600]), np.array([0.01, 1, 2, 1000])
    truth = stats.nbinom.logpmf(y, 1 / 0.16, 1 / (1 + 0.16 * 0.5 * exposures))
    outputs = outputs_at(COUNTS, exposures)
    assert mixture_of(COUNTS, outputs).log_likelihood(y) == pytest.approx(truth)
    assert COUNTS.log_prob(torch.tensor(outputs), COUNTS.encode(y)).numpy() == pytest.approx(truth)


@BOTH
@pytest.mark.parametrize("exposure", [0.1, 3, 200])
def test_moments_and_quantiles_are_those_of_simulated_claims(rate, exposure):
    y, summary = simulated(rate, exposure), mixture_of(rate, outputs_at(rate, [exposure])).summary()
    assert [summary.mean[0], summary.std[0]] == pytest.approx([y.mean(), y.std()], rel=0.03)
    for level in (0.05, 0.5, 0.9, 0.99):
        (quantile,) = rate.portfolio.quantile(summary.parameters, level)
        assert (y < quantile).mean() - 0.015 < level < (y <= quantile).mean() + 0.015
        below, up_to = rate.portfolio.ranks_around(summary.parameters, np.array([quantile]))
        assert below[0] - 1e-9 <= level <= up_to[0] + 1e-9


@BOTH
def test_the_divergence_is_the_expected_log_ratio(rate):
    y = np.arange(60.0) if rate is COUNTS else np.r_[0, np.geomspace(1e-6, 1e4, 4000)]
    widths = 1 if rate is COUNTS else np.r_[1, np.gradient(y[1:])]
    p, q = (torch.tensor(outputs_at(rate, [1], log_rate)) for log_rate in (0, 0.7))
    log_p, log_q = (rate.log_prob(each, rate.encode(y)).numpy() for each in (p, q))
    masses = widths * np.exp(log_p)
    assert [masses.sum(), masses @ y] == pytest.approx([1, rate.portfolio.mean], rel=1e-3)
    assert float(rate.kl(p, q)) == pytest.approx(masses @ (log_p - log_q), rel=1e-3)


@BOTH
def test_a_remote_row_gets_the_portfolios_rate_at_its_own_exposure(rate):
    parts = (outputs_at(rate, [0.1, 7], log_rate) for log_rate in (2, 3))
    summary = mixture_of(rate, *parts, remoteness=np.full(2, 50.0)).summary()
    assert summary.mean == pytest.approx(rate.portfolio.mean * np.array([0.1, 7]))
    assert summary.epistemic_std == pytest.approx(summary.std)


def test_no_exposure_makes_up_for_another():
    rng, exposures = np.random.default_rng(0), np.repeat([0.01, 0.4, 100], [8000, 1000, 1000])
    y = rng.poisson(0.5 * exposures * rng.gamma(1 / 0.16, 0.16, len(exposures)))
    summary = mixture_of(COUNTS, outputs_at(COUNTS, exposures)).summary()
    task = COUNTS.task(None).with_held_out(summary, y, Design.simple(len(y)), 0.9)
    short, middling, long = task.interval_at(summary.parameters[[0, 8000, -1]], 0.9)
    assert [*short, *middling] == [0, 0, 0, 1]
    assert ((long[0] <= y[-1000:]) & (y[-1000:] <= long[1])).mean() == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("coverage", [0.5, 0.83, 0.9])
@pytest.mark.parametrize("kind", ["floor", "ceiling", "counts"])
def test_a_histogram_covers_what_was_asked_though_a_spike_fills_a_tail(kind, coverage):
    rng = np.random.default_rng(0)
    x = rng.normal(size=8000)
    y = rng.lognormal(0.3 * x, 1).clip(0.5) * (-1 if kind == "ceiling" else 1)
    y = rng.poisson(3 * np.exp(0.5 * x)).astype(float) if kind == "counts" else y
    task = HistogramRegression(Bins.fit(y, np.ones(len(y)), (None, None)))
    outputs = np.outer(0.3 * x * np.sign(y.mean()), np.arange(task.outputs) == 0)  # only roughly
    old, new = (
        task.mixture(Components(o[None], np.ones(1))).summary() for o in np.split(outputs, 2)
    )
    task = task.with_held_out(old, y[:4000], Design.simple(4000), coverage)
    found = metrics.interval_coverage(y[4000:], task.interval_at(new.parameters, coverage))
    assert found == pytest.approx(coverage, abs=0.025)


def test_the_scores_of_rates_are_as_worked_out_by_hand():
    y, mean, exposure = [0, 1, 4], [1, 0.5, 2], [2, 1, 1]  # the first two have one rate
    by_row = 2, 2 * (np.log(2) - 0.5), 2 * (4 * np.log(2) - 2)
    assert metrics.deviance(y, mean, exposure=exposure) == pytest.approx(sum(by_row) / 4)
    under_curve = 0.75 * 0.2 / 2 + 0.25 * (0.2 + 1) / 2
    assert metrics.gini(y, mean, exposure=exposure) == pytest.approx(1 - 2 * under_curve)
    assert metrics.interval_score([0, 5], [[1, 3], [4, 6]], 0.8) == pytest.approx(2 + 10 / 2)
    with pytest.raises(ValueError, match="Choose a power"):
        metrics.deviance(y, mean, power=2)
