"""The options of `dubito bench`. The package `dubito_bench` does the work."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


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
    from dubito_bench import command  # slow to import, and no other command needs it

    command.bench(
        suite,
        data,
        out,
        work,
        schedule,
        only or (),
        seeds,
        again,
        listing,
        workers,
        scheduler,
        page,
    )
