"""Whether the searches pay: `auto` beside its peers and its parts, `nas` beside its template."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from dubito import Classifier
from dubito.arrays import Floats
from dubito_bench.datasets import UCI, count_splits, load_images, load_split
from dubito_bench.models import as_separate_graphs, cached_model, model_to_time
from dubito_bench.report import (
    NOT_RUN,
    against_aim,
    cell,
    means_table,
    paragraphs,
    some_aims,
    table,
)
from dubito_bench.results import NotRun, Results
from dubito_bench.suite import Figures, Run, Schedule, Suite, Workspace
from dubito_bench.table_scores import (
    classification_scores,
    coverage_summary,
    peer_scores,
    regression_scores,
)
from dubito_bench.timing import Contender, Quartiles, interleaved

_MINUTES = {"loan": 0.6, "heart-cleveland": 0.6, "bank": 1.2, "adult": 3, "email": 1, "spam": 1}
_MINUTES |= {"cells": 1.5, "rules": 1.2, "flights": 1.5}
_PEERS = ("catboost", "linear")
_STUDENTS = {"": "searched", "fixed_": "fixed", "random_": "random search"}
_NAS_TABLES = ("concrete", "energy", "loan", "heart-cleveland")
_NAS_FITS: Mapping[str, Mapping[str, Any]] = {
    "nas": {"method": "nas", "effort": "quick"},
    "template": {"method": "bayes", "effort": "quick", "config": {"bayesian_layers": 1}},
}
_NAS_IMAGE_SEEDS, _CIFAR_BATCH = 3, 32
_ON_TWO_CORES = ("bank", "rules")
_ANSWERS = (
    *("accuracy", "ece", "coverage", "rare_class_coverage", "accepted", "accepted_error"),
    *("false_alarms", "wrong_unit_flagged", "shuffled_flagged"),
)

_ABOUT_PEERS = """
Test NLL over five stratified folds, and adult's own test file; `flights` is a sample of 10,000.
CatBoost has its defaults. `linear` is logistic regression with a tuned penalty and flags for
missing numbers. ± is the standard error of a paired difference. Our settings were chosen on another
random split of the same tables, so the figures may flatter them a little. `held out` is the fit's
own estimate. `one setting` is the population's best, with the same training and folds.
"""
_ABOUT_STUDENTS = """
All learn from one teacher, for as many steps. The fixed one has two layers of 64 and 32 bins.
Random search draws from the same space, by the same objective, for as much processor time as the
search took. Cost is multiply-adds for one row.
"""
_ABOUT_NAS = """
Test NLL at the quick effort, over five splits of a table and three seeds on MNIST. The template is
trained alike, with its last layer Bayesian. On CIFAR-10 `nas` has one epoch, and is only timed;
there the template won its race.
"""
_ABOUT_ANSWERS = """
| Column | Meaning | Aim |
|---|---|---|
| coverage | of sets and intervals at 0.9 | 0.88 to 0.94 |
| false alarms | test rows called unfamiliar | 0.03 to 0.06 |
| rare class coverage | with `per_class=True` | 0.9 |
| accepted, accepted error | with `max_error=0.05`; where too few rows are sure, it warns and accepts none | error under 0.05 |
| wrong unit flagged | with the first numeric column multiplied by 1,000 | |
| shuffled flagged | with each column shuffled on its own; where columns are nearly independent, such rows are ordinary | |
"""  # noqa: E501


def mnist_nll(workspace: Workspace, seed: int, fit: Mapping[str, Any]) -> Figures:
    model = cached_model(workspace, "mnist", seed=seed, **fit).model
    return {"nll": -model.log_likelihood(*load_images(workspace.data, "mnist", "test")).mean()}


def ensemble_over_nas(workspace: Workspace, seed: int) -> Figures:
    """The time of the ensemble's faster form on CIFAR-10, over that of the network found."""
    images = load_images(workspace.data, "cifar10", "test")[0][:_CIFAR_BATCH]
    nas, ensemble = (
        model_to_time(
            workspace, seed, {"dataset": "cifar10", "method": method, "effort": "quick"} | more
        )
        for method, more in (("nas", {"config": {"epochs": 1}}), ("ensemble", {}))
    )
    contenders: dict[str, Contender] = {
        "nas": partial(nas.probabilities, images),
        "grouped": partial(ensemble.probabilities, images),
        "separate": as_separate_graphs(ensemble, images),
    }
    seconds = interleaved(contenders).seconds
    ratios = np.minimum(seconds["grouped"], seconds["separate"]) / seconds["nas"]
    return Quartiles.of(ratios).figures("ratio") | {"found": nas.architecture.summary()}


