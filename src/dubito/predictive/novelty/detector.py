"""Several signals on one scale, combined, and ranked against ordinary held-out rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np

from dubito.anonymity import SHARED_BY
from dubito.arrays import Array, Bools, Floats, Ints, group_maxima, looked_up
from dubito.data.encoded import EncodedTable
from dubito.errors import warn
from dubito.predictive.conformal import FEWEST_ROWS, Design, Thresholds, within_levels
from dubito.predictive.geometry import filled
from dubito.predictive.mixture import EPSILON

DEFAULT_RATES = (0.01, 0.02, 0.05)
"""False-alarm rates. A table takes the first that its rows allow, and other inputs the last."""

WIDEST_TAIL = 0.1
"""The largest share of ordinary rows whose measures set a signal's unit."""

FOLDS = 5
"""The folds of a cross-fit."""

FEW_VALUES = 16
"""The most values of one column that count as separate levels."""

MOST_LEVELS = 512
"""The most levels that are considered, over all columns together."""

MOST_NAMED = 3
"""The most columns that a row or a warning blames."""

# A fit or a subgroup has too many false alarms if they are over `_EXCESS` times the rate.
_EXCESS = 2
_SIGNIFICANCE = 0.02  # the chance with which that may happen by luck
_MOST_SUBGROUPS = 64
_SAME_VALUE = 1e-4  # in scaled units; a value that has been stored as float32 is still that value
_LEAST_UNIT = 0.1  # for a measure that is the same on all ordinary rows
_WILD = 5.0  # units of score above the strangest ordinary row


@dataclass(frozen=True)
class SignalInputs:
    """What the signals can look at, for some rows that have been through the network."""

    features: Floats  # [row, feature]
    disagreement: Floats  # [row]
    uncertainty: Floats  # [row]
    table: EncodedTable | None = None  # the inputs, if they are a table or a backbone's features
    feature_groups: tuple[int, ...] = ()  # the features' widths, layer by layer; empty for one
    statistics: Floats | None = None  # [row, statistic] of the pixels, if the rows are images
    shows_scope: bool = False  # whether `uncertainty` tells a text that is out of scope

    def __len__(self) -> int:
        return len(self.features)

    def take(self, rows: Array) -> Self:
        """The rows at these positions."""
        return replace(
            self,
            features=self.features[rows],
            disagreement=self.disagreement[rows],
            uncertainty=self.uncertainty[rows],
            table=None if self.table is None else self.table.take(rows),
            statistics=None if self.statistics is None else self.statistics[rows],
        )

    def cells(self) -> EncodedTable:
        """The table, for the signals that are fitted only where there is one."""
        assert self.table is not None
        return self.table


class Signal(ABC):
    """One way for a row to be strange, fitted on reference rows."""

    width: ClassVar[int] = 1  # how many measures it gives

    @abstractmethod
    def measure(self, rows: SignalInputs) -> Floats:
        """[row, measure] higher for stranger rows, on a roughly logarithmic scale."""


class ColumnSignal(Signal):
    """A signal that can point at columns."""

    @abstractmethod
    def blame(self, table: EncodedTable) -> Floats:
        """[row, encoded column] at least 0, numbers before categories; only ratios matter."""


def measure(signals: Sequence[Signal], rows: SignalInputs) -> Floats:
    """[row, measure] all the signals' measures side by side."""
    return np.hstack([signal.measure(rows) for signal in signals])


def has_columns(table: EncodedTable | None) -> bool:
    """Whether the rows are the user's own columns, which mean something one by one."""
    return table is not None and table.has_named_columns


@dataclass(frozen=True)
class Allowances:
    """Keeps false alarms from falling on a subgroup: the rows that have all of some levels.

    Any distance punishes a group for being small, or for being unlike the others. But a combination
    of values that training saw often is not strange. So where the training rows of such a
    combination would raise too many alarms, its scores are lowered until they do not.
    """

    columns: Ints  # [level] among the numbers and then the categories
    values: Floats  # [level]
    members: Floats  # [level, subgroup] 1 if the subgroup needs the level
    amounts: Floats  # [subgroup] taken off the score

    @classmethod
    def fit(cls, table: EncodedTable, scores: Floats, false_alarm: float) -> Self | None:
        """From cross-fitted `scores` [row], the worst subgroup first. None if none needs one."""
        columns, values = _levels(table)
        has = _has(table, columns, values).astype(np.float32)  # [row, level]
        bar, scores, pairs = np.quantile(scores, 1 - false_alarm), scores.copy(), has.T @ has
        members: list[Bools] = []
        amounts: list[float] = []
        while len(values) and len(amounts) < _MOST_SUBGROUPS:
            if not (levels := _worst_subgroup(has, pairs, scores > bar, false_alarm)):
                break
            own = has[:, levels].all(axis=1)
            highest = np.quantile(scores[own], 1 - _EXCESS * false_alarm, method="higher")
            amounts.append(np.floor(100 * (highest - bar) + 1) / 100)
            members.append(np.isin(np.arange(len(values)), levels))
            scores[own] -= amounts[-1]
        if not amounts:
            return None
        used = np.any(members, axis=0)
        return cls(
            columns[used], values[used], np.transpose(members)[used] * 1.0, np.array(amounts)
        )

    def __call__(self, table: EncodedTable) -> Floats:
        """[row] what is taken off each row's score."""
        met = _has(table, self.columns, self.values).astype(np.float64) @ self.members
        total: Floats = ((met > self.members.sum(axis=0) - 0.5) * self.amounts).sum(axis=1)
        return total


