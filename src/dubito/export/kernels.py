"""Loops in C over values whose shapes are known.

A value is a `Term`: an expression, and for each of its operands an array that says which cell of
which variable lies at each place. Moving data about only changes those arrays, and costs nothing
when the code runs. Arithmetic joins expressions, so that a chain of it becomes one loop.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from dubito.arrays import Array

C_TYPES = {"f4": "float", "f8": "double", "i8": "int64_t", "i4": "int32_t", "u1": "uint8_t"}

_NAME = re.compile(r"\b[vt]\d+\b")  # of a variable or a table
_ROWS_OF_TABLE = re.compile(r"t\d+\[")
_VECTOR = 8  # a shorter loop does not fill one
_SHARED_FROM = 256  # cells, from which a variable's memory is used again


def c_type(dtype: Any) -> str:
    """The C type for a NumPy one. A truth value is 0 or 1, and a text is its number."""
    dtype = np.dtype(dtype)
    return "int32_t" if dtype.kind in "bO" else C_TYPES[dtype.str[1:]]


def literal(value: Any) -> str:
    """The exact C literal of a NumPy scalar."""
    if value.dtype.kind != "f":
        return str(int(value))
    if not np.isfinite(value):
        return "NAN" if np.isnan(value) else "-" * int(value < 0) + "INFINITY"
    return f"{value!s}{'f' * (value.dtype == np.float32)}"


class Operand(NamedTuple):
    """Cells of a variable or, if it has none, constants."""

    variable: str | None
    cells: Array  # positions in the variable, or the constants themselves


@dataclass(frozen=True)
class Term:
    """An `expression` in which each @ stands for the next of the `operands`, all of one shape."""

    expression: str
    operands: tuple[Operand, ...]
    dtype: np.dtype[Any]
    is_sparse: bool = False  # whether many of its cells are likely to be 0

    @classmethod
    def of(cls, variable: str | None, cells: Array, dtype: Any) -> Self:
        """A term that only reads these cells."""
        return cls("@", (Operand(variable, cells),), np.dtype(dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.operands[0].cells.shape

    @property
    def size(self) -> int:
        return self.operands[0].cells.size

    def moved(self, move: Callable[[Array], Array]) -> Self:
        """With its cells rearranged as `move` would rearrange an array."""
        moved = (Operand(variable, np.asarray(move(cells))) for variable, cells in self.operands)
        return replace(self, operands=tuple(moved))

    def spread(self, shape: Sequence[int]) -> Self:
        """Broadcast to `shape`."""
        return self.moved(lambda cells: np.broadcast_to(cells, shape))


class Function:
    """The body of a C function, and the tables of constants that it reads."""

    POSITIONS = "positions"
    """A variable whose cells hold their own positions."""

    def __init__(self) -> None:
        self._statements: list[tuple[str | None, str]] = []  # the variable that each one writes
        self._variables: dict[str, tuple[str, int]] = {}
        self._tables: dict[tuple[str, bytes], tuple[str, Array]] = {}
        self.multiply_adds = 0  # in products of matrices, with no zero skipped

    def line(self, text: str) -> None:
        """Add a statement that is kept whatever it writes."""
        self._statements.append((None, text))

    def variable(self, shape: Sequence[int], dtype: Any, order: Sequence[int] = ()) -> Term:
        """A new variable, whose axes lie in memory in this `order`."""
        name, order = f"v{len(self._variables)}", list(order or range(len(shape)))
        self._variables[name] = c_type(dtype), math.prod(shape)
        cells = np.arange(math.prod(shape)).reshape([shape[axis] for axis in order])
        return Term.of(name, cells.transpose(np.argsort(order).tolist()), dtype)

    def table(self, values: Array) -> str:
        """The name of these constants, in C order."""
        key = values.dtype.str, values.tobytes()
        return self._tables.setdefault(key, (f"t{len(self._tables)}", values))[0]

    def joined(self, expression: str, dtype: Any, *parts: Term) -> Term:
        """The `expression` of the `parts`, which are {0}, {1} and so on, each once and in order."""
        shape = np.broadcast_shapes(*(part.shape for part in parts))
        parts = tuple(x if x.size == math.prod(shape) else self.stored(x) for x in parts)
        operands = tuple(operand for part in parts for operand in part.spread(shape).operands)
        return Term(expression.format(*(x.expression for x in parts)), operands, np.dtype(dtype))

    def stored(self, term: Term) -> Term:
        """The term computed into a variable of its operands' layout, if it has any arithmetic."""
        if term.expression == "@":
            return term
        strides = (_strides(cells) for variable, cells in term.operands if variable)
        layout = next((each for each in strides if each and np.count_nonzero(each) > 1), [])
        is_whole = all(step or n == 1 for step, n in zip(layout, term.shape, strict=False))
        order = np.argsort(np.negative(layout), kind="stable").tolist() if is_whole else []
        target = self.variable(term.shape, term.dtype, order)
        self.assign(target, term, order)
        return replace(target, is_sparse=term.is_sparse)

    def assign(self, target: Term, term: Term, order: Sequence[int] = ()) -> None:
        """Write `term` to the cells of `target`, with the axes' loops in this `order`."""
        both = self.joined("{0} = {1};", term.dtype, target, term)
        self._loops(both.moved(lambda cells: cells.transpose(order) if order else cells))

    def reduced(
        self, term: Term, axes: Sequence[int], step: str, start: float, *, skips: bool = False
    ) -> Term:
        """Reduced over `axes`. `step` updates {0}, which begins as `start`, with a cell {1}."""
        kept = [axis for axis in range(len(term.shape)) if axis not in axes]
        result = self.variable([term.shape[axis] for axis in kept], term.dtype)
        self.assign(result, Term.of(None, np.array(start).astype(term.dtype), term.dtype))
        totals = result.moved(lambda cells: np.expand_dims(cells, tuple(axes)))
        both = self.joined(step, term.dtype, totals, term)
        # Different totals go in the innermost loop: that vectorises with no change in rounding.
        long = [axis for axis in kept if term.shape[axis] > 1]
        inner = long[-1:] if long and term.shape[long[-1]] >= _VECTOR else long
        inner = inner if term.dtype.kind == "f" else []  # whole numbers add up in any order
        order = [*(axis for axis in kept if axis not in inner), *axes, *inner]
        self._loops(both.moved(lambda cells: cells.transpose(order)), skips=skips)
        return result

    def product(self, first: Term, second: Term, axes: Sequence[int]) -> Term:
        """The sum of their products over `axes`. Zeros of a sparse `first` cost nothing."""
        term = self.joined("{0} * {1}", first.dtype, self.stored(first), second)
        self.multiply_adds += term.size
        is_constant = not any(variable for variable, _ in second.operands)
        skips = (first.is_sparse and is_constant) or bool(_ROWS_OF_TABLE.match(second.expression))
        return self.reduced(term, axes, "{0} += {1};", 0, skips=skips)

    def source(self) -> tuple[str, str, int]:
        """The tables, the body and the bytes of its variables, less whatever nothing reads."""
        needed, last_uses, texts = set[str](), list[set[str]](), []
        for written, text in reversed(self._statements):
            if written not in self._variables or written in needed:
                last_uses.append({*_NAME.findall(text)} - needed)
                needed |= last_uses[-1]
                texts.append(text)
        places = self._places(texts[::-1], last_uses[::-1])
        variables = {place: self._variables[place] for place in places.values()}
        lines = [
            f"{kind} {name}[{size}]{' ALIGNED' * (size >= _VECTOR)};"
            for name, (kind, size) in variables.items()
        ]
        lines += (_NAME.sub(lambda x: places.get(x[0], x[0]), text) for text in texts[::-1])
        tables = [_table(name, values) for name, values in self._tables.values() if name in needed]
        sizes = {kind: int(code[1]) for code, kind in C_TYPES.items()}
        memory = sum(sizes[kind] * size for kind, size in variables.values())
        return "".join(tables), "".join(f"    {line}\n" for line in lines), memory

    def _places(self, texts: list[str], last_uses: list[set[str]]) -> dict[str, str]:
        """The variable whose memory each one uses: its own, or that of one that is done with."""
        places, free = dict[str, str](), defaultdict[tuple[str, int], list[str]](list)
        for text, ending in zip(texts, last_uses, strict=True):
            for name in _NAME.findall(text):
                if name in self._variables and name not in places:
                    places[name] = (free[self._variables[name]] or [name]).pop()
            for name in sorted(ending & self._variables.keys()):
                if self._variables[name][1] >= _SHARED_FROM:
                    free[self._variables[name]].append(places[name])
        return places

    def _loops(self, term: Term, *, skips: bool = False) -> None:
        """Run the statement `term` at each of its places. Its first operand is what it writes.

        If it `skips`, the last loop but one passes over the zeros of the second operand.
        """
        if not term.size:
            return
        term = term.moved(np.squeeze)
        accesses = [self._access(operand) for operand in term.operands]
        lengths, strides = _merged(term.shape, np.array([steps for *_, steps in accesses], int))
        cells = []
        for (form, start, _), steps in zip(accesses, strides.tolist(), strict=True):
            parts = [f"i{axis}" + f" * {n}" * (n != 1) for axis, n in enumerate(steps) if n]
            cells.append(form.format(" + ".join([*parts, *[str(start)] * bool(start)]) or 0))
        loops = [f"for (int i{i} = 0; i{i} < {n}; i{i}++) " for i, n in enumerate(lengths)]
        text = term.expression.replace("@", "{}").format(*cells)
        if skips and lengths[1:] and lengths[-1] >= 2 * _VECTOR and not strides[1, -1]:
            index = f"i{len(lengths) - 2}"
            loops[-2] = (
                f"{{ int live[{lengths[-2]}], n = 0; "
                f"{loops[-2]}{{ live[n] = {index}; n += {cells[1]} != 0; }} "
                f"for (int j = 0; j < n; j++) {{ const int {index} = live[j]; ONE_AT_A_TIME; "
            )
            text += " } }"
        self._statements.append((term.operands[0].variable, "".join(loops) + text))

    def _access(self, operand: Operand) -> tuple[str, int, list[int]]:
        """How to write a cell given its position, the first position, and each axis's step."""
        variable, cells = operand
        form = "{}" if variable == self.POSITIONS else f"{variable}[{{}}]"
        if variable and (strides := _strides(cells)) is not None:
            return form, int(cells.flat[0]), strides
        cells = _unspread(cells)
        if cells.size == 1:
            return f"({literal(cells.flat[0])})", 0, [0] * cells.ndim
        strides = _strides(np.arange(cells.size).reshape(cells.shape)) or []
        if variable:
            return form.format(f"{self.table(cells.astype(np.int32))}[{{}}]"), 0, strides
        return f"{self.table(cells)}[{{}}]", 0, strides


