"""The cost of prediction, as ratios of contenders that are timed in turn in one run."""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, product
from pathlib import Path
from typing import Any

import numpy as np

from dubito import Classifier, Config, InputError, Regressor, metrics
from dubito.arrays import Floats
from dubito.runtime.model import Model
from dubito.runtime.passes import passes
from dubito.sessions import open_session, threads
from dubito_bench import internals
from dubito_bench.datasets import FOREIGN, UCI, load_images, load_split, training_rows
from dubito_bench.models import cached_model
from dubito_bench.report import NOT_RUN, against_aim, cell, paragraphs, some_aims, table
from dubito_bench.results import Results
from dubito_bench.suite import Figures, Run, Schedule, Suite, Workspace, prefixed
from dubito_bench.table_scores import catboost_frame, fit_catboost
from dubito_bench.timing import Contender, interleaved

_BATCHES = {"mnist": 128, "cifar10": 32}
_AGAINST_CATBOOST = (
    ("adult", "one", "one row", 0.4),
    ("adult", "all", "all test rows", 0.5),
    ("rules", "all", "50,000 rows", 1.0),
)
_SIDES = {"catboost": "CatBoost", "dubito": "`auto`", "encoding": "of which reading"}
_SIDES |= {"graph": "of which reading and the network"}
_BUDGETED = (
    *(f"cifar10-{method}" for method in ("auto", "nas", "dun", "ensemble", "bayes")),
    *("mnist-auto", "mnist-dropout", "adult-auto", "concrete-auto", "loan-auto"),
)
_BUDGETED_ROWS, _BUDGETED_EPOCHS = 1_000, 3  # latency does not depend on the length of training
_MAX_BATCHES = 1_000
_COMMAND_ROWS = 10

_METHOD = """
Contenders take turns in one process, with the same threads (one, unless `--workers 0`), and a ratio
is taken within each round. A time is the median, with its quartiles in brackets.
"""
_OVERHEAD = """
Milliseconds. `bare` reads the rows and runs one draw at one depth. `graph` adds the other draws and
depths and the features, `predict` their mixture, and `assess` novelty, decisions and the DataFrame.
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


def overhead(workspace: Workspace, seed: int, dataset: str, batch: int) -> Figures:
    """`assess` over the bare network, which also reads the rows and keeps a table's folds."""
    cached = cached_model(workspace, dataset, "auto", seed)
    if dataset in FOREIGN:
        X: Any = load_images(workspace.data, dataset, "test")[0]
    else:
        X = load_split(workspace.data, dataset, 0).X_test
    model = cached.model
    session = open_session(internals.bare_graph(model))
    inputs = [port.name for port in session.get_inputs()]

    def bare(rows: Any) -> object:
        feeds = model.schema.read(rows)[0].feeds()
        return session.run(None, {name: feeds[name] for name in inputs})

    stages: dict[str, Callable[[Any], object]] = {
        "bare": bare,
        "graph": partial(_run_graph, model),
        "predict": cached.estimator.predict,
        "assess": cached.estimator.assess,
    }
    contenders = {name: _on_batches(stage, X, batch) for name, stage in stages.items()}
    return interleaved(contenders, rounds=25).figures("assess", over="bare")


def against_catboost(
    workspace: Workspace, seed: int, dataset: str, rows: int | None = None
) -> Figures:
    """`predict_proba` on a raw frame over CatBoost's, for one row and for all the test rows.

    Those are repeated up to `rows`. CatBoost's missing categories are filled before the clock
    starts. As a profile, `encoding` stops once the rows are read, and `graph` once the network has
    run.
    """
    split = load_split(workspace.data, dataset, 0)
    cached, peer = cached_model(workspace, dataset, "auto", seed), fit_catboost(split, seed)
    positions = np.arange(rows or len(split.X_test)) % len(split.X_test)
    X, y = split.X_test.iloc[positions].reset_index(drop=True), split.y_test.iloc[positions]
    sides: dict[str, tuple[Callable[[Any], Any], Any]] = {
        "dubito": (cached.estimator.predict_proba, X),
        "catboost": (
            partial(peer.predict_proba, thread_count=threads() or -1),
            catboost_frame(X, split.X_train),
        ),
        "encoding": (cached.model.schema.read, X),
        "graph": (partial(_run_graph, cached.model), X),
    }
    figures: Figures = {"rows": len(X)}
    for size, batch in (("one", 1), ("all", len(X))):
        contenders = {name: _on_batches(call, own, batch) for name, (call, own) in sides.items()}
        figures |= prefixed(size, interleaved(contenders).figures("dubito", over="catboost"))
    for name, classes in (("dubito", cached.estimator.classes_), ("catboost", peer.classes_)):
        predict_proba, frame = sides[name]
        labels = np.searchsorted(classes.astype(str), y.astype(str))  # CatBoost was given text
        probabilities: Floats = predict_proba(frame)
        for score in (metrics.nll, metrics.accuracy, metrics.auroc):
            figures[f"all_{name}_{score.__name__}"] = score(labels, probabilities)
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
        return interleaved(contenders).figures("predict", over="imports")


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
        return figures | {"is_within": 0, "is_within_if_quiet": 0, "refusal": str(refusal)}
    timings = interleaved({"row": _on_batches(estimator.assess, X, 1)}, rounds=60)
    took, quiet = timings.milliseconds("row"), 1000 * float(timings.seconds["row"].min())
    figures |= {"is_within": int(took.median <= budget), "is_within_if_quiet": int(quiet <= budget)}
    outcome = {"quiet_ms": quiet, "nll": estimator.held_out_scores_["nll"]}
    return figures | took.figures("took_ms") | outcome


