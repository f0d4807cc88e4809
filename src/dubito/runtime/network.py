"""A trained network with its draws frozen, run by ONNX Runtime."""

import os
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
import onnxruntime

from dubito.arrays import Array, Floats
from dubito.data.encoded import Encoded
from dubito.predictive.mixture import Components

_LARGEST_OUTPUT = 1e12


@dataclass(frozen=True, eq=False)
class FrozenNetwork:
    """A deterministic function from encoded rows to the components of a mixture.

    Attributes:
        graph: A self-contained ONNX model. It takes `images` [row, height, width, channel], or
            `numbers` [row, number] and `codes` [row, category] unless they have no columns, and
            gives `outputs` [component, row, output] and `features` [row, feature].
        component_weights: [component], member by member; the same within every member.
        members: Ensemble members or folds.
        parameters: The trained weights. Prediction does not use them.
        feature_groups: The widths of consecutive parts of `features`, from the earliest layer to
            the last. Empty means one part.
    """

    graph: bytes = field(repr=False)
    component_weights: Floats = field(repr=False)
    members: int
    parameters: dict[str, Array] = field(repr=False)
    feature_groups: tuple[int, ...] = ()

    def run(self, inputs: Encoded) -> tuple[Components, Floats]:
        """The components and the features of one batch, all finite."""
        rows = len(inputs)
        given = inputs.feeds()
        feeds = {name: _padded(given[name], inputs.row_block) for name in self._inputs}
        outputs, features = self._session.run(["outputs", "features"], feeds)
        weights = np.asarray(self.component_weights, dtype=np.float64)
        components = Components(_finite(outputs[:, :rows]), weights / weights.sum(), self.members)
        return components, _finite(features[:rows])

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # faults arrive as exceptions; do not print them too
        options.intra_op_num_threads = _threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.load_model_format", "ONNX")
        return onnxruntime.InferenceSession(
            self.graph, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )

    @cached_property
    def _inputs(self) -> list[str]:
        return [port.name for port in self._session.get_inputs()]

    def __getstate__(self) -> dict[str, Any]:
        """The fields alone: a session cannot be pickled, and is rebuilt when needed."""
        return {part.name: getattr(self, part.name) for part in fields(self)}


def _threads() -> int:
    """ONNX Runtime's default counts the host's cores and ignores the usual limits."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal():
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0


def _padded(values: Array, block: int) -> Array:
    """Whole blocks of rows, and at least one."""
    blocks = max(-(-len(values) // block), 1)
    padded = np.zeros((blocks * block, *values.shape[1:]), values.dtype)
    padded[: len(values)] = values
    return padded


def _finite(values: Floats) -> Floats:
    bounded: Floats = np.clip(values, -_LARGEST_OUTPUT, _LARGEST_OUTPUT)
    bounded[np.isnan(bounded)] = 0.0
    return bounded
