"""The caller's containers as frames, series or arrays: columns by name, and rows by position."""

import difflib
import math
import re
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dubito.arrays import Array
from dubito.errors import InputError, listed

MAX_COLUMNS = 100_000
MAX_SPARSE_CELLS = 50_000_000
"""Rows times columns. A sparse matrix is made dense, which at this size takes 400 MB."""

_INDEXED = pd.DataFrame, pd.Series


class Bytes(np.ndarray):
    """uint8 rows from a `Dataset`. The user's network gets them as they are, not as images."""


def as_frame(X: Any) -> pd.DataFrame:
    """A pandas, Polars or Arrow table, a 2-D array, or a list of rows or of records."""
    if _is_from("polars.", X) and hasattr(X, "columns") and hasattr(X, "to_arrow"):
        X = X.to_arrow()
    if isinstance(X, pd.DataFrame):
        frame = X
    elif isinstance(X, pa.Table | pa.RecordBatch):
        frame = from_arrow(X)
    elif isinstance(X, list | tuple) and X and all(isinstance(row, dict) for row in X):
        frame = pd.DataFrame(list(X))
    elif _is_mapping(X):
        try:
            frame = pd.DataFrame(dict(X))
        except ValueError as error:
            message = f"X is a mapping, but not of columns of one length: {error}."
            raise InputError(message) from error
    elif (array := _dense(X, "X")).ndim == 2:
        frame = pd.DataFrame(array, copy=False)
        frame = frame.infer_objects() if array.dtype == object else frame
    else:
        raise InputError(
            f"X must be a DataFrame, a 2-D array or a list of rows, not a {type(X).__name__} of "
            f"shape {array.shape}. Reshape your data: X.reshape(-1, 1) is one column, and "
            "X.reshape(1, -1) is one row."
        )
    check_width(frame.shape[1])
    return frame


def lone_row(X: Any, columns: Sequence[str] = ()) -> pd.DataFrame | None:
    """A mapping of cells, or a series, as a table of one row. None for anything else.

    If a mapping has a cell for each of the model's `columns`, any lists beside them are not rows.
    """
    if isinstance(X, pd.Series):
        index = None if X.name is None else [X.name]
        return pd.DataFrame([X.tolist()], index=index, columns=X.index)
    if not _is_mapping(X):
        return None
    is_cell = [*map(pd.api.types.is_scalar, X.values())]
    own = match_names(columns, [*map(str, X)]).values()
    if not all(is_cell[i] for i in own or range(len(X))):
        return None
    return pd.DataFrame([[*compress(X.values(), is_cell)]], columns=[*compress(X, is_cell)])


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
    array = _dense(values, what)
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


def is_tensor(X: Any) -> bool:
    """Whether this is a PyTorch tensor. If it is, the caller has imported PyTorch already."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(X, torch.Tensor)


def as_array(X: Any) -> Any:
    """A tensor as an array, from any device. Anything else stays as it is."""
    if not is_tensor(X):
        return np.asarray(X) if isinstance(X, Bytes) else X
    tensor = X.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() and X.itemsize < 4 else tensor).numpy()


def as_numbers(X: Any) -> Array:
    """[row, ...] from a tensor, an array, a table of numbers or a list of rows."""
    try:
        values = np.asanyarray([*map(as_array, X)] if isinstance(X, list | tuple) else as_array(X))
        values = values.astype(np.float32) if values.dtype.kind == "O" else values
    except (TypeError, ValueError) as error:
        raise InputError(f"X must be numbers, in rows of one shape: {error}.") from error
    if values.dtype.kind not in "fiub" or not values.ndim:
        raise InputError(f"X is {values.dtype} of shape {values.shape}. Give rows of numbers.")
    return values


def column_names(frame: pd.DataFrame) -> list[str]:
    """The frame's column labels as text."""
    return [str(label) for label in frame.columns]


def name_of(series: pd.Series) -> str | None:
    """The series' name as text, if it has one."""
    return None if series.name is None else str(series.name)


def match_names(wanted: Sequence[str], available: Sequence[str]) -> dict[str, int]:
    """The position of each wanted name: by exact match, or else by a unique loose one."""
    exact = {name: position for position, name in enumerate(available)}
    found = {name: exact[name] for name in wanted if name in exact}
    absent = [name for name in wanted if name not in exact]
    if not absent:
        return found
    spare = grouped((name for name in available if name not in found), _folded)
    for folded, names in grouped(absent, _folded).items():
        if len(names) == len(spare[folded]) == 1:
            found[names[0]] = exact[spare[folded][0]]
    return found


