"""A pretrained network as a frozen graph: images in, features out."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any, Self

from dubito.arrays import Floats, Pixels
from dubito.data.images.framing import Framing
from dubito.data.images.pictures import Shape
from dubito.sessions import open_session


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
    """It can be pickled, and shared between threads.

    Attributes:
        name: What to call it in front of the user.
        graph: A self-contained ONNX model from `images` [row, height, width, channel] uint8,
            already framed, to `features` [row, feature] float32.
        trials: The candidates from which it was chosen, itself first. Format 1 has none.
    """

    name: str
    graph: bytes = field(repr=False)
    framing: Framing
    trials: tuple[Trial, ...] = field(default=(), repr=False)

    @property
    def shape(self) -> Shape:
        """Of the images that the graph takes."""
        return Shape(*self.framing.shape)

    @cached_property
    def digest(self) -> str:
        """Equal for equal graphs."""
        return hashlib.sha256(self.graph).hexdigest()

    def features(self, pixels: Pixels) -> Floats:
        """[feature] of one framed image. Alone, so that no batch can change how it rounds."""
        features: Floats = self._session.run(["features"], {"images": pixels[None]})[0][0]
        return features

    def to_json(self) -> dict[str, Any]:
        """Plain data, for the model file, which holds the graph beside it."""
        framing = asdict(self.framing)
        record: dict[str, Any] = {"name": self.name, "sha256": self.digest, "framing": framing}
        if self.trials or self.framing.channels != 3:
            return record | {"trials": [*map(asdict, self.trials)]}
        del framing["channels"]  # as format 1 wrote it, whose checkpoints hold a digest of this
        return record

    @classmethod
    def from_json(cls, record: Mapping[str, Any], graph: bytes) -> Self:
        """The inverse of `to_json`."""
        framing: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in record["framing"].items()
        }
        trials = tuple(Trial(**trial) for trial in record.get("trials", ()))
        return cls(record["name"], graph, Framing(**framing), trials)

    @cached_property
    def _session(self) -> Any:
        return open_session(self.graph)

    def __getstate__(self) -> dict[str, Any]:
        """The fields alone: a session cannot be pickled, and is rebuilt when needed."""
        return {part.name: getattr(self, part.name) for part in fields(self)}
