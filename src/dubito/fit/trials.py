"""The steps that methods are made of: train candidates, choose among them, train the one served."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from dubito.architecture import Architecture
from dubito.fit.problem import Candidate, Problem
from dubito.fit.run import Run
from dubito.fit.training import Distillation, Training, TransferSet
from dubito.fit.workers import run_each
from dubito.nn.network import Network
from dubito.runtime.labelled import StandIn
from dubito.runtime.record import Finalist

# Shares of what a time limit leaves.
SEARCH_TIME = 0.3  # for a step that more steps must follow, such as a search, or a possible refit
MAKING_TIME = 0.1  # for making up rows, or labelling them

MADE_SMALLER = "The network was made smaller to keep within max_latency_ms."

_REDUCTION = 3  # from one rung to the next, one candidate in so many goes on


class Trial(NamedTuple):
    """A candidate after some training."""

    candidate: Candidate  # with the weights that it has reached
    loss: float  # the NLL on the validation rows, or the divergence from a teacher
    useful_steps: float = math.inf  # before it overfitted
    share: float = 1.0  # of its steps, that it has had


@dataclass(frozen=True)
class Trained:
    """What a method returns."""

    network: Network
    problem: Problem  # with the division of the rows that it trained on
    candidate: Candidate
    seconds: float = 0.0  # that the last stage took
    record: dict[str, Any] = field(default_factory=dict)  # fields of a `FitRecord`
    stand_in: StandIn | None = None  # see `HeldOut`
    refit: Callable[[Run], "Trained"] | None = None  # within that run's tighter budget

    def then(self, step: Callable[["Trained"], "Trained"]) -> "Trained":
        """After one more step, which any refit takes too."""
        refit = self.refit
        return replace(step(self), refit=refit and (lambda run: refit(run).then(step)))

    def recording(self, **fields: Any) -> "Trained":
        return self.then(lambda trained: replace(trained, record=trained.record | fields))


def train(problem: Problem, candidate: Candidate, run: Run) -> Trial:
    """One stage, under the run's name."""
    objective, schedule = candidate.objective, candidate.schedule

    def make(generator: torch.Generator) -> Training | Distillation:
        network = candidate.network(problem, generator)
        if isinstance(objective, TransferSet):
            # Students see the same batches, so that only their shapes differ.
            batches = run.generator(f"batches of {schedule.steps} steps")
            return Distillation(network, objective, schedule, batches)
        rows = problem.training, problem.validation
        return Training(network, rows, objective, schedule, generator)

    stage = run.stage(make, schedule.steps)
    if isinstance(stage, Distillation):
        taken = replace(schedule, steps=int(stage.steps_taken))  # a time limit may have cut it
        trained = replace(candidate, schedule=taken, weights=stage.network.state_dict())
        return Trial(trained, stage.held_out_divergence())
    best_step = int(stage.best_step)
    useful_steps = best_step if best_step < stage.last_check / 2 or stage.finished else math.inf
    trained = replace(candidate, weights=stage.best.state_dict())
    return Trial(trained, float(stage.best_nll), useful_steps)


def successive_halving(
    problem: Problem,
    run: Run,
    name: str,
    candidates: Sequence[Candidate],
    rungs: Sequence[float] = (1.0,),
    score: Callable[[Trial], float] = lambda trial: trial.loss,
) -> list[Trial]:
    """Every candidate's last trial, with the winner first (Jamieson and Talwalkar, 2016).

    At each rung, those that are left train on for that share of their steps. The third with the
    least `score` go on to the next, unless they have begun to overfit.
    """
    trials = {i: Trial(each, math.inf, share=0.0) for i, each in enumerate(candidates, start=1)}
    order, left = list(trials), len(trials)
    for rung, share in enumerate(rungs):
        going = [i for i in order[:left] if trials[i].useful_steps == math.inf]
        names = (f"{name} {i}" + f" rung {rung + 1}" * bool(rung) for i in going)
        parts = (partial(_outcome, problem, trials[i].candidate.shortened(share)) for i in going)
        outcomes = run_each(
            run.part(name, 1 / (len(rungs) - rung)), dict(zip(names, parts, strict=True))
        )
        for i, (weights, loss, useful_steps) in zip(going, outcomes, strict=True):
            reached = replace(trials[i].candidate, weights=weights)
            trials[i] = Trial(reached, loss, useful_steps, trials[i].share + share)
        order[:left] = sorted(order[:left], key=lambda i: score(trials[i]))
        left = max(1, round(left / _REDUCTION))
    return [trials[i] for i in order]