@dataclass(frozen=True)
class Detector:
    """Scores rows, ranks the scores, and names columns."""

    signals: tuple[Signal, ...]
    typical: Floats  # [measure] the median on ordinary rows
    unit: Floats  # [measure] from there to the mean of their `tail`
    thresholds: Thresholds  # of the scores of ordinary held-out rows
    p_values: Floats  # [step] the least `false_alarm` at which each of them may be used
    fixed_scale: bool = False  # `typical` and `unit` are to be kept even after a drift
    sharpness: float = 4.0  # the inverse temperature of the soft maximum
    tail: float = WIDEST_TAIL  # at about this share of rows, the signals raise alarms equally often
    allowances: Allowances | None = None
    level_thresholds: tuple[Thresholds, ...] = ()  # [level] of each subgroup's own rows
    level_p_values: tuple[Floats, ...] = ()  # [level][step]
    blameless: tuple[str, ...] = ()  # the columns that are always familiar

    @classmethod
    def fit(
        cls, signals: Sequence[Signal], measures: Floats, design: Design, tail: float = WIDEST_TAIL
    ) -> Self:
        """`measures` [row, measure] must be of rows that the signals were not fitted on.

        They set the scale too, so each is ranked on the scale of the other folds.
        """
        fold = np.unique(design.copies, return_inverse=True)[1] % FOLDS
        scaled = np.empty_like(measures)
        for own in fold == np.unique(fold)[:, None]:
            typical, unit = _scale(measures if own.all() else measures[~own], tail)
            scaled[own] = (measures[own] - typical) / unit
        ranking = _ranking(_combined(scaled, cls.sharpness), design)
        return cls(tuple(signals), *_scale(measures, tail), tail=tail, **ranking)

    def joined_by(self, signal: Signal, measures: Floats) -> Self:
        """With one more signal, scaled by its ordinary `measures`. It is still to be `reranked`."""
        typical, unit = map(np.append, (self.typical, self.unit), _scale(measures, self.tail))
        return replace(self, signals=(*self.signals, signal), typical=typical, unit=unit)

    def reranked(self, measures: Floats, design: Design, *, add: bool = False) -> Self:
        """The same signals on the same scale, ranked against other ordinary rows, or `add` them."""
        return replace(self, **_ranking(self.scores(measures), design, self if add else None))

    def scores(self, measures: Floats, table: EncodedTable | None = None) -> Floats:
        """[row] about 1 for the strangest of ordinary rows, and unbounded above.

        Rows are ranked without their `table`, and so without allowances. That is the safe side.
        """
        scores = _combined((measures - self.typical) / self.unit, self.sharpness)
        if self.allowances is None or table is None:
            return scores
        return scores - self.allowances(table)

    def ranks(self, scores: Floats, levels: Ints | None = None) -> Floats:
        """[row] 1 - p, for the conformal p of the highest threshold that each score passes.

        It is 1 far beyond all of them, so that a wild row is flagged however few they are.
        With `levels` [row, column], it is the lowest of the row's ranks within its subgroups.
        """
        if levels is None:
            edges, ranks = self._steps[0]
            return looked_up(np.searchsorted(edges, scores), ranks)
        reach, edges, ranks = self._steps_end_to_end
        keys = scores.clip(-reach, reach)[:, None] + 2 * reach * levels
        lowest: Floats = looked_up(np.searchsorted(edges, keys) + levels, ranks).min(axis=1)
        return lowest

    @cached_property
    def _steps(self) -> list[tuple[Floats, Floats]]:
        """[level] scores, rising, and the rank of a score that passes so many of them.

        Level 0, which any new value has, is ranked against all the rows.
        """
        steps, highest = [], self.thresholds.bars[0]
        of_levels = zip(self.level_thresholds[1:], self.level_p_values[1:], strict=True)
        for thresholds, p_values in [(self.thresholds, self.p_values), *of_levels]:
            wild = thresholds.bars.max(initial=highest) + _WILD
            steps.append((np.r_[thresholds.bars[::-1], wild], np.r_[0.0, 1 - p_values[::-1], 1.0]))
        return steps

    @cached_property
    def _steps_end_to_end(self) -> tuple[float, Floats, Floats]:
        """All the `_steps` on one line, for one search. A level's lie within `reach` of its 0."""
        edges, ranks = zip(*self._steps, strict=True)
        reach = float(np.ceil(np.abs(np.concatenate(edges)).max()) + 1)
        apart = [own + 2 * reach * level for level, own in enumerate(edges)]
        return reach, np.concatenate(apart), np.concatenate(ranks)

    @cached_property
    def _highest_ranks(self) -> list[float]:
        """[level] the highest rank of a row that is not wild."""
        return [float(ranks[:-1].max()) for _, ranks in self._steps]

    def can_flag(self, false_alarm: float, level: int = 0) -> bool:
        """Whether a row that is not wild can be called unfamiliar, overall or in one subgroup."""
        return self._highest_ranks[level] > 1 - false_alarm

    def default_rate(self) -> float:
        """The lowest rate whose threshold several rows reach, so one odd row hides no fault."""
        ranks = 1 - self.p_values[self.thresholds.misses >= SHARED_BY]
        rates = [r for r in DEFAULT_RATES if r >= self.tail and (ranks > 1 - r).any()]
        return min(rates, default=DEFAULT_RATES[-1])

    def check_rows(self, false_alarm: float) -> None:
        """Warn if the ordinary rows are too few for any rank to be under `false_alarm`."""
        if false_alarm and not self.can_flag(false_alarm):
            warn(
                f"false_alarm={false_alarm} needs {rows_to_rank(false_alarm)} "
                f"held-out rows or groups, and there are {self.thresholds.rows}, so only a row far "
                "stranger than all of them will be called unfamiliar. Raise false_alarm, or "
                "calibrate on more rows."
            )

    def alarms(self, measures: Floats) -> list[Floats]:
        """For each signal, [row] the highest of its measures, on the common scale."""
        starts = np.cumsum([0, *(signal.width for signal in self.signals)]).tolist()
        parts = (slice(*ends) for ends in pairwise(starts))
        return [((measures[:, i] - self.typical[i]) / self.unit[i]).max(axis=1) for i in parts]

    def worst_columns(self, table: EncodedTable, measures: Floats) -> Array:
        """[row, place] the user's columns that make each row strange, the worst first.

        The places left over hold None.
        """
        return looked_up(self.worst_places(table, measures), self.column_names(table))

    @staticmethod
    def column_names(table: EncodedTable) -> Array:
        """The user's columns, and last None."""
        return np.array([*dict.fromkeys(_sources(table)), None], object)

    def worst_places(self, table: EncodedTable, measures: Floats) -> Ints:
        """`worst_columns`, as positions in `column_names`."""
        names = self.column_names(table)[:-1]
        places_of = {name: place for place, name in enumerate(names)}
        groups = np.array([places_of[name] for name in _sources(table)])
        blame = group_maxima(self._blame(table, measures), groups)
        if self.blameless:
            blame = blame * ~np.isin(names, self.blameless)
        enough, places = blame.max(axis=1) / 2, []
        for _ in range(min(MOST_NAMED, len(names))):
            worst = blame.argmax(axis=1)
            places.append(np.where(blame.max(axis=1) > enough, worst, len(names)))
            blame = np.where(worst[:, None] == np.arange(len(names)), -1, blame)
        return np.column_stack(places)

    def _blame(self, table: EncodedTable, measures: Floats) -> Floats:
        """[row, encoded column] each signal's blame, weighted by how alarmed that signal is."""
        weighted = []
        for signal, alarm in zip(self.signals, self.alarms(measures), strict=True):
            if isinstance(signal, ColumnSignal):
                blame = signal.blame(table)
                # Below half way to the ordinary tail, a signal has nothing to point at.
                strength = np.maximum(alarm - 0.5, 0) / (blame.max(axis=1) + EPSILON**2)
                weighted.append(strength[:, None] * blame)
        total: Floats = reduce(np.add, weighted)
        return total


