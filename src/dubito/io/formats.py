"""The formats of a table, each read in chunks: delimited text, typed columns, workbooks, JSON."""

import csv
import fnmatch
import io
import json
import re
import zipfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from itertools import chain, islice
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dubito.data.cells import spell
from dubito.data.frames import check_width, match_names
from dubito.data.headers import (
    SAMPLE_ROWS,
    Expected,
    Layout,
    Row,
    find_layout,
    is_value,
    usual_width,
)
from dubito.data.numerals import unambiguous
from dubito.errors import InputError, counted, gist, listed, warn
from dubito.io.streams import InputFile, check_unpacked_size

Chunks: TypeAlias = Generator[pa.Table, None, None]

MAX_WORKBOOK_BYTES = 2 * 2**30
MAX_SHEET_CELLS = 100_000_000  # the reader allocates every cell up to the farthest one in use
_CHUNK_CELLS, _MOST_CHUNK_CELLS = 500_000, 20_000_000
_CHUNK_ROWS, _FEWEST_CHUNK_ROWS = 50_000, 1000
_SIGNATURES = {
    "Parquet": rb"PAR1(?:\x15|.*\0)",
    "Feather": rb"ARROW1\0|FEA1\0",
    "Stata": rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01",
    "sas7bdat": rb"\0{12}\xc2\xea\x81\x60",
    "xport": rb"HEADER RECORD\*{7}LIB",
}
_XPORT_ZERO = 16.0**-65  # as pandas reads it
_LAST_CELL = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]{1,3})(\d{1,7})"')
_SEPARATORS = ("\t", ";", "|", ",")  # on a tie the first wins: commas also occur inside numbers
_SAMPLE_CHARACTERS = 2**20
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9.]+(?:,[0-9]+)?")


def read_delimited(
    file: InputFile, encoding: str, separator: str | None, expected: Expected
) -> tuple[Chunks, str]:
    """The table in chunks with every cell as text, and its separator."""
    sample, size = [], 0
    with file.text(encoding) as lines:
        for line in islice(lines, SAMPLE_ROWS):
            sample.append(line)
            size += len(line)
            if size > _SAMPLE_CHARACTERS and len(sample) >= 20:
                break
    if any(line.lstrip().lower().startswith(("@relation ", "@relation\t")) for line in sample):
        raise InputError(
            f"{file.name} is ARFF, which is not read. Convert it to CSV, as with "
            "pandas.DataFrame(scipy.io.arff.loadarff(path)[0]).to_csv(...), or in Weka."
        )
    mark = separator or _find_separator(sample)
    layout = find_layout(file.name, _split(sample, mark), expected)
    return _in_chunks(_data_rows(file, encoding, mark, layout), layout.width, layout.names), mark


def _find_separator(lines: list[str]) -> str:
    """The separator that cuts most lines into equally many cells.

    `csv.Sniffer` counts characters, and so is misled by a title or by decimal commas.
    """
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):  # Excel's hint
        return declared[1]
    name, *cells = [line.strip() for line in lines if line.strip()] or [""]
    is_one_column = {*name}.isdisjoint(_SEPARATORS) and all(map(_DECIMAL_COMMA.fullmatch, cells))
    if is_one_column and any("," in cell for cell in cells):
        return ";"
    scores = {mark: _regularity(_split(lines, mark)) for mark in _SEPARATORS}
    if any(scores.values()):
        return max(scores, key=scores.__getitem__)
    by_spaces = _split([name, *cells], " ")
    is_aligned = _regularity(by_spaces) == 1 and any(map(is_value, by_spaces[-1]))
    return " " if is_aligned and not is_value([name, *cells][-1]) else ","


def _split(lines: list[str], separator: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(csv.Error):  # an overlong cell: the wrong separator, or reported when read
        rows.extend(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    return rows


def _regularity(rows: list[Row]) -> float:
    """The share of rows of the usual width, or 0 if most rows below the title are one cell."""
    filled = [row for row in rows if any(row)]
    width = usual_width(row for row in filled if len(row) > 1)
    regular = [position for position, row in enumerate(filled) if len(row) == width]
    table = filled[regular[0] :] if regular else []
    is_table = 2 * sum(len(row) > 1 for row in table) > len(table)
    return len(regular) / len(filled) if is_table else 0.0


def _data_rows(file: InputFile, encoding: str, separator: str, layout: Layout) -> Iterator[Row]:
    width, blanks = layout.width, 0
    with file.text(encoding) as lines:
        records = _records(file.name, lines, separator, layout)
        for line, row in islice(records, layout.start, None):
            if len(row) != width:
                if len(row) <= 1 and not "".join(row).strip(" \t\x1a"):
                    blanks += width == 1  # with one column, a blank line is a missing value
                    continue
                row = _resized(file.name, row, line, separator, layout)
            if blanks:
                yield from [[""]] * blanks
                blanks = 0
            yield row


def _records(
    name: str, lines: Iterable[str], separator: str, layout: Layout
) -> Iterator[tuple[int, Row]]:
    """Each row and its first line. Arrow's reader is faster, but knows no line numbers."""
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for position, row in enumerate(reader):
            if reader.line_num > line:
                is_short = position >= layout.start and len(row) < layout.width
                _check_quotes(f"Line {line:,} of {name}", row, separator, layout.width, is_short)
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name} cannot be read from line {line:,} ({error}). Look there for a quotation "
            "mark that is never closed."
        ) from error


