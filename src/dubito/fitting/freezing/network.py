"""Fixes a trained network's draws, and writes the deterministic function that results as ONNX."""

from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from dubito.fitting.freezing.convolutions import Tap, TrunkWriter
from dubito.fitting.freezing.graph import Graph
from dubito.fitting.freezing.tables import write_table_trunk
from dubito.nn.conv_network import ConvNetwork
from dubito.nn.likelihoods import LOG_STD_RANGE
from dubito.nn.networks import Network
from dubito.nn.stack import Stack, dropout_mask
from dubito.nn.table_networks import TableNetwork
from dubito.nn.variational import VariationalLinear
from dubito.runtime.network import FrozenNetwork

_LEAST_WEIGHT = 1e-30  # an exact posterior underflows, and the mixture takes logarithms


class FrozenLayer(NamedTuple):
    """One layer of the head. A layer that is not random has a single draw."""

    weight: Tensor  # [member, draw, in, out]
    bias: Tensor  # [member, draw, 1, out]


class _Trunk(NamedTuple):
    """Names of values in the graph."""

    exits: list[str]  # [member, 1, draw, row, width] each
    taps: list[Tap]
    draws: int
    shortcut: str | None


@torch.no_grad()
def freeze(network: Network, draws: int, generator: torch.Generator) -> FrozenNetwork:
    """The network under `draws` fixed samples of whatever is random in it."""
    graph, head = Graph(), draw_head(network.head, draws, generator)
    trunk = _write_trunk(graph, network, draws, generator)
    draws, members = max(trunk.draws, head[-1].weight.shape[1]), network.architecture.members
    q = network.posterior.probs.double().clamp(min=_LEAST_WEIGHT)
    weights = q.repeat_interleave(draws).repeat(members)  # [member, depth, draw], flat
    feature_groups = _write_head(graph, network, trunk, head, len(weights))
    parameters = {name: value.numpy().copy() for name, value in network.state_dict().items()}
    return FrozenNetwork(
        graph.serialise(), (weights / weights.sum()).numpy(), members, parameters, feature_groups
    )


@torch.no_grad()
def bare_graph(network: Network, generator: torch.Generator) -> bytes:
    """One draw at the last depth, with no features: what the uncertainty's cost is measured by."""
    graph, head = Graph(), draw_head(network.head, 1, generator)
    trunk = _write_trunk(graph, network, 1, generator)
    outputs, _ = _write_outputs(graph, network, trunk._replace(exits=trunk.exits[-1:]), head)
    shape = [network.architecture.members, -1, network.likelihood.n_outputs]
    graph.output("outputs", graph.op("Reshape", outputs, shape), [shape[0], "row", shape[2]])
    return graph.serialise()


@torch.no_grad()
def draw_head(head: Stack, draws: int, generator: torch.Generator) -> list[FrozenLayer]:
    """Sample each variational layer. A dropout mask becomes part of the next layer's weights."""
    frozen = []
    for i, dense in enumerate(head.layers):
        weight, bias = dense.mean.weight[:, None], dense.mean.bias[:, None]
        if isinstance(dense.layer, VariationalLinear):
            weight, bias = dense.layer.sample_weights(draws, generator=generator)
        if head.dropout and i > 0:
            shape = (len(weight), draws, weight.shape[2], 1)
            weight = weight * dropout_mask(shape, head.dropout, generator)
        frozen.append(FrozenLayer(weight, bias))
    return frozen


def _write_trunk(graph: Graph, network: Network, draws: int, generator: torch.Generator) -> _Trunk:
    if isinstance(network, ConvNetwork):
        return _Trunk(*TrunkWriter(graph, network, draws, generator).write(), shortcut=None)
    assert isinstance(network, TableNetwork)
    exits, shortcut = write_table_trunk(graph, network)
    return _Trunk(exits, [], 1, shortcut)


def _write_outputs(
    graph: Graph, network: Network, trunk: _Trunk, head: list[FrozenLayer]
) -> tuple[str, str]:
    """The outputs, and what the last layer reads: [member, depth, draw, row, width] each."""
    # The draw axis stays 1 until a layer has several, so everything before that layer runs once.
    parts, draws = trunk.exits, trunk.draws
    for layer, frozen in zip_longest(network.architecture.head, head):
        hidden = parts
        # Exits are joined only after a layer has narrowed them, which spares a wide copy.
        joined = graph.op("Concat", *_write_layer(graph, parts, draws, frozen), axis=1)
        parts = [graph.activation(layer.activation, joined) if layer else joined]
        draws = max(draws, frozen.weight.shape[1])
    outputs = parts[0]
    if trunk.shortcut:
        outputs = graph.op("Add", outputs, trunk.shortcut)
    return _with_noise(graph, network, outputs), hidden[-1]


def _write_layer(graph: Graph, parts: list[str], draws: int, layer: FrozenLayer) -> list[str]:
    """The layer on each of `parts` [member, depth, `draws`, row, in]."""
    members, own_draws, _, width = layer.weight.shape
    if draws > 1 or members > 1 or own_draws == 1:
        weight, bias = (graph.constant(_without_lone_axes(part[:, None])) for part in layer)
        return [graph.affine(x, weight, bias) for x in parts]
    # One wide product serves all the draws.
    each_draw = (part[0].expand(own_draws, -1, -1) for part in layer)
    weight, bias = (graph.constant(part.transpose(0, 1).flatten(1)) for part in each_draw)
    split = (
        graph.op("Reshape", graph.affine(x, weight, bias), [0, 0, -1, own_draws, width])
        for x in parts
    )
    return [graph.op("Transpose", x, perm=[0, 1, 3, 2, 4]) for x in split]


def _without_lone_axes(weight: Tensor) -> Tensor:
    """A plain matrix where that will do: ONNX Runtime lays those out once, not at every call."""
    return weight[0, 0, 0] if weight.shape[:3].numel() == 1 else weight


def _write_head(
    graph: Graph, network: Network, trunk: _Trunk, head: list[FrozenLayer], components: int
) -> tuple[int, ...]:
    """Write the graph's outputs, and return the widths of the parts of `features`."""
    outputs, hidden = _write_outputs(graph, network, trunk, head)
    n_outputs = network.likelihood.n_outputs
    flat = graph.op("Reshape", outputs, [components, -1, n_outputs])
    graph.output("outputs", flat, [components, "row", n_outputs])
    for index in (0, -1, 0):  # the first member, at its full depth, under its first draw
        hidden = graph.op("Gather", hidden, torch.tensor(index), axis=0)
    names, widths = zip(*trunk.taps, Tap(hidden, head[-1].weight.shape[2]), strict=True)
    graph.output("features", graph.op("Concat", *names, axis=1), ["row", sum(widths)])
    return widths


def _with_noise(graph: Graph, network: Network, outputs: str) -> str:
    """`Network._with_noise`, and then the bounds that the likelihood puts on the noise."""
    if not network.log_noise.numel():
        return outputs
    n_means = network.likelihood.n_outputs - network.log_noise.shape[1]
    means = graph.op("Slice", outputs, [0], [n_means], [-1])
    constant = network.log_noise[:, None, None, None]
    if network.architecture.noise == "input":
        varying = graph.op("Slice", outputs, [n_means], [network.n_computed], [-1])
        excess = graph.op("Softplus", graph.op("Sub", varying, constant))
        log_std = graph.op("Add", excess, constant)
    else:
        log_std = graph.op("Expand", constant, graph.op("Shape", means))
    return graph.op("Concat", means, graph.op("Clip", log_std, *LOG_STD_RANGE), axis=-1)