def _unspread(cells: Array) -> Array:
    """With a length of 1 on each axis along which nothing changes."""
    for axis in range(cells.ndim):
        first = cells[(slice(None),) * axis + (slice(1),)]
        if not cells.strides[axis] or (cells == first).all():
            cells = first
    return cells


def _strides(cells: Array) -> list[int] | None:
    """The step between the positions along each axis, if they are evenly spaced."""
    cells, strides = _unspread(cells), []
    for axis, length in enumerate(cells.shape):
        steps = np.diff(cells, axis=axis) if length > 1 else np.zeros(1, int)
        if (steps != steps.flat[0]).any():
            return None
        strides.append(int(steps.flat[0]))
    return strides


def _merged(shape: Sequence[int], strides: Array) -> tuple[list[int], Array]:
    """Fewer loops: one for neighbouring axes that every operand [operand, axis] walks as one."""
    lengths = list(shape)
    for axis in reversed(range(1, len(shape))):
        if (strides[:, axis - 1] == lengths[axis] * strides[:, axis]).all():
            lengths[axis - 1 : axis + 1] = [lengths[axis - 1] * lengths[axis]]
            strides = np.delete(strides, axis - 1, axis=1)
    return lengths, strides


def _table(name: str, values: Array) -> str:
    cells = [*map(literal, values.flat)]
    lines = ",\n    ".join(", ".join(cells[i : i + 8]) for i in range(0, len(cells), 8))
    return f"static const {c_type(values.dtype)} {name}[] ALIGNED = {{\n    {lines}}};\n"
