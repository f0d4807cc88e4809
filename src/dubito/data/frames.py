"""Whatever holds the caller's rows, as a pandas frame or series."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dubito.arrays import Array
from dubito.errors import InputError

MAX_COLUMNS = 100_000
MAX_SPARSE_CELLS = 50_000_000
"""Rows times columns. A sparse matrix is made dense, which at this size takes 400 MB."""


def as_frame(X: Any) -> pd.DataFrame:
    """A pandas, Polars or Arrow table, a 2-D array, or a list of rows or of records."""
    frame = _convert(X)
    check_width(frame.shape[1])
    return frame


def lone_row(X: Any) -> pd.DataFrame | None:
    """A mapping of cells, or a series, as a table of one row. None for anything else."""
    if isinstance(X, pd.Series):
        index = None if X.name is None else [X.name]
        return pd.DataFrame([X.tolist()], index=index, columns=X.index)
    if _is_mapping(X) and all(map(pd.api.types.is_scalar, X.values())):
        return pd.DataFrame([list(X.values())], columns=list(X))
    return None


def check_width(columns: int) -> None:
    """Refuses a table that is far wider than any real one."""
    if columns > MAX_COLUMNS:
        raise InputError(
            f"The table has {columns:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Check that each row is one example."
        )


def as_series(values: Any, what: str = "y") -> pd.Series:
    """One value per row, from a series, a list, an array or a table of one column."""
    if values is None:
        raise InputError(f"This call requires {what} to be passed, but the target {what} is None.")
    if isinstance(values, pd.Series):
        return values
    if isinstance(values, pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(values)
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        return values.iloc[:, 0]
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return pd.Series(_pandas_array(values))
    if _is_from("polars.", values) and hasattr(values, "to_frame"):
        return as_frame(values.to_frame()).iloc[:, 0].rename(values.name or None)
    array = _as_array(values, what)
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise InputError(
            f"{what} should be a 1d array with one value per row, but its shape is {array.shape}."
        )
    series = pd.Series(array.ravel())
    return series if isinstance(values, np.ndarray) else series.infer_objects()


def from_arrow(table: pa.Table) -> pd.DataFrame:
    """Keeps Arrow's types, so that a gap does not turn whole numbers into floats."""
    columns = dict(enumerate(map(_pandas_array, table.columns)))
    frame = pd.DataFrame(columns, index=pd.RangeIndex(table.num_rows), copy=False)
    frame.columns = pd.Index(table.schema.names)
    return frame


def _pandas_array(column: pa.Array | pa.ChunkedArray) -> Any:
    if pa.types.is_dictionary(column.type):  # a declared category
        plain = pd.Series(_pandas_array(column.cast(column.type.value_type)))
        return pd.Categorical(plain.to_numpy(object, na_value=np.nan))
    if isinstance(column.type, pa.ExtensionType) and column.type.extension_name[:7] == "pandas.":
        return column.to_pandas().array  # periods and intervals
    if pa.types.is_string_view(column.type):  # which pandas supports only in part
        column = column.cast(pa.large_string())
    return pd.arrays.ArrowExtensionArray(column)


def _convert(X: Any) -> pd.DataFrame:
    if isinstance(X, pd.DataFrame):
        return X
    if isinstance(X, pa.Table | pa.RecordBatch):
        return from_arrow(X)
    if _is_from("polars.", X) and hasattr(X, "columns") and hasattr(X, "to_arrow"):
        return from_arrow(X.to_arrow())
    if isinstance(X, list | tuple) and X and all(isinstance(row, dict) for row in X):
        return pd.DataFrame(list(X))
    if _is_mapping(X):
        try:
            return pd.DataFrame(dict(X))
        except ValueError as error:
            raise InputError(
                f"X is a mapping, but not of columns of one length: {error}."
            ) from error
    array = _as_array(X, "X")
    if array.ndim != 2:
        raise InputError(
            f"X must be a DataFrame, a 2-D array or a list of rows, not a {type(X).__name__} of "
            f"shape {array.shape}. Reshape your data: X.reshape(-1, 1) is one column, and "
            "X.reshape(1, -1) is one row."
        )
    frame = pd.DataFrame(array, copy=False)
    return frame.infer_objects() if array.dtype == object else frame


def _as_array(values: Any, what: str) -> Array:
    if _is_from("scipy.sparse", values):
        if (cells := math.prod(values.shape)) > MAX_SPARSE_CELLS:
            raise InputError(
                f"{what} is sparse with {cells:,} cells, and the limit is {MAX_SPARSE_CELLS:,}, "
                "since it is made dense. Give categories as they are, without one-hot encoding, "
                "or give fewer rows at a time."
            )
        values = values.toarray()
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"The rows of {what} differ in length. Fill gaps with None.") from error
    if array.dtype.kind in "US" and isinstance(values, list | tuple):
        return np.array(values, dtype=object)  # NumPy would spell the numbers among the text
    return array


def _is_mapping(X: Any) -> bool:
    return isinstance(X, Mapping) and not _is_from("scipy.sparse", X)  # one such matrix is a dict


def _is_from(package: str, value: object) -> bool:
    return type(value).__module__.startswith(package)