def find_name(name: str, available: Sequence[str]) -> int:
    """The position of a column, or an error that lists the choices."""
    found = match_names([name], available)
    if name in found:
        return found[name]
    close = difflib.get_close_matches(name, available, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise InputError(f"There is no column {name!r}.{hint} Choose from {listed(available, 30)}.")


def find_column(frame: pd.DataFrame, name: object) -> pd.Series:
    """The column of this name, which may differ from the frame's in letter case or spaces."""
    return frame.iloc[:, find_name(str(name), column_names(frame))]


def name_list(names: Any, what: str) -> list[Any]:
    """The argument `what` as a list. It may be None, a column's name or number, or several."""
    if names is None:
        return []
    is_many = isinstance(names, Iterable) and not isinstance(names, str | pd.DataFrame)
    given = list(names) if is_many else [names]
    are_names = all(isinstance(name, str | int | np.integer) for name in given)
    if not are_names or len({*given}) < len(given):
        raise InputError(
            f"{what} takes the names of columns of X, each once, as in ['region']. To use other "
            "values, add them to X as a column."
        )
    return given


def one_per_row(X: Any, given: Any, what: str, rows: int) -> pd.Series:
    """The column of `X` that `given` names, or else `given` itself as a value for each row."""
    if isinstance(given, str | int | np.integer):
        if len(getattr(X, "shape", (0, 0))) != 2:
            raise InputError(
                f"{what} is {given!r}, but X has no columns. Give a value for each row."
            )
        return find_column(as_frame(X), given)
    check_aligned(X, given, what)
    series = as_series(given, what)
    if len(series) != rows:
        raise InputError(
            f"X has {rows:,} rows but {what} has {len(series):,}: inconsistent numbers of samples."
        )
    return series


def check_aligned(X: Any, values: Any, what: str) -> None:
    """Refuses the same index in two orders, since rows are paired by position."""
    if not all(isinstance(part, _INDEXED) for part in (X, values)):
        return
    ours, theirs = X.index, values.index
    if len(ours) == len(theirs) and not ours.equals(theirs) and {*ours} == {*theirs}:
        raise InputError(
            f"X and {what} have the same index in different orders. To pair their rows by index, "
            f"give {what}.loc[X.index]. To pair them by position, give {what}.to_numpy()."
        )


def paired(X: Any, **by_row: Any) -> dict[str, Any]:
    """Per-row arguments, checked against the index of `X`. If `X` has none, theirs is reset."""
    for what, values in by_row.items():
        check_aligned(X, values, what)
        if isinstance(values, _INDEXED) and not isinstance(X, _INDEXED):
            by_row[what] = values.reset_index(drop=True)
    return by_row


def check_distinct(names: Sequence[str]) -> None:
    """Refuses a table in which a name could mean either of two columns."""
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"Two columns are named {twice[0]!r}. Rename or remove one of them.")


def grouped(texts: Iterable[str], key: Callable[[str], str]) -> defaultdict[str, list[str]]:
    """The texts, grouped by their key."""
    groups = defaultdict(list)
    for text in texts:
        groups[key(text)].append(text)
    return groups


def _folded(name: str) -> str:
    return re.sub(r"[\s_\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())


def _pandas_array(column: pa.Array | pa.ChunkedArray) -> Any:
    if pa.types.is_dictionary(column.type):  # a declared category
        if column.type.ordered:
            return column.to_pandas().array
        plain = pd.Series(_pandas_array(column.cast(column.type.value_type)))
        return pd.Categorical(plain.to_numpy(object, na_value=np.nan))
    if isinstance(column.type, pa.ExtensionType) and column.type.extension_name[:7] == "pandas.":
        return column.to_pandas().array  # periods and intervals
    if pa.types.is_string_view(column.type):  # which pandas supports only in part
        column = column.cast(pa.large_string())
    return pd.arrays.ArrowExtensionArray(column)


def _dense(values: Any, what: str) -> Array:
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
    return isinstance(X, Mapping) and not _is_from("scipy.sparse", X)  # dok_matrix is a dict


def _is_from(package: str, value: object) -> bool:
    return type(value).__module__.startswith(package)
