"""A model as JSON, arrays and graphs, and back. Loading runs nothing but the graphs' arithmetic."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from datetime import date
from decimal import Decimal
from itertools import cycle
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import numpy as np
import pandas as pd
import safetensors.numpy

from dubito.architecture import Architecture, ConvBlock, Layer, OwnArchitecture, Site
from dubito.arrays import Array
from dubito.data.cells import spell
from dubito.data.column import Scaling, TextFormat, UnusedColumn
from dubito.data.encoded import Schema
from dubito.data.features import Backbone, FeatureSchema, Trial
from dubito.data.images import ImageSchema
from dubito.data.kinds import COLUMN_TYPES
from dubito.data.pictures import Framing
from dubito.data.subgroups import Subgroups
from dubito.data.table import TableSchema
from dubito.data.targets import Labels, Quantity
from dubito.data.tensors import ImageProcessor, NamedSchema, TensorSchema, Tokenizer
from dubito.predictive.classification import Classification, HeldOutLabels
from dubito.predictive.conformal import LevelThresholds, Thresholds
from dubito.predictive.domain import Calendar, Domain, Familiar, Region
from dubito.predictive.gaussian import Marginal, Regression, TargetTransform
from dubito.predictive.geometry import Gaps, Prototypes, Whitening
from dubito.predictive.histogram import Bins, HistogramRegression
from dubito.predictive.novelty.detector import Allowances, Detector
from dubito.predictive.novelty.known_bad import KnownBad
from dubito.predictive.novelty.network_signals import (
    Direction,
    Disagreement,
    LayerDistance,
    PixelRarity,
    Resemblance,
    Uncertainty,
)
from dubito.predictive.novelty.table_signals import (
    Combination,
    Coordinates,
    OutOfRange,
    Unseen,
    Wording,
)
from dubito.predictive.policy import Policy
from dubito.predictive.profile import AnswerProfile, Profile, TableProfile, Tally
from dubito.predictive.rates import Portfolio, RateRegression
from dubito.predictive.value_task import HeldOutValues
from dubito.runtime import migrations
from dubito.runtime.archive import check_sizes, damaged, read_archive, write_archive
from dubito.runtime.labelled import Counting
from dubito.runtime.model import Model
from dubito.runtime.network import FrozenNetwork
from dubito.runtime.record import Finalist, FitRecord, OutlierHistogram, SearchPoint, TeacherPart
from dubito.sessions import check_graph

_STORED: tuple[type[Any], ...] = (
    *(TableSchema, UnusedColumn, *COLUMN_TYPES.values(), Scaling, TextFormat, Labels, Quantity),
    *(ImageSchema, FeatureSchema, Backbone, Framing, Trial, TensorSchema),
    *(NamedSchema, Tokenizer, ImageProcessor),
    *(Architecture, OwnArchitecture, Layer, ConvBlock, Site),
    *(FitRecord, SearchPoint, Finalist, TeacherPart, OutlierHistogram),
    *(Model, Counting, FrozenNetwork, Domain, Calendar, Region, Gaps),
    *(Classification, HeldOutLabels, Thresholds),
    *(Subgroups, LevelThresholds, Familiar),
    *(Regression, HeldOutValues, TargetTransform, Marginal, HistogramRegression, Bins),
    *(RateRegression, Portfolio),
    *(Detector, Allowances, KnownBad, Whitening, Prototypes),
    *(LayerDistance, Uncertainty, Disagreement, Resemblance),
    *(OutOfRange, Unseen, Wording, Combination, Coordinates, Direction, PixelRarity),
    *(Profile, AnswerProfile, TableProfile, Tally),
)
"""The only classes that a file can make. Their names, and those of their fields, are the format."""

_NAMES = {cls: re.sub(r"\B([A-Z])", r"_\1", cls.__name__).lower() for cls in _STORED}
_RECORDS = {name: cls for cls, name in _NAMES.items()}
_LABEL_TYPES: dict[str, Callable[[str], object]] = {
    "timestamp": pd.Timestamp,
    "timedelta": pd.Timedelta,
    "decimal": Decimal,
    "date": date.fromisoformat,
}
_GRAPH, _BACKBONE, _ARRAYS = "network.onnx", "backbone.onnx", "calibration.safetensors"


def save_model(model: Model, path: str | os.PathLike[str]) -> None:
    """Write `model` to `path`. If that fails, an older file there stays whole."""
    codec = Codec()
    manifest = codec.encode(replace(migrations.cleaned(model), module=None))["fields"]
    del manifest["module"]
    # safetensors writes memory as it lies, so a transposed array must be laid out first.
    arrays = {name: array.copy(order="C") for name, array in codec.arrays.items()}
    write_archive(path, manifest, codec.graphs | {_ARRAYS: safetensors.numpy.save(arrays)})


def check_can_be_saved(schema: Schema, weights: int) -> None:
    """Refuse before training a network of so many stored weights, if no file may hold it."""
    codec = Codec()
    manifest = len(json.dumps(codec.encode(schema, "schema")))
    backbone = len(codec.graphs.get(_BACKBONE, b""))
    check_sizes("The model", manifest, manifest + backbone + 4 * weights)


def load_model(path: str | os.PathLike[str]) -> Model:
    """The model at `path`. A damaged, foreign or newer file raises InputError."""
    manifest, members = read_archive(path, (_GRAPH, _ARRAYS), (_BACKBONE, *migrations.OLD_MEMBERS))
    try:
        graphs = {name: members[name] for name in members.keys() & {_GRAPH, _BACKBONE}}
        for graph in graphs.values():
            check_graph(graph)
        codec = Codec(safetensors.numpy.load(members[_ARRAYS]), graphs)
        if not all(np.isfinite(array).all() for array in codec.arrays.values()):
            raise ValueError("its calibration is not finite")
        parts: dict[str, Any] = migrations.lift(manifest, codec)
        parts["module"] = None  # a pickle, so never a file's
        del parts["format"]
        if (parts["schema"]["record"] == _NAMES[FeatureSchema]) != (_BACKBONE in graphs):
            raise ValueError("its schema and its members disagree on whether it has a backbone")
        model: Model = codec.decode({"record": _NAMES[Model], "fields": parts})
        _try_out(model)
    except KeyError as error:
        raise damaged(path, f"{error} is missing or unknown") from error
    except Exception as error:  # the errors of ONNX Runtime and safetensors share no other base
        raise damaged(path, str(error)) from error
    return model


@dataclass(frozen=True)
class Codec:
    """Turns the stored dataclasses into JSON and back, field by field.

    The JSON refers by name to `arrays` and `graphs`, which encoding fills and decoding reads.
    """

    arrays: dict[str, Array] = field(default_factory=dict)
    graphs: dict[str, bytes] = field(default_factory=dict)
    records: Mapping[str, Callable[..., Any]] = field(default_factory=_RECORDS.copy)

    def encode(self, value: Any, *path: str) -> Any:
        """The JSON of a value, which is reached through the fields and positions in `path`."""
        match value:
            case np.ndarray() if value.dtype.kind in "biuf":
                self.arrays[name := ".".join(path)] = value
                return {"array": name}
            case np.ndarray():
                return {"labels": [*map(_encode_label, value.tolist())]}
            case bytes():  # named after its owner, as network.onnx is
                self.graphs[name := f"{path[-2]}.onnx"] = value
                return {"graph": name}
            case tuple() | list():
                return [self.encode(item, *path, str(i)) for i, item in enumerate(value)]
            case dict():
                return {"json": value}
            case np.generic():
                return value.item()
            case None | int() | float() | str():
                return value
        parts = {x.name: self.encode(getattr(value, x.name), *path, x.name) for x in fields(value)}
        return {"record": _NAMES[type(value)], "fields": parts}

    def decode(self, node: Any) -> Any:
        """The inverse of `encode`. A list becomes a tuple."""
        match node:
            case {"array": name}:
                return self.arrays[name]
            case {"labels": labels}:
                return np.fromiter(map(_decode_label, labels), object)
            case {"graph": name}:
                return self.graphs[name]
            case list():
                return tuple(map(self.decode, node))
            case {"json": value}:
                return value
            case {"record": name, "fields": parts}:
                make, values = self.records[name], {key: self.decode(x) for key, x in parts.items()}
                for part in fields(make) if is_dataclass(make) else ():
                    if part.name in values and not _has_type(values[part.name], part.type):
                        raise ValueError(f"the {part.name} of its {name} has the wrong type")
                return make(**values)
        return node


def _has_type(value: Any, annotation: Any) -> bool:
    """Checks scalars, stored classes, and unions, tuples and dicts of them. The rest passes."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is UnionType:
        return any(_has_type(value, option) for option in arguments)
    if origin is tuple:
        types = cycle(argument for argument in arguments if argument is not ...)
        return isinstance(value, tuple) and all(map(_has_type, value, types))
    if origin is dict:
        return isinstance(value, dict) and all(_has_type(x, arguments[1]) for x in value.values())
    if annotation in (bool, int, float):
        return isinstance(value, int | float)
    return annotation not in (str, NoneType, *_STORED) or isinstance(value, annotation)


