"""A whole model as one ONNX file: raw inputs in, the columns of `assess` out.

The graph is the model's own code, run on traced arrays. It is checked against the model on
made-up rows before anything is written.
"""

import json
import os
import warnings
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from dubito.arrays import Array, Bools, looked_up
from dubito.atomic import check_writable, write_atomically
from dubito.data.encoded import Encoded
from dubito.errors import DubitoWarning, ExportError, InputError, warn
from dubito.predictive.policy import Policy
from dubito.runtime.assessing import Scored, decided
from dubito.runtime.migrations import cleaned
from dubito.runtime.model import Model
from dubito.runtime.network import Pass, finite
from dubito.sessions import open_session
from dubito.tracing import INNER, ROWS, Graph, as_tensor, declared, tensor_type

_TOLERANCE = 1e-3  # of a column's size. Usually the two agree to 1e-6
_THRESHOLDED = ("prediction", "prediction_set", "novelty", "novelty_columns", "decision")
_QUANTILES = ("lower", "upper", "q_")  # these jump between whole numbers
_TIES = 0.01  # share of rows that rounding may put on the other side of a threshold


def export_model(model: Model, path: str | os.PathLike[str], policy: Policy) -> None:
    """Write `assess` under `policy` as one ONNX file. If that fails, an older file stays whole."""
    if Path(path).suffix.lower() == ".dubito":  # most likely the model's own file
        raise InputError(
            f"The export is ONNX, which {Path(path).name} would hide. End it in .onnx."
        )
    check_writable(path)
    model.check_calibrated()
    model = cleaned(model)
    probes, encoded = model.schema.probe(np.random.default_rng(0))
    expected = _expected_outputs(model, encoded, policy)
    graph, names = Graph(), _input_names(probes, expected)
    inputs = {key: declared(graph, names[key], x.dtype, *x.shape[1:]) for key, x in probes.items()}
    # The model has just given the same warnings.
    with warnings.catch_warnings(action="ignore", category=DubitoWarning):
        answers = _answers(
            model, _through_network(graph, model, model.schema.trace(inputs)), policy
        )
    rows = graph.op("Shape", next(iter(names.values())), end=1)
    for name in expected:
        value = answers[name]
        unpadded = graph.op("Slice", value.name, [0], rows, [0])
        graph.output(name, unpadded, ["row", *value.shape[1:]], tensor_type(value.dtype))
    content = graph.serialise(_metadata(model, policy, names))
    _check(content, {names[key]: cells for key, cells in probes.items()}, expected)
    write_atomically(path, content)
    for column in model.schema.table.used if model.schema.table else ():
        for warning in column.export_warnings():
            warn(warning)


def _input_names(columns: Collection[str], outputs: Collection[str]) -> dict[str, str]:
    """The graph's input for each column: its own name, unless ONNX has that taken."""
    names: dict[str, str] = {}
    for column in columns:
        name = column
        if not name or name.startswith(INNER) or name in outputs:
            while name in (*columns, *names.values()):
                name = f"input_{name}"
        names[column] = name
    return names


def _through_network(graph: Graph, model: Model, inputs: Any) -> Pass:
    network, block = model.network, inputs.row_block
    if inputs.table is None:
        inputs = replace(inputs, values=inputs.values.padded(block))
        feeds = {inputs.feed: inputs.values}
    else:
        inputs = replace(
            inputs, numbers=inputs.numbers.padded(block), codes=inputs.codes.padded(block)
        )
        feeds = network.domain.held(inputs).feeds()
    components, features = network.run(model.schema.blank())  # for their shapes
    shapes = {
        "outputs": (len(components.outputs), ROWS, model.task.outputs),
        "features": (ROWS, features.shape[1]),
    }
    outputs, features = map(finite, graph.call(network.graph, feeds, shapes))
    return Pass.of(network, model.task, inputs, (network.components(outputs), features))


