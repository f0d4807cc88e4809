"""The commands that make a model: `fit`, `compare`, `calibrate` and `demo`."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from textwrap import indent
from typing import Annotated, Any

import pandas as pd
import typer
from typer import Option

from dubito.atomic import write_atomically
from dubito.cli import main
from dubito.cli import options as shared
from dubito.cli.output import answer, answer_in_json, check_outputs, score_table, tell
from dubito.cli.reviewing import held_out_table, save_report
from dubito.config import METHODS, FitOptions
from dubito.data.targets import Labels, Quantity
from dubito.display import aligned, format_score
from dubito.errors import InputError, warn
from dubito.io.datasets import read_dataset
from dubito.io.tables import ReadOptions, read_table
from dubito.job import Job, Parameters, has_stated_rate, with_rates
from dubito.review import comparable_baseline
from dubito.review.evidence import Evidence, image_schema, positive_class
from dubito.runtime.calibrating import recalibrated
from dubito.runtime.file import load_model, save_model
from dubito.runtime.labelled import Counting
from dubito.runtime.model import Model

_TARGET_TYPES = {"classification": Labels, "regression": Quantity}
_REPORT_SECONDS = 5.0  # kept back from --time-limit
_DECISIONS = {
    "accept": "the prediction can be acted on",
    "refer": "a close call, which a person should make",
    "unfamiliar": "unlike the training rows, so the prediction is not to be trusted",
}

ModelOutput = Annotated[
    Path, Option("--output", "-o", metavar="MODEL", help="Where to write the model.")
]


@shared.grouping(roles=shared.Roles, flags=shared.EstimatorFlags, reading=shared.reading)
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
    roles: shared.Roles,
    flags: shared.EstimatorFlags,
    reading: ReadOptions,
) -> None:
    """Find, train and calibrate a network for a table or for images."""
    shared.check_sources(data, unfamiliar, "--unfamiliar")
    shared.check_sources(data, None if calibration == "split" else calibration, "--calibration")
    shared.check_contact_sheet(contact_sheet, report)
    folder = flags.checkpoint_dir
    check_outputs([output, report], inputs=[data, unfamiliar, calibration, flags.config, folder])
    parameters = Parameters.checked(**flags.parsed())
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
        given |= {"positive_label": rising, "subgroups": subgroups}
        rows = job.prepare(target_type=_TARGET_TYPES[task], **given)
        if rising is not None and (table := rows.schema.table):
            # Python has no such flag, so the file remembers the directions of the second label.
            job = replace(job, parameters=replace(parameters, monotone=table.monotone))
        if grades and isinstance(rows.target, Labels):
            rows = replace(rows, target=rows.target.in_order(grades))
        job.progress.note(why)
        if unfamiliar is not None:
            rows = rows.with_unfamiliar(shared.read_foreign(unfamiliar, reading, rows.schema))
        if contact_sheet:
            image_schema(rows.schema)  # refuses a table now, before the fit
        positive = positive_class(rows.target, positive_label)
        fresh: Any = calibration or None
        if calibration and calibration != "split":
            others = read_dataset(calibration, reading, schema=rows.schema)
            fresh = shared.Labelling().rows(others, rows.target, Counting.of(rows))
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
    elif isinstance(fresh, tuple):
        save_report(report, Evidence.of_new_rows(model, *fresh, contact_sheet=contact_sheet), quiet)
    else:
        rows, images = rows.with_target(model.target), given["X"] if contact_sheet else None
        save_report(report, Evidence.of_held_out(model, rows, held_out, images), quiet)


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


@shared.grouping(reading=shared.reading, roles=shared.Roles)
def compare(
    data: shared.Data,
    methods: Annotated[
        str | None, Option(metavar="NAMES", help=f"Some of {','.join(METHODS)}. By default, all.")
    ] = None,
    effort: shared.Effort = FitOptions.effort,
    time_limit: Annotated[
        float | None, Option(metavar="SECONDS", help="For each method's fit.")
    ] = None,
    n_jobs: shared.Jobs = None,
    seed: shared.Seed = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
    *,
    roles: shared.Roles,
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
    out: Annotated[Path, Option(metavar="DIR", help="Where its files go.")] = Path("dubito-demo"),
    effort: shared.Effort = "quick",
    time_limit: shared.TimeLimit = None,
) -> None:
    """Fit a small real table, show answers and write a report."""
    from rich.console import Console

    train, test = _write_demo_tables(out)
    model_file, report = out / "tumours.dubito", out / "report.html"
    lines = [
        ["fit", str(train), "-o", str(model_file), "--target", "diagnosis"],
        ["--column-types", "row_id=id", "--positive-label", "malignant"],
        ["--effort", effort, "--seed", "0", "--quiet"],
    ]
    if time_limit is not None:
        lines[-1] += ["--time-limit", f"{time_limit:g}"]
    command = " \\\n    ".join(map(shlex.join, lines))
    tell(
        "The table has 30 measurements of each of 569 breast tumours, and the diagnosis.\n"
        "dubito finds a network for 70% of the rows. At quick effort that takes about a minute.\n\n"
        f"$ dubito {command}\n"
    )
    with Console(stderr=True).status("Searching"):
        if status := main([word for line in lines for word in line]):
            raise typer.Exit(status)
    model, rows = load_model(model_file), read_table(test)
    save_report(report, Evidence.of_new_rows(model, rows, rows["diagnosis"]), quiet=True)
    ending = (
        f"Open {report} for all the scores and plots. For all the answers, run:\n"
        f"$ dubito {shlex.join(['predict', str(model_file), str(test)])} --reasons"
    )
    answer("\n\n".join([*_demo_story(model, rows), ending]))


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


def _demo_story(model: Model, rows: pd.DataFrame) -> Iterator[str]:
    """Paragraphs on the network, and on its answers for `rows`, which the fit never saw."""
    yield f"The network that it found:\n{indent(str(model.architecture), '  ')}"
    own, linear = model.held_out_scores, comparable_baseline(model)
    yield (
        f"Its cross-validated log loss is {own['nll']:.3f}, and a linear model's is "
        f"{linear['nll']:.3f}. Lower is better.\nTheir accuracies are {own['accuracy']:.3f} and "
        f"{linear['accuracy']:.3f}. The two are close, since this table is nearly linear."
    )
    answers = model.assess(rows)
    is_right = answers["prediction"] == rows["diagnosis"]
    counts = [("decision", "rows", "right", "meaning")]
    for decision, meaning in _DECISIONS.items():
        right = is_right[answers["decision"] == decision]
        counts.append((decision, str(len(right)), str(right.sum()), meaning))
    yield f"For the other {len(rows)} rows, it predicts and also decides:\n{aligned(counts)}"
    firsts = answers.drop_duplicates("decision").sort_values("decision")
    yield f"The first row with each decision:\n{_demo_answers(rows, firsts)}"
    first = rows.loc[firsts.index[:1]]
    spoiled = first.assign(**{"mean area": first["mean area"].astype(float) * 1000})
    refused = model.assess(spoiled, reasons=True)
    yield (
        "The first of them again, with 'mean area' in a unit 1,000 times too small:\n"
        f"{_demo_answers(rows, refused)}\n  because {refused['reason'].item()}"
    )


def _demo_answers(rows: pd.DataFrame, answers: pd.DataFrame) -> str:
    joined = answers.join(rows).assign(confidence=answers["confidence"].map("{:.3f}".format))
    shown = joined[["row_id", "diagnosis", "prediction", "confidence", "decision"]].astype(str)
    return aligned([list(shown), *shown.to_numpy().tolist()])
