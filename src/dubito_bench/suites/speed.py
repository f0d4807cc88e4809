"""The cost of prediction, as ratios of contenders that are timed in turn in one run."""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dubito import Classifier, Config, InputError, Regressor, metrics
from dubito.arrays import Floats
from dubito.export.compiling import built
from dubito.sessions import open_session, threads
from dubito_bench import in_c, internals
from dubito_bench.datasets import FOREIGN, UCI, load_images, load_split, training_rows
from dubito_bench.models import cached_model
from dubito_bench.peers import catboost, catboost_frame, fit_catboost
from dubito_bench.report import NOT_RUN, cell, means_table, paragraphs, table
from dubito_bench.results import Results
from dubito_bench.suite import Figures, Run, Schedule, Suite, Workspace, prefixed
from dubito_bench.timing import Contender, compared, interleaved, quartiles

_BUDGETED = (
    *(f"cifar10-{method}" for method in ("auto", "nas", "dun", "ensemble", "bayes")),
    *("mnist-auto", "mnist-dropout", "adult-auto", "concrete-auto", "loan-auto"),
)
_BUDGETED_ROWS, _BUDGETED_EPOCHS = 1_000, 3  # latency does not depend on the length of training
_OF_BUDGETS = ("template_ms", "least_ms", "budget_ms", "quiet_ms", "took_ms", "is_within", "nll")
_MAX_BATCHES = 1_000
_COMMAND_ROWS = 10
_TABLES = ("adult", "concrete")
_ONE_ROW = {
    "c": "C",
    "catboost_c": "CatBoost's C++",
    "compiled": "`compiled`",
    "onnx": "ONNX",
    "dict": "`assess`, dict",
    "frame": "`assess`, DataFrame",
}

_METHOD = """
Contenders take turns in one process, with the same threads (one, unless `--workers 0`), and a ratio
is taken within each round. A time is the median, with its quartiles in brackets.
"""
_ROW = """
Microseconds for one row. All of ours give every column of `assess` from raw cells, and CatBoost's
export gives its raw score alone. The two in C loop over rows with no Python between them, and are
built with the same flags. The multiply-adds are those of all of `assess`, though C skips the zeros.
"""
_BUDGET = """
Milliseconds for `assess` on one real row, after a short fit on 1,000 rows. Each budget lies half
way, on a log scale, between the least possible and the template, but not below what a refusal
would advise. The template and the least are timed as a fit times them, for the machine's slow
spells, so the budgets allow for those too. Where the template is already within its budget, the
case is easy. A refusal counts as a miss. NLL is on the fit's held-out rows. The fitted model is
timed by the wall clock and not as the fit times it, in 60 rounds over a few seconds. `took` is the
median round, and `quiet` the fastest: one row's time can vary twofold on a virtual machine, and
most of it is a fixed cost that no smaller network avoids.
"""


def against_catboost(workspace: Workspace, seed: int, dataset: str) -> Figures:
    """Each way to answer one row and, for labels, all the test rows, beside CatBoost.

    CatBoost's missing categories are filled before the clock starts.
    """
    split, model = load_split(workspace.data, dataset, 0), _table_model(workspace, dataset, seed)
    X, (X_peer, X_train) = (
        split.X_test,
        (catboost_frame(rows, split.X_train) for rows in (split.X_test, split.X_train)),
    )
    if dataset in UCI:
        peer, y = catboost(seed, False).fit(X_train, split.y_train), split.y_train
    else:
        peer, y = fit_catboost(split, seed), split.y_train.astype(str)
    library = built({"peer.cpp": in_c.catboost_source(peer, X_train, y)}, ["c++"])
    few = X[:_MAX_BATCHES]
    ours, multiply_adds = in_c.our_loop(model._model, few)
    contenders = {"c": ours, "catboost_c": in_c.catboost_loop(library, peer, X_peer[: len(few)])}
    times: dict[str, Floats] = {name: ms / len(few) for name, ms in interleaved(contenders).items()}
    times |= interleaved(_in_python(model, few))
    figures = prefixed("one", compared(times, "c", over="catboost_c"))
    figures["multiply_adds"] = multiply_adds
    if isinstance(model, Classifier):
        contenders = {
            "dubito": partial(model.predict_proba, X),
            "assess": partial(model.assess, X),
            "catboost": partial(peer.predict_proba, X_peer, thread_count=threads() or -1),
        }
        times, labels = interleaved(contenders), np.searchsorted(model.classes_, split.y_test)
        figures |= prefixed("all", compared(times, "dubito", over="catboost"))
        figures |= prefixed("assess", compared(times, "assess", over="catboost"))
        for name in ("dubito", "catboost"):
            figures[f"all_{name}_nll"] = metrics.nll(labels, np.asarray(contenders[name]()))
    return figures


