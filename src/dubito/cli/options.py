"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only results, warnings and errors.")]
PositiveLabel = Annotated[
    str | None,
    Option(metavar="LABEL", help="Of two labels, the one that F1 and the plots are about."),
]
Effort = Annotated[str, Option(metavar="NAME", help="quick, standard, thorough or paper.")]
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
PerClass = Annotated[bool, Option("--per-class", help="Keep the coverage for each class.")]
MaxError = Annotated[
    float | None,
    Option(metavar="SHARE", help="Most errors allowed among accepted rows (classification)."),
]
MaxWidth = Annotated[
    float | None,
    Option(metavar="WIDTH", help="Refer rows whose interval is wider than this (regression)."),
]

# How to read a table. None means that it is worked out from the file.
Separator = Annotated[
    str | None, Option(metavar="CHAR", help="What separates cells, such as ';' or tab.")
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The text encoding, such as utf-8 or cp1252.")
]
Header = Annotated[
    bool | None, Option("--header/--no-header", help="Whether the first row names the columns.")
]
Decimal = Annotated[str | None, Option(metavar="CHAR", help="The decimal mark: '.' or ','.")]
DateOrder = Annotated[
    str | None, Option(metavar="ORDER", help="How to read 01/02/2024: dmy or mdy.")
]
Sheet = Annotated[str | None, Option(metavar="NAME", help="Which sheet of a workbook to read.")]
