"""What a model review relies on: costs, time, explanations and drift. Every fit is `quick`."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dubito import Classifier, Regressor, load
from dubito.arrays import Bools, Floats
from dubito.sessions import open_session
from dubito_bench.datasets import FOLDS, load_split
from dubito_bench.report import cell, means_table, paragraphs, table
from dubito_bench.results import Results
from dubito_bench.suite import Figures, Run, Schedule, Suite, Workspace

# The file, the target, and the column of dates.
_TABLES = {
    "bank": ("tables/bank.csv", "y", None),
    "flights": ("tables/flights.csv", "late", "date"),
    "hotel-rates": ("tables/hotel-rates.csv", "avg_price_per_room", "arrival_date"),
    "power": ("uci/power.csv", None, None),
}
_MONTHS = {
    "hotel-rates": ("2017-02", "2017-05", "2017-08"),
    "flights": ("2013-06", "2013-09", "2013-12"),
}
_MISS = 8  # the cost of missing a subscriber, in wasted calls
_BATCH, _ORDINARY, _CHANGED = 1000, 200, 20  # rows; batches; batches for each column and change
_CHANGES = ("scaled", "scaled_and_rounded", "fifth_lost")


def costs(workspace: Workspace, seed: int) -> Figures:
    """Each of bank's rows is answered by the fold that did not train on it."""
    truths, chances, called, agreed = [], [], [], []
    for fold in range(FOLDS):
        split = load_split(workspace.data, "bank", fold)
        train, test = (X.drop(columns="duration") for X in (split.X_train, split.X_test))
        model = _fitted(workspace, f"bank-fold-{fold}", seed, train, split.y_train)
        assert isinstance(model, Classifier)
        truths.append(split.y_test == "yes")
        chances.append(model.predict_proba(test)[:, 1])
        called.append(model.predict(test, costs={"yes": _MISS}) == "yes")
        agreed.append(_export_agrees(model, test, costs={"yes": _MISS}, refer_cost=0.6))
    truth, p, decided = np.concatenate(truths), np.concatenate(chances), np.concatenate(called)
    # Hindsight gains something even on exact probabilities: draw outcomes from them to see what.
    drawn = np.random.default_rng(seed).random((200, len(p))) < p
    return {
        "likeliest_label": _cost(truth, p > 0.5),
        "with_costs": _cost(truth, decided),
        "best_threshold": _least_cost(truth, p),
        "ratio": _cost(truth, decided) / _least_cost(truth, p),
        "ratio_if_exact": np.mean([_cost(row, decided) / _least_cost(row, p) for row in drawn]),
        "export_agrees": np.concatenate(agreed).mean(),
    }


def next_month(workspace: Workspace, seed: int, name: str, month: str, timed: bool) -> Figures:
    X, y = _read(workspace, name)
    dates = _TABLES[name][2]
    months = X[dates].str[:7]
    past, test, truth = months < month, X[months == month], y[months == month]
    stem = f"{name}-before-{month}{'-timed' * timed}"
    model = _fitted(workspace, stem, seed, X[past], y[past], time=dates if timed else None)
    answers = model.assess(test)
    if isinstance(model, Classifier):
        sets = answers["prediction_set"]
        covered, size = np.array(list(map(tuple.__contains__, sets, truth))), sets.map(len)
    else:
        covered = truth.between(answers["lower"], answers["upper"]).to_numpy()
        size = answers["upper"] - answers["lower"]
    nll = -model.log_likelihood(test, truth).mean()
    return {"coverage": covered.mean(), "width_or_set_size": size.mean(), "nll": nll}


def explanations(workspace: Workspace, seed: int) -> Figures:
    X, y = _read(workspace, "hotel-rates")
    X, is_test = X.iloc[:, :20], np.random.default_rng(seed).random(len(X)) < 0.5
    model = _fitted(workspace, "hotel-rates-20-columns", seed, X[~is_test], y[~is_test])
    rows = X[is_test].sample(100, random_state=seed)
    model.explain(rows[:1])
    began = time.process_time()
    parts = model.explain(rows)
    between = time.process_time()
    for row in range(len(rows)):
        model.explain(rows[row : row + 1])
    return {
        "batch_ms": 1000 * (between - began) / len(rows),
        "lone_row_ms": 1000 * (time.process_time() - between) / len(rows),
        "largest_gap": np.abs(parts.sum(axis=1) / model.predict(rows) - 1).max(),
    }


