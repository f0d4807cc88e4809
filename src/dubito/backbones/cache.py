"""The features that a backbone gave, so that each image goes through it once."""

import hashlib
import os
import sqlite3
from collections import Counter
from pathlib import Path

import numpy as np

from dubito.arrays import Floats, Pixels
from dubito.data.features import Backbone
from dubito.progress import Progress

_FILE = "features-cache.sqlite"
_STORED = np.dtype("<f4")
_SET_UP = """
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS results (subject, key, value, PRIMARY KEY (subject, key));
"""


class FeatureCache:
    """In memory and, where the user has asked, in a database that fits can share.

    Each image is committed at once, so a fit that is killed loses one. A database that fails costs
    a note and time, and never the fit.
    """

    def __init__(self, checkpoint_dir: str | Path | None, progress: Progress) -> None:
        asked = os.environ.get("DUBITO_CACHE")  # opt-in, since features reveal much of an image
        folder = None if asked == "off" else asked or checkpoint_dir
        self.reused = Counter[str]()  # by the backbone's digest, the images found in the database
        self._path, self._progress = None if folder is None else Path(folder, _FILE), progress
        self._memory: dict[tuple[str, str], bytes] = {}
        self._database: sqlite3.Connection | None = None

    def features(self, backbone: Backbone, pixels: Pixels) -> Floats:
        """[feature] of one framed image."""
        key = backbone.digest, hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()
        if key not in self._memory:
            if rows := self._run("SELECT value FROM results WHERE subject = ? AND key = ?", *key):
                self._memory[key] = rows[0][0]
                self.reused[backbone.digest] += 1
            else:
                self._memory[key] = backbone.features(pixels).astype(_STORED).tobytes()
                self._run("REPLACE INTO results VALUES (?, ?, ?)", *key, self._memory[key])
        return np.frombuffer(self._memory[key], _STORED)

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
        self._path = self._database = None

    def _run(self, statement: str, *values: str | bytes) -> list[tuple[bytes]]:
        if self._path is None:
            return []
        try:
            if self._database is None:
                path = self._path.expanduser()
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
                path.touch(0o600)  # others may be able to read a folder that was there already
                self._database = sqlite3.connect(path, timeout=30, isolation_level=None)
                self._database.executescript(_SET_UP)
            return self._database.execute(statement, values).fetchall()
        except (OSError, RuntimeError, sqlite3.Error) as error:  # RuntimeError: there is no home
            self._progress.note(
                f"Going on without the cache {self._path}: {error}. Delete it, or set "
                "DUBITO_CACHE to another folder."
            )
            self.close()
            return []
