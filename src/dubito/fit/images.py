"""The problem of images that are learnt from scratch."""

import time
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, final

import numpy as np
import torch

from dubito.architecture import Architecture
from dubito.arrays import Array, Ints
from dubito.config import AUGMENTATIONS
from dubito.data.encoded import EncodedImages
from dubito.data.images.pictures import png_text
from dubito.fit import templates
from dubito.fit.candidates import DRAWS
from dubito.fit.cost import multiply_adds
from dubito.fit.problem import NoveltyExamples, Problem, SearchScale
from dubito.fit.run import Run
from dubito.fit.space import PUBLISHED_ACTIVATIONS, PUBLISHED_WIDTHS, SearchSpace
from dubito.fit.symmetry import is_mirror_symmetric
from dubito.fit.training import Schedule
from dubito.nn.augmentation import Augmentation
from dubito.nn.conv_network import ConvNetwork, ImageEmbedding
from dubito.nn.convolution import Conv, mixed_precision
from dubito.nn.inputs import Batch, ImageStore, ImageTensors, as_images
from dubito.nn.objectives import TrainingLoss
from dubito.nn.vae import ImageVAE

_PUBLISHED_RESNET_WIDTHS = (0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5)
_PUBLISHED_KERNELS = (1, 3, 5)
_PUBLISHED_VAE_AUGMENTATION = Augmentation(("shift", "rotate", "zoom", "noise"))  # appendix D
_LENET_SIDE = 40  # small grey images get LeNet
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 40, 500, 3600  # at the standard effort
_SEARCH_SHARE, _VAE_SHARE = 0.12, 0.15  # of those steps, at half the batch size
_MOST_COST = 1.5  # of a searched path, in multiples of the template's
_PICTURES = 12
_HARMLESS_IMAGES, _CHUNK, _OUTLIER_BATCH = 3_000, 250, 240


