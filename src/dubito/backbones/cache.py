"""Keeps features, so that no fit runs an image through the same backbone twice."""

import hashlib
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from dubito.arrays import Floats, Pixels
from dubito.data.images.backbone import Backbone
from dubito.progress import Progress

VARIABLE = "DUBITO_CACHE"
"""Of the environment: the cache's folder, or `off`."""

Memory = dict[str, dict[bytes, Floats]]
"""One fit's features, by the digests of the backbone and of the pixels."""

_STORED = np.dtype("<f4")


def cache_folder(checkpoint_dir: str | Path | None = None) -> Path | None:
    """Features say much about an image, so they go on disk only where the user has asked."""
    if asked := os.environ.get(VARIABLE):
        return None if asked == "off" else Path(asked)
    return None if checkpoint_dir is None else Path(checkpoint_dir).absolute()


class FeatureCache:
    """Features in memory and, given a folder, in a database for each backbone that fits can share.

    A database that fails costs a note and time, and never the fit. Close it after use.
    """

    def __init__(
        self,
        backbone: Backbone,
        folder: Path | None,
        progress: Progress,
        memory: Memory | None = None,
    ) -> None:
        self.reused = 0  # images that the database had
        self._backbone, self._progress = backbone, progress
        self._memory = {} if memory is None else memory.setdefault(backbone.digest, {})
        self._database: sqlite3.Connection | None = None
        self._path = folder and folder / f"features-{backbone.digest[:32]}.sqlite"
        if self._path is not None:
            with self._giving_up():
                self._database = _connect(self._path.expanduser())

    def features(self, pixels: Pixels) -> Floats:
        """[feature] of one framed image."""
        key = hashlib.sha256(np.ascontiguousarray(pixels).data).digest()
        if key not in self._memory:
            self._memory[key] = self._fetched(key, pixels)
        return self._memory[key]

    def _fetched(self, key: bytes, pixels: Pixels) -> Floats:
        if (stored := self._query("SELECT vector FROM features WHERE image = ?", key)) is not None:
            self.reused += 1
            return np.frombuffer(stored, _STORED)
        features = self._backbone.features(pixels)
        self._query("REPLACE INTO features VALUES (?, ?)", key, features.astype(_STORED).tobytes())
        return features

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None

    def _query(self, statement: str, *values: bytes) -> bytes | None:
        if self._database is not None:
            with self._giving_up():
                row = self._database.execute(statement, values).fetchone()
                return None if row is None else bytes(row[0])
        return None

    @contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, sqlite3.Error) as error:  # RuntimeError: there is no home
            self.close()
            self._progress.note(
                f"Going on without the cache of features, {self._path}: {error}. Delete it, or "
                f"set {VARIABLE} to another folder."
            )


def _connect(path: Path) -> sqlite3.Connection:
    """Each statement commits, so a fit that is killed loses one image."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    path.touch(0o600)  # others may be able to read a folder that was there already
    database = sqlite3.connect(path, timeout=30, isolation_level=None)
    try:
        database.execute("PRAGMA synchronous = OFF")
        database.execute(
            "CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, vector BLOB)"
        )
    except sqlite3.Error:
        database.close()
        raise
    return database