def _answers(model: Model, rows: Pass, policy: Policy) -> dict[str, Any]:
    detector, scored = model.detector, Scored.of(model.detector, rows)
    summary, scores = scored.summary, scored.novelty_scores
    ranks = detector.ranks(scores)
    named = looked_up(np.zeros_like(ranks[:, None], int), np.array([None]))
    if rows.table is not None:
        worst = detector.worst_columns(rows.table, scored.measures)
        named = np.where(policy.unfamiliar(ranks)[:, None], worst, np.array("", object))
    novelty = {"novelty_score": scores, "novelty": ranks, "novelty_columns": named}
    answers = decided(model.task, summary, novelty, policy)
    if model.target.labels:
        answers["probabilities"] = summary.probabilities
    return answers


def _metadata(model: Model, policy: Policy, names: dict[str, str]) -> dict[str, str]:
    """What a service must know beside the graph, each as JSON."""
    facts: dict[str, Any] = {"policy": asdict(policy)}
    if model.target.labels:
        facts["classes"] = model.target.labels
    if model.schema.kind == "table":
        facts["columns"] = {name: column for column, name in names.items()}
    if model.schema.backbone:
        facts["framing"] = asdict(model.schema.backbone.framing)
    return {key: json.dumps(fact, default=_plain) for key, fact in facts.items()}


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else str(value)


def _expected_outputs(model: Model, inputs: Encoded, policy: Policy) -> dict[str, Array]:
    """The columns of `assess` and any probabilities, with labels and sets as a graph gives them."""
    outputs, summary = model.answers(inputs, policy)
    if not model.target.labels:
        return outputs
    labels, sets = model.target.labels, outputs["prediction_set"]
    return outputs | {
        "prediction": as_tensor(outputs["prediction"]),
        "prediction_set": np.array([[label in chosen for label in labels] for chosen in sets]),
        "probabilities": summary.probabilities,
    }


def _check(content: bytes, feeds: dict[str, Array], expected: dict[str, Array]) -> None:
    """Raise unless the graph is valid and gives `expected`, for all the rows and for a lone one."""
    rows = len(expected["decision"])
    try:
        onnx.checker.check_model(content)
        session = open_session(content)
        parts = [
            session.run(list(expected), {name: cells[part] for name, cells in feeds.items()})
            for part in (slice(1), slice(1, None))
        ]
    except Exception as error:  # the errors of ONNX and ONNX Runtime share no other base
        raise _failure(f"does not run ({error})") from error
    for (name, wanted), *pieces in zip(expected.items(), *parts, strict=True):
        differing = int((~_agree(np.concatenate(pieces), wanted)).sum())
        may_tie = name in _THRESHOLDED or name.startswith(_QUANTILES)
        if differing > (np.ceil(_TIES * rows) if may_tie else 0):
            raise _failure(f"differs from the model in {name!r} on {differing} of {rows} rows")


def _agree(found: Array, wanted: Any) -> Bools:
    """[row] whether the two are equal, or close if they are numbers."""
    if found.ndim > wanted.ndim:  # names, padded with empty text
        return np.array([_same_names(*pair) for pair in zip(found, wanted, strict=True)])
    if wanted.dtype.kind == "f":
        same = np.isclose(found, wanted, _TOLERANCE, _TOLERANCE * np.median(abs(wanted)) + 1e-6)
    else:
        same = found == wanted
    return np.asarray(same.reshape(len(same), -1).all(axis=1))


def _same_names(padded: Array, wanted: tuple[str, ...]) -> bool:
    """Rounding breaks ties between columns, so a full list needs only one name in common."""
    found, named = set(filter(None, padded)), set(filter(None, wanted))
    return found == named or (len(wanted) == len(padded) and not found.isdisjoint(named))


def _failure(fault: str) -> ExportError:
    return ExportError(
        f"The exported graph {fault}, so nothing was written. Upgrade onnx and onnxruntime. If "
        "that does not help, this is a fault in dubito: serve the model file instead."
    )