def _table_model(workspace: Workspace, dataset: str, seed: int) -> Classifier | Regressor:
    if dataset not in UCI:
        return cached_model(workspace, dataset, "auto", seed).estimator
    regressor = Regressor(random_state=seed, n_jobs=1, verbose=False)
    return regressor.fit(*training_rows(workspace.data, dataset))


def _in_python(model: Classifier | Regressor, X: pd.DataFrame) -> dict[str, Contender]:
    """Each call answers the next row."""
    with tempfile.TemporaryDirectory() as folder:
        model.export_onnx(path := Path(folder, "model.onnx"))
        session = open_session(path.read_bytes())
    text: dict[str, Any] = {"dtype": object, "na_value": ""}
    cells = {
        port.name: X[port.name].to_numpy(**text if "string" in port.type else {"dtype": float})
        for port in session.get_inputs()
    }
    feeds = cycle([{name: x[i : i + 1] for name, x in cells.items()} for i in range(len(X))])
    answer, records = model.compiled(), cycle(X.to_dict("records"))
    return {
        "compiled": lambda: answer(next(records)),
        "onnx": lambda: session.run(None, next(feeds)),
        "dict": lambda: model.assess(next(records)),
        "frame": _on_batches(model.assess, X, 1),
    }


def start_up(workspace: Workspace, seed: int, dataset: str) -> Figures:
    """A process of `dubito predict` on ten rows, over one that imports pandas and onnxruntime."""
    model_file = cached_model(workspace, dataset, "auto", seed).path
    # An installed package has its bytecode. In a checkout, the untimed first call writes it.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    run = partial(subprocess.run, check=True, capture_output=True, env=environment)
    with tempfile.TemporaryDirectory() as folder:
        if dataset in FOREIGN:
            images = load_images(workspace.data, dataset, "test")[0][:_COMMAND_ROWS]
            np.savez(rows := Path(folder, "rows.npz"), images=images)
        else:
            X = load_split(workspace.data, dataset, 0).X_test[:_COMMAND_ROWS]
            X.to_csv(rows := Path(folder, "rows.csv"), index=False)
        contenders = {
            "predict": partial(run, [sys.executable, "-m", "dubito", "predict", model_file, rows]),
            "imports": partial(run, [sys.executable, "-c", "import pandas, onnxruntime"]),
        }
        return compared(interleaved(contenders), "predict", over="imports")


def within_budget(workspace: Workspace, seed: int, dataset: str, method: str) -> Figures:
    """A fit under a budget half way between the least possible and the template's latency."""
    X, y = (part[:_BUDGETED_ROWS] for part in training_rows(workspace.data, dataset))
    kind, config = Regressor if dataset in UCI else Classifier, Config(epochs=_BUDGETED_EPOCHS)
    estimator = kind(method=method, config=config, random_state=seed, verbose=False)
    template, smallest, least_budget = internals.latency_range(estimator, X, y)
    budget = max(math.sqrt(template * smallest), least_budget)
    figures: Figures = {"template_ms": template, "least_ms": smallest, "budget_ms": budget}
    try:
        estimator.set_params(max_latency_ms=budget).fit(X, y)
    except InputError as refusal:
        return figures | {"is_within": 0, "refusal": str(refusal)}
    took = interleaved({"row": _on_batches(estimator.assess, X, 1)}, rounds=60)["row"]
    figures |= {"is_within": int(np.median(took) <= budget), "quiet_ms": took.min()}
    return figures | quartiles("took_ms", took) | {"nll": estimator.held_out_scores_["nll"]}


