"""The problem of images that are learnt from scratch, and the templates of its networks."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, final

import numpy as np
import torch
from torch import nn

from dubito.architecture import Architecture, ConvBlock, Layer, Shape
from dubito.arrays import Array, Ints
from dubito.data.encoded import EncodedImages
from dubito.data.pictures import png_text
from dubito.fit.budget import stored_weights
from dubito.fit.problem import Candidate, NoveltyExamples, Problem
from dubito.fit.recipe import LARGEST_SIDE
from dubito.fit.run import Run
from dubito.nn.augmentation import Augmentation
from dubito.nn.conv_network import ConvNetwork, ImageEmbedding
from dubito.nn.inputs import Batch, ImageStore, ImageTensors, as_images
from dubito.nn.objectives import TrainingLoss
from dubito.nn.outliers import ImageVAE

_PICTURES = 12  # of outliers, for the report
_SAMPLE, _CHUNK = 3_000, 120  # images
_LEAST_REGULARISATION = 0.3  # as a share of the weight decay, and of the images augmented


@final
@dataclass(frozen=True)
class ImageProblem(Problem):
    @property
    def images(self) -> EncodedImages:
        assert isinstance(self.data.inputs, EncodedImages)
        return self.data.inputs

    def tensors(self, rows: Ints) -> ImageStore:
        return ImageStore(self.images.take(rows))

    @cached_property
    def augmentation(self) -> Augmentation:
        return Augmentation.of(self.options.augment, self.images, self.strata)

    @property
    def base(self) -> Architecture:
        recipe, side = self.recipe, max(self.images.shape[:2])
        return _TEMPLATES[recipe.family](recipe.template, side, recipe.max_depth)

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
        """In `auto`, a network too small to memorise the images is regularised less."""
        usual = super().candidate(architecture, **penalties)
        if not self.recipe.distils:
            return usual
        weights = stored_weights(architecture, self.images.shape, self.likelihood.n_outputs, 1)
        strength = float(np.clip(weights / (2 * len(self.training)), _LEAST_REGULARISATION, 1))
        schedule = replace(self.recipe, weight_decay=strength * self.recipe.weight_decay)
        loss = replace(self.loss, augmented_share=strength, **penalties)
        return replace(usual, schedule=schedule, objective=loss)

    def network_on(
        self, embedding: nn.Module, architecture: Architecture, generator: torch.Generator
    ) -> ConvNetwork:
        return ConvNetwork(architecture, embedding, self.likelihood, generator)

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


def chain_template(name: str, side: int, depth: int | None = None) -> Architecture:
    """Tables 7 and 9 of Wang et al., and ResNet-50."""
    if name == "lenet":
        convolutions = (*_reducers(side, 64), _block(64, stride=2), _block(64, stride=2))
        return Architecture(input_convolutions=convolutions, layers=(Layer(128), Layer(128)))
    if name == "resnet50":
        deep = depth_template(name, side, None)
        return Architecture(input_convolutions=deep.convolutions, pooled=True)
    blocks = (
        ConvBlock((_conv(width, 2), _conv(width), _conv(width)), "projection")
        for width in (32, 64, 128, 256)
    )
    return Architecture(input_convolutions=(*_reducers(side, 32), *blocks), pooled=True)


def depth_template(name: str, side: int, depth: int | None) -> Architecture:
    """A Depth Uncertainty Network: an input block, then residual blocks in stages."""
    if name == "resnet50":
        stem, blocks = _block(64), _resnet50_blocks()
        if depth is not None:
            blocks += [blocks[-1]] * (depth - len(blocks))
            blocks = blocks[:depth]
    else:
        stem = _block(24, stride=2) if name == "lenet" else _block(32, stride=2)
        stages = (48, 96) if name == "lenet" else (64, 128)
        depth = 4 if depth is None else depth
        blocks = []
        for i in range(depth):
            stage = i * len(stages) // depth
            first_of_stage = i == 0 or stage > (i - 1) * len(stages) // depth
            layers = (_conv(stages[stage] // 2, 1 + first_of_stage), _conv(stages[stage]))
            blocks.append(ConvBlock(layers, "projection" if first_of_stage else "identity"))
    return Architecture(
        family="depth",
        input_convolutions=(*_reducers(side, stem.layers[0].width), stem),
        exit_convolutions=tuple(blocks),
        pooled=True,
    )


def joint_template(name: str, side: int, depth: int | None) -> Architecture:
    """The network of `auto`: a narrow trunk, then residual blocks at its last resolution."""
    if name == "lenet":
        first = ConvBlock((Layer(16, kernel=5, stride=2),))
        trunk, tail = [first, _block(32, stride=2), _block(48, stride=2)], Layer(64)
    else:
        trunk = [_block(16), _block(40, stride=2), _block(40), _block(80, stride=2), _block(80)]
        trunk, tail = [*trunk, _block(128, stride=2)], Layer(96)
    residual = ConvBlock((_conv(trunk[-1].layers[0].width),), "identity")
    return Architecture(
        family="joint",
        input_convolutions=(*_reducers(side, trunk[0].layers[0].width), *trunk),
        exit_convolutions=(residual,) * (depth or 0),
        pooled=name != "lenet",
        tail=tail,
        bayesian_layers=1,
    )


_TEMPLATES = {"chain": chain_template, "depth": depth_template, "joint": joint_template}


def _resnet50_blocks() -> list[ConvBlock]:
    blocks = []
    for stage, count in enumerate((3, 4, 6, 3)):
        width = 64 * 2**stage
        for i in range(count):
            stride = 2 if stage and not i else 1
            layers = (Layer(width, kernel=1), _conv(width, stride), Layer(4 * width, kernel=1))
            blocks.append(ConvBlock(layers, "identity" if i else "projection"))
    return blocks


def _reducers(side: int, width: int) -> list[ConvBlock]:
    """One strided layer for each doubling past the size that the templates were made for."""
    halvings = (-(-side // LARGEST_SIDE) - 1).bit_length()
    return [_block(width, stride=2)] * halvings


def _conv(width: int, stride: int = 1) -> Layer:
    return Layer(width, kernel=3, stride=stride)


def _block(width: int, stride: int = 1) -> ConvBlock:
    return ConvBlock((_conv(width, stride),))
