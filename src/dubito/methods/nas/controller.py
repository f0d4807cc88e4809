"""The controller network (appendix B), and the ways to explore around its choices (appendix C)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol, final

import torch
from torch import Tensor, nn

from dubito.nn.linear import Linear

_WIDTHS = (256, 512, 512, 512, 512)  # the trainable z, then four ReLU layers


@final
class Controller(nn.Module):
    """Turns a trainable vector into a distribution over the options of each decision."""

    exists: Tensor  # [decision, option]; decisions with fewer options are padded

    def __init__(self, option_counts: Sequence[int], generator: torch.Generator) -> None:
        super().__init__()
        counts = torch.tensor(option_counts)
        self.register_buffer("exists", torch.arange(max(option_counts)) < counts[:, None])
        self.z = nn.Parameter(torch.randn(1, _WIDTHS[0], generator=generator))
        self.body = nn.Sequential()
        for shape in pairwise(_WIDTHS):
            self.body.extend([Linear(*shape, generator=generator), nn.ReLU()])
        self.heads = Linear(_WIDTHS[-1], self.exists.numel(), gain=0.0, generator=generator)

    def forward(self) -> Tensor:
        """Probabilities: [decision, option]."""
        logits: Tensor = self.heads(self.body(self.z)).view(self.exists.shape)
        return logits.masked_fill(~self.exists, -torch.inf).softmax(1)

    @property
    def uniform(self) -> Tensor:
        """[decision, option]"""
        return self.exists / self.exists.sum(1, keepdim=True)


class Exploration(Protocol):
    """Draws paths around the controller's `probs`. `left` falls from 1 to 0 after the warm-up."""

    def sample(
        self, probs: Tensor, uniform: Tensor, left: float, n: int, generator: torch.Generator
    ) -> Tensor:
        """Choices: [path, decision]."""

    def score(self, probs: Tensor, uniform: Tensor, left: float, choices: Tensor) -> Tensor:
        """[path] whose gradient, times each path's loss, estimates that of the expected loss."""


@final
@dataclass(frozen=True)
class UniformMixture:
    """Sample from (1 - e) p + e uniform. The gradient is of that same distribution."""

    first: float = 0.7  # e after the warm-up
    last: float = 0.05

    def sample(
        self, probs: Tensor, uniform: Tensor, left: float, n: int, generator: torch.Generator
    ) -> Tensor:
        return self._mixed(probs, uniform, left).multinomial(n, True, generator=generator).T

    def score(self, probs: Tensor, uniform: Tensor, left: float, choices: Tensor) -> Tensor:
        return self._mixed(probs, uniform, left).gather(1, choices.T).log().sum(0)

    def _mixed(self, probs: Tensor, uniform: Tensor, left: float) -> Tensor:
        return probs.lerp(uniform, self.last + (self.first - self.last) * left)


@final
@dataclass(frozen=True)
class HalfNormalNoise:
    """Equation 5: the argmax of p plus half-normal noise, scaled by the epochs left."""

    epochs: float  # after the warm-up
    slope: float = 0.1

    def sample(
        self, probs: Tensor, uniform: Tensor, left: float, n: int, generator: torch.Generator
    ) -> Tensor:
        noise = torch.randn(*probs.shape, n, generator=generator).abs() * (uniform > 0)[..., None]
        return (probs[..., None] + self.slope * self.epochs * left * noise).argmax(1).T

    def score(self, probs: Tensor, uniform: Tensor, left: float, choices: Tensor) -> Tensor:
        # The noise makes sampling near uniform, so each log-probability is weighted by p.
        return probs.gather(1, choices.T).sum(0)
