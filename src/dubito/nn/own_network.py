"""The user's own network, rebuilt from its trace with exits, other widths and a Bayesian tail.

Each value of the program is held as a list of copies, one for each member or draw. A list stays of
length 1 until a layer that is random, so everything before that layer runs once, whatever the
layout of its tensors.
"""

import math
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self, TypeAlias, final

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.architecture import Architecture, OwnArchitecture
from dubito.nn.anatomy import DROPOUTS, Anatomy, Block, HiddenLayer, groups_of, resized
from dubito.nn.depth import DepthUncertainty
from dubito.nn.inputs import Batch, as_inputs
from dubito.nn.layers import ChannelDropout, Linear, activation, dropout
from dubito.nn.likelihoods import Likelihood
from dubito.nn.network import Dense, Head, Network, Sampling, freeze_layers, head_outputs
from dubito.nn.program import DEVICE, INPUT, LENGTH, ROWS, Call, missed_rows
from dubito.nn.variational import (
    INITIAL_STD,
    VariationalLinear,
    gaussian_kl,
    local_sample,
    prior_std_around,
    total_kl,
    weight_draws,
)

Values: TypeAlias = dict[str, list[Any]]

_MASK = "<mask>"  # among the values: [row, position] 0 for padding
_LOG_VARYING_NOISE = -2.0  # at the start, the log of the input-dependent noise over the constant
_GLOBAL_GENERATOR = threading.Lock()  # a cluster's worker may train in several threads


