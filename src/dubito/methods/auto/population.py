"""The settings of the networks that `auto` trains on a table: one for each kind that it may be."""

from dataclasses import replace
from functools import singledispatch
from typing import Any

from dubito.architecture import Architecture, Layer
from dubito.config import DepthPrior
from dubito.fit.candidates import DRAWS, Candidate
from dubito.fit.problem import Problem
from dubito.fit.tables import FeatureProblem, TableProblem
from dubito.fit.training import Schedule
from dubito.methods import starts
from dubito.methods.auto import trees
from dubito.nn.objectives import TrainingLoss

_FOLDS = 5
_FOLDS_OF_FEW_NUMBERS = 8  # there the folds' networks are often served, and each row counts


def settings(problem: TableProblem) -> tuple[list[Candidate], int]:
    """The settings, in the user's nearest width and first activation; and each fold's draws."""
    get, is_quick = problem.settings.get, problem.options.effort == "quick"
    is_few_numbers = problem.strata is None and not problem.is_large
    folds = 4 if is_quick else _FOLDS_OF_FEW_NUMBERS if is_few_numbers else _FOLDS
    shape = replace(template(problem, folds), bayesian_layers=min(tails(problem)))
    factor = min(get("widths", (1.0,)), key=lambda factor: abs(factor - 1))
    activation = get("activations", ("silu",))[0]
    hidden = [Layer(max(1, round(factor * layer.width)), activation) for layer in shape.hidden]
    candidates = settings_around(problem, shape.with_hidden(hidden))
    if is_quick and problem.strata is not None and trees.suit(problem):
        candidates = candidates[:2]  # trees and the linear model stand in for the others
    return candidates, draws_of_each(problem, shape)


def template(problem: TableProblem, folds: int) -> Architecture:
    """Residual blocks with an exit after each, and a Bayesian last layer."""
    get, width = problem.settings.get, 96 if problem.is_large else 64
    return Architecture(
        family="joint",
        layers=(Layer(width, "silu"),) * get("max_depth", 2),
        stream_width=width,
        tail=Layer(width // 2, "silu"),
        bayesian_layers=1,
        noise=problem.noise(),
        members=get("members", min(folds, len(set(problem.data.groups.tolist())))),
    )


def tails(problem: Problem) -> tuple[int, ...]:
    """How many of the last layers may be Bayesian."""
    return problem.settings.bayesian_layers(range(1, 3))


def draws_of_each(problem: Problem, shape: Architecture) -> int:
    return problem.settings.get("draws", 2 if shape.members > 1 else DRAWS)


def schedule(problem: Problem, shape: Architecture) -> Schedule:
    loss = TrainingLoss(kl_weight=problem.settings.get("kl_weight", 0.05), beta_nll=0.5)
    prior: DepthPrior = problem.settings.get("depth_prior", "uniform")
    return replace(problem.schedule(shape, loss), depth_prior=prior)


@singledispatch
def settings_around(problem: TableProblem, shape: Architecture) -> list[Candidate]:
    """For a table that is stepped, smooth, noisy, sparse or linear."""
    plain, rows, columns = schedule(problem, shape), len(problem.data), problem.table.columns

    def embedded(bins: int) -> Architecture:
        return replace(shape, bins=bins)

    stepped = _penalised(plain, sparsity=3.0, block_dropout=0.1)
    candidates = [
        Candidate(embedded(128 if problem.is_large else 48), stepped),
        Candidate(shape, plain),
    ]
    if not problem.is_large:
        noisy = replace(_penalised(stepped, column_dropout=0.1), weight_decay=2.0)
        candidates.append(Candidate(embedded(48), noisy, starts.open_gates))
    if starts.fit_in_time(problem):
        if not problem.is_large or columns > 20:
            sparse = _penalised(plain, sparsity=10.0, block_dropout=0.2)
            candidates.append(Candidate(embedded(32), sparse, starts.screened))
        if rows < 200 * columns:
            candidates.append(Candidate(embedded(32), _gentle(plain), starts.linear))
    return candidates


@settings_around.register
def _for_features(problem: FeatureProblem, shape: Architecture) -> list[Candidate]:
    """A backbone's features are smooth, all of some use, and nearly linear."""
    plain = schedule(problem, shape)
    return [
        Candidate(shape, _gentle(plain), starts.linear),
        Candidate(shape, _penalised(plain, block_dropout=0.1, column_dropout=0.4)),
    ]


def _penalised(schedule: Schedule, **penalties: Any) -> Schedule:
    return replace(schedule, loss=replace(schedule.loss, **penalties))


def _gentle(schedule: Schedule) -> Schedule:
    """For a network that starts from a good linear model."""
    slower = replace(schedule, learning_rate=schedule.learning_rate / 4)
    return _penalised(slower, block_dropout=0.3)
