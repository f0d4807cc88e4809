"""Writing ONNX by running NumPy code on arrays that record what is done to them.

The formulas for encoding, calibration, novelty and decisions are written once, in NumPy. Given a
`Traced` in place of an array, they write themselves into a `Graph`. So they must not ask for the
number of rows or branch on a value, and they index a constant by a variable through `looked_up`.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from functools import partialmethod, reduce
from typing import Any, Self, final

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from dubito.arrays import Array, Floats, looked_up, where_needed
from dubito.sessions import message, parsed

ROWS = -1
"""In a shape, the axis whose length is not known until the graph runs."""

INNER = "/"
"""Starts the name of every value that is not an input or an output."""

_OLDEST_OPSET, _IR_VERSION = 18, 9
_DOMAINS = {"LabelEncoder": "ai.onnx.ml", "Tokenizer": "com.microsoft"}
_DOMAIN_OPSETS = {"ai.onnx.ml": 2, "com.microsoft": 1}
_FIRST_OPSETS = {"RegexFullMatch": 20, "StringConcat": 20, "StringSplit": 20}
# ONNX numbers its types in this order, from 1.
_TENSOR_TYPES = ("f4", "u1", "i1", "u2", "i2", "i4", "i8", "O", "?", "f2", "f8", "u4", "u8")
_ATTRIBUTES = {float: ("f", 1), int: ("i", 2), str: ("s", 3), bytes: ("g", 5)}
_LIST_ATTRIBUTES = {int: ("ints", 7), str: ("strings", 8)}
_FEW_COLUMNS = 8  # that are gathered cell by cell
_MOST_COMPARED = 256  # edges that a value is compared with all at once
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
    np.sign: "Sign",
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
    A repeated node or constant is written once. With `pads`, the graph pads a network's input to
    whole blocks of rows; without it, whoever runs the graph must.
    """

    def __init__(self, *, pads: bool = True) -> None:
        self.pads = pads
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._known: dict[Hashable, list[str]] = {}
        self._unshaped: dict[str, str] = {}
        self._factors: dict[str, tuple[Any, Any]] = {}
        self._branches: dict[str, tuple[str, str, int]] = {}
        self._opset, self._ir_version = _OLDEST_OPSET, _IR_VERSION
        self._opsets = dict(_DOMAIN_OPSETS)

    def input(self, name: str, dtype: int, *shape: int | str) -> str:
        """Declare an input of shape [row, *shape]."""
        self._inputs.append(_port(name, dtype, ["row", *shape]))
        return name

    def output(self, name: str, value: str, shape: Sequence[int | str], dtype: int = 1) -> None:
        """Declare an output, by default of float32."""
        self._nodes.append(_node("Identity", [value], [name]))
        self._outputs.append(_port(name, dtype, shape))

    def op(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """Add a node, and return the name of its result."""
        return self.ops(operator, 1, *operands, **attributes)[0]

    def ops(self, operator: str, results: int, *operands: Any, **attributes: Any) -> list[str]:
        """Add a node with several results. The attribute `name` is what an error calls it."""
        inputs = [self.constant(operand) for operand in operands]
        if (key := (operator, *inputs, repr(attributes))) not in self._known:
            stem = f"{INNER}{operator.lower()}_{len(self._nodes)}"
            self._known[key] = [stem + "'" * number for number in range(results)]
            self._nodes.append(_node(operator, inputs, self._known[key], **attributes))
            self._opset = max(self._opset, _FIRST_OPSETS.get(operator, 0))
        return self._known[key]

    def columns(self, matrix: str, positions: Array) -> str:
        """The columns of a matrix at these `positions`."""
        positions = np.asarray(positions, np.int64)
        if len(positions) <= _FEW_COLUMNS:
            return self.op("Gather", matrix, positions, axis=1)
        # ONNX Runtime gathers whole rows ten times as fast as single cells.
        rows = self.op("Gather", self.op("Transpose", matrix), positions, axis=0)
        return self.op("Transpose", rows)

    def reshaped(self, value: str, shape: list[int]) -> str:
        """A Reshape. Of several in succession, only the last is written."""
        source = self._unshaped.get(value, value)
        self._unshaped[name := self.op("Reshape", source, shape)] = source
        return name

    def product(self, first: Any, second: Any) -> str:
        """The product of two matrices."""
        self._factors[name := self.op("Gemm", first, second)] = first, second
        return name

    def shifted(self, value: Any, amount: Any) -> str:
        """`value + amount`, of the shape of `value`. It is fused into a preceding product."""
        if value in self._factors:
            return self.op("Gemm", *self._factors[value], amount)
        return self.op("Add", value, amount)

    def branch(self, condition: str, chosen: str, other: str, dtype: int) -> str:
        """One of two values, by one truth value. What only `chosen` needs is run only for it."""
        name = f"{INNER}if_{len(self._nodes)}"
        self._nodes.append(_node("If", [condition, other], [name]))
        self._branches[name] = chosen, other, dtype
        return name

    def call(
        self, content: bytes, inputs: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]
    ) -> list[Any]:
        """Add a whole model, from traced inputs to the float32 outputs that `shapes` names."""
        model, prefix = parsed(content), f"{INNER}model_{len(self._nodes)}{INNER}"
        (part,) = model.graph
        fed = {n: inputs[n].name for port in part.input for n in port.name if n in inputs}
        for node in part.node:
            for names in (node.input, node.output):
                names[:] = [fed.get(name, name and prefix + name) for name in names]
            node.name[:] = node.output[:1]
        for constant in part.initializer:
            constant.name[:] = [prefix + name for name in constant.name]
        self._nodes += part.node
        self._constants += part.initializer
        standard = (opset for opset in model.opsets if not any(opset.family))
        self._opset = max(self._opset, *(opset.version[-1] for opset in standard))
        for family, version in self._opsets.items():
            theirs = (opset.version[-1] for opset in model.opsets if family in opset.family)
            self._opsets[family] = max([version, *theirs])
        self._ir_version = max(self._ir_version, *model.ir_version)
        return [Traced.of(self, prefix + port, np.float32, shapes[port]) for port in shapes]

    def serialise(self, metadata: Mapping[str, str] | None = None) -> bytes:
        """The model, less whatever no output needs."""
        needed = {port.name[0] for port in self._outputs}
        nodes = self._nodes_for(needed)
        always = {name for node in nodes for name in node.output}
        for place, node in enumerate(nodes):
            if node.output[0] in self._branches:
                nodes[place] = self._if(node, always, needed)
        constants = [constant for constant in self._constants if constant.name[0] in needed]
        ports = {"input": self._inputs, "output": self._outputs}
        opsets = [message("Opset", family="", version=self._opset)]
        used = {domain.decode() for node in nodes for domain in node.domain}
        for family in filter(used.__contains__, self._opsets):
            opsets.append(message("Opset", family=family, version=self._opsets[family]))
        content: bytes = message(
            "Model",
            ir_version=self._ir_version,
            producer="dubito",
            graph=message("Graph", name="dubito", node=nodes, initializer=constants, **ports),
            opsets=opsets,
            metadata=[message("Entry", key=k, value=v) for k, v in (metadata or {}).items()],
        ).SerializeToString()
        return content

    def constant(self, operand: Any) -> str:
        """The name of an operand."""
        if isinstance(operand, str):
            return operand
        if not isinstance(operand, np.ndarray):
            operand = np.array(operand, np.int64 if isinstance(operand, list) else np.float32)
        cells: dict[str, Any]
        if operand.dtype == object:
            cells = {"strings": [text.encode() for text in operand.flat]}
        else:
            cells = {"raw_data": operand.astype(operand.dtype.newbyteorder("<")).tobytes()}
        key = (operand.dtype, operand.shape, cells.get("raw_data") or tuple(operand.flat))
        if key not in self._known:
            self._known[key] = [name := f"{INNER}constant_{len(self._constants)}"]
            form = {"dims": list(operand.shape), "data_type": tensor_type(operand.dtype)}
            self._constants.append(message("Tensor", name=name, **form, **cells))
        return self._known[key][0]

    def _nodes_for(self, needed: set[str], at_hand: Collection[str] = ()) -> list[Any]:
        """The nodes that give the `needed` values, in order. Their inputs join that set."""
        nodes = []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output) and node.output[0] not in at_hand:
                needed.update(node.input)
                nodes.append(node)
        return nodes[::-1]

    def _if(self, node: Any, always: set[str], needed: set[str]) -> Any:
        """The node with its two branches, whose constants are then `needed` too."""
        (name,), branches = node.output, {}
        *values, dtype = self._branches[name]
        for side, value in zip(("then_branch", "else_branch"), values, strict=True):
            own, result = {str(value)}, f"{name}{INNER}{side}"
            nodes = [*self._nodes_for(own, always), _node("Identity", [str(value)], [result])]
            branch = message("Graph", name=result, node=nodes, output=_port(result, dtype, None))
            branches[side] = branch.SerializeToString()
            needed |= own
        return _node("If", node.input[:1], [name], **branches)


