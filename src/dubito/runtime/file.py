"""Saving a model, and loading one without running anything from the file but its arithmetic."""

import json
import os
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import safetensors.numpy

from dubito.architecture import Architecture
from dubito.arrays import Array
from dubito.data.images.features import FeatureSchema
from dubito.data.inputs import Schema, schema_from_json, schema_to_json
from dubito.data.targets import Labels, target_from_json
from dubito.predictive.classification import Classification
from dubito.predictive.policy import Policy
from dubito.runtime.archive import check_sizes, damaged, read_archive, write_archive
from dubito.runtime.domain import Domain
from dubito.runtime.graph_check import check_graph
from dubito.runtime.labelled import Counting
from dubito.runtime.migrations import UNUSED_WEIGHTS, cleaned, older_records
from dubito.runtime.model import Model
from dubito.runtime.network import FrozenNetwork
from dubito.runtime.packing import pack, unpack
from dubito.runtime.record import FitRecord

_GRAPH = "network.onnx"
_BACKBONE = "backbone.onnx"
_CALIBRATION = "calibration.safetensors"


def save_model(model: Model, path: str | os.PathLike[str]) -> None:
    """Write `model` to `path`. If that fails, an older file there stays whole."""
    model = cleaned(model)
    task, arrays = model.task, dict[str, Array]()
    if isinstance(task, Classification):  # the target has the labels, which may not be numbers
        task = replace(task, classes=np.arange(task.outputs))
    manifest = {
        "schema": schema_to_json(model.schema),
        "target": model.target.to_json(full=True),
        "architecture": model.architecture.to_json(),
        "record": model.record.to_json(),
        "settings": model.settings,
        "coverage": model.coverage,
        "false_alarm": model.false_alarm,
        "held_out_scores": model.held_out_scores,
        "counting": asdict(model.counting),
        "is_calibrated": model.is_calibrated,
        "members": int(model.network.members),
        "component_weights": model.network.component_weights.tolist(),
        "feature_groups": [int(width) for width in model.network.feature_groups],
        "domain": pack(model.network.domain, "domain", arrays),
        "task": pack(task, "task", arrays),
        "detector": pack(model.detector, "detector", arrays),
        "profile": pack(model.profile, "profile", arrays),
    }
    members = {
        _GRAPH: model.network.graph,
        _CALIBRATION: _tensor_bytes(arrays),
    }
    if isinstance(model.schema, FeatureSchema):
        members[_BACKBONE] = model.schema.backbone.graph
    write_archive(path, manifest, members)


def check_can_be_saved(schema: Schema, weights: int) -> None:
    """Refuse before training a network of so many stored weights, if no file may hold it."""
    manifest = len(json.dumps(schema_to_json(schema)))
    backbone = len(schema.backbone.graph) if isinstance(schema, FeatureSchema) else 0
    check_sizes("The model", manifest, manifest + backbone + 4 * weights)


def load_model(path: str | os.PathLike[str]) -> Model:
    """The model at `path`. A damaged, foreign or newer file raises InputError."""
    manifest, members = read_archive(path, (_GRAPH, _CALIBRATION), (_BACKBONE, UNUSED_WEIGHTS))
    try:
        for name in members.keys() & {_GRAPH, _BACKBONE}:
            check_graph(members[name])
        model = _build(manifest, members)
        _try_out(model)
    except KeyError as error:
        raise damaged(path, f"{error} is missing or unknown") from error
    except Exception as error:  # the errors of ONNX Runtime and safetensors share no other base
        raise damaged(path, str(error)) from error
    return model


def _build(manifest: dict[str, Any], members: dict[str, bytes]) -> Model:
    arrays = safetensors.numpy.load(members[_CALIBRATION])
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise ValueError("its calibration is not finite")
    older = older_records(manifest["version"])
    task, domain, detector, profile = (
        unpack(manifest.get(name), arrays, older)
        for name in ("task", "domain", "detector", "profile")
    )
    target = target_from_json(manifest["target"])
    if isinstance(target, Labels):
        task = replace(task, classes=target.classes)
    network = FrozenNetwork(
        members[_GRAPH],
        np.array(manifest["component_weights"], dtype=np.float64),
        manifest["members"],
        tuple(manifest["feature_groups"]),
        domain or Domain(),
    )
    return Model(
        schema=schema_from_json(manifest["schema"], members.get(_BACKBONE)),
        target=target,
        architecture=Architecture.from_json(manifest["architecture"]),
        record=FitRecord.from_json(manifest["record"]),
        network=network,
        task=task,
        detector=detector,
        coverage=manifest["coverage"],
        false_alarm=manifest["false_alarm"],
        held_out_scores=dict(manifest["held_out_scores"]),
        settings=dict(manifest["settings"]),
        profile=profile,
        counting=Counting(**manifest.get("counting", {})),
        is_calibrated=manifest.get("is_calibrated", True),
        version=manifest["version"],
    )


def _try_out(model: Model) -> None:
    """Answer made-up rows, so that parts which do not fit together fail now and not in use."""
    Policy(coverage=model.coverage, false_alarm=model.false_alarm)
    network = model.network
    rows = model.schema.blank().take(np.zeros(2, np.int64))  # one would broadcast with any shape
    expected = (len(network.component_weights), len(rows), model.task.outputs)
    if (shape := network.run(rows)[0].outputs.shape) != expected:
        raise ValueError(f"its graph gives outputs of shape {shape}, not {expected}")
    # Needs few held-out rows, so never warns. The rows are unfamiliar, so their columns are named.
    policy = Policy(coverage=0.5, false_alarm=0.999)
    model.answers(rows, policy)


def _tensor_bytes(arrays: dict[str, Array]) -> bytes:
    # safetensors writes memory as it lies, so a transposed array must be laid out first.
    return safetensors.numpy.save({name: array.copy(order="C") for name, array in arrays.items()})
