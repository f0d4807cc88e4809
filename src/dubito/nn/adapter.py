"""Any module behind one way of calling it: tensors in, and [row, output] out."""

import copy
import inspect
import math
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import zip_longest
from typing import Any, Self, TypeAlias, final

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from dubito.data.encoded import Axes
from dubito.data.loaders import PACKED
from dubito.data.tensors import MASK, numbered
from dubito.errors import InputError, gist, warn

HOW_TO_TRACE = (
    "Its forward must take any number of rows, and must not branch on a tensor's values or its "
    "length, or leave PyTorch: use torch.where, and x.shape[0] or -1 for the rows."
)

Place: TypeAlias = tuple[int, int]
"""The number of an input, and that of one of its axes."""

_TOLERANCE = 1e-3  # of the largest output


@final
class Adapter(nn.Module):
    """Hands a module its inputs by name, and finds its answer in whatever it returns."""

    def __init__(self, network: nn.Module, names: Sequence[str], has_classes: bool) -> None:
        super().__init__()
        self.network, self.names, self.has_classes = network, tuple(names), has_classes
        self.arguments = argument_names(network)
        embeddings = (layer for layer in network.modules() if isinstance(layer, nn.Embedding))
        stated = getattr(getattr(network, "config", None), "pad_token_id", None)
        known = (stated, *(layer.padding_idx for layer in embeddings))
        self.padding: int | None = next((token for token in known if token is not None), None)

    @classmethod
    def of(cls, network: Any, names: Sequence[str] = (), *, has_classes: bool = True) -> Self:
        """Around a copy in evaluation mode, which shares any weights in float32 on the CPU."""
        network = unwrapped(network)
        shared = {
            id(weight): nn.Parameter(weight.detach(), weight.requires_grad)
            for weight in network.parameters()
            if not nn.parameter.is_lazy(weight)
        }
        with refusing(network, "cannot be copied", "Detach the tensors that it keeps."):
            return cls(copy.deepcopy(network, shared).cpu().float(), names, has_classes).eval()

    def forward(self, *inputs: Tensor) -> Tensor:
        output = self._call([x.clone() for x in inputs])  # it may work in place
        first, *others = _parts(output)
        if not (isinstance(first, Tensor) and first.is_floating_point()):
            raise InputError(
                "The network must return its logits or its predictions as floats: in a tensor, "
                "first in a tuple, or under the name 'logits'."
            )
        spread = next(iter(others), None)
        if self.has_classes or not all(map(_is_one_number, (first, spread))):
            return first
        return torch.cat([first.reshape(-1, 1), spread.reshape(-1, 1)], dim=1)  # type: ignore[union-attr]

    def checked(self, example: Sequence[Tensor]) -> Tensor:
        """Its outputs for three or more different rows, unless it could not be served."""
        self._warn_of_masks(example)
        shapes = ", ".join(f"{x.dtype} batch of shape {tuple(x.shape)}" for x in example)
        with ExitStack() as stack:
            stack.enter_context(
                refusing(self.network, f"fails on a {shapes}", "It must take that.")
            )
            for layer in self.modules():
                if isinstance(layer, nn.RNNBase):
                    stack.enter_context(layer.register_forward_pre_hook(_refuse_packed))
            outputs: Tensor = self(*example)
            again, alone = self(*example), self(*(x[:1] for x in example))
        rows = len(example[0])
        if outputs.shape[:1] != (rows,) or sum(n > 1 for n in outputs.shape[1:]) > 1:
            raise InputError(
                f"For {rows} rows the network's output has shape {tuple(outputs.shape)}. dubito "
                "predicts one label or one number for each row, and not for each pixel or token. "
                "Pool over any other axis, so that it is [row, class] or [row]."
            )
        if not outputs.isfinite().all():
            raise InputError("The network's outputs are not finite. Check its weights and inputs.")
        if not agree(again, outputs):
            raise InputError(
                "The network is random even in evaluation mode. Give any dropout in its forward "
                "training=self.training. For Monte Carlo dropout, use method='dropout'."
            )
        if not agree(alone, outputs[:1]):
            raise InputError(
                "The network's answer for a row depends on the other rows of its batch. Give batch "
                "norm running statistics, and attention or recurrent layers batch_first=True."
            )
        return outputs

    @torch.no_grad()
    def resized(self, example: Sequence[Tensor], places: Sequence[Place]) -> list[Tensor] | None:
        """The example with these axes half or twice as long, if the module takes either."""
        first, axis = places[0]
        length = example[first].shape[axis]
        for size in (length // 2, 2 * length)[length < 4 :]:  # a length of 1 would broadcast
            other = list(example)
            for i, axis in places:
                other[i] = other[i].index_select(axis, torch.arange(size) % length)
            with suppress(Exception):  # the user's code may raise anything
                outputs = self(*other)
                if len(outputs) == len(other[0]) and outputs[0].numel() == self._width(example):
                    return other
        return None

    def at_other_lengths(self, example: Sequence[Tensor], axes: Sequence[Axes]) -> list[Any]:
        """For each free axis, the example at another length."""
        places: dict[str, list[Place]] = {}
        for i, own in enumerate(axes):
            for axis, name in enumerate(own, start=1):
                places.setdefault(name, []).append((i, axis))
        return [*filter(None, (self.resized(example, own) for name, own in places.items() if name))]

    def _width(self, example: Sequence[Tensor]) -> int:
        return int(self(*(x[:1] for x in example)).numel())

    def _call(self, inputs: list[Tensor]) -> Any:
        by_name = dict(zip(self.names, inputs, strict=False))
        if len(inputs) == 1:
            has_mask = MASK in self.arguments[1:] and self._has_padding(inputs)
            masks = {MASK: inputs[0].ne(self.padding or 0).long()} if has_mask else {}
            if not by_name.keys() & self.arguments:
                return self.network(*inputs, **masks)
            return self.network(**by_name, **masks)
        if self.names == numbered(len(inputs)):  # they came in a tuple
            return self.network(tuple(inputs)) if self.arguments else self.network(*inputs)
        if len(self.arguments) == 1 and self.arguments[0] not in by_name:
            return self.network(by_name)
        return self.network(**by_name)

    def _has_padding(self, inputs: Sequence[Tensor]) -> bool:
        return self.padding is not None and not inputs[0].is_floating_point()

    def _warn_of_masks(self, example: Sequence[Tensor]) -> None:
        """Only an `attention_mask` has a fixed convention, so no other can be derived."""
        later = list(inspect.signature(self.network.forward).parameters.values())[1:]
        masks = [a.name for a in later if a.default is None and re.search("mask|length", a.name)]
        is_derived = MASK in masks and self._has_padding(example)
        if masks and len(example) == 1 and not (is_derived or example[0].is_floating_point()):
            warn(
                f"The network gets one tensor, and so no {masks[0]}. If its rows are "
                "padded, give X as a dict that holds that too."
            )


def unwrapped(network: Any) -> nn.Module:
    """The module itself, from under `torch.compile` or `DataParallel`."""
    if not isinstance(network, nn.Module) or isinstance(network, torch.jit.ScriptModule):
        raise InputError(
            f"network must be a torch.nn.Module whose forward is Python code or, for wrap, the "
            f"path of an ONNX file, but is of type {type(network).__name__}. Build the module, "
            "and load its weights into it."
        )
    network = getattr(network, "_orig_mod", network)
    is_parallel = isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel)
    module: nn.Module = network.module if is_parallel else network
    return module


