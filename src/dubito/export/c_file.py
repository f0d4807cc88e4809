"""A whole model as one C99 file and its header: the structs, any reading of text, and the graph.

The user's names and levels reach the source only escaped, in strings and comments, or as
identifiers made of plain letters and digits.
"""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from dubito.arrays import looked_up
from dubito.data.column import Column
from dubito.data.dates import DateColumn
from dubito.data.table import TableSchema
from dubito.data.tensors import NamedSchema
from dubito.errors import InputError
from dubito.export.c_text import TEXT, Reading, quoted, strings
from dubito.export.graph import traced_answers
from dubito.export.kernels import Term, c_type
from dubito.export.operators import HELPERS, Translation, typed
from dubito.predictive.classification import Classification
from dubito.predictive.policy import Policy
from dubito.runtime.model import Model
from dubito.tracing import Graph, declared, finished

_MOST_WEIGHTS = 2_000_000  # of a network on images or tensors, as bytes of its graph over four
_MOST_STACK = 4 * 2**20  # bytes. A thread usually has twice as much
_RESERVED = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl complex concept const const_cast consteval
    constexpr constinit continue decltype default delete do double dynamic_cast else enum errno
    explicit export extern false float for friend goto i386 if imaginary inline int int64_t linux
    long math_errhandling mips mutable namespace new noexcept noreturn not not_eq nullptr operator
    or or_eq private protected public register reinterpret_cast requires restrict return short
    signed sizeof sparc static static_assert static_cast stderr stdin stdout struct sun switch
    template this thread_local throw true try typedef typeid typename typeof typeof_unqual uint8_t
    union unix unsigned using virtual void volatile wchar_t while xor xor_eq""".split()  # noqa: SIM905
)
_REMARKS = {
    "number": "NAN for a gap",
    "label": "the prediction's position among the classes",
    "prediction_set": "1 for each class in the set",
    "novelty_columns": "the worst first, and then empty text",
    "decision": "accept, refer or unfamiliar",
}

_HEADER = """\
/* Written by dubito. Build the source as C99 or later and link it with libm. It is fastest with
 * -O3 -march=native -fno-math-errno -fno-trapping-math. */
#ifndef {guard}_H
#define {guard}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* Text is UTF-8. NULL and empty text are gaps. */
typedef struct {{
{row}}} {prefix}_row;

/* Its text is static, and is never to be freed. */
typedef struct {{
{answer}}} {prefix}_answer;
{classes}
/* The options that are built in, as JSON. */
extern const char {prefix}_policy[];

/* It keeps no state and allocates nothing, and takes about {kilobytes} kB of stack. */
void {prefix}_assess(const {prefix}_row *row, {prefix}_answer *answer);

#ifdef __cplusplus
}}
#endif

#endif
"""
_SOURCE = """\
/* Written by dubito from the graph of a fitted model. Export the model again to change it. */
#include "{header}"

#include <math.h>

#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "NAN marks a gap, so build this file without -ffast-math and -ffinite-math-only."
#endif

#ifdef __GNUC__
#define ALIGNED __attribute__((aligned(64)))
/* GCC would join turns of the loop that this is in, and then fetch their rows cell by cell. */
#define ONE_AT_A_TIME __asm__ volatile("")
#else
#define ONE_AT_A_TIME
#define ALIGNED
#endif

