"""Dense layers in a row, of which the last few may be Bayesian."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import final

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.architecture import Layer
from dubito.nn.linear import Linear
from dubito.nn.variational import VariationalLinear

_HIDDEN_GAIN = 1.2
_OUTPUT_GAIN = 0.1  # an untrained network says little, so stopping early is safe


@dataclass(frozen=True)
class Sampling:
    """Asks a network for `draws` random passes. Without it, weights stand at their means."""

    generator: torch.Generator
    draws: int = 1
    # Regularisers for training. They are not part of the model.
    block_dropout: float = 0.0
    column_dropout: float = 0.0


def activation(name: str) -> Callable[[Tensor], Tensor]:
    """The function behind one of `architecture.ACTIVATIONS`."""
    function: Callable[[Tensor], Tensor] = getattr(functional, name)
    return function


def dropout_mask(shape: Sequence[int], rate: float, generator: torch.Generator) -> Tensor:
    """Zero with probability `rate`, and of mean 1."""
    return (torch.rand(tuple(shape), generator=generator) >= rate) / (1 - rate)


@final
class Dense(nn.Module):
    """One layer of a stack. Built as variational, it can also run as a fixed layer."""

    def __init__(self, layer: Linear | VariationalLinear) -> None:
        super().__init__()
        self.layer = layer

    @property
    def mean(self) -> Linear:
        return self.layer.mean if isinstance(self.layer, VariationalLinear) else self.layer

    def forward(self, x: Tensor, width: int | None, sampling: Sampling | None) -> Tensor:
        """[..., draw or 1, row, in] -> [..., draw or 1, row, width]"""
        if sampling and isinstance(self.layer, VariationalLinear):
            return self.layer.sample_outputs(_per_draw(x, sampling), width, sampling.generator)
        return self.mean.forward(x, width=width)


@final
class Stack(nn.Module):
    """Hidden layers and an output layer. The layers before the first random one run once."""

    def __init__(
        self,
        in_features: int,
        hidden: Sequence[Layer],
        out_features: int,
        *,
        bayesian_layers: int,
        dropout: float = 0.0,
        members: int,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        widths = [in_features, *(layer.width for layer in hidden), out_features]
        self.dropout = dropout
        self.layers: list[Dense] = []
        for i, shape in enumerate(pairwise(widths)):
            kind = VariationalLinear if i > len(hidden) - bayesian_layers else Linear
            gain = _HIDDEN_GAIN if i < len(hidden) else _OUTPUT_GAIN
            self.layers.append(Dense(kind(*shape, members=members, gain=gain, generator=generator)))
            self.add_module(str(i), self.layers[-1])

    def forward(
        self, x: Tensor, hidden: Sequence[Layer], bayesian_layers: int, sampling: Sampling | None
    ) -> Tensor:
        """[member, ..., 1, row, in] -> [member, ..., draw, row, out], along one path."""
        first_bayesian = len(self.layers) - bayesian_layers
        for i, (dense, layer) in enumerate(zip(self.layers[:-1], hidden, strict=True)):
            x = dense(x, layer.width, sampling if i >= first_bayesian else None)
            x = activation(layer.activation)(x)
            if self.dropout and sampling:
                x = _per_draw(x, sampling)
                x = x * dropout_mask(x.shape, self.dropout, sampling.generator)
        outputs: Tensor = self.layers[-1](x, None, sampling if bayesian_layers else None)
        return outputs

    def kl(self, fan_in: int, hidden: Sequence[Layer], bayesian_layers: int) -> Tensor:
        """KL(posterior || prior) of the Bayesian weights on one path."""
        corners = pairwise([fan_in, *(layer.width for layer in hidden), None])
        on_path = list(zip(self.layers, corners, strict=True))[
            max(0, len(self.layers) - bayesian_layers) :
        ]
        terms = (d.layer.kl(*c) for d, c in on_path if isinstance(d.layer, VariationalLinear))
        return sum(terms, start=torch.zeros(()))


def _per_draw(x: Tensor, sampling: Sampling) -> Tensor:
    return x.expand(*x.shape[:-3], sampling.draws, -1, -1)
