"""From a candidate to a whole model: training, pruning, freezing and calibration."""

import numpy as np
import torch

from dubito.arrays import Array
from dubito.config import FitOptions
from dubito.data.encoded import EncodedImages
from dubito.fitting.devices import torch_settings
from dubito.fitting.freezing.network import freeze
from dubito.fitting.plan import Plan
from dubito.fitting.searching import Finding
from dubito.fitting.trainer import Trainer
from dubito.nn.inputs import ImageTensors, Source, as_images
from dubito.nn.jobs import Examples
from dubito.nn.networks import Network
from dubito.nn.objectives import TrainingLoss
from dubito.runtime.model import Model
from dubito.runtime.record import FitRecord

_BATCH = 240


def finish(
    stage: str,
    finding: Finding,
    plan: Plan,
    trainer: Trainer,
    options: FitOptions,
    time_share: float,
) -> Model:
    """Train what was found, under the name `stage`, and make a model of it."""
    candidate, problem, runner = finding.candidate, trainer.problem, trainer.runner
    data, augmentation = problem.data, candidate.schedule.loss.augmentation
    # A table's members are faster in one batched network; convolutions gain nothing by it.
    if candidate.architecture.members > 1 and isinstance(data.inputs, EncodedImages):
        network = trainer.train_apart(stage, candidate, time_share)
    else:
        network = trainer.train(stage, candidate, time_share).best
    depth_posterior = _settle_depth(network, trainer.examples[0], plan)
    harmless = trainer.inputs.harmless(augmentation, runner.generator("harmless"))
    outliers = None
    if harmless is not None and candidate.schedule.loss.strangers:
        generator = runner.generator("strangers")
        outliers = _outliers(trainer.examples[0], candidate.schedule.loss, len(harmless), generator)
    with torch_settings(torch.device("cpu"), None):
        frozen = freeze(network.cpu(), plan.draws, runner.generator("draws"))

    runner.progress.update("calibration", 0.0)
    model = Model.assemble(
        data,
        frozen,
        architecture=network.architecture,
        transform=problem.transform,
        held_out=trainer.rows.held_out,
        harmless=harmless,
        outliers=outliers,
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
    runner.progress.update("calibration", 1.0)
    return model


def _outliers(
    rows: Examples[Source], loss: TrainingLoss, ordinary: int, generator: torch.Generator
) -> EncodedImages:
    """As training saw them, and about two for every three `ordinary` images."""
    assert loss.strangers
    made: list[Array] = []
    while 3 * sum(map(len, made)) < 2 * ordinary:
        batch = rows.inputs.take(torch.randint(len(rows), (_BATCH,), generator=generator))
        changed = loss.augmentation(loss.strangers(batch, generator), generator)
        made.append(as_images(ImageTensors(changed[0])).load())
    return EncodedImages(np.concatenate(made))


@torch.no_grad()
def _settle_depth(network: Network, rows: Examples[Source], plan: Plan) -> tuple[float, ...]:
    """Prune the network as planned, and give its posterior before the pruning."""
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
    return posterior
