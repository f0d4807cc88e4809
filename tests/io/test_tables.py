import gzip
import io
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest

from dubito.data.frames import find_column
from dubito.data.table import TableSchema
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.errors import DubitoWarning, InputError
from dubito.io import formats, streams
from dubito.io.tables import ReadOptions, read_table, stream_table


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "table"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def cells(frame):
    rows = frame.astype(object).to_numpy().tolist()
    return [list(frame.columns), *([None if pd.isna(c) else c for c in row] for row in rows)]


def values(schema, frame):
    """Undoes the scaling of the first column."""
    scaling = schema.columns[0].scaling
    return schema.encode(frame).numbers[:, 0].astype(float) * scaling.scale + scaling.center


@pytest.mark.parametrize(
    "text",
    [
        "a,b,c\n1,x,2\n3,y,4",
        "sep=;\na;b;c\n1;x;2\n3;y;4\n",
        "a b   c\n1 x   2\n3 y   4\n",
        "a,b,c,\n1,x,2,\n3,y,4,\n",
        "a,b,c\n1,x,2,\n3,y,4,\n\x1a",
        ",a,b,c\n,1,x,2\n,3,y,4\n",
        'a, "b", c\n1, "x", 2\n\n  \n3, "y", 4\n\n',
        "Loans, by month\n\na,b,c\n1,x,2\n3,y,4\n",
        "Loans,,\nExported,2024-01-31,\n,,\na,b,c\n1,x,2\n3,y,4\n",
        '{"a": 1, "b": "x", "c": 2}\n\n{"c": 4, "b": "y", "a": 3}\n',
        '[\n {"a": 1, "b": "x", "c": 2},\n {"a": 3, "b": "y", "c": 4}\n]',
    ],
)
def test_layouts_of_one_table(save, text):
    assert cells(read_table(save(text))) == [["a", "b", "c"], ["1", "x", "2"], ["3", "y", "4"]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n", [["a", "b"]]),
        ("a,b\n1,2\n,\n\n3,\n", [["a", "b"], ["1", "2"], [None, None], ["3", None]]),
        ("a\n1\n\n2\n\n", [["a"], ["1"], [None], ["2"]]),
        ("a\n1,5\n2,5\n", [["a"], ["1,5"], ["2,5"]]),
        ("city\nNew York\nSan Jose\n", [["city"], ["New York"], ["San Jose"]]),
        ('id,b\n007,"x,\ny"\nNA,5" nail\n', [["id", "b"], ["007", "x,\ny"], ["NA", '5" nail']]),
        (",a\n0,5\n1,6\n", [["Unnamed: 0", "a"], ["0", "5"], ["1", "6"]]),
        ("n,2023,2024\n7,5,6\n", [["n", "2023", "2024"], ["7", "5", "6"]]),
        ("5,x\n6,x\n", [["1", "2"], ["5", "x"], ["6", "x"]]),
        ("5,,\n6,7,8\n", [["1", "2", "3"], ["5", None, None], ["6", "7", "8"]]),
        ("5,x,\n6,x,8\n", [["1", "2", "3"], ["5", "x", None], ["6", "x", "8"]]),
        ("0,1,2,3,4\n5,5,5,5,5\n", [["0", "1", "2", "3", "4"], ["5"] * 5]),
    ],
)
def test_every_row_and_cell_is_kept_as_written(save, text, expected):
    assert cells(read_table(save(text))) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8\n", "Line 4 .* has 2 cells, but the table has 3"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "Line 4 .* has 3 cells"),
        ("a,b,c\n1,2,3,4\n5,6,7,8\n", "Line 2 .* has 4 cells"),
        ('a,b\n1,"x\n2,y\n3,z\n', "Line 2 .* quotation mark"),
        ("a,a\n1,2\n", "Two columns are named 'a'"),
        ("2024,kind\n5,x\n6,x\n", "--header or --no-header"),
        ('{"a": 1}\n{"a": \n', "Line 2 .* not valid JSON"),
        (("a\n" + "é\n" * 6000).encode() + b"\xff\n", "line 6,002.*--encoding"),
        (gzip.compress(b"a,b\n1,2\n" * 99, mtime=0)[:-9], "cut short"),
        (b"PAR1\x15\x00 and no more", "Parquet"),
        (b"PK\x03\x04 and no more", "not a workbook"),
        (b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR", "not a table"),
    ],
)
def test_faulty_files_are_refused(save, content, message):
    with pytest.raises(InputError, match=message):
        read_table(save(content))


