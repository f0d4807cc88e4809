import copy
import itertools
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from dubito.architecture import ACTIVATIONS, Architecture, Layer
from dubito.data.encoded import EncodedTable, TableLayout
from dubito.nn.embedding import TableEmbedding
from dubito.nn.freezing import exported, freeze
from dubito.nn.inputs import TableTensors
from dubito.nn.likelihoods import LOG_STD_RANGE, Categorical, Gaussian
from dubito.nn.table_network import TableNetwork

CHAIN = Architecture(layers=(Layer(8), Layer(12), Layer(6)))
DEPTH = Architecture(family="depth", layers=(Layer(8),) * 3, stream_width=8)
JOINT = Architecture(
    family="joint",
    layers=(Layer(6, "silu"), Layer(10, "elu")),
    stream_width=8,
    tail=Layer(5),
    bayesian_layers=2,
    bins=8,
    members=3,
)
ARCHITECTURES = {
    "every activation": replace(CHAIN, layers=tuple(Layer(8, name) for name in ACTIVATIONS)),
    "ensemble": replace(CHAIN, members=3, noise="constant"),
    "dropout": replace(CHAIN, dropout=0.3),
    "last layers": replace(CHAIN, bayesian_layers=2),
    "all layers": replace(CHAIN, bayesian_layers=4),
    "depth": DEPTH,
    "no skips": replace(DEPTH, skips=False, noise="constant"),
    "joint": JOINT,
    "one member": replace(JOINT, members=1, bayesian_layers=1),
}


def seeded():
    return torch.Generator().manual_seed(0)


def random_network(architecture, table, likelihood):
    generator, embedding = seeded(), TableEmbedding(table, architecture.bins)
    network = TableNetwork(architecture, embedding, likelihood, generator).requires_grad_(False)
    for parameter in network.parameters():
        parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    network(TableTensors.of(table))  # moves the batch norm's statistics
    return network.eval()


def run_graph(frozen, table):
    session = onnxruntime.InferenceSession(frozen.graph)
    feed = {given.name: getattr(table, given.name) for given in session.get_inputs()}
    return session.run(["outputs"], feed)[0]


def naive_passes(network, table, draws):
    """A whole PyTorch pass for each draw: [member, depth, draw, row, output]."""
    head, passes = network.frozen(draws, seeded()).network.head, []
    for draw in range(head[-1].draws):
        fixed = copy.deepcopy(network)
        for dense, layer in zip(fixed.head, head, strict=True):
            for target, drawn in zip(
                (dense.mean.weight, dense.mean.bias), (layer.weight, layer.bias), strict=True
            ):
                target.copy_(drawn[:, 0, draw % layer.draws])
        passes.append(fixed(TableTensors.of(table)))
    return torch.cat(passes, dim=2)


@pytest.mark.parametrize(
    ("name", "likelihood"), list(itertools.product(ARCHITECTURES, [Categorical(3), Gaussian()]))
)
def test_the_graph_equals_ten_whole_pytorch_passes(values, name, likelihood):
    network = random_network(ARCHITECTURES[name], values.inputs, likelihood)
    frozen = freeze(network, 10, seeded(), values.inputs)
    onnx.checker.check_model(onnx.load_from_string(frozen.graph), full_check=True)
    expected = naive_passes(network, values.inputs, 10)
    if likelihood.n_scales:
        expected[..., 1].clamp_(*LOG_STD_RANGE)
    outputs = run_graph(frozen, values.inputs)
    np.testing.assert_allclose(outputs, expected.flatten(0, 2), atol=1e-5, rtol=0)
    by_depth = frozen.component_weights.reshape(expected.shape[:3]).sum(axis=(0, 2))
    np.testing.assert_allclose(by_depth, network.posterior.probs, rtol=1e-5)


@pytest.mark.parametrize("kinds", ["numbers", "categories", "both"])
def test_columns_of_many_features_are_looked_up_to_the_same_effect(kinds):
    rng = np.random.default_rng(0)
    numbers = np.column_stack([rng.normal(size=(300, 2)), rng.integers(5, size=300)])
    numbers[rng.random(numbers.shape) < 0.1] = np.nan
    codes = rng.integers([30, 3, 12], size=(300, 3))
    n, c = 3 * (kinds != "categories"), 3 * (kinds != "numbers")
    layout = TableLayout(("a", "b", "c")[:n], ("d", "e", "f")[:c], (30, 3, 12)[:c])
    table = EncodedTable(numbers[:, :n].astype(np.float32), codes[:, :c], layout)
    network = random_network(replace(JOINT, bins=40), table.take(slice(100)), Categorical(3))
    frozen = freeze(network, 2, seeded(), table)  # later rows lie between the knots, and beyond
    expected = naive_passes(network, table, 2).flatten(0, 2)
    np.testing.assert_allclose(run_graph(frozen, table), expected, atol=1e-5, rtol=0)
    graph = onnx.load_from_string(frozen.graph).graph
    tables = {constant.name for constant in graph.initializer if len(constant.dims) == 2}
    assert any(node.op_type == "Gather" and node.input[0] in tables for node in graph.node)


@pytest.mark.parametrize("name", ["dropout", "last layers"])
def test_the_draws_differ_and_the_trunk_is_stored_once(values, name):
    network = random_network(ARCHITECTURES[name], values.inputs, Categorical(3))
    frozen = freeze(network, 10, seeded(), values.inputs)
    assert len(np.unique(run_graph(frozen, values.inputs)[:, 0, 0])) > 5
    graph = onnx.load_from_string(frozen.graph).graph
    shapes = {constant.name: constant.dims for constant in graph.initializer}
    stored = [np.prod(shapes[node.input[1]]) for node in graph.node if node.op_type == "MatMul"]
    draws = [
        size / dense.mean.weight.numel() for size, dense in zip(stored, network.head, strict=True)
    ]
    assert draws == ([1, 10, 10, 10] if name == "dropout" else [1, 1, 10, 10])


@pytest.mark.parametrize("depth", [0, 1])
def test_pruning_drops_blocks_from_the_graph(values, depth):
    network = random_network(DEPTH, values.inputs, Gaussian())
    whole = run_graph(freeze(network, 1, seeded(), values.inputs), values.inputs)
    network.posterior.logits[depth] = 9
    network.prune("mode")
    frozen = freeze(network, 1, seeded(), values.inputs)
    operators = [node.op_type for node in onnx.load_from_string(frozen.graph).graph.node]
    assert operators.count("Relu") == depth
    np.testing.assert_allclose(run_graph(frozen, values.inputs), whole[: depth + 1], atol=1e-6)


@pytest.mark.slow
def test_the_graph_written_directly_answers_as_pytorchs_own_export(values):
    network, table = random_network(JOINT, values.inputs, Gaussian()), values.inputs
    example = {name: torch.from_numpy(part) for name, part in table.take(slice(3)).feeds().items()}
    theirs = exported(network.frozen(2, seeded()), example, ["outputs", "features"])
    ours = freeze(network, 2, seeded(), table).graph
    for found, expected in zip(
        *(
            onnxruntime.InferenceSession(g).run(None, table.feeds())
            for g in (ours, theirs.SerializeToString())
        ),
        strict=True,
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)
