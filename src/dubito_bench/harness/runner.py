"""Doing the runs that a suite's records lack."""

import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, as_completed
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from threadpoolctl import threadpool_limits

from dubito.errors import InputError
from dubito_bench.harness import provenance
from dubito_bench.harness.executors import SerialExecutor, local_processes
from dubito_bench.harness.results import Record, plain
from dubito_bench.harness.suite import Run, Schedule, Workspace


def select(runs: Iterable[Run], only: Sequence[str] = (), seeds: int | None = None) -> list[Run]:
    """The runs that match any pattern, among the first `seeds`. Earlier seeds come first.

    A pattern matches whole labels in a row: `auto`, `yacht/auto` and `y*/auto/0` all match
    `standard/yacht/auto/0`.
    """
    chosen = [run for run in runs if seeds is None or run.seed < seeds]
    if only:
        chosen = [run for run in chosen if any(_matches(run, pattern) for pattern in only)]
    return sorted(chosen, key=lambda run: run.seed)


def perform(run: Run, schedule: Schedule, workspace: Workspace) -> Record:
    """Do one run, in whatever process this is."""
    commit, began = provenance.commit(), time.perf_counter()
    with threadpool_limits(1):
        figures = run.measure(workspace, run.seed, **run.settings)
    return Record(
        name=run.name,
        schedule=schedule,
        labels=dict(run.labels),
        seed=run.seed,
        settings=plain(run.settings),
        commit=commit,
        hardware=provenance.hardware(),
        seconds=round(time.perf_counter() - began, 1),
        figures=plain(figures),
    )


@dataclass(frozen=True)
class Runner:
    """Sends runs to an executor, and adds each record to `path` as soon as it arrives."""

    executor: Executor
    workspace: Workspace
    schedule: Schedule
    path: Path
    tell: Callable[[str], None]

    def run(self, runs: Sequence[Run]) -> list[str]:
        """The names of the runs that failed. One failure does not stop the others."""
        failed = []
        for done, (run, future) in enumerate(self._outcomes(runs), start=1):
            heading = f"[{done}/{len(runs)}] {run.name}"
            error = CancelledError() if future.cancelled() else future.exception()
            if error is None:
                future.result().append_to(self.path)
                self.tell(f"{heading}: {future.result().seconds:,.0f} s")
            else:
                failed.append(run.name)
                self.tell(f"{heading} failed: {_explained(error)}")
        return failed

    def _outcomes(self, runs: Sequence[Run]) -> Iterator[tuple[Run, Future[Record]]]:
        yield from self._on(self.executor, [run for run in runs if not run.alone])
        is_serial = isinstance(self.executor, SerialExecutor)
        for run in (run for run in runs if run.alone):
            with self.executor if is_serial else local_processes(1) as quiet:
                yield from self._on(quiet, [run])

    def _on(self, executor: Executor, runs: Sequence[Run]) -> Iterator[tuple[Run, Future[Record]]]:
        pending: dict[Future[Record], Run] = {}
        try:
            for run in runs:
                future = executor.submit(perform, run, self.schedule, self.workspace)
                if future.done():
                    yield run, future
                else:
                    pending[future] = run
            for future in as_completed(pending):
                yield pending[future], future
        finally:  # after Ctrl-C, nothing more should start
            for future in pending:
                future.cancel()


def _matches(run: Run, pattern: str) -> bool:
    parts, wanted = run.name.split("/"), pattern.split("/")
    starts = range(len(parts) - len(wanted) + 1)
    return any(all(map(fnmatchcase, parts[start:], wanted)) for start in starts)


def _explained(error: BaseException) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, BrokenExecutor | CancelledError):
        return "the workers were lost. If memory ran out, use fewer of them."
    return "\n" + "".join(traceback.format_exception(error)).rstrip()
