"""Answers on ordinary data: far from the training rows, on skewed targets, and in a later month."""

import time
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
from dubito_bench.datasets import UCI, Split, count_splits, load_split
from dubito_bench.internals import Estimator, model_of, without_fallback
from dubito_bench.report import against_aim, cell, paragraphs, some_aims, table, with_published
from dubito_bench.results import Results
from dubito_bench.suite import Figures, Run, Schedule, Suite, Workspace, prefixed
from dubito_bench.suites.uci import published_nll
from dubito_bench.table_scores import catboost_intervals, fitted, interval_scores
from dubito_bench.timing import interleaved

_LARGE = ("kin8nm", "naval", "power", "protein")
_TUNED_ON = ("boston", "energy", "kin8nm", "naval")
_CLASSIFIED = ("loan", "heart-cleveland", "bank")
_CURVES = ("clusters", "matern")
_SKEWED, _PEOPLE, _COVERAGE = ("meddol", "mdvis"), 1_200, 0.9
_INTERVAL_SCORES = ("interval_score", "catboost_interval_score")
_TIMED, _BATCHES = ("concrete", "loan"), (1, 1_000)
_SPLITS, _STANDARD_SPLITS_OF_LARGE, _SKEWED_SPLITS, _SEEDS = 3, 1, 2, 3  # at the reduced schedule
_FEW_ROWS = ((21, 0.05), (43, 0.05), (101, 0.01))
_DRAWS, _WIDE, _SGD_STEPS = 100, 5_000, 4_000

