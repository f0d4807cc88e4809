"""Where a traced network can be changed: its layers, its blocks and its output layer.

All is read from the data flow, and nothing from names or classes. The *stream* is the values that
depend on both the rows and the weights, so it leaves out masks, sizes and position embeddings.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, takewhile
from math import prod
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from dubito.architecture import ACTIVATIONS, Layer, OwnArchitecture, Site
from dubito.nn.program import INPUT, LENGTH, ROWS, Call, Program, Ref

DROPOUTS = ("dropout", "feature_dropout")

_LAYERS = ("linear", "conv1d", "conv2d", "conv3d")
_ACTIVATIONS = (*ACTIVATIONS, "gelu", "tanh", "hardtanh", "hardswish", "mish", "softplus", "celu")
_POOLS = tuple(f"{kind}_pool{n}d" for kind in ("max", "avg", "adaptive_avg") for n in (1, 2, 3))
_NORMS = ("batch_norm", "group_norm", "layer_norm", "instance_norm", "rms_norm")
_RESHAPES = ("reshape", "flatten", "squeeze", "unsqueeze", "select", "clone", "contiguous", "to")
_TO_PROBABILITIES = ("softmax", "log_softmax", "sigmoid")
_LEAST_PROBABILITY = 1e-30


class HiddenLayer(NamedTuple):
    """A linear layer or a convolution of the stream."""

    call: Call
    activation: Call | None  # the one that follows it and reads nothing else
    # Set if its width can change, as when one layer reads it and nothing before mixes channels:
    tied: tuple[str, ...] = ()  # the tensors with an entry for each channel
    feeds: str | None = None  # the value that the next layer reads
    reader: Call | None = None  # that layer; None for the output layer

    @property
    def weight(self) -> str:
        return str(self.call.args[1].name)

    @property
    def channel_axis(self) -> int:
        return -1 if self.call.op == "linear" else 1


class Block(NamedTuple):
    """A run of layers after which the whole stream is one tensor."""

    end: Call  # the call that gives this tensor
    layers: int  # hidden layers up to there, from the network's first
    channel_axis: int
    is_residual: bool


@dataclass(frozen=True, eq=False)
class Anatomy:
    """A network as outputs = `program`(x) @ `weight` + `bias`."""

    program: Program  # from the input to the features [row, feature]
    weight: Tensor  # [feature, output]
    bias: Tensor  # [output]

    @classmethod
    def of(cls, program: Program, example: Sequence[Tensor], *, has_classes: bool) -> Self:
        """A network that does not end in a linear layer gets an identity matrix as its last."""
        program = _to_logits(program, example) if has_classes else program
        width = prod(program.calls[program.output].shape[1:])
        last = _before_reshapes(program)
        weight, bias = torch.eye(width), torch.zeros(width)
        # A layer that is applied at several positions gives only some of the outputs at each.
        if last.op == "linear" and last.shape[0] == ROWS and last.shape[-1] == width:
            names = last.inputs[1:]
            if all(name in program.tensors for name in names):
                weight, *given = (program.tensors[name].detach() for name in names)
                weight, bias = weight.T, given[0] if given else bias
                program = program.ending_at(last.args[0].name)
        if len(program.calls[program.output].shape) != 2:
            program = program.then("reshape.default", [-1, len(weight)], shape=(ROWS, len(weight)))
        return cls(program, weight, bias)

    @cached_property
    def layers(self) -> tuple[HiddenLayer, ...]:
        return tuple(self._followed(call) for call in self._stream if self._is_layer(call))

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """The first is the input block. A chain has one for each layer."""
        cores: list[list[Call]] = []  # the stretches that hold layers
        tails: list[list[Call]] = []  # after each, the ends of those that hold none
        for stretch in self._stretches():
            if any(map(self._is_layer, stretch)):
                cores.append(stretch)
                tails.append([])
            elif cores:
                tails[-1].append(stretch[-1])
        counts = list(accumulate(sum(map(self._is_layer, core)) for core in cores))
        tails = [*map(self._own_tail, cores, tails, counts)]
        if len(cores) > 1 and min(map(len, cores[-2:])) > 1:
            del tails[-1][len(tails[-2]) :]  # a norm after the last block belongs to every exit
        blocks = [block for block in map(self._block, cores, tails, counts) if block]
        if blocks and blocks[-1].layers == len(self.layers):
            return tuple(blocks)
        return (*blocks, Block(self.program.calls[self.program.output], len(self.layers), 1, False))

    @cached_property
    def architecture(self) -> OwnArchitecture:
        """The network as it came, with one exit."""
        sources = {layer.reader: i for i, layer in enumerate(self.layers) if layer.feeds}
        sites = []
        for layer in self.layers:
            call, weight = layer.call, self.program.tensors[layer.weight]
            site = Site(
                name=call.module or layer.weight,
                layer=Layer(len(weight), layer.activation.op if layer.activation else "-"),
                weights=weight.numel(),
                positions=max(1, self.program.size(call) // len(weight)),
                is_resizable=layer.feeds is not None,
                source=sources.get(call),
            )
            sites.append(site)
        layers = tuple(site.layer for site in sites)
        return OwnArchitecture(
            layers=layers, sites=tuple(sites), exits=(len(sites),), features=len(self.weight)
        )

    @cached_property
    def _stream(self) -> list[Call]:
        of_rows = {INPUT}
        of_weights = {k for k, v in self.program.tensors.items() if isinstance(v, nn.Parameter)}
        for call in self.program.calls.values():
            for reached in (of_rows, of_weights):
                if call.op != "sym_size" and not reached.isdisjoint(call.inputs):
                    reached.add(call.name)
        stream = of_rows & of_weights
        return [call for call in self.program.calls.values() if call.name in stream]

    @cached_property
    def _readers(self) -> dict[str, list[Call]]:
        readers = defaultdict(list)
        for call in self.program.calls.values():
            for name in call.inputs:
                readers[name].append(call)
        return readers

    def _is_layer(self, call: Call) -> bool:
        return call.op in _LAYERS and call.args[1].name in self.program.tensors

    def _stretches(self) -> Iterator[list[Call]]:
        """The stream, cut after each call that all of it passes through."""
        place = {call.name: i for i, call in enumerate(self._stream)}
        entries = [i for i, call in enumerate(self._stream) if place.keys().isdisjoint(call.inputs)]
        reach, start = max(entries, default=0), 0  # the last call that reads from before this one
        for i, call in enumerate(self._stream):
            if reach <= i:
                yield self._stream[start : i + 1]
                start = i + 1
            reach = max([reach, *(place.get(user.name, 0) for user in self._readers[call.name])])

    def _own_tail(self, core: list[Call], tail: list[Call], layers: int) -> list[Call]:
        """The calls that join the block: up to its activation, then while the shape stays."""
        activation = self.layers[layers - 1].activation
        own = tail[: tail.index(activation) + 1] if activation in tail else []
        shape = [*core, *own][-1].shape
        return [*own, *takewhile(lambda call: call.shape == shape, tail[len(own) :])]

    def _block(self, core: list[Call], tail: list[Call], layers: int) -> Block | None:
        """None unless its output has an axis of rows, one of channels, and no other that varies.

        Its length may vary, if a mask tells which positions count.
        """
        end, last = [*core, *tail][-1], self.layers[layers - 1]
        is_masked = end.shape[:-1] == (ROWS, LENGTH) and end.shape[-1] > 0
        if ([n for n in end.shape if n < 0] != [ROWS] and not is_masked) or len(end.shape) < 2:
            return None
        axes = [axis for axis, n in enumerate(end.shape) if n > 0]
        axes = axes if last.channel_axis == 1 else axes[::-1]
        fitting = (axis for axis in axes if end.shape[axis] == last.call.shape[last.channel_axis])
        return Block(end, layers, next(fitting, axes[0]), is_residual=len(core) > 1)

    def _followed(self, call: Call) -> HiddenLayer:
        """Follows the layer's output for as long as one call at a time reads it."""
        is_dense, chain = call.op == "linear", [call]
        passed = (*_ACTIVATIONS, *DROPOUTS, *_NORMS, *_POOLS)
        while len(readers := self._readers[chain[-1].name]) == 1 and readers[0].op in passed:
            chain.append(readers[0])
        layer = HiddenLayer(call, next((c for c in chain if c.op in _ACTIVATIONS), None))

        def keeps_channels_apart(link: Call) -> bool:
            if link.op in (*_NORMS, *_POOLS):
                is_by_channel = link.op == "batch_norm" or link.op in _POOLS
                return is_by_channel and (not is_dense or len(link.shape) == 2)
            return link.op not in _LAYERS or groups_of(link) == 1

        reader = readers[0] if len(readers) == 1 else None
        if reader is None:
            is_read_whole = is_dense and chain[-1].name == self.program.output
        else:
            is_read_whole = (
                self._is_layer(reader) and reader.op == call.op and groups_of(reader) == 1
            )
        tied = [name for link in chain for name in link.inputs[1:]]
        owned = [*tied, *(reader.inputs[1:2] if reader else ())]
        is_own = all(n in self.program.tensors and len(self._readers[n]) == 1 for n in owned)
        if is_read_whole and is_own and all(map(keeps_channels_apart, chain)):
            return layer._replace(tied=tuple(tied), feeds=chain[-1].name, reader=reader)
        return layer


