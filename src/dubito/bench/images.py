"""Accuracy, foreign sets and harmless shifts on MNIST and CIFAR-10."""

import gzip
import io
import resource
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage
from sklearn.metrics import roc_auc_score

from dubito.arrays import Array
from dubito.bench.records import Records
from dubito.estimators import Classifier
from dubito.metrics import ece

_FOREIGN = {"mnist": "fashion-mnist", "cifar10": "svhn"}  # for evaluation only
_METHODS = {"mnist": ("auto", "auto:quick", "nas", "dun"), "cifar10": ("auto",)}


def _jpeg(images: Array) -> Array:
    def one(pixels: Array) -> Array:
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG", quality=75)
        return np.asarray(Image.open(file))

    return np.stack([one(pixels) for pixels in images])


HARMLESS_SHIFTS: dict[str, Callable[[Array], Array]] = {
    "blur": lambda images: ndimage.gaussian_filter(images, 0.7, axes=(1, 2)),
    "dim": lambda images: (0.7 * images).astype(np.uint8),
    "move": lambda images: np.roll(images, (1, 1), axis=(1, 2)),
    "jpeg": _jpeg,
}


def load_images(folder: Path, name: str, part: str) -> tuple[Array, Array]:
    """The uint8 images and the labels of a set's `train` or `test` part."""
    if (archive := folder / name / f"{part}.npz").exists():
        with np.load(archive) as arrays:
            return arrays["images"], arrays["labels"]
    prefix = "train" if part == "train" else "t10k"
    images, labels = (
        np.frombuffer(gzip.decompress((folder / name / file).read_bytes()), np.uint8, offset=header)
        for file, header in (
            (f"{prefix}-images-idx3-ubyte.gz", 16),
            (f"{prefix}-labels-idx1-ubyte.gz", 8),
        )
    )
    return images.reshape(-1, 28, 28), labels


def run_images(data: Path, records: Records, sets: Sequence[str], methods: Sequence[str]) -> None:
    """A method may carry an effort, as in `auto:quick`. Each model is kept beside the records."""
    for name in sets or _FOREIGN:
        for method in methods or _METHODS[name]:
            kept = records.path.with_name(f"{name}-{method.replace(':', '-')}.dubito")
            records.once(partial(_one, data, name, method, kept), table=name, method=method)


def _one(data: Path, name: str, method: str, kept: Path) -> dict[str, float]:
    method, _, effort = method.partition(":")
    model = Classifier(method=method, effort=effort or "standard", random_state=0, verbose=True)
    model.set_params(checkpoint_dir=kept.with_suffix(".checkpoint"))  # a resumed fit times short
    began, cpu_began = time.perf_counter(), time.process_time()
    model.fit(*load_images(data, name, "train"))
    cost = {
        "fit_minutes": (time.perf_counter() - began) / 60,
        "cpu_minutes": (time.process_time() - cpu_began) / 60,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000,  # of the process
    }
    model.save(kept)
    return image_figures(model, data, name) | cost


def image_figures(model: Classifier, data: Path, name: str) -> dict[str, float]:
    X, y = load_images(data, name, "test")
    ordinary = model.assess(X)
    rotated = ndimage.rotate(X, 30, axes=(1, 2), reshape=False, order=1)
    figures = {
        "accuracy": (ordinary["prediction"] == y).mean(),
        "nll": -model.log_likelihood(X, y).mean(),
        "ece": ece(y, model.predict_proba(X)),
        "false_alarms": (ordinary["decision"] == "unfamiliar").mean(),
        "nll_at_30_degrees": -model.log_likelihood(rotated, y).mean(),
    }
    foreign = {
        "foreign": load_images(data, _FOREIGN[name], "test")[0],
        "noise": np.random.default_rng(0).integers(256, size=(2000, *X.shape[1:]), dtype=np.uint8),
    }
    for kind, images in foreign.items():
        answers = model.assess(images)
        scores = np.r_[ordinary["novelty_score"], answers["novelty_score"]]
        figures[f"{kind}_auroc"] = roc_auc_score(np.arange(len(scores)) >= len(X), scores)
        figures[f"{kind}_unfamiliar"] = (answers["decision"] == "unfamiliar").mean()
        figures[f"{kind}_delta_certainty"] = (
            ordinary["confidence"].mean() - answers["confidence"].mean()
        )
    for kind, shift in HARMLESS_SHIFTS.items():
        answers = model.assess(shift(X))
        figures[f"{kind}_accuracy"] = (answers["prediction"] == y).mean()
        figures[f"{kind}_unfamiliar"] = (answers["decision"] == "unfamiliar").mean()
    return figures
