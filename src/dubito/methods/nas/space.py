"""The paper's search space (table 1), and the controller that chooses in it (appendices B, C)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, cycle, islice, pairwise
from typing import Any, Protocol, Self, final

import torch
from torch import Tensor, nn

from dubito.architecture import Architecture, Layer
from dubito.fit.budget import Budget
from dubito.fit.problem import Problem, scaled_width
from dubito.nn.layers import Linear

_WIDTHS = (256, 512, 512, 512, 512)  # the controller's trainable z, then four ReLU layers

Choices = Sequence[int]
"""For each decision of a space, the number of the option taken."""


@dataclass(frozen=True)
class Space:
    """The options of each decision.

    Those are a width, an activation and, on images, a kernel size for each hidden layer of `base`
    in turn, then the number of Bayesian layers.
    """

    base: Architecture
    options: Sequence[Sequence[Any]]
    cost: Callable[[Architecture], int] = lambda path: 1  # multiply-adds at prediction
    allows: Callable[[Architecture], bool] | None = None  # other paths are never run
    start: Choices = ()  # that the controller favours at first, for the first so many decisions

    @classmethod
    def of(cls, problem: Problem, budget: Budget) -> Self:
        recipe, options = problem.recipe, list[Sequence[Any]]()
        base = replace(problem.base, noise=recipe.noise)
        # A kernel's middle is trained by every path, so a short search would favour 1x1, even
        # where a stride makes that skip most pixels.
        may_skip_pixels = recipe.is_published or problem.options.config.kernels is not None
        for i, layer in enumerate(base.hidden):
            is_fixed = i < problem.fixed_layers
            options.append((1.0,) if is_fixed or i in _at_exits(base) else recipe.widths)
            options.append(recipe.activations[:1] if is_fixed else recipe.activations)
            if recipe.kernels:
                sides = [k for k in recipe.kernels if may_skip_pixels or k >= layer.stride]
                options.append(sides if layer.kernel else (None,))
        most = recipe.most_cost * problem.cost(problem.template)

        def allows(path: Architecture) -> bool:
            return problem.cost(path) <= most and budget.allows(path)

        is_bounded = most < math.inf or budget.costs
        # Trained alone, a path drawn at random is seldom as good as the template.
        usual = cycle([1.0, recipe.activations[0], *[3] * bool(recipe.kernels)])
        pairs = () if recipe.is_published else zip(options, usual, strict=False)
        start = [each.index(option) if option in each else 0 for each, option in pairs]
        options.append(problem.tails)
        return cls(base, options, problem.cost, allows if is_bounded else None, start)

    @property
    def option_counts(self) -> list[int]:
        """For each decision."""
        return [len(options) for options in self.options]

    @property
    def widest(self) -> Architecture:
        """The architecture that holds the weights of all the others."""
        return self.architecture([options.index(max(options)) for options in self.options])

    @property
    def cheapest(self) -> Choices:
        """The fewest channels, the smallest kernels and the fewest Bayesian layers."""
        return [options.index(min(options)) for options in self.options]

    def architecture(self, choices: Choices) -> Architecture:
        """The architecture with these options."""
        values = (options[i] for options, i in zip(self.options, choices, strict=True))
        hidden = []
        for layer in self.base.hidden:
            decisions = (len(choices) - 1) // len(self.base.hidden)
            factor, activation, *kernel = islice(values, decisions)
            width = scaled_width(layer, factor)
            hidden.append(Layer(width, activation, kernel[0] if kernel else None, layer.stride))
        return replace(self.base.with_hidden(hidden), bayesian_layers=next(values))


def _at_exits(shape: Architecture) -> list[int]:
    """Where several exits feed one head, the convolutions that end at one keep their width."""
    ends = [passed - 1 for passed in accumulate(len(block.layers) for block in shape.convolutions)]
    return ends[-len(shape.exit_convolutions) - 1 :] if shape.exit_convolutions else []


@final
class Controller(nn.Module):
    """Turns a trainable vector into a distribution over the options of each decision."""

    def __init__(
        self, option_counts: Sequence[int], generator: torch.Generator, start: Choices = ()
    ) -> None:
        super().__init__()
        counts = torch.tensor(option_counts)
        # [decision, option], since decisions with fewer options are padded
        self.exists = nn.Buffer(torch.arange(max(option_counts)) < counts[:, None])
        self.z = nn.Parameter(torch.randn(1, _WIDTHS[0], generator=generator))
        self.body = nn.Sequential()
        for shape in pairwise(_WIDTHS):
            self.body.extend([Linear(*shape, generator=generator), nn.ReLU()])
        self.heads = Linear(_WIDTHS[-1], self.exists.numel(), gain=0.0, generator=generator)
        for decision, option in enumerate(start):  # a little likelier than all the others together
            logits = self.heads.bias.data.view(self.exists.shape)
            logits[decision, option] = math.log(option_counts[decision])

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
    """Sample from (1 - e) p + e uniform. The gradient is of that same distribution.

    The default, since the published noise swamps p until the last tenth of the search.
    """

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
