"""The model's own code as a graph up to the decision, and the check that an export agrees."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from dubito.arrays import Array, Bools, looked_up, where_needed
from dubito.data.encoded import Encoded
from dubito.errors import DubitoWarning, ExportError
from dubito.predictive.policy import Policy
from dubito.runtime.assessing import Scored, decided
from dubito.runtime.model import Model
from dubito.runtime.network import Pass
from dubito.sessions import open_session
from dubito.tracing import as_tensor

_TOLERANCE = 1e-3  # of a column's size. Usually the two agree to 1e-6
_THRESHOLDED = ("prediction", "label", "prediction_set", "novelty", "novelty_columns", "decision")
_QUANTILES = ("lower", "upper", "q_")  # these jump between whole numbers
_TIES = 0.01  # share of rows that rounding may put on the other side of a threshold


def traced_answers(model: Model, inputs: Encoded, policy: Policy) -> dict[str, Any]:
    """The columns of `assess` and any probabilities, for traced rows of its `full_schema`."""
    inputs, levels = model.split(inputs)
    detector, rows = model.detector, Pass.traced(model.network, model.task, inputs)
    scored = Scored.of(detector, rows)
    summary, scores = scored.summary, scored.novelty_scores
    ranks = detector.ranks(scores, levels)
    zeros = np.zeros_like(ranks[:, None], int)
    if rows.table is None:
        named = looked_up(zeros, np.array([None]))
    else:
        names = detector.column_names(rows.table)
        worst = detector.worst_places(rows.table, scored.measures)
        none = zeros + np.full(worst.shape[1], len(names) - 1)
        named = looked_up(where_needed(policy.unfamiliar(ranks), lambda: worst, none), names)
    novelty = {"novelty_score": scores, "novelty": ranks, "novelty_columns": named}
    # `expected_answers` gives the same warnings.
    with warnings.catch_warnings(action="ignore", category=DubitoWarning):
        answers = decided(model.task, summary, novelty, policy, levels)
    return answers | ({"probabilities": summary.probabilities} if model.target.labels else {})


def expected_answers(model: Model, inputs: Encoded, policy: Policy) -> dict[str, Array]:
    """The columns of `assess` and any probabilities, with labels and sets as a graph gives them."""
    inputs, levels = model.split(inputs)
    model.check_subgroups(policy)
    outputs, summary = model.answers(inputs, policy, levels)
    if not model.target.labels:
        return outputs
    labels, sets = model.target.labels, outputs["prediction_set"]
    return outputs | {
        "prediction": as_tensor(outputs["prediction"]),
        "prediction_set": np.array([[label in chosen for label in labels] for chosen in sets]),
        "probabilities": summary.probabilities,
    }


def check_onnx(content: bytes, feeds: dict[str, Array], expected: dict[str, Array]) -> None:
    """Raise unless the graph is valid and gives `expected`, for all the rows and for a lone one."""
    try:
        onnx.checker.check_model(content)
        session = open_session(content)
        parts = [
            session.run(list(expected), {name: cells[part] for name, cells in feeds.items()})
            for part in (slice(1), slice(1, None))
        ]
    except Exception as error:  # the errors of ONNX and ONNX Runtime share no other base
        raise failure("graph", f"does not run ({error})") from error
    found = {name: np.concatenate(pieces) for name, *pieces in zip(expected, *parts, strict=True)}
    check_answers("graph", found, expected)


def check_answers(what: str, found: Mapping[str, Array], expected: Mapping[str, Array]) -> None:
    """Raise unless they agree, but for a few rows that lie on a threshold."""
    for name, wanted in expected.items():
        differing, rows = int((~_agree(found[name], wanted)).sum()), len(wanted)
        may_tie = name in _THRESHOLDED or name.startswith(_QUANTILES)
        if differing > (np.ceil(_TIES * rows) if may_tie else 0):
            raise failure(what, f"differs from the model in {name!r} on {differing} of {rows} rows")


def failure(what: str, fault: str) -> ExportError:
    """The refusal of an exported "graph" or "C"."""
    remedy = "Upgrade onnx and onnxruntime" if what == "graph" else "Set CC to another compiler"
    return ExportError(
        f"The exported {what} {fault}, so nothing was written. {remedy}. If that does not help, "
        "this is a fault in dubito: serve the model file instead."
    )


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
