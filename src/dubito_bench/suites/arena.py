"""The default settings on twenty tables, beside CatBoost and a linear model."""

import time
import warnings
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import pandas as pd
from scipy import stats

from dubito import Classifier, Regressor
from dubito.arrays import Array, Floats
from dubito_bench.datasets import ARENA, Split, load_arena
from dubito_bench.peers import Answers, catboost, cross_fitted
from dubito_bench.report import NOT_RUN, cell, means_table, paragraphs, table
from dubito_bench.results import Results
from dubito_bench.suite import Figures, Run, Schedule, Suite, Workspace
from dubito_bench.table_scores import MAX_CODES, fitted, is_covered

_MINUTES = {"dubito": 0.6, "catboost": 0.4, "linear": 0.05}
_PEERS = ("catboost", "linear")
_TAUGHT = "taught"  # ours, with a default CatBoost in `teachers`, on the tables of classes
_CLASS_TABLES = ARENA[:12]
_SPLITS, _COVERAGE = 2, 0.9
_BLOCKS = 20  # of test rows, whose mean losses are kept so that any two records can be paired
_WRONG_UNIT, _WRONG_COLUMNS = 10, 12
_SUBGROUP_ROWS, _TIMES_THE_RATE, _BY_CHANCE = 60, 3, 0.05
_ALARMS = ("rate", "false_alarms", "worst_subgroup", "has_unfair_subgroup", "wrong_unit_flagged")

_ABOUT = """
The loss is test NLL for classes and RMSE for numbers. A ratio is ours over the peer's, so below 1
is in our favour. Its ± is a paired standard error: over blocks of test rows for one table, and over
the tables for their geometric mean. [Benchmarks](../docs/benchmarks.md#the-arena) has the method.
"""


def scores(workspace: Workspace, seed: int, table: str, method: str) -> Figures:
    """One method on one split."""
    split, is_labels = load_arena(workspace.data, table, seed)
    began, figures = time.process_time(), Figures()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # as of a rare class
        if method in _PEERS:
            answers = cross_fitted(method, split, seed, is_labels, _COVERAGE)
            figures["cpu_seconds"] = time.process_time() - began
        else:
            kind = Classifier if is_labels else Regressor
            fit = {"teachers": [catboost(seed, is_labels)]} if method == _TAUGHT else {}
            model = fitted(kind, fit, seed, split.X_train, split.y_train)
            figures["cpu_seconds"] = time.process_time() - began
            nlls = -model.log_likelihood(split.X_test, split.y_test)
            answers = _answers(model.assess(split.X_test), nlls, split.y_test.to_numpy())
            figures |= {"nll": nlls.mean(), **_alarms(model, split)}
    return figures | {
        "nll" if is_labels else "rmse": answers.losses.mean() ** (1 if is_labels else 0.5),
        "block_losses": [block.mean() for block in np.array_split(answers.losses, _BLOCKS)],
        "coverage": answers.covered.mean(),
        "width": answers.widths.mean(),
    }


def _answers(frame: pd.DataFrame, nlls: Floats, y: Array) -> Answers:
    if "prediction_set" in frame:
        return Answers(nlls, is_covered(frame, y), frame["prediction_set"].map(len).to_numpy())
    errors, widths = frame["prediction"] - y, frame["upper"] - frame["lower"]
    return Answers(errors.to_numpy() ** 2, is_covered(frame, y), widths.to_numpy())


def _alarms(model: Classifier | Regressor, split: Split) -> Figures:
    def flagged(rows: pd.DataFrame) -> Array:
        return (model.assess(rows)["decision"] == "unfamiliar").to_numpy()

    X, counts = split.X_test, split.X_train.select_dtypes("number").nunique()
    numbers = counts.index[counts > MAX_CODES][:_WRONG_COLUMNS]
    shares = [flagged(X.assign(**{name: _WRONG_UNIT * X[name]})).mean() for name in numbers]
    return {
        "rate": model.false_alarm_,
        "false_alarms": flagged(X).mean(),
        "wrong_unit_flagged": np.mean(shares) if shares else None,
        **worst_subgroup(X, flagged(X), model.false_alarm_),
    }


