"""The search as a stage of a fit: a VAE, its outliers, then the bi-level loop."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from dubito.arrays import Bools
from dubito.fitting.modalities import Modality
from dubito.fitting.partition import hold_out
from dubito.fitting.plan import Candidate, SearchPlan
from dubito.fitting.problem import Problem
from dubito.fitting.runner import Runner
from dubito.nn.inputs import Batch, Source, joined
from dubito.nn.jobs import Batches
from dubito.outliers.strangers import Strangers
from dubito.outliers.vae import VAETraining
from dubito.search.searcher import Search

_CONTROLLER_FOLDS = 4  # the controller gets one of them
_FEWEST_OUTLIERS, _MOST_OUTLIERS, _CHUNKS = 100, 2_000, 4
_OUTLIER_VALUES = 60_000_000  # they are kept as floats, so large images get fewer


@dataclass(frozen=True)
class Finding:
    """What to train, and the fields of a `FitRecord` that tell how it was found."""

    candidate: Candidate
    record: dict[str, Any] = field(default_factory=dict)


def search_around(
    origin: Candidate, plan: SearchPlan, problem: Problem, usable: Bools, runner: Runner
) -> Finding:
    """Search with `origin` as the template, on the `usable` rows only."""
    rng = np.random.default_rng(runner.seed_for("search rows"))
    validates = hold_out(usable, problem.data.groups, problem.strata, _CONTROLLER_FOLDS, rng)
    trains = usable & ~validates
    rows = problem.training_and_validation(trains[None], validates[None])
    inputs = problem.inputs.take(trains)
    outliers = _make_outliers(inputs, rows[0].inputs, plan, runner)
    space = replace(plan.space, template=replace(origin.architecture, members=1))

    def make_search(slowdown: float, generator: torch.Generator) -> Search:
        rate = slowdown * plan.settings.learning_rate
        settings = replace(plan.settings, learning_rate=rate, loss=origin.schedule.loss)
        network = inputs.network(space.widest, problem.likelihood, generator)
        origin.start(network, rows[0], generator)
        return Search(space, network, rows, outliers, settings, generator)

    search = runner.run("search", make_search, plan.settings.steps, time_share=plan.time_share)
    found = replace(
        origin, architecture=replace(search.best(), members=origin.architecture.members)
    )
    if plan.train_against_outliers:
        loss = origin.schedule.loss
        pool = outliers[0] if "blur" in loss.augmentation.names else None
        loss = replace(loss, strangers=Strangers(pool))
        found = replace(found, schedule=replace(origin.schedule, loss=loss))
    return Finding(found, {"search": search.course(), **inputs.portray(outliers)})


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
