"""Random changes that leave an image's label alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dubito.arrays import Ints
from dubito.config import AUGMENTATIONS
from dubito.data.encoded import EncodedImages
from dubito.nn.inputs import Batch, ImageStore, ImageTensors

_SHIFT = 0.1  # of the side, each way
_DEGREES = 15
_ZOOM = 0.1
_BLUR_SHARE, _MOST_BLUR = 0.25, 1.0  # the largest standard deviation, in pixels
_GAIN, _OFFSET = 0.4, 0.08
_NOISE_SHARE, _MOST_NOISE = 0.25, 0.05
_GEOMETRIC = {"shift", "rotate", "zoom", "flip"}

_FEWEST_TO_MIRROR, _MIRROR_SAMPLE, _MIRROR_CHUNK = 40, 3_000, 120  # images
_TELLS_APART = 0.65  # share of images known from their mirror; 0.5 is chance


@dataclass(frozen=True)
class Augmentation:
    """Applies the named ones of `AUGMENTATIONS`, drawn anew for each image."""

    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, augment: str | Sequence[str], images: EncodedImages, classes: Ints | None) -> Self:
        """What the user asks for, or else what is safe for these images."""
        if not isinstance(augment, str):
            return cls(tuple(augment))
        # A measured quantity may well be a position, a size or a brightness.
        if augment == "none" or classes is None:
            return cls()
        # Where mirroring is safe it gives more than warping, which blurs fine texture.
        left_out = ("rotate", "zoom") if is_mirror_symmetric(images, classes) else ("flip",)
        return cls(tuple(name for name in AUGMENTATIONS if name not in left_out))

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


def is_mirror_symmetric(images: EncodedImages, classes: Ints) -> bool:
    """False if some class, or all together, can be told from its mirror image.

    Digits, text and arrows can. Photographs of animals, which face either way, cannot.
    """
    rows = np.random.default_rng(0).permutation(len(images))[:_MIRROR_SAMPLE]
    if len(rows) < _FEWEST_TO_MIRROR:
        return False
    store, chunks = ImageStore(images.take(rows)), torch.arange(len(rows)).split(_MIRROR_CHUNK)

    def is_asymmetric(describe: Callable[[Tensor], Tensor]) -> bool:
        batches = (store.take(chunk).pixels for chunk in chunks)
        asymmetry = torch.cat([describe(x) - describe(x.flip(3)) for x in batches]).cpu()
        return _tells_apart(asymmetry, classes[rows])

    return not (is_asymmetric(_edges) or is_asymmetric(_corners))


def _tells_apart(asymmetry: Tensor, classes: Ints) -> bool:
    by_class = [asymmetry[classes == label] for label in np.unique(classes)]
    known = [_known_from_mirror(part) for part in by_class if len(part) > 1]
    if not known or torch.cat(known).mean() > _TELLS_APART:
        return True
    return any(k.mean() > _TELLS_APART + 3 * 0.5 / len(k) ** 0.5 for k in known)  # 3 sigma


def _corners(pixels: Tensor) -> Tensor:
    """[row, pattern] how much of each 3x3 pattern of light and dark there is, wherever it lies."""
    patches = functional.unfold(pixels.mean(1, keepdim=True), 3)  # [row, 9, position]
    gaps = patches - patches.mean(1, keepdim=True)
    patterns = ((gaps > 1e-4) * 2 ** torch.arange(9)[:, None]).sum(1)
    amounts = torch.zeros(len(pixels), 2**9).scatter_add_(1, patterns, gaps.abs().mean(1))
    return amounts + amounts.flip(1)  # light on dark counts as dark on light


def _edges(pixels: Tensor) -> Tensor:
    """[row, feature] edges in four directions, and brightness, in each cell of a 4x4 grid."""
    grey = functional.pad(pixels.mean(1, keepdim=True), (1, 1, 1, 1), mode="replicate")
    dx, dy = grey[..., 1:-1, 2:] - grey[..., 1:-1, :-2], grey[..., 2:, 1:-1] - grey[..., :-2, 1:-1]
    maps = torch.cat([dx, dy, dx + dy, dx - dy, grey[..., 1:-1, 1:-1]], dim=1).abs()
    return functional.adaptive_avg_pool2d(maps, 4).flatten(1)


def _known_from_mirror(asymmetry: Tensor) -> Tensor:
    """[row] 1 where a row leans the way that the others do on average."""
    scaled = asymmetry / (asymmetry.square().mean(0).sqrt() + 1e-4)
    return ((scaled * (scaled.sum(0) - scaled)).sum(1) > 0).float()
