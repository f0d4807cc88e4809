"""The costs of mistakes, from the forms that a user gives them in to one matrix."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from dubito.arrays import Array
from dubito.data.names import listed
from dubito.errors import InputError

CostMatrix: TypeAlias = tuple[tuple[float, ...], ...]
"""[true class][decided class]. Tuples, so that a policy can be hashed and written as JSON."""

Costs: TypeAlias = Mapping[Any, float] | pd.Series | pd.DataFrame | CostMatrix
"""The cost of mistaking each true label (1 if it is left out), or a table of true by decided."""


def cost_matrix(costs: Costs, classes: Array) -> CostMatrix:
    """`costs` in the order of `classes`."""
    count = len(classes)
    if isinstance(costs, tuple) and np.array(costs, object).shape == (count, count):  # a policy's
        matrix = np.array([[checked_cost(cell) for cell in row] for row in costs])
    elif isinstance(costs, pd.DataFrame):
        true, decided = (_class_numbers(labels, classes) for labels in costs.axes)
        if costs.shape != (count, count):
            raise InputError(
                f"The table of costs has shape {costs.shape}. Give a row for each true label and "
                f"a column for each decided label: {listed(classes.tolist())}."
            )
        matrix = np.empty((count, count))
        cells = costs.to_numpy(object).tolist()
        matrix[np.ix_(true, decided)] = [[checked_cost(cell) for cell in row] for row in cells]
    elif isinstance(costs, Mapping | pd.Series):
        of_mistaking = np.ones(count)
        true = _class_numbers(costs.keys(), classes)
        of_mistaking[true] = [checked_cost(cost) for _, cost in costs.items()]
        matrix = of_mistaking[:, None] * (1 - np.eye(count))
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


def checked_cost(cost: object, name: str = "A cost") -> float:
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
