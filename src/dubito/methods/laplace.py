"""A last-layer Laplace approximation (MacKay, 1992; Kristiadi, Hein and Hennig, 2020).

A plain network is trained. Its last layer then gets the Gaussian posterior

    N(trained weights, (H + precision I)^-1),

where H is the curvature of the training rows' negative log-likelihood, and the prior's precision
maximises the marginal likelihood.
"""

from dataclasses import replace
from typing import NamedTuple, Self, final

import torch
from torch import Tensor, nn

from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.trials import Trained, train_template
from dubito.methods.wrap.posterior import prior_precision
from dubito.nn.inputs import Examples, Rows
from dubito.nn.likelihoods import Likelihood
from dubito.nn.network import FrozenDense, Network, recording

_CHUNK, _MOST_CELLS = 512, 4_000_000


def fit(problem: Problem, run: Run) -> Trained:
    return train_template(problem, run, problem.candidate(problem.template)).then(_with_posterior)


def _with_posterior(trained: Trained) -> Trained:
    network = trained.network
    curvature = Curvature.of(network, trained.problem.training)
    network.head[-1] = LaplaceLayer(_weights(network), curvature)
    network.architecture = replace(network.architecture, bayesian_layers=1)
    return trained


def _weights(network: Network) -> Tensor:
    """[input and 1, output] of the last layer."""
    last = network.head.output_layer
    return torch.cat([last.weight[0], last.bias[0]])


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
        for chunk in rows.chunks(size):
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


@final
class LaplaceLayer(nn.Module):
    """The posterior of a last layer's weights [input and 1, output]."""

    def __init__(self, weights: Tensor, curvature: Curvature) -> None:
        super().__init__()
        squared_norm = float(weights[:, : len(curvature.output_axes)].square().sum())
        # Labels that are all fitted leave no curvature, and the evidence then asks for a prior so
        # wide that every answer is a coin's. So no weight's deviation may pass the norm of all.
        likeliest = prior_precision(curvature.eigenvalues.cpu().numpy(), squared_norm)
        self.precision = max(likeliest, 1 / max(squared_norm, 1.0))
        self.mean = nn.Buffer(weights)
        self.input_axes = nn.Buffer(curvature.input_axes.float())
        self.output_axes = nn.Buffer(curvature.output_axes.float())
        stds = (curvature.eigenvalues + self.precision).rsqrt()  # [input axis, output axis]
        self.stds = nn.Buffer(stds.float())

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
