"""Columns that are easy to lose or to misread: units, periods, markers and a feed that changes."""

import json
import warnings
from datetime import date
from decimal import Decimal
from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from dubito import DubitoWarning, InputError
from dubito.data.frames import as_frame
from dubito.data.targets import Labels, Quantity, infer_task
from dubito.data.training import TrainingSet
from dubito.runtime.file import Codec

ROWS = 60
VALUES = np.random.default_rng(0).uniform(10, 99, ROWS).round(2)

pytestmark = pytest.mark.filterwarnings("error")


def prepare(x, y=VALUES, **options):
    table = pd.DataFrame({"x": x, "z": VALUES[::-1]})
    return TrainingSet.prepare(table, y, target_type=Quantity, **options)


def stored(value):
    """As it comes back from a model file."""
    codec = Codec()
    return codec.decode(json.loads(json.dumps(codec.encode(value))))


def saved(data):
    return stored(data.schema)


def values(schema, cells):
    """Undoes the scaling."""
    scaling = schema.columns[0].scaling
    numbers = schema.read(pd.DataFrame({"x": cells, "z": 1.0}))[0].numbers[:, 0]
    return numbers.astype(float) * scaling.scale + scaling.center


def written(form):
    return [form.format(value) for value in VALUES]


@pytest.mark.parametrize(
    "form", ["{} kg", "{}CC", "{} km/h", "{}°C", "{} m²", "{} sq ft", "${}/hr", "{} days", "{} µg"]
)
def test_numbers_with_a_unit(form):
    schema = saved(prepare(written(form)))
    np.testing.assert_allclose(values(schema, written(form)), VALUES, rtol=1e-6)
    np.testing.assert_allclose(values(schema, ["50", "?"]), [50, np.nan], rtol=1e-6)
    assert infer_task(written(form))[0] == "regression"
    np.testing.assert_array_equal(prepare(VALUES, written(form)).targets, VALUES)


@pytest.mark.parametrize(
    ("trained", "same", "other"),
    [
        ("{} kg", "5 KG", "5 lb"),
        ("{} years", "1 year", "5 months"),
        ("{} mW", "5mW", "5 MW"),
        ("{} kg", "5kg", "5%"),
        ("{} kg", "5", "$5"),
        ("${}", "USD 5", "¥5"),
        ("{} €", "(5 EUR)", "£5"),
        ("US${}", "$5", "CA$5"),
        ("${}", "5", "5%"),
        ("{}%", "5", "$5"),
    ],
)
def test_another_unit_or_currency_is_refused(trained, same, other):
    schema = saved(prepare(written(trained)))
    assert np.isfinite(values(schema, [same])).all()
    with pytest.raises(InputError, match=r"Column 'x'.*(unit is|in training)"):
        values(schema, [same, other])


def test_a_target_remembers_its_currency():
    target = stored(prepare(VALUES, written("${}")).target)
    with pytest.raises(InputError, match=r"in training it was in \$"):
        target.encode(["¥5"])


def test_mixed_units_and_currencies_are_named():
    for cells in (
        [*written("{} kg")[1:], "3 lb"],
        written("{}kg")[:30] + written("{}g")[30:],
        (written("{} kg")[:10] + written("{} g")[:10]) * 3,
        [*written("{} kg")[:19], "heavy"] * 3,
    ):
        with pytest.warns(DubitoWarning, match="'x'.*not all of its cells are numbers in one unit"):
            prepare(cells)
    with pytest.warns(DubitoWarning, match="'x' mixes"):
        prepare(written("${}")[:30] + written("£{}")[30:])


@pytest.mark.parametrize(
    "levels",
    [
        ["36 months", "60 months"],
        ["3G", "4G", "5G"],
        [f"{n}th" for n in range(4, 21)],
        [f"{n}{s}" for n in range(9, 19) for s in "AB"],
    ],
)
def test_codes_and_a_few_values_with_a_suffix_stay_levels(levels):
    assert prepare((levels * ROWS)[:ROWS]).schema.columns[0].kind == "category"
    assert infer_task(levels * ROWS)[0] == "classification"


@pytest.mark.parametrize("spell", [str, pd.Timedelta.isoformat, lambda x: str(x.to_pytimedelta())])
def test_durations_are_seconds_as_text_and_as_a_dtype(spell):
    waits = pd.to_timedelta((VALUES * 3000).round(), "s")
    texts = [*map(spell, waits)]
    for schema in (saved(prepare(waits)), saved(prepare(texts))):
        for cells in (waits, texts):
            np.testing.assert_allclose(values(schema, cells), waits.total_seconds(), rtol=1e-6)
    assert infer_task(waits)[0] == infer_task(texts)[0] == "regression"


