"""Classes that a classifier hardly ever predicts."""

from typing import Any

from dubito.arrays import Array, Floats
from dubito.data.names import listed
from dubito.predictive.classification import Classification
from dubito.predictive.task import Task

_FEWEST_ROWS = 10  # of the class
_LOW_RECALL = 0.3


def neglect_warnings(outcomes: Floats, classes: Array) -> list[str]:
    """A warning, or none, of classes that are mostly missed because they are seldom predicted.

    `outcomes` [3, class] are the rows that have each, that are given it, and both.
    """
    rows, called, found = outcomes.round().astype(int)
    is_neglected = (rows >= _FEWEST_ROWS) & (found < _LOW_RECALL * rows) & (2 * called < rows)
    if not is_neglected.any():
        return []
    names = classes[is_neglected].tolist()
    subject = f"label {names[0]!r} is" if len(names) == 1 else f"labels {listed(names)} are"
    return [
        f"The {subject} {'hardly ever' if called[is_neglected].any() else 'never'} predicted: "
        f"{found[is_neglected].sum():,} of {rows[is_neglected].sum():,} such rows are found. If "
        "missing one matters, give costs (--costs LABEL=COST), and keep each label's coverage "
        "with per_class (--per-class)."
    ]


def held_out_neglect(task: Task[Any]) -> list[str]:
    """Of the likeliest labels of the held-out rows."""
    if not isinstance(task, Classification):
        return []
    return neglect_warnings(task.tallies.outcomes, task.classes)
