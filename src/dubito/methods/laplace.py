"""A last-layer Laplace approximation (MacKay, 1992; Kristiadi, Hein and Hennig, 2020).

A plain network is trained. Its last layer then gets the Gaussian posterior

    N(trained weights, (H + precision I)^-1),

where H is the curvature of the training rows' negative log-likelihood, and the prior's precision
maximises the marginal likelihood.
"""

from dataclasses import replace
from typing import NamedTuple, Self, final

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor, nn

from dubito.arrays import Floats
from dubito.errors import warn
from dubito.fit.own import OwnProblem
from dubito.fit.partition import Partition
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.trials import Trained, train_template
from dubito.nn.inputs import Examples, Rows
from dubito.nn.likelihoods import Likelihood
from dubito.nn.network import FrozenDense, Network, recording
from dubito.predictive.mixture import Components, fit_temperature
from dubito.runtime.labelled import HeldOut

_LOG_PRECISIONS = (-12.0, 16.0)
_SPREADS = [0.5**power for power in range(6)]  # as shares of the posterior's
_NEGLIGIBLE = 1e-4  # nats a row
_CHUNK, _MOST_CELLS = 512, 4_000_000


def fit(problem: Problem, run: Run) -> Trained:
    return train_template(problem, run, problem.candidate(problem.template)).then(_with_posterior)


def _with_posterior(trained: Trained) -> Trained:
    network = trained.network
    curvature = Curvature.of(network, trained.problem.training)
    network.head[-1] = LaplaceLayer(_weights(network), curvature)
    network.architecture = replace(network.architecture, bayesian_layers=1)
    return trained


def wrap(problem: OwnProblem, run: Run) -> Trained:
    """The same posterior around the user's weights, with no training.

    Every row calibrates or, if they have times, the latest.
    """
    everything = np.ones((1, len(problem.data)), dtype=bool)
    held_out = HeldOut(np.arange(len(problem.data)), None)
    if problem.data.times is not None:
        held_out = problem.rows.held_out
    rows = Partition(everything, everything, held_out)
    problem = replace(problem, division=rows)
    run.note("Coverage and the scores hold only if the network has never seen these rows.")
    if not problem.is_trained:
        warn(
            "On these rows the network does hardly better than a constant. Check that X has the "
            "layout and the scale that it was trained on, and y its order of classes or its units."
        )
    architecture = replace(problem.base, noise="constant")
    network = problem.network(architecture, run.generator("weights")).eval().requires_grad_(False)
    layer = LaplaceLayer(_weights(network), Curvature.of(network, problem.training))
    network.head[-1] = _best_draws(layer, network, problem, run)
    network.architecture = replace(architecture, bayesian_layers=1)
    return Trained(network, problem, problem.candidate(architecture))


def _weights(network: Network) -> Tensor:
    """[input and 1, output] of the last layer."""
    last = network.head.output_layer
    return torch.cat([last.weight[0], last.bias[0]])


@torch.no_grad()
def _best_draws(layer: "LaplaceLayer", network: Network, problem: Problem, run: Run) -> FrozenDense:
    """Draws at the widest spread that makes the targets as likely as any, after calibration.

    These rows are not those that trained the weights, and are usually fewer, so their curvature
    gives too wide a posterior. As the spread vanishes, this becomes temperature scaling.
    """
    data, likelihood, draws = problem.data, problem.likelihood, problem.recipe.draws
    most = _MOST_CELLS // max(draws * likelihood.n_outputs, len(layer.mean))
    rows = np.random.default_rng(0).permutation(len(data))[:most]
    with recording([network.head[-1]]) as calls:
        for chunk in torch.as_tensor(rows).split(_CHUNK):
            network(problem.training.inputs.take(chunk))
    features, stds = torch.cat([x for x, _ in calls], dim=3), layer.stds

    def drawn(spread: float) -> FrozenDense:
        layer.stds = spread * stds
        return layer.frozen(draws, run.generator("draws"))

    def losses(dense: FrozenDense) -> Floats:
        outputs = network.with_noise(dense(features))[0, 0].cpu().numpy()
        raw = likelihood.task(data.target).mixture(Components(outputs, np.full(draws, 1 / draws)))
        targets, weights = data.targets[rows], data.weights[rows]
        return -weights * raw.tempered(fit_temperature(raw, targets, weights)).log_likelihood(
            targets
        )

    candidates = [*map(drawn, _SPREADS)]
    excess = np.array([*map(losses, candidates)])  # [spread, row]
    excess -= excess[-1]
    # So few draws can suit these rows by luck, hence the two standard errors.
    bounds = excess.mean(1) + 2 * excess.std(1) / len(rows) ** 0.5
    return candidates[np.argmax(bounds <= bounds.min() + _NEGLIGIBLE)]


