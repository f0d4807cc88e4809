"""Measuring how far a network's answer moves with each column, by moving the column."""

from dataclasses import replace
from typing import Any

import numpy as np

from dubito.arrays import Floats
from dubito.data.encoded import EncodedTable
from dubito.predictive.fallback import Effects
from dubito.predictive.support import ends, filled
from dubito.predictive.task import Task
from dubito.runtime.network import FrozenNetwork
from dubito.runtime.passes import passes

_ROWS = 128
_STEP = 0.05  # of a column's range
_CELLS = 20_000_000  # through the network, in all
_FEWEST_PROBES, _MOST_PROBES = 8, 128


def measure_effects(
    network: FrozenNetwork, task: Task[Any], table: EncodedTable, rng: np.random.Generator
) -> Effects:
    """On some training rows. In a wide table, columns move together and share their effect.

    A small step finds a rough function's slope, and a swap finds a jump between clusters.
    """
    rows = table.take(rng.integers(len(table), size=_ROWS))
    donors = table.take(rng.integers(len(table), size=_ROWS))
    # A date's trend is one value to distances, and so it stays still.
    still, swapped, values = (filled(_timeless(network, t).numbers) for t in (rows, donors, table))
    low, high = ends(np.sort(values, axis=0))
    span, width = np.where(high > low, high - low, 1.0), len(low)
    stepped = np.clip(still + _STEP * span * rng.choice([-1, 1], still.shape), low, high)
    moves = np.stack([np.where((low <= still) & (still <= high), stepped, still), swapped]) - still
    moves *= ~np.isnan(rows.numbers)  # [kind, row, number]

    before = _locations(network, task, rows)
    probes = np.clip(_CELLS // (2 * _ROWS * table.columns), _FEWEST_PROBES, _MOST_PROBES)
    probe_of = np.arange(table.columns) % probes
    slopes, swaps = np.zeros(width), np.zeros(table.columns)
    for moved in probe_of == np.unique(probe_of)[:, None]:
        own = moves * moved[:width]
        numbers = np.vstack(list(rows.numbers + own)).astype(np.float32)
        codes = np.vstack([rows.codes, np.where(moved[width:], donors.codes, rows.codes)])
        after = _locations(network, task, replace(rows, numbers=numbers, codes=codes))
        changes = ((after.reshape(2, *before.shape) - before) ** 2).sum(axis=2).mean(axis=1)
        lengths = ((own / span) ** 2).sum(axis=2).mean(axis=1)
        steepest = np.divide(changes, lengths, out=np.zeros(2), where=lengths > 0).max()
        slopes[moved[:width]] = np.sqrt(steepest)
        swaps[moved] = np.sqrt(changes[1] / moved.sum())
    return Effects(slopes / span, swaps)


def _timeless(network: FrozenNetwork, table: EncodedTable) -> EncodedTable:
    return network.domain.timeless(table) or table


def _locations(network: FrozenNetwork, task: Task[Any], table: EncodedTable) -> Floats:
    return np.vstack([chunk.mixture.location() for chunk in passes(network, task, table)])
