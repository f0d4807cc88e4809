"""`wrap` is a fit with the method `wrap`, so it takes all that the estimators and `fit` do."""

import numpy as np
import pandas as pd
import pytest
from onnx import parser

import dubito
from dubito import InputError

NETWORK = parser.parse_model("""<ir_version: 7, opset_import: ["" : 12]>
    net (float[N, 2] x) => (float[N, 1] y) <float[2, 1] w = {3, -1}> { y = MatMul(x, w) }""")


def draw(rows, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"a": rng.normal(size=rows), "b": rng.integers(3, size=rows) * 1.0})
    return X, 3 * X["a"] - X["b"] + rng.normal(size=rows)


@pytest.mark.parametrize(
    "arguments",
    [
        {"calibration": draw(200, seed=1)},
        {"calibration": "split"},
        {"sample_weight": 1 + np.arange(300) % 2, "groups": np.arange(300) // 2},
        {"time": np.arange(300)},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_the_arguments_of_fit_work_as_in_fit(arguments):
    X, y = draw(300, seed=0)
    fitted = dubito.Regressor(method="wrap", network=NETWORK, random_state=0).fit(X, y, **arguments)
    wrapped = dubito.wrap(NETWORK, X, y, random_state=0, **arguments)
    pd.testing.assert_frame_equal(wrapped.assess(X), fitted.assess(X))
    assert wrapped.held_out_scores_ == fitted.held_out_scores_


@pytest.mark.parametrize(
    ("keyword", "remedy"),
    [
        ({"subgroups": ["b"]}, "trained network. Leave it out"),
        ({"exposure": "b"}, "leave them out"),
        ({"method": "laplace"}, "as network to Classifier"),
        ({"task": "ranking"}, "classification or regression"),
    ],
)
def test_what_it_cannot_do_is_refused_with_a_remedy(keyword, remedy):
    with pytest.raises(InputError, match=remedy):
        dubito.wrap(NETWORK, *draw(300, seed=0), **keyword)


def test_compare_takes_it_as_a_method():
    scores = dubito.compare(*draw(400, seed=0), "wrap", network=NETWORK, random_state=0)
    assert scores.loc["wrap", "rmse"] == pytest.approx(1, abs=0.2)
