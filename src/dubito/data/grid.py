"""Finding the table in rows of text cells: where it starts, and whether it has a header."""

import math
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dubito.data.cells import may_be_gap, spell
from dubito.data.dates import read_date
from dubito.data.frames import check_width
from dubito.data.names import match_names
from dubito.data.numerals import read_numeral
from dubito.errors import InputError

Row: TypeAlias = list[str]
Chunks: TypeAlias = Generator[pa.Table, None, None]

SAMPLE_ROWS = 200
_VOTING_COLUMNS = 50  # at each end of a wide table
_CHUNK_CELLS = 500_000
_CHUNK_ROWS = 50_000


@dataclass(frozen=True)
class Grid:
    """Where the table lies among the rows."""

    start: int  # the first row of data
    width: int
    names: dict[int, str]  # by position; nameless, empty columns are left out
    has_header: bool


def find_grid(name: str, sample: list[Row], header: bool | None, expected: Sequence[str]) -> Grid:
    """Looks at the first rows. `expected` holds the names that a model knows, if there is one."""
    rows = [[spell(cell) for cell in row] for row in sample]
    if not any(map(any, rows)):
        raise InputError(f"{name} is empty. It needs a header and rows of data.")
    check_width(max(map(len, rows)))
    top = None if header is False else _row_with_names(rows, expected)
    if top is None:
        top = _first_full_row(rows)
        if not (_is_header(name, rows[top], rows[top + 1 :]) if header is None else header):
            return _without_header(rows, top)
    names = {
        position: text or f"Unnamed: {position}"  # as pandas names them
        for position, text in enumerate(rows[top])
        if text or any(any(row[position : position + 1]) for row in rows[top + 1 :])
    }
    return Grid(top + 1, len(rows[top]), names, has_header=True)


def usual_width(rows: Iterable[Row]) -> int:
    """The commonest number of cells, and the larger on a tie."""
    counts = Counter(len(row) for row in rows if any(row))
    return max(counts, key=lambda width: (counts[width], width), default=0)


def in_chunks(rows: Iterator[Row], width: int, names: dict[int, str]) -> Chunks:
    """Rows of equal width as tables of text, at least one. An empty cell is null."""
    size = max(1, min(_CHUNK_ROWS, _CHUNK_CELLS // width))
    is_first = True
    while True:
        flat: list[str] = []
        for row in islice(rows, size):
            flat += row
        if not (flat or is_first):
            return
        cells = pa.array(flat, pa.string())
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
        columns = [cells.take(np.arange(position, len(cells), width)) for position in names]
        yield pa.table(columns, names=list(names.values()))
        is_first = False


def is_value(text: str) -> bool:
    """Whether a cell is a number or a date, which a name rarely is."""
    return any(not math.isnan(value) for read in (read_numeral, read_date) for value in read(text))


def _row_with_names(rows: list[Row], expected: Sequence[str]) -> int | None:
    if all(name.isdecimal() for name in expected):  # data may hold such names by chance
        is_named = len(expected) > 2 and rows[0][: len(expected)] == list(expected)
        return 0 if is_named else None
    words = [name for name in expected if not name.isdecimal()][:_VOTING_COLUMNS]
    matches = [len(match_names(words, row)) for row in rows[:30]]
    return matches.index(max(matches)) if 2 * max(matches) > len(words) else None


def _first_full_row(rows: list[Row]) -> int:
    """Passes over a title, which fills few of the table's columns."""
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


def _without_header(rows: list[Row], top: int) -> Grid:
    width = usual_width(rows[top:])
    # Rows with many gaps look like a title, but hold values or the words of later rows.
    while top and _is_sparse_data(rows[top - 1], rows[top:], width):
        top -= 1
    return Grid(top, width, {i: str(i + 1) for i in range(width)}, has_header=False)


def _is_sparse_data(row: Row, body: list[Row], width: int) -> bool:
    return len(row) == width and all(
        may_be_gap(text) or is_value(text) or any(later[i : i + 1] == [text] for later in body)
        for i, text in enumerate(row)
    )


def _is_header(name: str, first: Row, rest: list[Row]) -> bool:
    body = [row for row in rest if any(row) and row != first]
    positions = range(len(first))
    voters = {*positions[:_VOTING_COLUMNS], *positions[-_VOTING_COLUMNS:]}
    votes = Counter(_vote(first[i], [row[i] for row in body if i < len(row)]) for i in voters)
    if votes["word above values"]:
        return True
    if not votes["value"]:
        return 2 * votes["known word"] <= len(voters) - votes["gap"] or not body
    if _counts_up(first) and len(first) > 4:  # pandas writes the columns of an array so
        return True
    if _counts_up(first) or (votes["new word"] and not votes["known word"]):
        raise InputError(
            f"The first row of {name} ({', '.join(first[:6])}) could be names or data. "
            "Say which with --header or --no-header."
        )
    return False


def _vote(top: str, column: list[str]) -> str:
    """How the top cell of a column relates to the cells below it."""
    if may_be_gap(top):
        return "gap"
    if is_value(top):
        return "value"
    below = [text for text in column if not may_be_gap(text)]
    if top in below:
        return "known word"
    if 2 * sum(map(is_value, below)) > len(below):
        return "word above values"
    return "new word" if 2 * len(set(below)) <= len(below) > 0 else "word"


def _counts_up(row: Row) -> bool:
    numbers = [text for text in row if is_value(text)]
    counters = ([str(start + i) for i in range(len(numbers))] for start in (0, 1))
    return len(numbers) >= max(2, len(row) - 2) and numbers in counters
