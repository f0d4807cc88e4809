"""Finding what to train: trials, then a VAE, its outliers, and the bi-level search."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from dubito.architecture import Architecture
from dubito.fitting.latency import LatencyBudget
from dubito.fitting.modalities import Modality
from dubito.fitting.partition import hold_out
from dubito.fitting.plan import Candidate, Plan, SearchPlan
from dubito.fitting.runner import Runner
from dubito.fitting.trainer import Trainer
from dubito.nn.inputs import Batch, Source, joined
from dubito.nn.jobs import Batches
from dubito.outliers.strangers import Strangers
from dubito.outliers.vae import VAETraining
from dubito.runtime.record import Finalist
from dubito.search.cost import multiply_adds
from dubito.search.searcher import Search
from dubito.search.space import SearchSpace

_TRIALS_TIME_SHARE = 0.3
_CONTROLLER_FOLDS = 4  # the controller gets one of them
_FEWEST_OUTLIERS, _MOST_OUTLIERS, _CHUNKS = 100, 2_000, 4
_OUTLIER_VALUES = 60_000_000  # they are kept as floats, so large images get fewer
_FINALISTS, _FINAL_BATCHES = 8, 4
_CLEAR_GAIN = 0.05  # nats a row; for less, the search's own objective decides


@dataclass(frozen=True)
class Finding:
    """What to train, and the fields of a `FitRecord` that tell how it was found."""

    candidate: Candidate
    record: dict[str, Any] = field(default_factory=dict)


def find(plan: Plan, trainer: Trainer, budget: LatencyBudget | None = None) -> Finding:
    """Hold the plan's trials and its search, on rows that will not calibrate."""
    origin, useful_steps = _best_of_trials(plan, trainer)
    if plan.search is None:
        return Finding(origin)
    search_plan = plan.search.paced_for(useful_steps)
    space = _space_around(origin.architecture, search_plan, plan.draws, trainer, budget)
    search, outliers = _search(origin, replace(search_plan, space=space), trainer)

    best, members = search.best(), origin.architecture.members
    if search_plan.retrain_finalists:
        best = _with_a_tail_that_learns(best, space, origin, trainer)
    found = replace(origin, architecture=replace(best, members=members))
    if search_plan.train_against_outliers:
        loss = origin.schedule.loss
        pool = outliers[0] if "blur" in loss.augmentation.names else None
        loss = replace(loss, strangers=Strangers(pool))
        found = replace(found, schedule=replace(origin.schedule, loss=loss))

    paths = list(dict.fromkeys([best, *search.rivals(_FINALISTS - 1)]))
    batches = _FINAL_BATCHES if trainer.runner.deadline == math.inf else 1
    finalists = tuple(
        Finalist(
            nll=nll,
            multiply_adds=space.cost(path),
            latency_ms=budget.expected_ms(replace(path, members=members)) if budget else None,
        )
        for path, nll in zip(paths, search.judge(paths, batches).nll.tolist(), strict=True)
    )
    record = {"search": search.course(), "finalists": finalists}
    return Finding(found, record | trainer.inputs.portray(outliers))


def _best_of_trials(plan: Plan, trainer: Trainer) -> tuple[Candidate, float]:
    """The candidate that validates best in a trial, and the steps before it overfitted."""
    if len(plan.candidates) == 1 and not (plan.search and plan.search.needs_trial):
        return plan.candidates[0], math.inf
    trials = {}
    for i, candidate in enumerate(plan.candidates, start=1):
        steps = math.ceil(plan.trial_share * candidate.schedule.steps)
        trials[f"trial {i}"] = replace(candidate, schedule=replace(candidate.schedule, steps=steps))
    outcomes = trainer.train_each(trials, _TRIALS_TIME_SHARE)
    best = int(np.argmin([outcome.nll for outcome in outcomes]))
    return plan.candidates[best], outcomes[best].useful_steps


def _with_a_tail_that_learns(
    best: Architecture, space: SearchSpace, origin: Candidate, trainer: Trainer
) -> Architecture:
    """The objective rewards variance, of which a long tail that stays near its prior has most."""
    shortest = replace(best, bayesian_layers=min(space.bayesian_layers))
    if shortest == best:
        return best
    finalists = {
        f"finalist {i}": replace(origin, architecture=path)
        for i, path in enumerate((best, shortest), start=1)
    }
    as_found, shortened = trainer.train_each(finalists, _TRIALS_TIME_SHARE)
    return shortest if shortened.nll < as_found.nll - _CLEAR_GAIN else best


def _space_around(
    origin: Architecture,
    plan: SearchPlan,
    draws: int,
    trainer: Trainer,
    budget: LatencyBudget | None,
) -> SearchSpace:
    """Paths have one member, but cost what all of `origin`'s will."""
    shape, outputs = trainer.inputs.shape(origin.bins), trainer.problem.likelihood.n_outputs
    space = replace(
        plan.space,
        template=replace(origin, members=1),
        cost=lambda path: origin.members * multiply_adds(path, shape, outputs, draws),
    )
    if budget is None:
        return space

    def is_affordable(path: Architecture) -> bool:
        is_fast = budget.allows(replace(path, members=origin.members))
        return is_fast and (space.affordable is None or space.affordable(path))

    return replace(space, affordable=is_affordable)


def _search(origin: Candidate, plan: SearchPlan, trainer: Trainer) -> tuple[Search, Batch]:
    problem, runner, usable = trainer.problem, trainer.runner, trainer.usable
    rng = np.random.default_rng(runner.seed_for("search rows"))
    validates = hold_out(usable, problem.data.groups, problem.strata, _CONTROLLER_FOLDS, rng)
    trains = usable & ~validates
    rows = problem.training_and_validation(trains[None], validates[None])
    inputs = problem.inputs.take(trains)
    outliers = _make_outliers(inputs, rows[0].inputs, plan, runner)

    def make_search(slowdown: float, generator: torch.Generator) -> Search:
        rate = slowdown * plan.settings.learning_rate
        settings = replace(plan.settings, learning_rate=rate, loss=origin.schedule.loss)
        network = inputs.network(plan.space.widest, problem.likelihood, generator)
        origin.start(network, rows[0], generator)
        return Search(plan.space, network, rows, outliers, settings, generator)

    return runner.run("search", make_search, plan.settings.steps, plan.time_share), outliers


def _make_outliers(inputs: Modality, source: Source, plan: SearchPlan, runner: Runner) -> Batch:
    def make_job(slowdown: float, generator: torch.Generator) -> VAETraining:
        vae, batches = (
            inputs.vae(plan.vae_width, generator),
            Batches(len(inputs), plan.settings.batch_size),
        )
        return VAETraining(vae, source, batches, slowdown * plan.vae_rate, generator)

    vae = runner.run("outlier model", make_job, plan.vae_steps, time_share=0.07).vae
    generator = runner.generator("outliers")
    values = sum(part.numel() for part in source.take(torch.arange(1)))
    count = min(max(_OUTLIER_VALUES // values, _FEWEST_OUTLIERS), _MOST_OUTLIERS)
    chunks = torch.randint(len(inputs), (count,), generator=generator).chunk(_CHUNKS)
    return joined(*(vae.outliers(source.take(chunk), plan.beta, generator) for chunk in chunks))
