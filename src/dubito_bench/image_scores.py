"""Scores of an image model on its test set, on foreign images, and under distribution shift.

`fit` holds the arguments of `cached_model`.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from PIL import Image
from scipy import ndimage

from dubito import metrics
from dubito.arrays import Array, Floats, Ints
from dubito.atomic import replacing
from dubito.predictive.mixture import ClassMixture
from dubito.runtime.model import Model
from dubito_bench.datasets import FOREIGN, load_images
from dubito_bench.depths import depth_figures
from dubito_bench.internals import model_of
from dubito_bench.models import cached_model, model_to_time
from dubito_bench.suite import Figures, Workspace, prefixed
from dubito_bench.timing import Contender, interleaved, quartiles

DEGREES = tuple(range(0, 181, 15))
REJECTION_RATES = tuple(percent / 100 for percent in range(0, 100, 5))
LEVELS = (1, 2, 3, 4, 5)  # of corruption

_BLUR = 0.7  # pixels: a harmless change, which a network trained on a VAE's outliers may doubt
_MIN_SIDE = 32  # that imagecorruptions takes
_OWN_GENERATOR = ("impulse_noise", "glass_blur")  # these take a seed of their own


@dataclass(frozen=True)
class Predictions:
    """A model's predictions for some images."""

    probabilities: Floats  # [row, class]
    entropy: Floats
    novelty: Floats
    unfamiliar: float  # share of rows

    @classmethod
    def of(cls, model: Model, images: Array) -> Self:
        frame = model.assess(images, probabilities=True)
        return cls(
            frame.filter(regex="^p_").to_numpy(dtype=float),
            (frame["aleatoric"] + frame["epistemic"]).to_numpy(),
            frame["novelty_score"].to_numpy(),
            float((frame["decision"] == "unfamiliar").mean()),
        )

    def scores(self, labels: Array) -> dict[str, float]:
        return {
            "accuracy": metrics.accuracy(labels, self.probabilities),
            "nll": metrics.nll(labels, self.probabilities),
            "certainty": float(self.probabilities.max(axis=1).mean()),
        }

    def ood_scores(self, ood: Self) -> dict[str, float]:
        """How well out-of-distribution images are told from these."""
        return {
            "auroc": metrics.ood_auroc(self.novelty, ood.novelty),
            "entropy_auroc": metrics.ood_auroc(self.entropy, ood.entropy),
            "unfamiliar": ood.unfamiliar,
            "delta_certainty": metrics.delta_certainty(self.probabilities, ood.probabilities),
        }


def rejection_curve(correct: Array, entropy: Floats, foreign_entropy: Floats) -> Floats:
    """Accuracy of the rest after each of `REJECTION_RATES`. A foreign row is an error."""
    errors = np.r_[~correct, np.ones(len(foreign_entropy))]
    kept, risk = metrics.risk_coverage(errors, -np.r_[entropy, foreign_entropy])
    accuracy: Floats = 1 - np.interp(1 - np.array(REJECTION_RATES), kept, risk)
    return accuracy


class _Evaluation:
    """One model on its test set, clean and under each kind of shift."""

    def __init__(self, workspace: Workspace, seed: int, fit: Mapping[str, Any]) -> None:
        self.workspace, self.dataset = workspace, fit["dataset"]
        self.full = fit["effort"] == "paper"
        cached = cached_model(workspace, seed=seed, **fit)
        self.model, self.cost = model_of(cached.estimator), cached.cost
        self.images, self.labels = load_images(workspace.data, self.dataset, "test")
        self.clean = Predictions.of(self.model, self.images)

    def basics(self) -> Figures:
        foreign_set = FOREIGN[self.dataset]
        images = load_images(self.workspace.data, foreign_set, "test", full=self.full)[0]
        clean, foreign = self.clean, Predictions.of(self.model, images)
        correct = clean.probabilities.argmax(axis=1) == self.labels
        rejection = rejection_curve(correct, clean.entropy, foreign.entropy)
        return {
            **clean.scores(self.labels),
            "ece": metrics.ece(self.labels, clean.probabilities),
            "false_alarms": clean.unfamiliar,
            **prefixed("foreign", clean.ood_scores(foreign)),
            **prefixed("blurred", self._shifted(blur(self.images), self.labels)),
            "rejection_accuracy": rejection,
            "mean_rejection_accuracy": rejection.mean(),
            "training_images": self.model.record.rows,
            **self.cost,
        }

    def rotation(self, count: int) -> Figures:
        """All the images at 30 degrees, and `count` of them along the curve."""
        at_30 = self._shifted(rotate(self.images, 30), self.labels)
        images, labels = self.images[:count], self.labels[:count]
        points = [self._shifted(rotate(images, degrees), labels) for degrees in DEGREES]
        curves = {name: [point[name] for point in points] for name in ("accuracy", "nll")}
        return {
            **prefixed("rotated", at_30),
            **prefixed("rotation", curves),
            "mean_rotation_nll": np.mean(curves["nll"]),
        }

    def corruption(self, each: int) -> Figures:
        levels = [self._shifted(*self._corrupted(level, each)) for level in LEVELS]
        figures: Figures = {"mean_corruption_nll": np.mean([level["nll"] for level in levels])}
        for level, scores in zip(LEVELS, levels, strict=True):
            figures |= prefixed(f"level_{level}", scores)
        return figures

    def _corrupted(self, level: int, each: int) -> tuple[Array, Array]:
        """Cached, since they take longer to make than to classify."""
        path = self.workspace.work / f"{self.dataset}-corrupted-{level}-{each}.npz"
        if not path.exists():
            images, rows = corrupt_images(self.images, level, each)
            with replacing(path) as file:
                np.savez(file, images=images, labels=self.labels[rows])
        with np.load(path) as arrays:
            return arrays["images"], arrays["labels"]

    def _shifted(self, images: Array, labels: Array) -> dict[str, float]:
        shifted = Predictions.of(self.model, images)
        drop = metrics.delta_certainty(self.clean.probabilities, shifted.probabilities)
        return shifted.scores(labels) | {"delta_certainty": drop}