def argument_names(network: nn.Module) -> list[str]:
    """Of its `forward`, without `*args` and `**kwargs`."""
    arguments = inspect.signature(network.forward).parameters.values()
    return [a.name for a in arguments if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)]


def came_trained(network: nn.Module) -> bool:
    """Whether its weights show it."""
    layers = list(network.modules())
    if not all(map(_is_as_initialised, layers)):
        return True
    # With no vector before the head, which may be new, only the matrices can tell.
    if any(weight.ndim == 1 for weight in [*network.parameters()][:-1]):
        return False
    matrices: list[Any] = [m.weight for m in layers if type(m) is nn.Linear and m.bias is None]
    return any(weight.abs().max() > largest_initial(weight.shape[1]) for weight in matrices)


def knows_its_inputs(network: nn.Module) -> bool:
    """Whether it came trained, and does not begin with a lazy layer, which will take anything."""
    first = next(network.parameters(), None)
    return came_trained(network) and (first is None or not nn.parameter.is_lazy(first))


def _is_as_initialised(layer: nn.Module) -> bool:
    """Whether its own vectors, such as biases and running means, show no training.

    Those start out constant or, by PyTorch's default, as small as their layer's weights may be.
    """
    tensors = [
        *layer.parameters(recurse=False),
        *(b for name, b in layer.named_buffers(recurse=False) if name.startswith("running_")),
    ]
    tensors = [t.detach() for t in tensors if not nn.parameter.is_lazy(t) and t.numel()]
    if all(t.min() == t.max() for t in tensors if t.ndim == 1):
        return True
    fan_ins = [t[0].numel() for t in tensors if t.ndim > 1]
    largest = max(float(t.abs().max()) for t in tensors)
    return bool(fan_ins) and largest <= largest_initial(min(fan_ins))


