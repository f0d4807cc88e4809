"""The two papers joined: Wang's search shapes a network that has Antorán's exits.

The search chooses the widths, the activations and the Bayesian tail. The posterior over depth then
chooses the depth.
"""

from dataclasses import replace
from functools import singledispatch
from itertools import accumulate
from typing import NamedTuple

from dubito.architecture import Architecture
from dubito.config import PruningRule
from dubito.fit.candidates import DRAWS, Candidate, Trained, best_of_trials, train_final
from dubito.fit.images import ImageProblem
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.space import SearchSpace
from dubito.fit.tables import TableProblem
from dubito.fit.templates import joint_template
from dubito.methods import dun, nas, starts
from dubito.methods.auto import population
from dubito.methods.nas.bilevel import SearchSettings
from dubito.nn.inputs import Batch
from dubito.nn.objectives import TrainingLoss
from dubito.nn.outliers import OutlierMaker

_TRIAL_SHARE = 0.2  # of a candidate's steps
_LEAST_COST, _MOST_COST = 0.85, 1.1  # on images, in multiples of the template's
_LARGE_MAP = 24  # pixels a side; on smaller maps a wide kernel is mostly cost
_OWN_SETTINGS = ("controller", "controller_rate", "warm_up", "exploration_noise", "alpha", "gamma")


class Design(NamedTuple):
    """Where `auto` starts from on one kind of data."""

    candidates: list[Candidate]
    space: SearchSpace
    draws: int
    beta: float = 1.0
    outlier_weight: float = 0.0  # above 0, the weights also train against outliers


def is_needed(problem: Problem, run: Run) -> bool:
    """Whether this search is asked for, or a teacher and a student cannot be had."""
    settings = problem.settings
    is_asked = settings.as_published or any(map(settings.is_given, _OWN_SETTINGS))
    # A table's student keeps its teacher's disagreement between folds, in a Bayesian tail.
    config, is_table = problem.options.config, isinstance(problem, TableProblem)
    has_no_room = is_table and (config.members == 1 or config.bayesian_layers == 0)
    has_no_time = run.is_hurried or not starts.fit_in_time(problem)
    return is_asked or has_no_room or has_no_time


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
    record = nas.search_record(problem, run, search, nas.among_rivals(run, search, found))

    # 3. Each fold trains the network found, with outlier exposure where that helps.
    loss = exposed(origin.schedule.loss, outliers, outlier_weight)
    final = replace(
        origin,
        architecture=replace(found, members=problem.members),
        schedule=replace(origin.schedule, loss=loss),
    )
    trained = replace(train_final(problem, run, final, draws), record=record)

    # 4. The blocks past the posterior's mode are dropped.
    return dun.pruned(trained, rule)


def exposed(loss: TrainingLoss, outliers: Batch, weight: float) -> TrainingLoss:
    """With outlier exposure, if it has any weight."""
    # Decoded images are blurred, and need blurred images with true labels beside them.
    decoded = outliers[0] if "blur" in loss.augmentation.names else None
    return replace(loss, outliers=OutlierMaker(decoded), outlier_weight=weight) if weight else loss


@singledispatch
def design(problem: Problem) -> Design:
    raise NotImplementedError(type(problem))


@design.register
def _for_a_table(problem: TableProblem) -> Design:
    get = problem.settings.get
    folds = 5 if problem.is_large else 4 if problem.options.effort == "quick" else 8
    template = population.template(problem, folds)
    space = SearchSpace(
        template,
        get("widths", (0.5, 1.0, 1.5)),
        get("activations", ("silu", "relu", "elu")),
        population.tails(problem),
    )
    candidates = population.settings_around(problem, template)
    return Design(candidates, space, population.draws_of_each(problem, template))


@design.register
def _for_images(problem: ImageProblem) -> Design:
    settings, name = problem.settings, problem.template_name(searched=True)
    is_tiny, draws = name == "lenet", settings.get("draws", DRAWS)
    template = joint_template(name, problem.side, settings.get("max_depth", 1 if is_tiny else 2))
    template = replace(template, noise=problem.noise())
    # ONNX Runtime cannot fuse SiLU into a convolution, which slows a tiny network by a seventh.
    activations = ("relu", "leaky_relu" if is_tiny else "silu")
    tails = population.tails(problem)
    space = SearchSpace(template, (0.75, 1.0, 1.5), activations, tails, kernels=(3, 5))
    space = problem.bounded(space, _MOST_COST, draws)
    if not (settings.is_given("widths") or settings.as_published):
        space = replace(space, least_cost=_LEAST_COST)
    if not settings.is_given("kernels"):
        space = replace(space, kernel_layers=_layers_on_large_maps(template, problem.side))
    # More exposure makes a tiny network give up on hard images of its own.
    outlier_weight = settings.get("outlier_weight", 0.02 if is_tiny else 0.2)
    candidate = Candidate(template, population.schedule(problem, template))
    return Design([candidate], space, draws, beta=2.0, outlier_weight=outlier_weight)


def _layers_on_large_maps(template: Architecture, side: int) -> int:
    strides = (layer.stride for layer in template.hidden if layer.kernel)
    sides = accumulate(strides, lambda side, stride: -(-side // stride), initial=side)
    return sum(side >= _LARGE_MAP for side in sides)
