"""Bayesian architecture search (Wang, Zhao, Shumailov and Mullins, 2022).

`fit` is the paper from end to end. `space` has what is chosen and the controller that chooses, and
`bilevel` one step of the search and its objective.
"""

from dataclasses import replace

import numpy as np

from dubito.fit.partition import hold_out
from dubito.fit.problem import Candidate, Problem
from dubito.fit.run import Run
from dubito.fit.trials import (
    SEARCH_TIME,
    Trained,
    Trial,
    at_best_rate,
    finalist,
    successive_halving,
    train_final,
    within_budget,
)
from dubito.methods.nas.bilevel import Search
from dubito.methods.nas.space import Space
from dubito.methods.outliers import exposed, make_outliers

_CONTROLLER_FOLDS = 4  # the controller gets one of them
_RIVALS = 7
_CLEAR_GAIN = 0.05  # nats a row; for less, the search's own objective decides


def fit(problem: Problem, run: Run) -> Trained:
    recipe, origin = problem.recipe, problem.candidate(problem.template)

    # The template trains first: for the best published rate, or to see how soon it overfits.
    if recipe.other_rates or not (recipe.is_published or problem.has_costly_rows):
        origin, _, useful_steps, _ = at_best_rate(problem, run, origin)
        # Slower shared weights, so that paths are not compared on how they overfit.
        pace = float(np.clip(2 * useful_steps / recipe.search_steps, 0.1, 1))
        recipe = replace(recipe, search_rate=pace * recipe.search_rate)

    # 1. A VAE makes out-of-distribution inputs (section 3.3).
    divided = replace(_divided_for_search(problem, run), recipe=recipe)
    outliers = make_outliers(divided, run)

    # 2. Shared weights learn on training rows, and the controller on the others (section 3.4).
    space = Space.of(problem, run.budget)
    search = run.part("search", SEARCH_TIME).stage(
        lambda generator: Search(divided, space, outliers, generator), recipe.search_steps
    )

    # 3. The network found is trained from scratch (section 4).
    found = replace(origin, architecture=search.best())
    trials = _among_rivals(search, found) if recipe.is_published else _raced(problem, run, found)
    rows = (finalist(problem, run, trial.candidate.architecture, trial.loss) for trial in trials)
    record = {"search": search.course(), "finalists": tuple(rows)}
    winner = trials[0].candidate
    if recipe.members > 1:  # as `auto` asks, one for each fold
        shape = replace(winner.architecture, members=recipe.members)
        winner = replace(winner, architecture=shape, weights=None)
    trained = train_final(problem, exposed(problem, winner, outliers), run)
    return trained.recording(**record, **problem.outlier_record(outliers))


def _divided_for_search(problem: Problem, run: Run) -> Problem:
    """The rows that will not calibrate, divided between the weights and the controller."""
    usable = np.asarray((problem.rows.trains | problem.rows.validates).any(axis=0))
    rng = np.random.default_rng(run.seed_for("search rows"))
    validates = hold_out(usable, problem.data.groups, problem.strata, _CONTROLLER_FOLDS, rng)
    return problem.divided(usable & ~validates, validates)


def _among_rivals(search: Search, found: Candidate) -> list[Trial]:
    """The validation NLL under the shared weights: of `found`, then of paths drawn at random."""
    paths = list(dict.fromkeys([found.architecture, *search.rivals(_RIVALS)]))
    nlls = search.judge(paths, batches=4).nll.tolist()
    each = zip(paths, nlls, strict=True)
    return [Trial(replace(found, architecture=path), nll) for path, nll in each]


def _raced(problem: Problem, run: Run, found: Candidate) -> list[Trial]:
    """The path found, it again with the shortest tail, and the template, each trained alone.

    Shared weights favour whatever learns fastest, and the objective rewards variance, of which a
    long tail that stays near its prior has most. The winner goes on from its weights here.
    """
    path, shortest = found.architecture, problem.tails[0]
    paths = dict.fromkeys([path, replace(path, bayesian_layers=shortest), problem.template])
    finalists = [within_budget(replace(found, architecture=each), run) for each in paths]

    def score(trial: Trial) -> float:
        # A longer tail has earned something that the NLL does not show.
        return trial.loss - _CLEAR_GAIN * (trial.candidate.architecture.bayesian_layers > shortest)

    rungs, run = (problem.recipe.finalist_share,), run.part("finalists", SEARCH_TIME)
    return successive_halving(problem, run, "finalist", finalists, rungs, score)
