"""Putting the page together."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jinja2
import numpy as np

import dubito
from dubito.arrays import Floats
from dubito.atomic import write_atomically
from dubito.data.encoded import Encoded, EncodedImages, EncodedTable, EncodedTensors
from dubito.data.schema import TableSchema
from dubito.data.targets import Labels
from dubito.display import format_score
from dubito.findings.leaks import leak_warnings
from dubito.predictive.profile import data_digest
from dubito.report import fit_plots, quality_plots
from dubito.report.concerns import concerns, slice_faults
from dubito.report.contact_sheet import contact_sheets
from dubito.report.digest import column_digests
from dubito.report.effects import effect_plot, effects
from dubito.report.evidence import Evidence
from dubito.report.glossary import SCORES, explain, slice_columns
from dubito.report.importance import Importance, each_column_shuffled, permutation_importance
from dubito.report.intervals import Z, score_intervals, wilson
from dubito.report.slices import Slicing
from dubito.report.style import Plot, house_style
from dubito.report.thumbnails import tiles_shuffled
from dubito.report.views import View, view_of
from dubito.runtime.model import Model

_IMPORTANCE_CELLS = 60_000  # rows times columns times shuffles
_FEWEST_ROWS, _MOST_SHUFFLES = 200, 5
_MOST_BARS = 10
_MOST_EFFECTS, _EFFECT_ROWS, _FEWEST_EFFECT_ROWS = 6, 200, 20
_MOST_HISTOGRAMS = 6
_SHUFFLED_ROWS, _SHUFFLED_IMAGES = 5000, 300
_HEADLINES = ("cost", "accuracy", "auroc", "rmse", "nll", "coverage", "accepted")


@dataclass(frozen=True)
class _ScoreRow:
    title: str
    meaning: str
    value: float | None
    interval: tuple[float, float] | None
    others: list[float | None]  # one for each further column of the table


def write_report(path: str | os.PathLike[str], evidence: Evidence) -> None:
    """Write the page. It needs no network and no script, and holds no row unless asked."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dubito.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"score": format_score, "count": "{:,.0f}".format, "share": _share}
    with house_style():
        contents = _contents(evidence)
    page = environment.get_template("page.html.jinja").render(contents)
    write_atomically(path, page.encode(errors="replace"))


def _contents(evidence: Evidence) -> dict[str, Any]:
    model, view, scores = evidence.model, view_of(evidence), evidence.scores
    importance, intervals = _importance(evidence), score_intervals(evidence)
    held_out = evidence.findings.network or model.held_out_scores
    others = {
        "Held out in the fit": held_out if evidence.is_new else None,
        "Linear baseline": evidence.findings.baseline,
    }
    other_columns = {name: column for name, column in others.items() if column}
    rank = {name: place for place, name in enumerate(importance)}
    histograms = sorted(model.record.outliers, key=lambda h: rank.get(h.column, len(rank)))
    return {
        "version": dubito.__version__,
        "model": model,
        "evidence": evidence,
        "classes": model.target.classes.tolist() if isinstance(model.target, Labels) else None,
        "concerns": concerns(evidence),
        "notes": _notes(evidence, importance),
        "headlines": [
            (explain(name)[0], scores[name], intervals.get(name))
            for name in _HEADLINES
            if name in scores
        ],
        "latency_ms": model.latency_ms(),
        "score_columns": list(other_columns),
        "score_rows": _score_rows(scores, intervals, other_columns),
        "confusion": view.confusion(),
        "prediction_plots": view.plots(),
        "quality_plots": _quality_plots(evidence, view),
        "contact_sheets": contact_sheets(evidence),
        "subgroups": [_slice_table(evidence, slicing) for slicing in evidence.subgroups],
        "periods": evidence.periods and _slice_table(evidence, evidence.periods),
        "importance": [
            (name, rise, (rise - Z * error, rise + Z * error))
            for name, (rise, error) in list(importance.items())[:_MOST_BARS]
        ],
        "view": view,
        **_effects(evidence, view, importance),
        "columns": column_digests(evidence),
        "digests": _digests(evidence),
        "network": fit_plots.network_plot(model.architecture, model.schema, model.task.outputs),
        "fit_plots": _fit_plots(model),
        "outlier_plots": [fit_plots.outlier_plot(h) for h in histograms[:_MOST_HISTOGRAMS]],
    }


def _notes(evidence: Evidence, importance: Mapping[str, Importance]) -> list[str]:
    """What the fit found, which is so whatever rows judge the model."""
    findings = evidence.findings
    notes = leak_warnings(findings.leaks)
    if importance and evidence.model.schema.network_input[1] > _MOST_BARS:
        first, *others = importance
        outweighs = importance[first].rise > sum(importance[name].rise for name in others)
        if outweighs and first not in findings.leaks:
            notes.append(
                f"Column {first!r} matters more than all the others together. Check that it is "
                "known at the time when a prediction is needed."
            )
    if findings.baseline.get("nll", np.inf) < findings.network.get("nll", -np.inf):
        notes.append("On the held-out rows, a linear model has a lower NLL than the network.")
    return [*notes, *evidence.model.record.notes]


def _score_rows(
    scores: Mapping[str, float],
    intervals: Mapping[str, tuple[float, float]],
    others: Mapping[str, Mapping[str, float]],
) -> list[_ScoreRow]:
    present = [name for column in (scores, *others.values()) for name in column]
    return [
        _ScoreRow(
            *explain(name),
            scores.get(name),
            intervals.get(name),
            [column.get(name) for column in others.values()],
        )
        for name in dict.fromkeys([*SCORES, *present])
        if name in present
    ]


