"""The dense VAE of Wang et al. (appendix D), with Gaussian numbers and categorical codes."""

from itertools import pairwise
from typing import final

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.data.encoded import FARTHEST, UNSEEN, EncodedTable
from dubito.nn.embedding import SOFTENING, TableEmbedding, soften
from dubito.nn.inputs import Batch, TableTensors
from dubito.nn.linear import Linear
from dubito.outliers.vae import VAE

_MOST_LATENTS = 32
# The decoder's noise, in scaled units. At 1 the code carries nothing and every sample is the mean.
_NUMBER_NOISE = 0.25


@final
class TableVAE(VAE):
    """A missing number is not asked for, and stays missing in an outlier."""

    def __init__(self, table: EncodedTable, width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.embedding = TableEmbedding(table, bins=0)
        self.sizes = [table.numbers.shape[1], *(n - 1 for n in table.layout.cardinalities)]
        latents = min(table.columns, _MOST_LATENTS)
        self.encoder = _mlp(self.embedding.width, width, 2 * latents, generator)
        self.decoder = _mlp(latents, width, sum(self.sizes), generator)

    def encoder_outputs(self, rows: Batch) -> Tensor:
        outputs: Tensor = self.encoder(self.embedding(rows))
        return outputs

    def misfit(self, code: Tensor, rows: Batch) -> Tensor:
        assert isinstance(rows, TableTensors)
        numbers, *logits = self.decoder(code).split(self.sizes, dim=1)
        errors = (numbers - soften(rows.numbers.nan_to_num(0.0))) * ~rows.numbers.isnan()
        misfit: Tensor = 0.5 * (errors / _NUMBER_NOISE).square().sum()
        for column, codes in zip(logits, rows.codes.T, strict=True):
            levels = codes - (UNSEEN + 1)
            misfit += functional.cross_entropy(column, levels, ignore_index=-1, reduction="sum")
        return misfit

    def decode(self, code: Tensor, like: Batch) -> TableTensors:
        assert isinstance(like, TableTensors)
        softened, *logits = self.decoder(code).split(self.sizes, dim=1)
        # Beyond the training rows' range, undoing `soften` would grow exponentially.
        known = soften(like.numbers.nan_to_num(0.0))
        inside = softened.clamp(known.amin(0), known.amax(0))
        numbers = SOFTENING * torch.sinh(inside / SOFTENING) + (softened - inside)
        numbers = numbers.clamp(-FARTHEST, FARTHEST).masked_fill(like.numbers.isnan(), torch.nan)
        codes = [UNSEEN + 1 + column.argmax(1) for column in logits]
        return TableTensors(numbers, torch.stack(codes, dim=1) if codes else like.codes)


def _mlp(
    in_features: int, width: int, out_features: int, generator: torch.Generator
) -> nn.Sequential:
    layers: list[nn.Module] = []
    for shape in pairwise([in_features, width, width, width, out_features]):
        layers += [Linear(*shape, generator=generator), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
