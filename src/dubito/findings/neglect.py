"""Classes that a classifier hardly ever predicts."""

from typing import Any

import numpy as np

from dubito.arrays import Array, Ints
from dubito.data.names import listed
from dubito.predictive.classification import Classification
from dubito.predictive.task import Task

_FEWEST_ROWS = 10  # of the class
_LOW_RECALL = 0.3


def neglect_warnings(labels: Ints, decided: Ints, classes: Array) -> list[str]:
    """A warning, or none, of classes that are mostly missed because they are seldom predicted."""
    rows, called, found = (
        np.bincount(part, minlength=len(classes))
        for part in (labels, decided, labels[labels == decided])
    )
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
    rows = task.held_out
    return neglect_warnings(rows.labels, rows.probabilities.argmax(axis=1), task.classes)
