"""A pretrained network at other sizes of image than its own."""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dubito.backbones.pretrained import Pretrained
from dubito.data.images.schema import SMALLEST_SIDE

_MOST_SIZES = 16


def sizes_up_to(pretrained: Pretrained) -> list[tuple[int, int]]:
    """Heights and widths, from two steps a side up to its own. A step is whole patches."""
    own = pretrained.framing.height, pretrained.framing.width
    patch = getattr(getattr(pretrained.module, "config", None), "patch_size", 1)
    step = patch if isinstance(patch, int) else 1
    while max(own) > _MOST_SIZES * step:
        step *= 2
    sizes = []
    for longest in range(2 * step, max(own), step):
        height, width = (step * math.ceil(side * longest / (max(own) * step)) for side in own)
        if min(height, width) >= SMALLEST_SIDE:
            sizes.append((height, width))
    return [*sizes, own]


def resized(pretrained: Pretrained, size: tuple[int, int]) -> list[Pretrained]:
    """The ways to run it at this size, which differ in how a transformer finds its positions.

    Antialiasing usually serves better, but the model's own resizing may at a size that it was
    trained on, as DINOv2 was on crops of 98 pixels.
    """
    framing = pretrained.framing.scaled_to(*size)
    if framing == pretrained.framing:
        return [pretrained]
    module = pretrained.module
    if not hasattr(getattr(module, "embeddings", None), "interpolate_pos_encoding"):
        return [replace(pretrained, framing=framing)]
    return [
        replace(pretrained, framing=framing, module=_FixedPositions(module, antialias))
        for antialias in (True, False)
    ]


@final
class _FixedPositions(nn.Module):
    """A transformer for one size. Its first call resizes the position embeddings for good."""

    def __init__(self, transformer: nn.Module, antialias: bool) -> None:
        super().__init__()
        shared = {id(weight): weight for weight in transformer.parameters()}
        self.transformer = copy.deepcopy(transformer, shared)
        embeddings: Any = self.transformer.embeddings
        interpolate, tables = embeddings.interpolate_pos_encoding, list[Tensor]()

        def positions(*arguments: Any, **options: Any) -> Tensor:
            """[1, token, feature]"""
            if not tables:
                with _Antialiasing() if antialias else nullcontext():
                    tables.append(interpolate(*arguments, **options).contiguous())
            return tables[0]

        embeddings.interpolate_pos_encoding = positions
        must_ask = "interpolate_pos_encoding" in inspect.signature(embeddings.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if must_ask else {}

    def forward(self, pixels: Tensor) -> Any:
        return self.transformer(pixels, **self.options)


@final
class _Antialiasing(TorchFunctionMode):
    """Each model has its own code around `interpolate`, and none has this option."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        forced = {"antialias": True} if func is torch.nn.functional.interpolate else {}
        return func(*args, **(kwargs or {}) | forced)
