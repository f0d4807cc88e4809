"""Telling when a set of images would do better on a pretrained network."""

import numpy as np

from dubito.data.encoded import Encoded, EncodedImages

_FEW_IMAGES = 5_000
_SMALLEST_SIDE = 32
_GLANCE = 64  # images
_MOST_FLAT = 0.5  # share of pixels that equal their neighbour; digits and drawings have more


def backbone_advice(inputs: Encoded) -> list[str]:
    """A sentence if these are few photographs, and else none."""
    if not isinstance(inputs, EncodedImages) or len(inputs) > _FEW_IMAGES:
        return []
    if max(inputs.shape[:2]) < _SMALLEST_SIDE:
        return []
    pixels = inputs.take(slice(None, None, 1 + len(inputs) // _GLANCE)).load()
    flat = (pixels[:, :, 1:] == pixels[:, :, :-1]).all(axis=3).mean(axis=(1, 2))
    if np.median(flat) > _MOST_FLAT:
        return []
    return [
        f"{len(inputs):,} photographs are few to learn from scratch. A pretrained network usually "
        "does far better: add --backbone facebook/dinov2-small (in Python, backbone)."
    ]
