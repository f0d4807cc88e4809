"""Any table, written in any supported spelling, reads back the same."""

import csv
import gzip
import io
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dubito.data.table import TableSchema
from dubito.errors import InputError
from dubito.io.tables import ReadOptions, read_table

pytestmark = pytest.mark.filterwarnings("ignore:.* is not UTF-8")

ROWS = 24
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=50)


def make_table(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "ref": [f"{number:05}" for number in rng.permutation(900)[:ROWS]],
            "amount": (rng.normal(size=ROWS) * 10.0 ** rng.integers(0, 7, ROWS)).round(2),
            "rate": rng.uniform(1, 9, ROWS).round(3),
            "count": rng.integers(0, 5000, ROWS),
            "town": rng.choice(["Zürich", 'The "Old" Port', "Paris, TX", "a;b|c"], ROWS),
            "zip": rng.choice(["00123", "04500", "90210"], ROWS),
            "owner": rng.permutation(ROWS) % 2 == 0,
            "opened": pd.Timestamp("2020") + pd.to_timedelta(rng.integers(0, 2000, ROWS), "D"),
        }
    )
    for name in ("amount", "town", "opened"):
        table[name] = table[name].mask(rng.random(ROWS) < 0.15)
    return table[rng.permutation(table.columns)]


@dataclass(frozen=True)
class Spelling:
    separator: str
    marks: tuple[str, str]  # decimal and thousands
    money: str
    date: str
    truths: tuple[str, str]
    gap: str
    case: object
    padding: str
    title: str
    line_end: str
    quoting: int
    encoding: str
    is_packed: bool

    def cell(self, name, value):
        if pd.isna(value):
            return self.gap
        if isinstance(value, bool):
            return self.truths[value]
        if isinstance(value, pd.Timestamp):
            return value.strftime(self.date)
        if isinstance(value, str):
            return self.case(value)
        number = f"{value:,}".translate({ord("."): self.marks[0], ord(","): self.marks[1]})
        return self.money.format(number) if name == "amount" else number

    def write(self, table):
        text = io.StringIO(newline="")
        text.write(self.title.replace("\n", self.line_end))
        writer = csv.writer(
            text, delimiter=self.separator, lineterminator=self.line_end, quoting=self.quoting
        )
        writer.writerow(self.padding + self.case(name) for name in table)
        for row in table.to_dict("records"):
            writer.writerow(self.cell(*item) + self.padding for item in row.items())
        content = text.getvalue().encode(self.encoding)
        return gzip.compress(content) if self.is_packed else content


def one_of(*choices):
    return st.sampled_from(choices)


spellings = st.builds(
    Spelling,
    separator=one_of(",", ";", "\t", "|"),
    marks=one_of((".", ""), (".", ","), (".", "'"), (",", ""), (",", "."), (",", "\xa0")),
    money=one_of("{}", "${}", "{} €"),
    date=one_of("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%b %d, %Y", "%Y-%m-%dT%H:%M:%SZ"),
    truths=one_of(("False", "True"), ("no", "yes"), ("N", "Y")),
    gap=one_of("", "?", "NA", "N/A", "null"),
    case=one_of(str, str.upper, str.lower),
    padding=one_of("", " "),
    title=one_of("", "Loans, all branches\n\n"),
    line_end=one_of("\n", "\r\n", "\r"),
    quoting=one_of(csv.QUOTE_MINIMAL, csv.QUOTE_ALL),
    encoding=one_of("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"),
    is_packed=st.booleans(),
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("spellings") / "table"


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual.numbers, expected.numbers)
    np.testing.assert_array_equal(actual.codes, expected.codes)


@pytest.mark.slow
@seeded
@given(st.integers(0, 1000), spellings)
def test_a_spelled_file_trains_as_the_clean_table(path, seed, spelling):
    table = make_table(seed)
    path.write_bytes(spelling.write(table))
    frame = read_table(path)
    schema, clean = TableSchema.infer(frame), TableSchema.infer(table)
    assert_same(schema.encode(frame), clean.encode(table))
    assert_same(schema.encode(table), clean.encode(table))
    assert frame[schema.identifiers[0]].str.strip().tolist() == table["ref"].tolist()


@pytest.mark.slow
@seeded
@given(st.integers(0, 1000), spellings)
def test_a_spelled_file_predicts_as_the_clean_table(path, seed, spelling):
    table = make_table(seed)
    schema = TableSchema.infer(table)
    path.write_bytes(spelling.write(table.iloc[:, ::-1]))
    # Between commas a decimal comma is against custom, and has to be stated.
    options = ReadOptions(decimal="," if spelling.separator == spelling.marks[0] else None)
    assert_same(schema.encode(read_table(path, options, schema=schema)), schema.encode(table))


@pytest.mark.slow
@seeded
@given(st.integers(0, 1000), spellings, st.integers(0, ROWS - 1))
def test_a_file_of_one_row_reads_as_that_row_of_the_training_file(path, seed, spelling, row):
    table = make_table(seed)
    path.write_bytes(spelling.write(table))
    frame = read_table(path)
    schema = TableSchema.infer(frame)
    path.write_bytes(spelling.write(table.iloc[[row]]))
    assert_same(schema.encode(read_table(path, schema=schema)), schema.encode(frame).take([row]))


@pytest.mark.parametrize(
    "write",
    [
        lambda table, file: table.to_parquet(file),
        lambda table, file: table.to_excel(file, index=False, startrow=2, startcol=1),
        lambda table, file: table.to_json(file, orient="records", lines=True, date_format="iso"),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_other_formats_train_as_the_clean_table(path, write, seed):
    table = make_table(seed).iloc[::-1]
    with path.open("wb") as file:
        write(table, file)
    frame = read_table(path)
    assert_same(TableSchema.infer(frame).encode(frame), TableSchema.infer(table).encode(table))


def test_a_file_and_its_pandas_frame_are_interchangeable(path):
    table = make_table(0).assign(
        pain=["None", "Mild", "Bad"] * 8,
        region=["NA", "EU"] * 12,
        rooms=[1, 2, None] * 8,
        size=["0.50", "1.250"] * 12,
        member=["true", "false", None] * 8,
    )
    table.drop(columns="ref").to_csv(path, index=False)
    frames = read_table(path), pd.read_csv(path)
    for frame in frames:
        schema = TableSchema.infer(frame, {"rooms": "category", "size": "category"})
        assert_same(schema.encode(frames[0]), schema.encode(frames[1]))
        assert schema.encode(frames[0]).codes[:, -5:].min() > 0


def test_dates_that_never_show_their_order_need_the_option(path):
    path.write_text("day,n\n01/02/2024,5\n03/04/2024,6\n")
    with pytest.raises(InputError, match="--date-order"):
        TableSchema.infer(read_table(path))
    frame = read_table(path, ReadOptions(date_order="mdy"))
    clean = pd.DataFrame({"day": ["2024-01-02", "2024-03-04"], "n": [5, 6]})
    assert_same(TableSchema.infer(frame).encode(frame), TableSchema.infer(clean).encode(clean))