def drift(workspace: Workspace, seed: int, name: str) -> Figures:
    """A random half of the rows trains, and batches are drawn from the other."""
    X, y = _read(workspace, name)
    rng = np.random.default_rng(seed)
    is_test = rng.random(len(X)) < 0.5
    model, pool = _fitted(workspace, f"{name}-half", seed, X[~is_test], y[~is_test]), X[is_test]

    def batch() -> pd.DataFrame:
        return pool.sample(_BATCH, random_state=rng)

    def is_named(column: str, change: str) -> bool:
        rows = batch()
        if change == "fifth_lost":
            changed = rows[column].mask(np.arange(_BATCH) % 5 == 0)
        else:
            changed = 1.2 * rows[column] if change == "scaled" else (1.2 * rows[column]).round()
        return bool(model.drift(rows.assign(**{column: changed}))["drifted"][column])

    used = [column for column in model.drift(batch()).index if column in X]
    numbers = [column for column in used if X[column].dtype.kind in "if"]
    # Rounding gives 0, 1 and 2 back unchanged.
    whole = [column for column in numbers if X[column].dtype.kind == "i" and X[column].median() > 2]
    figures: Figures = {
        "false_alarms": np.mean([model.drift(batch())["drifted"].any() for _ in range(_ORDINARY)])
    }
    for change, columns in zip(_CHANGES, (numbers, whole, used), strict=True):
        named = {c: np.mean([is_named(c, change) for _ in range(_CHANGED)]) for c in columns}
        weak = ", ".join(
            f"`{column}` {share:.2f}" for column, share in named.items() if share < 0.95
        )
        mean = f"{np.mean(list(named.values())):.3f}" if named else ""
        figures[change] = mean + f" ({weak})" * bool(weak)
    return figures


def _read(workspace: Workspace, name: str) -> tuple[pd.DataFrame, pd.Series]:
    file, target, _ = _TABLES[name]
    rows = pd.read_csv(workspace.data / file, sep=";" if name == "bank" else ",")
    y = rows.pop(target or rows.columns[-1])
    return rows.drop(columns="duration", errors="ignore"), y


def _fitted(
    workspace: Workspace, stem: str, seed: int, X: pd.DataFrame, y: pd.Series, **options: Any
) -> Classifier | Regressor:
    path = workspace.work / "models" / f"review-{stem}-{seed}.dubito"
    if not path.exists():
        kind = Regressor if y.dtype.kind == "f" else Classifier
        model = kind(effort="quick", n_jobs=1, random_state=seed, verbose=False)
        path.parent.mkdir(parents=True, exist_ok=True)
        model.fit(X, y, **options).save(path)
    return load(path)


def _export_agrees(model: Classifier, X: pd.DataFrame, **options: Any) -> Bools:
    """[row] whether the export gives the model's prediction and its decision."""
    with tempfile.TemporaryDirectory() as folder:
        model.export_onnx(path := Path(folder, "model.onnx"), **options)
        session = open_session(path.read_bytes())
    feeds = {
        port.name: X[port.name].to_numpy(object if port.type == "tensor(string)" else float)
        for port in session.get_inputs()
    }
    names = ["prediction", "decision"]
    expected = model.assess(X, **options)[names].to_numpy()
    return np.asarray((np.column_stack(session.run(names, feeds)) == expected).all(axis=1))


def _cost(truth: Bools, called: Bools) -> float:
    return float(np.mean(np.where(truth, _MISS * ~called, called)))


def _least_cost(truth: Bools, p: Floats) -> float:
    """Of all thresholds. Calling one more row costs a call, or saves a miss."""
    changes = np.where(truth, -_MISS, 1)[np.argsort(-p)]
    return float((_MISS * truth.sum() + min(changes.cumsum().min(), 0)) / len(p))


