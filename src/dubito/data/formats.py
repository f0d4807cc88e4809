"""Tables that are not delimited text: Parquet, workbooks and JSON Lines."""

import io
import json
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from dubito.data.cells import spell
from dubito.data.frames import check_width
from dubito.data.grid import SAMPLE_ROWS, Chunks, Row, find_grid, in_chunks
from dubito.data.names import listed, match_names
from dubito.data.numerals import unmistakable
from dubito.data.options import ReadOptions
from dubito.data.sources import Source, check_unpacked_size
from dubito.errors import InputError

MAX_WORKBOOK_BYTES = 2 * 2**30
_PARQUET_CHUNK_CELLS = 1_000_000


def read_parquet(source: Source) -> Chunks:
    """The table in chunks, with the types that the file gives."""
    from pyarrow import parquet  # each format's library is loaded only for its own files

    try:
        file = parquet.ParquetFile(source.rewound(), buffer_size=2**16, pre_buffer=False)
        check_width(len(file.schema_arrow))
        # pandas stores a nameless index as a column, but it is not one of the user's.
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        if not file.metadata.num_rows:
            yield file.schema_arrow.empty_table().select(names)
            return
        rows = min(50_000, _PARQUET_CHUNK_CELLS // max(1, len(names)))
        for batch in file.iter_batches(rows, columns=names, use_threads=False):
            yield pa.Table.from_batches([batch])
    except pa.ArrowException as error:
        raise InputError(
            f"{source.name} is not a whole Parquet file ({error}). Copy or save it again."
        ) from error


def read_workbook(source: Source, options: ReadOptions, expected: Sequence[str]) -> Chunks:
    """One sheet in chunks, with every cell as text."""
    rows = [
        [cell if isinstance(cell, str) else spell(cell) for cell in row]
        for row in _sheet_rows(source, options.sheet)
    ]
    grid = find_grid(source.name, rows[:SAMPLE_ROWS], options.header, expected)
    yield from in_chunks(iter(rows[grid.start :]), grid.width, grid.names)


def read_json(source: Source, encoding: str) -> Chunks:
    """Records in chunks, with every value as text. A key that a record lacks is a gap."""
    keys: dict[str, None] = {}
    for record in _records(source, encoding):  # a first pass, so that all chunks are alike
        keys.update(dict.fromkeys(record))
        check_width(len(keys))
    if not keys:
        raise InputError(f"{source.name} is empty. It needs one JSON object for each row.")
    rows = (_json_row(record, keys) for record in _records(source, encoding))
    yield from in_chunks(rows, len(keys), dict(enumerate(map(spell, keys))))


def _sheet_rows(source: Source, sheet: str | None) -> list[list[Any]]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        if source.head(2) == b"PK":
            size = source.stream.seek(0, io.SEEK_END)
            with zipfile.ZipFile(source.rewound()) as archive:
                unpacked = sum(member.file_size for member in archive.infolist())
            check_unpacked_size(source.name, size, unpacked, MAX_WORKBOOK_BYTES)
        book = CalamineWorkbook.from_filelike(source.rewound())
        if sheet is not None:
            return book.get_sheet_by_name(_find_sheet(source, book.sheet_names, sheet)).to_python()
        visible = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        filled = [s for s in map(book.get_sheet_by_name, visible) if s.height]
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{source.name} is not a workbook that can be read ({error}). If it is a zip archive, "
            "unpack it; otherwise save it again as xlsx or CSV."
        ) from error
    tables = [s for s in filled if s.width > 1 and s.height > 1] or filled  # and not notes
    if len(tables) > 1:
        raise InputError(
            f"{source.name} has the sheets {listed([s.name for s in tables])}. "
            "Choose one with --sheet."
        )
    return tables[0].to_python() if tables else []


def _find_sheet(source: Source, names: list[str], sheet: str) -> str:
    if found := match_names([sheet], names):
        return names[found[sheet]]
    if sheet.isdecimal() and 1 <= int(sheet) <= len(names):
        return names[int(sheet) - 1]
    raise InputError(f"{source.name} has no sheet {sheet!r}. Give --sheet one of {listed(names)}.")


def _records(source: Source, encoding: str) -> Iterator[dict[str, Any]]:
    # Numbers stay as they were written, since they may be identifiers or labels.
    decode = json.JSONDecoder(parse_float=unmistakable, parse_int=str, parse_constant=str).decode
    with source.text(encoding) as lines:
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            is_list = line.lstrip().startswith("[")
            try:
                records = decode(line + lines.read()) if is_list else [decode(line)]
            except (json.JSONDecodeError, RecursionError) as error:
                raise InputError(
                    f"Line {number:,} of {source.name} is not valid JSON. "
                    "JSON Lines has one whole object on each line."
                ) from error
            if not all(isinstance(record, dict) for record in records):
                raise InputError(
                    f"Line {number:,} of {source.name} is not a JSON object. "
                    'Write each row as {"column": value, ...}.'
                )
            yield from records


def _json_row(record: dict[str, Any], keys: dict[str, None]) -> Row:
    values = map(record.get, keys)
    return [v if isinstance(v, str) else "" if v is None else json.dumps(v) for v in values]
