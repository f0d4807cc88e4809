"""The inputs of an exported graph, and their encoding."""

import warnings
from collections.abc import Collection
from typing import Any

import numpy as np

from dubito.data.cells import DOUBTFUL_GAPS, GAPS, TRUTHS, spell
from dubito.data.columns import CategoryColumn, DateColumn, NumberColumn
from dubito.data.encoded import EncodedTable
from dubito.data.names import listed
from dubito.data.schema import TableSchema
from dubito.data.vocabulary import marker_numbers
from dubito.errors import DubitoWarning
from dubito.export.dates import read_seconds, unread_patterns
from dubito.tracing.graph import INNER, Graph
from dubito.tracing.traced import ROWS, Traced, declared

_PYTHON_GAPS = ("NaN", "NaT")  # those that no change of letter case gives
_TURKISH_CASES = (str.maketrans("i", "İ"), str.maketrans("İ", "i"), str.maketrans("İI", "i\u0131"))
_NOT_A_LEVEL = "\0"


def input_names(schema: TableSchema, outputs: Collection[str]) -> dict[str, str]:
    """The input for each column that the model uses: its own name, unless ONNX has that taken."""
    names: dict[str, str] = {}
    for column in schema.columns:
        if isinstance(column, NumberColumn | DateColumn | CategoryColumn):
            name = column.name
            if not name or name.startswith(INNER) or name in outputs:
                while name in (*schema.names, *names.values()):
                    name = f"input_{name}"
            names[column.name] = name
    return names


def warn_of_unread_dates(schema: TableSchema) -> None:
    """Says which spellings of the training rows the graph will refuse."""
    for column in schema.measured:
        if isinstance(column, DateColumn) and (unread := unread_patterns(column)):
            warnings.warn(
                f"The export does not read dates written as {listed(unread, 4)}, which column "
                f"{column.name!r} had in training. Give it those dates as 2024-12-31.",
                DubitoWarning,
                stacklevel=2,
            )


def encoded_table(graph: Graph, schema: TableSchema, names: dict[str, str]) -> EncodedTable:
    """`schema.encode` of new inputs: float64 for a number, and text for a category or a date."""
    numeric = {column.name for column in schema.columns if isinstance(column, NumberColumn)}
    cells = {
        column: declared(graph, name, np.float64 if column in numeric else object)
        for column, name in names.items()
    }
    nothing = next(iter(cells.values()))[:, None][:, :0]
    numbers = [_numbers(column, cells[column.name], schema.missing) for column in schema.measured]
    codes = [_codes(column, cells[column.name], schema.missing) for column in schema.categories]
    return EncodedTable(
        np.hstack([np.zeros_like(nothing, np.float32), *numbers]).astype(np.float32),
        np.column_stack([np.zeros_like(nothing, np.int64), *codes]),
        schema.layout,
    )


def spellings(words: Collection[str]) -> set[str]:
    """The forms that the graph looks up. ONNX has no portable way to change case or trim."""
    cased = {
        form(word.translate(letters))
        for word in words
        for letters in ({}, *_TURKISH_CASES)
        for form in (str, str.lower, str.upper, str.title, str.capitalize)
    }
    whole = {word.lstrip("0") or "0" for word in words if word.isdecimal()}
    ended = {word + end for word in cased | whole for end in ("", ".", ".0")}
    return {form.format(word) for word in ended for form in ("{}", " {}", "{} ", " {} ")}


def _numbers(column: NumberColumn | DateColumn, cells: Any, markers: tuple[str, ...]) -> Any:
    """[row, width]"""
    values = cells
    if isinstance(column, DateColumn):
        values = read_seconds(cells.graph, cells.name, column, markers)
    is_gap = np.isnan(values)  # runtimes differ in what a maximum makes of NaN
    for number in marker_numbers(markers) if isinstance(column, NumberColumn) else ():
        is_gap = is_gap | (values == number)
    values = np.where(is_gap, 0, values)
    if isinstance(column, DateColumn):
        numbers = column.encode_seconds(values)
    else:
        numbers = column.scaling.apply(values)[:, None]
    return np.where(is_gap[:, None], np.nan, numbers)


def _codes(column: CategoryColumn, cells: Any, markers: tuple[str, ...]) -> Any:
    """[row]"""
    unknown = column.code(_NOT_A_LEVEL)
    words = {*column.levels, *GAPS, *DOUBTFUL_GAPS, *_PYTHON_GAPS, *TRUTHS, "0", "1"}
    known = {*spellings({*words, *column.pooled}), *column.variants}
    codes = {text: column.code(spell(text)) for text in sorted(known)}
    codes |= dict.fromkeys(sorted(spellings(markers)), column.missing_code)
    codes = {text: code for text, code in codes.items() if code != unknown or not text}
    name = cells.graph.op(
        "LabelEncoder",
        cells.name,
        keys_strings=list(codes),
        values_int64s=list(codes.values()),
        default_int64=unknown,
    )
    return Traced.of(cells.graph, name, np.int64, [ROWS])
