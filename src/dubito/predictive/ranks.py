"""Quantiles and intervals from a target's rank in its predicted distribution."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, ClassVar

import numpy as np

from dubito.arrays import Array, Floats, Ints
from dubito.predictive.value_task import ValueSummary, ValueTask, clipped, evenly_spread

LEAST_RANK = 1e-12


@dataclass(frozen=True, kw_only=True)
class RankedTask(ValueTask):
    """Each quantile is conformal by itself (Chernozhukov, Wüthrich and Zhu, 2021).

    Two such ends cover too much where values repeat, since a tail that stops at a spike misses
    less than its share. The other tail then takes the rest, as in Blaker's intervals (2000), and
    the two are conformal together.
    """

    most_misses: ClassVar[float]
    """As a multiple of the misses that were asked for, the most that any one row is to expect.

    Rows that are surely covered leave misses to the others. With no limit, a target that is
    nearly always 0 would get the interval from 0 to 0 in its riskiest rows too.
    """

    @abstractmethod
    def ranks_around(self, parameters: Floats, targets: Array) -> tuple[Floats, Floats]:
        """[row] the probability below each target, and that up to it."""

    @abstractmethod
    def nominal_quantile(self, parameters: Floats, level: Floats | float) -> Floats:
        """[row] of the distribution as it is. Each row may have its own `level`."""

    def step_at(self, parameters: Floats, level: Floats | float) -> tuple[Floats, Floats]:
        """[row] the nearest probabilities around `level` that the distribution function takes."""
        return self.ranks_around(parameters, self.nominal_quantile(parameters, level))

    def nonconformity(self, parameters: Floats, targets: Array) -> list[Floats]:
        tails = tail_scores(self._ranks(parameters, targets))
        if self.has_density:
            return tails
        return [*tails, tail_scores(self._p_values(parameters, targets))[0]]

    def unbounded_quantile(
        self, parameters: Floats, level: float, subgroups: Ints | None = None
    ) -> Floats:
        return self.nominal_quantile(parameters, self._conformal_level(level, subgroups))

    def standardised(self, summary: ValueSummary, targets: Array) -> Floats:
        ranks = self._ranks(summary.parameters, targets).clip(LEAST_RANK, 1 - LEAST_RANK)
        return np.array([*map(NormalDist().inv_cdf, ranks.tolist())])

    def interval_at(
        self, parameters: Floats, coverage: float, subgroups: Ints | None = None
    ) -> Floats:
        both = self.held_out.tails[2:]  # a density needs none, and older models have none
        if not both or math.isinf(bar := both[0].bar(1 - coverage)):
            return super().interval_at(parameters, coverage, subgroups)
        bars = bar if subgroups is None else self.level_bars(2, 1 - coverage, subgroups)
        misses = np.minimum(1 / (1 + np.exp(bars)), self.most_misses * (1 - coverage))
        below, first = self.step_at(parameters, misses / 2)
        last, up_to = self.step_at(parameters, 1 - misses / 2)
        # A tail takes what the other leaves, until that one's outermost value is the less likely.
        levels = np.minimum(misses - 1 + up_to, 1 - last), 1 - np.minimum(misses - below, first)
        ends = [self.nominal_quantile(parameters, level) for level in levels]
        return clipped(np.column_stack(ends), self.bounds)

    def _p_values(self, parameters: Floats, targets: Array) -> Floats:
        """[row] the probability of the target's own tail, and of no larger a tail opposite."""
        below, up_to = self.ranks_around(parameters, targets)
        low = up_to + 1 - self.step_at(parameters, 1 - up_to)[1]
        high = 1 - below + self.step_at(parameters, 1 - below)[0]
        return np.where(up_to < 1 - below, low, high)

    def _conformal_level(self, level: float, subgroups: Ints | None) -> Any:
        """The level at which to read a distribution, so that its quantile at `level` is conformal.

        With too few rows, the outermost rank is extended in proportion.
        """
        below, above, *_ = self.held_out.tails
        tail, share = (above, 1 - level) if level > 0.5 else (below, level)
        if math.isfinite(bar := tail.bar(share)):
            bars: Any = bar
            if subgroups is not None and level != 0.5:  # the median has no safe side
                bars = self.level_bars(int(level > 0.5), share, subgroups)
            beyond = 1 / (1 + np.exp(bars))
        else:
            beyond = min((tail.rows + 1) / (1 + math.exp(tail.bars[0])), 1.0) * share
        return 1 - beyond if level > 0.5 else beyond

    def _ranks(self, parameters: Floats, targets: Array) -> Floats:
        """[row] the probability below each target, with ties spread evenly: uniform if right."""
        below, up_to = self.ranks_around(parameters, targets)
        return below + (up_to - below) * evenly_spread(len(targets))


def tail_scores(ranks: Floats) -> list[Floats]:
    """The nonconformity of these ranks in the lower tail, and in the upper."""
    ranks = ranks.clip(LEAST_RANK, 1 - LEAST_RANK)
    log_odds = np.log(ranks / (1 - ranks))
    return [-log_odds, log_odds]