def _check_quotes(place: str, row: Row, separator: str, width: int, is_short: bool) -> None:
    """A quoted cell may span lines. If each line is a whole row, a stray quote has joined them."""
    long_cells = [cell for cell in row if "\n" in cell or "\r" in cell]
    text = separator.join(cell if cell in long_cells else "x" for cell in row)
    widths = [line.count(separator) + 1 for line in text.splitlines() if line.strip()]
    are_rows = len(widths) > 1 and sum(found == width for found in widths) > 0.75 * len(widths)
    are_rows |= width == 1 and text.startswith(("\n", "\r"))
    edges = (separator, "\n", "\r")
    is_lone = any(cell.startswith(edges) or cell.endswith(edges) for cell in long_cells)
    fault = f"{place} opens a quotation mark that runs on into later rows."
    if is_short or (are_rows and (is_lone or width > 3)):
        raise InputError(f'{fault} Close it, or write it as "" inside a quoted cell.')
    if are_rows and width > 1:  # with so few columns, prose can look like rows
        warn(f"{fault} They were read as one cell. If they are rows, close the mark.")


def _resized(name: str, row: Row, line: int, separator: str, layout: Layout) -> Row:
    """Allows a separator too many or too few at the end of a line, where no cell is lost."""
    if len(row) > max(layout.names) and not "".join(row[layout.width :]).strip():
        return (row + [""] * layout.width)[: layout.width]
    raise InputError(
        f"Line {line:,} of {name} has {counted(len(row), 'cell')}, but the table has "
        f"{layout.width}: {separator.join(row)[:60]!r}. Complete or remove the line, and put "
        f"quotes around any cell that holds {separator!r}. If that is not the separator, give "
        "--separator."
    )


def typed_format(head: bytes) -> str | None:
    """The format of a file that begins so, if it is one whose columns have types."""
    return next((kind for kind, sign in _SIGNATURES.items() if re.match(sign, head, re.S)), None)


def read_typed(file: InputFile, kind: str, encoding: str | None) -> Chunks:
    """The table in chunks, with the types that the file gives."""
    with suppress(ImportError):  # without these, pandas' periods would read as plain integers
        import_module("pandas.core.arrays.arrow.extension_types")
    try:
        for table in _typed_chunks(file, kind, encoding):
            table.validate(full=True)  # or damaged text would fail where it is first used
            # pandas stores a nameless index as a column, but it is not one of the user's.
            yield table.drop_columns([n for n in table.column_names if n.startswith("__index_")])
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the errors of pandas' readers share no other base
        is_text = isinstance(error, UnicodeError) or type(error) is LookupError
        remedy = "Name its encoding with --encoding" if is_text else "Copy or save it again"
        raise InputError(f"{file.name} is unreadable {kind} ({gist(error)}). {remedy}.") from error


def _typed_chunks(file: InputFile, kind: Any, encoding: str | None) -> Iterator[pa.Table]:
    from pyarrow import feather, parquet  # loaded only for such files

    if kind == "Parquet":
        source = parquet.ParquetFile(file.rewound(), buffer_size=2**16, pre_buffer=False)
        schema = source.schema_arrow
        batches = source.iter_batches(_chunk_rows(len(schema)), use_threads=False)
    else:
        if kind == "Feather":
            table = feather.read_table(file.rewound())
        elif kind == "Stata":
            table = _from_pandas(pd.read_stata(file.rewound()))
        else:
            encoding = encoding or ("utf-8" if kind == "xport" else "infer")
            table = _from_pandas(pd.read_sas(file.rewound(), format=kind, encoding=encoding))
        schema, batches = table.schema, table.to_batches(_chunk_rows(table.num_columns))
    tables = (pa.Table.from_batches([batch]) for batch in batches)
    yield next(tables, schema.empty_table())
    yield from tables


