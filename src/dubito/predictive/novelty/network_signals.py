"""Signals that need only the network, whatever its inputs are."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dubito.arrays import Floats, Ints
from dubito.predictive.novelty.geometry import Whitening
from dubito.predictive.novelty.signal import Evidence

_MOST_LAYER_AXES = 256
_FLOOR_SHARE = 0.1  # of the mean feature; responses weaker than this count alike
_PROBE_VARIANCE = 0.02  # of the prior on a standardised feature's weight
_LEAST_UNCERTAINTY = 1e-6  # below this, an entropy is mostly rounding


@dataclass(frozen=True)
class FeatureDistance:
    """Mahalanobis distance on the last hidden features. Only files of format 1 have it.

    On tables it finds nothing that the cells do not show, and it mistakes rare values and rows
    that the network has learnt by heart for strange ones.
    """

    whitening: Whitening

    def measure(self, evidence: Evidence) -> Floats:
        return _log_distance(self.whitening(evidence.features))


@dataclass(frozen=True)
class LayerDistance:
    """Mahalanobis distance on one layer's features. Early layers see texture, late ones shape."""

    features: Ints  # the layer's consecutive positions among all the features
    whitening: Whitening

    @classmethod
    def fit_each(cls, reference: Evidence) -> list[Self]:
        """One for each group of the reference rows' features."""
        positions = np.arange(reference.features.shape[1])
        layers = np.split(positions, np.cumsum(reference.feature_groups[:-1], dtype=np.int64))
        return [cls(layer, _whitening(reference.features[:, layer])) for layer in layers]

    def measure(self, evidence: Evidence) -> Floats:
        own = evidence.features[:, self.features[0] : self.features[-1] + 1]
        return _log_distance(self.whitening(own))


@dataclass(frozen=True)
class TextureDistance:
    """Mahalanobis distance on the logarithms of an image's earliest features.

    A filter that hardly fires, as on a smooth image, is then as far out as one that fires hard.
    """

    floor: float
    whitening: Whitening

    @classmethod
    def fit(cls, reference: Evidence) -> Self:
        """On the first two groups of the reference rows' features together."""
        sizes = abs(reference.features[:, : sum(reference.feature_groups[:2]) or None])
        floor = _FLOOR_SHARE * float(sizes.mean()) + 1e-6
        return cls(floor, _whitening(np.log(sizes + floor)))

    def measure(self, evidence: Evidence) -> Floats:
        sizes = abs(evidence.features[:, : len(self.whitening.mean)])
        return _log_distance(self.whitening(np.log(sizes + self.floor)))


@dataclass(frozen=True)
class Uncertainty:
    """The mixture's whole uncertainty. Most rows have almost none, hence the logarithm."""

    def measure(self, evidence: Evidence) -> Floats:
        logged: Floats = np.log(evidence.uncertainty[:, None] + _LEAST_UNCERTAINTY)
        return logged


@dataclass(frozen=True)
class Disagreement:
    """The mixture's epistemic part."""

    unit: float

    @classmethod
    def fit(cls, disagreement: Floats) -> Self:
        """From the reference rows' `disagreement` [row]."""
        return cls(float(disagreement.mean()) + 1e-4)  # a lone component never disagrees

    def measure(self, evidence: Evidence) -> Floats:
        # The root of a rounding error would break ties, differently on each machine.
        disagreement = np.maximum(evidence.disagreement[:, None] - _LEAST_UNCERTAINTY, 0)
        measures: Floats = np.log1p((disagreement / self.unit) ** 2)
        return measures


@dataclass(frozen=True)
class Resemblance:
    """The log odds that a row is one of the fit's made-up outliers, up to a constant."""

    of_features: Floats  # [feature, 1]
    of_uncertainty: float

    @classmethod
    def fit(cls, ordinary: Evidence, outliers: Evidence) -> Self:
        """A logistic regression on every layer's features, and on `Uncertainty`."""
        from sklearn.linear_model import LogisticRegression  # prediction does without it

        kinds = (ordinary, outliers)
        points = np.vstack([np.hstack([k.features, Uncertainty().measure(k)]) for k in kinds])
        is_outlier, units = np.arange(len(points)) >= len(ordinary), points.std(axis=0) + 1e-6
        regression = LogisticRegression(solver="newton-cholesky")
        # Weights set the penalty, whose parameter has another name from scikit-learn 1.10 on.
        counts = np.full(len(points), _PROBE_VARIANCE)
        regression.fit((points - points.mean(axis=0)) / units, is_outlier, counts)
        weights = regression.coef_[0] / units
        return cls(weights[:-1, None].astype(np.float32), float(weights[-1]))

    def measure(self, evidence: Evidence) -> Floats:
        doubt = Uncertainty().measure(evidence)
        odds: Floats = evidence.features @ self.of_features + self.of_uncertainty * doubt
        return odds


def _whitening(points: Floats) -> Whitening:
    """In float32, as features are: their own rounding is as large as that of the product."""
    wide = Whitening.fit(points.astype(np.float64), _MOST_LAYER_AXES)
    return Whitening(wide.mean.astype(np.float32), wide.matrix.astype(np.float32))


def _log_distance(whitened: Floats) -> Floats:
    logged: Floats = np.log1p((whitened**2).sum(axis=1, keepdims=True))
    return logged
