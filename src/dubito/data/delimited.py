"""CSV and its relatives."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from dubito.data.grid import (
    SAMPLE_ROWS,
    Chunks,
    Grid,
    Row,
    find_grid,
    in_chunks,
    is_value,
    usual_width,
)
from dubito.data.options import ReadOptions
from dubito.data.sources import Source
from dubito.errors import InputError

_SEPARATORS = ("\t", ";", "|", ",")  # on a tie the first wins: commas also occur inside numbers
_SAMPLE_CHARACTERS = 2**20
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9.]+(?:,[0-9]+)?")


def find_separator(source: Source, encoding: str) -> str:
    """The separator that cuts most of the first lines into equally many cells."""
    lines = _first_lines(source, encoding)
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):  # Excel's hint
        return declared[1]
    filled = [line.strip() for line in lines if line.strip()]
    if filled and "," not in filled[0] and all(map(_DECIMAL_COMMA.fullmatch, filled[1:])):
        is_one_column = not any(mark in filled[0] for mark in _SEPARATORS)
        if is_one_column and any("," in line for line in filled):
            return ";"
    scores = {mark: _regularity(_split(lines, mark)) for mark in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    if scores[best]:
        return best
    by_spaces = _split(filled, " ")
    is_aligned = _regularity(by_spaces) == 1 and any(map(is_value, by_spaces[-1]))
    return " " if is_aligned and not is_value(filled[-1]) else ","


def read_delimited(
    source: Source, encoding: str, separator: str, options: ReadOptions, expected: Sequence[str]
) -> Chunks:
    """The table in chunks, with every cell as text."""
    sample = _split(_first_lines(source, encoding), separator)
    grid = find_grid(source.name, sample, options.header, expected)
    with source.text(encoding) as lines:
        yield from in_chunks(
            _data_rows(source.name, lines, separator, grid), grid.width, grid.names
        )


def _first_lines(source: Source, encoding: str) -> list[str]:
    sample, size = [], 0
    with source.text(encoding) as lines:
        for line in islice(lines, SAMPLE_ROWS):
            sample.append(line)
            size += len(line)
            if size > _SAMPLE_CHARACTERS and len(sample) >= 20:
                break
    return sample


def _split(lines: list[str], separator: str) -> list[Row]:
    rows: list[Row] = []
    try:
        rows.extend(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    except csv.Error:  # an endless cell: the wrong separator, or a fault that reading will name
        return rows
    return rows


def _regularity(rows: list[Row]) -> float:
    """The share of rows of the usual width; none if that is a single cell."""
    filled = [row for row in rows if any(row)]
    width = usual_width(row for row in filled if len(row) > 1)
    regular = [position for position, row in enumerate(filled) if len(row) == width]
    table = filled[regular[0] :] if regular else []  # without its title
    is_table = 2 * sum(len(row) > 1 for row in table) > len(table)
    return len(regular) / len(filled) if is_table else 0.0


def _data_rows(name: str, lines: Iterable[str], separator: str, grid: Grid) -> Iterator[Row]:
    """The standard library's parser, which unlike Arrow's knows its line and can mend a row."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = blanks = 0
    try:
        for _ in islice(reader, grid.start):
            line = reader.line_num
        for row in reader:
            line += 1
            if reader.line_num != line:
                _check_quotes(name, row, line, separator, grid.width)
                line = reader.line_num
            if len(row) != grid.width:
                if len(row) <= 1 and not "".join(row).strip(" \t\x1a"):
                    blanks += grid.width == 1  # with one column, that is how a gap looks
                    continue
                row = _trimmed(name, row, line, separator, grid)
            if blanks:
                yield from [[""]] * blanks
                blanks = 0
            yield row
    except csv.Error as error:
        raise InputError(
            f"{name} cannot be read from line {line + 1:,} ({error}). Look there for a quotation "
            "mark that is never closed."
        ) from error


def _check_quotes(name: str, row: Row, line: int, separator: str, width: int) -> None:
    """A cell may span lines, but if all of them look like rows, a stray quote swallowed them."""
    for cell in row:
        inner = [text for text in cell.splitlines()[1:] if text]
        is_swallowed = inner and all(text.count(separator) == width - 1 for text in inner)
        if len(row) < width or (is_swallowed and (width > 3 or cell.endswith(("\n", "\r")))):
            raise InputError(
                f"Line {line:,} of {name} opens a quotation mark that runs on into later rows. "
                'Close it, or write it as "" inside a quoted cell.'
            )


def _trimmed(name: str, row: Row, line: int, separator: str, grid: Grid) -> Row:
    """Forgives a separator too many or too few at the end of a line, where no cell is lost."""
    if len(row) > max(grid.names) and not "".join(row[grid.width :]).strip():
        return (row + [""] * grid.width)[: grid.width]
    reference = "the header has" if grid.has_header else "the other rows have"
    raise InputError(
        f"Line {line:,} of {name} has {len(row)} cell{'s' * (len(row) != 1)}, but {reference} "
        f"{grid.width}: {separator.join(row)[:60]!r}. Complete or remove the line, and put quotes "
        f"around any cell that holds {separator!r}. If that is not the separator, give --separator."
    )
