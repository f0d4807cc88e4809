import numpy as np
import onnxruntime
import pandas as pd
import pytest
from onnx import TensorProto

from dubito.data.columns import DateColumn, Scaling
from dubito.data.parsing import TextFormat
from dubito.export.dates import read_seconds
from dubito.tracing.graph import Graph


def read(cells, order=None):
    graph, column = Graph(), DateColumn("born", "", Scaling(0, 1), TextFormat(order), ())
    seconds = read_seconds(graph, graph.input("born", TensorProto.STRING), column)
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
