"""One self-contained HTML page about a model, for a reviewer to file.

This module computes what the page shows, and `report.html.jinja` lays it out.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from html import escape
from itertools import islice
from pathlib import PurePath
from typing import Any

import jinja2
import numpy as np
import pandas as pd

import dubito
from dubito.arrays import Ints
from dubito.atomic import write_atomically
from dubito.data.categories import CategoryColumn
from dubito.data.encoded import UNSEEN, EncodedTable
from dubito.data.numbers import NumberColumn
from dubito.data.pictures import Shape, png_text
from dubito.data.table import TableSchema
from dubito.display import format_score
from dubito.predictive.profile import Tally, data_digest
from dubito.review import fit_plots, free_name, plots
from dubito.review.concerns import concerns, faults, leak_warnings
from dubito.review.drift import ANSWERS, column_counts
from dubito.review.effects import Importance, nll_importance, partial_dependence
from dubito.review.evidence import Evidence, Z, image_schema, wilson
from dubito.runtime.reasons import usual_range

_MOST_BARS, _MOST_LABELS, _MOST_PANELS = 10, 10, 6
_EFFECT_ROWS, _FEWEST_EFFECT_ROWS = 200, 20
_THUMBNAILS, _THUMBNAIL_SIDE = 16, 96

_GLOSSARY = {
    "cost": ("Cost", "Mean cost of a row, if every prediction is acted on"),
    "cost_with_referrals": ("Cost with referrals", "The same, if rows not accepted are referred"),
    "accuracy": ("Accuracy", "Share of predictions that are right"),
    "f1": ("F1", "Balance of precision and recall; higher is better"),
    "auroc": ("AUROC", "How well the probabilities rank the rows; 0.5 is chance"),
    "rmse": ("RMSE", "Root mean squared error, in the target's units"),
    "poisson_deviance": ("Poisson deviance", "Error of the rates, by exposure; lower is better"),
    "tweedie_deviance": ("Tweedie deviance", "Error of the rates, by exposure, at a power of 1.5"),
    "gamma_deviance": ("Gamma deviance", "Error of the rates, by exposure; lower is better"),
    "gini": ("Gini", "How well the predicted rates rank the risks; 0 is chance"),
    "actual_over_expected": ("Actual / expected", "The true total over the predicted one"),
    "nll": ("NLL", "Negative log-likelihood; lower is better"),
    "brier": ("Brier", "Squared error of the probabilities; lower is better"),
    "crps": ("CRPS", "Error of the whole distribution, in the target's units"),
    "ece": ("ECE", "Mean gap between confidence and accuracy"),
    "rce": ("RCE", "Calibration error of the standard deviation; 0 is best"),
    "tce": ("TCE", "The same, for the smallest and the largest errors"),
    "coverage": ("Coverage", "Share of sets or intervals that hold the truth"),
    "set_size": ("Set size", "Labels in a prediction set, on average"),
    "width": ("Width", "Mean width of the intervals"),
    "aurc": ("AURC", "Area under the risk and coverage curve; lower is better"),
    "accepted": ("Accepted", "Share of rows that need no second look"),
    "accepted_error": ("Error if accepted", "Share of the accepted predictions that are wrong"),
    "accepted_rmse": ("RMSE if accepted", "RMSE of the accepted rows"),
    "unfamiliar": ("Unfamiliar", "Share of rows unlike the training rows"),
    "known_bad_caught": ("Known-bad caught", "Share of such examples flagged, each held out"),
    "ood_auroc": ("Foreign AUROC", "How well novelty tells the foreign rows apart"),
    "ood_fpr_at_95": ("Foreign FPR at 95%", "Foreign rows that pass where 95% of these rows do"),
    "ood_unfamiliar": ("Foreign unfamiliar", "Share of the foreign rows called unfamiliar"),
    "delta_certainty": ("Delta certainty", "Drop in mean confidence on the foreign rows"),
    "delta_std": ("Delta std", "Rise in mean standard deviation on the foreign rows"),
}


@dataclass(frozen=True)
class Report:
    """A page of HTML, which a notebook displays."""

    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        # In a frame, so that the page's styles and the notebook's leave each other alone.
        style = "width: 100%; height: 80vh; min-height: 40em; border: 0; background: white"
        page = escape(self.html)
        return f'<iframe title="Model report" sandbox style="{style}" srcdoc="{page}"></iframe>'


def write_report(path: str | os.PathLike[str] | None, evidence: Evidence) -> Report:
    """Render the page, and write it to any `path`. It needs no network and runs no script."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dubito.review", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"score": format_score, "count": "{:,.0f}".format, "share": _share}
    environment.globals |= {"glossary": _glossary, "wilson": wilson, "faults": faults, "Z": Z}
    with plots.house_style():
        page = environment.get_template("report.html.jinja").render(_contents(evidence))
    content = page.encode(errors="replace")
    if path is not None:
        write_atomically(path, content)
    return Report(content.decode())


