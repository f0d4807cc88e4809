"""A small network that answers in one pass, as well as a large teacher does.

On a few hundred validation rows, two trainings rank architectures with a correlation of only 0.4 to
0.7. But a teacher labels any number of rows, so short trainings rank its students reliably. The
steps are the same for every kind of input, and `fit.recipe` has their sizes.
"""

from dataclasses import replace

from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.trials import Trained
from dubito.methods import dun, nas
from dubito.methods.auto.student import distil, search
from dubito.methods.auto.teacher import train_teacher, transfer_set
from dubito.methods.outliers import make_outliers


def fit(problem: Problem, run: Run) -> Trained:
    recipe = problem.recipe
    if recipe.controller:
        run.note("As the settings ask, the controller of 'nas' searches, and there is no teacher.")
        return nas.fit(problem, run).then(dun.pruned)
    problem = replace(problem, members=recipe.members)
    outliers = make_outliers(problem, run) if recipe.vae_steps else None

    # 1. Teacher: the best networks that the rows can train, blended with any other experts.
    teacher = train_teacher(problem, run.part("teacher", recipe.teacher_time))
    transfer = transfer_set(problem, teacher, outliers, run)

    # 2. Search: students learn its answers briefly, and the nearest for its cost wins.
    students = search(problem, transfer, run)

    # 3. Distil: the winner learns for longer. If it stays behind, the teacher's network is served.
    trained = distil(problem, teacher, students, outliers, run)

    # 4. Prune: the blocks that the posterior over depth has no use for are dropped.
    if problem.options.config.prune and not trained.network.architecture.depth:
        run.note("The network that is served has one exit, so prune had nothing to drop.")
    return trained.then(dun.pruned)
