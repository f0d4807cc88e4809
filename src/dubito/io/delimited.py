"""CSV and its relatives, split into cells by the standard library's reader."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from dubito.data.headers import SAMPLE_ROWS, Row, is_value
from dubito.data.names import warn
from dubito.errors import InputError
from dubito.io.layout import Chunks, Expected, Layout, find_layout, in_chunks, usual_width
from dubito.io.streams import InputFile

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
    return in_chunks(_data_rows(file, encoding, mark, layout), layout.width, layout.names), mark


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
        f"Line {line:,} of {name} has {len(row)} cell{'s' * (len(row) != 1)}, but the table has "
        f"{layout.width}: {separator.join(row)[:60]!r}. Complete or remove the line, and put "
        f"quotes around any cell that holds {separator!r}. If that is not the separator, give "
        "--separator."
    )