def _on_batches(call: Callable[[Any], object], X: Any, batch: int) -> Contender:
    """Different batches in turn, since pandas caches the columns of a frame."""
    if len(X) < batch:
        raise ValueError(f"A batch of {batch:,} needs more than {len(X):,} rows.")
    starts = range(0, len(X) - batch + 1, batch)[:_MAX_BATCHES]
    batches = cycle([X[start : start + batch].copy() for start in starts])
    return lambda: call(next(batches))


def _run_graph(model: Model, rows: Any) -> None:
    """A chunk's mixture is lazy, so this times only the encoding and the network."""
    for _ in passes(model.network, model.task, model.schema.read(rows)[0]):
        pass


def _runs(schedule: Schedule) -> Iterator[Run]:
    def run(
        part: str, case: str, measure: Callable[..., Figures], minutes: float, **settings: Any
    ) -> Run:
        dataset = case.partition("-")[0]
        needs = (dataset, FOREIGN[dataset]) if dataset in FOREIGN else (dataset,)
        labels, settings = {"part": part, "case": case}, {"dataset": dataset, **settings}
        return Run(measure, labels, 0, settings, needs, minutes, alone=True)

    yield run("catboost", "adult", against_catboost, 4)
    yield run("catboost", "rules", against_catboost, 1, rows=50_000)
    yield run("process", "adult", start_up, 0.5)
    for name, batch in (_BATCHES | {"adult": 128}).items():
        for size in (1, batch):
            yield run("overhead", f"{name}-{size}", overhead, 0.1, batch=size)
    for case in _BUDGETED:
        yield run("budget", case, within_budget, 0.5, method=case.partition("-")[2])


def _report(results: Results) -> str:
    return paragraphs(
        _METHOD,
        table(["Figure", "Aim", "Outcome", "Here"], _aims(results), text_columns=3),
        "### Against CatBoost",
        _catboost_table(results.where(part="catboost")),
        "### `assess` over the bare network",
        _OVERHEAD,
        _overhead_table(results.where(part="overhead")),
        "### Under `max_latency_ms`",
        _BUDGET,
        _budget_table(results.where(part="budget")),
    )


def _aims(results: Results) -> Iterator[list[str]]:
    def of(part: str, case: str, figure: str = "ratio") -> Callable[[], float]:
        return partial(results.mean, figure, part=part, case=case)

    def fits(figure: str) -> float:
        return sum(of("budget", case, figure)() for case in _BUDGETED)

    for name, batch in _BATCHES.items():
        title = f"{name}: `assess` over the bare network, batch {batch}"
        yield [title, *against_aim(of("overhead", f"{name}-{batch}"), most=1.2)]
    for name, size, rows, most in _AGAINST_CATBOOST:
        title = f"{name}: `predict_proba` over CatBoost's, {rows}"
        yield [title, *against_aim(of("catboost", name, f"{size}_ratio"), most=most)]
    title = "`dubito predict` on ten rows over importing pandas and onnxruntime"
    yield [title, *against_aim(of("process", "adult"), most=1.6)]
    for figure, which in (("is_within", ""), ("is_within_if_quiet", " in the quietest round")):
        title = f"Fits within `max_latency_ms`{which}, of {len(_BUDGETED)}"
        yield [title, *against_aim(partial(fits, figure), least=9)]


def _catboost_table(results: Results) -> str:
    scores, rows = ("nll", "accuracy", "auroc"), []
    for (name, own), side in product(results.by("case", ("adult", "rules")).items(), _SIDES):
        times = (_quartiles(own, f"{size}_{side}_ms") for size in ("one", "all"))
        quality = (cell(own, f"all_{side}_{s}", 4) * own.has(f"all_{side}_{s}") for s in scores)
        rows.append([f"{name}: {_SIDES[side]}", *times, *quality])
    return table(["", "ms, one row", "ms, the batch", *scores], rows)


def _overhead_table(results: Results) -> str:
    stages, rows = ("bare", "graph", "predict", "assess"), []
    for case, own in results.by("case", sorted(r.labels["case"] for r in results.records)).items():
        times = (cell(own, f"{stage}_ms", 2) for stage in stages)
        rows.append([case.replace("-", ", batch "), *times, _quartiles(own, "ratio")])
    return table(["", *stages, "ratio"], rows)


def _budget_table(results: Results) -> str:
    before, after = ("template_ms", "least_ms", "budget_ms"), ("quiet_ms", "took_ms", "nll")
    rows = []
    for case, own in results.by("case", _BUDGETED).items():
        outcome = ("refused" if own.has("refusal") else cell(own, figure, 2) for figure in after)
        rows.append([case, *(cell(own, figure, 2) for figure in before), *outcome])
    return table(["", *(figure.replace("_", " ") for figure in (*before, *after))], rows)


def _quartiles(results: Results, figure: str) -> str:
    if not results.has(figure):
        return NOT_RUN
    median, lower, upper = (results.mean(figure + end) for end in ("", "_q1", "_q3"))
    return f"{median:.3g} ({lower:.3g} to {upper:.3g})"


def _summary(results: Results) -> str:
    return paragraphs(
        "Ratios of times that are taken by turns in one process.",
        some_aims(_aims(results), "adult: `predict_proba`", "Fits within"),
    )


SUITE = Suite(title="Speed", runs=_runs, report=_report, summary=_summary)
