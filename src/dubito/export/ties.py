"""Keeping a row that lies exactly on a threshold on the side where the model has it.

Each threshold is the score of a held-out row. In a table of few distinct rows, a large share of new
rows has that very score, and the graph would put them all on either side by its rounding.
"""

from dataclasses import replace

import numpy as np

from dubito.predictive.classification import Classification
from dubito.runtime.model import Model

_SLACK = 2 * float(np.finfo(np.float32).eps)


def with_slack(model: Model) -> Model:
    """The model with every held-out row made worse by more than rounding can undo."""
    ordinary, task = model.detector.ordinary, model.task
    detector = replace(model.detector, ordinary=ordinary + _SLACK * np.maximum(abs(ordinary), 1))
    if isinstance(task, Classification):
        rows, less = task.held_out, 1 - _SLACK
        rows = replace(
            rows, probabilities=less * rows.probabilities, conformity=less * rows.conformity
        )
        task = replace(task, held_out=rows)
    return replace(model, detector=detector, task=task)
