"""The one way through a fit: pose the problem, call the method, freeze and calibrate.

Under `max_latency_ms`, untrained models are timed before the method, and the fitted one after it.
"""

import copy
import math
import pickle
import pkgutil
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from dubito.architecture import Architecture
from dubito.config import METHODS, FitOptions
from dubito.data.encoded import EncodedImages
from dubito.data.features import EncodedFeatures
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.errors import DubitoWarning, warn
from dubito.fit import recipe as recipes
from dubito.fit.budget import HEADROOM, Budget, ladder
from dubito.fit.checkpoints import Checkpoints, fresh_seed
from dubito.fit.extraction import deadline_after_loading
from dubito.fit.images import ImageProblem
from dubito.fit.likelihood import choose_likelihood, standard_likelihood
from dubito.fit.own import OwnProblem
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.tables import FeatureProblem, TableProblem
from dubito.fit.trials import SEARCH_TIME, Trained
from dubito.fit.workers import choose_device, cluster, on_every_core, torch_settings, usable_cores
from dubito.nn.freezing import freeze
from dubito.progress import Progress
from dubito.runtime.calibrating import assemble
from dubito.runtime.labelled import HeldOut
from dubito.runtime.latency import STOPWATCH
from dubito.runtime.model import Model
from dubito.runtime.record import FitRecord

Method = Callable[[Problem, Run], Trained]

_SMALL_CELLS = 30_000  # a smaller table gains little from threads, and crawls on a busy machine
_STEPS_TO_SHARE = 1_000  # with fewer, other processes would hardly have started by the end
_HURRIED_SECONDS = 20  # under such a time limit, what cannot be cut short is left out
_EXPORT_SECONDS = 4.0
_PROBE_SECONDS = 0.1
_REFITS = 3
_MODELS_TIMED, _TIMING_ROUNDS, _MOCK_ROWS = 4, 7, 300


class Fit(NamedTuple):
    """A model, and the training set's rows that calibrated it."""

    model: Model
    held_out: HeldOut


def fit_model(
    data: TrainingSet, options: FitOptions, progress: Progress, *, started: float | None = None
) -> Fit:
    """Fit a model. `options.time_limit` counts from `started`, a reading of `time.monotonic`."""
    started = time.monotonic() if started is None else started
    deadline = started + (options.time_limit or math.inf)
    if data.schema.backbone:
        deadline = deadline_after_loading(deadline, options)
    method: Method = pkgutil.resolve_name(f"dubito.methods.{METHODS[options.method]}")
    device = choose_device(options.device, for_images=data.inputs.table is None)
    cores = usable_cores(options.n_jobs)
    is_small = 0 < len(data) * data.inputs.columns < _SMALL_CELLS
    with (
        torch_settings(device, options.n_jobs or (1 if is_small else None)),
        nullcontext() if options.scheduler is None else cluster(options.scheduler) as executor,
    ):
        seed = fresh_seed() if options.seed is None else int(options.seed)
        run = Run(seed, progress, deadline=deadline, executor=executor)
        if options.checkpoint_dir is not None:
            folder = Path(options.checkpoint_dir).absolute()  # a cluster's workers run elsewhere
            checkpoints = Checkpoints.open(folder, data, options, run.note)
            run = replace(run, seed=checkpoints.seed, checkpoints=checkpoints)
        problem = pose(data, options, run.part("likelihood", SEARCH_TIME))
        problem.check_size(problem.template)
        _announce(problem, run)
        run = replace(run, deadline=deadline - _finishing_seconds(problem))
        if options.max_latency_ms is not None:
            run = replace(run, budget=_measured_budget(options.max_latency_ms, problem, run))

        if device.type != "cpu" or problem.recipe.steps < _STEPS_TO_SHARE or _is_hurried(options):
            cores = 1

        def on_cores(training: Callable[[Run], Trained], run: Run) -> Trained:
            # The many small parts of `auto` on a table gain from processes, and not from threads.
            is_shared = problem.recipe.distils and not problem.has_costly_rows
            with on_every_core(run, cores) if is_shared else nullcontext(run) as shared:
                return training(shared)

        return _within_limit(on_cores(partial(method, problem), run), run, on_cores)


def warm_up() -> None:
    """Load all that a first fit would, which takes seconds."""
    torch.optim.Adam([torch.zeros(1)])  # the first optimiser imports a good deal more


