"""Independent parts of a fit, on this machine's other cores or on a cluster.

A part's result depends on its name and the seed, and not on where it runs.
"""

import math
import multiprocessing
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from multiprocessing.connection import Connection
from threading import Thread
from typing import Any, Generic, TypeVar

import torch
from joblib.externals.loky import ProcessPoolExecutor
from threadpoolctl import threadpool_limits

from dubito.fit.devices import torch_settings
from dubito.fit.problem import Problem
from dubito.fit.run import Run
from dubito.nn.inputs import default_device
from dubito.progress import Silent

T = TypeVar("T")

Part = Callable[[Problem, Run, str, float], T]
"""Called with its name, and its share of the time left."""

_MOST_PROCESSES = 7  # a round has about so many parts, and each process holds a PyTorch


def run_each(
    problem: Problem, run: Run, parts: Mapping[str, Part[T]], time_share: float
) -> list[T]:
    """Each part's result. Together they take `time_share` of the time left."""
    return run.once(", ".join(parts), lambda: _run_each(problem, run, parts, time_share))


@contextmanager
def on_every_core(run: Run, module: str, *, is_worthwhile: bool = True) -> Iterator[None]:
    """Starts a process on each other core. It takes parts once it has imported `module`.

    Each has one thread, as this one has meanwhile, so the number of cores changes no result.
    """
    with torch_settings(default_device(), 1), threadpool_limits(1):
        # A daemon, such as a worker of multiprocessing's Pool, may have no children.
        is_alone = run.cores == 1 or multiprocessing.current_process().daemon
        is_worthwhile &= default_device().type == "cpu" and not run.fallbacks
        if is_alone or run.executor is not None or not is_worthwhile:
            yield
            return
        count = min(run.cores - 1, _MOST_PROCESSES)
        theirs, ours = multiprocessing.Pipe(duplex=False)
        pool = ProcessPoolExecutor(
            count, initializer=_end_with, initargs=(theirs,), env={"OMP_NUM_THREADS": "1"}
        )
        run.helpers = [(pool, pool.submit(warm_up, module)) for _ in range(count)]
        try:
            yield
        finally:
            run.helpers = []
            pool.shutdown(kill_workers=True)
            ours.close()
            theirs.close()


def _end_with(parent: Connection) -> None:
    """Nothing is ever sent, but the pipe closes when the parent ends, even if it is killed."""

    def watch() -> None:
        with suppress(EOFError, OSError):
            parent.recv_bytes()
        os._exit(1)

    Thread(target=watch, daemon=True).start()


def warm_up(module: str) -> None:
    """Load all that a first training would, which takes seconds."""
    import_module(module)
    torch.optim.Adam([torch.zeros(1)])  # the first optimiser loads a good deal more


def _run_each(
    problem: Problem, run: Run, parts: Mapping[str, Part[T]], time_share: float
) -> list[T]:
    at_once, end = 1 + len(run.helpers), run.deadline_of(time_share)

    def deadline_among(count: int) -> float:
        """For one of so many parts. What an earlier part saves or overspends, the rest share."""
        now = time.monotonic()
        return now + (end - now) / math.ceil(count / at_once)

    def here(name: str, deadline: float) -> T:
        with run.allowing(deadline):
            return parts[name](problem, run, name, run.share_until(deadline))

    remote = _Remote[T](
        # A client cannot be sent, and the copy leaves the cached tensors behind.
        replace(problem, options=replace(problem.options, scheduler=None)),
        Run(run.seed, Silent(), run.checkpoints),
        default_device(),
        torch.get_num_threads(),
    )
    sent = {name: Future[tuple[T, list[str]]]() for name in parts}
    waiting, results = deque(parts), dict[str, T]()

    def there(executor: Executor, name: str, count: int) -> Future[tuple[T, list[str]]]:
        seconds = deadline_among(count) - time.monotonic()  # clocks differ between machines
        return executor.submit(remote.call, name, parts[name], seconds)

    if run.executor is not None:
        sent = {name: there(run.executor, name, len(parts)) for name in parts}
        waiting.clear()
        run.has_used_executor = True

    def feed(pool: Executor, is_ready: Future[Any]) -> None:
        if is_ready.exception() is None:  # else this process does the work alone
            for name in _taken(waiting):
                try:
                    sent[name].set_result(there(pool, name, 1 + len(waiting)).result())
                except BaseException as error:  # the fit's own thread deals with it
                    sent[name].set_exception(error)
                    return

    # This process works too, so it need not wait for a helper that is still starting.
    for helper in run.helpers:
        Thread(target=feed, args=helper, daemon=True).start()
    try:
        for name in _taken(waiting):
            results[name] = here(name, deadline_among(1 + len(waiting)))
    finally:
        waiting.clear()
    for name in (name for name in parts if name not in results):
        try:
            results[name], notes = sent[name].result()
        except BrokenExecutor:  # killed, perhaps for want of memory
            run.progress.note(f"A worker process died, so this one took over its part: {name}.")
            results[name], notes = here(name, deadline_among(len(parts) - len(results))), []
        for note in notes:
            run.note(note)
        run.progress.update(name, 1.0)
    return [results[name] for name in parts]


def _taken(waiting: deque[T]) -> Iterator[T]:
    """Several threads may take from one queue."""
    while True:
        try:
            yield waiting.popleft()
        except IndexError:
            return


@dataclass(frozen=True)
class _Remote(Generic[T]):
    """All that another process needs to run a part as this one would."""

    problem: Problem
    run: Run
    device: torch.device
    threads: int

    def call(self, name: str, part: Part[T], seconds: float) -> tuple[T, list[str]]:
        run = replace(self.run, deadline=time.monotonic() + seconds, notes=[])
        with (
            torch_settings(self.device, self.threads),
            threadpool_limits(self.threads),
            run.allowing(run.deadline),
        ):
            return part(self.problem, run, name, 1.0), run.notes
