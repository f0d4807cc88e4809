import json

import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import RobustScaler

from dubito.data.encoded import FARTHEST, UNSEEN
from dubito.data.table import TableSchema
from dubito.errors import InputError
from dubito.runtime.file import Codec

ROWS = 60
NOISE = np.random.default_rng(0).normal(size=ROWS)
SHUFFLED = np.random.default_rng(1).permutation(ROWS) * 7 + 1000


def repeat(*values):
    return (list(values) * ROWS)[:ROWS]


def fit(values, kind=None):
    return TableSchema.infer(pd.DataFrame({"x": values}), kind and {"x": kind})


def numbers(schema, values):
    return schema.encode(pd.DataFrame({"x": values})).numbers[:, 0]


def codes(schema, values):
    return schema.encode(pd.DataFrame({"x": values})).codes[:, 0].tolist()


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("x", repeat("1,234.5", " 7", "?", "NA", ""), "number"),
        ("x", repeat(1.0, None), "number"),
        ("x", [f"{value:.2f}" for value in NOISE[1:]] + ["007"], "number"),
        ("income", SHUFFLED, "number"),
        ("price_index", SHUFFLED, "number"),
        ("paid", SHUFFLED, "number"),
        ("id", NOISE, "number"),
        ("x", np.arange(ROWS, dtype=float), "number"),
        (0, np.arange(ROWS), "number"),
        ("x", pd.to_timedelta(SHUFFLED, unit="s"), "number"),
        ("x", repeat("0", "1", "2", "3+"), "category"),
        ("x", repeat("00123", "90210"), "category"),
        ("x", pd.Categorical(repeat(1, 2, 3)), "category"),
        ("x", repeat("F", "N", "T"), "category"),
        ("x", repeat(" yes", "No", "YES", None), "boolean"),
        ("x", repeat(True, False), "boolean"),
        ("x", repeat("2024-01-05", "3 Feb 2024", "N/A"), "date"),
        ("x", [f"LP{number}" for number in SHUFFLED], "id"),
        ("x", [f"{number:06}" for number in SHUFFLED], "id"),
        ("CustomerID", SHUFFLED, "id"),
        ("account_no", SHUFFLED, "id"),
        ("patient_id", repeat(*SHUFFLED[:40]), "id"),
        ("x", np.arange(1, ROWS + 1), "id"),
        ("x", repeat(4), "ignore"),
        ("x", repeat("same", "Same "), "ignore"),
        ("x", repeat(None, "?"), "ignore"),
        ("x", [f"called on day {day} about the bill" for day in SHUFFLED], "text"),
    ],
)
def test_kinds(name, values, kind):
    assert TableSchema.infer(pd.DataFrame({name: values, "z": NOISE})).describe()[0][1] == kind


def test_numbers_are_scaled_as_by_a_robust_scaler():
    X = np.random.default_rng(0).lognormal(size=(100, 3)) + np.array([0, 5, 1e9])
    X[3:5, 1] = np.nan
    frame = pd.DataFrame(X)
    encoded = TableSchema.infer(frame).encode(frame).numbers
    assert encoded.dtype == np.float32
    np.testing.assert_allclose(encoded, RobustScaler().fit_transform(X), atol=1e-5)


def test_a_mostly_zero_column_is_scaled_by_its_other_values():
    schema = fit([0] * 56 + [10, 4000, 6000, 99999])
    np.testing.assert_allclose(numbers(schema, [0, 5000]), [0, 1])


@pytest.mark.parametrize("zeros", [0, 200])
def test_a_scaling_is_no_row_s_own_value(zeros):
    values = np.random.default_rng(0).lognormal(size=41)
    scaling = fit([*values, *[0] * zeros]).columns[0].scaling
    assert not np.isin([scaling.center, scaling.scale], values).any()
    assert (scaling.scale if zeros else scaling.center) == pytest.approx(np.median(values), 0.1)


