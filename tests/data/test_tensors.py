import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from dubito import InputError
from dubito.data.loaders import unstreamed
from dubito.data.tensors import TensorSchema

X, Y = torch.arange(60.0).view(10, 2, 3), torch.arange(10)


class Stream(IterableDataset):
    def __iter__(self):
        return ({"pixel_values": x, "label": int(y)} for x, y in zip(X, Y, strict=True))


@pytest.mark.parametrize(
    "source",
    [
        TensorDataset(X.bfloat16(), Y),
        DataLoader(TensorDataset(X, Y), batch_size=4),
        DataLoader(TensorDataset(X, Y), batch_size=None),
        Stream(),
        DataLoader(Stream(), batch_size=3),
    ],
)
@pytest.mark.parametrize("room", [100, 10_000])
def test_a_stream_gives_its_rows_in_memory_or_on_disk(source, room, monkeypatch):
    monkeypatch.setattr("dubito.arrays.MOST_IN_MEMORY", room)
    x, y = unstreamed(source)
    x = x["pixel_values"] if isinstance(x, dict) else x
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(y, Y)
    assert isinstance(x, np.memmap) == (room == 100)


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize(
    ("item", "keys"),
    [
        (lambda x, y: (x, 2 * x, y), (0, 1)),
        (lambda x, y: ((x, 2 * x), y), (0, 1)),
        (lambda x, y: ({"a": x, "b": 2 * x}, y), ("a", "b")),
        (lambda x, y: {"a": x, "labels": y, "b": 2 * x}, ("a", "b")),
    ],
)
def test_a_stream_may_have_several_inputs(item, keys, batch_size):
    inputs, y = unstreamed(DataLoader([*map(item, X, Y)], batch_size))
    np.testing.assert_array_equal([inputs[key] for key in keys], [X, 2 * X])
    np.testing.assert_array_equal(y, Y)


def test_rows_of_a_stream_keep_their_own_lengths():
    rows = [X[0], X[1, :1], X[2]]
    found, _ = unstreamed(DataLoader([(row, 0) for row in rows]))
    assert [row.tolist() for row in found] == [row.tolist() for row in rows]


@pytest.mark.parametrize(
    ("items", "complaint"), [([(X[0], X[0])], "label for each pixel"), ([], "no rows")]
)
def test_a_stream_without_one_target_for_each_row_is_refused(items, complaint):
    with pytest.raises(InputError, match=complaint):
        unstreamed(DataLoader(items))


@pytest.mark.parametrize(
    ("dtype", "rows", "complaint"),
    [
        ("float32", X[0], r"a single one is X\[None\]"),
        ("float32", X.double() * 1e300, "Row 1 of X holds 1e.300.*finite"),
        ("int64", X / 2, "holds 0.5.*type int64"),
        ("float32", [["a"]], "rows of numbers"),
    ],
)
def test_rows_that_the_network_cannot_take_are_refused(dtype, rows, complaint):
    with pytest.raises(InputError, match=complaint):
        TensorSchema((2, 3), dtype).read(rows)
