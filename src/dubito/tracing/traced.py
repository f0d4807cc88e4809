"""An array that writes ONNX when NumPy is applied to it.

The formulas for calibration, novelty and decisions are written once, in NumPy. Given one of these
in place of an array, they write themselves into a graph. So they must not ask for the number of
rows or branch on a value, and they index a constant by a variable through `looked_up`.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partialmethod
from typing import Any, Self, final

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import helper

from dubito.arrays import Array, looked_up
from dubito.tracing.composites import COMPOSITES
from dubito.tracing.graph import Graph

ROWS = -1
"""In a shape, the axis whose length is not known until the graph runs."""

_SAMPLE_ROWS = (2, 3)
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
_LARGEST_INDEX = np.iinfo(np.int64).max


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


_FUNCTIONS: dict[Any, Callable[..., Traced]] = {
    np.where: Traced._where,
    np.concatenate: Traced._concatenate,
    np.zeros_like: Traced._zeros_like,
    np.argsort: Traced._argsort,
    np.take_along_axis: Traced._take_along_axis,
}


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
