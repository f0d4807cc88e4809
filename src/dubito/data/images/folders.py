"""The images in a folder, and the labels that its subfolders give them."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from dubito.data.images.pictures import KINDS, SUFFIXES, UNREAD_SUFFIXES
from dubito.errors import DubitoWarning, InputError

_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}
_STRAY_STARTS = (".", "__MACOSX", "@eaDir")  # hidden files, and the thumbnails of archives and NAS


def list_images(folder: Path) -> tuple[pd.Series, pd.Series]:
    """The paths in sorted order, and the subfolder of each. An image outside them has none."""
    files = list(_files(folder, frozenset()))
    paths = [path for path in files if path.suffix.lower() in SUFFIXES]
    if not paths:
        raise InputError(f"{folder} is a folder with no {KINDS} image. Check the path.")
    if unread := [path for path in files if path.suffix.lower() in UNREAD_SUFFIXES]:
        message = f"Passed over {len(unread):,} of the images, such as {unread[0]}: not {KINDS}."
        warnings.warn(message, DubitoWarning, stacklevel=2)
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
