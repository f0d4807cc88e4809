"""Where a fit runs: its device and threads, this machine's other cores, or a cluster."""

import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Executor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from threading import Thread
from typing import Any, TypeVar

import joblib
import torch
from joblib.externals.loky import ProcessPoolExecutor
from threadpoolctl import threadpool_limits
from torch.backends import cudnn

from dubito.errors import InputError, warn
from dubito.fit.run import Run
from dubito.progress import Silent

T = TypeVar("T")

_MOST_PROCESSES = 8  # a rung has about so many parts, and each process holds a PyTorch
_CONNECT_SECONDS = 10


def choose_device(name: str, *, for_images: bool) -> torch.device:
    """`auto` is CUDA for images where there is one. A table's networks are too small to gain."""
    if name == "auto":
        return torch.device("cuda" if for_images and torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device is {name!r}, but PyTorch finds {torch.cuda.device_count()} CUDA devices. "
            "Use 'auto' or 'cpu', or install a CUDA build of PyTorch."
        )
    return device


def usable_cores(n_jobs: int | None) -> int:
    """Within what affinity and a container allow and, for None, `OMP_NUM_THREADS` too."""
    cores: int = joblib.cpu_count()
    if n_jobs is None:
        return min(cores, torch.get_num_threads())
    return n_jobs if n_jobs > 0 else max(1, cores + 1 + n_jobs)


@contextmanager
def torch_settings(device: torch.device, n_jobs: int | None) -> Iterator[None]:
    """Set PyTorch up for a fit whatever the caller had set, and put it back afterwards."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_num_threads(usable_cores(n_jobs))  # its own count ignores a container's quota
        torch.set_default_dtype(torch.float32)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":  # else cuDNN may sum in any order, and a seed would not repeat
            for flag, value in (("deterministic", True), ("benchmark", False)):
                stack.callback(setattr, cudnn, flag, getattr(cudnn, flag))
                setattr(cudnn, flag, value)
        if device != torch.get_default_device():  # the context slows every call a little
            stack.enter_context(device)
        yield


def run_each(run: Run, parts: Mapping[str, Callable[[Run], T]]) -> list[T]:
    """The results of independent parts, which share the time equally."""
    results = dict[str, T]()
    if run.executor is not None and len(parts) > 1:
        seconds = (run.deadline - time.monotonic()) / math.ceil(len(parts) / run.workers)
        there = partial(_remotely, torch.get_default_device(), torch.get_num_threads(), seconds)
        try:
            submit = run.executor.submit
            bare_run = partial(Run, run.seed, Silent(), run.checkpoints)
            futures = {name: submit(there, part, bare_run(name)) for name, part in parts.items()}
            for name, future in futures.items():
                results[name], notes = future.result()
                for note in notes:
                    run.note(note)
                run.progress.update(name, 1.0)
        except BrokenExecutor:  # killed, perhaps for want of memory
            run.progress.note("A worker process died, so this one takes over its work.")
    for name in [name for name in parts if name not in results]:
        # What one part saves or overspends, the rest share.
        results[name] = parts[name](run.part(name, 1 / (len(parts) - len(results))))
    return list(results.values())


def _remotely(
    device: torch.device, threads: int, seconds: float, part: Callable[[Run], T], run: Run
) -> tuple[T, list[str]]:
    """As the fit's own process would. Its time is in seconds, since machines' clocks differ."""
    with torch_settings(device, threads), threadpool_limits(threads):
        return part(replace(run, deadline=time.monotonic() + seconds)), run.notes


@contextmanager
def on_every_core(run: Run, cores: int) -> Iterator[Run]:
    """The run with a process on each core, unless it has a cluster.

    Each has one thread, as this one has meanwhile, so the number of cores changes no result.
    """
    with torch_settings(torch.get_default_device(), 1), threadpool_limits(1):
        # A daemon, such as a worker of multiprocessing's Pool, may have no children.
        if run.executor is not None or cores == 1 or multiprocessing.current_process().daemon:
            yield run
            return
        count, (theirs, ours) = min(cores, _MOST_PROCESSES), multiprocessing.Pipe(duplex=False)
        pool = ProcessPoolExecutor(count, initializer=_end_with, initargs=(theirs,))
        with theirs, ours:
            try:
                yield replace(run, executor=pool, workers=count)
            finally:
                pool.shutdown(kill_workers=True)


def _end_with(parent: Connection) -> None:
    """Nothing is ever sent, but the pipe closes when the parent ends, even if it is killed."""

    def watch() -> None:
        with suppress(EOFError, OSError):
            parent.recv_bytes()
        os._exit(1)

    Thread(target=watch, daemon=True).start()


@contextmanager
def cluster(scheduler: Any) -> Iterator[Executor]:
    """From an address, or a client that stays open. Dask hands a lost worker's tasks to another."""
    with ExitStack() as stack:
        is_address = isinstance(scheduler, str)
        client = stack.enter_context(_client(scheduler)) if is_address else scheduler
        if not client.nthreads():  # no error, since an adaptive cluster starts with none
            warn("The Dask scheduler has no workers yet. Its work will wait: run `dask worker`.")
        executor = client.get_executor(pure=False)
        stack.callback(executor.shutdown, wait=False)  # cancels the parts that are left
        yield executor


def _client(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("A scheduler needs Dask: pip install 'dubito[cluster]'.") from error
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}: {error}. Start one with `dask scheduler`."
        ) from error
