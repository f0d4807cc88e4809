"""A pretrained module as an ONNX graph, in float32 or with its matrix products in int8."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import onnx
import torch
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from dubito.arrays import Array
from dubito.backbones.pretrained import Pretrained
from dubito.data.features import Backbone
from dubito.errors import InputError, gist
from dubito.nn.freezing import check_agreement, exported
from dubito.runtime.archive import LARGEST_UNPACKED
from dubito.sessions import check_graph

_TOLERANCE = 2e-3  # of the largest feature
_MOST_BYTES = LARGEST_UNPACKED * 3 // 4  # leaves room in the model file for the rest
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Erf", "Tanh", "Sigmoid", "Relu"}
_ZERO, _ONE = "first_token/zero", "first_token/one"

# Without VNNI, x86 adds two products of an activation (up to 255) and a weight in 16 bits, which
# saturate. With 7-bit weights they cannot, so every processor gets the same sums.
_LARGEST_WEIGHT = 63
_LARGEST_ACTIVATION, _ZERO_POINT = 127, 128
_NARROWEST = 64  # below this, rounding the inputs takes longer than the product gains
_TINY = 1e-20
_CONSTANTS: dict[str, Array] = {
    "int8/last_axis": np.array([-1]),
    "int8/tiny": np.array(_TINY, np.float32),
    "int8/step": np.array(1 / _LARGEST_ACTIVATION, np.float32),
    "int8/zero_point": np.array(_ZERO_POINT, np.uint8),
}


def freeze(pretrained: Pretrained) -> Backbone:
    """A graph in float32 that is known to agree with the module. Equal weights give equal bytes."""
    name, framing, network = pretrained.name, pretrained.framing, pretrained.network
    size = sum(tensor.nbytes for tensor in (*network.parameters(), *network.buffers()))
    if size > _MOST_BYTES:
        raise InputError(
            f"The backbone {name} has {size / 2**30:.1f} GB of weights, and a model file has room "
            f"for {_MOST_BYTES / 2**30:.1f} GB. Choose a smaller one."
        )
    rng = np.random.default_rng(0)
    probe = np.stack(
        [rng.integers(256 // k, size=framing.shape, dtype=np.uint8) for k in (1, 2, 3)]
    )
    expected = pretrained.features(probe)
    try:
        model = exported(network, {"images": torch.from_numpy(probe[:2])}, ["features"])
        _skip_unread_tokens(model.graph)
        graph = model.SerializeToString()
        check_graph(graph)
        for rows in (slice(1), slice(None)):  # neither is as many as were traced
            check_agreement(
                graph, {"images": probe[rows]}, {"features": expected[rows]}, _TOLERANCE
            )
    except Exception as error:  # the exporter, ONNX Runtime and the module itself raise anything
        raise InputError(
            f"The backbone {name} cannot be kept as an ONNX graph: {gist(error)}. Choose one that "
            "treats each image alone, without randomness or branches on its values."
        ) from error
    return Backbone(name, graph, framing)


def _skip_unread_tokens(graph: GraphProto) -> None:
    """Where only the first token is read, the others stop after the last attention.

    That saves a transformer of twelve layers about 8% of its time.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer}
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}

    def reads_first_token(node: NodeProto) -> bool:
        if node.op_type != "Gather" or ranks.get(node.input[0]) != 3 or _axis(node, 0) != 1:
            return False
        index = constants.get(node.input[1])
        return index is not None and not numpy_helper.to_array(index).any()

    def treats_tokens_alone(node: NodeProto) -> bool:
        tokens = [name for name in node.input if name not in constants]
        shared = [len(constants[name].dims) for name in node.input if name in constants]
        if not tokens or any(ranks.get(name) != 3 for name in tokens):
            return False
        if node.op_type == "MatMul":
            return shared == [2] and node.input[1] in constants
        is_norm = node.op_type == "LayerNormalization" and _axis(node, -1) in (-1, 2)
        return (is_norm or node.op_type in _ELEMENTWISE) and max(shared, default=0) <= 1

    readers = defaultdict[str, list[NodeProto]](list)
    narrowed = set[str]()  # values that will hold only the first token
    for node in reversed(graph.node):
        after = readers[node.output[0]]
        is_enough = all(reads_first_token(r) or r.output[0] in narrowed for r in after)
        if after and is_enough and treats_tokens_alone(node):
            narrowed.add(node.output[0])
        for name in node.input:
            readers[name].append(node)
    if not narrowed:
        return
    nodes = []
    for node in graph.node:
        for place, name in enumerate(node.input if node.output[0] in narrowed else ()):
            if name not in narrowed and name not in constants:
                node.input[place] = first = f"{node.output[0]}/first_token_{place}"
                nodes.append(helper.make_node("Slice", [name, _ZERO, _ONE, _ONE], [first]))
        nodes.append(node)
    ends = [numpy_helper.from_array(np.array([i]), name) for i, name in enumerate((_ZERO, _ONE))]
    tensors = [*graph.initializer, *ends]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, tensors))


