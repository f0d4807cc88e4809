"""What a path holds: a table, or images in class folders, an .npz archive or an idx file.

Arrays of images are read in bounded memory, and nothing is unpickled.
"""

import math
import os
import re
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.lib import format as npy

from dubito.arrays import Array
from dubito.data.encoded import Schema
from dubito.data.images import FOLDER, MAX_STORED_BYTES, store
from dubito.data.pictures import KINDS, SUFFIXES, UNREAD_SUFFIXES, is_image_name
from dubito.data.table import TableSchema
from dubito.errors import InputError, listed, warn
from dubito.io.streams import BLOCK, check_unpacked_size, open_input
from dubito.io.tables import AUTOMATIC, ReadOptions, read_table, stream_table

_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}
_STRAY_STARTS = (".", "__MACOSX", "@eaDir")  # hidden files, and the thumbnails of archives and NAS
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IDX_START = re.compile(rb"\x00\x00[\x08\x09\x0b-\x0e][\x01-\x04]")  # type, axes
_IMAGE_NAMES = ("images", "x")
_DAMAGE = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, RuntimeError, ValueError)
_CLASS_NAMES = ("labels", "label")
_TARGET_NAMES = (*_CLASS_NAMES, "y", "targets", "target")


@dataclass(frozen=True, eq=False)
class Dataset:
    """The rows of one source."""

    X: pd.DataFrame | pd.Series | Array  # a table, the paths of images, or their pixels
    columns: pd.DataFrame  # where targets, groups and weights are found: of a table, all of it
    target: str | None = None  # the column that the format itself marks as the answers

    def __len__(self) -> int:
        return len(self.X)

    @property
    def has_classes(self) -> bool:
        """Whether the format says that the answers are classes, however many there are."""
        name = self.target
        return name is not None and name in _CLASS_NAMES and self.columns[name].dtype.kind != "f"

    def inputs(self, rows: slice) -> pd.DataFrame | pd.Series | Array:
        """`X` at these positions."""
        return self.X.iloc[rows] if isinstance(self.X, pd.DataFrame | pd.Series) else self.X[rows]


def holds_images(source: str | Path) -> bool:
    """Whether this is a folder, an image, an .npz file or an idx file, and so no table."""
    path = Path(source).expanduser()
    is_named_so = is_image_name(path) or path.suffix.lower() == ".npz"
    return str(source) != "-" and (path.is_dir() or is_named_so or _is_idx(path))


def read_dataset(
    source: str | Path,
    options: ReadOptions = AUTOMATIC,
    *,
    schema: Schema | None = None,
    labelled: bool = True,
) -> Dataset:
    """The whole source, with the answers unless not `labelled`. A model's schema helps to read."""
    if not holds_images(source):
        return _table(read_table(source, options, schema=_of_table(schema)), source)
    if isinstance(schema, TableSchema):
        raise InputError(
            f"This model is for a table, and {source} is a folder or a file of images. "
            "Give a table with the columns of the fit."
        )
    if given := [name for name, value in vars(options).items() if value not in (None, ())]:
        flag = given[0].replace("_", "-")
        raise InputError(f"--{flag} is for tables, and {source} holds images. Leave it out.")
    return _image_set(Path(source).expanduser(), labelled)


def stream_dataset(source: str | Path, options: ReadOptions, schema: Schema) -> Iterator[Dataset]:
    """The source without answers, in at least one part. Image files are not yet decoded."""
    if holds_images(source):
        yield read_dataset(source, options, schema=schema, labelled=False)
        return
    for frame in stream_table(source, options, schema=_of_table(schema)):
        yield _table(frame, source)


def read_images(
    path: str | os.PathLike[str], *, labelled: bool = True
) -> tuple[pd.Series | Array, pd.Series | None]:
    """`X` and `y` from class folders, an .npz file, or an idx file with its labels beside it.

    `X` is the paths in a folder, else the pixels. Without `labelled`, `y` is None.
    """
    dataset = _image_set(Path(path).expanduser(), labelled)
    assert not isinstance(dataset.X, pd.DataFrame)
    if not labelled:
        return dataset.X, None
    if dataset.target is None:
        raise InputError(f"Any of {listed(list(dataset.columns))} may be y. Name one 'labels'.")
    return dataset.X, dataset.columns[dataset.target]


def _table(frame: pd.DataFrame, source: str | Path) -> Dataset:
    """A table's paths start from its own folder, and those of a pipe from the current one."""
    path = Path(source).expanduser()
    folder = path.parent if path.is_file() else Path()
    for name in frame.columns:
        if is_image_name(name) and (folder / name).is_file():
            raise InputError(f"The first line of {source} has a path, {name}. Add --no-header.")
    frame.attrs[FOLDER] = str(folder)
    return Dataset(frame, frame)


def _of_table(schema: Schema | None) -> TableSchema | None:
    return schema if isinstance(schema, TableSchema) else None


