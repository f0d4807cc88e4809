"""Any module's forward pass, as a list of calls to PyTorch's operators.

`torch.export` traces through loops, shape arithmetic and library code alike, so nothing that reads
a `Program` depends on how the module was written. It holds none of the module's code, and pickles.
"""

import copy
import hashlib
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from dubito.data.encoded import Axes
from dubito.data.tensors import MASK
from dubito.errors import quietly, warn
from dubito.nn.adapter import HOW_TO_TRACE, Adapter, agree, free_shapes, refusing

INPUT, DEVICE = "<input>", "<device>"
"""The names of the two values that a program is given: a tuple of inputs, and their device."""

ROWS, WITH_ROWS, LENGTH = -1, -2, -3
"""In a shape: the axis of the rows, any other that varies, and one that the mask lies along."""

_MISS = ".miss"  # ends the name of a call that marks indices out of range
_IN_EVALUATION = {"train": False, "training": False, "dropout_p": 0.0}  # operators' arguments
_MOMENTUM = 0.1  # PyTorch's default for batch norm
_TRAINS_OTHERWISE = (
    "In training mode the network does more than dropout and batch norm, as with stochastic depth "
    "or added noise. Its copy trains without that, and perhaps without some of its dropout. To "
    "keep them, train it in PyTorch and use dubito.wrap."
)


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


@torch.no_grad()
def trace(module: Adapter, example: Sequence[Tensor], axes: Sequence[Axes] = ()) -> Program:
    """`example` is three or more different rows of its inputs, and `axes` stay free."""
    expected = module.checked(example)
    _prepare_for_training(module, example)
    with quietly(), suppress(Exception):  # any real fault will come up again
        return _verified(module.train(), example, axes, expected)
    with quietly(), refusing(module.network, "cannot be traced", HOW_TO_TRACE):
        program = _verified(module.eval(), example, axes, expected)
    warn(_TRAINS_OTHERWISE)
    return program


def _prepare_for_training(module: Adapter, example: Sequence[Tensor]) -> None:
    """Freezes the weights that get no gradient, and makes every batch norm traceable."""
    reached = set[str]()
    for is_training in (False, True):  # either mode may skip a layer
        trial = copy.deepcopy(module).train(is_training)
        with torch.enable_grad(), quietly(), suppress(Exception):
            trial.zero_grad()
            trial(*example).sum().backward()
            reached.update(name for name, w in trial.named_parameters() if w.grad is not None)
    for name, weight in module.named_parameters():
        if reached and name not in reached:  # as under `no_grad`, or before a `detach`
            weight.requires_grad_(False)
    for layer in module.modules():
        if getattr(layer, "num_batches_tracked", None) is not None:
            # A trace cannot count its batches, so a moving average stands for a cumulative one.
            norm: Any = layer
            norm.num_batches_tracked = None
            norm.momentum = _MOMENTUM if norm.momentum is None else norm.momentum


def _verified(
    module: Adapter, example: Sequence[Tensor], axes: Sequence[Axes], expected: Tensor
) -> Program:
    """Traces the module in its present mode. In evaluation mode the trace must give `expected`."""
    program = _exported(module, tuple(x[:2] for x in example), axes).guarded()
    calls = {name: _by_mode(call, module.training) for name, call in program.calls.items()}
    program = replace(program, calls=calls)
    if not agree(program(*example), expected):
        raise ValueError("its trace gives other answers than it does")
    return program


def _by_mode(call: Call, is_of_training: bool) -> Call:
    """The call with the arguments of evaluation mode, and those of training mode in `training`."""
    function: Any = call.function
    if not isinstance(function, torch._ops.OpOverload):
        return call
    names = [argument.name for argument in function._schema.arguments]
    places = [i for i, name in enumerate(names) if name in _IN_EVALUATION]
    if not is_of_training:  # a flag can be guessed, but attention's rate of dropout is lost
        flags = (i for i in places if i < len(call.args) and call.args[i] is False)
        return replace(call, training=dict.fromkeys(flags, True))
    is_random = torch.Tag.nondeterministic_seeded in function.tags
    if (is_random and not places) or (places and "native" in call.op):
        raise ValueError(f"{call.op} cannot be switched off")
    training = {i: call.args[i] for i in places if i < len(call.args) and call.args[i]}
    args = (_IN_EVALUATION[names[i]] if i in training else arg for i, arg in enumerate(call.args))
    return replace(call, args=tuple(args), training=training)


