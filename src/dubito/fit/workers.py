"""Independent parts of a fit, on this machine's other cores or on a cluster.

A part's result depends on its name and the seed, and not on where it runs.
"""

import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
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
        pool = ProcessPoolExecutor(count, env={"OMP_NUM_THREADS": "1"})
        run.helpers = [(pool, pool.submit(warm_up, module)) for _ in range(count)]
        try:
            yield
        finally:
            run.helpers = []
            pool.shutdown(kill_workers=True)


def warm_up(module: str) -> None:
    """Load all that a first training would, which takes seconds."""
    import_module(module)
    torch.optim.Adam([torch.zeros(1)])  # the first optimiser loads a good deal more


def _run_each(
    problem: Problem, run: Run, parts: Mapping[str, Part[T]], time_share: float
) -> list[T]:
    at_once = 1 + len(run.helpers)
    share = time_share / -(-len(parts) // at_once)
    remote = _Remote[T](
        # A client cannot be sent, and the copy leaves the cached tensors behind.
        replace(problem, options=replace(problem.options, scheduler=None)),
        Run(run.seed, Silent(), run.checkpoints),
        share * (run.deadline - time.monotonic()),
        default_device(),
        torch.get_num_threads(),
    )
    sent = {name: Future[tuple[T, list[str]]]() for name in parts}
    waiting, results = deque(parts.items()), dict[str, T]()
    if run.executor is not None:
        sent = {name: run.executor.submit(remote.call, name, part) for name, part in waiting}
        waiting.clear()
        run.has_used_executor = True

    def feed(pool: Executor, is_ready: Future[Any]) -> None:
        if is_ready.exception() is None:  # else this process does the work alone
            for name, part in _taken(waiting):
                try:
                    sent[name].set_result(pool.submit(remote.call, name, part).result())
                except BaseException as error:  # the fit's own thread deals with it
                    sent[name].set_exception(error)
                    return

    # This process works too, so it need not wait for a helper that is still starting.
    for helper in run.helpers:
        Thread(target=feed, args=helper, daemon=True).start()
    try:
        for i, (name, part) in enumerate(_taken(waiting)):
            results[name] = part(problem, run, name, share / max(1 - i * share, share))
    finally:
        waiting.clear()
    for name in (name for name in parts if name not in results):
        try:
            results[name], notes = sent[name].result()
        except BrokenExecutor:  # killed, perhaps for want of memory
            run.progress.note(f"A worker process died, so this one took over its part: {name}.")
            results[name], notes = parts[name](problem, run, name, share), []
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
    seconds: float  # not a deadline, since clocks differ between machines
    device: torch.device
    threads: int

    def call(self, name: str, part: Part[T]) -> tuple[T, list[str]]:
        run = replace(self.run, deadline=time.monotonic() + self.seconds, notes=[])
        with torch_settings(self.device, self.threads), threadpool_limits(self.threads):
            return part(self.problem, run, name, 1.0), run.notes
