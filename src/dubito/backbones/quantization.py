"""Rewriting a frozen backbone so that its matrix products run in 8-bit integers.

ONNX Runtime's dynamic quantisation takes one scale from the whole batch, so an image's features
would depend on its neighbours. Here each token has a scale of its own, as each column of weights
has (the vector-wise scheme of Dettmers et al., 2022). No data is needed, and nothing is clipped.
"""

from dataclasses import replace

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from dubito.arrays import Array
from dubito.data.images.backbone import Backbone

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


def quantized(backbone: Backbone) -> Backbone | None:
    """None if it has no product that would gain, as a convolutional network has none."""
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
