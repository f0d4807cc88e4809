"""Bayesian architecture search (Wang, Zhao, Shumailov and Mullins, 2022).

`fit` is the paper from end to end. `space` has what is chosen and the controller that chooses,
`bilevel` one step of the search and its objective, and `finalists` the choice at its end.
"""

import math
from dataclasses import replace

import numpy as np

from dubito.fit.partition import MOST_HELD_OUT, hold_out, partition
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.trials import SEARCH_TIME, Trained, at_best_rate, train_final
from dubito.methods.nas import finalists
from dubito.methods.nas.bilevel import Search
from dubito.methods.nas.space import Space
from dubito.methods.outliers import exposed, make_outliers

_CONTROLLER_FOLDS = 4  # the controller gets one of them
_FINALIST_FOLDS = 5


def fit(problem: Problem, run: Run) -> Trained:
    recipe, origin = problem.recipe, problem.candidate(problem.template)

    # The template trains first: for the best published rate, or to see how soon it overfits.
    useful_steps = math.inf
    if recipe.other_rates or not (recipe.is_published or problem.has_costly_rows):
        origin, _, useful_steps, _ = at_best_rate(problem, run, origin)
        if not recipe.is_published:
            # Slower shared weights, so that paths are not compared on how they overfit.
            factor = float(np.clip(2 * useful_steps / recipe.search_steps, 0.1, 1))
            recipe = replace(recipe, search_rate=factor * recipe.search_rate)

    # 1. A VAE makes out-of-distribution inputs (section 3.3).
    divided = replace(_divided_for_search(problem, run), recipe=recipe)
    outliers = make_outliers(divided, run)

    # 2. Shared weights learn on training rows, and the controller on the others (section 3.4).
    space = Space.of(problem, run.budget)
    search = run.part("search", SEARCH_TIME).stage(
        lambda generator: Search(divided, space, outliers, generator), recipe.search_steps
    )

    # 3. The network found is trained from scratch (section 4). Unless all is as published, it must
    #    first beat the template, and on images it then learns equation 4 itself.
    winner = replace(origin, architecture=search.best())
    if recipe.is_published:
        rows = finalists.among_rivals(divided, run, search, winner.architecture)
    else:
        # Networks that stop early on a few rows would win on those rows by luck.
        judging = _cross_validated(problem, run) if useful_steps < math.inf else problem
        winner, rows = finalists.race(judging, run, search, winner)
    record = {"search": search.course(), "finalists": rows}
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


def _cross_validated(problem: Problem, run: Run) -> Problem:
    """With a member for each fold, unless the rows are many or are ordered in time."""
    if len(problem.data) > MOST_HELD_OUT or problem.data.times is not None:
        return problem
    groups, rng = problem.data.groups, np.random.default_rng(run.seed_for("finalist rows"))
    folds = min(_FINALIST_FOLDS, len(np.unique(groups)))
    division = partition(groups, problem.strata, folds, by_folds=True, rng=rng)
    return replace(problem, members=folds, division=division)
