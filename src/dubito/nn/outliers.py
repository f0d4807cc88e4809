"""Varied images for outlier exposure (Hendrycks, Mazeika and Dietterich, 2019).

A VAE's samples alone are all blurred, and would teach that blur means unknown. So two makers of
sharp outliers stand beside it, and the augmentation shows blurred images with their true labels.
Without that augmentation, the VAE's samples are left out.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dubito.nn.inputs import Batch, ImageTensors

_SHARE_EACH = 1 / 16  # of the batch's size
_GRID = 4
_OVERLAID = 4


@dataclass(frozen=True)
class OutlierMaker:
    """Makes a few outliers for each batch: from the VAE's `pool`, and from the batch itself."""

    pool: Tensor | None  # [image, channel, h, w]

    def __call__(self, batch: Batch, generator: torch.Generator) -> ImageTensors:
        pixels = batch[0]
        n = max(1, round(_SHARE_EACH * len(pixels)))

        def some(images: Tensor, *shape: int) -> Tensor:
            return images[torch.randint(len(images), (*shape, n), generator=generator)]

        decoded = [] if self.pool is None else [some(self.pool)]
        made = [
            shuffled_patches(some(pixels), generator),
            overlaid(some(pixels, _OVERLAID)),
        ]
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
