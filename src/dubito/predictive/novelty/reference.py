"""Fitting the signals, so that no row is measured by statistics that it helped to make."""

from collections.abc import Iterator

import numpy as np

from dubito.arrays import Bools, Floats, Ints
from dubito.data.images.features import EncodedFeatures
from dubito.data.splits import assign_folds, separable
from dubito.predictive.novelty.detector import Detector, measure
from dubito.predictive.novelty.feature_signals import Direction
from dubito.predictive.novelty.network_signals import (
    Disagreement,
    LayerDistance,
    TextureDistance,
    Uncertainty,
)
from dubito.predictive.novelty.pixel_signals import PixelRarity
from dubito.predictive.novelty.signal import Evidence, Signal
from dubito.predictive.novelty.table_signals import fit_table_signals

_MOST_FOLDS = 10
_FEWEST_FOLDS = 6
_CELLS_FITTED = 4_000_000  # over all folds; large tables lose little with fewer folds
_ROWS_FOR_SCALE = 1_000


def fit_signals(
    reference: Evidence,
    rng: np.random.Generator,
    *,
    disagreement: bool = False,
    whole: Evidence | None = None,
) -> list[Signal]:
    """The signals that learn what is ordinary from the reference rows.

    `disagreement` is a fair signal only if held-out rows meet all the members, as new rows do.
    `whole` has the rows of all the folds, if these are of some.
    """
    signals: list[Signal]
    table = reference.table
    if table is None:  # without cells to look at, look deeper into the network
        signals = [*LayerDistance.fit_each(reference), Uncertainty()]
        if reference.statistics is not None:
            signals.append(TextureDistance.fit(reference))
    elif isinstance(table, EncodedFeatures):
        signals = [Direction.fit(reference)]
    else:
        signals = fit_table_signals(table, (whole or reference).cells(), rng)
    if reference.statistics is not None:
        signals.append(PixelRarity.fit(reference.statistics, is_quiet=table is not None))
    return [*signals, Disagreement.fit(reference.disagreement)] if disagreement else signals


def scaled_detector(
    reference: Evidence, groups: Ints, rng: np.random.Generator, *, disagreement: bool
) -> Detector:
    """Signals and scales from the reference rows alone. It is still to be `reranked`."""
    parts: list[Floats] = []
    for _, measures in _measured_folds(reference, groups, rng, disagreement):
        parts.append(measures)
        if sum(map(len, parts)) >= _ROWS_FOR_SCALE:
            break
    signals = fit_signals(reference, rng, disagreement=disagreement)
    return Detector.ranked_against(signals, np.vstack(parts))


def cross_measure(
    evidence: Evidence, groups: Ints, rng: np.random.Generator, *, disagreement: bool = False
) -> Floats:
    """[row, measure] each row as measured by signals fitted without its group."""
    folds, parts = zip(*_measured_folds(evidence, groups, rng, disagreement), strict=True)
    measures = np.empty((len(evidence), parts[0].shape[1]))
    for fold, part in zip(folds, parts, strict=True):
        measures[fold] = part
    return measures


def _measured_folds(
    evidence: Evidence, groups: Ints, rng: np.random.Generator, disagreement: bool
) -> Iterator[tuple[Bools, Floats]]:
    groups, table = separable(groups), evidence.table
    cells = evidence.features.size + (0 if table is None else table.numbers.size + table.codes.size)
    folds = min(max(_CELLS_FITTED // cells, _FEWEST_FOLDS), _MOST_FOLDS, int(groups.max()) + 1)
    fold = assign_folds(groups, None, folds, rng)
    for number in np.unique(fold):
        others = evidence.take(fold != number)
        signals = fit_signals(others, rng, disagreement=disagreement, whole=evidence)
        yield fold == number, measure(signals, evidence.take(fold == number))
