"""Model files of formats 1 and 2. No other module knows how they differ from today's.

They held a score for every held-out row. They open with their thresholds exact, and so answer as
they did. Saving or exporting such a model cleans it of what could give a row away.
"""

import math
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dubito.arrays import Floats, Ints
from dubito.data.categories import CategoryColumn
from dubito.data.column import UNUSED_KINDS
from dubito.data.table import TableSchema
from dubito.errors import listed, warn
from dubito.predictive.classification import Classification, HeldOutLabels, nonconformity
from dubito.predictive.conformal import Design, Thresholds, allowed_misses, with_slack
from dubito.predictive.gaussian import Regression, log_residuals
from dubito.predictive.geometry import Whitening
from dubito.predictive.histogram import HistogramRegression
from dubito.predictive.novelty.detector import Detector
from dubito.predictive.novelty.network_signals import LayerDistance
from dubito.predictive.value_task import HeldOutValues, ValueTask, tail_scores
from dubito.runtime.archive import FORMAT
from dubito.runtime.model import Model

if TYPE_CHECKING:
    from dubito.runtime.file import Codec

OLD_MEMBERS = ("weights.safetensors",)
"""What an old file may hold beside today's members. Prediction never read it."""

_LONGEST_UNPOOLED = 32  # levels; a longer category stored none that only one row had
_KEPT_PRECISION = 2.0**-14  # how far saving may move the threshold of a model's own intervals

# Old manifests named only some records. The others go by their `kind`, or by the key above them.
_RECORD_OF_KIND = {
    **{kind: f"{kind}_column" for kind in ("number", "date", "category")},
    **{"boolean": "category_column", "id": "unused_column", "ignore": "unused_column"},
    **{"table": "table_schema", "images": "image_schema", "features": "feature_schema"},
    **{"tensors": "tensor_schema", "labels": "labels", "quantity": "quantity"},
}
_RECORD_OF_KEY = {
    **dict.fromkeys(("layers", "layer", "tail"), "layer"),
    **dict.fromkeys(("input_convolutions", "exit_convolutions"), "conv_block"),
    **{"sites": "site", "habit": "text_format", "trials": "trial", "record": "fit_record"},
    **{"search": "search_point", "finalists": "finalist", "teacher": "teacher_part"},
    "outliers": "outlier_histogram",
}


def lift(manifest: dict[str, Any], codec: "Codec") -> dict[str, Any]:
    """The manifest in today's format, under its own `version`. New arrays are added to `codec`."""
    if manifest["version"] == FORMAT:
        return manifest
    old = dict(manifest)
    weights = np.array(old.pop("component_weights"), np.float64)
    moved: tuple[str, ...] = ("members", "feature_groups", "domain")
    network = {key: old.pop(key) for key in moved if key in old}
    network["component_weights"] = codec.encode(weights, "network", "component_weights")
    network["graph"] = {"graph": "network.onnx"}
    new = {
        key: _lifted(old[key], key, codec) for key in old.keys() - {"task", "detector", "profile"}
    }
    if "classes" in (task := old["task"]["fields"]):  # it had only their positions
        task["classes"] = new["target"]["fields"]["classes"]
    old_records: dict[str, Any] = {
        "held_out_labels": _labels,
        "held_out_values": dict,
        "held_out_bins": dict,
        "regression": _regression,
        "histogram_regression": _histogram_regression,
        "detector": _detector,
        "feature_distance": _layer_distance,
        "texture_distance": _layer_distance,
    }
    reader = replace(codec, records={**codec.records, **old_records})
    new |= {key: codec.encode(reader.decode(old[key]), key) for key in ("task", "detector")}
    new["network"] = {"record": "frozen_network", "fields": network}
    return new | {"profile": old.get("profile")}


