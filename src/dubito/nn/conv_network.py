"""The network for images: LeNet, ResNet, and either with an exit after each block."""

import math
from collections.abc import Iterator, Sequence
from typing import final

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.architecture import Architecture, ConvBlock, Layer
from dubito.data.encoded import EncodedImages
from dubito.nn.convolution import Conv, Norm, VariationalConv2d
from dubito.nn.inputs import ImageStore, ImageTensors
from dubito.nn.likelihoods import Likelihood
from dubito.nn.networks import Network
from dubito.nn.precision import mixed_precision
from dubito.nn.stack import Sampling, activation, dropout_mask

_IMAGES_FOR_STATISTICS = 1_000


@final
class ImageEmbedding(nn.Module):
    """Standardises each colour."""

    centre: Tensor  # [channel, 1, 1]
    scale: Tensor

    def __init__(self, images: EncodedImages) -> None:
        super().__init__()
        self.shape = images.shape
        sample = images.take(slice(None, None, 1 + len(images) // _IMAGES_FOR_STATISTICS))
        pixels = ImageStore(sample).take(torch.arange(len(sample))).pixels
        std, mean = torch.std_mean(pixels, (0, 2, 3))
        self.register_buffer("centre", mean[:, None, None])
        self.register_buffer("scale", 1 / std.clamp(min=0.01)[:, None, None])

    def forward(self, images: ImageTensors) -> Tensor:
        standardised = (images.pixels - self.centre) * self.scale
        return standardised.contiguous(memory_format=torch.channels_last)


@final
class NormedConv(nn.Module):
    """A convolution and its batch norm. Built as variational, it can also run as a fixed one."""

    def __init__(self, conv: Conv | VariationalConv2d) -> None:
        super().__init__()
        self.conv = conv
        self.norm = Norm(math.prod(self.mean.weight.shape[:2]))

    @property
    def mean(self) -> Conv:
        return self.conv.mean if isinstance(self.conv, VariationalConv2d) else self.conv

    def forward(
        self, x: Tensor, layer: Layer | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        """Samples only if it is given a `generator`."""
        width, kernel = (layer.width, layer.kernel) if layer else (None, None)
        if generator and isinstance(self.conv, VariationalConv2d):
            return self.norm.forward(self.conv.sample_outputs(x, width, kernel, generator))
        return self.norm.forward(self.mean(x, width, kernel))


@final
class Block(nn.Module):
    """The modules of one `ConvBlock`. The skip joins before the last activation."""

    def __init__(
        self,
        channels: int,
        block: ConvBlock,
        bayesian: Iterator[bool],
        members: int,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self.convs: list[NormedConv] = []
        inputs = [channels, *(layer.width for layer in block.layers)]
        for i, layer in enumerate(block.layers):
            shape, stride = (inputs[i], layer.width, layer.kernel or 1), layer.stride
            conv = (
                VariationalConv2d(*shape, stride=stride, generator=generator)
                if next(bayesian)
                else Conv(*shape, stride=stride, members=members, generator=generator)
            )
            self.convs.append(NormedConv(conv))
            self.add_module(str(i), self.convs[-1])
        self.projection = None
        if block.skip == "projection":
            self.projection = NormedConv(_reshaping(channels, block, members, generator))
        if block.skip == "identity":  # starts near the identity, so that depth does no harm
            self.convs[-1].norm.scale.data.fill_(0.3)

    def forward(
        self, x: Tensor, block: ConvBlock, generators: Iterator[torch.Generator | None]
    ) -> Tensor:
        """[row, member * in, h, w] -> [row, member * out, h', w']"""
        skip = self.projection(x, Layer(block.layers[-1].width)) if self.projection else x
        for i, (conv, layer) in enumerate(zip(self.convs, block.layers, strict=True), start=1):
            x = conv(x, layer, next(generators))
            if block.skip and i == len(self.convs):
                x = x + skip
            x = activation(layer.activation)(x)
        return x


@final
class ConvNetwork(Network):
    """Convolutional blocks under the shared head.

    Adaption layers bring an early exit to the shape of the last one. Exits share their weights,
    but each has batch norms of its own, since their activations differ.
    """

    embedding: ImageEmbedding

    def __init__(
        self,
        architecture: Architecture,
        embedding: ImageEmbedding,
        likelihood: Likelihood,
        generator: torch.Generator,
    ) -> None:
        blocks, members = architecture.convolutions, architecture.members
        *size, colours = embedding.shape
        channels = [colours, *(block.layers[-1].width for block in blocks)]
        stride = math.prod(layer.stride for layer in architecture.hidden)
        positions = 1 if architecture.pooled else math.prod(-(-side // stride) for side in size)
        super().__init__(architecture, embedding, channels[-1] * positions, likelihood, generator)

        bayesian = iter(_bayesian_flags(architecture))
        modules = [
            Block(*pair, bayesian, members, generator)
            for pair in zip(channels, blocks, strict=False)
        ]
        n_input = len(architecture.input_convolutions)
        self.stem = nn.ModuleList(modules[:n_input])
        self.blocks.extend(modules[n_input:])
        adaptions = [
            _reshaping(before, block, members, generator)
            if before != block.layers[-1].width or _stride(block) > 1
            else None
            for before, block in zip(channels[n_input:], blocks[n_input:], strict=False)
        ]
        self.adapters = nn.ModuleList(
            nn.ModuleList(NormedConv(conv) for conv in adaptions[depth:] if conv)
            for depth in range(len(adaptions) + 1)
        )

    def exits(self, features: Tensor, path: Architecture, sampling: Sampling | None) -> Tensor:
        rows, flags = len(features), _bayesian_flags(path)
        generators = (sampling.generator if sampling and flag else None for flag in flags)
        x, exits, passed = features.repeat(1, path.members, 1, 1), [], 0
        with mixed_precision(x.device, training=self.training):
            for i, (module, block) in enumerate(self.wired(path), start=1 - len(self.stem)):
                passed += len(block.layers)
                if sampling and len(x) == rows and (any(flags[:passed]) or path.dropout):
                    x = x.repeat(sampling.draws, 1, 1, 1)  # the batch axis is now [draw, row]
                x = module(x, block, generators)
                if sampling and path.dropout:
                    x = x * dropout_mask((*x.shape[:2], 1, 1), path.dropout, sampling.generator)
                if i >= 0:
                    exits.append(self._exit(x, i, rows))
        return torch.stack(torch.broadcast_tensors(*exits), dim=1).float()

    def wired(self, path: Architecture) -> list[tuple[Block, ConvBlock]]:
        """Each block's modules beside its shape on `path`."""
        modules = [module for module in (*self.stem, *self.blocks) if isinstance(module, Block)]
        return list(zip(modules, path.convolutions, strict=True))

    def adapter(self, depth: int) -> list[NormedConv]:
        """The adaption layers of one exit."""
        return [m for m in self.adapters[depth].children() if isinstance(m, NormedConv)]

    def hidden_modules(self) -> Sequence[nn.Module]:
        convs = (conv for module, _ in self.wired(self.architecture) for conv in module.convs)
        return [*convs, *self.head.layers[:-1]]

    def weights_kl(self, path: Architecture) -> Tensor:
        total, fan_in = super().weights_kl(path), None
        for unit, layer, is_bayesian in zip(
            self.hidden_modules(), path.hidden, _bayesian_flags(path), strict=False
        ):
            if is_bayesian and isinstance(unit.conv, VariationalConv2d):
                total = total + unit.conv.kl(fan_in, layer.width, layer.kernel)
            fan_in = layer.width
        return total

    def head_inputs(self, path: Architecture) -> int:
        last, widest = (a.convolutions[-1].layers[-1].width for a in (path, self.architecture))
        return super().head_inputs(path) // widest * last

    def _exit(self, x: Tensor, depth: int, rows: int) -> Tensor:
        """[draw * row, member * channel, h, w] -> [member, draw, row, width]"""
        for adaption in self.adapter(depth):
            x = functional.relu(adaption(x))
        flat = x.mean((2, 3)) if self.architecture.pooled else x.flatten(1)
        return flat.reshape(len(x) // rows, rows, self.architecture.members, -1).movedim(2, 0)


def _bayesian_flags(path: Architecture) -> list[bool]:
    """For each convolution on the main path. Projections and adaption layers are never Bayesian."""
    first = len(path.hidden) + 1 - path.bayesian_layers
    return [i >= first for i, layer in enumerate(path.hidden) if layer.kernel]


def _stride(block: ConvBlock) -> int:
    return math.prod(layer.stride for layer in block.layers)


def _reshaping(channels: int, block: ConvBlock, members: int, generator: torch.Generator) -> Conv:
    """A 1x1 convolution that changes the shape as `block` does."""
    width = block.layers[-1].width
    return Conv(channels, width, 1, stride=_stride(block), members=members, generator=generator)
