"""From the user's module to a `Program`, or to an error that says why it cannot be served.

`torch.export` traces through loops, shape arithmetic and library code alike, so nothing that reads
the program depends on how the module was written.
"""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from dubito.data.tensor_rows import Axes
from dubito.data.tensors import MASK
from dubito.errors import quietly, warn
from dubito.nn.adapter import HOW_TO_TRACE, Adapter, agree, free_shapes, refusing
from dubito.nn.program import DEVICE, INPUT, LENGTH, ROWS, WITH_ROWS, Call, Program, Ref

_IN_EVALUATION = {"train": False, "training": False, "dropout_p": 0.0}  # operators' arguments
_MOMENTUM = 0.1  # PyTorch's default for batch norm
_TRAINS_OTHERWISE = (
    "In training mode the network does more than dropout and batch norm, as with stochastic depth "
    "or added noise. Its copy trains without that, and perhaps without some of its dropout. To "
    "keep them, train it in PyTorch and use dubito.wrap."
)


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
