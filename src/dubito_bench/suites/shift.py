"""Answers on rows that differ from the training rows: in a gap, in a later month, or broken."""

import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from dubito import Classifier, Regressor
from dubito.errors import DubitoWarning
from dubito_bench import toy_problems
from dubito_bench.datasets import UCI, count_splits, load_split
from dubito_bench.internals import Estimator, model_of, without_fallback
from dubito_bench.report import against_aim, cell, paragraphs, table, with_published
from dubito_bench.results import Results
from dubito_bench.suite import Figures, Run, Schedule, Suite, Workspace, prefixed
from dubito_bench.suites.uci import published_nll
from dubito_bench.table_scores import fitted

_LARGE = ("kin8nm", "naval", "power", "protein")
_TUNED_ON = ("boston", "energy", "kin8nm", "naval")
_CLASSIFIED = ("loan", "heart-cleveland", "bank")
_CURVES = ("clusters", "matern")
_SPLITS, _STANDARD_SPLITS_OF_LARGE, _SEEDS = 3, 2, 3  # at the reduced schedule
_FEW_ROWS = ((21, 0.05), (43, 0.05), (101, 0.01))
_DRAWS, _WIDE = 100, 5_000

_ABOUT = f"""
`auto` at the quick effort, and at the standard one on the curves and at the published schedule.
Each cell is one fit without [the fallback](answers.md#far-from-the-training-rows), then with it.
Its constants were chosen on gap splits of {", ".join(_TUNED_ON)}, and on the clusters.
"""


def both_ways(
    workspace: Workspace, seed: int, table: str, fit: Mapping[str, Any], gap: bool
) -> Figures:
    split = load_split(workspace.data, table, seed, gap=gap)
    kind: Any = Regressor if table in UCI else Classifier
    model = fitted(kind, fit, seed, split.X_train, split.y_train)

    def scores(estimator: Estimator) -> Figures:
        found = model_of(estimator).evaluate(split.X_test, split.y_test)
        return {name: found[name] for name in ("nll", "coverage", "unfamiliar")}

    return scores(model) | prefixed("own", scores(without_fallback(model)))


def between_clusters(
    workspace: Workspace, seed: int, curve: str, fit: Mapping[str, Any]
) -> Figures:
    points = toy_problems.make_curve(curve, seed)
    model = fitted(Regressor, fit, seed, points.x[:, None], points.y)
    grid = points.grid[points.is_between, None]
    return {
        "epistemic": model.assess(grid)["epistemic_std"].mean(),
        "own_epistemic": without_fallback(model).assess(grid)["epistemic_std"].mean(),
        "gp": toy_problems.gp_on_curve(workspace, seed, curve)["epistemic_between"],
    }


