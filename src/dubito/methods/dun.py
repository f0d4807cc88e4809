"""Depth Uncertainty Networks (Antorán, Allingham and Hernández-Lobato, 2020).

Depth is a random variable. One pass gives every depth's answer, so the expectation in

    ELBO = sum_d q(d) log p(y | x, d) - KL(q || prior)

is exact. `dubito.nn.DepthUncertainty` is the network, and its `DepthPosterior` has the objectives.
"""

from dataclasses import replace

import torch
from torch import Tensor

from dubito.architecture import OwnArchitecture
from dubito.errors import InputError
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.trials import Trained, train_template
from dubito.nn.inputs import Examples, Rows
from dubito.nn.network import Network
from dubito.nn.objectives import TEMPERATURES

_TOLERANCE = 0.01  # nats a row that pruning may cost


def fit(problem: Problem, run: Run) -> Trained:
    recipe, template = problem.recipe, problem.template
    is_marginal = recipe.depth_objective == "marginal"
    if is_marginal and recipe.depth_posterior == "variational":
        raise InputError(
            "The marginal likelihood trains no variational posterior. Set depth_posterior to "
            "'exact', or depth_objective to 'elbo'."
        )
    if isinstance(template, OwnArchitecture) and not template.depth and recipe.max_depth != 0:
        raise InputError(
            "Method 'dun' weighs the exits after a network's blocks, and this network has only "
            "one, so it would have no epistemic uncertainty. Use 'auto' or 'laplace'."
        )

    # 1. Residual blocks share one output block. Their weights and q(depth) climb the bound.
    trained = train_template(problem, run, problem.candidate(template))

    # 2. Given the weights, the posterior over depth is also known exactly.
    if is_marginal or recipe.depth_posterior == "exact":
        trained = trained.then(_with_exact_posterior)

    # 3. Depth search: drop the blocks that the posterior has no use for.
    return trained.then(pruned)


def pruned(trained: Trained) -> Trained:
    """Without the blocks past the depth that the recipe's rule chooses. The record keeps all q."""
    network, problem = trained.network, trained.problem
    if not network.architecture.depth:
        return trained
    posterior, rule = tuple(network.posterior.probs.tolist()), problem.recipe.prune
    if rule == "validation":
        nlls = _nll_by_depth(network, problem.validation, problem.recipe.batch_size)
        network.prune(int((nlls <= nlls.min() + _TOLERANCE).nonzero()[0]))
    elif rule:
        network.prune(rule)
    return replace(trained, record=trained.record | {"depth_posterior": posterior})


@torch.no_grad()
def _nll_by_depth(network: Network, rows: Examples[Rows], batch_size: int) -> Tensor:
    """[depth] the mean NLL if the network were pruned there, at the best temperature."""
    posterior, total = network.posterior, torch.zeros(())
    log_qs = [posterior.truncated(d).logits.log_softmax(0) for d in range(len(posterior.logits))]
    for chunk in rows.chunks(batch_size):
        outputs = network(chunk.inputs)[0, :, 0]
        log_p = torch.stack(  # [temperature, depth, row]
            [network.likelihood.log_prob(outputs, chunk.targets, t) for t in TEMPERATURES]
        )
        mixed = [(log_p[:, : len(log_q)] + log_q[:, None]).logsumexp(1) for log_q in log_qs]
        total = total - torch.stack(mixed) @ chunk.weights[0]
    return total.amin(1) / rows.weights[0].sum()


@torch.no_grad()
def _with_exact_posterior(trained: Trained) -> Trained:
    network, rows = trained.network, trained.problem.training
    log_likelihood = [  # [depth, row] each
        network.likelihood.log_prob(network(chunk.inputs)[0, :, 0], chunk.targets) * chunk.weights
        for chunk in rows.chunks(trained.problem.recipe.batch_size)
    ]
    network.posterior.set_exact(torch.cat(log_likelihood, dim=1))
    return trained
