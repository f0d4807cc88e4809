"""Two ways to a cheaper or better `auto` that a fit does not take: static int8, and distilling."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from onnxruntime import quantization
from torch import Tensor
from torch.nn import functional

from dubito.architecture import Architecture
from dubito.config import FitOptions
from dubito.data.encoded import Encoded
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.fitting.devices import torch_settings
from dubito.fitting.finishing import finish
from dubito.fitting.pipeline import make_trainer
from dubito.fitting.problem import Problem
from dubito.fitting.recipes.methods import make_plan
from dubito.fitting.runner import Runner
from dubito.fitting.searching import find
from dubito.nn.inputs import Batch, ImageTensors, as_images, joined
from dubito.nn.jobs import Examples
from dubito.nn.networks import Network
from dubito.nn.objectives import TrainingLoss
from dubito.nn.stack import Sampling
from dubito.progress import Silent
from dubito.runtime.file import load_model
from dubito.runtime.model import Model
from dubito_bench.harness.suite import Figures, Workspace
from dubito_bench.models import fitted_image_model
from dubito_bench.public.images import FOREIGN, load_images
from dubito_bench.speed.ensembles import quality
from dubito_bench.timing import interleaved

_RANGE_IMAGES, _RANGE_BATCH = 1_000, 100
_TEMPERATURE = 2.0


def static_int8(workspace: Workspace, seed: int, dataset: str, batch: int) -> Figures:
    """`auto` with its convolutions in int8, whose ranges come from training images."""
    auto = load_model(fitted_image_model(workspace, dataset, "auto", seed).path)
    training = auto.schema.read(load_images(workspace.data, dataset, "train")[0][:_RANGE_IMAGES])[0]
    small = replace(auto, network=replace(auto.network, graph=_quantised(auto, training)))
    images = load_images(workspace.data, dataset, "test")[0][:batch]
    timings = interleaved(
        {"int8": lambda: small.assess(images), "float": lambda: auto.assess(images)}
    )
    return _beside(small, auto, workspace, dataset) | timings.figures("int8", over="float")


def distilled(workspace: Workspace, seed: int, dataset: str, effort: str) -> Figures:
    """The fit of `auto`, with the ensemble as a teacher in the final training."""
    auto = load_model(fitted_image_model(workspace, dataset, "auto", seed, effort).path)
    teacher = load_model(fitted_image_model(workspace, dataset, "ensemble", seed).path)
    data = TrainingSet.prepare(*load_images(workspace.data, dataset, "train"), target_type=Labels)
    options = FitOptions(effort=effort, seed=seed)
    with torch_settings(torch.device("cpu"), 1):
        plan = make_plan(options, data)
        problem = Problem.of(data, may_bend_target=False)
        trainer = make_trainer(plan, problem, Runner(seed, Silent()))
        finding = find(plan, trainer)
        schedule = finding.candidate.schedule
        loss = _Distillation(teacher=teacher, **vars(schedule.loss))
        candidate = replace(finding.candidate, schedule=replace(schedule, loss=loss))
        finding = replace(finding, candidate=candidate)
        student = finish("training", finding, plan, trainer, options, time_share=1.0)
    return _beside(student, auto, workspace, dataset)


@dataclass(frozen=True, kw_only=True)
class _Distillation(TrainingLoss):
    """Hinton, Vinyals and Dean (2015): half the labels, and half the teacher's softened answer."""

    teacher: Model

    def __call__(
        self,
        network: Network,
        path: Architecture,
        batch: Examples[Batch],
        n_rows: int,
        generator: torch.Generator,
    ) -> Tensor:
        assert self.strangers
        everything = joined(batch.inputs, self.strangers(batch.inputs, generator))
        seen = self.augmentation(everything, generator)
        outputs = network(seen, Sampling(generator), path)[0, :, 0]  # [depth, row, class]
        own, foreign = outputs.tensor_split([len(batch)], dim=1)

        shown = as_images(ImageTensors(seen[0][: len(batch)]))
        logits = torch.tensor(self.teacher.network.run(shown)[0].outputs)  # [member, row, class]
        taught = functional.softmax(logits / _TEMPERATURE, -1).mean(0)
        soft = _TEMPERATURE**2 * (taught * functional.log_softmax(own / _TEMPERATURE, -1)).sum(-1)
        hard = network.likelihood.log_prob(own, batch.targets)
        return (
            self.kl_weight * network.weights_kl(path) / n_rows
            - network.posterior.elbo((soft + hard) / 2, n_rows)
            - self.outlier_weight * network.likelihood.ignorance(foreign).mean()
        )


class _Batches(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, images: Encoded) -> None:
        starts = range(0, len(images), _RANGE_BATCH)
        self._feeds = (images.take(slice(i, i + _RANGE_BATCH)).feeds() for i in starts)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def _quantised(model: Model, training: Encoded) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        before.write_bytes(model.network.graph)
        quantization.quantize_static(
            before,
            after,
            _Batches(training),
            op_types_to_quantize=["Conv", "Relu", "Add", "Transpose"],
            per_channel=True,
            reduce_range=True,  # else products overflow on processors without VNNI
            activation_type=quantization.QuantType.QUInt8,
        )
        return after.read_bytes()


def _beside(changed: Model, usual: Model, workspace: Workspace, dataset: str) -> Figures:
    images, labels = load_images(workspace.data, dataset, "test")
    foreign = load_images(workspace.data, FOREIGN[dataset], "test")[0]
    return {
        f"{name}_{score}": value
        for name, model in (("changed", changed), ("usual", usual))
        for score, value in quality(model, images, labels, foreign).items()
    }
