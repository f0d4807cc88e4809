"""A pretrained network while it is still a PyTorch module."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, final

import numpy as np
import torch
from torch import Tensor, nn

from dubito.arrays import Floats, Pixels
from dubito.data.images.framing import Framing
from dubito.errors import InputError, gist

_MOST_FEATURES = 8192


@dataclass(frozen=True, eq=False)
class Pretrained:
    """A module that is ours to change, and the input that it expects."""

    name: str
    module: nn.Module  # [row, channel, height, width] -> features, or an output of transformers
    framing: Framing
    mean: tuple[float, ...] = (0.0,)  # of each channel or of all, where white is 1
    std: tuple[float, ...] = (1.0,)
    revision: str | None = None  # the commit, if it came from the hub
    keeps_size: bool = False  # unless a latency budget needs a smaller one

    @cached_property
    def network(self) -> "PixelsToFeatures":
        return PixelsToFeatures(self)

    def features(self, pixels: Pixels) -> Floats:
        """[row, feature] of framed images, as PyTorch computes them."""
        rows, height, width, channels = pixels.shape
        try:
            with torch.no_grad():
                features: Floats = self.network(torch.tensor(pixels, device="cpu")).numpy()
            if len(features) != rows or not 0 < features.shape[1] <= _MOST_FEATURES:
                raise ValueError(f"it gave features of shape {features.shape}")
            if pixels.any() and not np.isfinite(features).all():  # a blank only tries the shape
                raise ValueError("it gave features that are not finite")
        except Exception as error:
            raise InputError(
                f"The backbone {self.name} failed on a batch of shape "
                f"{(rows, channels, height, width)}: {gist(error)}. It must give each image a "
                f"vector of at most {_MOST_FEATURES:,} features. If it needs another size, give "
                "--image-size (image_size)."
            ) from error
        return features


@final
class PixelsToFeatures(nn.Module):
    """The whole of a backbone's graph: normalisation, the network and pooling."""

    mean: Tensor
    std: Tensor

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__()
        self.network = pretrained.module
        self.register_buffer("mean", 255 * torch.tensor(pretrained.mean).view(-1, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(pretrained.std).view(-1, 1, 1))
        self.to("cpu", torch.float32).eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        """[row, height, width, channel] uint8 -> [row, feature]"""
        pixels = (images.float().permute(0, 3, 1, 2) - self.mean) / self.std
        return _pooled(self.network(pixels.contiguous())).float()


def _pooled(output: Any) -> Tensor:
    """[row, feature] from vectors, tokens [row, token, feature] or maps [row, feature, y, x]."""
    for name in ("image_embeds", "pooler_output", "last_hidden_state"):
        if (part := getattr(output, name, None)) is not None:
            return _pooled(part)
    if not isinstance(output, Tensor):
        raise TypeError(f"it gave a {type(output).__name__}, not a tensor of features")
    match output.ndim:
        case 2:
            return output
        case 3:
            return output.mean(1)
        case 4:
            return output.mean((2, 3))
    raise TypeError(f"it gave a tensor of shape {tuple(output.shape)}, not [image, feature]")
