"""What a classifier keeps of its held-out rows: thresholds and coarse counts."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dubito.arrays import Bools, Floats, Ints
from dubito.predictive.bands import FEWEST_ROWS, band_counts, band_means, bands_of
from dubito.predictive.conformal import Thresholds
from dubito.predictive.design import Design

_CLOSE = 0.5  # the second label's probability over the first's, from which a person should look
_TINY = 1e-300


def plausibility(probabilities: Floats) -> Floats:
    """[row, class] the conformity of each label: its probability, or 1 for the likeliest.

    The likeliest label is in every set, so no set is empty. Scoring it 1 lets the threshold know
    that, where adding it to the sets afterwards would cover more than was asked.
    """
    return np.where(_is_likeliest(probabilities), 1.0, probabilities)


def is_close_call(probabilities: Floats) -> Bools:
    """[row] whether the second label is at least half as likely as the first."""
    second = np.where(_is_likeliest(probabilities), 0.0, probabilities).max(axis=1)
    is_close: Bools = second >= _CLOSE * probabilities.max(axis=1)
    return is_close


def nonconformity(probabilities: Floats, labels: Ints) -> Floats:
    """[row] minus the log of the true label's plausibility."""
    return -np.log(np.maximum(plausibility(probabilities)[np.arange(len(labels)), labels], _TINY))


@dataclass(frozen=True)
class HeldOutLabels:
    """Counts are weighted, and in whole rows. A band is of `FEWEST_ROWS` or more."""

    count: int
    sets: tuple[Thresholds, ...]  # of `nonconformity`: for each class, and last for all
    # The likeliest labels, in bands of rising confidence.
    floors: Floats  # [band] where it starts
    rows: Floats  # [band]
    wrong: Floats  # [band]
    clear: Floats  # [2] the rows that are no close call, and the wrong ones among them
    # Costs decide by all the probabilities, so for them each likeliest label has its own bands.
    probabilities: Floats  # [band, class] the mean
    labels: Floats  # [band, class] rows of each true label
    # Each class against the rest.
    outcomes: Floats  # [3, class] rows that have it, that are given it, and both
    auroc: Floats  # [class] or -1 where it is undefined

    @classmethod
    def of(cls, probabilities: Floats, labels: Ints, design: Design, coverage: float) -> Self:
        """From `probabilities` [row, class] of rows that no weight saw."""
        weights, classes = design.weights, np.arange(probabilities.shape[1])
        likeliest, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
        is_wrong, is_clear = likeliest != labels, ~is_close_call(probabilities)
        is_true, is_given = labels[:, None] == classes, _is_likeliest(probabilities)
        scores, everyone = nonconformity(probabilities, labels), np.zeros_like(labels)
        pools = [*is_true.T, np.ones_like(is_wrong)]
        bands, by_label = bands_of(confidence), _bands_by_label(likeliest, confidence)

        def totals(*columns: Bools) -> Floats:
            return band_counts(everyone, np.column_stack(columns).astype(float), weights).ravel()

        return cls(
            len(labels),
            tuple(Thresholds.of(scores[own], design.take(own), 1 - coverage) for own in pools),
            _floors(bands, confidence),
            band_counts(bands, np.ones(len(labels)), weights),
            band_counts(bands, is_wrong.astype(float), weights),
            totals(is_clear, is_clear & is_wrong),
            band_means(by_label, probabilities, weights).round(4),
            band_counts(by_label, is_true.astype(float), weights),
            totals(is_true, is_given, is_true & is_given).reshape(3, -1),
            np.array([_auroc(is_true[:, i], probabilities[:, i], weights) for i in classes]),
        )

    def coarse(self, coverage: float) -> Self:
        """Fit to be stored."""
        return replace(self, sets=tuple(each.coarse(1 - coverage) for each in self.sets))

    def scores_about(self, positive: int) -> dict[str, float]:
        """F1 and AUROC of one class, as far as they are defined."""
        rows, given, found = self.outcomes[:, positive].tolist()
        scores = {"f1": 2 * found / max(rows + given, 1), "auroc": float(self.auroc[positive])}
        return {name: score for name, score in scores.items() if score >= 0}


def _is_likeliest(probabilities: Floats) -> Bools:
    is_likeliest: Bools = probabilities.argmax(axis=1)[:, None] == np.arange(probabilities.shape[1])
    return is_likeliest


def _floors(bands: Ints, confidence: Floats) -> Floats:
    """[band] half-way to the band below, so that no row lies on one."""
    ordered, starts = np.sort(confidence), np.bincount(bands).cumsum()[:-1]
    return np.append(0.0, (ordered[starts - 1] + ordered[starts]) / 2)


def _bands_by_label(likeliest: Ints, confidence: Floats) -> Ints:
    """[row] Labels that are seldom the likeliest share bands, with the least sure of the rest."""
    pools = np.where(np.bincount(likeliest)[likeliest] < FEWEST_ROWS, -1, likeliest)
    bands = np.empty_like(likeliest)
    for pool in np.unique(pools):
        own = pools == pool
        bands[own] = bands_of(confidence[own], len(pools)) + pool * len(pools)
    if 0 < (is_rare := pools < 0).sum() < min(FEWEST_ROWS, len(pools)):
        bands[is_rare] = bands[~is_rare][confidence[~is_rare].argmin()]
    return np.unique(bands, return_inverse=True)[1]


def _auroc(is_true: Bools, stated: Floats, weights: Floats) -> float:
    """Written out, since an install for serving has no scikit-learn to open an old file with."""
    place = np.unique(stated, return_inverse=True)[1]
    true, false = (np.bincount(place, weights * own) for own in (is_true, ~is_true))
    pairs = true.sum() * false.sum()
    return float(true @ (false.cumsum() - false / 2) / pairs) if pairs else -1.0
