import numpy as np
import onnxruntime
import pandas as pd
import pytest
from onnx import TensorProto

from dubito.data.column import Scaling, TextFormat
from dubito.data.dates import DateColumn
from dubito.tracing import Graph, declared


def read(cells, order=None, **written):
    graph = Graph()
    column = DateColumn("born", "", Scaling(0, 1), TextFormat(order, **written), ())
    seconds = column.trace(declared(graph, "born", object))
    graph.output("seconds", seconds.name, ["row"], TensorProto.DOUBLE)
    session = onnxruntime.InferenceSession(graph.serialise())
    return session.run(None, {"born": np.array(cells, object)})[0]


def test_iso_dates_against_pandas():
    moments = np.random.default_rng(0).integers(-9e9, 9e9, 500).astype("M8[s]").astype(str)
    cells = [*moments, "2000-02-29", " 2024/3/5 ", "2024-03-05 7:08", "2024-03-05T07:08:09.25Z"]
    cells += ["2024-03-05T07:08:09+05:30", "2024-03-05 23:59:59-08", "1969-12-31T23:59:59"]
    expected = [pd.Timestamp(str(cell)).timestamp() for cell in cells]
    assert read(cells).tolist() == expected


@pytest.mark.parametrize(("order", "meant"), [("dmy", "2024-02-01"), ("mdy", "2024-01-02")])
def test_the_year_may_come_last_in_the_order_of_the_training_rows(order, meant):
    assert set(read(["01/02/2024", "1-2-2024", meant], order)) == {pd.Timestamp(meant).timestamp()}


def test_a_local_column_goes_by_the_clock_whatever_the_zone():
    cells = [f"2024-03-05T07:08{zone}" for zone in ("", "Z", "+09:00", "-08")]
    assert set(read(cells, is_local=True)) == {pd.Timestamp("2024-03-05 07:08").timestamp()}


def test_a_closing_dot_and_the_ends_of_the_calendar():
    days = np.array(["2023-03-01", "2023-03-01", "0001-01-01", "9999-12-31"], "M8[s]")
    found = read(["2023.03.01.", "1.3.2023.", "0001-01-01", "9999-12-31"], "dmy")
    assert found.tolist() == days.astype(float).tolist()


@pytest.mark.parametrize(
    ("unit", "cell"), [("serial days", "45217.5"), ("ms since 1970", "1697630400000")]
)
def test_counts_are_read_beside_dates(unit, cell):
    found = read([cell, "2023-10-18 12:00"], unit=unit)
    assert set(found) == {pd.Timestamp("2023-10-18 12:00").timestamp()}


def test_any_word_is_a_gap_if_a_lone_one_was_but_an_unread_date_is_not():
    assert np.isnan(read(["ask Ann"], has_lone_gaps=True)).all()
    with pytest.raises(Exception, match="not a date"):
        read(["Mar 5, 2024"], has_lone_gaps=True)


def test_gaps_lone_times_and_no_rows():
    assert np.isnan(read(["", "NaT", None, " ? ", "n/a", float("nan")])).all()
    assert read(["01:30"]).tolist() == [5400]
    assert read([]).shape == (0,)


@pytest.mark.parametrize(
    "cell", ["soon", "2023-02-29", "2024-13-01", "01/02/2024", "2024-1-1 25:00"]
)
def test_anything_else_is_an_error_that_names_the_column(cell):
    with pytest.raises(Exception, match="Column 'born' has a cell that is not a date"):
        read(["2024-01-01", cell])
