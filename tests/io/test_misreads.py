"""Files that are easy to misread without a word, each with its right reading."""

import io
import json
import warnings
from datetime import timedelta

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest

from dubito import DubitoWarning, InputError
from dubito.data.table import TableSchema
from dubito.data.targets import Quantity
from dubito.data.training import TrainingSet
from dubito.io import formats
from dubito.io.tables import ReadOptions, read_table, stream_table


@pytest.fixture
def read(tmp_path):
    def read(content, schema=None, **options):
        path = tmp_path / "table"
        if isinstance(content, openpyxl.Workbook):
            content.save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, ReadOptions(**options), schema=schema)

    return read


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


@pytest.mark.parametrize("width", [1, 2, 3, 6])
@pytest.mark.parametrize("column", [0, -1])
@pytest.mark.parametrize("rows_between", [0, 1, 40])
def test_two_lone_quotes_do_not_swallow_the_rows_between(read, width, column, rows_between):
    rows = [[f"{row}.5"] * width for row in range(60)]
    rows[3][column] = rows[4 + rows_between][column] = '"'
    text = "\n".join(map(",".join, [[f"c{i}" for i in range(width)], *rows]))
    with pytest.raises(InputError, match=r"Line 5 .* quotation mark"):
        read(text)


def test_quotes_that_might_be_prose_are_read_with_a_warning(read):
    with pytest.warns(DubitoWarning, match="Line 2 .* read as one cell"):
        assert len(read('n,size\n1,"6 inch\n2,large\n3,5"\n4,small\n')) == 2


@pytest.mark.filterwarnings("error")
def test_an_address_of_several_lines_is_one_cell(read):
    address = "12 Main St\nParis, TX\nUSA"
    assert read(f'n,address,k\n1,"{address}",2\n')["address"].tolist() == [address]


@pytest.mark.parametrize(
    "names",
    [
        ["Place", *range(2010, 2018)],
        ["Place", 2020, 2010],
        ["Place", 1990, 2000, 2005, 2019],
        ["Place", "2020-01", "2020-02"],
        ["Place", "1990-Q1", "1990-Q2"],
        ["Place", *range(400, 420, 2)],
    ],
)
def test_a_header_of_years_periods_or_wavelengths(read, names):
    values = np.random.default_rng(0).normal(size=(60, len(names) - 1)).round(2)
    table = pd.DataFrame(values, [f"Town {row}" for row in range(60)], names[1:])
    frame = read(table.rename_axis("Place").to_csv())
    assert (list(frame), len(frame)) == ([*map(str, names)], 60)


def test_a_first_row_of_data_may_hold_years(read):
    assert len(read("Ann,1990,2012\nBob,1975,2003\nCy,1981,1999\n")) == 3


def test_a_marker_in_the_first_row_does_not_make_it_a_header(read):
    assert len(read("***,1\n2.5,7\n3.5,4\n", missing=("***",))) == 3


def test_markers_of_a_file_apply_to_inputs_and_target(read):
    lines = [f"{-200 if row % 12 == 0 else row % 31},{row / 7:.2f}" for row in range(119)]
    frame = read("\n".join(["sensor,y", *lines, "5,***"]), missing=("***", "-200"))
    data = TrainingSet.prepare(frame[["sensor"]], frame["y"], target_type=Quantity)
    assert (len(data), np.isnan(data.inputs.numbers).sum()) == (119, 10)


def test_arff_is_refused_with_a_way_to_convert_it(read):
    with pytest.raises(InputError, match=r"is ARFF.*loadarff"):
        read("% Iris\n@RELATION toy\n@attribute x numeric\n@data\n1\n2\n")


def test_a_nameless_column_that_fills_late_is_not_lost_in_silence(read):
    with pytest.warns(DubitoWarning, match="Column 3 has no name"):
        read("a,b,\n" + "1,2,\n" * 300 + "1,2,3\n")


