"""The commands that look into a fitted model: `evaluate`, `explain`, `drift` and `show`."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from textwrap import indent
from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer
from typer import Option

from dubito.cli import options as shared
from dubito.cli.output import (
    answer,
    answer_in_json,
    check_outputs,
    csv_destination,
    in_pieces,
    score_table,
    tell,
    write_csv,
)
from dubito.data.frames import find_column
from dubito.data.targets import Labels
from dubito.display import aligned, column_table, format_score
from dubito.errors import listed
from dubito.io.datasets import read_dataset, stream_dataset
from dubito.io.tables import ReadOptions
from dubito.predictive.value_task import ValueTask, described
from dubito.review import FALSE_ALARM, Findings, comparable_baseline, free_name, shapley
from dubito.review.concerns import concerns, fit_warnings, leak_warnings
from dubito.review.evidence import Evidence
from dubito.runtime.file import load_model
from dubito.runtime.model import Model

_DRIFTED = 3  # the exit status under --fail-on-drift; 1 and 2 mean that the command itself failed
_EXPLAINED_ROWS = 500  # at a time, so that the first lines appear within seconds


@shared.grouping(reading=shared.reading, asked=shared.decisions, labelling=shared.Labelling)
def evaluate(
    model_file: shared.ModelFile,
    data: shared.Data,
    ood: Annotated[
        str | None,
        Option(metavar="DATA", help="Foreign rows or images, which should be called unfamiliar."),
    ] = None,
    by: Annotated[
        list[str] | None,
        Option(metavar="COL", help="Also score each subgroup of this column. Can be repeated."),
    ] = None,
    time: Annotated[
        str | None,
        Option(metavar="COL", help="Also score each period. By default, the fit's --time."),
    ] = None,
    as_json: shared.Json = False,
    report: shared.Report = None,
    contact_sheet: shared.ContactSheet = False,
    positive_label: shared.PositiveLabel = None,
    quiet: shared.Quiet = False,
    *,
    reading: ReadOptions,
    asked: dict[str, Any],
    labelling: shared.Labelling,
) -> None:
    """Score a model on rows that it did not train on."""
    shared.check_sources(data, ood, "--ood")
    shared.check_contact_sheet(contact_sheet, report)
    check_outputs([report], inputs=[model_file, data, ood])
    model = load_model(model_file)
    policy = model.policy(**asked)
    dataset = read_dataset(data, reading, schema=model.schema)
    evidence = Evidence.of_new_rows(
        model,
        *labelling.rows(dataset, model.target, model.counting),
        policy=policy,
        positive_label=positive_label,
        ood=None if ood is None else shared.read_foreign(ood, reading, model.schema),
        by=pd.DataFrame({c.name: c for c in (find_column(dataset.columns, n) for n in by or ())}),
        time=time,
        columns=dataset.columns,
        contact_sheet=contact_sheet,
    )
    if report is not None:
        save_report(report, evidence, quiet)
    if not as_json:
        answer("\n\n".join(_evaluation(evidence)))
        return
    record: dict[str, Any] = {"rows": evidence.rows, **evidence.scores}
    if evidence.subgroups:
        record["by"] = {each.name: evidence.slice_scores[each] for each in evidence.subgroups}
    if evidence.periods:
        record["periods"] = evidence.slice_scores[evidence.periods]
    answer_in_json(record)


def save_report(path: Path, evidence: Evidence, quiet: bool) -> None:
    """Write the HTML page, and say so."""
    from dubito.review.report import write_report  # Matplotlib is slow to import

    write_report(path, evidence)
    tell(f"Wrote the report to {path}.", quiet)


def _evaluation(evidence: Evidence) -> Iterator[str]:
    yield f"Scores on {evidence.rows:,} rows:\n{score_table(evidence.scores)}"
    names = evidence.slice_columns
    for slicing, parts in evidence.slice_scores.items():
        lines = [["", "rows", *names]]
        for part, scores in parts.items():
            cells = [format_score(scores[name], 3) if name in scores else "" for name in names]
            lines.append([part, f"{scores['rows']:,}", *cells])
        rest = f"\n  Too rare to score: {slicing.left_out} of the rows." * bool(slicing.left_out)
        yield f"By {slicing.name!r}:\n{aligned(lines)}{rest}"
    if found := concerns(evidence):
        yield "\n- ".join(["What is wrong:", *found])


@shared.grouping(reading=shared.reading)
def explain(
    model_file: shared.ModelFile,
    data: shared.Data,
    output: shared.CsvOutput = None,
    label: Annotated[
        str | None,
        Option(
            "--label",
            metavar="LABEL",
            help="The label whose probability to explain. By default, each row's likeliest.",
        ),
    ] = None,
    *,
    reading: ReadOptions,
) -> None:
    """Give each column's signed part in each row's answer, as CSV."""
    destination = csv_destination(output, inputs=[model_file, data])
    model = load_model(model_file)
    unused = {name for name, kind, _ in model.schema.describe() if kind in ("id", "ignore")}

    def parts_of(rows: Any) -> pd.DataFrame:
        parts = shapley.explain(model, rows, label).drop(columns=[*unused - {shapley.BASE}])
        if model.target.labels:
            parts = parts.rename(columns={"label": free_name("label", ["label"], parts)})
            labels = _likeliest(model, rows) if label is None else np.full(len(parts), label)
            parts.insert(0, "label", labels)
        return parts

    chunks = stream_dataset(data, reading, model.schema)
    with destination as file:
        write_csv(in_pieces(chunks, model.schema, parts_of, _EXPLAINED_ROWS), file)


def _likeliest(model: Model, rows: Any) -> Any:
    """Of grades, this need not be the prediction."""
    assert isinstance(model.target, Labels)
    return model.target.classes[model.probabilities(rows).argmax(axis=1)]


@shared.grouping(reading=shared.reading)
def drift(
    model_file: shared.ModelFile,
    data: shared.Data,
    false_alarm: Annotated[
        float, Option(metavar="SHARE", help="Share of ordinary batches that may raise an alarm.")
    ] = FALSE_ALARM,
    fail_on_drift: Annotated[
        bool, Option("--fail-on-drift", help=f"Exit with status {_DRIFTED} if anything drifted.")
    ] = False,
    as_json: shared.Json = False,
    *,
    reading: ReadOptions,
) -> None:
    """Compare a batch with the training rows. It needs no labels."""
    from dubito.review.drift import drift  # needs SciPy, which `--help` does without

    model = load_model(model_file)
    parts = (model.schema.read(c.X)[0] for c in stream_dataset(data, reading, model.schema))
    table = drift(model, parts, false_alarm)
    drifted = table.index[table["drifted"]].tolist()
    if as_json:
        answer_in_json({"drifted": drifted, "columns": table.to_dict("index")})
    else:
        lines = [
            (name, f"{psi:.3f}", f"{p_value:.2g}", "drifted" * has_drifted)
            for name, psi, p_value, has_drifted in table.itertuples()
        ]
        verdict = f"Drifted: {listed(drifted, 20)}." if drifted else "Nothing has drifted."
        answer(f"{aligned([('column', 'psi', 'p_value', ''), *lines])}\n{verdict}")
    if drifted and fail_on_drift:
        raise typer.Exit(_DRIFTED)


def show(model_file: shared.ModelFile, as_json: shared.Json = False) -> None:
    """Describe a model's inputs, network, scores and latency."""
    model = load_model(model_file)
    model.check_subgroups(model.policy())
    if as_json:
        answer_in_json(_facts(model))
    else:
        answer("\n\n".join(_description(model, _facts(model))))


