"""Values, quantiles, prediction intervals and the limit on their width."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import TYPE_CHECKING, ClassVar, Generic, Protocol, Self, TypeVar

import numpy as np

from dubito.arrays import Array, Bools, Floats
from dubito.errors import InputError
from dubito.predictive.bands import band_counts, band_means, bands_of
from dubito.predictive.bounds import UNBOUNDED, Bounds, clipped, described
from dubito.predictive.calibration import fit_widening
from dubito.predictive.conformal import Thresholds, allowed_misses
from dubito.predictive.design import Design
from dubito.predictive.gaussian_mixture import GaussianMixture, Marginal, ValueSummary
from dubito.predictive.mixture import Components
from dubito.predictive.policy import Policy, counted, rows_needed, warn
from dubito.predictive.task import Acceptance, Answers
from dubito.predictive.transform import TargetTransform

KEPT_PRECISION = 2.0**-14
"""How far saving an older model may move the threshold of its own intervals."""
_GAPS = (1e-100, 1e100)


class Moments(Protocol):
    """What every summary of a distribution over numbers has. All are [row]."""

    @property
    def mean(self) -> Floats: ...
    @property
    def std(self) -> Floats: ...
    @property
    def aleatoric_std(self) -> Floats: ...
    @property
    def epistemic_std(self) -> Floats: ...


class HeldOutRows(Protocol):
    """Thresholds, and the mean distribution of each band of rows by their spread."""

    @property
    def count(self) -> int: ...
    @property
    def effective_rows(self) -> int: ...
    @property
    def rows(self) -> Floats:
        """[band]"""

    def coarse(self, coverage: float) -> Self:
        """Fit to be stored."""


Summary = TypeVar("Summary", bound=Moments)
Rows = TypeVar("Rows", bound=HeldOutRows)


@dataclass(frozen=True)
class ValueTask(ABC, Generic[Summary, Rows]):
    """The task of predicting a number, whatever the likelihood. Answers keep to the `bounds`."""

    bounds: Bounds = field(default=UNBOUNDED, kw_only=True)

    _tails_together: ClassVar[int] = 1  # 2 if one set of conformity scores serves both

    if TYPE_CHECKING:  # a field of each subclass

        @property
        def held_out(self) -> Rows: ...

    @property
    @abstractmethod
    def likelihood(self) -> str:
        """Its name, for a reader."""

    @property
    def has_density(self) -> bool:
        """Whether `log_likelihood` is a density at every value, and so compares with others."""
        return True

    @abstractmethod
    def unbounded_quantile(self, rows: Summary | Rows, level: float) -> Floats:
        """[row] calibrated on the held-out rows."""

    @abstractmethod
    def standardised(self, summary: Summary, targets: Array) -> Floats:
        """[row] errors that are standard normal if the spread is right."""

    @property
    def held_out_rows(self) -> int:
        return self.held_out.count

    def coarse(self, coverage: float) -> Self:
        return replace(self, held_out=self.held_out.coarse(coverage))  # type: ignore[call-arg]

    def predictions(self, summary: Summary) -> Array:
        return clipped(summary.mean, self.bounds)

    def quantiles(self, rows: Summary | Rows, levels: Sequence[float], asked: str = "") -> Floats:
        """[row, level] in the target's units. A warning names them as `asked`."""
        outermost, held = max(levels, key=lambda level: abs(level - 0.5)), self.held_out
        misses = self._tails_together * min(outermost, 1 - outermost)
        if not allowed_misses(held.effective_rows, 1 - misses):
            warn(
                f"{asked or f'The quantile at {outermost:g}'} needs {rows_needed(misses)} held-out "
                f"rows, and there are {counted(held.effective_rows, held.count)}, so the answers "
                "assume the likelihood's own tails. Ask for a less extreme level, or calibrate on "
                "more rows."
            )
        columns = [self.unbounded_quantile(rows, level) for level in levels]
        return clipped(np.column_stack(columns), self.bounds)

    def intervals(self, rows: Summary | Rows, policy: Policy) -> Floats:
        """[row, 2] lower and upper ends, in the target's units."""
        if policy.per_class or policy.max_error is not None:
            option = "per_class" if policy.per_class else "max_error"
            raise InputError(f"{option} is for classifiers. For a regressor, use max_width.")
        ends = (1 - policy.coverage) / 2, (1 + policy.coverage) / 2
        return self.quantiles(rows, ends, f"coverage={policy.coverage}")

    def check_bounds(self, targets: Array) -> None:
        """Warn of targets that no answer can reach."""
        if outside := int((clipped(targets, self.bounds) != targets).sum()):
            warn(
                f"The model's answers are {described(self.bounds)}, and {outside:,} of the "
                f"{len(targets):,} targets are not, so no interval covers them. Fit again with "
                "wider bounds."
            )

    def answers(self, summary: Summary, policy: Policy) -> Answers:
        intervals = self.intervals(summary, policy)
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
            quantiles = self.quantiles(summary, policy.quantiles)
            columns |= {f"q_{level}": quantiles[:, i] for i, level in enumerate(policy.quantiles)}
        return Answers(columns, _too_wide(intervals, policy))

    def spelled_out(self, columns: dict[str, Array]) -> dict[str, Array]:
        return columns

    def probability_columns(self, summary: Summary) -> dict[str, Array]:
        return {}

    def acceptance(self, policy: Policy) -> Acceptance:
        held = self.held_out
        intervals = self.intervals(held, policy)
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
        summary: Summary,
        targets: Array,
        weights: Floats,
        policy: Policy,
        novelty: Floats,
        positive: object,
    ) -> dict[str, float]:
        from dubito import metrics  # SciPy and scikit-learn: not needed to predict

        if positive is not None:
            raise InputError(f"A regressor has no positive label, such as {positive!r}. Omit it.")
        intervals = self.intervals(summary, policy)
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

    def shift_scores(self, ordinary: Summary, shifted: Summary) -> dict[str, float]:
        return {"delta_std": float(shifted.std.mean() - ordinary.std.mean())}


