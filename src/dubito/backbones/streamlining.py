"""Rewrites of a transformer's graph that save time and change nothing but the rounding."""

from collections import defaultdict

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

_BY_ELEMENT = {"Add", "Sub", "Mul", "Div", "Erf", "Tanh", "Sigmoid", "Relu"}
_ZERO, _ONE = "first_token/zero", "first_token/one"


def streamline(graph: GraphProto) -> None:
    """In place. The graph must know the ranks of its values, as a fresh export does."""
    _reorder_gelu(graph)
    _skip_unread_tokens(graph)


def _reorder_gelu(graph: GraphProto) -> None:
    """x * (0.5 * (erf + 1)) becomes (x * (erf + 1)) * 0.5, which ONNX Runtime makes one pass."""
    readers = _readers(graph)
    for erf in (node for node in graph.node if node.op_type == "Erf"):
        chain = [erf]
        while len(chain) < 4 and len(following := readers[chain[-1].output[0]]) == 1:
            chain += following
        if [node.op_type for node in chain] != ["Erf", "Add", "Mul", "Mul"]:
            continue
        _, add, halve, multiply = chain
        half, x = halve.input[0], multiply.input[0]
        is_early = any(x in node.input for node in graph.node if erf.input[0] in node.output)
        if is_early and (halve.input[1], multiply.input[1]) == (add.output[0], halve.output[0]):
            halve.input[0], multiply.input[0] = x, half


def _skip_unread_tokens(graph: GraphProto) -> None:
    """Where only the first token is read, the others stop after the last attention."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}

    def reads_first_token(node: NodeProto) -> bool:
        if node.op_type != "Gather" or ranks.get(node.input[0]) != 3 or _axis(node, 0) != 1:
            return False
        return (
            node.input[1] in constants and not numpy_helper.to_array(constants[node.input[1]]).any()
        )

    def treats_tokens_alone(node: NodeProto) -> bool:
        tokens = [name for name in node.input if name not in constants]
        shared = [len(constants[name].dims) for name in node.input if name in constants]
        if not tokens or any(ranks.get(name) != 3 for name in tokens):
            return False
        if node.op_type == "MatMul":
            return shared == [2] and node.input[1] in constants
        is_norm = node.op_type == "LayerNormalization" and _axis(node, -1) in (-1, 2)
        return (is_norm or node.op_type in _BY_ELEMENT) and max(shared, default=0) <= 1

    readers, narrowed = _readers(graph), set[str]()  # values that will hold only the first token
    for node in reversed(graph.node):
        after = readers[node.output[0]]
        is_enough = all(reads_first_token(r) or r.output[0] in narrowed for r in after)
        if after and is_enough and treats_tokens_alone(node):
            narrowed.add(node.output[0])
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


def _readers(graph: GraphProto) -> dict[str, list[NodeProto]]:
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    return readers


def _axis(node: NodeProto, default: int) -> int:
    return next((int(each.i) for each in node.attribute if each.name == "axis"), default)
