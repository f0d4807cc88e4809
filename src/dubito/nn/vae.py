"""The VAEs of Wang et al. (2022, appendix D), whose widened code decodes to outliers."""

import math
from abc import ABC, abstractmethod
from itertools import pairwise
from typing import final

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.data.encoded import FARTHEST, UNSEEN, EncodedTable
from dubito.nn.convolution import Conv
from dubito.nn.embedding import SOFTENING, TableEmbedding, soften
from dubito.nn.inputs import Batch, ImageTensors, PlainTensors, TableTensors
from dubito.nn.linear import Linear

_LATENTS = 32
_SHRINKAGE = 16  # of an image's side, by four layers at stride 2
# The decoder's noise, in scaled units. At 1 the code carries nothing and every sample is the mean.
_NUMBER_NOISE = 0.25
_MOST_VALUES = 4096  # of a row that a dense VAE reads


class VAE(nn.Module, ABC):
    """A variational autoencoder with a Gaussian code [row, latent]."""

    @abstractmethod
    def encoder_outputs(self, rows: Batch) -> Tensor:
        """[row, 2 * latent]"""

    @abstractmethod
    def reconstruction_loss(self, code: Tensor, rows: Batch) -> Tensor:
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
        return (self.reconstruction_loss(code, rows) + kl) / len(mean)

    @torch.no_grad()
    def outliers(self, rows: Batch, beta: float, generator: torch.Generator) -> Batch:
        """Decode z ~ N(mean, std + beta)."""
        mean, std = self.encode(rows)
        return self.decode(mean + (std + beta) * torch.randn(mean.shape, generator=generator), rows)


@final
class TableVAE(VAE):
    """Gaussian numbers and categorical codes. A missing number stays missing in an outlier."""

    def __init__(self, table: EncodedTable, width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.embedding = TableEmbedding(table, bins=0)
        self.sizes = [table.numbers.shape[1], *(n - 1 for n in table.layout.cardinalities)]
        latents = min(table.columns, _LATENTS)
        self.encoder = _mlp(self.embedding.width, width, 2 * latents, generator)
        self.decoder = _mlp(latents, width, sum(self.sizes), generator)

    def encoder_outputs(self, rows: Batch) -> Tensor:
        outputs: Tensor = self.encoder(self.embedding(rows))
        return outputs

    def reconstruction_loss(self, code: Tensor, rows: Batch) -> Tensor:
        assert isinstance(rows, TableTensors)
        numbers, *logits = self.decoder(code).split(self.sizes, dim=1)
        errors = (numbers - soften(rows.numbers.nan_to_num(0.0))) * ~rows.numbers.isnan()
        loss: Tensor = 0.5 * (errors / _NUMBER_NOISE).square().sum()
        for column, codes in zip(logits, rows.codes.T, strict=True):
            levels = codes - (UNSEEN + 1)
            loss += functional.cross_entropy(column, levels, ignore_index=-1, reduction="sum")
        return loss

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


@final
class TensorVAE(VAE):
    """For rows of any shape. It sees a large one at a stride, and repeats what it decodes."""

    centre: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, sample: Tensor, width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.strides = [1] * (sample.ndim - 1)
        while (shape := self._thinned(sample).shape[1:]).numel() > _MOST_VALUES:
            self.strides[shape.index(max(shape))] *= 2
        values = self._thinned(sample).float()
        for name, part in (
            ("centre", values.mean(0)),
            ("low", values.min()),
            ("high", values.max()),
        ):
            self.register_buffer(name, part)
        self.scale, latents = (
            float((values - self.centre).std()) or 1.0,
            min(shape.numel(), _LATENTS),
        )
        self.encoder = _mlp(shape.numel(), width, 2 * latents, generator)
        self.decoder = _mlp(latents, width, shape.numel(), generator)

    def encoder_outputs(self, rows: Batch) -> Tensor:
        outputs: Tensor = self.encoder(self._standardised(rows))
        return outputs

    def reconstruction_loss(self, code: Tensor, rows: Batch) -> Tensor:
        errors: Tensor = self.decoder(code) - self._standardised(rows)
        return 0.5 * (errors / _NUMBER_NOISE).square().sum()

    def decode(self, code: Tensor, like: Batch) -> PlainTensors:
        x = self.centre + self.scale * self.decoder(code).view(-1, *self.centre.shape)
        for axis, stride in enumerate(self.strides, start=1):
            x = x.repeat_interleave(stride, axis).narrow(axis, 0, like[0].shape[axis])
        if not like[0].is_floating_point():  # tokens or pixels, which must stay valid
            x = x.round().clamp(self.low, self.high)
        return PlainTensors(x.to(like[0].dtype))

    def _thinned(self, x: Tensor) -> Tensor:
        return x[(slice(None), *(slice(None, None, stride) for stride in self.strides))]

    def _standardised(self, rows: Batch) -> Tensor:
        return ((self._thinned(rows[0]).float() - self.centre) / self.scale).reshape(
            len(rows[0]), -1
        )


def _mlp(
    in_features: int, width: int, out_features: int, generator: torch.Generator
) -> nn.Sequential:
    layers: list[nn.Module] = []
    for shape in pairwise([in_features, width, width, width, out_features]):
        layers += [Linear(*shape, generator=generator), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


@final
class Deconv(nn.Module):
    """A transposed 3x3 convolution that doubles the size."""

    def __init__(self, in_channels: int, out_channels: int, generator: torch.Generator) -> None:
        super().__init__()
        noise = torch.randn(in_channels, out_channels, 3, 3, generator=generator)
        self.weight = nn.Parameter(noise / math.sqrt(2 * in_channels))  # an output sees 9/4 taps
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv_transpose2d(x, self.weight, self.bias, 2, 1, output_padding=1)


@final
class ImageVAE(VAE):
    """Channels n, 2n, 4n, 4n on the way down, and a Bernoulli likelihood for each pixel."""

    def __init__(self, shape: tuple[int, int, int], n: int, generator: torch.Generator) -> None:
        super().__init__()
        self.height, self.width, colours = shape
        smallest = (4 * n, -(-self.height // _SHRINKAGE), -(-self.width // _SHRINKAGE))
        self.encoder = nn.Sequential()
        for pair in pairwise([colours, n, 2 * n, 4 * n, 4 * n]):
            self.encoder.extend([Conv(*pair, 3, stride=2, generator=generator), nn.LeakyReLU(0.1)])
        to_code = Linear(math.prod(smallest), 2 * _LATENTS, generator=generator)
        self.encoder.extend([nn.Flatten(), to_code])
        from_code = Linear(_LATENTS, math.prod(smallest), generator=generator)
        self.decoder = nn.Sequential(from_code, nn.Unflatten(1, smallest))
        for pair in pairwise([4 * n, 4 * n, 4 * n, 2 * n, colours]):
            self.decoder.extend([nn.LeakyReLU(0.1), Deconv(*pair, generator)])

    def encoder_outputs(self, rows: Batch) -> Tensor:
        outputs: Tensor = self.encoder(4 * rows[0] - 2)
        return outputs

    def reconstruction_loss(self, code: Tensor, rows: Batch) -> Tensor:
        logits = self._logits(code)
        return functional.binary_cross_entropy_with_logits(logits, rows[0], reduction="sum")

    def decode(self, code: Tensor, like: Batch) -> ImageTensors:
        return ImageTensors(self._logits(code).sigmoid())

    def _logits(self, code: Tensor) -> Tensor:
        padded: Tensor = self.decoder(code)
        return padded[..., : self.height, : self.width]