def _contents(evidence: Evidence) -> dict[str, Any]:
    model, importance = evidence.model, nll_importance(evidence)
    rank = {name: place for place, name in enumerate(importance)}
    histograms = sorted(model.record.outliers, key=lambda h: rank.get(h.column, len(rank)))
    of_task = plots.label_plots if evidence.classes else plots.value_plots
    of_trust = (plots.reliability_plot, plots.risk_coverage_plot, plots.novelty_plot)
    others = {
        "Held out in the fit": evidence.held_out_scores if evidence.is_new else {},
        "Linear baseline": evidence.findings.baseline,
    }
    scored = [name for scores in (evidence.scores, *others.values()) for name in scores]
    return {
        "version": dubito.__version__,
        "model": model,
        "evidence": evidence,
        "concerns": concerns(evidence),
        "notes": [*_notes(evidence, importance)],
        "score_names": [name for name in dict.fromkeys([*_GLOSSARY, *scored]) if name in scored],
        "other_scores": {title: scores for title, scores in others.items() if scores},
        "confusion": confusion(evidence) if evidence.classes else None,
        "prediction_plots": of_task(evidence),
        "trust_plots": [plot(evidence) for plot in of_trust],
        "contact_sheets": _contact_sheets(evidence),
        "importance": [*importance.items()][:_MOST_BARS],
        **_effects(evidence, importance),
        "columns": _column_summaries(evidence),
        "digests": _digests(evidence),
        "network_plot": fit_plots.network_plot(model),
        "search_plots": fit_plots.search_plots(model),
        "outlier_plots": [*map(fit_plots.outlier_plot, histograms[:_MOST_PANELS])],
    }


def _glossary(score: str) -> tuple[str, str]:
    """The title and the meaning of a score."""
    if label := score.partition("coverage_")[2]:
        return f"Coverage of “{label}”", "Coverage within this class"
    return _GLOSSARY.get(score, (score, ""))


def _share(share: float) -> str:
    """A share above 0 never reads as none."""
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def _notes(evidence: Evidence, importance: Mapping[str, Importance]) -> Iterator[str]:
    """What the reviewer should check, though no promise is broken."""
    findings = evidence.findings
    yield from leak_warnings(findings.leaks)
    if importance and evidence.model.schema.network_input[1] > _MOST_BARS:
        first, *others = importance
        outweighs = importance[first].rise > sum(importance[name].rise for name in others)
        if outweighs and first not in findings.leaks:
            yield (
                f"Column {first!r} matters more than all the others together. Check that it is "
                "known at the time when a prediction is needed."
            )
    if findings.baseline.get("nll", np.inf) < findings.network.get("nll", -np.inf):
        yield "On the held-out rows, a linear model has a lower NLL than the network."
    yield from evidence.model.record.notes


def confusion(evidence: Evidence) -> pd.DataFrame:
    """Weighted counts of rows, with a line for each true label.

    `counts` is the line of the confusion matrix, and `expected` the sum of the label's
    probabilities. Of many labels, those that are mistaken most are shown, and the others as one.
    """
    labels, decided, weights = evidence.sample.targets, evidence.choice.labels, evidence.weights
    is_wrong, classes = decided != labels, evidence.classes
    mistakes = np.bincount(labels[is_wrong], minlength=len(classes))
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_LABELS])
    names = [str(classes[i]) for i in shown] + ["(all others)"] * (len(shown) < len(classes))
    line = np.full(len(classes), len(shown))
    line[shown] = np.arange(len(shown))
    size, true, is_accepted = len(names), line[labels], evidence.answers["decision"] == "accept"
    columns = {
        "counts": [*np.bincount(true * size + line[decided], weights, size**2).reshape(size, -1)],
        "expected": np.bincount(line, weights @ evidence.outcomes.expectations),
        "found": np.bincount(true, weights * ~is_wrong, size),
        "covered": np.bincount(true, weights * evidence.is_covered, size),
        "accepted_wrong": np.bincount(true, weights * (is_wrong & is_accepted), size),
    }
    return pd.DataFrame(columns, index=names)


