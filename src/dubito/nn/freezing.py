"""From a trained network to what is served: an ONNX graph, or the module of `to_torch`.

There are two ways to ONNX. `torch.onnx.export` knows every operator, which the user's own network
and a backbone need, but takes seconds. dubito's own networks use few operators, so `recorded`
writes down the calls of one forward pass, in milliseconds.
"""

import math
import pickle
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, final

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dubito.arrays import Array
from dubito.data.encoded import Axes, Encoded
from dubito.errors import quietly
from dubito.nn.adapter import free_shapes
from dubito.nn.network import Frozen, Network
from dubito.predictive.classification import Classification
from dubito.runtime.model import Model
from dubito.runtime.network import FrozenNetwork
from dubito.sessions import open_session
from dubito.tracing import Graph, tensor_type

_OUTPUTS = {"outputs": 1, "features": 0}  # the axis of the rows in each
_EXAMPLE_ROWS = 3
_LEAST_WEIGHT = 1e-30  # an exact posterior underflows, and the mixture takes logarithms
_OPSET = 18
_TOLERANCE = 1e-3  # of an output's largest value
_MOST_KEPT = 64

_exports: dict[Hashable, bytes] = {}  # graphs without their weights


@torch.no_grad()
def freeze(
    network: Network, draws: int, generator: torch.Generator, inputs: Encoded
) -> FrozenNetwork:
    """`network.frozen(draws)` as ONNX. Of `inputs`, only the shape and the type matter."""
    module = network.frozen(draws, generator)
    feeds = inputs.take(np.zeros(_EXAMPLE_ROWS, np.int64)).feeds()
    example = {name: torch.from_numpy(values) for name, values in feeds.items()}
    if (key := network.export_key) is None:
        graph = recorded(module, example, list(_OUTPUTS))
    else:
        graph = _exported_once(module, example, key, getattr(inputs, "axes", ()))
    outputs, features = module.parts(*example.values())
    members = network.architecture.members
    q = network.posterior.probs.double().clamp(min=_LEAST_WEIGHT)
    weights = q.repeat_interleave(len(outputs) // (members * len(q))).repeat(members)
    groups = tuple(part.shape[1] for part in features)
    return FrozenNetwork(graph, (weights / weights.sum()).numpy(), members, groups)


@final
class FittedModule(nn.Module):
    """What `to_torch` returns: a deterministic and differentiable module in evaluation mode.

    It gives a classifier's calibrated log-probabilities [row, class], which serve wherever logits
    do, or a regressor's mean [row]. It takes the tensor that your own network took. For a table or
    for images that dubito read, call it as `module(*module.encode(X))`.

    It is the network alone: far from a table's training rows, the model's own answers also fall
    back on the target's distribution, and a regressor's are kept within their bounds. The model
    also limits the noise of a long-tailed target, which that target's mean depends on.
    """

    shifts: Tensor | None  # [class]

    def __init__(self, model: Model, module: bytes) -> None:
        super().__init__()
        self.frozen: Frozen = pickle.loads(module)  # from this process's fit, never from a file
        self.schema, self.domain, task = model.schema, model.network.domain, model.task
        self.temperature, self.has_classes = task.temperature, isinstance(task, Classification)
        shifts = getattr(task, "shifts", None)  # of the classes, or of a histogram's bins
        self.factor = math.exp(getattr(task, "shift", 0.0))  # of a rate
        self.register_buffer("shifts", None if shifts is None else torch.tensor(shifts).float())
        self.weights = nn.Buffer(torch.tensor(model.network.component_weights).float())
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor:
        outputs = self.components(*inputs)
        if not self.has_classes:
            likelihood: Any = self.frozen.network.likelihood
            shifts = () if self.shifts is None else (self.shifts[:, None],)
            means: Tensor = likelihood.mean(outputs, self.temperature, *shifts)
            return self.factor * self.weights @ means
        logits = outputs / self.temperature + (0 if self.shifts is None else self.shifts)
        return (logits.log_softmax(-1) + self.weights.log()[:, None, None]).logsumexp(0)

    def components(self, *inputs: Tensor) -> Tensor:
        """[component, row, output] the raw outputs of each member, depth and draw."""
        return self.frozen.parts(*inputs)[0]

    def encode(self, X: Any) -> tuple[Tensor, ...]:
        """The tensors that `forward` takes, from whatever the model's `predict` takes."""
        feeds = self.domain.held(self.schema.read(X)[0]).feeds()
        return tuple(torch.tensor(part, device=self.weights.device) for part in feeds.values())


def exported(
    module: nn.Module,
    example: Mapping[str, Tensor],
    outputs: Sequence[str],
    axes: Sequence[Axes] = (),
    *,
    fold: bool = True,
) -> onnx.ModelProto:
    """A graph for any number of rows, the first axis of each input. It takes a few seconds.

    Without `fold`, each of the module's tensors stays an initializer under its own name.
    """
    arguments = tuple(example.values())
    with quietly(), free_shapes(module, arguments, axes, torch.export.Dim("row")) as shapes:
        program = torch.onnx.export(
            module,
            arguments,
            input_names=list(example),
            output_names=list(outputs),
            dynamic_shapes=shapes,
            opset_version=_OPSET,
            dynamo=True,
            optimize=fold,
            verbose=False,
        )
    assert program is not None
    return _without_remarks(program.model_proto)


def check_agreement(
    graph: bytes, feeds: Mapping[str, Array], expected: Mapping[str, Array], tolerance: float
) -> None:
    """Raise ValueError unless each output is as expected, within a share of its largest value."""
    found = open_session(graph).run(list(expected), dict(feeds))
    for ours, (name, theirs) in zip(found, expected.items(), strict=True):
        gap = np.abs(ours - theirs).max() if ours.shape == theirs.shape else np.inf
        if not gap <= tolerance * np.abs(theirs).max():
            raise ValueError(f"its {name} differ from PyTorch's by {gap:.2g}")


def _exported_once(
    module: Frozen, example: Mapping[str, Tensor], key: Hashable, axes: tuple[Axes, ...]
) -> bytes:
    """Puts the module's tensors into an earlier export of the same `key`, if that then agrees.

    They may have other shapes, so the widths that a latency budget tries share one export.
    """
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    feeds = {name: tensor.numpy() for name, tensor in example.items()}
    expected = {n: v.numpy() for n, v in zip(_OUTPUTS, module(*example.values()), strict=True)}
    key = (key, axes, *(part.shape for part in feeds.values()), *tensors, len(expected["outputs"]))
    if key in _exports:
        with suppress(Exception):  # the errors of ONNX Runtime share no other base
            graph = _filled(_exports[key], tensors, expected)
            check_agreement(graph, feeds, expected, _TOLERANCE)
            return graph
    if len(_exports) == _MOST_KEPT:
        _exports.clear()
    model = exported(module, example, list(_OUTPUTS), axes, fold=False)
    for initializer in model.graph.initializer:
        if initializer.name in tensors:
            initializer.ClearField("raw_data")
    model.graph.ClearField("value_info")
    _exports[key] = model.SerializeToString()
    return _filled(_exports[key], tensors, expected)


def _filled(graph: bytes, tensors: Mapping[str, Tensor], outputs: Mapping[str, Array]) -> bytes:
    """The graph with these weights and the shapes of these outputs, and its constants folded."""
    from onnxscript import optimizer  # slow to import, and only the user's own network needs it

    model = onnx.load_from_string(graph)
    for initializer in model.graph.initializer:
        if (name := initializer.name) in tensors:
            initializer.CopyFrom(numpy_helper.from_array(tensors[name].detach().numpy(), name))
    for port in model.graph.output:
        shape: list[int | str] = list(outputs[port.name].shape)
        shape[_OUTPUTS[port.name]] = "row"
        port.CopyFrom(helper.make_tensor_value_info(port.name, onnx.TensorProto.FLOAT, shape))
    with quietly():
        content: bytes = _without_remarks(optimizer.optimize(model)).SerializeToString()
    return content


def _without_remarks(model: onnx.ModelProto) -> onnx.ModelProto:
    """The exporter's stack traces hold the user's paths, and a model file gets shared."""
    graph = model.graph
    values = (*graph.input, *graph.output, *graph.value_info, *graph.initializer)
    parts: list[Any] = [model, graph, *graph.node, *values]
    for part in parts:
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    return model


_ELEMENTWISE = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "eq": "Equal",
    "gt": "Greater",
    "lt": "Less",
    "abs": "Abs",
    "sqrt": "Sqrt",
    "matmul": "MatMul",
    "isnan": "IsNaN",
    "relu": "Relu",
    "elu": "Elu",
    "selu": "Selu",
    "sigmoid": "Sigmoid",
    "leaky_relu": "LeakyRelu",
    "softplus": "Softplus",
}
# These only change the shape, as long as they keep every value.
_VIEWS = ("reshape", "view", "squeeze", "unsqueeze", "getitem", "select", "narrow", "contiguous")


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
    sources = {id(call.result): call for call in reversed(first.calls)}
    for call, again in zip(first.calls, second.calls, strict=True):
        call = _folded(call, sources, names)
        tensors = call.args[0] if call.name in ("cat", "stack") else call.args
        # Whatever does not depend on an input has been computed, and becomes a constant.
        if call.result.numel() and any(id(tensor) in names for tensor in tensors):
            shape = _shape(call.result, again.result, rows=-1)
            names[id(call.result)] = _write(graph, call, _operands(call.args, names), shape)
    for name, result, again_result in zip(outputs, results, longer, strict=True):
        graph.output(name, names[id(result)], _shape(result, again_result, rows="row"))
    return graph.serialise()


