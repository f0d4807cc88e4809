"""A pretrained network as the first stage of a fit: choose it, and run each image through it once.

`pretrained` and `hub` load it, `graphs` freezes it, and `selection` chooses its size and precision.
"""

import hashlib
import json
import math
import os
import sqlite3
import time
from collections import Counter
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np

from dubito.arrays import Array, Floats, Ints, Pixels
from dubito.backbones.pretrained import Size, load_models
from dubito.backbones.selection import Selection, check_latency, latency_ms
from dubito.config import FitOptions
from dubito.data.features import Backbone, Trial
from dubito.data.images import Images
from dubito.data.pictures import pixel_statistics
from dubito.errors import InputError
from dubito.progress import Progress

LEAST_TIME_SHARE = 0.3
"""Of a time limit: the features and the head each get this much, however long loading took."""

_SELECTION_TIME_SHARE = 0.3
_JUDGED_IMAGES = 256
_FEATURES, _DECISIONS = "features-cache.sqlite", "backbone.sqlite"
_STORED = np.dtype("<f4")
_SET_UP = """
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS results (subject, key, value, PRIMARY KEY (subject, key));
"""


class Store:
    """Results by subject and key, in memory and, given a folder, in a database that fits can share.

    Each result is committed at once, so a fit that is killed loses one. A database that fails costs
    a note and time, and never the fit.
    """

    def __init__(self, folder: str | Path | None, name: str, progress: Progress) -> None:
        self.reused = Counter[str]()  # by subject, the results that came from the database
        self._path, self._progress = None if folder is None else Path(folder, name), progress
        self._memory: dict[tuple[str, str], bytes] = {}
        self._database: sqlite3.Connection | None = None

    def get(self, subject: str, key: str) -> bytes | None:
        select = "SELECT value FROM results WHERE subject = ? AND key = ?"
        if (subject, key) not in self._memory and (rows := self._run(select, subject, key)):
            self._memory[subject, key] = rows[0][0]
            self.reused[subject] += 1
        return self._memory.get((subject, key))

    def put(self, subject: str, key: str, value: bytes) -> bytes:
        self._memory[subject, key] = value
        self._run("REPLACE INTO results VALUES (?, ?, ?)", subject, key, value)
        return value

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


@dataclass(frozen=True)
class Extraction:
    """The `Extractor` of a fit with a backbone.

    Timings never repeat, so a checkpoint keeps the two decisions that rest on them: the choice of
    backbone, and how many images a time limit allowed. A resumed fit takes the same.
    """

    source: object  # whatever the user gave as a backbone
    options: FitOptions
    progress: Progress
    started: float  # on the clock of time.monotonic

    def __post_init__(self) -> None:
        if self.options.augment not in ("auto", "none"):
            raise InputError(
                "A backbone sees each image once, so augment has nothing to vary. Leave it out."
            )

    def __call__(
        self, images: Images, targets: Array, size: Size | None, fewest: int
    ) -> tuple[Backbone, Floats, Floats]:
        """See `Extractor`."""
        shapes = images.shapes()  # a bad file should not wait for a download, or for the others
        data = hashlib.sha256(shapes.tobytes() + targets.tobytes()).hexdigest()
        with (
            closing(Store(self._cache_folder, _FEATURES, self.progress)) as cache,
            closing(Store(self.options.checkpoint_dir, _DECISIONS, self.progress)) as decisions,
        ):
            self.progress.update("backbone", 0.0)
            if isinstance(self.source, Backbone):
                backbone = self._as_frozen(self.source, size)
            else:
                judged = np.arange(len(images))[: max(_JUDGED_IMAGES, fewest)]
                sample = images.take(judged), targets[judged], partial(_cached_features, cache)
                asked = self.options.max_latency_ms, size, self.options.config.precision
                selection = Selection(*sample, self.progress, *asked)
                backbone = self._chosen(selection, shapes, decisions, data)
            self.progress.update("backbone", 1.0)
            is_timed = self.options.time_limit is not None
            if is_timed and (count := decisions.get(data, "count")):
                images, fewest = images.take(np.arange(len(images))[: int(count)]), int(count)
            features, statistics = self._extract(backbone, images, fewest, cache)
            if is_timed:
                decisions.put(data, "count", b"%d" % len(features))
        return backbone, features, statistics

    @property
    def _cache_folder(self) -> str | Path | None:
        """Features say much about an image, so they go on disk only where the user has asked."""
        asked = os.environ.get("DUBITO_CACHE")
        return None if asked == "off" else asked or self.options.checkpoint_dir

    def _as_frozen(self, backbone: Backbone, size: Size | None) -> Backbone:
        """One from a model file leaves nothing to choose."""
        height, width, _ = backbone.shape
        if size not in (None, (height, width)):
            raise InputError(
                f"The backbone {backbone.name} is frozen at {height} x {width} pixels. Leave "
                "image_size out, or give the original."
            )
        if self.options.max_latency_ms is not None:
            check_latency(backbone.name, latency_ms(backbone), self.options.max_latency_ms)
        return backbone

    def _chosen(self, selection: Selection, shapes: Ints, decisions: Store, data: str) -> Backbone:
        models = load_models(self.source, shapes, selection.size, self.progress)
        by_name, limit_ms = {model.name: model for model in models}, selection.limit_ms
        key = repr((*by_name, limit_ms and float(limit_ms), selection.size, selection.precision))
        if earlier := decisions.get(data, key):
            trials = tuple(Trial(**trial) for trial in json.loads(earlier))
            return selection.repeat(by_name[trials[0].model], trials)
        seconds = _SELECTION_TIME_SHARE * (self.options.time_limit or math.inf)
        selection.deadline = time.monotonic() + seconds
        backbone = selection.choose(models)
        decisions.put(data, key, json.dumps([*map(asdict, backbone.trials)]).encode())
        return backbone

    def _extract(
        self, backbone: Backbone, images: Images, fewest: int, cache: Store
    ) -> tuple[Floats, Floats]:
        """The features and the pixels' statistics of `fewest` images, and more as time allows."""
        began, seconds, rows, statistics = time.monotonic(), math.inf, [], []
        if (limit := self.options.time_limit) is not None:
            least = LEAST_TIME_SHARE * limit
            seconds = max(self.started + limit - least - began, least)
        for pixels in images.framed(backbone.framing):
            rows.append(_cached_features(cache, backbone, pixels))
            statistics.append(pixel_statistics(pixels[None]))
            by_clock = (time.monotonic() - began) / seconds
            if by_clock >= 1 and len(rows) >= fewest:
                break
            self.progress.update("features", min(max(len(rows) / len(images), by_clock), 0.999))
        self.progress.update("features", 1.0)
        if reused := cache.reused[backbone.digest]:
            self.progress.note(f"The features of {reused:,} images came from the cache.")
        return np.array(rows), np.vstack(statistics)


def _cached_features(cache: Store, backbone: Backbone, pixels: Pixels) -> Floats:
    """[feature] of one framed image."""
    key = backbone.digest, hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()
    stored = cache.get(*key) or cache.put(*key, backbone.features(pixels).astype(_STORED).tobytes())
    return np.frombuffer(stored, _STORED)
