"""What held-out rows guarantee about new ones: conformal thresholds, and a limit on errors.

A model keeps no score of a single row. It keeps rounded thresholds, and totals over *bands* of rows
that are alike.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import zip_longest
from typing import Self

import numpy as np

from dubito.arrays import Array, Floats, Ints, looked_up

FEWEST_ROWS = 20
"""Enough to have statistics of their own, as a band, a cluster or a subgroup does."""

FLOAT32_ERROR = 2 * float(np.finfo(np.float32).eps)
"""The relative error of a number that has been through float32 arithmetic."""

RISK = 0.1
"""The chance, over held-out samples, that more errors are accepted than `max_error` allows."""

# The shares of misses that people ask for. Each gets a threshold of its own.
_USUAL_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.025, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)
_ROWS_PER_STEP = 4  # between two other thresholds
_MOST_STEPS = 200  # in a sequence of thresholds or bands
_STARTS = 5  # of sequences of binomial tests
_ROUNDS = 4  # of fitting each column's shifts in turn
_BEYOND_ALL = 1e6  # stands for an infinite threshold, since scores are logarithms


@dataclass(frozen=True)
class Design:
    """A sampling design: how much evidence some rows are, given their weights and their groups.

    Rows of one group may all err together, so they count as one.
    """

    weights: Floats  # [row]
    groups: Ints  # [row] as the user stated them
    copies: Ints  # [row] equal for rows that may be copies of each other
    levels: Ints | None = None  # [row, column] the subgroups within which guarantees must hold
    level_count: int = 0

    @classmethod
    def simple(cls, rows: int) -> Self:
        """The design of independent rows of equal weight."""
        return cls(np.ones(rows), np.arange(rows), np.arange(rows))

    def take(self, rows: Array | slice) -> Self:
        """The design of the rows at these positions."""
        levels = None if self.levels is None else self.levels[rows]
        return type(self)(
            self.weights[rows], self.groups[rows], self.copies[rows], levels, self.level_count
        )

    def standard_error(self, values: Floats) -> float:
        """The cluster-robust standard error of the weighted mean of `values` [row]."""
        shares, groups = self.weights / self.weights.sum(), len(np.unique(self.groups))
        totals = np.bincount(self.groups, shares * (values - shares @ values))
        return float(np.sqrt(totals @ totals * groups / max(groups - 1, 1)))

    @cached_property
    def effective_rows(self) -> int:
        """Kish's (sum w)^2 / sum w^2 over the groups, with the weights or without if fewer."""
        if not len(self.weights):
            return 0
        totals = (np.bincount(self.groups, w) for w in (self.weights / self.weights.max(), None))
        kish = min(total.sum() ** 2 / (total @ total) for total in totals)
        return min(math.floor(round(kish, 6)), len(np.unique(self.copies)))


