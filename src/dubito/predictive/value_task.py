"""Predicting a number, whatever the likelihood: bounds, quantiles, intervals and their scores."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from statistics import NormalDist
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from dubito.anonymity import SMALLEST_CLUSTER
from dubito.arrays import Array, Bools, Floats, Ints
from dubito.errors import InputError, warn
from dubito.predictive.conformal import (
    FEWEST_ROWS,
    Design,
    Thresholds,
    allowed_misses,
    band_counts,
    band_means,
    bands_by_level,
    bands_of,
    level_thresholds,
    rows_available,
    rows_needed,
)
from dubito.predictive.policy import Policy
from dubito.predictive.task import Acceptance, AnsweredRows, Answers, Scores, Task

Bounds: TypeAlias = tuple[float | None, float | None]
"""The lowest and the highest value; None where there is no bound."""

UNBOUNDED: Bounds = (None, None)

LEVELS = (np.arange(377) + 0.5) / 377
"""Evenly spread probabilities, whose quantiles are a sample without randomness."""

LEAST_RANK = 1e-12
"""A rank stays this far from 0 and 1, so that its log-odds are finite."""

_ATOM_SHARE = 0.05  # of the rows share a value that gets a bin of its own


def evenly_spread(count: int) -> Floats:
    """[count] the golden-ratio sequence, of which any stretch covers the unit interval evenly."""
    points: Floats = (0.5 + (np.sqrt(5) - 1) / 2 * np.arange(count)) % 1
    return points


def atoms_of(y: Floats) -> Floats:
    """The values that many of the rows share, the commonest first."""
    values, counts = np.unique(y, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return values[order[counts[order] >= max(_ATOM_SHARE * len(y), SMALLEST_CLUSTER)]]


def found_bounds(y: Floats) -> Bounds:
    """Each bound is an extreme that many rows share; else 0 for one sign, and 1 for a share."""
    if len(y) < FEWEST_ROWS:  # they may all be positive by chance
        return UNBOUNDED
    least, most, atoms = float(y.min()), float(y.max()), atoms_of(y)
    low = 0.0 if least >= 0 else None
    high = 0.0 if most <= 0 else 1.0 if least >= 0 and most <= 1 else None
    return least if least in atoms else low, most if most in atoms else high


def clipped(values: Floats, bounds: Bounds) -> Floats:
    """Each value, or the bound that it passes."""
    low, high = bounds
    values = values if low is None else np.maximum(values, low)
    return values if high is None else np.minimum(values, high)


def described(bounds: Bounds) -> str:
    """The bounds in words, as in `from 0 to 1`; empty if there are none."""
    low, high = bounds
    if low is None:
        return "" if high is None else f"at most {high:g}"
    return f"at least {low:g}" if high is None else f"from {low:g} to {high:g}"


@dataclass(frozen=True)
class ValueSummary:
    """Moments in the target's units, and what the likelihood reads its quantiles from."""

    mean: Floats  # [row]
    aleatoric_std: Floats  # [row]
    epistemic_std: Floats  # [row]
    parameters: Floats  # [row, parameter] a Gaussian's center and spread, or each bin's probability

    @property
    def std(self) -> Floats:
        """The whole standard deviation."""
        return np.hypot(self.aleatoric_std, self.epistemic_std)


@dataclass(frozen=True)
class HeldOutValues:
    """What a regressor keeps of its held-out rows, in bands of rising dispersion."""

    count: int = 0
    tails: tuple[Thresholds, ...] = ()  # of each of the task's `nonconformity` scores
    parameters: Floats = field(default_factory=lambda: np.empty(0))  # [band, parameter] the mean
    rows: Floats = field(default_factory=lambda: np.empty(0))  # [band]
    subgroups: Ints | None = None  # [band, column]

    @classmethod
    def of(
        cls, tails: Sequence[Thresholds], parameters: Floats, dispersion: Floats, design: Design
    ) -> Self:
        """From each row's `parameters` and `dispersion`."""
        if design.levels is None:
            bands, subgroups = bands_of(dispersion), None
        else:
            bands, subgroups = bands_by_level(design.levels, dispersion)
        means = band_means(bands, parameters, design.weights)
        rows = band_counts(bands, np.ones(len(bands)), design.weights)
        return cls(len(bands), tuple(tails), means, rows, subgroups)

    def with_bands_of(self, earlier: Self) -> Self:
        """The same thresholds, with the bands of both."""
        names = [name for name, part in vars(self).items() if isinstance(part, np.ndarray)]
        bands: dict[str, Any] = {n: np.r_[getattr(earlier, n), getattr(self, n)] for n in names}
        return replace(self, count=earlier.count + self.count, **bands)


