"""The groups of flags that the commands take, and how their text becomes Python's arguments."""

import pkgutil
import re
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from typer import Argument, Option

from dubito.config import AUGMENTATIONS, METHODS, Config, FitOptions
from dubito.data.cells import as_markers
from dubito.data.encoded import Schema
from dubito.data.frames import find_column
from dubito.data.images import ImageSize
from dubito.data.kinds import with_exposure
from dubito.data.targets import Target, infer_task
from dubito.data.training import types_on_images
from dubito.errors import InputError, gist, listed
from dubito.io.datasets import Dataset, holds_images, read_dataset
from dubito.io.tables import ReadOptions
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
Effort = Annotated[str, Option(metavar="NAME", help="quick, standard, thorough or paper.")]
Jobs = Annotated[int | None, Option(metavar="N", help="Cores for training.")]
Seed = Annotated[int | None, Option(metavar="N", help="One seed gives one model.")]
TimeLimit = Annotated[
    float | None, Option(metavar="SECONDS", help="Shorten the plan to finish in this time.")
]


def grouping(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """In place of each named parameter, give a command the flags of its function or dataclass."""
    flags = {name: signature(group).parameters for name, group in groups.items()}

    def with_flags(command: Command) -> Command:
        @wraps(command)
        def run(**given: Any) -> None:
            for name, group in groups.items():
                given[name] = group(**{flag: given.pop(flag) for flag in flags[name]})
            command(**given)

        parameters = [
            flag.replace(kind=Parameter.KEYWORD_ONLY)
            for name, own in signature(command).parameters.items()
            for flag in (flags[name].values() if name in flags else [own])
        ]
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {flag.name: flag.annotation for flag in parameters}
        return run

    return with_flags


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


@dataclass(frozen=True)
class Roles:
    """What each column is for, with the names as the user typed them."""

    target: Annotated[
        str | None,
        Option(metavar="COL", help="The column to predict. Labelled images need none."),
    ] = None
    task: Annotated[
        str, Option(metavar="NAME", help="classification, regression, or auto to go by the target.")
    ] = "auto"
    column_types: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=KIND",
            help="Read a column as number, category, date, text, id or ignore. Can be repeated.",
        ),
    ] = None
    ignore: Annotated[
        list[str] | None, Option(metavar="COL", help="Leave a column out. Can be repeated.")
    ] = None
    group: Annotated[
        str | None,
        Option(metavar="COL", help="Rows that share this, such as a patient, are never split up."),
    ] = None
    weight: Annotated[str | None, Option(metavar="COL", help="The weight of each row.")] = None
    time: Annotated[
        str | None,
        Option(metavar="COL", help="When each row happened. The latest validate and calibrate."),
    ] = None
    exposure: Annotated[
        str | None, Option(metavar="COL", help="The mean is in proportion to this, such as years.")
    ] = None

    def __post_init__(self) -> None:
        if self.task not in ("auto", "classification", "regression"):
            raise InputError(f"--task is classification, regression or auto, not {self.task!r}.")
        if wrong := [setting for setting in self.column_types or () if "=" not in setting]:
            raise InputError(
                f"--column-types takes NAME=KIND, as in zip=category, not {wrong[0]!r}."
            )

    def assigned(self, dataset: Dataset) -> tuple[str, dict[str, Any], str]:
        """The task, the columns under the names of their arguments, and why it is that task."""
        columns, name = dataset.columns, dataset.target if self.target is None else self.target
        if name is None:
            choices = listed(list(columns), 30)
            raise InputError(f"Name the column to predict with --target. Choose from {choices}.")
        y = find_column(columns, name)
        given = self._inputs(dataset, y.name) | {"y": y}
        named = {"sample_weight": self.weight, "groups": self.group, "time": self.time}
        given |= {k: find_column(columns, name) for k, name in named.items() if name is not None}
        if self.task != "auto":
            return self.task, given, f"Task: {self.task} of {y.name!r} (as asked)."
        if self.exposure is not None:
            task, reason = "regression", "it has an exposure"
        elif y.name == dataset.target and dataset.has_classes:
            task, reason = "classification", f"the images have {y.nunique():,} labels"
        else:
            task, reason = infer_task(y)
        return task, given, f"Task: {task} of {y.name!r} ({reason}). Use --task to overrule this."

    def _inputs(self, dataset: Dataset, target: Any) -> dict[str, Any]:
        """`X` and `column_types`. Unless stated, a group is an identifier and a weight left out."""
        if not isinstance(X := dataset.X, pd.DataFrame):
            if self.column_types or self.ignore or self.exposure:
                raise types_on_images()
            return {"X": X, "column_types": {}}
        stated = [setting.rpartition("=")[::2] for setting in self.column_types or ()]
        ignored = [(name, "ignore") for name in self.ignore or ()]
        named = [(self.group, "id"), (self.weight, "ignore"), *stated, *ignored]
        kinds = {find_column(X, n).name: kind.strip() for n, kind in named if n is not None}
        if self.exposure is not None:
            kinds = with_exposure(kinds, find_column(X, self.exposure).name)
        if target in kinds:
            raise InputError(
                f"{target!r} is the target, so it cannot have another role or a column type. "
                "To say how to read it, use --task."
            )
        return {"X": X.drop(columns=target), "column_types": kinds}


