"""A trained network with its draws frozen, and its pass over many rows in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

import numpy as np
import onnxruntime

from dubito.arrays import Array, Floats
from dubito.data.encoded import Encoded, EncodedTable, refusing_length, row_shapes
from dubito.predictive.domain import Domain
from dubito.predictive.mixture import Components, Mixture
from dubito.predictive.novelty.detector import SignalInputs
from dubito.predictive.task import Task
from dubito.sessions import open_session
from dubito.tracing import ROWS, Graph, Traced, declared, finished

CELLS_AT_ONCE = 4_000_000
"""The most cells in the largest array of a mixture."""

MOST_ROWS = 1000
"""The most rows in a chunk, which then fits the cache. A power of two would collide there."""

_HIDDEN_WIDTH = 64  # a guess at each component's activations inside the graph
_LARGEST_OUTPUT = 1e12

Record = TypeVar("Record")
"""[row, ...] arrays, nested in dataclasses, tuples or dicts."""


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
        domain: What it was trained on. Calibration sets this.
    """

    graph: bytes = field(repr=False)
    component_weights: Floats = field(repr=False)
    members: int
    feature_groups: tuple[int, ...] = ()
    domain: Domain = field(default_factory=Domain, repr=False)

    def run(self, inputs: Encoded) -> tuple[Components, Floats]:
        """The components and the features of one batch, all finite."""
        rows, given = len(inputs), self.domain.held(inputs).feeds()
        feeds = {name: given[name] for name in self._inputs}
        outputs, features = _run(self._session, ["outputs", "features"], feeds, inputs)
        return self.components(_tamed(outputs)[:, :rows]), _tamed(features)[:rows]

    def trace(self, inputs: Any, outputs: int) -> tuple[Components, Floats]:
        """`run`, on traced rows. The network gives so many `outputs` for each component."""
        feeds: dict[str, Any] = self.domain.held(inputs).feeds()
        block, rows = inputs.row_block, next(part for part in feeds.values() if all(part.shape))
        shapes = {
            "outputs": (len(self.component_weights), ROWS, outputs),
            "features": (ROWS, self._features),
        }
        if block == 1 or not rows.graph.pads:
            results = rows.graph.call(self.graph, feeds, shapes)
        else:
            padded = {name: part.padded(block, rows) for name, part in feeds.items()}
            results = [x.unpadded(rows) for x in rows.graph.call(self.graph, padded, shapes)]
        return self.components(finite(results[0])), finite(results[1])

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

    @property
    def _features(self) -> int:
        return sum(self.feature_groups) or int(self._session.get_outputs()[1].shape[1])

    @cached_property
    def _inputs(self) -> list[str]:
        return [port.name for port in self._session.get_inputs()]

    def __getstate__(self) -> dict[str, Any]:
        """The fields alone: a session cannot be pickled, and is rebuilt when needed."""
        return {part.name: getattr(self, part.name) for part in fields(self)}


@dataclass(frozen=True)
class Pass:
    """One chunk of rows after the network. Its arrays may be traced ones."""

    task: Task[Any]
    inputs: Encoded
    table: EncodedTable | None  # the inputs as distances see them, if they are a table
    components: Components
    features: Floats  # [row, feature]
    feature_groups: tuple[int, ...]
    rows: slice  # its place among all the rows

    @classmethod
    def of(
        cls,
        network: FrozenNetwork,
        task: Task[Any],
        inputs: Encoded,
        results: tuple[Components, Floats],
        rows: slice = slice(None),
    ) -> Self:
        """From the `results` of `network.run`, or the like of them in a graph."""
        (components, features), table = results, network.domain.timeless(inputs)
        if network.domain.region is not None and table is not None:
            remoteness = network.domain.region.remoteness(table)
            if not isinstance(remoteness, np.ndarray) or remoteness.any():  # a graph cannot tell
                components = replace(components, remoteness=remoteness)
        return cls(task, inputs, table, components, features, network.feature_groups, rows)

    @classmethod
    def traced(cls, network: FrozenNetwork, task: Task[Any], inputs: Encoded) -> Self:
        """The pass of traced rows, with the network written into their graph."""
        return cls.of(network, task, inputs, network.trace(inputs, task.outputs))

    @cached_property
    def mixture(self) -> Mixture[Any]:
        """The calibrated mixture."""
        return self.task.mixture(self.components)

    def signal_inputs(self) -> SignalInputs:
        """What the novelty signals look at."""
        return SignalInputs(
            self.features,
            self.mixture.disagreement(),
            self.mixture.uncertainty(),
            self.table,
            self.feature_groups,
            self.inputs.statistics,
        )


