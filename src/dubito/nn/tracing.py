"""From the user's module to a `Program`, or to an error that says why it cannot be served.

`torch.export` traces through loops, shape arithmetic and library code alike, so nothing that reads
the program depends on how the module was written.
"""

import copy
import inspect
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from dubito.errors import InputError, gist, quietly, warn
from dubito.nn.program import DEVICE, INPUT, ROWS, WITH_ROWS, Call, Program, Ref

_TOLERANCE = 1e-3  # of the largest output
_IN_EVALUATION = {"train": False, "training": False, "dropout_p": 0.0}  # operators' arguments
_MASK = "attention_mask"
_MOMENTUM = 0.1  # PyTorch's default for batch norm
_HOW_TO_TRACE = (
    "Its forward must take any number of rows, and must not branch on a tensor's values or leave "
    "PyTorch: use torch.where, and x.shape[0] or -1 for the rows."
)
_TRAINS_OTHERWISE = (
    "In training mode the network does more than dropout and batch norm, as with stochastic depth "
    "or added noise. Its copy trains without that, and perhaps without some of its dropout. To "
    "keep them, train it in PyTorch and use dubito.wrap."
)


def trace(network: nn.Module, example: Tensor, *, will_train: bool = True) -> Program:
    """Traces a copy of `network`. `example` is three or more different rows of its input."""
    if not isinstance(network, nn.Module) or isinstance(network, torch.jit.ScriptModule):
        raise InputError(
            f"network must be a torch.nn.Module whose forward is Python code, but is of type "
            f"{type(network).__name__}. Build the module, and load its weights into it."
        )
    network = getattr(network, "_orig_mod", network)  # from under `torch.compile`
    if isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
        network = network.module
    with _refusing(network, "cannot be copied", "Detach the tensors that it keeps."):
        module = _OneOutput(copy.deepcopy(network).cpu().float().eval())
    module.padding = None if example.is_floating_point() else _padding_to_mask(network)
    with torch.no_grad():
        expected = _checked_outputs(module, example)
        if will_train:
            _prepare_for_training(module, example)
            with quietly(), suppress(Exception):  # any real fault will come up again
                return _verified(module.train(), example, expected)
        with quietly(), _refusing(module.network, "cannot be traced", _HOW_TO_TRACE):
            program = _verified(module.eval(), example, expected)
    if will_train:
        warn(_TRAINS_OTHERWISE)
    return program


