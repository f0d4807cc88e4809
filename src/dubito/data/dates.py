"""Columns of dates: times and periods as people write them, as seconds since 1970 and cycles."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date, datetime, timedelta
from functools import lru_cache
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from dubito.arrays import Array, Bools, Floats, looked_up
from dubito.data.cells import DOUBTFUL_GAPS, GAPS, Cells, Dialect
from dubito.data.column import (
    Column,
    Parsed,
    RawColumn,
    Readings,
    Scaling,
    TextFormat,
    UnusedColumn,
    cast_text,
    missing_remark,
    why_useless,
)
from dubito.data.encoded import DateLayout
from dubito.data.numerals import is_numeral, read_numeral
from dubito.errors import listed, warn

DATE_ORDERS = ("dmy", "mdy")

_DAY = 86_400
_CYCLES = {"month": (365.25, 12), "weekday": (7.0, 7), "hour": (1.0, 24)}  # days, and steps
_MONTHS_IN_ERA = 400 * 12  # after which the calendar repeats
_MONTH_STARTS = np.arange(_MONTHS_IN_ERA + 1).astype("M8[M]").astype("M8[D]").astype(np.float64)
_COUNTS = {  # in seconds: the length of each unit, and the time from which it counts
    "serial days": (_DAY, -25_569 * _DAY),  # of a spreadsheet
    **{f"{unit} since 1970": (1000.0**-i, 0) for i, unit in enumerate(("s", "ms", "µs", "ns"))},
}
_EARLIEST, _LATEST = -719_162 * _DAY, 2_932_897 * _DAY  # the years 1 to 9999
_PROBED_TIMES = (-2e9, 7e9)  # the years 1906 to 2191
_EPOCH = date(1970, 1, 1).toordinal()
_LONGEST = 80  # characters
_FAR_DAYS, _MOST_FAR_DAYS = 25 * 365, 3
_COUNT_ADVICE = 'If it counts days or seconds, write dates (in pandas, date_format="iso").'
_ORDER_ADVICE = (
    "which may have the day or the month first. Say which with --date-order dmy or --date-order "
    "mdy (in Python, convert the column with pandas.to_datetime and its format=)."
)

_CLOCK = re.compile(
    r"(?:^|t|,? (?:at |- )?|(?<=\w\d{4}|/\d{4}):|(?<=^\d{4}-\d\d-\d\d)-)"
    r"(?:(?P<half_first>[上下]午|午[前後]|오[전후]) ?)?(?P<hour>[01]?\d|2[0-3])"
    # 15.07, 15h07 and 3 PM are times only after a date.
    r"(?:(?P<mark>:|(?<=.{10})[.h時时])(?P<minute>[0-5]\d)分?|(?<=.{10})(?= ?[ap]m))"
    r"(?:(?:(?P=mark)|(?<=分))(?P<second>[0-5]\d(?:[.,]\d+)?)秒?)?"
    r" ?(?:(?P<half>[ap])\.?m\.?)? ?(?P<utc>z|\(?(?:utc|gmt) ?)?"
    r"(?:(?P<sign>[-+\u2212])(?P<zone_hour>\d\d|(?<=[tc ].)\d):?(?P<zone_minute>\d\d)?"
    r"(?: ?[(\[].*)?)?\)?"
    r"(?-i: [A-Z]{1,4}[TZ]| MSK| UTC| WIB| Uhr| [A-Z]\w+/[\w/]+)?"  # a name does not tell an offset
    r"(?P<year> \d{4})?$",
    re.IGNORECASE,
)
_COUNT = re.compile(r"([1-9]\d{4,})(?:[.,]\d+)?")
_COMPACT = re.compile(r"^((?:19|20)\d{6})[T_]?(\d\d)(\d\d)?(\d\d)?(?=Z?$)")
_WORDS = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? |(?<=\d{4}) ?[r\u0433]\.$")
_COMPACT_DAY = re.compile(r"^(\d\d?)(\d\d)((?:19|20)\d\d)$")

# The patterns find the fields, and `datetime` and pandas do the calendar. A general parser will not
# do: dateutil reads 10-19 as a date, "May 32 05" as 2032 and "01-Jan-0001" as 2001.
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)\.?")
_YEAR_FIRST = (
    re.compile(r"(\d{4})(?=-\d+-|/\d+/|\. ?\d+\.)\D ?(\d\d?)\D ?(\d\d?)\.?"),
    re.compile(r"(\d{4})[年년] ?(\d\d?)[月월](?: ?(\d\d?)[日일])?"),
    re.compile(r"((?:19|20)\d\d)(?:[-/]?(\d\d)|-?m(\d\d?))"),  # 2024-03, 2024M03
    re.compile(r"([12]\d{3})(?:(\d\d)(\d\d))?"),
    re.compile(r"(\d{4})-(\d\d)-(\d\d)/\d{4}-\d\d-\d\d"),  # a week, as pandas writes it
)
_ISO_WEEK = re.compile(r"(?:19|20)\d\d-?w\d\d(?:-?\d)?")
_QUARTER = re.compile(r"((?:19|20)\d\d)[- ]?q([1-4])")
_PERIOD_FIRST = re.compile(r"^(?:(q[1-4])[-/ ]?|(\d\d)[-/])((?:19|20)\d\d)$")
_MONTH, _ORDINAL = r"[a-z]{3,9}\.?", r"\d\d?(?:st|nd|rd|th|\.)?"
_NAMED_MONTH = re.compile(
    rf"(?:{_ORDINAL}[-/ ]?{_MONTH},?[-/ ]?|{_MONTH}[-/ ]{_ORDINAL},?[-/ ])(?:\d{{4}}|\d\d)"
    rf"|\d{{4}}[-/ ]{_MONTH}[-/ ]{_ORDINAL}|{_MONTH},?[-/ ]\d{{4}}|{_MONTH}-\d\d"
)
_ONE_YEAR = pd.date_range("2000", periods=12, freq="MS")
_MONTHS = {day.month_name().lower()[:n]: str(day.month) for day in _ONE_YEAR for n in (3, 4, 9)}
# Opening hours look like a time with a zone, and Nov-23 may be a day or a month.
_DOUBTFUL_DATE = re.compile(r"\d\d?:\d\d ?-\d\d?:\d\d|[A-Za-z]+\.?-\d\d")

# The smaller set of forms that an export reads.
_MARKS = "-/."
_PLAIN_CLOCK = r"([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?"
_PLAIN_COUNT = r"\d+(\.\d+)?"
_DAY_ZERO = "1970-01-01T"

_PLAIN_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ](?:[01]\d|2[0-3]):\d\d(?::\d\d)?)?", re.ASCII)
_START = datetime(1970, 1, 1)


@dataclass(frozen=True)
class DateColumn(Column):
    """A date or a time: its place on the time line, and on each cycle that varied in training."""

    scaling: Scaling
    format: TextFormat = field()
    cycles: tuple[str, ...]

    kind = "date"

    @property
    def width(self) -> int:
        return 1 + 2 * len(self.cycles)

    @staticmethod
    def recognises(raw: RawColumn) -> bool:
        texts = raw.cells.texts(raw.cells.filled)
        if all(map(is_numeral, texts)) or any(map(_DOUBTFUL_DATE.fullmatch, texts)):
            return False
        return all(not all(map(math.isnan, read_date(text))) for text in texts)

    @classmethod
    def fit(cls, raw: RawColumn) -> Self | UnusedColumn:
        name, series = raw.name, raw.series
        seconds, written, *_ = parse_dates(series, is_stated=raw.is_stated, is_local=True)
        if reason := why_useless(seconds):
            return UnusedColumn(name, reason)
        if far_days := _far_days(seconds):
            days = listed([str(np.datetime64(int(day), "D")) for day in far_days])
            warn(f"Column {name!r} repeats {days}, far from its other dates: read as a gap.")
        is_gap = np.isnan(seconds) | np.isin(seconds // _DAY, far_days)
        known = seconds[~is_gap]
        cycles = tuple(cycle for cycle in _CYCLES if len(np.unique(phase(known, cycle))) > 1)
        remark = ", ".join(("time", *cycles)) + missing_remark(is_gap)
        remark += {"dmy": "; day first", "mdy": "; month first", None: ""}[written.convention]
        remark += f"; in {written.unit}" * bool(written.unit)
        texts = [] if holds_dates(series) else Cells.of(series[~is_gap]).spellings
        forms = {re.sub("[A-Za-z]{3,}", "Mmm", re.sub("[0-8]", "9", text)) for text in texts}
        written = replace(written, far_days=far_days, patterns=tuple(sorted(forms - {""})))
        return cls(name, remark, Scaling.fit(known), written, cycles)

    def read(self, series: pd.Series) -> Floats:
        return parse_dates(series, self.format).values

    def read_cell(self, cell: Any) -> float | None:
        if cell is None or cell is pd.NaT:
            return math.nan
        if isinstance(cell, str) and _PLAIN_ISO.fullmatch(cell):
            with suppress(ValueError):
                cell = datetime.fromisoformat(cell)
        if isinstance(cell, datetime) and cell.tzinfo is None and cell.year >= 1970:
            return (cell - _START) // timedelta(microseconds=1) / 1e6
        return None

    def marker_values(self, markers: tuple[str, ...]) -> list[float]:
        moments = read_dates(markers, self.format.unit).under(self.format.convention)
        return sorted(moments[~np.isnan(moments)].tolist())

    def encode(self, seconds: Floats) -> Floats:
        """[row, width] the scaled time, and each cycle's sine and cosine; NaN for a gap."""
        is_gap = np.isnan(seconds)  # ONNX runtimes differ in how they clip NaN
        for day in self.format.far_days:
            is_gap = is_gap | (np.floor(seconds / _DAY) == day)
        seconds = np.where(is_gap, 0, seconds)
        angles = [2 * np.pi * phase(seconds, cycle) for cycle in self.cycles]
        waves = [wave(angle) for angle in angles for wave in (np.sin, np.cos)]
        numbers = np.column_stack([self.scaling.apply(seconds), *waves])
        return np.where(is_gap[:, None], np.nan, numbers)

    def trace(self, cells: Any, markers: tuple[str, ...] = ()) -> Any:
        """[row] seconds since 1970, or NaN for a gap. Any other text makes the graph fail.

        It reads ISO 8601, dates with the year last if the training rows showed their order, and
        numbers if the training rows counted days or seconds.
        """
        words = sorted({*GAPS, *DOUBTFUL_GAPS, *self.format.gaps, *markers})
        gaps = "|".join(map(re.escape, words)).replace("\\ ", " ")
        is_gap = cells.fullmatch(rf"\s*(?i:{gaps})([T ]00:00:00)?\s*")
        if self.format.has_lone_gaps:  # text with a digit may be a date that only Python reads
            is_gap = is_gap | cells.fullmatch(r"\D*")
        text: Any = np.where(cells.fullmatch(_PLAIN_CLOCK), cells.prefixed(_DAY_ZERO), cells)
        is_date = text.fullmatch(self._plain_date())
        text = np.where(is_date, text, _DAY_ZERO)
        before_space, after_space = text.split(None, 2)
        calendar, after_t = before_space.split("T", 2)
        day, exists = _traced_day(calendar, self.format.convention)
        clock, _ = after_t.prefixed(after_space).split("Z", 2)
        clock, east = clock.split("+", 2)
        clock, west = clock.split("-", 2)
        seconds, is_read = _DAY * day + _traced_clock(clock), is_date & exists
        if not self.format.is_local:
            seconds += _traced_clock(west) - _traced_clock(east)
        if self.format.unit:
            length, start = _COUNTS[self.format.unit]
            is_count = cells.fullmatch(_PLAIN_COUNT)
            counted = start + length * cells.kept_if(is_count).number()
            is_count = is_count & (counted >= _EARLIEST) & (counted < _LATEST)
            seconds, is_read = np.where(is_count, counted, seconds), is_read | is_count
        fault = f"Column {self.name!r} has a cell that is not a date such as 2024-12-31"
        return np.where(is_gap, np.nan, seconds + (is_gap | is_read).asserted(fault))

    def probe(self, is_odd: Bools, markers: tuple[str, ...], rng: np.random.Generator) -> Array:
        seconds = self.scaling.probe(is_odd, rng).clip(*_PROBED_TIMES)
        return seconds.astype("M8[s]").astype(str).astype(object)

    def example(self) -> object:
        return pd.Timestamp(0)

    def export_warnings(self) -> list[str]:
        counts = f"|{_PLAIN_COUNT}" * bool(self.format.unit)
        known = re.compile(f"{_PLAIN_CLOCK}|{self._plain_date()}{counts}")
        unread = [x for x in self.format.patterns if not known.fullmatch(x.replace("9", "1"))]
        warning = (
            f"The export does not read dates written as {listed(unread, 4)}, which column "
            f"{self.name!r} had in training. Give it those dates as 2024-12-31."
        )
        return [warning] if unread else []

    def calendar(self, start: int) -> DateLayout | None:
        if 0 <= self.scaling.center < _DAY and self.cycles == ("hour",):
            return None  # a clock time without a date is read as a time on 1 January 1970
        return DateLayout(start, _DAY / self.scaling.scale, tuple(_CYCLES[x] for x in self.cycles))

    def _plain_date(self) -> str:
        """The pattern of the dates that an export reads. Dots go with the day first."""
        year_last_marks = {"dmy": _MARKS, "mdy": "-/"}.get(self.format.convention or "", "")
        days = [rf"\d{{4}}[{mark}]\d\d?[{mark}]\d\d?" for mark in _MARKS]
        days += [rf"\d\d?[{mark}]\d\d?[{mark}][1-9]\d{{3}}" for mark in year_last_marks]
        return rf" *({'|'.join(days)})\.?([T ]{_PLAIN_CLOCK}(Z|[-+]\d\d(:\d\d)?)?)? *"


