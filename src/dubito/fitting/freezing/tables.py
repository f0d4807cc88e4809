"""The trunk and the shortcut of a network for tables, as ONNX."""

from dubito.fitting.freezing.embedding import EmbeddingWriter
from dubito.fitting.freezing.graph import Graph
from dubito.nn.table_networks import (
    DepthNetwork,
    JointNetwork,
    NormalisedBlock,
    SearchedBlock,
    TableNetwork,
)


def write_table_trunk(graph: Graph, network: TableNetwork) -> tuple[list[str], str | None]:
    """Each exit [member or 1, 1, 1, row, width], and any shortcut [member, 1, 1, row, output]."""
    first, shortcut = _write_stem(EmbeddingWriter(graph, network.embedding), network)
    stream = [first]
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
    exits = [graph.op("Unsqueeze", x, [1, 2]) for x in stream]
    return exits, shortcut and graph.op("Unsqueeze", shortcut, [1, 2])


def _write_stem(writer: EmbeddingWriter, network: TableNetwork) -> tuple[str, str | None]:
    """What the first block sees, and any shortcut: [member or 1, row, width] each."""
    if isinstance(network, JointNetwork):
        layers = (network.stem, network.shortcut)
        stem, shortcut = writer.affines([(network.gated(layer), layer.bias) for layer in layers])
        return stem, shortcut
    if isinstance(network, DepthNetwork):
        return writer.affines([(network.stem.weight, network.stem.bias)])[0], None
    return writer.graph.op("Unsqueeze", writer.features(), [0]), None