def pose(data: TrainingSet, options: FitOptions, run: Run) -> Problem:
    """The problem of this kind of data."""
    seed, inputs = run.seed_for("partition"), data.inputs
    problem: Problem
    if options.network is not None:
        problem = OwnProblem.of(data, options, seed)
    else:
        kind: type[Problem]
        has_classes = isinstance(data.target, Labels)
        if isinstance(inputs, EncodedImages):
            kind = ImageProblem
            recipe = recipes.for_images(options, len(data), inputs.shape, has_classes=has_classes)
        else:
            kind, groups = TableProblem, len(np.unique(data.groups))
            if isinstance(inputs, EncodedFeatures):  # the backbone has had its use of `precision`
                kind = FeatureProblem
                options = replace(options, config=replace(options.config, precision=None))
            recipe = recipes.for_table(options, len(data), groups, has_classes=has_classes)
        usual = kind(data, options, recipe, standard_likelihood(data), seed)
        likelihood = choose_likelihood(data, options, lambda: usual.rows.held_out.rows, run)
        problem = replace(usual, likelihood=likelihood)
    if _is_hurried(options):
        problem = replace(problem, recipe=replace(problem.recipe, experts=(), other_rates=()))
    return problem


def _is_hurried(options: FitOptions) -> bool:
    return (options.time_limit or math.inf) < _HURRIED_SECONDS


def _announce(problem: Problem, run: Run) -> None:
    recipe, method = problem.recipe, problem.options.method
    if isinstance(problem.data.inputs, EncodedImages):
        run.progress.note(f"Augmentation: {', '.join(problem.augmentation.names) or 'none'}.")
    has_parts = recipe.distils or recipe.controller or recipe.other_rates
    trains_members_apart = problem.has_costly_rows and recipe.members > 1
    if run.executor is not None and not (has_parts or trains_members_apart):
        warn(
            f"This fit of method {method!r} has no independent parts, so it runs on this machine "
            "alone. Leave scheduler out."
        )


def _finishing_seconds(problem: Problem) -> float:
    """What a time limit must leave for freezing, calibration and the linear baseline."""
    if (limit := problem.options.time_limit) is None:
        return 0.0
    outputs = min(len(problem.data), 10_000) * problem.likelihood.n_outputs
    seconds = problem.calibration_seconds + 8e-6 * min(outputs, 1_000_000)
    if problem.options.network is not None:
        seconds += min(_EXPORT_SECONDS, limit / 4)
    # Those estimates are for a core with nothing else to do.
    began, used = time.monotonic(), time.thread_time()
    while time.thread_time() - used < _PROBE_SECONDS:
        pass
    slowdown = (time.monotonic() - began) / _PROBE_SECONDS
    return max(seconds, min(1.5 * slowdown * seconds, limit / 3))


def finish(trained: Trained, run: Run) -> Fit:
    """Freeze the network, and calibrate it."""
    # A copy, since it shares parts with the problem, which a refit needs on the fit's device.
    problem, network = trained.problem, copy.deepcopy(trained.network).cpu()
    data, options, recipe = problem.data, problem.options, problem.recipe
    held_out = replace(problem.rows.held_out, stand_in=trained.stand_in)
    examples = problem.novelty_examples(trained.candidate, run)
    run.progress.update("calibration", 0.0)
    with torch_settings(torch.device("cpu"), None):
        frozen = freeze(network, recipe.draws, run.generator("draws"), data.inputs)
        module = pickle.dumps(network.frozen(recipe.draws, run.generator("draws")))
    record = FitRecord(
        method=options.method,
        effort=options.effort,
        seed=run.seed,
        rows=len(data),
        repeated_rows=data.repeated_rows,
        augmentations=problem.augmentation.names,
        pretrained=problem.pretrained,
        notes=(*data.notes, *run.notes),
        **trained.record,
    )
    model = assemble(
        data,
        # A student has a draw for each fold, unless it has no tail.
        replace(frozen, members=min(problem.members, len(frozen.component_weights))),
        architecture=network.architecture,
        task=problem.likelihood.task(data.target),
        held_out=held_out,
        harmless=examples.harmless,
        outliers=examples.outliers,
        record=record,
        coverage=float(options.coverage),
        false_alarm=options.false_alarm,
        calibrate_spread=not (recipe.is_published and options.method == "nas"),
    )
    run.progress.update("calibration", 1.0)
    return Fit(replace(model, module=module), held_out)


