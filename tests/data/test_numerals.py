import math

import pytest

from dubito.data.numerals import read_duration, read_numeral

NAN = math.nan


@pytest.mark.parametrize(
    ("text", "with_point", "with_comma"),
    [
        ("12", 12, 12),
        ("1.5", 1.5, NAN),
        ("1,5", NAN, 1.5),
        ("1,234", 1234, 1.234),
        ("1.234", 1.234, 1234),
        ("0,234", NAN, 0.234),
        ("1234,567", NAN, 1234.567),
        ("1,234,567.5", 1234567.5, NAN),
        ("1.234.567,5", NAN, 1234567.5),
        ("12,34,567", 1234567, NAN),
        ("1 234,5", NAN, 1234.5),
        ("1'234.5", 1234.5, NAN),
        ("-$1,200.50", -1200.5, NAN),
        ("12,5 €", NAN, 12.5),
        ("EUR 7", 7, 7),
        ("(300)", -300, -300),
        ("$(2,419.25)", -2419.25, NAN),
        ("($ 12)", -12, -12),
        ("(1.234,5) €", NAN, -1234.5),
        ("(12)%", -12, -12),
        ("$ -", 0, 0),
        ("300-", -300, -300),
        ("\u22124", -4, -4),
        ("\uff11\uff12", 12, 12),
        ("40 %", 40, 40),
        ("1,5E-3", NAN, 0.0015),
        ("-Infinity", -math.inf, -math.inf),
    ],
)
def test_each_convention_gives_its_value(text, with_point, with_comma):
    assert read_numeral(text) == pytest.approx((with_point, with_comma), nan_ok=True)


@pytest.mark.parametrize(
    "text", ["", ".", "3+", "<5", "1,2,3", "1.2.3", "1_000", "--4", "12 34", "10-19", "0x1F", "$"]
)
def test_near_numbers_are_not_read(text):
    assert all(map(math.isnan, read_numeral(text)))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("3 days 22:30:58", 340_258),
        ("-1 days +23:00:00", -3600),
        ("-1 day, 23:00:00", -3600),
        ("-1:30:00", -5400),
        ("126:00:00.5", 453_600.5),
        ("1h 30m", 5400),
        ("2 hrs 5 mins", 7500),
        ("1d2h", 93_600),
        ("2d", 172_800),
        ("1 day 2 seconds", 86_402),
        ("P1DT2H", 93_600),
        ("P1M", NAN),
        ("3 months", NAN),
        ("12", NAN),
    ],
)
def test_durations(text, seconds):
    assert read_duration(text) == pytest.approx(seconds, nan_ok=True)
