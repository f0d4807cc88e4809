"""How an image is resized and cropped for a pretrained network."""

from dataclasses import dataclass, replace
from typing import Self

from PIL import Image

from dubito.errors import InputError

LARGEST_FRAME = 2048
_MOST_STRETCH = 16  # of an image's long side over its short one, beyond which it is cut first


@dataclass(frozen=True)
class Framing:
    """Resize, then keep the middle `height` x `width` pixels.

    Attributes:
        resized: The shorter side, which keeps the proportions, or a height and a width.
        resample: One of Pillow's filters.
        channels: 3 for RGB, or 1 for grey.
    """

    height: int
    width: int
    resized: int | tuple[int, int]
    resample: int = Image.Resampling.BICUBIC.value
    channels: int = 3

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise InputError(f"Images have 1 or 3 channels, not {self.channels!r}.")
        height, width = self._size_for(1, 1)
        if not (0 < self.height <= height <= LARGEST_FRAME) or not (
            0 < self.width <= width <= LARGEST_FRAME
        ):
            raise InputError(
                f"Images cannot be resized to {height} x {width} pixels and then cropped to "
                f"{self.height} x {self.width}. Choose another backbone."
            )

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of a framed image."""
        return self.height, self.width, self.channels

    def scaled_to(self, height: int, width: int) -> Self:
        """A frame of another size, around the same share of the image."""
        down, across = height / self.height, width / self.width
        resized: int | tuple[int, int]
        if isinstance(self.resized, int):
            resized = round(self.resized * max(down, across))
        else:
            resized = round(self.resized[0] * down), round(self.resized[1] * across)
        return replace(self, height=height, width=width, resized=resized)

    def applied_to(self, image: Image.Image) -> Image.Image:
        """Pixel for pixel what the Pillow processors of transformers give."""
        if isinstance(self.resized, int):  # enlarged whole, a thin strip could fill the memory
            longest = _MOST_STRETCH * min(image.size)
            image = _middle(image, min(image.height, longest), min(image.width, longest))
        height, width = self._size_for(image.height, image.width)
        return _middle(image.resize((width, height), self.resample), self.height, self.width)

    def _size_for(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.resized, int):
            return self.resized
        short = min(height, width)
        return self.resized * height // short, self.resized * width // short


def _middle(image: Image.Image, height: int, width: int) -> Image.Image:
    top, left = (image.height - height) // 2, (image.width - width) // 2
    return image.crop((left, top, left + width, top + height))
