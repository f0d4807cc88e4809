"""What all networks share: an embedding, blocks with exits, a dense head and the noise.

A layer that is random has a method `frozen(draws, generator)`, which gives a deterministic layer
that holds so many samples of it. `Network.frozen` calls that on every layer.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self, final

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.architecture import Architecture
from dubito.config import PruningRule
from dubito.nn.depth import DepthPosterior, DepthUncertainty
from dubito.nn.inputs import Batch
from dubito.nn.layers import Linear, activation, dropout, dropout_mask
from dubito.nn.likelihoods import LOG_STD_RANGE, Likelihood
from dubito.nn.stated import StatedEffects
from dubito.nn.variational import VariationalLinear

OUTPUT_GAIN = 0.1  # small, so that an untrained network is unsure and stopping early is safe
_HIDDEN_GAIN = 1.2
_INITIAL_LOG_NOISE = -1.0


@dataclass(frozen=True)
class Sampling:
    """Asks a network for `draws` random passes. Without it, weights stand at their means."""

    generator: torch.Generator
    draws: int = 1
    # Regularisers for training. They are not part of the model.
    block_dropout: float = 0.0
    column_dropout: float = 0.0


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
            x = dropout(x, self.dropout, sampling.generator)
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

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.members, self.draws = weight.shape[:2]
        bias = bias.expand(-1, self.draws, -1, -1)
        self.weight = nn.Buffer(weight[:, None].contiguous())
        self.bias = nn.Buffer(bias[:, None].contiguous())
        self.wide_weight = nn.Buffer(weight[0].transpose(0, 1).flatten(1).contiguous())
        self.wide_bias = nn.Buffer(bias[0].transpose(0, 1).flatten(1).contiguous())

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
        *hidden, last = self
        for i, (dense, layer) in enumerate(zip(hidden, path.head, strict=True)):
            is_bayesian = i >= len(self) - path.bayesian_layers
            x = activation(layer.activation)(dense(x, layer.width, sampling, is_bayesian))
        outputs: Tensor = last(x, None, sampling, path.bayesian_layers > 0)
        return outputs

    def kl(self, fan_in: int | None, path: Architecture) -> Tensor:
        """KL(posterior || prior), summed over the layers that are Bayesian on `path`."""
        widths, total = [fan_in, *(layer.width for layer in path.head), None], torch.zeros(())
        for i, dense in enumerate(self):
            if i >= len(self) - path.bayesian_layers and isinstance(dense.layer, VariationalLinear):
                total = total + dense.layer.kl(widths[i], widths[i + 1])
        return total


class Network(nn.Module, ABC):
    """A `DepthUncertainty` over an embedding. With no blocks it is an ordinary network.

    It can also run any `path`: an architecture that is nowhere wider or more Bayesian than its
    own. Built at the widest of a search space, it is that space's shared-weight network.
    """

    batch_of: Callable[..., Batch]  # from the arrays of `Encoded.feeds`

    def __init__(
        self,
        architecture: Architecture,
        embedding: nn.Module,
        body: DepthUncertainty,
        likelihood: Likelihood,
        stated: StatedEffects | None = None,
    ) -> None:
        super().__init__()
        self.architecture, self.likelihood = architecture, likelihood
        self.embedding, self.body, self.stated = embedding, body, stated
        shape = (architecture.members, likelihood.n_scales)
        self.log_noise = nn.Parameter(torch.full(shape, _INITIAL_LOG_NOISE))

    @property
    def head(self) -> Head:
        assert isinstance(self.body.output_block, Head)
        return self.body.output_block

    @property
    def posterior(self) -> DepthPosterior:
        return self.body.posterior

    @property
    def export_key(self) -> Hashable | None:
        """Equal for networks that can share one `torch.onnx.export`. None if it needs none."""
        return None

    def forward(
        self, batch: Batch, sampling: Sampling | None = None, path: Architecture | None = None
    ) -> Tensor:
        """-> [member, depth, draw, row, output]"""
        return self._pass(batch, path or self.architecture, sampling)

    def on_own_rows(self, batch: Batch, sampling: Sampling) -> Tensor:
        """Each member of a `joint` table network on its equal part of the batch.

        -> [1, depth, draw, row, output]
        """
        outputs = self._pass(batch, self.architecture, sampling, self.architecture.members)
        return outputs.movedim(0, 2).flatten(2, 3)[None]

    def _pass(
        self, batch: Any, path: Architecture, sampling: Sampling | None, parts: int | None = None
    ) -> Tensor:
        embedded = self.embedding(self.stated.masked(batch) if self.stated else batch)
        embedded = embedded.unflatten(0, (parts, -1)) if parts else embedded
        outputs = self.outputs(embedded, path, sampling)
        return self.with_noise(self.stated(outputs, batch, parts or 1) if self.stated else outputs)

    @abstractmethod
    def outputs(self, embedded: Tensor, path: Architecture, sampling: Sampling | None) -> Tensor:
        """From the embedding's output to the head's."""

    def hidden_modules(self) -> Sequence[nn.Module]:
        """One for each of `architecture.hidden`."""
        return [*self.body.blocks, *list(self.head)[:-1]]

    def novelty_features(self) -> Sequence[nn.Module]:
        """Modules whose outputs [row, feature] join the last layer's input as novelty features."""
        return ()

    def weights_kl(self, path: Architecture) -> Tensor:
        """KL(posterior || prior) of one member's Bayesian weights, averaged over members."""
        return self.head.kl(None, path) / path.members

    def gate_norm(self) -> Tensor:
        """The L1 norm of one member's column gates."""
        return torch.zeros(())

    def prune(self, rule: PruningRule | int) -> None:
        """Drop the blocks past the depth that `rule` chooses, or that it is."""
        self.body = self.body.pruned(rule)
        self.architecture = self.architecture.pruned(len(self.body.blocks))

    @torch.no_grad()
    def frozen(self, draws: int, generator: torch.Generator) -> "Frozen":
        """A deterministic copy, under `draws` fixed samples of whatever is random in it."""
        network = copy.deepcopy(self).eval().requires_grad_(False)
        freeze_layers(network.embedding, draws, generator)
        return Frozen(network._freeze(draws, generator))

    def _freeze(self, draws: int, generator: torch.Generator) -> Self:
        for part in (self.head, self.body):
            freeze_layers(part, draws, generator)
        return self

    def with_noise(self, outputs: Tensor) -> Tensor:
        """The noise is a trained constant, plus any part that depends on the input.

        Without the constant, a slope in the log noise would claim near certainty far from the data.
        """
        if not (n_scales := self.likelihood.n_scales):
            return outputs
        n_locations = self.likelihood.n_outputs - n_scales
        log_std = self.log_noise[:, None, None, None]
        if self.architecture.noise == "input":
            varying = outputs.narrow(-1, n_locations, n_scales)
            log_std = log_std + functional.softplus(varying - log_std)  # log of the two stds' sum
        else:
            log_std = log_std * torch.ones_like(outputs.narrow(-1, 0, 1))
        return torch.cat([outputs.narrow(-1, 0, n_locations), log_std], dim=-1)


