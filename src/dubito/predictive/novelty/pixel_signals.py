"""The signal on an image's own pixels, which notices a broken frame under any network."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dubito.arrays import Floats
from dubito.predictive.novelty.signal import Evidence

# Even if the reference images are all alike, a statistic may change by 0.3 unremarked, as an
# amplitude does by a factor of 1.35.
_LEAST_SPREAD, _ORDINARY = 0.15, 2.0
_BROKEN = 5.0  # a few sound images lie much further out, and would outrank all foreign ones
_UNIT = 40.0  # so large that, with such images, the detector's least unit is reached at z = 2.8
# Beside a backbone it begins later, and has no bound: no other signal there grows without one.
_QUIET = (3.0, np.inf, 100.0)


@dataclass(frozen=True)
class PixelRarity:
    """The largest squared z-score among the pixels' statistics, within bounds.

    One is enough, since a fault may touch a single region. Their Mahalanobis distance misses dark
    and noisy frames, which lie along the directions in which photographs vary most.
    """

    center: Floats  # [statistic]
    scale: Floats  # [statistic]
    is_quiet: bool = False  # beside a backbone, whose finds an odd but sound image must not outrank

    @classmethod
    def fit(cls, statistics: Floats, *, is_quiet: bool = False) -> Self:
        """From those of the reference images [row, statistic]."""
        scale = 1 / np.hypot(statistics.std(axis=0), _LEAST_SPREAD)
        return cls(statistics.mean(axis=0), scale, is_quiet)

    def deviations(self, evidence: Evidence) -> Floats:
        """[row, statistic] signed, in standard deviations."""
        assert evidence.statistics is not None
        return (evidence.statistics - self.center) * self.scale

    def measure(self, evidence: Evidence) -> Floats:
        furthest = abs(self.deviations(evidence)).max(axis=1, keepdims=True)
        least, most, unit = _QUIET if self.is_quiet else (_ORDINARY, _BROKEN, _UNIT)
        rarity: Floats = furthest.clip(least, most) ** 2 / unit
        return rarity
