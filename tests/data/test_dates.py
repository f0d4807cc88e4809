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
        "2024.03.05.",
        "2024. 3. 5. 00:00",
        "2024年3月5日",
        "2024/03/05 5:30:00 AM GMT+5:30",
        "2024/03/05 11:00:00 AM GMT+11",
        "2024-03-04 21:00 UTC-3",
        "2024-03-05 01:00:00 +0100 CET",
        "2024-03-05T01:00+01:00[Europe/Paris]",
        "Tue Mar 05 2024 01:00:00 GMT+0100 (Central European Standard Time)",
        "Tue Mar 05 02:00:00 +0200 2024",
        "04/Mar/2024:17:00:00 -0700",
        "20240305T000000Z",
        "202403050000",
        "20240305_000000",
        "05MAR2024:00:00:00",
        "05-MAR-24 12.00.00 AM",
        "2024-03-05-00.00.00.000000",
        "2024-03-05 12 AM",
        "2024-03-05 - 00h00",
        "2024-03-05, 00:00 Uhr",
        "2024-03-05 00:00 (UTC)",
        "2024-03-05 05:30 GMT +5:30",
        "2024-03-04 19:00 GMT\u22125",
        "2024-03-05 00:00:00 Europe/London",
        "2024年3月5日 0時00分00秒",
        "2024. 3. 5 오전 12:00:00",
        "2024/03/04 下午 7:00:00 GMT-5",
    ],
)
def test_spellings_of_one_moment(text):
    assert read_date(text) == (seconds(2024, 3, 5),) * 2


@pytest.mark.parametrize(
    "text",
    [
        "04/2024",
        "202404",
        "Apr-24",
        "2024-Q2",
        "2024Q2",
        "Q2 2024",
        "2024M04",
        "2024m4",
        "2024-W14",
        "2024-04-01/2024-04-07",
    ],
)
def test_a_period_is_its_first_day(text):
    assert read_date(text) == (seconds(2024, 4, 1),) * 2


def test_slashes_allow_both_orders_and_dots_put_the_day_first():
    assert read_date("01/02/2024") == (seconds(2024, 2, 1), seconds(2024, 1, 2))
    assert read_date("01.02.2024") == pytest.approx((seconds(2024, 2, 1), math.nan), nan_ok=True)
    assert read_date("01022024") == read_date("1022024") == read_date("01/02/2024")
    for text in ("1. 2. 2024.", "01.02.2024 r.", "01.02.2024 \u0433."):
        assert read_date(text)[0] == seconds(2024, 2, 1)


@pytest.mark.parametrize(
    "text",
    [
        "2023-02-29",
        "31/31/2024",
        "1.2.10",
        "may",
        "10-19",
        "25:00",
        "12.30",
        "5 pm",
        "10:30.55",
        "09:00 Breakfast",
        "2024-03-05 10:00 (cancelled)",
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