def _outcome(problem: Problem, candidate: Candidate, run: Run) -> tuple[Any, float, float]:
    """A trial without its transfer set, which a worker need not send back."""
    trial = train(problem, candidate, run)
    return trial.candidate.weights, trial.loss, trial.useful_steps


def at_best_rate(problem: Problem, run: Run, candidate: Candidate) -> Trial:
    """The candidate at the best of the recipe's learning rates, and how its trial went."""
    rates = (candidate.schedule.learning_rate, *problem.recipe.other_rates)
    schedules = (replace(candidate.schedule, learning_rate=rate) for rate in rates)
    candidates = [replace(candidate, schedule=schedule) for schedule in schedules]
    best = successive_halving(problem, run.part("trials", SEARCH_TIME), "trial", candidates)[0]
    return best._replace(candidate=replace(best.candidate, weights=None))


def train_template(problem: Problem, run: Run, candidate: Candidate) -> Trained:
    """The whole of a fit that has no search."""
    problem = replace(problem, members=candidate.architecture.members)
    if problem.recipe.other_rates:
        candidate = at_best_rate(problem, run, candidate).candidate
    return train_final(problem, candidate, run)


def within_budget(candidate: Candidate, run: Run) -> Candidate:
    """Itself, or else the largest smaller network that the budget allows."""
    if (allowed := run.budget.largest_allowed(candidate.architecture)) == candidate.architecture:
        return candidate
    run.note(MADE_SMALLER)
    return replace(candidate, architecture=allowed, weights=None)


def final_part(run: Run) -> Run:
    """For the training of the network that will be served."""
    return run.part(run.name, 1 - SEARCH_TIME if run.budget.costs else 1.0)


def train_final(problem: Problem, candidate: Candidate, run: Run) -> Trained:
    """Train the network that will be served, on the targets."""
    began, candidate, run = time.monotonic(), within_budget(candidate, run), final_part(run)
    problem.check_size(candidate.architecture)  # a search may have made it larger
    if (members := candidate.architecture.members) != problem.members:
        problem = replace(problem, members=members)
    is_apart = members > 1 and problem.has_costly_rows
    trial = (_train_members_apart if is_apart else train)(problem, candidate, run)
    trained = served(problem, trial, time.monotonic() - began)
    return replace(trained, refit=partial(train_final, problem, candidate))


def served(problem: Problem, trial: Trial, seconds: float = 0.0) -> Trained:
    """The network with the weights that a trial reached, in evaluation mode."""
    generator = torch.Generator(torch.get_default_device())
    network = trial.candidate.network(problem, generator).eval().requires_grad_(False)
    return Trained(network, problem, trial.candidate, seconds)


def finalist(
    problem: Problem, run: Run, shape: Architecture, nll: float, divergence: float | None = None
) -> Finalist:
    """A row of `search_results_`."""
    latency_ms = run.budget.expected_ms(shape)
    return Finalist(nll, problem.cost(shape), latency_ms, shape.summary(), divergence)


def _train_members_apart(problem: Problem, candidate: Candidate, run: Run) -> Trial:
    """Each member as a stage of its own, on batches of its own; then all as one network."""
    member = replace(candidate, architecture=replace(candidate.architecture, members=1))
    lone = problem.divided(problem.rows.trains[0], problem.rows.validates[0])
    names = (f"{run.name} of member {i + 1}" for i in range(problem.members))
    trials = run_each(run, dict.fromkeys(names, partial(train, lone, member)))
    weights = candidate.network(problem, run.generator("members")).state_dict()
    for name, whole in weights.items():
        parts = [(trial.candidate.weights or {})[name] for trial in trials]
        # Members lie along the first axis of whatever they do not share.
        weights[name] = parts[0] if parts[0].shape == whole.shape else torch.cat(parts)
    return Trial(replace(candidate, weights=weights), math.nan)
