"""`dubito bench`: the papers' experiments. What it needs is imported only when it is called."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Argument, Option

from dubito.atomic import write_atomically
from dubito.cli.messages import answer, tell
from dubito.display import aligned
from dubito.errors import InputError, TrainingError

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from dubito_bench.harness.suite import Run, Schedule


def bench(
    suite: Annotated[
        str,
        Argument(
            metavar="SUITE",
            help="mnist, cifar10, tables, uci, toy, ablations, or another that `all --list` "
            "shows; `all`; or `figures`, to write the page of figures from the results.",
        ),
    ],
    data: Annotated[
        Path | None,
        Option(metavar="DIR", help="The public sets. Else DUBITO_DATA, or they are downloaded."),
    ] = None,
    out: Annotated[Path, Option(metavar="DIR", help="Where results are kept.")] = Path("results"),
    work: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where fitted models are kept. Else DUBITO_WORK, or a cache."),
    ] = None,
    schedule: Annotated[
        str, Option(metavar="NAME", help="reduced, for two cores, or paper, as published.")
    ] = "reduced",
    only: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Only runs such as 'auto' or 'yacht/*/0'. Repeatable."),
    ] = None,
    seeds: Annotated[
        int | None, Option(metavar="N", min=1, help="Only the first N seeds or splits.")
    ] = None,
    again: Annotated[bool, Option("--again", help="Do finished runs too.")] = False,
    listing: Annotated[bool, Option("--list", help="List the runs, and do none.")] = False,
    workers: Annotated[
        int | None,
        Option(metavar="N", min=0, help="Local processes; one a core by default, 0 for serial."),
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Send the runs to this Dask scheduler.")
    ] = None,
    page: Annotated[Path, Option(metavar="FILE", help="What `figures` writes.")] = Path(
        "docs/figures.md"
    ),
) -> None:
    """Run the papers' experiments, and write tables and plots. Finished runs are kept."""
    from dubito_bench.registry import NAMES
    from dubito_bench.running import chosen_runs, run_suite

    if suite == "figures":
        if listing or again or only or seeds:
            raise InputError("`figures` has no runs to list or choose. Name a suite, or `all`.")
        _write_page(out, page)
        return
    if suite == "all" and only:
        raise InputError("--only chooses among the runs of one suite. Name that suite.")
    if scheduler is not None and workers is not None:
        raise InputError("--workers counts local processes. Leave it out with --scheduler.")
    asked = cast("Schedule", schedule)
    chosen = {
        name: chosen_runs(name, asked, only or (), seeds)
        for name in (NAMES if suite == "all" else [suite])
    }
    if listing:
        answer("\n\n".join(_listed(out, name, asked, runs) for name, runs in chosen.items()))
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
                    only=only or (),
                    seeds=seeds,
                    again=again,
                    tell=tell,
                )
            answer(tables)
        except (InputError, TrainingError) as failure:  # the other suites may yet work
            failures.append(failure)
    if failures:
        raise type(failures[0])("\n".join(dict.fromkeys(map(str, failures))))


def _executor(workers: int | None, scheduler: str | None) -> "AbstractContextManager[Executor]":
    from dubito_bench.harness.executors import SerialExecutor, cluster, local_processes

    if scheduler is not None:
        return cluster(scheduler)
    return SerialExecutor() if workers == 0 else local_processes(workers)


def _listed(out: Path, name: str, schedule: "Schedule", runs: "list[Run]") -> str:
    from dubito_bench.harness.page import records_path
    from dubito_bench.harness.results import Results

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
    from dubito_bench.harness.page import figures_page, records_path, write_suite
    from dubito_bench.harness.results import Results
    from dubito_bench.harness.suite import SCHEDULES
    from dubito_bench.registry import NAMES, load_suite

    if not any(records_path(out, name).is_file() for name in NAMES):
        raise InputError(f"There are no results in {out}. Give their folder as --out.")
    suites = {name: load_suite(name) for name in NAMES}
    for name, suite in suites.items():
        for schedule in SCHEDULES:
            if Results.read(records_path(out, name), schedule):
                write_suite(out, name, suite, schedule)
    write_atomically(page, figures_page(out, suites, page.parent).encode())
    tell(f"Wrote {page}.")
