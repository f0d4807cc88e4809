"""Tables that are not delimited text: Parquet, workbooks and JSON."""

import io
import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

import pyarrow as pa

from dubito.data.cells import spell
from dubito.data.frames import check_width
from dubito.data.names import listed, match_names
from dubito.data.numerals import unambiguous
from dubito.errors import InputError
from dubito.io.layout import SAMPLE_ROWS, Chunks, Expected, Row, chunk_rows, find_layout, in_chunks
from dubito.io.streams import InputFile, check_unpacked_size

MAX_WORKBOOK_BYTES = 2 * 2**30
MAX_SHEET_CELLS = 100_000_000  # the reader allocates every cell up to the farthest one in use
_LAST_CELL = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]{1,3})(\d{1,7})"')


def read_parquet(file: InputFile) -> Chunks:
    """The table in chunks, with the types that the file gives."""
    from pyarrow import parquet  # each format's library is loaded only for its own files

    with suppress(ImportError):  # without these, pandas' periods would read as plain integers
        import_module("pandas.core.arrays.arrow.extension_types")
    try:
        table = parquet.ParquetFile(file.rewound(), buffer_size=2**16, pre_buffer=False)
        check_width(len(table.schema_arrow))
        # pandas stores a nameless index as a column, but it is not one of the user's.
        names = [name for name in table.schema_arrow.names if not name.startswith("__index_level_")]
        if not table.metadata.num_rows:
            yield table.schema_arrow.empty_table().select(names)
            return
        rows = chunk_rows(max(1, len(names)))
        for batch in table.iter_batches(rows, columns=names, use_threads=False):
            batch.validate(full=True)  # or damaged text would fail where it is first used
            yield pa.Table.from_batches([batch])
    except pa.ArrowException as error:
        raise InputError(
            f"{file.name} is not a whole Parquet file ({error}). Copy or save it again."
        ) from error


def read_workbook(file: InputFile, sheet_name: str | None, expected: Expected) -> Chunks:
    """One sheet in chunks, with every cell as text."""
    sheet = _open_sheet(file, sheet_name)
    cells = sheet.to_python() if sheet else []
    while cells and not any(map(spell, filter(lambda cell: cell != "", cells[-1]))):
        cells.pop()  # a stray space far below the table
    rows = [[cell if isinstance(cell, str) else spell(cell) for cell in row] for row in cells]
    spans = _fill_merged(rows, sheet) if rows else []
    layout = find_layout(file.name, rows[:SAMPLE_ROWS], expected)
    header = layout.start - 1
    if lower := [bottom for top, bottom in spans if layout.has_header and top <= header < bottom]:
        del rows[: max(lower)]  # a header of several rows has the columns' own names in the last
        layout = find_layout(file.name, rows[:SAMPLE_ROWS], Expected(header=True))
    yield from in_chunks(iter(rows[layout.start :]), layout.width, layout.names)


def read_json(file: InputFile, encoding: str) -> Chunks:
    """Records in chunks, with every value as text. A key that a record lacks is a gap."""
    keys: dict[str, None] = {}
    for record in _records(file, encoding):  # a first pass, so that all chunks are alike
        keys.update(dict.fromkeys(record))
        check_width(len(keys))
    if not keys:
        raise InputError(f"{file.name} is empty. It needs one JSON object for each row.")
    rows = ([*map(_json_text, map(record.get, keys))] for record in _records(file, encoding))
    yield from in_chunks(rows, len(keys), dict(enumerate(map(spell, keys))))


def _open_sheet(file: InputFile, name: str | None) -> Any:
    """The named sheet, or the only one that holds a table. None if all are empty."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        if file.head(2) == b"PK":
            _check_workbook_size(file)
        book = CalamineWorkbook.from_filelike(file.rewound())
        if name is not None:
            return book.get_sheet_by_name(_find_sheet(file, book.sheet_names, name))
        visible = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        filled = [s for s in map(book.get_sheet_by_name, visible) if s.height]
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{file.name} is not a workbook that can be read ({error}). If it is a zip archive, "
            "unpack it; otherwise save it again as xlsx or CSV."
        ) from error
    tables = [s for s in filled if s.width > 1 and s.height > 1] or filled  # and not notes
    if len(tables) > 1:
        raise InputError(
            f"{file.name} has the sheets {listed([s.name for s in tables])}. "
            "Choose one with --sheet."
        )
    return tables[0] if tables else None


def _check_workbook_size(file: InputFile) -> None:
    size = file.stream.seek(0, io.SEEK_END)
    with zipfile.ZipFile(file.rewound()) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        check_unpacked_size(file.name, size, unpacked, MAX_WORKBOOK_BYTES)
        for name in archive.namelist():
            if not name.startswith("xl/worksheets/"):
                continue
            with archive.open(name) as member:
                extent = _LAST_CELL.search(member.read(4096))
            letters, height = (extent[1], int(extent[2])) if extent else (b"", 0)
            width = sum((letter - 64) * 26**place for place, letter in enumerate(letters[::-1]))
            if width * height > MAX_SHEET_CELLS:
                raise InputError(
                    f"A sheet of {file.name} reaches to cell {letters.decode()}{height}, and the "
                    f"limit is {MAX_SHEET_CELLS:,} cells. Delete the rows and columns beyond the "
                    "table, or save it as CSV."
                )


def _find_sheet(file: InputFile, names: list[str], sheet: str) -> str:
    if found := match_names([sheet], names):
        return names[found[sheet]]
    if sheet.isdecimal() and 1 <= int(sheet) <= len(names):
        return names[int(sheet) - 1]
    raise InputError(f"{file.name} has no sheet {sheet!r}. Give --sheet one of {listed(names)}.")


def _fill_merged(rows: list[Row], sheet: Any) -> list[tuple[int, int]]:
    """Copies a cell that is merged over rows into each. Returns their first and last rows."""
    spans, (first_row, first_column) = [], sheet.start
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        top, left = top - first_row, left - first_column
        bottom = min(bottom - first_row, len(rows) - 1)
        if 0 <= top < bottom and 0 <= left < len(rows[top]):
            spans.append((top, bottom))
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return spans


def _records(file: InputFile, encoding: str) -> Iterator[dict[str, Any]]:
    # Numbers stay as they were written, since they may be identifiers or labels.
    decode = json.JSONDecoder(parse_float=unambiguous, parse_int=str, parse_constant=str).decode
    with file.text(encoding) as lines:
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            is_list = line.lstrip().startswith("[")
            try:
                records = decode(line + lines.read()) if is_list else [decode(line)]
            except (json.JSONDecodeError, RecursionError) as error:
                raise InputError(
                    f"Line {number:,} of {file.name} is not valid JSON. "
                    "JSON Lines has one whole object on each line."
                ) from error
            if not all(map(_is_row, records)):
                raise InputError(
                    f"Line {number:,} of {file.name} is not a JSON object for one row. Write each "
                    'as {"column": value, ...} (in pandas, to_json with orient="records").'
                )
            yield from records


def _is_row(record: object) -> bool:
    """pandas' default layout is one object that holds an object for each column."""
    if not isinstance(record, dict):
        return False
    return not record or not all(isinstance(value, dict | list) for value in record.values())


def _json_text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)
