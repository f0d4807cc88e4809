"""Any module's forward pass, as a list of calls to PyTorch's operators.

A `Program` holds none of the module's code, and pickles. `dubito.nn.tracing` makes one.
"""

import hashlib
import math
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

INPUT, DEVICE = "<input>", "<device>"
"""The names of the two values that a program is given: a tuple of inputs, and their device."""

ROWS, WITH_ROWS, LENGTH = -1, -2, -3
"""In a shape: the axis of the rows, any other that varies, and one that the mask lies along."""

_MISS = ".miss"  # ends the name of a call that marks indices out of range


@dataclass(frozen=True)
class Ref:
    """An argument that is the result of a call, a stored tensor, `INPUT` or `DEVICE`."""

    name: str


@dataclass(frozen=True, eq=False)
class Call:
    """One operator, applied without changing its arguments."""

    name: str  # of the result
    target: str  # as `pkgutil.resolve_name` takes it
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    shape: tuple[int, ...] = ()
    module: str = ""  # the path of the submodule that made the call
    training: Mapping[int, Any] = field(default_factory=dict)  # `args` that differ in that mode

    @cached_property
    def op(self) -> str:
        """As in `conv2d`."""
        return self.target.removeprefix("torch:ops.aten.").partition(".")[0]

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        leaves = tree_leaves((self.args, self.kwargs))
        return tuple(dict.fromkeys(leaf.name for leaf in leaves if isinstance(leaf, Ref)))

    @property
    def function(self) -> Callable[..., Any]:
        return _resolved(self.target)

    def bound(self, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with `values` in the place of each `Ref`."""

        def fill(argument: Any) -> Any:
            if isinstance(argument, list):
                return [*map(fill, argument)]
            return values[argument.name] if isinstance(argument, Ref) else argument

        return [*map(fill, self.args)], {key: fill(value) for key, value in self.kwargs.items()}


@dataclass(frozen=True, eq=False)
class Program:
    """A module in evaluation mode, for any number of rows. Each call knows its training mode."""

    calls: dict[str, Call]  # by name, in an order in which they can run
    tensors: dict[str, Tensor]  # under the module's names; those that train are `nn.Parameter`
    output: str
    mask: int | None = None  # the number of that input, if its length is free
    length: int = 1  # a usual one

    @cached_property
    def digest(self) -> str:
        """Equal for programs that differ only in the values of their tensors."""
        return hashlib.sha256(repr(self.calls).encode()).hexdigest()

    def __call__(self, *inputs: Tensor) -> Tensor:
        values = {**self.tensors, INPUT: inputs, DEVICE: inputs[0].device}
        for call in self.calls.values():
            args, kwargs = call.bound(values)
            values[call.name] = call.function(*args, **kwargs)
        output: Tensor = values[self.output]  # type: ignore[assignment]
        return output

    def size(self, call: Call) -> int:
        """The values that the call gives for one row, as far as they are known."""
        return math.prod(self.length if n == LENGTH else max(n, 1) for n in call.shape)

    @cached_property
    def misses(self) -> tuple[Call, ...]:
        """For each lookup that `guarded` found, the call that marks the indices out of range."""
        return tuple(call for call in self.calls.values() if call.name.endswith(_MISS))

    def guarded(self) -> "Program":
        """An index that comes from the input and is out of range then finds zeros.

        PyTorch would fail the whole batch, and ONNX would count a negative one from the end.
        """
        calls, from_input = list[Call](), {INPUT}
        for call in self.calls.values():
            # Sizes, and whatever the weights choose, are always in range.
            is_learnt = any(isinstance(self.tensors.get(n), nn.Parameter) for n in call.inputs)
            if call.op != "sym_size" and not is_learnt and from_input.intersection(call.inputs):
                from_input.add(call.name)
            lookup = self._lookup(call)
            if lookup is None or lookup[0].name not in from_input:
                calls.append(call)
                continue
            index, low, high = lookup
            inside, miss, found = (call.name + end for end in (".inside", _MISS, ".found"))
            shape = self.calls[index.name].shape
            args, _ = call.bound({n: Ref(inside if n == index.name else n) for n in call.inputs})
            calls += [
                Call(inside, "torch:ops.aten.clamp.default", (index, low, high), {}, shape),
                Call(miss, "torch:ops.aten.ne.Tensor", (index, Ref(inside)), {}, shape),
                replace(call, name=found, args=tuple(args)),
                replace(
                    call, target=f"{__name__}:_blanked", args=(Ref(found), Ref(miss)), kwargs={}
                ),
            ]
        return replace(self, calls={call.name: call for call in calls})

    def _lookup(self, call: Call) -> tuple[Ref, int, int] | None:
        """The indices into the first axis of a table, and the least and the most that are valid."""
        match call.op, call.args:
            case "one_hot", (index, int(size)):
                return index, 0, size - 1
            case ("embedding", (table, index, *_)) | ("index_select", (table, 0, index)):
                wraps = False
            case "index", (table, [Ref() as index]):
                wraps = True
            case _:
                return None
        if table.name not in self.tensors:
            return None
        size = len(self.tensors[table.name])
        return index, -size * wraps, size - 1

    def between(self, start: str, end: str) -> tuple[Call, ...]:
        """The calls that `end` needs, once `start` is known."""
        needed, calls = {end}, []
        for call in reversed(self.calls.values()):
            if call.name in needed and call.name != start:
                needed.update(call.inputs)
                calls.append(call)
        return tuple(reversed(calls))

    def ending_at(self, output: str) -> "Program":
        """Without the calls that `output` has no need of."""
        calls = {call.name: call for call in self.between(INPUT, output)}
        return replace(self, calls=calls, output=output)

    def then(self, op: str, *args: Any, shape: tuple[int, ...]) -> "Program":
        """With one more operator of ATen, or a function named as a `target`, on the output."""
        name, target = f"{self.output}.{op}", op if ":" in op else f"torch:ops.aten.{op}"
        call = Call(name, target, (Ref(self.output), *args), {}, shape)
        return replace(self, calls=self.calls | {name: call}, output=name)


def _blanked(found: Tensor, miss: Tensor) -> Tensor:
    return found.masked_fill(miss[(..., *[None] * (found.ndim - miss.ndim))], 0)


def missed_rows(miss: Tensor, call: Call, rows: int) -> Tensor:
    """[row] whether any of its indices is out of range, from the value of one of `misses`."""
    axis = call.shape.index(ROWS) if ROWS in call.shape else 0
    return miss.float().movedim(axis, 0).reshape(rows, -1).amax(1)


@cache
def _resolved(target: str) -> Callable[..., Any]:
    function: Callable[..., Any] = pkgutil.resolve_name(target)
    return function
