"""The trunk of a network for images, as ONNX.

Members, or draws, lie side by side along the channels as the groups of a convolution. There is one
copy until the first layer that needs more, so everything before that layer runs once.
"""

from typing import NamedTuple

import torch
from onnx import TensorProto
from torch import Tensor

from dubito.architecture import ConvBlock
from dubito.fitting.freezing.graph import Graph
from dubito.nn.conv_network import Block, ConvNetwork, NormedConv
from dubito.nn.convolution import VariationalConv2d
from dubito.nn.stack import dropout_mask

_MOST_TAPS = 4  # blocks whose channel statistics go to the novelty score


class Maps(NamedTuple):
    """Feature maps in the graph: [row, copy * channel, h, w]."""

    name: str
    copies: int
    channels: int


class Tap(NamedTuple):
    """Features for the novelty score: [row, width]."""

    name: str
    width: int


class TrunkWriter:
    """Writes `ConvNetwork.exits` under fixed draws, with each batch norm folded away."""

    def __init__(
        self, graph: Graph, network: ConvNetwork, draws: int, generator: torch.Generator
    ) -> None:
        self.graph, self.network, self.draws, self.generator = graph, network, draws, generator
        self.members = network.architecture.members

    def write(self) -> tuple[list[str], list[Tap], int]:
        """Each exit [member, 1, draw, row, width], the taps, and the number of draws."""
        network, x = self.network, self._standardised_images()
        exits, blocks = [], []
        wired = network.wired(network.architecture)
        for depth, (module, block) in enumerate(wired, start=1 - len(network.stem)):
            x = self._block(x, module, block)
            blocks.append(x)
            if network.architecture.dropout:
                x = self._tiled(x, self.draws)
                shape = (x.copies * x.channels, 1, 1)
                mask = dropout_mask(shape, network.architecture.dropout, self.generator)
                x = x._replace(name=self.graph.op("Mul", x.name, mask))
            if depth >= 0:
                exits.append(self._exit(x, depth))
        tapped = torch.linspace(0, len(blocks) - 1, _MOST_TAPS).long().unique().tolist()
        return exits, [self._tap(blocks[i]) for i in tapped], x.copies // self.members

    def _standardised_images(self) -> Maps:
        graph, embedding = self.graph, self.network.embedding
        images = graph.input("images", TensorProto.UINT8, *embedding.shape)
        x = graph.op("Transpose", graph.op("Cast", images, to=TensorProto.FLOAT), perm=[0, 3, 1, 2])
        x = graph.op("Mul", graph.op("Sub", x, 255 * embedding.centre), embedding.scale / 255)
        return Maps(x, 1, embedding.shape[2])

    def _block(self, x: Maps, module: Block, block: ConvBlock) -> Maps:
        skip = self._conv(x, module.projection) if module.projection else x
        for i, (conv, layer) in enumerate(zip(module.convs, block.layers, strict=True), start=1):
            x = self._conv(x, conv)
            if block.skip and i == len(block.layers):
                x = x._replace(name=self.graph.op("Add", x.name, self._tiled(skip, x.copies).name))
            x = x._replace(name=self.graph.activation(layer.activation, x.name))
        return x

    def _conv(self, x: Maps, unit: NormedConv) -> Maps:
        weight: Tensor = unit.mean.weight  # [copy, out, in, kernel, kernel]
        if isinstance(unit.conv, VariationalConv2d):
            weight = unit.conv.sample_weights(self.draws, generator=self.generator)
        copies, width = max(len(weight), x.copies), weight.shape[1]
        scale, shift = (part.view(self.members, width) for part in unit.norm.folded())
        folded = (weight * scale[..., None, None, None]).expand(copies, -1, -1, -1, -1)
        name = self.graph.op(
            "Conv",
            x.name,
            folded.flatten(0, 1),
            shift.expand(copies, -1).flatten(),
            group=x.copies,
            strides=[unit.mean.stride] * 2,
            pads=[weight.shape[-1] // 2] * 4,
        )
        return Maps(name, copies, width)

    def _tiled(self, x: Maps, copies: int) -> Maps:
        if x.copies == copies:
            return x
        return Maps(self.graph.op("Tile", x.name, [1, copies, 1, 1]), copies, x.channels)

    def _exit(self, x: Maps, depth: int) -> str:
        graph, network = self.graph, self.network
        for adaption in network.adapter(depth):
            x = self._conv(x, adaption)
            x = x._replace(name=graph.op("Relu", x.name))
        flat = graph.op("GlobalAveragePool", x.name) if network.architecture.pooled else x.name
        width = network.head_inputs(network.architecture)
        if x.copies == 1:  # ONNX Runtime would fuse an idle transpose into a slower product
            return graph.op("Reshape", flat, [1, 1, 1, -1, width])
        split = graph.op("Reshape", flat, [-1, self.members, 1, x.copies // self.members, width])
        return graph.op("Transpose", split, perm=[1, 2, 3, 0, 4])

    def _tap(self, x: Maps) -> Tap:
        """Each channel's mean in the first copy. The root makes it more nearly Gaussian."""
        graph = self.graph
        means = graph.op("Flatten", graph.op("GlobalAveragePool", x.name))
        first = graph.op("Slice", means, [0], [x.channels], [1])
        return Tap(graph.op("Sqrt", graph.op("Abs", first)), x.channels)
