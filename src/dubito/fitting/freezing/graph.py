"""A graph that takes tensors as constants, and knows the layers of a network."""

from typing import Any

from torch import Tensor

from dubito.export import graph


class Graph(graph.Graph):
    """Networks here have a few kinds of layer, and writing them directly takes milliseconds,
    where `torch.onnx.export` takes seconds."""

    def affine(self, x: str, weight: Tensor | str, bias: Tensor | str) -> str:
        """x @ weight + bias. Leading axes broadcast, so a lone `x` serves every draw."""
        return self.op("Add", self.op("MatMul", x, weight), bias)

    def activation(self, name: str, x: str) -> str:
        """One of `architecture.ACTIVATIONS`, with PyTorch's default constants."""
        if name == "silu":
            return self.op("Mul", x, self.op("Sigmoid", x))
        if name == "relu6":
            return self.op("Clip", x, 0.0, 6.0)
        return self.op(name.title().replace("_", ""), x)

    def constant(self, operand: Any) -> str:
        return super().constant(
            operand.detach().numpy() if isinstance(operand, Tensor) else operand
        )
