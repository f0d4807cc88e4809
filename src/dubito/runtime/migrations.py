"""Model files of formats 1 and 2, which held a score for every held-out row.

They open with their thresholds exact, and so answer as they did. Saving cleans them.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from dubito.arrays import Floats, Ints
from dubito.data.columns import CategoryColumn, Column, DateColumn, NumberColumn
from dubito.data.names import listed
from dubito.data.schema import TableSchema
from dubito.predictive.bins import Bins
from dubito.predictive.conformal import Thresholds
from dubito.predictive.design import Design
from dubito.predictive.held_out_labels import HeldOutLabels, nonconformity
from dubito.predictive.histogram import HeldOutBins, HistogramRegression, tail_scores
from dubito.predictive.novelty.detector import Detector
from dubito.predictive.policy import warn
from dubito.predictive.regression import HeldOutValues, Regression, log_residuals
from dubito.predictive.transform import TargetTransform
from dubito.runtime.archive import FORMAT
from dubito.runtime.model import Model

UNUSED_WEIGHTS = "weights.safetensors"
"""A member that prediction never read."""

_LONGEST_UNPOOLED = 32  # levels. A longer category already kept none that one row had


def older_records(version: int) -> dict[str, Callable[..., Any]]:
    """What makes today's record from the fields that this format has."""
    if version > 2:
        return {}
    return {
        "held_out_labels": _labels,
        "held_out_values": dict,
        "held_out_bins": dict,
        "regression": _regression,
        "histogram_regression": _histogram_regression,
        "detector": _detector,
    }


def cleaned(model: Model) -> Model:
    """The model as a file may hold it. One of today's is unchanged."""
    if model.version == FORMAT:
        return model
    task, detector = model.task.coarse(model.coverage), model.detector.coarse(model.false_alarm)
    model = _without_lone_levels(replace(model, task=task, detector=detector, version=FORMAT))
    if not isinstance(schema := model.schema, TableSchema):
        return model
    return replace(model, schema=replace(schema, columns=tuple(map(_unquoted, schema.columns))))


def _unquoted(column: Column) -> Column:
    """The stray words among its numbers, each perhaps one row's, are still read as gaps."""
    if not isinstance(column, NumberColumn | DateColumn) or not column.format.gaps:
        return column
    return replace(column, format=replace(column.format, gaps=(), has_lone_gaps=True))


def _without_lone_levels(model: Model) -> Model:
    """The model without the name of any level that its profile shows one row to have."""
    schema, profile = model.schema, model.profile and model.profile.table
    if not isinstance(schema, TableSchema) or not profile:
        return model
    renamed, start = dict[str, CategoryColumn](), 0
    for column in schema.categories:
        counts = profile.tally.levels[start + 1 :][: len(column.levels)]
        start += column.cardinality
        if len(counts) <= _LONGEST_UNPOOLED and (is_lone := counts <= 1).any():
            renamed[column.name] = _withheld(column, np.flatnonzero(is_lone))
    if renamed:
        warn(
            f"In {listed(list(renamed))}, the model named values that one training row had. They "
            "are left out of what is written, which takes them for new values."
        )
    columns = tuple(renamed.get(column.name, column) for column in schema.columns)
    quoting = tuple(f"Column {name!r} has" for name in renamed)  # such notes name levels
    notes = tuple(note for note in model.record.notes if not note.startswith(quoting))
    record = replace(model.record, notes=notes)
    return replace(model, schema=replace(schema, columns=columns), record=record)


def _withheld(column: CategoryColumn, lone: Ints) -> CategoryColumn:
    """Each keeps its code, for which the network has weights."""
    levels = [f"(withheld {i})" if i in lone else text for i, text in enumerate(column.levels)]
    variants = tuple(text for text in column.variants if column.code_of(text) - 1 not in lone)
    return replace(column, levels=tuple(levels), variants=variants, remark=f"{len(levels)} levels")


def _labels(probabilities: Floats, labels: Ints, **_: Floats) -> HeldOutLabels:
    scores = nonconformity(probabilities, labels)
    pools = [*(scores[labels == i] for i in range(probabilities.shape[1])), scores]
    held_out = HeldOutLabels.of(probabilities, labels, Design.simple(len(labels)), coverage=0.9)
    return replace(held_out, sets=tuple(map(Thresholds.exact, pools)))


def _regression(
    transform: TargetTransform, held_out: dict[str, Floats], **others: Any
) -> Regression:
    residuals = Thresholds.exact(log_residuals(held_out["residuals"]))
    rows = held_out["center"], held_out["spread"], np.ones(residuals.rows)
    return Regression(transform, held_out=HeldOutValues.of(residuals, *rows, transform), **others)


def _histogram_regression(
    bins: Bins, held_out: dict[str, Floats], **others: Any
) -> HistogramRegression:
    ranks, probabilities = held_out["ranks"], held_out["probabilities"]
    tails = map(Thresholds.exact, tail_scores(ranks))
    kept = HeldOutBins.of(len(ranks), tails, probabilities, np.ones(len(probabilities)), bins)
    return HistogramRegression(bins, held_out=kept, **others)


def _detector(ordinary: Floats, is_conformal: bool = False, **others: Any) -> Detector:
    """Format 1 ranked by a plain share."""
    thresholds = Thresholds.exact(ordinary)
    p_values = (thresholds.misses - 1 + is_conformal) / (thresholds.rows + is_conformal)
    return Detector(thresholds=thresholds, p_values=p_values, **others)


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
