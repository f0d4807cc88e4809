"""Running the network over many rows in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import numpy as np

from dubito.arrays import Array, Floats, Ints
from dubito.data.encoded import Encoded, EncodedTable
from dubito.predictive.mixture import Components, Mixture
from dubito.predictive.novelty.signal import Evidence
from dubito.predictive.task import Task
from dubito.runtime.network import FrozenNetwork

_CELLS = 4_000_000  # in the largest array of one chunk
_MOST_ROWS = 4040  # at a power of two, the columns of a transposed array collide in the cache
_HIDDEN_WIDTH = 64  # a guess at each component's activations inside the graph

Record = TypeVar("Record")

StandIn = Callable[[Encoded], Floats]
"""-> [member, row, output] in place of a network's components."""


@dataclass(frozen=True)
class Pass:
    """One chunk of rows after the network."""

    rows: slice
    table: EncodedTable | None  # the inputs as distances see them, if they are a table
    mixture: Mixture[Any]
    features: Floats  # [row, feature]
    feature_groups: tuple[int, ...]
    inputs: Encoded

    def evidence(self) -> Evidence:
        """What the novelty signals look at."""
        return Evidence(
            self.features,
            self.mixture.disagreement(),
            self.mixture.uncertainty(),
            self.table,
            self.feature_groups,
            self.inputs.statistics,
        )


def passes(
    network: FrozenNetwork,
    task: Task[Any],
    inputs: Encoded,
    members: Ints | None = None,
    remoteness: Floats | None = None,
    stand_in: StandIn | None = None,
) -> Iterator[Pass]:
    """The rows chunk by chunk; no rows give one empty chunk.

    With `members` [row, repeat], each row's mixture has only those members. `remoteness` [row]
    replaces the network's own measure, to which every training row is near.
    """
    for rows, chunk in chunks(network, task, inputs):
        own = None if members is None else members[rows]
        known = None if remoteness is None else remoteness[rows]
        yield replace(one_pass(network, task, chunk, own, known, stand_in), rows=rows)


def chunks(
    network: FrozenNetwork, task: Task[Any], inputs: Encoded
) -> Iterator[tuple[slice, Encoded]]:
    """As many rows at a time as fit in bounded memory, and their positions."""
    per_row = len(network.component_weights) * max(task.outputs, _HIDDEN_WIDTH)
    size, count = min(max(_CELLS // per_row, 1), inputs.batch_size, _MOST_ROWS), len(inputs)
    for start in range(0, max(count, 1), size):
        rows = slice(start, start + size)
        yield rows, inputs if count <= size else inputs.take(rows)


def one_pass(
    network: FrozenNetwork,
    task: Task[Any],
    chunk: Encoded,
    members: Ints | None = None,
    remoteness: Floats | None = None,
    stand_in: StandIn | None = None,
) -> Pass:
    """As `passes`, for a single chunk."""
    components, features = network.run(chunk)
    if stand_in is not None:
        outputs = stand_in(chunk)
        components = Components(outputs, np.full(len(outputs), 1 / len(outputs)), len(outputs))
    if members is not None:
        components = components.of_members(members)
    table = network.domain.timeless(chunk)
    remote = network.domain.remoteness(table) if remoteness is None else remoteness
    if remote is not None and remote.any():
        components = replace(components, remoteness=remote)
    mixture = task.mixture(components)
    return Pass(slice(None), table, mixture, features, network.feature_groups, chunk)


def whole_mixture(chunks: Iterable[Pass]) -> Mixture[Any]:
    """The mixture of all the rows at once. Its size grows with rows times components."""
    mixtures = [chunk.mixture for chunk in chunks]
    return mixtures[0].followed_by(mixtures[1:])


def joined_records(records: Sequence[Record]) -> Record:
    """Dataclasses of [row, ...] arrays, end to end."""
    if len(records) == 1:
        return records[0]
    first: Any = records[0]
    parts = [
        {part.name: getattr(record, part.name) for part in fields(first)} for record in records
    ]
    joined: Record = replace(first, **joined_columns(parts))
    return joined


def joined_columns(parts: Sequence[dict[str, Array]]) -> dict[str, Array]:
    """Named [row, ...] arrays, end to end."""
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
