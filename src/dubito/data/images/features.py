"""What the model knows about images that it sees through a backbone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from dubito.arrays import Floats
from dubito.data.encoded import FARTHEST, EncodedTable, TableLayout
from dubito.data.images.backbone import Backbone
from dubito.data.images.collection import find_images
from dubito.data.images.pictures import Shape
from dubito.errors import InputError


class EncodedFeatures(EncodedTable):
    """A table whose columns mean nothing one by one."""


@dataclass(frozen=True, eq=False)
class FeatureSchema:
    """Each image becomes a row of numbers: (backbone's features - `centre`) / `scale`."""

    backbone: Backbone
    centre: Floats = field(repr=False)  # [feature] float32
    scale: float
    column: str | None = None  # that held the paths, if a table did

    kind: ClassVar[str] = "features"

    @classmethod
    def infer(cls, backbone: Backbone, features: Floats, column: str | None) -> Self:
        """From the training images' `features` [row, feature].

        All share one scale: a backbone's quiet features are noise, which standardising amplifies.
        """
        if not np.isfinite(features).all():
            raise InputError(
                f"The backbone {backbone.name} gives features that are not finite. Choose another."
            )
        if (features == features[0]).all():
            raise InputError(
                f"The backbone {backbone.name} gives every image the same features. Check that "
                "the images differ, or choose another."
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
        images = find_images(X, self.column)
        rows = [self.backbone.features(pixels) for pixels in images.framed(self.backbone.framing)]
        return self.encode(np.reshape(rows, (len(images), len(self.centre)))), images.index

    def encode(self, features: Floats) -> EncodedFeatures:
        """From what the backbone gave: [row, feature]."""
        numbers = (features.astype(np.float32) - self.centre) / np.float32(self.scale)
        layout = TableLayout((self.column or "images",) * len(self.centre), (), ())
        codes = numbers[:, :0].astype(np.int64)
        return EncodedFeatures(numbers.clip(-FARTHEST, FARTHEST), codes, layout)

    def passed_through(self, X: Any) -> dict[str, Any]:
        """What an output should show of each row: the path, if there is one."""
        return find_images(X, self.column).shown()

    def blank(self) -> EncodedFeatures:
        """One black image. Each call runs the backbone, so timing it gives that latency."""
        return self.encode(self.backbone.features(np.zeros(self.shape, np.uint8))[None])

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
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any], graph: bytes) -> Self:
        """The inverse of `to_json`."""
        backbone = Backbone.from_json(record["backbone"], graph)
        centre = np.array(record["centre"], np.float32)
        return cls(backbone, centre, float(record["scale"]), record["column"])
