"""A path or standard input as a seekable, decompressed stream of bytes or of text."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import shutil
import sys
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from dubito.errors import DubitoWarning, InputError

MAX_LINE_BYTES = 2**26
MAX_UNPACKED_BYTES = 32 * 2**30
MAX_PACKING_RATIO = 500  # tables compress about tenfold
_RATIO_COUNTS_FROM = 2**28
_BLOCK = 2**20
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x19]")
# Windows-1252 text as Western languages write it has no runs of accents, and no symbols in words.
_NOT_WESTERN = re.compile(
    r"[^\x00-\x7f\xc0-\xff\xa0€£¥§©®°±²³µ·½¼¾«»¿¡ºª…™œŒ\u2013\u2014\u2018-\u201e\u2022\xb4]"
    r"|[\xc0-\xff]{4}|[a-z][\xc0-\xde]|[a-z][£¥§©®°±²³·½¼¾…™\u201a\u201c-\u201e][a-z]"
)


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
        while block := stream.read(_BLOCK) + stream.readline(_BLOCK):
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


def text_encoding(file: InputFile, stated: str | None) -> str:
    """The file's encoding, checked to its end so that a bad byte cannot stop a long run midway."""
    encoding = stated or _find_encoding(file)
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


def _find_encoding(file: InputFile) -> str:
    """Unicode, Windows-1252, or charset-normalizer's guess with a warning.

    The library is not asked about the first two. Tables repeat a few short words, and on those it
    takes valid UTF-8 for Korean, and Western accents for Central European ones.
    """
    head = file.head(4096)
    if (unicode := json.detect_encoding(head)) != "utf-8":  # by a byte-order mark or by zero bytes
        return unicode
    if 4 * head.count(0) > len(head) and b"\0\0" not in head:  # UTF-16 that starts beyond ASCII
        return json.detect_encoding(head[head.index(0) // 2 * 2 :])
    if len(_CONTROL_BYTES.findall(head)) > len(head) // 100:
        raise InputError(
            f"{file.name} is not a table that can be read. Save it as CSV, TSV, Parquet, xlsx "
            "or JSON Lines."
        )
    blocks = (block for block in file.blocks() if not block.isascii())
    lines = [*islice((x for block in blocks for x in block.splitlines() if not x.isascii()), 500)]
    # A few bad lines among good ones are damage, which another encoding would hide.
    if 2 * sum(map(_is_utf8, lines)) >= len(lines):
        return "utf-8"
    sample = b"\n".join(lines)
    if not _NOT_WESTERN.search(sample.decode("cp1252", errors="replace")):
        return "cp1252"
    from charset_normalizer import from_bytes

    guess = from_bytes(sample).best()
    if guess is None or guess.encoding.startswith("utf"):
        return "utf-8"
    warnings.warn(
        f"{file.name} is not UTF-8, and was read as {guess.encoding}: "
        f"{str(guess).splitlines()[0][:80]!r}. If that looks wrong, name it with --encoding.",
        DubitoWarning,
        stacklevel=2,
    )
    return guess.encoding


def _is_utf8(line: bytes) -> bool:
    return line.decode(errors="replace").encode() == line
