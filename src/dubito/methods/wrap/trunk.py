"""The user's network as an ONNX graph that also shows what goes on inside it."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple, final

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper, version_converter

from dubito.arrays import Floats, Ints
from dubito.data.encoded import Encoded, EncodedImages, EncodedTensors, row_shapes
from dubito.data.tensors import EXAMPLE_ROWS, MASK
from dubito.errors import InputError
from dubito.fit.intake import inputs_of
from dubito.methods.wrap.anatomy import Anatomy, Cut
from dubito.runtime.network import mapped
from dubito.sessions import check_graph, open_session
from dubito.tracing import INNER, ROWS, Graph, Traced, declared, tensor_type

_OPSET = 18
_WEIGHTS = f"{INNER}weights{INNER}"
_VARIES = -2  # in a shape: a length that depends on the rows, and is not their number


class Inside(NamedTuple):
    """What some rows give, as float32. The arrays may be traced ones."""

    outputs: Floats  # [row, output]
    last: Floats  # [row, feature] what the last layer reads; or the outputs and any raw columns
    blocks: tuple[Floats, ...]  # each [row, feature]
    misses: tuple[Floats, ...]  # for each lookup, [row, 1] whether an index was out of range

    def take(self, rows: Ints) -> "Inside":
        """The rows at these positions."""
        return Inside(*mapped(lambda part: part[rows], tuple(self)))

    def for_novelty(self) -> list[Floats]:
        """The blocks, and one feature that is 0 unless some index was out of range."""
        return [*self.blocks, *([reduce(np.maximum, self.misses)] if self.misses else [])]


def example_of(rows: Encoded) -> Encoded:
    """A few rows of one shape."""
    if isinstance(rows, EncodedTensors):
        return rows.typical(EXAMPLE_ROWS).padded()
    return rows.take(slice(EXAMPLE_ROWS))


def network_inputs(rows: Encoded) -> list[Any]:
    """As the user's network takes them: images as [row, channel, height, width] from 0 to 1."""
    feeds = list(rows.feeds().values())
    if isinstance(rows, EncodedImages):
        return [feeds[0].transpose(0, 3, 1, 2).astype(np.float32) / 255]
    return feeds


