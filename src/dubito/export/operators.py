"""An ONNX graph for one row, operator by operator, as the body of a C function.

Whatever is constant, or only moves cells about, is left to ONNX's own reference implementation.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from dubito.arrays import Array
from dubito.errors import InputError
from dubito.export.kernels import Function, Term, c_type

Value = Term | Array

# `$` is the C type of the operands, and `~` is the f of a function of floats.
_ARITHMETIC = {
    "Add": "({0} + {1})",
    "Sub": "({0} - {1})",
    "Mul": "({0} * {1})",
    "Div": "({0} / {1})",
    "Neg": "(-{0})",
    "Reciprocal": "(1 / {0})",
    "Max": "max_$({0}, {1})",
    "Min": "min_$({0}, {1})",
    "Where": "pick_$({0}, {1}, {2})",
    "Sign": "sign_$({0})",
    "Relu": "max_$({0}, 0)",
    "LeakyRelu": "leaky_$({0}, ALPHA)",
    "Elu": "elu_$({0}, ALPHA)",
    "Selu": "(($)GAMMA * elu_$({0}, ALPHA))",
    "Softplus": "softplus_$({0})",
    "Sigmoid": "sigmoid_$({0})",
    "Abs": "fabs~({0})",
    "Pow": "pow~({0}, {1})",
    **{
        name: f"{name.lower()}~({{0}})"
        for name in ("Exp", "Log", "Sqrt", "Sin", "Cos", "Floor", "Tanh", "Asinh", "Erf")
    },
}
_TESTS = {
    "Less": "({0} < {1})",
    "LessOrEqual": "({0} <= {1})",
    "Greater": "({0} > {1})",
    "GreaterOrEqual": "({0} >= {1})",
    "Equal": "({0} == {1})",
    "And": "({0} & {1})",
    "Or": "({0} | {1})",
    "Not": "(!{0})",
    "IsNaN": "gap_$({0})",
}
_DEFAULTS = {"LeakyRelu": (0.01, 1.0), "Selu": (1.6732632, 1.050701)}  # alpha and gamma
_VIEWS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice")
_COPIES = ("Gather", "Split", "Expand", "Tile")  # which may read a cell twice
_REDUCTIONS = {
    "ReduceSum": ("{0} += {1};", 0),
    "ReduceMean": ("{0} += {1};", 0),
    "ReduceMax": ("raise_$(&{0}, {1});", -np.inf),
    "ReduceMin": ("lower_$(&{0}, {1});", np.inf),
}

HELPERS = {
    "max": "$ max_$($ a, $ b) { return a > b ? a : b; }",
    "min": "$ min_$($ a, $ b) { return a < b ? a : b; }",
    "raise": "void raise_$($ *most, $ x) { *most = x > *most ? x : *most; }",
    "lower": "void lower_$($ *least, $ x) { *least = x < *least ? x : *least; }",
    "pick": "$ pick_$(int first, $ a, $ b) { return first ? a : b; }",
    "gap": "int gap_$($ x) { return x != x; }",
    "sign": "$ sign_$($ x) { return x > 0 ? 1 : x < 0 ? -1 : 0; }",
    "leaky": "$ leaky_$($ x, $ slope) { return x * (x > 0 ? 1 : slope); }",
    "elu": "$ elu_$($ x, $ alpha) { return x > 0 ? x : alpha * expm1~(x); }",
    "softplus": "$ softplus_$($ x) { return (x > 0 ? x : 0) + log1p~(exp~(-fabs~(x))); }",
    "sigmoid": """$ sigmoid_$($ x) {
    /* exp(-x) = 2^n exp(r), written out so that a loop of it is vectorised. */
    union { float value; int32_t bits; } size, power;
    size.value = fabsf((float)x);
    size.bits = size.bits < 0x42AE0000 ? size.bits : 0x42AE0000; /* at most 87 */
    const float y = copysignf(size.value, (float)-x);
    const int32_t biased = (int32_t)(y * 1.44269504f + 127.5f);
    const float n = (float)(biased - 127), r = y - n * 0.693145752f - n * 1.42860677e-6f;
    const float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    power.bits = biased << 23;
    return 1 / (1 + power.value * (1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * tail)))));
}""",
}
"""Small functions that the expressions call, as `typed` takes them."""


def typed(text: str, kind: str) -> str:
    """The text with `$` and `~` filled in, for operands of this C type."""
    return text.replace("$", kind).replace("~", "f" * (kind == "float"))


class Translation:
    """Writes a graph into `function`. A text becomes its position in `texts`."""

    def __init__(self, content: bytes, inputs: Mapping[str, Term]) -> None:
        model = onnx.load_from_string(content)
        self.function, self.texts = Function(), dict[str, int]()
        self._opsets = {opset.domain: opset.version for opset in model.opset_import}
        self._values: dict[str, Value] = dict(inputs)
        self._uses = Counter(name for node in _all_nodes(model.graph) for name in node.input)
        for constant in model.graph.initializer:
            self._values[constant.name] = numpy_helper.to_array(constant)
        names = [port.name for port in model.graph.output]
        self.outputs = dict(zip(names, self._graph(model.graph), strict=True))

    def _graph(self, graph: onnx.GraphProto) -> list[Term]:
        for node in graph.node:
            operands = [self._values[name] if name else None for name in node.input]
            for name, value in zip(node.output, self._node(node, operands), strict=False):
                is_shared = isinstance(value, Term) and self._uses[name] > 1
                self._values[name] = self._stored(value) if is_shared else value
        return [self._term(self._values[port.name]) for port in graph.output]

    def _node(self, node: onnx.NodeProto, operands: list[Any]) -> list[Any]:
        operator, (x, *rest) = node.op_type, operands or [None]
        if operator != "If" and not any(isinstance(operand, Term) for operand in operands):
            return self._evaluated(node, operands)
        if operator == "Shape":
            return self._evaluated(node, [x.operands[0].cells])
        if operator in (*_VIEWS, *_COPIES) and not any(isinstance(part, Term) for part in rest):
            x = x if operator in _VIEWS else self._stored(x)
            moves = (partial(self._moved, node, rest, i) for i in range(len(node.output)))
            return [*map(x.moved, moves)]
        options = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if operator in (*_ARITHMETIC, *_TESTS):
            result = self._elementwise(operator, *operands, **options)
        elif operator in _REDUCTIONS:
            result = self._reduction(operator, *operands, **options)
        elif method := getattr(self, f"_{operator.lower()}_of", None):
            result = method(*operands, **options)
        else:
            raise _unsupported(f"the operator {operator}")
        is_empty = not result.size
        return [np.zeros(result.shape, result.dtype) if is_empty else result]

    def _evaluated(self, node: onnx.NodeProto, operands: list[Any]) -> list[Array]:
        feeds = {name: x for name, x in zip(node.input, operands, strict=True) if name}
        results: Any = ReferenceEvaluator(node, opsets=self._opsets).run(None, feeds)
        return [np.asarray(result) for result in results]

    def _moved(self, node: onnx.NodeProto, rest: list[Any], result: int, cells: Array) -> Array:
        return self._evaluated(node, [cells, *rest])[result]

    def _term(self, value: Value) -> Term:
        if isinstance(value, Term):
            return value
        if value.dtype.kind in "OU":
            numbers = [self.texts.setdefault(text, len(self.texts)) for text in value.flat]
            return Term.of(None, np.array(numbers, np.int32).reshape(value.shape), object)
        return Term.of(None, value, value.dtype)

    def _stored(self, value: Value) -> Term:
        return self.function.stored(self._term(value))

    def _elementwise(self, operator: str, *operands: Value, **options: float) -> Term:
        terms = [*map(self._term, operands)]
        dtype, (alpha, gamma) = terms[-1].dtype, _DEFAULTS.get(operator, (1.0, 1.0))
        dtype = terms[0].dtype if operator == "Pow" else dtype
        expression = typed(_TESTS.get(operator) or _ARITHMETIC[operator], c_type(dtype))
        for name, default in (("alpha", alpha), ("gamma", gamma)):
            expression = expression.replace(name.upper(), repr(float(options.get(name, default))))
        if len(terms) != expression.count("{"):
            raise _unsupported(f"{operator} of {len(terms)} values")
        term = self.function.joined(expression, bool if operator in _TESTS else dtype, *terms)
        return replace(term, is_sparse=operator == "Relu" or operator in _TESTS)

    def _clip_of(self, x: Term, low: Value | None = None, high: Value | None = None) -> Term:
        x = x if low is None else self._elementwise("Max", x, low)
        x = x if high is None else self._elementwise("Min", x, high)
        return replace(x, is_sparse=isinstance(low, np.ndarray) and not low.any())

    def _isinf_of(self, x: Term, detect_negative: int = 1, detect_positive: int = 1) -> Term:
        ends = np.where([detect_negative, detect_positive], [-np.inf, np.inf], np.nan)
        low, high = (self._elementwise("Equal", x, np.array(end, x.dtype)) for end in ends)
        return self._elementwise("Or", low, high)

    def _cast_of(self, x: Term, to: int, **_: Any) -> Term:
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(to))
        if dtype == x.dtype:
            return x
        expression = "({0} != 0)" if dtype.kind == "b" else f"({c_type(dtype)}){{0}}"
        return replace(self.function.joined(expression, dtype, x), is_sparse=x.is_sparse)

    def _concat_of(self, *parts: Value, axis: int) -> Term:
        terms = [self._term(part) for part in parts if part.size] or [self._term(parts[0])]
        if len(terms) == 1:
            return terms[0]
        ends, shape = np.cumsum([term.shape[axis] for term in terms]), list(terms[0].shape)
        shape[axis] = int(ends[-1])
        whole = self.function.variable(shape, terms[0].dtype)
        for term, end in zip(terms, ends, strict=True):
            own = np.arange(end - term.shape[axis], end)
            self.function.assign(whole.moved(partial(np.take, indices=own, axis=axis)), term)
        is_sparse = 2 * sum(term.size for term in terms if term.is_sparse) > whole.size
        return replace(whole, is_sparse=is_sparse)

    def _gather_of(self, table: Value, positions: Term, axis: int = 0) -> Term:
        """Gather at positions that vary by row. The graph's own arithmetic keeps them in range."""
        shape, axis = table.shape, axis % len(table.shape)
        starts: Any = np.arange(table.size).reshape(shape).take(0, axis)
        starts = np.expand_dims(starts, tuple(range(axis, axis + len(positions.shape))))
        after = tuple(range(1 + axis - len(shape), 0))
        return self._looked_up(
            table, positions.moved(lambda x: np.expand_dims(x, after)), starts, axis
        )

    def _gatherelements_of(self, table: Value, positions: Term, axis: int = 0) -> Term:
        starts = np.arange(table.size).reshape(table.shape).take([0], axis)
        return self._looked_up(table, positions, starts, axis % len(table.shape))

    def _looked_up(self, table: Value, positions: Term, starts: Array, axis: int) -> Term:
        term, step = self._term(table), math.prod(table.shape[axis + 1 :])
        if isinstance(table, Term):
            self.function.assign(copy := self.function.variable(term.shape, term.dtype), term)
            name = copy.operands[0].variable
        else:
            name = self.function.table(term.operands[0].cells)
        offsets = Term.of(Function.POSITIONS, starts, np.int64)
        expression = f"{name}[{{0}} * {step} + {{1}}]"
        return self.function.joined(expression, term.dtype, self._stored(positions), offsets)

    def _reduction(
        self, operator: str, x: Term, axes: Any = None, keepdims: int = 1, **_: Any
    ) -> Term:
        rank, (step, start) = len(x.shape), _REDUCTIONS[operator]
        if start and x.dtype.kind != "f":
            raise _unsupported(f"{operator} of whole numbers")
        axes = sorted(int(axis) % rank for axis in (range(rank) if axes is None else axes))
        result = self.function.reduced(x, axes, typed(step, c_type(x.dtype)), start)
        if operator == "ReduceMean":
            result = self._elementwise("Div", result, np.array(x.size // result.size, x.dtype))
        return result.moved(lambda cells: np.expand_dims(cells, axes)) if keepdims else result

    def _position(self, operator: str, x: Term, axis: int = 0, keepdims: int = 1) -> Term:
        """The first position that has the extreme."""
        x, axis = self._stored(self._cast_of(x, onnx.TensorProto.DOUBLE)), axis % len(x.shape)
        is_extreme = self._elementwise("Equal", x, self._reduction(operator, x, [axis]))
        own = np.arange(x.shape[axis], dtype=float).reshape(-1, *[1] * (len(x.shape) - axis - 1))
        places = self._elementwise("Where", is_extreme, own, own.max(keepdims=True))
        first = self._reduction("ReduceMin", places, [axis], keepdims)
        return self._cast_of(first, onnx.TensorProto.INT64)

    def _argmax_of(self, x: Term, **options: int) -> Term:
        return self._position("ReduceMax", x, **options)

    def _argmin_of(self, x: Term, **options: int) -> Term:
        return self._position("ReduceMin", x, **options)

    def _matmul_of(self, first: Value, second: Value) -> Term:
        a, b = self._term(first), self._term(second)
        if len(b.shape) > 1:  # to [..., m, k, n]
            b = b.moved(lambda cells: cells[..., None, :, :]) if len(a.shape) > 1 else b
            a = a.moved(lambda cells: cells[..., None])
        axis = max(len(a.shape), len(b.shape)) - min(len(second.shape), 2)
        return self.function.product(a, b, [axis])

    def _gemm_of(self, a: Value, b: Value, shift: Value | None = None, **options: Any) -> Term:
        first, second = (
            self._term(x).moved(np.transpose) if options.get(flag) else x
            for x, flag in ((a, "transA"), (b, "transB"))
        )
        if options.get("alpha", 1) != 1 or options.get("beta", 1) != 1:
            raise _unsupported("a scaled Gemm")
        product = self._matmul_of(first, second)
        return product if shift is None else self._elementwise("Add", product, shift)

    def _batchnormalization_of(
        self, x: Term, *parts: Array, epsilon: float = 1e-5, **_: Any
    ) -> Term:
        scale, shift, mean, variance = (p.reshape(-1, *[1] * (len(x.shape) - 2)) for p in parts)
        scale = scale / np.sqrt(variance + np.float32(epsilon))
        return self._elementwise("Add", self._elementwise("Mul", x, scale), shift - mean * scale)

    def _conv_of(self, x: Term, weight: Array, bias: Array | None = None, **options: Any) -> Term:
        if weight.ndim == 3:  # along one axis, as on an image of one line
            for name in ("strides", "dilations"):
                options[name] = [1, *options.get(name, [1])]
            before, after = options.get("pads", (0, 0))
            line = x.moved(lambda cells: cells[:, :, None])
            options["pads"] = [0, before, 0, after]
            maps = self._conv_of(line, weight[:, :, None], bias, **options)
            return maps.moved(lambda cells: cells[:, :, 0])
        groups, (channels, _, *kernel) = options.pop("group", 1), weight.shape
        windows = self._windows(x, 0, **options | {"kernel_shape": kernel})
        _, _, height, width, *_ = windows.shape
        # To [y, x, group, in, kernel y, kernel x, out]: the output channels are the inner loop.
        windows = windows.moved(
            lambda cells: cells.reshape(groups, -1, height, width, *kernel, 1).transpose(
                2, 3, 0, 1, 4, 5, 6
            )
        )
        filters = np.moveaxis(weight.reshape(groups, -1, *weight.shape[1:]), 1, -1)
        maps = self.function.product(windows, self._term(filters), [3, 4, 5]).moved(
            lambda cells: cells.reshape(1, height, width, channels).transpose(0, 3, 1, 2)
        )
        return maps if bias is None else self._elementwise("Add", maps, bias[:, None, None])

    def _globalaveragepool_of(self, x: Term) -> Term:
        return self._reduction("ReduceMean", x, range(2, len(x.shape)))

    def _averagepool_of(self, x: Term, count_include_pad: int = 0, **options: Any) -> Term:
        if any(options.get("pads", ())) and not count_include_pad:
            raise _unsupported("an AveragePool that leaves out its padding")
        return self._reduction("ReduceMean", self._windows(x, 0, **options), [4, 5], 0)

    def _maxpool_of(self, x: Term, **options: Any) -> Term:
        return self._reduction("ReduceMax", self._windows(x, -np.inf, **options), [4, 5], 0)

    def _windows(self, x: Term, fill: float, kernel_shape: list[int], **options: Any) -> Term:
        """[1, channel, y, x, kernel y, kernel x]"""
        is_plain = options.get("auto_pad", b"NOTSET") == b"NOTSET" and not options.get("ceil_mode")
        if len(x.shape) != 4 or x.shape[0] != 1 or not is_plain:
            raise _unsupported("a convolution or a pooling other than a plain one of images")
        top, left, bottom, right = options.get("pads", [0] * 4)
        (down, across), (tall, wide) = (options.get(n, (1, 1)) for n in ("strides", "dilations"))
        _, channels, height, width = x.shape
        shape, order = (1, channels, top + height + bottom, left + width + right), (0, 2, 3, 1)
        padded = self.function.variable(shape, x.dtype, order)
        if shape != x.shape:
            self.function.assign(padded, self._term(np.array(fill, x.dtype)), order)
        inside = padded.moved(lambda cells: cells[..., top : top + height, left : left + width])
        self.function.assign(inside, x, order)
        reach = (kernel_shape[0] - 1) * tall + 1, (kernel_shape[1] - 1) * wide + 1
        chosen = np.s_[:, :, ::down, ::across, ::tall, ::wide]
        return padded.moved(lambda cells: sliding_window_view(cells, reach, (2, 3))[chosen])

    def _if_of(self, condition: Term, then_branch: Any, else_branch: Any) -> Term:
        (other,) = self._graph(else_branch)
        self.function.assign(result := self.function.variable(other.shape, other.dtype), other)
        truth = self.function.variable((), bool)
        self.function.assign(truth, condition.moved(np.squeeze))
        self.function.line(f"if ({truth.operands[0].variable}[0]) {{")
        self.function.assign(result, self._graph(then_branch)[0])
        self.function.line("}")
        return result


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g)


def _unsupported(what: str) -> InputError:
    return InputError(
        f"The network uses {what}, which the C export does not cover. Export it as ONNX instead."
    )