def _exported(module: Adapter, example: tuple[Tensor, ...], axes: Sequence[Axes]) -> Program:
    with free_shapes(module, example, axes, torch.export.Dim("row")) as shapes:
        exported = torch.export.export(module, example, dynamic_shapes=shapes, strict=False)
        traced = exported.module()
        if any(_writes_through_a_view(node) for node in traced.graph.nodes):
            traced = exported.run_decompositions({}).module()  # slower, and it loses the dropout
    inputs, stored = (traced.graph.find_nodes(op=op) for op in ("placeholder", "output"))
    (output,) = tree_leaves(stored[0].args)
    # Where each size that varies can be read off the inputs, so that no block asks another for it.
    places = {
        str(size): (node, axis)
        for node in reversed(inputs)
        for axis, size in enumerate(node.meta["val"].shape)
        if not str(size).isdecimal()
    }
    mask = module.names.index(MASK) if MASK in module.names and any(map(any, axes)) else None

    def name_of(node: fx.Node) -> str:
        if node.op == "get_attr":
            return str(node.target).removeprefix("network.")
        return f"%{node.name}"

    def argument(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [*map(argument, value)]
        if isinstance(value, torch.device):
            return Ref(DEVICE)
        return Ref(name_of(value)) if isinstance(value, fx.Node) else value

    def length(size: int | torch.SymInt) -> int:
        if str(size).isdecimal():
            return int(size)
        node, axis = places.get(str(size), (None, -1))
        if axis == 1 and mask is not None and axes[inputs.index(node)][:1] == axes[mask]:
            return LENGTH
        return ROWS if axis == 0 else WITH_ROWS

    calls = {
        name_of(node): Call(name_of(node), "operator:getitem", (Ref(INPUT), i), {})
        for i, node in enumerate(inputs)
    }
    for node in traced.graph.nodes:
        if node.op == "call_function":
            value, target, args = node.meta.get("val"), _target(node), argument(node.args)
            if isinstance(value, torch.SymInt) and str(value) in places:
                target, args = "torch:ops.aten.sym_size.int", argument(places[str(value)])
            kwargs = {key: argument(each) for key, each in node.kwargs.items()}
            shape = tuple(map(length, value.shape)) if isinstance(value, Tensor) else ()
            path, _ = [("", None), *node.meta.get("nn_module_stack", {}).values()][-1]
            path = path.removeprefix("network").removeprefix(".")
            calls[name_of(node)] = Call(name_of(node), target, tuple(args), kwargs, shape, path)
    nodes = traced.graph.find_nodes(op="get_attr")
    tensors = {name_of(node): attrgetter(str(node.target))(traced) for node in nodes}
    if not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise ValueError("it has a branch, a loop or an autocast region")
    usual = 1 if mask is None else example[mask].shape[-1]
    return Program(calls, tensors, name_of(output), mask, usual).ending_at(name_of(output))


def _target(node: fx.Node) -> str:
    """The operator's name. One that works in place is replaced by its out-of-place form."""
    target: Any = node.target
    if not isinstance(target, torch._ops.OpOverload):
        return f"{target.__module__}:{target.__name__}"
    name = str(target).replace("_.", ".") if _is_in_place(node) else str(target)
    return f"torch:ops.{'aten.reshape.default' if name == 'aten.view.default' else name}"


def _is_in_place(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _writes_through_a_view(node: fx.Node) -> bool:
    """Whether anything but the call's result could show what it changed, as in `x[:, 0] = 1`."""
    if not _is_in_place(node):
        return False
    changed: Any = node.args[0]
    is_read_later = any(user > node for user in changed.users)
    return is_read_later or not node.users or changed.meta["val"]._base is not None
