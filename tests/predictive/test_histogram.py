from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from scipy import integrate

from dubito import metrics
from dubito.predictive.conformal import Design
from dubito.predictive.histogram import Bins, HistogramRegression
from dubito.predictive.mixture import Components
from dubito.predictive.value_task import UNBOUNDED, found_bounds

TARGETS = {
    "counts": lambda rng, n: rng.negative_binomial(0.7, 0.2, n).astype(float),
    "amounts": lambda rng, n: rng.lognormal(5, 1.5, n),
    "claims": lambda rng, n: rng.lognormal(5, 1, n) * (rng.random(n) < 0.2),
    "shares": lambda rng, n: rng.normal(0.5, 0.4, n).clip(0, 1),
    "tails": lambda rng, n: rng.standard_t(2, n),
    "gains": lambda rng, n: rng.normal(size=n) * (rng.random(n) < 0.5),
    "halves": lambda rng, n: rng.integers(1, 6, n) / 2,
}
EVERY = pytest.mark.parametrize("kind", TARGETS)


def task_of(kind, rows=3000):
    y = TARGETS[kind](np.random.default_rng(0), rows)
    bounds = found_bounds(y)
    return HistogramRegression(Bins.fit(y, np.ones(rows), bounds), bounds=bounds), y


def alike(task, rows, spread=0.4, remoteness=None):
    """The same three components for every row."""
    outputs = np.random.default_rng(1).normal(0, spread, (3, 1, task.outputs)).repeat(rows, 1)
    remoteness = None if remoteness is None else np.full(rows, remoteness)
    return task.mixture(Components(outputs, np.array([0.5, 0.3, 0.2]), 1, remoteness))


def sample(task, probabilities, rows):
    rng = np.random.default_rng(2)
    return task.bins.values(rng.choice(len(task.bins), rows, p=probabilities), rng.random(rows))


@EVERY
def test_probabilities_and_densities_add_up_to_one(kind):
    task, _ = task_of(kind)
    edges = task.bins.edges

    def likelihood(y):
        return np.exp(alike(task, len(y), remoteness=0.5).log_likelihood(y))

    if task.bins.is_whole:
        total = likelihood(np.arange(edges[0] + 0.5, edges[-1])).sum()
    else:
        total = likelihood(edges[:-1][np.diff(edges) == 0]).sum() + sum(
            integrate.fixed_quad(likelihood, low, high, n=40)[0] for low, high in pairwise(edges)
        )
    assert total == pytest.approx(1, abs=1e-6)
    assert np.isfinite(alike(task, 3).log_likelihood(np.array([-1e30, 0.123, 1e30]))).all()


@EVERY
def test_moments_and_crps_are_those_of_a_sample(kind):
    task, y = task_of(kind)
    mixture = alike(task, 1, remoteness=0.5)
    summary = mixture.summary()
    draws = sample(task, summary.parameters[0], 400_000)
    assert summary.mean[0] == pytest.approx(draws.mean(), abs=0.01 * draws.std())
    assert summary.std[0] == pytest.approx(draws.std(), rel=0.04)
    crps = metrics.crps_by_row(y[:1], draws[None])
    assert mixture.losses(y[:1])["crps"] == pytest.approx(crps, rel=0.02)


@EVERY
def test_no_information_and_a_remote_row_both_give_the_training_mean(kind):
    task, y = task_of(kind)
    blank, remote = alike(task, 1, spread=0).summary(), alike(task, 1, remoteness=50).summary()
    assert [blank.mean[0], remote.mean[0]] == pytest.approx([y.mean()] * 2, abs=0.005 * y.std())
    assert remote.epistemic_std == pytest.approx(blank.aleatoric_std)
    assert remote.aleatoric_std[0] < 1e-6 * y.std()


@EVERY
def test_each_tail_of_a_wrong_mixture_is_calibrated_by_itself(kind):
    task, y = task_of(kind)
    summary = alike(task, len(y)).summary()
    task = task.with_held_out(summary, y, Design.simple(len(y)), 0.9)
    levels = [0.05, 0.3, 0.5, 0.95]  # with one answer for all rows, these are the sample's own
    for level, quantile in zip(levels, task.quantiles(summary.parameters, levels)[0], strict=True):
        assert (y < quantile).mean() - 0.002 < level < (y <= quantile).mean() + 0.002


@EVERY
def test_no_edge_or_mean_is_a_lone_row(kind):
    task, y = task_of(kind, rows=150)
    values, counts = np.unique(y, return_counts=True)
    lone = values[(counts == 1) & (values != values.round())]
    assert not np.isclose(np.r_[task.bins.edges, task.bins.means][:, None], lone, 1e-7, 0).any()
    rows = np.bincount(task.bins.locate(y))
    assert rows[rows > 0].min() >= 10


def test_a_value_too_rare_for_a_spike_gets_no_spike_in_the_density():
    y = np.random.default_rng(0).uniform(0, 10, 5000)
    y[:150] = 0
    task = HistogramRegression(Bins.fit(y, np.ones(len(y)), (0, None)))
    assert task.has_density
    assert alike(task, 1, spread=0).log_likelihood(y[:1])[0] < np.log(0.1) + 5


def test_balancing_restores_the_total():
    task, y = task_of("amounts")
    assert alike(task, 1).summary().mean[0] != pytest.approx(y.mean(), rel=0.2)
    task = task.balanced([alike(task, len(y))], y, np.ones(len(y)))
    assert alike(task, 1).summary().mean[0] == pytest.approx(y.mean(), rel=0.1)


def test_fresh_rows_move_the_chance_of_a_spike_only_if_it_has_moved():
    task, y = task_of("claims")
    raw, rng = Components(np.zeros((1, 1000, task.outputs)), np.ones(1)), np.random.default_rng(4)
    ones = np.ones(1000)
    same = task.recalibrated(raw, TARGETS["claims"](rng, 1000), ones)
    moved = task.recalibrated(raw, rng.lognormal(5, 1, 1000) * (rng.random(1000) < 0.5), ones)
    zero = [alike(each, 1, spread=0).probabilities[0, 0] for each in (same, moved)]
    assert zero == pytest.approx([0.8, 0.5], abs=0.04)
    for each in (task, replace(task, bounds=UNBOUNDED)):  # a target may lie beyond the bins
        assert each.recalibrated(raw, np.r_[-1, y[:999]], ones).temperature > 0


@pytest.mark.parametrize(
    ("y", "bounds"),
    [
        (np.linspace(-1, 1, 50), (None, None)),
        (np.linspace(3, 9, 50), (0, None)),
        (np.linspace(-9, -3, 50), (None, 0)),
        (np.linspace(0.2, 0.7, 50), (0, 1)),
        (np.arange(100) % 5 + 1.0, (1, 5)),
        (np.linspace(3, 9, 10), (None, None)),
    ],
)
def test_bounds_are_found_from_the_sign_and_from_piles_at_the_ends(y, bounds):
    assert found_bounds(y) == bounds
