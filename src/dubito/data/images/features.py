"""What the model knows about images that it sees through a backbone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from dubito.arrays import Array, Floats, Pixels
from dubito.data.encoded import FARTHEST, EncodedTable, TableLayout
from dubito.data.images.backbone import Backbone
from dubito.data.images.collection import find_images
from dubito.data.images.pictures import FULL_WHITE, Shape
from dubito.data.images.statistics import pixel_statistics
from dubito.errors import InputError


@dataclass(frozen=True)
class EncodedFeatures(EncodedTable):
    """A table whose columns mean nothing one by one."""

    statistics: Floats | None = None  # [row, statistic] of the pixels, which are not kept

    def take(self, rows: Array | slice) -> Self:
        statistics = None if self.statistics is None else self.statistics[rows]
        return type(self)(self.numbers[rows], self.codes[rows], self.layout, statistics)


@dataclass(frozen=True, eq=False)
class FeatureSchema:
    """Each image becomes a row of numbers: (backbone's features - `centre`) / `scale`."""

    backbone: Backbone
    centre: Floats = field(repr=False)  # [feature] float32
    scale: float
    column: str | None = None  # that held the paths, if a table did
    white: int = FULL_WHITE  # of images that have 16 bits

    kind: ClassVar[str] = "features"

    @classmethod
    def infer(cls, backbone: Backbone, features: Floats, column: str | None) -> Self:
        """From the training images' `features` [row, feature].

        All share one scale: a backbone's quiet features are noise, which standardising amplifies.
        """
        if not np.isfinite(features).all() or (features == features[0]).all():
            raise InputError(
                f"The backbone {backbone.name} gives features that are not finite, or gives every "
                "image the same features. Check that the images differ, or choose another."
            )
        centre = features.mean(axis=0, dtype=np.float64)
        return cls(backbone, centre.astype(np.float32), float((features - centre).std()), column)

    @property
    def shape(self) -> Shape:
        """Of every image that the backbone sees."""
        return self.backbone.shape

    @property
    def network_input(self) -> tuple[str, int]:
        """What enters the network, and how many of them."""
        return "features", len(self.centre)

    def read(self, X: Any) -> tuple[EncodedFeatures, pd.Index]:
        """The features of the caller's images, and their index."""
        images = replace(find_images(X, self.column), white=self.white)
        return self.encode_frames(images.framed(self.backbone.framing)), images.index

    def encode_frames(self, frames: Iterable[Pixels]) -> EncodedFeatures:
        """From images [height, width, 3] that are already framed."""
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

    def passed_through(self, X: Any) -> dict[str, Any]:
        """What an output should show of each row: the path, if there is one."""
        return find_images(X, self.column).shown()

    def blank(self) -> EncodedFeatures:
        """One black image. Each call runs the backbone, so timing it gives that latency."""
        return self.encode_frames([np.zeros(self.shape, np.uint8)])

    def describe(self) -> list[tuple[str, str, str]]:
        """A name, a kind and a remark, as a table's schema gives for each column."""
        height, width, _ = self.shape
        remark = f"{height} x {width}, as {len(self.centre):,} features of {self.backbone.name}"
        remark += "".join(f" in {chosen.precision}" for chosen in self.backbone.trials[:1])
        return [(self.column or "images", "image", remark)]

    def to_json(self) -> dict[str, Any]:
        """Plain data, for the model file, which holds the backbone's graph beside it."""
        return {
            "backbone": self.backbone.to_json(),
            "centre": self.centre.tolist(),
            "scale": self.scale,
            "column": self.column,
        } | ({} if self.white == FULL_WHITE else {"white": self.white})

    @classmethod
    def from_json(cls, record: Mapping[str, Any], graph: bytes) -> Self:
        """The inverse of `to_json`."""
        backbone = Backbone.from_json(record["backbone"], graph)
        centre = np.array(record["centre"], np.float32)
        white = max(record.get("white", FULL_WHITE), 255)
        return cls(backbone, centre, float(record["scale"]), record["column"], white)
