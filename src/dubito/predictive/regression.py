"""Values, quantiles, prediction intervals and the limit on their width."""

from abc import ABC, abstractmethod
from collections.abc import Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, Generic, Protocol, Self, TypeVar

import numpy as np

from dubito.arrays import Array, Bools, Floats
from dubito.errors import InputError
from dubito.predictive.bounds import UNBOUNDED, Bounds, clipped, described
from dubito.predictive.calibration import fit_widening
from dubito.predictive.conformal import allowed_misses, largest_residual
from dubito.predictive.gaussian_mixture import GaussianMixture, Marginal, ValueSummary
from dubito.predictive.mixture import Components
from dubito.predictive.policy import Policy, rows_needed, warn
from dubito.predictive.task import Acceptance, Answers
from dubito.predictive.transform import TargetTransform

_LARGEST_GAP = 1e100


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


class HeldOutRows(Sized, Protocol):
    """Its length is the number of rows that calibrate."""

    @property
    def novelty(self) -> Floats: ...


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

    def predictions(self, summary: Summary) -> Array:
        return clipped(summary.mean, self.bounds)

    def quantiles(self, rows: Summary | Rows, levels: Sequence[float], asked: str = "") -> Floats:
        """[row, level] in the target's units. A warning names them as `asked`."""
        outermost, count = max(levels, key=lambda level: abs(level - 0.5)), len(self.held_out)
        misses = self._tails_together * min(outermost, 1 - outermost)
        if not allowed_misses(count, 1 - misses):
            warn(
                f"{asked or f'The quantile at {outermost:g}'} needs {rows_needed(misses)} held-out "
                f"rows, and there are {count}, so the answers assume the likelihood's own tails. "
                "Ask for a less extreme level, or calibrate on more rows."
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
        intervals = self.intervals(self.held_out, policy)
        too_wide = _too_wide(intervals, policy)
        if too_wide.all():
            return Acceptance(
                f"max_width={policy.max_width} cannot be met: the narrowest interval of the "
                f"{len(intervals):,} held-out rows is {np.diff(intervals).min():.4g} wide. "
                "Allow wider intervals, or lower the coverage.",
                is_reachable=False,
            )
        accepted = ~too_wide & ~policy.unfamiliar(self.held_out.novelty)
        share = accepted.mean()
        return Acceptance(f"This accepts {share:.1%} of the {len(accepted):,} held-out rows.")

    def scores(
        self,
        summary: Summary,
        targets: Array,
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
            "rmse": metrics.rmse(targets, mean),
            "rce": metrics.rce(*standard),
            "tce": metrics.tce(*standard),
            "coverage": metrics.interval_coverage(targets, intervals),
            "width": metrics.interval_width(intervals),
            "aurc": metrics.aurc(np.abs(targets - mean), -summary.std),
            "accepted": float(accepted.mean()),
        }
        if accepted.any():
            scores["accepted_rmse"] = metrics.rmse(targets[accepted], mean[accepted])
        return scores

    def shift_scores(self, ordinary: Summary, shifted: Summary) -> dict[str, float]:
        return {"delta_std": float(shifted.std.mean() - ordinary.std.mean())}


def _no_rows() -> Floats:
    return np.empty(0)


@dataclass(frozen=True)
class HeldOutValues:
    """How held-out rows fared. The residuals are sorted apart, so no target can be worked out."""

    residuals: Floats = field(default_factory=_no_rows)  # |z - center| / spread, rising
    center: Floats = field(default_factory=_no_rows)  # [row]
    spread: Floats = field(default_factory=_no_rows)  # [row]
    novelty: Floats = field(default_factory=_no_rows)  # [row]

    def __len__(self) -> int:
        return len(self.residuals)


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

    def recalibrated(self, raw: GaussianMixture, targets: Array) -> Self:
        self.check_bounds(targets)
        return self.with_widening(fit_widening(raw, targets, np.ones(len(targets))))

    def with_held_out(self, summary: ValueSummary, targets: Array, novelty: Floats) -> Self:
        gaps = np.minimum(np.abs(self.transform.forward(targets) - summary.center), _LARGEST_GAP)
        order = np.argsort(summary.center, kind="stable")  # hides file order
        rows = summary.center[order], summary.spread[order], novelty[order]
        return replace(self, held_out=HeldOutValues(np.sort(gaps / summary.spread), *rows))

    def unbounded_quantile(self, rows: ValueSummary | HeldOutValues, level: float) -> Floats:
        half = largest_residual(self.held_out.residuals, abs(2 * level - 1))
        return self.transform.inverse(rows.center + np.sign(level - 0.5) * half * rows.spread)

    def standardised(self, summary: ValueSummary, targets: Array) -> Floats:
        errors: Floats = (targets - summary.mean) / summary.std
        return errors


def _too_wide(intervals: Floats, policy: Policy) -> Bools:
    return intervals[:, 1] - intervals[:, 0] > (policy.max_width or np.inf)