def test_a_value_that_one_row_has_is_not_kept_and_reads_as_new():
    schema = fit([*repeat("north", "south"), "Flat 3, Elm Road"])
    assert "Elm" not in repr(schema)
    assert codes(schema, ["Flat 3, Elm Road", "west"]) == [0, 0]


@pytest.mark.filterwarnings("error")
def test_wild_values_stay_finite():
    schema = fit([*NOISE * 1e-3, np.inf, -1.7e308, 1.7e308])
    assert numbers(schema, [np.inf, -1.7e308]).tolist() == [FARTHEST, -FARTHEST]


def test_a_stray_word_is_refused_until_the_kind_is_stated():
    values = [f"{value:.2f}" for value in NOISE]
    values[7:9] = ["unknown"] * 2
    with pytest.raises(InputError, match=r"'unknown' in row 7.*--column-types 'x=number'"):
        fit(values)
    schema = fit(values, "number")
    assert np.flatnonzero(np.isnan(numbers(schema, values))).tolist() == [7, 8]
    with pytest.raises(InputError, match=r"Column 'x' has 'other' in row 1.*not a number"):
        numbers(schema, ["1", "other"])


def test_a_word_among_a_few_numbers_is_named():
    assert "because of 'oops'" in fit([*repeat("1", "2", "3"), "oops", "oops"]).describe()[0][2]


def test_per_cent_signs_are_refused_where_they_could_mean_hundredths():
    assert numbers(fit(["10%", "20%", "30%"]), ["30 %", "10"]).tolist() == [1, -1]
    with pytest.raises(InputError, match=r"5 or 0\.05"):
        numbers(fit([0.1, 0.2, 0.3]), ["20%"])


def test_case_is_folded_only_where_it_means_nothing():
    assert codes(fit(repeat("Male", "MALE", "f", "F")), ["male", "Male", "f", "F"]) == [2, 2, 1, 1]
    assert fit(repeat("bad", "Bad", "good")).layout.cardinalities == (3,)
    ratings = fit(repeat("Aaa", "AAA", "Baa"))
    assert codes(ratings, ["AAA", "Aaa", "BAA", "aaa"]) == [1, 2, 3, UNSEEN]


def test_none_and_na_can_be_categories():
    assert len({*codes(fit(repeat("NA", "EU", None)), ["NA", "EU", None])} - {UNSEEN}) == 3
    assert len({*codes(fit(repeat("None", "Mild", "")), ["None", "Mild", ""])} - {UNSEEN}) == 3
    assert len({*codes(fit(repeat("NA", "red", "?")), ["NA", "?", "N/A", None])}) == 1


def test_a_gap_is_unseen_if_training_had_none():
    assert codes(fit(repeat("a", "b")), [None, "c", "b"]) == [UNSEEN, UNSEEN, 2]


def test_truth_values_match_in_any_spelling():
    assert codes(fit(repeat("no", "yes")), [True, "FALSE", "1", "N", "maybe"]) == [2, 1, 2, 1, 0]


@pytest.mark.slow
def test_rare_values_are_pooled_and_not_stored():
    common = [f"town {number}" for number in range(400)]
    schema = fit(common * 100 + [f"secret {number}" for number in range(50_000)] + [None])
    assert schema.layout.cardinalities == (257,)
    assert "secret" not in repr(schema)
    assert codes(schema, ["secret 1", "junk", "town 99", None]) == [254, 254, 255, 256]


def test_a_date_gives_only_the_cycles_that_vary():
    mondays = pd.date_range("2024-01-01", periods=ROWS, freq="7D")
    encoded = fit(mondays).encode(pd.DataFrame({"x": ["2024-04-01", "2025-04-01", None]})).numbers
    np.testing.assert_allclose(encoded[:2, 1:], [[1, 0], [1, 0]], atol=1e-6)  # a quarter turn
    assert encoded[1, 0] > encoded[0, 0]
    assert np.isnan(encoded[2]).all()


