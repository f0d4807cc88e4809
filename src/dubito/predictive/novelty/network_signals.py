"""Signals that need only the network, whatever its inputs are."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dubito.arrays import Floats
from dubito.predictive.novelty.geometry import Whitening
from dubito.predictive.novelty.signal import Evidence


@dataclass(frozen=True)
class FeatureDistance:
    """Mahalanobis distance on the last hidden features."""

    whitening: Whitening

    @classmethod
    def fit(cls, features: Floats) -> Self:
        """From the reference rows' `features` [row, feature]."""
        return cls(Whitening.fit(features.astype(np.float64)))

    def measure(self, evidence: Evidence) -> Floats:
        squared: Floats = (self.whitening(evidence.features) ** 2).sum(axis=1, keepdims=True)
        return np.log1p(squared)


@dataclass(frozen=True)
class Disagreement:
    """The mixture's epistemic part."""

    unit: float

    @classmethod
    def fit(cls, disagreement: Floats) -> Self:
        """From the reference rows' `disagreement` [row]."""
        return cls(float(disagreement.mean()) + 1e-4)  # a lone component never disagrees

    def measure(self, evidence: Evidence) -> Floats:
        return np.log1p((evidence.disagreement[:, None] / self.unit) ** 2)
