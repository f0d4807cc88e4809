"""Writing ONNX by running NumPy code on arrays that record what is done to them.

The formulas for encoding, calibration, novelty and decisions are written once, in NumPy. Given a
`Traced` in place of an array, they write themselves into a `Graph`. So they must not ask for the
number of rows or branch on a value, and they index a constant by a variable through `looked_up`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partialmethod, reduce
from typing import Any, Self, final

import numpy as np
import onnx
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import compose, helper, numpy_helper

from dubito.arrays import Array, Floats, looked_up

ROWS = -1
"""In a shape, the axis whose length is not known until the graph runs."""

INNER = "/"
"""Starts the name of every value that is not an input or an output."""

_OLDEST_OPSET, _IR_VERSION = 18, 9
_ML_DOMAIN, _ML_OPSET = "ai.onnx.ml", 2
_ML_OPERATORS = ("LabelEncoder",)
_FIRST_OPSETS = {"RegexFullMatch": 20, "StringConcat": 20, "StringSplit": 20}
_SAMPLE_ROWS = (2, 3)
_LARGEST_INDEX = np.iinfo(np.int64).max
_ARITHMETIC: dict[Any, str] = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
    np.matmul: "MatMul",
    np.maximum: "Max",
    np.minimum: "Min",
    np.negative: "Neg",
    np.absolute: "Abs",
    np.exp: "Exp",
    np.log: "Log",
    np.sqrt: "Sqrt",
    np.sin: "Sin",
    np.floor: "Floor",
    np.bitwise_and: "And",
    np.bitwise_or: "Or",
    np.invert: "Not",
}
_TESTS: dict[Any, str] = {
    np.less: "Less",
    np.less_equal: "LessOrEqual",
    np.greater: "Greater",
    np.greater_equal: "GreaterOrEqual",
    np.equal: "Equal",
    np.isnan: "IsNaN",
}


class Graph:
    """An ONNX graph that is written one operator at a time.

    An operand is the name of a value, or a constant: an array, a float32, or a list of int64.
    """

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

    def call(
        self, content: bytes, inputs: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]
    ) -> list[Any]:
        """`include`, from traced inputs to the traced float32 outputs that `shapes` names."""
        names = self.include(content, {port: value.name for port, value in inputs.items()})
        return [Traced.of(self, names[port], np.float32, shapes[port]) for port in shapes]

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


@final
class Traced(NDArrayOperatorsMixin):
    """A value in a graph. NumPy itself works out its type and shape, on samples of two lengths."""

    def __init__(self, graph: Graph, name: str, samples: Sequence[Array]) -> None:
        self.graph, self.name, self.samples = graph, name, samples
        self.dtype, self.ndim = samples[0].dtype, samples[0].ndim
        first, second = (sample.shape for sample in samples)
        self.shape = tuple(a if a == b else ROWS for a, b in zip(first, second, strict=True))

    @classmethod
    def of(cls, graph: Graph, name: str, dtype: Any, shape: Sequence[int]) -> Any:
        """The value `name`, typed so that it passes for an array."""
        shapes = ([rows if n == ROWS else n for n in shape] for rows in _SAMPLE_ROWS)
        return cls(graph, name, [np.zeros(sample, dtype) for sample in shapes])

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        options.pop("out", None)  # `x += y` binds x to the result
        if method == "__call__" and not options:
            if ufunc in COMPOSITES:
                return COMPOSITES[ufunc](*operands)
            if ufunc in _ARITHMETIC or ufunc in _TESTS:
                return self._elementwise(ufunc, operands)
        raise TypeError(f"numpy.{ufunc.__name__}.{method} cannot be exported")

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        if function in COMPOSITES:
            return COMPOSITES[function](*operands, **options)
        if function in _FUNCTIONS:
            return _FUNCTIONS[function](self, *operands, **options)
        raise TypeError(f"numpy.{function.__name__} cannot be exported")

    def __array__(self, *_: Any, **__: Any) -> Array:
        raise TypeError("A formula that is exported cannot read its values. See `looked_up`.")

    def __bool__(self) -> bool:
        raise TypeError("A formula that is exported cannot branch on its values.")

    def __iter__(self) -> Iterator[Self]:
        if self.shape[0] == ROWS:
            raise TypeError("A formula that is exported cannot loop over its rows.")
        return (self[position] for position in range(self.shape[0]))

    def __getitem__(self, index: Any) -> Self:
        """Whole numbers, slices, new axes, and at most one array of positions."""
        name, axis = self.name, 0
        for part in index if isinstance(index, tuple) else (index,):
            if part is None:
                name = self.graph.op("Unsqueeze", name, [axis])
            elif not isinstance(part, slice):
                name = self.graph.op("Gather", name, np.asarray(part, np.int64), axis=axis)
                axis += np.ndim(part) - 1
            elif part != slice(None):
                start, stop, step = (
                    (0, _LARGEST_INDEX, 1)[i] if end is None else end
                    for i, end in enumerate((part.start, part.stop, part.step))
                )
                name = self.graph.op("Slice", name, [start], [stop], [axis], [step])
            axis += 1
        return self._result(name, lambda sample: sample[index], self)

    def astype(self, dtype: Any, order: str = "K", copy: bool = True) -> Self:
        name = self.graph.constant(self._operand(self, dtype))
        return self._result(name, lambda sample: sample.astype(dtype), self)

    def copy(self) -> Self:
        return self

    def clip(self, low: Any, high: Any) -> Any:
        return np.clip(self, low, high)

    def repeat(self, repeats: int, axis: int) -> Any:
        return np.repeat(self, repeats, axis)

    def reshape(self, *shape: int) -> Self:
        name = self.graph.op("Reshape", self.name, list(shape))
        return self._result(name, lambda sample: sample.reshape(shape), self)

    def transpose(self, *axes: int) -> Self:
        name = self.graph.op("Transpose", self.name, perm=axes)
        if self.dtype == np.float64:
            # Changes nothing, but keeps ONNX Runtime 1.18 from fusing it with a MatMul into an
            # operator that it lacks in this type.
            name = self.graph.op("Reshape", name, [0] * self.ndim)
        return self._result(name, lambda sample: sample.transpose(axes), self)

    @property
    def T(self) -> Self:
        return self.transpose(*reversed(range(self.ndim)))

    def padded(self, block: int) -> Any:
        """Whole blocks of rows and at least one, as in the runtime, so that both round alike."""
        op = self.graph.op
        rows = op("Shape", self.name, end=1)
        blocks = op("Max", op("Div", op("Add", rows, [block - 1]), [block]), [1])
        lacking = op("Sub", op("Mul", blocks, [block]), rows)
        shape = op("Concat", lacking, list(self.shape[1:]), axis=0)
        zeros = op("Expand", np.zeros((), self.dtype), shape)
        return self._apply(self.dtype, "Concat", self.name, zeros, axis=0)

    def asserted(self, fault: str) -> Any:
        """Zeros, if all are true. Else the graph fails at an index, in a node named `fault`."""
        position = (~self).astype(np.int64).name
        return self._apply(np.float64, "Gather", np.zeros(1), position, name=fault)

    # Operations on text [row], which NumPy's protocols do not cover.

    def fullmatch(self, pattern: str) -> Any:
        """Whether each text matches a regular expression of RE2."""
        return self._apply(bool, "RegexFullMatch", self.name, pattern=pattern)

    def prefixed(self, prefix: Self | str) -> Any:
        """Each text with `prefix` before it."""
        return self._apply(object, "StringConcat", self._operand(prefix, object), self.name)

    def kept_if(self, condition: Any) -> Any:
        """The text where `condition` holds, and empty text elsewhere."""
        return np.where(condition, self, "")

    def split(self, mark: str | None, count: int) -> list[Any]:
        """The first `count` parts between marks, or between spaces. Absent ones are empty."""
        # The result is as wide as the row with most parts, so add a row that has enough.
        full_row = np.array([(mark or " ").join("0" * count)], object)
        rows = self.graph.op("Concat", full_row, self.name, axis=0)
        split = self.graph.ops("StringSplit", 2, rows, **({"delimiter": mark} if mark else {}))[0]
        split = self.graph.op("Slice", split, [1], [_LARGEST_INDEX], [0])
        parts = Traced.of(self.graph, split, object, [ROWS, count])
        return [parts[:, position] for position in range(count)]

    def number(self) -> Any:
        """Digits as float64. Empty text is 0."""
        return self._apply(np.float64, "Cast", self.prefixed("0").name, to=tensor_type(np.float64))

    def mapped(self, codes: Mapping[str, int], default: int) -> Any:
        """The code of each text."""
        table = {"keys_strings": list(codes), "values_int64s": list(codes.values())}
        return self._apply(np.int64, "LabelEncoder", self.name, **table, default_int64=default)

    def _apply(self, dtype: Any, operator: str, *operands: Any, **attributes: Any) -> Any:
        """An operator whose result has the shape of this value."""
        name = self.graph.op(operator, *operands, **attributes)
        return Traced.of(self.graph, name, dtype, self.shape)

    def _reduced(self, function: Any, operator: str, axis: int, keepdims: bool = False) -> Self:
        samples = [function(sample, axis=axis, keepdims=keepdims) for sample in self.samples]
        if operator.startswith("Arg"):
            source = self._operand(self, np.int32 if self.dtype == bool else self.dtype)
            name = self.graph.op(operator, source, axis=axis, keepdims=int(keepdims))
        else:
            source = self._operand(self, samples[0].dtype)
            name = self.graph.op(operator, source, [axis], keepdims=int(keepdims))
        return type(self)(self.graph, name, samples)

    sum = partialmethod(_reduced, np.sum, "ReduceSum")
    mean = partialmethod(_reduced, np.mean, "ReduceMean")
    max = partialmethod(_reduced, np.max, "ReduceMax")
    min = partialmethod(_reduced, np.min, "ReduceMin")
    argmax = partialmethod(_reduced, np.argmax, "ArgMax")
    argmin = partialmethod(_reduced, np.argmin, "ArgMin")

    def _elementwise(self, ufunc: Any, operands: Sequence[Any]) -> Self:
        samples = _on_samples(ufunc, operands)
        if ufunc in _TESTS:
            operator, dtype = _TESTS[ufunc], _on_samples(np.result_type, operands)[0]
        else:
            operator, dtype = _ARITHMETIC[ufunc], samples[0].dtype
        name = self.graph.op(operator, *(self._operand(operand, dtype) for operand in operands))
        return type(self)(self.graph, name, samples)

    def _where(self, condition: Any, chosen: Any, other: Any) -> Self:
        samples = _on_samples(np.where, (condition, chosen, other))
        sides = (self._operand(side, samples[0].dtype) for side in (chosen, other))
        name = self.graph.op("Where", self._operand(condition, bool), *sides)
        return type(self)(self.graph, name, samples)

    def _concatenate(self, parts: Sequence[Any], axis: int = 0) -> Self:
        samples = _on_samples(lambda *parts: np.concatenate(parts, axis), parts)
        filled = [part for part in parts if part.shape[axis]] or parts
        name = self.graph.op(
            "Concat", *(self._operand(part, samples[0].dtype) for part in filled), axis=axis
        )
        return type(self)(self.graph, name, samples)

    def _zeros_like(self, _: Self, dtype: Any = None) -> Self:
        zero = np.zeros((), dtype or self.dtype)
        name = self.graph.op("Expand", zero, self.graph.op("Shape", self.name))
        return self._result(name, lambda sample: np.zeros_like(sample, dtype), self)

    def _argsort(self, _: Self, axis: int, kind: str = "stable") -> Self:
        count = [self.shape[axis]]
        name = self.graph.ops("TopK", 2, self.name, count, axis=axis, largest=0)[1]
        return self._result(name, lambda sample: sample.argsort(axis), self)

    def _take_along_axis(self, values: Self, positions: Self, axis: int) -> Self:
        name = self.graph.op("GatherElements", values.name, positions.name, axis=axis)
        return self._result(name, lambda sample: sample.astype(values.dtype), positions)

    def _operand(self, value: Any, dtype: Any) -> str | Array:
        if not isinstance(value, Traced):
            return np.asarray(value, dtype)
        if value.dtype == dtype:
            return value.name
        return self.graph.op("Cast", value.name, to=tensor_type(dtype))

    def _result(self, name: str, function: Callable[..., Any], *operands: Any) -> Self:
        return type(self)(self.graph, name, _on_samples(function, operands))


def declared(graph: Graph, name: str, dtype: Any, *shape: int) -> Any:
    """A new input [row, *shape]."""
    return Traced.of(graph, graph.input(name, tensor_type(dtype), *shape), dtype, [ROWS, *shape])


def tensor_type(dtype: Any) -> int:
    """ONNX's name for a NumPy type. Objects are text."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def as_tensor(values: Array) -> Array:
    """Numbers and truth values as they are, and a list of anything else as text. None is empty."""
    if values.dtype.kind in "biuf":
        return values
    return np.array(["" if value is None else str(value) for value in values.tolist()], object)


