"""Building the C export with the machine's compiler: to check it, and to call it from Python.

The library is built in a temporary folder from source that was just written, and is never kept.
"""

import ctypes
import os
import re
import shlex
import shutil
import struct
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from dubito.arrays import Array
from dubito.atomic import check_writable, replacing, write_atomically
from dubito.data.table import TableSchema, as_rows_of
from dubito.data.tensors import TensorSchema
from dubito.errors import InputError
from dubito.export.c_file import CModel, Field
from dubito.export.c_text import TEXT, utf8
from dubito.export.graph import check_answers, check_onnx, expected_answers, failure
from dubito.predictive.classification import Classification
from dubito.predictive.policy import Policy
from dubito.runtime.migrations import cleaned
from dubito.runtime.model import Model

FLAGS = ("-O3", "-fno-math-errno", "-fno-trapping-math")

# For this very processor. The first that the compiler knows are used.
_TUNINGS = (("-march=native", "-mprefer-vector-width=512"), ("-march=native",), ())
_COMPILERS = ("cc", "gcc", "clang")
_CTYPES: dict[str, Any] = {
    TEXT: ctypes.c_char_p,
    "double": ctypes.c_double,
    "float": ctypes.c_float,
    "int": ctypes.c_int,
    "uint8_t": ctypes.c_uint8,
}
# Python has read the cells already, so it calls the graph itself.
_ENTRY = "void run(const void *cells, double *results) { graph(cells, results); }\n"


def export_c(model: Model, path: str | os.PathLike[str], policy: Policy) -> bool:
    """Write `assess` under `policy` as C and its header. If that fails, older files stay whole.

    It says whether the C itself was checked. With no compiler, only its graph is.
    """
    path = Path(path)
    if path.suffix != ".c" or re.search(r"""["'\\?\x00-\x1f]""", path.name):
        raise InputError(
            f"C cannot be written to {path.name!r}. Give a plain name that ends in .c, as model.c."
        )
    for each in (path, header := path.with_suffix(".h")):
        check_writable(each)
    model.check_calibrated()
    model = cleaned(model)
    code, compiler = CModel.of(model, policy, path.stem), find_compiler()
    files = {path.name: code.source, header.name: code.header}
    _check(model, policy, code, compiler and built(files, compiler, ["-O1"], tuned=False))
    with replacing(path) as file:
        file.write(code.source.encode())
        write_atomically(header, code.header.encode())
    return compiler is not None


def compiled(model: Model, policy: Policy) -> Callable[[Any], dict[str, Any]]:
    """A function from one row to its columns of `assess`."""
    model.check_calibrated()
    if (compiler := find_compiler()) is None:
        raise InputError(
            "compiled needs a C compiler, and none was found. Install one (`apt install gcc`, or "
            "on macOS `xcode-select --install`), or set CC to its command. assess needs none."
        )
    code = CModel.of(model, policy)
    library = built({"model.c": code.source + _ENTRY, "model.h": code.header}, compiler)
    _check(model, policy, code, library)
    run, cells_of, spelled = library.run, _reader(model), _speller(model, code)
    results = ctypes.c_double * sum(field.length or 1 for field in code.answer)
    run.restype, unpack = None, struct.Struct(f"{results._length_}d").unpack

    def answer(row: Any) -> dict[str, Any]:
        run(cells_of(row), numbers := results())
        return spelled(unpack(numbers))

    return answer


def find_compiler() -> list[str] | None:
    """The command in CC, or else the first of the usual ones that is installed."""
    commands = [stated] if (stated := shlex.split(os.environ.get("CC", ""))) else []
    commands = commands or [[name] for name in _COMPILERS]
    return next((command for command in commands if shutil.which(command[0])), None)


def built(
    files: Mapping[str, str],
    compiler: list[str],
    flags: Sequence[str] = FLAGS,
    *,
    tuned: bool = True,
) -> ctypes.CDLL:
    """A library from the first of the `files`, which are texts by their names."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source, library = Path(folder, next(iter(files))), Path(folder, "library.so")
        for name, text in files.items():
            Path(folder, name).write_bytes(text.encode())
        for tuning in _TUNINGS if tuned else [()]:
            options = [*flags, *tuning, "-shared", "-fPIC", "-o", str(library), str(source), "-lm"]
            result = subprocess.run([*compiler, *options], capture_output=True, check=False)
            if not result.returncode:
                break
        else:
            raise failure("C", f"does not build ({result.stderr.decode(errors='replace')[:300]})")
        try:
            return ctypes.CDLL(str(library))
        except OSError as error:
            raise InputError(
                f"Cannot load what {compiler[0]} built ({error}). Set TMPDIR to a folder from "
                "which programs may run, and CC to a compiler for this machine."
            ) from error


def _check(model: Model, policy: Policy, code: CModel, library: Any) -> None:
    """Raise unless the `library`, or without one the graph, gives the model's answers."""
    schema = model.full_schema
    probes, encoded = schema.probe(np.random.default_rng(0))
    expected = expected_answers(model, encoded, policy)
    if model.target.labels:
        expected["prediction"] = np.array([*map(str, expected["prediction"].tolist())], object)
    if isinstance(schema, TableSchema):
        cells = np.hstack(schema.read_values(pd.DataFrame(probes)))
        dates = (pair for pair in enumerate(schema.measured) if pair[1].kind == "date")
        probes |= {column.name: cells[:, i] for i, column in dates}
    else:
        (cells,) = probes.values()
    if library:
        check_answers("C", answers_in_c(library, code, probes), expected)
    else:
        check_onnx(code.graph, {"cells": cells}, expected)