def _runs(schedule: Schedule) -> Iterator[Run]:
    """Neither paper has these, so the two schedules are the same."""
    yield Run(costs, {"part": "costs"}, needs=("bank",), minutes=2)
    for name in _TABLES:
        yield Run(drift, {"part": "drift", "table": name}, 0, {"name": name}, (name,), 2)
    for name, months in _MONTHS.items():
        for month in months:
            for timed in (False, True):
                labels = {"part": "time", "table": name, "month": month}
                settings = {"name": name, "month": month, "timed": timed}
                labels["split"] = "latest" if timed else "random"
                yield Run(next_month, labels, 0, settings, (name,), 0.7)
    yield Run(explanations, {"part": "explain"}, needs=("hotel-rates",), minutes=0.7, alone=True)


def _report(results: Results) -> str:
    cost_figures = ("likeliest_label", "with_costs", "best_threshold", "ratio", "ratio_if_exact")
    months = {
        f"{name}, {month}, {words}": results.where(table=name, month=month, split=split)
        for name, months in _MONTHS.items()
        for month in months
        for split, words in (("random", "without `time`"), ("latest", "with `time`"))
    }
    drifts = [
        [
            record.labels["table"],
            *(record.figures[c] for c in _CHANGES),
            f"{record.figures['false_alarms']:.3f}",
        ]
        for record in results.where(part="drift").records
    ]
    explained = results.where(part="explain")
    gaps = [f"{record.figures['largest_gap']:.0e}" for record in explained.records]
    return paragraphs(
        'Every fit is `auto` with `effort="quick"`, on one seed.',
        "### Costs",
        f"The cost a row on bank without `duration`, where a miss costs {_MISS} and a wasted call "
        f"1, over {FOLDS} folds. The best threshold is chosen with hindsight on the same rows, and "
        "the aim is a ratio of at most 1.02 to it. `ratio if exact` is the mean ratio when the "
        "outcomes are drawn from the model's own probabilities: what hindsight gains by chance.",
        means_table({"bank": results.where(part="costs")}, (*cost_figures, "export_agrees")),
        "### Time",
        "The fit has every row before a month, and is judged on that month at a coverage of 0.9.",
        means_table(months, ("coverage", "width_or_set_size", "nll")),
        "### Explanations",
        "Processor time for a row of hotel rates' first 20 columns, in a batch of 100 and alone. "
        "The aim is at most 20 ms."
        + "".join(f" The parts sum to the prediction within a share of {gap}." for gap in gaps),
        means_table({"`explain`": explained}, ("batch_ms", "lone_row_ms"), 1),
        "### Drift",
        f"Half of a table trains, and batches of {_BATCH:,} rows come from the other half. Each "
        f"column in turn is changed in {_CHANGED} batches, and the figure is the share in which it "
        "is named, with the columns under the aim of 0.95 in brackets. Numbers are scaled by 1.2. "
        "Whole numbers with a median above 2 are also rounded again, which hides the change of "
        f"units. False alarms are of {_ORDINARY} ordinary batches, and the aim is at most 0.05.",
        table(
            ["", *(c.replace("_", " ") for c in _CHANGES), "false alarms"], drifts, text_columns=4
        ),
    )


def _summary(results: Results) -> str:
    costs, explained = results.where(part="costs"), results.where(part="explain")
    return (
        f"On bank, where a miss costs {_MISS} and a wasted call 1, `costs` lowers the cost of a "
        f"row from {cell(costs, 'likeliest_label')} to {cell(costs, 'with_costs')}; the best "
        f"threshold, with hindsight, gives {cell(costs, 'best_threshold')}. `explain` takes "
        f"{cell(explained, 'batch_ms', 1)} ms a row in a batch. `drift` raises an alarm on a share "
        f"of {cell(results.where(part='drift'), 'false_alarms')} of ordinary batches. One seed."
    )


SUITE = Suite(title="Model review", runs=_runs, report=_report, summary=_summary)
