"""What `dubito bench` does. `dubito.cli.bench` declares its options."""

from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import cast

from dubito import InputError, TrainingError
from dubito.atomic import write_atomically
from dubito.cli.output import answer, tell
from dubito.display import aligned
from dubito.fit.workers import cluster
from dubito_bench.executors import SerialExecutor, local_processes
from dubito_bench.page import figures_page, records_path, write_suite
from dubito_bench.results import Results
from dubito_bench.running import run_suite, select_runs
from dubito_bench.suite import SCHEDULES, Run, Schedule
from dubito_bench.suites import NAMES, load_suite


def bench(
    suite: str,
    data: Path | None,
    out: Path,
    work: Path | None,
    schedule: str,
    only: Sequence[str],
    seeds: int | None,
    again: bool,
    listing: bool,
    workers: int | None,
    scheduler: str | None,
    page: Path,
) -> None:
    """Run or list a suite or `all`, or write the page of `figures`."""
    if suite == "figures":
        if listing or again or only or seeds:
            raise InputError("`figures` has no runs to list or choose. Name a suite, or `all`.")
        _write_page(out, page)
        return
    if suite == "all" and only:
        raise InputError("--only chooses among the runs of one suite. Name that suite.")
    if scheduler is not None and workers is not None:
        raise InputError("--workers counts local processes. Leave it out with --scheduler.")
    asked, names = cast("Schedule", schedule), NAMES if suite == "all" else [suite]
    chosen = {name: select_runs(name, asked, only, seeds) for name in names}
    if listing:
        answer("\n\n".join(_listing(out, name, asked, runs) for name, runs in chosen.items()))
        return
    failures = []
    for name in chosen:
        try:
            with _executor(workers, scheduler) as executor:
                tables = run_suite(
                    name,
                    out=out,
                    data=data,
                    work=work,
                    schedule=asked,
                    executor=executor,
                    only=only,
                    seeds=seeds,
                    again=again,
                    tell=tell,
                )
            answer(tables)
        except (InputError, TrainingError) as failure:  # the other suites may still work
            failures.append(failure)
    if failures:
        raise type(failures[0])("\n".join(dict.fromkeys(map(str, failures))))


def _executor(workers: int | None, scheduler: str | None) -> AbstractContextManager[Executor]:
    if scheduler is not None:
        return cluster(scheduler)
    return SerialExecutor() if workers == 0 else local_processes(workers)


def _listing(out: Path, name: str, schedule: Schedule, runs: list[Run]) -> str:
    to_do = Results.read(records_path(out, name), schedule).unfinished(runs)
    names = {run.name for run in to_do}
    rows = [
        (run.name, f"{run.minutes:,.1f} min", "to do" if run.name in names else "done")
        for run in runs
    ]
    return (
        f"{name}, {schedule} schedule: {len(to_do)} of {len(runs)} runs to do, "
        f"roughly {sum(run.minutes for run in to_do):,.0f} minutes of one core\n{aligned(rows)}"
    )


def _write_page(out: Path, page: Path) -> None:
    if not any(records_path(out, name).is_file() for name in NAMES):
        raise InputError(f"There are no results in {out}. Give their folder as --out.")
    suites = {name: load_suite(name) for name in NAMES}
    for name, suite in suites.items():
        for schedule in SCHEDULES:
            if Results.read(records_path(out, name), schedule):
                write_suite(out, name, suite, schedule)
    write_atomically(page, figures_page(out, suites, page.parent).encode())
    tell(f"Wrote {page}.")
