"""ONNX Runtime: refusing a graph that could do more than arithmetic, and opening a session."""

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

_STANDARD_DOMAINS = {b"", b"ai.onnx"}
_RANDOM_OPERATORS = (b"Random", b"Bernoulli", b"Multinomial", b"Dropout")

# The part of onnx.proto that matters here, as name: (number, type). `import onnx` would add half
# to the start of a prediction. Every field is repeated, so that none can hide an earlier value.
_MESSAGES = {
    "Model": {"graph": (7, "Graph"), "training_info": (20, "bytes"), "functions": (25, "bytes")},
    "Graph": {"node": (1, "Node"), "initializer": (5, "Tensor"), "sparse": (15, "Sparse")},
    "Node": {"op_type": (4, "bytes"), "attribute": (5, "Attribute"), "domain": (7, "bytes")},
    "Attribute": {
        "t": (5, "Tensor"),
        "g": (6, "bytes"),
        "tensors": (10, "Tensor"),
        "graphs": (11, "bytes"),
        "sparse_tensor": (22, "Sparse"),
        "sparse_tensors": (23, "Sparse"),
    },
    "Sparse": {"values": (1, "Tensor"), "indices": (2, "Tensor")},
    "Tensor": {"external_data": (13, "bytes"), "data_location": (14, "int64")},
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
        model = _model_class().FromString(graph)
    except DecodeError as error:
        raise ValueError("its ONNX graph is cut short or malformed") from error
    _check(model)


def _check(message: Any) -> None:
    for field, values in message.ListFields():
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
def _model_class() -> Any:
    file, pool = FileDescriptorProto(name="graph_check.proto"), DescriptorPool()
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            field = message.field.add(name=name, number=number, label="LABEL_REPEATED")
            if kind in _MESSAGES:
                field.type, field.type_name = FieldDescriptorProto.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
    pool.Add(file)
    return GetMessageClass(pool.FindMessageTypeByName("Model"))
