"""What the user states of a column's effect: that it is an exposure, or has one direction."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from dubito.arrays import Array, Bools, Floats
from dubito.data.cells import Cells, Dialect, name_row
from dubito.data.column import Scaling, UnusedColumn
from dubito.data.encoded import FARTHEST
from dubito.data.frames import find_name
from dubito.data.numbers import NumberColumn, parse_numbers
from dubito.data.targets import Labels, Target
from dubito.errors import InputError

if TYPE_CHECKING:
    from dubito.data.table import TableSchema

LEAST_EXPOSURE = 1e-30
"""After scaling. Little more is left of it in float32."""


@dataclass(frozen=True)
class ExposureColumn(NumberColumn):
    """How much of the risk a row bears, such as the years of a policy.

    It is not centred, and its scale is a power of two, so encoding keeps its proportions.
    """

    kind = "exposure"

    @staticmethod
    def recognises(cells: Cells) -> bool:
        return False

    @classmethod
    def fit(cls, name: str, series: pd.Series, *, is_stated: bool = False) -> Self:
        values, written, has_percent, _ = parse_numbers(series.rename(name))
        _check_exposures(name, series, values, (values > 0) & np.isfinite(values))
        scaling = Scaling(0.0, 2.0 ** round(math.log2((values / len(values)).sum())))
        written = replace(written, separator=Dialect.of(series).separator)
        return cls(name, "the mean is in proportion to it", scaling, written, has_percent)

    def read(self, series: pd.Series) -> Floats:
        values = super().read(series)
        _check_exposures(self.name, series, values, self._is_usable(values))
        return values

    def read_cell(self, cell: Any) -> float | None:
        value = super().read_cell(cell)
        return value if value is not None and self._is_usable(value) else None

    def unmarked(self, values: Any, markers: tuple[str, ...]) -> Any:
        """An export cannot refuse a row, so what `read` refuses becomes a gap."""
        return super().unmarked(np.where(self._is_usable(values), values, np.nan), markers)

    def probe(self, is_odd: Bools, markers: tuple[str, ...], rng: np.random.Generator) -> Array:
        return self.scaling.scale * rng.lognormal(0, np.where(is_odd, 3, 0.5))

    def example(self) -> object:
        return f"{self.scaling.scale:g}%" if self.has_percent else self.scaling.scale

    def notes(self, series: pd.Series, encoded: Array) -> list[str]:
        return []

    @property
    def takes_any_number(self) -> bool:
        return False

    def _is_usable(self, values: Any) -> Any:
        scale = self.scaling.scale
        return (values > LEAST_EXPOSURE * scale) & (values <= FARTHEST * scale)


def with_exposure(column_types: Any, exposure: object) -> Any:
    """The stated kinds of columns, with that of the column which `exposure` names."""
    if exposure is None or not isinstance(column_types, Mapping | None):  # that has its own error
        return column_types
    if not isinstance(exposure, str | Integral):
        raise InputError(
            "exposure takes the name of a column of X, since every prediction needs it too. Add "
            "these values to X as a column, and give its name."
        )
    kinds = dict(column_types or {})
    if kinds.get(exposure, "number") not in ("number", ExposureColumn.kind):
        raise InputError(
            f"Column {exposure!r} is the exposure, so it cannot be of the kind "
            f"{kinds[exposure]!r} too. Leave it out of column_types."
        )
    return kinds | {exposure: ExposureColumn.kind}


def check_exposure(schema: "TableSchema", target: Target, targets: Array) -> None:
    """Refuses what cannot have a rate."""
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
    schema: "TableSchema", monotone: dict[str, int], target: Target, positive_label: object
) -> "TableSchema":
    """The schema that keeps `monotone`. For two labels it keeps the second one's directions."""
    answer, sign = "the mean", 1
    if isinstance(target, Labels):
        if len(target.classes) > 2:
            raise InputError(
                f"monotone is about the probability of one label of two, and the target has "
                f"{len(target.classes):,}. Merge them into two, or predict a number."
            )
        is_first = positive_label is not None and target.find([positive_label])[0] == 0
        answer, sign = f"the probability of {target.labels[not is_first]!r}", 1 - 2 * int(is_first)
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


def _check_exposures(name: str, series: pd.Series, values: Floats, is_usable: Bools) -> None:
    if is_usable.all():
        return
    value = values[row := int(is_usable.argmin())]
    rule = "near the size that it had in training" if 0 < value < np.inf else "finite and above 0"
    raise InputError(
        f"The exposure {name!r} is {'missing' if np.isnan(value) else f'{value:g}'} in "
        f"{name_row(series, row)}, but must be {rule}. Correct or remove such rows "
        f"({np.count_nonzero(~is_usable):,} of {len(values):,})."
    )
