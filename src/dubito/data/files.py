"""Reading a table from a file, however it was saved.

Cells of text files stay text: what a column is gets decided in one place, for files and frames.
"""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pandas as pd
import pyarrow as pa

from dubito.data.cells import may_be_gap, spell
from dubito.data.charsets import detect_encoding
from dubito.data.dates import read_dates
from dubito.data.delimited import find_separator, read_delimited
from dubito.data.formats import read_json, read_parquet, read_workbook
from dubito.data.frames import from_arrow
from dubito.data.grid import Chunks
from dubito.data.names import check_distinct, find_name, match_names
from dubito.data.notation import Notation, Readings
from dubito.data.numerals import read_numerals
from dubito.data.options import ReadOptions
from dubito.data.schema import TableSchema
from dubito.data.sources import Source, open_source
from dubito.errors import DubitoWarning, InputError

__all__ = ["ReadOptions", "find_column", "read_table", "stream_table"]

_WORK_IT_OUT = ReadOptions()
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_JSON_OBJECT = re.compile(r'^\s*(?:\[\s*)?\{\s*(?:"[^"]+"\s*:|\})', re.MULTILINE)
_EVIDENCE_CELLS = 10_000


def read_table(
    source: str | Path, options: ReadOptions = _WORK_IT_OUT, *, schema: TableSchema | None = None
) -> pd.DataFrame:
    """The whole table. "-" is standard input.

    A model's schema helps to find the header, and its columns get the schema's spelling.
    """
    with _open_table(source, options, schema) as (chunks, notation):
        return _to_frame(pa.concat_tables(chunks), notation, first_row=0)


def stream_table(
    source: str | Path, options: ReadOptions = _WORK_IT_OUT, *, schema: TableSchema | None = None
) -> Iterator[pd.DataFrame]:
    """The table in chunks of bounded size, at least one. Their index counts rows from 0."""
    with _open_table(source, options, schema) as (chunks, notation):
        first_row = 0
        for chunk in chunks:
            yield _to_frame(chunk, notation, first_row)
            first_row += len(chunk)


def find_column(frame: pd.DataFrame, name: str) -> str:
    """The frame's own spelling of a name that may differ in letter case or spaces."""
    names = [str(label) for label in frame.columns]
    return names[find_name(name, names)]


@contextmanager
def _open_table(
    path: str | Path, options: ReadOptions, schema: TableSchema | None
) -> Iterator[tuple[Iterator[pa.Table], Notation]]:
    with open_source(path) as source:
        chunks, separator = _read(source, options, schema.names if schema else ())
        with closing(chunks):
            first = next(chunks)
            names = _column_names(source, first.column_names, options, schema)
            notation = Notation(True, separator, options.decimal, options.date_order)
            renamed = (chunk.rename_columns(names) for chunk in chain([first], chunks))
            yield renamed, _with_evidence(notation, first)


def _read(
    source: Source, options: ReadOptions, expected: Sequence[str]
) -> tuple[Chunks, str | None]:
    """The chunks and their separator. The content tells the format, since names often lie."""
    head = source.head(1024)
    if head.startswith(_WORKBOOK_SIGNATURES):
        return read_workbook(source, options, expected), None
    if options.sheet is not None:
        message = f"{source.name} is not a workbook, so --sheet does not apply to it."
        warnings.warn(message, DubitoWarning, stacklevel=2)
    if head.startswith(b"PAR1\x15") or (head.startswith(b"PAR1") and b"\0" in head):
        return read_parquet(source), None
    encoding = detect_encoding(source, options.encoding)
    if _JSON_OBJECT.search(head.decode(encoding, errors="ignore")):
        return read_json(source, encoding), None
    separator = options.separator_character or find_separator(source, encoding)
    return read_delimited(source, encoding, separator, options, expected), separator


def _column_names(
    source: Source, names: list[str], options: ReadOptions, schema: TableSchema | None
) -> list[str]:
    check_distinct(names)
    if schema is None:
        return names
    if names == [str(number + 1) for number in range(len(names))]:
        return _name_by_position(source, names, options, schema)
    spelled = {position: name for name, position in match_names(schema.names, names).items()}
    return [spelled.get(position, name) for position, name in enumerate(names)]


def _name_by_position(
    source: Source, numbers: list[str], options: ReadOptions, schema: TableSchema
) -> list[str]:
    """A file without a header has the training file's columns, or just the model's."""
    is_numbered = all(name.isdecimal() for name in schema.names)
    if len(numbers) == len(schema.names) and (is_numbered or options.header is False):
        return list(schema.names)
    if not is_numbered:
        raise InputError(
            f"{source.name} has no header, and the model knows its columns by name. Add a header, "
            f"or give just its {len(schema.names)} columns in the training order with --no-header."
        )
    if len(numbers) > len(schema.names) + 1:  # one more is the target
        warnings.warn(
            f"{source.name} has no header and {len(numbers)} columns, more than in training. They "
            "go by position, so the answers are right only if the extra ones come last.",
            DubitoWarning,
            stacklevel=2,
        )
    return [str(int(number) - schema.integer_labels) for number in numbers]


def _with_evidence(notation: Notation, chunk: pa.Table) -> Notation:
    """One program wrote the whole file, so one column's 1,5 tells what another's 1,234 means."""
    head = chunk.slice(0, max(1, _EVIDENCE_CELLS // max(1, chunk.num_columns)))
    columns = [
        [text for text in map(spell, set(column.to_pylist())) if not may_be_gap(text)]
        for column in head.columns
        if pa.types.is_string(column.type)
    ]
    decimal, date_order = (
        _sole_convention(columns, read_numerals),
        _sole_convention(columns, read_dates),
    )
    return replace(notation, seen_decimal=decimal, seen_date_order=date_order)


def _sole_convention(columns: list[list[str]], read: Callable[[list[str]], Readings]) -> str | None:
    shown = {name for r in map(read, columns) if r.readable.all() for name in r.shown()}
    return shown.pop() if len(shown) == 1 else None


def _to_frame(table: pa.Table, notation: Notation, first_row: int) -> pd.DataFrame:
    frame = from_arrow(table)
    frame.index = pd.RangeIndex(first_row, first_row + len(frame))
    notation.attach(frame)
    return frame