class Curvature(NamedTuple):
    """H as a Kronecker product (Ritter, Botev and Barber, 2018), each factor diagonalised.

    H = sum_n (x_n x_n') ⊗ F_n, with F_n the curvature in the outputs. The product is exact for
    one number and for two classes, where every F_n is a multiple of one matrix.
    """

    input_axes: Tensor  # [input and 1, axis]
    output_axes: Tensor  # [location, axis] the noise has no posterior
    eigenvalues: Tensor  # [input axis, output axis]

    @classmethod
    @torch.no_grad()
    def of(cls, network: Network, rows: Examples[Rows]) -> Self:
        size = min(_CHUNK, max(1, _MOST_CELLS // network.likelihood.n_outputs**2))
        of_inputs = of_outputs = torch.zeros((), dtype=torch.float64)
        for chunk in map(rows.take, torch.arange(len(rows)).split(size)):
            with recording([network.head[-1]]) as calls:
                outputs = network(chunk.inputs)[0, 0, 0]
            x = nn.functional.pad(calls[0][0][0, 0, 0], (0, 1), value=1.0).double()
            fisher = _output_curvature(network.likelihood, outputs, chunk.targets)
            fisher = fisher * chunk.weights[0, :, None, None]
            of_inputs = of_inputs + (x.T * fisher.diagonal(dim1=1, dim2=2).sum(1)) @ x
            of_outputs = of_outputs + fisher.sum(0)
        input_values, input_axes = torch.linalg.eigh(of_inputs)
        output_values, output_axes = torch.linalg.eigh(of_outputs / (of_outputs.trace() + 1e-300))
        return cls(input_axes, output_axes, torch.outer(input_values, output_values).clamp(min=0))

    def prior_precision(self, weights: Tensor) -> float:
        """That which maximises Laplace's estimate of log p(data | precision)."""
        squared_norm = float(weights.square().sum())

        def negative_log_evidence(log_precision: float) -> float:
            precision = np.exp(log_precision)
            log_det_ratio = float((self.eigenvalues / precision).log1p().sum())
            return float(0.5 * (precision * squared_norm + log_det_ratio))

        return float(np.exp(minimize_scalar(negative_log_evidence, bounds=_LOG_PRECISIONS).x))


@final
class LaplaceLayer(nn.Module):
    """The posterior of a last layer's weights [input and 1, output]."""

    mean: Tensor
    input_axes: Tensor
    output_axes: Tensor
    stds: Tensor  # [input axis, output axis]

    def __init__(self, weights: Tensor, curvature: Curvature) -> None:
        super().__init__()
        self.precision = curvature.prior_precision(weights[:, : len(curvature.output_axes)])
        self.register_buffer("mean", weights)
        self.register_buffer("input_axes", curvature.input_axes.float())
        self.register_buffer("output_axes", curvature.output_axes.float())
        self.register_buffer("stds", (curvature.eigenvalues + self.precision).rsqrt().float())

    def frozen(self, draws: int, generator: torch.Generator) -> FrozenDense:
        """Draws come in opposite pairs, so that so few do not move the mean."""
        noise = torch.randn(-(-draws // 2), *self.stds.shape, generator=generator)
        offsets = self.input_axes @ (self.stds * noise) @ self.output_axes.T
        offsets = nn.functional.pad(offsets, (0, self.mean.shape[1] - offsets.shape[2]))
        drawn = (self.mean + torch.cat([offsets, -offsets])[:draws])[None]
        return FrozenDense(drawn[:, :, :-1], drawn[:, :, -1:])


def _output_curvature(likelihood: Likelihood, outputs: Tensor, targets: Tensor) -> Tensor:
    """[row, location, location] the Hessian of each row's negative log-likelihood."""
    n_locations = likelihood.n_outputs - likelihood.n_scales

    def loss(locations: Tensor, scales: Tensor, target: Tensor) -> Tensor:
        return -likelihood.log_prob(torch.cat([locations, scales])[None], target[None])[0]

    locations, scales = outputs.double().tensor_split([n_locations], dim=1)
    hessian = torch.func.jacrev(torch.func.grad(loss))
    curvature: Tensor = torch.func.vmap(hessian)(locations, scales, targets)
    return curvature
