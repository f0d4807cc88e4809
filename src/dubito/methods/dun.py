"""Depth Uncertainty Networks (Antorán, Allingham and Hernández-Lobato, 2020).

Depth is a random variable. One pass gives every depth's answer, so the expectation in

    ELBO = sum_d q(d) log p(y | x, d) - KL(q || prior)

is exact. `dubito.nn.DepthUncertainty` is the network, and its `DepthPosterior` has the objectives.
"""

from dataclasses import replace

import torch

from dubito.config import DepthObjective, PruningRule
from dubito.errors import InputError
from dubito.fit.candidates import Candidate, Trained, train_best
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.nn.inputs import Examples, Rows
from dubito.nn.network import Network
from dubito.nn.objectives import TrainingLoss

_DEPTH_TRAVEL = 6.0  # see `Schedule.depth_travel`
_CHUNK = 512


def fit(problem: Problem, run: Run) -> Trained:
    settings = problem.settings
    objective: DepthObjective = settings.get("depth_objective", "elbo")
    posterior = settings.get("depth_posterior", "variational" if objective == "elbo" else "exact")
    rule = settings.get("prune", None)
    if (objective, posterior) == ("marginal", "variational"):
        raise InputError(
            "The marginal likelihood trains no variational posterior. Set depth_posterior to "
            "'exact', or depth_objective to 'elbo'."
        )

    # 1. Residual blocks, with one output block for every depth.
    architecture = replace(
        settings.unsearched(problem.depth_template()),
        noise=settings.get("noise", "input", published="constant"),
    )

    # 2. The weights and q(depth) climb the bound together.
    schedule = replace(
        problem.schedule(architecture, TrainingLoss(depth_objective=objective)),
        depth_prior=settings.get("depth_prior", "uniform"),
        depth_travel=_DEPTH_TRAVEL,
    )
    trained = train_best(problem, run, [Candidate(architecture, schedule)])

    # 3. Given the weights, the posterior over depth is also known exactly.
    if posterior == "exact":
        _set_exact_posterior(trained.network, trained.problem.training)

    # 4. Depth search: drop the blocks that the posterior has no use for.
    return pruned(trained, rule)


def pruned(trained: Trained, rule: PruningRule | None) -> Trained:
    """Without the blocks past the depth that `rule` chooses. The record keeps q as it was."""
    network = trained.network
    posterior = tuple(network.posterior.probs.tolist()) if network.architecture.depth else ()
    if rule:
        network.prune(rule)
    return replace(trained, record=trained.record | {"depth_posterior": posterior})


@torch.no_grad()
def _set_exact_posterior(network: Network, rows: Examples[Rows]) -> None:
    log_likelihood = [  # [depth, row] each
        network.likelihood.log_prob(network(chunk.inputs)[0, :, 0], chunk.targets) * chunk.weights
        for chunk in map(rows.take, torch.arange(len(rows)).split(_CHUNK))
    ]
    network.posterior.set_exact(torch.cat(log_likelihood, dim=1))
