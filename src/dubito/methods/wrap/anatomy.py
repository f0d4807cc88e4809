"""Where an ONNX graph can be read: its answer, its last features, its blocks and its lookups.

All is found from the data flow. The *stream* is the values that come out of a layer or an
embedding, so it leaves out masks, sizes and position embeddings. `dubito.nn.anatomy` does the like
for a PyTorch trace that is to be changed; this must work without PyTorch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from dubito.errors import InputError

SQUASHES = {"Softmax": "softmax", "LogSoftmax": "log_softmax", "Sigmoid": "sigmoid"}
"""What may follow the logits, and its name in PyTorch."""

_DENSE = ("Gemm", "MatMul")
_LAYERS = (*_DENSE, "Conv", "LSTM", "GRU", "RNN")
_SIZES = ("Shape", "Size")  # these read no values
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_MOVING = (*_RESHAPES, "Transpose", "Gather", "Slice", "Concat", "Reduce", "Global")
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)


class Lookup(NamedTuple):
    """A table that is indexed by the rows' own values."""

    miss: str  # true where an index is out of range
    low: int
    high: int


class Cut(NamedTuple):
    """A value through which the whole stream passes."""

    value: str
    layer: NodeProto  # the last before it
    is_rectified: bool


@dataclass(frozen=True, eq=False)
class Anatomy:
    """The nodes that lead to a network's answer, with every lookup guarded."""

    nodes: list[NodeProto]
    answers: list[str]  # its logits or its mean, and then any output that may be its spread
    stripped: str | None  # what turned those logits into probabilities
    classes: list[Any]  # if the graph names them
    lookups: list[Lookup]
    layers: list[NodeProto]
    cuts: list[Cut]
    last: NodeProto | None  # the dense layer that the answer comes from

    @classmethod
    def of(cls, graph: onnx.GraphProto, inputs: Sequence[str], *, has_classes: bool) -> Self:
        maker = {name: node for node in graph.node for name in node.output}
        answers, stripped = _answers(graph, maker, has_classes), None
        end = maker.get(answers[0])
        while end and end.op_type in (*_RESHAPES, "Identity", "Cast"):
            end = maker.get(end.input[0])
        if has_classes and end and end.op_type in SQUASHES:
            answers, stripped = [end.input[0]], SQUASHES[end.op_type]
        nodes = _leading_to(answers, graph.node)
        of_rows = _reached(nodes, set(inputs))
        constants = {tensor.name: tensor for tensor in graph.initializer}
        constants |= {n.output[0]: n.attribute[0].t for n in nodes if n.op_type == "Constant"}

        def is_layer(node: NodeProto) -> bool:
            is_weighed = len(node.input) > 1 and node.input[0] in of_rows
            return node.op_type in _LAYERS and is_weighed and node.input[1] not in of_rows

        lookups, entries, guarded = list[Lookup](), list[NodeProto](), list[NodeProto]()
        unsqueezed = {node.output[0] for node in nodes if node.op_type == "Unsqueeze"}
        for node in nodes:
            found = _guarded(node, of_rows, constants, unsqueezed)
            guarded += found[0] if found else [node]
            lookups += found[1:] if found else []
            if is_layer(node) or (found and node.op_type == "Gather"):
                entries.append(node)

        last = maker.get(answers[0])
        while last and last.op_type not in _LAYERS:
            last = maker.get(next((name for name in last.input if name in of_rows), ""))
        last = last if last and last.op_type in _DENSE and is_layer(last) else None
        layers, cuts = [*filter(is_layer, nodes)], _cuts(nodes, entries)
        return cls(guarded, answers, stripped, _classes(graph), lookups, layers, cuts, last)


def _answers(graph: onnx.GraphProto, maker: dict[str, NodeProto], has_classes: bool) -> list[str]:
    """A converted classifier gives its labels first, and then a map of probabilities."""
    floats = [
        maker[port.name].input[0] if port.type.HasField("sequence_type") else port.name
        for port in sorted(graph.output, key=lambda port: port.name not in ("logits", "mean"))
        if port.type.tensor_type.elem_type in _FLOATS
        or (port.name in maker and maker[port.name].op_type == "ZipMap")
    ]
    if not floats:
        raise InputError(
            "The ONNX graph gives no floats. Export it with its logits, its probabilities or its "
            "predictions as an output."
        )
    return floats[: 1 if has_classes else 2]