def _image_set(path: Path, labelled: bool) -> Dataset:
    if path.is_dir():
        return _folder_set(path, labelled)
    if path.suffix.lower() == ".npz":
        return _npz_set(path, labelled)
    if not is_image_name(path):
        return _idx_set(path, labelled)
    if labelled:
        raise InputError(f"{path} is one image. Give a folder with a subfolder for each class.")
    return Dataset(pd.Series([str(path)], dtype=object), pd.DataFrame())


def _folder_set(folder: Path, labelled: bool) -> Dataset:
    """The paths in sorted order, labelled by their subfolder. An image outside those has none."""
    files = list(_files(folder, frozenset()))
    paths = [path for path in files if path.suffix.lower() in SUFFIXES]
    if not paths:
        raise InputError(f"{folder} is a folder with no {KINDS} image. Check the path.")
    if unread := [path for path in files if path.suffix.lower() in UNREAD_SUFFIXES]:
        warn(f"Passed over {len(unread):,} of the images, such as {unread[0]}: not {KINDS}.")
    places = [path.relative_to(folder).parts for path in paths]
    labels = [place[0].encode(errors="replace").decode() if place[1:] else None for place in places]
    names = sorted({*filter(None, labels)})
    if labelled and not names:
        raise InputError(
            f"The images in {folder} have no labels. Put them in a subfolder for each class, or "
            "give a table of their paths and targets."
        )
    if labelled and len(names) > 1 and {name.lower() for name in names} <= _SPLITS:
        raise InputError(
            f"The subfolders of {folder} are {' and '.join(names)}, which are splits and not "
            "classes. Give one of them."
        )
    X = pd.Series(map(str, paths), dtype=object, name="path")
    return Dataset(X, pd.DataFrame({"label": labels}, dtype=object), "label")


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


def _is_idx(path: Path) -> bool:
    """Whether the file, compressed or not, starts as an idx file does."""
    if not path.is_file():  # a pipe could not be read again
        return False
    with open_input(path) as file:
        return bool(_IDX_START.match(file.head(4)))


def _read_idx(path: Path) -> Array:
    with open_input(path) as file:
        if not _IDX_START.match(start := file.head(4)):
            raise InputError(f"{path} is not an idx file. Copy it again.")
        dtype, axes = np.dtype(_IDX_TYPES[start[2]]), start[3]
        shape = struct.unpack(f">{axes}I", file.stream.read(4 * axes))
        if file.packed_size is not None:
            size = math.prod(shape) * dtype.itemsize
            check_unpacked_size(file.name, file.packed_size, size, MAX_STORED_BYTES)
        return store(iter(partial(file.stream.read, BLOCK), b""), shape, dtype)


def _idx_set(path: Path, labelled: bool) -> Dataset:
    """The labels are in the file that is named as the images' is, but with labels and idx1."""
    if (images := _read_idx(path)).ndim < 3:
        raise InputError(f"{path} holds labels or other plain numbers. Give the file of images.")
    if not labelled:
        return Dataset(images, pd.DataFrame())
    name = re.sub(r"idx[34]", "idx1", path.name.replace("images", "labels")).removesuffix(".gz")
    beside = [path.with_name(name), path.with_name(f"{name}.gz")]
    found = [other for other in beside if other != path and other.is_file()]
    if not found:
        raise InputError(
            f"There are no labels beside {path}. Name the two files as in train-images-idx3-ubyte "
            "and train-labels-idx1-ubyte, with or without .gz."
        )
    labels = _read_idx(found[0])
    if labels.shape != (len(images),):
        raise InputError(
            f"{path} has {len(images):,} images, but {found[0]} has the shape {labels.shape}. "
            "It needs one label for each image."
        )
    return Dataset(images, _columns({"label": labels}), "label")


def _columns(arrays: dict[str, Array]) -> pd.DataFrame:
    """pandas takes text and not bytes, and only this machine's byte order."""
    columns = {
        name: x.astype(str if x.dtype.kind == "S" else x.dtype.newbyteorder("="))
        for name, x in arrays.items()
    }
    return pd.DataFrame(columns)


def _npz_set(path: Path, labelled: bool) -> Dataset:
    try:
        with open_input(path) as file, zipfile.ZipFile(file.rewound()) as archive:
            images, beside = _npz_arrays(path, archive)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"{path} is not a whole .npz file ({error}). Save it again with numpy.savez."
        ) from error
    if labelled and not beside:
        raise InputError(
            f"{path} has no array with one value for each of its {len(images):,} images. "
            "Save them as numpy.savez(path, images=X, labels=y)."
        )
    named = [name for name in beside if name.lower() in _TARGET_NAMES] or list(beside)
    return Dataset(images, _columns(beside), named[0] if len(named) == 1 else None)


class _NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]

    @classmethod
    def read(cls, member: IO[bytes]) -> Self:
        is_first_version = npy.read_magic(member) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        return cls(*read(member))


def _npz_arrays(path: Path, archive: zipfile.ZipFile) -> tuple[Array, dict[str, Array]]:
    """The images, and by name the arrays that have one value for each of them."""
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
        pieces = iter(partial(member.read, BLOCK), b"")
        if header.fortran_order:
            return store(pieces, header.shape[::-1], header.dtype).T
        return store(pieces, header.shape, header.dtype)
