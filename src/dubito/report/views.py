"""The parts of a report in which classification and regression differ."""

import warnings
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from dubito import metrics
from dubito.arrays import Array, Floats
from dubito.data.targets import Labels
from dubito.errors import DubitoWarning
from dubito.predictive.classification import choose
from dubito.report import quality_plots
from dubito.report.evidence import Evidence
from dubito.report.quality_plots import Reliability
from dubito.report.style import Plot

_BINS = 10
_ROWS_PER_BIN = 25
_LEVELS = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95])
_MOST_LABELS = 10  # in the confusion matrix
_MOST_CURVE_CELLS = 1_000_000


@dataclass(frozen=True)
class Confusion:
    """True labels against predicted ones. All arrays start with [true label]."""

    labels: list[str]
    counts: Array  # [true label, predicted label]
    expected: Array  # rows of the label, by the sum of its probabilities
    found: Array  # rows that were given their own label
    covered: Array  # rows whose set holds the label
    accepted_wrong: Array  # rows accepted under another label


class View(Protocol):
    """Reads the evidence as its task asks."""

    risk_name: str
    effect_name: str  # what `effects` gives

    def effects(self, expectations: Floats) -> Floats:
        """[row] the one number of the model's `expectations` that effect curves follow."""

    def risks(self) -> tuple[Floats, Floats]:
        """[row] each answer's error, and how sure the model was of it."""

    def reliability(self) -> Reliability:
        """Whether the stated uncertainty is honest."""

    def confusion(self) -> Confusion | None:
        """None for a regressor."""

    def plots(self) -> list[Plot]:
        """Of the predictions against the truth."""


def view_of(evidence: Evidence) -> View:
    """The one that suits the model."""
    target = evidence.model.target
    return LabelView(evidence, target) if isinstance(target, Labels) else ValueView(evidence)


class LabelView:
    """A classifier's view. Of two classes, the second is the positive one unless the user chose."""

    risk_name = "Error rate"

    def __init__(self, evidence: Evidence, target: Labels) -> None:
        self._evidence, self._names = evidence, [str(label) for label in target.classes]
        self._labels = evidence.sample.targets
        self._probabilities = evidence.outcomes.summary.probabilities
        self._choice = choose(self._probabilities, evidence.policy)
        is_default = evidence.positive is None and len(self._names) == 2
        self._positive = 1 if is_default else evidence.positive
        commonest = int(np.bincount(self._labels).argmax())
        self._followed = commonest if self._positive is None else self._positive
        self.effect_name = f"probability of “{self._names[self._followed]}”"

    def effects(self, expectations: Floats) -> Floats:
        return expectations[:, self._followed]

    def risks(self) -> tuple[Floats, Floats]:
        return (self._choice.labels != self._labels).astype(float), self._choice.confidence

    def reliability(self) -> Reliability:
        if self._positive is None:
            wrong, stated = self.risks()
            came_true, subject = 1 - wrong, "the predicted label"
        else:
            stated, came_true = (
                self._probabilities[:, self._positive],
                self._labels == self._positive,
            )
            subject = f"“{self._names[self._positive]}”"
        bins, design = _equal_bins(stated), self._evidence.sample.design
        return Reliability(
            quality_plots.bin_means(stated, design, bins),
            quality_plots.bin_means(came_true, design, bins),
            np.array([design.take(rows).effective_rows for rows in bins], dtype=float),
            f"Rows are grouped by the probability given to {subject}, and each point shows how "
            "often that came true.",
        )

    def confusion(self) -> Confusion:
        """Of many labels, those that are mistaken most, and the others as one."""
        labels, decided, answers = self._labels, self._choice.labels, self._evidence.answers
        is_wrong = decided != labels
        mistakes = np.bincount(labels[is_wrong], minlength=len(self._names))
        shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_LABELS])
        place = np.full(len(self._names), len(shown))
        place[shown] = np.arange(len(shown))
        names = [self._names[i] for i in shown] + ["(all others)"] * (len(shown) < len(place))
        size, true = len(names), place[labels]
        is_covered = answers["prediction_set"][np.arange(len(labels)), labels]
        is_accepted = answers["decision"] == "accept"
        weights = self._evidence.weights
        return Confusion(
            names,
            np.bincount(true * size + place[decided], weights, size**2).reshape(size, size),
            np.bincount(place, weights @ self._probabilities),
            *(
                np.bincount(true, weights * rows, size)
                for rows in (~is_wrong, is_covered, is_wrong & is_accepted)
            ),
        )

    def plots(self) -> list[Plot]:
        positive, classes = self._positive, np.arange(len(self._names))
        about = classes if positive is None else classes[[positive]]
        rows = np.random.default_rng(0).permutation(len(self._labels))
        rows = rows[: _MOST_CURVE_CELLS // len(about)]
        truth, called = (
            (part[rows, None] == about).ravel() for part in (self._labels, self._choice.labels)
        )
        if truth.all() or not truth.any():
            return []
        stated = self._probabilities[np.ix_(rows, about)].ravel()
        subject = "each label against the rest, pooled"
        subject = subject if positive is None else f"“{self._names[positive]}”"
        weights = self._evidence.weights[rows].repeat(len(about))
        plots = quality_plots.ranking_plots(truth, stated, called, weights, subject)
        if positive is not None and len(classes) == 2:
            costs, order = self._evidence.policy.costs, [1 - positive, positive]
            matrix = None if costs is None else np.array(costs)[np.ix_(order, order)]
            plots.append(quality_plots.cost_plot(truth, stated, weights, matrix, subject))
        return plots


class ValueView:
    """A regressor's view. It knows the columns of `assess`, and not the likelihood behind them."""

    risk_name = "Mean absolute error"
    effect_name = "prediction"

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._task = evidence, evidence.model.task
        self._actual, self._predicted = evidence.sample.targets, evidence.answers["prediction"]

    def effects(self, expectations: Floats) -> Floats:
        return expectations[:, 0]

    def risks(self) -> tuple[Floats, Floats]:
        return np.abs(self._actual - self._predicted), -self._evidence.answers["std"]

    def reliability(self) -> Reliability:
        return Reliability(
            _LEVELS,
            np.array([self._covered(level) for level in _LEVELS]),
            np.full(len(_LEVELS), float(self._evidence.effective_rows)),
            "Each point is the model's interval at one coverage, and shows how often it held the "
            "truth.",
        )

    def confusion(self) -> None:
        return None

    def plots(self) -> list[Plot]:
        if len(self._actual) < _ROWS_PER_BIN:  # a point would tell of single rows
            return []
        bins, design = _equal_bins(self._predicted), self._evidence.sample.design
        answers, coverage = self._evidence.answers, self._evidence.policy.coverage
        sides = (self._actual > answers["upper"]).astype(int) - (self._actual < answers["lower"])
        return [
            quality_plots.actual_plot(self._predicted, self._actual, design, bins),
            quality_plots.misses_plot(self._predicted, sides, design, bins, coverage),
        ]

    def _covered(self, level: float) -> float:
        policy = replace(self._evidence.policy, coverage=level, max_width=None)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DubitoWarning)  # of a level that the user did not ask
            columns = self._task.answers(self._evidence.outcomes.summary, policy).columns
        ends, weights = np.c_[columns["lower"], columns["upper"]], self._evidence.weights
        return metrics.interval_coverage(self._actual, ends, sample_weight=weights)


def _equal_bins(values: Floats) -> list[Array]:
    """Positions, from those of the lowest values to the highest."""
    count = min(max(len(values) // _ROWS_PER_BIN, 1), _BINS)
    return np.array_split(np.argsort(values, kind="stable"), count)
