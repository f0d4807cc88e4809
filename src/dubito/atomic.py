"""Writes that leave the old file whole if the disk fills or the process dies."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dubito.errors import InputError


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse now a path that `replacing` would refuse after the work is done."""
    with _refusing(path):
        if not _is_stream(Path(path)):
            draft, file = _open_draft(_destination(path))
            file.close()
            draft.unlink()


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Make `content` the file at `path`, in one step."""
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends without an exception."""
    with _refusing(path):
        is_stream = _is_stream(Path(path))
    if is_stream:  # a rename would put a plain file in place of the pipe or device
        with Path(path).open("wb") as stream:
            yield stream
        return
    with _refusing(path):
        destination = _destination(path)
        draft, file = _open_draft(destination)
    try:
        with file:
            with suppress(OSError):  # there may be no old file, or no modes on this file system
                shutil.copymode(destination, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(destination)
    finally:
        draft.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()


def _destination(path: str | os.PathLike[str]) -> Path:
    """The file to replace. A link is followed, so that it stays a link."""
    destination = Path(os.path.realpath(path))
    if destination.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise InputError(f"Cannot write {path}: it is a folder. Give the name of a file.")
    if not destination.parent.is_dir():
        raise InputError(
            f"Cannot write {path}: there is no folder {destination.parent}. "
            "Create it, or choose another path."
        )
    if destination.exists() and not os.access(destination, os.W_OK):
        raise InputError(f"Cannot write {path}: it is read-only. Choose another path.")
    return destination


def _open_draft(destination: Path) -> tuple[Path, BinaryIO]:
    # Beside the destination, because a rename is atomic only within one file system.
    draft = destination.with_name(f".{destination.name[:40]}.{secrets.token_hex(6)}.part")
    return draft, draft.open("xb")


@contextmanager
def _refusing(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