def _classes(graph: onnx.GraphProto) -> list[Any]:
    """As the converters of scikit-learn and LightGBM leave them."""
    for node in reversed(graph.node):
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_"):
                return [text.decode() for text in attribute.strings] or list(attribute.ints)
    return []


def _leading_to(values: Sequence[str], nodes: Sequence[NodeProto]) -> list[NodeProto]:
    needed, kept = set(values), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            needed.update(filter(None, node.input))
            kept.append(node)
    return kept[::-1]


def _reached(nodes: Sequence[NodeProto], sources: set[str]) -> set[str]:
    """The `sources`, and all that is computed from their values."""
    for node in nodes:
        if node.op_type not in _SIZES and not sources.isdisjoint(node.input):
            sources.update(filter(None, node.output))
    return sources


def _cuts(nodes: Sequence[NodeProto], entries: Sequence[NodeProto]) -> list[Cut]:
    """The end of each block: where the stream is one value, as late as its layout stays."""
    starts = {name for node in entries for name in node.output if name}
    stream = _reached(nodes, set(starts))
    nodes = [node for node in nodes if not stream.isdisjoint(node.output)]
    last_read = {name: i for i, node in enumerate(nodes) for name in node.input}
    # A model of several towers has one stream only once they have all begun.
    begun = max((i for i, node in enumerate(nodes) if stream.isdisjoint(node.input)), default=0)
    cuts, live, is_rectified, has_moved = dict[int, Cut](), set[str](), False, False
    for i, node in enumerate(nodes):
        if not starts.isdisjoint(node.output):
            layer, has_moved = i, False
        has_moved |= layer in cuts and node.op_type.startswith(_MOVING)
        live = {name for name in (*live, *node.output) if name and last_read.get(name, 0) > i}
        is_rectified = node.op_type == "Relu" or (is_rectified and node.op_type.endswith("Pool"))
        if i >= begun and len(live) == 1 and not has_moved:
            cuts[layer] = Cut(min(live), nodes[layer], is_rectified)
    return list(cuts.values())


def _guarded(
    node: NodeProto, of_rows: set[str], constants: dict[str, TensorProto], unsqueezed: set[str]
) -> tuple[list[NodeProto], Lookup] | None:
    """For a lookup, nodes in which an index out of range finds zeros, and fails no batch."""
    if (kind := node.op_type) not in ("Gather", "GatherND", "Equal"):
        return None
    index, name = node.input if kind == "Equal" else node.input[::-1]
    if (table := constants.get(name)) is None or not table.dims or index not in of_rows:
        return None
    if kind == "Equal":  # PyTorch's one_hot compares with every code
        is_lookup = np.array_equal(numpy_helper.to_array(table), np.arange(table.dims[0]))
    else:
        is_lookup = table.data_type in _FLOATS and not any(each.i for each in node.attribute)
    if not is_lookup or (kind != "Gather" and index not in unsqueezed):
        return None
    # In PyTorch a negative index counts from the end of a tensor, but not of an embedding.
    low, high, nodes = -table.dims[0] * (kind == "GatherND"), table.dims[0] - 1, list[NodeProto]()

    def op(operator: str, *inputs: str, **attributes: Any) -> str:
        result = f"{node.output[0]}/guard_{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [result], **attributes))
        return result

    index = op("Cast", index, to=TensorProto.INT64)
    inside = op("Clip", index, op("Constant", value_int=low), op("Constant", value_int=high))
    miss = op("Not", op("Equal", index, inside))
    if kind == "Equal":  # which finds zeros already
        return [*nodes, node], Lookup(miss, low, high)
    found, inner = op(kind, name, inside), len(table.dims) - 1
    shape = op("Shape", found)
    if inner:
        ones = op("Constant", value_ints=[1] * inner)
        shape = op("Concat", op("Shape", found, end=-inner), ones, axis=0)
    zero = op("Cast", op("Constant", value_float=0.0), to=table.data_type)
    blanked = helper.make_node("Where", [op("Reshape", miss, shape), zero, found], node.output)
    return [*nodes, blanked], Lookup(miss, low, high)
