"""The network for tables, in three families: a chain, a DUN, and the two joined."""

from typing import Self, final

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.architecture import Architecture, Layer
from dubito.data.encoded import EncodedTable
from dubito.nn.depth import DepthUncertainty
from dubito.nn.embedding import EmbeddedAffine, StudentEmbedding, TableEmbedding
from dubito.nn.inputs import TableTensors
from dubito.nn.layers import Linear, activation, dropout_mask
from dubito.nn.likelihoods import Likelihood
from dubito.nn.network import Head, Network, Sampling, head_outputs
from dubito.nn.stated import StatedEffects

_RAMP_GATE = 0.3  # ramps start turned down, so a column stays smooth unless its steps pay


@final
class TableNetwork(Network):
    """Activations are [member, row, width] from the input block on.

    It needs the training `rows` if they have a monotone column or an exposure.
    """

    batch_of = TableTensors

    def __init__(
        self,
        architecture: Architecture,
        embedding: nn.Module,
        likelihood: Likelihood,
        generator: torch.Generator,
        rows: EncodedTable | None = None,
    ) -> None:
        features, outputs = embedding.shape[2], head_outputs(architecture, likelihood)  # type: ignore[index]
        stated = None
        if rows is not None and not rows.layout.is_free.all():
            stated = StatedEffects(rows, architecture, likelihood, outputs, generator)
            outputs += stated.extra_outputs
        width, members = architecture.stream_width or int(features), architecture.members
        head = Head.build(architecture, width, outputs, generator)
        stem: nn.Module = _Unchanged()  # the MLP template of Wang et al. is all head
        blocks: list[nn.Module] = []
        if architecture.family == "depth":
            stem = _Affine(Linear(int(features), width, generator=generator))
            blocks += [_NormalisedBlock(layer, generator) for layer in architecture.blocks]
        elif architecture.family == "joint":
            assert isinstance(embedding, TableEmbedding)
            stem = GatedColumns(embedding, width, outputs, members, generator)
            blocks += [
                _SearchedBlock(i, width, layer.width, members, generator)
                for i, layer in enumerate(architecture.blocks)
            ]
        body = DepthUncertainty(stem, blocks, head, skips=architecture.skips)
        super().__init__(architecture, embedding, body, likelihood, stated)

    def outputs(self, embedded: Tensor, path: Architecture, sampling: Sampling | None) -> Tensor:
        exits = torch.stack(list(self.body.exits(embedded, path, sampling)), dim=1)
        outputs: Tensor = self.head(exits.unsqueeze(2), path, sampling)
        if isinstance(stem := self.body.input_block, GatedColumns | _LookedUpColumns):
            return outputs + stem.linear_path(embedded)[:, None, None]
        return outputs

    @property
    def columns(self) -> "GatedColumns":
        """The input block of the `joint` family."""
        assert isinstance(self.body.input_block, GatedColumns)
        return self.body.input_block

    def gate_norm(self) -> Tensor:
        if self.architecture.family != "joint":
            return super().gate_norm()
        return self.columns.gates.abs().sum(1).mean()

    def _freeze(self, draws: int, generator: torch.Generator) -> Self:
        if self.architecture.family == "joint":
            assert isinstance(self.embedding, TableEmbedding)
            self.embedding, self.body.input_block = self.columns.fused_with(self.embedding)
        elif isinstance(self.embedding, StudentEmbedding):
            first = self.head[0].layer
            assert isinstance(first, Linear)
            self.embedding = self.embedding.fused_with(first.weight[0], first.bias[0, 0])
            self.head[0] = _Fused()
        return super()._freeze(draws, generator)