class _OneOutput(nn.Module):
    """Takes the logits from a tuple, a mapping or the output of a Hugging Face model."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.padding: int | None = None  # the token that its `attention_mask` is to hide

    def forward(self, x: Tensor) -> Tensor:
        masks = {} if self.padding is None else {_MASK: (x != self.padding).long()}
        output = self.network(x.clone(), **masks)  # it may work in place
        if isinstance(output, Mapping):
            is_plain = "logits" not in output and len(output) == 1
            output = next(iter(output.values())) if is_plain else output.get("logits")
        output = getattr(output, "logits", output)
        output = output[0] if isinstance(output, tuple | list) else output
        if not (isinstance(output, Tensor) and output.is_floating_point()):
            raise InputError(
                "The network must return its logits or its predictions as floats: in a tensor, "
                "first in a tuple, or under the name 'logits'."
            )
        return output


def _padding_to_mask(network: nn.Module) -> int | None:
    """Its padding token, if it takes an `attention_mask`. Other masks have no fixed convention."""
    arguments = list(inspect.signature(network.forward).parameters.values())[1:]
    masks = [a.name for a in arguments if a.default is None and re.search("mask|length", a.name)]
    embeddings = (layer for layer in network.modules() if isinstance(layer, nn.Embedding))
    stated = getattr(getattr(network, "config", None), "pad_token_id", None)
    known = (stated, *(layer.padding_idx for layer in embeddings))
    padding = next((token for token in known if token is not None), None)
    if padding is not None and _MASK in masks:
        return int(padding)
    if masks:
        warn(
            f"The network gets one tensor, and so no {masks[0]}. If its rows are padded, give a "
            "module whose forward derives that from the tokens."
        )
    return None


def _checked_outputs(module: _OneOutput, example: Tensor) -> Tensor:
    batch = f"fails on a {example.dtype} batch of shape {tuple(example.shape)}"
    with _refusing(module.network, batch, "It must take one such tensor."):
        outputs, again, alone = (module(x) for x in (example, example, example[:1]))
    if outputs.shape[:1] != example.shape[:1] or sum(n > 1 for n in outputs.shape[1:]) > 1:
        raise InputError(
            f"For {len(example)} rows the network's output has shape {tuple(outputs.shape)}. It "
            "must be [row, class], or one number for each row. Pool over any other axis."
        )
    if not outputs.isfinite().all():
        raise InputError("The network's outputs are not finite. Check its weights and the inputs.")
    if not _agree(again, outputs):
        raise InputError(
            "The network is random even in evaluation mode. Give any dropout in its forward "
            "training=self.training. For Monte Carlo dropout, use method='dropout'."
        )
    if not _agree(alone, outputs[:1]):
        raise InputError(
            "The network's answer for a row depends on the other rows of its batch. Give batch "
            "norm running statistics, and attention or recurrent layers batch_first=True."
        )
    result: Tensor = outputs
    return result


def _prepare_for_training(module: _OneOutput, example: Tensor) -> None:
    """Freezes the weights that get no gradient, and makes every batch norm traceable."""
    reached = set[str]()
    for is_training in (False, True):  # either mode may skip a layer
        trial = copy.deepcopy(module).train(is_training)
        with torch.enable_grad(), quietly(), suppress(Exception):
            trial.zero_grad()
            trial(example).sum().backward()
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


def _verified(module: _OneOutput, example: Tensor, expected: Tensor) -> Program:
    """Traces the module in its present mode. In evaluation mode the trace must give `expected`."""
    program = _exported(module, example[:2]).guarded()
    calls = {name: _by_mode(call, module.training) for name, call in program.calls.items()}
    program = replace(program, calls=calls)
    if not _agree(program(example), expected):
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


def _exported(module: _OneOutput, example: Tensor) -> Program:
    rows = ({0: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(module, (example,), dynamic_shapes=rows, strict=False)
    traced = exported.module()
    if any(_writes_through_a_view(node) for node in traced.graph.nodes):
        traced = exported.run_decompositions({}).module()  # slower, and it loses the dropout
    (placeholder,), stored = (traced.graph.find_nodes(op=op) for op in ("placeholder", "output"))
    rows_symbol = str(placeholder.meta["val"].shape[0])
    (output,) = tree_leaves(stored[0].args)

    def name_of(node: fx.Node) -> str:
        if node.op == "get_attr":
            return str(node.target).removeprefix("network.")
        return INPUT if node is placeholder else f"%{node.name}"

    def argument(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [*map(argument, value)]
        if isinstance(value, torch.device):
            return Ref(DEVICE)
        return Ref(name_of(value)) if isinstance(value, fx.Node) else value

    def length(size: int | torch.SymInt) -> int:
        if str(size).isdecimal():
            return int(size)
        return ROWS if str(size) == rows_symbol else WITH_ROWS

    calls: dict[str, Call] = {}
    for node in traced.graph.nodes:
        if node.op == "call_function":
            value, target, args = node.meta.get("val"), _target(node), argument(node.args)
            if isinstance(value, torch.SymInt) and str(value) == rows_symbol:
                target, args = "torch:ops.aten.sym_size.int", [Ref(INPUT), 0]
            kwargs = {key: argument(each) for key, each in node.kwargs.items()}
            shape = tuple(map(length, value.shape)) if isinstance(value, Tensor) else ()
            path, _ = [("", None), *node.meta.get("nn_module_stack", {}).values()][-1]
            path = path.removeprefix("network").removeprefix(".")
            calls[name_of(node)] = Call(name_of(node), target, tuple(args), kwargs, shape, path)
    nodes = traced.graph.find_nodes(op="get_attr")
    tensors = {name_of(node): attrgetter(str(node.target))(traced) for node in nodes}
    if not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise ValueError("it has a branch, a loop or an autocast region")
    return Program(calls, tensors, name_of(output)).ending_at(name_of(output))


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


def _agree(found: Tensor, expected: Tensor) -> bool:
    gap = (found.flatten() - expected.flatten()).abs().max()
    return bool(gap <= _TOLERANCE * expected.abs().max() + 1e-6)


@contextmanager
def _refusing(network: nn.Module, fault: str, remedy: str) -> Iterator[None]:
    """Turns any error into a refusal that names the innermost layer on its way."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the user's code and the tracer raise anything
        names = {id(module): name for name, module in network.named_modules() if name}
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
        layers = [f"layer {names[id(m)]!r} ({type(m).__name__})" for m in owners if id(m) in names]
        place = layers[-1] if layers else f"{type(network).__name__}.forward"
        raise InputError(f"The network {fault}, in {place}: {gist(error)}. {remedy}") from error
