"""Fixes a trained network's draws, and writes the deterministic function that results as ONNX."""

from typing import NamedTuple

import torch
from torch import Tensor

from dubito.fitting.freezing.convolutions import Tap, TrunkWriter
from dubito.fitting.freezing.graph import Graph
from dubito.fitting.freezing.tables import embed, write_exits, write_shortcut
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
    features = embed(graph, network.embedding)
    exits = write_exits(graph, network, features)
    return _Trunk(exits, [], 1, write_shortcut(graph, network, features))


def _write_head(
    graph: Graph, network: Network, trunk: _Trunk, head: list[FrozenLayer], components: int
) -> tuple[int, ...]:
    """Write the graph's outputs, and return the widths of the parts of `features`."""
    # [member, depth, draw, row, width]. The draw axis stays 1 until a layer has several draws,
    # so everything before that layer runs once.
    hidden = graph.op("Concat", *trunk.exits, axis=1)
    for layer, (weight, bias) in zip(network.architecture.head, head, strict=False):
        hidden = graph.affine(hidden, weight[:, None], bias[:, None])
        hidden = graph.activation(layer.activation, hidden)
    outputs = graph.affine(hidden, head[-1].weight[:, None], head[-1].bias[:, None])
    if trunk.shortcut:
        outputs = graph.op("Add", outputs, trunk.shortcut)
    outputs = _with_noise(graph, network, outputs)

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
