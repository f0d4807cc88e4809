"""Writes an ONNX graph one operator at a time."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

from dubito.arrays import Array

_OPSET, _IR_VERSION = 18, 9

Operand = str | float | list[int] | Tensor
"""The name of a value in the graph, or a constant."""


class Graph:
    """Networks here have a few kinds of layer, and writing them directly takes milliseconds,
    where `torch.onnx.export` takes seconds."""

    def __init__(self) -> None:
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def input(self, name: str, dtype: int, *shape: int) -> str:
        """Declare an input of shape [row, *shape]."""
        self._inputs.append(helper.make_tensor_value_info(name, dtype, ["row", *shape]))
        return name

    def output(self, name: str, value: str, shape: list[int | str]) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))

    def op(self, operator: str, *operands: Operand, **attributes: int | list[int]) -> str:
        """Add a node, and return the name of its result."""
        result = f"{operator.lower()}_{len(self._nodes)}"
        node = helper.make_node(operator, [self._name(operand) for operand in operands], [result])
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        self._nodes.append(node)
        return result

    def affine(self, x: str, weight: Tensor, bias: Tensor) -> str:
        """x @ weight + bias. Leading axes broadcast, so a lone `x` serves every draw."""
        return self.op("Add", self.op("MatMul", x, weight), bias)

    def activation(self, name: str, x: str) -> str:
        """One of `architecture.ACTIVATIONS`, with PyTorch's default constants."""
        if name == "silu":
            return self.op("Mul", x, self.op("Sigmoid", x))
        if name == "relu6":
            return self.op("Clip", x, 0.0, 6.0)
        return self.op(name.title().replace("_", ""), x)

    def serialise(self) -> bytes:
        graph = helper.make_graph(
            self._nodes, "dubito", self._inputs, self._outputs, self._constants
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        content: bytes = model.SerializeToString()
        return content

    def _name(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        array: Array
        if isinstance(operand, Tensor):
            array = operand.detach().numpy()
        else:
            array = np.array(operand, dtype=np.int64 if isinstance(operand, list) else np.float32)
        self._constants.append(numpy_helper.from_array(array, f"constant_{len(self._constants)}"))
        return self._constants[-1].name