def later_flights(workspace: Workspace, seed: int, fit: Mapping[str, Any]) -> Figures:
    X = pd.read_csv(workspace.data / "tables" / "flights.csv")
    y, month = X.pop("late"), pd.to_datetime(X["date"]).dt.month
    model = fitted(Classifier, fit, seed, X[month < 5], y[month < 5])
    may, june = X[month == 5], X[month == 6]
    figures = {"may": _unfamiliar(model, may)}
    model.calibrate(may, y[month == 5])
    broken = june.assign(sched_dep_time=june["sched_dep_time"] // 100)
    return figures | {"broken": _unfamiliar(model, broken)}


def moved_base_rate(workspace: Workspace, seed: int, fit: Mapping[str, Any]) -> Figures:
    """Trained on balanced rows of one half, calibrated on the other, and judged on a test fold."""
    split = load_split(workspace.data, "bank", seed)
    X, y, rare = split.X_train, split.y_train, split.y_train.value_counts().idxmin()
    half = y.iloc[::2]
    balanced = half.groupby(half).sample(int((half == rare).sum()), random_state=seed)
    model = fitted(Classifier, fit, seed, X.loc[balanced.index], balanced)
    model.calibrate(X.iloc[1::2], y.iloc[1::2])
    probabilities = model.predict_proba(split.X_test)[:, model.classes_ == rare]
    return {"rate_error": abs(probabilities.mean() - (split.y_test == rare).mean())}


def made_up_tables(workspace: Workspace, seed: int, fit: Mapping[str, Any]) -> Figures:
    """Tables that never change, so every `unfamiliar` is a false alarm."""
    rng = np.random.default_rng(seed)

    def draw(rows: int, year: int) -> tuple[pd.DataFrame, pd.Series]:
        X = pd.DataFrame(rng.normal(size=(rows, 4)), columns=list("abcd"))
        days = pd.to_timedelta(rng.integers(365, size=rows), "D")
        X = X.assign(day=pd.Timestamp(year, 1, 1) + days, flag=1.0 * (rng.random(rows) < 0.01))
        return X, X["a"] + X["b"] ** 2 + X["flag"] + rng.normal(0, 0.3, rows)

    model, later = fitted(Regressor, fit, seed, *draw(2_000, 2022)), draw(2_000, 2023)[0]
    figures = {"year": _unfamiliar(model, later), "rare": _unfamiliar(model, later.assign(flag=1))}
    with warnings.catch_warnings(action="ignore", category=DubitoWarning):  # of the few rows
        for rows, rate in _FEW_ROWS:
            figures[f"few_{rows}"] = fmean(
                _unfamiliar(model.calibrate(*draw(rows, 2023)), later[:1_000], false_alarm=rate)
                for _ in range(_DRAWS)
            )
    wide = rng.normal(size=(400, _WIDE))
    plain = {**fit, "method": "plain"}  # which learns the rows by heart
    learnt = fitted(Classifier, plain, seed, wide, wide[:, 0] + wide[:, 1] > 0)
    return figures | {"wide": _unfamiliar(learnt, wide)}


def _unfamiliar(model: Estimator, X: Any, **options: Any) -> float:
    return float((model.assess(X, **options)["decision"] == "unfamiliar").mean())


def _runs(schedule: Schedule) -> Iterator[Run]:
    is_reduced = schedule == "reduced"
    fit = {"method": "auto", "effort": "quick" if is_reduced else "standard"}
    minutes = 0.2 if is_reduced else 0.65
    for part, name in (*product(("gap", "standard"), UCI), *product(["standard"], _CLASSIFIED)):
        gap, is_large = part == "gap", name in _LARGE
        count = count_splits(name, gap=gap)
        if is_reduced and (is_large or not gap):
            count = _STANDARD_SPLITS_OF_LARGE if is_large and not gap else _SPLITS
        settings, labels = {"table": name, "fit": fit, "gap": gap}, {"part": part, "table": name}
        for seed in range(count):
            yield Run(both_ways, labels, seed, settings, (name,), minutes * (3 if is_large else 1))
    for curve, seed in product(_CURVES, range(_SEEDS)):
        settings = {"curve": curve, "fit": fit | {"effort": "standard"}}
        yield Run(between_clusters, {"part": "curves", "curve": curve}, seed, settings, (), 0.7)
    yield Run(later_flights, {"part": "flights"}, 0, {"fit": fit}, ("flights",), 3 * minutes)
    yield Run(moved_base_rate, {"part": "base-rate"}, 0, {"fit": fit}, ("bank",), minutes)
    yield Run(made_up_tables, {"part": "made-up"}, 0, {"fit": fit}, (), 1 + minutes)


def _pair(results: Results, figure: str, decimals: int = 2) -> str:
    return f"{cell(results, f'own_{figure}', decimals)} → {cell(results, figure, decimals)}"


def _report(results: Results) -> str:
    gaps = results.where(part="gap").by("table", UCI)
    standard = results.where(part="standard").by("table", (*UCI, *_CLASSIFIED))
    curves = results.by("curve", _CURVES)
    on_gaps = (
        [
            name,
            str(len(group)),
            with_published(_pair(group, "nll"), published_nll("gap", "dun", name), 2),
            _pair(group, "coverage"),
            cell(group, "unfamiliar", 2),
        ]
        for name, group in gaps.items()
    )
    on_standard = (
        [name, str(len(group)), *(_pair(group, f, 3) for f in ("nll", "coverage", "unfamiliar"))]
        for name, group in standard.items()
    )
    on_curves = (
        [c, _pair(group, "epistemic"), cell(group, "gp", 2)] for c, group in curves.items()
    )
    return paragraphs(
        _ABOUT,
        table(["", "aim", "", "measured"], _aims(results, gaps, standard), text_columns=3),
        "On gap splits, the test rows lie in a range that training never saw. The published NLL is "
        "the DUN's, over all splits.",
        table(["", "splits", "nll", "coverage at 0.9", "unfamiliar"], on_gaps),
        "On standard splits:",
        table(["", "splits", "nll", "coverage at 0.9", "false alarms"], on_standard),
        "The epistemic standard deviation between the clusters of the `toy` suite's curves:",
        table(["", "auto", "Gaussian process"], on_curves),
    )


def _aims(
    results: Results, gaps: Mapping[str, Results], standard: Mapping[str, Results]
) -> Iterator[list[str]]:
    def coverages() -> list[float]:
        return [group.mean("coverage") for group in gaps.values()]

    def over_dun() -> float:
        return max(g.mean("nll") - published_nll("gap", "dun", name) for name, g in gaps.items())

    def cost() -> float:
        return max(group.mean("nll") - group.mean("own_nll") for group in standard.values())

    yield ["Gap splits: mean coverage", *against_aim(lambda: fmean(coverages()), least=0.85)]
    yield ["Gap splits: the worst set's coverage", *against_aim(lambda: min(coverages()), 0.7)]
    yield ["Gap splits: the worst set's NLL, less the DUN's", *against_aim(over_dun, most=0)]
    yield ["Standard splits: the most that it adds to a set's NLL", *against_aim(cost, most=0.02)]
    recorded = {
        "Unfamiliar: May's flights, after January to April": ("may", None, 0.1),
        "Unfamiliar: June's with hours for times, after `calibrate` on May": ("broken", 0.95, None),
        "Unfamiliar: an unchanged table a year later": ("year", None, 0.1),
        "Unfamiliar: a value that 1% of its training rows had": ("rare", None, 0.1),
        f"Unfamiliar: the training rows of `plain` on {_WIDE:,} columns": ("wide", None, 0.1),
        **{
            f"False alarms at {rate}, over {_DRAWS} draws of {n} rows": (f"few_{n}", None, rate)
            for n, rate in _FEW_ROWS
        },
        "bank, trained balanced: the base rate's error after `calibrate`": (
            "rate_error",
            None,
            0.02,
        ),
    }
    for what, (figure, least, most) in recorded.items():
        yield [what, *against_aim(partial(results.mean, figure), least, most)]


SUITE = Suite(title="Away from the training rows", runs=_runs, report=_report)
