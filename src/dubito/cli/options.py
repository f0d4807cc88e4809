"""Arguments and options that several commands share, and the files that they name."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from typer import Argument, Option

from dubito.data.cells import as_markers
from dubito.data.encoded import Schema
from dubito.data.targets import Target
from dubito.errors import InputError
from dubito.io.datasets import Dataset, holds_images, read_dataset
from dubito.io.tables import ReadOptions, find_column
from dubito.runtime.labelled import Counting, column_in

# A label may hold commas and equals signs, so a pair ends only at a number.
_PAIR = re.compile(r"(.+?)=\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(?:,\s*|$)", re.DOTALL)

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
CsvOutput = Annotated[
    Path | None,
    Option("--output", "-o", metavar="FILE", help="Write here, not to standard output."),
]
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
    """The arguments of `Model.policy`. None means the model's own setting."""
    return {
        "coverage": coverage,
        "false_alarm": false_alarm,
        "per_class": per_class,
        "max_error": max_error,
        "max_width": max_width,
        "costs": _costs(costs) if costs else None,
        "refer_cost": refer_cost,
    }


def _costs(values: Sequence[str]) -> pd.Series | pd.DataFrame:
    """The cost of mistaking each label, or the table of true by decided labels in one file."""
    if len(values) == 1 and "=" not in values[0] and Path(values[0]).is_file():
        try:
            table = pd.read_csv(values[0], dtype=str, keep_default_na=False, skipinitialspace=True)
            return table.set_index(table.columns[0]).astype(float)
        except ValueError as error:
            raise InputError(
                f"Cannot read costs from {values[0]}: {error}. Give a CSV file with the decided "
                "labels in its first row, the true labels in its first column, and a number in "
                "every other cell."
            ) from error
    for value in values:
        if not value or _PAIR.sub("", value):
            raise InputError(
                "--costs takes LABEL=COST, as in bad=8,good=1, or one CSV file that exists, "
                f"not {value!r}."
            )
    labels, costs = zip(*(pair for value in values for pair in _PAIR.findall(value)), strict=True)
    return pd.Series(list(map(float, costs)), index=list(labels))


@dataclass(frozen=True)
class Labelling:
    """Where rows for a fitted model have their true answers, weights and groups."""

    target: Annotated[
        str | None,
        Option(metavar="COL", help="The column of true answers, if it is not named as in the fit."),
    ] = None
    weight: Annotated[
        str | None, Option(metavar="COL", help="The weight of each row. By default, the fit's.")
    ] = None
    unweighted: Annotated[
        bool, Option("--unweighted", help="Count each row once, though the fit had weights.")
    ] = False
    group: Annotated[
        str | None, Option(metavar="COL", help="Rows that count as one. By default, the fit's.")
    ] = None

    def __post_init__(self) -> None:
        if self.unweighted and self.weight is not None:
            raise InputError("Give --weight or --unweighted, but not both.")

    def rows(self, dataset: Dataset, target: Target, counting: Counting) -> tuple[Any, ...]:
        """`X`, `y`, `sample_weight` and `groups`."""
        name = (dataset.target or target.name) if self.target is None else self.target
        if name is None:
            raise InputError("The model does not know its target's name. Give it with --target.")
        try:
            y = find_column(dataset.columns, name)
        except InputError as error:
            raise InputError(f"{error} Name the column of true answers with --target.") from error

        def column(given: str | None, of_fit: str | None) -> pd.Series | None:
            table = dataset.columns
            return column_in(table, of_fit) if given is None else find_column(table, given)

        weights = 1 if self.unweighted else column(self.weight, counting.weight_column)
        return dataset.X, y, weights, column(self.group, counting.group_column)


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


def read_foreign(source: str, reading: ReadOptions, schema: Schema) -> Any:
    """Rows that need no target. The options for reading may be meant for the other source alone."""
    options = ReadOptions() if holds_images(source) else reading
    return read_dataset(source, options, schema=schema, labelled=False).X


def check_sources(data: str, other: str | None, flag: str) -> None:
    """Refuse a second source that cannot be read, before the first has cost any time."""
    if data == other == "-":
        raise InputError(f"Standard input can be read only once. Give {flag} a file.")
    if other not in (None, "-") and not Path(str(other)).expanduser().exists():
        raise InputError(f"There is no file {other}. Check the path after {flag}.")


def check_contact_sheet(is_asked: bool, report: Path | None) -> None:
    """Refuse a contact sheet that has nowhere to go."""
    if is_asked and report is None:
        raise InputError("--contact-sheet is a part of the report. Add --report FILE.")


def grouping(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """In place of each named parameter, give a command the flags of its function or dataclass."""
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