def rows_to_rank(false_alarm: float) -> int:
    """The fewest ordinary rows that give a p-value under this rate."""
    too_many = min(_EXCESS * false_alarm, 1 - _SIGNIFICANCE)
    return math.ceil(max(math.log(_SIGNIFICANCE) / math.log1p(-too_many), 1 / false_alarm))


def _ranking(scores: Floats, design: Design, earlier: Detector | None = None) -> dict[str, Any]:
    """The fields of a detector that rank its scores. An `earlier` one's rows count too."""
    rate = DEFAULT_RATES[0]
    thresholds = Thresholds.of(scores, design, rate, earlier.thresholds if earlier else None)
    of_levels = within_levels(scores, design, rate, earlier.level_thresholds if earlier else ())
    return {
        "thresholds": thresholds,
        "p_values": _p_values(thresholds),
        "level_thresholds": of_levels,
        "level_p_values": tuple(map(_p_values, of_levels)),
    }


def _p_values(thresholds: Thresholds) -> Floats:
    """[step] the p-value of a score that passes each threshold.

    Above the k-th highest of n scores lie k / (n + 1) of new rows on average, but in one fit a
    share that follows Beta(k, n + 1 - k). For a small k, the p-value is raised to allow for that.
    """
    from scipy.special import betaincinv  # slow to import, and not needed to predict

    k, n = thresholds.misses, thresholds.rows
    raised: Floats = betaincinv(k, n + 1 - k, 1 - _SIGNIFICANCE) / _EXCESS
    return np.maximum(k / (n + 1), raised)