def resized(
    anatomy: Anatomy, architecture: OwnArchitecture, generator: torch.Generator
) -> tuple[dict[str, Tensor], Tensor, dict[int, Tensor]]:
    """Copies of the program's tensors and of the output weights, and each channel's rank.

    A narrower layer keeps the channels that weigh most in the next. A wider one gains channels that
    the next does not read yet, so its function stays (Chen, Goodfellow and Shlens, 2016).
    """
    program, device, ranks = anatomy.program, torch.get_default_device(), {}
    tensors = {k: v.detach().to(device, copy=True) for k, v in program.tensors.items()}
    tensors[INPUT] = anatomy.weight.T.to(device)  # [out, in], under a name that is free
    for i, (layer, wanted) in enumerate(zip(anatomy.layers, architecture.layers, strict=False)):
        if layer.feeds is None:
            continue
        reader = layer.reader.args[1].name if layer.reader else INPUT
        importance = _strength(program, layer, tensors)
        importance = importance * tensors[reader].transpose(0, 1).flatten(1).norm(dim=1)
        own, order = len(importance), importance.argsort(descending=True)
        kept = order[: wanted.width].sort().values
        added = order[torch.arange(max(wanted.width - own, 0)) % own]
        for name in layer.tied:
            tensors[name] = tensors[name][torch.cat([kept, added])]
        fresh = tensors[layer.weight][own:]
        fresh += fresh.square().mean().sqrt() * torch.randn(fresh.shape, generator=generator)
        unread = torch.zeros_like(tensors[reader][:, added])
        tensors[reader] = torch.cat([tensors[reader][:, kept], unread], dim=1)
        importance = torch.cat([importance[kept], -torch.ones(len(added))])
        ranks[i] = importance.argsort(descending=True, stable=True).argsort()
    weight = tensors.pop(INPUT).T
    for name, tensor in tensors.items():
        tensor = torch.cat([tensor] * architecture.members) if tensor.ndim else tensor
        original = program.tensors[name]
        is_parameter = isinstance(original, nn.Parameter)
        tensors[name] = nn.Parameter(tensor, original.requires_grad) if is_parameter else tensor
    return tensors, weight, ranks