def _facts(model: Model) -> dict[str, Any]:
    target, record, task = model.target, model.record, model.task
    subgroups, table = model.counting.subgroups, model.schema.table
    return {
        "task": target.task,
        "target": target.name,
        "classes": target.labels or None,
        "order": (target.order or None) if isinstance(target, Labels) else None,
        "positive_label": None if model.positive is None else target.labels[model.positive],
        "likelihood": task.likelihood if isinstance(task, ValueTask) else "categorical",
        "bounds": task.bounds if isinstance(task, ValueTask) else None,
        "time": model.time_column,
        "weight": model.counting.weight_column,
        "subgroups": dict(zip(subgroups.names, subgroups.labels, strict=True)) if subgroups else {},
        "always_familiar": table.always_familiar if table else (),
        "calibrated": model.is_calibrated,
        "method": record.method,
        "effort": record.effort,
        "seed": record.seed,
        "rows": record.rows,
        "coverage": model.coverage,
        "false_alarm": model.false_alarm,
        "inputs": model.schema.kind,
        "columns": [
            {"name": name, "kind": kind, "remark": remark}
            for name, kind, remark in model.schema.describe()
        ],
        "augmentations": list(record.augmentations),
        "architecture": asdict(model.architecture),
        "depth_posterior": list(record.depth_posterior),
        "held_out_rows": model.held_out_rows,
        "held_out_scores": model.held_out_scores,
        "baseline_scores": comparable_baseline(model),
        "notes": [*record.notes, *leak_warnings(Findings.of(model).leaks), *fit_warnings(model)],
        "latency_ms": model.latency_ms(),
    }


def _description(model: Model, facts: dict[str, Any]) -> Iterator[str]:
    record, classes = model.record, f": {listed(facts['classes'], 20)}" if facts["classes"] else ""
    if model.positive is not None:
        classes += f"; F1 and AUROC are about {facts['positive_label']!r}"
    yield (
        f"{facts['task'].capitalize()} of {facts['target'] or 'y'!r}{classes}\n"
        f"{record.rows:,} rows, method {record.method}, effort {record.effort}, "
        f"seed {record.seed}, coverage {model.coverage:g}, false alarms {model.false_alarm:g}"
    )
    if facts["order"]:
        yield f"Grades, from the lowest: {listed(facts['order'], 20)}"
    if facts["bounds"]:
        bounds = described(facts["bounds"])
        yield f"Likelihood: {facts['likelihood']}" + f"\nAnswers are {bounds}" * bool(bounds)
    yield f"Inputs:\n{column_table(model.schema.describe())}"
    if facts["always_familiar"]:
        yield f"Always familiar: {listed(facts['always_familiar'], 20)}"
    if facts["subgroups"]:
        yield f"Coverage and false alarms hold within each level of {listed([*facts['subgroups']])}"
    if record.augmentations:
        yield f"Augmentation: {', '.join(record.augmentations)}"
    if facts["time"]:
        yield f"Held out: the latest rows by {facts['time']!r}"
    yield f"Architecture:\n{indent(str(model.architecture), '  ')}"
    if posterior := record.depth_posterior:
        rows = [
            (str(depth), f"{q:.3f}", "pruned" * (depth > model.architecture.depth))
            for depth, q in enumerate(posterior)
        ]
        yield f"Depth posterior:\n{aligned([('depth', 'probability', ''), *rows])}"
    if facts["weight"]:
        yield f"Rows are weighted by {facts['weight']!r}"
    if model.is_calibrated:
        yield held_out_table(model)
    yield from facts["notes"]
    yield f"Latency: {facts['latency_ms']:.2g} ms to assess one row on this machine"


def held_out_table(model: Model) -> str:
    """The model's own scores, beside the linear baseline's."""
    scores = score_table(model.held_out_scores, comparable_baseline(model))
    return f"Held-out scores, on {model.held_out_rows:,} rows:\n{scores}"
