import numpy as np
import pytest
from scipy.stats import entropy

from dubito.data.targets import Labels, Quantity
from dubito.data.training import TrainingSet


def spirals(rows, seed):
    rng = np.random.default_rng(seed)
    t, arm = 4 * np.pi * np.sqrt(rng.random(rows)), np.arange(rows) % 2
    points = (2 * arm - 1)[:, None] * t[:, None] * np.column_stack([np.cos(t), np.sin(t)])
    return points + 0.2 * rng.normal(size=points.shape), arm


def three_clusters():
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(*ends, 100) for ends in ((-1, 0), (1.7, 2.5), (4, 5))])
    y = x - 0.1 * x**2 + np.cos(np.pi * x / 2) + 0.25 * rng.normal(size=300)
    return TrainingSet.prepare(x[:, None], y, target_type=Quantity)


@pytest.mark.slow
def test_the_chosen_depth_does_not_follow_the_depth_allowed(fit):
    data = TrainingSet.prepare(*spirals(200, 0), target_type=Labels)
    search = {"widths": [0.2], "depth_prior": "decaying", "prune": "near_max"}
    search |= {"epochs": 400, "learning_rate": 0.01}
    models = [fit(data, "dun", max_depth=allowed, **search) for allowed in (15, 50)]
    shallow, deep = (len(model.architecture.layers) for model in models)
    assert abs(shallow - deep) <= 2
    assert 1 < deep < 15
    X, y = spirals(1000, 1)
    assert all((model.predict(X) == y).mean() > 0.9 for model in models)


@pytest.mark.slow
def test_epistemic_spread_is_larger_between_and_beyond_the_clusters(fit):
    model = fit(three_clusters(), "dun")

    def spread(*stretches):
        x = np.concatenate([np.linspace(*ends, 20) for ends in stretches])
        return model.assess(x[:, None])["epistemic_std"].mean()

    inside = spread((-0.9, -0.1), (1.8, 2.4), (4.1, 4.9))
    assert spread((0.5, 1.2), (3.0, 3.5)) > 1.3 * inside
    assert spread((-4, -2), (6, 8)) > 2 * inside


@pytest.mark.slow
def test_the_marginal_likelihood_collapses_the_posterior_and_the_elbo_does_not(fit, values):
    elbo, marginal = (
        entropy(fit(values, "dun", epochs=60, depth_objective=objective).record.depth_posterior)
        for objective in ("elbo", "marginal")
    )
    assert marginal < 0.1
    assert elbo > 1
