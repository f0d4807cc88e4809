"""Tables with text: reviews, queries and the titles of works of art, beside CatBoost."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold

from dubito import Classifier, Regressor, load, metrics
from dubito.backbones.pretrained import AUTO_FOR_TEXT
from dubito.sessions import open_session
from dubito_bench.datasets import Split
from dubito_bench.peers import catboost
from dubito_bench.report import NOT_RUN, means_table, paragraphs
from dubito_bench.results import Results
from dubito_bench.suite import SEEDS, Figures, Run, Schedule, Suite, Workspace
from dubito_bench.table_scores import is_covered
from dubito_bench.timing import compared, interleaved, metered

_INPUTS = {"food-reviews": ["review"], "intents": ["query"], "tate": ["artist", "title", "medium"]}
_TARGETS = {"food-reviews": "score", "intents": "intent", "tate": "year"}
_BACKBONES = {"default": None, "encoder": AUTO_FOR_TEXT}
_ENCODER_IN_ONNX = "Xenova/all-MiniLM-L6-v2"
_QUERY = "how much money is left in my checking account"
_GROWTH = 10

_SCORES = ("nll", "accuracy", "rmse", "out_of_scope_auroc", "coverage", "unfamiliar", "false_alarm")
_ABOUT = """
The reviews and the queries have their makers' splits, and `tate` a fold of five for each seed. No
fit sees the queries that are out of scope. `encoder` has all-MiniLM-L6-v2 as its backbone. CatBoost
has its defaults and its own text features. `unfamiliar` is the share of test rows that are flagged,
and `false alarm` the share that was promised. Ten times the reviews are made by joining halves of
reviews that have the same label. `ratio` is the time of the encoder on one query that is already
tokenised, over that of the whole export on the raw string, both in ONNX Runtime;
`compiled ratio` has `compiled()` in the place of the export.
"""
_ABOUT_ALARMS = """
The test queries of `intents` are less like the training queries than those are like each other, so
they raise more alarms until the model is calibrated on the makers' validation queries.
"""


def _read(folder: Path, table: str) -> pd.DataFrame:
    return pd.read_csv(folder / "tables" / f"{table}.csv.gz")


def _split(folder: Path, table: str, seed: int) -> Split:
    rows = _read(folder, table)
    if "split" in rows:
        training, test = (rows[rows["split"] == part] for part in ("train", "test"))
    else:
        training, test = map(
            rows.take, list(KFold(5, shuffle=True, random_state=0).split(rows))[seed]
        )
    X, y = _INPUTS[table], _TARGETS[table]
    return Split(training[X], training[y], test[X], test[y])


def _fitted(X: pd.DataFrame, y: pd.Series, seed: int, backbone: str | None) -> tuple[Any, Figures]:
    kind = Regressor if y.dtype.kind in "if" else Classifier
    with metered() as cost:
        model = kind(backbone=backbone, random_state=seed, n_jobs=1, verbose=False).fit(X, y)
    return model, cost


def _accuracy(model: Any, split: Split) -> Figures:
    if not hasattr(model, "predict_proba"):
        return {"rmse": metrics.rmse(split.y_test, model.predict(split.X_test))}
    labels, answers = (
        np.searchsorted(model.classes_, split.y_test),
        model.predict_proba(split.X_test),
    )
    return {"nll": metrics.nll(labels, answers), "accuracy": metrics.accuracy(labels, answers)}


def scores(workspace: Workspace, seed: int, table: str, backbone: str | None) -> Figures:
    split = _split(workspace.data, table, seed)
    model, cost = _fitted(split.X_train, split.y_train, seed, backbone)
    model.save(
        path := workspace.work / f"{table}-{'encoder' if backbone else 'default'}-{seed}.dubito"
    )
    answers = model.assess(split.X_test)
    figures = _accuracy(model, split) | {
        "coverage": is_covered(answers, split.y_test.to_numpy()).mean(),
        "unfamiliar": (answers["decision"] == "unfamiliar").mean(),
        "false_alarm": model.false_alarm_,
        "file_mb": path.stat().st_size / 1e6,
    }
    if table == "intents":
        foreign = model.assess(_read(workspace.data, table).query("split == 'oos_test'"))
        novelty = answers["novelty_score"], foreign["novelty_score"]
        figures["out_of_scope_auroc"] = metrics.ood_auroc(*novelty)
    return figures | cost


def serving(workspace: Workspace, seed: int) -> Figures:
    """Of the default model of `intents`: its speed, and its alarms once it is calibrated."""
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    if not (saved := workspace.work / f"intents-default-{seed}.dubito").exists():
        scores(workspace, seed, "intents", None)
    model: Any = load(saved)
    model.export_onnx(export := saved.with_suffix(".onnx"))
    tokens = dict(AutoTokenizer.from_pretrained(AUTO_FOR_TEXT)([_QUERY], return_tensors="np"))
    paths = export, Path(hf_hub_download(_ENCODER_IN_ONNX, "onnx/model.onnx"))
    ours, theirs = (open_session(path.read_bytes()) for path in paths)
    query, compiled = {"query": np.array([_QUERY], object)}, model.compiled()
    calls = {
        "export": lambda: ours.run(None, query),
        "compiled": lambda: compiled({"query": _QUERY}),
        "encoder": lambda: theirs.run(None, tokens),
    }
    times = interleaved(calls, clock=time.thread_time)
    rows = _read(workspace.data, "intents")
    fresh, test = (rows[rows["split"] == part] for part in ("val", "test"))
    answers = model.calibrate(fresh, fresh["intent"]).assess(test)
    return compared(times, "encoder", "export") | {
        "compiled_ratio": compared(times, "encoder", "compiled")["ratio"],
        "unfamiliar": (answers["decision"] == "unfamiliar").mean(),
        "false_alarm": model.false_alarm_,
    }


def catboost_scores(workspace: Workspace, seed: int, table: str) -> Figures:
    split = _split(workspace.data, table, seed)
    categories = [name for name in _INPUTS[table] if name == "artist"]
    texts = [name for name in _INPUTS[table] if name not in categories]
    model = catboost(seed, table != "tate", cat_features=categories, text_features=texts)
    with metered() as cost:
        model.fit(split.X_train.fillna(""), split.y_train)
    return _accuracy(model, replace(split, X_test=split.X_test.fillna(""))) | cost


def cost_of_more_rows(workspace: Workspace, seed: int) -> Figures:
    split, rng = _split(workspace.data, "food-reviews", seed), np.random.default_rng(seed)
    rows = []
    for label, reviews in split.X_train["review"].str.split().groupby(split.y_train):
        for first, second in rng.choice(reviews.to_numpy(), (_GROWTH * len(reviews), 2)):
            rows.append((" ".join(first[: len(first) // 2] + second[len(second) // 2 :]), label))
    table = pd.DataFrame(rows, columns=["review", "score"])
    return _fitted(table[["review"]], table["score"], seed, None)[1]


def _runs(schedule: Schedule) -> Iterator[Run]:
    for table, seed in product(_INPUTS, range(SEEDS)):
        for fit, backbone in _BACKBONES.items():
            settings = {"table": table, "backbone": backbone}
            yield Run(scores, {"table": table, "fit": fit}, seed, settings, (table,), 2.0)
        if table != "intents":  # with a tree for each of 150 classes it takes hours
            labels = {"table": table, "fit": "catboost"}
            yield Run(catboost_scores, labels, seed, {"table": table}, (table,), 2.0)
    labels = {"table": "food-reviews", "fit": "ten times the rows"}
    yield Run(cost_of_more_rows, labels, needs=("food-reviews",), minutes=3.0)
    labels = {"table": "intents", "fit": "calibrated and served"}
    yield Run(serving, labels, needs=("intents",), minutes=1.0, alone=True)


def _table(results: Results, figures: tuple[str, ...]) -> str:
    names = dict.fromkeys(tuple(record.labels.items()) for record in results.records)
    groups = {", ".join(dict(each).values()): results.where(**dict(each)) for each in names}
    shown = {name: group for name, group in groups.items() if any(map(group.has, figures))}
    return means_table(shown, figures).replace(NOT_RUN, "") if shown else "Not run."


def _summary(results: Results) -> str:
    return paragraphs(_table(results, _SCORES), _ABOUT_ALARMS)


def _report(results: Results) -> str:
    costs = _table(
        results, ("cpu_minutes", "peak_mb", "file_mb", "export_ms", "ratio", "compiled_ratio")
    )
    return paragraphs("### Tables with text", _ABOUT, _summary(results), costs)


SUITE = Suite("Tables with text", _runs, _report, _summary)