def holds_dates(series: pd.Series) -> bool:
    """Whether the dtype is one of dates."""
    return series.dtype.kind == "M"


def parse_dates(
    series: pd.Series,
    trained: TextFormat | None = None,
    *,
    is_stated: bool = False,
    is_local: bool = False,
) -> Parsed:
    """The column as seconds since 1970: in UTC or, if `is_local`, in each cell's local time."""
    written, offsets = TextFormat(), np.full(len(series), np.nan)
    if holds_dates(series):
        seconds = _arrow_seconds(times := pa.array(series.array))
        if getattr(times.type, "tz", None):
            local = _arrow_seconds(pa.array(times.to_pandas().dt.tz_localize(None)))
            offsets = (local - seconds).round()
    elif cast := cast_text(series, pa.timestamp("us")):
        seconds = _arrow_seconds(cast[0])
    else:
        dialect, cells = Dialect.of(series), (trained or written).cells(series)
        unit = trained.unit if trained else _find_count(cells.spellings) if is_stated else None
        readings = read_dates(cells.spellings, unit)
        remedy = _COUNT_ADVICE if _find_count(cells.texts(readings.unread(cells))) else ""
        written = readings.stray_words(cells, trained, is_stated, "a date", remedy)
        presumed = trained.convention if trained else None
        order = dialect.date_order or readings.agreed_convention(presumed, dialect.seen_date_order)
        seconds, order = readings.resolve(cells, order, _ORDER_ADVICE)
        written = replace(written, convention=order, unit=unit)
        clocks = (_CLOCK.search(text[:_LONGEST]) for text in cells.spellings)
        offsets = np.array([clock and _offset(clock) for clock in clocks], np.float64)[cells.index]
    if not (trained.is_local if trained else is_local):
        return Parsed(seconds, written)
    zones, rows = np.unique(offsets[~np.isnan(offsets)], return_counts=True)
    if trained and trained.zones and len(zones) and not np.isin(zones, trained.zones).any():
        warn(
            f"Column {series.name!r} is in the time zone UTC{zones[0] / 3600:+g}, but in training "
            f"it was in UTC{trained.zones[0] / 3600:+g}. Its times are read by their own clock. "
            "Unless that is the local time of the rows, convert them to the zone of training."
        )
    written = replace(written, is_local=True, zones=tuple(zones[rows > 1].tolist()))
    return Parsed(seconds + np.nan_to_num(offsets), written)


