"""What runs measure of a kept image model. `fit` holds the arguments of `fitted_image_model`."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from dubito import metrics
from dubito.arrays import Array, Floats
from dubito.atomic import replacing
from dubito.predictive.class_mixture import ClassMixture
from dubito.runtime.file import load_model
from dubito.runtime.model import Model
from dubito_bench import shifts
from dubito_bench.depths import depth_figures
from dubito_bench.harness.suite import Figures, Workspace
from dubito_bench.members import as_separate_graphs
from dubito_bench.models import fitted_image_model, model_to_time
from dubito_bench.public.images import FOREIGN, load_images
from dubito_bench.timing import Contender, interleaved

DEGREES = tuple(range(0, 181, 15))
REJECTED_SHARES = tuple(percent / 100 for percent in range(0, 100, 5))

_NOISE_IMAGES = 2_000


@dataclass(frozen=True)
class Answers:
    """A model's answers to some images."""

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


def rejection_curve(is_right: Array, entropy: Floats, foreign_entropy: Floats) -> Floats:
    """Accuracy of the rest after each of `REJECTED_SHARES`. A foreign row is an error."""
    errors = np.r_[~is_right, np.ones(len(foreign_entropy))]
    kept, risk = metrics.risk_coverage(errors, -np.r_[entropy, foreign_entropy])
    accuracy: Floats = 1 - np.interp(1 - np.array(REJECTED_SHARES), kept, risk)
    return accuracy


class _Examination:
    """One model against its test set, changed in each way."""

    def __init__(self, workspace: Workspace, seed: int, fit: Mapping[str, Any]) -> None:
        self.workspace, self.dataset = workspace, fit["dataset"]
        self.whole = fit["effort"] == "paper"
        kept = fitted_image_model(workspace, seed=seed, **fit)
        self.model, self.cost = load_model(kept.path), kept.cost
        self.images, self.labels = load_images(workspace.data, self.dataset, "test")

    @cached_property
    def ordinary(self) -> Answers:
        return Answers.of(self.model, self.images)

    def basics(self) -> Figures:
        foreign_set = FOREIGN[self.dataset]
        images = load_images(self.workspace.data, foreign_set, "test", whole=self.whole)[0]
        shape = (min(_NOISE_IMAGES, len(self.images)), *self.images.shape[1:])
        noise = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        ordinary, foreign = self.ordinary, Answers.of(self.model, images)
        is_right = ordinary.probabilities.argmax(axis=1) == self.labels
        rejection = rejection_curve(is_right, ordinary.entropy, foreign.entropy)
        return {
            **ordinary.scores(self.labels),
            "ece": metrics.ece(self.labels, ordinary.probabilities),
            "false_alarms": ordinary.unfamiliar,
            **_prefixed("foreign", self._strangeness(foreign)),
            **_prefixed("noise", self._strangeness(Answers.of(self.model, noise))),
            "rejection_accuracy": rejection,
            "mean_rejection_accuracy": rejection.mean(),
            "training_images": self.model.record.rows,
            **self.cost,
        }

    def harmless(self, count: int) -> Figures:
        figures: Figures = {}
        for name, shift in shifts.HARMLESS.items():
            answers = Answers.of(self.model, shift(self.images[:count]))
            figures[f"{name}_accuracy"] = answers.scores(self.labels[:count])["accuracy"]
            figures[f"{name}_unfamiliar"] = answers.unfamiliar
        return figures

    def rotation(self, count: int) -> Figures:
        """All the images at 30 degrees, and `count` of them along the curve."""
        at_30 = self._shifted(shifts.rotated(self.images, 30), self.labels)
        images, labels = self.images[:count], self.labels[:count]
        curves = _as_curves([self._shifted(shifts.rotated(images, d), labels) for d in DEGREES])
        return {
            **_prefixed("rotated", at_30),
            **_prefixed("rotation", curves),
            "mean_rotation_nll": np.mean(curves["nll"]),
        }

    def corruption(self, each: int) -> Figures:
        levels = [self._shifted(*self._corrupted(level, each)) for level in shifts.LEVELS]
        figures: Figures = {"mean_corruption_nll": np.mean([level["nll"] for level in levels])}
        for level, scores in zip(shifts.LEVELS, levels, strict=True):
            figures |= _prefixed(f"level_{level}", scores)
        return figures

    def _corrupted(self, level: int, each: int) -> tuple[Array, Array]:
        """Kept, since they take longer to make than to classify."""
        path = self.workspace.work / f"{self.dataset}-corrupted-{level}-{each}.npz"
        if not path.exists():
            images, rows = shifts.corrupted(self.images, level, each)
            with replacing(path) as file:
                np.savez(file, images=images, labels=self.labels[rows])
        with np.load(path) as arrays:
            return arrays["images"], arrays["labels"]

    def _shifted(self, images: Array, labels: Array) -> dict[str, float]:
        answers = Answers.of(self.model, images)
        drop = metrics.delta_certainty(self.ordinary.probabilities, answers.probabilities)
        return answers.scores(labels) | {"delta_certainty": drop}

    def _strangeness(self, strange: Answers) -> dict[str, float]:
        ordinary = self.ordinary
        return {
            "auroc": metrics.ood_auroc(ordinary.novelty, strange.novelty),
            "entropy_auroc": metrics.ood_auroc(ordinary.entropy, strange.entropy),
            "unfamiliar": strange.unfamiliar,
            "delta_certainty": metrics.delta_certainty(
                ordinary.probabilities, strange.probabilities
            ),
        }


