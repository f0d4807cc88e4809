"""What every method's weights are trained on, and what they are judged by."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from dubito.architecture import Architecture
from dubito.nn.jobs import Examples
from dubito.nn.networks import Network
from dubito.nn.stack import Sampling


@dataclass(frozen=True, kw_only=True)
class TrainingLoss:
    """The negative ELBO per row. For one depth and fixed weights it is the plain NLL."""

    kl_weight: float = 1.0  # tempers the weights' KL term
    depth_objective: Literal["elbo", "marginal"] = "elbo"
    sparsity: float = 0.0  # rate of a Laplace prior on the column gates
    emphasis: float = 0.0  # see `Likelihood.emphasis`
    block_dropout: float = 0.0

    def __call__(
        self,
        network: Network,
        path: Architecture,
        batch: Examples,
        n_rows: int,
        generator: torch.Generator,
    ) -> Tensor:
        sampling = Sampling(generator, block_dropout=self.block_dropout)
        outputs = network(batch.inputs, sampling, path)[:, :, 0]  # [member, depth, row, output]
        log_likelihood = network.likelihood.log_prob(outputs, batch.targets)
        if self.emphasis:
            log_likelihood = log_likelihood * network.likelihood.emphasis(outputs, self.emphasis)
        by_depth = (log_likelihood * batch.weights[:, None]).mean(0)  # [depth, row]

        posterior = network.posterior
        bound = posterior.elbo if self.depth_objective == "elbo" else posterior.marginal_likelihood
        penalty = self.kl_weight * network.weights_kl(path) + self.sparsity * network.gate_mass()
        return penalty / n_rows - bound(by_depth, n_rows)


def mixture_nll(network: Network, outputs: Tensor, rows: Examples, spread: float = 1.0) -> Tensor:
    """Mean NLL of each member's own mixture of `outputs` [member, depth, draw, row, output]."""
    log_weights = network.posterior.logits.log_softmax(0) - math.log(outputs.shape[2])
    components = network.likelihood.log_prob(outputs, rows.targets, spread)
    by_member = (components + log_weights[:, None, None]).logsumexp((1, 2))  # [member, row]
    return -(by_member * rows.weights).sum() / rows.weights.sum()


def draw_variance(network: Network, outputs: Tensor) -> Tensor:
    """Variance of the prediction over weight draws, averaged over depths and rows."""
    predictions = network.likelihood.prediction(outputs)  # [member, depth, draw, row, value]
    deviations = predictions - predictions.mean(2, keepdim=True)
    return deviations.square().mean((0, 2, 3, 4)) @ network.posterior.probs