{constants}
{helpers}
static void graph(const {cell} *cells, double *results) {{
{graph}}}
{reading}
void {prefix}_assess(const {prefix}_row *row, {prefix}_answer *answer) {{
{assess}}}
"""


class Field(NamedTuple):
    """A member of a struct."""

    name: str  # of the column or the answer
    identifier: str
    kind: str  # its C type
    length: int | None  # if it is an array


@dataclass(frozen=True)
class CModel:
    """The two files, and what a caller in Python needs to know of them."""

    prefix: str
    header: str
    source: str
    row: list[Field]
    answer: list[Field]  # `graph` writes them end to end as doubles
    texts: list[str]  # by the numbers that stand for them there
    graph: bytes  # what it was compiled from
    multiply_adds: int

    @classmethod
    def of(cls, model: Model, policy: Policy, stem: str = "model") -> Self:
        """The model under this policy, as the files `stem`.c and `stem`.h."""
        _check_covered(model)
        (prefix,), table = _identifiers([stem], "model"), model.full_schema
        cells, content, outputs = _traced(model, policy)
        translation = Translation(content, {"cells": cells})
        function, start = translation.function, 0
        for term in translation.outputs.values():
            places = np.arange(start, start := start + term.size).reshape(term.shape)
            function.assign(Term.of("results", places, float), term)
        constants, body, stack = function.source()
        if stack > _MOST_STACK:
            raise _too_large(f"would take {stack / 2**20:.0f} MB of stack")
        if isinstance(table, TableSchema):
            kinds = [TEXT if c.slots or not c.width else "double" for c in table.used]
            row = _fields([column.name for column in table.used], kinds, [None] * len(kinds))
            remarks = [*map(_remark, table.used)]
            reading = Reading.of(table, {field.name: f"row->{field.identifier}" for field in row})
        else:
            name = next(iter(model.schema.blank().feeds()))
            row = _fields([name], [c_type(cells.dtype)], [cells.size])
            remarks = [" x ".join(map(str, cells.shape[1:])) + ", the last axis fastest"]
            reading = Reading("", [f"const {row[0].kind} *cells = row->{name};"], 0)
        kinds = [{"O": TEXT, "f": "double"}.get(x.dtype.kind, "int") for x in outputs.values()]
        answer = _fields(outputs, kinds, [(*x.shape[1:], None)[0] for x in outputs.values()])
        texts, classes = [*translation.texts], ""
        constants += strings("texts", texts)
        facts = json.dumps(asdict(policy), default=float)
        constants += f"const char {prefix}_policy[] = {quoted(facts)};\n"
        if labels := model.target.labels:
            declared_as = f"{TEXT}const {prefix}_classes[{len(labels)}]"
            classes = f"\n#define {prefix.upper()}_CLASSES {len(labels)}\nextern {declared_as};\n"
            constants += f"{declared_as} = {{{', '.join(quoted(str(x)) for x in labels)}}};\n"
        header = _HEADER.format(
            guard=f"DUBITO_{prefix.upper()}",
            prefix=prefix,
            row=_members(row, remarks),
            answer=_members(answer, [_REMARKS.get(field.name) for field in answer]),
            classes=classes,
            kilobytes=(stack + reading.stack) // 1000 + 2,
        )
        lines = [
            f"double results[{start}];",
            *reading.statements,
            "graph(cells, results);",
            *_copies(answer),
        ]
        source = _SOURCE.format(
            header=f"{stem}.h",
            prefix=prefix,
            constants=constants,
            helpers=_helpers(body),
            cell=c_type(cells.dtype),
            graph=body,
            reading=reading.functions,
            assess="".join(f"    {line}\n" for line in lines),
        )
        return cls(prefix, header, source, row, answer, texts, content, function.multiply_adds)


def _check_covered(model: Model) -> None:
    if model.schema.backbone:
        raise InputError(
            f"The C export does not cover a model on the backbone {model.schema.backbone.name}. "
            "Export it as ONNX instead."
        )
    if isinstance(model.schema, NamedSchema):
        raise InputError("The C export does not cover named inputs. Export it as ONNX instead.")
    if not isinstance(model.schema, TableSchema):
        (example,) = model.schema.blank().feeds().values()
        if example.dtype != np.float32 and not model.schema.image_shape:
            raise InputError(
                f"The C export does not cover a network that takes {example.dtype}, such as "
                "tokens. Export it as ONNX instead."
            )
        if (weights := len(model.network.graph) // 4) > _MOST_WEIGHTS:
            raise _too_large(f"has about {weights:,} weights")


def _too_large(fault: str) -> InputError:
    return InputError(
        f"The C export covers only small models, and this one {fault}. Export it as ONNX instead, "
        "or fit a smaller one with max_latency_ms."
    )


def _traced(model: Model, policy: Policy) -> tuple[Term, bytes, dict[str, Any]]:
    """The graph's one input, which for a table is a row's values; the graph; and its outputs."""
    graph, schema = Graph(pads=False), model.full_schema
    if isinstance(schema, TableSchema):
        cells = declared(graph, "cells", np.float64, schema.value_count)
        parts = zip(schema.valued, schema.by_column(cells), strict=True)
        inputs: Any = schema.trace_values([c.unmarked(x, schema.missing) for c, x in parts])
    else:
        ((name, example),) = schema.blank().feeds().items()
        cells = declared(graph, "cells", example.dtype, *example.shape[1:])
        inputs = schema.trace({name: cells})
    if isinstance(task := model.task, Classification):
        numbered = replace(model, task=replace(task, classes=np.arange(len(task.classes))))
        outputs = traced_answers(numbered, inputs, policy)
        texts = np.array([*map(str, model.target.labels or ())], object)
        label = outputs["prediction"]
        outputs |= {"prediction": looked_up(label, texts), "label": label}
    else:
        outputs = traced_answers(model, inputs, policy)
    shape = (1, *cells.shape[1:])
    places = np.arange(np.prod(shape)).reshape(shape)
    return Term.of("cells", places, cells.dtype), finished(graph, outputs), outputs


def _identifiers(names: Collection[str], fallback: str) -> list[str]:
    """A distinct C identifier for each name. Lower case keeps it clear of headers' macros."""

    def word_for(name: str) -> str:
        letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
        word = "_".join(re.findall("[a-z0-9]+", letters))[:48]
        word = word if word[:1].isalpha() else f"{fallback}_{word}".rstrip("_")
        return word + "_" * (word in _RESERVED)

    # A name that is an identifier already must keep it, or a caller would fill the wrong member.
    taken, identifiers = {name for name in names if word_for(name) == name}, []
    for name in names:
        identifier = word = word_for(name)
        number = 1
        while word != name and identifier in taken:
            identifier = f"{word.rstrip('_')}_{(number := number + 1)}"
        taken.add(identifier)
        identifiers.append(identifier)
    return identifiers