def _node(operator: str, inputs: list[str], outputs: list[str], **attributes: Any) -> Any:
    # ONNX Runtime 1.18 and 1.19 can give two nameless nodes one name, and then fail.
    name, written = attributes.pop("name", outputs[0]), []
    for key, value in attributes.items():
        is_list = isinstance(value, list | tuple)
        values = list(value) if is_list else [value]
        field, kind = (_LIST_ATTRIBUTES if is_list else _ATTRIBUTES)[type(values[0])]
        values = [each.encode() if isinstance(each, str) else each for each in values]
        written.append(message("Attribute", name=key, type=kind, **{field: values}))
    domain = [_DOMAINS[operator].encode()] if operator in _DOMAINS else []
    ends = {"input": inputs, "output": outputs}
    return message(
        "Node", op_type=operator.encode(), name=name, domain=domain, attribute=written, **ends
    )


def _port(name: str, dtype: int, shape: Sequence[int | str] | None) -> Any:
    axes = [message("Axis", **{"name" if isinstance(n, str) else "length": n}) for n in shape or ()]
    shapes = [] if shape is None else [message("Shape", axes=axes)]
    tensor = message("TensorType", data_type=dtype, shape=shapes)
    return message("Port", name=name, type=message("Type", tensor=tensor))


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
            elif (self.ndim, axis, np.ndim(part)) == (2, 1, 1) and name == self.name:
                name = self.graph.columns(name, part)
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
        result = self._result(name, lambda sample: sample[index], self)
        cells = np.arange(self.samples[1].size).reshape(self.samples[1].shape)
        return self if np.array_equal(cells[index], cells) else result

    def astype(self, dtype: Any, order: str = "K", copy: bool = True) -> Self:
        name = self.graph.constant(self._operand(self, dtype))
        return self._result(name, lambda sample: sample.astype(dtype), self)

    def copy(self) -> Self:
        return self

    def clip(self, low: Any, high: Any) -> Any:
        if np.ndim(low) or np.ndim(high):
            return np.minimum(np.maximum(self, low), high)
        limits = (self._operand(limit, self.dtype) for limit in (low, high))
        return self._apply(self.dtype, "Clip", self.name, *limits)

    def repeat(self, repeats: int, axis: int) -> Any:
        return np.repeat(self, repeats, axis)

    def reshape(self, *shape: int) -> Self:
        name = self.graph.reshaped(self.name, list(shape))
        return self._result(name, lambda sample: sample.reshape(shape), self)

    def transpose(self, *axes: int) -> Self:
        name = self.graph.op("Transpose", self.name, perm=axes)
        return self._result(name, lambda sample: sample.transpose(axes), self)

    @property
    def T(self) -> Self:
        return self.transpose(*reversed(range(self.ndim)))

    def padded(self, block: int, like: Self) -> Any:
        """Whole blocks of rows and at least one, as in the runtime, so that both round alike.

        `like` has as many rows. Values that are padded like the same one share the arithmetic.
        """
        op, is_end = self.graph.op, np.arange(2 * self.ndim) == self.ndim
        rest = op("Mod", op("Shape", like.name, end=1), np.where(is_end, block, 1).tolist())
        return self._apply(self.dtype, "Pad", self.name, op("Sub", (is_end * block).tolist(), rest))

    def unpadded(self, like: Self) -> Any:
        """With as many rows as `like` has."""
        rows = self.graph.op("Shape", like.name, end=1)
        return self._apply(self.dtype, "Slice", self.name, [0], rows, [self.shape.index(ROWS)])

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
        inputs = [self._operand(operand, dtype) for operand in operands]
        if ufunc is np.matmul:
            name = self._product(inputs, tuple(operand.ndim for operand in operands))
        elif ufunc is np.add and operands[0] is self and samples[1].shape == self.samples[1].shape:
            name = self.graph.shifted(*inputs)
        else:
            name = self.graph.op(operator, *inputs)
        return type(self)(self.graph, name, samples)

    def _product(self, inputs: list[Any], ranks: tuple[int, ...]) -> str:
        """ONNX Runtime 1.18 fuses a Transpose and a MatMul into an operator that lacks float64.

        It leaves alone a Gemm, and a Transpose that is followed by an idle Reshape.
        """
        op = self.graph.op
        if ranks == (2, 2):
            return self.graph.product(*inputs)
        if ranks == (2, 1):  # as a MatMul, each row would also be a product of its own
            return op("Squeeze", op("Gemm", inputs[0], op("Unsqueeze", inputs[1], [1])), [1])
        pairs = zip(inputs, ranks, strict=True)
        return op(
            "MatMul", *(op("Reshape", x, [0] * n) if _is_transposed(x) else x for x, n in pairs)
        )

    def _where(self, condition: Any, chosen: Any, other: Any) -> Self:
        samples = _on_samples(np.where, (condition, chosen, other))
        sides = (self._operand(side, samples[0].dtype) for side in (chosen, other))
        name = self.graph.op("Where", self._operand(condition, bool), *sides)
        return type(self)(self.graph, name, samples)

    def _concatenate(self, parts: Sequence[Any], axis: int = 0) -> Self:
        samples = _on_samples(lambda *parts: np.concatenate(parts, axis), parts)
        filled = [part for part in parts if part.shape[axis]] or parts
        names = [self.graph.constant(self._operand(part, samples[0].dtype)) for part in filled]
        name = self.graph.op("Concat", *names, axis=axis) if names[1:] else names[0]
        return type(self)(self.graph, name, samples)

    def _zeros_like(self, _: Self, dtype: Any = None) -> Self:
        zero = np.zeros((), dtype or self.dtype)
        name = self.graph.op("Expand", zero, self.graph.op("Shape", self.name))
        return self._result(name, lambda sample: np.zeros_like(sample, dtype), self)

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


