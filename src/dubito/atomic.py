"""Writes that leave the old file whole if the disk fills or the process dies."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from dubito.errors import InputError

_WAITS = (0.05, 0.2, 0.5, 1.0, 2.0)  # seconds


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse now a path that `replacing` would refuse after the work is done."""
    if scratch := _scratch_folder(path):
        scratch.cleanup()


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Make `content` the file at `path`, in one step."""
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends without an exception."""
    scratch, destination = _scratch_folder(path), Path(os.path.realpath(path))  # keeps a symlink
    try:
        if scratch is None:
            with Path(path).open("wb") as stream:
                yield stream
            return
        with scratch:
            draft = Path(scratch.name, "draft")
            with draft.open("wb") as file:
                with suppress(OSError):  # there may be no old file, or no modes on this disk
                    shutil.copymode(destination, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            _rename(draft, destination)
    except OSError as error:
        if error.errno and (error.filename is None or error.filename2):  # as for a full disk
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise


def _scratch_folder(path: str | os.PathLike[str]) -> TemporaryDirectory[str] | None:
    """Beside the file, since a rename is atomic only on one file system. None for a pipe or device.

    A folder and not a temporary file, which would not get the user's usual permissions.
    """
    destination, fault = Path(os.path.realpath(path)), f"Cannot write {path}:"
    try:
        if Path(path).is_fifo() or Path(path).is_char_device():
            return None
        if destination.is_dir() or os.fspath(path).endswith(("/", os.sep)):
            raise InputError(f"{fault} it is a folder. Give the name of a file.")
        if not destination.parent.is_dir():
            raise InputError(
                f"{fault} there is no folder {destination.parent}. "
                "Create it, or choose another path."
            )
        if destination.exists() and not os.access(destination, os.W_OK):
            raise InputError(f"{fault} it is read-only. Choose another path.")
        return TemporaryDirectory(".part", f".{destination.name[:40]}.", destination.parent)
    except OSError as error:
        raise InputError(f"{fault} {error.strerror}. Choose another path.") from error


def _rename(draft: Path, destination: Path) -> None:
    """Windows refuses while another program, such as a virus scanner, has either file open."""
    for seconds in _WAITS:
        with suppress(PermissionError):
            draft.replace(destination)
            return
        time.sleep(seconds)
    draft.replace(destination)
