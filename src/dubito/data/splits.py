"""Folds that keep groups whole, and are alike in size and in their mix of strata."""

import numpy as np

from dubito.arrays import Floats, Ints

_PLACED_SINGLY = 2000  # the groups after these are small enough to be dealt out in runs


def assign_folds(groups: Ints, strata: Ints | None, folds: int, rng: np.random.Generator) -> Ints:
    """[row] fold numbers. No fold is empty if there are at least as many groups as folds.

    scikit-learn's StratifiedGroupKFold does the same, but takes minutes on large tables.
    """
    group = np.unique(groups, return_inverse=True)[1]
    stratum = np.zeros_like(group) if strata is None else np.unique(strata, return_inverse=True)[1]
    sizes = np.bincount(group)
    shuffled = rng.permutation(len(group))
    typical = np.empty_like(sizes)  # [group] the stratum of one of its rows, taken at random
    typical[group[shuffled]] = stratum[shuffled]
    order = np.lexsort((rng.random(len(sizes)), typical, -sizes))
    large, small = np.split(order, [max(_PLACED_SINGLY, folds)])

    fold_of = np.empty_like(sizes)  # [group]
    load = np.zeros((folds, int(stratum.max(initial=0)) + 1))  # [fold, stratum] rows so far
    totals = np.bincount(stratum)
    by_group, ends = stratum[np.argsort(group, kind="stable")], np.cumsum(sizes)
    for one in large:
        mix = np.bincount(by_group[ends[one] - sizes[one] : ends[one]], minlength=len(totals))
        fold_of[one] = _neediest_fold(load, mix / totals)
        load[fold_of[one]] += mix
    for level in np.unique(typical[small]):
        run = rng.permutation(small[typical[small] == level])
        fold_of[run] = _deal(sizes[run], load[:, level], load.sum(axis=1))
        load[:, level] += np.bincount(fold_of[run], weights=sizes[run], minlength=folds)
    return rng.permutation(folds)[fold_of[group]]


def separable(groups: Ints) -> Ints:
    """[row] groups numbered from 0. A lone group cannot be left out, but its rows can."""
    numbers = np.unique(groups, return_inverse=True)[1]
    return numbers if numbers.any() else np.arange(len(numbers))


def _neediest_fold(load: Floats, shares: Floats) -> int:
    """An empty fold; else the one with least of this group's strata; else the smallest."""
    rows = load.sum(axis=1)
    return int(np.lexsort((rows, load @ shares, rows > 0))[0])


def _deal(sizes: Ints, load: Floats, rows: Floats) -> Ints:
    """[group] cuts a run of groups into one stretch per fold, as long as that fold is short."""
    ascending = np.sort(load)
    level = ((np.cumsum(ascending) + sizes.sum()) / np.arange(1, len(load) + 1)).min()
    smallest_first = np.argsort(rows, kind="stable")
    bounds = np.cumsum(np.maximum(level - load, 0)[smallest_first])
    middles = np.cumsum(sizes) - sizes / 2
    return smallest_first[np.minimum(np.searchsorted(bounds, middles), len(load) - 1)]
