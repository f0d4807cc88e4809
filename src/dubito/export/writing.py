"""The graph of `assess`: the model's own code, run on traced arrays."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from dubito.arrays import looked_up
from dubito.data.encoded import EncodedImages, EncodedTable, EncodedTensors
from dubito.data.images.features import FeatureSchema
from dubito.data.images.statistics import pixel_statistics
from dubito.data.schema import TableSchema
from dubito.data.targets import Labels
from dubito.data.tensors import TensorSchema
from dubito.export.inputs import encoded_table, input_names
from dubito.predictive.policy import Policy
from dubito.runtime.assessing import Scored, decided
from dubito.runtime.model import Model
from dubito.runtime.network import finite
from dubito.runtime.passes import Pass
from dubito.tracing.graph import Graph
from dubito.tracing.traced import ROWS, Traced, declared, tensor_type

IMAGES = "images"


@dataclass(frozen=True)
class Exported:
    """An ONNX model, and the input that takes each of a table's columns."""

    content: bytes
    inputs: dict[str, str]


def write_graph(model: Model, policy: Policy, outputs: list[str]) -> Exported:
    """The graph whose `outputs` are the columns of `assess`, and any `probabilities`."""
    graph, schema, names = Graph(), model.schema, dict[str, str]()
    inputs: Any
    if isinstance(schema, TableSchema):
        names = input_names(schema, outputs)
        inputs = encoded_table(graph, schema, names)
        rows = graph.op("Shape", next(iter(names.values())), end=1)
    else:
        kind = EncodedTensors if isinstance(schema, TensorSchema) else EncodedImages
        inputs = kind(declared(graph, kind.feed, getattr(schema, "dtype", np.uint8), *schema.shape))
        rows = graph.op("Shape", kind.feed, end=1)
    if isinstance(schema, FeatureSchema):
        frames = _padded(inputs.pixels, inputs.row_block)
        name = graph.include(schema.backbone.graph, {IMAGES: frames.name})["features"]
        features = Traced.of(graph, name, np.float32, [ROWS, len(schema.centre)])
        statistics = _padded(pixel_statistics(frames), EncodedTable.row_block)
        inputs = schema.encode(features, statistics)
    answers = _answers(model, _through_network(graph, model, inputs), policy)
    for name in outputs:
        value = answers[name]
        unpadded = graph.op("Slice", value.name, [0], rows, [0])
        graph.output(name, unpadded, ["row", *value.shape[1:]], tensor_type(value.dtype))
    return Exported(graph.serialise(_metadata(model, policy, names)), names)


def _through_network(graph: Graph, model: Model, inputs: Any) -> Pass:
    network, block = model.network, inputs.row_block
    if isinstance(inputs, EncodedTable):
        numbers, codes = _padded(inputs.numbers, block), _padded(inputs.codes, block)
        inputs = replace(inputs, numbers=numbers, codes=codes)
        held: Any = network.domain.held(inputs)
        feeds = {"numbers": held.numbers.name, "codes": codes.name}
    else:
        inputs = replace(inputs, values=_padded(inputs.values, block))
        feeds = {inputs.feed: inputs.values.name}
    names = graph.include(network.graph, feeds)
    components, features = network.run(model.schema.blank())  # for their shapes
    shape = [len(components.outputs), ROWS, model.task.outputs]
    outputs = finite(Traced.of(graph, names["outputs"], np.float32, shape))
    features = finite(Traced.of(graph, names["features"], np.float32, [ROWS, features.shape[1]]))
    table = network.domain.timeless(inputs)
    region = network.domain.region  # its own formula, since a graph cannot pick out rows
    remoteness = None if region is None or table is None else region.remoteness(table)
    components = replace(network.components(outputs), remoteness=remoteness)
    mixture = model.task.mixture(components)
    return Pass(slice(None), table, mixture, features, network.feature_groups, inputs)


def _answers(model: Model, rows: Pass, policy: Policy) -> dict[str, Any]:
    detector, scored = model.detector, Scored.of(model.detector, rows)
    summary, scores = scored.summary, scored.novelty_scores
    ranks = detector.ranks(scores)
    named = looked_up(np.zeros_like(ranks[:, None], int), np.array([None]))
    if rows.table is not None:
        worst = detector.worst_columns(rows.table, scored.parts)
        named = np.where(policy.unfamiliar(ranks)[:, None], worst, np.array("", object))
    novelty = {"novelty_score": scores, "novelty": ranks, "novelty_columns": named}
    answers = decided(model.task, summary, novelty, policy)
    if isinstance(model.target, Labels):
        answers["probabilities"] = summary.probabilities
    return answers


def _padded(values: Any, block: int) -> Any:
    """Whole blocks of rows and at least one, as in the runtime, so that both round alike."""
    graph = values.graph
    rows = graph.op("Shape", values.name, end=1)
    blocks = graph.op("Max", graph.op("Div", graph.op("Add", rows, [block - 1]), [block]), [1])
    lacking = graph.op("Sub", graph.op("Mul", blocks, [block]), rows)
    shape = graph.op("Concat", lacking, list(values.shape[1:]), axis=0)
    zeros = graph.op("Expand", np.zeros((), values.dtype), shape)
    name = graph.op("Concat", values.name, zeros, axis=0)
    return Traced.of(graph, name, values.dtype, values.shape)


def _metadata(model: Model, policy: Policy, names: dict[str, str]) -> dict[str, str]:
    """What a service must know beside the graph, each as JSON."""
    facts: dict[str, Any] = {"policy": asdict(policy)}
    if isinstance(model.target, Labels):
        facts["classes"] = model.target.classes.tolist()
    if names:
        facts["columns"] = {name: column for column, name in names.items()}
    if isinstance(model.schema, FeatureSchema):
        facts["framing"] = asdict(model.schema.backbone.framing)
    return {key: json.dumps(fact, default=_plain) for key, fact in facts.items()}


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else str(value)