@final
class OwnNetwork(Network):
    """It starts as the function that the user's module computes, if no layer is changed."""

    architecture: OwnArchitecture

    def __init__(
        self,
        architecture: OwnArchitecture,
        embedding: nn.Module,
        likelihood: Likelihood,
        generator: torch.Generator,
        *,
        anatomy: Anatomy,
        batch_of: Callable[..., Batch],
        log_noise: float,
    ) -> None:
        tensors, weight, ranks = resized(anatomy, architecture, generator)
        layers = [
            _Layer(i, layer, architecture, tensors, ranks.get(i))
            for i, layer in enumerate(anatomy.layers[: len(architecture.layers)])
        ]
        outputs = head_outputs(architecture, likelihood)
        missing = (0, outputs - len(anatomy.bias))  # an output for the noise
        bias = functional.pad(anatomy.bias, missing, value=log_noise + _LOG_VARYING_NOISE)
        head = Head([_output_layer(functional.pad(weight, missing), bias, architecture, generator)])

        def segment(start: str, end: str) -> _Segment:
            calls = anatomy.program.between(start, end)
            return _Segment(calls, end, tensors, layers, architecture.members)

        def channels(block: Block) -> int:
            is_resized = block.layers and anatomy.layers[block.layers - 1].feeds
            if is_resized and block.layers <= len(layers):
                return architecture.layers[block.layers - 1].width
            return block.end.shape[block.channel_axis]

        last, exits = anatomy.blocks[-1], []
        neck = segment(last.end.name, anatomy.program.output)  # from there to the output layer
        for i, block in enumerate(anatomy.blocks):
            if block.layers in architecture.exits:
                # Where all later blocks only add to it, the output block can read it as it is.
                fits = all(
                    later.is_residual and later.end.shape == block.end.shape
                    for later in anatomy.blocks[i + 1 :]
                )
                widths = channels(block), channels(last)
                adaption = None if fits else _Adaption(block, last, *widths, generator)
                exits.append(_Exit(block, adaption, last, neck))
        ends = [INPUT, *(each.start for each in exits)]
        stem, *blocks = map(segment, ends, ends[1:])
        body = DepthUncertainty(stem, blocks, head, adapters=exits, skips=False)
        super().__init__(architecture, embedding, body, likelihood)
        self.log_noise.data.fill_(log_noise)
        self.digest, self.batch_of = anatomy.program.digest, batch_of
        self.mask = anatomy.program.mask
        self.tappable = anatomy.blocks[:-1]  # the output layer's input stands for the last block
        self.taps = nn.ModuleList()
        self.misses = nn.ModuleList(segment(INPUT, call.name) for call in anatomy.program.misses)

    @property
    def export_key(self) -> Hashable:
        """Widths and weights do not change the graph, nor does a classifier's kind of noise."""
        shape, n_scales = self.architecture, self.likelihood.n_scales
        shape = shape.with_hidden([replace(layer, width=0) for layer in shape.hidden])
        shape = shape if n_scales else replace(shape, noise="input")
        return self.digest, shape, self.likelihood.n_outputs, n_scales

    def outputs(self, embedded: Tensor, path: Architecture, sampling: Sampling | None) -> Tensor:
        inputs = as_inputs(embedded)
        values: Values = {INPUT: [inputs], DEVICE: [inputs[0].device]}
        values[_MASK] = [None if self.mask is None else inputs[self.mask]]
        exits = []
        for block, adapter in zip(self._segments, self.body.adapters, strict=True):
            block(values, path, sampling)
            exits.append(adapter(values, path, sampling))
        for tap in self.taps:
            tap(values)
        copies = max(map(len, exits))
        x = torch.stack([torch.stack(each * (copies // len(each))) for each in exits])
        # [depth, copy, row, feature] -> [member, depth, draw, row, feature]
        x = x.transpose(0, 1)[:, :, None] if path.members > 1 else x[None]
        outputs: Tensor = self.head[0](x, None, sampling, path.bayesian_layers > 0)
        return outputs

    def hidden_modules(self) -> Sequence["_Layer"]:
        layers = {module for module in self.modules() if isinstance(module, _Layer)}
        return sorted(layers, key=lambda layer: layer.index)[: len(self.architecture.layers)]

    def novelty_features(self) -> Sequence[nn.Module]:
        return list(self.taps)

    def weights_kl(self, path: Architecture) -> Tensor:
        if not path.bayesian_layers:
            return torch.zeros(())
        hidden = (layer.kl() for layer in self.hidden_modules() if layer.is_bayesian(path))
        return sum(hidden, start=total_kl(self.head))

    @property
    def _segments(self) -> list[Any]:
        return [self.body.input_block, *self.body.blocks]

    def _freeze(self, draws: int, generator: torch.Generator) -> Self:
        blocks = [block for block in self.tappable if block.layers <= len(self.architecture.layers)]
        # Foreign inputs differ most plainly in the first blocks: 1, 2, 4 and so on.
        tapped = [block for i, block in enumerate(blocks, start=1) if i.bit_count() == 1]
        self.taps.extend(map(_Tap, tapped))
        if self.misses:
            self.taps.append(_MissTap(self.misses, self.architecture))
        for segment in self._segments:
            segment.kept.update(block.end.name for block in tapped)
        for layer in self.hidden_modules():
            layer.fix_draws(draws, generator)
        freeze_layers(self.head, draws, generator)
        return self


@final
class _Segment(nn.Module):
    """Some calls of the program, with their tensors under the names that the user gave them."""

    def __init__(
        self,
        calls: Sequence[Call],
        end: str,
        tensors: Mapping[str, Tensor],
        layers: Sequence["_Layer"],
        members: int,
    ) -> None:
        super().__init__()
        self.calls, self.end, self.members, self.kept = calls, end, members, {end}
        self.last_reader = {name: call.name for call in calls for name in call.inputs}
        self.stored, self.made = nn.Module(), {call.name for call in calls}
        for name in filter(tensors.__contains__, self.last_reader):
            _register(self.stored, name, tensors[name])
        self.layer_of = {name: layer for layer in layers for name in self.made & layer.touched}
        self.layers = nn.ModuleList(layer for layer in layers if self.made & layer.touched)

    def forward(self, values: Values, path: Architecture, sampling: Sampling | None) -> None:
        """Adds its results to `values`, and drops each one after its last use."""
        for name, tensor in self.stored.state_dict(keep_vars=True).items():
            is_stacked = self.members > 1 and tensor.ndim
            values[name] = list(tensor.chunk(self.members)) if is_stacked else [tensor]
        for call in self.calls:
            layer = self.layer_of.get(call.name)
            copies = max((len(values[name]) for name in call.inputs), default=1)
            if layer and layer.call == call.name:
                copies = max(copies, layer.draws(path, sampling))
            values[call.name] = []
            for copy in range(copies):
                own = {name: values[name][copy % len(values[name])] for name in call.inputs}
                values[call.name].append(self._result(call, own, layer, copy, path, sampling))
            for name in self.made.intersection(call.inputs) - self.kept:
                if self.last_reader[name] == call.name:
                    del values[name]

    def _result(
        self,
        call: Call,
        inputs: Mapping[str, Any],
        layer: "_Layer | None",
        copy: int,
        path: Architecture,
        sampling: Sampling | None,
    ) -> Any:
        args, kwargs = call.bound(inputs)
        trains = self.training and bool(call.training)
        if layer and layer.call == call.name:
            result = layer(call.function, args, copy, path, sampling)
        elif layer and layer.activation == call.name and (name := layer.changed_activation(path)):
            result = activation(name)(args[0])
        elif call.op in DROPOUTS:
            result, rate = args[:2]
            if trains and sampling and 0 < rate < 1:
                spatial_axes = 0 if call.op == "dropout" else result.ndim - 2
                result = dropout(result, rate, sampling.generator, spatial_axes)
        elif call.op == "batch_norm":  # x, weight, bias, mean, variance, training, ...
            x, weight = args[:2]
            learns = trains and (weight is None or weight.requires_grad)
            result = call.function(*args[:5], learns and x.numel() > x.shape[1], *args[6:])
        elif trains and sampling:  # dropout inside attention, or between recurrent layers
            args = [call.training.get(i, argument) for i, argument in enumerate(args)]
            with _drawing_from(sampling.generator):
                result = call.function(*args, **kwargs)
        else:
            result = call.function(*args, **kwargs)
        return layer.narrowed(result, path) if layer and layer.feeds == call.name else result


@final
class _Layer(nn.Module):
    """What a path can change in a hidden layer: its width, its activation and its randomness."""

    rank: Tensor | None  # [channel, 1, ...] 0 for the most important
    weights: Tensor | None  # [draw, *weight] once frozen

    def __init__(
        self,
        index: int,
        layer: HiddenLayer,
        architecture: OwnArchitecture,
        tensors: Mapping[str, Tensor],
        rank: Tensor | None,
    ) -> None:
        super().__init__()
        self.index, self.call, self.feeds = index, layer.call.name, layer.feeds
        self.activation = layer.activation and layer.activation.name
        self.touched = {name for name in (self.call, self.activation, self.feeds) if name}
        self.own_activation = architecture.sites[index].layer.activation
        weight, self.log_std, self.frozen_draws = tensors[layer.weight], None, 1
        rate, inputs = architecture.dropout * (index > 0), weight.shape[1] * groups_of(layer.call)
        self.dropout = ChannelDropout(rate, inputs, spatial_axes=weight.ndim - 2)
        if self.is_bayesian(architecture):
            self.mean = weight
            self.prior_std = prior_std_around(weight)
            log_std = math.log(INITIAL_STD * self.prior_std)
            self.log_std = nn.Parameter(torch.full_like(weight, log_std))
        rank = None if rank is None else rank.view(-1, *[1] * (weight.ndim - 2))
        self.register_buffer("rank", rank, persistent=False)
        self.register_buffer("weights", None)

    def forward(
        self,
        apply: Callable[..., Tensor],
        args: Sequence[Any],
        draw: int,
        path: Architecture,
        sampling: Sampling | None,
    ) -> Tensor:
        """`apply` is the linear map or the convolution, and `args` are x, weight, bias, ..."""
        x, weight, *rest = args
        x = self.dropout(x, sampling and sampling.generator, draw)
        if not (sampling and self.log_std is not None and self.is_bayesian(path)):
            return apply(x, weight if self.weights is None else self.weights[draw], *rest)

        def affine(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            return apply(x, weight, bias, *rest[1:])

        return local_sample(affine, x, args[1:3], [self.log_std.exp()], sampling.generator)

    def is_bayesian(self, path: Architecture) -> bool:
        return self.index > len(path.layers) - path.bayesian_layers

    def draws(self, path: Architecture, sampling: Sampling | None) -> int:
        is_random = self.dropout.rate or self.is_bayesian(path)
        return (sampling.draws if sampling else self.frozen_draws) if is_random else 1

    def changed_activation(self, path: Architecture) -> str | None:
        name = path.layers[self.index].activation
        return None if name == self.own_activation else name

    def narrowed(self, x: Tensor, path: Architecture) -> Tensor:
        """On a narrower path, the least important channels are zero."""
        if self.rank is None or (width := path.layers[self.index].width) == len(self.rank):
            return x
        return x * (self.rank < width)

    def kl(self) -> Tensor:
        assert self.log_std is not None
        return gaussian_kl(self.mean, self.log_std, self.prior_std)

    def fix_draws(self, draws: int, generator: torch.Generator) -> None:
        if self.log_std is not None:
            self.weights = weight_draws(self.mean, self.log_std, draws, generator)
        self.dropout = self.dropout.frozen(draws, generator)
        self.frozen_draws = draws


@final
class _Exit(nn.Module):
    """Puts a block's output in the place of the last block's, and runs what follows that."""

    def __init__(
        self, block: Block, adaption: "_Adaption | None", last: Block, neck: _Segment
    ) -> None:
        super().__init__()
        self.start, self.place = block.end.name, last.end.name
        self.adaption, self.neck = adaption, neck

    def forward(self, values: Values, path: Architecture, sampling: Sampling | None) -> list[Any]:
        """-> copies of the features [row, feature]"""
        hidden = values[self.start]
        if self.adaption:
            hidden = [self.adaption(x, *values[_MASK]) for x in hidden]
        values = values | {self.place: hidden}
        self.neck(values, path, sampling)
        return values[self.neck.end]


@final
class _Adaption(nn.Module):
    """Pools a block's output to the positions of the last one, and maps it to its channels."""

    def __init__(
        self, block: Block, last: Block, inputs: int, outputs: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.source, self.target = _axes(block), _axes(last)
        shape, self.is_masked = last.end.shape, LENGTH in block.end.shape
        self.positions = [max(n, 1) for axis, n in enumerate(shape) if axis not in self.target]
        self.linear = Linear(inputs, outputs, gain=math.sqrt(2), generator=generator)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x, mask = x.movedim(self.source, (0, 1)), mask if self.is_masked else None
        if mask is None and 0 < x.ndim - 2 == len(self.positions) <= 3:
            x = getattr(functional, f"adaptive_avg_pool{x.ndim - 2}d")(x, self.positions)
        else:
            x = _channel_means(x, mask)[(..., *[None] * len(self.positions))]
        x = self.linear.forward(x.movedim(1, -1)).relu().movedim(-1, 1)
        return x.expand(-1, -1, *self.positions).movedim((0, 1), self.target)


@final
class _Tap(nn.Module):
    """A block's features for novelty: each channel's mean over its positions, in the first copy."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.name, self.axes = block.end.name, _axes(block)
        self.is_rectified, self.is_masked = block.end.op == "relu", LENGTH in block.end.shape

    def forward(self, values: Values) -> Tensor:
        x = values[self.name][0].movedim(self.axes, (0, 1))
        mask = values[_MASK][0] if self.is_masked else None
        means = _channel_means(x, mask)
        if self.is_rectified:
            return means.sqrt()  # which is more Gaussian
        if mask is None and math.prod(x.shape[2:]) == 1:
            return means
        # Signed values cancel in a mean, as along a transformer's tokens.
        stds = _channel_means((x - means[(..., *[None] * (x.ndim - 2))]).square(), mask).sqrt()
        return torch.cat([means, stds], dim=1)


@final
class _MissTap(nn.Module):
    """A feature that is 0 for every ordinary row, and 1 for one with an index out of range."""

    def __init__(self, segments: Iterable[Any], path: Architecture) -> None:
        super().__init__()
        self.segments, self.path = list(segments), path  # the network owns them

    def forward(self, values: Values) -> Tensor:
        rows, missed = values[INPUT][0][0].shape[0], []
        for segment in self.segments:
            own = {name: values[name] for name in (INPUT, DEVICE)}
            segment(own, self.path, None)
            missed.append(missed_rows(own[segment.end][0], segment.calls[-1], rows))
        return torch.stack(missed, dim=1).amax(1, keepdim=True)


@contextmanager
def _drawing_from(generator: torch.Generator) -> Iterator[None]:
    """For operators that take no generator: the device's global one borrows this one's state."""
    device, default = generator.device, torch.default_generator
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        default = torch.cuda.default_generators[index]
    with _GLOBAL_GENERATOR:
        state = default.get_state()
        default.set_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(default.get_state())
            default.set_state(state)


def _axes(block: Block) -> tuple[int, int]:
    """Of the rows and of the channels."""
    return block.end.shape.index(ROWS), block.channel_axis


def _channel_means(x: Tensor, mask: Tensor | None) -> Tensor:
    """[row, channel, ...] -> [row, channel], over the positions that the mask keeps."""
    if mask is not None:
        kept = mask[:, None].float()
        return (x * kept).sum(2) / kept.sum(2).clamp(min=1)
    if x.ndim == 4:  # pooling, unlike a mean, keeps the maps in ONNX Runtime's fast layout
        return functional.avg_pool2d(x, x.shape[2:]).flatten(1)
    return x.flatten(2).mean(2) if x.ndim > 2 else x


def _output_layer(
    weight: Tensor, bias: Tensor, shape: Architecture, generator: torch.Generator
) -> Dense:
    """With the user's `weight` [feature, output] and `bias`."""
    layer: Linear | VariationalLinear
    if shape.bayesian_layers:
        prior_std = prior_std_around(weight.T)
        layer = VariationalLinear(*weight.shape, prior_std=prior_std, generator=generator)
    else:
        layer = Linear(*weight.shape, members=shape.members, generator=generator)
    dense = Dense(layer, shape.dropout)
    dense.mean.weight.data[:], dense.mean.bias.data[:] = weight, bias
    return dense


def _register(root: nn.Module, name: str, tensor: Tensor) -> None:
    *parents, leaf = name.split(".")
    for parent in parents:
        if not hasattr(root, parent):
            root.add_module(parent, nn.Module())
        root = root.get_submodule(parent)
    if isinstance(tensor, nn.Parameter):
        root.register_parameter(leaf, tensor)
    else:
        root.register_buffer(leaf, tensor)
