"""What a user asks of the answers, and the decision that follows."""

import math
import warnings
from dataclasses import dataclass
from numbers import Real

import numpy as np

from dubito.arrays import Array, Bools, Floats, looked_up
from dubito.errors import DubitoWarning, InputError
from dubito.predictive.costs import CostMatrix, checked_cost

_DECISIONS = np.array(["accept", "refer", "unfamiliar"], dtype=object)
_REAL = (float, Real)  # the first is much quicker to test


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The options of `assess`. It validates itself."""

    coverage: float
    false_alarm: float
    per_class: bool = False
    max_error: float | None = None
    max_width: float | None = None
    costs: CostMatrix | None = None  # never None beside a `refer_cost`
    refer_cost: float | None = None
    quantiles: tuple[float, ...] = ()  # the levels of further columns, for a regressor

    def __post_init__(self) -> None:
        _check_between("coverage", self.coverage, 1, "between 0 and 1, such as 0.9")
        if self.false_alarm != 0:
            _check_between("false_alarm", self.false_alarm, 1, "from 0 to below 1, such as 0.05")
        if self.max_error is not None:
            _check_between("max_error", self.max_error, 1, "between 0 and 1, such as 0.02")
        if self.max_width is not None:
            _check_between("max_width", self.max_width, math.inf, "above 0, in the target's units")
        if self.refer_cost is not None:
            checked_cost(self.refer_cost, "refer_cost")
        for level in self.quantiles:
            _check_between("A quantile's level", level, 1, "between 0 and 1, such as 0.95")

    def unfamiliar(self, novelty: Floats) -> Bools:
        """Which rows are stranger than all but `false_alarm` of ordinary rows."""
        return novelty > 1 - self.false_alarm

    def decide(self, novelty: Floats, doubtful: Bools) -> Array:
        """`unfamiliar`, else `refer` where the answer is doubtful, else `accept`."""
        return looked_up(np.where(self.unfamiliar(novelty), 2, doubtful), _DECISIONS)


def rows_needed(share: float) -> int:
    """The fewest held-out rows that a new row exceeds, all of them, at most `share` of the time."""
    return math.ceil(round(1 / share, 9)) - 1


def counted(effective: int, rows: int) -> str:
    """How many held-out rows there are, for a warning that they are too few."""
    if effective == rows:
        return str(rows)
    return f"{rows:,}, whose groups, copies or weights make them count as {effective}"


def warn(message: str) -> None:
    """Say that an answer is weaker than what was asked for."""
    warnings.warn(message, DubitoWarning, stacklevel=2)


def _check_between(name: str, value: object, limit: float, rule: str) -> None:
    if isinstance(value, bool) or not isinstance(value, _REAL) or not 0 < float(value) < limit:
        raise InputError(f"{name} is {value!r}. Give a number {rule}.")
