from datetime import date

import numpy as np
import pandas as pd
import pytest

from dubito.runtime.frame import as_dataframe

LABELS = [
    np.array([3, 1]),
    np.array([0.5, 1.5], np.float32),
    np.array([True, False]),
    np.array(["a", "bc"]),
    np.array(["a", "bc"], object),
    np.array([1, 2], object),
    np.array([date(2024, 1, 1), date(2024, 1, 2)]),
    np.array([pd.Timestamp(2024, 1, 1, tz="UTC")] * 2),
    np.array(["2024-01-01", "2024-01-02"], "M8[D]"),
    np.array([pd.Period("2024-01"), pd.Period("2024-02")]),
]


@pytest.mark.parametrize("rows", [0, 2])
@pytest.mark.parametrize("labels", LABELS, ids=range(len(LABELS)))
def test_the_frame_is_the_one_that_pandas_would_make(labels, rows):
    columns = {
        "prediction": labels[:rows],
        "confidence": np.array([0.5, 1.0])[:rows],
        "prediction_set": np.fromiter([(), ("a", "b")], object)[:rows],
        "novelty": np.array([0.0, 0.25])[:rows],
    }
    index = pd.Index(["x", "y"][:rows])
    pd.testing.assert_frame_equal(as_dataframe(columns, index), pd.DataFrame(columns, index))


def test_changing_one_frame_leaves_the_next_alone():
    columns, index = {"a": np.zeros(1), "b": np.array(["x"], object)}, pd.RangeIndex(1)
    first = as_dataframe(columns, index)
    first.columns.name = "answer"
    first["c"], first.loc[0, "a"] = 1, 2.0
    assert first.to_dict("list") == {"a": [2.0], "b": ["x"], "c": [1]}
    pd.testing.assert_frame_equal(
        as_dataframe(columns, index), pd.DataFrame({"a": 0.0, "b": ["x"]})
    )
