"""How good a backbone's features are for the task, by models that take no time to fit."""

import numpy as np
import pandas as pd
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import normalize

from dubito.arrays import Array, Floats
from dubito.metrics import ood_auroc

_PENALTIES = np.logspace(-2, 1.5, 8)  # for rows of length 1
_PARTS = 5  # of the classes, or of a number's range, that are left out in turn
_TINY = 1e-12


def held_out_nll(features: Floats, targets: Array) -> float:
    """Of ridge regression on `features` [row, feature], with each row left out in turn.

    Whole `targets` [row] are classes, whose outputs pass through a softmax of the best temperature.
    Others are standardised, and get a Gaussian of the best width.
    """
    if _are_classes(targets):
        classes, labels = np.unique(targets, return_inverse=True)
        outputs = _left_out_outputs(features, np.eye(len(classes))[labels])

        def nll(log_sharpness: float) -> float:
            logs = log_softmax(np.exp(log_sharpness) * outputs, axis=1)
            return -float(logs[np.arange(len(labels)), labels].mean())

        return float(minimize_scalar(nll, bounds=(-3, 4)).fun)
    values = ((targets - targets.mean()) / (targets.std() + _TINY))[:, None]
    variance = ((_left_out_outputs(features, values) - values) ** 2).mean()
    return float((1 + np.log(2 * np.pi * variance + _TINY)) / 2)


def separation(features: Floats, targets: Array) -> float:
    """AUROC for telling outliers from ordinary rows, by the cosine to the nearest other row.

    The outliers are the user's own images: some of the classes, or a fifth of a number's range.
    """
    parts = targets % _PARTS if _are_classes(targets) else _quantile_bins(targets)
    directions = _directions(features)
    cosines, aurocs = directions @ directions.T, []
    np.fill_diagonal(cosines, -1)
    for is_outlier in parts == np.unique(parts)[:, None]:
        if (~is_outlier).sum() >= 2:
            distances = 1 - cosines[:, ~is_outlier].max(axis=1)
            aurocs.append(ood_auroc(distances[~is_outlier], distances[is_outlier]))
    return float(np.mean(aurocs)) if aurocs else 0.5


def distortion(features: Floats, original: Floats) -> float:
    """The share of the variance between images that is lost. A head undoes any common shift."""
    lost = (features - original).var(axis=0).sum()
    return float(lost / (original.var(axis=0).sum() + _TINY))


def _left_out_outputs(features: Floats, targets: Floats) -> Floats:
    """[row, output], at the penalty of least squared error."""
    ridge = RidgeCV(_PENALTIES, scoring="neg_mean_squared_error", store_cv_results=True)
    ridge.fit(_directions(features), targets)
    outputs: Floats = ridge.cv_results_[..., np.searchsorted(_PENALTIES, ridge.alpha_)]
    return outputs.reshape(targets.shape)


def _directions(features: Floats) -> Floats:
    directions: Floats = normalize(features - features.mean(axis=0, dtype=np.float64))
    return directions


def _are_classes(targets: Array) -> bool:
    return targets.dtype.kind in "iu"


def _quantile_bins(values: Floats) -> Array:
    bins: Array = (_PARTS * (pd.Series(values).rank(method="min") - 1) // len(values)).to_numpy()
    return bins
