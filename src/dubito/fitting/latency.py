"""Keeping a model within `max_latency_ms`, by a cost model fitted to timings on this machine."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import nnls

from dubito.architecture import Architecture
from dubito.arrays import Floats
from dubito.fitting.plan import Plan
from dubito.fitting.shrinking import ladder
from dubito.search.cost import Work

HEADROOM = 0.85  # of the limit is planned for, since timings vary
_NEGLIGIBLE = 0.05  # of the fixed cost, such as a backbone's, which no smaller network would save


@dataclass(frozen=True)
class LatencyBudget:
    """milliseconds = `rates` @ (1, convolutional multiply-adds, dense ones, layers)"""

    limit_ms: float
    rates: Floats
    work: Callable[[Architecture], Work]

    @classmethod
    def fitted(
        cls,
        limit_ms: float,
        work: Callable[[Architecture], Work],
        timings: dict[Architecture, float],
    ) -> Self:
        """Least squares in relative error, with no negative rate."""
        counts = np.array([(1, *work(architecture)) for architecture in timings], dtype=float)
        relative = counts / np.array(list(timings.values()))[:, None]
        units = np.maximum(relative.max(axis=0), 1e-12)
        return cls(limit_ms, nnls(relative / units, np.ones(len(counts)))[0] / units, work)

    def expected_ms(self, architecture: Architecture) -> float:
        return float(self.rates @ (1, *self.work(architecture)))

    def allows(self, architecture: Architecture) -> bool:
        fixed = float(self.rates[0])
        negligible = min(_NEGLIGIBLE * fixed, HEADROOM * (self.limit_ms - fixed))
        return self.expected_ms(architecture) <= max(HEADROOM * self.limit_ms, fixed + negligible)

    def corrected(self, architecture: Architecture, measured_ms: float) -> Self:
        """After `architecture` took longer than was expected of it."""
        error = max(1.0, measured_ms / self.expected_ms(architecture))
        return replace(self, rates=error * self.rates)

    def largest_allowed(self, top: Architecture, *, keep_members: bool = False) -> Architecture:
        """The first rung from `top` down that is allowed, or else the last."""
        rungs = [replace(r, members=top.members) if keep_members else r for r in ladder(top)]
        return next(filter(self.allows, rungs), rungs[-1])

    def restrained(self, plan: Plan) -> Plan:
        """Every candidate within the budget, all with as many members, since they share folds."""
        shapes = [self.largest_allowed(candidate.architecture) for candidate in plan.candidates]
        members = min(shape.members for shape in shapes)
        candidates = tuple(
            replace(candidate, architecture=replace(shape, members=members))
            for candidate, shape in zip(plan.candidates, shapes, strict=True)
        )
        return replace(plan, candidates=candidates)
