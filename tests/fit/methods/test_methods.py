import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from dubito.architecture import Layer
from dubito.config import METHODS, Config
from dubito.data.targets import Labels, Quantity
from dubito.data.training import TrainingSet
from dubito.errors import DubitoWarning, InputError
from dubito.fit.budget import Budget
from dubito.fit.workers import torch_settings
from dubito.methods.nas.bilevel import Search
from dubito.methods.nas.space import Space


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_both_tasks(fit, values, labels, make_table, method):
    X, y = make_table(500, 1)
    small = {"auto": {"members": 2, "widths": [0.5]}, "nas": {"widths": [0.5, 1]}}.get(method, {})
    # The best possible are 0.21 and 0.19; knowing nothing gives 2.15 and 1.09.
    assert -fit(values, method, epochs=40, **small).log_likelihood(X, y).mean() < 0.8
    classes = np.digitize(y, [-1, 1])
    assert -fit(labels, method, epochs=40, **small).log_likelihood(X, classes).mean() < 0.4


@pytest.mark.parametrize(
    ("method", "config", "components"),
    [
        ("plain", {}, 1),
        ("ensemble", {}, 10),
        ("ensemble", {"members": 3}, 3),
        ("dropout", {"draws": 4}, 4),
        ("bayes", {"bayesian_layers": 1}, 10),
        ("nas", {"controller": "gate"}, 10),
        ("dun", {"max_depth": 4, "depth_posterior": "exact"}, 5),
    ],
)
def test_the_mixture_has_the_methods_components(
    fit, values, make_table, method, config, components
):
    model = fit(values, method, epochs=2, **config)
    assert len(model.network.component_weights) == components
    if method != "dun":
        epistemic = model.assess(make_table(20, 1)[0])["epistemic_std"]
        assert (epistemic > 0).all() == (components > 1)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "nas"])
def test_a_search_keeps_to_the_space_that_it_is_given(fit, labels, method):
    space = {"widths": [0.25], "activations": ["selu"], "bayesian_layers": 2}
    found = fit(labels, method, epochs=2, **space).architecture
    assert set(found.layers) <= {Layer({"auto": 16, "nas": 8}[method], "selu")}
    assert found.bayesian_layers == 2


@pytest.mark.slow
@pytest.mark.parametrize(("effort", "tail"), [("standard", 1), ("paper", 4)])
def test_a_found_tail_that_learns_little_is_shortened(fit, values, monkeypatch, effort, tail):
    def all_bayesian(search):
        return replace(search.space.base, bayesian_layers=4)

    monkeypatch.setattr(Search, "best", all_bayesian)
    settings = {"epochs": 30, "kl_weight": 3.0, "widths": [1.0]}
    model = fit(values, "nas", options={"effort": effort}, **settings)
    assert model.architecture.bayesian_layers == tail


def test_the_published_search_is_left_uncalibrated(fit, labels):
    model = fit(labels, "nas", options={"effort": "paper"}, epochs=2)
    assert model.task.temperature == 1
    assert model.record.search


@pytest.mark.slow
def test_noise_follows_the_input_unless_it_is_constant(fit):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.1, 1, (1000, 1))
    data = TrainingSet.prepare(x, x[:, 0] * rng.normal(size=1000), target_type=Quantity)
    _, std = fit(data, "plain", epochs=30).mean_and_std([[0.2], [0.9]])
    np.testing.assert_allclose(std, [0.2, 0.9], rtol=0.3)
    _, std = fit(data, "plain", epochs=5, noise="constant").mean_and_std([[0.2], [0.9]])
    assert std[0] == pytest.approx(std[1])


def test_weights_move_the_answer(fit):
    x, y = np.random.default_rng(0).normal(size=(600, 1)), np.arange(600) % 2
    data = TrainingSet.prepare(x, y, target_type=Labels, sample_weight=1 + 8 * y)
    assert fit(data, "plain", epochs=20).probabilities(x)[:, 1].mean() == pytest.approx(
        0.9, abs=0.04
    )


def test_a_skewed_target_is_transformed_only_where_that_helps(problem_of):
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(500, 1)), 0.2 * rng.normal(size=500)

    def knee(X, y):
        data = TrainingSet.prepare(X, y, target_type=Quantity)
        return problem_of(data, method="plain").likelihood.transform.knee

    assert knee(x, np.exp(10 + x[:, 0] + noise)) is not None
    assert knee(x, x[:, 0] + noise) is None
    assert knee(np.exp(x / 2), 20 * np.exp(x[:, 0] / 2) - 20 + noise) is None


@pytest.mark.slow
def test_a_fit_leaves_pytorch_as_it_was(fit, labels):
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    with torch.no_grad(), torch.autocast("cpu"):
        fit(labels, "auto", options={"n_jobs": threads + 1}, epochs=1)
        assert not torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


def test_a_setting_is_never_ignored_in_silence(fit, labels):
    with pytest.warns(DubitoWarning, match="no use for beta"):
        fit(labels, "plain", epochs=1, beta=2)
    with pytest.warns(DubitoWarning, match="no use for noise"):
        fit(labels, "dun", epochs=1, noise="constant")
    with pytest.warns(DubitoWarning, match="no use for draws"):  # a student has one for each fold
        fit(labels, "auto", epochs=1, members=2, widths=[0.25], draws=7)
    with pytest.raises(InputError, match="does not search"):
        fit(labels, "plain", widths=[1, 2])
    with pytest.raises(InputError, match="at most 4"):
        fit(labels, "bayes", bayesian_layers=5)


def test_a_longer_search_slows_its_controller_unless_a_rate_is_given(labels, problem_of):
    def rate(effort, **config):
        problem = problem_of(labels, method="nas", effort=effort, config=Config(**config))
        outliers = problem.training.inputs.take(torch.arange(10))
        search = Search(problem, Space.of(problem, Budget()), outliers, torch.Generator())
        return search.optimisers[1].defaults["lr"]

    assert rate("thorough") == pytest.approx(rate("standard") / 3)
    assert rate("quick") == rate("standard")
    assert rate("standard", epochs=10) == 2e-4
    assert rate("paper") == 1e-3
    assert rate("thorough", controller_rate=0.01) == 0.01


def test_all_cores_means_those_that_the_process_may_use(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {3}, raising=False)
    with torch_settings(torch.device("cpu"), -1):
        assert torch.get_num_threads() == 1
