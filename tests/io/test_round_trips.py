"""Any frame that is accepted gives the same answers from its own CSV, Parquet and workbook."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dubito
from dubito.cli import main
from dubito.data.table import TableSchema
from dubito.io.tables import read_table

pytestmark = pytest.mark.filterwarnings("ignore:Left out of the model")

WORDS = ["north", "Zürich", 'the "old" port', "a,b", "x;y", "two\nlines", "None", "5'", "東京"]


def days(rng, n):
    return pd.Timestamp("1995") + pd.to_timedelta(rng.integers(0, 12_000, n), "D")


COLUMNS = {
    "float": lambda rng, n: (rng.normal(size=n) * 10.0 ** rng.integers(-3, 9)).round(6),
    "thousandths": lambda rng, n: rng.uniform(1, 9, n).round(3),
    "integer": lambda rng, n: pd.array(rng.integers(-5, 3000, n), "Int64"),
    "truth": lambda rng, n: pd.array(rng.random(n) < 0.5, "boolean"),
    "word": lambda rng, n: rng.choice(WORDS, n),
    "code": lambda rng, n: rng.choice(["007", "010", "900"], n),
    "declared": lambda rng, n: pd.Categorical(rng.choice(["10115", "20095"], n)),
    "declared number": lambda rng, n: pd.Categorical(rng.integers(3, size=n)),
    "date": days,
    "time": lambda rng, n: days(rng, n) + pd.to_timedelta(rng.integers(86_400, size=n), "s"),
    "quarter": lambda rng, n: days(rng, n).to_period("Q"),
    "month": lambda rng, n: days(rng, n).to_period("M"),
    "week": lambda rng, n: days(rng, n).to_period("W"),
    "duration": lambda rng, n: pd.to_timedelta(rng.integers(-(10**5), 10**6, n), "s"),
    "mass": lambda rng, n: [f"{kg:.2f} kg" for kg in rng.uniform(40, 99, n)],
    "money": lambda rng, n: [
        f"$({-x:,.2f})" if x < 0 else f"${x:,.2f}" for x in rng.normal(0, 9e3, n)
    ],
}


def make_table(kinds, seed, rows):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({kind: COLUMNS[kind](rng, rows) for kind in kinds})
    return table.mask(rng.random(table.shape) < 0.15).assign(x=rng.normal(size=rows).round(6))


def files_of(table):
    csv, parquet, book = (io.BytesIO() for _ in range(3))
    table.to_csv(csv, index=False)
    table.to_parquet(parquet)
    # pandas would write a duration as a plain number of days, which is read with a warning.
    table.astype({name: str for name in table if name == "duration"}).to_excel(book, index=False)
    return [file.getvalue() for file in (csv, parquet, book)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("round-trips") / "table"


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.lists(st.sampled_from([*COLUMNS]), max_size=5, unique=True), st.integers(0, 999), st.data()
)
def test_its_own_files_are_encoded_as_the_frame_is(path, kinds, seed, data):
    table = make_table(kinds, seed, rows=40)
    schema, part = TableSchema.infer(table), table[: data.draw(st.integers(1, 40))]
    assert all(kind not in ("id", "ignore") for _, kind, _ in schema.describe())
    expected = schema.encode(part)
    for content in files_of(part):
        path.write_bytes(content)
        found = schema.encode(read_table(path, schema=schema))
        np.testing.assert_array_equal(found.numbers, expected.numbers, strict=True)
        np.testing.assert_array_equal(found.codes, expected.codes, strict=True)


@pytest.mark.slow
def test_the_command_gives_the_frames_answers_row_for_row(path):
    table = make_table(COLUMNS, seed=0, rows=120)
    settings = {"method": "plain", "config": dubito.Config(epochs=2), "random_state": 0}
    model = dubito.Regressor(effort="quick", **settings).fit(table, 2 * table["x"])
    model_file, answers = path.with_name("model.dubito"), path.with_name("answers.csv")
    model.save(model_file)
    for content in files_of(table):
        path.write_bytes(content)
        assert main(["predict", str(model_file), str(path), "-q", "-o", str(answers)]) == 0
        found = pd.read_csv(answers, engine="pyarrow")["prediction"]  # reads floats exactly
        np.testing.assert_array_equal(found, model.predict(table))