@pytest.mark.parametrize("frequency", ["Q", "M", "W", "D"])
def test_a_period_is_its_first_day(frequency):
    periods = pd.period_range("1990", periods=ROWS, freq=frequency)
    expected = prepare(periods.start_time).inputs.numbers
    np.testing.assert_array_equal(prepare(periods).inputs.numbers, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda zips: pd.DataFrame({"zip": pd.Categorical(zips)}),
        lambda zips: pl.DataFrame({"zip": zips}).cast(pl.Categorical),
        lambda zips: pl.DataFrame({"zip": zips}).cast(pl.Enum(["20095", "10115"])),
        lambda zips: pa.table({"zip": pa.array(zips).dictionary_encode()}),
    ],
)
def test_a_declared_category_wins(make):
    table = as_frame(make(["10115", "20095", None] * 20))
    column = TrainingSet.prepare(table, VALUES, target_type=Quantity).schema.columns[0]
    assert (column.levels, column.has_missing) == (("10115", "20095"), True)


@pytest.mark.parametrize(
    "y",
    [
        pd.cut(pd.Series(VALUES), [0, 20, 50, 100]),
        pd.qcut(pd.Series(VALUES), 3),
        pd.cut(pd.Series(pd.date_range("2024", periods=9)), 2),
        pd.Series(pd.period_range("2024", periods=3, freq="Q")),
        pd.Series([date(2024, 1, 2), date(2023, 5, 6)]),
        pd.Series([Decimal(10), Decimal(2)]),
        pd.Series([1, "other", 2]),
    ],
)
def test_labels_come_back_as_the_callers_own(y):
    labels = stored(Labels.infer(y))
    assert (labels.classes[labels.encode(y)] == y).all()
    np.testing.assert_array_equal(labels.encode(y.astype(object).map(str)), labels.encode(y))


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        ([f"A{row}x{row}" for row in range(ROWS)], "nearly every row"),
        (
            [f"{word}a {word}b {word}c" for word in map("".join, product("abcdefgh", "ijklmnop"))][
                :ROWS
            ],
            "text in",
        ),
        (4, "constant"),
        (None, "empty"),
    ],
)
def test_a_column_left_out_unasked_is_named_in_a_warning(x, reason):
    with pytest.warns(DubitoWarning, match=rf"'x' \({reason}"):
        prepare(x)
    assert prepare(x, column_types={"x": "ignore"}).schema.columns[0].kind == "ignore"


@pytest.mark.parametrize("x", [VALUES, ["a", "b", "c"] * 20, pd.date_range("2024", periods=ROWS)])
def test_a_column_gone_empty_is_named_unless_it_was_mostly_empty(x):
    x, empty = pd.Series(x), pd.DataFrame({"x": [None] * 20, "z": 1.0})
    schema = saved(prepare(x.mask(x.index < 5)))
    with pytest.warns(DubitoWarning, match="'x' is empty.* 20 rows"):
        schema.read(empty)
    with warnings.catch_warnings(action="error"):
        schema.read(empty[:1])
        saved(prepare(x.mask(x.index < 54))).read(empty)


@pytest.mark.parametrize(
    ("x", "cell", "marker"),
    [
        (VALUES, -200, -200),
        (VALUES, -200, "-200"),
        (VALUES.astype(int), -200, -200.0),
        (VALUES.astype(np.float32), np.float32(-999.9), -999.9),
        (written("{}"), "-200.0", -200),
        (written("{} kg"), "***", "***"),
        (["a", "b"] * 30, "unknown", "unknown"),
        (pd.Categorical([1, 2, 9] * 20), 9, 9),
        (pd.date_range("2024", periods=ROWS), pd.Timestamp("1900"), "1900-01-01"),
    ],
)
def test_a_marker_is_read_as_an_empty_cell(x, cell, marker):
    x = pd.Series(x, copy=True)
    x[:4] = cell
    data, blank = prepare(x, missing=[marker]), prepare(x.mask(x == cell))
    table = pd.DataFrame({"x": x, "z": VALUES[::-1]})
    for rows in (slice(None), slice(2)):
        found = saved(data).encode(table[rows])
        np.testing.assert_array_equal(found.numbers, blank.inputs.numbers[rows])
        np.testing.assert_array_equal(found.codes, blank.inputs.codes[rows])


def test_a_marker_in_the_target_leaves_its_row_out_and_the_labels_whole_numbers():
    data = TrainingSet.prepare(VALUES[:, None], [0, 1, -9] * 20, target_type=Labels, missing=-9)
    assert (len(data), data.target.classes.tolist()) == (40, [0, 1])
    assert stored(data.target).missing == ("-9",)
    with pytest.raises(InputError, match="missing must list"):
        prepare(VALUES, missing={"x": -9})


def test_a_note_points_at_a_likely_marker():
    x = np.where(np.arange(ROWS) % 10, VALUES, -200)
    assert any("'x' often has -200" in note for note in prepare(x).notes)
    assert any("target often has -200" in note for note in prepare(VALUES, x).notes)
    assert not prepare(x.clip(0)).notes
    assert not prepare(x, missing=[-200]).notes
