"""Dates and periods as people write them, as seconds since 1970, and their cycles."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date
from functools import lru_cache

import numpy as np
import pandas as pd

from dubito.arrays import Floats
from dubito.data.numerals import read_numeral

DATE_ORDERS = ("dmy", "mdy")
CYCLES = ("month", "weekday", "hour")

DAY = 86_400
MONTH_STARTS = np.arange(400 * 12 + 1).astype("M8[M]").astype("M8[D]").astype(np.float64)
"""In days from 1970, for the 400 years after which the calendar repeats."""

COUNTS = {  # seconds: the length of each unit, and the time from which it counts
    "serial days": (DAY, -25_569 * DAY),  # of a spreadsheet
    **{f"{unit} since 1970": (1000.0**-i, 0) for i, unit in enumerate(("s", "ms", "µs", "ns"))},
}
EARLIEST, LATEST = -719_162 * DAY, 2_932_897 * DAY  # the years 1 to 9999

_EPOCH = date(1970, 1, 1).toordinal()
_LONGEST = 80  # characters
_FAR_DAYS, _MOST_FAR_DAYS = 25 * 365, 3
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
_MONTH, _DAY = r"[a-z]{3,9}\.?", r"\d\d?(?:st|nd|rd|th|\.)?"
_NAMED_MONTH = re.compile(
    rf"(?:{_DAY}[-/ ]?{_MONTH},?[-/ ]?|{_MONTH}[-/ ]{_DAY},?[-/ ])(?:\d{{4}}|\d\d)"
    rf"|\d{{4}}[-/ ]{_MONTH}[-/ ]{_DAY}|{_MONTH},?[-/ ]\d{{4}}|{_MONTH}-\d\d"
)
_ONE_YEAR = pd.date_range("2000", periods=12, freq="MS")
_MONTHS = {day.month_name().lower()[:n]: str(day.month) for day in _ONE_YEAR for n in (3, 4, 9)}


def read_date(text: str, unit: str | None = None) -> tuple[float, float]:
    """The time in UTC if the day comes first, and if the month does; NaN for a reading that fails.

    A period, such as a quarter, is its first day. A number counts `unit`, which is one of COUNTS.
    """
    if len(text) > _LONGEST:
        return math.nan, math.nan
    if unit:
        length, start = COUNTS[unit]
        moment = start + length * read_numeral(text.replace(",", "."))[0]
        if EARLIEST <= moment < LATEST:
            return moment, moment
    text = _COMPACT.sub(lambda parts: "{} {}:{}:{}".format(*parts.groups("00")), text)
    if not (clock := _CLOCK.search(text)):
        return _read_day(text)
    seconds = _seconds(clock) - (_offset(clock) or 0)
    calendar = text[: clock.start()] + (clock["year"] or "")
    day_first, month_first = _read_day(calendar) if calendar else (0.0, 0.0)
    return day_first + seconds, month_first + seconds


def utc_offset(text: str) -> float | None:
    """The seconds by which the clock of this time is ahead of UTC, if it says."""
    clock = _CLOCK.search(text[:_LONGEST])
    return _offset(clock) if clock else None


def find_count(spellings: Sequence[str]) -> str | None:
    """The one of COUNTS that suits the digits of these numbers, unless they spell dates."""
    numbers = [match for match in map(_COUNT.fullmatch, spellings[:500]) if match]
    digits = [len(match[1]) for match in numbers if math.isnan(read_date(match[0])[0])]
    units = dict(zip((5, 10, 13, 16, 19), COUNTS, strict=True))
    return units.get(max(digits, key=digits.count)) if 2 * len(digits) > len(numbers) else None


def far_days(seconds: Floats) -> tuple[float, ...]:
    """The days that repeat, alone and far from the others, as 9999-12-31 for "no end" does."""
    days, counts = np.unique(seconds[~np.isnan(seconds)] // DAY, return_counts=True)
    far = max(2 * np.median(np.abs(days - np.median(days))), _FAR_DAYS)
    eras = np.cumsum(np.diff(days, prepend=days[0]) > far)
    sizes = np.bincount(eras)[eras]
    return tuple(days[(counts > 1) & (sizes <= _MOST_FAR_DAYS) & (sizes < sizes.max())].tolist())


def date_patterns(spellings: Iterable[str]) -> tuple[str, ...]:
    """The forms of these dates without their values, as "Mmm 99, 9999"."""
    nines = str.maketrans("012345678", "9" * 9)
    forms = {text.translate(nines) for text in spellings if text}
    return tuple(sorted({re.sub(r"[A-Za-z]{3,}", "Mmm", form) for form in forms}))


def phase(seconds: Floats, cycle: str) -> Floats:
    """[row] how far through the year, the week or the day each time is, in 0..1."""
    if cycle == "hour":
        return seconds % DAY / DAY
    days = np.floor(seconds / DAY)
    if cycle == "weekday":
        weekday: Floats = days % 7
        return weekday / 7
    month = np.searchsorted(MONTH_STARTS, days % MONTH_STARTS[-1], side="right") - 1.0
    return np.where(np.isnan(days), np.nan, month % 12 / 12)


def varying_cycles(seconds: Floats) -> tuple[str, ...]:
    """The cycles on which these times differ."""
    seconds = seconds[~np.isnan(seconds)]
    return tuple(cycle for cycle in CYCLES if len(np.unique(phase(seconds, cycle))) > 1)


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
        return float((date(century + int(year), int(month), int(day)).toordinal() - _EPOCH) * DAY)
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
