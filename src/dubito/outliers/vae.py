"""The VAE of Wang et al. (2022, section 3.3 and appendix D), and its widened samples."""

from itertools import pairwise
from typing import final

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.data.encoded import FARTHEST, UNSEEN, EncodedTable
from dubito.nn.embedding import SOFTENING, TableEmbedding, TableTensors, soften
from dubito.nn.jobs import Batches, Job, descend
from dubito.nn.linear import Linear

_HIDDEN = (128, 128, 128)  # four layers with the last one
_MOST_LATENTS = 32
# The decoder's noise, in scaled units. At 1 the code carries nothing and every sample is the mean.
_NUMBER_NOISE = 0.25


@final
class TableVAE(nn.Module):
    """A VAE with Gaussian numbers and categorical codes."""

    def __init__(self, table: EncodedTable, generator: torch.Generator) -> None:
        super().__init__()
        self.embedding = TableEmbedding(table, bins=0)
        self.sizes = [table.numbers.shape[1], *(n - 1 for n in table.layout.cardinalities)]
        latents = min(table.numbers.shape[1] + table.codes.shape[1], _MOST_LATENTS)
        self.encoder = _mlp(self.embedding.width, 2 * latents, generator)
        self.decoder = _mlp(latents, sum(self.sizes), generator)

    def encode(self, rows: TableTensors) -> tuple[Tensor, Tensor]:
        """Mean and standard deviation of the code: [row, latent] each."""
        mean, raw_std = self.encoder(self.embedding(rows)).chunk(2, dim=1)
        return mean, functional.softplus(raw_std) + 1e-4

    def negative_elbo(self, rows: TableTensors, generator: torch.Generator) -> Tensor:
        """Per row, up to a constant. A missing number is not asked for."""
        mean, std = self.encode(rows)
        code = mean + std * torch.randn(mean.shape, generator=generator)
        numbers, *logits = self.decoder(code).split(self.sizes, dim=1)
        errors = (numbers - soften(rows.numbers.nan_to_num(0.0))) * ~rows.numbers.isnan()
        misfit: Tensor = 0.5 * (errors / _NUMBER_NOISE).square().sum()
        for column, codes in zip(logits, rows.codes.T, strict=True):
            levels = codes - (UNSEEN + 1)
            misfit += functional.cross_entropy(column, levels, ignore_index=-1, reduction="sum")
        kl = (0.5 * (mean.square() + std.square() - 1) - std.log()).sum()
        return (misfit + kl) / len(mean)

    @torch.no_grad()
    def outliers(self, rows: TableTensors, beta: float, generator: torch.Generator) -> TableTensors:
        """Decode z ~ N(mean, std + beta) to valid rows, with the gaps of `rows`."""
        mean, std = self.encode(rows)
        code = mean + (std + beta) * torch.randn(mean.shape, generator=generator)
        softened, *logits = self.decoder(code).split(self.sizes, dim=1)
        # Beyond the training rows' range, undoing `soften` would grow exponentially.
        known = soften(rows.numbers.nan_to_num(0.0))
        inside = softened.clamp(known.amin(0), known.amax(0))
        numbers = SOFTENING * torch.sinh(inside / SOFTENING) + (softened - inside)
        numbers = numbers.clamp(-FARTHEST, FARTHEST).masked_fill(rows.numbers.isnan(), torch.nan)
        codes = [UNSEEN + 1 + column.argmax(1) for column in logits]
        return TableTensors(numbers, torch.stack(codes, dim=1) if codes else rows.codes)


@final
class VAETraining(Job):
    """Fits `vae` to a table."""

    def __init__(
        self, table: EncodedTable, learning_rate: float, batch_size: int, generator: torch.Generator
    ) -> None:
        super().__init__(generator)
        self.rows = TableTensors.of(table)
        self.vae = TableVAE(table, generator)
        self.batches = Batches(len(table), batch_size)
        self.optimisers = [torch.optim.Adam(self.vae.parameters(), learning_rate, fused=True)]

    def step(self, index: int, done: float) -> None:
        batch = self.rows.take(self.batches.draw(self.generator))
        descend(self.optimisers[0], self.vae.negative_elbo(batch, self.generator))


def _mlp(in_features: int, out_features: int, generator: torch.Generator) -> nn.Sequential:
    layers: list[nn.Module] = []
    for shape in pairwise([in_features, *_HIDDEN, out_features]):
        layers += [Linear(*shape, generator=generator), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
