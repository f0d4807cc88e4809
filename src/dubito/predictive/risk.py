"""The confidence above which errors stay under a limit, on new rows too."""

import math

import numpy as np

from dubito.arrays import Bools, Floats

RISK = 0.1
"""The chance, over held-out samples, that the threshold lets more errors through than asked."""

_STEPS = 100
_STARTS = 5


def least_confidence(confidence: Floats, wrong: Bools, max_error: float) -> float:
    """The lowest threshold shown to keep the error rate under `max_error`; infinite if none is.

    Each threshold gets an exact binomial test. Going down from a start and stopping at the first
    failure needs no correction for multiple tests (fixed-sequence testing). Several starts share
    the risk, so that a few early errors do not end the search.
    """
    from scipy.special import bdtr  # slow to import, and needed only with `max_error`

    level = RISK / _STARTS
    fewest = math.log(level) / math.log1p(-max_error)  # rows that pass if none of them is wrong
    if len(confidence) < fewest:
        return math.inf
    order = np.argsort(-confidence, kind="stable")
    doubt, errors = -confidence[order], np.cumsum(wrong[order])
    sizes = np.geomspace(math.ceil(fewest), len(doubt), _STEPS).round().astype(int)
    sizes = np.searchsorted(doubt, doubt[sizes - 1], side="right")  # ties go together
    passed = bdtr(errors[sizes - 1], sizes, max_error) <= level
    starts = np.linspace(0, _STEPS - 1, _STARTS).astype(int)
    reached = [sizes[start:][np.logical_and.accumulate(passed[start:])] for start in starts]
    most = np.concatenate(reached).max(initial=0)
    return float(-doubt[most - 1]) if most else math.inf
