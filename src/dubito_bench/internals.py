"""All that the benchmarks need from how the product fits and freezes a network.

The other modules keep to the estimators, `dubito.runtime` and the public `dubito.nn`.
"""

import time
from concurrent.futures import Executor
from contextlib import closing, suppress
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from dubito.architecture import Architecture
from dubito.arrays import Array, Floats
from dubito.backbones.cache import FeatureCache, cache_folder
from dubito.data.encoded import EncodedImages, EncodedTable
from dubito.data.images.collection import find_images
from dubito.data.images.features import FeatureSchema
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.estimators import Classifier, Regressor
from dubito.fit import candidates
from dubito.fit.checkpoints import upgraded_name
from dubito.fit.cost import ladder
from dubito.fit.latency import HEADROOM, untrained_model
from dubito.fit.pipeline import fit_model
from dubito.fit.problem import Problem
from dubito.freezing.exporting import exported_reusing
from dubito.freezing.recording import recorded
from dubito.job import Parameters, train
from dubito.nn.conv_network import ConvNetwork, ImageEmbedding
from dubito.nn.embedding import StudentEmbedding, TableEmbedding
from dubito.nn.likelihoods import Categorical, Gaussian
from dubito.nn.network import Network
from dubito.nn.repeats import RepeatedValues
from dubito.nn.table_network import TableNetwork
from dubito.progress import Silent
from dubito.runtime.latency import STOPWATCH
from dubito.runtime.model import Model

Estimator = Classifier | Regressor
Fitted = TypeVar("Fitted", bound=Estimator)
Module = TypeVar("Module", bound=nn.Module)


def model_of(estimator: Estimator) -> Model:
    """The runtime model inside a fitted estimator."""
    return estimator._current()


def without_fallback(estimator: Fitted) -> Fitted:
    """A copy that gives the network's own answers, however far a row is from the training rows."""
    model = model_of(estimator)
    network = replace(model.network, domain=replace(model.network.domain, region=None))
    return copy(estimator)._adopt(replace(model, network=network))


def fit_with_executor(estimator: Estimator, X: Any, y: Any, executor: Executor) -> None:
    """As `estimator.fit`, with trials and ensemble members sent to the executor."""
    data, parameters = _prepare(estimator, X, y)
    model, _ = train(data, parameters, Silent(), started=time.monotonic(), executor=executor)
    estimator._adopt(model)


class Plan(NamedTuple):
    """What a fit is about to train."""

    problem: Problem
    architectures: list[Architecture]
    draws: int


class _PlannedError(Exception):
    pass


def plan(estimator: Estimator, X: Any, y: Any) -> Plan:
    """A fit, stopped before any training. It refuses and warns of settings as a whole one does."""
    data, parameters = _prepare(estimator, X, y)
    options = replace(parameters.options, max_latency_ms=1.0)
    stop = mock.patch.object(candidates, "measure_budget", side_effect=_PlannedError)
    with stop as asked, suppress(_PlannedError):
        fit_model(data, options, Silent())
    _, architectures, draws, problem, _ = asked.call_args.args
    return Plan(problem, architectures, draws)


def latency_range(estimator: Estimator, X: Any, y: Any) -> tuple[float, float, float]:
    """Milliseconds for a row: the template's, the smallest network's, and the least budget."""
    problem, architectures, draws = plan(estimator, X, y)
    top, *_, bottom = ladder(architectures[0])
    STOPWATCH.watch()  # as a fit does before it advises a budget
    template, smallest = (
        untrained_model(shape, draws, problem).latency_ms() for shape in (top, bottom)
    )
    return template, smallest, smallest / HEADROOM


def bare_graph(model: Model) -> bytes:
    """ONNX of the model's network with one draw, one depth and no features, for timing only.

    Its inputs are among `Encoded.feeds()`, and its output is [member, row, output].
    """
    return _write_bare(_untrained_network(model, model.architecture.members), model)


def member_graphs(ensemble: Model) -> list[bytes]:
    """ONNX of each trained member of an image ensemble. The output is [1, row, class] logits."""
    count, graphs = ensemble.architecture.members, []
    weights = {upgraded_name(name): value for name, value in ensemble.network.parameters.items()}
    for i in range(count):
        network = _untrained_network(ensemble, members=1)
        for name, tensor in network.state_dict().items():
            stacked = torch.tensor(weights[name])
            tensor.copy_(stacked if stacked.shape == tensor.shape else stacked.chunk(count)[i])
        graphs.append(_write_bare(network, ensemble))
    return graphs


def backbone_inputs(schema: FeatureSchema, images: Array) -> list[Array]:
    """Each image, resized and cropped for the backbone."""
    return list(find_images(images, None).framed(schema.backbone.framing))


def backbone_features(schema: FeatureSchema, images: Array) -> Floats:
    """[row, feature] as prediction computes them, but cached, so that every seed shares them."""
    framed = find_images(images, None).framed(schema.backbone.framing)
    with closing(FeatureCache(schema.backbone, cache_folder(), Silent())) as cache:
        return np.array([cache.features(pixels) for pixels in framed])


def _prepare(estimator: Estimator, X: Any, y: Any) -> tuple[TrainingSet, Parameters]:
    data = TrainingSet.prepare(X, y, target_type=estimator._target_type)
    return data, Parameters.checked(**estimator.get_params(deep=False))


class _Bare(nn.Module):
    """One draw at the last exit. What only the others need is left out of the graph."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network.frozen(1, torch.Generator().manual_seed(0)).network
        exits = self.network.body.exits
        self.network.body.exits = lambda *given: iter([*exits(*given)][-1:])  # type: ignore[method-assign]

    def forward(self, *stored: Tensor) -> tuple[Tensor]:
        return (self.network(self.network.batch_of(*stored))[:, 0, 0],)


@torch.no_grad()
def _write_bare(network: Network, model: Model) -> bytes:
    feeds = model.schema.blank().take(np.zeros(3, np.int64)).feeds()
    bare, example = _Bare(network).eval(), {k: torch.from_numpy(v) for k, v in feeds.items()}
    if network.is_convolutional:
        return exported_reusing(bare, example, {"outputs": 1}, ("bare", network.architecture))
    return recorded(bare, example, ["outputs"])


def _untrained_network(model: Model, members: int) -> Network:
    blank, generator = model.schema.blank(), torch.Generator().manual_seed(0)
    architecture = replace(model.architecture, members=members)
    likelihood = Categorical(model.task.outputs) if isinstance(model.target, Labels) else Gaussian()
    if isinstance(blank, EncodedImages):
        return ConvNetwork(architecture, ImageEmbedding(blank), likelihood, generator).eval()
    assert isinstance(blank, EncodedTable)
    # The embedding's sizes come from the training rows, so they are restored from its buffers.
    stored = model.network.parameters
    is_student = "embedding.shifts" in stored
    fixed = _restored(TableEmbedding(blank, bins=0), stored, "embedding." * (1 + is_student))
    fixed.plain_width += len(fixed.gappy)
    fixed.plain_groups += len(fixed.gappy)
    fixed.width, fixed.n_groups = len(fixed.groups), len(fixed.plain_group_of)
    repeats = None
    if architecture.repeats:
        repeats = _restored(RepeatedValues(blank), stored, "embedding.repeats.")
    embedding = StudentEmbedding(fixed, repeats) if is_student else fixed
    return TableNetwork(architecture, embedding, likelihood, generator).eval()


def _restored(module: Module, stored: dict[str, Array], prefix: str) -> Module:
    for name, _ in list(module.named_buffers()):
        setattr(module, name, torch.tensor(stored[prefix + name]))
    return module
