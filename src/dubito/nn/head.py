"""The dense layers that turn an exit into outputs. The last few may be Bayesian."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import final

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.architecture import Architecture
from dubito.nn.linear import Linear
from dubito.nn.variational import VariationalLinear

_HIDDEN_GAIN = 1.2
OUTPUT_GAIN = 0.1
"""An untrained network says little, so stopping early is safe."""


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
    """Dropout, then an affine map. Built as variational, it can also run as a fixed layer."""

    def __init__(self, layer: Linear | VariationalLinear, dropout: float = 0.0) -> None:
        super().__init__()
        self.layer, self.dropout = layer, dropout

    @property
    def mean(self) -> Linear:
        return self.layer.mean if isinstance(self.layer, VariationalLinear) else self.layer

    def forward(
        self, x: Tensor, width: int | None, sampling: Sampling | None, is_bayesian: bool
    ) -> Tensor:
        """[member or 1, depth, draw or 1, row, in] -> [member, depth, draw or 1, row, width]"""
        is_random = is_bayesian or self.dropout
        draws = sampling.draws if sampling and is_random else -1
        x = x.expand(len(self.mean.weight), -1, draws, -1, -1)
        if sampling and self.dropout:
            x = x * dropout_mask(x.shape, self.dropout, sampling.generator)
        if sampling and is_bayesian and isinstance(self.layer, VariationalLinear):
            return self.layer.sample_outputs(x, width, sampling.generator)
        return self.mean.forward(x, width=width)

    def frozen(self, draws: int, generator: torch.Generator) -> "FrozenDense":
        """A dropout mask becomes part of the weights."""
        weight, bias = self.mean.weight[:, None], self.mean.bias[:, None]
        if isinstance(self.layer, VariationalLinear):
            weight, bias = self.layer.sample_weights(draws, generator=generator)
        if self.dropout:
            shape = (len(weight), draws, weight.shape[2], 1)
            weight = weight * dropout_mask(shape, self.dropout, generator)
        return FrozenDense(weight, bias)


@final
class Particles(nn.Module):
    """A `Dense` whose draws are trained as they are, and not sampled from a posterior."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)  # [draw, in, out]
        self.bias = nn.Parameter(bias)  # [draw, 1, out]

    @classmethod
    def like(cls, layer: Linear, draws: int) -> "Particles":
        """Each starts as a copy of `layer`."""
        return cls(*(part.detach().repeat(draws, 1, 1) for part in (layer.weight, layer.bias)))

    def forward(self, x: Tensor, *_: object) -> Tensor:
        """[1, 1, draw or 1, row, in] -> [1, 1, draw, row, out]"""
        inputs = x[0, 0].expand(len(self.weight), -1, -1)
        return torch.baddbmm(self.bias, inputs, self.weight)[None, None]

    def frozen(self, draws: int, generator: torch.Generator) -> "FrozenDense":
        return FrozenDense(self.weight[None], self.bias[None])


@final
class FrozenDense(nn.Module):
    """Fixed draws of a `Dense`: weights [member, draw, in, out], biases [member, draw, 1, out]."""

    weight: Tensor
    bias: Tensor
    wide_weight: Tensor
    wide_bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.members, self.draws = weight.shape[:2]
        for name, part in (("weight", weight), ("bias", bias.expand(-1, self.draws, -1, -1))):
            self.register_buffer(name, part[:, None].contiguous())
            self.register_buffer(f"wide_{name}", part[0].transpose(0, 1).flatten(1).contiguous())

    def forward(self, x: Tensor, *_: object) -> Tensor:
        """The draw axis stays 1 until a layer has several, so all before that layer runs once."""
        if self.members > 1 or (self.draws > 1 and x.shape[2] > 1):
            return x @ self.weight + self.bias
        # One matrix serves all the draws, and ONNX Runtime lays it out once, not at every call.
        wide = x @ self.wide_weight + self.wide_bias
        if self.draws == 1:
            return wide
        return wide.reshape(1, x.shape[1], x.shape[3], self.draws, -1).permute(0, 1, 3, 2, 4)


@final
class Head(nn.ModuleList):
    """Hidden layers and an output layer, which all the exits share."""

    @classmethod
    def build(
        cls, architecture: Architecture, inputs: int, outputs: int, generator: torch.Generator
    ) -> "Head":
        hidden, head = architecture.head, cls()
        for i, shape in enumerate(pairwise([inputs, *(layer.width for layer in hidden), outputs])):
            kind = VariationalLinear if i > len(hidden) - architecture.bayesian_layers else Linear
            gain = _HIDDEN_GAIN if i < len(hidden) else OUTPUT_GAIN
            layer = kind(*shape, members=architecture.members, gain=gain, generator=generator)
            head.append(Dense(layer, architecture.dropout if i else 0.0))
        return head

    @property
    def output_layer(self) -> Linear:
        """The means of the last layer's weights."""
        last = self[-1]
        assert isinstance(last, Dense)
        return last.mean

    def forward(self, x: Tensor, path: Architecture, sampling: Sampling | None) -> Tensor:
        """[member, depth, draw or 1, row, in] -> [member, depth, draw, row, out]"""
        *hidden, last = zip(self, self._bayesian_flags(path), strict=True)
        for (dense, is_bayesian), layer in zip(hidden, path.head, strict=True):
            x = activation(layer.activation)(dense(x, layer.width, sampling, is_bayesian))
        outputs: Tensor = last[0](x, None, sampling, last[1])
        return outputs

    def kl_terms(self, fan_in: int | None, path: Architecture) -> Iterator[Tensor]:
        """KL(posterior || prior) of each layer that is Bayesian on `path`."""
        corners = pairwise([fan_in, *(layer.width for layer in path.head), None])
        for dense, corner, is_bayesian in zip(
            self, corners, self._bayesian_flags(path), strict=True
        ):
            if is_bayesian and isinstance(dense.layer, VariationalLinear):
                yield dense.layer.kl(*corner)

    def _bayesian_flags(self, path: Architecture) -> list[bool]:
        return [i >= len(self) - path.bayesian_layers for i in range(len(self))]