def on_two_cores(workspace: Workspace, seed: int, table: str) -> Figures:
    """A fit's time on two cores over that on one, and whether the models are the same."""
    split, seconds, answers = load_split(workspace.data, table, seed), [], []
    Classifier(effort="quick", verbose=False).fit(
        split.X_train[:200], split.y_train[:200]
    )  # imports
    for cores in (1, 2):
        began, model = (
            time.perf_counter(),
            Classifier(n_jobs=cores, random_state=seed, verbose=False),
        )
        model.fit(split.X_train, split.y_train)
        seconds.append(time.perf_counter() - began)
        answers.append(model.predict_proba(split.X_test))
    same = int(np.array_equal(answers[0], answers[1]))
    return {"ratio": seconds[1] / seconds[0], "one_core_seconds": seconds[0], "is_same": same}


def _runs(schedule: Schedule) -> Iterator[Run]:
    for name, minutes in _MINUTES.items():
        labels = {"part": "peers", "table": name}
        ours = {"table": name, "fit": {"method": "auto", "effort": "standard"}}
        for seed in range(count_splits(name)):
            yield Run(
                classification_scores, labels | {"method": "auto"}, seed, ours, (name,), minutes
            )
            for peer in _PEERS:
                theirs = {"table": name, "peer": peer}
                yield Run(
                    peer_scores, labels | {"method": peer}, seed, theirs, (name,), minutes / 8
                )
    for (method, fit), name in product(_NAS_FITS.items(), (*_NAS_TABLES, "mnist")):
        labels = {"part": "nas", "table": name, "method": method}
        if name == "mnist":
            for seed in range(_NAS_IMAGE_SEEDS):
                yield Run(mnist_nll, labels, seed, {"fit": fit}, (name,), 2)
            continue
        measure = regression_scores if name in UCI else classification_scores
        for seed in range(5):
            yield Run(measure, labels, seed, {"table": name, "fit": fit}, (name,), 0.3)
    yield Run(ensemble_over_nas, {"part": "cifar10"}, 0, {}, ("cifar10",), 6, alone=True)
    for name in _ON_TWO_CORES:
        labels = {"part": "cores", "table": name}
        yield Run(on_two_cores, labels, 0, {"table": name}, (name,), 1.3, alone=True)


def _paired(ours: Floats, theirs: Floats) -> str:
    """The mean difference, and its standard error."""
    gaps = ours - theirs
    error = f" ± {gaps.std(ddof=1) / len(gaps) ** 0.5:.4f}" if len(gaps) > 1 else ""
    return f"{gaps.mean():+.4f}{error}"


def _by_split(results: Results, *columns: tuple[str, str]) -> list[Floats]:
    """Each (figure, method), on the splits that all of them have."""
    each = [
        {
            (r.labels["table"], r.seed): r.figures[figure]
            for r in results.where(method=method).records
            if figure in r.figures
        }
        for figure, method in columns
    ]
    if not (shared := sorted(set.intersection(*map(set, each)))):
        raise NotRun(", ".join(figure for figure, _ in columns))
    return [np.array([values[split] for split in shared]) for values in each]


def _beside_better_peer(group: Results) -> tuple[Floats, Floats]:
    ours, *peers = _by_split(group, *(("nll", method) for method in ("auto", *_PEERS)))
    return ours, min(peers, key=np.mean)


