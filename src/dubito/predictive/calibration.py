"""One number that makes a mixture as sure as held-out rows allow: a temperature or a scale."""

from typing import Any

import numpy as np

from dubito.arrays import Array, Floats
from dubito.predictive.mixture import Mixture

_PRIOR_STD = 0.35  # of the factor's logarithm
_LARGEST_FACTOR = 100.0


def fit_widening(mixture: Mixture[Any], targets: Array, weights: Floats) -> float:
    """The factor for `mixture.widened` that makes the weighted held-out targets most likely.

    A log-normal prior keeps it near 1 when rows are few, and away from 0 when the classes are
    perfectly separated and the likelihood alone has no maximum.
    """
    from scipy.optimize import minimize_scalar  # slow to import, and not needed to predict

    # Scaled to sum to Kish's effective number of rows, which is what the prior is weighed against.
    weights = weights.astype(np.float64)
    weights *= weights.sum() / (weights @ weights)

    def negative_log_posterior(log_factor: float) -> float:
        fit = weights @ mixture.widened(np.exp(log_factor)).log_likelihood(targets)
        return float(0.5 * (log_factor / _PRIOR_STD) ** 2 - fit)

    limit = np.log(_LARGEST_FACTOR)
    best = minimize_scalar(negative_log_posterior, bounds=(-limit, limit), options={"xatol": 1e-3})
    return float(np.exp(best.x))
