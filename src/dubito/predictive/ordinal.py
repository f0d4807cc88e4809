"""Labels that have an order. `grades` [class] are their places in it."""

import numpy as np

from dubito.arrays import Floats, Ints


def distances(grades: Ints | None, classes: int) -> Floats:
    """[true class, decided class] how many grades apart they are. Without an order, 0 or 1."""
    if grades is None:
        return 1 - np.eye(classes)
    apart: Floats = np.abs(grades[:, None] - grades).astype(np.float64)
    return apart


def without_holes(values: Floats, grades: Ints) -> Floats:
    """[row, class] each raised to the lesser of the highest below its grade and the highest above.

    The classes that reach any threshold are then a run of grades. The running maxima double their
    reach in each step, which keeps the export's graph short.
    """
    order = np.argsort(grades)
    places, below, above = np.argsort(order), values, values
    for step in 2 ** np.arange((len(order) - 1).bit_length()):
        below = np.maximum(below, below[:, order.take(places - step, mode="clip")])
        above = np.maximum(above, above[:, order.take(places + step, mode="clip")])
    return np.minimum(below, above)
