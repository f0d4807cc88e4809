import numpy as np
import onnxruntime
import pytest

from dubito.arrays import group_maxima, looked_up, where_needed
from dubito.tracing import Graph, declared, tensor_type

VALUES = np.random.default_rng(0).integers(-6, 7, (9, 5)) / 2  # with ties
EDGES = np.array([-2, -1, -1, 0.5, 2.5])


def traced(formula):
    graph = Graph()
    result = formula(declared(graph, "x", np.float64, 5))
    graph.output(
        "y", result.name, [f"axis_{i}" for i in range(result.ndim)], tensor_type(result.dtype)
    )
    return onnxruntime.InferenceSession(graph.serialise()).run(None, {"x": VALUES})[0]


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: np.searchsorted(EDGES, x),
        lambda x: np.searchsorted(EDGES[:3], x, side="right"),
        lambda x: np.hypot(1e300 * x, 1e299 * x[:, ::2].sum(axis=1, keepdims=True)),
        lambda x: np.cos(x) + np.sinh(x) * np.cosh(x) - np.expm1(x) + np.log1p(x**2) + x % 2,
        lambda x: np.searchsorted(np.linspace(-2, 2, 289).round(1), x[:, 0]),
        lambda x: np.searchsorted(np.linspace(-2, 2, 300).round(1), x, side="right"),
        lambda x: np.column_stack([*x.T, np.sign(x @ EDGES)])[:, np.arange(24) % 6].clip(-2, 1),
        lambda x: where_needed(x[:, 0] > 0, lambda: np.exp(x) + 1, x + 1),
        lambda x: where_needed(x[:, 0] > 9, lambda: np.exp(x) + 1, x + 1),
        lambda x: np.column_stack([x.argmax(axis=1), x.argmin(axis=1), (x > 0).sum(axis=1)]),
        lambda x: np.repeat(x.T[1:], 2, axis=0)[None, 3].reshape(-1, 1),
        lambda x: EDGES[None] @ x.T,
        lambda x: (x @ VALUES.T + VALUES[:, 0] + 1) * (x @ VALUES.T + x[:, :1]) - x @ VALUES.T,
        lambda x: (x @ EDGES[:, None] + EDGES).T * (VALUES[:5] @ x.T + x.sum(axis=1)),
        lambda x: group_maxima(x, np.array([1, 0, 1, 2, 1])),
        lambda x: looked_up(np.where((x > 0) & ~(x >= 2), 3, x < -1), EDGES),
    ],
)
def test_a_formula_gives_what_numpy_gives(formula):
    found, expected = traced(formula), formula(VALUES)
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize(
    "formula", [len, list, np.asarray, np.tan, np.median, lambda x: x if x.max(axis=0) else -x]
)
def test_what_cannot_be_exported_is_never_frozen_as_a_constant(formula):
    with pytest.raises(TypeError):
        traced(formula)


def test_group_maxima_against_a_loop():
    groups = np.array([1, 0, 1, 2, 1])
    expected = [VALUES[:, groups == group].max(axis=1) for group in range(3)]
    np.testing.assert_array_equal(group_maxima(VALUES, groups).T, expected)
