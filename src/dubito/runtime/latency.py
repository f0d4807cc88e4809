"""Timing a model on one made-up row, as a caller would hand it over."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from dubito.data.columns import DateColumn, NumberColumn
from dubito.data.inputs import Schema
from dubito.data.schema import TableSchema

_FEWEST_TIMINGS, _MOST_TIMINGS = 3, 31
_ENOUGH_SECONDS = 0.2


def median_ms(answer: Callable[[Any], object], schema: Schema) -> float:
    row = _raw_row(schema)
    seconds: list[float] = []
    answer(row)  # sessions open on the first call
    while len(seconds) < (_MOST_TIMINGS if sum(seconds) < _ENOUGH_SECONDS else _FEWEST_TIMINGS):
        fresh = row.copy()  # pandas caches the columns of a frame
        began = time.perf_counter()
        answer(fresh)
        seconds.append(time.perf_counter() - began)
    return 1000 * statistics.median(seconds)


def _raw_row(schema: Schema) -> Any:
    if not isinstance(schema, TableSchema):
        return np.zeros((1, *schema.shape), np.uint8)
    cells = {column.name: _typical(column) for column in schema.measured}
    cells |= {column.name: next(iter(column.levels), None) for column in schema.categories}
    return pd.DataFrame([cells])


def _typical(column: NumberColumn | DateColumn) -> object:
    if isinstance(column, DateColumn):
        return pd.Timestamp(0)
    return f"{round(column.scaling.center)}%" if column.has_percent else column.scaling.center
