"""The idx files in which MNIST and its kin are published."""

import math
import re
import struct
from functools import partial
from pathlib import Path

import numpy as np

from dubito.arrays import Array
from dubito.data.images.storage import BLOCK, MAX_STORED_BYTES, store
from dubito.data.sources import check_unpacked_size, open_source
from dubito.errors import InputError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_START = re.compile(rb"\x00\x00[\x08\x09\x0b-\x0e][\x01-\x04]")  # then the type, and the axes


def is_idx(path: Path) -> bool:
    """Going by the content, packed or not."""
    if not path.is_file():  # a pipe could not be read again
        return False
    with open_source(path) as source:
        return bool(_START.match(source.head(4)))


def read_idx(path: Path) -> Array:
    """The one array of the file."""
    with open_source(path) as source:
        if not _START.match(start := source.head(4)):
            raise InputError(f"{path} is not an idx file. Copy it again.")
        dtype, axes = np.dtype(_TYPES[start[2]]), start[3]
        lengths = source.stream.read(4 * axes)
        if len(lengths) < 4 * axes:
            raise EOFError("it ends within its header")
        shape = struct.unpack(f">{axes}I", lengths)
        if source.packed_size is not None:
            size = math.prod(shape) * dtype.itemsize
            check_unpacked_size(source.name, source.packed_size, size, MAX_STORED_BYTES)
        return store(iter(partial(source.stream.read, BLOCK), b""), shape, dtype)


def read_idx_images(path: Path) -> Array:
    """[image, height, width, ...]"""
    images = read_idx(path)
    if images.ndim < 3:
        raise InputError(f"{path} holds labels or other plain numbers. Give the file of images.")
    return images


def read_labels_beside(path: Path, images: int) -> Array:
    """[image] from the file that is named as the images' is, but with labels and idx1."""
    name = re.sub(r"idx[34]", "idx1", path.name.replace("images", "labels")).removesuffix(".gz")
    beside = [path.with_name(name), path.with_name(f"{name}.gz")]
    found = [other for other in beside if other != path and other.is_file()]
    if not found:
        raise InputError(
            f"There are no labels beside {path}. Name the two files as in train-images-idx3-ubyte "
            "and train-labels-idx1-ubyte, with or without .gz."
        )
    labels = read_idx(found[0])
    if labels.shape != (images,):
        raise InputError(
            f"{path} has {images:,} images, but {found[0]} has the shape {labels.shape}. "
            "It needs one label for each image."
        )
    return labels.astype(labels.dtype.newbyteorder("="))
