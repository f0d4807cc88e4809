import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dubito.cli.output import write_csv


def written(frame):
    output = io.BytesIO()
    write_csv([frame], output)
    return output.getvalue().decode()


def read_back(frame, delimiter=","):
    return list(csv.reader(io.StringIO(written(frame), newline=""), delimiter=delimiter))


def test_each_kind_of_column_reads_back():
    frame = pd.DataFrame(
        {
            "number": [-0.1 - 0.2, 1e-300, np.nan],
            "count": pd.array([-3, None, 2**60], dtype="Int64"),
            "label": pd.Categorical(["a,b", 'say "hi"', None]),
            "id": pd.array(["007", "two\nlines", None], dtype="string[pyarrow]"),
            "flag": [True, False, True],
            "set": [("é", "b"), (np.int64(1),), ()],
        }
    )
    header, *rows = read_back(frame)
    numbers, counts, labels, ids, flags, sets = zip(*rows, strict=True)
    assert header == list(frame)
    assert (float(numbers[0]), float(numbers[1]), numbers[2]) == (-0.1 - 0.2, 1e-300, "")
    assert counts == ("-3", "", str(2**60))
    assert labels == ("a,b", 'say "hi"', "")
    assert ids == ("007", "two\nlines", "")
    assert flags == ("True", "False", "True")
    assert [json.loads(cell) for cell in sets] == [["é", "b"], [1], []]


@pytest.mark.parametrize("dtype", [object, "string", "category"])
@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", '=T("a,b")'])
def test_a_formula_becomes_text_in_cells_and_headers(text, dtype):
    assert read_back(pd.DataFrame({text: pd.Series([text], dtype=dtype)}))[0][0][0] == "'"
    assert read_back(pd.DataFrame({"id": pd.Series([text], dtype=dtype)}))[1][0][0] == "'"


def test_no_formula_appears_when_a_spreadsheet_splits_at_semicolons():
    _, row = read_back(pd.DataFrame({"p": [0.5], "id": ["a;=1+1;b"]}), delimiter=";")
    assert not any(cell.startswith("=") for cell in row)


@pytest.mark.parametrize("text", ["-1", "+1", "-0.5", "-1e-3", "<=50K", "a-b"])
def test_negative_numbers_and_ordinary_text_stay_as_they_are(text):
    assert read_back(pd.DataFrame({"label": [text]}))[1] == [text]


def test_no_rows_give_only_the_header():
    assert written(pd.DataFrame({"a": [], "b": []})) == "a,b\n"


@pytest.mark.slow
@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text('ab1é,;"\n\r\t =+-@'), min_size=1, max_size=4))
def test_any_text_reads_back_but_for_added_apostrophes(texts):
    _, *rows = read_back(pd.DataFrame({"p": 0.5, "id": texts}))
    assert [row[1].replace("'", "") for row in rows] == texts
