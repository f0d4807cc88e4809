"""Regression on the nine UCI sets, on standard and gap splits, as in the talk."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from dubito import Regressor
from dubito_bench.datasets import UCI, count_splits, load_split
from dubito_bench.peers import peer_scores
from dubito_bench.report import NOT_RUN, cell, nll_table, paragraphs, table, with_published
from dubito_bench.results import NotRun, Record, Results
from dubito_bench.suite import Claim, Figures, Run, Schedule, Suite, Verdict, Workspace, among_best
from dubito_bench.table_scores import fitted, regression_scores
from dubito_bench.timing import interleaved

_DUN_METHODS = ("dun", "ensemble", "dropout", "bayes", "plain")
_PEERS = ("catboost", "ngboost")
_METHODS = ("auto", *_DUN_METHODS, *_PEERS)

_KINDS = ("standard", "gap")
_BESIDE_PEERS = ("auto", "dun", *_PEERS)
_PEER_SPLITS, _SPLITS = 5, 3  # at the reduced schedule
_AS_WIDE_AS_THE_DUN = {"widths": (100 / 32,)}
_MINUTES = {"auto": 0.65, "dun": 0.25, "ensemble": 0.3, "dropout": 0.3, "bayes": 0.45}  # if small
_LARGE = ("kin8nm", "naval", "power", "protein")
_TIMED_TABLE, _TIMED_ROWS = "concrete", 1_000

# Test NLL in the order of `UCI`, as saved in the authors' repository, cambridge-mlg/DUN.
_PUBLISHED = {
    ("standard", "dun"): (2.60, 3.01, 1.04, -1.15, -4.25, 2.70, 2.66, 1.03, 2.42),
    ("standard", "ensemble"): (2.45, 2.89, 1.30, -0.81, -5.08, 2.66, 2.56, 1.12, 2.44),
    ("standard", "dropout"): (2.88, 3.05, 0.98, -1.23, -5.43, 2.79, 2.62, 1.00, 1.33),
    ("standard", "bayes"): (2.57, 3.19, 1.96, -1.06, -3.39, 2.88, 2.93, 1.01, 2.24),
    ("gap", "dun"): (3.11, 4.22, 10.73, -1.03, 16.28, 3.00, 3.84, 1.42, 2.12),
    # These two as quoted in table 1 of Matsubara's "Wasserstein Gradient Boosting".
    ("standard", "ngboost"): (2.43, 3.04, 0.60, -0.49, -5.34, 2.79, 2.81, 0.91, 0.20),
    ("standard", "deep ensemble"): (2.41, 3.06, 1.38, -1.20, -5.63, 2.79, 2.83, 0.94, 1.18),
}

_ABOUT = """
The reduced schedule takes standard splits 0 to 4 beside the peers, 0 to 2 beside the talk's
baselines, and three gap splits. The published figures are over all the splits, so
they compare only roughly, and gap splits differ a great deal from one another. Those of `dun`,
`ensemble` (of five), `dropout` and `bayes` (MFVI) are from the DUN authors' repository, with
settings tuned for each split; ours are not tuned for a split. Those of NGBoost and the deep
ensemble are as quoted in Matsubara's "Wasserstein Gradient Boosting".