def all_scores(
    workspace: Workspace, seed: int, fit: Mapping[str, Any], rotated: int = 0, corrupted: int = 0
) -> Figures:
    """With `rotated` images at each angle, and `corrupted` ones for each corruption and level."""
    evaluation = _Evaluation(workspace, seed, fit)
    shifted = evaluation.rotation(rotated) | evaluation.corruption(corrupted) if rotated else {}
    return evaluation.basics() | shifted


def depth_search(workspace: Workspace, seed: int, fit: Mapping[str, Any]) -> Figures:
    """Of a depth-uncertainty network that was not pruned."""
    evaluation = _Evaluation(workspace, seed, fit)
    model = evaluation.model
    mixture = model.mixture(model.schema.read(evaluation.images)[0])
    assert isinstance(mixture, ClassMixture)
    return depth_figures(mixture, evaluation.labels) | evaluation.cost


def latency(workspace: Workspace, seed: int, fit: Mapping[str, Any], batch: int) -> Figures:
    """Processor time for the probabilities of one batch, which other work disturbs little."""
    images = load_images(workspace.data, fit["dataset"], "test")[0][:batch]
    times = interleaved(_forms(workspace, seed, fit, images), clock=time.process_time)
    return quartiles("batch_ms", min(times.values(), key=lambda rounds: float(np.median(rounds))))


def speed_ups(
    workspace: Workspace, seed: int, fit: Mapping[str, Any], rival: Mapping[str, Any], batch: int
) -> Figures:
    """The time of the rival's probabilities, in its faster form, over those of our two calls."""
    images = load_images(workspace.data, fit["dataset"], "test")[0][:batch]
    ours = model_to_time(workspace, seed, fit)
    calls: dict[str, Contender] = {
        "proba": partial(ours.predict_proba, images),
        "assess": partial(ours.assess, images),
    }
    contenders = calls | _forms(workspace, 0, rival, images)
    times = interleaved(contenders, rounds=31, clock=time.process_time)
    fastest = np.min([rounds for name, rounds in times.items() if name not in calls], axis=0)
    figures: Figures = quartiles("rival_ms", fastest)
    for name in calls:
        figures |= quartiles(f"{name}_speed_up", fastest / times[name])
    return figures


def _forms(
    workspace: Workspace, seed: int, fit: Mapping[str, Any], images: Array
) -> dict[str, Contender]:
    """An ensemble may be faster as one network after another than as one grouped graph."""
    model = model_to_time(workspace, seed, fit)
    forms: dict[str, Contender] = {"whole": partial(model.predict_proba, images)}
    if fit["method"] == "ensemble":
        config = {name: value for name, value in fit.get("config", {}).items() if name != "members"}
        one = model_to_time(workspace, seed, {**fit, "method": "plain", "config": config})
        members = range(model.architecture_.members)
        forms["separate"] = lambda: np.mean([one.predict_proba(images) for _ in members], axis=0)
    return forms


def rotate(images: Array, degrees: float) -> Array:
    turned: Array = ndimage.rotate(images, degrees, axes=(1, 2), reshape=False, order=1)
    return turned


def blur(images: Array) -> Array:
    smooth: Array = ndimage.gaussian_filter(images.astype(np.float32), _BLUR, axes=(1, 2))
    return smooth.round().astype(np.uint8)


def corrupt_images(images: Array, level: int, each: int) -> tuple[Array, Ints]:
    """`each` images under each corruption of Michaelis et al., and the rows that they came from.

    The corruptions take their images in turn, so that few of them repeat.
    """
    from imagecorruptions import corrupt, get_corruption_names

    def one(number: int, pixels: Array, name: str) -> Array:
        side = len(pixels)
        margin = max(0, _MIN_SIDE - side + 1) // 2
        padded = np.pad(pixels, [(margin, margin)] * 2 + [(0, 0)] * (pixels.ndim - 2))
        seeded = {"seed": number} if name in _OWN_GENERATOR else {}
        colour = corrupt(padded, level, name, **seeded)[margin:, margin:][:side, :side]
        return np.asarray(colour if pixels.ndim == 3 else Image.fromarray(colour).convert("L"))

    names = np.repeat(get_corruption_names("common"), each)
    rows = np.arange(len(names)) % len(images)
    with _global_seed(level):
        return np.stack(list(map(one, range(len(rows)), images[rows], names))), rows


@contextmanager
def _global_seed(seed: int) -> Iterator[None]:
    """imagecorruptions draws from NumPy's global generator."""
    state = np.random.get_state()  # noqa: NPY002
    np.random.seed(seed)  # noqa: NPY002
    try:
        yield
    finally:
        np.random.set_state(state)  # noqa: NPY002
