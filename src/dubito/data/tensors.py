"""Inputs that reach the user's own network as they are, from an array, a `Dataset` or a loader."""

import mmap
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from dubito.arrays import Array
from dubito.data.encoded import EncodedTensors
from dubito.data.images.collection import MOST_IN_MEMORY
from dubito.data.names import listed
from dubito.data.schema import as_table
from dubito.errors import DubitoWarning, InputError

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


@dataclass(frozen=True)
class TensorSchema:
    """The shape and the type of one row."""

    shape: tuple[int, ...]
    dtype: str
    columns: tuple[str, ...] = ()  # their names, if the rows came as a table of numbers
    tokens: int | None = None  # how many the network's embedding has

    kind: ClassVar[str] = "tensors"

    @classmethod
    def infer(cls, values: Array, columns: tuple[str, ...] = ()) -> Self:
        """Floats of any precision become float32."""
        dtype = "float32" if values.dtype.kind == "f" else values.dtype.name
        return cls(values.shape[1:], dtype, columns)

    @property
    def network_input(self) -> tuple[str, int]:
        """What enters the network, and how many of them."""
        return "values", int(np.prod(self.shape))

    def read(self, X: Any) -> tuple[EncodedTensors, pd.Index]:
        """The caller's rows, and their index."""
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

    def passed_through(self, X: Any) -> dict[str, Any]:
        """A tensor has no identifiers for an output to show."""
        return {}

    def blank(self) -> EncodedTensors:
        """One row of zeros."""
        return EncodedTensors(np.zeros((1, *self.shape), self.dtype))

    def describe(self) -> list[tuple[str, str, str]]:
        """A name, a kind and a remark, as a table's schema gives for each column."""
        return [("inputs", "tensor", f"{self.dtype} of shape {self.shape}, as given")]

    def to_json(self) -> dict[str, Any]:
        """Plain data, for the model file."""
        return asdict(self)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """The inverse of `to_json`."""
        shape, columns = tuple(record["shape"]), tuple(record["columns"])
        return cls(shape, record["dtype"], columns, record["tokens"])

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


def is_tensor(X: Any) -> bool:
    """Whether it is PyTorch's. Prediction never imports it, but then the caller has."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(X, torch.Tensor)


def as_array(X: Any) -> Any:
    """A tensor as an array, from any device. Anything else stays as it is."""
    if not is_tensor(X):
        return X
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


def unstreamed(X: Any, y: Any = None, *, keeps_order: bool = False) -> tuple[Any, Any]:
    """`X` and `y` of a `Dataset` or a `DataLoader`, read once. Anything else stays as it is.

    Large inputs go to a temporary file as they come. With `keeps_order`, shuffling is warned of.
    """
    data = sys.modules.get("torch.utils.data")
    if data is None or not isinstance(X, data.Dataset | data.DataLoader):
        return X, as_array(y)
    if isinstance(getattr(X, "sampler", None), data.RandomSampler) and keeps_order:
        message = "This DataLoader shuffles, so its rows are in no known order. Give shuffle=False."
        warnings.warn(message, DubitoWarning, stacklevel=3)
    is_batched = isinstance(X, data.DataLoader) and X.batch_sampler is not None
    is_indexed = isinstance(X, data.Dataset) and not isinstance(X, data.IterableDataset)
    items = (X[i] for i in range(len(X))) if is_indexed else X
    targets: list[Array] = []

    def inputs() -> Iterator[Array]:
        for x, target in map(_input_and_target, items):
            if target is not None:
                target = np.asarray(as_array(target))
                targets.append(target if is_batched else target[None])
            yield as_numbers(x) if is_batched else np.asarray(as_array(x))[None]

    values = _spooled(inputs())
    return values, np.concatenate(targets) if y is None and targets else as_array(y)


def _input_and_target(item: Any) -> tuple[Any, Any]:
    parts = list(item) if isinstance(item, list | tuple) else [item]
    if isinstance(item, Mapping):
        targets = [key for key in _TARGET_KEYS if key in item][:1]
        parts = [value for key, value in item.items() if key not in targets]
        if len(parts) != 1:
            raise InputError(
                f"Each item has {listed(list(item))}, and the network takes one tensor. Give "
                "pairs (x, y), and let its forward derive any mask from x."
            )
        parts += [item[key] for key in targets]
    if len(parts) > 2:
        raise InputError(f"Each item has {len(parts)} parts. Give pairs (x, y).")
    return parts[0], parts[1] if len(parts) == 2 else None


def _spooled(batches: Iterable[Array]) -> Array:
    """End to end, in memory or mapped from a file without a name."""
    rows, shape, dtype = 0, None, None
    with tempfile.SpooledTemporaryFile(MOST_IN_MEMORY) as file:
        for batch in batches:
            if shape is None:
                shape, dtype = batch.shape[1:], batch.dtype
            if batch.shape[1:] != shape or batch.dtype.kind not in "fiub":
                raise InputError(
                    f"Row {rows + 1:,} is {batch.dtype} of shape {batch.shape[1:]}, and the first "
                    f"has shape {shape}. Give numbers, padded or resized to one shape."
                )
            file.write(batch.astype(dtype, casting="same_kind").tobytes())
            rows += len(batch)
        if shape is None:
            raise InputError("The Dataset or DataLoader gave no rows.")
        if file.tell() > MOST_IN_MEMORY:
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return np.frombuffer(mapped, dtype).reshape(rows, *shape)
        file.seek(0)
        return np.frombuffer(file.read(), dtype).reshape(rows, *shape)
