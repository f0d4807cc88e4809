"""Arguments and options that several commands share."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dubito.cli.costs import read_costs
from dubito.cli.files import Counted
from dubito.cli.roles import Roles
from dubito.data.vocabulary import as_markers
from dubito.errors import InputError
from dubito.io.tables import ReadOptions

Command = Callable[..., None]

ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A file that `dubito fit` wrote.")]
Data = Annotated[
    str,
    Argument(
        metavar="DATA",
        help="A table: CSV, TSV, .gz, Parquet, xlsx or JSON Lines, or - for standard input. "
        "Or images: a folder, a table of paths, .npz or idx.",
    ),
]
ModelOutput = Annotated[
    Path, Option("--output", "-o", metavar="MODEL", help="Where to write the model.")
]
KnownTarget = Annotated[
    str | None,
    Option(metavar="COL", help="The column of true answers, if its name differs from the fit's."),
]
Report = Annotated[Path | None, Option(metavar="FILE", help="Also write an HTML report.")]
ContactSheet = Annotated[
    bool,
    Option("--contact-sheet", help="Show the strangest and the most wrong images in --report."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only results, warnings and errors.")]
PositiveLabel = Annotated[
    str | None,
    Option(metavar="LABEL", help="Of two labels, the one that F1 and the plots are about."),
]
Effort = Annotated[str, Option(metavar="NAME", help="quick, standard, thorough or paper.")]
Jobs = Annotated[int | None, Option(metavar="N", help="Cores for training.")]
Seed = Annotated[int | None, Option(metavar="N", help="One seed gives one model.")]
TimeLimit = Annotated[
    float | None, Option(metavar="SECONDS", help="Shorten the plan to finish in this time.")
]

# How to decide. None means the model's own setting.
Coverage = Annotated[
    float | None,
    Option(metavar="SHARE", help="Share of sets or intervals that should hold the truth."),
]
FalseAlarm = Annotated[
    float | None,
    Option(metavar="SHARE", help="Share of ordinary rows that may be called unfamiliar."),
]


def decisions(
    coverage: Coverage = None,
    false_alarm: FalseAlarm = None,
    per_class: Annotated[
        bool, Option("--per-class", help="Keep the coverage for each class.")
    ] = False,
    max_error: Annotated[
        float | None,
        Option(metavar="SHARE", help="Most errors allowed among accepted rows (classification)."),
    ] = None,
    max_width: Annotated[
        float | None,
        Option(metavar="WIDTH", help="Refer rows whose interval is wider than this (regression)."),
    ] = None,
    costs: Annotated[
        list[str] | None,
        Option(
            metavar="LABEL=COST",
            help="The cost of mistaking a true label, as in bad=8,good=1. "
            "Or a CSV file of true by decided labels.",
        ),
    ] = None,
    refer_cost: Annotated[
        float | None,
        Option(metavar="COST", help="Refer the rows whose expected cost is above this."),
    ] = None,
) -> dict[str, Any]:
    """The arguments of `Model.policy`."""
    return {
        "coverage": coverage,
        "false_alarm": false_alarm,
        "per_class": per_class,
        "max_error": max_error,
        "max_width": max_width,
        "costs": read_costs(costs) if costs else None,
        "refer_cost": refer_cost,
    }


Quantiles = Annotated[
    str | None,
    Option(metavar="LEVELS", help="Add a regressor's quantiles, as in 0.05,0.5,0.95."),
]


def counting(
    weight: Annotated[
        str | None, Option(metavar="COL", help="The weight of each row. By default, the fit's.")
    ] = None,
    unweighted: Annotated[
        bool, Option("--unweighted", help="Count each row once, though the fit had weights.")
    ] = False,
    group: Annotated[
        str | None, Option(metavar="COL", help="Rows that count as one. By default, the fit's.")
    ] = None,
) -> Counted:
    """How rows with targets are to count."""
    if unweighted and weight is not None:
        raise InputError("Give --weight or --unweighted, but not both.")
    return Counted(1 if unweighted else weight, group)


def levels(text: str | None) -> list[float]:
    """From the text of `--quantiles`."""
    try:
        return [] if text is None else [float(level) for level in text.split(",")]
    except ValueError:
        raise InputError(f"--quantiles takes levels, as in 0.05,0.5,0.95, not {text!r}.") from None


def roles(
    target: Annotated[
        str | None,
        Option(metavar="COL", help="The column to predict. Labelled images need none."),
    ] = None,
    task: Annotated[
        str, Option(metavar="NAME", help="classification, regression, or auto to go by the target.")
    ] = "auto",
    column_types: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=KIND",
            help="Read a column as number, category, date, id or ignore. Can be repeated.",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="COL", help="Leave a column out. Can be repeated.")
    ] = None,
    group: Annotated[
        str | None,
        Option(metavar="COL", help="Rows that share this, such as a patient, are never split up."),
    ] = None,
    weight: Annotated[str | None, Option(metavar="COL", help="The weight of each row.")] = None,
    time: Annotated[
        str | None,
        Option(metavar="COL", help="When each row happened. The latest validate and calibrate."),
    ] = None,
) -> Roles:
    """What each column is for."""
    return Roles(target, task, group, weight, ignore or [], column_types or [], time)


def reading(
    separator: Annotated[
        str | None, Option(metavar="CHAR", help="What separates cells, such as ';' or tab.")
    ] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The text encoding, such as utf-8 or cp1252.")
    ] = None,
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether the first row names the columns.")
    ] = None,
    decimal: Annotated[
        str | None, Option(metavar="CHAR", help="The decimal mark: '.' or ','.")
    ] = None,
    date_order: Annotated[
        str | None, Option(metavar="ORDER", help="How to read 01/02/2024: dmy or mdy.")
    ] = None,
    sheet: Annotated[
        str | None, Option(metavar="NAME", help="Which sheet of a workbook to read.")
    ] = None,
    missing: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="A marker for a gap, as in --missing=-200. Can be repeated."),
    ] = None,
) -> ReadOptions:
    """How to read a table. None means that it is worked out from the file."""
    return ReadOptions(
        separator=separator,
        encoding=encoding,
        header=header,
        decimal=decimal,
        date_order=date_order,
        sheet=sheet,
        missing=as_markers(missing or ()),
    )


def grouping(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """In place of each named parameter, give a command the flags of the function that makes it."""
    flags = {name: signature(group).parameters for name, group in groups.items()}

    def with_flags(command: Command) -> Command:
        @wraps(command)
        def run(*arguments: Any, **given: Any) -> None:
            for name, group in groups.items():
                given[name] = group(
                    **{flag: given.pop(flag) for flag in given.keys() & flags[name]}
                )
            command(*arguments, **given)

        parameters = [
            flag.replace(kind=Parameter.KEYWORD_ONLY)
            for name, own in signature(command).parameters.items()
            for flag in (flags[name].values() if name in flags else [own])
        ]
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {flag.name: flag.annotation for flag in parameters}
        return run

    return with_flags
