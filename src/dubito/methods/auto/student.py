"""The student: one small network that learns the teacher's answers and its uncertainty."""

import copy
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from dubito.architecture import Architecture
from dubito.arrays import Floats
from dubito.data.encoded import Encoded
from dubito.fit.problem import Candidate, Problem
from dubito.fit.run import Run
from dubito.fit.training import TransferSet
from dubito.fit.trials import (
    MADE_SMALLER,
    SEARCH_TIME,
    Trained,
    Trial,
    final_part,
    finalist,
    served,
    successive_halving,
    train,
    within_budget,
)
from dubito.methods.auto.teacher import Teacher
from dubito.methods.outliers import exposed
from dubito.nn.inputs import Batch
from dubito.nn.network import Network
from dubito.runtime.record import Finalist

# Multiply-adds that take as long as the rest of a compiled model: reading a row, its novelty
# signals, the mixture and the decision.
_FIXED_COST = 30_000
# The teacher's network is the best of several on the validation rows, so its NLL there is too low
# by about so many nats, over the square root of their number.
_SELECTION_BIAS = 0.5


def search(problem: Problem, transfer: TransferSet, run: Run) -> list[Trial]:
    """Minimises KL(teacher || student) + cost_weight * log(cost). The winner comes first."""
    recipe, schedule = problem.recipe, problem.recipe.student
    assert schedule is not None
    if not any(map(run.budget.allows, space := problem.students())):
        run.note(MADE_SMALLER)
    candidates = [
        Candidate(shape, schedule, transfer, build=type(problem).student)
        for shape in run.budget.filtered(space)
    ]

    def score(trial: Trial) -> float:
        return _final_divergence(problem, trial) + _penalty(problem, trial.candidate.architecture)

    run = run.part("search", SEARCH_TIME)
    return successive_halving(problem, run, "candidate", candidates, recipe.student_rungs, score)


def distil(
    problem: Problem, teacher: Teacher, students: Sequence[Trial], outliers: Batch | None, run: Run
) -> Trained:
    """The first of the `students` in full or, if that is clearly worse, the teacher's network."""
    began, whole, own = time.monotonic(), final_part(run), teacher.network
    own_shape, winner = own.candidate.architecture, within_budget(students[0].candidate, run)
    may_serve_own = problem.may_serve_teacher and run.budget.allows(own_shape)

    def row(trial: Trial, divergence: float) -> Finalist:
        shape = trial.candidate.architecture
        return finalist(problem, run, shape, teacher.nll + divergence, divergence)

    def is_behind(nll: float) -> bool:
        gap = nll + _penalty(problem, winner.architecture) - own.loss - _penalty(problem, own_shape)
        return gap > _SELECTION_BIAS / math.sqrt(len(problem.validation)) and may_serve_own

    rows = [row(trial, _final_divergence(problem, trial)) for trial in students]
    is_last = not problem.recipe.tunes_student and problem.rows.held_out.members is None
    first = whole.part(f"student of the {run.name}", 1.0 if is_last else SEARCH_TIME)
    if problem.recipe.tunes_student:
        trial = train(problem, winner, first)
        tuning = replace(problem.candidate(winner.architecture), weights=trial.candidate.weights)
        divergence, trial = trial.loss, train(problem, exposed(problem, tuning, outliers), whole)
        rows[0] = finalist(problem, run, winner.architecture, trial.loss, divergence)
    elif not is_behind(rows[0].nll):
        trial = train(problem, replace(winner, weights=None), first)  # afresh, like its stand-ins
        rows[0] = row(trial, trial.loss)
    if is_behind(rows[0].nll):
        run.note("No student came close to the teacher, so the teacher's own network is served.")
        trained, rows = served(problem, own), [finalist(problem, run, own_shape, own.loss), *rows]
    else:
        trained = _cross_fitted(served(problem, trial), whole)
    record = {"teacher": teacher.parts, "finalists": tuple(rows)}
    return replace(
        trained,
        seconds=time.monotonic() - began,
        record=record | (problem.outlier_record(outliers) if outliers else {}),
        refit=partial(distil, problem, teacher, students, outliers),
    )


def _final_divergence(problem: Problem, trial: Trial) -> float:
    """Extrapolated from a short trial, as if the divergence fell with the root of the steps."""
    recipe, steps = problem.recipe, trial.candidate.schedule.steps
    in_all = (1 + sum(recipe.student_rungs)) * steps + recipe.tunes_student * recipe.steps
    return trial.loss * math.sqrt(trial.share * steps / in_all)


def _penalty(problem: Problem, shape: Architecture) -> float:
    return problem.recipe.cost_weight * math.log(_FIXED_COST + problem.cost(shape))


def _cross_fitted(student: Trained, run: Run) -> Trained:
    """The student, with stand-ins of its shape that answer the rows which they have not learnt.

    It has seen every row through its teacher, so its own answers there are too good to calibrate
    it. Each stand-in learns from one fold's teacher, and from nothing made of that fold's rows.
    It takes as many steps as the student did: one that is less sure would give it too small sets.
    """
    problem, candidate, transfer = student.problem, student.candidate, student.candidate.objective
    if problem.rows.held_out.members is None or not isinstance(transfer, TransferSet):
        return student  # no fold saw the rows that calibrate
    shape = replace(candidate.architecture, members=problem.members, bayesian_layers=0)
    blind = transfer._replace(weights=transfer.blind_weights)
    fresh = replace(candidate, architecture=shape, objective=blind, weights=None)
    stand_ins = served(problem, train(problem, fresh, run.part(f"stand-ins of the {run.name}")))
    return replace(student, stand_in=partial(_outputs, copy.deepcopy(stand_ins.network).cpu()))


@torch.no_grad()
def _outputs(network: Network, rows: Encoded) -> Floats:
    """[fold, row, output]"""
    outputs: Tensor = network(network.batch_of(*map(torch.from_numpy, rows.feeds().values())))
    return outputs[:, 0, 0].numpy()
