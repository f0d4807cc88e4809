import math
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

from dubito.data.dates import phase, read_date


def seconds(*parts):
    return datetime(*parts, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    "text",
    [
        "2024-03-05",
        "2024/3/5",
        "5 March 2024",
        "05-Mar-24",
        "05MAR2024",
        "Tuesday, March 5th, 2024",
        "20240305",
        "2024-03-05T02:00:00+02:00",
        "2024-03-04 7:00 PM -0500",
        "2024-03-05 12:00 am",
    ],
)
def test_spellings_of_one_moment(text):
    assert read_date(text) == (seconds(2024, 3, 5),) * 2


@pytest.mark.parametrize(
    "text",
    ["2024-Q2", "2024Q2", "Q2 2024", "2024M04", "2024m4", "2024-W14", "2024-04-01/2024-04-07"],
)
def test_a_period_is_its_first_day(text):
    assert read_date(text) == (seconds(2024, 4, 1),) * 2


def test_slashes_allow_both_orders_and_dots_put_the_day_first():
    assert read_date("01/02/2024") == (seconds(2024, 2, 1), seconds(2024, 1, 2))
    assert read_date("01.02.2024") == pytest.approx((seconds(2024, 2, 1), math.nan), nan_ok=True)


@pytest.mark.parametrize(
    "text",
    [
        "2023-02-29",
        "31/31/2024",
        "1.2.10",
        "may",
        "10-19",
        "25:00",
        "2024-Q5",
        "2024M13",
        "May 32 05",
    ],
)
def test_near_dates_are_not_read(text):
    assert all(map(math.isnan, read_date(text)))


def test_cycles_agree_with_the_calendar():
    moments = np.random.default_rng(0).integers(-(10**9), 2 * 10**9, 200) // 3600 * 3600
    calendar = pd.to_datetime(moments, unit="s")
    moments = moments.astype(float)
    np.testing.assert_allclose(phase(moments, "month") * 12 + 1, calendar.month)
    np.testing.assert_allclose(phase(moments, "hour") * 24, calendar.hour)
    np.testing.assert_array_equal(
        (phase(moments, "weekday") * 7 + 3).round() % 7, calendar.day_of_week
    )
