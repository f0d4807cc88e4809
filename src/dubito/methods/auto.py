"""The two papers joined: Wang's search shapes a network that has Antorán's exits.

The search chooses the widths, the activations and the Bayesian tail. The posterior over depth then
chooses the depth.
"""

import math
from dataclasses import replace
from functools import singledispatch
from itertools import accumulate
from typing import Any, NamedTuple

from dubito.architecture import Architecture, Layer
from dubito.config import DepthPrior, PruningRule
from dubito.fit.candidates import DRAWS, Candidate, Trained, best_of_trials, train_final
from dubito.fit.images import ImageProblem
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.space import SearchSpace
from dubito.fit.tables import FeatureProblem, TableProblem
from dubito.fit.templates import joint_template
from dubito.fit.training import Schedule
from dubito.methods import dun, nas, starts
from dubito.methods.nas.bilevel import SearchSettings
from dubito.nn.objectives import TrainingLoss
from dubito.nn.outliers import OutlierMaker

_TRIAL_SHARE = 0.2  # of a candidate's steps
_TAILS = range(1, 3)
_LEAST_COST, _MOST_COST = 0.85, 1.1  # on images, in multiples of the template's
_LARGE_MAP = 24  # pixels a side; on smaller maps a wide kernel is mostly cost


class Design(NamedTuple):
    """Where `auto` starts from on one kind of data."""

    candidates: list[Candidate]
    space: SearchSpace
    draws: int
    beta: float = 1.0
    outlier_weight: float = 0.0  # above 0, the weights also train against outliers


def fit(problem: Problem, run: Run) -> Trained:
    candidates, space, draws, beta, outlier_weight = design(problem)
    settings = SearchSettings.of(problem, space.template, beta=beta)
    rule: PruningRule = problem.settings.get("prune", "mode")
    candidates = nas.begin_search(problem, run, candidates, space, settings, draws)
    origin = candidates[0]
    problem = replace(problem, members=origin.architecture.members, by_folds=True)
    if run.is_hurried:
        return dun.pruned(train_final(problem, run, origin, draws), rule)

    # 1. Short trials find the embedding and the penalties that suit the data.
    if len(candidates) > 1:
        origin, outcome = best_of_trials(problem, run, candidates, _TRIAL_SHARE)
        settings = settings.paced_for(outcome.useful_steps)

    # 2. The search, against a VAE's outliers.
    search_problem = nas.rows_to_search(problem, run)
    outliers = nas.make_outliers(search_problem, run, settings)
    search = nas.bilevel_search(search_problem, run, origin, space, settings, outliers, draws)
    found = search.best()
    record = nas.search_record(problem, run, search, found)

    # 3. Each fold trains the network found, with outlier exposure where that helps.
    loss = origin.schedule.loss
    if outlier_weight:
        # Decoded images are blurred, and need blurred images with true labels beside them.
        decoded = outliers[0] if "blur" in loss.augmentation.names else None
        loss = replace(loss, outliers=OutlierMaker(decoded), outlier_weight=outlier_weight)
    final = replace(
        origin,
        architecture=replace(found, members=problem.members),
        schedule=replace(origin.schedule, loss=loss),
    )
    trained = replace(train_final(problem, run, final, draws), record=record)

    # 4. The blocks past the posterior's mode are dropped.
    return dun.pruned(trained, rule)


@singledispatch
def design(problem: Problem) -> Design:
    raise NotImplementedError(type(problem))


@design.register
def _for_a_table(problem: TableProblem) -> Design:
    """A candidate for each kind of table that this one might be."""
    space, draws = _dense_space(problem)
    plain, rows, columns = (
        _schedule(problem, space.template),
        len(problem.data),
        problem.table.columns,
    )

    def embedded(bins: int) -> Architecture:
        return replace(space.template, bins=bins)

    stepped = _penalised(plain, sparsity=3.0, block_dropout=0.1)
    candidates = [
        Candidate(embedded(128 if problem.is_large else 48), stepped),
        Candidate(space.template, plain),
    ]
    if not problem.is_large:
        noisy = replace(_penalised(stepped, column_dropout=0.1), weight_decay=2.0)
        candidates.append(Candidate(embedded(48), noisy, starts.open_gates))
    # These two starts cannot be cut short, so a tight time limit goes without them.
    start_seconds = 15 + min(rows, starts.START_ROWS) * columns / 10_000
    if (problem.options.time_limit or math.inf) > start_seconds:
        if not problem.is_large or columns > 20:
            sparse = _penalised(plain, sparsity=10.0, block_dropout=0.2)
            candidates.append(Candidate(embedded(32), sparse, starts.screened))
        if rows < 200 * columns:
            candidates.append(Candidate(embedded(32), _gentle(plain), starts.linear))
    return Design(candidates, space, draws)