def _on_batches(call: Callable[[Any], object], X: Any, batch: int) -> Contender:
    """Different batches in turn, since pandas caches the columns of a frame."""
    if len(X) < batch:
        raise ValueError(f"A batch of {batch:,} needs more than {len(X):,} rows.")
    starts = range(0, len(X) - batch + 1, batch)[:_MAX_BATCHES]
    batches = cycle([X[start : start + batch].copy() for start in starts])
    return lambda: call(next(batches))


def _runs(schedule: Schedule) -> Iterator[Run]:
    def run(
        part: str, case: str, measure: Callable[..., Figures], minutes: float, **settings: Any
    ) -> Run:
        dataset = case.partition("-")[0]
        needs = (dataset, FOREIGN[dataset]) if dataset in FOREIGN else (dataset,)
        labels, settings = {"part": part, "case": case}, {"dataset": dataset, **settings}
        return Run(measure, labels, 0, settings, needs, minutes, alone=True)

    for case in _TABLES:
        yield run("catboost", case, against_catboost, 9 if case == "adult" else 1.5)
    for case in ("adult", "mnist"):
        yield run("process", case, start_up, 0.5)
    for case in _BUDGETED:
        yield run("budget", case, within_budget, 0.5, method=case.partition("-")[2])


def _quartiles(results: Results, figure: str, unit: float = 1) -> str:
    if not results.has(figure):
        return NOT_RUN
    median, lower, upper = (unit * results.mean(figure + end) for end in ("", "_q1", "_q3"))
    spec = ",.0f" if upper >= 100 else ".3g"
    return f"{median:{spec}} ({lower:{spec}} to {upper:{spec}})"


def _summary(results: Results) -> str:
    peers, budgets = results.where(part="catboost"), results.where(part="budget")
    peer, rows = peers.where(case="adult"), []
    for call, part, ours in (("predict_proba", "all", "dubito"), ("assess", "assess", "assess")):
        rows.append(
            [f"`{call}` on all test rows of adult, beside CatBoost's probabilities"]
            + [_quartiles(peer, f"{part}_{x}") for x in (f"{ours}_ms", "catboost_ms", "ratio")]
        )
    for case, what in (("adult", "rows"), ("mnist", "images")):
        own = results.where(part="process", case=case)
        rows.append(
            [f"`dubito predict` on ten {what}, beside importing pandas and onnxruntime"]
            + [_quartiles(own, figure) for figure in ("predict_ms", "imports_ms", "ratio")]
        )
    one_row = [
        [case, f"{own.mean('multiply_adds'):,.0f}" if own.has("multiply_adds") else NOT_RUN]
        + [_quartiles(own, f"one_{name}_ms", 1000) for name in _ONE_ROW]
        + [_quartiles(own, "one_ratio")]
        for case in _TABLES
        for own in [peers.where(case=case)]
    ]
    within = sum(record.figures["is_within"] for record in budgets.records)
    return paragraphs(
        _METHOD,
        _ROW,
        table(["", "multiply-adds", *_ONE_ROW.values(), "C over CatBoost's"], one_row),
        table(["", "our ms", "its ms", "ratio"], rows),
        f"On adult our test NLL is {cell(peer, 'all_dubito_nll')}, and CatBoost's is "
        f"{cell(peer, 'all_catboost_nll')}. Of {len(budgets)} fits under `max_latency_ms`, "
        f"{within} kept within it.",
    )


def _report(results: Results) -> str:
    budgets = means_table(results.where(part="budget").by("case", _BUDGETED), _OF_BUDGETS, 2)
    return paragraphs(_summary(results), "### Under `max_latency_ms`", _BUDGET, budgets)


SUITE = Suite(title="Speed", runs=_runs, report=_report, summary=_summary)
