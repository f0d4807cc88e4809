"""Random changes that leave an image's label alone."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dubito.nn.inputs import Batch, ImageTensors

_SHIFT = 0.1  # of the side, each way
_DEGREES = 15
_ZOOM = 0.1
_BLUR_SHARE, _MOST_BLUR = 0.25, 1.0  # the largest standard deviation, in pixels
_GAIN, _OFFSET = 0.4, 0.08
_NOISE_SHARE, _MOST_NOISE = 0.25, 0.05
_GEOMETRIC = {"shift", "rotate", "zoom", "flip"}


@dataclass(frozen=True)
class Augmentation:
    """Applies the named ones of `config.AUGMENTATIONS`, drawn anew for each image."""

    names: tuple[str, ...] = ()

    def __call__(self, batch: Batch, generator: torch.Generator, share: float = 1.0) -> Batch:
        if not self.names:
            return batch
        assert isinstance(batch, ImageTensors)
        x = batch.pixels
        if share < 1:
            rows = torch.randperm(len(x), generator=generator)[: math.ceil(share * len(x))]
            return ImageTensors(x.index_copy(0, rows, self(batch.take(rows), generator)[0]))
        if _GEOMETRIC.intersection(self.names):
            x = self._warp(x, generator)
        for name, change in (("blur", _blur), ("brightness", _brightness), ("noise", _noise)):
            if name in self.names:
                x = change(x, generator)
        return ImageTensors(x.clamp(0, 1))

    def _warp(self, x: Tensor, generator: torch.Generator) -> Tensor:
        rows, _, height, width = x.shape

        def draw(name: str, limit: float) -> Tensor:
            return _between(-limit, limit, rows, generator).flatten() * (name in self.names)

        angle, zoom = draw("rotate", math.radians(_DEGREES)), 1 + draw("zoom", _ZOOM)
        cos, sin = zoom * angle.cos(), zoom * angle.sin()
        mirror = torch.where(draw("flip", 1) < 0, -1, 1)
        # Whole pixels, so that a shift alone does not blur. The grid runs from -1 to 1.
        dx, dy = (2 * draw("shift", _SHIFT * side).round() / side for side in (width, height))
        matrix = [mirror * cos, -mirror * sin * height / width, dx, sin * width / height, cos, dy]
        grid = functional.affine_grid(torch.stack(matrix, 1).view(-1, 2, 3), list(x.shape), False)
        return functional.grid_sample(x, grid, padding_mode="border", align_corners=False)


def _blur(x: Tensor, generator: torch.Generator) -> Tensor:
    std = _between(0.3, _MOST_BLUR, len(x), generator) * _sometimes(_BLUR_SHARE, len(x), generator)

    def smoothing(side: int) -> Tensor:
        gaps = torch.arange(side) - torch.arange(side)[:, None]
        return (-0.5 * (gaps / std.clamp(min=0.01)).square()).clamp(min=-30).softmax(-1)

    return smoothing(x.shape[2]) @ x @ smoothing(x.shape[3]).mT


def _brightness(x: Tensor, generator: torch.Generator) -> Tensor:
    gain = _between(1 - _GAIN, 1 + _GAIN / 2, len(x), generator)
    return gain * x + _between(-_OFFSET, _OFFSET, len(x), generator)


def _noise(x: Tensor, generator: torch.Generator) -> Tensor:
    std = _between(0, _MOST_NOISE, len(x), generator) * _sometimes(_NOISE_SHARE, len(x), generator)
    return x + std * torch.randn(x.shape, generator=generator)


def _between(low: float, high: float, rows: int, generator: torch.Generator) -> Tensor:
    """[row, 1, 1, 1]"""
    return low + (high - low) * torch.rand(rows, 1, 1, 1, generator=generator)


def _sometimes(share: float, rows: int, generator: torch.Generator) -> Tensor:
    return _between(0, 1, rows, generator) < share
