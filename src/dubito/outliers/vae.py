"""Outliers from a VAE whose code is widened (Wang et al., 2022, section 3.3)."""

from abc import ABC, abstractmethod
from typing import final

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.nn.inputs import Batch, Source
from dubito.nn.jobs import Batches, Job, descend


class VAE(nn.Module, ABC):
    """A variational autoencoder with a Gaussian code [row, latent]."""

    @abstractmethod
    def encoder_outputs(self, rows: Batch) -> Tensor:
        """[row, 2 * latent]"""

    @abstractmethod
    def misfit(self, code: Tensor, rows: Batch) -> Tensor:
        """-log p(rows | code), summed over rows, up to a constant."""

    @abstractmethod
    def decode(self, code: Tensor, like: Batch) -> Batch:
        """Valid inputs, one for each row of `like`."""

    def encode(self, rows: Batch) -> tuple[Tensor, Tensor]:
        """Mean and standard deviation of the code."""
        mean, raw_std = self.encoder_outputs(rows).chunk(2, dim=1)
        return mean, functional.softplus(raw_std) + 1e-4

    def negative_elbo(self, rows: Batch, generator: torch.Generator) -> Tensor:
        """Per row."""
        mean, std = self.encode(rows)
        code = mean + std * torch.randn(mean.shape, generator=generator)
        kl = (0.5 * (mean.square() + std.square() - 1) - std.log()).sum()
        return (self.misfit(code, rows) + kl) / len(mean)

    @torch.no_grad()
    def outliers(self, rows: Batch, beta: float, generator: torch.Generator) -> Batch:
        """Decode z ~ N(mean, std + beta)."""
        mean, std = self.encode(rows)
        return self.decode(mean + (std + beta) * torch.randn(mean.shape, generator=generator), rows)


@final
class VAETraining(Job):
    """Fits `vae` to the rows of `source` that `batches` names."""

    def __init__(
        self, vae: VAE, source: Source, batches: Batches, rate: float, generator: torch.Generator
    ) -> None:
        super().__init__(generator)
        self.vae, self.source, self.batches = vae, source, batches
        self.optimisers = [torch.optim.Adam(vae.parameters(), rate, fused=True)]

    def step(self, index: int, done: float) -> None:
        batch = self.source.take(self.batches.draw(self.generator))
        descend(self.vae.negative_elbo(batch, self.generator), *self.optimisers)
