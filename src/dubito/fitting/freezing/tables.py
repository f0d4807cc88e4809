"""The embedding, the trunk and the shortcut of a network for tables, as ONNX."""

from onnx import TensorProto

from dubito.fitting.freezing.graph import Graph
from dubito.nn.embedding import SOFTENING, TableEmbedding
from dubito.nn.networks import Network
from dubito.nn.table_networks import DepthNetwork, JointNetwork, NormalisedBlock, SearchedBlock


def embed(graph: Graph, embedding: TableEmbedding) -> str:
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


def write_exits(graph: Graph, network: Network, features: str) -> list[str]:
    """`Network.exits`: [member or 1, 1, 1, row, width] for each depth."""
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
    return [graph.op("Unsqueeze", x, [1, 2]) for x in stream]


def write_shortcut(graph: Graph, network: Network, features: str) -> str | None:
    """[member, 1, 1, row, output], if the network has one."""
    if not isinstance(network, JointNetwork):
        return None
    plain = graph.op("Slice", features, [0], [network.embedding.plain_width], [1])
    shortcut = graph.affine(plain, network.gated(network.shortcut), network.shortcut.bias)
    return graph.op("Unsqueeze", shortcut, [1, 2])
