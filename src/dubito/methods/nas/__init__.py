"""Bayesian architecture search (Wang, Zhao, Shumailov and Mullins, 2022).

`fit` is the paper from end to end. `bilevel` has one step of the search and its objective, and
`controller` the network that chooses.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from dubito.architecture import Architecture
from dubito.fit.candidates import (
    DRAWS,
    TRIALS_TIME_SHARE,
    Candidate,
    Trained,
    begin,
    best_of_trials,
    chain_candidates,
    restored,
    train_each,
    train_final,
)
from dubito.fit.cost import multiply_adds
from dubito.fit.partition import hold_out
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.space import SearchSpace
from dubito.fit.stage import Batches, Stage, descend
from dubito.methods.baselines import kl_weight
from dubito.methods.nas.bilevel import Search, SearchSettings
from dubito.nn.inputs import Batch, joined
from dubito.runtime.record import Finalist

_CONTROLLER_FOLDS = 4  # the controller gets one of them
_VAE_TIME_SHARE = 0.07
_FEWEST_OUTLIERS, _MOST_OUTLIERS, _CHUNKS = 100, 2_000, 4
_OUTLIER_VALUES = 60_000_000  # they are kept as floats, so large images get fewer
_RIVALS, _FINAL_BATCHES = 7, 4
_SHARE_OF_COSTLY_RACE = 0.15  # of the steps, on images
_CLEAR_GAIN = 0.05  # nats a row; for less, the search's own objective decides


def fit(problem: Problem, run: Run) -> Trained:
    as_published, draws = problem.settings.as_published, problem.settings.get("draws", DRAWS)

    # The space: each layer's width, activation and kernel, and how many last layers are Bayesian.
    # With none there is no epistemic answer, so only the published space allows that.
    template = problem.chain_template(searched=True)
    tails = range(0 if as_published else 1, len(template.hidden) + 2)
    space = problem.search_space(template, problem.settings.bayesian_layers(tails))
    settings = SearchSettings.of(problem, template)
    candidates = chain_candidates(problem, template, kl_weight(problem))
    candidates = begin_search(problem, run, candidates, space, settings, draws)
    if run.is_hurried:
        trained = train_final(problem, run, candidates[0], draws)
        return replace(trained, calibrate_spread=not as_published)

    # The template trains first: for the best published rate, or to see how soon it overfits.
    origin = candidates[0]
    if len(candidates) > 1 or not (as_published or problem.has_costly_rows):
        origin, outcome = best_of_trials(problem, run, candidates)
        settings = settings.paced_for(outcome.useful_steps)

    # 1. A VAE makes out-of-distribution inputs (section 3.3).
    search_problem = rows_to_search(problem, run)
    outliers = make_outliers(search_problem, run, settings)

    # 2. The bi-level search (section 3.4).
    search = bilevel_search(search_problem, run, origin, space, settings, outliers, draws)

    # 3. The network found is trained from scratch (section 4), if it wins a race of finalists.
    paths = _finalists(problem, run, search, origin.architecture)
    if len(paths) > 1:
        winner, nlls = _raced(problem, run, origin, paths)
    else:
        winner, nlls = replace(origin, architecture=paths[0]), among_rivals(run, search, paths[0])
    record = search_record(problem, run, search, nlls)
    trained = train_final(problem, run, winner, draws)
    return replace(trained, record=record, calibrate_spread=not as_published)


def begin_search(
    problem: Problem,
    run: Run,
    candidates: Sequence[Candidate],
    space: SearchSpace,
    settings: SearchSettings,
    draws: int,
) -> list[Candidate]:
    """As `begin`. With no time to search, the one candidate left is the narrowest path."""
    if run.is_hurried:
        run.note("time_limit left no time to search, so the narrowest network was trained.")
        narrowest = replace(space, template=candidates[0].architecture).narrowest
        return begin(problem, run, [replace(candidates[0], architecture=narrowest)], draws)
    work = 0.0
    if problem.settings.as_published:
        work = settings.multiply_adds(space, problem.embedded_shape(space.template))
    fewest = min(space.bayesian_layers)
    return begin(
        problem, run, candidates, draws, bayesian_layers=fewest, multiply_adds_to_search=work
    )


def rows_to_search(problem: Problem, run: Run) -> Problem:
    """The rows that will not calibrate, divided between the weights and the controller."""
    usable = np.asarray((problem.rows.trains | problem.rows.validates).any(axis=0))
    rng = np.random.default_rng(run.seed_for("search rows"))
    validates = hold_out(usable, problem.data.groups, problem.strata, _CONTROLLER_FOLDS, rng)
    return problem.divided(usable & ~validates, validates)


def make_outliers(problem: Problem, run: Run, settings: SearchSettings) -> Batch:
    """Fit a VAE to the training rows, and decode z ~ N(mean, std + beta) around them."""

    def make(slowdown: float, generator: torch.Generator) -> VAETraining:
        return VAETraining(problem, settings, slowdown, generator)

    steps = settings.scale.vae_steps
    vae = run.stage("outlier model", make, steps, _VAE_TIME_SHARE, has_own_rate=True).vae
    rows, generator = problem.training, run.generator("outliers")
    values = sum(part.numel() for part in rows.inputs.take(torch.arange(1)))
    count = min(max(_OUTLIER_VALUES // values, _FEWEST_OUTLIERS), _MOST_OUTLIERS)
    chunks = torch.randint(len(rows), (count,), generator=generator).chunk(_CHUNKS)
    return joined(*(vae.outliers(rows.inputs.take(c), settings.beta, generator) for c in chunks))


def bilevel_search(
    problem: Problem,
    run: Run,
    origin: Candidate,
    space: SearchSpace,
    settings: SearchSettings,
    outliers: Batch,
    draws: int,
) -> Search:
    """Shared weights learn on training rows, and a controller on validation rows and outliers."""
    space = _space_around(origin.architecture, space, draws, problem, run)

    def make(slowdown: float, generator: torch.Generator) -> Search:
        slowed = replace(
            settings, learning_rate=slowdown * settings.learning_rate, loss=origin.schedule.loss
        )
        network = origin.build(problem, space.widest, generator)
        rows = problem.training, problem.validation
        return Search(space, network, rows, outliers, slowed, generator)

    return run.stage("search", make, settings.scale.steps, settings.scale.time_share)


def among_rivals(run: Run, search: Search, found: Architecture) -> dict[Architecture, float]:
    """The validation NLL under the shared weights: of `found`, then of paths drawn at random."""
    paths = list(dict.fromkeys([found, *search.rivals(_RIVALS)]))
    terms = search.judge(paths, _FINAL_BATCHES if run.deadline == math.inf else 1)
    return dict(zip(paths, terms.nll.tolist(), strict=True))


def search_record(
    problem: Problem, run: Run, search: Search, nlls: dict[Architecture, float]
) -> dict[str, Any]:
    """The fields of a `FitRecord` that tell how the search went. The chosen path comes first."""
    budget, members = run.budget, problem.members
    finalists = tuple(
        Finalist(
            nll=nll,
            multiply_adds=search.space.cost(path),
            latency_ms=budget.expected_ms(replace(path, members=members)) if budget else None,
            architecture=replace(path, members=members).summary(),
        )
        for path, nll in nlls.items()
    )
    record = {"search": search.course(), "finalists": finalists}
    return record | problem.outlier_record(search.outliers)


class VAETraining(Stage):
    """Climbs the VAE's evidence lower bound."""

    def __init__(
        self,
        problem: Problem,
        settings: SearchSettings,
        slowdown: float,
        generator: torch.Generator,
    ) -> None:
        super().__init__(generator)
        self.vae = problem.vae(settings.scale.vae_width, generator)
        self.rows, self.augmentation = problem.training.inputs, settings.scale.vae_augmentation
        self.batches = Batches(len(problem.training), settings.scale.batch_size)
        rate = slowdown * settings.vae_rate
        self.optimisers = [torch.optim.Adam(self.vae.parameters(), rate, fused=True)]

    def step(self, index: int, done: float) -> None:
        batch = self.augmentation(self.rows.take(self.batches.draw(self.generator)), self.generator)
        descend(self.vae.negative_elbo(batch, self.generator), *self.optimisers)


