"""Inputs that lie off the training distribution, on which a network should be unsure.

The search of Wang et al. (2022, appendix D) decodes them from a VAE's widened code. On images,
outlier exposure (Hendrycks, Mazeika and Dietterich, 2019) also cuts up and overlays real ones.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise
from typing import final

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.data.encoded import FARTHEST, UNSEEN, EncodedTable
from dubito.nn.embedding import SOFTENING, TableEmbedding, soften
from dubito.nn.inputs import Batch, ImageTensors, PlainTensors, TableTensors
from dubito.nn.layers import Conv, Linear
from dubito.nn.terms import scrambled

_LATENTS = 32
_SHRINKAGE = 16  # of an image's side, by four layers at stride 2
# The decoder's noise, in scaled units. At 1 the code carries nothing and every sample is the mean.
_NUMBER_NOISE = 0.25
_MOST_VALUES = 4096  # of a row that a dense VAE reads
_SHARE_EACH = 1 / 16  # outliers of each kind, as a share of the batch
_GRID = 4  # patches a side
_OVERLAID = 4  # images


class VAE(nn.Module, ABC):
    """A variational autoencoder with a Gaussian code [row, latent]."""

    encoder: nn.Sequential  # -> [row, 2 * latent]
    decoder: nn.Sequential

    @abstractmethod
    def features(self, rows: Batch) -> Tensor:
        """What the encoder reads."""

    @abstractmethod
    def reconstruction_loss(self, code: Tensor, rows: Batch) -> Tensor:
        """-log p(rows | code), summed over rows, up to a constant."""

    @abstractmethod
    def decode(self, code: Tensor, like: Batch) -> Batch:
        """Valid inputs, one for each row of `like`."""

    def encode(self, rows: Batch) -> tuple[Tensor, Tensor]:
        """Mean and standard deviation of the code."""
        mean, raw_std = self.encoder(self.features(rows)).chunk(2, dim=1)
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

    def features(self, rows: Batch) -> Tensor:
        assert isinstance(rows, TableTensors)
        return self.embedding.forward(rows)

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
        levels = torch.stack(codes, dim=1) if codes else like.codes
        return TableTensors(numbers, levels, scrambled(like.terms))


@final
class TensorVAE(VAE):
    """For rows of any shape. It subsamples a large row, and upsamples what it decodes."""

    def __init__(self, sample: Tensor, width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.strides = [1] * (sample.ndim - 1)
        while (shape := self._thinned(sample).shape[1:]).numel() > _MOST_VALUES:
            self.strides[shape.index(max(shape))] *= 2
        values = self._thinned(sample).float()
        self.centre = nn.Buffer(values.mean(0))
        self.low = nn.Buffer(values.min())
        self.high = nn.Buffer(values.max())
        self.scale = float((values - self.centre).std()) or 1.0
        latents = min(shape.numel(), _LATENTS)
        self.encoder = _mlp(shape.numel(), width, 2 * latents, generator)
        self.decoder = _mlp(latents, width, shape.numel(), generator)

    def features(self, rows: Batch) -> Tensor:
        standardised = (self._thinned(rows[0]).float() - self.centre) / self.scale
        return standardised.reshape(len(standardised), -1)

    def reconstruction_loss(self, code: Tensor, rows: Batch) -> Tensor:
        errors: Tensor = self.decoder(code) - self.features(rows)
        return 0.5 * (errors / _NUMBER_NOISE).square().sum()

    def decode(self, code: Tensor, like: Batch) -> PlainTensors:
        x = self.centre + self.scale * self.decoder(code).view(-1, *self.centre.shape)
        for axis, stride in enumerate(self.strides, start=1):
            x = x.repeat_interleave(stride, axis).narrow(axis, 0, like[0].shape[axis])
        if not like[0].is_floating_point():  # tokens or pixels, which must stay valid
            x = x.round().clamp(self.low, self.high)
        return PlainTensors(x.to(like[0].dtype), *like[1:])  # any other inputs stay as they are

    def _thinned(self, x: Tensor) -> Tensor:
        return x[(slice(None), *(slice(None, None, stride) for stride in self.strides))]


def _mlp(
    in_features: int, width: int, out_features: int, generator: torch.Generator
) -> nn.Sequential:
    layers: list[nn.Module] = []
    for shape in pairwise([in_features, width, width, width, out_features]):
        layers += [Linear(*shape, generator=generator), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def _deconv(in_channels: int, out_channels: int, generator: torch.Generator) -> nn.Module:
    """A transposed 3x3 convolution that doubles the size. An output sees 9/4 of its taps."""
    layer = nn.ConvTranspose2d(in_channels, out_channels, 3, 2, 1, output_padding=1, device="meta")
    noise = torch.randn(layer.weight.shape, generator=generator)
    layer.weight = nn.Parameter(noise / math.sqrt(2 * in_channels))
    layer.bias = nn.Parameter(torch.zeros(out_channels))
    return layer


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
            self.decoder.extend([nn.LeakyReLU(0.1), _deconv(*pair, generator)])

    def features(self, rows: Batch) -> Tensor:
        return 4 * rows[0] - 2

    def reconstruction_loss(self, code: Tensor, rows: Batch) -> Tensor:
        logits = self._logits(code)
        return functional.binary_cross_entropy_with_logits(logits, rows[0], reduction="sum")

    def decode(self, code: Tensor, like: Batch) -> ImageTensors:
        return ImageTensors(self._logits(code).sigmoid())

    def _logits(self, code: Tensor) -> Tensor:
        padded: Tensor = self.decoder(code)
        return padded[..., : self.height, : self.width]


@dataclass(frozen=True)
class OutlierMaker:
    """Makes a few outliers for each batch of images: from a VAE's `pool`, and from the batch.

    A VAE's samples are all blurred, and alone they would teach that blur means unknown. So give a
    `pool` only where the augmentation also shows blurred images with their true labels.
    """

    pool: Tensor | None  # [image, channel, h, w]

    def __call__(self, batch: Batch, generator: torch.Generator) -> ImageTensors:
        pixels = batch[0]
        n = max(1, round(_SHARE_EACH * len(pixels)))

        def some(images: Tensor, *shape: int) -> Tensor:
            return images[torch.randint(len(images), (*shape, n), generator=generator)]

        decoded = [] if self.pool is None else [some(self.pool)]
        made = [shuffled_patches(some(pixels), generator), overlaid(some(pixels, _OVERLAID))]
        return ImageTensors(torch.cat([*decoded, *made]))


def shuffled_patches(pixels: Tensor, generator: torch.Generator) -> Tensor:
    """Each image cut into a grid and put together in a random order: its texture, but no shape."""
    height, width = pixels.shape[2:]
    patch = (-(-height // _GRID), -(-width // _GRID))
    size = (_GRID * patch[0], _GRID * patch[1])
    padded = functional.pad(pixels, (0, size[1] - width, 0, size[0] - height), mode="replicate")
    patches = functional.unfold(padded, patch, stride=patch)  # [row, value, patch]
    order = torch.rand(len(pixels), 1, _GRID**2, generator=generator).argsort(2)
    shuffled = functional.fold(patches.take_along_dim(order, 2), size, patch, stride=patch)
    return shuffled[..., :height, :width]


def overlaid(pixels: Tensor) -> Tensor:
    """[layer, row, channel, h, w] -> one image a row: the brightest, or the mean, of its layers."""
    by_turns = torch.arange(pixels.shape[1])[:, None, None, None] % 2 == 0
    return torch.where(by_turns, pixels.amax(0), pixels.mean(0))
