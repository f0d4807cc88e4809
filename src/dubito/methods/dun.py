"""Depth Uncertainty Networks (Antorán, Allingham and Hernández-Lobato, 2020).

Depth is a random variable. One pass gives every depth's answer, so the expectation in

    ELBO = sum_d q(d) log p(y | x, d) - KL(q || prior)

is exact. `dubito.nn.DepthUncertainty` is the network, and its `DepthPosterior` has the objectives.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from dubito.architecture import Architecture
from dubito.config import DepthObjective, PruningRule
from dubito.errors import InputError
from dubito.fit.candidates import Candidate, Trained, final_time_share, train, train_best
from dubito.fit.own import OwnProblem
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.nn.inputs import Examples, Rows
from dubito.nn.network import Network
from dubito.nn.objectives import Teaching, TrainingLoss

_DEPTH_TRAVEL = 6.0  # see `Schedule.depth_travel`
_CHUNK = 512
_TOLERANCE = 0.01  # nats a row that pruning may cost
_REACH, _CUTS = 0.1, 2  # nats that a cut may hope to win back, and how many are tried
_TEMPERATURES = [1.1**power for power in range(-4, 13)]


def fit(problem: Problem, run: Run) -> Trained:
    settings = problem.settings
    objective: DepthObjective = settings.get("depth_objective", "elbo")
    posterior = settings.get("depth_posterior", "variational" if objective == "elbo" else "exact")
    rule = settings.get("prune", problem.pruning)
    if (objective, posterior) == ("marginal", "variational"):
        raise InputError(
            "The marginal likelihood trains no variational posterior. Set depth_posterior to "
            "'exact', or depth_objective to 'elbo'."
        )

    if isinstance(problem, OwnProblem) and len(problem.anatomy.blocks) < 2:
        raise InputError(
            "Method 'dun' weighs the exits after a network's blocks, and this network has only "
            "one, so it would have no epistemic uncertainty. Use 'auto' or 'laplace'."
        )

    # 1. Residual blocks, with one output block for every depth.
    architecture = replace(
        settings.unsearched(problem.depth_template()),
        noise=problem.noise(published="constant"),
    )

    # 2. The weights and q(depth) climb the bound together.
    loss = TrainingLoss(depth_objective=objective)
    trained = train_best(problem, run, [candidate(problem, architecture, loss)])

    # 3. Given the weights, the posterior over depth is also known exactly.
    if posterior == "exact":
        _set_exact_posterior(trained.network, trained.problem.training)

    # 4. Depth search: drop the blocks that the posterior has no use for.
    if rule == "validation" and isinstance(problem, OwnProblem):
        return _cut_and_tuned(trained, problem, run) or pruned(trained, rule)
    return pruned(trained, rule)


def candidate(problem: Problem, architecture: Architecture, loss: TrainingLoss) -> Candidate:
    """With a schedule under which q(depth) can settle."""
    schedule = replace(
        problem.schedule(architecture, loss),
        depth_prior=problem.settings.get("depth_prior", "uniform"),
        depth_travel=_DEPTH_TRAVEL,
    )
    return Candidate(architecture, schedule)


def pruned(trained: Trained, rule: PruningRule | None) -> Trained:
    """Without the blocks past the depth that `rule` chooses. The record keeps q as it was."""
    network = trained.network
    posterior = tuple(network.posterior.probs.tolist()) if network.architecture.depth else ()
    if rule == "validation":
        # On the training rows one more block nearly always helps, above all one that came trained.
        nlls = nll_by_depth(network, trained.problem.validation)
        network.prune(_first_within(_TOLERANCE, nlls))
    elif rule:
        network.prune(rule)
    return replace(trained, record=trained.record | {"depth_posterior": posterior})


def _cut_and_tuned(trained: Trained, problem: OwnProblem, run: Run) -> Trained | None:
    """A shallower cut that catches up with the whole network, or with the one that the user gave.

    q soon starves an exit that is a little behind, so only training the cut shows what it can do.
    """
    whole, rows = trained.network, problem.validation
    nlls = nll_by_depth(whole, rows)
    bar = float(nlls.min()) + _TOLERANCE
    if problem.is_trained:
        given = problem.network(problem.chain_template(), run.generator("weights")).eval()
        bar = max(bar, float(nll_by_depth(given, rows)[0]))
    schedule = trained.candidate.schedule
    loss = replace(schedule.loss, teacher=Teaching([whole], float(nlls.min())))
    schedule = replace(schedule, loss=loss, depth_travel=0.0)
    for depth in range(_first_within(_REACH, nlls), _first_within(_TOLERANCE, nlls))[:_CUTS]:
        cut = Candidate(whole.architecture, schedule, partial(_cut, whole, depth))
        name = f"{run.final_stage} at depth {depth}"
        network = train(problem, run, name, cut, final_time_share(run)).best
        if nll_by_depth(network, rows)[-1] <= bar:
            return replace(pruned(trained, None), network=network)
    return None


def _cut(
    whole: Network, depth: int, problem: Problem, shape: Architecture, generator: torch.Generator
) -> Network:
    """A copy that can be trained again."""
    network = problem.network(shape, generator)
    network.load_state_dict(whole.state_dict())
    network.prune(depth)
    return network


def _first_within(nats: float, nlls: Tensor) -> int:
    return int((nlls <= nlls.min() + nats).nonzero()[0])


@torch.no_grad()
def nll_by_depth(network: Network, rows: Examples[Rows]) -> Tensor:
    """[depth] the mean NLL if the network were pruned there, at the best temperature."""
    posterior, total = network.posterior, torch.zeros(())
    log_qs = [posterior.truncated(d).logits.log_softmax(0) for d in range(len(posterior.logits))]
    for chunk in map(rows.take, torch.arange(len(rows)).split(_CHUNK)):
        outputs = network(chunk.inputs)[0, :, 0]
        log_p = torch.stack(  # [temperature, depth, row]
            [network.likelihood.log_prob(outputs, chunk.targets, t) for t in _TEMPERATURES]
        )
        mixed = [(log_p[:, : len(log_q)] + log_q[:, None]).logsumexp(1) for log_q in log_qs]
        total = total - torch.stack(mixed) @ chunk.weights[0]
    return total.amin(1) / rows.weights[0].sum()


@torch.no_grad()
def _set_exact_posterior(network: Network, rows: Examples[Rows]) -> None:
    log_likelihood = [  # [depth, row] each
        network.likelihood.log_prob(network(chunk.inputs)[0, :, 0], chunk.targets) * chunk.weights
        for chunk in map(rows.take, torch.arange(len(rows)).split(_CHUNK))
    ]
    network.posterior.set_exact(torch.cat(log_likelihood, dim=1))
