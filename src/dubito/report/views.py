"""The parts of a report in which classification and regression differ."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy.special import ndtr

from dubito import metrics
from dubito.arrays import Array, Floats
from dubito.predictive.class_mixture import ClassSummary
from dubito.predictive.classification import Classification
from dubito.predictive.gaussian_mixture import ValueSummary
from dubito.report.evidence import Evidence
from dubito.runtime.model import Model

_BINS = 10
_ROWS_PER_BIN = 25
_LEVELS = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95])


@dataclass(frozen=True)
class Reliability:
    """Stated probabilities against what came true. All arrays are [point]."""

    stated: Floats
    observed: Floats
    rows: Floats
    reading: str


class View(Protocol):
    """Reads the summary of a mixture, `summary`, against the true `targets`."""

    loss_name: str
    risk_name: str

    def loss(self, summary: Any, targets: Array) -> float:
        """What permutation importance measures."""

    def risks(self, summary: Any, targets: Array) -> tuple[Floats, Floats]:
        """[row] each answer's error, and how sure the model was of it."""

    def reliability(self, summary: Any, targets: Array) -> Reliability:
        """Whether the stated uncertainty is honest."""


def view_of(model: Model, evidence: Evidence) -> View:
    """Of two classes, the second is the positive one unless the user chose."""
    if not isinstance(model.task, Classification):
        return ValueView()
    classes = model.task.classes.tolist()
    positive = 1 if evidence.positive is None and len(classes) == 2 else evidence.positive
    return LabelView(positive, None if positive is None else str(classes[positive]))


class LabelView:
    """A classifier's view: of one positive class, or else of the likeliest."""

    loss_name = "negative log-likelihood"
    risk_name = "Error rate"

    def __init__(self, positive: int | None, label: str | None) -> None:
        self._positive, self._label = positive, label

    def loss(self, summary: ClassSummary, targets: Array) -> float:
        return metrics.nll(targets, summary.probabilities)

    def risks(self, summary: ClassSummary, targets: Array) -> tuple[Floats, Floats]:
        wrong = summary.probabilities.argmax(axis=1) != targets
        return wrong.astype(float), summary.probabilities.max(axis=1)

    def reliability(self, summary: ClassSummary, targets: Array) -> Reliability:
        if self._positive is None:
            wrong, stated = self.risks(summary, targets)
            came_true, subject = 1 - wrong, "the predicted label"
        else:
            stated = summary.probabilities[:, self._positive]
            came_true, subject = (targets == self._positive).astype(float), f"“{self._label}”"
        count = min(max(len(stated) // _ROWS_PER_BIN, 1), _BINS)
        bins = np.array_split(np.argsort(stated, kind="stable"), count)
        return Reliability(
            np.array([stated[rows].mean() for rows in bins]),
            np.array([came_true[rows].mean() for rows in bins]),
            np.array([len(rows) for rows in bins], dtype=float),
            f"Rows are grouped by the probability given to {subject}, and each point shows how "
            "often that came true.",
        )


class ValueView:
    """A regressor's view."""

    loss_name = "root mean squared error"
    risk_name = "Mean absolute error"

    def loss(self, summary: ValueSummary, targets: Array) -> float:
        return metrics.rmse(targets, summary.mean)

    def risks(self, summary: ValueSummary, targets: Array) -> tuple[Floats, Floats]:
        return np.abs(targets - summary.mean), -summary.std

    def reliability(self, summary: ValueSummary, targets: Array) -> Reliability:
        needed = 2 * ndtr(np.abs(targets - summary.mean) / summary.std) - 1  # [row]
        return Reliability(
            _LEVELS,
            (needed[:, None] <= _LEVELS).mean(axis=0),
            np.full(len(_LEVELS), float(len(targets))),
            "Each point is a central Gaussian interval from the predicted mean and standard "
            "deviation, and shows how often it held the truth.",
        )
