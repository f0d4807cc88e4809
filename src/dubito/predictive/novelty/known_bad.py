"""The signal that the user's own examples of unfamiliar rows teach."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from dubito.arrays import Bools, Floats, Ints
from dubito.data.splits import assign_folds, separable
from dubito.predictive.novelty.detector import FOLDS, Signal, SignalInputs, has_columns
from dubito.predictive.novelty.table_signals import Coordinates, OutOfRange

MOST_PROBED = 2_000
"""The rows of each kind that one probe learns from."""

_HIDDEN, _PENALTY, _STEPS = 16, 1.0, 100
# The signal is 0 on this share of ordinary rows, and wherever the log-odds are below this floor.
# So it spends no false alarms where the two kinds lie far apart, and is steep where it is not 0.
_SILENT_SHARE, _LEAST_LOG_ODDS = 0.95, -4.0
_FARTHEST = 5.0  # standard deviations
_UNIT = 4.0  # nats


@dataclass(frozen=True)
class KnownBad(Signal):
    """How much a row resembles the examples, by a small ReLU network that tells them apart.

    A linear probe would miss examples that lie on two sides of the ordinary rows, or among them.
    """

    coordinates: Coordinates | None  # for a table's own cells
    center: Floats  # [input]
    scale: Floats  # [input]
    first: Floats  # [input, hidden]
    shift: Floats  # [hidden]
    second: Floats  # [hidden, 1]
    bias: float

    @classmethod
    def cross_fitted(
        cls,
        ordinary: SignalInputs,
        bad: SignalInputs,
        groups: Sequence[Ints],
        rng: np.random.Generator,
    ) -> tuple[Self, Floats, Floats]:
        """The signal, which averages a probe for each fold, and each kind's out-of-fold measures.

        `groups` has a [row] for each of the two kinds. The rows of a group are held out together.
        """
        coordinates = None
        if has_columns(ordinary.table):
            table = ordinary.cells()
            coordinates = Coordinates.fit(table, table, OutOfRange.fit(table))
        points = np.vstack([_points(kind, coordinates) for kind in (ordinary, bad)])
        is_bad = np.arange(len(points)) >= len(ordinary)
        center = points[~is_bad].mean(axis=0)
        # What never varies in ordinary rows may be just what marks the examples.
        spread = np.maximum(points[~is_bad].std(axis=0), abs(points - center).max(axis=0) / 20)
        scale = np.maximum(spread, spread.mean() / 20) + 1e-9  # or rounding would be magnified
        points = ((points - center) / scale).clip(-_FARTHEST, _FARTHEST)

        groups = [separable(own) for own in groups]
        folds = min(FOLDS, *(int(own.max()) + 1 for own in groups))
        fold = np.concatenate([assign_folds(own, None, folds, rng) for own in groups])
        probes, log_odds = [], np.empty((len(points), 1))
        for own in fold == np.unique(fold)[:, None]:
            probes.append(_Probe.fit(points[~own], is_bad[~own], rng))
            log_odds[own] = probes[-1].log_odds(points[own])
        first, shift, second, bias = zip(*probes, strict=True)
        mean = np.hstack(first), np.hstack(shift), np.vstack(second) / len(probes)
        floor = max(float(np.quantile(log_odds[~is_bad], _SILENT_SHARE)), _LEAST_LOG_ODDS)
        signal = cls(coordinates, center, scale, *mean, float(np.mean(bias)) - floor)
        measures = _measures(log_odds - floor)
        return signal, measures[~is_bad], measures[is_bad]

    def measure(self, rows: SignalInputs) -> Floats:
        points = (_points(rows, self.coordinates) - self.center) / self.scale
        probe = _Probe(self.first, self.shift, self.second, self.bias)
        return _measures(probe.log_odds(points.clip(-_FARTHEST, _FARTHEST)))


class _Probe(NamedTuple):
    first: Floats
    shift: Floats
    second: Floats
    bias: float

    @classmethod
    def fit(cls, points: Floats, is_bad: Bools, rng: np.random.Generator) -> Self:
        """The two kinds of row get equal total weight: the geometric mean of their counts."""
        from sklearn.exceptions import ConvergenceWarning  # prediction does without scikit-learn
        from sklearn.neural_network import MLPClassifier

        kinds = [rng.permutation(np.flatnonzero(own))[:MOST_PROBED] for own in (~is_bad, is_bad)]
        rows, total = np.concatenate(kinds), np.sqrt(len(kinds[0]) * len(kinds[1]))
        weights = np.concatenate([np.full(len(own), total / len(own)) for own in kinds])
        network = MLPClassifier(
            [_HIDDEN],
            solver="lbfgs",
            alpha=_PENALTY,
            max_iter=_STEPS,
            random_state=int(rng.integers(2**31)),
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # the user cannot act on it
            network.fit(points[rows], is_bad[rows], sample_weight=weights)
        (first, second), (shift, bias) = network.coefs_, network.intercepts_
        return cls(first, shift, second, float(bias[0]))

    def log_odds(self, points: Floats) -> Floats:
        """[row, 1] the log-odds that each point is a bad example, under an even prior."""
        return np.maximum(points @ self.first + self.shift, 0) @ self.second + self.bias


def _measures(excess: Floats) -> Floats:
    return np.maximum(excess, 0) / _UNIT


def _points(rows: SignalInputs, coordinates: Coordinates | None) -> Floats:
    """[row, input] a table's cells and gaps; else the features, and the pixels' statistics."""
    table = rows.table
    if coordinates is not None and table is not None:
        parts = [coordinates(table), np.isnan(table.numbers)]
    else:
        parts = [rows.features if table is None else table.numbers]
        parts += [] if rows.statistics is None else [rows.statistics]
    return np.hstack([part.astype(np.float64) for part in parts])
