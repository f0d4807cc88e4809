"""A few rows are encoded cell by cell, and must come out as they do in a long table."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dubito.data.frames import from_arrow
from dubito.data.table import TableSchema
from dubito.errors import InputError

TRAINING = pd.DataFrame(
    {"size": np.linspace(-3, 9, 60), "kind": ["red", "Blue", "1", "2.5", "True", None] * 10}
)
SCHEMA = TableSchema.infer(TRAINING)
FRAMES = {
    "plain": pd.DataFrame({"kind": [" red", "BLUE", "?", "new"], "size": [1, np.nan, np.inf, 0]}),
    "objects": pd.DataFrame({"size": [True, None, 2**70, 1.234], "kind": [2.5, None, 1, np.nan]}),
    "text": pd.DataFrame({"size": ["$1,200", "", "3", Decimal("1.5")], "kind": "red"}),
    "narrow": pd.DataFrame({"size": np.float32([0.1, 7]), "kind": np.float32([1, 2.5])}),
    "truths": pd.DataFrame({"size": [True, False], "kind": [True, False]}),
    "nullable": TRAINING[:7].astype({"kind": "category", "size": "Float64"}).shift(),
    "arrow": from_arrow(pa.table({"size": [3, 4], "kind": ["1.0", "blue"]})),
    "durations": pd.DataFrame({"size": pd.to_timedelta([3, None], "s"), "kind": "red"}),
}


@pytest.mark.parametrize("name", FRAMES)
def test_each_row_alone_is_encoded_as_among_many(name):
    frame = FRAMES[name]
    many = SCHEMA.encode(pd.concat([frame] * 50))
    for row in range(len(frame)):
        alone = SCHEMA.encode(frame[row : row + 1])
        np.testing.assert_array_equal(alone.numbers, many.numbers[[row]], strict=True)
        np.testing.assert_array_equal(alone.codes, many.codes[[row]], strict=True)


def test_a_faulty_cell_is_still_named():
    with pytest.raises(InputError, match="'size' has 'tall'"):
        SCHEMA.encode(pd.DataFrame({"size": ["tall"], "kind": ["red"]}))