@final
@dataclass(frozen=True)
class ImageProblem(Problem):
    network_type = ConvNetwork
    has_costly_rows = True

    @property
    def images(self) -> EncodedImages:
        assert isinstance(self.data.inputs, EncodedImages)
        return self.data.inputs

    @property
    def side(self) -> int:
        return max(self.images.shape[:2])

    def template_name(self, *, searched: bool) -> str:
        is_small_grey = self.images.shape[2] == 1 and self.side <= _LENET_SIDE
        choices = ("lenet", "resnet") if searched else ("lenet", "resnet", "resnet50")
        return self.settings.template("lenet" if is_small_grey else "resnet", choices)

    @cached_property
    def augmentation(self) -> Augmentation:
        asked, classes = self.options.augment, self.strata
        if not isinstance(asked, str):
            return Augmentation(tuple(asked))
        # A measured quantity may well be a position, a size or a brightness.
        if asked == "none" or classes is None:
            return Augmentation()
        # Where mirroring is safe it gives more than warping, which blurs fine texture.
        left_out = ("rotate", "zoom") if is_mirror_symmetric(self.images, classes) else ("flip",)
        return Augmentation(tuple(name for name in AUGMENTATIONS if name not in left_out))

    def tensors(self, rows: Ints) -> ImageStore:
        return ImageStore(self.images.take(rows))

    def embedding(self, architecture: Architecture) -> ImageEmbedding:
        return ImageEmbedding(self.images.take(self._trained_rows))

    def vae(self, width: int, generator: torch.Generator) -> ImageVAE:
        return ImageVAE(self.images.shape, width, generator)

    def chain_template(self, *, searched: bool = False) -> Architecture:
        return templates.chain_template(self.template_name(searched=searched), self.side)

    def depth_template(self) -> Architecture:
        name, depth = self.template_name(searched=False), self.settings.get("max_depth", None)
        return templates.depth_template(name, self.side, depth)

    def search_space(self, template: Architecture, bayesian_layers: tuple[int, ...]) -> SearchSpace:
        widths: tuple[float, ...] = (
            _PUBLISHED_RESNET_WIDTHS if template.pooled else PUBLISHED_WIDTHS
        )
        if not self.settings.as_published:  # wider layers would hardly ever be affordable
            widths = widths[:4]
        space = SearchSpace(
            template, widths, PUBLISHED_ACTIVATIONS, bayesian_layers, _PUBLISHED_KERNELS
        )
        return self.bounded(space, _MOST_COST, self.settings.get("draws", DRAWS))

    def bounded(self, space: SearchSpace, most_cost: float, draws: int) -> SearchSpace:
        """With the user's options, and no path dearer than `most_cost` times the template."""
        settings = self.settings
        space = replace(
            space,
            widths=settings.get("widths", space.widths),
            activations=settings.get("activations", space.activations),
            kernels=settings.get("kernels", space.kernels),
            # A kernel's middle is trained by every path, so a short search favours 1x1.
            may_skip_pixels=settings.as_published or settings.is_given("kernels"),
        )
        if settings.as_published:
            return space
        cost = partial(multiply_adds, shape=self.images.shape, draws=draws)
        bound = most_cost * max(cost(space.template), cost(space.narrowest))
        return replace(space, affordable=lambda path: cost(path) <= bound)

    @property
    def batch_size(self) -> int:
        return 128 if len(self.data) >= 5_000 else 64

    def usual_schedule(self, template: Architecture, loss: TrainingLoss) -> Schedule:
        # The joint LeNet costs under half of the paper's, and spends the rest on more steps.
        is_tiny = template.family == "joint" and not template.pooled
        steps = self.steps(self._steps_within(2 * _MOST_STEPS if is_tiny else _MOST_STEPS))
        return Schedule(
            steps=steps,
            batch_size=self.batch_size,
            learning_rate=4e-3,
            weight_decay=0.1,
            muon_boost=6.0,
            loss=replace(loss, augmentation=self.augmentation),
            patience=max(500, steps // 2),  # validation stalls until the rate declines
            check_growth=1.25,
            favours_last=True,
        )

    def search_scale(self, template: Architecture) -> SearchScale:
        usual, as_published = self._steps_within(_MOST_STEPS), self.settings.as_published
        thrift = 1 if as_published else 2
        return SearchScale(
            steps=self.steps(_SEARCH_SHARE * max(usual, _MOST_STEPS / 2)),
            batch_size=self.batch_size // thrift,
            draws=3,
            time_share=0.15,
            vae_steps=self.steps(_VAE_SHARE * usual),
            vae_width=(32 if self.images.shape[2] == 1 else 64) // thrift,
            vae_augmentation=_PUBLISHED_VAE_AUGMENTATION if as_published else Augmentation(),
        )

    @property
    def calibration_seconds(self) -> float:
        return 1 + 5e-4 * min(len(self.data), 10_000)

    def announce(self, run: Run, multiply_adds: float) -> None:
        run.progress.note(f"Augmentation: {', '.join(self.augmentation.names) or 'none'}.")
        if self.settings.as_published and self.options.time_limit is None:
            hours = multiply_adds * _seconds_per_multiply_add() / 3600
            run.progress.note(f"The published schedule will take roughly {hours:,.1f} hours here.")

    def outlier_record(self, outliers: Batch) -> dict[str, Any]:
        pictures = as_images(ImageTensors(outliers[0][:_PICTURES])).load()
        return {"outlier_pictures": tuple(map(png_text, pictures))}

    def novelty_examples(self, loss: TrainingLoss, run: Run) -> NoveltyExamples:
        if not loss.augmentation.names:
            return NoveltyExamples()
        harmless = self._harmless(loss.augmentation, run.generator("harmless"))
        if loss.outliers is None:
            return NoveltyExamples(harmless)
        # As training saw them, and about two for every three harmless images.
        rows, generator, made = self.training, run.generator("strangers"), list[Array]()
        while 3 * sum(map(len, made)) < 2 * len(harmless):
            chosen = torch.randint(len(rows), (_OUTLIER_BATCH,), generator=generator)
            outliers = loss.outliers(rows.inputs.take(chosen), generator)
            made.append(as_images(ImageTensors(*loss.augmentation(outliers, generator))).load())
        return NoveltyExamples(harmless, EncodedImages(np.concatenate(made)))

    def _harmless(self, augmentation: Augmentation, generator: torch.Generator) -> EncodedImages:
        trained = np.flatnonzero(self._trained_rows)
        rows = torch.randperm(len(trained), generator=generator)[:_HARMLESS_IMAGES]
        source = self.tensors(trained[rows.cpu().numpy()])
        chunks = (source.take(chunk) for chunk in torch.arange(len(rows)).split(_CHUNK))
        # Every other one stays as it is. Else an unchanged image would be the odd one out.
        halves = (
            half
            for chunk in chunks
            for half in (augmentation(ImageTensors(chunk[0][::2]), generator)[0], chunk[0][1::2])
        )
        return EncodedImages(np.concatenate([as_images(ImageTensors(h)).load() for h in halves]))

    def _steps_within(self, most: int) -> float:
        return min(max(_EPOCHS * len(self.data) / self.batch_size, _FEWEST_STEPS), most)


def _seconds_per_multiply_add() -> float:
    """In training, so with the backward pass."""
    rows, channels, side, repeats = 64, 64, 16, 3
    x = torch.ones(rows, channels, side, side, requires_grad=True)
    conv = Conv(channels, channels, 3, generator=torch.Generator(x.device))
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        with mixed_precision(x.device, training=True):
            loss = conv(x).sum()
        float(torch.autograd.grad(loss, [x, conv.weight])[1].sum())  # waits for a GPU
        seconds.append(time.perf_counter() - began)
    return min(seconds) / (rows * side**2 * channels**2 * 9)
