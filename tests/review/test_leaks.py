import numpy as np
import pandas as pd
import pytest

from dubito.data.targets import Labels, Quantity
from dubito.data.training import TrainingSet
from dubito.review.baseline import find_leaks


def leaks(columns, y, target_type):
    return set(find_leaks(TrainingSet.prepare(pd.DataFrame(columns), y, target_type=target_type)))


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_any_column_that_decides_the_label_is_found(rate):
    rng = np.random.default_rng(0)
    y = np.sort(rng.random(600) < rate)  # a file sorted by its target must not fool it
    columns = {
        "threshold": y + rng.random(600),
        "code": np.where(y, rng.choice(["a", "c"], 600), "b"),
        "filled": np.where(y, rng.random(600), np.nan),
        "useful": y + rng.normal(0, 0.5, 600),
        "coin": rng.choice(["heads", "tails"], 600),
    }
    assert leaks(columns, y, Labels) == {"threshold", "code", "filled"}


def test_a_function_of_a_quantity_is_found():
    rng = np.random.default_rng(0)
    y = rng.lognormal(0, 2, 600)
    columns = {"tax": np.log(y), "useful": np.log(y) + rng.normal(0, 1, 600)}
    assert leaks(columns, y, Quantity) == {"tax"}


def test_copies_of_rows_are_no_leak():
    x, y = np.tile(np.random.default_rng(0).normal(size=(2, 50)), 40)
    assert not leaks({"x": x}, y, Quantity)