The baselines have three layers and `dun` has ten blocks, all of width 100. All train with Adam,
where the paper had SGD. Noise depends on the
input at the reduced schedule, and is one level, as in the paper, at the published one. The KL
term of `bayes` is tempered by 0.1 at the reduced schedule. CatBoost
(`RMSEWithUncertainty`) and NGBoost stop early on 15% of the training rows, and are not tuned
further. Our settings were chosen on other random splits of the same tables, so the figures may
flatter them a little. Several sets hold repeated rows, which the standard splits put on both sides
for every method. Wine's target is an integer and naval's has 51 values, so a density that spikes on
them could get any NLL.
"""
_ABOUT_RANKS = f"""
Mean rank over the nine sets among the talk's five methods, on the splits that all five have
finished; 1 is best. TCE is the calibration error of the tails. `fit seconds` is a standard split's
fit and scoring, and `batch ms` is processor time for {_TIMED_ROWS:,} rows of {_TIMED_TABLE} on one
thread.
"""


def batch_time(workspace: Workspace, seed: int, fits: Mapping[str, Mapping[str, Any]]) -> Figures:
    split = load_split(workspace.data, _TIMED_TABLE, seed)
    rows = split.X_train.iloc[np.arange(_TIMED_ROWS) % len(split.X_train)]
    models = {
        method: fitted(Regressor, fit, seed, split.X_train, split.y_train)
        for method, fit in fits.items()
    }
    calls = {m: partial(model.predict, rows, return_std=True) for m, model in models.items()}
    timings = interleaved(calls, clock=time.process_time)
    return {f"{method}_ms": np.median(timings[method]) for method in models}


def _fit(method: str, schedule: Schedule) -> dict[str, Any]:
    config: dict[str, Any] = {} if method in ("auto", "dun") else dict(_AS_WIDE_AS_THE_DUN)
    if schedule == "paper" and method != "auto":
        config |= {"noise": "constant"} | ({"members": 5} if method == "ensemble" else {})
        config |= {"kl_weight": 1.0} if method == "bayes" else {}
    # The effort `paper` is the other paper's 100 epochs: too few steps on these small tables.
    effort = "thorough" if schedule == "paper" else "standard"
    return {"method": method, "effort": effort, "config": config}


def _runs(schedule: Schedule) -> Iterator[Run]:
    for splits, name, method in product(_KINDS, UCI, _METHODS):
        gap = splits == "gap"
        reduced = _PEER_SPLITS if method in _BESIDE_PEERS and not gap else _SPLITS
        count = count_splits(name, gap=gap) if schedule == "paper" else reduced
        minutes = _MINUTES.get(method, 0.1) * (3 if name in _LARGE else 1)
        labels = {"splits": splits, "table": name, "method": method}
        for seed in range(count):
            if method in _PEERS:
                theirs = {"table": name, "peer": method, "gap": gap}
                yield Run(peer_scores, labels, seed, theirs, (name,), minutes)
            else:
                ours = {"table": name, "fit": _fit(method, schedule), "gap": gap}
                factor = 3 if schedule == "paper" else 1
                yield Run(regression_scores, labels, seed, ours, (name,), factor * minutes)
    fits = {method: _fit(method, schedule) for method in ("auto", *_DUN_METHODS)}
    for seed in range(_SPLITS):
        yield Run(batch_time, {"part": "latency"}, seed, {"fits": fits}, (_TIMED_TABLE,), 2, True)


def mean_ranks(results: Results, figure: str, methods: Sequence[str]) -> dict[str, pd.Series]:
    """Over all the tables, for each split that all have finished. Lower figures rank first."""
    if not results.has(figure):
        raise NotRun(figure)
    by_split = results.frame().pivot_table(figure, ["seed", "table"], "method")
    ranks = by_split.reindex(columns=list(methods)).dropna().rank(axis=1).groupby("seed")
    if (whole := ranks.mean()[ranks.size() == len(UCI)]).empty:
        raise NotRun(f"{figure} of every method on every table")
    return {method: whole[method] for method in methods}


def _report(results: Results) -> str:
    return paragraphs(
        _ABOUT,
        "### Test NLL, standard splits",
        "On the splits that `auto` has finished.",
        _with_published(_beside(results, "auto"), "standard", _BESIDE_PEERS, ("deep ensemble",)),
        "Beside the talk's baselines:",
        _with_published(_beside(results, "plain"), "standard", ("auto", *_DUN_METHODS)),
        "### Test NLL, gap splits",
        "Of the networks' own answers, without the fallback far from the training rows.",
        _with_published(results, "gap", _METHODS),
        "### Ranks and time",
        _ABOUT_RANKS,
        _rank_table(results),
    )


def _summary(results: Results) -> str:
    return paragraphs(
        "These are the standard splits, on which all three methods give a predictive density.",
        nll_table(_beside(results, "auto"), ("method", ("auto", *_PEERS)), ("table", [*UCI])),
    )


def _beside(results: Results, method: str) -> Results:
    """Splits differ more than methods do, so means over different splits would not compare."""

    def split_of(record: Record) -> tuple[str, int]:
        return record.labels["table"], record.seed

    standard = results.where(splits="standard")
    finished = set(map(split_of, standard.where(method=method).records))
    if not finished:
        return standard
    return replace(standard, records=tuple(r for r in standard.records if split_of(r) in finished))


def _with_published(
    results: Results, splits: str, wanted: Sequence[str], quoted: Sequence[str] = ()
) -> str:
    runs = results.where(splits=splits)
    published = {method: nll for (kind, method), nll in _PUBLISHED.items() if kind == splits}
    rows = []
    for method in (*wanted, *quoted):
        own, theirs = runs.where(method=method), published.get(method, [None] * len(UCI))
        ours = (cell(group, "nll") * (method in wanted) for group in own.by("table", UCI).values())
        rows.append([method, str(len(own)), *map(with_published, ours, theirs, [2] * len(UCI))])
    return table(["", "runs", *UCI], rows)


def _rank_table(results: Results) -> str:
    rows = []
    for splits, figure in product(_KINDS, ("nll", "rmse", "tce")):
        ranks: dict[str, pd.Series] = {}
        with suppress(NotRun):
            ranks = mean_ranks(results.where(splits=splits), figure, _DUN_METHODS)
        cells = (f"{ranks[m].mean():.2f}" if ranks else NOT_RUN for m in _DUN_METHODS)
        rows.append([f"{figure} rank, {splits}", "", *cells])
    ours = results.where(splits="standard").by("method", ("auto", *_DUN_METHODS))
    seconds = (f"{g.frame()['seconds'].mean():.0f}" if g else NOT_RUN for g in ours.values())
    rows.append(["fit seconds", *seconds])
    rows.append(["batch ms", *(cell(results, f"{method}_ms", 1) for method in ours)])
    return table(["", *ours], rows)


def _dun_ranks_well(results: Results, splits: str) -> Verdict:
    return among_best(
        mean_ranks(results.where(splits=splits), "nll", _DUN_METHODS), "dun", 2, lowest=True
    )


def _dun_is_fastest(results: Results) -> Verdict:
    methods = ("dun", "ensemble", "dropout", "bayes")
    return among_best({m: results.by_seed(f"{m}_ms") for m in methods}, "dun", lowest=True)


_CLAIMS = (
    *(
        Claim(
            "Antorán, regression",
            f"On the {splits} UCI splits a DUN's mean rank in NLL is the best or second of five",
            partial(_dun_ranks_well, splits=splits),
        )
        for splits in _KINDS
    ),
    Claim(
        "Antorán, regression",
        "On a table it answers in fewer milliseconds than an ensemble, dropout and MFVI",
        _dun_is_fastest,
    ),
)

SUITE = Suite("UCI regression", _runs, _report, _summary, claims=_CLAIMS)
