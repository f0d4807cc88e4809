"""Which rows train the weights, which stop the training, and which calibrate the result."""

from dataclasses import dataclass

import numpy as np

from dubito.arrays import Bools, Ints
from dubito.data.splits import LATEST_SHARE, Times, assign_folds
from dubito.errors import InputError
from dubito.runtime.labelled import HeldOut

ROWS_TO_CALIBRATE_APART = 10_000
"""From here on, a table can spare rows that nothing sees before calibration."""

_CALIBRATION_FOLDS = 10  # one of them is set apart
_VALIDATION_FOLDS, _VALIDATION_FOLDS_OF_MANY = 7, 25  # the second where it need not calibrate

MOST_HELD_OUT = 5_000
"""So many rows are enough to stop on or to calibrate with."""


@dataclass(frozen=True)
class Partition:
    """A division of the rows that never cuts a group."""

    trains: Bools  # [member, row]
    validates: Bools  # [member, row]
    held_out: HeldOut


def partition(
    groups: Ints,
    strata: Ints | None,
    members: int,
    by_folds: bool,
    rng: np.random.Generator,
    *,
    costly_rows: bool = False,
) -> Partition:
    """Members leave out one fold each, or else all leave out the same rows.

    With `costly_rows`, as images are, a large set gives fewer of them to validation.
    """
    n_groups = len(np.unique(groups))
    if n_groups < max(2, members * by_folds):
        raise InputError(
            f"The rows form {n_groups} groups, too few to hold some out for each of {members} "
            "members. Give finer groups, or set fewer members in the config."
        )
    everything = np.ones(len(groups), dtype=bool)
    apart = ~everything
    if len(groups) >= ROWS_TO_CALIBRATE_APART and n_groups >= 2 * _CALIBRATION_FOLDS * members:
        apart = hold_out(everything, groups, strata, _CALIBRATION_FOLDS, rng)

    if by_folds and members > 1:
        fold = _folds(~apart, groups, strata, members, rng)
        validates = fold == np.arange(members)[:, None]
        held_out = HeldOut(np.arange(len(groups)), fold[:, None])
    else:
        folds = _VALIDATION_FOLDS_OF_MANY if apart.any() and costly_rows else _VALIDATION_FOLDS
        validation = hold_out(~apart, groups, strata, folds, rng)
        validates = np.tile(validation, (members, 1))
        held_out = HeldOut(np.flatnonzero(validation), None)
    if apart.any():
        held_out = HeldOut(np.flatnonzero(apart), None)
    return Partition(~validates & ~apart, validates, held_out)


def partition_in_time(
    times: Times, groups: Ints, strata: Ints | None, members: int, rng: np.random.Generator
) -> Partition:
    """Every member trains on the earlier rows, and the latest validate and calibrate.

    Folds would each train on the future of their held-out rows, so there are none. A large set
    divides its latest rows at random: half stop the training, and the others calibrate.
    """
    is_large = len(groups) >= ROWS_TO_CALIBRATE_APART
    rows = min(round(LATEST_SHARE * len(groups)), 2 * MOST_HELD_OUT)
    validation = calibration = latest = latest_rows(times, groups, strata, rows, rng)
    if is_large and len(np.unique(groups[latest])) >= 2 * _CALIBRATION_FOLDS:
        fold = _folds(latest, groups, strata, 2, rng)
        validation, calibration = fold == 0, fold == 1
    trains, validates = (np.tile(part, (members, 1)) for part in (~latest, validation))
    return Partition(trains, validates, HeldOut(np.flatnonzero(calibration), None))


def latest_rows(
    times: Times, groups: Ints, strata: Ints | None, rows: int, rng: np.random.Generator
) -> Bools:
    """[row] about so many of the latest, and no class's last rows."""
    everything = np.ones(len(groups), dtype=bool)
    return _sparing_classes(times.latest(groups, rows, rng), everything, groups, strata)


def hold_out(
    among: Bools, groups: Ints, strata: Ints | None, folds: int, rng: np.random.Generator
) -> Bools:
    """[row] about one in `folds` of the rows `among`, and no class's last rows."""
    folds = min(max(folds, int(among.sum()) // MOST_HELD_OUT), len(np.unique(groups[among])))
    return _sparing_classes(_folds(among, groups, strata, folds, rng) == 0, among, groups, strata)


def _sparing_classes(held: Bools, among: Bools, groups: Ints, strata: Ints | None) -> Bools:
    """`held` without the groups of any class that would have no row left to train on."""
    if strata is not None:
        last_of_class = held & ~np.isin(strata, strata[among & ~held])
        spared = held & ~np.isin(groups, groups[last_of_class])
        if spared.any():
            return spared
    return held


def _folds(
    among: Bools, groups: Ints, strata: Ints | None, folds: int, rng: np.random.Generator
) -> Ints:
    """[row] fold numbers, and -1 for the rows not `among`."""
    fold = np.full(len(groups), -1)
    fold[among] = assign_folds(groups[among], None if strata is None else strata[among], folds, rng)
    return fold
