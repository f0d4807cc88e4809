"""The one way through a fit: pose the problem, call the method, freeze and calibrate."""

import math
import pickle
import pkgutil
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from dubito.cluster import cluster
from dubito.config import METHODS, OWN_METHODS, FitOptions
from dubito.data.encoded import EncodedImages, EncodedTable
from dubito.data.images.features import EncodedFeatures
from dubito.data.training import TrainingSet
from dubito.errors import DubitoWarning
from dubito.fit.candidates import Trained
from dubito.fit.checkpoints import Checkpoints, fresh_seed
from dubito.fit.devices import choose_device, torch_settings, usable_cores
from dubito.fit.images import ImageProblem
from dubito.fit.latency import HEADROOM, measured_ms
from dubito.fit.own import OwnProblem
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.fit.settings import Settings
from dubito.fit.tables import FeatureProblem, TableProblem
from dubito.fit.targets import choose_likelihood, standard_likelihood
from dubito.freezing.network import freeze
from dubito.progress import Progress
from dubito.runtime.model import HeldOut, Model
from dubito.runtime.record import FitRecord

Method = Callable[[Problem, Run], Trained]

_PROBLEMS: dict[type, type[Problem]] = {
    EncodedTable: TableProblem,
    EncodedFeatures: FeatureProblem,
    EncodedImages: ImageProblem,
}
_METHODS = METHODS | OWN_METHODS
_SMALL_CELLS = 30_000
_START_UP_SECONDS = 4.0  # mostly importing PyTorch
_EXPORT_SECONDS = 4.0
_POSING_TIME_SHARE = 0.3  # of a time limit, for the choice of a likelihood
_PROBE_SECONDS, _WITH_BASELINE = 0.1, 1.5
_FALLBACKS = 3
_LEAST_FALLBACK = 0.2  # of the last attempt's time; with less, a good model is not given up


