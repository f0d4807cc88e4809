"""Reading a table from a file, however it was saved.

Cells of text files stay text, so that files and frames share one place that decides their kinds.
"""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import pandas as pd
import pyarrow as pa

from dubito.data.cells import Dialect, is_total, may_be_gap, spell
from dubito.data.dates import DATE_ORDERS, read_dates
from dubito.data.frames import check_distinct, from_arrow, match_names
from dubito.data.headers import Expected
from dubito.data.numbers import read_numerals
from dubito.data.numerals import DECIMAL_MARKS
from dubito.data.table import TableSchema
from dubito.errors import InputError, warn
from dubito.io.formats import (
    Chunks,
    read_delimited,
    read_json,
    read_typed,
    read_workbook,
    typed_format,
)
from dubito.io.streams import InputFile, open_input, text_encoding

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_JSON_OBJECT = re.compile(r'^\s*(?:\[\s*)?\{\s*(?:"[^"]+"\s*:|\})', re.MULTILINE)
_EVIDENCE_CELLS = 10_000
_SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "pipe": "|", "space": " "}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Each field left at None is worked out from the file."""

    separator: str | None = None  # one character, or comma, semicolon, tab, pipe or space
    encoding: str | None = None
    header: bool | None = None  # whether a row of names comes before the data
    decimal: str | None = None  # "." or ","
    date_order: str | None = None  # "dmy" or "mdy"
    sheet: str | None = None  # a name, or a number from 1
    missing: tuple[str, ...] = ()  # the file's own markers for a gap

    def __post_init__(self) -> None:
        mark = self.separator_character
        if mark is not None and (len(mark) != 1 or not mark.isascii() or mark in '"\r\n\0'):
            raise InputError(
                f"--separator must be one character, or comma, semicolon, tab, pipe or space, "
                f"not {self.separator!r}."
            )
        if self.decimal not in (None, *DECIMAL_MARKS):
            raise InputError(f"--decimal must be '.' or ',', not {self.decimal!r}.")
        if self.date_order not in (None, *DATE_ORDERS):
            raise InputError(f"--date-order must be dmy or mdy, not {self.date_order!r}.")
        try:
            "a".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError) as error:
            raise InputError(
                f"--encoding {self.encoding!r} is not known. Usual ones are utf-8 and cp1252."
            ) from error

    @property
    def separator_character(self) -> str | None:
        """The separator itself, if it was given by name."""
        return self.separator and _SEPARATORS.get(self.separator, self.separator)


AUTOMATIC = ReadOptions()


def read_table(
    source: str | Path, options: ReadOptions = AUTOMATIC, *, schema: TableSchema | None = None
) -> pd.DataFrame:
    """The whole table. "-" is standard input.

    A model's schema helps to find the header, and its columns get the schema's spelling.
    """
    with _open_table(source, options, schema) as (chunks, dialect):
        return _to_frame(pa.concat_tables(chunks), dialect, first_row=0)


def stream_table(
    source: str | Path, options: ReadOptions = AUTOMATIC, *, schema: TableSchema | None = None
) -> Iterator[pd.DataFrame]:
    """The table in chunks of bounded size, at least one. Their index counts rows from 0."""
    with _open_table(source, options, schema) as (chunks, dialect):
        first_row = 0
        for chunk in chunks:
            yield _to_frame(chunk, dialect, first_row)
            first_row += len(chunk)
        if len(chunk) and chunk.num_columns > 1:
            _warn_of_footer(chunk.slice(len(chunk) - 1).columns, first_row)


@contextmanager
def _open_table(
    path: str | Path, options: ReadOptions, schema: TableSchema | None
) -> Iterator[tuple[Iterator[pa.Table], Dialect]]:
    with open_input(path) as file:
        chunks, separator = _read(file, options, schema)
        with closing(chunks):
            first = next(chunks)
            names = _column_names(file, first.column_names, options, schema)
            dialect = Dialect(True, separator, options.decimal, options.date_order, options.missing)
            renamed = (chunk.rename_columns(names) for chunk in chain([first], chunks))
            yield renamed, _with_evidence(dialect, first)


def _read(
    file: InputFile, options: ReadOptions, schema: TableSchema | None
) -> tuple[Chunks, str | None]:
    """The chunks and their separator. The format goes by the content, not by the file's name."""
    known = schema or TableSchema(())
    gaps = (*known.missing, *(word for column in known.measured for word in column.format.gaps))
    levels = {level for column in known.categories for level in column.levels}
    expected = Expected(options.header, known.names, options.missing + gaps, levels)
    head = file.head(1024)
    if head.startswith(_WORKBOOK_SIGNATURES):
        return read_workbook(file, options.sheet, expected), None
    if options.sheet is not None:
        warn(f"{file.name} is not a workbook, so --sheet does not apply to it.")
    if kind := typed_format(head):
        return read_typed(file, kind, options.encoding), None
    encoding = text_encoding(file, options.encoding)
    if _JSON_OBJECT.search(head.decode(encoding, errors="ignore")):
        return read_json(file, encoding), None
    return read_delimited(file, encoding, options.separator_character, expected)


