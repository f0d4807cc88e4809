"""Reading a Hugging Face image processor, so that prediction can do without it."""

from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from dubito.backbones.pretrained import Pretrained
from dubito.data.images.framing import Framing
from dubito.errors import InputError

_UNCROPPED_FROM = 384  # pixels; ConvNeXt's rule, which ResNet shares
_TOLERANCE = 2 / 255  # on average: torchvision's processors resize a little unlike Pillow


def as_preprocessed(name: str, module: nn.Module, processor: Any) -> Pretrained:
    """`module` with the resizing and normalisation of `processor`, if they can be reproduced."""
    white = 255 * processor.rescale_factor if getattr(processor, "do_rescale", False) else 255
    mean, std = 0.0, 1.0
    if getattr(processor, "do_normalize", False):
        mean, std = processor.image_mean, processor.image_std
    framing = _framing(processor)
    if framing is not None:
        means, stds = (tuple((np.ravel(part) / white).tolist()) for part in (mean, std))
        pretrained = Pretrained(name, module, framing, means, stds)
        if _agrees(pretrained, processor):
            return pretrained
    raise InputError(
        f"The backbone {name} prepares images in a way that dubito cannot reproduce "
        f"({type(processor).__name__}). Choose another, or pass a torch.nn.Module that does its "
        "own preparation."
    )


def _framing(processor: Any) -> Framing | None:
    size = getattr(processor, "size", None) or {}
    resized: Any = size.get("shortest_edge") or (size.get("height"), size.get("width"))
    if resized == (None, None):
        return None
    frame: Any = (resized, resized) if isinstance(resized, int) else resized
    if getattr(processor, "crop_pct", None) and isinstance(resized, int):
        resized = int(resized / processor.crop_pct) if resized < _UNCROPPED_FROM else frame
    elif getattr(processor, "do_center_crop", False):
        frame = processor.crop_size["height"], processor.crop_size["width"]
    height, width = frame
    return Framing(height, width, resized, int(processor.resample))


def _agrees(pretrained: Pretrained, processor: Any) -> bool:
    """On an oblong of coloured patches, where any other crop or scale would show."""
    patches = np.random.default_rng(0).integers(256, size=(12, 17, 3), dtype=np.uint8)
    probe = Image.fromarray(patches).resize((510, 360), Image.Resampling.BILINEAR)
    theirs = np.asarray(processor(images=probe)["pixel_values"][0]).transpose(1, 2, 0)
    ours = np.asarray(pretrained.framing.applied_to(probe)) / 255
    if theirs.shape != ours.shape:
        return False
    return bool(np.abs(theirs * pretrained.std + pretrained.mean - ours).mean() < _TOLERANCE)
