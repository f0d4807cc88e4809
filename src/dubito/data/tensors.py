"""Inputs that reach the user's own network as they are."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from dubito.arrays import Array
from dubito.data.column import Scaling, TextFormat
from dubito.data.encoded import Encoded, EncodedTensors, Learned, Schema, probe_count
from dubito.data.frames import as_numbers
from dubito.data.numbers import NumberColumn
from dubito.data.table import UNUSED_KINDS, TableSchema, as_table, stated_kinds
from dubito.errors import InputError, listed


@dataclass(frozen=True)
class TensorSchema(Schema):
    """The shape and the type of one row."""

    shape: tuple[int, ...]
    dtype: str
    columns: tuple[str, ...] = ()  # their names, if the rows came as a table of numbers
    tokens: int | None = None  # the size of the embedding, if the graph fails on other indices

    kind: ClassVar[str] = "tensors"

    @classmethod
    def learn(cls, rows: EncodedTensors, columns: tuple[str, ...] = ()) -> Learned:
        """Checks the training rows. Floats of any precision become float32."""
        values = rows.feeds()[rows.feed]
        dtype = "float32" if values.dtype.kind == "f" else values.dtype.name
        schema = cls(values.shape[1:], dtype, columns)
        return Learned(schema, schema.encode(values), [])

    @property
    def network_input(self) -> tuple[str, int]:
        return "values", math.prod(self.shape)

    @property
    def table(self) -> TableSchema | None:
        unscaled = Scaling(0.0, 1.0), TextFormat(), False
        columns = tuple(NumberColumn(name, "", *unscaled) for name in self.columns)
        return TableSchema(columns) if columns else None

    def read(self, X: Any) -> tuple[EncodedTensors, pd.Index]:
        if self.columns and (isinstance(X, Mapping | pd.Series) or hasattr(X, "columns")):
            X = as_table(X).rename(columns=str)
            if lacking := [name for name in self.columns if name not in X]:
                raise InputError(f"X lacks the columns {listed(lacking)}. Give those of the fit.")
            X = X[list(self.columns)]
        values = as_numbers(X)
        index = X.index if isinstance(X, pd.DataFrame) else pd.RangeIndex(len(values))
        return self.encode(values), index

    def encode(self, values: Array) -> EncodedTensors:
        """Checks every row. An array of the right type is not copied."""
        if values.shape[1:] != self.shape:
            raise InputError(
                f"X has shape {values.shape}, and the network takes rows of shape {self.shape}. "
                "Give a batch of those; a single one is X[None]."
            )
        with np.errstate(over="ignore", invalid="ignore"):
            rows = EncodedTensors(values.astype(self.dtype, copy=False))
        for start in range(0, len(rows), rows.batch_size):
            part = slice(start, start + rows.batch_size)
            self._check(rows.values[part], values[part], start)
        return rows

    def describe(self) -> list[tuple[str, str, str]]:
        return [("inputs", "tensor", f"{self.dtype} of shape {self.shape}, as given")]

    def example(self) -> Array:
        return np.zeros((1, *self.shape), self.dtype)

    def blank(self) -> EncodedTensors:
        return EncodedTensors(self.example())

    def probe(self, rng: np.random.Generator) -> tuple[dict[str, Array], Encoded]:
        """Noise of several sizes, or any tokens."""
        count = probe_count(math.prod(self.shape))
        if np.dtype(self.dtype).kind == "f":
            sizes = np.geomspace(0.1, 1, count)
            rows = self.encode(np.stack([rng.normal(0, size, self.shape) for size in sizes]))
        else:
            rows = self.encode(rng.integers(self.tokens or 2, size=(count, *self.shape)))
        return rows.feeds(), rows

    def trace(self, inputs: dict[str, Any]) -> Encoded:
        return EncodedTensors(inputs[EncodedTensors.feed])

    def _check(self, cast: Array, given: Array, first_row: int) -> None:
        if cast.dtype.kind == "f":
            is_sound, wanted = np.isfinite(cast), "finite numbers"
        elif self.tokens is None:
            is_sound, wanted = cast == given, f"values of type {self.dtype}"
        else:
            is_sound = (cast == given) & (cast >= 0) & (cast < self.tokens)
            wanted = f"tokens from 0 to {self.tokens - 1}"
        if not is_sound.all():
            place = tuple(np.argwhere(~is_sound)[0])
            raise InputError(
                f"Row {first_row + place[0] + 1:,} of X holds {given[place]}, and the network "
                f"takes {wanted}. Correct or remove such rows."
            )


def table_as_tensors(
    frame: pd.DataFrame, column_types: Mapping[Any, str] | None
) -> tuple[EncodedTensors, tuple[str, ...]]:
    """The numbers of the columns that are not left out, as they are, and those columns' names."""
    kinds, frame = stated_kinds(frame, column_types), frame.rename(columns=str)
    names = [name for name, kind in kinds.items() if kind not in UNUSED_KINDS]
    others = [n for n in names if kinds[n] not in (None, "number") or not _is_numeric(frame[n])]
    if others:
        raise InputError(
            f"The network came trained, so it gets the table's numbers as they are, and these "
            f"columns hold something else: {listed(others)}. Encode them as for its training, "
            "or leave them out with --ignore (column_types). A network that is to learn "
            "dubito's encoding must begin with nn.LazyLinear."
        )
    return EncodedTensors(as_numbers(frame[names]).astype(np.float32)), tuple(names)


def _is_numeric(series: pd.Series) -> bool:
    try:
        as_numbers(series)
    except InputError:
        return False
    return True
