"""The synthetic sets of Antorán et al., and what the `toy` suite measures on them.

Only seed 0 keeps its curves, for the plots. The studies of the depth posterior watch it during
training, so they train `dubito.nn.DepthUncertainty` as its authors did: full batch, by SGD with
momentum.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern, WhiteKernel
from torch import Tensor, nn
from torch.distributions import Categorical, Normal

from dubito import metrics
from dubito.arrays import Array, Floats, Ints
from dubito.config import DepthPrior
from dubito.estimators import Regressor
from dubito.nn import DepthUncertainty
from dubito.predictive.gaussian import GaussianMixture
from dubito.predictive.mixture import ClassMixture
from dubito_bench.depths import depth_figures
from dubito_bench.internals import model_of, without_fallback
from dubito_bench.routes import seeded
from dubito_bench.suite import Figures, Workspace
from dubito_bench.table_scores import fitted

_TEST_ROWS = 500
_GRID_POINTS = 100
_AWAY = 0.5  # from the nearest training point
_SPIRAL_NOISE = 0.2
_COLUMNS = ("prediction", "std", "epistemic_std")
_DECIMALS = 3
_LOG_POINTS = 40
_SPIRAL_ROWS, _SPIRAL_TEST_ROWS, _SPIRAL_WIDTH = 200, 1_800, 20
_MAX_GRAD_NORM = 5.0


@dataclass(frozen=True)
class Curve:
    """Points along one input, split in two, and a grid that reaches past them. All are [row]."""

    x: Floats
    y: Floats
    x_test: Floats
    y_test: Floats

    @property
    def grid(self) -> Floats:
        margin = np.ptp(self.x) / 3
        return np.linspace(self.x.min() - margin, self.x.max() + margin, _GRID_POINTS)

    @property
    def is_away(self) -> Array:
        """Which points of the grid lie far from the training points."""
        away: Array = np.abs(self.grid[:, None] - self.x).min(axis=1) > _AWAY
        return away

    @property
    def is_between(self) -> Array:
        """Which of those have training points on both sides."""
        between: Array = self.is_away & (self.x.min() < self.grid) & (self.grid < self.x.max())
        return between


def _wiggle(rng: np.random.Generator, rows: int) -> tuple[Floats, Floats]:
    x = rng.normal(5, 2.5, rows)
    return x, rng.normal(np.sin(np.pi * x) + 0.2 * np.cos(4 * np.pi * x) - 0.3 * x, 0.25)


def _clusters(rng: np.random.Generator, rows: int) -> tuple[Floats, Floats]:
    x = _within(rng, rows, (-1, 0), (1.7, 2.5), (4, 5))
    return x, rng.normal(x - 0.1 * x**2 + np.cos(np.pi * x / 2), 0.25)


def _matern(rng: np.random.Generator, rows: int) -> tuple[Floats, Floats]:
    x = _within(rng, rows, (-2, -1), (0.5, 2.5))
    covariance = Matern(length_scale=0.5, nu=1.5)(x[:, None]) + 0.15**2 * np.eye(rows)
    return x, np.linalg.cholesky(covariance) @ rng.normal(size=rows)


def _within(rng: np.random.Generator, rows: int, *ranges: tuple[float, float]) -> Floats:
    low, high = rng.choice(ranges, rows).T
    return np.asarray(rng.uniform(low, high))


CURVES: dict[str, Callable[[np.random.Generator, int], tuple[Floats, Floats]]] = {
    "clusters": _clusters,
    "matern": _matern,
    "wiggle": _wiggle,
}


def make_curve(name: str, seed: int, rows: int = 300) -> Curve:
    x, y = CURVES[name](np.random.default_rng(seed), rows + _TEST_ROWS)
    return Curve(x[:rows], y[:rows], x[rows:], y[rows:])


def spirals(rng: np.random.Generator, rows: int) -> tuple[Floats, Ints]:
    """Points [row, 2] of about unit spread on two arms of two turns, and the arm of each."""
    t, arm = 4 * np.pi * np.sqrt(rng.random(rows)), np.arange(rows) % 2
    points = (t * (1 - 2 * arm))[:, None] * np.c_[np.cos(t), np.sin(t)]
    return rng.normal(points, _SPIRAL_NOISE) / (2 * np.pi), arm


def network_on_curve(
    workspace: Workspace, seed: int, curve: str, fit: Mapping[str, Any], functions: bool
) -> Figures:
    """With `functions`, the mean of each component is kept too."""
    points = make_curve(curve, seed)
    model = without_fallback(fitted(Regressor, fit, seed, points.x[:, None], points.y))
    grid = model.assess(points.grid[:, None])
    figures = _figures(points, seed, *(grid[c].to_numpy() for c in _COLUMNS))
    figures["nll"] = -model.log_likelihood(points.x_test[:, None], points.y_test).mean()
    if functions and seed == 0:
        figures |= _functions(model, points.grid)
    return figures


def gp_on_curve(workspace: Workspace, seed: int, curve: str) -> Figures:
    """An RBF kernel, with its scales and noise chosen by marginal likelihood."""
    points = make_curve(curve, seed)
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


def _figures(points: Curve, seed: int, mean: Floats, std: Floats, epistemic: Floats) -> Figures:
    is_between = points.is_between
    figures: Figures = {
        "epistemic_near": np.interp(points.x_test, points.grid, epistemic).mean(),
        "epistemic_away": epistemic[points.is_away].mean(),
        "epistemic_between": epistemic[is_between].mean() if is_between.any() else None,
    }
    curves = {"mean": mean, "std": std, "epistemic_std": epistemic}
    return figures | {name: line.round(_DECIMALS) for name, line in curves.items() if seed == 0}


def _functions(estimator: Regressor, grid: Floats) -> Figures:
    model = model_of(estimator)  # the components are not public
    mixture = model.mixture(model.schema.read(grid[:, None])[0])
    assert isinstance(mixture, GaussianMixture)
    functions = mixture.transform.inverse(mixture.means)  # [component, point]
    return {"functions": functions.round(_DECIMALS), "weights": mixture.weights}


def objective_history(workspace: Workspace, seed: int, objective: str, steps: int) -> Figures:
    """Five blocks on the wiggle, trained on the `elbo` or on the `marginal` likelihood."""
    points = make_curve("wiggle", seed)
    x, y = (_standardised(values) for values in (points.x[:, None], points.y))
    history: dict[str, list[object]] = {"steps": [], "evidence": [], "posteriors": []}
    with seeded(seed):
        network, log_std = _network(1, 100, 1, 5, "uniform"), nn.Parameter(torch.zeros(()))
        posterior = network.posterior
        bound = posterior.elbo if objective == "elbo" else posterior.marginal_likelihood
        optimiser = torch.optim.SGD([*network.parameters(), log_std], lr=0.01, momentum=0.9)
        for step in range(1, steps + 1):
            log_likelihood = Normal(network(x)[..., 0], log_std.exp()).log_prob(y)  # [depth, row]
            _step(optimiser, -bound(log_likelihood, len(y)))
            if step % max(1, steps // _LOG_POINTS) == 0:
                if objective == "marginal":
                    posterior.set_exact(log_likelihood)
                evidence = posterior.marginal_likelihood(log_likelihood, len(y))
                history["steps"].append(step)
                history["evidence"].append(evidence.item())
                history["posteriors"].append(posterior.probs.detach().numpy().round(3))
    entropy = Categorical(posterior.probs).entropy().item()
    return history | {
        "final_evidence": history["evidence"][-1],
        "effective_depths": np.exp(entropy),
    }


def spiral_search(workspace: Workspace, seed: int, blocks: int, steps: int) -> Figures:
    """A network with a posterior over its depths."""
    with seeded(seed):
        network = _network(2, _SPIRAL_WIDTH, 2, blocks, "decaying")
        logits, labels = _on_spirals(network, network.posterior.elbo, seed, steps)
    q = network.posterior.probs.detach().double().numpy()
    return depth_figures(ClassMixture(logits.numpy(), q), labels.numpy())


def spiral_baseline(workspace: Workspace, seed: int, blocks: int, steps: int) -> Figures:
    """The same network, trained and used at its full depth only."""
    with seeded(seed):
        network = _network(2, _SPIRAL_WIDTH, 2, blocks, "uniform")
        logits, labels = _on_spirals(network, lambda each, _: each[-1].mean(), seed, steps)
    probabilities = logits[-1].double().softmax(1).numpy()
    return {
        "accuracy": metrics.accuracy(labels.numpy(), probabilities),
        "nll": metrics.nll(labels.numpy(), probabilities),
    }


def _on_spirals(
    network: DepthUncertainty, objective: Callable[[Tensor, int], Tensor], seed: int, steps: int
) -> tuple[Tensor, Tensor]:
    """Train, and give the logits [depth, row, class] and the labels of fresh points."""
    points, arms = spirals(np.random.default_rng(seed), _SPIRAL_ROWS + _SPIRAL_TEST_ROWS)
    sizes = [_SPIRAL_ROWS, _SPIRAL_TEST_ROWS]
    (x, x_test), (y, y_test) = (
        torch.tensor(points).float().split(sizes),
        torch.tensor(arms).split(sizes),
    )
    optimiser = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.5)
    for _ in range(steps):
        _step(optimiser, -objective(Categorical(logits=network(x)).log_prob(y), len(y)))
    with torch.no_grad():
        return network.eval()(x_test), y_test


def _network(
    inputs: int, width: int, outputs: int, blocks: int, prior: DepthPrior
) -> DepthUncertainty:
    stack = (
        nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.BatchNorm1d(width))
        for _ in range(blocks)
    )
    return DepthUncertainty(nn.Linear(inputs, width), stack, nn.Linear(width, outputs), prior=prior)


def _step(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    optimiser.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], _MAX_GRAD_NORM)
    optimiser.step()


def _standardised(values: np.ndarray) -> Tensor:
    return torch.tensor((values - values.mean()) / values.std()).float()
