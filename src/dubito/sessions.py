"""ONNX: its messages, refusing a graph that could do more than arithmetic, and a session."""

import os
from functools import cache
from typing import Any

import onnxruntime
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
    # For a program that imported ONNX Runtime before dubito could set the variable.
    onnxruntime.disable_telemetry_events()

_STANDARD_DOMAINS = {b"", b"ai.onnx", b"ai.onnx.ml"}
_RANDOM_OPERATORS = (b"Random", b"Bernoulli", b"Multinomial", b"Dropout")

# The part of onnx.proto that dubito reads or writes, as "name number type". `import onnx` would add
# half to the start of a prediction. Every field is repeated, so none can hide an earlier value.
_MESSAGES = {
    "Model": "ir_version 1 int64, producer 2 string, graph 7 Graph, opsets 8 Opset, "
    "metadata 14 Entry, training_info 20 bytes, functions 25 bytes",
    "Opset": "family 1 string, version 2 int64",
    "Entry": "key 1 string, value 2 string",
    "Graph": "node 1 Node, name 2 string, initializer 5 Tensor, input 11 Port, output 12 Port, "
    "sparse 15 Sparse",
    "Node": "input 1 string, output 2 string, name 3 string, op_type 4 bytes, "
    "attribute 5 Attribute, domain 7 bytes",
    "Attribute": "name 1 string, f 2 float, i 3 int64, s 4 bytes, t 5 Tensor, g 6 bytes, "
    "ints 8 int64, strings 9 bytes, tensors 10 Tensor, graphs 11 bytes, type 20 int64, "
    "sparse_tensor 22 Sparse, sparse_tensors 23 Sparse",
    "Sparse": "values 1 Tensor, indices 2 Tensor",
    "Tensor": "dims 1 int64, data_type 2 int64, strings 6 bytes, name 8 string, raw_data 9 bytes, "
    "external_data 13 bytes, data_location 14 int64",
    "Port": "name 1 string, type 2 Type",
    "Type": "tensor 1 TensorType",
    "TensorType": "data_type 1 int64, shape 2 Shape",
    "Shape": "axes 1 Axis",
    "Axis": "length 1 int64, name 2 string",
}
_FORBIDDEN = {
    "training_info": "holds a training program",
    "functions": "defines custom operators",
    "g": "has loops or branches",
    "graphs": "has loops or branches",
    "external_data": "refers to external data",
}


def open_session(graph: bytes) -> onnxruntime.InferenceSession:
    """A session on the processor, whose threads sleep when they are idle."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # faults arrive as exceptions; do not print them too
    options.intra_op_num_threads = threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return onnxruntime.InferenceSession(
        graph, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )


def threads() -> int:
    """How many threads a session uses. ONNX Runtime's default ignores the process's limits."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal():
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0


def check_graph(graph: bytes) -> None:
    """Raise ValueError unless `graph` is self-contained, deterministic and standard."""
    try:
        model = parsed(graph)
    except DecodeError as error:
        raise ValueError("its ONNX graph is cut short or malformed") from error
    _check(model)


def parsed(graph: bytes) -> Any:
    """The model's message. Fields that are not listed here are kept as they are."""
    return _classes()["Model"].FromString(graph)


def message(kind: str, /, **fields: Any) -> Any:
    """A part of a model. A field takes one value or a list of them."""
    return _classes()[kind](**{k: v if isinstance(v, list) else [v] for k, v in fields.items()})


def _check(part: Any) -> None:
    for field, values in part.ListFields():
        if fault := _fault(field.name, values):
            raise ValueError(f"its ONNX graph {fault}")
        for child in values if field.message_type else ():
            _check(child)


def _fault(name: str, values: Any) -> str | None:
    if name == "data_location" and any(values):
        return "refers to external data"
    if name == "domain" and not _STANDARD_DOMAINS.issuperset(values):
        return "uses custom operators"
    if name == "op_type" and any(value.startswith(_RANDOM_OPERATORS) for value in values):
        return "uses random operators"
    return _FORBIDDEN.get(name)


@cache
def _classes() -> dict[str, Any]:
    file, pool = FileDescriptorProto(name="dubito_onnx.proto"), DescriptorPool()
    for message_name, fields in _MESSAGES.items():
        described = file.message_type.add(name=message_name)
        for name, number, kind in map(str.split, fields.split(",")):
            field = described.field.add(name=name, number=int(number), label="LABEL_REPEATED")
            if kind in _MESSAGES:
                field.type, field.type_name = FieldDescriptorProto.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
    pool.Add(file)
    return {name: GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}
