"""Models around a stand-in network: random hidden layers under linear heads, with no torch."""

import numpy as np
import pandas as pd
import pytest
from onnx import TensorProto, helper, numpy_helper
from sklearn.linear_model import LogisticRegression, Ridge

from dubito.architecture import Architecture, Layer
from dubito.data.splits import assign_folds
from dubito.data.targets import Labels, Quantity
from dubito.data.training import TrainingSet
from dubito.predictive.classification import Classification
from dubito.predictive.gaussian import Regression, TargetTransform
from dubito.review.evidence import Evidence
from dubito.runtime.calibrating import assemble
from dubito.runtime.labelled import HeldOut
from dubito.runtime.network import FrozenNetwork
from dubito.runtime.record import FitRecord

WIDTH = 32


def freeze(layout, constants):
    """outputs[m] = tanh(numbers @ first[m] + the codes' embeddings) @ head[m] + bias[m]"""
    node, port = helper.make_node, helper.make_tensor_value_info
    inputs = [port("numbers", TensorProto.FLOAT, ["row", len(layout.number_sources)])]
    nodes = [
        node("IsNaN", ["numbers"], ["gap"]),
        node("Where", ["gap", "zero", "numbers"], ["filled"]),
        node("MatMul", ["filled", "first"], ["linear"]),
    ]
    terms = ["linear", "shift"]
    if layout.cardinalities:
        inputs.append(port("codes", TensorProto.INT64, ["row", len(layout.cardinalities)]))
        nodes += [
            node("Add", ["codes", "starts"], ["levels"]),
            node("Gather", ["embedding", "levels"], ["embedded"], axis=1),
            node("ReduceSum", ["embedded", "category_axis"], ["summed"], keepdims=0),
        ]
        terms.append("summed")
    nodes += [
        node("Sum", terms, ["total"]),
        node("Tanh", ["total"], ["hidden"]),
        node("MatMul", ["hidden", "head"], ["product"]),
        node("Add", ["product", "bias"], ["outputs"]),
        node("Gather", ["hidden", "member_0"], ["features"], axis=0),
    ]
    tensors = {name: np.asarray(value, np.float32) for name, value in constants.items()}
    fixed = {
        "zero": np.float32(0),
        "member_0": np.int64(0),
        "category_axis": np.array([2]),
        "starts": np.cumsum([0, *layout.cardinalities])[:-1],
    }
    initializers = [numpy_helper.from_array(np.asarray(v), k) for k, v in (tensors | fixed).items()]
    outputs = [port(name, TensorProto.FLOAT, None) for name in ("outputs", "features")]
    graph = helper.make_graph(nodes, "stand-in", inputs, outputs, initializers)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
    members = len(tensors["head"])
    return FrozenNetwork(model.SerializeToString(), np.full(members, 1 / members), members)


def fit_logits(hidden, labels, classes, boldness):
    fitted = LogisticRegression(solver="newton-cholesky").fit(hidden, labels)
    head = np.vstack([fitted.coef_.T, fitted.intercept_])
    assert len(fitted.classes_) == classes
    return boldness * (np.hstack([0 * head, head]) if classes == 2 else head)


def fit_gaussian(hidden, z, boldness):
    fitted = Ridge(0.1).fit(hidden, z)
    head = np.zeros((WIDTH + 1, 2))
    head[:, 0] = [*fitted.coef_, fitted.intercept_]
    head[-1, 1] = np.log(np.std(z - fitted.predict(hidden)) / boldness + 1e-6)
    return head


