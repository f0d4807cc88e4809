"""What the model knows about its images."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dubito.data.encoded import EncodedImages


@dataclass(frozen=True)
class ImageSchema:
    """The size and the channels to which every image is converted."""

    height: int
    width: int
    channels: int

    def read(self, X: Any) -> tuple[EncodedImages, pd.Index]:
        """The caller's images as pixels, and their index."""
        pixels = X.reshape(len(X), self.height, self.width, self.channels)
        return EncodedImages(pixels), pd.RangeIndex(len(X))

    def blank(self) -> EncodedImages:
        """One black image."""
        return EncodedImages(np.zeros((1, self.height, self.width, self.channels), np.uint8))

    def describe(self) -> list[tuple[str, str, str]]:
        """As a table's schema describes its columns."""
        return [("images", "image", f"{self.height} x {self.width}")]
