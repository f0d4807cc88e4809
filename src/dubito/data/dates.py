"""Dates as people write them, as seconds since 1970 (UTC), and the cycles in them."""

import math
import re
from collections.abc import Sequence
from datetime import date

import numpy as np

from dubito.arrays import Floats
from dubito.data.notation import Readings

DATE_ORDERS = ("dmy", "mdy")
CYCLES = ("month", "weekday", "hour")

DAY = 86_400
MONTH_STARTS = np.arange(400 * 12 + 1).astype("M8[M]").astype("M8[D]").astype(np.float64)
"""In days from 1970, for the 400 years after which the calendar repeats."""

_EPOCH = date(1970, 1, 1).toordinal()
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(), start=1)
    for spelling in (name, name[:3], name[:4])
}
_CLOCK = re.compile(
    r"(?:^|t|,? (?:at )?)(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d(?:[.,]\d+)?))? ?(?:(?P<half>[ap])\.?m\.?)? ?(?:z|utc|gmt)?"
    r"(?:(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?$"
)
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)")
_YEAR_MONTH = re.compile(r"(?P<year>(?:19|20)\d\d)[-/](?P<month>\d\d)(?P<day>)")
_COMPACT = re.compile(r"(?P<year>[12]\d{3})(?:(?P<month>\d\d)(?P<day>\d\d))?")
_DAY_PART, _MONTH_PART = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<month>[a-z]{3,9})\.?"
_UNAMBIGUOUS = (
    _YEAR_MONTH,
    re.compile(rf"{_DAY_PART}[-/ ]?{_MONTH_PART},?[-/ ]?(?P<year>\d{{4}}|\d\d)"),
    re.compile(rf"{_MONTH_PART}[-/ ]{_DAY_PART},?[-/ ](?P<year>\d{{4}}|\d\d)"),
    re.compile(rf"(?P<year>\d{{4}})[-/ ]{_MONTH_PART}[-/ ]{_DAY_PART}"),
    re.compile(rf"{_MONTH_PART},?[-/ ](?P<year>\d{{4}})(?P<day>)"),
)


def read_date(text: str) -> tuple[float, float]:
    """The moment if the day comes first, and if the month does; NaN for a reading that fails."""
    text = text.lower()
    clock = _CLOCK.search(text)
    seconds = _seconds(clock) if clock else 0.0
    calendar = text[: clock.start()] if clock else text
    if clock and not calendar:
        return seconds, seconds
    day_first, month_first = _read_day(_WEEKDAY.sub("", calendar))
    return day_first + seconds, month_first + seconds


def read_dates(spellings: Sequence[str]) -> Readings:
    """Both readings of each spelling."""
    values = np.array([read_date(text) for text in spellings], dtype=np.float64)
    return Readings(DATE_ORDERS, values.reshape(-1, 2))


def phase(seconds: Floats, cycle: str) -> Floats:
    """[row] how far through the year, the week or the day each moment is, in 0..1."""
    if cycle == "hour":
        return seconds % DAY / DAY
    days = np.floor(seconds / DAY)
    if cycle == "weekday":
        weekday: Floats = days % 7
        return weekday / 7
    month = np.searchsorted(MONTH_STARTS, days % MONTH_STARTS[-1], side="right") - 1.0
    return np.where(np.isnan(days), np.nan, month % 12 / 12)


def _read_day(text: str) -> tuple[float, float]:
    if match := _YEAR_FIRST.fullmatch(text):
        return (_midnight(match[1], match[3], match[4]),) * 2
    if match := _YEAR_LAST.fullmatch(text):
        first, mark, second, year = match.groups()
        if mark == "." and len(year) == 2 and len(first + second) < 4:
            return math.nan, math.nan  # 1.2.10 is a version
        day_first, month_first = _midnight(year, second, first), _midnight(year, first, second)
        # Dots go with the day first wherever they are the custom.
        return day_first, math.nan if mark == "." and not math.isnan(day_first) else month_first
    for pattern in (*_UNAMBIGUOUS, _COMPACT):
        if match := pattern.fullmatch(text):
            return (_midnight(match["year"], match["month"] or "1", match["day"] or "1"),) * 2
    return math.nan, math.nan


def _midnight(year: str, month: str, day: str) -> float:
    century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000  # as POSIX has it
    try:
        moment = date(century + int(year), _MONTHS.get(month) or int(month), int(day))
    except ValueError:
        return math.nan
    return float((moment.toordinal() - _EPOCH) * DAY)


def _seconds(clock: re.Match[str]) -> float:
    hour = int(clock["hour"])
    if clock["half"]:
        hour = hour % 12 + (12 if clock["half"] == "p" else 0)
    zone = int(clock["zone_hour"] or 0) * 60 + int(clock["zone_minute"] or 0)
    minutes = hour * 60 + int(clock["minute"]) + (zone if clock["sign"] == "-" else -zone)
    return minutes * 60 + float((clock["second"] or "0").replace(",", "."))
