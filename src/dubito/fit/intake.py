"""Reading `X` for the user's own network, in the types and the lengths which that takes.

PyTorch is imported only for a module.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx
import pandas as pd

from dubito.config import FitOptions, is_onnx
from dubito.data.encoded import EncodedTensors, Learned
from dubito.data.frames import Bytes, is_tensor
from dubito.data.images import ImageSize
from dubito.data.loaders import as_rows, seeded
from dubito.data.splits import MIN_ROWS
from dubito.data.tensors import (
    EXAMPLE_ROWS,
    MASK,
    ImageProcessor,
    NamedSchema,
    TensorSchema,
    Tokenizer,
    is_prepared,
    named_rows,
    numbered,
)
from dubito.data.training import ColumnTypes, Raw, as_raw
from dubito.errors import InputError, gist, listed

Tensors: TypeAlias = TensorSchema | NamedSchema

_TAKE_GAPS = ("TreeEnsemble", "Imputer", "IsNaN")  # operators


def read_inputs(
    options: FitOptions,
    X: Any,
    column_types: ColumnTypes,
    image_size: ImageSize | None,
    missing: tuple[str, ...] = (),
) -> Raw:
    """`as_raw`, but tensors and arrays stay as they are, except for NumPy's uint8 images."""
    if is_onnx(network := options.network):
        graph = load_onnx(network, with_weights=False).graph
        arguments, is_trained = [port.name for port in inputs_of(graph)], True
        as_taken = partial(_as_declared, graph)
        if len(arguments) > 1 and isinstance(X, pd.DataFrame) and {*arguments} <= {*X}:
            X = {name: X[[name]] for name in arguments}
    else:
        from dubito.nn.adapter import argument_names, knows_its_inputs, unwrapped

        arguments = argument_names(network := unwrapped(network))
        is_trained = options.method == "wrap" or knows_its_inputs(network)
        as_taken = partial(_with_free_axes, options)
    longest = getattr(getattr(network, "config", None), "max_position_embeddings", None)

    def learn(rows: Any, **given: Any) -> Learned:
        schema, rows, notes = raw.learn(rows, **given)
        if isinstance(schema, Tensors) and isinstance(rows, EncodedTensors):
            schema = as_taken(schema, rows)
            parts = [x if "float" in x.dtype else replace(x, longest=longest) for x in schema.parts]
            schema = schema.with_parts(parts)
            rows = schema.encode(rows)
        return Learned(schema, rows, notes)

    preprocessor = _preprocessor(options, X, arguments, longest)
    X = preprocessor(X)[0] if preprocessor else _by_name(X, arguments)
    if _are_named(X, arguments):
        X = {name: rows for name, rows in X.items() if name != "labels"}  # Hugging Face's y
        raw = Raw(named_rows(X), partial(_learn_named, list(X), preprocessor))
    elif _are_tensors(X, image_size):
        raw = Raw(EncodedTensors((as_rows(X),)), TensorSchema.learn)
    else:
        raw = as_raw(X, column_types, image_size, missing, as_given=is_trained)
        return Raw(raw.rows, learn)
    if column_types or image_size is not None:
        raise InputError(
            "These inputs reach the network as they are, so column_types and image_size have "
            "nothing to change. Leave them out."
        )
    return Raw(raw.rows, learn)


def load_onnx(network: Any, *, with_weights: bool = True) -> onnx.ModelProto:
    """From a path. Weights in files beside it are read only if they are wanted."""
    if isinstance(network, onnx.ModelProto):
        return network
    try:
        model = onnx.load(network, format="protobuf", load_external_data=with_weights)
        if not model.graph.output:
            raise ValueError("it holds no graph")
    except Exception as error:  # the errors of ONNX and protobuf share no other base
        raise InputError(
            f"Cannot read {network} as ONNX: {gist(error)}. Give the path of an ONNX file, or a "
            "torch.nn.Module."
        ) from error
    return model


def inputs_of(graph: onnx.GraphProto, names: Sequence[str] = ()) -> list[onnx.ValueInfoProto]:
    """Without the weights that old graphs list there, and in the order of any `names`."""
    weights = {tensor.name for tensor in graph.initializer}
    ports = {port.name: port for port in graph.input if port.name not in weights}
    if len(names) == len(ports) == 1 or not names:
        return list(ports.values())
    if {*names} != {*ports}:
        raise InputError(
            f"The ONNX graph takes {listed(list(ports))}, and X has {listed(list(names))}. Give a "
            "dict of just those, or a tuple in that order."
        )
    return [ports[name] for name in names]


def _as_declared(graph: onnx.GraphProto, schema: Tensors, rows: EncodedTensors) -> Tensors:
    """With the graph's own types, and free wherever it leaves a length open."""
    has_gaps, parts = any(node.op_type.startswith(_TAKE_GAPS) for node in graph.node), []
    ports = inputs_of(graph, [part.name for part in schema.parts])
    for part, port in zip(schema.parts, ports, strict=True):
        dims = port.type.tensor_type.shape.dim
        dtype = onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
        if dtype.kind not in "fiub":
            raise InputError(
                f"The ONNX input {port.name!r} is text. Convert the model for numbers."
            )
        if dims and dims[0].dim_value > 0:
            raise InputError(
                f"The ONNX input {port.name!r} takes batches of just {dims[0].dim_value}. Export "
                "the model again with that axis free, as dynamic_shapes or a length of None does."
            )
        part = replace(part, dtype=dtype.name, has_gaps=has_gaps)
        if len(dims) == 1 + len(part.shape):
            fixed = [max(dim.dim_value, 0) for dim in dims[1:]]
            names = [dim.dim_param or f"{part.name}_{i}" for i, dim in enumerate(dims[1:], start=1)]
            shape = tuple(own or usual for own, usual in zip(fixed, part.shape, strict=True))
            axes = tuple("" if own else name for own, name in zip(fixed, names, strict=True))
            part = replace(part, shape=shape, axes=() if part.columns else axes)
        parts.append(part)
    return schema.with_parts(parts)


