"""The commands that make a model: `fit`, `compare`, `calibrate` and `demo`."""

import pkgutil
import re
import runpy
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd
import typer
from typer import Option

from dubito.atomic import write_atomically
from dubito.cli import options as shared
from dubito.cli.output import answer, answer_in_json, check_outputs, score_table, tell
from dubito.cli.reviewing import held_out_table, save_report
from dubito.config import AUGMENTATIONS, METHODS, Config, FitOptions
from dubito.data.images import ImageSize
from dubito.data.stated import with_exposure
from dubito.data.subgroups import with_subgroups
from dubito.data.targets import Labels, Quantity, infer_task
from dubito.data.training import types_on_images
from dubito.display import aligned, format_score
from dubito.errors import InputError, gist, listed, warn
from dubito.io.datasets import Dataset, read_dataset
from dubito.io.tables import ReadOptions, find_column, read_table
from dubito.job import FreshRows, Job, Parameters, has_stated_rate, with_rates
from dubito.review.evidence import Evidence, image_schema, positive_class
from dubito.runtime.calibrating import recalibrated
from dubito.runtime.file import load_model, save_model
from dubito.runtime.labelled import Counting

_TARGET_TYPES = {"classification": Labels, "regression": Quantity}
_REPORT_SECONDS = 5.0  # kept back from --time-limit

ModelOutput = Annotated[
    Path, Option("--output", "-o", metavar="MODEL", help="Where to write the model.")
]
Effort = Annotated[str, Option(metavar="NAME", help="quick, standard, thorough or paper.")]
Jobs = Annotated[int | None, Option(metavar="N", help="Cores for training.")]
Seed = Annotated[int | None, Option(metavar="N", help="One seed gives one model.")]
TimeLimit = Annotated[
    float | None, Option(metavar="SECONDS", help="Shorten the plan to finish in this time.")
]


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
        if self.task not in ("auto", *_TARGET_TYPES):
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
    coverage: shared.Coverage = FitOptions.coverage
    false_alarm: shared.FalseAlarm = None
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
            help="A pretrained network for images: a Hugging Face name, a folder, or auto.",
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

    def parameters(self) -> Parameters:
        """Parsed and checked."""
        given, names = dict(vars(self)), self.augment.replace(",", " ").split()
        parsed: dict[str, Any] = {
            "bounds": "auto" if self.bounds == "auto" else _bounds(self.bounds),
            "monotone": _directions(self.monotone or ()) or None,
            "image_size": None if self.image_size is None else _image_size(self.image_size),
            "augment": self.augment if self.augment in ("auto", "none") else names,
            "network": None if self.network is None else _network(self.network),
            "teachers": [_named(name, "teacher", "get_params") for name in self.teachers or ()],
            "config": None if self.config is None else Config.from_toml(self.config),
        }
        return Parameters.checked(random_state=given.pop("seed"), **given | parsed)


