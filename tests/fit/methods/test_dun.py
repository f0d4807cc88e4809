import numpy as np
import pytest
from scipy.stats import entropy
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

import dubito
from dubito.cli import main
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito_bench.internals import without_fallback


def spirals(rows, seed):
    rng = np.random.default_rng(seed)
    t, arm = 4 * np.pi * np.sqrt(rng.random(rows)), np.arange(rows) % 2
    points = (2 * arm - 1)[:, None] * t[:, None] * np.column_stack([np.cos(t), np.sin(t)])
    return points + 0.2 * rng.normal(size=points.shape), arm


@pytest.mark.slow
def test_the_chosen_depth_does_not_follow_the_depth_allowed(fit):
    data = TrainingSet.prepare(*spirals(200, 0), target_type=Labels)
    search = {"widths": [0.2], "depth_prior": "decaying", "prune": "near_max"}
    search |= {"epochs": 300, "learning_rate": 0.01}
    models = [fit(data, "dun", max_depth=allowed, **search) for allowed in (15, 30)]
    shallow, deep = (len(model.architecture.layers) for model in models)
    assert abs(shallow - deep) <= 2
    assert 1 < deep < 15
    X, y = spirals(1000, 1)
    assert all((model.predict(X) == y).mean() > 0.9 for model in models)


@pytest.mark.slow
def test_between_clusters_its_depths_disagree():
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(-2, -1, 100), rng.uniform(0.5, 2.5, 100)][:, None]
    process = GaussianProcessRegressor(Matern(0.5, nu=1.5), alpha=0.15**2, optimizer=None)
    y = np.linalg.cholesky(process.kernel(x) + 0.15**2 * np.eye(200)) @ rng.normal(size=200)
    model = without_fallback(dubito.Regressor(method="dun", random_state=0).fit(x, y))
    between = np.linspace(-0.5, 0, 20)[:, None]
    ours = model.assess(between)["epistemic_std"].mean()
    # One fit's doubt is a random function. With large steps it is under a tenth of the process's.
    assert 0.2 < ours / process.fit(x, y).predict(between, return_std=True)[1].mean() < 3
    assert ours > 2 * model.assess(x)["epistemic_std"].mean()


def test_the_depth_posterior_is_an_attribute_and_is_shown(make_table, tmp_path, capsys):
    config = dubito.Config(max_depth=3, epochs=2, depth_prior="decaying", prune="mode")
    model = dubito.Regressor(method="dun", config=config, random_state=0).fit(*make_table(100, 0))
    model.save(path := tmp_path / "model.dubito")
    q = dubito.load(path).depth_posterior_
    assert (len(q), q.sum()) == (4, pytest.approx(1))
    assert q.argmax() == model.architecture_.depth
    main(["show", str(path)])
    lines = capsys.readouterr().out.split("Depth posterior:\n")[1].splitlines()[1:5]
    assert [line.split() for line in lines] == [
        [str(depth), f"{q[depth]:.3f}", *["pruned"] * int(depth > q.argmax())] for depth in range(4)
    ]


@pytest.mark.slow
def test_the_marginal_likelihood_collapses_the_posterior_and_the_elbo_does_not(fit, values):
    elbo, marginal = (
        entropy(fit(values, "dun", epochs=60, depth_objective=objective).record.depth_posterior)
        for objective in ("elbo", "marginal")
    )
    assert marginal < 0.1
    assert elbo > 1
