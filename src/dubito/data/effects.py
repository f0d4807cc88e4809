"""The effects that the user may state: an exposure, and monotone columns."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import pandas as pd

from dubito.arrays import Array
from dubito.data.column import UnusedColumn
from dubito.data.frames import as_array, find_name
from dubito.data.images import as_images
from dubito.data.numbers import ExposureColumn
from dubito.data.table import TableSchema
from dubito.data.targets import Labels, Target
from dubito.errors import InputError

NEED_A_TABLE = (
    "monotone and exposure are for the columns of a table, and these are images. Leave them out."
)


def check_apply(
    X: Any, column_types: object, monotone: dict[str, int], sample_weight: Any, *, is_own: bool
) -> None:
    """Refuses them for images or the user's own network, and an exposure that is also a weight."""
    kinds = column_types if isinstance(column_types, Mapping) else {}
    exposures = [name for name, kind in kinds.items() if kind == ExposureColumn.kind]
    if not (monotone or exposures):
        return
    if isinstance(sample_weight, pd.Series) and sample_weight.name in exposures:
        raise InputError(
            f"Column {sample_weight.name!r} is the exposure, so a longer row counts for more "
            "already. Leave out --weight (sample_weight)."
        )
    if is_own:
        raise InputError(
            "monotone and exposure hold by the way that dubito builds its own networks, so yours "
            "cannot keep them. Leave out network, or leave them out."
        )
    if as_images(as_array(X)) is not None:
        raise InputError(NEED_A_TABLE)


def check_exposure(schema: TableSchema, target: Target, targets: Array) -> None:
    """Refuses a second exposure, and a target that cannot be in proportion to one."""
    names = [column.name for column in schema.used if isinstance(column, ExposureColumn)]
    if len(names) > 1:
        raise InputError(
            f"Both {names[0]!r} and {names[1]!r} are given as the exposure. Give one column, such "
            "as their product."
        )
    if names and isinstance(target, Labels):
        raise InputError(
            "A probability cannot be in proportion to an exposure. For a count or an amount, use "
            "--task regression (in Python, Regressor). Or leave exposure out."
        )
    if names and targets.min() < 0:
        raise InputError(
            f"With an exposure the target is a count or an amount, but it goes down to "
            f"{targets.min():g}. Correct or remove the rows below 0, or leave exposure out."
        )


def as_directions(monotone: object) -> dict[str, int]:
    """The argument `monotone`, checked. As in scikit-learn, a direction of 0 states nothing."""
    if not isinstance(monotone, Mapping | None):
        raise InputError(
            f"monotone must map columns to 1 or -1, as in {{'age': -1}}, but is {monotone!r}."
        )
    for name, direction in (given := monotone or {}).items():
        if not isinstance(direction, Real) or direction not in (1, -1, 0):
            raise InputError(
                f"The direction of column {name!r} is {direction!r}. Give 1 if the answer may only "
                "rise with it, or -1 if the answer may only fall."
            )
    return {str(name): int(direction) for name, direction in given.items() if direction}


def with_directions(
    schema: TableSchema, monotone: dict[str, int], target: Target, y: pd.Series, positive: object
) -> TableSchema:
    """The schema with these directions, and with a remark on each such column."""
    answer, sign = _answer(target, y, positive)
    columns, directions = list(schema.columns), {}
    for name, direction in monotone.items():
        column = schema.columns[place := find_name(name, schema.names)]
        if isinstance(column, UnusedColumn):
            raise InputError(
                f"Column {name!r} is given a direction, but is no input ({column.remark}). Leave "
                "it out of monotone, or state its kind as number."
            )
        if column.kind != "number":
            raise InputError(
                f"Only a number can have a direction, and column {name!r} is of the kind "
                f"{column.kind!r}. Leave it out of monotone, or write it as numbers in their order."
            )
        directions[column.name] = sign * direction
        never = "lowers" if direction > 0 else "raises"
        columns[place] = replace(column, remark=f"{column.remark}; a rise never {never} {answer}")
    return replace(schema, columns=tuple(columns), monotone=directions)


def _answer(target: Target, y: pd.Series, positive_label: object) -> tuple[str, int]:
    """What `monotone` is about, in words, and -1 if that is the probability of the first label."""
    if not isinstance(target, Labels):
        return "the mean", 1
    if len(target.classes) > 2:
        raise InputError(
            f"monotone is about the probability of one label of two, and the target has "
            f"{len(target.classes):,}. Merge them into two, or predict a number."
        )
    if positive_label is None and getattr(y.dtype, "ordered", False):
        positive_label = y.max()
    is_first = positive_label is not None and target.find([positive_label])[0] == 0
    return f"the probability of {target.labels[not is_first]!r}", -1 if is_first else 1