@shared.grouping(roles=Roles, flags=EstimatorFlags, reading=shared.reading)
def fit(
    context: typer.Context,
    data: shared.Data,
    output: ModelOutput,
    unfamiliar: Annotated[
        str | None,
        Option(metavar="DATA", help="Examples of rows or images that must be called unfamiliar."),
    ] = None,
    calibration: Annotated[
        str | None,
        Option(
            metavar="DATA",
            help="Rows to calibrate on, which no part of the network has seen. Or split, if a "
            "trained --network or --backbone has seen no row of the fit.",
        ),
    ] = None,
    subgroups: Annotated[
        list[str] | None,
        Option(
            metavar="COL",
            help="Keep coverage and false alarms within each of its levels. Can be repeated.",
        ),
    ] = None,
    order: Annotated[
        list[str] | None,
        Option(
            metavar="LABELS",
            help="The labels are grades in this order, as in mild,moderate,severe. Or repeat the "
            "option, with one label each time.",
        ),
    ] = None,
    report: shared.Report = None,
    contact_sheet: shared.ContactSheet = False,
    positive_label: shared.PositiveLabel = None,
    quiet: shared.Quiet = False,
    *,
    roles: Roles,
    flags: EstimatorFlags,
    reading: ReadOptions,
) -> None:
    """Find, train and calibrate a network for a table or for images."""
    shared.check_sources(data, unfamiliar, "--unfamiliar")
    shared.check_sources(data, None if calibration == "split" else calibration, "--calibration")
    shared.check_contact_sheet(contact_sheet, report)
    folder = flags.checkpoint_dir
    check_outputs([output, report], inputs=[data, unfamiliar, calibration, flags.config, folder])
    parameters = flags.parameters()
    if order and roles.task == "regression":
        raise InputError("--order is for labels. Give it or --task regression, but not both.")
    roles = replace(roles, task="classification") if order else roles
    grades = order[0].split(",") if order and len(order) == 1 else order
    task, given, why = roles.assigned(read_dataset(data, reading))
    parameters = replace(
        parameters, column_types=given.pop("column_types"), missing=reading.missing
    )
    started = context.obj - (0 if report is None else _REPORT_SECONDS)
    with _saying_how_to_resume(folder), Job.open(parameters, started, not quiet) as job:
        rising = grades[-1] if grades and positive_label is None else positive_label
        rows = job.prepare(target_type=_TARGET_TYPES[task], positive_label=rising, **given)
        if rising is not None and (table := rows.schema.table):
            # Python has no such flag, so the file remembers the directions of the second label.
            job = replace(job, parameters=replace(parameters, monotone=table.monotone))
        rows = with_subgroups(rows, given["X"], subgroups)
        if grades and isinstance(rows.target, Labels):
            rows = replace(rows, target=rows.target.in_order(grades))
        job.progress.note(why)
        if unfamiliar is not None:
            rows = rows.with_unfamiliar(shared.read_foreign(unfamiliar, reading, rows.schema))
        if contact_sheet:
            image_schema(rows.schema)  # refuses a table now, before the fit
        positive = positive_class(rows.target, positive_label)
        fresh: FreshRows | Literal["split"] | None = "split" if calibration else None
        if calibration and calibration != "split":
            others = read_dataset(calibration, reading, schema=rows.schema)
            fresh = FreshRows(*shared.Labelling().rows(others, rows.target, Counting.of(rows)))
        model, held_out = job.train(rows, fresh)
        save_model(model := model.with_positive(positive), output)
    tell(f"\n{model.architecture}\n", quiet)
    if model.is_calibrated:
        tell(f"{held_out_table(model)}\n", quiet)
    tell(f"Wrote the model to {output} (seed {model.record.seed}).", quiet)
    if report is None:
        return
    if not model.is_calibrated:
        warn("No report was written. After dubito calibrate, dubito evaluate --report gives one.")
    elif isinstance(fresh, FreshRows):
        save_report(report, Evidence.of_new_rows(model, *fresh, contact_sheet=contact_sheet), quiet)
    else:
        rows, images = rows.with_target(model.target), given["X"] if contact_sheet else None
        save_report(report, Evidence.of_held_out(model, rows, held_out, images), quiet)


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


@contextmanager
def _saying_how_to_resume(checkpoint_dir: Path | None) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if checkpoint_dir is None:
            tell(
                "\nStopped, and nothing was saved. To be able to resume, add --checkpoint-dir DIR: "
                "the same command then carries on from where it stopped."
            )
        else:
            tell(
                "\nStopped. To resume, run the same command again, with "
                f"--checkpoint-dir {shlex.quote(str(checkpoint_dir))}."
            )
        raise typer.Exit(130) from None


@shared.grouping(reading=shared.reading, roles=Roles)
def compare(
    data: shared.Data,
    methods: Annotated[
        str | None, Option(metavar="NAMES", help=f"Some of {','.join(METHODS)}. By default, all.")
    ] = None,
    effort: Effort = FitOptions.effort,
    time_limit: Annotated[
        float | None, Option(metavar="SECONDS", help="For each method's fit.")
    ] = None,
    n_jobs: Jobs = None,
    seed: Seed = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
    *,
    roles: Roles,
    reading: ReadOptions,
) -> None:
    """Fit several methods, and score them on the same held-out rows."""
    from dubito import comparison  # scikit-learn is slow to import, and `--help` needs none

    task, given, note = roles.assigned(read_dataset(data, reading))
    table = comparison.compare(
        methods=None if methods is None else methods.replace(",", " ").split(),
        task=task,
        **given,
        missing=reading.missing,
        effort=effort,
        time_limit=time_limit,
        n_jobs=n_jobs,
        random_state=seed,
        verbose=False if quiet else "auto",
    )
    tell(note, quiet)
    if as_json:
        answer_in_json(table.to_dict("index"))
    else:
        lines = [(method, *map(format_score, scores)) for method, *scores in table.itertuples()]
        answer(aligned([("method", *table.columns), *lines]))


