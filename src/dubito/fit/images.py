"""The problem of images that are learnt from scratch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, final

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dubito.architecture import Architecture, Shape
from dubito.arrays import Array, Ints
from dubito.config import AUGMENTATIONS, FitOptions
from dubito.data.encoded import EncodedImages
from dubito.data.pictures import png_text
from dubito.fit import templates
from dubito.fit.budget import stored_weights
from dubito.fit.problem import Candidate, NoveltyExamples, Problem
from dubito.fit.run import Run
from dubito.nn.augmentation import Augmentation
from dubito.nn.conv_network import ConvNetwork, ImageEmbedding
from dubito.nn.inputs import Batch, ImageStore, ImageTensors, as_images
from dubito.nn.objectives import TrainingLoss
from dubito.nn.outliers import ImageVAE

_PICTURES = 12  # of outliers, for the report
_SAMPLE, _CHUNK = 3_000, 120  # images
_LEAST_RESTRAINT = 0.3  # of the weight decay, and of the images that are augmented
_FEWEST_TO_MIRROR = 40
_TELLS_APART = 0.65  # share of images known from their mirror; 0.5 is chance


@final
@dataclass(frozen=True)
class ImageProblem(Problem):
    network_type = ConvNetwork

    @property
    def images(self) -> EncodedImages:
        assert isinstance(self.data.inputs, EncodedImages)
        return self.data.inputs

    def tensors(self, rows: Ints) -> ImageStore:
        return ImageStore(self.images.take(rows))

    @cached_property
    def augmentation(self) -> Augmentation:
        return augmentation_for(self.images, self.strata, self.options)

    @property
    def base(self) -> Architecture:
        recipe, side = self.recipe, max(self.images.shape[:2])
        return templates.BY_FAMILY[recipe.family](recipe.template, side, recipe.max_depth)

    def students(self) -> list[Architecture]:
        """Each also without the padding of its strided layers, which makes its maps smaller."""
        padded = self._variants(self.base)
        unpadded = [
            shape.with_hidden([replace(layer, padded=layer.stride == 1) for layer in shape.hidden])
            for shape in padded
        ]
        side = min(self.images.shape[:2])
        last_side = reduce(lambda side, layer: layer.side_after(side), unpadded[0].hidden, side)
        # A short trial does not show what a far smaller network will lack in the end.
        least = self.cost(self.template) / 4
        return padded + [shape for shape in unpadded if last_side > 1 and self.cost(shape) >= least]

    def candidate(self, architecture: Architecture, **penalties: Any) -> Candidate:
        """In `auto`, a network with too few weights to memorise the images is restrained less."""
        usual = super().candidate(architecture, **penalties)
        if not self.recipe.distils:
            return usual
        weights = stored_weights(architecture, self.images.shape, self.likelihood.n_outputs, 1)
        restraint = float(np.clip(weights / (2 * len(self.training)), _LEAST_RESTRAINT, 1))
        schedule = replace(self.recipe, weight_decay=restraint * self.recipe.weight_decay)
        loss = replace(self.loss, augmented_share=restraint, **penalties)
        return replace(usual, schedule=schedule, objective=loss)

    def embedding(self, architecture: Architecture) -> ImageEmbedding:
        return ImageEmbedding(self.images.take(self._trained_rows))

    def input_shape(self, architecture: Architecture) -> Shape:
        return self.images.shape

    def vae(self, generator: torch.Generator) -> ImageVAE:
        return ImageVAE(self.images.shape, self.recipe.vae_width, generator)

    def outlier_record(self, outliers: Batch) -> dict[str, Any]:
        pictures = as_images(ImageTensors(outliers[0][:_PICTURES])).load()
        return {"outlier_pictures": tuple(map(png_text, pictures))}

    def novelty_examples(self, candidate: Candidate, run: Run) -> NoveltyExamples:
        loss = candidate.objective
        if not isinstance(loss, TrainingLoss) or not loss.augmentation.names:
            return NoveltyExamples()
        harmless = self._harmless(loss.augmentation, run.generator("harmless"))
        if loss.outliers is None:
            return NoveltyExamples(harmless)
        # As training saw them, and about two for every three harmless images.
        rows, generator, made = self.training, run.generator("strangers"), list[Array]()
        while 3 * sum(map(len, made)) < 2 * len(harmless):
            chosen = torch.randint(len(rows), (2 * _CHUNK,), generator=generator)
            outliers = loss.outliers(rows.inputs.take(chosen), generator)
            made.append(as_images(ImageTensors(*loss.augmentation(outliers, generator))).load())
        return NoveltyExamples(harmless, EncodedImages(np.concatenate(made)))

    def _harmless(self, augmentation: Augmentation, generator: torch.Generator) -> EncodedImages:
        trained = np.flatnonzero(self._trained_rows)
        rows = torch.randperm(len(trained), generator=generator)[:_SAMPLE]
        source = self.tensors(trained[rows.cpu().numpy()])
        chunks = (source.take(chunk) for chunk in torch.arange(len(rows)).split(_CHUNK))
        # Every other one stays as it is. Else an unchanged image would be the odd one out.
        halves = (
            half
            for chunk in chunks
            for half in (augmentation(ImageTensors(chunk[0][::2]), generator)[0], chunk[0][1::2])
        )
        return EncodedImages(np.concatenate([as_images(ImageTensors(h)).load() for h in halves]))


def augmentation_for(
    images: EncodedImages, classes: Ints | None, options: FitOptions
) -> Augmentation:
    """What the user asks for, or else what is safe for these images."""
    if not isinstance(options.augment, str):
        return Augmentation(tuple(options.augment))
    # A measured quantity may well be a position, a size or a brightness.
    if options.augment == "none" or classes is None:
        return Augmentation()
    # Where mirroring is safe it gives more than warping, which blurs fine texture.
    left_out = ("rotate", "zoom") if is_mirror_symmetric(images, classes) else ("flip",)
    return Augmentation(tuple(name for name in AUGMENTATIONS if name not in left_out))


def is_mirror_symmetric(images: EncodedImages, classes: Ints) -> bool:
    """False if some class, or all together, can be told from its mirror image.

    Digits, text and arrows can. Photographs of animals, which face either way, cannot.
    """
    rows = np.random.default_rng(0).permutation(len(images))[:_SAMPLE]
    if len(rows) < _FEWEST_TO_MIRROR:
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


def _known_from_mirror(handedness: Tensor) -> Tensor:
    """[row] 1 where a row leans the way that the others do on average."""
    scaled = handedness / (handedness.square().mean(0).sqrt() + 1e-4)
    return ((scaled * (scaled.sum(0) - scaled)).sum(1) > 0).float()