@dataclass(frozen=True)
class Thresholds:
    """A new row's score is above `bars[i]` with probability at most `misses[i] / (rows + 1)`.

    A held-out row's exact score, beside that row's inputs, would give its target away. So only
    some ranks are kept, and each is rounded up by about the distance between neighbouring scores.
    """

    rows: int = 0  # effective
    misses: Ints = field(default_factory=lambda: np.empty(0, np.int64))  # [step] rising from 1
    bars: Floats = field(default_factory=lambda: np.empty(0))  # [step] falling

    @classmethod
    def of(cls, scores: Floats, design: Design, share: float, earlier: Self | None = None) -> Self:
        """From held-out `scores` [row] on a logarithmic scale. `share` of misses is kept too.

        They hold for a row drawn by its weight, and for one drawn without regard to it. The rows
        behind `earlier` thresholds count too, with their scores interpolated between those.
        """
        if not (rows := design.effective_rows):
            return earlier or cls()
        if earlier is not None and earlier.rows:
            falling, places = _ranked(scores, design, 1 + np.arange(rows))
            # Less their slack, or each addition would round them up by a whole step.
            bare = earlier.bars - 1.01 * (with_slack(earlier.bars) - earlier.bars)
            known = np.interp(1 + np.arange(earlier.rows), earlier.misses, bare)
            return cls.of(np.r_[known, falling[places]], Design.simple(earlier.rows + rows), share)
        every = max(_ROWS_PER_STEP, rows // _MOST_STEPS)
        asked = [allowed_misses(rows, 1 - each) for each in (share, *_USUAL_SHARES)]
        misses = np.union1d(
            np.clip([1, 2, 3, rows, *asked], 1, rows), np.arange(every, rows, every)
        )
        bars = _rounded_up(*_ranked(scores, design, misses))
        return cls(rows, misses, np.maximum.accumulate(bars[::-1])[::-1].copy())

    def bar(self, share: float) -> float:
        """What a new score exceeds at most this `share` of the time; infinite if rows are few."""
        step = int(self.misses.searchsorted(allowed_misses(self.rows, 1 - share), "right"))
        return float(self.bars[step - 1]) if step else math.inf


@dataclass(frozen=True)
class LevelThresholds:
    """Thresholds of one nonconformity score that hold within each subgroup, or *level*.

    Each level has thresholds from its own rows, and a row takes the highest of its levels' (Barber,
    Candès, Ramdas and Tibshirani, 2021). With several columns, that alone would cover too much: one
    hard region raises the threshold of both sexes, and so of every easy region. So the scores are
    first shifted by a sum of one term for each level, fitted to the quantile that is asked for
    (Jung, Noarov, Ramalingam and Roth, 2023). After that the levels' thresholds nearly agree.
    """

    shifts: Floats  # [level]
    own: tuple[Thresholds, ...]  # [level] of its rows' scores, less all their shifts

    @classmethod
    def of(cls, scores: Floats, design: Design, share: float, earlier: Self | None = None) -> Self:
        """As `Thresholds.of`. `earlier` rows count too, and keep their shifts."""
        assert design.levels is not None
        shifts = _shifts(scores, design, share) if earlier is None else earlier.shifts
        shifted = scores - shifts[design.levels].sum(axis=1)
        return cls(shifts, within_levels(shifted, design, share, earlier.own if earlier else ()))

    def bars(self, share: float, levels: Ints) -> Floats:
        """[row] the threshold for `levels` [row, column]; huge if a level has too few rows."""
        own = np.minimum([each.bar(share) for each in self.own], _BEYOND_ALL)
        shifts = looked_up(levels, self.shifts).sum(axis=1)
        bars: Floats = shifts + looked_up(levels, own).max(axis=1)
        return bars


def level_thresholds(
    scores: Sequence[Floats],
    design: Design,
    shares: Sequence[float],
    earlier: Sequence[LevelThresholds],
) -> tuple[LevelThresholds, ...]:
    """One for each of a task's `scores` [row] and its share of misses. Empty without subgroups."""
    if design.levels is None:
        return ()
    each = zip_longest(scores, shares, earlier)
    return tuple(LevelThresholds.of(new, design, share, known) for new, share, known in each)


def within_levels(
    scores: Floats, design: Design, share: float, earlier: Sequence[Thresholds] = ()
) -> tuple[Thresholds, ...]:
    """[level] thresholds from each level's own rows.

    They are empty for level 0, of new values, and for a level so small that they would reveal rows.
    """
    if design.levels is None:
        return ()
    found = [Thresholds()]
    for level in range(1, design.level_count):
        own = (design.levels == level).any(axis=1)
        known = earlier[level] if earlier else Thresholds()
        has_enough = known.rows or own.sum() >= FEWEST_ROWS
        found.append(
            Thresholds.of(scores[own], design.take(own), share, known) if has_enough else known
        )
    return tuple(found)


def _shifts(scores: Floats, design: Design, share: float) -> Floats:
    """[level] a quantile regression on the levels, by coordinate descent. One column needs none."""
    shifts, levels = np.zeros(design.level_count), design.levels
    assert levels is not None
    for column in [*levels.T] * _ROUNDS if levels.shape[1] > 1 else ():
        residuals = scores - shifts[levels].sum(axis=1)
        own = within_levels(residuals, replace(design, levels=column[:, None]), share)
        shifts += np.nan_to_num([each.bar(share) for each in own], posinf=0)
    return shifts


@lru_cache  # each call of `assess` asks, and rounding to decimals is slow
def allowed_misses(rows: int, coverage: float) -> int:
    """floor((rows + 1)(1 - coverage)): the threshold is this far in from the worst score.

    At 0, no held-out score is bad enough to promise `coverage`.
    """
    return min(math.floor(round((rows + 1) * (1 - coverage), 9)), rows)


def rows_needed(share: float) -> int:
    """The fewest held-out rows that a new row exceeds, all of them, at most `share` of the time."""
    return math.ceil(round(1 / share, 9)) - 1


def rows_available(effective: int, rows: int) -> str:
    """How many held-out rows there are, for a warning that they are too few."""
    if effective == rows:
        return str(rows)
    return f"{rows:,}, whose groups, copies or weights make them count as {effective}"


def with_slack(scores: Floats) -> Floats:
    """Raised just enough that an export's rounding cannot put a tied score above them."""
    return scores + FLOAT32_ERROR * np.maximum(np.abs(scores), 1)


def _ranked(scores: Floats, design: Design, misses: Ints) -> tuple[Floats, Ints]:
    """The scores, falling, and the place that so many effective rows reach, weighted or not."""
    worst_first = np.argsort(-scores, kind="stable")
    shares = (misses - 1 + 1e-6) / design.effective_rows
    places = (
        np.searchsorted(np.cumsum(weights / weights.sum()), shares)
        for weights in (design.weights[worst_first], np.ones(len(scores)))
    )
    return scores[worst_first].astype(np.float64), np.minimum(*places)


def _rounded_up(falling: Floats, places: Ints) -> Floats:
    """The scores at `places`, each to a power of two near the spacing of its neighbours."""
    padded = np.pad(falling, _ROWS_PER_STEP, constant_values=(np.inf, -np.inf))
    above, scores, below = (padded[places + i * _ROWS_PER_STEP] for i in range(3))
    spacing = np.minimum(np.minimum(above - scores, scores - below) / _ROWS_PER_STEP, 1)
    step = 2 ** np.floor(np.log2(np.maximum(spacing, FLOAT32_ERROR)))  # a shared score hardly moves
    return with_slack(np.ceil(scores / step) * step)


def bands_of(values: Floats, total: int | None = None) -> Ints:
    """[row] numbers from 0 that rise with `values`. Equal values stay together.

    A band has at least `FEWEST_ROWS`, unless it is the only one, and more if the `total` is large.
    """
    fewest = max(FEWEST_ROWS, (total or len(values)) // _MOST_STEPS)
    ordered, floors, start = np.sort(values), [], 0
    while start + 2 * fewest <= len(ordered):
        start = int(np.searchsorted(ordered, ordered[start + fewest - 1], "right"))
        if start + fewest <= len(ordered):
            floors.append(ordered[start])
    return np.searchsorted(floors, values, "right")


def bands_within(pools: Ints, values: Floats) -> Ints:
    """[row] bands inside each of the `pools`. Small pools share some, or join the lowest band."""
    pools = np.where(np.bincount(pools)[pools] < FEWEST_ROWS, -1, pools)
    bands = np.empty_like(pools)
    for pool in np.unique(pools):
        own = pools == pool
        bands[own] = bands_of(values[own], len(pools)) + pool * len(pools)
    if 0 < (is_rare := pools < 0).sum() < min(FEWEST_ROWS, len(pools)):
        bands[is_rare] = bands[~is_rare][values[~is_rare].argmin()]
    return np.unique(bands, return_inverse=True)[1]


def bands_by_level(levels: Ints, values: Floats) -> tuple[Ints, Ints]:
    """[row] bands of rows that share their `levels`, and [band, column] the commonest in each."""
    bands = bands_within(np.unique(levels, axis=0, return_inverse=True)[1].ravel(), values)
    parts = (levels[bands == band].T for band in range(bands.max() + 1))
    return bands, np.array([[np.bincount(column).argmax() for column in own] for own in parts])


def _band_totals(bands: Ints, values: Floats, weights: Floats) -> Floats:
    """[band, ...] of `values` [row, ...], with the weights scaled to a mean of 1."""
    totals = np.zeros((bands.max() + 1, *values.shape[1:]))
    np.add.at(totals, bands, (values.T * (weights / weights.mean())).T)
    return totals


def band_counts(bands: Ints, is_counted: Floats, weights: Floats) -> Floats:
    """[band, ...] in whole rows, since an exact sum of known weights would tell which were added.

    From the highest band down, the running total is rounded up.
    """
    running = np.ceil(_band_totals(bands, is_counted, weights)[::-1].cumsum(axis=0).round(6))
    counts: Floats = np.diff(running, axis=0, prepend=0)[::-1].copy()
    return counts


def band_means(bands: Ints, values: Floats, weights: Floats) -> Floats:
    """[band, ...] the weighted mean of `values` [row, ...] in each band."""
    sizes = _band_totals(bands, np.ones(len(bands)), weights)
    return (_band_totals(bands, values, weights).T / sizes).T


def least_confidence(confidence: Floats, rows: Floats, wrong: Floats, max_error: float) -> float:
    """The lowest threshold shown to keep the error rate under `max_error`; infinite if none is.

    The arguments are [band], and the counts are of independent rows.
    Each threshold gets an exact binomial test. Going down from a start and stopping at the first
    failure needs no correction for multiple tests (fixed-sequence testing). Several starts share
    the risk, so that a few early errors do not end the search.
    """
    level = RISK / _STARTS
    fewest = math.log(level) / math.log1p(-max_error)  # rows that pass if none of them is wrong
    doubt, place = np.unique(-confidence, return_inverse=True)  # ties go together
    sizes = np.floor(np.bincount(place, rows).cumsum().round(6)).astype(int)
    errors = np.minimum(np.ceil(np.bincount(place, wrong).cumsum().round(6)).astype(int), sizes)
    if not len(sizes) or sizes[-1] < fewest:
        return math.inf
    tried = np.searchsorted(sizes, np.geomspace(math.ceil(fewest), sizes[-1], _MOST_STEPS).round())
    tried[-1] = len(sizes) - 1
    passed = np.array([binomial_cdf(errors[i], sizes[i], max_error) <= level for i in tried])
    starts = np.linspace(0, _MOST_STEPS - 1, _STARTS).astype(int)
    reached = [tried[start:][np.logical_and.accumulate(passed[start:])] for start in starts]
    lowest = np.concatenate(reached).max(initial=-1)
    return float(-doubt[lowest]) if lowest >= 0 else math.inf


def binomial_cdf(events: int, trials: int, chance: float) -> float:
    """P(at most `events`). Written out, since an install for serving has no SciPy."""
    k = np.arange(events)
    log_ratios = np.log((trials - k) / (k + 1) * chance / (1 - chance))  # of P(k + 1) to P(k)
    log_masses = trials * math.log1p(-chance) + np.cumsum(np.append(0, log_ratios))
    return float(np.exp(log_masses).sum())