@shared.grouping(reading=shared.reading, labelling=shared.Labelling)
def calibrate(
    model_file: shared.ModelFile,
    data: shared.Data,
    output: ModelOutput,
    coverage: shared.Coverage = None,
    false_alarm: shared.FalseAlarm = None,
    drop_unlabelled: Annotated[
        bool, Option("--drop-unlabelled", help="Leave out rows without a target, on purpose.")
    ] = False,
    add: Annotated[bool, Option("--add", help="Let the earlier held-out rows count too.")] = False,
    quiet: shared.Quiet = False,
    *,
    reading: ReadOptions,
    labelling: shared.Labelling,
) -> None:
    """Set calibration, coverage and novelty again from fresh rows. The network stays."""
    check_outputs([output], inputs=[data])  # the model may be replaced: the write is atomic
    model = with_rates(load_model(model_file), coverage, false_alarm)
    dataset = read_dataset(data, reading, schema=model.schema)
    rows = labelling.rows(dataset, model.target, model.counting)
    sample, _ = model.labelled(*rows, whole=not drop_unlabelled)
    model = recalibrated(model, sample, keeps_rate=has_stated_rate(model), add=add)
    save_model(model, output)
    which = "these and the earlier" if add else "these"
    tell(f"Scores on {model.held_out_rows:,} of {which} rows, once calibrated:", quiet)
    tell(f"{score_table(model.held_out_scores)}\nWrote the model to {output}.", quiet)


def demo(
    context: typer.Context,
    out: Annotated[Path, Option(metavar="DIR", help="Where its files go.")] = Path("dubito-demo"),
    effort: Effort = "quick",
    time_limit: TimeLimit = None,
) -> None:
    """Fit a small real table, show answers and write a report."""
    train, test = _write_demo_tables(out)
    model_file, report = out / "tumours.dubito", out / "report.html"
    flags = {"target": "diagnosis", "effort": effort, "seed": 0, "positive_label": "malignant"}
    spelled = " ".join(f"--{flag.replace('_', '-')} {value}" for flag, value in flags.items())
    tell(f"$ dubito fit {train} -o {model_file} {spelled}\n")
    fit(context, str(train), model_file, time_limit=time_limit, **flags)

    model, rows = load_model(model_file), read_table(test)
    evidence = Evidence.of_new_rows(model, rows, rows["diagnosis"])
    save_report(report, evidence, quiet=True)
    some = model.assess(rows).groupby("decision").head(2).sort_values("decision")
    first = rows.loc[some.index[:1]]
    spoiled = first.assign(**{"mean area": first["mean area"].astype(float) * 1000})
    wrong_unit = model.assess(spoiled, reasons=True)
    answer(
        f"\nScores on {len(rows)} rows that the fit never saw:\n{score_table(evidence.scores)}\n\n"
        f"Some of the answers:\n{_demo_answers(rows, some)}\n\n"
        "The first of them again, with 'mean area' in a unit 1,000 times too small:\n"
        f"{_demo_answers(rows, wrong_unit)}\n  because {wrong_unit['reason'].iloc[0]}\n\n"
        f"The report is in {report}. For all the answers, run:\n"
        f"  dubito predict {model_file} {test}"
    )


def _write_demo_tables(folder: Path) -> tuple[Path, Path]:
    """Wolberg, Street and Mangasarian's measurements of 569 breast masses, split in two files."""
    from sklearn.datasets import load_breast_cancer
    from sklearn.model_selection import train_test_split

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {folder}: {error.strerror}. Use --out DIR.") from error
    source = load_breast_cancer(as_frame=True)
    table = source.data.assign(diagnosis=source.target_names[source.target])
    table.insert(0, "row_id", table.index + 1)
    paths = folder / "train.csv", folder / "test.csv"
    parts = train_test_split(table, test_size=0.3, stratify=source.target, random_state=0)
    for path, part in zip(paths, parts, strict=True):
        write_atomically(path, part.to_csv(index=False).encode())
    return paths


def _demo_answers(rows: pd.DataFrame, answers: pd.DataFrame) -> str:
    shown = pd.DataFrame(
        {
            "row_id": rows["row_id"],
            "truth": rows["diagnosis"],
            "prediction": answers["prediction"],
            "confidence": answers["confidence"].map("{:.3f}".format),
            "novelty": answers["novelty"].map("{:.2f}".format),
            "decision": answers["decision"],
            "novelty_columns": answers["novelty_columns"].map(", ".join),
        },
        index=answers.index,
    )
    return aligned([list(shown), *shown.astype(str).to_numpy().tolist()])