class Fit(NamedTuple):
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

    Independent parts run through `options.scheduler`, or else `executor`, if there is one.
    """
    started = time.monotonic() if started is None else started
    method: Method = pkgutil.resolve_name(f"dubito.methods.{_METHODS[options.method]}")
    device = choose_device(options.device, for_images=data.inputs.table is None)
    cores = usable_cores(options.n_jobs)
    with (
        torch_settings(device, _threads(options.n_jobs, data)),
        _workers(options, executor) as workers,
    ):
        run = Run(fresh_seed() if options.seed is None else int(options.seed), progress)
        run.executor, run.cores = workers, cores
        if options.checkpoint_dir is not None:
            folder = Path(options.checkpoint_dir).absolute()  # a cluster's workers run elsewhere
            run.checkpoints = Checkpoints.open(folder, data, options, run.note)
            run.seed = run.checkpoints.seed
        with run.allowing(time.monotonic() + _POSING_TIME_SHARE * (options.time_limit or math.inf)):
            problem = pose(data, options, run)
        if options.time_limit is not None:
            _set_deadline(run, problem, started, options.time_limit)
        trained = method(problem, run)
        if options.scheduler is not None and not run.has_used_executor:
            message = (
                f"This fit of method {options.method!r} had no independent parts, so it ran on "
                "this machine alone. Leave scheduler out."
            )
            warnings.warn(message, DubitoWarning, stacklevel=2)
        fit = finish(trained, run)
        return _within_budget(fit, trained, lambda: method(problem, run), run)


def pose(data: TrainingSet, options: FitOptions, run: Run) -> Problem:
    """The problem of this kind of data."""
    seed = run.seed_for("partition")
    if options.network is not None:
        return OwnProblem.of(data, options, seed)
    kind = _PROBLEMS[type(data.inputs)]
    usual = kind(data, options, Settings(options), standard_likelihood(data), seed)
    chosen = choose_likelihood(data, options, lambda: usual.rows.held_out.rows, run.checkpoints)
    return replace(usual, likelihood=chosen)


def finish(trained: Trained, run: Run) -> Fit:
    """Freeze the network, and calibrate it."""
    problem, loss = trained.problem, trained.candidate.schedule.loss
    data, options = problem.data, problem.options
    held_out = replace(problem.rows.held_out, stand_in=trained.stand_in)
    examples = problem.novelty_examples(loss, run)
    run.progress.update("calibration", 0.0)
    with torch_settings(torch.device("cpu"), None):
        frozen = freeze(trained.network.cpu(), trained.draws, run.generator("draws"), data.inputs)
        module = pickle.dumps(trained.network.frozen(trained.draws, run.generator("draws")))
    record = FitRecord(
        method=options.method,
        effort=options.effort,
        seed=run.seed,
        rows=len(data),
        repeated_rows=data.repeated_rows,
        augmentations=loss.augmentation.names,
        pretrained=problem.pretrained,
        notes=(*data.notes, *run.notes),
        **trained.record,
    )
    model = Model.assemble(
        data,
        replace(frozen, members=problem.members),  # a student has a draw for each fold
        architecture=trained.network.architecture,
        task=problem.likelihood.task(data.target),
        held_out=held_out,
        harmless=examples.harmless,
        outliers=examples.outliers,
        # After a fallback, the network may no longer be among the search's finalists.
        record=replace(record, finalists=()) if run.fallbacks and not record.teacher else record,
        coverage=float(options.coverage),
        false_alarm=options.false_alarm,
        calibrate_spread=trained.calibrate_spread,
    )
    run.progress.update("calibration", 1.0)
    return Fit(replace(model, module=module), held_out)


def _within_budget(fit: Fit, trained: Trained, call_again: Callable[[], Trained], run: Run) -> Fit:
    """Time the finished model and, while it is too slow, have the method train a cheaper one."""
    budget = run.budget
    while budget and (took := measured_ms(fit.model, run.final_stage, run)) > budget.limit_ms:
        budget, slow = (
            budget.corrected(fit.model.architecture, took),
            trained.candidate.architecture,
        )
        cheaper = budget.largest_allowed(slow, keep_members=True)
        is_late = run.deadline - time.monotonic() < _LEAST_FALLBACK * trained.seconds
        if cheaper == slow or len(run.fallbacks) == _FALLBACKS or is_late:
            message = (
                f"The model took {took:.3g} ms for one row, over "
                f"max_latency_ms={budget.limit_ms:g}. Allow {took / HEADROOM:.3g} or more."
            )
            warnings.warn(message, DubitoWarning, stacklevel=2)
            record = replace(fit.model.record, notes=(*fit.model.record.notes, message))
            return fit._replace(model=replace(fit.model, record=record))
        run.note(f"A network took {took:.3g} ms for one row, so a cheaper one was trained.")
        run.fallbacks.append(cheaper)
        trained = call_again()
        fit = finish(trained, run)
    return fit


def _set_deadline(run: Run, problem: Problem, started: float, time_limit: float) -> None:
    """Keep back what freezing and calibration will take."""
    outputs = min(len(problem.data), 10_000) * problem.likelihood.n_outputs
    finishing = problem.calibration_seconds + 8e-6 * min(outputs, 1_000_000)
    run.is_hurried = time_limit <= _START_UP_SECONDS + 4 * finishing
    if problem.network_type.is_convolutional:
        finishing += min(_EXPORT_SECONDS, time_limit / 4)
    # Those estimates leave out the linear baseline, and are for a core with nothing else to do.
    began, used = time.monotonic(), time.thread_time()
    while time.thread_time() - used < _PROBE_SECONDS:
        pass
    slowdown = _WITH_BASELINE * (time.monotonic() - began) / _PROBE_SECONDS
    run.deadline = started + time_limit - max(finishing, min(slowdown * finishing, time_limit / 3))


def _workers(
    options: FitOptions, executor: Executor | None
) -> AbstractContextManager[Executor | None]:
    return nullcontext(executor) if options.scheduler is None else cluster(options.scheduler)


def _threads(n_jobs: int | None, data: TrainingSet) -> int | None:
    """One for a small table, where more gain a fifth on a quiet machine and crawl on a busy one."""
    is_small = 0 < len(data) * data.inputs.columns < _SMALL_CELLS
    return 1 if n_jobs is None and is_small else n_jobs