def test_a_bad_path_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv cannot be read.*Check the path"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(InputError, match=r"folder|cannot be read"):
        read_table(tmp_path)


def test_limits(save, monkeypatch):
    monkeypatch.setattr(streams, "MAX_UNPACKED_BYTES", 2**20)
    with pytest.raises(InputError, match="unpacks to more than 1 MB"):
        read_table(save(gzip.compress(b"1,2\n" * 2**19)))
    monkeypatch.setattr(streams, "MAX_LINE_BYTES", 2**20)
    with pytest.raises(InputError, match="longer than the limit"):
        read_table(save(b"x" * 2**21))


@pytest.mark.parametrize("name", ["separator", "encoding", "decimal", "date_order"])
def test_bad_options_are_refused(name):
    with pytest.raises(InputError, match="--" + name.replace("_", "-")):
        ReadOptions(**{name: "nonsense"})


def test_options_overrule(save):
    path = save("5:ą\n6:ż\n".encode("cp1250"))
    options = ReadOptions(separator=":", encoding="cp1250", header=True)
    assert cells(read_table(path, options)) == [["5", "ą"], ["6", "ż"]]


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(b"a;b\n1;2\n"))))
    assert cells(read_table("-")) == [["a", "b"], ["1", "2"]]


def test_sheets(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "book.xlsx"
    book.active.append(["Read me first"])
    for name in ("North", "South"):
        sheet = book.create_sheet(name)
        sheet.append(["area", "n"])
        sheet.append([name, 7.0])
        book.save(path)
        if name == "North":
            assert cells(read_table(path))[1] == ["North", "7"]
    with pytest.raises(InputError, match=r"'North', 'South'.*--sheet"):
        read_table(path)
    for sheet in ("south", "3"):
        assert cells(read_table(path, ReadOptions(sheet=sheet)))[1] == ["South", "7"]


@pytest.mark.parametrize(
    ("training", "row", "options", "expected"),
    [
        ("x,k\n1.5,a\n2.5,b", 'x,k\n"1,234",a', {}, 1234),
        ("x;k\n1,5;a\n2,5;b", "x;k\n1,234;a", {}, 1.234),
        ("x;k\n1,5;a\n2,5;b", "x;k\n1.234;a", {}, 1234),
        ("x;k\n1,5;a\n2,5;b", "x,k\n1.234,a", {}, 1.234),
        ("x;k\n1,5;a\n2,5;b", '{"x": 1.234, "k": "a"}', {"decimal": ","}, 1.234),
        ("x,k\n1.5,a\n2.5,b", "x;k;z\n1.234;a;0,5", {}, 1234),
        ("x,k\n1.5,a\n2.5,b", "x;k\n1.234;a", {"decimal": ","}, 1234),
        ("x,k\n1.5,a\n2.5,b", "x;k\n1.234;a", {}, None),
        ("x,k\n1.5,a\n2.5,b", "x\tk\n1,234\ta", {}, None),
    ],
)
def test_one_ambiguous_number(save, training, row, options, expected):
    schema = TableSchema.infer(read_table(save(training)))
    frame = read_table(save(row), ReadOptions(**options), schema=schema)
    if expected is None:
        with pytest.raises(InputError, match=r"in row 1,.*--decimal"):
            schema.encode(frame)
    else:
        np.testing.assert_allclose(values(schema, frame), expected, rtol=1e-6)


def test_chunks_cover_the_file_and_errors_name_its_row(save, monkeypatch):
    monkeypatch.setattr(formats, "_CHUNK_ROWS", 4)
    schema = TableSchema.infer(pd.DataFrame({"x": [1.5, 2.5]}))
    path = save("X ,k\n" + "".join(f"{row},a\n" for row in range(9)) + "oops,a\n")
    chunks = list(stream_table(path, schema=schema))
    assert [len(chunk) for chunk in chunks] == [4, 4, 2]
    pd.testing.assert_frame_equal(pd.concat(chunks), read_table(path, schema=schema))
    with pytest.raises(InputError, match="Column 'x' has 'oops' in row 10,"):
        schema.encode(chunks[-1])


def test_a_file_without_rows_gives_one_empty_chunk(save):
    frame = pd.DataFrame({"x": [1.5, 2.5], "k": ["a", "b"], "d": ["2024-01-01", "2024-05-05"]})
    schema = TableSchema.infer(frame)
    for content in (frame[:0].to_csv(index=False), frame[:0].to_parquet()):
        (chunk,) = stream_table(save(content), schema=schema)
        assert len(schema.encode(chunk)) == 0


def test_columns_without_a_header_keep_their_meaning(save):
    path = save("yes,10,1.5\nno,20,2.5\nyes,40,4.5\n")
    ours, theirs = (
        read_table(path).drop(columns="1"),
        pd.read_csv(path, header=None).drop(columns=0),
    )
    expected = TableSchema.infer(ours).encode(ours).numbers
    for schema in (TableSchema.infer(ours), TableSchema.infer(theirs)):
        whole = read_table(save("yes,10,1.5\nno,20,2.5\nyes,40,4.5\n"), schema=schema)
        without_target = read_table(save("10,1.5\n20,2.5\n40,4.5\n"), schema=schema)
        for frame in (whole, without_target, theirs):
            np.testing.assert_array_equal(schema.encode(frame).numbers, expected)


def test_a_named_model_needs_a_header_or_the_users_word(save):
    schema, path = TableSchema.infer(pd.DataFrame({"a": [4, 6], "b": [5, 9]})), save("7,8\n")
    with pytest.raises(InputError, match="--no-header"):
        read_table(path, schema=schema)
    assert cells(read_table(path, ReadOptions(header=False), schema=schema))[0] == ["a", "b"]


@pytest.mark.parametrize(
    ("first", "second"), [("2", "10"), ("0.0", "1.0"), ("False", "True"), ("01", "02"), ("N", "Y")]
)
def test_labels_print_as_the_file_spelled_them(save, first, second):
    labels = Labels.infer(read_table(save(f"x,y\n1,{second}\n2,{first}\n"))["y"])
    assert [str(label) for label in labels.classes] == [first, second]


def test_find_column():
    frame = pd.DataFrame(columns=["Loan_Status", "a", "A"])
    assert [find_column(frame, name).name for name in (" loan status", "A")] == ["Loan_Status", "A"]
    with pytest.raises(InputError, match="Choose from 'Loan_Status', 'a', 'A'"):
        find_column(frame, "target")


@pytest.mark.parametrize(
    ("name", "pandas_options", "counts"),
    [
        ("loan.csv", {}, [192, 422]),
        ("bank.csv", {"sep": ";"}, [4000, 521]),
        ("heart-cleveland.csv", {"na_values": "?"}, [164, 55, 36, 35, 13]),
        ("adult.data", {"header": None}, [24720, 7841]),
    ],
)
@pytest.mark.filterwarnings("ignore:Left out of the model. 'Loan_ID'")
def test_public_tables_read_as_pandas_reads_them(data_dir, name, pandas_options, counts):
    path = data_dir / "tables" / name
    ours, theirs = (
        TrainingSet.prepare(frame.iloc[:, :-1], frame.iloc[:, -1], target_type=Labels)
        for frame in (read_table(path), pd.read_csv(path, **pandas_options))
    )
    assert np.bincount(ours.targets).tolist() == counts
    np.testing.assert_array_equal(ours.inputs.numbers, theirs.inputs.numbers)
    np.testing.assert_array_equal(ours.inputs.codes, theirs.inputs.codes)


def test_the_adult_test_file_matches_its_training_file(data_dir):
    train = read_table(data_dir / "tables/adult.data")
    schema = TableSchema.infer(train.drop(columns="15"))
    test = read_table(data_dir / "tables/adult.test", schema=schema)
    assert schema.encode(test).codes.min() > 0
    assert np.bincount(Labels.infer(train["15"]).encode(test["15"])).tolist() == [12435, 3846]


def test_extra_columns_without_a_header_come_with_a_warning(tmp_path):
    schema = TableSchema.infer(pd.DataFrame({"1": [1.5, 2.5], "2": [3.5, 4.5]}))
    path = tmp_path / "wider.csv"
    path.write_text("7,1.5,3.5,9\n8,2.5,4.5,9\n")
    with pytest.warns(DubitoWarning, match="only if the extra ones come last"):
        read_table(path, schema=schema)


def test_a_sheet_named_for_a_text_file_is_not_ignored_in_silence(tmp_path):
    path = tmp_path / "plain.csv"
    path.write_text("a,b\n1,2\n")
    with pytest.warns(DubitoWarning, match="not a workbook"):
        read_table(path, ReadOptions(sheet="1"))
