import numpy as np
import pandas as pd
import pytest

from dubito.config import Config, FitOptions
from dubito.data.targets import Labels, Quantity
from dubito.data.training import TrainingSet
from dubito.fit.pipeline import fit_model, pose
from dubito.fit.run import Run
from dubito.progress import Silent


def _table(rows, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "a": rng.normal(size=rows),
            "b": rng.lognormal(size=rows),
            "kind": rng.choice(["x", "y", "z"], rows),
        }
    )
    y = 2 * X["a"] + (X["kind"] == "x") + 0.3 * rng.normal(size=rows)
    X.loc[rng.random(rows) < 0.1, "b"] = np.nan
    return X, y


@pytest.fixture(scope="session")
def make_table():
    return _table


@pytest.fixture(scope="session")
def values():
    return TrainingSet.prepare(*_table(300, 0), target_type=Quantity)


@pytest.fixture(scope="session")
def labels():
    X, y = _table(300, 0)
    return TrainingSet.prepare(X, np.digitize(y, [-1, 1]), target_type=Labels)


@pytest.fixture(scope="session")
def fit():
    def fit(data, method, *, progress=None, options=None, **config):
        options = {"method": method, "seed": 0, "config": Config(**config)} | (options or {})
        return fit_model(data, FitOptions(**options), progress or Silent()).model

    return fit


@pytest.fixture(scope="session")
def problem_of():
    def problem_of(data, **options):
        return pose(data, FitOptions(**options), Run(0, Silent()))

    return problem_of
