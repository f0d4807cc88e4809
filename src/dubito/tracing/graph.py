"""Writes an ONNX graph one operator at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper

INNER = "/"
"""Starts the name of every value that is not an input or an output."""

_OLDEST_OPSET, _IR_VERSION = 18, 9
_ML_DOMAIN, _ML_OPSET = "ai.onnx.ml", 2
_ML_OPERATORS = ("LabelEncoder",)
_FIRST_OPSETS = {"RegexFullMatch": 20, "StringConcat": 20, "StringSplit": 20}


class Graph:
    """An operand is the name of a value, or a constant: an array, a float32, or a list of int64."""

    def __init__(self) -> None:
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._opset, self._ir_version = _OLDEST_OPSET, _IR_VERSION

    def input(self, name: str, dtype: int, *shape: int) -> str:
        """Declare an input of shape [row, *shape]."""
        self._inputs.append(helper.make_tensor_value_info(name, dtype, ["row", *shape]))
        return name

    def output(
        self, name: str, value: str, shape: Sequence[int | str], dtype: int = onnx.TensorProto.FLOAT
    ) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, dtype, shape))

    def op(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """Add a node, and return the name of its result."""
        return self.ops(operator, 1, *operands, **attributes)[0]

    def ops(self, operator: str, results: int, *operands: Any, **attributes: Any) -> list[str]:
        """Add a node with several results. The attribute `name` is what an error calls it."""
        stem = f"{INNER}{operator.lower()}_{len(self._nodes)}"
        names = [stem + "'" * number for number in range(results)]
        domain = _ML_DOMAIN if operator in _ML_OPERATORS else None
        inputs = [self.constant(operand) for operand in operands]
        self._nodes.append(helper.make_node(operator, inputs, names, domain=domain, **attributes))
        self._opset = max(self._opset, _FIRST_OPSETS.get(operator, 0))
        return names

    def include(self, content: bytes, feeds: Mapping[str, str]) -> dict[str, str]:
        """Add a whole model whose inputs are among `feeds`, and return its outputs by name."""
        model, prefix = onnx.load_from_string(content), f"{INNER}model_{len(self._nodes)}{INNER}"
        inputs, outputs = ([p.name for p in ps] for ps in (model.graph.input, model.graph.output))
        part = compose.add_prefix_graph(model.graph, prefix, inplace=True)
        self._nodes += [helper.make_node("Identity", [feeds[n]], [prefix + n]) for n in inputs]
        self._nodes += part.node
        self._constants += part.initializer
        self._opset = max(self._opset, *(o.version for o in model.opset_import if not o.domain))
        self._ir_version = max(self._ir_version, model.ir_version)
        return {name: prefix + name for name in outputs}

    def serialise(self, metadata: Mapping[str, str] | None = None) -> bytes:
        """The model, less whatever no output needs."""
        needed, nodes = {port.name for port in self._outputs}, []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                needed.update(node.input)
                # ONNX Runtime 1.18 and 1.19 can give two nameless nodes one name, and then fail.
                node.name = node.name or node.output[0]
                nodes.append(node)
        constants = [constant for constant in self._constants if constant.name in needed]
        graph = helper.make_graph(nodes[::-1], "dubito", self._inputs, self._outputs, constants)
        opsets = [helper.make_opsetid("", self._opset)]
        if any(node.domain == _ML_DOMAIN for node in nodes):
            opsets.append(helper.make_opsetid(_ML_DOMAIN, _ML_OPSET))
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=self._ir_version, producer_name="dubito"
        )
        helper.set_model_props(model, dict(metadata or {}))
        content: bytes = model.SerializeToString()
        return content

    def constant(self, operand: Any) -> str:
        """The name of an operand. Several nodes can share a constant through it."""
        if isinstance(operand, str):
            return operand
        if not isinstance(operand, np.ndarray):
            operand = np.array(operand, np.int64 if isinstance(operand, list) else np.float32)
        name = f"{INNER}constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(operand, name))
        return name
