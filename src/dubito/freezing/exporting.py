"""`torch.onnx.export`, quietly, and only once for modules that differ in their weights alone."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from dubito.errors import quietly
from dubito.sessions import open_session

OPSET = 18
_MOST_KEPT = 64
_TOLERANCE = 1e-3  # of an output's largest value

_graphs: dict[Hashable, bytes] = {}  # without their weights


def exported(
    module: nn.Module, example: Mapping[str, Tensor], outputs: Sequence[str], *, fold: bool = True
) -> onnx.ModelProto:
    """A graph for any number of rows, the first axis of each input. It takes a few seconds.

    Without `fold`, each of the module's tensors stays an initializer under its own name.
    """
    shapes, rows = torch.export.ShapesCollection(), torch.export.Dim("row")
    for tensor in example.values():
        shapes[tensor] = {0: rows}
    arguments = tuple(example.values())
    with quietly():
        program = torch.onnx.export(
            module,
            arguments,
            input_names=list(example),
            output_names=list(outputs),
            dynamic_shapes=shapes.dynamic_shapes(module, arguments),
            opset_version=OPSET,
            dynamo=True,
            optimize=fold,
            verbose=False,
        )
    assert program is not None
    return _without_remarks(program.model_proto)


def exported_reusing(
    module: nn.Module, example: Mapping[str, Tensor], row_axes: Mapping[str, int], wiring: Hashable
) -> bytes:
    """The graph of an earlier module of the same `wiring`, if it computes this one's function.

    Its tensors may have other shapes, so the widths that a latency budget tries share one export.
    """
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    expected = dict(zip(row_axes, module(*example.values()), strict=True))
    shapes = tuple(tuple(part.shape) for part in example.values())
    key = (wiring, shapes, tuple(tensors), len(next(iter(expected.values()))))
    if key in _graphs:
        graph = _filled(_graphs[key], tensors, expected, row_axes)
        if _agrees(graph, example, expected):
            return graph
    if len(_graphs) == _MOST_KEPT:
        _graphs.clear()
    model = exported(module, example, list(row_axes), fold=False)
    for initializer in model.graph.initializer:
        if initializer.name in tensors:
            initializer.ClearField("raw_data")
    model.graph.ClearField("value_info")
    _graphs[key] = model.SerializeToString()
    return _filled(_graphs[key], tensors, expected, row_axes)


def _filled(
    graph: bytes,
    tensors: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
    row_axes: Mapping[str, int],
) -> bytes:
    from onnxscript import optimizer  # slow to import, and tables do without it

    model = onnx.load_from_string(graph)
    for initializer in model.graph.initializer:
        if (name := initializer.name) in tensors:
            initializer.CopyFrom(numpy_helper.from_array(tensors[name].detach().numpy(), name))
    for port in model.graph.output:
        shape: list[int | str] = list(outputs[port.name].shape)
        shape[row_axes[port.name]] = "row"
        port.CopyFrom(helper.make_tensor_value_info(port.name, onnx.TensorProto.FLOAT, shape))
    with quietly():
        content: bytes = _without_remarks(optimizer.optimize(model)).SerializeToString()
    return content


def _agrees(graph: bytes, example: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> bool:
    feeds = {name: tensor.numpy() for name, tensor in example.items()}
    try:
        found = open_session(graph).run(list(expected), feeds)
        for ours, theirs in zip(found, expected.values(), strict=True):
            limit = _TOLERANCE * float(theirs.abs().max())
            np.testing.assert_allclose(ours, theirs.numpy(), rtol=0, atol=limit)
    except Exception:  # the errors of ONNX Runtime share no other base
        return False
    return True


def _without_remarks(model: onnx.ModelProto) -> onnx.ModelProto:
    """The exporter's stack traces hold the user's paths, and a model file gets shared."""
    graph = model.graph
    values = (*graph.input, *graph.output, *graph.value_info, *graph.initializer)
    parts: list[Any] = [model, graph, *graph.node, *values]
    for part in parts:
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    return model
