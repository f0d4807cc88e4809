"""The convolutional VAE of Wang et al. (appendix D, table 10), at any image size."""

import math
from itertools import pairwise
from typing import final

import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.nn.convolution import Conv
from dubito.nn.inputs import Batch, ImageTensors
from dubito.nn.linear import Linear
from dubito.outliers.vae import VAE

_LATENTS = 32
_SHRINKAGE = 16  # four layers at stride 2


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

    def misfit(self, code: Tensor, rows: Batch) -> Tensor:
        logits = self._logits(code)
        return functional.binary_cross_entropy_with_logits(logits, rows[0], reduction="sum")

    def decode(self, code: Tensor, like: Batch) -> ImageTensors:
        return ImageTensors(self._logits(code).sigmoid())

    def _logits(self, code: Tensor) -> Tensor:
        padded: Tensor = self.decoder(code)
        return padded[..., : self.height, : self.width]
