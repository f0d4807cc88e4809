"""What every method's weights are trained on, and what they are judged by."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from dubito.architecture import Architecture
from dubito.nn.augmentation import Augmentation
from dubito.nn.inputs import Batch, Source, joined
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
    column_dropout: float = 0.0
    augmentation: Augmentation = field(default_factory=Augmentation)
    # Makes outliers from a batch, on which the network should claim to know nothing.
    strangers: Callable[[Batch, torch.Generator], Batch] | None = None
    outlier_weight: float = 0.2

    def __call__(
        self,
        network: Network,
        path: Architecture,
        batch: Examples[Batch],
        n_rows: int,
        generator: torch.Generator,
    ) -> Tensor:
        sampling = Sampling(generator, 1, self.block_dropout, self.column_dropout)
        inputs = batch.inputs
        if self.strangers:
            inputs = joined(inputs, self.strangers(inputs, generator))
        everything = network(self.augmentation(inputs, generator), sampling, path)[:, :, 0]
        # Each is [member, depth, row, output].
        outputs, foreign = everything.tensor_split([len(batch)], dim=2)
        log_likelihood = network.likelihood.log_prob(outputs, batch.targets)
        if self.emphasis:
            log_likelihood = log_likelihood * network.likelihood.emphasis(outputs, self.emphasis)
        by_depth = (log_likelihood * batch.weights[:, None]).mean(0)  # [depth, row]

        posterior = network.posterior
        bound = posterior.elbo if self.depth_objective == "elbo" else posterior.marginal_likelihood
        penalty = self.kl_weight * network.weights_kl(path) + self.sparsity * network.gate_mass()
        loss = penalty / n_rows - bound(by_depth, n_rows)
        if self.strangers:  # outlier exposure: Hendrycks, Mazeika and Dietterich (2019)
            return loss - self.outlier_weight * network.likelihood.ignorance(foreign).mean()
        return loss


def mixture_nll(
    network: Network, outputs: Tensor, rows: Examples[Source], spreads: Sequence[float] = (1.0,)
) -> Tensor:
    """[spread] weighted sum of the NLLs of each member's own mixture, on the rows that it counts.

    `outputs` is [member, depth, draw, row, output].
    """
    member, row = rows.weights.nonzero().T
    counted = outputs[member, :, :, row].movedim(0, 2)  # [depth, draw, pair, output]
    log_weights = network.posterior.logits.log_softmax(0) - math.log(outputs.shape[2])

    def nll(spread: float) -> Tensor:
        components = network.likelihood.log_prob(counted, rows.targets[row], spread)
        return -(components + log_weights[:, None, None]).logsumexp((0, 1))

    return torch.stack([nll(spread) for spread in spreads]) @ rows.weights[member, row]


def draw_variance(network: Network, outputs: Tensor) -> Tensor:
    """Variance of the prediction over weight draws, averaged over depths and rows."""
    predictions = network.likelihood.prediction(outputs)  # [member, depth, draw, row, value]
    deviations = predictions - predictions.mean(2, keepdim=True)
    return deviations.square().mean((0, 2, 3, 4)) @ network.posterior.probs
