"""Refusing an ONNX graph that could do more than arithmetic on its inputs.

It walks the protobuf encoding itself: importing `onnx` would slow the start of every prediction.
The field numbers are those of onnx.proto.
"""

from collections.abc import Iterator

_STANDARD_DOMAINS = (b"", b"ai.onnx")
_RANDOM_OPERATORS = (b"Random", b"Bernoulli", b"Multinomial", b"Dropout")

# For each kind of message, the fields to look into and the kind that each holds.
_CHILDREN = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor", 15: "sparse tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 10: "tensor", 22: "sparse tensor", 23: "sparse tensor"},
    "sparse tensor": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
_FORBIDDEN = {
    ("model", 20): "holds a training program",
    ("model", 25): "defines custom operators",
    ("attribute", 6): "has loops or branches",
    ("attribute", 11): "has loops or branches",
    ("tensor", 13): "refers to external data",
}
_OPERATOR, _DOMAIN, _DATA_LOCATION = ("node", 4), ("node", 7), ("tensor", 14)
_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def check_graph(graph: bytes) -> None:
    """Raise ValueError unless `graph` is self-contained, deterministic and standard."""
    _check("model", memoryview(graph))


def _check(kind: str, message: memoryview) -> None:
    for number, value in _fields(message):
        if fault := _fault((kind, number), value):
            raise ValueError(f"its ONNX graph {fault}")
        if number in _CHILDREN[kind] and isinstance(value, memoryview):
            _check(_CHILDREN[kind][number], value)


def _fault(field: tuple[str, int], value: int | memoryview) -> str | None:
    if field == _DATA_LOCATION and value != 0:
        return "refers to external data"
    if field == _DOMAIN and (isinstance(value, int) or bytes(value) not in _STANDARD_DOMAINS):
        return "uses custom operators"
    if field == _OPERATOR and (
        isinstance(value, int) or bytes(value).startswith(_RANDOM_OPERATORS)
    ):
        return "uses random operators"
    return _FORBIDDEN.get(field)


def _fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """The number and the value of each field."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, wire_type = divmod(tag, 8)
        if tag >= 2**32 or wire_type not in (_VARINT, _LENGTH_PREFIXED, *_FIXED_SIZES):
            raise ValueError("its ONNX graph is malformed")
        if wire_type == _VARINT:
            value, at = _varint(message, at)
            yield number, value
            continue
        size, at = (
            (_FIXED_SIZES[wire_type], at) if wire_type in _FIXED_SIZES else _varint(message, at)
        )
        if at + size > len(message):
            raise ValueError("its ONNX graph is cut short")
        yield number, message[at : at + size]
        at += size


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    """The integer that starts at `at`, and the position after it."""
    value = 0
    for i, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return value, at + i + 1
    raise ValueError("its ONNX graph is malformed")