@final
class Frozen(nn.Module):
    """A plain module from stored inputs to a mixture's components, and features for novelty."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.eval()

    def forward(self, *stored: Tensor) -> tuple[Tensor, Tensor]:
        """-> [component, row, output] by member, depth and draw; and [row, feature]."""
        outputs, features = self.parts(*stored)
        return outputs, torch.cat(features, dim=1)

    def parts(self, *stored: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The same, with each layer's features apart."""
        network, likelihood = self.network, self.network.likelihood
        with recording([*network.novelty_features(), network.head[-1]]) as calls:
            outputs = network(network.batch_of(*stored))
        if n_scales := likelihood.n_scales:
            n_locations = likelihood.n_outputs - n_scales
            log_std = outputs.narrow(-1, n_locations, n_scales).clamp(*LOG_STD_RANGE)
            outputs = torch.cat([outputs.narrow(-1, 0, n_locations), log_std], dim=-1)
        *earlier, (hidden, _) = calls
        hidden = hidden.select(0, 0).select(0, -1).select(0, 0)  # first member, last exit
        components = outputs.reshape(-1, outputs.shape[3], likelihood.n_outputs)
        return components, [*(features for _, features in earlier), hidden]


def head_outputs(architecture: Architecture, likelihood: Likelihood) -> int:
    """How many of the likelihood's outputs depend on the input."""
    return likelihood.n_outputs - likelihood.n_scales * (architecture.noise == "constant")


@contextmanager
def recording(modules: Sequence[nn.Module]) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """The input and the output of each call of these modules, in the order of the calls."""
    calls: list[tuple[Tensor, Tensor]] = []
    with ExitStack() as hooks:
        for module in modules:
            hook = module.register_forward_hook(lambda _, x, y: calls.append((x[0], y)))
            hooks.enter_context(hook)
        yield calls


def freeze_layers(module: nn.Module, draws: int, generator: torch.Generator) -> None:
    """Put `layer.frozen(draws, generator)` in the place of every layer that has that method."""
    for name, child in module.named_children():
        if callable(frozen := getattr(child, "frozen", None)):
            setattr(module, name, frozen(draws, generator))
        else:
            freeze_layers(child, draws, generator)
