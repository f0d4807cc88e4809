"""Sets of images on disk: class folders, NumPy's .npz archives and MNIST's idx files.

Arrays are read in bounded memory, and nothing is unpickled.
"""

import math
import re
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.lib import format as npy

from dubito.arrays import Array
from dubito.data.images.collection import MAX_STORED_BYTES, store
from dubito.data.images.pictures import KINDS, SUFFIXES, UNREAD_SUFFIXES
from dubito.data.names import listed, warn
from dubito.errors import InputError
from dubito.io.streams import check_unpacked_size, open_input

_BLOCK = 2**20
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}
_STRAY_STARTS = (".", "__MACOSX", "@eaDir")  # hidden files, and the thumbnails of archives and NAS
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IDX_START = re.compile(rb"\x00\x00[\x08\x09\x0b-\x0e][\x01-\x04]")  # type, axes
_IMAGE_NAMES = ("images", "x")
_DAMAGE = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, RuntimeError, ValueError)


def list_images(folder: Path) -> tuple[pd.Series, pd.Series]:
    """The paths in sorted order, and the subfolder of each. An image outside them has none."""
    files = list(_files(folder, frozenset()))
    paths = [path for path in files if path.suffix.lower() in SUFFIXES]
    if not paths:
        raise InputError(f"{folder} is a folder with no {KINDS} image. Check the path.")
    if unread := [path for path in files if path.suffix.lower() in UNREAD_SUFFIXES]:
        warn(f"Passed over {len(unread):,} of the images, such as {unread[0]}: not {KINDS}.")
    places = [path.relative_to(folder).parts for path in paths]
    labels = [place[0].encode(errors="replace").decode() if place[1:] else None for place in places]
    return (
        pd.Series([str(path) for path in paths], dtype=object, name="path"),
        pd.Series(labels, dtype=object, name="label"),
    )


def check_classes(folder: Path, labels: pd.Series) -> None:
    """Refuses subfolders that cannot be meant as labels."""
    names = sorted(set(labels.dropna()))
    if not names:
        raise InputError(
            f"The images in {folder} have no labels. Put them in a subfolder for each class, or "
            "give a table of their paths and targets."
        )
    if len(names) > 1 and {name.lower() for name in names} <= _SPLITS:
        raise InputError(
            f"The subfolders of {folder} are {' and '.join(names)}, which are splits and not "
            "classes. Give one of them."
        )


def _files(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:  # a link back up
        return
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"The folder {folder} cannot be read: {error.strerror}.") from error
    for entry in entries:
        if not entry.name.startswith(_STRAY_STARTS):
            yield from _files(entry, ancestors | {real}) if entry.is_dir() else [entry]


def is_idx(path: Path) -> bool:
    """Whether the file, compressed or not, starts as an idx file does."""
    if not path.is_file():  # a pipe could not be read again
        return False
    with open_input(path) as file:
        return bool(_IDX_START.match(file.head(4)))


def read_idx(path: Path) -> Array:
    """The one array of the file."""
    with open_input(path) as file:
        if not _IDX_START.match(start := file.head(4)):
            raise InputError(f"{path} is not an idx file. Copy it again.")
        dtype, axes = np.dtype(_IDX_TYPES[start[2]]), start[3]
        shape = struct.unpack(f">{axes}I", file.stream.read(4 * axes))
        if file.packed_size is not None:
            size = math.prod(shape) * dtype.itemsize
            check_unpacked_size(file.name, file.packed_size, size, MAX_STORED_BYTES)
        return store(iter(partial(file.stream.read, _BLOCK), b""), shape, dtype)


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


class _NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]

    @classmethod
    def read(cls, member: IO[bytes]) -> Self:
        is_first_version = npy.read_magic(member) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        return cls(*read(member))


def read_npz(path: Path) -> tuple[Array, dict[str, Array]]:
    """The images, and by name the arrays that have one value for each of them."""
    with open_input(path) as file:
        try:
            with zipfile.ZipFile(file.rewound()) as archive:
                return _contents(path, archive)
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(
                f"{path} is not a whole .npz file ({error}). Save it again with numpy.savez."
            ) from error


def _contents(path: Path, archive: zipfile.ZipFile) -> tuple[Array, dict[str, Array]]:
    headers = {}
    for name in archive.namelist():
        if name.endswith(".npy"):
            with archive.open(name) as member:
                headers[name.removesuffix(".npy")] = _NpyHeader.read(member)
    if pickled := [name for name, header in headers.items() if header.dtype.hasobject]:
        raise InputError(
            f"{path} holds Python objects in {listed(pickled)}, and unpickling them could run "
            "code. Save only arrays of numbers or of text."
        )
    images = _images_name(path, headers)
    count = headers[images].shape[0]
    beside = [name for name, header in headers.items() if header.shape in ((count,), (count, 1))]
    size = sum(math.prod(headers[n].shape) * headers[n].dtype.itemsize for n in (images, *beside))
    check_unpacked_size(str(path), path.stat().st_size, size, MAX_STORED_BYTES)
    return _array(archive, images), {name: _array(archive, name).ravel() for name in beside}


def _images_name(path: Path, headers: dict[str, _NpyHeader]) -> str:
    stacks = [name for name, header in headers.items() if len(header.shape) >= 3]
    found = [name for name in stacks if name.lower() in _IMAGE_NAMES] or stacks
    if len(found) != 1:
        held = ", ".join(f"{name} {header.shape}" for name, header in headers.items()) or "nothing"
        raise InputError(
            f"{path} needs one array of images, (n, height, width) or (n, height, width, "
            f"channels), and holds {held}. Save them as numpy.savez(path, images=X, labels=y)."
        )
    return found[0]


def _array(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(f"{name}.npy") as member:
        header = _NpyHeader.read(member)
        pieces = iter(partial(member.read, _BLOCK), b"")
        if header.fortran_order:
            return store(pieces, header.shape[::-1], header.dtype).T
        return store(pieces, header.shape, header.dtype)