def _space_around(
    origin: Architecture, space: SearchSpace, draws: int, problem: Problem, run: Run
) -> SearchSpace:
    """Paths have one member, but cost what all of `origin`'s will."""
    shape, outputs = problem.embedded_shape(origin), problem.likelihood.n_outputs

    def is_affordable(path: Architecture) -> bool:
        is_fast = not run.budget or run.budget.allows(replace(path, members=origin.members))
        return is_fast and (space.affordable is None or space.affordable(path))

    return replace(
        space,
        template=replace(origin, members=1),
        cost=lambda path: origin.members * multiply_adds(path, shape, outputs, draws),
        affordable=is_affordable if run.budget else space.affordable,
    )


def _finalists(
    problem: Problem, run: Run, search: Search, template: Architecture
) -> list[Architecture]:
    """The path found; it again with the shortest tail; and the path most like the template.

    The objective rewards variance, of which a long tail that stays near its prior has most.
    """
    found, space = search.best(), search.space
    if problem.settings.as_published:
        return [found]
    shortest = min(space.bayesian_layers)
    paths = [found, replace(found, bayesian_layers=shortest)]
    if space.allows(plain := space.nearest(replace(template, bayesian_layers=shortest))):
        paths.append(space.architecture(plain))
    return list(dict.fromkeys(paths))


def _raced(
    problem: Problem, run: Run, origin: Candidate, paths: Sequence[Architecture]
) -> tuple[Candidate, dict[Architecture, float]]:
    """The winner when each path is trained alone; and their validation NLLs, with its own first.

    Shared weights favour whatever learns fastest, and whatever the controller has favoured so far.
    """
    share = _SHARE_OF_COSTLY_RACE if problem.has_costly_rows else 1.0
    finalists = {
        f"finalist {i}": replace(origin, architecture=path).shortened(share)
        for i, path in enumerate(paths, start=1)
    }
    outcomes = train_each(problem, run, finalists, TRIALS_TIME_SHARE)
    nlls = [outcome.nll for outcome in outcomes]
    # A longer tail has earned something that the NLL does not show.
    longest = paths[0].bayesian_layers > min(path.bayesian_layers for path in paths)
    credits = [_CLEAR_GAIN * longest, *[0.0] * (len(paths) - 1)]
    order = np.argsort(np.subtract(nlls, credits), kind="stable").tolist()
    # It goes on from those weights: a fresh start could lose them, as when a narrow layer dies.
    build = origin.build if run.fallbacks else partial(restored, outcome=outcomes[order[0]])
    winner = replace(origin, architecture=paths[order[0]], build=build)
    return winner, {paths[i]: nlls[i] for i in order}
