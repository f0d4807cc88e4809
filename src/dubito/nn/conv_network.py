"""The network for images: LeNet, ResNet, and either with an exit after each block.

Members lie side by side along the channels, as the groups of a convolution. So do frozen draws,
from the first layer that is random: everything before that layer runs once. In training, draws lie
along the batch axis instead. In shapes, a *copy* is a member or a frozen draw.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Self, final

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.architecture import Architecture, ConvBlock, Layer
from dubito.data.encoded import EncodedImages
from dubito.nn.depth import DepthUncertainty
from dubito.nn.inputs import ImageStore, ImageTensors
from dubito.nn.layers import ChannelDropout, Conv, Norm, activation, mixed_precision, tiled
from dubito.nn.likelihoods import Likelihood
from dubito.nn.network import Head, Network, Sampling, head_outputs
from dubito.nn.variational import VariationalConv2d

_IMAGES_FOR_STATISTICS = 1_000
_MOST_TAPS = 4  # blocks whose channel means go to the novelty score


@final
class ImageEmbedding(nn.Module):
    """Standardises each colour."""

    def __init__(self, images: EncodedImages) -> None:
        super().__init__()
        self.shape = images.shape
        sample = images.take(slice(None, None, 1 + len(images) // _IMAGES_FOR_STATISTICS))
        pixels = ImageStore(sample).take(torch.arange(len(sample))).pixels
        std, mean = torch.std_mean(pixels, (0, 2, 3))
        self.centre = nn.Buffer(mean[:, None, None])  # [channel, 1, 1]
        self.scale = nn.Buffer(1 / std.clamp(min=0.01)[:, None, None])

    def forward(self, images: ImageTensors) -> Tensor:
        return (images.pixels - self.centre) * self.scale


@final
class ConvNetwork(Network):
    """Convolutional blocks under the shared head.

    Adaption layers bring an early exit to the shape of the last one. Exits share their weights,
    but each has batch norms of its own, since their activations differ.
    """

    batch_of = ImageTensors.of_stored

    def __init__(
        self,
        architecture: Architecture,
        embedding: nn.Module,
        likelihood: Likelihood,
        generator: torch.Generator,
    ) -> None:
        shapes, members = architecture.convolutions, architecture.members
        *size, colours = embedding.shape  # type: ignore[misc]
        channels = [int(colours), *(block.layers[-1].width for block in shapes)]
        for layer in architecture.hidden:
            size = [layer.side_after(int(side)) for side in size]
        positions = 1 if architecture.pooled else math.prod(size)
        outputs = head_outputs(architecture, likelihood)
        head = Head.build(architecture, channels[-1] * positions, outputs, generator)
        blocks = [_Block(architecture, i, channels[i], generator) for i in range(len(shapes))]
        n_input = len(architecture.input_convolutions)
        adaptions = [
            _reshaping(before, block, members, generator)
            if before != block.layers[-1].width or _stride(block) > 1
            else None
            for before, block in zip(channels[n_input:], shapes[n_input:], strict=False)
        ]
        adapters = (
            _Adapter(_NormedConv(conv) for conv in adaptions[depth:] if conv)
            for depth in range(len(adaptions) + 1)
        )
        body = DepthUncertainty(
            _InputBlock(blocks[:n_input]), blocks[n_input:], head, adapters=adapters, skips=False
        )
        super().__init__(architecture, embedding, body, likelihood)
        self.exit_channels, self.exit_positions = channels[-1], positions

    def outputs(self, embedded: Tensor, path: Architecture, sampling: Sampling | None) -> Tensor:
        x = embedded.contiguous()
        with mixed_precision(x.device, training=self.training):
            exits = [self._flat(maps, x.shape[0]) for maps in self.body.exits(x, path, sampling)]
        outputs: Tensor = self.head(torch.stack(exits, dim=1).float(), path, sampling)
        return outputs

    def hidden_modules(self) -> Sequence[nn.Module]:
        return [*(conv for block in self._blocks for conv in block.convs), *list(self.head)[:-1]]

    def novelty_features(self) -> Sequence[nn.Module]:
        return [block.tap for block in self._blocks if block.tap]

    def weights_kl(self, path: Architecture) -> Tensor:
        exit_width = self.exit_positions * path.convolutions[-1].layers[-1].width
        total = self.head.kl(exit_width, path) / path.members
        fan_in, first_bayesian = None, _first_bayesian(path)
        for i, (unit, layer) in enumerate(zip(self.hidden_modules(), path.hidden, strict=True)):
            if layer.kernel and i >= first_bayesian and isinstance(unit.conv, VariationalConv2d):
                total = total + unit.conv.kl(fan_in, layer.width, layer.kernel)
            fan_in = layer.width
        return total

    @property
    def _blocks(self) -> list["_Block"]:
        return [module for module in self.body.modules() if isinstance(module, _Block)]

    def _freeze(self, draws: int, generator: torch.Generator) -> Self:
        blocks = self._blocks
        for i in torch.linspace(0, len(blocks) - 1, _MOST_TAPS).long().unique().tolist():
            blocks[i].tap = _ChannelMeans()
        return super()._freeze(draws, generator)

    def _flat(self, maps: Tensor, rows: int) -> Tensor:
        """[draw * row, member * draw * channel, h, w] -> [member, draw, row, width]"""
        members, draws = self.architecture.members, maps.shape[0] // rows
        copies = max(1, maps.shape[1] // self.exit_channels)
        flat = maps.mean((2, 3)) if self.architecture.pooled else maps
        if copies == 1:  # ONNX Runtime would fuse an idle transpose into a slower product
            return flat.reshape(1, draws, rows, -1)
        by_copy = flat.reshape(draws, rows, members, copies // members, -1).permute(2, 0, 3, 1, 4)
        return by_copy.contiguous().reshape(members, draws * copies // members, rows, -1)


@final
class _Block(nn.Module):
    """The `index`th `ConvBlock` of an architecture. The skip joins before the last activation."""

    def __init__(
        self, architecture: Architecture, index: int, channels: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        blocks, members = architecture.convolutions, architecture.members
        block, self.index = blocks[index], index
        self.first_layer = [0, *accumulate(len(each.layers) for each in blocks)][index]
        self.convs = nn.ModuleList()
        inputs = [channels, *(layer.width for layer in block.layers)]
        for i, layer in enumerate(block.layers):
            shape, stride = (inputs[i], layer.width, layer.kernel or 1), layer.stride
            conv = (
                VariationalConv2d(*shape, stride=stride, generator=generator)
                if self.first_layer + i >= _first_bayesian(architecture)
                else Conv(
                    *shape, stride=stride, padded=layer.padded, members=members, generator=generator
                )
            )
            self.convs.append(last := _NormedConv(conv))
        self.projection = None  # never Bayesian
        if block.skip == "projection":
            self.projection = _NormedConv(_reshaping(channels, block, members, generator))
        if block.skip == "identity":  # starts near the identity, so that depth does no harm
            last.norm.scale.data.fill_(0.3)
        self.dropout = ChannelDropout(architecture.dropout, inputs[-1], spatial_axes=2)
        self.tap: _ChannelMeans | None = None

    def forward(self, x: Tensor, path: Architecture, sampling: Sampling | None) -> Tensor:
        """[row, copy * in, h, w] -> [row, copy * out, h', w']"""
        block, first_bayesian = path.convolutions[self.index], _first_bayesian(path)
        first_random = 0 if path.dropout else first_bayesian
        is_first = first_random - self.first_layer in range(len(block.layers))
        if sampling and sampling.draws > 1 and is_first:
            x = torch.cat([x] * sampling.draws)  # the batch axis is now [draw, row]
        skip = self.projection(x, Layer(block.layers[-1].width)) if self.projection else x
        for i, (conv, layer) in enumerate(zip(self.convs, block.layers, strict=True)):
            x = conv(x, layer, sampling if self.first_layer + i >= first_bayesian else None)
            if block.skip and i == len(block.layers) - 1:
                x = x + tiled(skip, x.shape[1])
            x = activation(layer.activation)(x)
        if self.tap:
            self.tap(x, block.layers[-1].width)
        return self.dropout.forward(x, sampling.generator if sampling and path.dropout else None)


@final
class _InputBlock(nn.ModuleList):
    def forward(self, x: Tensor, path: Architecture, sampling: Sampling | None) -> Tensor:
        for block in self:
            x = block(x, path, sampling)
        return x


@final
class _Adapter(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        for conv in self:
            x = functional.relu(conv(x))
        return x


@final
class _NormedConv(nn.Module):
    """A convolution and its batch norm. Built as variational, it can also run as a fixed one."""

    def __init__(self, conv: Conv | VariationalConv2d) -> None:
        super().__init__()
        self.conv = conv
        self.norm = Norm(math.prod(self.mean.weight.shape[:2]))

    @property
    def mean(self) -> Conv:
        return self.conv.mean if isinstance(self.conv, VariationalConv2d) else self.conv

    def forward(
        self, x: Tensor, layer: Layer | None = None, sampling: Sampling | None = None
    ) -> Tensor:
        width, kernel = (layer.width, layer.kernel) if layer else (None, None)
        if sampling and isinstance(self.conv, VariationalConv2d):
            return self.norm.forward(self.conv.sample_outputs(x, width, kernel, sampling.generator))
        members, _, channels, *_ = self.mean.weight.shape
        x = tiled(x, members * channels) if members > 1 else x
        return self.norm.forward(self.mean(x, width, kernel))

    def frozen(self, draws: int, generator: torch.Generator) -> "_FrozenConv":
        """The batch norm is folded into the weights."""
        weight: Tensor = self.mean.weight  # [copy, out, in, kernel, kernel]
        if isinstance(self.conv, VariationalConv2d):
            weight = self.conv.sample_weights(draws, generator=generator)
        scale, shift = (part.view(self.mean.members, -1) for part in self.norm.folded())
        folded = weight * scale[..., None, None, None]
        return _FrozenConv(folded, shift.expand(len(weight), -1), self.mean)


@final
class _FrozenConv(nn.Module):
    """Copies of a convolution. One copy of the weights, or of the input, is broadcast."""

    def __init__(self, weight: Tensor, bias: Tensor, like: Conv) -> None:
        super().__init__()
        self.copies, self.stride = len(weight), like.stride
        self.padding = like.padded * (weight.shape[-1] // 2)
        self.weight: Tensor = nn.Buffer(weight.flatten(0, 1).contiguous())  # [copy * out, in, ...]
        self.bias: Tensor = nn.Buffer(bias.flatten().contiguous())

    def forward(self, x: Tensor, *_: object) -> Tensor:
        weight, bias, groups = self.weight, self.bias, x.shape[1] // self.weight.shape[1]
        if groups > self.copies:
            weight, bias = weight.repeat(groups, 1, 1, 1), bias.repeat(groups)
        return functional.conv2d(x, weight, bias, self.stride, self.padding, groups=groups)


@final
class _ChannelMeans(nn.Module):
    """Each channel's mean in the first member and draw. Its root is more nearly Gaussian."""

    def forward(self, x: Tensor, channels: int) -> Tensor:
        return x.mean((2, 3)).narrow(1, 0, channels).abs().sqrt()


def _first_bayesian(path: Architecture) -> int:
    """The position in `path.hidden` from which layers are Bayesian."""
    return len(path.hidden) + 1 - path.bayesian_layers


def _stride(block: ConvBlock) -> int:
    return math.prod(layer.stride for layer in block.layers)


def _reshaping(channels: int, block: ConvBlock, members: int, generator: torch.Generator) -> Conv:
    """A 1x1 convolution that changes the shape as `block` does."""
    width = block.layers[-1].width
    return Conv(channels, width, 1, stride=_stride(block), members=members, generator=generator)