def declared(graph: Graph, name: str, dtype: Any, *shape: int | str) -> Any:
    """A new input [row, *shape]. An axis with a name is free, and only a network may read it."""
    known = [ROWS, *(1 if isinstance(length, str) else length for length in shape)]
    return Traced.of(graph, graph.input(name, tensor_type(dtype), *shape), dtype, known)


def finished(
    graph: Graph, outputs: Mapping[str, Traced], metadata: Mapping[str, str] | None = None
) -> bytes:
    """The graph as a model with these `outputs`, each [row, ...]."""
    for name, value in outputs.items():
        graph.output(name, value.name, ["row", *value.shape[1:]], tensor_type(value.dtype))
    return graph.serialise(metadata)


def tensor_type(dtype: Any) -> int:
    """ONNX's name for a NumPy type. Objects are text."""
    return 1 + [*map(np.dtype, _TENSOR_TYPES)].index(np.dtype(dtype))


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


@where_needed.register(Traced)
def _where_needed(is_needed: Traced, compute: Callable[[], Any], otherwise: Traced) -> Any:
    chosen: Any = np.where(is_needed[:, None], compute(), otherwise)
    graph, is_any = is_needed.graph, is_needed.astype(np.int32).sum(axis=0) > 0
    other = otherwise.astype(chosen.dtype).name
    name = graph.branch(is_any.name, chosen.name, other, tensor_type(chosen.dtype))
    return Traced(graph, name, chosen.samples)


