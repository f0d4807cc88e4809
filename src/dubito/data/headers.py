"""Telling rows of header from rows of data, by how their cells compare with those below."""

import math
from collections import Counter
from collections.abc import Container
from itertools import pairwise, takewhile
from typing import TypeAlias

import pandas as pd

from dubito.data.cells import Dialect, may_be_gap, spell
from dubito.data.dates import read_date
from dubito.data.numerals import DURATION, is_numeral, read_numeral, read_quantity
from dubito.errors import InputError, listed

Row: TypeAlias = list[str]

SAMPLE_ROWS = 200
VOTING_COLUMNS = 50  # at each end of a wide table
_YEARS = {str(year) for year in range(1800, 2101)}
_MOST_FURTHER_ROWS, _MOST_USUAL_CELLS = 6, 3  # a header's unit or choice may look like data
_STRAY_WORD, _BY_CHANCE = 0.05, 0.004  # probabilities, such that one odd cell never makes a header


def is_value(text: str) -> bool:
    """Whether a cell is a number, a date or a duration, which a column's name rarely is."""
    return not all(map(math.isnan, (*read_quantity(text, DURATION), *read_date(text))))


def further_header(rows: list[Row], levels: Container[str] = ()) -> int:
    """How many of these rows, which follow the names, are header too: questions, units or codes."""
    for count in range(min(_MOST_FURTHER_ROWS, len(rows)), 0, -1):
        chances = (_chance_as_data(row, rows[count:], levels) for row in rows[:count] if any(row))
        odd = [*takewhile(lambda chance: chance <= _STRAY_WORD, chances)]
        is_all = any(rows[count - 1]) and len(odd) == sum(map(any, rows[:count]))
        if is_all and math.prod(odd) < _BY_CHANCE:
            return count
    return 0


def check_one_header(frame: pd.DataFrame, markers: tuple[str, ...]) -> None:
    """Refuses a frame whose first rows are header, as pandas reads a survey tool's file."""
    sample = frame.iloc[:SAMPLE_ROWS, :VOTING_COLUMNS].to_numpy(object)
    rows = [["?" if text in markers else text for text in map(spell, row)] for row in sample]
    if not Dialect.of(frame).from_file and (count := further_header(rows)):
        raise InputError(
            f"X begins with rows of header, from {listed(rows[0], 3)}. Leave them out, as with "
            f"pandas.read_csv(skiprows=range(1, {count + 1})). If they are data, move them down."
        )


def is_header(name: str, first: Row, rest: list[Row]) -> bool:
    """Each column votes, by how its first cell compares with the cells below it."""
    body = [row for row in rest if any(row) and row != first]
    positions = range(len(first))
    voters = {*positions[:VOTING_COLUMNS], *positions[-VOTING_COLUMNS:]}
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
    for i, top in enumerate(row[:VOTING_COLUMNS]):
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
