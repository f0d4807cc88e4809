"""Running a fit's images through its backbone, within the time that the fit has."""

import math
import time
import timeit
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dubito.arrays import Floats
from dubito.atomic import write_atomically
from dubito.backbones.cache import FeatureCache, cache_folder
from dubito.backbones.loading import load_backbone
from dubito.config import FitOptions
from dubito.data.images.backbone import Backbone
from dubito.data.images.collection import Images
from dubito.errors import InputError
from dubito.progress import Progress

LEAST_TIME_SHARE = 0.3
"""Of a time limit: the features and the head each get this much, however long loading took."""

_COUNT = "images-reached.txt"  # in the checkpoint directory
_TIMINGS = 5


@dataclass(frozen=True)
class Extraction:
    """The first stages of a fit with a backbone."""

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
        self, images: Images, size: tuple[int, int] | None, fewest: int
    ) -> tuple[Backbone, Floats]:
        """The backbone, and [row, feature] of the first images: `fewest`, and as time allows."""
        images.check_headers()  # a bad file should not wait for a download, or for the others
        self.progress.update("backbone", 0.0)
        backbone = load_backbone(self.source, size)
        self.progress.update("backbone", 1.0)
        if self.options.max_latency_ms is not None:
            _check_latency(backbone, self.options.max_latency_ms)
        if (earlier := self._reached_before()) is not None:
            images, fewest = images.take(np.arange(len(images))[:earlier]), earlier
        features = self._features(backbone, images, fewest)
        self._remember(len(features))
        return backbone, features

    def _features(self, backbone: Backbone, images: Images, fewest: int) -> Floats:
        began, rows = time.monotonic(), []
        seconds = self._seconds_from(began)
        with closing(FeatureCache(backbone, cache_folder(), self.progress)) as cache:
            for pixels in images.framed(backbone.framing):
                rows.append(cache.features(pixels))
                by_clock = (time.monotonic() - began) / seconds
                if by_clock >= 1 and len(rows) >= fewest:
                    break
                self.progress.update("features", min(max(len(rows) / len(images), by_clock), 0.999))
        self.progress.update("features", 1.0)
        if reused := len(rows) - cache.computed:
            self.progress.note(f"The features of {reused:,} images came from the cache.")
        return np.array(rows)

    def _seconds_from(self, now: float) -> float:
        if (limit := self.options.time_limit) is None:
            return math.inf
        return max(self.started + (1 - LEAST_TIME_SHARE) * limit - now, LEAST_TIME_SHARE * limit)

    @property
    def _count_file(self) -> Path | None:
        """With the cache's head start, a resumed fit would reach other images than its stages."""
        folder = self.options.checkpoint_dir
        return None if folder is None or self.options.time_limit is None else Path(folder) / _COUNT

    def _reached_before(self) -> int | None:
        with suppress(OSError, ValueError):
            if self._count_file is not None and (count := int(self._count_file.read_text())) > 0:
                return count
        return None

    def _remember(self, count: int) -> None:
        if self._count_file is not None and not self._count_file.exists():
            with suppress(OSError):  # then the write says what is wrong
                self._count_file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._count_file, str(count).encode())


def _check_latency(backbone: Backbone, limit_ms: float) -> None:
    """The search can make the head cheaper, but not the backbone."""
    image = np.zeros(backbone.shape, np.uint8)
    took = 1000 * min(timeit.repeat(lambda: backbone.features(image), number=1, repeat=_TIMINGS))
    if took > limit_ms:
        raise InputError(
            f"max_latency_ms is {limit_ms:g}, but on this machine the backbone {backbone.name} "
            f"alone takes {took:.3g} ms for one image. Allow more, or choose a smaller backbone "
            "or --image-size (image_size)."
        )