@design.register
def _for_features(problem: FeatureProblem) -> Design:
    """A backbone's features are smooth, all of some use, and nearly linear."""
    space, draws = _dense_space(problem)
    plain = _schedule(problem, space.template)
    candidates = [
        Candidate(space.template, _gentle(plain), starts.linear),
        Candidate(space.template, _penalised(plain, block_dropout=0.1, column_dropout=0.4)),
    ]
    return Design(candidates, space, draws)


@design.register
def _for_images(problem: ImageProblem) -> Design:
    settings, name = problem.settings, problem.template_name(searched=True)
    is_tiny, draws = name == "lenet", settings.get("draws", DRAWS)
    template = joint_template(name, problem.side, settings.get("max_depth", 1 if is_tiny else 2))
    template = replace(template, noise=settings.get("noise", "input"))
    # ONNX Runtime cannot fuse SiLU into a convolution, which slows a tiny network by a seventh.
    activations = ("relu", "leaky_relu" if is_tiny else "silu")
    tails = settings.bayesian_layers(_TAILS)
    space = SearchSpace(template, (0.75, 1.0, 1.5), activations, tails, kernels=(3, 5))
    space = problem.bounded(space, _MOST_COST, draws)
    if not (settings.is_given("widths") or settings.as_published):
        space = replace(space, least_cost=_LEAST_COST)
    if not settings.is_given("kernels"):
        space = replace(space, kernel_layers=_layers_on_large_maps(template, problem.side))
    # More exposure makes a tiny network give up on hard images of its own.
    outlier_weight = settings.get("outlier_weight", 0.02 if is_tiny else 0.2)
    candidate = Candidate(template, _schedule(problem, template))
    return Design([candidate], space, draws, beta=2.0, outlier_weight=outlier_weight)


def _dense_space(problem: TableProblem) -> tuple[SearchSpace, int]:
    """The space, and the draws of each fold."""
    settings, width = problem.settings, 96 if problem.is_large else 64
    folds = 5 if problem.is_large else 4 if problem.options.effort == "quick" else 8
    template = Architecture(
        family="joint",
        layers=(Layer(width, "silu"),) * settings.get("max_depth", 2),
        stream_width=width,
        tail=Layer(width // 2, "silu"),
        bayesian_layers=1,
        noise=settings.get("noise", "input"),
        members=settings.get("members", min(folds, len(set(problem.data.groups.tolist())))),
    )
    space = SearchSpace(
        template,
        settings.get("widths", (0.5, 1.0, 1.5)),
        settings.get("activations", ("silu", "relu", "elu")),
        settings.bayesian_layers(_TAILS),
    )
    return space, settings.get("draws", 2 if template.members > 1 else DRAWS)


def _schedule(problem: Problem, template: Architecture) -> Schedule:
    loss = TrainingLoss(kl_weight=problem.settings.get("kl_weight", 0.05), beta_nll=0.5)
    prior: DepthPrior = problem.settings.get("depth_prior", "uniform")
    return replace(problem.schedule(template, loss), depth_prior=prior)


def _penalised(schedule: Schedule, **penalties: Any) -> Schedule:
    return replace(schedule, loss=replace(schedule.loss, **penalties))


def _gentle(schedule: Schedule) -> Schedule:
    """For a network that starts from a good linear model."""
    slower = replace(schedule, learning_rate=schedule.learning_rate / 4)
    return _penalised(slower, block_dropout=0.3)


def _layers_on_large_maps(template: Architecture, side: int) -> int:
    strides = (layer.stride for layer in template.hidden if layer.kernel)
    sides = accumulate(strides, lambda side, stride: -(-side // stride), initial=side)
    return sum(side >= _LARGE_MAP for side in sides)