def _aims(results: Results) -> Iterator[list[str]]:
    peers = results.where(part="peers")
    tables = peers.by("table", _MINUTES).values()

    def ratios() -> Floats:
        return np.array(
            [ours.mean() / best.mean() for ours, best in map(_beside_better_peer, tables)]
        )

    def errors_ahead(figure: str) -> float:
        ours, theirs = _by_split(peers, ("nll", "auto"), (figure, "auto"))
        return float((theirs - ours).mean() / (theirs - ours).std(ddof=1) * len(ours) ** 0.5)

    def over(figure: str, other: str) -> float:
        pairs = (_by_split(group, (figure, "auto"), (other, "auto")) for group in tables)
        return float(np.exp(np.mean([np.log(a.mean() / b.mean()) for a, b in pairs])))

    aims: dict[str, tuple[Callable[[], float], float | None, float | None]] = {
        "NLL over the better peer's: geometric mean": (
            lambda: np.exp(np.log(ratios()).mean()),
            None,
            1,
        ),
        "The same, on the worst table": (lambda: ratios().max(), None, 1.03),
        "Standard errors ahead of one setting": (partial(errors_ahead, "one_setting_nll"), 2, None),
        "Cost over a fixed student's": (partial(over, "cost", "fixed_cost"), None, 0.5),
        "Standard errors ahead of that student": (partial(errors_ahead, "fixed_nll"), -2, None),
        "Standard errors ahead of random search": (partial(errors_ahead, "random_nll"), -2, None),
        "Held-out NLL over test NLL, less 1": (
            lambda: abs(over("held_out_nll", "nll") - 1),
            None,
            0.03,
        ),
        "Time of a fit on two cores over one": (
            partial(results.mean, "ratio", part="cores"),
            None,
            0.65,
        ),
        "CIFAR-10: the ensemble's time over that of `nas`": (
            partial(results.mean, "ratio", part="cifar10"),
            3,
            None,
        ),
    }
    return ([title, *against_aim(*aim, spec=".4g")] for title, aim in aims.items())


def _peer_table(results: Results) -> str:
    rows = []
    for name, group in results.by("table", _MINUTES).items():
        auto = group.where(method="auto")
        try:
            ours, best = _beside_better_peer(group)
            lead = [f"{ours.mean() / best.mean():.3f}", _paired(ours, best)]
        except NotRun:
            lead = [NOT_RUN, ""]
        nlls = (cell(runs, "nll", 4) for runs in group.by("method", ("auto", *_PEERS)).values())
        rows.append(
            [name, *nlls, *lead, *(cell(auto, f"{f}_nll", 4) for f in ("held_out", "one_setting"))]
        )
    header = ["", "auto", *_PEERS, "over the better", "difference", "held out", "one setting"]
    return table(header, rows)


def _student_table(auto: Mapping[str, Results]) -> str:
    columns = list(product((("nll", 4), ("cost", 0)), _STUDENTS))
    return table(
        ["", *(f"{_STUDENTS[prefix]} {figure}" for (figure, _), prefix in columns)],
        (
            [name, *(cell(runs, p + f, places) for (f, places), p in columns)]
            for name, runs in auto.items()
        ),
    )


def _nas_table(results: Results) -> str:
    rows = []
    for name, group in results.by("table", (*_NAS_TABLES, "mnist")).items():
        try:
            gap = _paired(*_by_split(group, *(("nll", method) for method in _NAS_FITS)))
        except NotRun:
            gap = NOT_RUN
        rows.append([name, *(cell(group.where(method=m), "nll", 4) for m in _NAS_FITS), gap])
    return table(["", *_NAS_FITS, "difference"], rows)


def _report(results: Results) -> str:
    peers = results.where(part="peers")
    auto = peers.where(method="auto").by("table", _MINUTES)
    return paragraphs(
        table(["Figure", "Aim", "Outcome", "Here"], _aims(results), text_columns=3),
        "### Beside CatBoost and logistic regression",
        _ABOUT_PEERS,
        _peer_table(peers),
        "### The student's search",
        _ABOUT_STUDENTS,
        _student_table(auto),
        "### Answers",
        "Of `auto`, on the same folds.",
        means_table(auto, _ANSWERS),
        coverage_summary(auto),
        _ABOUT_ANSWERS,
        "### `nas` beside its template",
        _ABOUT_NAS,
        _nas_table(results.where(part="nas")),
    )


def _summary(results: Results) -> str:
    tables = results.where(part="peers").by("table", _MINUTES)
    rows = (
        [method, *(cell(group.where(method=method), "nll") for group in tables.values())]
        for method in ("auto", *_PEERS)
    )
    return paragraphs(
        table(["Test NLL", *tables], rows),
        some_aims(_aims(results), "geometric mean", "fixed student's", "random search"),
        coverage_summary({name: group.where(method="auto") for name, group in tables.items()}),
    )


SUITE = Suite(title="Classification tables", runs=_runs, report=_report, summary=_summary)
