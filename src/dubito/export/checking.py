"""Comparing an exported graph's answers with the model's."""

from typing import Any

import numpy as np
import onnx

from dubito.arrays import Array, Bools
from dubito.data.encoded import Encoded
from dubito.data.targets import Labels
from dubito.errors import ExportError
from dubito.predictive.policy import Policy
from dubito.runtime.model import Model
from dubito.sessions import open_session
from dubito.tracing.traced import as_tensor

_TOLERANCE = 1e-3  # of a column's size. Usually the two agree to 1e-6
_THRESHOLDED = ("prediction", "prediction_set", "novelty", "novelty_columns", "decision")
_QUANTILES = ("lower", "upper", "q_")  # these jump between whole numbers
_TIES = 0.01  # share of rows that rounding may put on the other side of a threshold


def check_export(content: bytes, feeds: dict[str, Array], expected: dict[str, Array]) -> None:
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


def expected_outputs(model: Model, inputs: Encoded, policy: Policy) -> dict[str, Array]:
    """The columns of `assess` and any probabilities, with labels and sets as a graph gives them."""
    outputs, summary = model.answers(inputs, policy)
    if not isinstance(model.target, Labels):
        return outputs
    labels, sets = model.target.classes.tolist(), outputs["prediction_set"]
    return outputs | {
        "prediction": as_tensor(outputs["prediction"]),
        "prediction_set": np.array([[label in chosen for label in labels] for chosen in sets]),
        "probabilities": summary.probabilities,
    }


def _agree(found: Array, wanted: Any) -> Bools:
    """[row]"""
    if found.ndim > wanted.ndim:  # names, padded with empty text
        return np.array([_same_names(*pair) for pair in zip(found, wanted, strict=True)])
    if wanted.dtype.kind == "f":
        same = np.isclose(found, wanted, _TOLERANCE, _TOLERANCE * np.median(abs(wanted)) + 1e-6)
    else:
        same = found == wanted
    return np.asarray(same.reshape(len(same), -1).all(axis=1))


def _same_names(padded: Array, wanted: tuple[str, ...]) -> bool:
    """Rounding orders equally strange columns, and so chooses among them when the list is full."""
    found, named = set(filter(None, padded)), set(filter(None, wanted))
    return found == named or (len(wanted) == len(padded) and not found.isdisjoint(named))


def _failure(fault: str) -> ExportError:
    return ExportError(
        f"The exported graph {fault}, so nothing was written. Upgrade onnx and onnxruntime. If "
        "that does not help, this is a fault in dubito: serve the model file instead."
    )
