"""Fitting the signals, so that no row is measured by statistics that it helped to make."""

import numpy as np

from dubito.arrays import Floats, Ints
from dubito.data.images.features import EncodedFeatures
from dubito.data.splits import assign_folds
from dubito.predictive.novelty.detector import measure
from dubito.predictive.novelty.feature_signals import Direction
from dubito.predictive.novelty.network_signals import (
    Disagreement,
    FeatureDistance,
    LayerDistance,
    Uncertainty,
)
from dubito.predictive.novelty.signal import Evidence, Signal
from dubito.predictive.novelty.table_signals import fit_table_signals

_MOST_FOLDS = 10
_FEWEST_FOLDS = 6
_CELLS_FITTED = 4_000_000  # over all folds; large tables lose little with fewer folds


def fit_signals(
    reference: Evidence, rng: np.random.Generator, *, disagreement: bool = False
) -> list[Signal]:
    """The signals that learn what is ordinary from the reference rows.

    `disagreement` is a fair signal only if held-out rows meet all the members, as new rows do.
    """
    signals: list[Signal]
    if reference.table is None:  # without cells to look at, look deeper into the network
        signals = [*LayerDistance.fit_each(reference), Uncertainty()]
    elif isinstance(reference.table, EncodedFeatures):
        signals = [Direction.fit(reference.table), Uncertainty()]
    else:
        table_signals = fit_table_signals(reference.table, rng)
        signals = [FeatureDistance.fit(reference.features), *table_signals]
    return [*signals, Disagreement.fit(reference.disagreement)] if disagreement else signals


def cross_measure(
    evidence: Evidence, groups: Ints, rng: np.random.Generator, *, disagreement: bool = False
) -> Floats:
    """[row, measure] each row as measured by signals fitted without its group."""
    _, groups = np.unique(groups, return_inverse=True)
    if not groups.any():  # one group cannot be left out, but its rows can
        groups = np.arange(len(groups))
    table = evidence.table
    cells = evidence.features.size + (0 if table is None else table.numbers.size + table.codes.size)
    folds = min(max(_CELLS_FITTED // cells, _FEWEST_FOLDS), _MOST_FOLDS, int(groups.max()) + 1)
    fold = assign_folds(groups, None, folds, rng)
    parts = [
        measure(
            fit_signals(evidence.take(fold != i), rng, disagreement=disagreement),
            evidence.take(fold == i),
        )
        for i in np.unique(fold)
    ]
    measures = np.empty((len(evidence), parts[0].shape[1]))
    measures[np.argsort(fold, kind="stable")] = np.vstack(parts)
    return measures