@final
class GatedColumns(nn.Module):
    """An affine input block, and a linear path to the outputs for what a tiny table can support.

    A trained gate scales each column, so that a sparsity penalty can shut useless ones.
    """

    def __init__(
        self,
        embedding: TableEmbedding,
        width: int,
        outputs: int,
        members: int,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self.gates = nn.Parameter(torch.ones(members, embedding.n_groups))
        self.gates.data[:, embedding.plain_groups :] = _RAMP_GATE
        self.groups = nn.Buffer(embedding.groups, persistent=False)  # [feature] the gate of each
        gain = 0.6 * (embedding.width / embedding.n_groups) ** 0.5  # a group counts as one input
        self.linear = Linear(
            embedding.width, width, members=members, gain=gain, generator=generator
        )
        self.shortcut = Linear(
            embedding.plain_width, outputs, members=members, gain=0.0, generator=generator
        )

    def forward(self, features: Tensor, path: Architecture, sampling: Sampling | None) -> Tensor:
        """[row, feature] -> [member, row, width]"""
        if sampling and sampling.column_dropout:
            shape = (len(features), self.gates.shape[1])
            kept = dropout_mask(shape, sampling.column_dropout, sampling.generator)
            features = features * kept.index_select(1, self.groups)
        return self._apply_gated(self.linear, features)

    def linear_path(self, features: Tensor) -> Tensor:
        """[row, feature] -> [member, row, output]. It does not see the ramps."""
        return self._apply_gated(self.shortcut, features[..., : self.shortcut.weight.shape[1]])

    def fused_with(self, embedding: TableEmbedding) -> tuple[EmbeddedAffine, "_LookedUpColumns"]:
        """The same function: one product of the table with both maps, and what takes it apart."""
        maps = (self.linear, self.shortcut)
        weights = (self._gated(linear).transpose(0, 1).flatten(1) for linear in maps)
        padded = [functional.pad(w, (0, 0, 0, embedding.width - len(w))) for w in weights]
        bias = torch.cat([linear.bias.flatten() for linear in maps])
        parts = _LookedUpColumns(len(self.gates), *(linear.bias.numel() for linear in maps))
        return EmbeddedAffine(embedding, torch.cat(padded, dim=1), bias), parts

    def _gated(self, linear: Linear) -> Tensor:
        groups = self.groups[: linear.weight.shape[1]]
        return linear.weight * self.gates.index_select(1, groups)[..., None]

    def _apply_gated(self, linear: Linear, features: Tensor) -> Tensor:
        shared = features.expand(len(linear.bias), -1, -1)
        return torch.baddbmm(linear.bias, shared, self._gated(linear))


@final
class _LookedUpColumns(nn.Module):
    """`GatedColumns` after its products have been taken: they lie side by side in the input."""

    def __init__(self, members: int, stream: int, outputs: int) -> None:
        super().__init__()
        self.members, self.stream, self.outputs = members, stream, outputs

    def forward(self, products: Tensor, *_: object) -> Tensor:
        return self._by_member(products.narrow(1, 0, self.stream))

    def linear_path(self, products: Tensor) -> Tensor:
        return self._by_member(products.narrow(1, self.stream, self.outputs))

    def _by_member(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], self.members, -1).permute(1, 0, 2)


@final
class _Unchanged(nn.Module):
    def forward(self, features: Tensor, *_: object) -> Tensor:
        return features if features.ndim == 3 else features.unsqueeze(0)  # terms have members


@final
class _Fused(nn.Module):
    """The place of a layer that has become part of the embedding."""

    def forward(self, x: Tensor, *_: object) -> Tensor:
        return x


@final
class _Affine(nn.Module):
    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, features: Tensor, *_: object) -> Tensor:
        return self.linear.forward(features.unsqueeze(0))


@final
class _NormalisedBlock(nn.Module):
    """BN(activation(W a + b)): the dense block of Antorán et al."""

    def __init__(self, layer: Layer, generator: torch.Generator) -> None:
        super().__init__()
        self.up = Linear(layer.width, layer.width, generator=generator)
        self.activation = activation(layer.activation)
        self.norm = nn.BatchNorm1d(layer.width)

    def forward(self, stream: Tensor, *_: object) -> Tensor:
        return self.norm.forward(self.activation(self.up(stream)).squeeze(0)).unsqueeze(0)


@final
class _SearchedBlock(nn.Module):
    """V activation(W a + b) + c, whose inner width and activation a search chooses."""

    def __init__(
        self, index: int, stream: int, width: int, members: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.index = index
        self.up = Linear(stream, width, members=members, gain=1.2, generator=generator)
        self.down = Linear(width, stream, members=members, gain=0.5, generator=generator)

    def forward(self, stream: Tensor, path: Architecture, sampling: Sampling | None) -> Tensor:
        layer = path.layers[self.index]
        hidden = activation(layer.activation)(self.up(stream, width=layer.width))
        if sampling and sampling.block_dropout:
            # One mask serves all members: drawing it costs as much as a member's block.
            shape = hidden.shape[1:]
            hidden = hidden * dropout_mask(shape, sampling.block_dropout, sampling.generator)
        return self.down.forward(hidden)
