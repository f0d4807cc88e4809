"""Inputs that reach the user's own network as they are: one tensor, or several by name."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from dubito.arrays import Array
from dubito.data.column import Scaling, TextFormat
from dubito.data.encoded import Encoded, Learned, Schema, probe_count
from dubito.data.frames import as_numbers
from dubito.data.images import find_images
from dubito.data.loaders import TARGET_KEYS, as_rows
from dubito.data.numbers import NumberColumn
from dubito.data.preprocessors import ImageProcessor, Tokenizer, is_prepared
from dubito.data.table import UNUSED_KINDS, TableSchema, as_table, stated_kinds
from dubito.data.tensor_rows import Axes, EncodedTensors, chunks
from dubito.errors import InputError, listed

MASK = "attention_mask"
"""The input that is 1 for a token and 0 for padding."""

EXAMPLE_ROWS = 3
"""So many `typical` rows stand for all, in a schema's shapes and in an export."""


class _Tensors(Schema):
    """What the schemas of one input and of several share."""

    parts: tuple["TensorSchema", ...]
    kind: ClassVar[str] = "tensors"

    @property
    def network_input(self) -> tuple[str, int]:
        return "values", sum(math.prod(part.shape) for part in self.parts)

    def encode(self, rows: EncodedTensors) -> EncodedTensors:
        """Checks every row. An array of the right type is not copied."""
        given = rows.values if rows.chosen is None else [x[rows.chosen] for x in rows.values]
        values = (part.checked(x) for part, x in zip(self.parts, given, strict=True))
        return self.blank().with_arrays(*values)

    def describe(self) -> list[tuple[str, str, str]]:
        return [(x.name, "tensor", f"{x.dtype} of shape {x.form}, as given") for x in self.parts]

    def blank(self) -> EncodedTensors:
        zeros = tuple(np.zeros((1, *part.shape), part.dtype) for part in self.parts)
        return EncodedTensors(zeros, None, tuple(part.axes for part in self.parts))

    def probe(self, rng: np.random.Generator) -> tuple[dict[str, Array], Encoded]:
        """Noise of several sizes, or any tokens."""
        count = min(
            probe_count(self.network_input[1]), max(self.blank().batch_size // 4, EXAMPLE_ROWS)
        )
        probes = {part.name: part.made_up(count, rng) for part in self.parts}
        return probes, self.trace(probes)

    def trace(self, inputs: dict[str, Any]) -> Encoded:
        return self.blank().with_arrays(*(inputs[part.name] for part in self.parts))


@dataclass(frozen=True)
class TensorSchema(_Tensors):
    """The shape and the type of one row of one input."""

    shape: tuple[int, ...]  # with a usual length on each free axis
    dtype: str
    columns: tuple[str, ...] = ()  # their names, if the rows came as a table of numbers
    tokens: int | None = None  # the size of the embedding, if the graph fails on other indices
    name: str = "inputs"
    axes: Axes = ()
    longest: int | None = None  # of a free axis
    has_gaps: bool = False  # whether the network takes NaN

    @classmethod
    def learn(cls, rows: EncodedTensors, columns: tuple[str, ...] = ()) -> Learned:
        """As the rows show it. They are still to be encoded, once the network has had its say."""
        (part,) = cls.of_each(rows)
        return Learned(replace(part, columns=columns), rows, [])

    @classmethod
    def of_each(cls, rows: EncodedTensors) -> list[Self]:
        """For each input. Floats of any precision become float32."""
        examples = rows.typical(EXAMPLE_ROWS).feeds().values()
        return [
            cls(x.shape[1:], "float32" if x.dtype.kind == "f" else x.dtype.name) for x in examples
        ]

    @property
    def parts(self) -> tuple["TensorSchema", ...]:  # type: ignore[override]
        return (self,)

    def with_parts(self, parts: Sequence["TensorSchema"]) -> "TensorSchema":
        """Another description of the same inputs."""
        return parts[0]

    @property
    def form(self) -> str:
        """As in `(3, length)`."""
        lengths = (axis or length for length, axis in zip_longest(self.shape, self.axes))
        return str(tuple(lengths)).replace("'", "")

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
        elif isinstance(X, Mapping):
            if len(X) != 1:
                raise InputError(f"X has {listed(list(X))}, and the fit had one input. Give that.")
            (X,) = X.values()
        rows = self.encode(EncodedTensors((as_rows(X),)))
        return rows, X.index if isinstance(X, pd.DataFrame) else pd.RangeIndex(len(rows))

    def example(self) -> Array:
        return self.blank().values[0]

    def made_up(self, count: int, rng: np.random.Generator) -> Array:
        """[row, ...]"""
        if np.dtype(self.dtype).kind != "f":
            return rng.integers(self.tokens or 2, size=(count, *self.shape)).astype(self.dtype)
        sizes = np.geomspace(0.1, 1, count)
        return np.stack([rng.normal(0, size, self.shape) for size in sizes]).astype(self.dtype)

    def checked(self, values: Array, first_row: int = 0) -> Array:
        """In the network's type, from [row, ...] or from [row] of arrays."""
        if values.dtype == object:
            rows = (self.checked(row[None], i)[0] for i, row in enumerate(values))
            return np.fromiter(rows, object)
        if values.shape == (0,):
            return self.example()[:0]
        self._check_shape(values.shape)
        with np.errstate(over="ignore", invalid="ignore"):
            cast = values.astype(self.dtype, copy=False)
        for chunk in chunks(EncodedTensors((cast, values))):
            own, given = chunk.feeds().values()
            self._check_values(own, given, first_row + chunk.chosen[0])
        return cast

    @property
    def _place(self) -> str:
        return "X" if self.name == TensorSchema.name else f"X[{self.name!r}]"

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        given = list(zip_longest(shape[1:], self.shape, self.axes))
        if len(shape) != 1 + len(self.shape) or any(a != b for a, b, free in given if not free):
            raise InputError(
                f"{self._place} has shape {shape}, and the network takes rows of shape "
                f"{self.form}. Give a batch of those; a single one is X[None]."
            )
        for length in (length for length, _, free in given if free):
            if not 0 < length <= (self.longest or length):
                raise InputError(
                    f"{self._place} has a row of length {length:,}, and the network takes "
                    f"{f'1 to {self.longest:,}' if self.longest else 'at least 1'}. Shorten long "
                    "rows, and leave out empty ones."
                )

    def _check_values(self, cast: Array, given: Array, first_row: int) -> None:
        if cast.dtype.kind == "f":
            is_sound = ~np.isinf(cast) if self.has_gaps else np.isfinite(cast)
            wanted = "finite numbers"
        elif self.tokens is None:
            is_sound, wanted = cast == given, f"values of type {self.dtype}"
        else:
            is_sound = (cast == given) & (cast >= 0) & (cast < self.tokens)
            wanted = f"tokens from 0 to {self.tokens - 1}"
        if not is_sound.all():
            place = tuple(np.argwhere(~is_sound)[0])
            raise InputError(
                f"Row {first_row + place[0] + 1:,} of {self._place} holds {given[place]}, and the "
                f"network takes {wanted}. Correct or remove such rows."
            )


@dataclass(frozen=True)
class NamedSchema(_Tensors):
    """Inputs that come in a dict or a tuple, or that a preprocessor makes of text or images."""

    parts: tuple[TensorSchema, ...]
    preprocessor: Tokenizer | ImageProcessor | None = None

    def with_parts(self, parts: Sequence[TensorSchema]) -> Self:
        """Another description of the same inputs."""
        return replace(self, parts=tuple(parts))

    def read(self, X: Any) -> tuple[EncodedTensors, pd.Index]:
        names, index = [part.name for part in self.parts], None
        if self.preprocessor and not is_prepared(X):
            X, index = self.preprocessor(X)
        elif isinstance(X, pd.DataFrame):
            X, index = {name: X[[name]] for name in names if name in X}, X.index
        elif isinstance(X, tuple) and len(X) == len(names):
            X = dict(zip(names, X, strict=True))
        elif not isinstance(X, Mapping):
            X = {names[0]: X}
        if not {*names} <= {*X} <= {*names, *TARGET_KEYS}:
            raise InputError(
                f"The fit had the inputs {listed(names)}, and X has {listed(list(X))}. Give a "
                "dict of just those, or a tuple in that order."
            )
        rows = self.encode(named_rows({name: X[name] for name in names}))
        self._check_lengths(rows)
        return rows, pd.RangeIndex(len(rows)) if index is None else index

    def passed_through(self, X: Any) -> dict[str, Any]:
        if isinstance(self.preprocessor, ImageProcessor):
            return find_images(X, self.preprocessor.column).shown()
        return {}

    def example(self) -> dict[str, Array]:
        return {part.name: part.example() for part in self.parts}

    def _check_lengths(self, rows: EncodedTensors) -> None:
        """Axes of one name go together, as those of tokens and of their mask do."""
        seen: dict[str, tuple[str, Array]] = {}
        for part, shapes in zip(self.parts, rows.shapes(), strict=True):
            for axis, lengths in zip(part.axes, shapes.T, strict=False):
                name, first = seen.setdefault(axis, (part.name, lengths))
                if axis and not np.array_equal(first, lengths):
                    raise InputError(f"{name} and {part.name} differ in length. Pad them alike.")


def input_names(schema: Schema) -> tuple[str, ...]:
    """Those under which the network gets its inputs. A lone tensor has none."""
    return tuple(part.name for part in schema.parts) if isinstance(schema, NamedSchema) else ()


def numbered(count: int) -> tuple[str, ...]:
    """Names for the inputs in a tuple, if the network has none for them."""
    return tuple(f"input_{i}" for i in range(1, count + 1))


def named_rows(X: Mapping[str, Any]) -> EncodedTensors:
    """As they are, unchecked but for their number."""
    values = tuple(map(as_rows, X.values()))
    if len(counts := {len(part) for part in values}) != 1:
        raise InputError(
            f"The inputs {listed(list(X))} have {listed(sorted(counts))} rows. Give each the "
            "same rows, along its first axis."
        )
    return EncodedTensors(values)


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
    return EncodedTensors((as_numbers(frame[names]).astype(np.float64),)), tuple(names)


def _is_numeric(series: pd.Series) -> bool:
    try:
        as_numbers(series)
    except InputError:
        return False
    return True
