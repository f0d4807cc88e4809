import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from dubito.data.frames import MAX_COLUMNS, as_frame, as_series
from dubito.data.table import TableSchema
from dubito.errors import InputError

RECORDS = {
    "count": [3, None, 5, 9, 2, 2, 7, 1],
    "colour": ["red", "blue", None, "red", "blue", "red", "red", "blue"],
    "flag": [True, False, None, True, True, False, True, False],
    "day": [None, *pd.date_range("2024-01-20", periods=7, freq="5D").to_pydatetime()],
}


@pytest.mark.parametrize(
    "make",
    [
        lambda: pd.DataFrame(RECORDS).convert_dtypes(),
        lambda: pd.DataFrame(RECORDS).convert_dtypes(dtype_backend="pyarrow"),
        lambda: pd.DataFrame(RECORDS).astype({"colour": "category", "day": "category"}),
        lambda: pd.DataFrame(RECORDS, dtype=object),
        lambda: pd.DataFrame(RECORDS).astype({"count": pd.SparseDtype(float)}),
        lambda: pd.DataFrame(RECORDS).assign(day=lambda f: f.day.dt.tz_localize("UTC")),
        lambda: pl.DataFrame(RECORDS),
        lambda: pl.DataFrame(RECORDS).cast({"colour": pl.Categorical, "day": pl.Date}),
        lambda: pl.DataFrame(RECORDS).cast({"count": pl.Decimal(10, 2)}),
        lambda: pa.table(RECORDS),
        lambda: pa.table(RECORDS).to_pylist(),
    ],
)
def test_every_container_gives_the_same_arrays(make):
    plain, other = pd.DataFrame(RECORDS), as_frame(make())
    expected = TableSchema.infer(plain).encode(plain)
    for schema in (TableSchema.infer(plain), TableSchema.infer(other)):
        np.testing.assert_array_equal(schema.encode(other).numbers, expected.numbers)
        np.testing.assert_array_equal(schema.encode(other).codes, expected.codes)


def test_a_list_of_rows_keeps_its_numbers():
    assert as_frame([[1.5, "a"], [2, "b"]])[0].tolist() == [1.5, 2.0]


@pytest.mark.parametrize("y", [[1, 2], np.array([[1], [2]]), pl.Series([1, 2]), pa.array([1, 2])])
def test_targets_come_in_any_container(y):
    assert as_series(y).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.zeros(5), "Reshape your data"),
        ([[1, 2], [3]], "differ in length"),
        (sparse.eye(10_000), "sparse with 100,000,000 cells"),
        ("loan.csv", "not a str"),
        (np.zeros((1, MAX_COLUMNS + 1)), "limit is 100,000"),
    ],
)
def test_what_is_no_table_is_refused(X, message):
    with pytest.raises(InputError, match=message):
        as_frame(X)