@dataclass(frozen=True, kw_only=True)
class ValueTask(Task[ValueSummary]):
    """The task of predicting a number. Its answers keep to the `bounds`."""

    bounds: Bounds = UNBOUNDED
    held_out: HeldOutValues = field(default_factory=HeldOutValues)

    @property
    @abstractmethod
    def likelihood(self) -> str:
        """The likelihood's name, as `dubito show` gives it."""

    @property
    def has_density(self) -> bool:
        """Whether `log_likelihood` is a density at every value, and so compares with others."""
        return True

    @abstractmethod
    def nonconformity(self, parameters: Floats, targets: Array) -> list[Floats]:
        """Each [row]: a score for each tail, the lower first; one for both; or all three."""

    @abstractmethod
    def dispersion(self, parameters: Floats) -> Floats:
        """[row] a measure in the target's units that grows with the width of an interval."""

    @abstractmethod
    def unbounded_quantile(
        self, parameters: Floats, level: float, subgroups: Ints | None = None
    ) -> Floats:
        """[row] the conformal quantile at `level`, before the bounds are applied."""

    @abstractmethod
    def standardised(self, summary: ValueSummary, targets: Array) -> Floats:
        """[row] errors that are standard normal if the spread is right."""

    @property
    def held_out_rows(self) -> int:
        return self.held_out.count

    def with_held_out(
        self,
        summary: ValueSummary,
        targets: Array,
        design: Design,
        coverage: float,
        *,
        add: bool = False,
    ) -> Self:
        scores = self.nonconformity(parameters := summary.parameters, targets)
        misses = 1 - coverage  # each tail may have half, and a score for both tails has them all
        shares = [misses] if len(scores) == 1 else [misses / 2, misses / 2, misses][: len(scores)]
        each = zip_longest(scores, shares, self.held_out.tails if add else ())
        tails = [Thresholds.of(new, design, share, old) for new, share, old in each]
        held_out = HeldOutValues.of(tails, parameters, self.dispersion(parameters), design)
        return replace(
            self,
            held_out=held_out.with_bands_of(self.held_out) if add else held_out,
            by_level=level_thresholds(scores, design, shares, self.by_level if add else ()),
        )

    def level_bars(self, tail: int, share: float, subgroups: Ints) -> Floats:
        """[row] the threshold of one of the `nonconformity` scores, within each row's subgroups.

        A level with too few rows gets the worst score of all. Of two tails, neither passes the
        median of all the rows, so that quantiles cannot cross.
        """
        tails, bars = self.held_out.tails, self.by_level[tail].bars(share, subgroups)
        bars = bars if len(tails) == 1 else np.maximum(bars, tails[tail].bar(0.5))
        limited: Floats = np.minimum(bars, tails[tail].bars[0])
        return limited

    def predictions(self, summary: ValueSummary) -> Floats:
        """[row] the mean, within the bounds."""
        return clipped(summary.mean, self.bounds)

    def expectations(self, summary: ValueSummary) -> Floats:
        return self.predictions(summary)[:, None]

    def quantiles(
        self,
        parameters: Floats,
        levels: Sequence[float],
        asked: str = "",
        subgroups: Ints | None = None,
    ) -> Floats:
        """[row, level] conformal quantiles within the bounds. `asked` names them in a warning."""
        outermost, tails = max(levels, key=lambda level: abs(level - 0.5)), self.held_out.tails
        misses = 2 / len(tails[:2]) * min(outermost, 1 - outermost)  # above one threshold
        if not allowed_misses(tails[0].rows, 1 - misses):
            available = rows_available(tails[0].rows, self.held_out_rows)
            warn(
                f"{asked or f'The quantile at {outermost:g}'} needs {rows_needed(misses)} held-out "
                f"rows, and there are {available}, so the answers assume the likelihood's own "
                "tails. Ask for a less extreme level, or calibrate on more rows."
            )
        columns = [self.unbounded_quantile(parameters, level, subgroups) for level in levels]
        return clipped(np.column_stack(columns), self.bounds)

    def intervals(
        self, parameters: Floats, policy: Policy, subgroups: Ints | None = None
    ) -> Floats:
        """[row, 2] lower and upper ends, in the target's units."""
        if policy.per_class or policy.max_error is not None:
            option = "per_class" if policy.per_class else "max_error"
            raise InputError(f"{option} is for classifiers. For a regressor, use max_width.")
        return self.interval_at(parameters, policy.coverage, subgroups)

    def interval_at(
        self, parameters: Floats, coverage: float, subgroups: Ints | None = None
    ) -> Floats:
        """[row, 2] between two quantiles that leave equal tails."""
        ends = (1 - coverage) / 2, (1 + coverage) / 2
        return self.quantiles(parameters, ends, f"coverage={coverage}", subgroups)

    def check_bounds(self, targets: Array) -> None:
        """Warn of targets that no answer can reach."""
        if outside := int((clipped(targets, self.bounds) != targets).sum()):
            warn(
                f"The model's answers are {described(self.bounds)}, and {outside:,} of the "
                f"{len(targets):,} targets are not, so no interval covers them. Fit again with "
                "wider bounds."
            )

    def answers(
        self, summary: ValueSummary, policy: Policy, subgroups: Ints | None = None
    ) -> Answers:
        intervals = self.intervals(summary.parameters, policy, subgroups)
        if policy.max_width is not None and not (left := self.acceptance(policy)).is_reachable:
            warn(left.sentence)
        columns = {
            "prediction": self.predictions(summary),
            "std": summary.std,
            "aleatoric_std": summary.aleatoric_std,
            "epistemic_std": summary.epistemic_std,
            "lower": intervals[:, 0],
            "upper": intervals[:, 1],
        }
        if policy.quantiles:
            quantiles = self.quantiles(summary.parameters, policy.quantiles, subgroups=subgroups)
            columns |= {f"q_{level}": quantiles[:, i] for i, level in enumerate(policy.quantiles)}
        return Answers(columns, _too_wide(intervals, policy))

    def acceptance(self, policy: Policy) -> Acceptance:
        held = self.held_out
        intervals = self.intervals(held.parameters, policy, held.subgroups)
        too_wide = _too_wide(intervals, policy)
        if too_wide.all():
            return Acceptance(
                f"max_width={policy.max_width} cannot be met for more than a few rows: the "
                f"narrowest intervals of the {held.count:,} held-out rows are about "
                f"{np.diff(intervals).min():.3g} wide. Allow wider ones, or lower the coverage.",
                is_reachable=False,
            )
        share = (1 - policy.false_alarm) * np.average(~too_wide, weights=held.rows)
        return Acceptance(f"This accepts about {share:.1%} of the {held.count:,} held-out rows.")

    def scores(self, rows: AnsweredRows[ValueSummary], policy: Policy, positive: object) -> Scores:
        from dubito import metrics  # SciPy and scikit-learn: not needed to predict

        if positive is not None:
            raise InputError(f"A regressor has no positive label, such as {positive!r}. Omit it.")
        summary, targets, weights = rows.summary, rows.targets, rows.weights
        intervals = self.intervals(summary.parameters, policy, rows.levels)
        accepted = ~_too_wide(intervals, policy) & ~policy.unfamiliar(rows.novelty)
        mean, ones = self.predictions(summary), np.ones(len(targets))
        standard = self.standardised(summary, targets), 0 * ones, ones
        scores = {
            "rmse": metrics.rmse(targets, mean, sample_weight=weights),
            "rce": metrics.rce(*standard, sample_weight=weights),
            "tce": metrics.tce(*standard, sample_weight=weights),
            "coverage": metrics.interval_coverage(targets, intervals, sample_weight=weights),
            "width": metrics.interval_width(intervals, sample_weight=weights),
            "aurc": metrics.aurc(np.abs(targets - mean), -summary.std, sample_weight=weights),
            "accepted": rows.mean(accepted),
        }
        if accepted.any():
            scores["accepted_rmse"] = metrics.rmse(
                targets[accepted], mean[accepted], sample_weight=weights[accepted]
            )
        return scores

    def shift_scores(self, ordinary: ValueSummary, shifted: ValueSummary) -> Scores:
        return {"delta_std": float(shifted.std.mean() - ordinary.std.mean())}


@dataclass(frozen=True, kw_only=True)
class RankedTask(ValueTask):
    """A task whose nonconformity is the target's rank in its predicted distribution.

    Each quantile is conformal by itself (Chernozhukov, Wüthrich and Zhu, 2021). Two such ends cover
    too much where values repeat, since a tail that stops at a spike misses less than its share.
    The other tail then takes the rest, as in Blaker's intervals (2000), and the two are conformal
    together.
    """

    most_misses: ClassVar[float]
    """A limit on any one row's chance of a miss, as a multiple of 1 - coverage.

    Rows that are surely covered leave misses to the others. With no limit, a target that is
    nearly always 0 would get the interval from 0 to 0 in its riskiest rows too.
    """

    @abstractmethod
    def ranks_around(self, parameters: Floats, targets: Array) -> tuple[Floats, Floats]:
        """[row] the probability below each target, and that up to it."""

    @abstractmethod
    def nominal_quantile(self, parameters: Floats, level: Floats | float) -> Floats:
        """[row] the quantile of the uncorrected distribution. Each row may have its own `level`."""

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


def _too_wide(intervals: Floats, policy: Policy) -> Bools:
    return intervals[:, 1] - intervals[:, 0] > (policy.max_width or np.inf)
