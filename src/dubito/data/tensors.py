"""Inputs that reach the user's own network as they are, from an array, a `Dataset` or a loader."""

import copy
import mmap
import random
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from itertools import chain, pairwise, starmap
from operator import eq
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from dubito.arrays import Array
from dubito.data.encoded import EncodedTensors
from dubito.data.images.collection import MOST_IN_MEMORY
from dubito.data.names import listed
from dubito.data.schema import as_table
from dubito.errors import InputError

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_BATCH_SIZE = 64


class Bytes(np.ndarray):
    """The uint8 rows of a stream, which the user's own network must not get scaled as images."""


@dataclass(frozen=True)
class TensorSchema:
    """The shape and the type of one row."""

    shape: tuple[int, ...]
    dtype: str
    columns: tuple[str, ...] = ()  # their names, if the rows came as a table of numbers
    tokens: int | None = None  # of an older file's embedding, whose graph cannot take others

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


def unstreamed(
    X: Any, y: Any = None, *, keeps_order: bool = False, seed: int | None = None
) -> tuple[Any, Any]:
    """`X` and `y` of a `Dataset` or a `DataLoader`, read once. Anything else stays as it is.

    Large inputs go to a temporary file as they come. `keeps_order` says that the rows are to be
    paired with something else, and `seed` decides any random transform.
    """
    data = sys.modules.get("torch.utils.data")
    if data is None or not isinstance(X, data.Dataset | data.DataLoader):
        return X, as_array(y)
    is_batched = isinstance(X, data.DataLoader) and X.batch_sampler is not None
    if isinstance(X, data.DataLoader):
        X = _each_row_once(X, keeps_order)
    is_indexed = isinstance(X, data.Dataset) and not isinstance(X, data.IterableDataset)
    items = (X[i] for i in range(len(X))) if is_indexed else X
    targets: list[Array] = []
    are_pictures = False

    def inputs() -> Iterator[Array]:
        nonlocal are_pictures
        for x, target in map(_input_and_target, items):
            if target is not None:
                target = np.asarray(as_array(target))
                targets.append(target if is_batched else target[None])
            are_pictures = type(x).__module__.startswith("PIL.")
            yield as_numbers(x) if is_batched else np.asarray(as_array(x))[None]

    with nullcontext() if seed is None else seeded(seed):
        values = _spooled(inputs())
    if values.dtype == np.uint8 and not are_pictures:
        values = values.view(Bytes)
    return values, np.concatenate(targets) if y is None and targets else as_array(y)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The user's code draws from the CPU's global generators: seed them, and put them back."""
    torch, legacy = sys.modules["torch"], np.random
    with torch.random.fork_rng(devices=[]), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(legacy.set_state, legacy.get_state())
        for set_seed in (torch.default_generator.manual_seed, random.seed, legacy.seed):
            set_seed(seed % 2**32)
        yield


def _each_row_once(loader: Any, keeps_order: bool) -> Any:
    """A copy that neither shuffles nor drops rows. It keeps its class, and how it collates."""
    torch, plain = sys.modules["torch"], copy.copy(loader)
    data, batches, sampler = torch.utils.data, loader.batch_sampler, loader.sampler
    changes: dict[str, Any] = {"drop_last": False, "in_order": True, "persistent_workers": False}
    if isinstance(loader.dataset, data.IterableDataset):
        # Each worker may give the whole stream, and their parts are interleaved.
        changes["num_workers"] = min(loader.num_workers, 1)
        if batches is not None:
            changes["batch_sampler"] = data.BatchSampler(sampler, batches.batch_size, False)
    elif batches is None:
        changes["sampler"] = _row_keys(sampler, iter, keeps_order)
    else:
        if type(batches) is data.BatchSampler:  # whose own sampler has the rows that it drops
            keys, size = _row_keys(batches.sampler, iter, keeps_order), batches.batch_size
        else:
            keys, size = _row_keys(batches, chain.from_iterable, keeps_order), _BATCH_SIZE
        changes["batch_sampler"] = data.BatchSampler(keys, size, False)
    # A loader refuses plain assignments. Without a generator it would draw from the global one.
    vars(plain).update(changes, generator=torch.Generator())
    return plain


def _row_keys(sampler: Any, rows_of: Callable[[Any], Iterable[Any]], keeps_order: bool) -> Any:
    """A list stays as the user wrote it. What shuffles is put back in the Dataset's order."""

    def drawn(source: Any) -> list[Any]:
        return [np.asarray(key).tolist() for key in rows_of(source)]

    if isinstance(sampler, Sequence | np.ndarray) or is_tensor(sampler):
        return drawn(sampler)
    with seeded(0):
        keys = drawn(sampler)
        # A few rows may come in one order twice by chance.
        others = [drawn(sampler) for _ in range(1 + _BATCH_SIZE // (len(keys) + 1))]
    rising, name = sorted(keys), type(sampler).__name__
    if any(starmap(eq, pairwise(rising))) or any(sorted(other) != rising for other in others):
        raise InputError(
            f"The DataLoader's {name} repeats rows or picks them at random, which would bend the "
            "probabilities and the coverage. Give loader.dataset, or a Subset of it."
        )
    if any(other != keys for other in others):  # a sampler of a subset lists its rows
        stated = drawn(getattr(sampler, "indices", ())) if rows_of is iter else []
        return stated if sorted(stated) == rising else rising
    if keeps_order and keys != rising:
        raise InputError(
            f"The DataLoader's {name} changes the order of the rows, so it is unclear which order "
            "is meant. Give loader.dataset or, for the sampler's order, sampler=list(sampler)."
        )
    return keys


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