_ABOUT = f"""
`auto` with its defaults, but at the reduced schedule with the quick effort on the UCI sets, on the
classification tables and for the times. A cell with an arrow is one fit without
[the fallback](../docs/answers.md#far-from-the-training-rows), then with it.
Its constants were chosen on gap splits of {", ".join(_TUNED_ON)}, and on the clusters.
With n rows to calibrate, false alarms are expected at ⌊rate (n + 1)⌋ / (n + 1), just under the
rate, and a mean of {_DRAWS} draws varies by about a tenth of that.
"""
_ABOUT_SKEWED = f"""
Spending and visits in the RAND health experiment, with {_PEOPLE:,} people to train and the others
to test. `total` is the predictions' sum over the targets' sum. The other figures are of the test
rows' intervals at {_COVERAGE}, and after the slash of CatBoost's conformalised quantiles.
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


def skewed_target(workspace: Workspace, seed: int, target: str, fit: Mapping[str, Any]) -> Figures:
    rows = pd.read_csv(workspace.data / "tables" / "rand-health.csv")
    people = rows.pop("zper")
    is_test = ~people.isin(np.random.default_rng(seed).permutation(people.unique())[:_PEOPLE])
    table = rows.drop(columns=list(_SKEWED)).join(rows[target])
    split, groups = Split.of(table, np.flatnonzero(is_test)), people[~is_test]
    model = fitted(Regressor, fit, seed, split.X_train, split.y_train, groups)
    ours = model.predict_interval(split.X_test, _COVERAGE)
    theirs = catboost_intervals(split, seed, groups, _COVERAGE)
    return {
        "training_total": model.predict(split.X_train).sum() / split.y_train.sum(),
        "test_total": model.predict(split.X_test).sum() / split.y_test.sum(),
        **interval_scores(split.y_test, ours, _COVERAGE),
        **prefixed("catboost", interval_scores(split.y_test, theirs, _COVERAGE)),
    }


def assess_time(workspace: Workspace, seed: int, table: str, fit: Mapping[str, Any]) -> Figures:
    """Processor time with the fallback, over that of the same fit without it."""
    split = load_split(workspace.data, table, seed)
    kind: Any = Regressor if table in UCI else Classifier
    model = fitted(kind, fit, seed, split.X_train, split.y_train)
    models = {"with": model, "without": without_fallback(model)}
    figures: Figures = {}
    for size in _BATCHES:
        rows = split.X_test.iloc[np.arange(size) % len(split.X_test)]
        calls = {name: partial(each.assess, rows) for name, each in models.items()}
        timings = interleaved(calls, clock=time.process_time)
        figures |= prefixed(f"batch_{size}", timings.figures("with", over="without"))
    return figures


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
            draws = ((draw(rows, 2023), draw(1_000, 2023)[0]) for _ in range(_DRAWS))
            figures[f"few_{rows}"] = fmean(
                _unfamiliar(model.calibrate(*few), fresh, false_alarm=rate) for few, fresh in draws
            )
    wide = rng.normal(size=(400, _WIDE))
    plain = {**fit, "method": "plain", "effort": "quick"}  # which learns the rows by heart
    learnt = fitted(Classifier, plain, seed, wide, wide[:, 0] + wide[:, 1] > 0)
    return figures | {"wide": _unfamiliar(learnt, wide)}


def _unfamiliar(model: Estimator, X: Any, **options: Any) -> float:
    return float((model.assess(X, **options)["decision"] == "unfamiliar").mean())


def _runs(schedule: Schedule) -> Iterator[Run]:
    is_reduced = schedule == "reduced"
    default = {"method": "auto", "effort": "standard"}
    fit = default | {"effort": "quick"} if is_reduced else default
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
        settings = {"curve": curve, "fit": default}
        yield Run(between_clusters, {"part": "curves", "curve": curve}, seed, settings, (), 0.7)
    for seed in range(_SEEDS):
        settings = {"curve": "matern", "steps": _SGD_STEPS}
        yield Run(toy_problems.dun_by_sgd, {"part": "dun-by-sgd"}, seed, settings, (), 0.9)
    for target, seed in product(_SKEWED, range(_SKEWED_SPLITS if is_reduced else 5)):
        labels, settings = {"part": "skewed", "target": target}, {"target": target, "fit": default}
        yield Run(skewed_target, labels, seed, settings, ("rand-health",), 1)
    yield Run(later_flights, {"part": "flights"}, 0, {"fit": default}, ("flights",), 2)
    yield Run(moved_base_rate, {"part": "base-rate"}, 0, {"fit": fit}, ("bank",), minutes)
    yield Run(made_up_tables, {"part": "made-up"}, 0, {"fit": default}, (), 1.5)
    for name in _TIMED:
        labels, settings = {"part": "time", "table": name}, {"table": name, "fit": fit}
        yield Run(assess_time, labels, 0, settings, (name,), minutes, alone=True)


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
    totals, of_intervals = ("training_total", "test_total"), ("interval_score", "above", "negative")
    on_skewed = (
        [
            target,
            *(cell(group, f) for f in totals),
            *(f"{cell(group, f)} / {cell(group, f'catboost_{f}')}" for f in of_intervals),
        ]
        for target, group in results.by("target", _SKEWED).items()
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
        f"On Matérn, a DUN that is trained as its authors did, by {_SGD_STEPS:,} steps of SGD on "
        f"all the rows, has {cell(results.where(part='dun-by-sgd'), 'epistemic_between', 2)} "
        "without the fallback. The `toy` suite has that of `dun`, which is trained by Adam.",
        _ABOUT_SKEWED,
        table(["", *(f.replace("_", " ") for f in (*totals, *of_intervals))], on_skewed),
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

    def ratio(figure: str, over: str, **labels: str) -> float:
        return results.mean(figure, **labels) / results.mean(over, **labels)

    def worst(figure: str, ideal: float = 0, **labels: str) -> float:
        return float(max(abs(value - ideal) for value in results.values(figure, **labels)))

    yield ["Gap splits: mean coverage", *against_aim(lambda: fmean(coverages()), least=0.85)]
    yield ["Gap splits: the worst set's coverage", *against_aim(lambda: min(coverages()), 0.7)]
    yield ["Gap splits: the worst set's NLL, less the DUN's", *against_aim(over_dun, most=0)]
    yield ["Standard splits: the most that it adds to a set's NLL", *against_aim(cost, most=0.02)]
    for curve in _CURVES:
        share = partial(ratio, "epistemic", "gp", curve=curve)
        yield [f"{curve}: epistemic deviation, over the GP's", *against_aim(share, least=0.5)]
    for target in _SKEWED:
        for what, measure, limit in (
            ("the training total's worst error", partial(worst, "training_total", 1), 0.05),
            ("ends below zero", partial(worst, "negative"), 0),
            ("rows above the interval", partial(results.mean, "above"), 0.07),
            ("interval score, over CatBoost's", partial(ratio, *_INTERVAL_SCORES), 1),
        ):
            yield [f"{target}: {what}", *against_aim(partial(measure, target=target), most=limit)]
    for size in _BATCHES:
        what = f"`assess` in batches of {size:,}: time with the fallback, over without"
        yield [what, *against_aim(partial(worst, f"batch_{size}_ratio"), most=1.15)]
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


def _summary(results: Results) -> str:
    gaps, standard = (results.where(part=part).by("table", UCI) for part in ("gap", "standard"))
    aims = _aims(results, gaps, standard)
    return paragraphs(
        "In a gap split of a UCI set, the test rows lie in a range that training never saw. "
        "Coverage is at 0.9, and `meddol` is skewed medical spending.",
        some_aims(aims, "mean coverage", "set's coverage", "meddol: interval", "May's flights"),
    )


SUITE = Suite(title="Away from the training rows", runs=_runs, report=_report, summary=_summary)
