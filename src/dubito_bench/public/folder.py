"""The folder of the public sets: the user's own, or a cache that downloads fill."""

import hashlib
import os
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from http.client import HTTPException
from pathlib import Path
from typing import Self
from urllib.request import urlopen
from zipfile import BadZipFile

from dubito.atomic import write_atomically
from dubito.errors import InputError
from dubito_bench.public.sources import SOURCES, Source

_SILENT_SECONDS = 60
_BAD_DOWNLOAD = (OSError, HTTPException, EOFError, zlib.error, BadZipFile, LookupError, ValueError)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dubito"


@dataclass(frozen=True)
class DataFolder:
    """Only the cache is ever written to."""

    path: Path
    is_cache: bool

    @classmethod
    def of(cls, given: str | os.PathLike[str] | None) -> Self:
        """The folder given, else that of `DUBITO_DATA`, else the cache."""
        if named := given or os.environ.get("DUBITO_DATA"):
            return cls(Path(named).expanduser().resolve(), is_cache=False)
        return cls(cache_folder().resolve() / "data", is_cache=True)

    def provide(self, names: Iterable[str], tell: Callable[[str], None]) -> dict[str, str]:
        """See that the folder holds these sets. Returns the reason for each that it cannot."""

        @lru_cache(maxsize=1)  # nine sets come in one archive
        def fetch(address: str) -> bytes:
            tell(f"Downloading {address}")
            with urlopen(address, timeout=_SILENT_SECONDS) as response:
                return bytes(response.read())

        lacking = {}
        for name in sorted(names, key=lambda name: SOURCES[name][0].addresses):
            try:
                for source in SOURCES[name]:
                    self._provide(source, fetch)
            except InputError as error:
                lacking[name] = str(error)
        return lacking

    def _provide(self, source: Source, fetch: Callable[[str], bytes]) -> None:
        paths = [self.path / file for file in source.files]
        if not (missing := [path for path in paths if not path.is_file()]):
            return
        if source.by_hand:
            raise InputError(f"Get {source.by_hand}, and save its table as {missing[0]}.")
        if not self.is_cache:
            raise InputError(
                f"There is no {missing[0]}. Check --data and DUBITO_DATA, or leave both out, and "
                "it will be downloaded."
            )
        for path, content in zip(paths, source.convert(_checked(source, fetch)), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)


def _checked(source: Source, fetch: Callable[[str], bytes]) -> bytes:
    faults = []
    for address in source.addresses:
        try:
            content = source.content(fetch(address))
        except _BAD_DOWNLOAD as error:
            faults.append(f"{address} failed ({error})")
            continue
        if (digest := hashlib.sha256(content).hexdigest()) == source.sha256:
            return content
        faults.append(f"{address} has SHA-256 {digest}, not {source.sha256}")
    raise InputError(
        f"Cannot get {source.files[0]}: {'; '.join(faults)}. Try again, or give a folder that "
        "holds it as --data."
    )