def worst_subgroup(X: pd.DataFrame, flagged: Array, rate: float) -> Figures:
    """The level or pair of levels with the most false alarms, and whether any has too many.

    Too many is over three times the rate, by a binomial test with Bonferroni's correction.
    """
    numbers = X.select_dtypes("number").nunique()
    columns = X.drop(columns=numbers.index[numbers > MAX_CODES]).astype(str)
    levels = pd.get_dummies(columns, prefix_sep="=") if columns.size else columns
    levels = levels.loc[:, levels.sum() >= _SUBGROUP_ROWS]
    has = levels.to_numpy(float)  # [row, level]
    rows, alarms = np.triu(has.T @ has), has[flagged].T @ has[flagged]  # one level on the diagonal
    pairs = np.nonzero(rows >= _SUBGROUP_ROWS)
    if not len(pairs[0]):
        return {}
    worst = (alarms[pairs] / rows[pairs]).argmax()
    p_values = stats.binom.sf(alarms[pairs] - 1, rows[pairs], _TIMES_THE_RATE * rate)
    return {
        "worst_subgroup": alarms[pairs][worst] / rows[pairs][worst],
        "worst_levels": list(dict.fromkeys(levels.columns[side[worst]] for side in pairs)),
        "has_unfair_subgroup": int(p_values.min() * len(p_values) < _BY_CHANCE),
    }


def log_ratio(ours: Results, theirs: Results) -> tuple[float, float] | None:
    """Of the losses on one table, over the splits that both have, and its standard error."""
    others = {record.seed: record for record in theirs.records}
    pairs = [(record, others[record.seed]) for record in ours.records if record.seed in others]
    if not pairs:
        return None
    own, other = np.hstack([[record.figures["block_losses"] for record in pair] for pair in pairs])
    power = 0.5 if ours.has("rmse") else 1.0
    error = stats.sem(own / own.mean() - other / other.mean())  # by the delta method
    return power * float(np.log(own.mean() / other.mean())), power * float(error)


def _ratio(results: Results, peer: str, names: Sequence[str], ours: str = "dubito") -> str:
    sides = (results.where(table=name).by("method", (ours, peer)) for name in names)
    if not (ratios := [ratio for pair in sides if (ratio := log_ratio(*pair.values()))]):
        return NOT_RUN
    logs = [log for log, _ in ratios]
    ratio, error = np.exp(np.mean(logs)), stats.sem(logs) if len(logs) > 1 else ratios[0][1]
    return f"{ratio:.3f} ± {ratio * error:.3f}"


def _runs(schedule: Schedule) -> Iterator[Run]:
    for name, method, seed in product(ARENA, _MINUTES, range(_SPLITS)):
        labels = {"table": name, "method": method}
        yield Run(scores, labels, seed, labels, ("arena",), _MINUTES[method])
    for name in _CLASS_TABLES:
        labels = {"table": name, "method": _TAUGHT}
        yield Run(scores, labels, 0, labels, ("arena",), 1.5)


def _table(results: Results, groups: dict[str, list[str]]) -> str:
    """A row for each group of tables. One table also shows its loss and width, in its own units."""
    rows = []
    for title, names in groups.items():
        own = Results(
            results.schedule, tuple(r for r in results.records if r.labels["table"] in names)
        )
        figures = {"coverage": 3, "cpu_seconds": 0}
        if names == [title]:
            figures |= {"rmse" if own.has("rmse") else "nll": 3, "width": 2}
        methods = own.by("method", _MINUTES).values()
        cells = (
            " / ".join(cell(each, f, places) for each in methods) for f, places in figures.items()
        )
        rows.append([title, *(_ratio(own, peer, names) for peer in _PEERS), *cells])
    header = ["", "loss over CatBoost's", "over the linear model's", "coverage", "seconds"]
    return table([*header, "loss", "set size or width"][: len(rows[0])], rows)


def _taught_table(results: Results) -> str:
    groups = {name: [name] for name in _CLASS_TABLES} | {"all": list(_CLASS_TABLES)}
    rows = [
        [title, *(_ratio(results, other, names, _TAUGHT) for other in ("catboost", "dubito"))]
        for title, names in groups.items()
    ]
    return table(["", "NLL over CatBoost's", "over ours without it"], rows)


def _summary(results: Results) -> str:
    numbers = [name for name in ARENA if results.where(table=name).has("rmse")]
    classes = [name for name in ARENA if name not in numbers]
    return paragraphs(
        _table(results, {"NLL of classes": classes, "RMSE of numbers": numbers, "all": [*ARENA]}),
        "A cell of three figures has ours, CatBoost's and the linear model's, in that order.",
        means_table({"mean of our fits": results.where(method="dubito")}, _ALARMS),
    )


def _report(results: Results) -> str:
    return paragraphs(
        _ABOUT,
        _summary(results),
        "### Each table",
        _table(results, {name: [name] for name in ARENA}),
        means_table(results.where(method="dubito").by("table", ARENA), _ALARMS).replace(
            NOT_RUN, ""
        ),
        "### With CatBoost as a teacher",
        _taught_table(results),
    )


SUITE = Suite(title="The arena", runs=_runs, report=_report, summary=_summary)
