"""The search as a stage of a fit: a VAE, its outliers, then the bi-level loop."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from dubito.architecture import Architecture
from dubito.arrays import Bools
from dubito.data.encoded import EncodedTable
from dubito.fitting.partition import hold_out
from dubito.fitting.plan import Candidate, SearchPlan
from dubito.fitting.problem import Problem
from dubito.fitting.runner import Runner
from dubito.nn.embedding import TableEmbedding, TableTensors
from dubito.nn.networks import build_network
from dubito.outliers.vae import VAETraining
from dubito.runtime.record import OutlierHistogram, SearchPoint
from dubito.search.searcher import Search

_CONTROLLER_FOLDS = 4  # the controller gets one of them
_OUTLIERS = 2_000
_HISTOGRAMS = 6
_EDGES = np.linspace(-4, 4, 17)  # fixed, so that no edge is a row's value


@dataclass(frozen=True)
class Finding:
    """What a search chose, and how it went."""

    architecture: Architecture
    course: tuple[SearchPoint, ...] = ()
    outliers: tuple[OutlierHistogram, ...] = ()


def search_around(
    origin: Candidate, plan: SearchPlan, problem: Problem, usable: Bools, runner: Runner
) -> Finding:
    """Search with `origin` as the template, on the `usable` rows only."""
    data, rng = problem.data, np.random.default_rng(runner.seed_for("search rows"))
    validates = hold_out(usable, data.groups, problem.strata, _CONTROLLER_FOLDS, rng)
    trains = usable & ~validates
    rows = problem.training_and_validation(trains[None], validates[None])
    table = data.table.take(trains)
    outliers = _make_outliers(table, plan, runner)
    space = replace(plan.space, template=replace(origin.architecture, members=1))
    embedding = TableEmbedding(table, origin.architecture.bins)

    def make_search(slowdown: float, generator: torch.Generator) -> Search:
        rate = slowdown * plan.settings.learning_rate
        settings = replace(plan.settings, learning_rate=rate, loss=origin.schedule.loss)
        network = build_network(space.widest, embedding, problem.likelihood, generator)
        origin.start(network, rows[0], generator)
        return Search(space, network, rows, outliers, settings, generator)

    search = runner.run("search", make_search, plan.settings.steps, time_share=0.3)
    found = replace(search.best(), members=origin.architecture.members)
    return Finding(found, search.course(), _histograms(table, outliers))


def _make_outliers(table: EncodedTable, plan: SearchPlan, runner: Runner) -> TableTensors:
    def make_job(slowdown: float, generator: torch.Generator) -> VAETraining:
        return VAETraining(table, slowdown * plan.vae_rate, plan.settings.batch_size, generator)

    job = runner.run("outlier model", make_job, plan.vae_steps, time_share=0.07)
    generator = runner.generator("outliers")
    sources = job.rows.take(torch.randint(len(table), (_OUTLIERS,), generator=generator))
    return job.vae.outliers(sources, plan.beta, generator)


def _histograms(table: EncodedTable, outliers: TableTensors) -> tuple[OutlierHistogram, ...]:
    def shares(column: np.ndarray) -> list[float]:
        present = column[~np.isnan(column)].clip(_EDGES[0], _EDGES[-1])
        return [float(n) / max(len(present), 1) for n in np.histogram(present, _EDGES)[0]]

    first_of_source = {
        name: i for i, name in reversed(list(enumerate(table.layout.number_sources)))
    }
    varied = (
        i for i in sorted(first_of_source.values()) if len(np.unique(table.numbers[:, i])) > 3
    )
    return tuple(
        OutlierHistogram(
            table.layout.number_sources[i],
            _EDGES.tolist(),
            shares(table.numbers[:, i]),
            shares(outliers.numbers[:, i].numpy()),
        )
        for _, i in zip(range(_HISTOGRAMS), varied, strict=False)
    )
