"""A path or standard input as a seekable, decompressed stream of bytes or of text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import shutil
import struct
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import chardet

from dubito.errors import InputError, warn

MAX_LINE_BYTES = 2**26
MAX_UNPACKED_BYTES = 32 * 2**30
MAX_PACKING_RATIO = 500  # tables compress about tenfold
_RATIO_COUNTS_FROM = 2**28
BLOCK = 2**20
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_CODE_PAGES = tuple(f"cp{number}" for number in (874, 932, 949, *range(1250, 1258)))
_LEGACY = (*_CODE_PAGES, "gb18030", "big5", "euc-jp", "iso8859-2", "koi8-r")
_BREAKS, _SAMPLE_CELLS = re.compile(rb"[\d,;\t\r\n]"), 5000


@dataclass(frozen=True)
class InputFile:
    """An open file that can be read more than once."""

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
        """All the bytes, in blocks that end with a line unless it is very long."""
        stream, size = self.rewound(), 0
        while block := stream.read(BLOCK) + stream.readline(BLOCK):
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
def open_input(path: str | Path) -> Iterator[InputFile]:
    """Opens a path, or standard input for "-". An error in reading it becomes an InputError."""
    name = "Standard input" if str(path) == "-" else str(path)
    try:
        with ExitStack() as stack:
            stream = sys.stdin.buffer if str(path) == "-" else None
            stream = stream or stack.enter_context(Path(path).expanduser().open("rb"))
            if str(path) == "-" or not stream.seekable():
                pipe, stream = stream, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, stream)
            file = InputFile(name, stream)
            size, head = stream.seek(0, io.SEEK_END), file.head(8)
            for signature, decompress in _DECOMPRESSORS.items():
                if head.startswith(signature):
                    file = InputFile(name, stack.enter_context(decompress(file.rewound())), size)
            yield file
    except (EOFError, struct.error, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise InputError(f"{name} is cut short or damaged ({error}). Copy it again.") from error
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"{name} cannot be read: {cause}. Check the path.") from error


def check_unpacked_size(name: str, packed: int, unpacked: int, limit: int) -> None:
    """Refuses an archive that would fill the memory or take hours."""
    allowed = min(limit, max(_RATIO_COUNTS_FROM, MAX_PACKING_RATIO * packed))
    if unpacked > allowed:
        raise InputError(
            f"{name} unpacks to more than {allowed / 2**20:,.0f} MB, the limit for a packed file "
            "of its size. If it is real data, give it uncompressed, as plain CSV for a table."
        )


def text_encoding(file: InputFile, stated: str | None) -> str:
    """The file's encoding, checked to its end so that a bad byte cannot stop a long run midway."""
    encoding = stated or _detected_encoding(file)
    decoder, line, unbroken = codecs.getincrementaldecoder(encoding)(), 1, 0
    try:
        for block in file.blocks():
            decoder.decode(block)
            line += block.count(b"\n")
            unbroken = 0 if b"\n" in block or b"\r" in block else unbroken + len(block)
            if unbroken > MAX_LINE_BYTES:
                raise InputError(
                    f"Line {line:,} of {file.name} is longer than the limit of "
                    f"{MAX_LINE_BYTES // 2**20} MB. A table needs one line for each row."
                )
        decoder.decode(b"", final=True)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].count(b"\n")
        raise InputError(
            f"{file.name} is not valid {encoding} in line {line:,}. Save it as UTF-8, or name "
            "its encoding with --encoding (such as cp1252)."
        ) from error
    return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding


def _detected_encoding(file: InputFile) -> str:
    # Digits and repeats would drown the few letters that tell encodings apart.
    blocks = (block for block in file.blocks() if not block.isascii())
    cells = (x + b"\n" for block in blocks for x in _BREAKS.split(block) if not x.isascii())
    head = file.head(4096)
    sample = head if b"\0" in head else b"".join(dict.fromkeys(islice(cells, _SAMPLE_CELLS)))
    guess = chardet.detect(sample, include_encodings=_UNICODE + _LEGACY, compat_names=False)
    encoding = guess["encoding"]
    if encoding is None or "\0\0" in (text := sample.decode(encoding, "replace")):
        raise InputError(f"{file.name} is not a table that can be read. Save it as CSV or Parquet.")
    if sample and guess["confidence"] < chardet.MINIMUM_THRESHOLD:
        shown = ", ".join(text.splitlines())[:80]
        warn(
            f"{file.name} is not UTF-8, and was read as {encoding}, which is a guess: it has "
            f"{shown!r}. If those letters are wrong, name the encoding with --encoding."
        )
    return encoding