def passes(network: FrozenNetwork, task: Task[Any], inputs: Encoded) -> Iterator[Pass]:
    """The rows chunk by chunk; no rows give one empty chunk."""
    for rows, chunk in _chunks(network, task, inputs):
        yield Pass.of(network, task, chunk, network.run(chunk), rows)


@dataclass(eq=False)
class Formula(Generic[Record]):
    """A NumPy `function` of a pass, as one graph with the network.

    It is traced at its first use. The graph leaves out whatever the result does not need. The
    policy's few steps follow in NumPy, so that another option needs no new graph.
    """

    network: FrozenNetwork
    task: Task[Any]
    function: Callable[[Pass], Record]
    _compiled: Callable[[Encoded], Record] | None = None

    def __call__(self, inputs: Encoded) -> Record:
        """The result for all the rows."""
        run = self._compiled = self._compiled or self._compile(inputs)
        if len(inputs) <= 1:
            return run(inputs)
        return joined([run(chunk) for _, chunk in _chunks(self.network, self.task, inputs)])

    def _compile(self, example: Encoded) -> Callable[[Encoded], Record]:
        graph, outputs = Graph(pads=False), dict[str, Traced]()
        arrays = example.take(slice(0)).arrays()
        shapes = row_shapes(example, arrays)
        inputs = example.with_arrays(
            *(declared(graph, name, x.dtype, *shapes[name]) for name, x in arrays.items())
        )

        def place_of(value: Traced) -> int:
            outputs[f"result_{len(outputs)}"] = value
            return len(outputs) - 1

        places = mapped(place_of, self.function(Pass.traced(self.network, self.task, inputs)))
        session, names = open_session(finished(graph, outputs)), list(outputs)

        def run(chunk: Encoded) -> Record:
            rows, results = len(chunk), _run(session, names, chunk.arrays(), chunk)
            record: Record = mapped(lambda place: results[place][:rows], places)
            return record

        return run


def mapped(function: Callable[..., Any], *records: Any) -> Any:
    """Apply `function` to the matching arrays of the records, and keep their nesting."""
    first = records[0]
    if isinstance(first, int | np.ndarray):  # the commonest, and quick to tell
        return function(*records)
    if isinstance(first, dict):
        return {name: mapped(function, *(record[name] for record in records)) for name in first}
    if isinstance(first, tuple):
        return tuple(mapped(function, *parts) for parts in zip(*records, strict=True))
    if is_dataclass(first):
        return type(first)(**mapped(function, *map(vars, records)))  # type: ignore[misc]
    return function(*records)


def joined(records: Sequence[Record]) -> Record:
    """One record with the rows of all, end to end."""
    if len(records) == 1:
        return records[0]
    whole: Record = mapped(lambda *parts: np.concatenate(parts), *records)
    return whole


def finite(values: Floats) -> Floats:
    """With 0 for NaN and huge values clipped, since wild inputs may overflow a network."""
    return np.where(np.isnan(values), 0, np.clip(values, -_LARGEST_OUTPUT, _LARGEST_OUTPUT))


def _tamed(values: Floats) -> Floats:
    """`finite`, after a quick test of whether it is needed."""
    return values if np.vdot(values, values) <= _LARGEST_OUTPUT**2 else finite(values)


def _run(
    session: onnxruntime.InferenceSession, names: list[str], feeds: dict[str, Array], rows: Encoded
) -> list[Array]:
    """The outputs of these `names`. They may have more rows than `rows`, whose arrays are `feeds`.

    A graph gets whole blocks of rows, so that a row's answer has the same bits in any batch. The
    last row is repeated, since a made-up one might send the graph down a branch that no row needs.
    """
    count, block = len(rows), rows.row_block
    if not count:  # the user's own network may refuse an empty batch
        feeds = {name: np.zeros((block, *x.shape[1:]), x.dtype) for name, x in feeds.items()}
    elif lacking := -count % block:
        repeated = np.arange(count + lacking)
        feeds = {name: x.take(repeated, 0, mode="clip") for name, x in feeds.items()}
    try:
        results: list[Array] = session.run(names, feeds)
    except Exception:
        with refusing_length(rows):  # entered only now, to spare a call that succeeds
            raise
    return results


def _chunks(
    network: FrozenNetwork, task: Task[Any], inputs: Encoded
) -> Iterator[tuple[slice, Encoded]]:
    """As many rows at a time as fit in bounded memory, and their positions."""
    per_row = len(network.component_weights) * max(task.width, _HIDDEN_WIDTH)
    size, count = min(max(CELLS_AT_ONCE // per_row, 1), inputs.batch_size, MOST_ROWS), len(inputs)
    for start in range(0, max(count, 1), size):
        rows = slice(start, start + size)
        yield rows, inputs if count <= size else inputs.take(rows)
