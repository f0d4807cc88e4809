"""What all networks share: an embedding, blocks with exits, a head and the noise."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import ClassVar, Self, final

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.architecture import Architecture
from dubito.config import PruningRule
from dubito.nn.depth import DepthPosterior, DepthUncertainty
from dubito.nn.head import Head, Sampling
from dubito.nn.inputs import Batch
from dubito.nn.likelihoods import LOG_STD_RANGE, Likelihood

_FIRST_LOG_NOISE = -1.0


class Network(nn.Module, ABC):
    """A `DepthUncertainty` over an embedding. With no blocks it is an ordinary network.

    It can also run any `path`: an architecture that is nowhere wider or more Bayesian than its
    own. Built at the widest of a search space, it is that space's shared-weight network.
    """

    is_convolutional: ClassVar[bool]
    signature = ""  # whatever its wiring depends on beside its class and its architecture

    def __init__(
        self,
        architecture: Architecture,
        embedding: nn.Module,
        body: DepthUncertainty,
        likelihood: Likelihood,
    ) -> None:
        super().__init__()
        self.architecture, self.likelihood = architecture, likelihood
        self.embedding, self.body = embedding, body
        shape = (architecture.members, likelihood.n_scales)
        self.log_noise = nn.Parameter(torch.full(shape, _FIRST_LOG_NOISE))

    @property
    def head(self) -> Head:
        assert isinstance(self.body.output_block, Head)
        return self.body.output_block

    @property
    def posterior(self) -> DepthPosterior:
        return self.body.posterior

    def forward(
        self, batch: Batch, sampling: Sampling | None = None, path: Architecture | None = None
    ) -> Tensor:
        """-> [member, depth, draw, row, output]"""
        path = path or self.architecture
        return self.with_noise(self.outputs(self.embedding(batch), path, sampling))

    def on_own_rows(self, batch: Batch, sampling: Sampling) -> Tensor:
        """Each member of a `joint` table network on its equal part of the batch.

        -> [1, depth, draw, row, output]
        """
        embedded = self.embedding(batch).unflatten(0, (self.architecture.members, -1))
        outputs = self.with_noise(self.outputs(embedded, self.architecture, sampling))
        return outputs.movedim(0, 2).flatten(2, 3)[None]

    @abstractmethod
    def outputs(self, embedded: Tensor, path: Architecture, sampling: Sampling | None) -> Tensor:
        """From the embedding's output to the head's."""

    @abstractmethod
    def batch_of(self, *stored: Tensor) -> Batch:
        """From the arrays of `Encoded.feeds`."""

    def hidden_modules(self) -> Sequence[nn.Module]:
        """One for each of `architecture.hidden`."""
        return [*self.body.blocks, *list(self.head)[:-1]]

    def novelty_features(self) -> Sequence[nn.Module]:
        """Modules whose outputs [row, feature] join the last layer's input as novelty features."""
        return ()

    def weights_kl(self, path: Architecture) -> Tensor:
        """KL(posterior || prior) of one member's Bayesian weights, averaged over members."""
        return sum(self.head.kl_terms(None, path), start=torch.zeros(())) / path.members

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
        return Frozen(copy.deepcopy(self).eval().requires_grad_(False)._freeze(draws, generator))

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
