import numpy as np
import pandas as pd
import pytest

import dubito


def draw_visits(rows, seed):
    """A rare outcome that is hard to tell, and a cost that is far noisier for the sick."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"dose": rng.normal(size=rows), "ward": rng.choice(["a", "b"], rows)})
    is_sick = rng.random(rows) < 0.15
    relapses = rng.random(rows) < 1 / (1 + np.exp(2.4 - 0.7 * X["dose"]))
    cost = 50 + 10 * X["dose"] + 8 * (X["ward"] == "b") + rng.normal(size=rows) * (2 + 4 * is_sick)
    health = pd.Series(np.where(is_sick, "poor", "good"), name="health")
    return X, pd.Series(np.where(relapses, "yes", "no")), cost, health


@pytest.fixture(scope="session")
def visits():
    return draw_visits


@pytest.fixture(scope="session")
def settings():
    config = dubito.Config(epochs=8, learning_rate=0.01)
    return {"method": "plain", "effort": "quick", "config": config, "random_state": 0}


@pytest.fixture(scope="session")
def relapse_model(settings):
    X, y, _, _ = draw_visits(2500, seed=0)
    with pytest.warns(
        dubito.DubitoWarning, match="label 'yes' is .* predicted.* costs, .* per_class"
    ):
        return dubito.Classifier(**settings).fit(X, y)


@pytest.fixture(scope="session")
def cost_model(settings):
    X, _, y, _ = draw_visits(2500, seed=0)
    return dubito.Regressor(**settings).fit(X, y)