def test_an_ambiguous_date_follows_training_and_never_its_neighbours():
    day_first, iso = fit(["13/01/2024", "01/03/2024"]), fit(["2024-01-13", "2024-03-01"])
    assert numbers(day_first, ["01/02/2024"]) == numbers(day_first, ["2024-02-01"])
    for schema, cells in ((day_first, ["01/02/2024", "01/13/2024"]), (iso, ["01/02/2024"])):
        with pytest.raises(InputError, match=r"'01/02/2024' in row 0.*--date-order.*to_datetime"):
            numbers(schema, cells)


def test_an_ambiguous_number_follows_training_and_never_its_neighbours():
    schema = fit(["0,5", "1,5", "2,5"])
    np.testing.assert_allclose(numbers(schema, ["1,234", "1.234"]), [-0.266, 1232.5])
    np.testing.assert_allclose(numbers(schema, [1.234, "?"]), [-0.266, np.nan])
    with pytest.raises(InputError, match="--decimal"):
        numbers(schema, ["1,234", "1,234.5"])


@pytest.fixture
def frame():
    return pd.DataFrame(
        {
            "Loan ID": [f"L{number}" for number in SHUFFLED],
            "Amount": NOISE,
            "Area": repeat("north", "south", None),
            "Opened": pd.date_range("2024-01-01", periods=ROWS, freq="31h"),
        }
    )


def test_columns_are_found_by_name(frame):
    schema = TableSchema.infer(frame)
    other = frame[["Opened", "Area", "Amount"]].rename(columns=str.upper).assign(extra=1)
    np.testing.assert_array_equal(schema.encode(other).numbers, schema.encode(frame).numbers)
    assert schema.identifiers == ("Loan ID",)
    with pytest.raises(InputError, match="lacks the column 'Area'"):
        schema.encode(frame.drop(columns="Area"))


def test_unnamed_columns_go_by_position(frame):
    schema, unnamed = TableSchema.infer(frame), pd.DataFrame(frame.to_numpy())
    np.testing.assert_array_equal(schema.encode(unnamed).numbers, schema.encode(frame).numbers)
    with pytest.raises(InputError, match="X has 3 features"):
        schema.encode(unnamed.iloc[:, :3])


def test_no_rows_and_empty_columns_are_encoded(frame):
    schema = TableSchema.infer(frame)
    assert schema.encode(frame[:0]).numbers.shape == (0, 8)
    for gap in (None, np.nan, pd.NaT, ""):
        assert np.isnan(schema.encode(frame.assign(Amount=gap, Opened=gap)).numbers).all()


def test_a_schema_survives_json(frame):
    schema = TableSchema.infer(frame)
    assert Codec().decode(json.loads(json.dumps(Codec().encode(schema)))) == schema


def test_stated_kinds_overrule():
    frame = pd.DataFrame(
        {"zip": repeat(10, 20), "n": range(ROWS), "day": repeat(20240131, 20240229)}
    )
    schema = TableSchema.infer(frame, {"ZIP": "category", "n": "number", "day": "date"})
    assert [kind for _, kind, _ in schema.describe()] == ["category", "number", "date"]


@pytest.mark.parametrize(
    ("column_types", "message"),
    [
        ({"Amuont": "id"}, "Did you mean 'Amount'"),
        ({"Amount": "float"}, "no kind of column"),
        ({"Area": "number"}, "'north' in row 0"),
        (["Area"], "must map columns to kinds"),
        ({"Amount": "ignore", "Area": "id", "Opened": "ignore"}, "No column is left"),
    ],
)
def test_bad_column_types_are_refused(frame, column_types, message):
    with pytest.raises(InputError, match=message):
        TableSchema.infer(frame, column_types)


def test_shares_are_not_taken_for_the_percentages_of_training():
    schema = TableSchema.infer(pd.DataFrame({"rate": ["5%", "10%", "15%"]}))
    for rates in (["0.5%", "0%"], [0.5, 0, 12], [0, None]):
        assert schema.encode(pd.DataFrame({"rate": rates})).numbers[0, 0] < -1.8
    with pytest.raises(InputError, match="no per cent signs, unlike"):
        schema.encode(pd.DataFrame({"rate": [0.05, 0.15, None]}))
