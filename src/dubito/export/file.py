"""Exporting a model, and replacing the target only once the export has passed its check."""

import os
import warnings
from pathlib import Path

import numpy as np

from dubito.arrays import Array
from dubito.atomic import check_writable, write_atomically
from dubito.data.encoded import Encoded, EncodedImages
from dubito.data.images.features import FeatureSchema
from dubito.data.inputs import Schema
from dubito.data.schema import TableSchema
from dubito.data.tensors import TensorSchema
from dubito.errors import DubitoWarning, InputError
from dubito.export.checking import check_export, expected_outputs
from dubito.export.inputs import warn_of_unread_dates
from dubito.export.probes import made_up_images, made_up_rows, made_up_tensors
from dubito.export.writing import IMAGES, write_graph
from dubito.predictive.policy import Policy
from dubito.runtime.migrations import cleaned
from dubito.runtime.model import Model


def export_model(model: Model, path: str | os.PathLike[str], policy: Policy) -> None:
    """Write `assess` under `policy` as one ONNX file. If that fails, an older file stays whole."""
    if Path(path).suffix.lower() == ".dubito":  # most likely the model's own file
        raise InputError(
            f"The export is ONNX, which {Path(path).name} would hide. End it in .onnx."
        )
    check_writable(path)
    model.check_calibrated()
    model = cleaned(model)
    raw, encoded = _probes(model.schema, np.random.default_rng(0))
    expected = expected_outputs(model, encoded, policy)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DubitoWarning)  # the model has just given the same ones
        exported = write_graph(model, policy, list(expected))
    feeds = {exported.inputs.get(column, column): cells for column, cells in raw.items()}
    check_export(exported.content, feeds, expected)
    write_atomically(path, exported.content)
    if isinstance(model.schema, TableSchema):
        warn_of_unread_dates(model.schema)


def _probes(schema: Schema, rng: np.random.Generator) -> tuple[dict[str, Array], Encoded]:
    """The same made-up rows as a service would give them, and as the model reads them."""
    if isinstance(schema, TableSchema):
        frame = made_up_rows(schema, rng)
        return {str(name): cells.to_numpy() for name, cells in frame.items()}, schema.encode(frame)
    if isinstance(schema, TensorSchema):
        tensors = schema.encode(made_up_tensors(schema, rng))
        return tensors.feeds(), tensors
    images = made_up_images(schema.shape, rng)
    if isinstance(schema, FeatureSchema):
        return {IMAGES: images}, schema.encode_frames(images)
    return {IMAGES: images}, EncodedImages(images)