@dataclass(frozen=True)
class EstimatorFlags:
    """The estimators' parameters, as the user typed them."""

    method: Annotated[
        str, Option(metavar="NAME", help=f"{', '.join(METHODS)}; or wrap, for a trained --network.")
    ] = FitOptions.method
    effort: Effort = FitOptions.effort
    time_limit: TimeLimit = None
    max_latency_ms: Annotated[
        float | None,
        Option(metavar="MS", help="The most that one row may take, as timed on this machine."),
    ] = None
    coverage: Coverage = FitOptions.coverage
    false_alarm: FalseAlarm = None
    bounds: Annotated[
        str,
        Option(
            metavar="LOW,HIGH",
            help="What a regressor's answers stay within, as in 0,1 or 0,none; auto to find them.",
        ),
    ] = "auto"
    always_familiar: Annotated[
        list[str] | None,
        Option(metavar="COL", help="A column whose new values are expected. Can be repeated."),
    ] = None
    monotone: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=SIGN",
            help="The mean, or the positive label's probability, only rises (+1) or only falls "
            "(-1) with this column. Can be repeated.",
        ),
    ] = None
    image_size: Annotated[
        str | None,
        Option(metavar="SIZE", help="Resize images to this side, or to HEIGHTxWIDTH as in 48x64."),
    ] = None
    augment: Annotated[
        str,
        Option(
            metavar="NAMES",
            help=f"How to vary training images: auto, none, or some of {','.join(AUGMENTATIONS)}.",
        ),
    ] = "auto"
    backbone: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="A pretrained network for images, or a sentence encoder for text: a Hugging Face "
            "name, a folder, or auto.",
        ),
    ] = None
    network: Annotated[
        str | None,
        Option(
            metavar="FILE.py:NAME",
            help="Adapt your own PyTorch module, or what this function returns. Runs the file. "
            "For --method wrap, it may be FILE.onnx.",
        ),
    ] = None
    classes: Annotated[
        list[str] | None,
        Option("--class", metavar="LABEL", help="Each logit's label in turn. Is repeated."),
    ] = None
    teachers: Annotated[
        list[str] | None,
        Option(
            "--teacher",
            metavar="FILE.py:NAME",
            help="A scikit-learn estimator for auto to learn from. Runs the file. Can be repeated.",
        ),
    ] = None
    device: Annotated[
        str, Option(metavar="NAME", help="Where to train: auto, cpu, cuda or cuda:N.")
    ] = FitOptions.device
    config: Annotated[
        Path | None, Option(metavar="FILE.toml", help="The methods' own settings.")
    ] = None
    n_jobs: Jobs = None
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Train candidates on this Dask cluster.")
    ] = None
    checkpoint_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Save progress here, and carry on from it.")
    ] = None
    seed: Seed = None

    def parsed(self) -> dict[str, Any]:
        """The keywords of an estimator."""
        given, names = dict(vars(self)), self.augment.replace(",", " ").split()
        parsed: dict[str, Any] = {
            "bounds": "auto" if self.bounds == "auto" else _bounds(self.bounds),
            "monotone": _directions(self.monotone or ()) or None,
            "image_size": None if self.image_size is None else _image_size(self.image_size),
            "augment": self.augment if self.augment in ("auto", "none") else names,
            "network": None if self.network is None else _network(self.network),
            "teachers": [_named(name, "teacher", "get_params") for name in self.teachers or ()],
            "config": None if self.config is None else Config.from_toml(self.config),
            "random_state": given.pop("seed"),
        }
        return given | parsed


def _bounds(text: str) -> tuple[float | None, float | None]:
    try:
        ends = (end.strip().lower() for end in text.split(","))
        low, high = (None if end in ("", "none") else float(end) for end in ends)
    except ValueError:
        raise InputError(f"--bounds takes LOW,HIGH, as in 0,1 or 0,none, not {text!r}.") from None
    return low, high


def _directions(texts: Sequence[str]) -> dict[str, int]:
    directions = dict[str, int]()
    for text in texts:
        if (match := re.fullmatch(r"(.+)=\s*([-+]?1)\s*", text)) is None:
            raise InputError(f"--monotone takes NAME=+1 or NAME=-1, as in age=-1, not {text!r}.")
        if directions.setdefault(match[1], int(match[2])) != int(match[2]):
            raise InputError(f"--monotone gives {match[1]!r} both directions. Give it one.")
    return directions


def _image_size(text: str) -> ImageSize:
    match = re.fullmatch(r"(\d{1,9})(?:\s*[xX,]\s*(\d{1,9}))?", text.strip())
    if match is None:
        raise InputError(f"--image-size takes a side or HEIGHTxWIDTH, as in 48x64, not {text!r}.")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def _network(name: str) -> Any:
    return name if name.lower().endswith(".onnx") else _named(name, "network", "forward")


def _named(name: str, what: str, method: str) -> Any:
    """From FILE.py:NAME or PACKAGE:NAME: an object that has this method, or what builds one."""
    source, _, attribute = name.rpartition(":")
    if not source:
        raise InputError(f"--{what} takes FILE.py:NAME or PACKAGE:NAME, not {name!r}.")
    try:
        is_file = source.endswith(".py")
        found = runpy.run_path(source)[attribute] if is_file else pkgutil.resolve_name(name)
        return found if hasattr(found, method) and not isinstance(found, type) else found()
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"Cannot get the {what} {name}: {type(error).__name__}: {gist(error)}. Name the "
            f"{what} itself, or a function without arguments that returns it."
        ) from error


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
