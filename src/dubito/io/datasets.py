"""What a path holds, be it a table or images: inputs, and the columns beside them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import pandas as pd

from dubito.arrays import Array
from dubito.data.images.collection import FOLDER
from dubito.data.images.pictures import is_image_name
from dubito.data.inputs import Schema
from dubito.data.names import listed
from dubito.data.schema import TableSchema
from dubito.errors import InputError
from dubito.io.images import (
    check_classes,
    is_idx,
    list_images,
    read_idx,
    read_labels_beside,
    read_npz,
)
from dubito.io.tables import AUTOMATIC, ReadOptions, read_table, stream_table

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

    def take(self, rows: slice) -> Self:
        """The rows at these positions."""
        X = self.X.iloc[rows] if isinstance(self.X, pd.DataFrame | pd.Series) else self.X[rows]
        return replace(self, X=X, columns=self.columns.iloc[rows])


def holds_images(source: str | Path) -> bool:
    """Whether this is a folder, an image, an .npz file or an idx file, and so no table."""
    path = Path(source).expanduser()
    is_named_so = is_image_name(path) or path.suffix.lower() == ".npz"
    return str(source) != "-" and (path.is_dir() or is_named_so or is_idx(path))


def read_dataset(
    source: str | Path,
    options: ReadOptions = AUTOMATIC,
    *,
    schema: Schema | None = None,
    labelled: bool = True,
) -> Dataset:
    """The whole source, with the answers unless not `labelled`. A model's schema helps to read."""
    if holds_images(source):
        _check_images_fit(source, options, schema)
        return _image_set(Path(source).expanduser(), labelled)
    return _table(read_table(source, options, schema=_of_table(schema)), source)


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


def _image_set(path: Path, labelled: bool) -> Dataset:
    if path.is_dir():
        paths, labels = list_images(path)
        if labelled:
            check_classes(path, labels)
        return Dataset(paths, labels.to_frame(), "label")
    if path.suffix.lower() == ".npz":
        return _npz_set(path, labelled)
    if is_image_name(path):
        if labelled:
            raise InputError(f"{path} is one image. Give a folder with a subfolder for each class.")
        return Dataset(pd.Series([str(path)], dtype=object), pd.DataFrame())
    if (images := read_idx(path)).ndim < 3:
        raise InputError(f"{path} holds labels or other plain numbers. Give the file of images.")
    if not labelled:
        return Dataset(images, pd.DataFrame())
    return Dataset(images, pd.DataFrame({"label": read_labels_beside(path, len(images))}), "label")


def _npz_set(path: Path, labelled: bool) -> Dataset:
    images, beside = read_npz(path)
    if labelled and not beside:
        raise InputError(
            f"{path} has no array with one value for each of its {len(images):,} images. "
            "Save them as numpy.savez(path, images=X, labels=y)."
        )
    # pandas takes text and not bytes, and only this machine's byte order.
    own = {n: str if x.dtype.kind == "S" else x.dtype.newbyteorder("=") for n, x in beside.items()}
    columns = pd.DataFrame({name: values.astype(own[name]) for name, values in beside.items()})
    named = [name for name in beside if name.lower() in _TARGET_NAMES] or list(beside)
    return Dataset(images, columns, named[0] if len(named) == 1 else None)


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


def _check_images_fit(source: str | Path, options: ReadOptions, schema: Schema | None) -> None:
    if _of_table(schema) is not None:
        raise InputError(
            f"This model is for a table, and {source} is a folder or a file of images. "
            "Give a table with the columns of the fit."
        )
    if given := [name for name, value in vars(options).items() if value not in (None, ())]:
        flag = given[0].replace("_", "-")
        raise InputError(f"--{flag} is for tables, and {source} holds images. Leave it out.")
