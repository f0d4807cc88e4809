"""The zip around a model: its members, their digests, its version and its size limits."""

import hashlib
import io
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from dubito.atomic import write_atomically
from dubito.errors import InputError

FORMAT = 3
MANIFEST = "manifest.json"
LARGEST_UNPACKED = 2 * 2**30
LARGEST_MANIFEST = 256 * 2**20

# A small file must not be able to fill the memory: (bytes always allowed, times the file's size).
# Weights hardly compress, and parsed JSON takes up to 25 times its length.
_UNPACKED_ALLOWANCE = (64 * 2**20, 10)
_MANIFEST_ALLOWANCE = (12 * 2**20, 4)
_DIGESTS = "SHA256SUMS"
_ZIP_START = b"PK\x03\x04"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


def write_archive(
    path: str | os.PathLike[str], manifest: dict[str, Any], members: dict[str, bytes]
) -> None:
    """Write atomically. The same content gives the same bytes."""
    text = json.dumps({"format": "dubito", "version": FORMAT} | manifest, indent=1)
    members = {MANIFEST: text.encode()} | members
    sizes = {name: len(content) for name, content in members.items()}
    check_sizes(str(path), sizes[MANIFEST], sum(sizes.values()))
    members |= {_DIGESTS: _digests(members)}
    content = _zipped(members, zipfile.ZIP_DEFLATED)
    if _is_swollen(sizes[MANIFEST], sum(map(len, members.values())), len(content)):
        content = _zipped(members, zipfile.ZIP_STORED)  # or it could not be read back
    write_atomically(path, content)


def read_archive(
    path: str | os.PathLike[str], names: tuple[str, ...], optional: tuple[str, ...] = ()
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest and the members, if the file is whole and holds just `names` and `optional`."""
    try:
        file = Path(path).open("rb")  # noqa: SIM115 (closed below; only this OSError is not damage)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    with file:
        try:
            return _read(path, file, names, optional)
        except InputError:
            raise
        except _DAMAGE as error:
            raise damaged(path, str(error) or "it ends early") from error


def check_sizes(name: str, manifest: int, unpacked: int) -> None:
    """Refuses a model of so many bytes, in its manifest and in all, if no file may hold it."""
    for what, size, limit in (
        ("its manifest", manifest, LARGEST_MANIFEST),
        ("it", unpacked, LARGEST_UNPACKED),
    ):
        if size > limit:
            raise InputError(
                f"{name} is too large for a model file: {what} takes {size:,} bytes, and the "
                f"limit is {limit:,}. Use fewer columns or a smaller network."
            )


def damaged(path: str | os.PathLike[str], fault: str) -> InputError:
    """The refusal of a file that is not as dubito wrote it."""
    return InputError(
        f"{path} is damaged or has been altered: {fault.rstrip('.')}. "
        "Copy the model again, or fit it again."
    )


def _read(
    path: str | os.PathLike[str], file: BinaryIO, names: tuple[str, ...], optional: tuple[str, ...]
) -> tuple[dict[str, Any], dict[str, bytes]]:
    if file.read(len(_ZIP_START)) != _ZIP_START:
        raise _foreign(path)
    if not zipfile.is_zipfile(file):
        raise damaged(path, "it is cut short")
    with zipfile.ZipFile(file) as archive:
        if MANIFEST not in archive.namelist():
            raise _foreign(path)
        manifest_size = archive.getinfo(MANIFEST).file_size
        unpacked = sum(entry.file_size for entry in archive.infolist())
        check_sizes(str(path), manifest_size, unpacked)
        if _is_swollen(manifest_size, unpacked, size := os.fstat(file.fileno()).st_size):
            raise damaged(
                path, f"its {size:,} bytes would unpack to {unpacked:,}, as no model's do"
            )
        members = {MANIFEST: _member(archive, MANIFEST)}
        manifest = _parse_manifest(path, members[MANIFEST])  # first: a newer format may differ
        names += tuple(name for name in optional if name in archive.namelist())
        if sorted(archive.namelist()) != sorted([MANIFEST, _DIGESTS, *names]):
            raise damaged(path, f"it should hold just {', '.join([MANIFEST, *names, _DIGESTS])}")
        members |= {name: _member(archive, name) for name in names}
        if _member(archive, _DIGESTS) != _digests(members):
            raise damaged(path, "its content does not match its digests")
    return manifest, members


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Never more than the size that the member declares, whatever it would unpack to."""
    entry = archive.getinfo(name)
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} is compressed in an unknown way")
    with archive.open(entry) as member:
        return member.read(entry.file_size)


def _parse_manifest(path: str | os.PathLike[str], content: bytes) -> dict[str, Any]:
    manifest = json.loads(content)
    if not isinstance(manifest, dict) or manifest.get("format") != "dubito":
        raise _foreign(path)
    version = manifest.get("version")
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            f"{path} has the newer format {version}, and this dubito reads format {FORMAT}. "
            "Upgrade dubito."
        )
    if version not in range(1, FORMAT + 1):
        raise damaged(path, f"its format version is {version!r}")
    return manifest


def _is_swollen(manifest: int, unpacked: int, packed: int) -> bool:
    sizes = ((manifest, _MANIFEST_ALLOWANCE), (unpacked, _UNPACKED_ALLOWANCE))
    return any(size > free + ratio * packed for size, (free, ratio) in sizes)


def _zipped(members: dict[str, bytes], compression: int) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            entry = zipfile.ZipInfo(name)  # dated 1980, not now
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, content, compression, compresslevel=1)
    return buffer.getvalue()


def _digests(members: dict[str, bytes]) -> bytes:
    """In the form that `sha256sum --check` reads."""
    lines = (f"{hashlib.sha256(members[name]).hexdigest()}  {name}\n" for name in sorted(members))
    return "".join(lines).encode()


def _foreign(path: str | os.PathLike[str]) -> InputError:
    return InputError(
        f"{path} is not a dubito model. Give a file that `dubito fit` or `save` wrote."
    )
