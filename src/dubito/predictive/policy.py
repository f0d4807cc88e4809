"""What a user asks of the answers: rates, limits and costs, and the decision that follows."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from dubito.arrays import Array, Bools, Floats, Ints, looked_up
from dubito.errors import InputError, listed

CostMatrix: TypeAlias = tuple[tuple[float, ...], ...]
"""[true class][decided class]. Tuples, so that a policy can be hashed and written as JSON."""

Costs: TypeAlias = Mapping[Any, float] | pd.Series | pd.DataFrame | CostMatrix
"""The cost of mistaking each true label (1 if it is left out), or a table of true by decided."""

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
            _checked_cost(self.refer_cost, "refer_cost")
        for level in self.quantiles:
            _check_between("A quantile's level", level, 1, "between 0 and 1, such as 0.95")

    def unfamiliar(self, novelty: Floats) -> Bools:
        """Which rows are stranger than all but `false_alarm` of ordinary rows."""
        return novelty > 1 - self.false_alarm

    def decide(self, novelty: Floats, doubtful: Bools) -> Array:
        """`unfamiliar`, else `refer` where the answer is doubtful, else `accept`."""
        return looked_up(np.where(self.unfamiliar(novelty), 2, doubtful), _DECISIONS)


def cost_matrix(costs: Costs, classes: Array, grades: Ints | None = None) -> CostMatrix:
    """`costs` in the order of `classes`. With `grades`, a label's cost is for each grade missed."""
    count = len(classes)
    if isinstance(costs, tuple) and np.array(costs, object).shape == (count, count):  # a policy's
        matrix = np.array([[_checked_cost(cell) for cell in row] for row in costs])
    elif isinstance(costs, pd.DataFrame):
        true, decided = (_class_numbers(labels, classes) for labels in costs.axes)
        if costs.shape != (count, count):
            raise InputError(
                f"The table of costs has shape {costs.shape}. Give a row for each true label and "
                f"a column for each decided label: {listed(classes.tolist())}."
            )
        matrix = np.empty((count, count))
        cells = costs.to_numpy(object).tolist()
        matrix[np.ix_(true, decided)] = [[_checked_cost(cell) for cell in row] for row in cells]
    elif isinstance(costs, Mapping | pd.Series):
        of_mistaking = np.ones(count)
        true = _class_numbers(costs.keys(), classes)
        of_mistaking[true] = [_checked_cost(cost) for _, cost in costs.items()]
        distances = 1 - np.eye(count) if grades is None else np.abs(grades[:, None] - grades)
        matrix = of_mistaking[:, None] * distances
    else:
        raise InputError(
            f"costs is {costs!r}. Give the cost of mistaking each true label, as in "
            f"{{{classes.tolist()[0]!r}: 8}}, or a DataFrame of true by decided labels."
        )
    if (matrix == matrix[:, :1]).all():
        raise InputError(
            "Under these costs every decision costs the same. Give some mistake a cost above 0."
        )
    return tuple(map(tuple, matrix.tolist()))


def _checked_cost(cost: object, name: str = "A cost") -> float:
    """A finite number, zero or more."""
    if isinstance(cost, bool) or not isinstance(cost, Real) or not 0 <= float(cost) < math.inf:
        raise InputError(
            f"{name} is {cost!r}, but cannot be negative, missing or infinite. "
            "Give a number of at least 0."
        )
    return float(cost)


def class_number(label: object, classes: Array, role: str) -> int:
    """The position of a label, which a command line gives as text. `role` starts the refusal."""
    labels = classes.tolist()
    for number, known in enumerate(labels):
        if label == known or str(label) == str(known):
            return number
    raise InputError(f"{role} {label!r} is not a class. Choose from {listed(labels, 20)}.")


def _class_numbers(labels: Iterable[object], classes: Array) -> list[int]:
    numbers = [class_number(label, classes, "In the costs, the label") for label in labels]
    if len(set(numbers)) < len(numbers):
        twice = classes.tolist()[max(numbers, key=numbers.count)]
        raise InputError(f"The costs name the label {twice!r} twice. Give it once.")
    return numbers


def _check_between(name: str, value: object, limit: float, rule: str) -> None:
    if isinstance(value, bool) or not isinstance(value, _REAL) or not 0 < float(value) < limit:
        raise InputError(f"{name} is {value!r}. Give a number {rule}.")