def _from_pandas(frame: pd.DataFrame) -> pa.Table:
    """A column in which only some values have labels becomes text, and is inferred as such."""
    for name, column in frame.items():
        if column.dtype.kind == "f":
            frame[name] = column.mask(column == _XPORT_ZERO, 0)
        elif column.dtype == "category" and column.cat.categories.inferred_type != "string":
            frame[name] = column.astype(object).map(spell)
    return pa.Table.from_pandas(frame, preserve_index=False)


def read_workbook(file: InputFile, sheet_name: str | None, expected: Expected) -> Chunks:
    """One sheet in chunks, with every cell as text."""
    sheet = _open_sheet(file, sheet_name)
    cells = sheet.to_python() if sheet else []
    while cells and not any(map(spell, filter(lambda cell: cell != "", cells[-1]))):
        cells.pop()  # a stray space far below the table
    rows = [[cell if isinstance(cell, str) else spell(cell) for cell in row] for row in cells]
    spans = _fill_merged(rows, sheet) if rows else []
    layout = find_layout(file.name, rows[:SAMPLE_ROWS], expected, spans)
    yield from _in_chunks(iter(rows[layout.start :]), layout.width, layout.names)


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
        names = listed([sheet.name for sheet in tables])
        raise InputError(f"{file.name} has the sheets {names}. Choose one with --sheet.")
    return tables[0] if tables else None


def _check_workbook_size(file: InputFile) -> None:
    size = file.stream.seek(0, io.SEEK_END)
    with zipfile.ZipFile(file.rewound()) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        check_unpacked_size(file.name, size, unpacked, MAX_WORKBOOK_BYTES)
        for name in fnmatch.filter(archive.namelist(), "xl/worksheets/*"):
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


def read_json(file: InputFile, encoding: str) -> Chunks:
    """Records in chunks, with every value as text. A key that a record lacks is a gap."""
    keys: dict[str, None] = {}
    for record in _json_records(file, encoding):  # a first pass, so that all chunks are alike
        keys.update(dict.fromkeys(record))
        check_width(len(keys))
    if not keys:
        raise InputError(f"{file.name} is empty. It needs one JSON object for each row.")
    rows = ([*map(_json_text, map(record.get, keys))] for record in _json_records(file, encoding))
    yield from _in_chunks(rows, len(keys), dict(enumerate(map(spell, keys))))


def _json_records(file: InputFile, encoding: str) -> Iterator[dict[str, Any]]:
    # Numbers stay as they were written, since they may be identifiers or labels.
    decode = json.JSONDecoder(parse_float=unambiguous, parse_int=str, parse_constant=str).decode
    with file.text(encoding) as lines:
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            is_list = line.lstrip().startswith("[")
            records: list[Any] = [None]
            with suppress(json.JSONDecodeError, RecursionError):
                records = decode(line + lines.read()) if is_list else [decode(line)]
            if not all(map(_is_row, records)):
                raise InputError(
                    f"Line {number:,} of {file.name} is not valid JSON for one row. Write each "
                    'as {"column": value, ...} (in pandas, to_json with orient="records").'
                )
            yield from records


def _is_row(record: object) -> bool:
    """pandas' default layout is one object that holds an object for each column."""
    cells = record.values() if isinstance(record, dict) else [[]]
    return not cells or not all(isinstance(cell, dict | list) for cell in cells)


def _json_text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)


def _chunk_rows(width: int) -> int:
    """A chunk costs a fixed time per column, so short chunks would make wide tables quadratic."""
    check_width(width := max(width, 1))
    rows = min(_CHUNK_ROWS, max(_FEWEST_CHUNK_ROWS, _CHUNK_CELLS // width))
    return min(rows, _MOST_CHUNK_CELLS // width)


def _in_chunks(rows: Iterator[Row], width: int, names: dict[int, str]) -> Chunks:
    """Rows of equal width as tables of text, at least one. An empty cell is null."""
    unnamed, is_first = [position for position in range(width) if position not in names], True
    while True:
        cells = pa.array(chain.from_iterable(islice(rows, _chunk_rows(width))), pa.large_string())
        if not (len(cells) or is_first):
            return
        cells = pc.if_else(pc.equal(pc.ascii_trim_whitespace(cells), ""), None, cells)
        columns = [cells.take(np.arange(position, len(cells), width)) for position in range(width)]
        if filled := [i + 1 for i in unnamed if columns[i].null_count < len(columns[i])]:
            warn(f"Column {filled[0]} has no name, and is left out. Name it in the header.")
        yield pa.table([columns[position] for position in names], names=list(names.values()))
        is_first = False
