"""Choosing a fit's backbone and running the images through it, within the time that the fit has."""

import hashlib
import json
import math
import time
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dubito.arrays import Array, Floats, Ints
from dubito.atomic import write_atomically
from dubito.backbones.cache import FeatureCache, Memory, cache_folder
from dubito.backbones.loading import load_models
from dubito.backbones.search import Search, check_latency, latency_ms
from dubito.config import FitOptions
from dubito.data.images.backbone import Backbone, Trial
from dubito.data.images.collection import Images
from dubito.data.images.statistics import pixel_statistics
from dubito.errors import InputError
from dubito.progress import Progress

LEAST_TIME_SHARE = 0.3
"""Of a time limit: the features and the head each get this much, however long loading took."""

_SEARCH_TIME_SHARE = 0.3
_JUDGED_IMAGES = 256
# In the checkpoint directory. Earlier formats had the count apart, and said nothing of the images.
_DECISIONS, _OLD_COUNT = "backbone.json", "images-reached.txt"


@dataclass(frozen=True)
class Extraction:
    """The first stages of a fit with a backbone."""

    source: object  # whatever the user gave as a backbone
    options: FitOptions
    progress: Progress
    started: float  # on the clock of time.monotonic
    _memory: Memory = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.options.augment not in ("auto", "none"):
            raise InputError(
                "A backbone sees each image once, so augment has nothing to vary. Leave it out."
            )

    def __call__(
        self, images: Images, targets: Array, size: tuple[int, int] | None, fewest: int
    ) -> tuple[Backbone, Floats, Floats]:
        """See `Extractor`."""
        shapes = images.shapes()  # a bad file should not wait for a download, or for the others
        subject = hashlib.sha256(shapes.tobytes() + targets.tobytes()).hexdigest()
        self.progress.update("backbone", 0.0)
        if isinstance(self.source, Backbone):
            backbone = self._as_frozen(self.source, size)
        else:
            judged = np.arange(len(images))[: max(_JUDGED_IMAGES, fewest)]
            backbone = self._searched(images.take(judged), targets[judged], shapes, size, subject)
        self.progress.update("backbone", 1.0)
        # With the cache's head start, a resumed fit would reach other images than its stages.
        is_timed, question = self.options.time_limit is not None, f"{subject} count"
        earlier = self._decided(question) or self._read(_OLD_COUNT)
        if is_timed and isinstance(earlier, int) and earlier > 0:
            images, fewest = images.take(np.arange(len(images))[:earlier]), earlier
        features, statistics = self._features(backbone, images, fewest)
        self._memory.clear()
        if is_timed:
            self._remember(question, len(features))
        return backbone, features, statistics

    def _as_frozen(self, backbone: Backbone, size: tuple[int, int] | None) -> Backbone:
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

    def _searched(
        self,
        images: Images,
        targets: Array,
        shapes: Ints,
        size: tuple[int, int] | None,
        subject: str,
    ) -> Backbone:
        """A resumed fit takes the first one's choice, since timings never repeat."""
        models = {m.name: m for m in load_models(self.source, shapes, size, self.progress)}
        limit_ms, precision = self.options.max_latency_ms, self.options.config.precision
        deadline = time.monotonic() + _SEARCH_TIME_SHARE * (self.options.time_limit or math.inf)
        search = Search(
            images, targets, self.progress, self._cache, limit_ms, size, precision, deadline
        )
        question = repr((list(models), limit_ms and float(limit_ms), size, precision))
        if choice := self._decided(f"{subject} {question}") or self._decided(question):
            trials = tuple(Trial(**trial) for trial in choice)
            return search.repeat(models[trials[0].model], trials)
        backbone = search.choose(list(models.values()))
        self._remember(f"{subject} {question}", [*map(asdict, backbone.trials)])
        return backbone

    def _cache(self, backbone: Backbone) -> FeatureCache:
        folder = cache_folder(self.options.checkpoint_dir)
        return FeatureCache(backbone, folder, self.progress, self._memory)

    def _features(self, backbone: Backbone, images: Images, fewest: int) -> tuple[Floats, Floats]:
        began, rows, statistics = time.monotonic(), [], []
        seconds = self._seconds_from(began)
        with closing(self._cache(backbone)) as cache:
            for pixels in images.framed(backbone.framing):
                rows.append(cache.features(pixels))
                statistics.append(pixel_statistics(pixels[None]))
                by_clock = (time.monotonic() - began) / seconds
                if by_clock >= 1 and len(rows) >= fewest:
                    break
                self.progress.update("features", min(max(len(rows) / len(images), by_clock), 0.999))
        self.progress.update("features", 1.0)
        if cache.reused:
            self.progress.note(f"The features of {cache.reused:,} images came from the cache.")
        return np.array(rows), np.vstack(statistics)

    def _seconds_from(self, now: float) -> float:
        if (limit := self.options.time_limit) is None:
            return math.inf
        return max(self.started + (1 - LEAST_TIME_SHARE) * limit - now, LEAST_TIME_SHARE * limit)

    def _decided(self, question: str) -> Any:
        return (self._read(_DECISIONS) or {}).get(question)

    def _read(self, name: str) -> Any:
        with suppress(OSError, ValueError):
            if self.options.checkpoint_dir is not None:
                return json.loads(Path(self.options.checkpoint_dir, name).read_bytes())
        return None

    def _remember(self, question: str, answer: object) -> None:
        """Beside the other answers, in case a mistaken call comes between a fit and its rerun."""
        if (folder := self.options.checkpoint_dir) is not None:
            with suppress(OSError):  # then the write says what is wrong
                Path(folder).mkdir(parents=True, exist_ok=True)
            answers = (self._read(_DECISIONS) or {}) | {question: answer}
            write_atomically(Path(folder, _DECISIONS), json.dumps(answers).encode())
