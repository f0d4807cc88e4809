"""Reading a PyTorch `Dataset` or `DataLoader` once, into arrays. PyTorch is not imported here."""

import copy
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import chain, pairwise, starmap
from operator import eq
from typing import Any

import numpy as np

from dubito.arrays import Array, spooled
from dubito.data.frames import Bytes, as_array, as_numbers, is_tensor
from dubito.errors import InputError, listed

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_BATCH_SIZE = 64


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
        values = _concatenated(inputs())
    if values.dtype == np.uint8 and not are_pictures:
        values = values.view(Bytes)
    return values, np.concatenate(targets) if y is None and targets else as_array(y)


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


def _concatenated(batches: Iterator[Array]) -> Array:
    """The batches end to end, on disk if they are large."""
    if (first := next(batches, None)) is None:
        raise InputError("The Dataset or DataLoader gave no rows.")
    shape, rows = first.shape[1:], 0

    def as_bytes(batch: Array) -> bytes:
        nonlocal rows
        if batch.shape[1:] != shape or batch.dtype.kind not in "fiub":
            raise InputError(
                f"Row {rows + 1:,} is {batch.dtype} of shape {batch.shape[1:]}, and the first "
                f"has shape {shape}. Give numbers, padded or resized to one shape."
            )
        rows += len(batch)
        return batch.astype(first.dtype, casting="same_kind").tobytes()

    return spooled(map(as_bytes, chain([first], batches))).view(first.dtype).reshape(rows, *shape)
