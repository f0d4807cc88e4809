"""Writing a table's network directly, by recording the calls of one forward pass.

`torch.onnx.export` would add about 4 s to a fit that may take 10. This takes milliseconds, and
knows only the operations that dense networks use. The network is still defined once, in PyTorch.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dubito.tracing.graph import Graph
from dubito.tracing.traced import tensor_type

_ELEMENTWISE = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "eq": "Equal",
    "gt": "Greater",
    "lt": "Less",
    "abs": "Abs",
    "matmul": "MatMul",
    "isnan": "IsNaN",
    "relu": "Relu",
    "elu": "Elu",
    "selu": "Selu",
    "sigmoid": "Sigmoid",
    "leaky_relu": "LeakyRelu",
    "softplus": "Softplus",
}
_RESHAPES = ("reshape", "view", "squeeze", "unsqueeze", "getitem", "select")


class _Call(NamedTuple):
    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Tensor


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.calls.append(_Call(func.__name__.strip("_"), args, kwargs or {}, result))
        return result


def recorded(module: nn.Module, example: Mapping[str, Tensor], outputs: Sequence[str]) -> bytes:
    """The graph of `module`, for any number of rows. An input with no columns is left out."""
    # The axis whose length differs between two passes is that of the rows.
    with _Recorder() as first:
        results = module(*example.values())
    doubled = [torch.cat([tensor, tensor]) for tensor in example.values()]
    with _Recorder() as second:
        longer = module(*doubled)

    graph = Graph()
    names = {
        id(tensor): graph.input(name, tensor_type(tensor.numpy().dtype), *tensor.shape[1:])
        for name, tensor in example.items()
        if tensor.numel()
    }
    for call, again in zip(first.calls, second.calls, strict=True):
        tensors = call.args[0] if call.name in ("cat", "stack") else call.args
        # Whatever does not depend on an input has been computed, and becomes a constant.
        if call.result.numel() and any(id(tensor) in names for tensor in tensors):
            shape = _shape(call.result, again.result, rows=-1)
            names[id(call.result)] = _write(graph, call, _operands(call.args, names), shape)
    for name, result, again_result in zip(outputs, results, longer, strict=True):
        graph.output(name, names[id(result)], _shape(result, again_result, rows="row"))
    return graph.serialise()


def _shape(first: Tensor, second: Tensor, rows: int | str) -> list[Any]:
    return [a if a == b else rows for a, b in zip(first.shape, second.shape, strict=True)]


def _operands(values: Sequence[Any], names: Mapping[int, str]) -> list[Any]:
    def operand(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [operand(v) for v in value if not isinstance(v, Tensor) or v.numel()]
        return names.get(id(value)) or value.numpy() if isinstance(value, Tensor) else value

    return [operand(value) for value in values]


def _write(graph: Graph, call: _Call, operands: list[Any], shape: list[int]) -> str:
    """The name of the call's result."""
    op, x, dtype = graph.op, operands[0], call.result.numpy().dtype
    if call.name in _ELEMENTWISE:
        dtype = np.dtype(np.float32) if dtype == np.bool_ else dtype  # of what is compared
        typed = (np.array(v, dtype) if isinstance(v, int | float) else v for v in operands)
        return op(_ELEMENTWISE[call.name], *typed)
    if call.name in _RESHAPES and call.result.numel() == call.args[0].numel():
        return str(x) if call.result.shape == call.args[0].shape else op("Reshape", x, shape)
    match call.name, operands[1:]:
        case "rsub", [minuend]:
            return op("Sub", float(minuend), x)
        case "silu", []:
            return op("Mul", x, op("Sigmoid", x))
        case "asinh", []:  # ONNX Runtime's own is not vectorised
            length = op("Add", op("Abs", x), op("Sqrt", op("Add", op("Mul", x, x), 1.0)))
            return op("Mul", op("Sign", x), op("Log", length))
        case "relu6", []:
            return op("Clip", x, 0.0, 6.0)
        case "clamp", [low, high]:
            return op("Clip", x, float(low), float(high))
        case "nan_to_num", [value]:  # encoded numbers are never infinite
            return op("Where", op("IsNaN", x), value, x)
        case "float" | "long", []:
            return op("Cast", x, to=tensor_type(dtype))
        case "ones_like", []:
            return op("Expand", np.ones((), dtype), op("Shape", x))
        case "addmm", [features, weight]:
            return op("Gemm", features, weight, x)
        case "baddbmm", [features, weight]:
            return op("Add", op("MatMul", features, weight[0] if len(weight) == 1 else weight), x)
        case "batch_norm", [mean, variance]:
            scale, shift = (call.kwargs[name].numpy() for name in ("weight", "bias"))
            parts = (scale, shift, mean, variance)
            return op("BatchNormalization", x, *parts, epsilon=call.kwargs["eps"])
        case "sum", [axis]:
            return op("ReduceSum", x, [axis], keepdims=0)
        case "cat", []:
            return op("Concat", *x, axis=call.kwargs["dim"])
        case "stack", []:
            axis = call.kwargs["dim"]
            return op("Concat", *(op("Unsqueeze", part, [axis]) for part in x), axis=axis)
        case "permute", axes:
            return op("Transpose", x, perm=axes)
        case "narrow", [axis, start, length]:
            return op("Slice", x, [start], [start + length], [axis])
        case "index_select", [1, positions] if call.result.ndim == 2:
            # ONNX Runtime gathers whole rows ten times as fast as single cells.
            rows = op("Gather", op("Transpose", x), np.asarray(positions, np.int64), axis=0)
            return op("Transpose", rows)
        case "select" | "index_select", [axis, positions]:
            return op("Gather", x, np.asarray(positions, np.int64), axis=axis)
        case "take", [positions]:
            return op("Gather", x, positions)
        case "embedding", [table]:
            return op("Gather", table, x)
    raise NotImplementedError(f"A table's frozen network cannot use torch's {call.name} like this.")
