"""A whole model as one ONNX file: raw inputs in, the columns of `assess` out."""

import json
import os
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from dubito.atomic import check_writable, write_atomically
from dubito.data.encoded import row_shapes
from dubito.errors import InputError, warn
from dubito.export.graph import check_onnx, expected_answers, traced_answers
from dubito.predictive.policy import Policy
from dubito.runtime.migrations import cleaned
from dubito.runtime.model import Model
from dubito.tracing import INNER, Graph, declared, finished

_OTHER_SUFFIXES = (".dubito", ".c", ".h", ".cc", ".cpp")


def export_onnx(model: Model, path: str | os.PathLike[str], policy: Policy) -> None:
    """Write `assess` under `policy` as one ONNX file. If that fails, an older file stays whole."""
    if Path(path).suffix.lower() in _OTHER_SUFFIXES:
        raise InputError(
            f"The export is ONNX, which {Path(path).name} would hide. End it in .onnx. For C, "
            "give export_c or the command a name that ends in .c."
        )
    check_writable(path)
    model.check_calibrated()
    model = cleaned(model)
    probes, encoded = model.full_schema.probe(np.random.default_rng(0))
    expected = expected_answers(model, encoded, policy)
    graph, names = Graph(), _input_names(probes, expected)
    shapes = row_shapes(encoded, probes)
    inputs = {key: declared(graph, names[key], x.dtype, *shapes[key]) for key, x in probes.items()}
    answers = traced_answers(model, model.full_schema.trace(inputs), policy)
    content = finished(graph, answers, _metadata(model, policy, names))
    check_onnx(content, {names[key]: cells for key, cells in probes.items()}, expected)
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
