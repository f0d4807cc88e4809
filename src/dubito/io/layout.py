"""Finding the table in rows of text cells: where it starts, and whether it has a header."""

from collections import Counter
from collections.abc import Container, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dubito.data.cells import may_be_gap, spell
from dubito.data.frames import check_width, match_names
from dubito.data.headers import VOTING_COLUMNS, Row, further_header, is_header, is_value
from dubito.errors import InputError, listed, warn

Spans: TypeAlias = Sequence[tuple[int, int]]  # the first and the last row of merged cells
Chunks: TypeAlias = Generator[pa.Table, None, None]

_CHUNK_CELLS, _MOST_CHUNK_CELLS = 500_000, 20_000_000
_CHUNK_ROWS, _FEWEST_CHUNK_ROWS = 50_000, 1000


@dataclass(frozen=True)
class Layout:
    """Where the table lies among the rows."""

    start: int  # the first row of data
    width: int
    names: dict[int, str]  # by position; nameless, empty columns are left out


@dataclass(frozen=True)
class Expected:
    """What the user or a fitted model says about a file's first rows."""

    header: bool | None = None
    names: Sequence[str] = ()
    missing: Sequence[str] = ()  # the user's markers for a gap
    levels: Container[str] = ()  # of the model's categories


def find_layout(name: str, sample: list[Row], expected: Expected, spans: Spans = ()) -> Layout:
    """From the first rows of the file. A header merged over rows has its names in the last."""
    markers = {text for text in expected.missing if not is_value(text)}
    rows = [["?" if text in markers else text for text in map(spell, row)] for row in sample]
    if not any(map(any, rows)):
        raise InputError(f"{name} is empty. It needs a header and rows of data.")
    header = expected.header
    top = None if header is False else _row_with_names(rows, expected.names)
    if top is None:
        top = _first_full_row(rows)
        if not (is_header(name, rows[top], rows[top + 1 :]) if header is None else header):
            return _without_header(rows, top)
    top = max([top, *(last for first, last in spans if first <= top < last)])
    names = {
        position: text or f"Unnamed: {position}"  # as pandas names them
        for position, text in enumerate(map(spell, sample[top]))
        if text or any(any(row[position : position + 1]) for row in rows[top + 1 :])
    }
    if further := further_header(rows[top + 1 :], expected.levels):
        warn(
            f"Skipped {further} more row{'s' * (further > 1)} of header below the names in {name}, "
            f"from {listed(sample[top + 1], 3)}. If such a row is data, move it down the table."
        )
    return Layout(top + 1 + further, len(rows[top]), names)


def chunk_rows(width: int) -> int:
    """A chunk costs a fixed time per column, so short chunks would make wide tables quadratic."""
    check_width(width := max(width, 1))
    rows = min(_CHUNK_ROWS, max(_FEWEST_CHUNK_ROWS, _CHUNK_CELLS // width))
    return min(rows, _MOST_CHUNK_CELLS // width)


def in_chunks(rows: Iterator[Row], width: int, names: dict[int, str]) -> Chunks:
    """Rows of equal width as tables of text, at least one. An empty cell is null."""
    unnamed, is_first = [position for position in range(width) if position not in names], True
    while True:
        cells = pa.array(chain.from_iterable(islice(rows, chunk_rows(width))), pa.large_string())
        if not (len(cells) or is_first):
            return
        cells = pc.if_else(pc.equal(pc.ascii_trim_whitespace(cells), ""), None, cells)
        columns = [cells.take(np.arange(position, len(cells), width)) for position in range(width)]
        if filled := [i + 1 for i in unnamed if columns[i].null_count < len(columns[i])]:
            warn(f"Column {filled[0]} has no name, and is left out. Name it in the header.")
        yield pa.table([columns[position] for position in names], names=list(names.values()))
        is_first = False


def _row_with_names(rows: list[Row], expected: Sequence[str]) -> int | None:
    if all(name.isdecimal() for name in expected):  # data may hold such names by chance
        is_named = len(expected) > 2 and rows[0][: len(expected)] == list(expected)
        return 0 if is_named else None
    words = [name for name in expected if not name.isdecimal()][:VOTING_COLUMNS]
    matches = [len(match_names(words, row)) for row in rows[:30]]
    return matches.index(max(matches)) if 2 * max(matches) > len(words) else None


def usual_width(rows: Iterable[Row]) -> int:
    """The commonest number of cells, and the larger on a tie."""
    counts = Counter(len(row) for row in rows if any(row))
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _first_full_row(rows: list[Row]) -> int:
    """Skips a title, which fills few of the table's columns."""
    width = usual_width(rows)
    used = {i for row in rows if len(row) == width for i, text in enumerate(row) if text}
    for position, row in enumerate(rows):
        filled = sum(map(bool, row))
        if filled and filled == len(used) - 1 and len(row) == width and not row[min(used)]:
            return position  # a header with no name for the index
        is_caption = filled < len(used) and _begins_with_names(rows[position + 1 :], len(used))
        if 2 * filled > len(used) and not is_caption:
            return position
    return next(position for position, row in enumerate(rows) if any(row))


def _begins_with_names(rows: list[Row], columns: int) -> bool:
    """Whether a full row of different words comes first, with values below it."""
    first, *body = [*islice(filter(any, rows), 6)] or [[]]
    words = {text for text in first if not may_be_gap(text) and not is_value(text)}
    return len(words) == columns and any(is_value(text) for row in body for text in row)


def _without_header(rows: list[Row], top: int) -> Layout:
    width = usual_width(rows[top:])
    # Rows with many gaps look like a title, but hold values or the words of later rows.
    while top and _is_sparse_data(rows[top - 1], rows[top:], width):
        top -= 1
    return Layout(top, width, {i: str(i + 1) for i in range(width)})


def _is_sparse_data(row: Row, body: list[Row], width: int) -> bool:
    return len(row) == width and all(
        may_be_gap(text) or is_value(text) or any(later[i : i + 1] == [text] for later in body)
        for i, text in enumerate(row)
    )