def _axis(node: NodeProto, default: int) -> int:
    return next((int(each.i) for each in node.attribute if each.name == "axis"), default)


def quantized(backbone: Backbone) -> Backbone | None:
    """With its matrix products in int8. None if it has none that would gain.

    ONNX Runtime's dynamic quantisation takes one scale from the whole batch, so an image's features
    would depend on its neighbours. Here each token has a scale of its own, as each column of
    weights has (the vector-wise scheme of Dettmers et al., 2022). It needs no data. It saves up to
    half of a transformer's time, but little on convolutions as small as our own.
    """
    model = onnx.load_from_string(backbone.graph)
    graph = model.graph
    matrices = {tensor.name: tensor for tensor in graph.initializer if _is_wide_matrix(tensor)}
    nodes, constants, rounded = list[NodeProto](), dict(_CONSTANTS), set[str]()
    for node in graph.node:
        if node.op_type != "MatMul" or node.input[1] not in matrices:
            nodes.append(node)
            continue
        tokens, weights = node.input
        if tokens not in rounded:  # queries, keys and values share their input
            nodes += _rounding(tokens)
            rounded.add(tokens)
        constants |= _rounded_weights(matrices[weights])
        nodes += _product(tokens, weights, node.output[0])
    if not rounded:
        return None
    used = {name for node in nodes for name in node.input}
    tensors = [tensor for tensor in graph.initializer if tensor.name in used]
    tensors += [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, tensors))
    return replace(backbone, graph=model.SerializeToString())


def _is_wide_matrix(tensor: TensorProto) -> bool:
    is_matrix = tensor.data_type == TensorProto.FLOAT and len(tensor.dims) == 2
    return is_matrix and min(tensor.dims) >= _NARROWEST


def _rounded_weights(tensor: TensorProto) -> dict[str, Array]:
    weights = numpy_helper.to_array(tensor)  # [input, output]
    steps = np.maximum(np.abs(weights).max(axis=0), _TINY) / _LARGEST_WEIGHT
    return {
        f"{tensor.name}/int8": np.rint(weights / steps).astype(np.int8),
        f"{tensor.name}/steps": steps,
        f"{tensor.name}/zero_points": np.zeros(len(steps), np.int8),
    }


def _rounding(x: str) -> list[NodeProto]:
    """x [..., input] is about `x/peak` [..., 1] times what `x/uint8` stands for, in -1 to 1."""
    node = helper.make_node
    return [
        node("Abs", [x], [f"{x}/abs"]),
        node("ReduceMax", [f"{x}/abs", "int8/last_axis"], [f"{x}/max"]),
        node("Add", [f"{x}/max", "int8/tiny"], [f"{x}/peak"]),
        node("Reciprocal", [f"{x}/peak"], [f"{x}/inverse"]),
        node("Mul", [x, f"{x}/inverse"], [f"{x}/unit"]),
        node("QuantizeLinear", [f"{x}/unit", "int8/step", "int8/zero_point"], [f"{x}/uint8"]),
    ]


def _product(x: str, w: str, y: str) -> list[NodeProto]:
    """y = x @ w. A runtime fuses the first three nodes into one product of integers."""
    node = helper.make_node
    return [
        node("DequantizeLinear", [f"{x}/uint8", "int8/step", "int8/zero_point"], [f"{y}/x"]),
        node("DequantizeLinear", [f"{w}/int8", f"{w}/steps", f"{w}/zero_points"], [f"{y}/w"]),
        node("MatMul", [f"{y}/x", f"{y}/w"], [f"{y}/unit_product"]),
        node("Mul", [f"{y}/unit_product", f"{x}/peak"], [y]),
    ]
