"""Values, prediction intervals and the limit on their width."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from dubito.arrays import Array, Bools, Floats
from dubito.errors import InputError
from dubito.predictive.calibration import fit_widening
from dubito.predictive.conformal import allowed_misses, largest_residual
from dubito.predictive.gaussian_mixture import GaussianMixture, Marginal, ValueSummary
from dubito.predictive.mixture import Components
from dubito.predictive.policy import Policy, rows_needed, warn
from dubito.predictive.task import Acceptance, Answers
from dubito.predictive.transform import TargetTransform

_LARGEST_GAP = 1e100


def _no_rows() -> Floats:
    return np.empty(0)


@dataclass(frozen=True)
class HeldOutValues:
    """How held-out rows fared. The residuals are sorted apart, so no target can be worked out."""

    residuals: Floats = field(default_factory=_no_rows)  # |z - center| / spread, rising
    center: Floats = field(default_factory=_no_rows)  # [row]
    spread: Floats = field(default_factory=_no_rows)  # [row]
    novelty: Floats = field(default_factory=_no_rows)  # [row]


@dataclass(frozen=True)
class Regression:
    """The task of predicting a number."""

    transform: TargetTransform
    widening: float = 1.0
    held_out: HeldOutValues = field(default_factory=HeldOutValues)
    marginal: Marginal | None = None  # what a remote row falls back on

    @property
    def outputs(self) -> int:
        return 2

    def mixture(self, components: Components) -> GaussianMixture:
        return GaussianMixture.of(components, self.transform, self.marginal).widened(self.widening)

    def with_widening(self, widening: float) -> Self:
        return replace(self, widening=widening)

    def with_marginal(self, targets: Array, weights: Floats) -> Self:
        return replace(self, marginal=Marginal.fit(targets, weights, self.transform))

    def recalibrated(self, raw: GaussianMixture, targets: Array) -> Self:
        return self.with_widening(fit_widening(raw, targets, np.ones(len(targets))))

    def with_held_out(self, summary: ValueSummary, targets: Array, novelty: Floats) -> Self:
        gaps = np.minimum(np.abs(self.transform.forward(targets) - summary.center), _LARGEST_GAP)
        order = np.argsort(summary.center, kind="stable")  # hides file order
        rows = summary.center[order], summary.spread[order], novelty[order]
        return replace(self, held_out=HeldOutValues(np.sort(gaps / summary.spread), *rows))

    def predictions(self, summary: ValueSummary) -> Array:
        return summary.mean

    def intervals(self, rows: ValueSummary | HeldOutValues, policy: Policy) -> Floats:
        """[row, 2] lower and upper ends, in the target's units."""
        if policy.per_class or policy.max_error is not None:
            option = "per_class" if policy.per_class else "max_error"
            raise InputError(f"{option} is for classifiers. For a regressor, use max_width.")
        residuals = self.held_out.residuals
        if not allowed_misses(len(residuals), policy.coverage):
            warn(
                f"coverage={policy.coverage} needs {rows_needed(1 - policy.coverage)} held-out "
                f"rows, and there are {len(residuals)}, so the intervals assume Gaussian tails. "
                "Lower the coverage, or calibrate on more rows."
            )
        half = largest_residual(residuals, policy.coverage) * rows.spread
        return self.transform.inverse(np.column_stack([rows.center - half, rows.center + half]))

    def answers(self, summary: ValueSummary, policy: Policy) -> Answers:
        intervals = self.intervals(summary, policy)
        if policy.max_width is not None and not (left := self.acceptance(policy)).is_reachable:
            warn(left.sentence)
        columns = {
            "prediction": summary.mean,
            "std": summary.std,
            "aleatoric_std": summary.aleatoric_std,
            "epistemic_std": summary.epistemic_std,
            "lower": intervals[:, 0],
            "upper": intervals[:, 1],
        }
        return Answers(columns, _too_wide(intervals, policy))

    def spelled_out(self, columns: dict[str, Array]) -> dict[str, Array]:
        return columns

    def probability_columns(self, summary: ValueSummary) -> dict[str, Array]:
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
        summary: ValueSummary,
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
        scores = {
            "rmse": metrics.rmse(targets, summary.mean),
            "rce": metrics.rce(targets, summary.mean, summary.std),
            "tce": metrics.tce(targets, summary.mean, summary.std),
            "coverage": metrics.interval_coverage(targets, intervals),
            "width": metrics.interval_width(intervals),
            "aurc": metrics.aurc(np.abs(targets - summary.mean), -summary.std),
            "accepted": float(accepted.mean()),
        }
        if accepted.any():
            scores["accepted_rmse"] = metrics.rmse(targets[accepted], summary.mean[accepted])
        return scores

    def shift_scores(self, ordinary: ValueSummary, shifted: ValueSummary) -> dict[str, float]:
        return {"delta_std": float(shifted.std.mean() - ordinary.std.mean())}


def _too_wide(intervals: Floats, policy: Policy) -> Bools:
    return intervals[:, 1] - intervals[:, 0] > (policy.max_width or np.inf)
