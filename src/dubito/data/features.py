"""Images that the model sees through a backbone, which makes each a row of features."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import pandas as pd

from dubito.arrays import Array, Floats, Ints, Pixels
from dubito.data.encoded import (
    FARTHEST,
    Encoded,
    EncodedImages,
    EncodedTable,
    Learned,
    TableLayout,
)
from dubito.data.images import Images, ImageSize, PictureSchema, checked_size, find_images
from dubito.data.pictures import FULL_WHITE, Framing, Shape, pixel_statistics
from dubito.errors import InputError
from dubito.sessions import open_session

_FEWEST_EXTRACTED = 32  # images, whatever the time limit


@dataclass(frozen=True)
class Trial:
    """A candidate for the backbone. What the search had no need to measure is None."""

    model: str
    height: int
    width: int
    precision: str
    multiply_adds: int  # for one image
    latency_ms: float | None
    nll: float | None  # of a linear model, on held-out images
    auroc: float | None  # against images of classes, or of targets, that were left out

    def __str__(self) -> str:
        return f"{self.model} at {self.height} x {self.width} in {self.precision}"


@dataclass(frozen=True, eq=False)
class Backbone:
    """A pretrained network as a frozen graph. It can be pickled, and shared between threads.

    Attributes:
        name: What to call it in front of the user.
        graph: A self-contained ONNX model from `images` [row, height, width, channel] uint8,
            already framed, to `features` [row, feature] float32.
        trials: The candidates from which it was chosen, itself first.
    """

    name: str
    graph: bytes = field(repr=False)
    framing: Framing
    trials: tuple[Trial, ...] = field(default=(), repr=False)

    @property
    def shape(self) -> Shape:
        """The size of the images that the graph takes."""
        return Shape(*self.framing.shape)

    @cached_property
    def digest(self) -> str:
        """Equal for equal graphs."""
        return hashlib.sha256(self.graph).hexdigest()

    def features(self, pixels: Pixels) -> Floats:
        """[feature] of one framed image. It runs alone, since a batch would change the rounding."""
        features: Floats = self._session.run(["features"], {"images": pixels[None]})[0][0]
        return features

    @cached_property
    def _session(self) -> Any:
        return open_session(self.graph)

    def __getstate__(self) -> dict[str, Any]:
        """The fields alone: a session cannot be pickled, and is rebuilt when needed."""
        return {part.name: getattr(self, part.name) for part in fields(self)}


class Extractor(Protocol):
    """Runs images through a backbone."""

    def __call__(
        self, images: Images, targets: Array, size: tuple[int, int] | None, fewest: int
    ) -> tuple[Backbone, Floats, Floats]:
        """The backbone, and the features and `pixel_statistics` of the first images.

        It extracts at least `fewest`, and as many more as time allows.
        """


@dataclass(frozen=True)
class EncodedFeatures(EncodedTable):
    """A backbone's features as a table. Its columns have no names, and are not judged singly."""

    statistics: Floats | None = None  # [row, statistic] of the pixels, which are not kept
    has_named_columns: ClassVar[bool] = False

    def take(self, rows: Array | slice) -> Self:
        statistics = None if self.statistics is None else self.statistics[rows]
        return type(self)(self.numbers[rows], self.codes[rows], self.layout, statistics)


@dataclass(frozen=True, eq=False)
class FeatureSchema(PictureSchema):
    """Each image becomes a row of numbers: (backbone's features - `centre`) / `scale`.

    All features share one scale, since standardising each would amplify the quiet, noisy ones.
    """

    backbone: Backbone = field()
    centre: Floats = field(repr=False)  # [feature] float32
    scale: float
    column: str | None = None
    white: int = FULL_WHITE

    kind: ClassVar[str] = "features"

    @property
    def shape(self) -> Shape:
        return self.backbone.shape

    @property
    def network_input(self) -> tuple[str, int]:
        return "features", len(self.centre)

    def read(self, X: Any) -> tuple[EncodedFeatures, pd.Index]:
        images = replace(find_images(X, self.column), white=self.white)
        return self.encode_frames(images.framed(self.backbone.framing)), images.index

    def encode_frames(self, frames: Iterable[Pixels]) -> EncodedFeatures:
        features = [np.empty((0, len(self.centre)), np.float32)]
        statistics = [pixel_statistics(np.empty((0, *self.shape), np.uint8))]
        for pixels in frames:
            features.append(self.backbone.features(pixels)[None])
            statistics.append(pixel_statistics(pixels[None]))
        return self.encode(np.vstack(features), np.vstack(statistics))

    def encode(self, features: Floats, statistics: Floats) -> EncodedFeatures:
        """From what the backbone gave [row, feature], and the same frames' `pixel_statistics`."""
        numbers = (features.astype(np.float32) - self.centre) / np.float32(self.scale)
        layout = TableLayout((self.column or "images",) * len(self.centre), (), ())
        codes = numbers[:, :0].astype(np.int64)
        return EncodedFeatures(numbers.clip(-FARTHEST, FARTHEST), codes, layout, statistics)

    def describe(self) -> list[tuple[str, str, str]]:
        height, width, _ = self.shape
        remark = f"{height} x {width}, as {len(self.centre):,} features of {self.backbone.name}"
        remark += "".join(f" in {chosen.precision}" for chosen in self.backbone.trials[:1])
        return [(self.column or "images", "image", remark)]

    def trace(self, inputs: dict[str, Any]) -> Encoded:
        frames = inputs[EncodedImages.feed]
        shapes = {"features": (frames.shape[0], len(self.centre))}
        (features,) = frames.graph.call(self.backbone.graph, {"images": frames}, shapes)
        return self.encode(features, pixel_statistics(frames))


def learn_features(
    images: Images,
    image_size: ImageSize | None,
    extractor: Extractor,
    targets: Array,
    strata: Ints | None,
) -> tuple[Learned, Ints]:
    """The features of as many images as time allows, and the positions of those images."""
    order, fewest = _stratified_order(len(images), strata)
    size, images = checked_size(image_size), images.with_white_level()
    backbone, features, statistics = extractor(images.take(order), targets[order], size, fewest)
    if not np.isfinite(features).all() or (features == features[0]).all():
        raise InputError(
            f"The backbone {backbone.name} gives features that are not finite, or gives every "
            "image the same features. Check that the images differ, or choose another."
        )
    reached = order[: len(features)]
    features, statistics = (rows[np.argsort(reached)] for rows in (features, statistics))
    centre = features.mean(axis=0, dtype=np.float64)
    scale = float((features - centre).std())
    schema = FeatureSchema(backbone, centre.astype(np.float32), scale, images.column, images.white)
    notes = []
    if len(reached) < len(images):
        notes.append(
            f"time_limit let only {len(reached):,} of the {len(images):,} images through the "
            "backbone, and the model learned from those. To use them all, raise it."
        )
    return Learned(schema, schema.encode(features, statistics), notes), np.sort(reached)


def _stratified_order(rows: int, strata: Ints | None) -> tuple[Ints, int]:
    """An order in which every prefix is a stratified sample, and the least length to train on."""
    order = np.random.default_rng(0).permutation(rows)
    if strata is None:
        return order, _FEWEST_EXTRACTED
    by_class = pd.Series(strata[order]).groupby(strata[order])
    # Two rows of every class come first, and then each class in proportion.
    place = (by_class.cumcount() - 1).clip(lower=0) / by_class.transform("size")
    return order[np.argsort(place, kind="stable")], max(2 * by_class.ngroups, _FEWEST_EXTRACTED)