def _is_transposed(operand: str | Array) -> bool:
    return isinstance(operand, str) and operand.startswith(f"{INNER}transpose")


def _on_samples(function: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
    with np.errstate(all="ignore"):  # the samples' values mean nothing
        return [
            function(*(x.samples[i] if isinstance(x, Traced) else x for x in operands))
            for i in range(len(_SAMPLE_ROWS))
        ]


def _hypot(first: Any, second: Any) -> Any:
    """sqrt(first^2 + second^2), scaled so that neither square can overflow."""
    larger = np.maximum(np.maximum(abs(first), abs(second)), np.finfo(np.float64).tiny)
    return larger * np.sqrt((first / larger) ** 2 + (second / larger) ** 2)


def _searchsorted(rising: Floats, values: Any, side: str = "left") -> Any:
    """Counts the edges that precede each value. Of many edges, it first finds their block."""
    precedes = np.less if side == "left" else np.less_equal
    beside = values[(slice(None),) * values.ndim + (None,)]
    if len(rising) <= _MOST_COMPARED:
        return precedes(rising, beside).sum(axis=values.ndim)
    size = math.isqrt(len(rising))
    block = _searchsorted(rising[size - 1 :: size], values, side)
    blocks = np.r_[rising, np.full(size - len(rising) % size, np.nan)].reshape(-1, size)
    return size * block + precedes(looked_up(block, blocks), beside).sum(axis=values.ndim)


def _repeat(values: Any, repeats: int, axis: int) -> Any:
    return values[(slice(None),) * axis + (np.arange(values.shape[axis]).repeat(repeats),)]


def _column_stack(parts: Sequence[Any]) -> Any:
    if len(parts) > 3 and all(part.ndim == 1 for part in parts):  # three nodes, however many
        return np.concatenate(parts).reshape(len(parts), -1).T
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
    np.clip: lambda x, low, high: x.clip(low, high),
    np.searchsorted: _searchsorted,
    np.repeat: _repeat,
    np.hstack: lambda parts: np.concatenate(parts, axis=min(parts[0].ndim - 1, 1)),
    np.column_stack: _column_stack,
}
_FUNCTIONS: dict[Any, Callable[..., Traced]] = {
    np.where: Traced._where,
    np.concatenate: Traced._concatenate,
    np.zeros_like: Traced._zeros_like,
    np.take_along_axis: Traced._take_along_axis,
}