def _fields(names: Collection[str], kinds: list[str], lengths: list[Any]) -> list[Field]:
    parts = zip(names, _identifiers(names, "column"), kinds, lengths, strict=True)
    return [Field(*each) for each in parts]


def _members(fields: list[Field], remarks: list[str | None]) -> str:
    lines = []
    for (name, identifier, kind, length), remark in zip(fields, remarks, strict=True):
        said = ": ".join(filter(None, (_in_comment(name) * (name != identifier), remark)))
        member = f"{kind}{' ' * (kind != TEXT)}{identifier}{f'[{length}]' if length else ''};"
        lines.append(f"    {member}{f' /* {said} */' if said else ''}\n")
    return "".join(lines)


def _in_comment(name: str) -> str:
    """Readable, but with nothing that could end a comment, join lines or reorder the text."""
    shown = (x if x.isprintable() and x not in "*?\\" else f"<U+{ord(x):04X}>" for x in name)
    return f'"{"".join(shown)}"'


def _remark(column: Column) -> str | None:
    if not isinstance(column, DateColumn):
        return _REMARKS.get(column.kind)
    clock = "local time" if column.format.is_local else "UTC"
    return f"seconds since 1970 in {clock}, or NAN for a gap"


def _copies(answer: list[Field]) -> Iterable[str]:
    """Statements that fill the struct from the graph's results."""
    start = 0
    for _, identifier, kind, length in answer:
        result = f"results[{start}{' + i' if length else ''}]"
        value = {TEXT: f"texts[(int){result}]", "int": f"(int){result}"}.get(kind, result)
        loop, cell = (f"for (int i = 0; i < {length}; i++) ", "[i]") if length else ("", "")
        yield f"{loop}answer->{identifier}{cell} = {value};"
        start += length or 1


def _helpers(body: str) -> str:
    used = sorted({*re.findall(rf"\b({'|'.join(HELPERS)})_(\w+)\(", body)})
    return "".join(f"static inline {typed(HELPERS[name], kind)}\n" for name, kind in used)
