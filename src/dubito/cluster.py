"""Reaching the workers of a Dask cluster."""

import warnings
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

from dubito.errors import DubitoWarning, InputError

_CONNECT_SECONDS = 10


@contextmanager
def cluster(scheduler: Any) -> Iterator[Executor]:
    """From an address, or a client that stays open. Dask hands a lost worker's tasks to another."""
    if not isinstance(scheduler, str):
        executor = _executor(scheduler)
        try:
            yield executor
        except BaseException:
            executor.shutdown(wait=False)  # cancels the parts that are left
            raise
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
        yield _executor(client)


def _executor(client: Any) -> Executor:
    if not client.nthreads():  # no error, since an adaptive cluster starts with none
        message = "The Dask scheduler has no workers yet. Its work will wait: run `dask worker`."
        warnings.warn(message, DubitoWarning, stacklevel=2)
    executor: Executor = client.get_executor(pure=False)
    return executor
