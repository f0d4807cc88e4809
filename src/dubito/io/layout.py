"""Finding the table in rows of text cells: where it starts, and whether it has a header."""

import math
import warnings
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dubito.data.cells import may_be_gap, spell
from dubito.data.dates import read_date
from dubito.data.frames import check_width
from dubito.data.names import match_names
from dubito.data.numerals import read_duration, read_numeral
from dubito.errors import DubitoWarning, InputError

Row: TypeAlias = list[str]
Chunks: TypeAlias = Generator[pa.Table, None, None]

SAMPLE_ROWS = 200
_VOTING_COLUMNS = 50  # at each end of a wide table
_YEARS = {str(year) for year in range(1800, 2101)}
_CHUNK_CELLS, _MOST_CHUNK_CELLS = 500_000, 20_000_000
_CHUNK_ROWS, _FEWEST_CHUNK_ROWS = 50_000, 1000


@dataclass(frozen=True)
class Layout:
    """Where the table lies among the rows."""

    start: int  # the first row of data
    width: int
    names: dict[int, str]  # by position; nameless, empty columns are left out
    has_header: bool


@dataclass(frozen=True)
class Expected:
    """What the user or a fitted model says about a file's first rows."""

    header: bool | None = None
    names: Sequence[str] = ()
    missing: Sequence[str] = ()  # the user's markers for a gap


def find_layout(name: str, sample: list[Row], expected: Expected) -> Layout:
    """From the first rows of the file."""
    markers = {text for text in expected.missing if not is_value(text)}
    rows = [["?" if text in markers else text for text in map(spell, row)] for row in sample]
    if not any(map(any, rows)):
        raise InputError(f"{name} is empty. It needs a header and rows of data.")
    check_width(max(map(len, rows)))
    header = expected.header
    top = None if header is False else _row_with_names(rows, expected.names)
    if top is None:
        top = _first_full_row(rows)
        if not (_is_header(name, rows[top], rows[top + 1 :]) if header is None else header):
            return _without_header(rows, top)
    names = {
        position: text or f"Unnamed: {position}"  # as pandas names them
        for position, text in enumerate(map(spell, sample[top]))
        if text or any(any(row[position : position + 1]) for row in rows[top + 1 :])
    }
    return Layout(top + 1, len(rows[top]), names, has_header=True)


def usual_width(rows: Iterable[Row]) -> int:
    """The commonest number of cells, and the larger on a tie."""
    counts = Counter(len(row) for row in rows if any(row))
    return max(counts, key=lambda width: (counts[width], width), default=0)


def chunk_rows(width: int) -> int:
    """A chunk costs a fixed time per column, so short chunks would make wide tables quadratic."""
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
            message = f"Column {filled[0]} has no name, and is left out though it is not empty."
            warnings.warn(f"{message} Name it in the header.", DubitoWarning, stacklevel=2)
        yield pa.table([columns[position] for position in names], names=list(names.values()))
        is_first = False


def is_value(text: str) -> bool:
    """Whether a cell is a number, a date or a duration, which a column's name rarely is."""
    return _is_number(text) or not all(map(math.isnan, (*read_date(text), read_duration(text))))


def _is_number(text: str) -> bool:
    return not all(map(math.isnan, read_numeral(text)))


def _row_with_names(rows: list[Row], expected: Sequence[str]) -> int | None:
    if all(name.isdecimal() for name in expected):  # data may hold such names by chance
        is_named = len(expected) > 2 and rows[0][: len(expected)] == list(expected)
        return 0 if is_named else None
    words = [name for name in expected if not name.isdecimal()][:_VOTING_COLUMNS]
    if {*words} <= {*rows[0]}:
        return 0
    matches = [len(match_names(words, row)) for row in rows[:30]]
    return matches.index(max(matches)) if 2 * max(matches) > len(words) else None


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
    return Layout(top, width, {i: str(i + 1) for i in range(width)}, has_header=False)


def _is_sparse_data(row: Row, body: list[Row], width: int) -> bool:
    return len(row) == width and all(
        may_be_gap(text) or is_value(text) or any(later[i : i + 1] == [text] for later in body)
        for i, text in enumerate(row)
    )


def _is_header(name: str, first: Row, rest: list[Row]) -> bool:
    """Each column votes, by how its first cell compares with the cells below it."""
    body = [row for row in rest if any(row) and row != first]
    positions = range(len(first))
    voters = {*positions[:_VOTING_COLUMNS], *positions[-_VOTING_COLUMNS:]}
    votes = Counter(_vote(first[i], [row[i] for row in body if i < len(row)]) for i in voters)
    if votes["word above values"] or (votes["time above numbers"] > 1 and not votes["value"]):
        return True
    if not (votes["value"] or votes["time above numbers"]):
        return 2 * votes["known word"] <= len(voters) - votes["gap"] or not body
    is_axis = _is_evenly_spaced(first) and not any(map(_is_evenly_spaced, body[:5]))
    if is_axis or (len(first) > 4 and _counts_up(first)):  # pandas numbers an array's columns
        return True
    if _counts_up(first) or (votes["new word"] and not votes["known word"]):
        raise InputError(
            f"The first row of {name} ({', '.join(first[:6])}) could be names or data. "
            "Say which with --header or --no-header."
        )
    return False


def _vote(top: str, column: list[str]) -> str:
    if may_be_gap(top):
        return "gap"
    below = [text for text in column if not may_be_gap(text)]
    if is_value(top):
        is_time = top in _YEARS or not _is_number(top)
        sample = [read_numeral(text)[0] for text in below[:20] if _is_number(text)]
        are_years = top in _YEARS and any(1000 <= x <= 3000 and x.is_integer() for x in sample)
        is_label = is_time and 2 * len(sample) > len(below[:20]) and not are_years
        return "time above numbers" if is_label else "value"
    if top in below:
        return "known word"
    if 2 * sum(map(is_value, below)) > len(below):
        return "word above values"
    return "new word" if 2 * len(set(below)) <= len(below) > 0 else "word"


def _is_evenly_spaced(row: Row) -> bool:
    """Whether a row is little else than whole numbers in equal steps, as years or wavelengths."""
    numbers = [int(text) for text in row if text.isdecimal() and len(text) < 10]
    steps = {second - first for first, second in pairwise(numbers)}
    is_many = len(numbers) >= (3 if {*map(str, numbers)} <= _YEARS else 5)
    return is_many and len(numbers) >= len(row) - 4 and len(steps) == 1 and steps != {0}


def _counts_up(row: Row) -> bool:
    numbers = [text for text in row if is_value(text)]
    counters = ([str(start + i) for i in range(len(numbers))] for start in (0, 1))
    return len(numbers) >= max(2, len(row) - 2) and numbers in counters
