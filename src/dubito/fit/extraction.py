"""A backbone as the first stages of a fit: choose it, and run each image through it once."""

import hashlib
import math
import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dubito.arrays import Array, Floats, Ints
from dubito.backbones.cache import FeatureCache
from dubito.backbones.pretrained import Size, load_models
from dubito.backbones.selection import Selection, check_latency, latency_ms
from dubito.config import FitOptions
from dubito.data.features import Backbone, Trial
from dubito.data.images import Images
from dubito.data.pictures import pixel_statistics
from dubito.errors import InputError
from dubito.fit.checkpoints import Checkpoints
from dubito.fit.run import Run
from dubito.fit.trials import SEARCH_TIME
from dubito.progress import Progress

_JUDGED_IMAGES = 256


def deadline_after_loading(deadline: float, options: FitOptions) -> float:
    """A download cannot be cut short, so what follows keeps a share of the limit in any case."""
    return max(deadline, time.monotonic() + SEARCH_TIME * (options.time_limit or 0))


@dataclass(frozen=True)
class Extraction:
    """The `Extractor` of a fit with a backbone."""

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
        data = shapes.tobytes() + targets.tobytes()
        with closing(FeatureCache(self.options.checkpoint_dir, self.progress)) as cache:
            self.progress.update("backbone", 0.0)
            if isinstance(self.source, Backbone):
                backbone = self._as_frozen(self.source, size)
            else:
                judged = np.arange(len(images))[: max(_JUDGED_IMAGES, fewest)]
                sample = images.take(judged), targets[judged], cache.features
                asked = self.options.max_latency_ms, size, self.options.config.precision
                backbone = self._chosen(Selection(*sample, self.progress, *asked), shapes, data)
            self.progress.update("backbone", 1.0)

            frames = images.framed(backbone.framing)
            work = ((cache.features(backbone, x), pixel_statistics(x[None])) for x in frames)
            run = self._run(data, backbone.digest).part("features", 1 - SEARCH_TIME)
            features, statistics = zip(*run.in_time(work, len(images), least=fewest), strict=True)
            if reused := cache.reused[backbone.digest]:
                self.progress.note(f"The features of {reused:,} images came from the cache.")
        return backbone, np.array(features), np.vstack(statistics)

    def _run(self, *subject: object) -> Run:
        """The fit's own checkpoint is for its features, so these stages have a folder inside it."""
        options = self.options
        deadline = self.started + (options.time_limit or math.inf)
        run = Run(0, self.progress, deadline=deadline_after_loading(deadline, options))
        if options.checkpoint_dir is None:
            return run
        limits = [float(limit or 0) for limit in (options.time_limit, options.max_latency_ms)]
        identity = hashlib.sha256(repr((subject, limits)).encode()).hexdigest()
        folder = Path(options.checkpoint_dir, "backbone", identity[:16])
        folder.mkdir(parents=True, exist_ok=True)
        return replace(run, checkpoints=Checkpoints(folder, run.seed, identity=identity))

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

    def _chosen(self, selection: Selection, shapes: Ints, data: bytes) -> Backbone:
        models = load_models(self.source, shapes, selection.size, self.progress)
        names = [model.name for model in models]
        run = self._run(data, names, selection.size, selection.precision)
        run = run.part("backbone", SEARCH_TIME)

        def choose() -> list[list[float]]:
            return [_readings(trial, names) for trial in selection.choose(models, run.deadline)]

        trials = tuple(_trial(row, names) for row in run.remembered(run.name, choose))
        return selection.frozen(models[names.index(trials[0].model)], trials)


def _readings(trial: Trial, names: list[str]) -> list[float]:
    """A checkpoint holds numbers alone."""
    measured = (trial.latency_ms, trial.nll, trial.auroc)
    form = (names.index(trial.model), trial.height, trial.width, trial.precision == "int8")
    return [*form, trial.multiply_adds, *(math.nan if x is None else x for x in measured)]


def _trial(readings: list[float], names: list[str]) -> Trial:
    model, height, width, is_int8, multiply_adds = map(int, readings[:5])
    measured = (None if math.isnan(x) else x for x in readings[5:])
    precision = "int8" if is_int8 else "float32"
    return Trial(names[model], height, width, precision, multiply_adds, *measured)