def read_dates(spellings: Sequence[str], unit: str | None = None) -> Readings:
    """Each spelling with the day first and with the month first."""
    values = [read_date(text, unit) for text in spellings]
    return Readings(DATE_ORDERS, np.array(values, np.float64).reshape(-1, 2))


def read_date(text: str, unit: str | None = None) -> tuple[float, float]:
    """The time in UTC if the day comes first, and if the month does; NaN for a reading that fails.

    A period, such as a quarter, is its first day. A number counts `unit`, a key of `_COUNTS`.
    """
    if len(text) > _LONGEST:
        return math.nan, math.nan
    if unit:
        length, start = _COUNTS[unit]
        moment = start + length * read_numeral(text.replace(",", "."))[0]
        if _EARLIEST <= moment < _LATEST:
            return moment, moment
    text = _COMPACT.sub(lambda parts: "{} {}:{}:{}".format(*parts.groups("00")), text)
    if not (clock := _CLOCK.search(text)):
        return _read_day(text)
    seconds = _seconds(clock) - (_offset(clock) or 0)
    calendar = text[: clock.start()] + (clock["year"] or "")
    day_first, month_first = _read_day(calendar) if calendar else (0.0, 0.0)
    return day_first + seconds, month_first + seconds


def phase(seconds: Floats, cycle: str) -> Floats:
    """[row] how far through the year, the week or the day each time is, in 0..1."""
    if cycle == "hour":
        return seconds % _DAY / _DAY
    days = np.floor(seconds / _DAY)
    if cycle == "weekday":
        weekday: Floats = days % 7
        return weekday / 7
    month = np.searchsorted(_MONTH_STARTS, days % _MONTH_STARTS[-1], side="right") - 1.0
    return np.where(np.isnan(days), np.nan, month % 12 / 12)