def fit_stand_in(
    X, y, *, folds=True, boldness=1.0, knee=None, seed=0, sample_weight=None, groups=None, **options
):
    """Four members, cross-validated or with a quarter held out. `boldness` is overconfidence."""
    rng, members = np.random.default_rng(seed), 4
    is_number = np.asarray(y).dtype.kind == "f"
    data = TrainingSet.prepare(
        X,
        y,
        target_type=Quantity if is_number else Labels,
        sample_weight=sample_weight,
        groups=groups,
    )
    if (unfamiliar := options.pop("unfamiliar", None)) is not None:
        data = data.with_unfamiliar(unfamiliar)
    table, layout, transform = data.inputs, data.inputs.layout, None
    if is_number:
        bent = TargetTransform(0, 1, knee).forward(data.targets)
        transform = TargetTransform(bent.mean(), bent.std(), knee)
    fold = assign_folds(data.groups, None if is_number else data.targets, members, rng)
    numbers = np.nan_to_num(table.numbers)
    scale = 0.6 / np.sqrt(numbers.shape[1] + table.codes.shape[1])
    first = rng.normal(0, scale, (members, numbers.shape[1], WIDTH))
    embedding = rng.normal(0, scale, (members, sum(layout.cardinalities), WIDTH))
    shift = rng.normal(0, 0.5, (members, 1, WIDTH))
    levels = table.codes + np.cumsum([0, *layout.cardinalities])[:-1]
    heads = []
    for member in range(members):
        rows = fold != (member if folds else 0)
        summed = embedding[member][levels[rows]].sum(axis=1)
        hidden = np.tanh(numbers[rows] @ first[member] + summed + shift[member])
        heads.append(
            fit_gaussian(hidden, transform.forward(data.targets[rows]), boldness)
            if is_number
            else fit_logits(hidden, data.targets[rows], len(data.target.classes), boldness)
        )
    heads = np.array(heads)
    constants = {"first": first, "embedding": embedding, "shift": shift}
    network = freeze(layout, constants | {"head": heads[:, :-1], "bias": heads[:, -1:]})
    every_row = HeldOut(np.arange(len(fold)), fold[:, None])
    return assemble(
        data,
        network,
        architecture=Architecture(layers=(Layer(WIDTH),), members=members),
        task=Regression(transform) if is_number else Classification(data.target.classes),
        held_out=every_row if folds else HeldOut(np.flatnonzero(fold == 0), None),
        record=FitRecord(method="auto", effort="quick", seed=seed, rows=len(fold), repeated_rows=0),
        **{"coverage": 0.9, "false_alarm": 0.05} | options,
    )


def draw_people(rows, seed):
    """A table whose weight follows from its height, a noisy label, and a noisy number."""
    rng = np.random.default_rng(seed)
    height, age, noise = rng.normal(size=(3, rows))
    city = rng.choice(["Lyon", "Graz", "Porto"], rows)
    table = pd.DataFrame(
        {
            "height": 170 + 10 * height,
            "weight": 70 + 10 * height + 2 * noise,
            "age": 45 + 10 * age,
            "city": city,
        }
    )
    signal = 1.5 * height + age + (city == "Graz")
    labels = np.where(signal + rng.logistic(size=rows) > 0, "yes", "no")
    return table, labels, 100 + 10 * signal + 5 * rng.normal(size=rows)


@pytest.fixture(scope="session")
def fit():
    return fit_stand_in


@pytest.fixture(scope="session")
def evaluate():
    def scores(model, X, y, *, ood=None, positive_label=None, **options):
        asked = {"policy": model.policy(**options), "ood": ood, "positive_label": positive_label}
        return Evidence.of_new_rows(model, X, y, **asked).scores

    return scores


@pytest.fixture(scope="session")
def people():
    return draw_people


@pytest.fixture(scope="session")
def classifier():
    table, labels, _ = draw_people(3000, seed=1)
    return fit_stand_in(table, labels, boldness=3)


@pytest.fixture(scope="session")
def regressor():
    table, _, values = draw_people(3000, seed=1)
    return fit_stand_in(table, values, boldness=3, folds=False)


@pytest.fixture(scope="session")
def skewed_regressor():
    table, _, values = draw_people(1000, seed=1)
    return fit_stand_in(table, np.exp(values / 15), knee=1.0)


@pytest.fixture(params=["classifier", "regressor", "skewed_regressor"])
def model(request):
    return request.getfixturevalue(request.param)