def cleaned(model: Model) -> Model:
    """The model as a file may hold it. One of today's format is unchanged."""
    if model.version == FORMAT:
        return model
    model = replace(_with_rounded_thresholds(model), version=FORMAT)
    if not isinstance(schema := model.schema, TableSchema):
        return model
    withheld = _without_lone_levels(model, schema)
    if withheld:
        warn(
            f"In {listed(list(withheld))}, the model named values that one training row had. They "
            "are left out of what is written, which takes them for new values."
        )
    columns = tuple(_without_stray_words(withheld.get(x.name, x)) for x in schema.columns)
    quoting = tuple(f"Column {name!r} has" for name in withheld)  # such notes name levels
    notes = tuple(note for note in model.record.notes if not note.startswith(quoting))
    record = replace(model.record, notes=notes)
    return replace(model, schema=replace(schema, columns=columns), record=record)


def _lifted(node: Any, key: str, codec: "Codec") -> Any:
    """A part of the manifest that was plain JSON under `key`, as the codec writes it."""
    if key in ("settings", "held_out_scores", "missing_shares"):
        return {"json": node}
    if key == "centre":
        return codec.encode(np.array(node, np.float32), "schema", key)
    if isinstance(node, list):
        return [_lifted(item, key, codec) for item in node]
    if not isinstance(node, dict):
        return node
    name = _RECORD_OF_KIND[node["kind"]] if "kind" in node else _RECORD_OF_KEY.get(key, key)
    parts = {k: x if k == "classes" else _lifted(x, k, codec) for k, x in node.items()}
    if name != "unused_column":
        parts.pop("kind", None)
    if "habit" in parts:
        parts["format"] = parts.pop("habit")
    if "sites" in parts:
        name = "own_architecture"
    elif name == "category_column":
        parts.setdefault("folds_i", False)
    elif name == "backbone":
        del parts["sha256"]
        parts["graph"] = {"graph": "backbone.onnx"}
    elif name == "labels":
        classes = codec.decode({"labels": parts["classes"]})
        if (dtype := np.dtype(parts.pop("dtype"))).kind not in "biufO":  # text can be any size
            raise ValueError(f"its labels have the type {dtype}")
        parts["classes"] = codec.encode(classes.astype(dtype), "target", "classes")
    return {"record": name, "fields": parts}


def _labels(probabilities: Floats, labels: Ints, **_: Floats) -> HeldOutLabels:
    scores = nonconformity(probabilities, labels)
    pools = [*(scores[labels == i] for i in range(probabilities.shape[1])), scores]
    held_out = HeldOutLabels.of(probabilities, labels, Design.simple(len(labels)), coverage=0.9)
    return replace(held_out, sets=tuple(map(_exact, pools)))


def _regression(held_out: dict[str, Floats], widening: float, **others: Any) -> ValueTask:
    parameters = np.column_stack([held_out["center"], held_out["spread"]])
    task = Regression(temperature=widening, **others)
    return _with_exact_tails(task, [log_residuals(held_out["residuals"])], parameters)


def _histogram_regression(held_out: dict[str, Floats], widening: float, **others: Any) -> ValueTask:
    task = HistogramRegression(temperature=widening, **others)
    return _with_exact_tails(task, tail_scores(held_out["ranks"]), held_out["probabilities"])


def _with_exact_tails(task: ValueTask, scores: list[Floats], parameters: Floats) -> ValueTask:
    """`parameters` may be of only some of the rows that have `scores`."""
    tails, design = [*map(_exact, scores)], Design.simple(len(parameters))
    held_out = HeldOutValues.of(tails, parameters, task.dispersion(parameters), design)
    return replace(task, held_out=replace(held_out, count=len(scores[0])))


def _layer_distance(whitening: Whitening, floor: float | None = None) -> LayerDistance:
    return LayerDistance(np.arange(len(whitening.mean)), whitening, floor)


def _detector(ordinary: Floats, is_conformal: bool = False, **others: Any) -> Detector:
    """Format 1 ranked by a plain share."""
    thresholds = _exact(ordinary)
    p_values = (thresholds.misses - 1 + is_conformal) / (thresholds.rows + is_conformal)
    return Detector(thresholds=thresholds, p_values=p_values, **others)


