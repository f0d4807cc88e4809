"""Running a suite by its name: what `dubito bench` does, for use from Python too."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from pathlib import Path

from dubito.atomic import check_writable
from dubito.errors import InputError, TrainingError
from dubito_bench.harness.executors import local_processes
from dubito_bench.harness.page import records_path, write_suite
from dubito_bench.harness.results import Results
from dubito_bench.harness.runner import Runner, select
from dubito_bench.harness.suite import SCHEDULES, Run, Schedule, Workspace
from dubito_bench.public.folder import DataFolder, cache_folder
from dubito_bench.registry import load_suite

FilePath = str | os.PathLike[str]


def chosen_runs(
    name: str, schedule: Schedule, only: Sequence[str] = (), seeds: int | None = None
) -> list[Run]:
    """The suite's runs that match any pattern of `only`, among its first `seeds`."""
    if schedule not in SCHEDULES:
        raise InputError(f"The schedule is {schedule!r}. Choose from {', '.join(SCHEDULES)}.")
    runs = list(load_suite(name).runs(schedule))
    for pattern in only:
        if not select(runs, [pattern]):
            raise InputError(
                f"No run of {name} matches {pattern!r}. See them with: dubito bench {name} --list"
            )
    return select(runs, only, seeds)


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
    runs, path = chosen_runs(name, schedule, only, seeds), records_path(_made(out), name)
    check_writable(path)
    if not again:
        runs = Results.read(path, schedule).unfinished(runs)
    tell(f"{name}, {schedule} schedule: {len(runs)} runs to do.")
    if not runs:
        tell(f"These figures are from {path}. To measure afresh, add --again or another --out.")
    folder = DataFolder.of(data)
    lacking = folder.provide({need for run in runs for need in run.needs}, tell)
    for reason in lacking.values():
        tell(reason)
    possible, failed = [run for run in runs if lacking.keys().isdisjoint(run.needs)], []
    if possible:
        kept_in = _made(work or os.environ.get("DUBITO_WORK") or cache_folder() / "work")
        workspace = Workspace(folder.path, kept_in)
        with nullcontext(executor) if executor else local_processes() as workers:
            failed = Runner(workers, workspace, schedule, path, tell).run(possible)
    tables = write_suite(path.parent, name, load_suite(name), schedule)
    resume = f"Finished runs are kept in {path}" + (
        "; choose the others with --only." if again else ", so the same command tries the others."
    )
    if failed:
        raise TrainingError(f"These runs of {name} failed: {', '.join(failed)}. {resume}")
    if lacking:
        raise InputError(
            f"{len(runs) - len(possible)} runs of {name} lack {', '.join(lacking)}. "
            f"{next(iter(lacking.values()))} {resume}"
        )
    return tables


def _made(folder: FilePath) -> Path:
    path = Path(folder).expanduser().resolve()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {folder}: {error.strerror}. Name another.") from error
    return path
