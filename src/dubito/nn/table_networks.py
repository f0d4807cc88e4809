"""The three families of network for tables."""

import math
from abc import ABC
from typing import final

import torch
from torch import Tensor, nn

from dubito.architecture import Architecture, Layer
from dubito.nn.embedding import TableEmbedding
from dubito.nn.likelihoods import Likelihood
from dubito.nn.linear import Linear
from dubito.nn.networks import Network
from dubito.nn.stack import Sampling, activation, dropout_mask

_RAMP_GATE = 0.3  # ramps start quiet, so a column stays smooth unless its steps pay


class TableNetwork(Network, ABC):
    """A network over a `TableEmbedding`."""

    embedding: TableEmbedding

    def __init__(
        self,
        architecture: Architecture,
        embedding: TableEmbedding,
        likelihood: Likelihood,
        generator: torch.Generator,
    ) -> None:
        head_inputs = architecture.stream_width or embedding.width
        super().__init__(architecture, embedding, head_inputs, likelihood, generator)


@final
class ChainNetwork(TableNetwork):
    """The MLP template of Wang et al.: all head and no trunk."""

    def exits(self, features: Tensor, path: Architecture, sampling: Sampling | None) -> Tensor:
        return features.expand(path.members, 1, 1, -1, -1)


@final
class NormalisedBlock(nn.Module):
    """BN(activation(W a + b)): the dense block of Antorán et al."""

    def __init__(self, layer: Layer, generator: torch.Generator) -> None:
        super().__init__()
        self.up = Linear(layer.width, layer.width, generator=generator)
        self.activation = activation(layer.activation)
        self.norm = nn.BatchNorm1d(layer.width)

    def forward(self, stream: Tensor) -> Tensor:
        """[row, width] -> [row, width]"""
        return self.norm.forward(self.activation(self.up(stream)))

    def folded_norm(self) -> tuple[Tensor, Tensor]:
        """The scale and shift that the batch norm amounts to after training."""
        mean, variance = self.norm.running_mean, self.norm.running_var
        assert mean is not None
        assert variance is not None
        scale = self.norm.weight / torch.sqrt(variance + self.norm.eps)
        return scale, self.norm.bias - scale * mean


@final
class DepthNetwork(TableNetwork):
    """A dense Depth Uncertainty Network."""

    def __init__(
        self,
        architecture: Architecture,
        embedding: TableEmbedding,
        likelihood: Likelihood,
        generator: torch.Generator,
    ) -> None:
        super().__init__(architecture, embedding, likelihood, generator)
        assert architecture.stream_width
        self.stem = Linear(embedding.width, architecture.stream_width, generator=generator)
        self.blocks.extend(NormalisedBlock(layer, generator) for layer in architecture.layers)

    def exits(self, features: Tensor, path: Architecture, sampling: Sampling | None) -> Tensor:
        stream = [self.stem(features)]
        for block in self.blocks:
            update = block(stream[-1])
            stream.append(stream[-1] + update if path.skips else update)
        return torch.stack(stream)[None, :, None]


@final
class SearchedBlock(nn.Module):
    """V activation(W a + b) + c, whose inner width and activation a search chooses."""

    def __init__(self, stream: int, width: int, members: int, generator: torch.Generator) -> None:
        super().__init__()
        self.up = Linear(stream, width, members=members, gain=1.2, generator=generator)
        self.down = Linear(width, stream, members=members, gain=0.5, generator=generator)

    def forward(self, stream: Tensor, layer: Layer, mask: Tensor | None) -> Tensor:
        """[member, row, stream] -> [member, row, stream]"""
        hidden = activation(layer.activation)(self.up(stream, width=layer.width))
        return self.down.forward(hidden if mask is None else hidden * mask)


@final
class JointNetwork(TableNetwork):
    """The network of `auto`: searched residual blocks under a Bayesian head.

    A trained gate scales each column, so that a sparsity penalty can shut useless ones. A linear
    shortcut from the columns to the outputs carries what a tiny table can support.
    """

    relevance: Tensor  # [member, group] a fixed factor on each gate

    def __init__(
        self,
        architecture: Architecture,
        embedding: TableEmbedding,
        likelihood: Likelihood,
        generator: torch.Generator,
    ) -> None:
        super().__init__(architecture, embedding, likelihood, generator)
        members, width = architecture.members, architecture.stream_width
        assert width
        self.gates = nn.Parameter(torch.ones(members, embedding.n_groups))
        self.gates.data[:, embedding.plain_groups :] = _RAMP_GATE
        self.register_buffer("relevance", torch.ones_like(self.gates))
        gain = 0.6 * (embedding.width / embedding.n_groups) ** 0.5  # a group counts as one input
        self.stem = Linear(embedding.width, width, members=members, gain=gain, generator=generator)
        self.shortcut = Linear(
            embedding.plain_width, self.n_computed, members=members, gain=0.0, generator=generator
        )
        self.blocks.extend(
            SearchedBlock(width, layer.width, members, generator) for layer in architecture.layers
        )

    def gated(self, linear: Linear) -> Tensor:
        """The weights of the stem or the shortcut, each row times its column's gate."""
        groups = self.embedding.groups[: linear.weight.shape[1]]
        return linear.weight * (self.gates * self.relevance).index_select(1, groups)[..., None]

    def exits(self, features: Tensor, path: Architecture, sampling: Sampling | None) -> Tensor:
        if sampling and sampling.column_dropout:
            shape = (len(features), self.embedding.n_groups)
            kept = dropout_mask(shape, sampling.column_dropout, sampling.generator)
            features = features * kept.index_select(1, self.embedding.groups)
        stream = [self._from_columns(self.stem, features)]
        for block, layer in zip(self.blocks, path.layers, strict=True):
            mask = None
            if sampling and sampling.block_dropout:
                # One mask serves all members: drawing it costs as much as a member's block.
                shape = (len(features), layer.width)
                mask = dropout_mask(shape, sampling.block_dropout, sampling.generator)
            stream.append(stream[-1] + block(stream[-1], layer, mask))
        return torch.stack(stream, dim=1)[:, :, None]

    def add_shortcut(self, outputs: Tensor, features: Tensor) -> Tensor:
        plain = features[:, : self.embedding.plain_width]
        return outputs + self._from_columns(self.shortcut, plain)[:, None, None]

    def set_noise(self, member: int, std: float) -> None:
        """Start one member's regression noise at `std`, in two equal parts if one varies."""
        parts = 2 if self.architecture.noise == "input" else 1
        self.log_noise.data[member] = math.log(std / parts)
        self.shortcut.bias.data[member, 0, 1:] = math.log(std / parts)

    def gate_mass(self) -> Tensor:
        return self.gates.abs().sum(1).mean()

    def _from_columns(self, linear: Linear, features: Tensor) -> Tensor:
        shared = features.expand(len(linear.bias), -1, -1)
        return torch.baddbmm(linear.bias, shared, self.gated(linear))


def build_table_network(
    architecture: Architecture,
    embedding: TableEmbedding,
    likelihood: Likelihood,
    generator: torch.Generator,
) -> Network:
    """A freshly initialised network of the architecture's family."""
    families: dict[str, type[TableNetwork]] = {
        "chain": ChainNetwork,
        "depth": DepthNetwork,
        "joint": JointNetwork,
    }
    return families[architecture.family](architecture, embedding, likelihood, generator)