def _strength(program: Program, layer: HiddenLayer, tensors: Mapping[str, Tensor]) -> Tensor:
    """[channel] the size of each output: the scale of a batch norm, or the norm of its weights."""
    chain = program.between(layer.call.name, str(layer.feeds))
    scales = [call.args[1] for call in chain if call.op == "batch_norm" and call.args[1]]
    if scales:
        return tensors[scales[-1].name].abs()
    norm: Tensor = tensors[layer.weight].flatten(1).norm(dim=1)
    return norm


def groups_of(call: Call) -> int:
    """Of a convolution, and 1 for a linear layer."""
    return int(call.args[6]) if len(call.args) > 6 else 1


def _before_reshapes(program: Program) -> Call:
    """The last call that does more than rearrange."""
    call = program.calls[program.output]
    while call.op in (*_RESHAPES, *DROPOUTS) and isinstance(source := call.args[0], Ref):
        before = program.calls.get(source.name)
        if before is None or prod(before.shape) != prod(call.shape):
            break
        call = before
    return call


def _to_logits(program: Program, example: Sequence[Tensor]) -> Program:
    last = _before_reshapes(program)
    if last.op in _TO_PROBABILITIES:
        return program.ending_at(last.args[0].name)
    outputs = program(*example).reshape(len(example[0]), -1)
    shape = program.calls[program.output].shape
    if (outputs >= 0).all() and outputs.sum(1).allclose(torch.ones(()), atol=1e-4):
        clamped = program.then("clamp_min.default", _LEAST_PROBABILITY, shape=shape)
        return clamped.then("log.default", shape=shape)
    return program