def _contact_sheets(evidence: Evidence) -> dict[str, list[tuple[str, str, str]]]:
    """Under each title, the worst images first: a PNG in base64, a name and a caption."""
    if (images := evidence.images) is None:
        return {}
    height, width, channels = image_schema(evidence.model.schema).shape
    scale = min(_THUMBNAIL_SIDE / max(height, width), 1)
    shape = Shape(max(round(scale * height), 1), max(round(scale * width), 1), channels)

    def sheet(rows: Ints, captions: list[str]) -> list[tuple[str, str, str]]:
        if not len(shown := images.take(rows)):
            return []
        names = [PurePath(path).name for path in shown.shown().get("path", ())]
        names = names or [f"image {position + 1:,}" for position in shown.chosen]
        return [*zip(map(png_text, shown.encode(shape).load()), names, captions, strict=True)]

    outcomes, truths = evidence.outcomes, evidence.sample.targets
    strangest = np.argsort(-outcomes.novelty_scores, kind="stable")[:_THUMBNAILS]
    scores = [f"novelty score {score:.1f}" for score in outcomes.novelty_scores[strangest]]
    if classes := evidence.classes:
        guesses, p = outcomes.expectations.argmax(axis=1), outcomes.expectations.max(axis=1)
        wrong = np.flatnonzero(guesses != truths)
        wrong = wrong[np.argsort(-p[wrong], kind="stable")[:_THUMBNAILS]]
        pairs = [(classes[truths[i]], f"{classes[guesses[i]]} at {p[i]:.0%}") for i in wrong]
    else:
        wrong = np.argsort(-outcomes.losses["nll"], kind="stable")[:_THUMBNAILS]
        means = outcomes.expectations[:, 0]
        pairs = [(format_score(truths[i], 3), format_score(means[i], 3)) for i in wrong]
    return {
        "The most unfamiliar": sheet(strangest, scores),
        "The most confidently wrong": sheet(wrong, [f"{a}, taken for {b}" for a, b in pairs]),
    }


def _effects(evidence: Evidence, importance: Mapping[str, Importance]) -> dict[str, Any]:
    """Curves for numbers, and bars for categories, whose names may not go into a picture."""
    model, sample, output = evidence.model, evidence.subsample(_EFFECT_ROWS), evidence.subject
    if not isinstance(model.schema, TableSchema) or evidence.rows < _FEWEST_EFFECT_ROWS:
        return {"effects": []}
    if output is None:  # the commonest label's probability, or a regressor's mean
        output = int(np.bincount(evidence.sample.targets).argmax()) if evidence.classes else 0

    def answer(rows: EncodedTable) -> float:
        return float(np.average(model.expectations(rows)[:, output], weights=sample.weights))

    table = sample.inputs
    assert isinstance(table, EncodedTable)
    found = [*islice(partial_dependence(table, model.schema, importance, answer), _MOST_PANELS)]
    answers = np.concatenate([[mean := answer(table)], *(effect.answers for effect in found)])
    margin = 0.08 * (np.ptp(answers) or abs(mean)) or 1.0
    scale = answers.min() - margin, mean, answers.max() + margin
    drawn = [(e, plots.effect_plot(e, *scale) if e.is_curve else None) for e in found]
    return {"effects": drawn, "effect_scale": scale, "effect_output": output}


@dataclass
class _ColumnSummary:
    """One column in training, beside the same in the rows that judge. What is unknown is None."""

    name: str
    kind: str
    remark: str
    usual: str = ""  # in training
    gaps: float | None = None  # the share missing in training
    gaps_here: float | None = None  # of a category, with the values that training never saw
    psi: float | None = None
    drifted: bool = False


def _column_summaries(evidence: Evidence) -> list[_ColumnSummary]:
    model, table = evidence.model, evidence.sample.inputs.table
    schema, profile = model.schema, model.profile.table if model.profile else None
    lines = [_ColumnSummary(*column) for column in schema.describe()]
    if not isinstance(schema, TableSchema) or profile is None or table is None:
        return lines
    by_name, here = {line.name: line for line in lines}, Tally.of(table, schema, profile.edges)
    verdicts = {} if evidence.drift is None else evidence.drift.to_dict("index")
    for column, slot, counts in column_counts(schema, profile.tally, here):
        line, shares = by_name[column.name], counts / counts.sum(axis=1, keepdims=True)
        line.gaps, line.gaps_here = shares[:, -1]
        if isinstance(column, NumberColumn):
            line.usual = usual_range(profile, slot, column)
        elif isinstance(column, CategoryColumn):
            line.gaps, line.gaps_here = shares[:, UNSEEN] + shares[:, -1] * column.has_missing
            if len(levels := shares[0, 1 : 1 + len(column.levels)]):
                line.usual = f"{levels.max():.0%} {column.levels[levels.argmax()]}"
        if verdict := verdicts.get(free_name(column.name, ANSWERS, schema.names)):
            line.psi, line.drifted = verdict["psi"], verdict["drifted"]
    return lines


def _digests(evidence: Evidence) -> dict[str, str]:
    """SHA-256 sums that tie the page to one network and to two sets of rows."""
    model, sample = evidence.model, evidence.sample
    digests = {"Network": hashlib.sha256(model.network.graph).hexdigest()}
    if model.profile is not None:
        digests["Training rows"] = model.profile.digest.tobytes().hex()
    return digests | {"Rows judged here": data_digest(sample.inputs, sample.targets).hex()}
