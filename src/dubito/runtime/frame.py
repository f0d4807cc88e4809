"""A DataFrame from finished columns, without the checks that take as long as answering a row.

The columns are handed over as pandas' blocks, as Arrow does.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from dubito.arrays import Array

_HAS_TEXT_TYPE = pd.Series([""]).dtype != object  # from pandas 3

try:
    from pandas.api.internals import create_dataframe_from_blocks
except ImportError:  # pandas 2 has only its parts
    from pandas._libs.internals import BlockPlacement  # type: ignore[import-not-found]
    from pandas.core.internals.blocks import new_block_2d
    from pandas.core.internals.managers import BlockManager

    def create_dataframe_from_blocks(blocks: Any, index: Any, columns: Any) -> Any:
        made = [new_block_2d(values, BlockPlacement(places)) for values, places in blocks]
        manager = BlockManager(made, [columns, index], verify_integrity=False)
        return pd.DataFrame._from_mgr(manager, manager.axes)  # type: ignore[attr-defined]


def as_dataframe(columns: dict[str, Array], index: pd.Index) -> pd.DataFrame:
    """`pd.DataFrame(columns, index)` of [row] arrays."""
    numbers, blocks = dict[int, Array](), []
    for place, values in enumerate(columns.values()):
        if values.dtype == np.float64:
            numbers[place] = values
        else:
            blocks.append((_block(values), np.array([place], np.intp)))
    blocks.append((np.array([*numbers.values()]), np.array([*numbers], np.intp)))
    frame: pd.DataFrame = create_dataframe_from_blocks(blocks, index, _names(*columns).view())
    return frame


def _block(values: Array) -> Any:
    """[1, row], or one of pandas' own arrays."""
    first = values[0] if len(values) else None
    is_text = isinstance(first, str)
    if values.dtype.kind in "biuf" or isinstance(first, tuple) or (is_text and not _HAS_TEXT_TYPE):
        return values.astype(object if is_text else values.dtype, copy=False)[None]
    series = pd.Series(values, copy=False)
    array: Any = series.array
    if series.dtype.kind in "mM" or isinstance(series.dtype, pd.PeriodDtype):
        return array.reshape(1, -1)
    return series.to_numpy()[None] if isinstance(series.dtype, np.dtype) else array


@lru_cache(maxsize=64)
def _names(*names: str) -> pd.Index:
    return pd.Index(names)
