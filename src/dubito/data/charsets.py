"""Which encoding a text file has."""

import codecs
import re
import warnings

from dubito.data.sources import Source
from dubito.errors import DubitoWarning, InputError

MAX_LINE_BYTES = 2**26

_BYTE_ORDER_MARKS = {  # UTF-32 first, since its mark begins with that of UTF-16
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x19]")
_NOT_WESTERN = re.compile(
    r"[^\x00-\x7f\xc0-\xff\xa0€£¥§©®°±²³µ·½¼¾«»¿¡ºª…™œŒ\u2013\u2014\u2018-\u201e\u2022\xb4]"
    r"|[\xc0-\xff]{4}|[a-z][\xc0-\xde]|[a-z][£¥§©®°±²³·½¼¾…™\u201a\u201c-\u201e][a-z]"
)


def detect_encoding(source: Source, stated: str | None) -> str:
    """The encoding of the whole file: one stray byte near its end must not spoil a long run."""
    head = source.head(4096)
    marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
    known = stated or marked or _unmarked_utf16(head)
    if known is None and len(_CONTROL_BYTES.findall(head)) > len(head) // 100:
        raise InputError(
            f"{source.name} is not a table that can be read. Save it as CSV, TSV, Parquet, xlsx "
            "or JSON Lines."
        )
    encoding = known or "utf-8"
    fault = _first_fault(source, encoding)
    if fault is not None and known is None and not head.startswith(codecs.BOM_UTF8):
        encoding = _legacy_encoding(source)
        fault = _first_fault(source, encoding)
    if fault is not None:
        raise InputError(
            f"{source.name} is not valid {encoding} in line {fault:,}. Save it as UTF-8, or name "
            "its encoding with --encoding (such as cp1252)."
        )
    return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding


def _unmarked_utf16(head: bytes) -> str | None:
    for encoding, high, low in (("utf-16-le", 1, 0), ("utf-16-be", 0, 1)):
        if head[high::2].count(0) > len(head) // 4 and head[low::2].count(0) <= len(head) // 50:
            return encoding
    return None


def _first_fault(source: Source, encoding: str) -> int | None:
    """The first line that does not decode."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line, unbroken = 1, 0
    try:
        for block in source.blocks():
            decoder.decode(block)
            line += block.count(b"\n")
            unbroken = 0 if b"\n" in block or b"\r" in block else unbroken + len(block)
            if unbroken > MAX_LINE_BYTES:
                raise InputError(
                    f"Line {line:,} of {source.name} is longer than the limit of "
                    f"{MAX_LINE_BYTES // 2**20} MB. A table needs one line for each row."
                )
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    except UnicodeError:  # UTF-16 was stated, and there is no byte-order mark
        return line
    return None


def _legacy_encoding(source: Source) -> str:
    lines = _lines_beyond_ascii(source)
    if 2 * sum(map(_is_utf8, lines)) >= len(lines):
        return "utf-8"  # with damage, which another encoding would hide by garbling the rest
    sample = b"\n".join(lines)
    # Detectors often mistake a few Western accents for another alphabet, so try those first.
    if not _NOT_WESTERN.search(sample.decode("cp1252", errors="replace")):
        return "cp1252"
    from charset_normalizer import from_bytes  # slow to import, and rarely needed

    guess = from_bytes(sample).best()
    if guess is None or guess.encoding.startswith("utf"):
        return "utf-8"
    example = str(guess).partition("\n")[0][:80]
    warnings.warn(
        f"{source.name} is not UTF-8, and was read as {guess.encoding}: {example!r}. "
        "If that looks wrong, name the encoding with --encoding.",
        DubitoWarning,
        stacklevel=2,
    )
    return guess.encoding


def _lines_beyond_ascii(source: Source, enough: int = 500) -> list[bytes]:
    lines: list[bytes] = []
    for block in source.blocks():
        if not block.isascii():
            lines += [line for line in block.splitlines() if not line.isascii()]
        if len(lines) >= enough:
            break
    return lines[:enough]


def _is_utf8(line: bytes) -> bool:
    return "\ufffd" not in line.decode(errors="replace")
