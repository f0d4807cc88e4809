"""The one way through a fit: trials, search, training, pruning, freezing and calibration."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dubito.config import FitOptions
from dubito.data.encoded import EncodedImages
from dubito.data.training import TrainingSet
from dubito.fitting.checkpoints import Checkpoints, fresh_seed
from dubito.fitting.devices import choose_device, choose_threads, torch_settings
from dubito.fitting.forecast import forecast_hours
from dubito.fitting.freezing.network import freeze
from dubito.fitting.partition import partition
from dubito.fitting.plan import Plan
from dubito.fitting.problem import Problem
from dubito.fitting.recipes.methods import make_plan
from dubito.fitting.runner import Runner
from dubito.fitting.time_limit import finishing_seconds, trimmed
from dubito.fitting.trainer import Trainer
from dubito.fitting.training import Training
from dubito.nn.augmentation import Augmentation
from dubito.nn.networks import Network
from dubito.progress import Progress
from dubito.runtime.model import HeldOut, Model
from dubito.runtime.record import FitRecord


@dataclass(frozen=True)
class Fit:
    """A model, and the training set's rows that calibrated it."""

    model: Model
    held_out: HeldOut


def fit_model(
    data: TrainingSet, options: FitOptions, progress: Progress, *, started: float | None = None
) -> Fit:
    """Fit a model. `options.time_limit` counts from `started`, a reading of `time.monotonic`."""
    started = time.monotonic() if started is None else started
    threads = choose_threads(options.n_jobs, data.inputs)
    images = data.inputs if isinstance(data.inputs, EncodedImages) else None
    with torch_settings(choose_device(options.device, for_images=images is not None), threads):
        plan = make_plan(options, data)
        runner = _make_runner(data, options, progress, started)
        if options.time_limit is not None:
            plan = trimmed(plan, data, options.time_limit, runner)
        augmentation = plan.candidates[0].schedule.loss.augmentation
        if images is not None:
            _announce(plan, images, augmentation, options, progress)
        problem = Problem.of(data, may_bend_target=plan.may_bend_target)
        rows = partition(
            data.groups,
            problem.strata,
            plan.candidates[0].architecture.members,
            plan.by_folds,
            np.random.default_rng(runner.seed_for("partition")),
            costly_rows=images is not None,
        )
        trainer = Trainer(problem, rows, runner)
        finding = trainer.find(plan)
        training = trainer.train("training", finding.candidate, time_share=1)
        network, depth_posterior = _settle_depth(training, plan)
        harmless = trainer.inputs.harmless(augmentation, runner.generator("harmless"))
    with torch_settings(torch.device("cpu"), threads):
        frozen = freeze(network.cpu(), plan.draws, runner.generator("draws"))

    progress.update("calibration", 0.0)
    model = Model.assemble(
        data,
        frozen,
        architecture=network.architecture,
        transform=problem.transform,
        held_out=rows.held_out,
        harmless=harmless,
        record=FitRecord(
            method=options.method,
            effort=options.effort,
            seed=runner.seed,
            rows=len(data),
            repeated_rows=data.repeated_rows,
            depth_posterior=depth_posterior,
            augmentations=augmentation.names,
            notes=(*data.notes, *runner.notes),
            **finding.record,
        ),
        coverage=float(options.coverage),
        false_alarm=float(options.false_alarm),
        calibrate_spread=plan.calibrate_spread,
    )
    progress.update("calibration", 1.0)
    return Fit(model, rows.held_out)


def _announce(
    plan: Plan,
    images: EncodedImages,
    augmentation: Augmentation,
    options: FitOptions,
    progress: Progress,
) -> None:
    progress.note(f"Augmentation: {', '.join(augmentation.names) or 'none'}.")
    if options.effort == "paper" and options.time_limit is None:
        hours = forecast_hours(plan, images.shape)
        progress.note(f"The published schedule will take roughly {hours:,.1f} hours here.")


@torch.no_grad()
def _settle_depth(training: Training, plan: Plan) -> tuple[Network, tuple[float, ...]]:
    """The trained network, pruned as planned, and its posterior before the pruning."""
    network, rows = training.best, training.training_rows
    if plan.exact_posterior:
        chunks = map(rows.take, torch.arange(len(rows)).split(512))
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
        runner.deadline = started + options.time_limit - finishing_seconds(data)
    return runner
