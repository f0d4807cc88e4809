import json

import numpy as np
import pandas as pd
import pytest

from dubito.data.targets import Labels, Quantity, infer_task, missing_targets
from dubito.errors import InputError
from dubito.runtime.file import Codec


def stored(value):
    """As it comes back from a model file."""
    codec = Codec()
    return codec.decode(json.loads(json.dumps(codec.encode(value))))


@pytest.mark.parametrize(
    "y",
    [
        np.array([10, 2, 10], dtype=np.int16),
        np.array([True, False, True]),
        np.array([1.0, 0.0, 1.0]),
        np.array([" b", " a", " b"], dtype=object),
        np.array(["Aaa", "AAA", "Aaa"], dtype=object),
        np.array(["1", "01", "1"], dtype=object),
    ],
)
def test_labels_keep_their_spelling_and_dtype(y):
    labels = stored(Labels.infer(y))
    assert labels.classes.dtype == y.dtype
    np.testing.assert_array_equal(labels.classes, np.unique(y))
    np.testing.assert_array_equal(labels.classes[labels.encode(y)], y)


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        ([0, 1], ["1.0", " 0"]),
        (["0", "1"], [1.0, 0.0]),
        (["false", "true"], [True, False]),
        ([False, True], ["TRUE", "false"]),
        (["<=50K", ">50K"], [">50K.", "<=50k"]),
        (["<=50K.", ">50K."], [">50K", "<=50K"]),
    ],
)
def test_labels_match_in_another_spelling(trained, given):
    assert Labels.infer(trained).encode(given).tolist() == [1, 0]


def test_careless_spellings_join_the_commonest():
    labels = Labels.infer(["Good", "Good", "GOOD", "Bad", "Bad.", None])
    assert labels.classes.tolist() == ["Bad", "Good"]


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: Labels.infer(["a", "a", None]), "1 class "),
        (lambda: Labels.infer([0.5, 1.5]), "Unknown label type: continuous"),
        (lambda: Labels.infer(range(2000)), "at most 1,000"),
        (lambda: Labels.infer(["a", "b"]).encode(["a", "c"]), "'c' in row 1"),
        (lambda: Labels.infer(np.zeros((3, 2))), "1d array"),
        (lambda: Quantity.infer(["1", "two"]), "'two' in row 1"),
        (lambda: Quantity.infer([1, 2]).encode([1, np.inf]), "inf in row 1"),
        (lambda: Quantity.infer(pd.date_range("2024", periods=3)), "holds dates"),
    ],
)
def test_bad_targets_are_refused(act, message):
    with pytest.raises(InputError, match=message):
        act()


def test_a_quantity_remembers_its_decimal_mark():
    quantity = stored(Quantity.infer(pd.Series(["1,5 €", "2"], name="price")))
    assert quantity.name == "price"
    assert quantity.encode(["1,234"]).tolist() == [1.234]


def test_missing_targets():
    assert missing_targets(["a", "", None, "?", "NA", "None"]).tolist() == [0, 1, 1, 1, 1, 0]
    assert missing_targets(["NA", "EU"]).tolist() == [0, 0]
    assert missing_targets(["1.5", "-", "none"]).tolist() == [0, 1, 1]
    assert missing_targets(["1", "-", "none"]).tolist() == [0, 0, 0]
    assert missing_targets(pd.array([1, None], dtype="Int64")).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (["yes", "no"] * 20, "classification"),
        ([True, False] * 20, "classification"),
        (["0.0", "1", "2", "?"] * 20, "classification"),
        ([f"{code:03}" for code in range(40)], "classification"),
        ([0.5, 1.0] * 20, "regression"),
        (range(40), "regression"),
        ([*map(str, range(40)), "oops"], "regression"),
    ],
)
def test_task(y, task):
    assert infer_task(y)[0] == task
