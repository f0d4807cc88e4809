"""Fixes a trained network's draws, and writes the deterministic function that results as ONNX."""

from typing import NamedTuple

import torch
from onnx import TensorProto
from torch import Tensor

from dubito.fitting.graph import Graph
from dubito.nn.embedding import SOFTENING, TableEmbedding
from dubito.nn.likelihoods import LOG_STD_RANGE
from dubito.nn.networks import DepthNetwork, JointNetwork, Network, NormalisedBlock, SearchedBlock
from dubito.nn.stack import Stack, dropout_mask
from dubito.nn.variational import VariationalLinear
from dubito.runtime.network import FrozenNetwork

_LEAST_WEIGHT = 1e-30  # an exact posterior underflows, and the mixture takes logarithms


class FrozenLayer(NamedTuple):
    """One layer of the head. A layer that is not random has a single draw."""

    weight: Tensor  # [member, draw, in, out]
    bias: Tensor  # [member, draw, 1, out]


@torch.no_grad()
def freeze(network: Network, draws: int, generator: torch.Generator) -> FrozenNetwork:
    """The network under `draws` fixed samples of whatever is random in it."""
    head = draw_head(network.head, draws, generator)
    draws = head[-1].weight.shape[1]
    members = network.architecture.members
    q = network.posterior.probs.double().clamp(min=_LEAST_WEIGHT)
    weights = q.repeat_interleave(draws).repeat(members)  # [member, depth, draw], flat
    parameters = {name: value.numpy() for name, value in network.state_dict().items()}
    graph = _write_graph(network, head, len(weights))
    return FrozenNetwork(graph, (weights / weights.sum()).numpy(), members, parameters)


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


def _write_graph(network: Network, head: list[FrozenLayer], components: int) -> bytes:
    graph = Graph()
    features = _embed(graph, network.embedding)
    # [member, depth, draw, row, width]. The draw axis stays 1 until a layer has several draws,
    # so everything before that layer runs once.
    exits = [graph.op("Unsqueeze", x, [1, 2]) for x in _exits(graph, network, features)]
    hidden = graph.op("Concat", *exits, axis=1)
    for layer, (weight, bias) in zip(network.architecture.head, head, strict=False):
        hidden = graph.affine(hidden, weight[:, None], bias[:, None])
        hidden = graph.activation(layer.activation, hidden)
    outputs = graph.affine(hidden, head[-1].weight[:, None], head[-1].bias[:, None])
    if isinstance(network, JointNetwork):
        plain = graph.op("Slice", features, [0], [network.embedding.plain_width], [1])
        shortcut = graph.affine(plain, network.gated(network.shortcut), network.shortcut.bias)
        outputs = graph.op("Add", outputs, graph.op("Unsqueeze", shortcut, [1, 2]))
    outputs = _with_noise(graph, network, outputs)

    n_outputs = network.likelihood.n_outputs
    flat = graph.op("Reshape", outputs, [components, -1, n_outputs])
    graph.output("outputs", flat, [components, "row", n_outputs])
    for index in (0, -1, 0):  # the first member, at its full depth, under its first draw
        hidden = graph.op("Gather", hidden, torch.tensor(index), axis=0)
    graph.output("features", hidden, ["row", head[-1].weight.shape[2]])
    return graph.serialise()


def _embed(graph: Graph, embedding: TableEmbedding) -> str:
    """`TableEmbedding.forward`: [row, feature]."""
    parts = []
    if embedding.n_numbers:
        raw = graph.input("numbers", TensorProto.FLOAT, embedding.n_numbers)
        missing = graph.op("IsNaN", raw)
        numbers = graph.op("Where", missing, 0.0, raw)
        parts.append(
            graph.op("Mul", graph.op("Asinh", graph.op("Div", numbers, SOFTENING)), SOFTENING)
        )
    if len(embedding.gappy):
        flags = graph.op("Gather", missing, embedding.gappy, axis=1)
        parts.append(graph.op("Cast", flags, to=TensorProto.FLOAT))
    if embedding.n_categories:
        codes = graph.input("codes", TensorProto.INT64, embedding.n_categories)
        by_level = graph.op("Gather", codes, embedding.level_columns, axis=1)
        one_hot = graph.op("Equal", by_level, embedding.levels)
        parts.append(graph.op("Cast", one_hot, to=TensorProto.FLOAT))
    if len(embedding.ramp_columns):
        by_ramp = graph.op("Gather", numbers, embedding.ramp_columns, axis=1)
        past_start = graph.op("Sub", by_ramp, embedding.ramp_starts)
        parts.append(graph.op("Clip", graph.op("Mul", past_start, embedding.ramp_slopes), 0.0, 1.0))
    centred = graph.op("Sub", graph.op("Concat", *parts, axis=1), embedding.centre)
    return graph.op("Mul", centred, embedding.scale)


def _exits(graph: Graph, network: Network, features: str) -> list[str]:
    """`Network.exits`: [member or 1, row, width] for each depth."""
    if isinstance(network, JointNetwork):
        stream = [graph.affine(features, network.gated(network.stem), network.stem.bias)]
    elif isinstance(network, DepthNetwork):
        stream = [graph.affine(features, network.stem.weight, network.stem.bias)]
    else:
        stream = [graph.op("Unsqueeze", features, [0])]
    for block, layer in zip(network.blocks, network.architecture.blocks, strict=True):
        assert isinstance(block, SearchedBlock | NormalisedBlock)
        update = graph.affine(stream[-1], block.up.weight, block.up.bias)
        update = graph.activation(layer.activation, update)
        if isinstance(block, SearchedBlock):
            update = graph.affine(update, block.down.weight, block.down.bias)
        else:
            scale, shift = block.folded_norm()
            update = graph.op("Add", graph.op("Mul", update, scale), shift)
        stream.append(graph.op("Add", stream[-1], update) if network.architecture.skips else update)
    return stream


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
