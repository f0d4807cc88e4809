"""Putting the page together."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import jinja2
import numpy as np

import dubito
from dubito.atomic import write_atomically
from dubito.data.encoded import Encoded, EncodedTable
from dubito.data.images.features import EncodedFeatures
from dubito.data.targets import Labels
from dubito.display import format_score
from dubito.findings import Findings
from dubito.findings.leaks import leak_warnings
from dubito.report import fit_plots, quality_plots
from dubito.report.evidence import Evidence, novelty_scores, summarise
from dubito.report.glossary import SCORES, explain
from dubito.report.importance import each_column_shuffled, permutation_importance
from dubito.report.style import Plot, house_style
from dubito.report.thumbnails import tiles_shuffled
from dubito.report.views import View, view_of
from dubito.runtime.model import Model

_IMPORTANCE_CELLS = 60_000  # rows times columns times shuffles
_FEWEST_ROWS, _MOST_SHUFFLES = 200, 5
_MOST_BARS = 10
_MOST_HISTOGRAMS = 6
_SHUFFLED_IMAGES = 300
_HEADLINES = ("accuracy", "rmse", "nll", "coverage", "accepted")


@dataclass(frozen=True)
class _ScoreRow:
    title: str
    meaning: str
    values: list[float | None]  # one for each column of the table


def write_report(path: str | os.PathLike[str], model: Model, evidence: Evidence) -> None:
    """Write the page. It needs no network and no script, and it holds no row."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dubito.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["score"] = format_score
    with house_style():
        contents = _contents(model, evidence)
    page = environment.get_template("page.html.jinja").render(contents)
    write_atomically(path, page.encode(errors="replace"))


def _contents(model: Model, evidence: Evidence) -> dict[str, Any]:
    view, findings = view_of(model, evidence), Findings.of(model).about(evidence.positive)
    importance = _importance(model, evidence, view)
    judged = evidence.new_scores or findings.network or model.held_out_scores
    compared = {
        "These rows": evidence.new_scores,
        "Held out in the fit": findings.network or model.held_out_scores,
        "Linear baseline": findings.baseline,
    }
    compared_columns = {name: scores for name, scores in compared.items() if scores}
    rank = {name: place for place, name in enumerate(importance)}
    histograms = sorted(model.record.outliers, key=lambda h: rank.get(h.column, len(rank)))
    return {
        "version": dubito.__version__,
        "model": model,
        "evidence": evidence,
        "classes": model.target.classes.tolist() if isinstance(model.target, Labels) else None,
        "headlines": [(explain(name)[0], judged[name]) for name in _HEADLINES if name in judged],
        "latency_ms": model.latency_ms(),
        "warnings": _warnings(model, findings, importance),
        "acceptance": model.acceptance(**asdict(evidence.policy)),
        "score_columns": list(compared_columns),
        "score_rows": _score_rows(compared_columns),
        "quality_plots": _quality_plots(model, evidence, view),
        "importance": list(importance.items())[:_MOST_BARS],
        "loss_name": view.loss_name,
        "network": fit_plots.network_plot(model.architecture, model.schema, model.task.outputs),
        "fit_plots": _fit_plots(model),
        "outlier_plots": [fit_plots.outlier_plot(h) for h in histograms[:_MOST_HISTOGRAMS]],
    }


def _warnings(model: Model, findings: Findings, importance: Mapping[str, float]) -> list[str]:
    warnings = [*model.record.notes, *leak_warnings(findings.leaks)]
    if len(importance) > _MOST_BARS:
        first, *others = importance
        outweighs = importance[first] > sum(max(importance[name], 0) for name in others)
        if outweighs and first not in findings.leaks:
            warnings.append(
                f"Column {first!r} matters more than all the others together. Check that it is "
                "known at the time when a prediction is needed."
            )
    if findings.baseline.get("nll", np.inf) < findings.network.get("nll", -np.inf):
        warnings.append("On the held-out rows, a linear model has a lower NLL than the network.")
    return warnings


def _score_rows(compared: Mapping[str, Mapping[str, float]]) -> list[_ScoreRow]:
    present = [name for scores in compared.values() for name in scores]
    return [
        _ScoreRow(*explain(name), [scores.get(name) for scores in compared.values()])
        for name in dict.fromkeys([*SCORES, *present])
        if name in present
    ]


def _quality_plots(model: Model, evidence: Evidence, view: View) -> list[Plot]:
    sample = evidence.sample
    summary = summarise(model, sample)
    # The detector has seen the fit's rows, so for those it keeps cross-fitted scores of its own.
    kinds = {
        **_shuffled(sample.inputs),
        "These rows": None if evidence.new_scores is None else sample.inputs,
        "Foreign rows": evidence.foreign,
    }
    novelty = {name: novelty_scores(model, rows) for name, rows in kinds.items() if rows}
    return [
        quality_plots.reliability_plot(view.reliability(summary, sample.targets)),
        quality_plots.risk_coverage_plot(*view.risks(summary, sample.targets), view.risk_name),
        quality_plots.novelty_plot(model.detector.ordinary, novelty, evidence.policy.false_alarm),
    ]


def _importance(model: Model, evidence: Evidence, view: View) -> dict[str, float]:
    table = evidence.sample.inputs.table
    if table is None or isinstance(table, EncodedFeatures):  # no columns that the user knows
        return {}
    affordable = max(_IMPORTANCE_CELLS // table.columns, _FEWEST_ROWS)
    rows = min(len(table), affordable)
    sample, rng = evidence.sample.take(np.arange(rows)), np.random.default_rng(0)
    orders = [rng.permutation(rows) for _ in range(min(affordable // rows, _MOST_SHUFFLES))]

    def loss(shuffled: EncodedTable) -> float:
        return view.loss(summarise(model, replace(sample, inputs=shuffled)), sample.targets)

    return permutation_importance(table.take(slice(rows)), loss, orders)


def _shuffled(inputs: Encoded) -> dict[str, Encoded]:
    """Strange rows made of ordinary parts, under their name in the legend."""
    rng = np.random.default_rng(0)
    if isinstance(inputs, EncodedTable):
        return {"Columns shuffled": each_column_shuffled(inputs, rng)}
    return {
        "Tiles shuffled (auto trains on such)": tiles_shuffled(
            inputs.take(slice(_SHUFFLED_IMAGES)), rng
        )
    }


def _fit_plots(model: Model) -> list[Plot]:
    record = model.record
    plots = fit_plots.search_plots(record.search) if record.search else []
    if record.finalists:
        plots.append(fit_plots.finalists_plot(record.finalists))
    if record.depth_posterior:
        plots.append(fit_plots.depth_plot(record.depth_posterior, model.architecture.depth))
    return plots
