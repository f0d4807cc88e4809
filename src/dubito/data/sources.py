"""The bytes behind a path or standard input, unpacked, and readable more than once."""

import bz2
import gzip
import io
import lzma
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from dubito.errors import InputError

MAX_UNPACKED_BYTES = 32 * 2**30
MAX_PACKING_RATIO = 500  # tables shrink about tenfold
_RATIO_COUNTS_FROM = 2**28
_BLOCK = 2**20
_UNPACKERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}


@dataclass(frozen=True)
class Source:
    """An open file that can go back to its start."""

    name: str  # for messages
    stream: BinaryIO
    packed_size: int | None = None

    def rewound(self) -> BinaryIO:
        """The stream, at its start."""
        self.stream.seek(0)
        return self.stream

    def head(self, size: int) -> bytes:
        """The first bytes."""
        return self.rewound().read(size)

    def blocks(self) -> Iterator[bytes]:
        """All the bytes, a block at a time."""
        stream, size = self.rewound(), 0
        while block := stream.read(_BLOCK):
            size += len(block)
            if self.packed_size is not None:
                check_unpacked_size(self.name, self.packed_size, size, MAX_UNPACKED_BYTES)
            yield block

    @contextmanager
    def text(self, encoding: str) -> Iterator[io.TextIOWrapper]:
        """The stream as text, with its line ends as they are."""
        lines = io.TextIOWrapper(self.rewound(), encoding, newline="")
        try:
            yield lines
        finally:
            if not lines.closed:
                lines.detach()  # or it would close the stream


@contextmanager
def open_source(source: str | Path) -> Iterator[Source]:
    """Opens a path, or standard input for "-". A fault in reading it becomes an InputError."""
    name = "Standard input" if str(source) == "-" else str(source)
    try:
        with ExitStack() as stack:
            yield _unpacked(name, _seekable(source, stack), stack)
    except FileNotFoundError as error:
        raise InputError(f"There is no file {name}. Check the path.") from error
    except IsADirectoryError as error:
        raise InputError(f"{name} is a folder. Give the path of a table.") from error
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise InputError(f"{name} is cut short or damaged ({error}). Copy it again.") from error
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror or error}.") from error


def check_unpacked_size(name: str, packed: int, unpacked: int, limit: int) -> None:
    """Refuses an archive that would fill the memory or take hours."""
    allowed = min(limit, max(_RATIO_COUNTS_FROM, MAX_PACKING_RATIO * packed))
    if unpacked > allowed:
        raise InputError(
            f"{name} unpacks to more than {allowed / 2**20:,.0f} MB, the limit for a packed file "
            "of its size. If it is real data, give it uncompressed, as plain CSV for a table."
        )


def _seekable(source: str | Path, stack: ExitStack) -> BinaryIO:
    if str(source) == "-":
        stream = sys.stdin.buffer
    else:
        stream = stack.enter_context(Path(source).expanduser().open("rb"))
        if stream.seekable():
            return stream
    # The encoding shows only once every byte has been seen, and a pipe can be read only once.
    spool = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, spool)
    return spool


def _unpacked(name: str, stream: BinaryIO, stack: ExitStack) -> Source:
    plain = Source(name, stream)
    size, head = stream.seek(0, io.SEEK_END), plain.head(8)
    for signature, unpack in _UNPACKERS.items():
        if head.startswith(signature):
            return Source(name, stack.enter_context(unpack(plain.rewound())), size)
    return plain
