"""Making a mixture as sure as held-out rows allow, and its classes as common as they are there."""

from dataclasses import replace
from typing import Any

import numpy as np

from dubito.arrays import Array, Floats
from dubito.predictive.class_mixture import ClassMixture
from dubito.predictive.mixture import Mixture

_PRIOR_STD = 0.35  # of the factor's logarithm
_LARGEST_FACTOR = 100.0
_ROUNDS = 3


def in_effective_rows(weights: Floats) -> Floats:
    """Scaled to sum to Kish's effective number of rows, which a prior is weighed against."""
    weights = weights.astype(np.float64)
    scaled: Floats = weights * (weights.sum() / (weights @ weights))
    return scaled


def fit_widening(mixture: Mixture[Any], targets: Array, weights: Floats) -> float:
    """The factor for `mixture.widened` that makes the weighted held-out targets most likely.

    A log-normal prior keeps it near 1 when rows are few, and away from 0 when the classes are
    perfectly separated and the likelihood alone has no maximum.
    """
    from scipy.optimize import minimize_scalar  # slow to import, and not needed to predict

    weights = in_effective_rows(weights)

    def negative_log_posterior(log_factor: float) -> float:
        fit = weights @ mixture.widened(np.exp(log_factor)).log_likelihood(targets)
        return float(0.5 * (log_factor / _PRIOR_STD) ** 2 - fit)

    limit = np.log(_LARGEST_FACTOR)
    best = minimize_scalar(negative_log_posterior, bounds=(-limit, limit), options={"xatol": 1e-3})
    return float(np.exp(best.x))


def fit_temperature_and_shifts(raw: ClassMixture, labels: Array, weights: Floats) -> ClassMixture:
    """Bias-corrected temperature scaling (Alexandari, Kundaje and Shrikumar, 2020).

    The shifts have a Gaussian prior, as wide as the counts of the classes are further from the
    expected ones than chance explains. So base rates that have not moved get no shift.
    """
    raw, weights = replace(raw, shifts=None, remoteness=None), in_effective_rows(weights)
    mixture = raw.widened(fit_widening(raw, labels, weights))
    probabilities = mixture.probabilities
    counts = np.bincount(labels, weights, probabilities.shape[1])
    # A shift b moves a count by about b times its variance.
    variances = weights @ (probabilities * (1 - probabilities)) + 1
    chi_square = ((counts - weights @ probabilities) ** 2 / variances).sum()
    prior_variance = float((chi_square - len(counts)) / variances.sum())
    if prior_variance <= 0:
        return mixture
    for _ in range(_ROUNDS):
        raw = replace(raw, shifts=_fit_shifts(mixture, counts, weights, prior_variance))
        mixture = raw.widened(fit_widening(raw, labels, weights))
    return replace(mixture, shifts=_fit_shifts(mixture, counts, weights, prior_variance))


def _fit_shifts(
    mixture: ClassMixture, counts: Array, weights: Floats, prior_variance: float
) -> Floats:
    """[class] the shifts under which the expected counts are these, but for the prior."""
    from scipy.optimize import minimize  # slow to import, and not needed to predict

    def loss_and_gradient(shifts: Floats) -> tuple[float, Floats]:
        shifted, pull = replace(mixture, shifts=shifts), shifts / prior_variance
        loss = weights @ shifted.log_normalisers() - counts @ shifts + pull @ shifts / 2
        return float(loss), weights @ shifted.probabilities - counts + pull

    start = np.zeros(len(counts)) if mixture.shifts is None else mixture.shifts
    best = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options={"maxiter": 30})
    shifts: Floats = best.x
    return shifts
