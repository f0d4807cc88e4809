"""The folder of the public sets."""

import os
from collections.abc import Callable, Collection
from pathlib import Path

from dubito.errors import InputError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dubito"


def provide(
    names: Collection[str], given: str | os.PathLike[str] | None, tell: Callable[[str], None]
) -> Path:
    """A folder that holds these sets."""
    folder = Path(given or os.environ.get("DUBITO_DATA") or cache_folder() / "data")
    if names and not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Check --data and DUBITO_DATA.")
    return folder.resolve()
