"""Serial, local and Dask executors. Workers import this before NumPy, so it must stay light."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import ParamSpec, TypeVar

from dubito.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
_CONNECT_SECONDS = 10


class SerialExecutor(Executor):
    """Does each task in the caller's thread, as it is submitted."""

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


def local_processes(workers: int | None = None) -> Executor:
    """Processes of one thread each: one for each core, unless told."""
    if workers is None and hasattr(os, "sched_getaffinity"):
        workers = len(os.sched_getaffinity(0))
    # Forking is not safe once PyTorch or ONNX Runtime has started threads.
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)


@contextmanager
def cluster(address: str) -> Iterator[Executor]:
    """The workers of a running Dask scheduler. It hands a lost worker's tasks to another."""
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("A scheduler needs Dask: pip install 'dubito[cluster]'.") from error
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}: {error}. Start one with `dask scheduler`."
        ) from error
    with client:
        yield client.get_executor(pure=False)


def subtask_executor() -> Executor | None:
    """Within a Dask task, an executor for its subtasks. Elsewhere, None."""
    if (distributed := sys.modules.get("distributed")) is None:
        return None
    try:
        distributed.get_worker()
    except ValueError:
        return None
    return _SubtaskExecutor(distributed.get_client().get_executor(pure=False), distributed.secede)


class _SubtaskExecutor(Executor):
    """Frees the task's worker thread at the first subtask, which could otherwise deadlock."""

    def __init__(self, workers: Executor, secede: Callable[[], None]) -> None:
        self._workers, self._secede = workers, cache(secede)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        self._secede()
        return self._workers.submit(fn, *args, **kwargs)


def _start_worker() -> None:
    os.environ.update(dict.fromkeys(_THREAD_LIMITS, "1"))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # else after Ctrl-C it would take the next task
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A command that is killed cannot stop its workers, and nobody would read their results."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
