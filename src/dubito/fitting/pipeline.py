"""The one way through a fit: plan, divide the rows, find a network, and finish it."""

import time
import warnings
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dubito.config import FitOptions
from dubito.data.encoded import EncodedImages
from dubito.data.training import TrainingSet
from dubito.errors import DubitoWarning
from dubito.fitting.checkpoints import Checkpoints, fresh_seed
from dubito.fitting.devices import choose_device, choose_threads, torch_settings
from dubito.fitting.finishing import finish
from dubito.fitting.forecast import forecast_hours
from dubito.fitting.latency import LatencyBudget
from dubito.fitting.partition import partition
from dubito.fitting.plan import Plan
from dubito.fitting.problem import Problem
from dubito.fitting.recipes.methods import make_plan
from dubito.fitting.runner import Runner
from dubito.fitting.searching import Finding, find
from dubito.fitting.stopwatch import measure_budget, measured_ms
from dubito.fitting.time_limit import finishing_seconds, trimmed
from dubito.fitting.trainer import Trainer
from dubito.progress import Progress
from dubito.runtime.model import HeldOut, Model

_FALLBACKS = 3
_LEAST_FALLBACK = 0.2  # of the last attempt's time; with less, a good model is not given up
_TIME_BEFORE_FALLBACK = 0.7  # of what a time limit leaves


@dataclass(frozen=True)
class Fit:
    """A model, and the training set's rows that calibrated it."""

    model: Model
    held_out: HeldOut


def fit_model(
    data: TrainingSet,
    options: FitOptions,
    progress: Progress,
    *,
    started: float | None = None,
    executor: Executor | None = None,
) -> Fit:
    """Fit a model. `options.time_limit` counts from `started`, a reading of `time.monotonic`.

    Trials, and the members of an ensemble on images, run through `executor` if there is one.
    """
    started = time.monotonic() if started is None else started
    threads = choose_threads(options.n_jobs, data.inputs)
    images = data.inputs if isinstance(data.inputs, EncodedImages) else None
    with torch_settings(choose_device(options.device, for_images=images is not None), threads):
        plan = make_plan(options, data)
        runner = _make_runner(data, options, progress, started)
        if options.time_limit is not None:
            plan = trimmed(plan, data, options.time_limit, runner)
        problem = Problem.of(data, may_bend_target=plan.may_bend_target)
        budget = None
        if options.max_latency_ms is not None:
            budget = measure_budget(options.max_latency_ms, plan, problem, runner)
            whole, plan = plan, budget.restrained(plan)
            if plan.candidates != whole.candidates:
                runner.note("The network was made smaller to keep within max_latency_ms.")
        if images is not None:
            _announce(plan, images, options, progress)
        trainer = make_trainer(plan, problem, runner, executor)
        finding = find(plan, trainer, budget)
        if budget is None:
            model = finish("training", finding, plan, trainer, options, time_share=1.0)
        else:
            model = _finish_within(budget, finding, plan, trainer, options)
    return Fit(model, trainer.rows.held_out)


def make_trainer(
    plan: Plan, problem: Problem, runner: Runner, executor: Executor | None = None
) -> Trainer:
    """A trainer on the division of the rows that the plan and the seed call for."""
    rows = partition(
        problem.data.groups,
        problem.strata,
        plan.candidates[0].architecture.members,
        plan.by_folds,
        np.random.default_rng(runner.seed_for("partition")),
        costly_rows=isinstance(problem.data.inputs, EncodedImages),
    )
    return Trainer(problem, rows, runner, executor)


def _finish_within(
    budget: LatencyBudget, finding: Finding, plan: Plan, trainer: Trainer, options: FitOptions
) -> Model:
    """Time the finished model and, while it is too slow, train a cheaper one."""
    runner = trainer.runner
    for attempt in range(_FALLBACKS + 1):
        began = time.monotonic()
        stage = f"training of fallback {attempt}" if attempt else "training"
        model = finish(stage, finding, plan, trainer, options, _TIME_BEFORE_FALLBACK)
        took = measured_ms(model, stage, runner)
        if took <= budget.limit_ms:
            return model
        slow = finding.candidate.architecture
        budget = budget.corrected(model.architecture, took)
        cheaper = budget.largest_allowed(slow, keep_members=True)
        is_late = runner.deadline - time.monotonic() < _LEAST_FALLBACK * (time.monotonic() - began)
        if cheaper == slow or attempt == _FALLBACKS or is_late:
            break
        runner.note(f"A network took {took:.3g} ms for one row, so a cheaper one was trained.")
        record = finding.record | {"finalists": ()}  # the chosen one is no longer among them
        finding = Finding(replace(finding.candidate, architecture=cheaper), record)
    message = (
        f"The model took {took:.3g} ms for one row, over max_latency_ms={budget.limit_ms:g}. "
        "If the machine was busy, fit again; else allow more time."
    )
    warnings.warn(message, DubitoWarning, stacklevel=2)
    return replace(model, record=replace(model.record, notes=(*model.record.notes, message)))


def _announce(plan: Plan, images: EncodedImages, options: FitOptions, progress: Progress) -> None:
    augmentations = plan.candidates[0].schedule.loss.augmentation.names
    progress.note(f"Augmentation: {', '.join(augmentations) or 'none'}.")
    if options.effort == "paper" and options.time_limit is None:
        hours = forecast_hours(plan, images.shape)
        progress.note(f"The published schedule will take roughly {hours:,.1f} hours here.")


def _make_runner(
    data: TrainingSet, options: FitOptions, progress: Progress, started: float
) -> Runner:
    runner = Runner(fresh_seed() if options.seed is None else int(options.seed), progress)
    if options.checkpoint_dir is not None:
        runner.checkpoints = Checkpoints.open(Path(options.checkpoint_dir), data, options)
        runner.seed = runner.checkpoints.seed
    if options.time_limit is not None:
        runner.deadline = started + options.time_limit - finishing_seconds(data)
    return runner
