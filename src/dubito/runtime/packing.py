"""The calibration and novelty records as plain JSON, with their arrays set aside."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from dubito.arrays import Array
from dubito.predictive import histogram
from dubito.predictive.calendar import Calendar
from dubito.predictive.classification import Classification
from dubito.predictive.conformal import Thresholds
from dubito.predictive.fallback import Region
from dubito.predictive.gaussian_mixture import Marginal
from dubito.predictive.held_out_labels import HeldOutLabels
from dubito.predictive.novelty.allowances import Allowances
from dubito.predictive.novelty.detector import Detector
from dubito.predictive.novelty.feature_signals import Direction
from dubito.predictive.novelty.geometry import Prototypes, Whitening
from dubito.predictive.novelty.known_bad import KnownBad
from dubito.predictive.novelty.network_signals import (
    Disagreement,
    FeatureDistance,
    LayerDistance,
    Resemblance,
    TextureDistance,
    Uncertainty,
)
from dubito.predictive.novelty.pixel_signals import PixelRarity
from dubito.predictive.novelty.table_signals import Combination, Coordinates, OutOfRange, Unseen
from dubito.predictive.profile import AnswerProfile, Profile, TableProfile, Tally
from dubito.predictive.regression import HeldOutValues, Regression
from dubito.predictive.support import Gaps
from dubito.predictive.transform import TargetTransform
from dubito.runtime.domain import Domain

# The only classes that a file can make. These names, and those of the fields, are the format.
_RECORDS: dict[str, type[Any]] = {
    "classification": Classification,
    "held_out_labels": HeldOutLabels,
    "regression": Regression,
    "held_out_values": HeldOutValues,
    "target_transform": TargetTransform,
    "thresholds": Thresholds,
    "detector": Detector,
    "allowances": Allowances,
    "feature_distance": FeatureDistance,
    "layer_distance": LayerDistance,
    "uncertainty": Uncertainty,
    "disagreement": Disagreement,
    "resemblance": Resemblance,
    "texture_distance": TextureDistance,
    "pixel_rarity": PixelRarity,
    "known_bad": KnownBad,
    "out_of_range": OutOfRange,
    "unseen": Unseen,
    "combination": Combination,
    "direction": Direction,
    "coordinates": Coordinates,
    "whitening": Whitening,
    "prototypes": Prototypes,
    "profile": Profile,
    "answer_profile": AnswerProfile,
    "table_profile": TableProfile,
    "tally": Tally,
    "gaps": Gaps,
    "domain": Domain,
    "calendar": Calendar,
    "region": Region,
    "marginal": Marginal,
    **histogram.RECORDS,
}
_NAMES = {record: name for name, record in _RECORDS.items()}


def pack(value: Any, path: str, arrays: dict[str, Array]) -> Any:
    """`value` as JSON. Its arrays are added to `arrays`, under names that start with `path`."""
    if isinstance(value, np.ndarray):
        arrays[path] = value
        return {"array": path}
    if isinstance(value, tuple):
        return [pack(item, f"{path}.{i}", arrays) for i, item in enumerate(value)]
    if type(value) in _NAMES:
        parts = {
            part.name: pack(getattr(value, part.name), f"{path}.{part.name}", arrays)
            for part in fields(value)
        }
        return {"record": _NAMES[type(value)], "fields": parts}
    return value if isinstance(value, int | None) else float(value)


def unpack(packed: Any, arrays: dict[str, Array], older: Mapping[str, Callable[..., Any]]) -> Any:
    """The inverse of `pack`. `older` makes the records whose fields have changed since."""
    match packed:
        case {"array": path}:
            return arrays[path]
        case {"record": name, "fields": parts}:
            make = older.get(name, _RECORDS[name])
            return make(**{key: unpack(part, arrays, older) for key, part in parts.items()})
        case list():
            return tuple(unpack(item, arrays, older) for item in packed)
    return packed if isinstance(packed, int | None) else float(packed)