def _scale(measures: Floats, tail: float) -> tuple[Floats, Floats]:
    """Each measure's median, and the distance from there to the mean of its highest `tail`."""
    typical = np.median(measures, axis=0)
    highest = np.sort(measures, axis=0)[-max(int(tail * len(measures)), SHARED_BY) :]
    return typical, np.maximum(highest.mean(axis=0) - typical, _LEAST_UNIT)


def _combined(scaled: Floats, sharpness: float) -> Floats:
    """A soft maximum: one alarmed signal is enough, and the others break ties."""
    sharpened = sharpness * scaled.T.copy()  # [measure, row], which NumPy reduces faster
    largest = sharpened.max(axis=0)
    scores = (largest + np.log(np.exp(sharpened - largest).sum(axis=0))) / sharpness
    # Rounded, so that the last bits of a matrix product cannot change a rank between batches.
    rounded: Floats = scores.astype(np.float32).astype(np.float64)
    return rounded


def _sources(table: EncodedTable) -> tuple[str, ...]:
    return table.layout.number_sources + table.layout.category_sources


def _cells(table: EncodedTable) -> Floats:
    return np.hstack([filled(table.numbers).astype(np.float32), table.codes.astype(np.float32)])


def _has(table: EncodedTable, columns: Ints, values: Floats) -> Bools:
    return abs(_cells(table)[:, columns] - values) < _SAME_VALUE


def _levels(table: EncodedTable) -> tuple[Ints, Floats]:
    """The commonest values of categories and few-valued numbers: their columns, and values."""
    found = []
    for column, cells in enumerate(_cells(table).T):
        values, counts = np.unique(cells, return_counts=True)
        if column >= table.numbers.shape[1] or len(values) <= FEW_VALUES:
            found += [
                (-n, column, v) for v, n in zip(values, counts, strict=True) if n >= FEWEST_ROWS
            ]
    kept = np.array(sorted(found)[:MOST_LEVELS]).reshape(-1, 3)
    return kept[:, 1].astype(np.int64), kept[:, 2].astype(np.float32)


def _worst_subgroup(has: Floats, pairs: Floats, is_alarm: Bools, false_alarm: float) -> list[int]:
    """The pair of levels with the most significant excess, and any more that add to it."""
    from scipy.special import bdtrc  # slow to import, and only a fit needs it

    def chances(alarms: Floats, rows: Floats) -> Floats:
        """The binomial tail of so many alarms, or 1 where they are no excess."""
        is_excess = (rows >= FEWEST_ROWS) & (alarms > np.maximum(_EXCESS * false_alarm * rows, 2))
        tails = np.ones(rows.shape)
        tails[is_excess] = bdtrc(alarms[is_excess] - 1, rows[is_excess].astype(int), false_alarm)
        return tails

    tails = chances(has[is_alarm].T @ has[is_alarm], pairs)
    levels, least = [*divmod(int(tails.argmin()), len(tails))], tails.min()
    while True:
        own = has[:, levels].all(axis=1)
        tails = chances(has[own & is_alarm].sum(axis=0), has[own].sum(axis=0))
        if not tails.min() < _SIGNIFICANCE * least:
            return levels if least < _SIGNIFICANCE else []
        levels, least = [*levels, int(tails.argmin())], tails.min()