def _folded(call: _Call, sources: Mapping[int, _Call], names: Mapping[int, str]) -> _Call:
    """A convolution takes over the constant scales and shifts of its input's channels."""
    if call.name != "conv2d" or call.kwargs["groups"] > 1:
        return call
    maps, weight, bias, stride, padding = call.args
    source = sources.get(id(maps))
    if source and source.name == "contiguous":
        source = sources.get(id(source.args[0]))
    if source is None or source.name not in ("mul", "div", "sub") or id(source.args[1]) in names:
        return call
    earlier, amount = source.args[0], torch.as_tensor(source.args[1])  # [channel or 1, 1, 1]
    if earlier.shape != maps.shape or (source.name == "sub" and padding):  # that is not shifted
        return call
    if source.name == "sub":
        bias = bias - (weight * amount).sum((1, 2, 3))
    else:
        weight = weight * amount if source.name == "mul" else weight / amount
    return _folded(call._replace(args=(earlier, weight, bias, stride, padding)), sources, names)


def _shape(first: Tensor, second: Tensor, rows: int | str) -> list[Any]:
    return [a if a == b else rows for a, b in zip(first.shape, second.shape, strict=True)]


def _operands(values: Sequence[Any], names: Mapping[int, str]) -> list[Any]:
    def operand(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [operand(v) for v in value if not isinstance(v, Tensor) or v.numel()]
        return names.get(id(value)) or value.numpy() if isinstance(value, Tensor) else value

    return [operand(value) for value in values]


def _write(graph: Graph, call: _Call, operands: list[Any], shape: list[int]) -> str:
    """Adds the call's operators to the graph, and gives the name of its result."""
    op, x, dtype = graph.op, operands[0], call.result.numpy().dtype
    if call.name in _ELEMENTWISE:
        dtype = np.dtype(np.float32) if dtype == np.bool_ else dtype  # of what is compared
        typed = (np.array(v, dtype) if isinstance(v, int | float) else v for v in operands)
        return op(_ELEMENTWISE[call.name], *typed)
    if call.name in _VIEWS and call.result.numel() == call.args[0].numel():
        return str(x) if call.result.shape == call.args[0].shape else graph.reshaped(x, shape)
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
        case "conv2d", [weight, bias, stride, padding]:
            geometry = {"strides": [stride] * 2, "pads": [padding] * 4}
            return op("Conv", x, weight, bias, group=call.kwargs["groups"], **geometry)
        case "mean", [[2, 3]]:  # pooling keeps the maps in ONNX Runtime's fast layout
            return op("Flatten", op("GlobalAveragePool", x))
        case "repeat", repeats:
            return op("Tile", x, repeats)
        case "sum", [axis]:
            return op("ReduceSum", x, [axis], keepdims=0)
        case "cat" | "stack", [] if len(x) == 1:
            return graph.reshaped(x[0], shape)
        case "cat", []:
            return op("Concat", *x, axis=call.kwargs["dim"])
        case "stack", []:
            axis = call.kwargs["dim"]
            return op("Concat", *(op("Unsqueeze", part, [axis]) for part in x), axis=axis)
        case "permute", axes if call.result.is_contiguous() and call.args[0].is_contiguous():
            return graph.reshaped(x, shape)  # only axes of length 1 move
        case "permute", axes:
            return op("Transpose", x, perm=axes)
        case "narrow", [axis, start, length]:
            return op("Slice", x, [start], [start + length], [axis])
        case "index_select", [1, positions] if call.result.ndim == 2:
            return graph.columns(x, positions)
        case "select" | "index_select", [axis, positions]:
            return op("Gather", x, np.asarray(positions, np.int64), axis=axis)
        case "take", [positions]:
            return op("Gather", x, positions)
        case "embedding", [table]:
            return op("Gather", table, x)
    raise NotImplementedError(f"A frozen network cannot use torch's {call.name} like this.")