@looked_up.register(Traced)
def _looked_up(positions: Traced, table: Array) -> Any:
    table = as_tensor(table)
    name = positions.graph.op("Gather", table, positions.astype(np.int64).name, axis=0)
    return Traced.of(positions.graph, name, table.dtype, positions.shape + table.shape[1:])


def _on_samples(function: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
    with np.errstate(all="ignore"):  # the samples' values mean nothing
        return [
            function(*(x.samples[i] if isinstance(x, Traced) else x for x in operands))
            for i in range(len(_SAMPLE_ROWS))
        ]


def _hypot(first: Any, second: Any) -> Any:
    """Without squaring either, which could overflow."""
    larger = np.maximum(np.maximum(abs(first), abs(second)), np.finfo(np.float64).tiny)
    return larger * np.sqrt((first / larger) ** 2 + (second / larger) ** 2)


def _searchsorted(rising: Floats, values: Any, side: str = "left") -> Any:
    """Bisection, unrolled."""
    steps = len(rising).bit_length()
    padded = np.r_[-np.inf, rising, np.full(2**steps - len(rising) - 1, np.inf)]
    precedes = np.less if side == "left" else np.less_equal
    count = np.zeros_like(values, np.int64)
    for bit in reversed(range(steps)):
        further = count + 2**bit
        count = np.where(precedes(looked_up(further, padded), values), further, count)
    return np.minimum(count, len(rising))


def _repeat(values: Any, repeats: int, axis: int) -> Any:
    return values[(slice(None),) * axis + (np.arange(values.shape[axis]).repeat(repeats),)]


def _column_stack(parts: Sequence[Any]) -> Any:
    return np.hstack([part[:, None] if part.ndim == 1 else part for part in parts])


# NumPy functions that ONNX lacks, or ONNX Runtime lacks in float64, made of those that it has.
COMPOSITES: dict[Any, Callable[..., Any]] = {
    np.power: lambda x, whole_exponent: reduce(np.multiply, [x] * whole_exponent),
    np.square: lambda x: x * x,
    np.hypot: _hypot,
    np.log1p: lambda x: np.log(1 + x),
    np.expm1: lambda x: np.exp(x) - 1,
    np.sinh: lambda x: (np.exp(x) - np.exp(-x)) / 2,
    np.cosh: lambda x: (np.exp(x) + np.exp(-x)) / 2,
    np.cos: lambda x: np.sin(x + np.pi / 2),
    np.remainder: lambda x, period: x - np.floor(x / period) * period,
    np.clip: lambda x, low, high: np.minimum(np.maximum(x, low), high),
    np.searchsorted: _searchsorted,
    np.repeat: _repeat,
    np.hstack: lambda parts: np.concatenate(parts, axis=min(parts[0].ndim - 1, 1)),
    np.column_stack: _column_stack,
}
_FUNCTIONS: dict[Any, Callable[..., Traced]] = {
    np.where: Traced._where,
    np.concatenate: Traced._concatenate,
    np.zeros_like: Traced._zeros_like,
    np.argsort: Traced._argsort,
    np.take_along_axis: Traced._take_along_axis,
}
