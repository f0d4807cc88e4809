"""A searched network that answers in one pass.

On a table, or on a backbone's features, a population and some trees make a teacher, and the search
finds the cheapest student of it. `images` does the like for images, and `joint` has the two papers'
own search.
"""

import math
import warnings
from dataclasses import replace

from dubito.config import PruningRule
from dubito.errors import DubitoWarning
from dubito.fit.candidates import Trained, begin, check_size
from dubito.fit.images import ImageProblem
from dubito.fit.own import OwnProblem
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.tables import TableProblem
from dubito.fit.workers import on_every_core
from dubito.methods.auto import images, joint, own, population
from dubito.methods.auto.search import StudentSearch, StudentSpace
from dubito.methods.auto.student import cross_fitted, train_student
from dubito.methods.auto.teacher import Teacher, train_teacher

_TOLERANCE = 0.01  # nats that a student may lose to the networks that would be served in its place
_LUCK = 0.5  # those are the best of several on the same rows, so partly by luck
_STEPS_TO_SHARE = 1_000  # with fewer, other processes would hardly have started by the end


def fit(problem: Problem, run: Run) -> Trained:
    if isinstance(problem, OwnProblem):
        return own.fit(problem, run)
    if joint.is_needed(problem, run):
        return joint.fit(problem, run)
    if isinstance(problem, ImageProblem):
        return images.fit(problem, run)
    assert isinstance(problem, TableProblem)
    settings, draws = population.settings(problem)
    problem = replace(problem, members=settings[0].architecture.members, by_folds=True)
    space, beta = StudentSpace.of(problem, settings), problem.settings.get("beta", 1.0)
    rule: PruningRule = problem.settings.get("prune", "mode")
    check_size(problem, settings[0].architecture, draws)
    first = replace(settings[0], architecture=space.architecture(space.start))
    begin(problem, run, [first], draws=problem.members)

    with on_every_core(run, __name__, is_worthwhile=first.schedule.steps >= _STEPS_TO_SHARE):
        # 1. The teacher: a population of networks, blended with a linear model and trees.
        teacher = run.once("teacher", lambda: train_teacher(problem, run, settings, beta))
        allowed = _allowed_divergence(teacher, len(problem.validation), run)

        # 2. Short trainings rank the students, by their divergence from it and their cost.
        search = StudentSearch(problem, run, space, teacher)
        found = search.best(allowed)

        # 3. The best one learns for longer.
        if found is not None:
            student, divergence = train_student(problem, run, teacher, search.lessons, found)
            search.divergences[student.network.architecture] = divergence
            if divergence <= allowed:
                finalists = search.finalists(student.network.architecture)
                student = cross_fitted(student, run, search.lessons)
                _warn_of_unused(problem)
                return replace(student, record=teacher.record | {"finalists": finalists})

    # 4. On nearly noiseless targets no one small network is as good as several.
    run.note(
        f"No student came close to the teacher, so its best {problem.members} networks are served."
    )
    served = teacher.served(problem, draws, rule)
    finalists = search.finalists_behind(served, teacher.networks_nll)
    return replace(served, record=served.record | teacher.record | {"finalists": finalists})


def _warn_of_unused(problem: Problem) -> None:
    if unused := [name for name in ("draws", "prune") if problem.settings.is_given(name)]:
        message = (
            f"A student is served, which has no use for {', '.join(unused)}. "
            "It has one exit, and a draw for each of the `members` folds."
        )
        warnings.warn(message, DubitoWarning, stacklevel=2)


def _allowed_divergence(teacher: Teacher, rows: int, run: Run) -> float:
    """A student's NLL is about its teacher's plus its divergence from it."""
    if run.fallbacks or (run.budget and not run.budget.allows(teacher.setting.architecture)):
        return math.inf
    return teacher.networks_nll - teacher.nll + _TOLERANCE + _LUCK / math.sqrt(rows)