def largest_initial(fan_in: int) -> float:
    """The bound of PyTorch's default initialisation, with room for rounding."""
    return 1.001 / math.sqrt(fan_in)


@contextmanager
def free_shapes(
    module: nn.Module, example: tuple[Tensor, ...], axes: Sequence[Axes], rows: Any
) -> Iterator[Any]:
    """The `dynamic_shapes` of an export that is made within this block."""
    shapes = torch.export.ShapesCollection()
    for tensor, names in zip_longest(example, axes):
        free = (axis for axis, name in enumerate(names or (), start=1) if name)
        shapes[tensor] = {0: rows} | dict.fromkeys(free, torch.export.Dim.AUTO)
    with ExitStack() as stack:
        if any(map(any, axes)):
            # PyTorch finds a recurrent layer's shape by unrolling it, which fixes the length. Its
            # own remedy is private, and has no effect once the dispatcher has cached the kernel.
            with suppress(ImportError, AttributeError):
                from torch.export import _patches

                stack.enter_context(_patches.register_lstm_while_loop_decomposition())
                stack.enter_context(_patches.register_gru_while_loop_decomposition())
                for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
                    operator._dispatch_cache.clear()
                    stack.callback(operator._dispatch_cache.clear)
        yield shapes.dynamic_shapes(module, example)


def agree(found: Tensor, expected: Tensor) -> bool:
    """But for rounding."""
    gap = (found.flatten() - expected.flatten()).abs().max()
    return bool(gap <= _TOLERANCE * expected.abs().max() + 1e-6)


@contextmanager
def refusing(network: nn.Module, fault: str, remedy: str) -> Iterator[None]:
    """Turns any error into a refusal that names the innermost layer on its way."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the user's code and the tracer raise anything
        names = {id(module): name for name, module in network.named_modules() if name}
        causes = filter(None, (error, error.__cause__))  # the exporter wraps what it catches
        frames = (frame for each in causes for frame, _ in traceback.walk_tb(each.__traceback__))
        owners = (frame.f_locals.get("self") for frame in frames)
        layers = [f"layer {names[id(m)]!r} ({type(m).__name__})" for m in owners if id(m) in names]
        place = layers[-1] if layers else f"{type(network).__name__}.forward"
        raise InputError(f"The network {fault}, in {place}: {gist(error)}. {remedy}") from error


def _parts(output: Any) -> list[Any]:
    """What a module returned, with its logits or its mean first."""
    if isinstance(output, torch.distributions.Normal):
        return [output.mean, output.stddev]
    if isinstance(output, Mapping) and "logits" not in output:
        if "mean" not in output:
            return list(output.values()) if len(output) == 1 else [None]
        return [output["mean"], *(value for key, value in output.items() if key != "mean")]
    output = output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)
    return list(output) if isinstance(output, tuple | list) else [output]


def _is_one_number(x: Any) -> bool:
    is_float = isinstance(x, Tensor) and x.is_floating_point()
    return is_float and x.ndim > 0 and tuple(x.shape[1:]) in ((), (1,))


def _refuse_packed(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
    if any(isinstance(argument, PackedSequence) for argument in arguments):
        raise InputError(f"The network packs its rows. {PACKED} Leave the packing out of forward.")
