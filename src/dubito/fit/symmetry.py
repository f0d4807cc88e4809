"""Whether mirroring an image keeps its label, judged from the images themselves."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dubito.arrays import Ints
from dubito.data.encoded import EncodedImages
from dubito.nn.inputs import ImageStore

_MOST_IMAGES, _FEWEST_IMAGES = 2_000, 40
_CHUNK = 50
_CELLS = 4
_TELLS_APART = 0.65  # share of images known from their mirror; 0.5 is chance
_STANDARD_ERRORS = 3


def is_mirror_symmetric(images: EncodedImages, classes: Ints) -> bool:
    """False if some class, or all together, can be told from its mirror image.

    Digits, text and arrows can. Photographs of animals, which face either way, cannot.
    """
    rows = np.random.default_rng(0).permutation(len(images))[:_MOST_IMAGES]
    if len(rows) < _FEWEST_IMAGES:
        return False
    store = ImageStore(images.take(rows))

    def is_one_handed(describe: Callable[[Tensor], Tensor]) -> bool:
        chunks = (store.take(chunk).pixels for chunk in torch.arange(len(rows)).split(_CHUNK))
        handedness = torch.cat([describe(x) - describe(x.flip(3)) for x in chunks]).cpu()
        return _tells_apart(handedness, classes[rows])

    return not (is_one_handed(_edges) or is_one_handed(_corners))


def _tells_apart(handedness: Tensor, classes: Ints) -> bool:
    by_class = [handedness[classes == label] for label in np.unique(classes)]
    known = [_known_from_mirror(part) for part in by_class if len(part) > 1]
    if not known or torch.cat(known).mean() > _TELLS_APART:
        return True
    return any(k.mean() > _TELLS_APART + _STANDARD_ERRORS * 0.5 / len(k) ** 0.5 for k in known)


def _corners(pixels: Tensor) -> Tensor:
    """[row, pattern] how much of each 3x3 pattern of light and dark there is, wherever it lies."""
    patches = functional.unfold(pixels.mean(1, keepdim=True), 3)  # [row, 9, position]
    gaps = patches - patches.mean(1, keepdim=True)
    patterns = ((gaps > 1e-4) * 2 ** torch.arange(9)[:, None]).sum(1)
    amounts = torch.zeros(len(pixels), 2**9).scatter_add_(1, patterns, gaps.abs().mean(1))
    return amounts + amounts.flip(1)  # light on dark counts as dark on light


def _edges(pixels: Tensor) -> Tensor:
    """[row, feature] edge strength in four directions, and brightness, in each cell of a grid."""
    grey = functional.pad(pixels.mean(1, keepdim=True), (1, 1, 1, 1), mode="replicate")
    dx, dy = grey[..., 1:-1, 2:] - grey[..., 1:-1, :-2], grey[..., 2:, 1:-1] - grey[..., :-2, 1:-1]
    maps = torch.cat([dx, dy, dx + dy, dx - dy, grey[..., 1:-1, 1:-1]], dim=1).abs()
    return functional.adaptive_avg_pool2d(maps, _CELLS).flatten(1)


def _known_from_mirror(handedness: Tensor) -> Tensor:
    """[row] 1 where a row leans the way that the others do on average."""
    scaled = handedness / (handedness.square().mean(0).sqrt() + 1e-4)
    return ((scaled * (scaled.sum(0) - scaled)).sum(1) > 0).float()
