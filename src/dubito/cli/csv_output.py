"""Answers as CSV, built a column at a time, in which no cell can act as a spreadsheet formula."""

import json
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_FORMULA = r"^([\t\r]|\s*[=+\-@])"
_PLAIN_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_NEEDS_QUOTES = r'[",\r\n]'
# A spreadsheet that splits at semicolons or tabs starts a new cell there, quoted or not.
_FORMULA_AFTER_SPLIT = r'([;\t])([ "]*[=+\-@])'


def write_header(frame: pd.DataFrame, output: BinaryIO) -> None:
    """The line of column names."""
    names = _harmless(pa.array([str(name) for name in frame.columns], pa.string()))
    output.write(f"{','.join(names.to_pylist())}\n".encode())


def write_rows(frame: pd.DataFrame, output: BinaryIO) -> None:
    """A line for each row. Numbers read back exactly, and a tuple becomes a JSON list."""
    if len(frame):
        columns = [pc.fill_null(_cells(column), "") for _, column in frame.items()]
        lines = pc.binary_join_element_wise(*columns, ",")
        text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
        output.write(text[0].as_buffer())
        output.write(b"\n")


def _cells(column: pd.Series) -> pa.Array:
    if column.dtype.kind in "fiu" or isinstance(column.dtype, pd.StringDtype):
        cells = pa.table({"cells": column})["cells"].combine_chunks()
        return cells.cast(pa.string()) if column.dtype.kind in "fiu" else _harmless(cells)
    # Labels, sets and decisions take few values, so each is spelled once.
    positions, values = pd.factorize(column)
    spellings = _harmless(pa.array([_spelling(value) for value in values], pa.string()))
    return spellings.take(pa.array(positions, mask=positions < 0))


def _spelling(value: object) -> str:
    if isinstance(value, tuple):
        items = [item.item() if isinstance(item, np.generic) else item for item in value]
        return json.dumps(items, ensure_ascii=False, default=str)
    return str(value)


def _harmless(text: pa.Array) -> pa.Array:
    """Put an apostrophe before what would start a formula, then quote as RFC 4180 asks."""
    text = text.cast(pa.string())
    is_formula = pc.and_not(
        pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _PLAIN_NUMBER)
    )
    text = pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
    text = pc.replace_substring_regex(text, _FORMULA_AFTER_SPLIT, r"\1'\2")
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, _NEEDS_QUOTES), quoted, text)