def answers_in_c(library: Any, code: CModel, columns: Mapping[str, Array]) -> dict[str, Array]:
    """Each member of the answers to these rows, as a program in C would get them."""
    rows, assess = row_structs(code, columns), library[f"{code.prefix}_assess"]
    answers = (_structure(code.answer) * len(rows))()
    for row, answer in zip(rows, answers, strict=True):
        assess(ctypes.byref(row), ctypes.byref(answer))
    return {field.name: _column(answers, field) for field in code.answer}


def row_structs(code: CModel, columns: Mapping[str, Array]) -> Any:
    """An array of the row's struct, from text and numbers [row] or from images [row, ...]."""
    rows = [
        tuple(utf8(x) if isinstance(x, str) else (*x.flat,) if np.ndim(x) else x for x in row)
        for row in zip(*(columns[field.name] for field in code.row), strict=True)
    ]
    return (_structure(code.row) * len(rows))(*rows)


def _structure(fields: list[Field]) -> Any:
    kinds = (_CTYPES[f.kind] * f.length if f.length else _CTYPES[f.kind] for f in fields)
    members = [(field.identifier, kind) for field, kind in zip(fields, kinds, strict=True)]
    return type("Structure", (ctypes.Structure,), {"_fields_": members})


def _column(answers: list[Any], field: Field) -> Array:
    cells = [getattr(answer, field.identifier) for answer in answers]
    column = np.array([list(x) if field.length else x for x in cells], object)
    if field.kind != TEXT:
        return column.astype(float)
    decoded: Array = np.frompyfunc(lambda x: x.replace(b"\xc0\x80", b"\0").decode(), 1, 1)(column)
    return decoded


def _reader(model: Model) -> Callable[[Any], bytes]:
    """From one row, as `assess` takes it, to the graph's input."""
    schema = model.full_schema

    def refuse(count: int) -> InputError:
        return InputError(f"A compiled model takes one row, not {count:,}. For more, use assess.")

    if isinstance(schema, TensorSchema):
        schema = replace(schema, axes=())  # C has the usual length built in
    if not isinstance(schema, TableSchema):

        def read_stack(row: Any) -> bytes:
            is_array = hasattr(row, "ndim") and not isinstance(row, pd.Series | pd.DataFrame)
            is_lone = is_array and row.ndim < schema.example().ndim
            inputs, _ = schema.read(row[None] if is_lone else row)
            if len(inputs) != 1:
                raise refuse(len(inputs))
            return b"".join(part.tobytes() for part in inputs.feeds().values())

        return read_stack
    pack = struct.Struct(f"{schema.value_count}d").pack

    def read(row: Any) -> bytes:
        if type(row) is dict and (values := schema.read_record(row)) is not None:
            return pack(*values)
        if len(frame := as_rows_of(schema, row, "The row", "the model")) != 1:
            raise refuse(len(frame))
        return np.hstack(schema.read_values(frame)).tobytes()

    return read


def _speller(model: Model, code: CModel) -> Callable[[tuple[float, ...]], dict[str, Any]]:
    """From the graph's results to the columns of `assess`."""
    starts = np.cumsum([0, *(field.length or 1 for field in code.answer)]).tolist()
    places: dict[str, Any] = {
        field.name: slice(start, start + field.length) if field.length else start
        for field, start in zip(code.answer, starts, strict=False)
    }
    texts, labels = code.texts, model.target.labels or ()
    spellings: dict[str, Callable[[Any], Any]] = {
        "novelty_columns": lambda numbers: tuple(filter(None, (texts[int(n)] for n in numbers))),
        "decision": lambda number: texts[int(number)],
    }
    if isinstance(model.task, Classification):
        order = model.task.order.tolist()
        places["prediction"] = places.pop("label")
        del places["probabilities"]
        spellings["prediction"] = lambda number: labels[int(number)]
        spellings["prediction_set"] = lambda mask: tuple(labels[i] for i in order if mask[i])
    getter = itemgetter(*places.values())
    cached = [(name, lru_cache(1024)(spelling)) for name, spelling in spellings.items()]

    def spelled(numbers: tuple[float, ...]) -> dict[str, Any]:
        answer = dict(zip(places, getter(numbers), strict=True))
        for name, spelling in cached:
            answer[name] = spelling(answer[name])
        return answer

    return spelled