def _slice_table(evidence: Evidence, slicing: Slicing) -> dict[str, Any]:
    parts, names = evidence.slice_scores[slicing], slice_columns(evidence.scores)
    lines = [
        {
            "name": name,
            "scores": scores,
            "interval": wilson(scores["coverage"], scores["effective_rows"]),
            "faults": slice_faults(evidence, scores, len(parts)),
        }
        for name, scores in parts.items()
    ]
    titles = {name: explain(name)[0] for name in names}
    return {"name": slicing.name, "left_out": slicing.left_out, "titles": titles, "lines": lines}


def _quality_plots(evidence: Evidence, view: View) -> list[Plot]:
    model = evidence.model
    shuffled = _shuffled(evidence.some(_SHUFFLED_ROWS).inputs)
    # The detector has seen the fit's rows, so for those it keeps cross-fitted scores of its own.
    kinds = {
        **{name: model.outcomes(rows) for name, rows in shuffled.items()},
        "These rows": evidence.outcomes if evidence.is_new else None,
        "Foreign rows": evidence.foreign,
    }
    novelty = {name: rows.novelty_scores for name, rows in kinds.items() if rows}
    return [
        quality_plots.reliability_plot(view.reliability()),
        quality_plots.risk_coverage_plot(*view.risks(), evidence.weights, view.risk_name),
        quality_plots.novelty_plot(model.detector, novelty, evidence.policy),
    ]


def _importance(evidence: Evidence) -> dict[str, Importance]:
    if not isinstance(evidence.model.schema, TableSchema):  # no columns that the user knows
        return {}
    affordable = max(_IMPORTANCE_CELLS // evidence.sample.inputs.columns, _FEWEST_ROWS)
    sample, rng = evidence.some(affordable), np.random.default_rng(0)
    rows = len(sample.targets)
    orders = [rng.permutation(rows) for _ in range(min(affordable // rows, _MOST_SHUFFLES))]

    def losses(shuffled: EncodedTable) -> Floats:
        # Shuffling any column makes rows remote, which says nothing of that column's use.
        moved = replace(sample, inputs=shuffled, remoteness=np.zeros(rows))
        chunks = moved.passes(evidence.model.network, evidence.model.task)
        return -np.concatenate([c.mixture.log_likelihood(sample.targets[c.rows]) for c in chunks])

    assert isinstance(sample.inputs, EncodedTable)
    return permutation_importance(sample.inputs, losses, sample.design, orders)


def _effects(
    evidence: Evidence, view: View, importance: Mapping[str, Importance]
) -> dict[str, Any]:
    """Curves for numbers, and bars for categories, whose names may not go into a picture."""
    model, sample = evidence.model, evidence.some(_EFFECT_ROWS)
    table = sample.inputs
    if not isinstance(model.schema, TableSchema) or evidence.rows < _FEWEST_EFFECT_ROWS:
        return {"effects": []}
    assert isinstance(table, EncodedTable)

    def answer(rows: EncodedTable) -> float:
        return float(np.average(view.effects(model.expectations(rows)), weights=sample.weights))

    found, mean = effects(table, model.schema, importance, answer, _MOST_EFFECTS), answer(table)
    answers = np.concatenate([[mean], *(effect.answers for effect in found)])
    margin = 0.08 * np.ptp(answers) or 0.08 * abs(mean) or 1.0
    low, high = answers.min() - margin, answers.max() + margin
    drawn = [effect_plot(e, (low, high), mean) if e.is_curve else None for e in found]
    return {"effects": list(zip(found, drawn, strict=True)), "effect_scale": (low, mean, high)}


def _digests(evidence: Evidence) -> dict[str, str]:
    """SHA-256 sums that tie the page to one network and to two sets of rows."""
    model, sample = evidence.model, evidence.sample
    digests = {"Network": hashlib.sha256(model.network.graph).hexdigest()}
    if model.profile is not None:
        digests["Training rows"] = model.profile.digest.tobytes().hex()
    return digests | {"Rows judged here": data_digest(sample.inputs, sample.targets).hex()}


def _shuffled(inputs: Encoded) -> dict[str, Encoded]:
    """Strange rows made of ordinary parts, under their name in the legend."""
    rng = np.random.default_rng(0)
    if isinstance(inputs, EncodedImages):
        some = inputs.take(slice(_SHUFFLED_IMAGES))
        return {"Tiles shuffled (auto trains on such)": tiles_shuffled(some, rng)}
    if isinstance(inputs, EncodedTensors):
        values = inputs.take(slice(_SHUFFLED_IMAGES)).load()
        return {"Values shuffled among rows": EncodedTensors(rng.permuted(values, axis=0))}
    return {"Columns shuffled": each_column_shuffled(inputs, rng)}


def _fit_plots(model: Model) -> list[Plot]:
    record = model.record
    plots = fit_plots.search_plots(record.search) if record.search else []
    if record.finalists:
        plots.append(fit_plots.finalists_plot(record.finalists))
    if record.depth_posterior:
        plots.append(fit_plots.depth_plot(record.depth_posterior, model.architecture.depth))
    return plots


def _share(share: float) -> str:
    """A share above 0 never reads as none."""
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"
