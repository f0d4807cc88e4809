"""What every method's weights are trained on, and what they are judged by."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dubito.architecture import Architecture
from dubito.config import DepthObjective
from dubito.nn.augmentation import Augmentation
from dubito.nn.inputs import Batch, Examples, Rows, joined
from dubito.nn.likelihoods import Likelihood
from dubito.nn.network import Network, Sampling

TEMPERATURES = (0.8, 1.0, 1.25, 1.6)
"""Calibration will set the temperature, so a network is judged at the best of these."""

_LEAST_VARIANCE = 1e-13  # about where float32 loses that of a probability


@dataclass(frozen=True, kw_only=True)
class TrainingLoss:
    """The negative ELBO per row. For one depth and fixed weights it is the plain NLL."""

    kl_weight: float = 1.0  # tempers the weights' KL term
    depth_objective: DepthObjective = "elbo"
    sparsity: float = 0.0  # rate of a Laplace prior on the column gates
    beta_nll: float = 0.0  # see `Likelihood.beta_weights`
    block_dropout: float = 0.0
    column_dropout: float = 0.0
    augmentation: Augmentation = field(default_factory=Augmentation)
    augmented_share: float = 1.0  # of each batch
    # Makes outliers from a batch, on which the network should claim to know nothing.
    outliers: Callable[[Batch, torch.Generator], Batch] | None = None
    outlier_weight: float = 0.2
    draws: int = 1  # with more, that claim is their disagreement, and not a flat answer

    def __call__(
        self,
        network: Network,
        path: Architecture,
        batch: Examples[Batch],
        n_rows: int,
        generator: torch.Generator,
    ) -> Tensor:
        sampling = Sampling(generator, self.draws, self.block_dropout, self.column_dropout)
        inputs = batch.inputs
        if self.outliers:
            inputs = joined(inputs, self.outliers(inputs, generator))
        inputs = self.augmentation(inputs, generator, self.augmented_share)
        everything = network(inputs, sampling, path)
        # Each is [member, depth, draw, row, output].
        outputs, foreign = everything.tensor_split([len(batch)], dim=3)
        likelihood = network.likelihood
        log_likelihood = likelihood.log_prob(outputs, batch.targets)
        if self.beta_nll:
            log_likelihood = log_likelihood * likelihood.beta_weights(outputs, self.beta_nll)
        by_depth = (log_likelihood.mean(2) * batch.weights[:, None]).mean(0)  # [depth, row]

        posterior = network.posterior
        bound = posterior.elbo if self.depth_objective == "elbo" else posterior.marginal_likelihood
        penalty = self.kl_weight * network.weights_kl(path) + self.sparsity * network.gate_norm()
        loss = penalty / n_rows - bound(by_depth, n_rows)
        if self.outliers and self.draws > 1:  # Wang et al. (2022), equation 4
            of_rows, of_outliers = (draw_variance(network, each) for each in (outputs, foreign))
            # Without the logarithm, an outlier that the softmax is sure of would give no gradient.
            reward = (of_outliers + _LEAST_VARIANCE).log().mean()
            terms: Tensor = outputs.shape[-1] * of_rows.mean() - reward
            return loss + self.outlier_weight * terms
        if self.outliers:  # outlier exposure: Hendrycks, Mazeika and Dietterich (2019)
            return loss - self.outlier_weight * likelihood.marginal_log_prob(foreign).mean()
        return loss


def divergence(likelihood: Likelihood, teacher: Tensor, student: Tensor) -> Tensor:
    """[..., row] log(1 + KL(teacher || student)).

    The logarithm keeps a few wild rows, where a teacher is very sure, from taking over.
    """
    return likelihood.kl(teacher, student).log1p()


def mixture_nll(
    network: Network, outputs: Tensor, rows: Examples[Rows], temperatures: Sequence[float] = (1.0,)
) -> Tensor:
    """[temperature] the sum of `row_nlls`, by the rows' weights."""
    return row_nlls(network, outputs, rows, temperatures) @ rows.weights[rows.weights != 0]


def row_nlls(
    network: Network, outputs: Tensor, rows: Examples[Rows], temperatures: Sequence[float]
) -> Tensor:
    """[temperature, pair] NLL of each member's own mixture, on each row that it counts.

    `outputs` is [member, depth, draw, row, output].
    """
    member, row = rows.weights.nonzero().T
    counted = outputs[member, :, :, row].movedim(0, 2)  # [depth, draw, pair, output]
    log_weights = network.posterior.logits.log_softmax(0) - math.log(outputs.shape[2])

    def nll(temperature: float) -> Tensor:
        components = network.likelihood.log_prob(counted, rows.targets[row], temperature)
        return -(components + log_weights[:, None, None]).logsumexp((0, 1))

    return torch.stack([nll(temperature) for temperature in temperatures])


def draw_variance(network: Network, outputs: Tensor) -> Tensor:
    """[row] variance of the prediction over weight draws, averaged over depths."""
    predictions = network.likelihood.prediction(outputs)  # [member, depth, draw, row, value]
    deviations = predictions - predictions.mean(2, keepdim=True)
    return network.posterior.probs @ deviations.square().mean((0, 2, 4))
