"""Applying a NumPy formula to what a network gives, inside the network's graph where that pays."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from operator import itemgetter
from typing import Any, Generic, TypeVar

import numpy as np

from dubito.arrays import Array
from dubito.data.encoded import Encoded
from dubito.predictive.task import Task
from dubito.runtime.network import FrozenNetwork
from dubito.runtime.passes import Pass, chunks, one_pass
from dubito.sessions import open_session

Result = TypeVar("Result")


@dataclass(eq=False)
class Formula(Generic[Result]):
    """A `function` of a pass, whose result is [row, ...] arrays, nested in tuples or dataclasses.

    On images it is traced at its first use, and then runs as one graph with the network, less
    whatever it does not need. A table stays in NumPy. There the work on remote rows can be skipped
    for the others, and a row that ties with a held-out one is rounded as that one was.
    """

    network: FrozenNetwork
    task: Task[Any]
    function: Callable[[Pass], Result]
    _compiled: Callable[[Encoded], Result | None] | None = None

    def __call__(self, inputs: Encoded) -> Iterator[tuple[Encoded, Result]]:
        """Each chunk of the rows, and its result."""
        for _, chunk in chunks(self.network, self.task, inputs):
            result = None
            if chunk.table is None and len(chunk):
                self._compiled = self._compiled or self._compile(chunk)
                result = self._compiled(chunk)
            if result is None:
                result = self.function(one_pass(self.network, self.task, chunk))
            yield chunk, result

    def _compile(self, example: Encoded) -> Callable[[Encoded], Result | None]:
        """The graph does not guard against overflow, which is rare. It then gives None."""
        from dubito.tracing.graph import Graph  # onnx is slow to import, and tables do without it
        from dubito.tracing.traced import ROWS, Traced, declared, tensor_type

        graph, network, ports = Graph(), self.network, list[str]()
        feeds = {n: declared(graph, n, x.dtype, *x.shape[1:]) for n, x in example.feeds().items()}
        names = graph.include(network.graph, {name: name for name in feeds})
        shapes = {
            "outputs": [len(network.component_weights), ROWS, self.task.outputs],
            "features": [ROWS, sum(network.feature_groups)],
        }
        outputs, features = (Traced.of(graph, names[n], np.float32, shapes[n]) for n in shapes)
        mixture = self.task.mixture(network.components(outputs))

        def output(value: Traced) -> Callable[[list[Array]], Any]:
            ports.append(f"result_{len(ports)}")
            graph.output(ports[-1], value.name, ["row", *value.shape[1:]], tensor_type(value.dtype))
            return itemgetter(len(ports) - 1)

        inputs = type(example)(*feeds.values())
        traced = Pass(slice(None), None, mixture, features, network.feature_groups, inputs)
        rebuilt = _builder(self.function(traced), output)
        session = open_session(graph.serialise())

        def run(chunk: Encoded) -> Result | None:
            arrays = session.run(ports, chunk.feeds())
            cells = np.concatenate(arrays, axis=None)
            return rebuilt(arrays) if math.isfinite(np.vdot(cells, cells)) else None

        return run


def _builder(nested: Any, of_leaf: Callable[[Any], Any]) -> Callable[[list[Array]], Any]:
    """A function that puts the graph's outputs in the places of the traced arrays."""
    if isinstance(nested, tuple):
        parts = [_builder(part, of_leaf) for part in nested]
        return lambda arrays: tuple([part(arrays) for part in parts])
    if is_dataclass(nested):
        kind: Any = type(nested)
        values = _builder(tuple(getattr(nested, part.name) for part in fields(nested)), of_leaf)
        return lambda arrays: kind(*values(arrays))
    leaf: Callable[[list[Array]], Any] = of_leaf(nested)
    return leaf