def all_scores(
    workspace: Workspace,
    seed: int,
    fit: Mapping[str, Any],
    rotated: int,
    corrupted: int,
    harmless: int | None = None,
) -> Figures:
    """With `rotated` images at each angle, and `corrupted` ones for each corruption and level."""
    examination = _Examination(workspace, seed, fit)
    return (
        examination.basics()
        | examination.harmless(harmless or len(examination.images))
        | examination.rotation(rotated)
        | examination.corruption(corrupted)
    )


def brief_scores(workspace: Workspace, seed: int, fit: Mapping[str, Any], shifted: int) -> Figures:
    """Without rotation and corruptions, and with `shifted` images under each harmless shift."""
    examination = _Examination(workspace, seed, fit)
    found = {"architecture": str(examination.model.architecture)}
    return examination.basics() | examination.harmless(shifted) | found


def depth_search(workspace: Workspace, seed: int, fit: Mapping[str, Any]) -> Figures:
    """Of a depth-uncertainty network that was not pruned."""
    examination = _Examination(workspace, seed, fit)
    model = examination.model
    mixture = model.mixture(model.schema.read(examination.images)[0])
    assert isinstance(mixture, ClassMixture)
    return depth_figures(mixture, examination.labels) | examination.cost


def latency(workspace: Workspace, seed: int, fit: Mapping[str, Any], batch: int) -> Figures:
    """Processor time for the probabilities of one batch, which other work disturbs little."""
    model = model_to_time(workspace, seed, fit)
    images = load_images(workspace.data, fit["dataset"], "test")[0][:batch]
    forms: dict[str, Contender] = {"whole": lambda: model.probabilities(images)}
    if model.architecture.members > 1:
        forms["separate"] = as_separate_graphs(model, images)
    timings = interleaved(forms, clock=time.process_time)
    return min(map(timings.milliseconds, forms), key=lambda ms: ms.median).figures("batch_ms")


def _prefixed(prefix: str, figures: Mapping[str, Any]) -> Figures:
    return {f"{prefix}_{name}": value for name, value in figures.items()}


def _as_curves(points: list[dict[str, float]]) -> dict[str, list[float]]:
    return {name: [point[name] for point in points] for name in ("accuracy", "nll")}
