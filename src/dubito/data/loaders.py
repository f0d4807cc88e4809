"""Reading a PyTorch `Dataset` or `DataLoader` once, into arrays. PyTorch is not imported here."""

import copy
import math
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import chain, pairwise, starmap
from operator import eq
from typing import Any

import numpy as np

from dubito.arrays import Array, spooled
from dubito.data.frames import Bytes, as_array, as_numbers, is_tensor
from dubito.errors import InputError

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
"""Under these, a dict of inputs may also hold their targets."""

PACKED = (
    "A packed sequence cannot be exported to ONNX. Give the rows unpacked: padded, with their "
    "lengths or a mask as another input, or as a list of rows of any lengths."
)
_BATCH_SIZE = 64


def unstreamed(
    X: Any, y: Any = None, *, keeps_order: bool = False, seed: int | None = None, inputs: int = 0
) -> tuple[Any, Any]:
    """`X` and `y` of a `Dataset` or a `DataLoader`, read once. Anything else stays as it is.

    A large first input goes to a temporary file as it comes. `keeps_order` says that the rows are
    to be paired with something else, and `seed` decides any random transform. An item with exactly
    as many parts as the network has `inputs` is taken to hold no target.
    """
    data = sys.modules.get("torch.utils.data")
    if data is None or not isinstance(X, data.Dataset | data.DataLoader):
        return X, as_array(y)
    is_batched = isinstance(X, data.DataLoader) and X.batch_sampler is not None
    # PyTorch's own collation turns a tuple of inputs into a list. Any other list is of rows.
    is_plain = getattr(X, "collate_fn", None) in (data.default_collate, data.default_convert)
    if isinstance(X, data.DataLoader):
        X = _each_row_once(X, keeps_order)
    is_indexed = isinstance(X, data.Dataset) and not isinstance(X, data.IterableDataset)
    items = (X[i] for i in range(len(X))) if is_indexed else X
    batches, targets = defaultdict[Any, list[Array]](list), list[Array]()
    are_pictures = False

    def as_batch(value: Any) -> Array:
        return as_rows(value) if is_batched else as_rows([value])

    def first_input() -> Iterator[Array]:
        nonlocal are_pictures
        for item in items:
            x, target = _inputs_and_target(item, inputs, list if is_plain else tuple)
            if target is not None:
                target = np.asarray(as_array(target))
                targets.append(target if is_batched else target[None])
                check_one_target(targets[-1])
            for key, value in x.items():
                batches[key].append(as_batch(value))
            are_pictures = any(type(value).__module__.startswith("PIL.") for value in x.values())
            yield batches[next(iter(batches))].pop()

    with nullcontext() if seed is None else seeded(seed):
        first = _concatenated(first_input())
    keys, y = list(batches), np.concatenate(targets) if y is None and targets else as_array(y)
    if len(keys) == 1 and (keys == [0] or are_pictures):
        return first.view(Bytes) if first[0].dtype == np.uint8 and not are_pictures else first, y
    values = first, *(_concatenated(iter(batches[key])) for key in keys[1:])
    return values if keys[0] == 0 else dict(zip(keys, values, strict=True)), y


def as_rows(X: Any) -> Array:
    """[row, ...] numbers or, where the rows differ in shape, [row] of arrays."""
    if hasattr(X, "batch_sizes"):
        raise InputError(PACKED)
    if isinstance(X, list | tuple) or (getattr(X, "ndim", 0) == 1 and X.dtype == object):
        X = [np.asanyarray(as_array(row)) for row in X]
        if len({row.shape for row in X}) > 1:
            if len({row.ndim for row in X}) > 1:
                raise InputError("The rows of X differ in their number of axes. Give them alike.")
            dtype = np.result_type(*{row.dtype for row in X if row.size})
            return np.fromiter((as_numbers(row.astype(dtype, copy=False)) for row in X), object)
    return as_numbers(X)


def check_one_target(y: Any) -> None:
    """Refuses more than one value for each row."""
    shape = getattr(y, "shape", None) or (
        isinstance(y, list | tuple) and y and (0, *np.shape(y[0]))
    )
    if shape and math.prod(shape[1:]) > 1:
        raise InputError(
            f"dubito predicts one label or one number for each row, and y has a value of shape "
            f"{tuple(shape[1:])} for each. For several targets, make a model for each, of a module "
            "that returns only that one. For one-hot labels, give y.argmax(1). A label for each "
            "pixel or token is not supported."
        )


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the CPU's global generators, which the user's code draws from, and restores them."""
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
    """The sampler's row keys. A fixed order is kept, and a shuffled one becomes the Dataset's."""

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


def _inputs_and_target(item: Any, inputs: int, group: type) -> tuple[dict[Any, Any], Any]:
    """The inputs by name or by number. A `group` of arrays holds several."""
    parts = list(item) if isinstance(item, list | tuple) else [item]
    target = parts.pop() if len(parts) > 1 and len(parts) != inputs else None
    if len(parts) > 1:
        return dict(enumerate(parts)), target
    if isinstance(x := parts[0], Mapping):
        target = next((x[key] for key in TARGET_KEYS if key in x), target)
        return {key: value for key, value in x.items() if key not in TARGET_KEYS}, target
    is_group = type(x) in (group, tuple) and all(hasattr(part, "shape") for part in x)
    return dict(enumerate(x if is_group else [x])), target


def _concatenated(batches: Iterator[Array]) -> Array:
    """The batches end to end as `as_rows` gives them, and on disk if they are large."""
    if (first := next(batches, None)) is None:
        raise InputError("The Dataset or DataLoader gave no rows.")
    dtype, shapes = first[0].dtype, list[tuple[int, ...]]()

    def pieces() -> Iterator[bytes]:
        for batch in chain([first], batches):
            for rows in (row[None] for row in batch) if batch.dtype == object else [batch]:
                shapes.extend([rows.shape[1:]] * len(rows))
                yield rows.astype(dtype, casting="same_kind").tobytes()

    values: Array = spooled(pieces()).view(dtype)
    if len(set(shapes)) == 1:
        return values.reshape(len(shapes), *shapes[0])
    parts = np.split(values, np.cumsum([*map(math.prod, shapes)])[:-1])
    return np.fromiter(map(np.reshape, parts, shapes), object)
