"""What all networks share: exits, a head, a posterior over depth, and the noise."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.architecture import Architecture
from dubito.config import DepthPrior
from dubito.nn.depth import DepthPosterior
from dubito.nn.inputs import Batch
from dubito.nn.likelihoods import Likelihood
from dubito.nn.stack import Sampling, Stack

_FIRST_LOG_NOISE = -1.0


class Network(nn.Module, ABC):
    """An embedding, a trunk with one exit per depth, and a head that the exits share.

    It can also run any `path`: an architecture that is nowhere wider or more Bayesian than its
    own. Built at the widest of a search space, it is that space's shared-weight network.
    """

    def __init__(
        self,
        architecture: Architecture,
        embedding: nn.Module,
        head_inputs: int,
        likelihood: Likelihood,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.embedding = embedding
        self.likelihood = likelihood
        self.blocks = nn.ModuleList()
        n_noise = likelihood.n_noise_outputs
        self.n_computed = likelihood.n_outputs - n_noise * (architecture.noise == "constant")
        self.log_noise = nn.Parameter(torch.full((architecture.members, n_noise), _FIRST_LOG_NOISE))
        self.head = Stack(
            head_inputs,
            architecture.head,
            self.n_computed,
            bayesian_layers=architecture.bayesian_layers,
            dropout=architecture.dropout,
            members=architecture.members,
            generator=generator,
        )
        self.posterior = DepthPosterior(architecture.depth)

    def forward(
        self,
        batch: Batch,
        sampling: Sampling | None = None,
        path: Architecture | None = None,
    ) -> Tensor:
        """-> [member, depth, draw, row, output]"""
        path = path or self.architecture
        features = self.embedding(batch)
        exits = self.exits(features, path, sampling)
        outputs: Tensor = self.head(exits, path.head, path.bayesian_layers, sampling)
        return self._with_noise(self.add_shortcut(outputs, features))

    @abstractmethod
    def exits(self, features: Tensor, path: Architecture, sampling: Sampling | None) -> Tensor:
        """The embedding's output -> [member, depth, draw or 1, row, width]"""

    def add_shortcut(self, outputs: Tensor, features: Tensor) -> Tensor:
        """Add whatever bypasses the trunk and the head."""
        return outputs

    def weights_kl(self, path: Architecture) -> Tensor:
        """KL(posterior || prior) of one member's Bayesian weights, averaged over members."""
        return self.head.kl(self.head_inputs(path), path.head, path.bayesian_layers) / path.members

    def head_inputs(self, path: Architecture) -> int:
        """The width of an exit on `path`."""
        return self.head.layers[0].mean.weight.shape[1]

    def hidden_modules(self) -> Sequence[nn.Module]:
        """One for each of `architecture.hidden`."""
        return [*self.blocks, *self.head.layers[:-1]]

    def gate_mass(self) -> Tensor:
        """The L1 norm of one member's column gates."""
        return torch.zeros(())

    def set_depth_prior(self, prior: DepthPrior) -> None:
        self.posterior = DepthPosterior(len(self.blocks), prior=prior)

    def prune(self, depth: int) -> None:
        """Drop the blocks past `depth`, which takes their share of the posterior."""
        self.architecture = self.architecture.pruned(depth)
        self.blocks = nn.ModuleList(list(self.blocks)[:depth])
        self.posterior = self.posterior.truncated(depth)

    def _with_noise(self, outputs: Tensor) -> Tensor:
        """The noise is a trained constant, plus any part that depends on the input.

        Without the constant, a slope in the log noise would claim near certainty far from the data.
        """
        if not self.log_noise.numel():
            return outputs
        means, varying = outputs.tensor_split(
            [self.likelihood.n_outputs - self.log_noise.shape[1]], -1
        )
        log_std = self.log_noise[:, None, None, None].expand(*means.shape[:-1], -1)
        if self.architecture.noise == "input":
            log_std = log_std + functional.softplus(varying - log_std)  # log of the two stds' sum
        return torch.cat([means, log_std], dim=-1)
