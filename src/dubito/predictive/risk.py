"""The confidence above which errors stay under a limit, on new rows too."""

import math

import numpy as np

from dubito.arrays import Floats

RISK = 0.1
"""The chance, over held-out samples, that the threshold lets more errors through than asked."""

_STEPS = 100
_STARTS = 5


def least_confidence(confidence: Floats, rows: Floats, wrong: Floats, max_error: float) -> float:
    """The lowest threshold shown to keep the error rate under `max_error`; infinite if none is.

    The arguments are [band], and the counts are of independent rows.
    Each threshold gets an exact binomial test. Going down from a start and stopping at the first
    failure needs no correction for multiple tests (fixed-sequence testing). Several starts share
    the risk, so that a few early errors do not end the search.
    """
    level = RISK / _STARTS
    fewest = math.log(level) / math.log1p(-max_error)  # rows that pass if none of them is wrong
    doubt, place = np.unique(-confidence, return_inverse=True)  # ties go together
    sizes = np.floor(np.bincount(place, rows).cumsum().round(6)).astype(int)
    errors = np.minimum(np.ceil(np.bincount(place, wrong).cumsum().round(6)).astype(int), sizes)
    if not len(sizes) or sizes[-1] < fewest:
        return math.inf
    tried = np.searchsorted(sizes, np.geomspace(math.ceil(fewest), sizes[-1], _STEPS).round())
    tried[-1] = len(sizes) - 1
    passed = np.array([binomial_cdf(errors[i], sizes[i], max_error) <= level for i in tried])
    starts = np.linspace(0, _STEPS - 1, _STARTS).astype(int)
    reached = [tried[start:][np.logical_and.accumulate(passed[start:])] for start in starts]
    lowest = np.concatenate(reached).max(initial=-1)
    return float(-doubt[lowest]) if lowest >= 0 else math.inf


def binomial_cdf(events: int, trials: int, chance: float) -> float:
    """P(at most `events`). Written out, since an install for serving has no SciPy."""
    k = np.arange(events)
    log_ratios = np.log((trials - k) / (k + 1) * chance / (1 - chance))  # of P(k + 1) to P(k)
    log_masses = trials * math.log1p(-chance) + np.cumsum(np.append(0, log_ratios))
    return float(np.exp(log_masses).sum())
