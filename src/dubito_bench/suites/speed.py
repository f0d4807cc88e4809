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

from dubito import Classifier, Config, InputError, Regressor, metrics
from dubito.sessions import threads
from dubito_bench import internals
from dubito_bench.datasets import FOREIGN, UCI, load_split, training_rows
from dubito_bench.models import cached_model
from dubito_bench.peers import catboost_frame, fit_catboost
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

_METHOD = """
Contenders take turns in one process, with the same threads (one, unless `--workers 0`), and a ratio
is taken within each round. A time is the median, with its quartiles in brackets.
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
    """`predict_proba` on a raw frame over CatBoost's, for one row and for all the test rows.

    CatBoost's missing categories are filled before the clock starts.
    """
    split = load_split(workspace.data, dataset, 0)
    model = cached_model(workspace, dataset, "auto", seed).estimator
    peer = partial(fit_catboost(split, seed).predict_proba, thread_count=threads() or -1)
    sides: dict[str, tuple[Callable[[Any], Any], Any]] = {
        "dubito": (model.predict_proba, split.X_test),
        "catboost": (peer, catboost_frame(split.X_test, split.X_train)),
    }
    labels = np.searchsorted(model.classes_, split.y_test)
    figures = {f"all_{name}_nll": metrics.nll(labels, call(X)) for name, (call, X) in sides.items()}
    for size, batch in (("one", 1), ("all", len(labels))):
        contenders = {name: _on_batches(call, X, batch) for name, (call, X) in sides.items()}
        figures |= prefixed(size, compared(interleaved(contenders), "dubito", over="catboost"))
    return figures


def start_up(workspace: Workspace, seed: int, dataset: str) -> Figures:
    """A process of `dubito predict` on ten rows, over one that imports pandas and onnxruntime."""
    model_file = cached_model(workspace, dataset, "auto", seed).path
    # An installed package has its bytecode. In a checkout, the untimed first call writes it.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    run = partial(subprocess.run, check=True, capture_output=True, env=environment)
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.csv")
        load_split(workspace.data, dataset, 0).X_test[:_COMMAND_ROWS].to_csv(rows, index=False)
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

    yield run("catboost", "adult", against_catboost, 4)
    yield run("process", "adult", start_up, 0.5)
    for case in _BUDGETED:
        yield run("budget", case, within_budget, 0.5, method=case.partition("-")[2])


def _quartiles(results: Results, figure: str) -> str:
    if not results.has(figure):
        return NOT_RUN
    median, lower, upper = (results.mean(figure + end) for end in ("", "_q1", "_q3"))
    spec = ",.0f" if upper >= 100 else ".3g"
    return f"{median:{spec}} ({lower:{spec}} to {upper:{spec}})"


def _summary(results: Results) -> str:
    peer, budgets = results.where(part="catboost"), results.where(part="budget")
    rows = [
        [f"`predict_proba` on {rows} of adult, beside CatBoost"]
        + [_quartiles(peer, f"{size}_{figure}") for figure in ("dubito_ms", "catboost_ms", "ratio")]
        for size, rows in (("one", "one row"), ("all", "all test rows"))
    ]
    rows.append(
        ["`dubito predict` on ten rows, beside importing pandas and onnxruntime"]
        + [_quartiles(results, figure) for figure in ("predict_ms", "imports_ms", "ratio")]
    )
    within = sum(record.figures["is_within"] for record in budgets.records)
    return paragraphs(
        _METHOD,
        table(["", "our ms", "its ms", "ratio"], rows),
        f"On adult our test NLL is {cell(peer, 'all_dubito_nll')}, and CatBoost's is "
        f"{cell(peer, 'all_catboost_nll')}. Of {len(budgets)} fits under `max_latency_ms`, "
        f"{within} kept within it.",
    )


def _report(results: Results) -> str:
    budgets = means_table(results.where(part="budget").by("case", _BUDGETED), _OF_BUDGETS, 2)
    return paragraphs(_summary(results), "### Under `max_latency_ms`", _BUDGET, budgets)


SUITE = Suite(title="Speed", runs=_runs, report=_report, summary=_summary)
