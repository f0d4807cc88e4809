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
    level = RISK / _STARTS
    fewest = math.log(level) / math.log1p(-max_error)  # rows that pass if none of them is wrong
    if len(confidence) < fewest:
        return math.inf
    order = np.argsort(-confidence, kind="stable")
    doubt, errors = -confidence[order], np.cumsum(wrong[order])
    sizes = np.geomspace(math.ceil(fewest), len(doubt), _STEPS).round().astype(int)
    sizes = np.searchsorted(doubt, doubt[sizes - 1], side="right")  # ties go together
    passed = np.array([binomial_cdf(errors[n - 1], n, max_error) <= level for n in sizes])
    starts = np.linspace(0, _STEPS - 1, _STARTS).astype(int)
    reached = [sizes[start:][np.logical_and.accumulate(passed[start:])] for start in starts]
    most = np.concatenate(reached).max(initial=0)
    return float(-doubt[most - 1]) if most else math.inf


def binomial_cdf(events: int, trials: int, chance: float) -> float:
    """P(at most `events`). Written out, since an install for serving has no SciPy."""
    k = np.arange(events)
    log_ratios = np.log((trials - k) / (k + 1) * chance / (1 - chance))  # of P(k + 1) to P(k)
    log_masses = trials * math.log1p(-chance) + np.cumsum(np.append(0, log_ratios))
    return float(np.exp(log_masses).sum())
