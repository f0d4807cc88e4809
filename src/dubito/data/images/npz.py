"""NumPy's .npz archives, read in bounded memory and without unpickling anything."""

import math
import tokenize
import zipfile
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.lib import format as npy

from dubito.arrays import Array
from dubito.data.images.storage import BLOCK, MAX_STORED_BYTES, store
from dubito.data.names import listed
from dubito.data.sources import check_unpacked_size, open_source
from dubito.errors import InputError

_IMAGE_NAMES = ("images", "x")
_DAMAGE = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, RuntimeError, ValueError)


@dataclass(frozen=True)
class _Header:
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]

    @classmethod
    def read(cls, member: IO[bytes]) -> Self:
        is_first_version = npy.read_magic(member) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        return cls(*read(member))

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_npz(path: Path) -> tuple[Array, dict[str, Array]]:
    """The images, and by name the arrays that have one value for each of them."""
    with open_source(path) as source:
        try:
            with zipfile.ZipFile(source.rewound()) as archive:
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
                headers[name.removesuffix(".npy")] = _Header.read(member)
    if pickled := [name for name, header in headers.items() if header.dtype.hasobject]:
        raise InputError(
            f"{path} holds Python objects in {listed(pickled)}, and unpickling them could run "
            "code. Save only arrays of numbers or of text."
        )
    images = _images_name(path, headers)
    count = headers[images].shape[0]
    beside = [name for name, header in headers.items() if header.shape in ((count,), (count, 1))]
    size = sum(headers[name].size for name in (images, *beside))
    check_unpacked_size(str(path), path.stat().st_size, size, MAX_STORED_BYTES)
    return _array(archive, images), {name: _array(archive, name).ravel() for name in beside}


def _images_name(path: Path, headers: dict[str, _Header]) -> str:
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
        header = _Header.read(member)
        pieces = iter(partial(member.read, BLOCK), b"")
        if header.fortran_order:
            return store(pieces, header.shape[::-1], header.dtype).T
        return store(pieces, header.shape, header.dtype)
