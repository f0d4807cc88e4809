"""Dividing rows into subgroups or periods, each large enough to be scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from dubito.arrays import Floats, Ints
from dubito.data.cells import Cells, category_gaps
from dubito.data.columns import CategoryColumn, DateColumn
from dubito.data.inputs import Schema
from dubito.data.parsing import holds_dates, holds_numbers, holds_plain_numerals, parse_numbers
from dubito.data.schema import TableSchema
from dubito.data.times import Times
from dubito.data.training import one_per_row
from dubito.runtime.reasons import plain_number

FEWEST_ROWS = 10
"""Of a part. The scores of fewer are noise, and would tell of single rows."""

_MOST_PARTS, _MOST_PERIODS = 20, 14
_FEW_NUMBERS, _RANGES = 10, 5
_ROWS_PER_PERIOD = 30
_CALENDAR = ("h", "D", "W", "M", "Q", "Y")


@dataclass(frozen=True, eq=False)
class Slicing:
    """Named parts of the rows."""

    name: str
    parts: dict[str, Ints]  # the positions of each
    left_out: int  # rows of parts that are too small, even together


def subgroup_columns(X: Any, by: Any, rows: int) -> list[pd.Series]:
    """From None, a column's name, a list of names, a value for each row, or a frame of such."""
    if isinstance(by, pd.DataFrame):
        several = [column for _, column in by.items()]
    elif isinstance(by, list | tuple) and len(by) != rows and all(isinstance(n, str) for n in by):
        several = list(by)
    else:
        several = [] if by is None else [by]
    return [one_per_row(X, one, "by", rows) for one in several]


def times_of(column: pd.Series, schema: Schema) -> Times:
    """Read as the model's column of that name is, if it has one."""
    known = _known_column(column, schema)
    return Times.read(column, known.format if isinstance(known, DateColumn) else None)


def by_period(times: Times) -> Slicing:
    """Dates by the finest unit of the calendar that gives few periods, and numbers by range."""
    name, values = times.name or "time", times.values
    if not times.are_dates:
        return _slicing(name, *_ranges(values, _MOST_PERIODS))
    most = np.clip(len(values) // _ROWS_PER_PERIOD, 2, _MOST_PERIODS)
    moments = pd.DatetimeIndex(values.astype("M8[s]"))
    for unit in _CALENDAR:
        codes, periods = pd.factorize(moments.to_period(unit), sort=True)
        if len(periods) <= most:
            break
    is_one_a_day = unit == "h" and not (values % 86_400).any()
    labels = [str(period).removesuffix(" 00:00" * is_one_a_day) for period in periods]
    return _slicing(name, codes, [label.replace("/", " to ") for label in labels])


def by_value(column: pd.Series, schema: Schema) -> Slicing:
    """Each value is a subgroup. Many numbers fall into fifths, and dates into periods."""
    name, known = (
        str("group" if column.name is None else column.name),
        _known_column(column, schema),
    )
    cells = Cells.of(column)
    gaps = category_gaps(cells.spellings)[cells.index]
    if (holds_dates(column) or isinstance(known, DateColumn)) and not gaps.any():
        return by_period(times_of(column.rename(name), schema))
    is_numeric = holds_numbers(column) or holds_plain_numerals(column)
    if is_numeric and column.dtype.kind != "b" and not isinstance(known, CategoryColumn):
        return _slicing(name, *_ranges(parse_numbers(column).values, _FEW_NUMBERS))
    texts = np.array(cells.spellings, dtype=object)[cells.index]
    codes, labels = pd.factorize(np.where(gaps, "(missing)", texts), sort=True)
    return _slicing(name, codes, labels.tolist(), _MOST_PARTS)


def _known_column(column: pd.Series, schema: Schema) -> object:
    columns = schema.columns if isinstance(schema, TableSchema) else ()
    return next((known for known in columns if known.name == str(column.name)), None)


def _ranges(values: Floats, few: int) -> tuple[Ints, list[str]]:
    """Each of few numbers alone, and else ranges of about equal rows; gaps last."""
    known = values[np.isfinite(values)]
    if len(distinct := np.unique(known)) <= few:
        codes, labels = np.searchsorted(distinct, values), [f"{value:.10g}" for value in distinct]
    else:
        ends = np.unique(np.quantile(known, np.arange(1, _RANGES) / _RANGES, method="lower"))
        digits = next(d for d in range(3, 18) if len({f"{end:.{d}g}" for end in ends}) == len(ends))
        spelled = [plain_number(end, digits) for end in ends]
        between = [f"over {low}, to {high}" for low, high in pairwise(spelled)]
        codes = np.searchsorted(ends, values)
        labels = [f"up to {spelled[0]}", *between, f"over {spelled[-1]}"]
    return np.where(np.isfinite(values), codes, len(labels)), [*labels, "(missing)"]


def _slicing(name: str, codes: Ints, labels: Sequence[str], most: int | None = None) -> Slicing:
    """The `most` largest parts in their order, and then all the others as one."""
    counts = np.bincount(codes, minlength=len(labels))
    largest = np.argsort(-counts, kind="stable")[:most]
    kept = np.sort(largest[counts[largest] >= FEWEST_ROWS])
    parts: dict[str, Ints] = {labels[code]: np.flatnonzero(codes == code) for code in kept}
    others = np.flatnonzero(~np.isin(codes, kept))
    if len(others) < FEWEST_ROWS:
        return Slicing(name, parts, len(others))
    return Slicing(name, parts | {"(all others)": others}, 0)
