"""Running a suite: choose the runs that its records lack, execute them, and write its report."""

import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, as_completed
from contextlib import nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from threadpoolctl import threadpool_limits

from dubito.atomic import check_writable
from dubito.errors import InputError, TrainingError
from dubito_bench.downloads import DataFolder, cache_folder
from dubito_bench.executors import SerialExecutor, local_processes
from dubito_bench.page import records_path, write_suite
from dubito_bench.results import Record, Results, commit, hardware, jsonable
from dubito_bench.suite import SCHEDULES, Run, Schedule, Workspace
from dubito_bench.suites import load_suite

FilePath = str | os.PathLike[str]


def select_runs(
    name: str, schedule: Schedule, only: Sequence[str] = (), seeds: int | None = None
) -> list[Run]:
    """The suite's runs that match any pattern of `only`, among its first `seeds`.

    Earlier seeds come first. A pattern matches whole labels in a row: `auto`, `yacht/auto` and
    `y*/auto/0` all match `standard/yacht/auto/0`.
    """
    if schedule not in SCHEDULES:
        raise InputError(f"The schedule is {schedule!r}. Choose from {', '.join(SCHEDULES)}.")
    runs = list(load_suite(name).runs(schedule))
    for pattern in only:
        if not any(_matches(run, pattern) for run in runs):
            raise InputError(
                f"No run of {name} matches {pattern!r}. See them with: dubito bench {name} --list"
            )
    runs = [run for run in runs if not only or any(_matches(run, pattern) for pattern in only)]
    return sorted((run for run in runs if seeds is None or run.seed < seeds), key=lambda r: r.seed)


def run_suite(
    name: str,
    *,
    out: FilePath = "results",
    data: FilePath | None = None,
    work: FilePath | None = None,
    schedule: Schedule = "reduced",
    executor: Executor | None = None,
    only: Sequence[str] = (),
    seeds: int | None = None,
    again: bool = False,
    tell: Callable[[str], None] = lambda message: None,
) -> str:
    """Do the runs that `out` lacks, write the tables and plots there, and return the tables.

    The options are those of `dubito bench`. Without an `executor`, runs go to local processes.
    """
    runs, path = select_runs(name, schedule, only, seeds), records_path(_ensure_folder(out), name)
    check_writable(path)
    if not again:
        runs = Results.read(path, schedule).unfinished(runs)
    unset = {run.variable for run in runs if run.variable and run.variable not in os.environ}
    for variable in sorted(unset):
        tell(f"The runs that need {variable} are left out, since it is not set.")
    runs = [run for run in runs if run.variable not in unset]
    tell(f"{name}, {schedule} schedule: {len(runs)} runs to do.")
    if not runs:
        tell(f"These figures are from {path}. To measure afresh, add --again or another --out.")
    folder = DataFolder.of(data)
    unavailable = folder.provide({need for run in runs for need in run.needs}, tell)
    for reason in unavailable.values():
        tell(reason)
    possible, failed = [run for run in runs if unavailable.keys().isdisjoint(run.needs)], []
    if possible:
        work_folder = _ensure_folder(
            work or os.environ.get("DUBITO_WORK") or cache_folder() / "work"
        )
        workspace = Workspace(folder.path, work_folder)
        with nullcontext(executor) if executor else local_processes() as workers:
            failed = Runner(workers, workspace, schedule, path, tell).run(possible)
    tables = write_suite(path.parent, name, load_suite(name), schedule)
    resume = f"Finished runs are kept in {path}" + (
        "; choose the others with --only." if again else ", so the same command tries the others."
    )
    if failed:
        raise TrainingError(f"These runs of {name} failed: {', '.join(failed)}. {resume}")
    if unavailable:
        raise InputError(
            f"{len(runs) - len(possible)} runs of {name} lack {', '.join(unavailable)}. "
            f"{next(iter(unavailable.values()))} {resume}"
        )
    return tables


def _ensure_folder(folder: FilePath) -> Path:
    path = Path(folder).expanduser().resolve()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {folder}: {error.strerror}. Name another.") from error
    return path


def execute(run: Run, schedule: Schedule, workspace: Workspace) -> Record:
    """Do one run, in whatever process this is."""
    revision, began = commit(), time.perf_counter()
    with threadpool_limits(1):
        figures = run.measure(workspace, run.seed, **run.settings)
    return Record(
        name=run.name,
        schedule=schedule,
        labels=dict(run.labels),
        seed=run.seed,
        settings=jsonable(run.settings),
        commit=revision,
        hardware=hardware(),
        seconds=round(time.perf_counter() - began, 1),
        figures=jsonable(figures),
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
                self.tell(f"{heading} failed: {_error_message(error)}")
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
                future = executor.submit(execute, run, self.schedule, self.workspace)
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


def _error_message(error: BaseException) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is missing. Run: pip install 'dubito[bench]'."
    if isinstance(error, BrokenExecutor | CancelledError):
        return "the workers were lost. If memory ran out, use fewer of them."
    return "\n" + "".join(traceback.format_exception(error)).rstrip()