def _with_free_axes(options: FitOptions, schema: Tensors, rows: EncodedTensors) -> Tensors:
    """Free on each axis that varies in the rows, or that the module takes at another length.

    A module that is to train is tried only along a mask, since a free axis costs it exits.
    """
    import torch

    from dubito.nn.adapter import Adapter

    parts, together = schema.parts, defaultdict[Any, list[Any]](list)
    for i, shapes in enumerate(() if schema.table else rows.shapes()):
        for axis, lengths in enumerate(shapes.T, start=1):
            together[axis, lengths.tobytes(), bool(np.ptp(lengths))].append((i, axis))
    names = [part.name for part in parts] if isinstance(schema, NamedSchema) else []
    module, free = Adapter.of(options.network, names), []
    typical = rows.typical(EXAMPLE_ROWS).feeds().values()
    example = [torch.tensor(x.astype(part.dtype)) for x, part in zip(typical, parts, strict=True)]
    with seeded(0):  # for lazy layers
        for (*_, varies), places in together.items():
            is_tried = options.method == "wrap" or any(parts[i].name == MASK for i, _ in places)
            if varies or (is_tried and module.resized(example, places)):
                free.append(places)
            elif is_tried and len(places) > 1:  # their lengths are equal by chance
                free += [[place] for place in places if module.resized(example, [place])]
    name_at = {
        place: f"length_{n}" if len(free) > 1 else "length"
        for n, places in enumerate(free, start=1)
        for place in places
    }
    axes = ([name_at.get((i, 1 + a), "") for a in range(len(x.shape))] for i, x in enumerate(parts))
    pairs = zip(parts, axes, strict=True)
    return schema.with_parts([replace(x, axes=tuple(own) * any(own)) for x, own in pairs])


def _preprocessor(
    options: FitOptions, X: Any, arguments: Sequence[str], longest: int | None
) -> Tokenizer | ImageProcessor | None:
    if options.tokenizer is None and options.processor is None:
        return None
    if (options.tokenizer is not None and options.processor is not None) or is_prepared(X):
        raise InputError(
            "Give sentences with a tokenizer, or images with a processor. Tensors need neither."
        )
    if options.tokenizer is not None:
        tokenizer = Tokenizer.of(options.tokenizer, X, longest)
        first, *others = tokenizer.names
        return replace(tokenizer, names=(first, *(name for name in others if name in arguments)))
    if (processor := ImageProcessor.of(options.processor)) is None:
        raise InputError(
            f"dubito cannot reproduce what the processor {type(options.processor).__name__} does "
            "to an image. Call it yourself, and give its output as X. For text, give tokenizer."
        )
    return processor.for_rows(X)


def _by_name(X: Any, arguments: Sequence[str]) -> Any:
    """A tuple that is too short to be rows holds the network's inputs, in order."""
    if type(X) is not tuple or len(X) >= MIN_ROWS:
        return X
    names = arguments[: len(X)] if len(arguments) >= len(X) else numbered(len(X))
    return dict(zip(names, X, strict=True))


def _are_named(X: Any, arguments: Sequence[str]) -> bool:
    """Whether it is a dict of inputs, and not of a table's columns."""
    if not isinstance(X, Mapping) or not X:
        return False
    firsts = (next(iter(x), 0) for x in X.values() if hasattr(x, "__iter__"))
    return {*X} <= {*arguments} or any(is_tensor(row) or np.ndim(row) for row in firsts)


def _are_tensors(X: Any, image_size: ImageSize | None) -> bool:
    if is_tensor(X) or isinstance(X, Bytes):
        return True
    if isinstance(X, np.ndarray) and X.dtype != object:
        return X.dtype.kind in "fiub" and not (X.dtype == np.uint8 and X.ndim > 2)
    if not (isinstance(X, list | tuple) or getattr(X, "ndim", 0) == 1):
        return False
    if hasattr(X, "batch_sizes") or all(map(is_tensor, X)):
        return True
    # Rows of several lengths are no table, nor images unless they are bytes or are to be resized.
    if image_size is not None or not all(isinstance(row, list | np.ndarray) for row in X):
        return False
    is_ragged = len({np.shape(row) for row in X}) > 1
    return is_ragged and np.asarray(next(iter(X))).dtype != np.uint8


def _learn_named(
    names: Sequence[str], preprocessor: Tokenizer | ImageProcessor | None, rows: EncodedTensors
) -> Learned:
    pairs = zip(TensorSchema.of_each(rows), names, strict=True)
    parts = tuple(replace(part, name=str(name)) for part, name in pairs)
    return Learned(NamedSchema(parts, preprocessor), rows, [])
