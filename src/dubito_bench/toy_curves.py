"""Our methods and a Gaussian process on one input. Only seed 0, for the plots, keeps curves."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

from dubito.arrays import Floats
from dubito.estimators import Regressor
from dubito.predictive.gaussian_mixture import GaussianMixture
from dubito_bench import toy_sets
from dubito_bench.harness.suite import Figures, Workspace
from dubito_bench.table_scores import fitted

_COLUMNS = ("prediction", "std", "epistemic_std")
_DECIMALS = 3


def network_on_curve(
    workspace: Workspace, seed: int, curve: str, fit: Mapping[str, Any], functions: bool
) -> Figures:
    """With `functions`, the mean of each component is kept too."""
    points = toy_sets.curve(curve, seed)
    model = fitted(Regressor, fit, seed, points.x[:, None], points.y)
    grid = model.assess(points.grid[:, None])
    figures = _figures(points, seed, *(grid[c].to_numpy() for c in _COLUMNS))
    figures["nll"] = -model.log_likelihood(points.x_test[:, None], points.y_test).mean()
    if functions and seed == 0:
        figures |= _functions(model, points.grid)
    return figures


def process_on_curve(workspace: Workspace, seed: int, curve: str) -> Figures:
    """An RBF kernel, with its scales and noise chosen by marginal likelihood."""
    points = toy_sets.curve(curve, seed)
    kernel = ConstantKernel() * RBF(0.3) + WhiteKernel(0.1)
    process = GaussianProcessRegressor(
        kernel, normalize_y=True, n_restarts_optimizer=2, random_state=seed
    ).fit(points.x[:, None], points.y)
    mean, std = process.predict(points.grid[:, None], return_std=True)
    noise = process.kernel_.k2.noise_level * points.y.var()
    epistemic = np.sqrt(np.maximum(std**2 - noise, 0))
    at_test = process.predict(points.x_test[:, None], return_std=True)
    nll = -stats.norm.logpdf(points.y_test, *at_test).mean()
    return _figures(points, seed, mean, std, epistemic) | {"nll": nll}


def _figures(
    points: toy_sets.Curve, seed: int, mean: Floats, std: Floats, epistemic: Floats
) -> Figures:
    is_between = points.is_away & (points.x.min() < points.grid) & (points.grid < points.x.max())
    figures: Figures = {
        "epistemic_near": np.interp(points.x_test, points.grid, epistemic).mean(),
        "epistemic_away": epistemic[points.is_away].mean(),
        "epistemic_between": epistemic[is_between].mean() if is_between.any() else None,
    }
    curves = {"mean": mean, "std": std, "epistemic_std": epistemic}
    return figures | {name: line.round(_DECIMALS) for name, line in curves.items() if seed == 0}


def _functions(estimator: Regressor, grid: Floats) -> Figures:
    model = estimator._model  # the components are not public
    mixture = model.mixture(model.schema.read(grid[:, None])[0])
    assert isinstance(mixture, GaussianMixture)
    functions = mixture.transform.inverse(mixture.means)  # [component, point]
    return {"functions": functions.round(_DECIMALS), "weights": mixture.weights}
