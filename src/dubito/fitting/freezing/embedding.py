"""A table's embedding, and the affine layers that read it, as ONNX.

Of a category's levels, one is set. Of a number's ramps, those below it are 1, those above are 0,
and one lies between. So the product with a layer's weights is a row of a table, or a point between
two rows. For a column of many features, looking those up is much cheaper than multiplying.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from dubito.fitting.freezing.graph import Graph
from dubito.nn.embedding import SOFTENING, TableEmbedding

# Looking up a row of weights costs about as much as multiplying by eight.
_FEWEST_LEVELS, _FEWEST_RAMPS = 8, 16
_MOST_COLUMNS = 24  # of each kind, since a lookup copies a row of weights for each row of input


class _Lookups(NamedTuple):
    """The sum over lookups of `shares` times the row of `table` at `positions`."""

    table: Tensor  # [entry, out]
    positions: str  # [row, lookup]
    shares: str  # [row, lookup]


class EmbeddingWriter:
    """Declares the graph's inputs, and writes functions of them."""

    def __init__(self, graph: Graph, embedding: TableEmbedding) -> None:
        self.graph, self.embedding = graph, embedding
        if embedding.n_numbers:
            raw = graph.input("numbers", TensorProto.FLOAT, embedding.n_numbers)
            self.missing = graph.op("IsNaN", raw)
            self.numbers = graph.op("Where", self.missing, 0.0, raw)
        if embedding.n_categories:
            self.codes = graph.input("codes", TensorProto.INT64, embedding.n_categories)

    def features(self) -> str:
        """`TableEmbedding.forward`: [row, feature]."""
        graph, embedding = self.graph, self.embedding
        levels, ramps = (
            torch.ones_like(columns, dtype=torch.bool)
            for columns in (embedding.level_columns, embedding.ramp_columns)
        )
        unscaled = graph.op("Concat", *self._parts(levels, ramps), axis=1)
        return graph.op("Mul", graph.op("Sub", unscaled, embedding.centre), embedding.scale)

    def affines(self, layers: Sequence[tuple[Tensor, Tensor]]) -> list[str]:
        """[member, row, out] for each weight [member, in, out] and bias [member, 1, out].

        A layer with fewer inputs than there are features reads the first ones.
        """
        graph, width = self.graph, self.embedding.width
        weights = [functional.pad(w, (0, 0, 0, width - w.shape[1])) for w, _ in layers]
        product = self._product(
            torch.cat([weight.transpose(0, 1).flatten(1) for weight in weights], dim=1),
            torch.cat([bias.flatten() for _, bias in layers]),
        )
        parts = graph.ops("Split", len(layers), product, [b.numel() for _, b in layers], axis=1)
        return [
            graph.op("Transpose", graph.op("Reshape", part, [-1, *bias.shape[::2]]), perm=[1, 0, 2])
            for part, (_, bias) in zip(parts, layers, strict=True)
        ]

    def _product(self, weight: Tensor, bias: Tensor) -> str:
        """[row, out] features @ `weight` + `bias`, with their centre and scale folded in."""
        graph, embedding = self.graph, self.embedding
        weight = embedding.scale[:, None] * weight.double()
        bias = (bias - embedding.centre.double() @ weight).float()
        few_levels = _multiplied(embedding.level_columns, _FEWEST_LEVELS)
        few_ramps = _multiplied(embedding.ramp_columns, _FEWEST_RAMPS)
        first = embedding.plain_width - len(few_levels)
        of_numbers, of_levels, of_ramps = weight.split([first, len(few_levels), len(few_ramps)])
        lookups = [
            *self._level_lookups(of_levels[~few_levels], embedding.level_columns[~few_levels]),
            *self._ramp_lookups(of_ramps[~few_ramps], ~few_ramps),
        ]
        total = self._looked_up(lookups, bias) if lookups else bias
        if not (parts := self._parts(few_levels, few_ramps)):
            return str(total)
        dense = torch.cat([of_numbers, of_levels[few_levels], of_ramps[few_ramps]]).float()
        return graph.op("Gemm", graph.op("Concat", *parts, axis=1), dense, total)

    def _parts(self, levels: Tensor, ramps: Tensor) -> list[str]:
        """The features before they are centred and scaled, of only these levels and ramps."""
        graph, embedding, parts = self.graph, self.embedding, []
        if embedding.n_numbers:
            bent = graph.op("Asinh", graph.op("Div", self.numbers, SOFTENING))
            parts.append(graph.op("Mul", bent, SOFTENING))
        if len(embedding.gappy):
            flags = graph.op("Gather", self.missing, embedding.gappy, axis=1)
            parts.append(graph.op("Cast", flags, to=TensorProto.FLOAT))
        if levels.any():
            by_level = graph.op("Gather", self.codes, embedding.level_columns[levels], axis=1)
            one_hot = graph.op("Equal", by_level, embedding.levels[levels])
            parts.append(graph.op("Cast", one_hot, to=TensorProto.FLOAT))
        if ramps.any():
            by_ramp = graph.op("Gather", self.numbers, embedding.ramp_columns[ramps], axis=1)
            starts, slopes = embedding.ramp_starts[ramps], embedding.ramp_slopes[ramps]
            parts.append(self._ramp(by_ramp, starts, slopes))
        return parts

    def _level_lookups(self, weight: Tensor, level_columns: Tensor) -> list[_Lookups]:
        if not len(weight):
            return []
        graph, (columns, sizes) = self.graph, level_columns.unique(return_counts=True)
        table, offsets = _under_zeros(weight.split(sizes.tolist()))  # the zeros are for UNSEEN
        positions = graph.op("Add", graph.op("Gather", self.codes, columns, axis=1), offsets)
        return [_Lookups(table, positions, graph.op("Expand", 1.0, graph.op("Shape", positions)))]

    def _ramp_lookups(self, weight: Tensor, ramps: Tensor) -> list[_Lookups]:
        if not len(weight):
            return []
        graph, embedding = self.graph, self.embedding
        columns, counts = embedding.ramp_columns[ramps].unique(return_counts=True)
        starts, slopes, sizes = (
            embedding.ramp_starts[ramps],
            embedding.ramp_slopes[ramps],
            counts.tolist(),
        )
        table, offsets = _under_zeros([part.cumsum(0) for part in weight.split(sizes)])
        later_starts = pad_sequence([part[1:] for part in starts.split(sizes)], True, torch.inf)

        numbers = graph.op("Gather", self.numbers, columns, axis=1)
        past = graph.op("Greater", graph.op("Unsqueeze", numbers, [2]), later_starts)
        passed = graph.op(
            "ReduceSum", graph.op("Cast", past, to=TensorProto.FLOAT), [2], keepdims=0
        )
        passed = graph.op("Cast", passed, to=TensorProto.INT64)  # [row, column] whole ramps
        ramp = graph.op("Add", passed, counts.cumsum(0) - counts)
        risen = self._ramp(numbers, *(graph.op("Gather", part, ramp) for part in (starts, slopes)))
        ends = (graph.op("Add", passed, offsets + step) for step in (0, 1))
        shares = graph.op("Concat", graph.op("Sub", 1.0, risen), risen, axis=1)
        return [_Lookups(table, graph.op("Concat", *ends, axis=1), shares)]

    def _looked_up(self, lookups: list[_Lookups], bias: Tensor) -> str:
        """[row, out] the sum of all the lookups, and `bias`."""
        graph, positions, offset = self.graph, [], 0
        for part in lookups:
            positions.append(graph.op("Add", part.positions, [offset]))
            offset += len(part.table)
        table = torch.cat([part.table for part in lookups]).float()
        rows = graph.op("Gather", table, graph.op("Concat", *positions, axis=1))
        shares = graph.op("Concat", *(part.shares for part in lookups), axis=1)
        total = graph.op("MatMul", graph.op("Unsqueeze", shares, [1]), rows)
        return graph.op("Add", graph.op("Squeeze", total, [1]), bias)

    def _ramp(self, numbers: str, starts: Tensor | str, slopes: Tensor | str) -> str:
        rise = self.graph.op("Mul", self.graph.op("Sub", numbers, starts), slopes)
        return self.graph.op("Clip", rise, 0.0, 1.0)


def _multiplied(columns: Tensor, fewest: int) -> Tensor:
    """[feature] whether its column is not among those for which a lookup pays most."""
    sizes = columns.bincount()
    sizes[sizes.argsort(descending=True, stable=True)[_MOST_COLUMNS:]] = 0
    return sizes[columns] < fewest


def _under_zeros(parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The parts end to end, each under a row of zeros, and the positions of those rows."""
    sizes = torch.tensor([len(part) + 1 for part in parts])
    table = torch.cat([functional.pad(part, (0, 0, 1, 0)) for part in parts])
    return table, sizes.cumsum(0) - sizes
