"""The steps that methods are made of: train candidates, compare them, and train the one served."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from dubito.architecture import Architecture
from dubito.arrays import Array
from dubito.fit.cost import multiply_adds, stored_weights
from dubito.fit.latency import measure_budget
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.training import Schedule, Training
from dubito.fit.workers import Part, run_each
from dubito.nn.network import Network
from dubito.nn.objectives import TrainingLoss
from dubito.runtime.file import check_can_be_saved
from dubito.runtime.passes import StandIn

DRAWS = 10
"""Of whatever is random in a network, as in Wang et al."""

TRIALS_TIME_SHARE = 0.3
_PUBLISHED_RATES = (1e-2, 1e-3, 1e-4)
_TIME_BEFORE_FALLBACK = 0.7  # of what a time limit leaves

Builder = Callable[[Problem, Architecture, torch.Generator], Network]


def fresh(problem: Problem, architecture: Architecture, generator: torch.Generator) -> Network:
    """The usual `Builder`."""
    return problem.network(architecture, generator)


@dataclass(frozen=True)
class Candidate:
    """A network, and a way to train it."""

    architecture: Architecture
    schedule: Schedule
    build: Builder = fresh

    def shortened(self, share: float) -> "Candidate":
        """With this share of its steps."""
        steps = math.ceil(share * self.schedule.steps)
        return replace(self, schedule=replace(self.schedule, steps=steps))


@dataclass(frozen=True)
class Trained:
    """What a method returns."""

    network: Network
    problem: Problem  # with the division of the rows that it trained on
    candidate: Candidate
    seconds: float  # that the last stage took
    draws: int = 1
    record: dict[str, Any] = field(default_factory=dict)  # fields of a `FitRecord`
    calibrate_spread: bool = True
    stand_in: StandIn | None = None  # see `HeldOut`


class Outcome(NamedTuple):
    """What is left of a training, in a form that can cross to another process."""

    weights: dict[str, Array]
    nll: float  # on the validation rows
    useful_steps: float  # before it overfitted; infinite if it never did


def chain_candidates(
    problem: Problem, architecture: Architecture, kl_weight: float = 1.0
) -> list[Candidate]:
    """One at the usual learning rate or, as published, one for each of three rates."""
    settings = problem.settings
    architecture = replace(architecture, noise=problem.noise())
    loss = TrainingLoss(kl_weight=kl_weight, beta_nll=0.0 if settings.as_published else 0.5)
    rates = _PUBLISHED_RATES if settings.as_published else (None,)
    schedules = dict.fromkeys(problem.schedule(architecture, loss, rate) for rate in rates)
    return [Candidate(architecture, schedule) for schedule in schedules]


def train_best(
    problem: Problem, run: Run, candidates: Sequence[Candidate], draws: int = 1
) -> Trained:
    """The whole of a fit that has no search."""
    candidates = begin(problem, run, candidates[:1] if run.is_hurried else candidates, draws)
    best = candidates[0] if len(candidates) == 1 else best_of_trials(problem, run, candidates)[0]
    return train_final(problem, run, best, draws)


def begin(
    problem: Problem,
    run: Run,
    candidates: Sequence[Candidate],
    draws: int,
    *,
    bayesian_layers: int | None = None,
    multiply_adds_to_search: float = 0.0,
) -> list[Candidate]:
    """The candidates, shrunk to any latency budget. A method has read its settings by now.

    `bayesian_layers` is the fewest that a search can give them.
    """
    problem.settings.warn_of_unread()
    shapes = [candidate.architecture for candidate in candidates]
    if (limit_ms := problem.options.max_latency_ms) is not None:
        top = shapes[0]
        if bayesian_layers is not None:
            top = replace(top, bayesian_layers=bayesian_layers)
        run.budget = run.budget or measure_budget(limit_ms, [top, *shapes[1:]], draws, problem, run)
        if (allowed := run.budget.restrained(shapes)) != shapes:
            run.note("The network was made smaller to keep within max_latency_ms.")
            shapes = allowed
    check_size(problem, shapes[0], draws)
    if problem.has_costly_rows and not run.fallbacks:
        schedule, trainings = candidates[0].schedule, 1 + len(shapes) * (len(shapes) > 1)
        each = multiply_adds(shapes[0], problem.embedded_shape(shapes[0]))
        total = each * trainings * schedule.steps * schedule.batch_size
        problem.announce(run, total + multiply_adds_to_search)
    return [replace(c, architecture=shape) for c, shape in zip(candidates, shapes, strict=True)]


def best_of_trials(
    problem: Problem, run: Run, candidates: Sequence[Candidate], share: float = 1.0
) -> tuple[Candidate, Outcome]:
    """The candidate that validates best after `share` of its steps."""
    trials = {f"trial {i}": each.shortened(share) for i, each in enumerate(candidates, start=1)}
    outcomes = train_each(problem, run, trials, TRIALS_TIME_SHARE)
    best = int(np.argmin([outcome.nll for outcome in outcomes]))
    return candidates[best], outcomes[best]


def train_final(problem: Problem, run: Run, candidate: Candidate, draws: int = 1) -> Trained:
    """Train the network that will be served: a cheaper one, if this one has proved too slow."""
    if run.fallbacks:
        candidate = replace(candidate, architecture=run.fallbacks[-1])
    check_size(problem, candidate.architecture, draws)  # a search may have made it larger
    problem = problem.for_members(candidate.architecture.members)
    began, time_share = time.monotonic(), final_time_share(run)
    if problem.members > 1 and problem.has_costly_rows:
        network = _train_members_apart(problem, run, candidate, time_share)
    else:
        network = train(problem, run, run.final_stage, candidate, time_share).best
    return Trained(network, problem, candidate, time.monotonic() - began, draws)


def final_time_share(run: Run) -> float:
    """Under a latency budget, some time is kept for training a cheaper network."""
    return _TIME_BEFORE_FALLBACK if run.budget else 1.0


def train(
    problem: Problem, run: Run, name: str, candidate: Candidate, time_share: float
) -> Training:
    """One stage. Its result depends on its name and the seed, and not on where it runs."""
    problem, schedule = problem.for_members(candidate.architecture.members), candidate.schedule

    def make(slowdown: float, generator: torch.Generator) -> Training:
        network = candidate.build(problem, candidate.architecture, generator)
        slowed = replace(schedule, learning_rate=slowdown * schedule.learning_rate)
        return Training(network, (problem.training, problem.validation), slowed, generator)

    return run.stage(name, make, schedule.steps, time_share)


def train_each(
    problem: Problem, run: Run, candidates: Mapping[str, Candidate], time_share: float
) -> list[Outcome]:
    """Independent stages, which share `time_share` of the time left equally."""
    parts = {name: training_of(candidate) for name, candidate in candidates.items()}
    return run_each(problem, run, parts, time_share)


def training_of(candidate: Candidate) -> Part[Outcome]:
    return partial(_trained_outcome, candidate)


def restored(
    problem: Problem, architecture: Architecture, generator: torch.Generator, outcome: Outcome
) -> Network:
    """A `Builder` of the network that a training left."""
    network = problem.network(architecture, generator)
    network.load_state_dict({name: torch.as_tensor(v) for name, v in outcome.weights.items()})
    return network


def check_size(problem: Problem, architecture: Architecture, draws: int) -> None:
    """Refuse a network that no model file could hold."""
    if (table := problem.data.inputs.table) is None:
        shape = problem.embedded_shape(architecture)
    else:  # without building the embedding, which for such a table may not fit in memory
        shape = (1, 1, table.numbers.shape[1] + sum(table.layout.cardinalities))
    weights = stored_weights(architecture, shape, problem.likelihood.n_outputs, draws)
    check_can_be_saved(problem.data.schema, weights)


def _train_members_apart(
    problem: Problem, run: Run, candidate: Candidate, time_share: float
) -> Network:
    """Each member as a stage of its own, on batches of its own; then all as one network."""
    member = replace(candidate, architecture=replace(candidate.architecture, members=1))
    stages = {f"{run.final_stage} of member {i + 1}": member for i in range(problem.members)}
    lone = problem.divided(problem.rows.trains[0], problem.rows.validates[0])
    members = train_each(lone, run, stages, time_share)
    network = problem.network(candidate.architecture, run.generator("members"))
    for name, tensor in network.state_dict().items():
        parts = [torch.as_tensor(outcome.weights[name]) for outcome in members]
        # Members lie along the first axis of whatever they do not share.
        tensor.copy_(parts[0] if parts[0].shape == tensor.shape else torch.cat(parts))
    return network.eval().requires_grad_(False)


def _trained_outcome(
    candidate: Candidate, problem: Problem, run: Run, name: str, time_share: float
) -> Outcome:
    training = train(problem, run, name, candidate, time_share)
    best_step = int(training.best_step)
    return Outcome(
        {name: tensor.cpu().numpy() for name, tensor in training.best.state_dict().items()},
        float(training.best_nll),
        best_step if best_step < training.schedule.steps / 2 else math.inf,
    )