def _column_names(
    file: InputFile, names: list[str], options: ReadOptions, schema: TableSchema | None
) -> list[str]:
    check_distinct(names)
    if schema is None:
        return names
    if names == [str(number + 1) for number in range(len(names))]:
        return _name_by_position(file, names, options, schema)
    spelled = {position: name for name, position in match_names(schema.names, names).items()}
    return [spelled.get(position, name) for position, name in enumerate(names)]


def _name_by_position(
    file: InputFile, numbers: list[str], options: ReadOptions, schema: TableSchema
) -> list[str]:
    """A file without a header has the training file's columns, or just the model's."""
    is_numbered = all(name.isdecimal() for name in schema.names)
    if len(numbers) == len(schema.names) and (is_numbered or options.header is False):
        return list(schema.names)
    if not is_numbered:
        raise InputError(
            f"{file.name} has no header, and the model knows its columns by name. Add a header, "
            f"or give just its {len(schema.names)} columns in the training order with --no-header."
        )
    if len(numbers) > len(schema.names) + 1:  # one more is the target
        warn(
            f"{file.name} has no header and {len(numbers)} columns, more than in training. They "
            "go by position, so the answers are right only if the extra ones come last."
        )
    return [str(int(number) - schema.integer_labels) for number in numbers]


def _with_evidence(dialect: Dialect, chunk: pa.Table) -> Dialect:
    """One program wrote the whole file, so one column's 1,5 tells what another's 1,234 means."""
    head = chunk.slice(0, max(1, _EVIDENCE_CELLS // max(1, chunk.num_columns)))
    columns = [
        [text for text in map(spell, set(column.to_pylist())) if not may_be_gap(text)]
        for column in head.columns
        if column.type in (pa.string(), pa.large_string())
    ]
    seen = []
    for read in (read_numerals, read_dates):
        found = {name for r in map(read, columns) if r.readable.all() for name in r.implied()}
        seen.append(found.pop() if len(found) == 1 else None)
    return replace(dialect, seen_decimal=seen[0], seen_date_order=seen[1])


def _warn_of_footer(last_row: list[pa.ChunkedArray], number: int) -> None:
    is_sum = is_total(last_row[0][0].as_py())
    if is_sum or all(cell.null_count for cell in last_row):
        warn(
            f"The table ends with {'a total' if is_sum else 'an empty row'} in row {number:,}, "
            "which gets an answer as every row does. Remove it if it is not a case."
        )


def _to_frame(table: pa.Table, dialect: Dialect, first_row: int) -> pd.DataFrame:
    frame = from_arrow(table)
    frame.index = pd.RangeIndex(first_row, first_row + len(frame))
    dialect.attach(frame)
    return frame
