"""Reading dates from text, in ONNX."""

import re
from typing import Any

import numpy as np

from dubito.arrays import looked_up
from dubito.data.cells import DOUBTFUL_GAPS, GAPS
from dubito.data.columns import DateColumn
from dubito.data.dates import COUNTS, DAY, EARLIEST, LATEST, MONTH_STARTS
from dubito.tracing.graph import Graph
from dubito.tracing.traced import ROWS, Traced, tensor_type

_MARKS = "-/."
_YEAR_FIRST = "|".join(rf"\d{{4}}[{mark}]\d\d?[{mark}]\d\d?" for mark in _MARKS)
_YEAR_LAST = {
    order: "|".join(rf"\d\d?[{mark}]\d\d?[{mark}][1-9]\d{{3}}" for mark in marks)
    for order, marks in (("dmy", _MARKS), ("mdy", "-/"))  # dots go with the day first
}
_CLOCK = r"([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?"
_ZONE = r"Z|[-+]\d\d(:\d\d)?"
_COUNT = r"\d+(\.\d+)?"
_WORD = r"\D*"
_LONE_CLOCK_DAY = "1970-01-01T"
_MONTHS = len(MONTH_STARTS) - 1


def read_seconds(graph: Graph, text: str, column: DateColumn, markers: tuple[str, ...] = ()) -> Any:
    """[row] seconds since 1970, or NaN for a gap. Any other text makes the graph fail.

    It reads ISO 8601, and dates with the year last if the training rows showed their order.
    It reads numbers if the training rows counted days or seconds.
    """
    order, cells = column.format.convention, text
    words = sorted({*GAPS, *DOUBTFUL_GAPS, *column.format.gaps, *markers})
    gaps = "|".join(map(re.escape, words)).replace("\\ ", " ")
    is_gap = _matches(graph, text, rf"\s*(?i:{gaps})([T ]00:00:00)?\s*")
    if column.format.has_lone_gaps:  # text with a digit may be a date that only Python reads
        is_gap = is_gap | _matches(graph, text, _WORD)
    is_clock = _matches(graph, text, _CLOCK)
    text = graph.op("Where", is_clock.name, _joined(graph, _text(_LONE_CLOCK_DAY), text), text)
    is_date = _matches(graph, text, _date_pattern(order))
    text = graph.op("Where", is_date.name, text, _text(_LONE_CLOCK_DAY))

    before_space, after_space = _pieces(graph, text, None, 2)
    calendar, after_t = _pieces(graph, before_space, "T", 2)
    day, exists = _day(graph, calendar, order)
    clock = _joined(graph, after_space, after_t)
    seconds = DAY * day + _time_of_day(graph, clock, is_local=column.format.is_local)
    is_read = is_date & exists
    if column.format.unit:
        counted, is_count = _counted(graph, cells, column.format.unit)
        seconds, is_read = np.where(is_count, counted, seconds), is_read | is_count
    fault = f"Column {column.name!r} has a cell that is not a date such as 2024-12-31"
    return np.where(is_gap, np.nan, seconds + _zero_if(is_gap | is_read, fault))


def unread_patterns(column: DateColumn) -> list[str]:
    """The forms of date in the training rows that `read_seconds` does not read."""
    count = f"|{_COUNT}" if column.format.unit else ""
    known = re.compile(f"{_CLOCK}|{_date_pattern(column.format.convention)}{count}")
    return [form for form in column.format.patterns if not known.fullmatch(form.replace("9", "1"))]


def _date_pattern(order: str | None) -> str:
    days = "|".join(filter(None, (_YEAR_FIRST, _YEAR_LAST.get(order or ""))))
    return rf" *({days})\.?([T ]{_CLOCK}({_ZONE})?)? *"


def _counted(graph: Graph, text: str, unit: str) -> tuple[Any, Any]:
    """Seconds since 1970, and whether the text is a number of this unit within the calendar."""
    length, start = COUNTS[unit]
    is_number = _matches(graph, text, _COUNT)
    seconds = start + length * _number(graph, graph.op("Where", is_number.name, text, _text("")))
    return seconds, is_number & (seconds >= EARLIEST) & (seconds < LATEST)


def _day(graph: Graph, calendar: str, order: str | None) -> tuple[Any, Any]:
    """Days since 1970, and whether the calendar has such a day."""
    fields: Any = 0.0
    for mark in _MARKS:
        has_mark = _matches(graph, calendar, rf"\d+[{mark}].*")
        own = graph.op("Where", has_mark.name, calendar, _text(""))
        fields += np.column_stack([_number(graph, part) for part in _pieces(graph, own, mark, 3)])
    year_last = fields[:, np.array([2, 0, 1] if order == "mdy" else [2, 1, 0])]
    is_year_first = _matches(graph, calendar, r"\d{4}.*")
    year, month, day = np.where(is_year_first[:, None], fields, year_last).T
    months = 12 * (year - 1970) + month - 1
    within = months % _MONTHS
    start, end = looked_up(within, MONTH_STARTS), looked_up(within + 1, MONTH_STARTS)
    exists = (year >= 1) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - start)
    return (months - within) / _MONTHS * MONTH_STARTS[-1] + start + day - 1, exists


def _time_of_day(graph: Graph, clock: str, *, is_local: bool) -> Any:
    """Seconds since midnight, by the time's own clock or in UTC."""
    clock, _ = _pieces(graph, clock, "Z", 2)
    clock, east = _pieces(graph, clock, "+", 2)
    clock, west = _pieces(graph, clock, "-", 2)
    if is_local:
        return _duration(graph, clock)
    return _duration(graph, clock) - _duration(graph, east) + _duration(graph, west)


def _duration(graph: Graph, text: str) -> Any:
    hours, minutes, seconds = (_number(graph, part) for part in _pieces(graph, text, ":", 3))
    return (60 * hours + minutes) * 60 + seconds


def _pieces(graph: Graph, text: str, mark: str | None, count: int) -> list[str]:
    """The `count` parts between marks, or between spaces. Absent ones are empty."""
    # The result is as wide as the row with most parts, so a further row brings enough.
    full_row = _text([(mark or " ").join("0" * count)])
    rows = graph.op("Concat", full_row, text, axis=0)
    split = graph.ops("StringSplit", 2, rows, **({"delimiter": mark} if mark else {}))[0]
    split = graph.op("Slice", split, [1], [np.iinfo(np.int64).max], [0])
    return [graph.op("Gather", split, np.array(i, np.int64), axis=1) for i in range(count)]


def _number(graph: Graph, digits: str) -> Any:
    """No digits are 0."""
    name = graph.op("Cast", _joined(graph, _text("0"), digits), to=tensor_type(np.float64))
    return Traced.of(graph, name, np.float64, [ROWS])


def _matches(graph: Graph, text: str, pattern: str) -> Any:
    return Traced.of(graph, graph.op("RegexFullMatch", text, pattern=pattern), bool, [ROWS])


def _zero_if(is_sound: Any, fault: str) -> Any:
    """ONNX cannot raise, but an index out of range is an error that shows the node's name."""
    position = (~is_sound).astype(np.int64).name
    name = is_sound.graph.op("Gather", np.zeros(1), position, name=fault)
    return Traced.of(is_sound.graph, name, np.float64, [ROWS])


def _joined(graph: Graph, first: Any, second: Any) -> str:
    return graph.op("StringConcat", first, second)


def _text(constant: str | list[str]) -> Any:
    return np.array(constant, object)
