"""Finding the table in rows of text cells: where it starts, and which of its rows are header.

A row is told from the data by how its cells compare with the cells below them.
"""

import math
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise, takewhile
from typing import Any, TypeAlias

import pandas as pd

from dubito.data.cells import Dialect, may_be_gap, spell
from dubito.data.dates import read_date
from dubito.data.frames import match_names
from dubito.data.numerals import DURATION, is_numeral, read_numeral, read_quantity
from dubito.errors import InputError, counted, listed, warn

Row: TypeAlias = list[str]
Spans: TypeAlias = Sequence[tuple[int, int]]  # the first and the last row of merged cells

SAMPLE_ROWS = 200
_VOTING_COLUMNS = 50  # at each end of a wide table
_YEARS = {str(year) for year in range(1800, 2101)}
_MOST_FURTHER_ROWS, _MOST_USUAL_CELLS = 6, 3  # a header's unit or choice may look like data
_STRAY_WORD, _BY_CHANCE = 0.05, 0.004  # probabilities, such that one odd cell never makes a header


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
    rows = _spelled(sample, {text for text in expected.missing if not is_value(text)})
    if not any(map(any, rows)):
        raise InputError(f"{name} is empty. It needs a header and rows of data.")
    header = expected.header
    top = None if header is False else _row_with_names(rows, expected.names)
    if top is None:
        top = _first_full_row(rows)
        if not (_is_header(name, rows[top], rows[top + 1 :]) if header is None else header):
            return _without_header(rows, top)
    top = max([top, *(last for first, last in spans if first <= top < last)])
    names = {
        position: text or f"Unnamed: {position}"  # as pandas names them
        for position, text in enumerate(map(spell, sample[top]))
        if text or any(any(row[position : position + 1]) for row in rows[top + 1 :])
    }
    if further := _further_header(rows[top + 1 :], expected.levels):
        warn(
            f"Skipped {counted(further, 'more row')} of header below the names in {name}, "
            f"from {listed(sample[top + 1], 3)}. If such a row is data, move it down the table."
        )
    return Layout(top + 1 + further, len(rows[top]), names)


def check_one_header(frame: pd.DataFrame, markers: tuple[str, ...]) -> None:
    """Refuses a frame whose first rows are header, as pandas reads a survey tool's file."""
    rows = _spelled(frame.iloc[:SAMPLE_ROWS, :_VOTING_COLUMNS].to_numpy(object), markers)
    if not Dialect.of(frame).from_file and (count := _further_header(rows)):
        raise InputError(
            f"X begins with rows of header, from {listed(rows[0], 3)}. Leave them out, as with "
            f"pandas.read_csv(skiprows=range(1, {count + 1})). If they are data, move them down."
        )


def usual_width(rows: Iterable[Row]) -> int:
    """The commonest number of cells, and the larger on a tie."""
    counts = Counter(len(row) for row in rows if any(row))
    return max(counts, key=lambda width: (counts[width], width), default=0)


def is_value(text: str) -> bool:
    """Whether a cell is a number, a date or a duration, which a column's name rarely is."""
    return not all(map(math.isnan, (*read_quantity(text, DURATION), *read_date(text))))


def _spelled(sample: Iterable[Iterable[Any]], markers: Container[str]) -> list[Row]:
    """The cells as text, with a gap in place of each of the user's markers."""
    return [["?" if text in markers else text for text in map(spell, row)] for row in sample]


def _row_with_names(rows: list[Row], expected: Sequence[str]) -> int | None:
    if all(name.isdecimal() for name in expected):  # data may hold such names by chance
        is_named = len(expected) > 2 and rows[0][: len(expected)] == list(expected)
        return 0 if is_named else None
    words = [name for name in expected if not name.isdecimal()][:_VOTING_COLUMNS]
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
    return Layout(top, width, {i: str(i + 1) for i in range(width)})


def _is_sparse_data(row: Row, body: list[Row], width: int) -> bool:
    return len(row) == width and all(
        may_be_gap(text) or is_value(text) or any(later[i : i + 1] == [text] for later in body)
        for i, text in enumerate(row)
    )


def _further_header(rows: list[Row], levels: Container[str] = ()) -> int:
    """How many of these rows, which follow the names, are header too: questions, units or codes."""
    for count in range(min(_MOST_FURTHER_ROWS, len(rows)), 0, -1):
        chances = (_chance_as_data(row, rows[count:], levels) for row in rows[:count] if any(row))
        odd = [*takewhile(lambda chance: chance <= _STRAY_WORD, chances)]
        is_all = any(rows[count - 1]) and len(odd) == sum(map(any, rows[:count]))
        if is_all and math.prod(odd) < _BY_CHANCE:
            return count
    return 0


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


def _chance_as_data(row: Row, body: list[Row], levels: Container[str]) -> float:
    """The probability of such words in a row of data. A new word's is Good-Turing's estimate."""
    lacks_key = not row[0] and all(later[0] for later in body if later)
    chance, strays, usual = _STRAY_WORD if lacks_key else 1.0, 0, 0
    for i, top in enumerate(row[:_VOTING_COLUMNS]):
        below = Counter(text for later in body for text in later[i : i + 1] if not may_be_gap(text))
        vote = "known word" if top in levels else _vote(top, [*below.elements()])
        is_tick_box = {*below} == {top} and top not in levels  # it repeats its name
        usual += vote in ("value", "known word") and not is_tick_box
        strays += vote == "word above values"
        lone = ([*below.values()].count(1) + 1) / (below.total() + 1)
        chance *= {"word above values": _STRAY_WORD, "new word": lone}.get(vote, 1.0)
        if usual > _MOST_USUAL_CELLS:
            return 1.0
    return chance if strays > 2 * usual or not usual else 1.0


def _vote(top: str, column: list[str]) -> str:
    if may_be_gap(top):
        return "gap"
    below = [text for text in column if not may_be_gap(text)]
    if is_value(top):
        is_time = top in _YEARS or not is_numeral(top)
        sample = [read_numeral(text)[0] for text in below[:20] if is_numeral(text)]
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
