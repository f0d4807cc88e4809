"""A trained network with its draws frozen, run by ONNX Runtime."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
import onnxruntime

from dubito.arrays import Array, Floats
from dubito.data.encoded import Encoded
from dubito.predictive.mixture import Components
from dubito.runtime.domain import Domain
from dubito.sessions import open_session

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
        feature_groups: The widths of consecutive parts of `features`, from the earliest layer to
            the last. Empty means one part.
        domain: What it was trained on. `Model.assemble` sets this.
    """

    graph: bytes = field(repr=False)
    component_weights: Floats = field(repr=False)
    members: int
    feature_groups: tuple[int, ...] = ()
    domain: Domain = field(default_factory=Domain, repr=False)

    def run(self, inputs: Encoded) -> tuple[Components, Floats]:
        """The components and the features of one batch, all finite."""
        rows = len(inputs)
        given = self.domain.held(inputs).feeds()
        feeds = {name: _padded(given[name], inputs.row_block) for name in self._inputs}
        outputs, features = self._session.run(["outputs", "features"], feeds)
        return self.components(_tamed(outputs)[:, :rows]), _tamed(features)[:rows]

    def components(self, outputs: Floats) -> Components:
        """The graph's `outputs`, with their weights."""
        return Components(outputs, self._shares, self.members)

    @cached_property
    def _shares(self) -> Floats:
        weights = np.asarray(self.component_weights, dtype=np.float64)
        return weights / np.sum(weights)

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        return open_session(self.graph)

    @cached_property
    def _inputs(self) -> list[str]:
        return [port.name for port in self._session.get_inputs()]

    def __getstate__(self) -> dict[str, Any]:
        """The fields alone: a session cannot be pickled, and is rebuilt when needed."""
        return {part.name: getattr(self, part.name) for part in fields(self)}


def finite(values: Floats) -> Floats:
    """Wild inputs may overflow a network. What follows it needs numbers."""
    return np.where(np.isnan(values), 0, np.clip(values, -_LARGEST_OUTPUT, _LARGEST_OUTPUT))


def _tamed(values: Floats) -> Floats:
    return values if np.vdot(values, values) <= _LARGEST_OUTPUT**2 else finite(values)


def _padded(values: Array, block: int) -> Array:
    """Whole blocks of rows, and at least one."""
    rows = len(values)
    if rows and not rows % block:
        return np.ascontiguousarray(values)
    padded = np.zeros((rows + block - rows % block, *values.shape[1:]), values.dtype)
    padded[:rows] = values
    return padded
