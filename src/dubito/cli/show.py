"""`dubito show`"""

from textwrap import indent
from typing import Any

from dubito.cli import options as shared
from dubito.cli.messages import answer, answer_in_json, score_table
from dubito.data.names import listed
from dubito.data.targets import Labels
from dubito.display import column_table, printable
from dubito.findings import Findings, comparable_baseline
from dubito.findings.leaks import leak_warnings
from dubito.findings.neglect import held_out_neglect
from dubito.predictive.bounds import described
from dubito.predictive.regression import ValueTask
from dubito.runtime.file import load_model
from dubito.runtime.model import Model


def show(model_file: shared.ModelFile, as_json: shared.Json = False) -> None:
    """Describe a model's inputs, network, scores and latency."""
    model = load_model(model_file)
    if as_json:
        answer_in_json(_record(model))
    else:
        answer(printable(_description(model)))


def _record(model: Model) -> dict[str, Any]:
    target, record, task = model.target, model.record, model.task
    classes = target.classes.tolist() if isinstance(target, Labels) else []
    return {
        "task": "classification" if isinstance(target, Labels) else "regression",
        "target": target.name,
        "classes": classes or None,
        "positive_label": None if model.positive is None else classes[model.positive],
        "likelihood": task.likelihood if isinstance(task, ValueTask) else "categorical",
        "bounds": task.bounds if isinstance(task, ValueTask) else None,
        "time": model.time_column,
        "weight": model.counting.weight_column,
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
        "architecture": model.architecture.to_json(),
        "depth_posterior": list(record.depth_posterior),
        "held_out_rows": model.held_out_rows,
        "held_out_scores": model.held_out_scores,
        "baseline_scores": comparable_baseline(model),
        "notes": [
            *record.notes,
            *leak_warnings(Findings.of(model).leaks),
            *(held_out_neglect(model.task) if model.is_calibrated else [model.why_uncalibrated]),
        ],
        "latency_ms": model.latency_ms(),
    }


def _description(model: Model) -> str:
    facts, record = _record(model), model.record
    classes = f": {listed(facts['classes'], 20)}" if facts["classes"] else ""
    if model.positive is not None:
        classes += f"; F1 and AUROC are about {facts['positive_label']!r}"
    varied = ", ".join(record.augmentations)
    parts = [
        f"{facts['task'].capitalize()} of {facts['target'] or 'y'!r}{classes}\n"
        f"{record.rows:,} rows, method {record.method}, effort {record.effort}, "
        f"seed {record.seed}, "
        f"coverage {model.coverage:g}, false alarms {model.false_alarm:g}",
        facts["bounds"] and _likelihood(facts["likelihood"], described(facts["bounds"])),
        f"Inputs:\n{column_table(model.schema.describe())}",
        varied and f"Augmentation: {varied}",
        model.time_column and f"Held out: the latest rows by {model.time_column!r}",
        f"Architecture:\n{indent(str(model.architecture), '  ')}",
        model.counting.weight_column and f"Rows are weighted by {model.counting.weight_column!r}",
        model.is_calibrated
        and f"Held-out scores, on {model.held_out_rows:,} rows:\n"
        + score_table(model.held_out_scores, facts["baseline_scores"]),
        *facts["notes"],
        f"Latency: {facts['latency_ms']:.2g} ms to assess one row on this machine",
    ]
    return "\n\n".join(part for part in parts if part)


def _likelihood(name: str, bounds: str) -> str:
    return f"Likelihood: {name}" + f"\nAnswers are {bounds}" * bool(bounds)
