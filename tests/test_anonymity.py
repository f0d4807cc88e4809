"""No number in a model file is one row's cell or target in disguise."""

import numpy as np
import pandas as pd
import pytest

import dubito
from dubito.anonymity import shared_mean, shared_moments

ROWS = 400
RNG = np.random.default_rng(0)
ORDINARY = {
    "zeros": np.r_[np.zeros(ROWS - 6), RNG.uniform(100, 900, 5)],
    "levels": RNG.integers(4, size=ROWS - 1).astype(float),
    "normal": RNG.normal(50, 10, ROWS - 1),
}


def fitted(X, y, tmp_path):
    config = dubito.Config(epochs=1)
    model = dubito.Regressor(method="plain", config=config, false_alarm=0.05, random_state=0)
    model.fit(X, y).save(tmp_path / "model.dubito")
    return dubito.load(tmp_path / "model.dubito")._model


def test_the_ends_of_a_column_are_the_same_whatever_its_most_extreme_cell(tmp_path):
    def ends(extreme):
        X = pd.DataFrame({name: np.r_[extreme, cells] for name, cells in ORDINARY.items()})
        model = fitted(X, np.arange(ROWS) % 7.3, tmp_path)
        region, ranges = model.network.domain.region, model.detector.signals[0]
        profile = model.profile.table
        usual = np.sort(profile.prototype_numbers, axis=0)
        return np.r_[region.high, ranges.high, profile.edges[:, -1], *usual]

    assert np.array_equal(ends(1234.5), ends(87_654_321.0))


@pytest.mark.parametrize("others", [*ORDINARY.values(), np.zeros(ROWS - 1)], ids=[*ORDINARY, "0"])
def test_an_extreme_target_can_move_and_leave_the_stored_moments_as_they_are(others, tmp_path):
    def moments(extreme):
        X = pd.DataFrame({"x": np.linspace(0, 1, ROWS)})
        task = fitted(X, np.r_[extreme, others], tmp_path).task
        if hasattr(task, "bins"):
            return *task.bins.means, *task.bins.edges
        return task.transform.center, task.transform.scale, task.marginal.mean, task.marginal.std

    assert moments(7_654_321) == moments(7_654_000)


def test_blurring_costs_less_than_one_row_does():
    values = RNG.lognormal(size=(200, 50))
    assert (abs(shared_mean(values) - values.mean(0)) <= np.ptp(values, 0) / 400).all()
    assert shared_mean(np.full(10, 0.1)) == 0.1
    normal, weights = RNG.normal(size=1_000), RNG.random(1_000)
    expected = np.average(normal, weights=weights), np.cov(normal, aweights=weights, ddof=0) ** 0.5
    assert shared_moments(normal, weights) == pytest.approx(expected)