def _exact(scores: Floats) -> Thresholds:
    """A threshold at every score, which no file may hold."""
    return Thresholds(len(scores), 1 + np.arange(len(scores)), with_slack(np.sort(scores)[::-1]))


def _with_rounded_thresholds(model: Model) -> Model:
    task, detector, share = model.task, model.detector, 1 - model.coverage
    if isinstance(task, Classification):
        sets = tuple(_rounded(each, share) for each in task.tallies.sets)
        task = replace(task, held_out=replace(task.tallies, sets=sets))
    elif isinstance(task, ValueTask):
        tails = task.held_out.tails
        tails = tuple(_rounded(each, share / len(tails), keeps_bar=True) for each in tails)
        task = replace(task, held_out=replace(task.held_out, tails=tails))
    thresholds = _rounded(detector.thresholds, model.false_alarm)
    p_values = detector.p_values[np.isin(detector.thresholds.misses, thresholds.misses)]
    detector = replace(detector, thresholds=thresholds, p_values=p_values)
    return replace(model, task=task, detector=detector)


def _rounded(exact: Thresholds, share: float, *, keeps_bar: bool = False) -> Thresholds:
    """Rounded as in a fit. With `keeps_bar`, the threshold for `share` of misses hardly moves."""
    if len(exact.bars) < exact.rows:  # `calibrate` has replaced them
        return exact
    rounded = Thresholds.of(exact.bars, Design.simple(exact.rows), share)
    if not keeps_bar or not exact.rows:
        return rounded
    asked = max(allowed_misses(exact.rows, 1 - share), 1)
    bar = math.ceil(exact.bars[asked - 1] / _KEPT_PRECISION) * _KEPT_PRECISION
    sides = np.maximum(rounded.bars, bar), np.minimum(rounded.bars, bar)
    return replace(rounded, bars=np.where(rounded.misses < asked, *sides))


def _without_stray_words(column: Any) -> Any:
    """The column without its words for a gap, which may be one row's. Any word is then a gap."""
    if column.kind in UNUSED_KINDS or not column.format.gaps:
        return column
    return replace(column, format=replace(column.format, gaps=(), has_lone_gaps=True))


def _without_lone_levels(model: Model, schema: TableSchema) -> dict[str, CategoryColumn]:
    """The columns in which the profile shows a level of one row, with that level's name withheld.

    Such a level keeps its code, for which the network has weights.
    """
    if not (profile := model.profile and model.profile.table):
        return {}
    withheld, start = {}, 0
    for column in schema.categories:
        counts = profile.tally.levels[start + 1 :][: len(column.levels)]
        start += column.cardinality
        if len(counts) <= _LONGEST_UNPOOLED and len(lone := np.flatnonzero(counts <= 1)):
            levels = tuple(
                f"(withheld {i})" if i in lone else x for i, x in enumerate(column.levels)
            )
            variants = tuple(x for x in column.variants if column.code_of(x) - 1 not in lone)
            remark = f"{len(levels)} levels"
            withheld[column.name] = replace(column, levels=levels, variants=variants, remark=remark)
    return withheld


# Each part of a network under its name in a checkpoint of format 1, and its name now.
_PARTS = {
    "gates": "body.input_block.gates",
    "blocks": "body.blocks",
    "head": "body.output_block",
    "posterior": "body.posterior",
    "stem.weight": "body.input_block.linear.weight",
    "stem.bias": "body.input_block.linear.bias",
    "shortcut": "body.input_block.shortcut",
    "stem": "body.input_block",
    "adapters": "body.adapters",
}


def lifted_snapshot(snapshot: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's stage under today's names. The optimisers of format 1 start afresh."""

    def renamed(key: str) -> str:
        for old, new in _PARTS.items():
            key = re.sub(rf"^(module/(network|averaged|best)\.){re.escape(old)}", rf"\1{new}", key)
        return re.sub(r"(body\.(input_block|blocks)\.\d+)\.(\d+\.)", r"\1.convs.\3", key)

    return {renamed(key): each for key, each in snapshot.items() if not key.startswith("optimiser")}
