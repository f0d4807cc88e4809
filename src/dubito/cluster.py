"""Reaching the workers of a Dask cluster."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

from dubito.errors import InputError

_CONNECT_SECONDS = 10


@contextmanager
def cluster(scheduler: Any) -> Iterator[Executor]:
    """From an address, or a client that stays open. Dask hands a lost worker's tasks to another."""
    if not isinstance(scheduler, str):
        yield scheduler.get_executor(pure=False)
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("A scheduler needs Dask: pip install 'dubito[cluster]'.") from error
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {scheduler}: {error}. Start one with `dask scheduler`."
        ) from error
    with client:
        yield client.get_executor(pure=False)