def _no_rows() -> Floats:
    return np.empty(0)


@dataclass(frozen=True)
class HeldOutValues:
    """How held-out rows fared under a Gaussian."""

    count: int = 0
    residuals: Thresholds = field(default_factory=Thresholds)  # of log(|z - center| / spread)
    center: Floats = field(default_factory=_no_rows)  # [band]
    spread: Floats = field(default_factory=_no_rows)  # [band]
    rows: Floats = field(default_factory=_no_rows)  # [band]

    @classmethod
    def of(
        cls,
        residuals: Thresholds,
        center: Floats,
        spread: Floats,
        weights: Floats,
        transform: TargetTransform,
    ) -> Self:
        """From each row's `center` and `spread`."""
        bands = bands_of(transform.inverse(center + spread) - transform.inverse(center - spread))
        center, spread = (band_means(bands, values, weights) for values in (center, spread))
        rows = band_counts(bands, np.ones(len(bands)), weights)
        return cls(len(bands), residuals, center, spread, rows)

    @property
    def effective_rows(self) -> int:
        return self.residuals.rows

    def coarse(self, coverage: float) -> Self:
        return replace(self, residuals=self.residuals.coarse(1 - coverage, KEPT_PRECISION))

    def half_width(self, coverage: float) -> float:
        """Of an interval, in spreads.

        With too few rows the guarantee would need an infinite one. The largest residual is then
        extended as a Gaussian tail would be.
        """
        if math.isfinite(bar := self.residuals.bar(1 - coverage)):
            return math.exp(bar)
        rows, largest = self.residuals.rows, math.exp(self.residuals.bars[0])
        stretch = max(largest / _gaussian_half_width(rows / (rows + 1)), 1.0)
        return stretch * _gaussian_half_width(coverage)


def log_residuals(residuals: Floats) -> Floats:
    """The scores of `HeldOutValues.residuals`."""
    return np.log(np.clip(residuals, *_GAPS))


def _gaussian_half_width(coverage: float) -> float:
    return -NormalDist().inv_cdf((1 - coverage) / 2)


@dataclass(frozen=True)
class Regression(ValueTask[ValueSummary, HeldOutValues]):
    """Predicting a number with Gaussian noise, in its own units or in a transform of them."""

    transform: TargetTransform
    widening: float = 1.0
    held_out: HeldOutValues = field(default_factory=HeldOutValues)
    marginal: Marginal | None = None  # what a remote row falls back on

    _tails_together = 2

    @property
    def outputs(self) -> int:
        return 2

    @property
    def likelihood(self) -> str:
        knee = self.transform.knee
        return "Gaussian" if knee is None else f"Gaussian in asinh(y / {knee:.3g})"

    def mixture(self, components: Components) -> GaussianMixture:
        return GaussianMixture.of(components, self.transform, self.marginal).widened(self.widening)

    def with_widening(self, widening: float) -> Self:
        return replace(self, widening=widening)

    def with_marginal(self, targets: Array, weights: Floats) -> Self:
        return replace(self, marginal=Marginal.fit(targets, weights, self.transform))

    def balanced(self, mixtures: object, targets: Array, weights: Floats) -> Self:
        return self

    def recalibrated(self, raw: GaussianMixture, targets: Array, weights: Floats) -> Self:
        self.check_bounds(targets)
        return self.with_widening(fit_widening(raw, targets, weights))

    def with_held_out(
        self, summary: ValueSummary, targets: Array, design: Design, coverage: float
    ) -> Self:
        gaps = np.minimum(np.abs(self.transform.forward(targets) - summary.center), _GAPS[1])
        residuals = Thresholds.of(log_residuals(gaps / summary.spread), design, 1 - coverage)
        rows = summary.center, summary.spread, design.weights
        return replace(self, held_out=HeldOutValues.of(residuals, *rows, self.transform))

    def unbounded_quantile(self, rows: ValueSummary | HeldOutValues, level: float) -> Floats:
        half = self.held_out.half_width(abs(2 * level - 1))
        return self.transform.inverse(rows.center + np.sign(level - 0.5) * half * rows.spread)

    def standardised(self, summary: ValueSummary, targets: Array) -> Floats:
        errors: Floats = (targets - summary.mean) / summary.std
        return errors


def _too_wide(intervals: Floats, policy: Policy) -> Bools:
    return intervals[:, 1] - intervals[:, 0] > (policy.max_width or np.inf)
