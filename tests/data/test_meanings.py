"""Cells that do not mean what they seem to: zones, odd spellings, markers, bounds and counts."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dubito import DubitoWarning, InputError
from dubito.data.cells import Dialect
from dubito.data.encoded import UNSEEN
from dubito.data.splits import Times
from dubito.data.table import TableSchema
from dubito.data.targets import Labels, Quantity, infer_task
from dubito.runtime.file import Codec

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
LOCAL = pd.Series(pd.Timestamp("2022-04-01") + pd.to_timedelta(RNG.integers(0, 4000, 60), "h"))
DAYS = LOCAL.dt.strftime("%Y-%m-%d").tolist()
LEVELS = [f"{value:.1f}" for value in RNG.uniform(1, 9, 60)]


def record(cells, kind=None):
    schema = TableSchema.infer(pd.DataFrame({"x": cells}), kind and {"x": kind})
    return json.loads(json.dumps(Codec().encode(schema)))


def first_column(stored):
    return stored["fields"]["columns"][0]["fields"]


def fit(cells, kind=None):
    return Codec().decode(record(cells, kind))


def encoded(schema, cells):
    table = schema.encode(pd.DataFrame({"x": cells}))
    return np.hstack([table.numbers, table.codes])


def assert_read_alike(schema, cells, meant):
    np.testing.assert_array_equal(encoded(schema, cells), encoded(schema, meant))


ZONED = [
    LOCAL.dt.tz_localize("Asia/Tokyo"),
    LOCAL.dt.tz_localize("Asia/Tokyo").astype(pd.ArrowDtype(pa.timestamp("s", "Asia/Tokyo"))),
    LOCAL.dt.tz_localize("America/Chicago").astype(object),
    LOCAL.dt.strftime("%Y-%m-%dT%H:%M:%S-03:30"),
    LOCAL.dt.strftime("%Y/%m/%d %I:%M:%S %p GMT+5:30"),
    LOCAL.dt.strftime("%Y/%m/%d %I:%M:%S %p EST"),
    LOCAL.astype(str) + RNG.choice(["+09:00", "-08:00", "Z"], 60),
]


@pytest.mark.parametrize("zoned", ZONED)
def test_a_time_goes_by_its_clock_with_or_without_its_zone(zoned):
    expected = encoded(fit(LOCAL), LOCAL)
    np.testing.assert_allclose(expected[:, -1], np.cos(LOCAL.dt.hour * np.pi / 12), atol=1e-6)
    for trained, given in ((zoned, zoned), (zoned, LOCAL), (LOCAL, zoned)):
        np.testing.assert_array_equal(encoded(fit(trained), given), expected)


def test_another_zone_than_that_of_training_is_named():
    with pytest.warns(DubitoWarning, match=r"'x' is in the time zone UTC\+0.*was in UTC\+9"):
        encoded(fit(ZONED[0]), ZONED[0].dt.tz_convert("UTC"))


def test_rows_are_ordered_by_the_moment_and_not_by_the_clock():
    times = Times.read(pd.Series(["2024-01-01 10:00+09:00", "2024-01-01 08:00Z"]))
    assert np.diff(times.values).tolist() == [7 * 3600]


def test_a_model_that_is_not_local_reads_utc():
    stored = record(LOCAL)
    first_column(stored)["format"]["fields"]["is_local"] = False
    assert_read_alike(Codec().decode(stored), ZONED[0], LOCAL - pd.Timedelta(hours=9))


def test_opening_hours_are_no_times_with_a_zone():
    assert fit(["9:00-17:00", "9:00-12:00"] * 9).columns[0].kind == "category"


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([*map(str, range(1, 150)), "05"], "number"),
        ([*map(str, range(10, 99)), "05", "07"], "number"),
        ([*map(str, range(10, 60)), *["05"] * 8], "number"),
        ([*map(str, range(1000, 1090)), "0500"], "number"),
        (["5", "6", "7", "8", "07", "08", "10"] * 9, "number"),
        ([*map(str, range(1, 150)), "9" * 20], "number"),
        ([f"{month:02}" for month in range(1, 13)] * 5, "category"),
        ([f"{hour:02}" for hour in range(24)] * 5, "category"),
        (["90210", "10115"] * 50 + ["02134"] * 2, "category"),
        (["00123", "04500"] * 20 + ["1.5"], "category"),
    ],
)
def test_the_majority_decides_between_numbers_and_codes(cells, kind):
    assert fit(cells).columns[0].kind == kind


def test_one_padded_number_does_not_make_classes_of_a_target():
    assert infer_task([*map(str, range(1, 90)), "05"])[0] == "regression"


@pytest.mark.parametrize(
    ("usual", "odd", "other"),
    [
        ("Yes", "Yes.", "No"),
        ("Yes", "y.", "No"),
        ("Berlin", "Berlin.", "Bonn"),
        ("Berlin", "berlin.", "Bonn"),
        ("Acme Inc.", "Acme Inc", "Bonn"),
        ("İzmir", "izmir", "Bursa"),
        ("İzmir", "İZMİR", "Bursa"),
        ("Diyarbak\u0131r", "DİYARBAKIR", "Bursa"),
        ("5", "05", "none of them"),
        ("007", "7", "010"),
    ],
)
def test_an_odd_spelling_joins_its_level_and_its_label(usual, odd, other):
    cells = [usual, other] * 20 + [odd] * 3
    (column,) = (schema := fit(cells)).columns
    assert {*column.levels} == {usual, other}
    assert column.kind == ("boolean" if usual == "Yes" else "category")
    assert_read_alike(schema, [odd], [usual])
    labels = Labels.infer(cells)
    assert labels.classes[labels.encode(cells)].tolist() == [usual, other] * 20 + [usual] * 3


def test_codes_that_differ_in_zeros_stay_apart_if_both_are_common():
    assert fit(["01", "001", "3.1", "3.10"] * 9, "category").layout.cardinalities == (5,)


def test_a_model_that_does_not_fold_i_leaves_turkish_capitals_unseen():
    stored = record(["İzmir", "Bursa"] * 9)
    first_column(stored)["folds_i"] = False
    assert encoded(Codec().decode(stored), ["İZMİR"]) == UNSEEN


@pytest.mark.parametrize(
    "markers",
    [
        ["9999-12-31"] * 90,
        ["9999-12-31 23:59:59", "9999-12-31"],
        ["0001-01-01", "2999-12-31"] * 9,
        ["1900-01-01"] * 5,
        ["1970-01-01"] * 5,
        ["2099-12-31"] * 5,
    ],
)
def test_a_far_date_that_repeats_is_a_gap(markers):
    cells, blank = DAYS + markers, DAYS + [None] * len(markers)
    with pytest.warns(DubitoWarning, match=f"'x' repeats '{markers[0][:10]}'"):
        schema = fit(cells)
    np.testing.assert_array_equal(encoded(schema, cells), encoded(fit(blank), blank))


@pytest.mark.parametrize(
    "cells",
    [
        [*DAYS, "9999-12-31"],
        DAYS + ["2015-01-01"] * 9,
        DAYS + [day.replace("2022", "1952") for day in DAYS[:20]] * 2,
        ["1950-01-01", "2020-01-01"] * 9,
    ],
)
def test_a_lone_date_a_near_one_and_an_earlier_period_are_dates(cells):
    assert np.isfinite(encoded(fit(cells), cells)).all()


@pytest.mark.parametrize(
    ("low", "high"),
    [
        ("<0.5", ">10"),
        ("ND<0.5", "10+"),
        ("ND (<0.5)", ">= 10"),
        ("≤ 0.5", "≥10"),
        ("BDL<0.5", "=>10"),
        ("<0.5 (ND)", "&gt;10"),
        ("less than 0.5", "over 10"),
    ],
)
@pytest.mark.parametrize("kind", [None, "number"])
def test_a_bound_is_a_number_at_its_limit(low, high, kind):
    cells, meant = LEVELS + [low, high] * 30, LEVELS + ["0.5", "10"] * 30
    np.testing.assert_array_equal(encoded(fit(cells, kind), cells), encoded(fit(meant), meant))
    assert "bounds" in fit(cells, kind).columns[0].remark
    assert infer_task(cells)[0] == "regression"
    assert Quantity.infer(cells).encode([low, high]).tolist() == [0.5, 10]


def test_bounds_take_a_unit_and_a_decimal_comma():
    cells = [f"{level} mg/L".replace(".", ",") for level in [*LEVELS, "<0.5"]]
    assert_read_alike(fit(cells), ["<0,5 mg/L", ">10"], [0.5, 10])


def test_the_advice_for_a_word_among_bounds_keeps_the_bounds():
    cells = LEVELS + ["<0.5", ">10", "haemolysed"] * 2
    with pytest.raises(InputError, match="also 'haemolysed'"):
        fit(cells)
    assert_read_alike(fit(cells, "number"), cells[-3:], [0.5, 10, None])


def test_bands_stay_levels_and_one_limit_cannot_be_both_ends():
    bands = ["<5", "5", ">5"] * 9
    assert (fit(bands).columns[0].kind, infer_task(bands)[0]) == ("category", "classification")
    with pytest.raises(InputError, match="both <5 and >5"):
        fit(bands, "number")


def test_a_bound_that_a_model_stored_as_a_gap_stays_one():
    stored = record(LEVELS)
    first_column(stored)["format"]["fields"]["gaps"] = ["<0.5"]
    assert np.isnan(encoded(Codec().decode(stored), ["<0.5"])).all()


@pytest.mark.parametrize(("cells", "kind"), [(LEVELS, "number"), (DAYS, "date")])
def test_a_stray_word_of_one_row_is_a_gap_and_is_not_stored(cells, kind):
    stored = record([*cells, "ask Ann"], kind)
    assert "Ann" not in json.dumps(stored)
    with pytest.warns(DubitoWarning, match="'ask Ann' in row 0.*read as missing"):
        assert np.isnan(encoded(Codec().decode(stored), ["ask Ann"])).all()
    with pytest.raises(InputError, match=f"not a {kind}"):
        encoded(Codec().decode(stored), [f"word {n}" for n in range(21)])


@pytest.mark.parametrize(
    "counts",
    [
        (LOCAL - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1),
        ((LOCAL - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1))
        .map(str)
        .str.replace(".", ","),
        (LOCAL - pd.Timestamp(0)) // pd.Timedelta(seconds=1),
        (LOCAL - pd.Timestamp(0)) // pd.Timedelta(milliseconds=1),
        LOCAL.dt.strftime("%Y%m%d%H").astype(int),
    ],
)
def test_numbers_are_dates_once_that_is_stated(counts):
    assert fit(counts).columns[0].kind == "number"
    schema, expected = fit(counts, "date"), encoded(fit(LOCAL), LOCAL)
    for cells in (counts, LOCAL):
        np.testing.assert_allclose(encoded(schema, cells), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("cells", "meant"),
    [
        (["17,89M", "950,5K", "1,2B", "12"], [17_890_000, 950_500, 1.2e9, 12]),
        (["17.89M", "10.05M"], [17_890_000, 10_050_000]),
        (["$1.2m", "($3k)", "$2 bn"], [1.2e6, -3000, 2e9]),
        (["1,5 Mio. €", "2 Mrd. €"], [1.5e6, 2e9]),
        (["1.2 million", "300 thousand"], [1.2e6, 3e5]),
        (["1.2万", "3亿"], [12_000, 3e8]),
    ],
)
def test_thousands_and_millions_are_read_once_it_is_a_number(cells, meant):
    assert_read_alike(fit(cells * 9, "number"), cells, meant)


def test_fractions_of_several_multiples_are_found_and_one_alone_is_named():
    cells = [level + suffix for level in LEVELS for suffix in "KM"]
    assert_read_alike(fit(cells), ["2.5K", "2.5M"], [2500, 2.5e6])
    with pytest.warns(DubitoWarning, match="thousands or millions.*'x': 'number'"):
        assert fit(cells[1::2] * 2).columns[0].kind == "category"
    seats = [f"{row}{letter}" for row in range(1, 30) for letter in "ABK"] * 2
    assert fit(seats).columns[0].kind == "category"
    assert fit([f"R_{n:x}" for n in range(99)] * 2).columns[0].kind == "category"


def test_a_few_measurements_beside_many_bounds_are_numbers():
    cells = ["<0.5"] * 50 + LEVELS[:6]
    assert_read_alike(fit(cells), cells, [0.5] * 50 + LEVELS[:6])
    assert infer_task(cells)[0] == "regression"


def test_a_cell_with_digits_is_not_made_a_gap_in_silence():
    with pytest.warns(DubitoWarning, match="'LT 0.5' in row 60.*missing, here in 5 of"):
        fit(LEVELS + ["LT 0.5"] * 5, "number")


def test_one_word_in_a_scale_is_a_gap_and_is_named():
    cells = [*"12345" * 20, "five"]
    with pytest.warns(DubitoWarning, match="'five' in row 100"):
        assert_read_alike(fit(cells), cells, [*cells[:-1], None])


@pytest.mark.parametrize(("usual", "odd", "other"), [("NY", "ny", "CA"), ("Yes", "1", "No")])
def test_one_rows_spelling_joins_the_label_that_prediction_would_give_it(usual, odd, other):
    labels = Labels.infer([usual, other] * 20 + [odd])
    assert labels.classes.tolist() == [other, usual]
    assert labels.encode([odd]).tolist() == [1]


def test_a_short_code_of_several_rows_stays_apart_from_its_other_case():
    assert fit(["AA", "Aa"] * 30 + ["aa"] * 2).columns[0].levels == ("AA", "Aa", "aa")


def test_a_month_with_a_short_year_is_a_date_once_that_is_stated():
    months = pd.Series(pd.date_range("2021", periods=30, freq="MS").repeat(2))
    cells = months.dt.strftime("%b-%y")
    assert fit(cells).columns[0].kind == "category"
    assert_read_alike(fit(cells, "date"), cells, months)


@pytest.mark.parametrize(
    ("cells", "own"),
    [
        (["Berlin", "Bonn"] * 9 + ["bErLiN."], "bErLiN"),
        ([*"123" * 9, "Ann", "Bob"], "Ann"),
        ([*DAYS, "1931-07-09"], "-14056"),  # its day from 1970
        ([0.0] * 30 + [7312.5], "7312"),
        (["0", "1"] * 30 + ["5 zorks"], "zorks"),
        (
            [0.0] * 8 + [7310.0, 7311.0, 7312.0, 7319.5, 7400.0, 7500.0, 7600.0, 7700.0, 7900.0],
            "7400",
        ),
    ],
)
def test_a_model_keeps_no_cell_that_one_row_has(cells, own):
    assert own not in json.dumps(record(cells))


def test_a_column_that_one_row_fills_is_left_out():
    frame = pd.DataFrame({"x": LEVELS[:9], "pay": [7312.5] + [None] * 8})
    assert TableSchema.infer(frame).describe()[1] == ("pay", "ignore", "nearly empty")


def test_serial_days_under_the_name_of_a_date_are_not_numbers_in_silence():
    frame = pd.DataFrame({"OrderDate": range(45_000, 45_300, 7)})
    with pytest.warns(DubitoWarning, match="'OrderDate' may hold serial dates"):
        TableSchema.infer(frame)
    assert TableSchema.infer(frame, {"OrderDate": "number"}).columns[0].kind == "number"
    assert TableSchema.infer(frame.set_axis(["updates"], axis=1)).columns[0].kind == "number"


def test_metres_beside_kilometres_are_not_millions():
    with pytest.raises(InputError, match="not a number"):
        fit(["500 m", "1.2 km"] * 9, "number")


def test_a_targets_thousands_are_not_taken_for_fractions():
    frame = pd.DataFrame({"y": [f"98.{n}" for n in range(601, 640)]})
    Dialect(from_file=True, seen_decimal=",").attach(frame)
    assert infer_task(frame["y"])[1] == "the target has 39 different numbers"