@pytest.mark.parametrize(("line", "words"), [("Total,9", "a total"), (",", "an empty row")])
def test_a_footer_that_gets_an_answer_is_named(tmp_path, line, words):
    (tmp_path / "table").write_text(f"id,n\na,4\nb,5\n{line}\n")
    with pytest.warns(DubitoWarning, match=f"ends with {words} in row 3"):
        assert sum(map(len, stream_table(tmp_path / "table"))) == 3


def test_a_stray_space_below_a_sheet_adds_no_rows(read):
    book = workbook(["a", "b"], [1, 2], [None, None], [3, 4])
    book.active["B5000"] = " "
    assert len(read(book)) == 3
    book.active["XFD1048576"] = " "
    file = io.BytesIO()
    book.save(file)
    with pytest.raises(InputError, match="reaches to cell XFD1048576"):
        read(file.getvalue())


@pytest.mark.parametrize("upper", [["id", "Money", None, "ok"], ["id", None, None, "ok"]])
def test_merged_cells_give_the_header_its_names_and_each_row_its_value(read, upper):
    book = workbook(upper, [None, "sum", "rate"], ["a", 1, 2, True], [None, 3, 4, False])
    for cells in ("A1:A2", "B1:C1", "D1:D2", "A3:A4"):
        book.active.merge_cells(cells)
    assert read(book).to_dict("list") == {
        "id": ["a", "a"],
        "sum": ["1", "3"],
        "rate": ["2", "4"],
        "ok": ["True", "False"],
    }


def test_formulas_without_saved_values_give_a_warning(read):
    frame = read(workbook(["x", "twice", "y"], *([n / 3, "=2*A2", n / 7] for n in range(12))))
    with pytest.warns(DubitoWarning, match=r"'twice' \(empty\)"):
        TrainingSet.prepare(frame[["x", "twice"]], frame["y"], target_type=Quantity)
    with pytest.warns(DubitoWarning, match="'twice' is empty"):
        TableSchema.infer(pd.DataFrame({"twice": [1.5, 2.5]})).read(frame)


def test_pandas_default_json_is_refused_with_the_option_that_mends_it(read):
    table = pd.DataFrame({"day": pd.date_range("2024", periods=3), "n": [4, 6, 9]})
    rows = [{"day": day.value // 10**6} for day in table["day"]]
    with pytest.raises(InputError, match='date_format="iso"'):
        TableSchema.infer(table[["day"]]).encode(read("\n".join(map(json.dumps, rows))))
    with pytest.raises(InputError, match='orient="records"'):
        read(table.to_json(date_format="iso"))


def test_durations_from_a_workbook(read):
    waits = [timedelta(hours=hours) for hours in (2, 30, 75)]
    schema = TableSchema.infer(table := pd.DataFrame({"wait": waits}))
    with warnings.catch_warnings(action="error"):
        numbers = schema.encode(read(workbook(["wait"], *zip(waits)))).numbers
    np.testing.assert_array_equal(numbers, schema.encode(table).numbers)
    with pytest.warns(DubitoWarning, match="'wait' held durations.*read as seconds"):
        schema.encode(read(workbook(["wait"], [0.25], [1.5])))


def test_durations_are_not_read_as_another_unit():
    schema = TableSchema.infer(pd.DataFrame({"wait": [f"{n} min" for n in range(20)]}))
    with pytest.raises(InputError, match=r"not a number in min\. Convert the values"):
        schema.encode(pd.DataFrame({"wait": [timedelta(minutes=5)]}))


def test_a_category_declared_in_parquet_stays_one(read):
    file = io.BytesIO()
    pl.DataFrame({"zip": ["10115", "20095"] * 5}).cast(pl.Categorical).write_parquet(file)
    assert TableSchema.infer(read(file.getvalue())).columns[0].levels == ("10115", "20095")


def test_a_wide_table_comes_in_no_more_chunks_than_a_narrow_one(tmp_path, monkeypatch):
    """Each chunk takes time for each column, so more chunks would be quadratic."""
    monkeypatch.setattr(formats, "_CHUNK_CELLS", 100)
    pd.DataFrame(np.ones((1000, 50))).add_prefix("x").to_csv(tmp_path / "wide", index=False)
    assert len(list(stream_table(tmp_path / "wide"))) == 1