@final
class Trunk:
    """Graphs are put together without the weights, which are copied in only at the end."""

    def __init__(
        self,
        model: onnx.ModelProto,
        example: Encoded,
        names: Sequence[str],
        *,
        has_classes: bool,
        padding: int | None = None,
    ) -> None:
        """`example` is three rows, whose inputs have these `names`. `padding` is that token."""
        model = _standard(model)
        ports = inputs_of(model.graph, names)
        self.example, self.ports, self.padding = example, [x.name for x in ports], padding
        self.mask = list(names).index(MASK) if MASK in names else None
        self.anatomy = anatomy = Anatomy.of(model.graph, self.ports, has_classes=has_classes)
        read = {name for node in anatomy.nodes for name in node.input}
        self._weights = [tensor for tensor in model.graph.initializer if tensor.name in read]
        ports += [onnx.ValueInfoProto(name=tensor.name) for tensor in self._weights]
        graph = helper.make_graph(anatomy.nodes, "network", ports, [])
        for node in graph.node:  # an exporter's remarks hold the user's paths
            node.ClearField("doc_string")
            node.ClearField("metadata_props")
        opsets = [helper.make_opsetid("", _OPSET), *model.opset_import]
        body = helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version)
        self._body = body.SerializeToString()
        check_graph(self._body)
        self.shapes = self._measured()

    @property
    def has_last_layer(self) -> bool:
        """Whether a dense layer makes the answer from one vector for each row."""
        return (last := self.anatomy.last) is not None and self._is_vector(last.input[0])

    def width(self, layer: onnx.NodeProto) -> int:
        """The channels that it gives."""
        return self.shapes[next(filter(None, layer.output))][1 if layer.op_type == "Conv" else -1]

    def __call__(self, rows: Encoded) -> Inside:
        """Of one batch."""
        outputs, last, *others = self._session.run(None, rows.feeds())
        blocks = len(others) - len(self.anatomy.lookups)
        return Inside(outputs, last, tuple(others[:blocks]), tuple(others[blocks:]))

    def graph(self, results: Callable[[Inside], dict[str, Any]]) -> bytes:
        """A whole model whose outputs are these traced `results`."""
        vars(self).pop("_session", None)  # which holds the weights once more
        graph = Graph()
        for name, value in results(self._inside(graph)).items():
            shape = ["row" if n == ROWS else n for n in value.shape]
            graph.output(name, value.name, shape, tensor_type(value.dtype))
        model = onnx.load_from_string(graph.serialise())
        for tensor in self._weights:
            copy = model.graph.initializer.add()
            copy.CopyFrom(tensor)
            copy.name = _WEIGHTS + tensor.name
        content: bytes = model.SerializeToString()
        return content

    @cached_property
    def _session(self) -> Any:
        def everything(inside: Inside) -> dict[str, Any]:
            parts = (inside.outputs, inside.last, *inside.blocks, *inside.misses)
            return {f"part_{i}": part for i, part in enumerate(parts)}

        return open_session(self.graph(everything))

    def _called(self, graph: Graph, values: Sequence[str]) -> tuple[list[Any], dict[str, str]]:
        """Adds the network. -> its inputs, and the names that these values of it then have."""
        arrays = self.example.feeds()
        shapes = row_shapes(self.example, arrays)
        fed = (declared(graph, name, x.dtype, *shapes[name]) for name, x in arrays.items())
        inputs = network_inputs(self.example.with_arrays(*fed))
        given = {w.name: Traced.of(graph, _WEIGHTS + w.name, np.float32, ()) for w in self._weights}
        given |= zip(self.ports, inputs, strict=True)
        inner = graph.call(self._body, given, dict.fromkeys(values, ()))
        names = dict(zip(dict.fromkeys(values), (value.name for value in inner), strict=True))
        return inputs, names | {name: value.name for name, value in given.items()}

    def _measured(self) -> dict[str, list[int]]:
        """The shapes of the values that matter. Shape inference loses track of the rows."""
        anatomy, graph = self.anatomy, Graph()
        layers = (*anatomy.layers, *(cut.layer for cut in anatomy.cuts))
        values = [
            *anatomy.answers,
            *(cut.value for cut in anatomy.cuts),
            *(lookup.miss for lookup in anatomy.lookups),
            *(next(filter(None, layer.output)) for layer in layers),
            *(anatomy.last.input[:1] if anatomy.last else ()),
        ]
        _, names = self._called(graph, values)
        for i, value in enumerate(values):
            shape = graph.op("Shape", names[value])
            graph.output(f"shape_{i}", shape, [f"rank_{i}"], tensor_type(np.int64))
        # As inputs, the weights are neither copied into a session nor laid out by it.
        model = onnx.load_from_string(graph.serialise())
        weights = {_WEIGHTS + w.name: numpy_helper.to_array(w) for w in self._weights}
        for name, x in weights.items():
            model.graph.input.append(
                helper.make_tensor_value_info(name, tensor_type(x.dtype), x.shape)
            )
        session = open_session(model.SerializeToString())
        two, three = (
            session.run(None, self.example.take(slice(n)).feeds() | weights) for n in (2, 3)
        )

        def length(a: int, b: int) -> int:
            return a if a == b else ROWS if (a, b) == (2, 3) else _VARIES

        both = zip(values, two, three, strict=True)
        return {value: [*map(length, a.tolist(), b.tolist())] for value, a, b in both}

    def _is_vector(self, value: str) -> bool:
        shape = self.shapes[value]
        return shape[:1] == [ROWS] and sum(n != 1 for n in shape[1:]) <= 1 and min(shape) == ROWS

    def _inside(self, graph: Graph) -> Inside:
        anatomy, op = self.anatomy, graph.op
        inputs, names = self._called(graph, list(self.shapes))

        def floats(name: str, width: int) -> Any:
            flat = op("Reshape", op("Cast", name, to=tensor_type(np.float32)), [-1, width])
            return Traced.of(graph, flat, np.float32, [ROWS, width])

        def vector(value: str) -> Any:
            return floats(names[value], math.prod(self.shapes[value][1:]))

        first, *spread = anatomy.answers
        if not self._is_vector(first):
            raise InputError(
                f"The network's output has {len(self.shapes[first])} axes. dubito predicts one "
                "label or one number for each row, and not for each pixel or token. Pool over any "
                "other axis, so that it is [row, class] or [row]."
            )
        spread = [x for x in spread if self.shapes[x] in ([ROWS], [ROWS, 1])]
        outputs, cuts = np.hstack([*map(vector, [first, *spread])]), anatomy.cuts
        if anatomy.last and self.has_last_layer:
            last = vector(anatomy.last.input[0])  # which stands for the last block too
            cuts = [cut for cut in cuts if cut.layer != anatomy.last][:-1]
        else:
            tables = (x for x, is_free in zip(inputs, self._are_free, strict=True) if not is_free)
            columns = [x for x in tables if x.ndim == 2 and x.dtype.kind == "f"]
            last = np.hstack([outputs, *(x.astype(np.float32) for x in columns)])
        # Foreign inputs differ most plainly in the first blocks: 1, 2, 4 and so on.
        tapped = (cut for i, cut in enumerate(cuts, start=1) if i.bit_count() == 1)
        pooled = (self._pooled(graph, cut, names[cut.value], inputs) for cut in tapped)
        blocks = tuple(floats(*each) for each in pooled if each)
        misses = (self._missed(graph, x.miss, names[x.miss], inputs[0]) for x in anatomy.lookups)
        return Inside(outputs, last, blocks, tuple(floats(miss, 1) for miss in misses))

    @property
    def _are_free(self) -> list[bool]:
        shapes = row_shapes(self.example, self.example.feeds()).values()
        return [any(isinstance(length, str) for length in shape) for shape in shapes]

    def _pooled(
        self, graph: Graph, cut: Cut, name: str, inputs: Sequence[Any]
    ) -> tuple[str, int] | None:
        """Statistics of each channel over its positions, and their number.

        None where padding would have a say, since a row must get one answer in any batch.
        """
        op, shape, width = graph.op, self.shapes[cut.value], self.width(cut.layer)
        channels = [axis for axis, n in enumerate(shape) if n == width]
        if [n for n in shape if n < 0] != [ROWS] or not channels:
            return None
        row, channel = shape.index(ROWS), channels[0 if cut.layer.op_type == "Conv" else -1]
        others = [axis for axis in range(len(shape)) if axis not in (row, channel)]
        positions, mask = tuple(shape[axis] for axis in others), self._mask(graph, inputs)
        is_masked = mask is not None and mask[1] == positions and len(positions) == 1
        may_be_padded = mask is not None or any(x.dtype.kind != "f" for x in inputs[1:])
        if others and may_be_padded and any(self._are_free) and not is_masked:
            return None
        x = op("Cast", name, to=tensor_type(np.float32))
        is_map = (row, channel) == (0, 1) and not is_masked
        x = x if is_map else op("Transpose", x, perm=[row, *others, channel])

        def mean(x: str) -> str:
            if mask is not None and is_masked:
                return op("MatMul", mask[0], x)
            if is_map:  # pooling keeps the maps in ONNX Runtime's fast layout
                return op("GlobalAveragePool", x) if others else x
            return op("ReduceMean", x, [*range(1, len(shape) - 1)]) if others else x

        if cut.is_rectified:
            return op("Sqrt", mean(x)), width  # which is more Gaussian
        if math.prod(positions) == 1:
            return mean(x), width
        # Signed values cancel in a mean, as along a transformer's tokens.
        gaps = op("Sub", x, mean(x))
        moments = mean(x), op("Sqrt", mean(op("Mul", gaps, gaps)))
        return op("Concat", *(op("Flatten", each) for each in moments), axis=1), 2 * width

    def _mask(self, graph: Graph, inputs: Sequence[Any]) -> tuple[str, tuple[int, ...]] | None:
        """[row, 1, position] each one's share of its row, and the mask's shape in the example."""
        op, place = graph.op, self.mask or 0
        if self.mask is None and (self.padding is None or inputs[0].dtype.kind == "f"):
            return None
        is_kept = ~(inputs[place] == self.padding) if self.mask is None else inputs[place]
        kept = is_kept.astype(np.float32)
        shares = kept / np.maximum(kept.sum(axis=1, keepdims=True), 1)
        return op("Unsqueeze", shares.name, [1]), [*self.example.feeds().values()][place].shape[1:]

    def _missed(self, graph: Graph, value: str, name: str, rows: Any) -> str:
        """[row] whether any of its indices is out of range."""
        op, shape = graph.op, self.shapes[value]
        miss = op("Cast", name, to=tensor_type(np.float32))
        if ROWS in shape[1:]:
            axes = sorted(range(len(shape)), key=lambda axis: shape[axis] != ROWS)
            miss = op("Transpose", miss, perm=axes)
        by_row = op("Concat", op("Shape", rows.name, end=1), [-1], axis=0)
        return op("ReduceMax", op("Reshape", miss, by_row), [1])


def _standard(model: onnx.ModelProto) -> onnx.ModelProto:
    """In operators that can share one graph with ours."""
    model = inliner.inline_local_functions(model) if model.functions else model
    versions = [opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")]
    if max(versions, default=_OPSET) < _OPSET:
        return version_converter.convert_version(model, _OPSET)
    return model