def _encode_label(label: object) -> object:
    """A label of a type that is not listed here is saved as its text."""
    match label:
        case bool() | int() | float() | str():
            return label
        case pd.Interval():
            ends = [_encode_label(np.asarray(end).item()) for end in (label.left, label.right)]
            return {"interval": ends, "closed": label.closed}
        case pd.Period():
            return {"period": str(label.start_time), "freq": label.freqstr}
        case pd.Timestamp() | pd.Timedelta() | Decimal():
            return {type(label).__name__.lower(): str(label)}
    return {"date": str(label)} if type(label) is date else spell(label)


def _decode_label(record: Any) -> object:
    match record:
        case {"interval": [left, right], "closed": closed}:
            ends: Any = _decode_label(left), _decode_label(right)
            return pd.Interval(ends[0], ends[1], closed)
        case {"period": start, "freq": freq}:
            return pd.Period(start, freq)
        case dict():
            ((kind, text),) = record.items()
            return _LABEL_TYPES[kind](text)
    return record


def _try_out(model: Model) -> None:
    """Answer made-up rows, so that parts which do not fit together fail now and not in use."""
    Policy(coverage=model.coverage, false_alarm=model.false_alarm)
    network = model.network
    blank = model.full_schema.blank().take(np.zeros(2, np.int64))  # one row would always broadcast
    rows, levels = model.split(blank)
    expected = (len(network.component_weights), len(rows), model.task.outputs)
    if (shape := network.run(rows)[0].outputs.shape) != expected:
        raise ValueError(f"its graph gives outputs of shape {shape}, not {expected}")
    # This policy needs few held-out rows, so it never warns, and has the rows' columns named too.
    policy = Policy(coverage=0.5, false_alarm=0.999)
    model.answers(rows, policy, levels)
