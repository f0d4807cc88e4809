"""Predicting a number, whatever the likelihood: bounds, quantiles, intervals and their scores."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, Self, TypeAlias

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
    bands_of,
)
from dubito.predictive.mixture import Components
from dubito.predictive.policy import Policy, rows_available, rows_needed
from dubito.predictive.subgroups import bands_by_level, level_thresholds
from dubito.predictive.task import Acceptance, Answers, Task

Bounds: TypeAlias = tuple[float | None, float | None]
"""The lowest and the highest value; None where there is no bound."""

UNBOUNDED: Bounds = (None, None)

LEVELS = (np.arange(377) + 0.5) / 377
"""Evenly spread probabilities, whose quantiles are a sample without randomness."""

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
    """An extreme that many rows share; else 0 for a target of one sign, and 1 for a share."""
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


def shares_of_misses(coverage: float, scores: int) -> list[float]:
    """What each of a task's nonconformity `scores` may miss, for an interval to cover so much."""
    return [1 - coverage] if scores == 1 else [*[(1 - coverage) / 2] * 2, 1 - coverage][:scores]


def described(bounds: Bounds) -> str:
    """As in `from 0 to 1`; empty if there are none."""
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
        cls,
        tails: Sequence[Thresholds],
        parameters: Floats,
        dispersion: Floats,
        weights: Floats,
        subgroups: Ints | None = None,
    ) -> Self:
        """From each row's `parameters` and `dispersion`."""
        bands = bands_of(dispersion)
        if subgroups is not None:
            bands, subgroups = bands_by_level(subgroups, dispersion)
        rows = band_counts(bands, np.ones(len(bands)), weights)
        return cls(
            len(bands), tuple(tails), band_means(bands, parameters, weights), rows, subgroups
        )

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
        """Its name, for a reader."""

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
        """[row] calibrated on the held-out rows."""

    @abstractmethod
    def standardised(self, summary: ValueSummary, targets: Array) -> Floats:
        """[row] errors that are standard normal if the spread is right."""

    @property
    def held_out_rows(self) -> int:
        return self.held_out.count

    def recalibrated(self, components: Components, targets: Array, weights: Floats) -> Self:
        self.check_bounds(targets)
        return self.calibrated(components, targets, weights)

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
        shares = shares_of_misses(coverage, len(scores))
        each = zip_longest(scores, shares, self.held_out.tails if add else ())
        tails = [Thresholds.of(new, design, share, old) for new, share, old in each]
        rows = parameters, self.dispersion(parameters), design.weights, design.levels
        held_out = HeldOutValues.of(tails, *rows)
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
        """[row, level] in the target's units. A warning names them as `asked`."""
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

    def scores(
        self,
        summary: ValueSummary,
        targets: Array,
        weights: Floats,
        policy: Policy,
        novelty: Floats,
        positive: object,
        subgroups: Ints | None = None,
    ) -> dict[str, float]:
        from dubito import metrics  # SciPy and scikit-learn: not needed to predict

        if positive is not None:
            raise InputError(f"A regressor has no positive label, such as {positive!r}. Omit it.")
        intervals = self.intervals(summary.parameters, policy, subgroups)
        accepted = ~_too_wide(intervals, policy) & ~policy.unfamiliar(novelty)
        mean, ones = self.predictions(summary), np.ones(len(targets))
        standard = self.standardised(summary, targets), 0 * ones, ones
        scores = {
            "rmse": metrics.rmse(targets, mean, sample_weight=weights),
            "rce": metrics.rce(*standard, sample_weight=weights),
            "tce": metrics.tce(*standard, sample_weight=weights),
            "coverage": metrics.interval_coverage(targets, intervals, sample_weight=weights),
            "width": metrics.interval_width(intervals, sample_weight=weights),
            "aurc": metrics.aurc(np.abs(targets - mean), -summary.std, sample_weight=weights),
            "accepted": float(np.average(accepted, weights=weights)),
        }
        if accepted.any():
            scores["accepted_rmse"] = metrics.rmse(
                targets[accepted], mean[accepted], sample_weight=weights[accepted]
            )
        return scores

    def shift_scores(self, ordinary: ValueSummary, shifted: ValueSummary) -> dict[str, float]:
        return {"delta_std": float(shifted.std.mean() - ordinary.std.mean())}


def _too_wide(intervals: Floats, policy: Policy) -> Bools:
    return intervals[:, 1] - intervals[:, 0] > (policy.max_width or np.inf)