def _within_limit(trained: Trained, run: Run, on_cores: Callable[..., Trained]) -> Fit:
    """The finished fit. While its model proves too slow, a cheaper network is trained."""
    fit, limit = finish(trained, run), run.budget.limit_ms
    for attempt in range(1, _REFITS + 2) if run.budget.costs else ():
        (took,) = run.remembered(f"timing after {run.name}", lambda: _timings([fit.model]))  # noqa: B023
        if took <= limit:
            break
        budget = run.budget.corrected(fit.model.architecture, took)
        run = replace(run, name=f"training of fallback {attempt}", budget=budget)
        is_least = budget.largest_allowed(shape := trained.candidate.architecture) == shape
        # A refit with under a fifth of the first one's time would give a far worse model.
        is_late = run.deadline - time.monotonic() < trained.seconds / 5
        if not trained.refit or is_least or is_late or attempt > _REFITS:
            message = (
                f"The model took {took:.3g} ms for one row, over max_latency_ms={limit:g}. "
                f"Allow {took / HEADROOM:.3g} or more."
            )
            warn(message)
            record = replace(fit.model.record, notes=(*fit.model.record.notes, message))
            return fit._replace(model=replace(fit.model, record=record))
        run.note(f"A network took {took:.3g} ms for one row, so a cheaper one was trained.")
        # It is no longer the one that any search chose.
        trained = on_cores(trained.refit, run).recording(finalists=())
        fit = finish(trained, run)
    return fit


def _measured_budget(limit_ms: float, problem: Problem, run: Run) -> Budget:
    """Time untrained models down the ladder, and refuse a limit that none could meet."""
    rungs = list(ladder(max(problem.servable, key=problem.cost)))
    spread = np.linspace(0, len(rungs) - 1, _MODELS_TIMED).round().astype(int)
    probes = sorted({rungs[i] for i in spread}, key=problem.cost)

    def measure() -> list[float]:
        models = [untrained_model(probe, problem) for probe in probes]
        STOPWATCH.watch(run.deadline)
        least = min(measured := _timings(models))
        message = (
            f"max_latency_ms is {limit_ms:g}, but on this machine the smallest model of this "
            f"method takes {least:.3g} ms for one row. Allow {least / HEADROOM:.3g} or more."
        )
        STOPWATCH.check(least, limit_ms, message)
        return measured

    costs = [problem.cost(probe) for probe in probes]
    return Budget(limit_ms, problem.cost, costs, run.remembered("cost model", measure))


def untrained_model(architecture: Architecture, problem: Problem) -> Model:
    """A whole model that takes as long as a trained one. It is thrown away after its timing."""
    data = problem.data
    rows = np.arange(0, len(data), 1 + len(data) // _MOCK_ROWS)
    names = ("targets", "weights", "groups", "owners", "kept")
    by_row = {name: getattr(data, name)[rows] for name in names}
    few = replace(data, inputs=data.inputs.take(rows), **by_row)
    generator = torch.Generator(torch.get_default_device()).manual_seed(0)
    network = problem.network(architecture, generator)
    with torch_settings(torch.device("cpu"), None):
        network, generator = copy.deepcopy(network).cpu(), torch.Generator().manual_seed(0)
        frozen = freeze(network, problem.recipe.draws, generator, data.inputs)
    with warnings.catch_warnings(action="ignore", category=DubitoWarning):
        return assemble(
            few,
            frozen,
            architecture=architecture,
            task=problem.likelihood.task(data.target),
            held_out=HeldOut(np.arange(0, len(rows), 2), None),
            record=FitRecord(method="", effort="", seed=0, rows=len(rows), repeated_rows=0),
            coverage=0.5,
            false_alarm=0.0,
            calibrate_spread=False,
        )


def _timings(models: list[Model]) -> list[float]:
    """Milliseconds for one row: the upper quartile of some rounds, to be on the safe side.

    Taking turns spreads any disturbance over them all. Slow models vary less, and get fewer rounds.
    """
    began, rounds = time.thread_time(), list[list[float]]()
    while not rounds or (len(rounds) < _TIMING_ROUNDS and time.thread_time() - began < 2):
        rounds.append([model.latency_ms() for model in models])
    return list(np.quantile(rounds, 0.75, axis=0))
