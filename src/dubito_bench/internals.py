"""All that the benchmarks need from how the product fits and freezes a network.

The other modules keep to the estimators, `dubito.runtime` and the public `dubito.nn`.
"""

import time
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dubito.arrays import Array, Floats
from dubito.backbones.cache import FeatureCache, cache_folder
from dubito.data.encoded import EncodedTable
from dubito.data.images.collection import find_images
from dubito.data.images.features import FeatureSchema
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.estimators import Classifier, Regressor
from dubito.fitting.freezing.network import bare_graph as write_bare_graph
from dubito.fitting.latency import HEADROOM
from dubito.fitting.modalities import modality_of
from dubito.fitting.plan import Plan
from dubito.fitting.problem import Problem
from dubito.fitting.recipes.methods import make_plan
from dubito.fitting.shrinking import ladder
from dubito.fitting.stopwatch import untrained_model
from dubito.job import Parameters, train
from dubito.nn.embedding import TableEmbedding
from dubito.nn.likelihoods import Categorical, Gaussian
from dubito.nn.networks import Network
from dubito.nn.table_networks import build_table_network
from dubito.progress import Silent
from dubito.runtime.model import Model

Estimator = Classifier | Regressor


def model_of(estimator: Estimator) -> Model:
    """The runtime model inside a fitted estimator."""
    return estimator._current()


def fit_with_executor(estimator: Estimator, X: Any, y: Any, executor: Executor) -> None:
    """As `estimator.fit`, with trials and ensemble members sent to the executor."""
    data, parameters = _prepare(estimator, X, y)
    model, _ = train(data, parameters, Silent(), started=time.monotonic(), executor=executor)
    estimator._adopt(model)


def plan(estimator: Estimator, X: Any, y: Any) -> Plan:
    """What a fit would train. It refuses and warns of settings as the fit does."""
    data, parameters = _prepare(estimator, X, y)
    return make_plan(parameters.options, data)


def latency_range(estimator: Estimator, X: Any, y: Any) -> tuple[float, float, float]:
    """Milliseconds for a row: the template's, the smallest network's, and the least budget."""
    problem = Problem.of(_prepare(estimator, X, y)[0], may_bend_target=False)
    planned = plan(estimator, X, y)
    top, *_, bottom = ladder(planned.candidates[0].architecture)
    template, smallest = (
        untrained_model(shape, planned.draws, problem).latency_ms() for shape in (top, bottom)
    )
    return template, smallest, smallest / HEADROOM


def bare_graph(model: Model) -> bytes:
    """ONNX of the model's network with one draw, one depth and no features, for timing only.

    Its inputs are among `Encoded.feeds()`, and its output is [member, row, output].
    """
    network = _untrained_network(model, model.architecture.members)
    return write_bare_graph(network, torch.Generator().manual_seed(0))


def member_graphs(ensemble: Model) -> list[bytes]:
    """ONNX of each trained member of an image ensemble. The output is [1, row, class] logits."""
    count, graphs = ensemble.architecture.members, []
    for i in range(count):
        network = _untrained_network(ensemble, members=1)
        for name, tensor in network.state_dict().items():
            stacked = torch.tensor(ensemble.network.parameters[name])
            tensor.copy_(stacked if stacked.shape == tensor.shape else stacked.chunk(count)[i])
        graphs.append(write_bare_graph(network, torch.Generator()))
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


def _untrained_network(model: Model, members: int) -> Network:
    blank, generator = model.schema.blank(), torch.Generator().manual_seed(0)
    architecture = replace(model.architecture, members=members)
    likelihood = Categorical(model.task.outputs) if isinstance(model.target, Labels) else Gaussian()
    if not isinstance(blank, EncodedTable):
        return modality_of(blank).network(architecture, likelihood, generator).eval()
    # The embedding's sizes come from the training rows, so they are restored from its buffers.
    embedding = TableEmbedding(blank, bins=0)
    for name, _ in list(embedding.named_buffers()):
        setattr(embedding, name, torch.tensor(model.network.parameters[f"embedding.{name}"]))
    embedding.plain_width += len(embedding.gappy)
    embedding.plain_groups += len(embedding.gappy)
    embedding.width, embedding.n_groups = len(embedding.groups), len(embedding.plain_group_of)
    return build_table_network(architecture, embedding, likelihood, generator).eval()
