"""Dates and periods as people write them, as seconds since 1970 (UTC), and their cycles."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from functools import lru_cache

import numpy as np
import pandas as pd

from dubito.arrays import Floats

DATE_ORDERS = ("dmy", "mdy")
CYCLES = ("month", "weekday", "hour")

DAY = 86_400
MONTH_STARTS = np.arange(400 * 12 + 1).astype("M8[M]").astype("M8[D]").astype(np.float64)
"""In days from 1970, for the 400 years after which the calendar repeats."""

_EPOCH = date(1970, 1, 1).toordinal()
_LONGEST = 80  # characters
_CLOCK = re.compile(
    r"(?:^|t|,? (?:at )?)(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d(?:[.,]\d+)?))? ?(?:(?P<half>[ap])\.?m\.?)? ?(?:z|utc|gmt)?"
    r"(?:(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?$"
)
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")

# The patterns find the fields, and `datetime` and pandas do the calendar. A general parser will not
# do: dateutil reads 10-19 as a date, "May 32 05" as 2032 and "01-Jan-0001" as 2001.
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)")
_YEAR_FIRST = (
    re.compile(r"(\d{4})(?=-\d+-|/\d+/|\.\d+\.)\D(\d\d?)\D(\d\d?)"),
    re.compile(r"((?:19|20)\d\d)(?:[-/](\d\d)|-?m(\d\d?))"),  # 2024-03, 2024M03
    re.compile(r"([12]\d{3})(?:(\d\d)(\d\d))?"),
    re.compile(r"(\d{4})-(\d\d)-(\d\d)/\d{4}-\d\d-\d\d"),  # a week, as pandas writes it
)
_ISO_WEEK = re.compile(r"(?:19|20)\d\d-?w\d\d(?:-?\d)?")
_QUARTER = re.compile(r"((?:19|20)\d\d)[- ]?(q[1-4])|(q[1-4])[-/ ]?((?:19|20)\d\d)")
_MONTH, _DAY = r"[a-z]{3,9}\.?", r"\d\d?(?:st|nd|rd|th|\.)?"
_NAMED_MONTH = re.compile(
    rf"(?:{_DAY}[-/ ]?{_MONTH},?[-/ ]?|{_MONTH}[-/ ]{_DAY},?[-/ ])(?:\d{{4}}|\d\d)"
    rf"|\d{{4}}[-/ ]{_MONTH}[-/ ]{_DAY}|{_MONTH},?[-/ ]\d{{4}}"
)
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {name[:n]: str(i) for i, name in enumerate(_MONTH_NAMES.split(), 1) for n in (3, 4, 9)}


def read_date(text: str) -> tuple[float, float]:
    """The time if the day comes first, and if the month does; NaN for a reading that fails.

    A period, such as a quarter, is its first day.
    """
    if len(text) > _LONGEST:
        return math.nan, math.nan
    text = text.lower()
    clock = _CLOCK.search(text)
    seconds = _seconds(clock) if clock else 0.0
    calendar = text[: clock.start()] if clock else text
    if clock and not calendar:
        return seconds, seconds
    day_first, month_first = _read_day(calendar)
    return day_first + seconds, month_first + seconds


def date_patterns(spellings: Iterable[str]) -> tuple[str, ...]:
    """The forms of these dates without their values, as "Mmm 99, 9999"."""
    nines = str.maketrans("012345678", "9" * 9)
    forms = {text.translate(nines) for text in spellings}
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


@lru_cache(maxsize=2**14)  # many timestamps share a day
def _read_day(text: str) -> tuple[float, float]:
    text = _WEEKDAY.sub("", text)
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
    with suppress(ValueError, OverflowError):
        if _ISO_WEEK.fullmatch(text):
            return (_since_epoch(date.fromisoformat(text.upper())),) * 2
        if match := _QUARTER.fullmatch(text):
            quarter = pd.Period(match.expand(r"\1\4\2\3").upper())
            return (_since_epoch(quarter.start_time),) * 2
    if _NAMED_MONTH.fullmatch(text):
        name = re.sub(r"(?<=\d)(?:st|nd|rd|th)|[^a-z]", "", text)
        numbers = re.findall(r"\d+", text)
        year = numbers.pop(0 if len(numbers[0]) == 4 else -1)
        return (_midnight(year, _MONTHS.get(name, "0"), *numbers),) * 2
    return math.nan, math.nan


def _midnight(year: str, month: str = "1", day: str = "1") -> float:
    century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000  # as POSIX has it
    try:
        return _since_epoch(date(century + int(year), int(month), int(day)))
    except ValueError:
        return math.nan


def _since_epoch(day: date) -> float:
    return float((day.toordinal() - _EPOCH) * DAY)


def _seconds(clock: re.Match[str]) -> float:
    hour = int(clock["hour"])
    if clock["half"]:
        hour = hour % 12 + (12 if clock["half"] == "p" else 0)
    zone = int(clock["zone_hour"] or 0) * 60 + int(clock["zone_minute"] or 0)
    minutes = hour * 60 + int(clock["minute"]) + (zone if clock["sign"] == "-" else -zone)
    return minutes * 60 + float((clock["second"] or "0").replace(",", "."))
