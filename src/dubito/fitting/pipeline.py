"""The one way through a fit: trials, search, training, pruning, freezing and calibration."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from dubito.config import FitOptions
from dubito.data.training import TrainingSet
from dubito.fitting.checkpoints import Checkpoints, fresh_seed
from dubito.fitting.freezing import freeze
from dubito.fitting.partition import Partition, partition
from dubito.fitting.plan import Candidate, Plan
from dubito.fitting.problem import Problem
from dubito.fitting.recipes import make_plan
from dubito.fitting.runner import Runner
from dubito.fitting.searching import Finding, search_around
from dubito.fitting.training import Training
from dubito.nn.embedding import TableEmbedding
from dubito.nn.networks import Network, build_network
from dubito.progress import Progress
from dubito.runtime.model import HeldOut, Model
from dubito.runtime.record import FitRecord

_TRIALS_TIME_SHARE = 0.3
_FINISHING_SECONDS, _FINISHING_SECONDS_PER_CELL = 0.7, 1e-6  # kept back from a time limit


@dataclass(frozen=True)
class Fit:
    """A model, and the training set's rows that calibrated it."""

    model: Model
    held_out: HeldOut


def fit_model(
    data: TrainingSet, options: FitOptions, progress: Progress, *, started: float | None = None
) -> Fit:
    """Fit a model. `options.time_limit` counts from `started`, a reading of `time.monotonic`."""
    runner = _make_runner(data, options, progress, time.monotonic() if started is None else started)
    plan = make_plan(options, data)
    with _torch_settings(options.n_jobs):
        problem = Problem.of(data, may_bend_target=plan.may_bend_target)
        members = plan.candidates[0].architecture.members
        rng = np.random.default_rng(runner.seed_for("partition"))
        rows = partition(data.groups, problem.strata, members, plan.by_folds, rng)
        trainer = _Trainer(problem, rows, runner)

        chosen, useful_steps = trainer.best_of(plan)
        finding = Finding(chosen.architecture)
        if plan.search:
            search = plan.search.paced_for(useful_steps)
            finding = search_around(chosen, search, problem, trainer.usable, runner)
        training = trainer.train("training", replace(chosen, architecture=finding.architecture), 1)
        network, depth_posterior = _settle_depth(training, plan)
        frozen = freeze(network, plan.draws, runner.generator("draws"))

    progress.update("calibration", 0.0)
    model = Model.assemble(
        data,
        frozen,
        architecture=network.architecture,
        transform=problem.transform,
        held_out=rows.held_out,
        record=FitRecord(
            method=options.method,
            effort=options.effort,
            seed=runner.seed,
            rows=len(data.table),
            repeated_rows=data.repeated_rows,
            search=finding.course,
            depth_posterior=depth_posterior,
            outliers=finding.outliers,
            notes=(*data.notes, *runner.notes),
        ),
        coverage=float(options.coverage),
        false_alarm=float(options.false_alarm),
        calibrate_spread=plan.calibrate_spread,
    )
    progress.update("calibration", 1.0)
    return Fit(model, rows.held_out)


class _Trainer:
    """Trains candidates on one division of the rows."""

    def __init__(self, problem: Problem, rows: Partition, runner: Runner) -> None:
        self.problem, self.runner = problem, runner
        self.usable = (rows.trains | rows.validates).sum(axis=0) > 0
        self.table = problem.data.table.take(rows.trains.sum(axis=0) > 0)
        self.examples = problem.training_and_validation(rows.trains, rows.validates)

    def train(self, stage: str, candidate: Candidate, time_share: float) -> Training:
        architecture, schedule = candidate.architecture, candidate.schedule
        embedding = TableEmbedding(self.table, architecture.bins)

        def make_job(slowdown: float, generator: torch.Generator) -> Training:
            network = build_network(architecture, embedding, self.problem.likelihood, generator)
            candidate.start(network, self.examples[0], generator)
            slowed = replace(schedule, learning_rate=slowdown * schedule.learning_rate)
            return Training(network, self.examples, slowed, generator)

        return self.runner.run(stage, make_job, schedule.steps, time_share)

    def best_of(self, plan: Plan) -> tuple[Candidate, float]:
        """The candidate that validates best in a trial, and the steps before it overfitted."""
        if len(plan.candidates) == 1:
            return plan.candidates[0], math.inf
        trials = []
        for i, candidate in enumerate(plan.candidates):
            steps = math.ceil(plan.trial_share * candidate.schedule.steps)
            trial = replace(candidate, schedule=replace(candidate.schedule, steps=steps))
            share = _TRIALS_TIME_SHARE / (len(plan.candidates) - i * _TRIALS_TIME_SHARE)
            job = self.train(f"trial {i + 1}", trial, share)
            useful_steps = int(job.best_step) if job.best_step < steps / 2 else math.inf
            trials.append((float(job.best_nll), i, useful_steps))
        _, best, useful_steps = min(trials)
        return plan.candidates[best], useful_steps


@torch.no_grad()
def _settle_depth(training: Training, plan: Plan) -> tuple[Network, tuple[float, ...]]:
    """The trained network, pruned as planned, and its posterior before the pruning."""
    network, rows = training.best, training.training_rows
    if plan.exact_posterior:
        chunks = map(rows.take, torch.arange(len(rows)).split(4096))
        log_likelihood = [
            network.likelihood.log_prob(network(chunk.inputs)[0, :, 0], chunk.targets)
            * chunk.weights
            for chunk in chunks
        ]
        network.posterior.set_exact(torch.cat(log_likelihood, dim=1))
    posterior = tuple(network.posterior.probs.tolist()) if network.blocks else ()
    if plan.prune:
        network.prune(network.posterior.choose_depth(plan.prune))
    return network, posterior


def _make_runner(
    data: TrainingSet, options: FitOptions, progress: Progress, started: float
) -> Runner:
    runner = Runner(fresh_seed() if options.seed is None else int(options.seed), progress)
    if options.checkpoint_dir is not None:
        runner.checkpoints = Checkpoints.open(Path(options.checkpoint_dir), data, options)
        runner.seed = runner.checkpoints.seed
    if options.time_limit is not None:
        cells = data.table.numbers.size + data.table.codes.size
        finishing = _FINISHING_SECONDS + _FINISHING_SECONDS_PER_CELL * min(cells, 3_000_000)
        runner.deadline = started + options.time_limit - finishing
    return runner


@contextmanager
def _torch_settings(n_jobs: int | None) -> Iterator[None]:
    """Set PyTorch up for a fit whatever the caller had set, and put it back afterwards."""
    threads, dtype = torch.get_num_threads(), torch.get_default_dtype()
    if n_jobs is not None:
        torch.set_num_threads(n_jobs if n_jobs > 0 else max(1, (os.cpu_count() or 1) + 1 + n_jobs))
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(dtype)
