"""The four sets of images, as arrays."""

import gzip
from pathlib import Path

import numpy as np

from dubito.arrays import Array

FOREIGN = {"mnist": "fashion-mnist", "cifar10": "svhn"}  # for evaluation only

# Short of the published schedule, only the first images of these parts are used.
_REDUCED_SIZES = {("cifar10", "train"): 20_000, ("svhn", "test"): 5_000}


def load_images(folder: Path, name: str, part: str, *, whole: bool = False) -> tuple[Array, Array]:
    """The uint8 images and the labels of a set's `train` or `test` part."""
    rows = slice(None if whole else _REDUCED_SIZES.get((name, part)))
    if (archive := folder / name / f"{part}.npz").exists():
        with np.load(archive) as arrays:
            return arrays["images"][rows], arrays["labels"][rows]
    prefix = "train" if part == "train" else "t10k"
    images, labels = (
        np.frombuffer(gzip.decompress((folder / name / file).read_bytes()), np.uint8, offset=header)
        for file, header in (
            (f"{prefix}-images-idx3-ubyte.gz", 16),
            (f"{prefix}-labels-idx1-ubyte.gz", 8),
        )
    )
    return images.reshape(-1, 28, 28), labels