def _find_count(spellings: Sequence[str]) -> str | None:
    """The key of `_COUNTS` that suits these numbers' length. None for dates such as 20240305."""
    numbers = [match for match in map(_COUNT.fullmatch, spellings[:500]) if match]
    digits = [len(match[1]) for match in numbers if math.isnan(read_date(match[0])[0])]
    units = dict(zip((5, 10, 13, 16, 19), _COUNTS, strict=True))
    return units.get(max(digits, key=digits.count)) if 2 * len(digits) > len(numbers) else None


def _far_days(seconds: Floats) -> tuple[float, ...]:
    """The days that repeat, alone and far from the others, as 9999-12-31 for "no end" does."""
    days, counts = np.unique(seconds[~np.isnan(seconds)] // _DAY, return_counts=True)
    far = max(2 * np.median(np.abs(days - np.median(days))), _FAR_DAYS)
    eras = np.cumsum(np.diff(days, prepend=days[0]) > far)
    sizes = np.bincount(eras)[eras]
    return tuple(days[(counts > 1) & (sizes <= _MOST_FAR_DAYS) & (sizes < sizes.max())].tolist())


@lru_cache(maxsize=2**14)  # many timestamps share a day
def _read_day(text: str) -> tuple[float, float]:
    text = _COMPACT_DAY.sub(r"\1/\2/\3", _WORDS.sub("", text.lower()))
    text = _PERIOD_FIRST.sub(r"\3-\1\2", text)
    if match := _YEAR_LAST.fullmatch(text):
        first, mark, second, year = match.groups()
        if mark == "." and len(year) == 2 and len(first + second) < 4:
            return math.nan, math.nan  # 1.2.10 is a version
        day_first, month_first = _midnight(year, second, first), _midnight(year, first, second)
        # Countries that write dots put the day first.
        return day_first, math.nan if mark == "." and not math.isnan(day_first) else month_first
    for pattern in _YEAR_FIRST:
        if match := pattern.fullmatch(text):
            return (_midnight(*filter(None, match.groups())),) * 2
    if _ISO_WEEK.fullmatch(text):
        with suppress(ValueError):
            return _read_day(date.fromisoformat(text.upper()).isoformat())
    if match := _QUARTER.fullmatch(text):
        return (_midnight(match[1], str(3 * int(match[2]) - 2)),) * 2
    if _NAMED_MONTH.fullmatch(text):
        name = re.sub(r"(?<=\d)(?:st|nd|rd|th)|[^a-z]", "", text)
        numbers = re.findall(r"\d+", text)
        year = numbers.pop(0 if len(numbers[0]) == 4 else -1)
        return (_midnight(year, _MONTHS.get(name, "0"), *numbers),) * 2
    return math.nan, math.nan


def _midnight(year: str, month: str = "1", day: str = "1") -> float:
    century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000  # as POSIX has it
    try:
        return float((date(century + int(year), int(month), int(day)).toordinal() - _EPOCH) * _DAY)
    except ValueError:
        return math.nan


def _seconds(clock: re.Match[str]) -> float:
    hour = int(clock["hour"])
    if half := clock["half"] or clock["half_first"]:
        hour = hour % 12 + 12 * (half in ("p", "P", "下午", "午後", "오후"))
    minutes = hour * 60 + int(clock["minute"] or 0)
    return minutes * 60 + float((clock["second"] or "0").replace(",", "."))


def _offset(clock: re.Match[str]) -> float | None:
    if not clock["sign"]:
        return 0.0 if clock["utc"] else None
    minutes = int(clock["zone_hour"]) * 60 + int(clock["zone_minute"] or 0)
    return minutes * (60.0 if clock["sign"] == "+" else -60.0)


def _arrow_seconds(times: pa.Array) -> Floats:
    moments = times.cast(pa.timestamp("us"), safe=False).to_numpy(zero_copy_only=False)
    return np.asarray((moments - np.datetime64(0, "s")) / np.timedelta64(1, "s"))


def _traced_day(calendar: Any, order: str | None) -> tuple[Any, Any]:
    """Days since 1970, and whether the calendar has such a day."""
    fields: Any = 0.0
    for mark in _MARKS:  # only one of them gives other fields than zeros
        parts = calendar.kept_if(calendar.fullmatch(rf"\d+[{mark}].*")).split(mark, 3)
        fields += np.column_stack([part.number() for part in parts])
    year_last = fields[:, np.array([2, 0, 1] if order == "mdy" else [2, 1, 0])]
    year, month, day = np.where(calendar.fullmatch(r"\d{4}.*")[:, None], fields, year_last).T
    months = 12 * (year - 1970) + month - 1
    within = months % _MONTHS_IN_ERA
    start, end = looked_up(within, _MONTH_STARTS), looked_up(within + 1, _MONTH_STARTS)
    exists = (year >= 1) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - start)
    return (months - within) / _MONTHS_IN_ERA * _MONTH_STARTS[-1] + start + day - 1, exists


def _traced_clock(text: Any) -> Any:
    hours, minutes, seconds = (part.number() for part in text.split(":", 3))
    return (60 * hours + minutes) * 60 + seconds
