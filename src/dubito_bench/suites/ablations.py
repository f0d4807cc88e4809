"""The ablations of Wang et al., and the controllers against random search."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product
from typing import Any

import pandas as pd

from dubito.fit.recipe import Recipe
from dubito_bench import image_scores, search_scores
from dubito_bench.report import NOT_RUN, cell, means_table, paragraphs, table
from dubito_bench.results import NotRun, Results
from dubito_bench.suite import SEEDS, Claim, Run, Schedule, Suite, Verdict, all_of, leads

Cases = Mapping[str, Mapping[str, Any]]  # settings of `Config`, by case

_TABLES = ("concrete", "energy", "loan")
_BETAS = (0.0, 0.5, 1.0, 2.0, 4.0)
_NOISES = (0.0, 0.01, 0.1, 1.0)
_WARM_UPS = (0.0, 0.2, 0.5)
_RATES = (1e-2, 1e-3, 1e-4)
_LAST_N = (1, 2, 3, 4, 5)

# `score` is `nas` unchanged; `noise-0.1` has the warm-up of 0.2.
_CONTROLLERS: Cases = {"score": {}} | {kind: {"controller": kind} for kind in ("gate", "random")}
_BY_BETA = {beta: f"beta-{beta:g}" for beta in _BETAS}
_BY_NOISE = {noise: f"noise-{noise:g}" for noise in _NOISES}
_BY_WARM_UP = {share: "noise-0.1" if share == 0.2 else f"warm-up-{share:g}" for share in _WARM_UPS}
_BY_RATES = {
    rates: "weights-{:g}-controller-{:g}".format(*rates) for rates in product(_RATES, _RATES)
}
_BY_LAST_N = {n: f"last-{n}" for n in _LAST_N}


def _noisy(noise: float) -> dict[str, Any]:
    """With `gate`, since `score` learns by comparing paths, and without noise they are all one."""
    return {"controller": "gate", "exploration_noise": noise}


_IMAGE_STUDIES: Mapping[str, tuple[str, Cases]] = {
    "controllers": ("nas", _CONTROLLERS),
    "last-n": ("bayes", {case: {"bayesian_layers": n} for n, case in _BY_LAST_N.items()}),
    "training": ("nas", {"architecture-alone": {"outlier_weight": 0.0}}),
    "outliers": (
        "nas",
        {"no-vae": {"gamma": 0.0}}
        | {case: {} if beta == 1 else {"beta": beta} for beta, case in _BY_BETA.items()},
    ),
    "exploration": (
        "nas",
        {"uniform-mixture": _CONTROLLERS["gate"]}
        | {case: _noisy(0.1) | {"warm_up": share} for share, case in _BY_WARM_UP.items()}
        | {case: _noisy(noise) for noise, case in _BY_NOISE.items()},
    ),
    "rates": (
        "nas",
        {case: {"learning_rate": w, "controller_rate": c} for (w, c), case in _BY_RATES.items()},
    ),
}
_AT_DEFAULTS = ("controllers", "last-n", "training")  # the other studies are reduced further
_TIMED = ("score", "architecture-alone", *_BY_LAST_N.values())

_TABLE_SEEDS = {"reduced": 3, "paper": 5}
_IMAGE_MINUTES: dict[str, dict[str, float]] = {  # by effort
    "quick": {"nas": 1.2},
    "standard": {"nas": 14, "bayes": 7},
    "paper": {"nas": 5_000, "bayes": 250},
}
# With no cost term, as in the paper, cases differ only in quality.
_REDUCED = {"widths": (0.25, 0.5, 0.75), "outlier_weight": 0.0, "cost_weight": 0.0}
_MNIST = ("mnist", "fashion-mnist")


_DELTA = "foreign_delta_certainty"
_FIGURES = ("accuracy", _DELTA, "nll", "foreign_auroc")
_SETS = ("mnist", *_TABLES)

_TABLE_2 = {"no-vae": (0.9923, 0.0421), "beta-0": (0.9908, 0.0036), "beta-1": (0.9910, 0.2026)}
# Accuracy, in the order of `_BY_RATES`.
_ACCURACIES = (0.3566, 0.7728, 0.8566, 0.9689, 0.9883, 0.9733, 0.9901, 0.9910, 0.9823)
_TABLE_11 = {case: (value,) for case, value in zip(_BY_RATES.values(), _ACCURACIES, strict=True)}

_ABOUT = """
On MNIST, with Fashion-MNIST as the foreign set, unless a table is named. `score` is `nas` with its
default controller. The controllers and the last n layers have default settings. For the other
studies, the reduced schedule gives `nas` the quick effort, about half the width, no cost term and
no training against outliers. So small differences there are noise, a controller takes only about 20
steps, and a low rate mostly shows too short a training.
"""
_ABOUT_CONTROLLERS = """
The objective of `nas`, on test rows and on the outliers of another VAE, with the `alpha` and
`gamma` by which `score` chose. `over score` is the mean paired difference and its standard error;
above 0, `score` is ahead. Random search gets as many passes as `score`, over an eighth as many
paths; `gate` makes a quarter as many, but with gradients. All end with the same race. The
departures of `nas` on tables were chosen with these tables in view.
"""


def _runs(schedule: Schedule) -> Iterator[Run]:
    usual = "paper" if schedule == "paper" else "standard"
    for study, (method, cases) in _IMAGE_STUDIES.items():
        effort = usual if study in _AT_DEFAULTS or schedule == "paper" else "quick"
        measure = search_scores.on_images if study == "controllers" else image_scores.all_scores
        for case, changes in cases.items():
            labels = {"study": study, "data": "mnist", "case": case}
            fit = {"fit": _on_images(method, effort, changes)}
            for seed in range(SEEDS):
                yield Run(measure, labels, seed, fit, _MNIST, _IMAGE_MINUTES[effort][method])
            if case in _TIMED:
                labels, timed = labels | {"part": "latency"}, fit | {"batch": 128}
                yield Run(image_scores.latency, labels, 0, timed, _MNIST, 0.1, alone=True)
    for name, (case, changes) in product(_TABLES, _CONTROLLERS.items()):
        labels = {"study": "controllers", "data": name, "case": case}
        settings = {"table": name, "fit": {"method": "nas", "effort": usual, "config": changes}}
        for seed in range(_TABLE_SEEDS[schedule]):
            yield Run(search_scores.on_table, labels, seed, settings, (name,), 1)


def _on_images(method: str, effort: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    config = {**changes, **(_REDUCED if effort == "quick" else {})}
    fit = {"dataset": "mnist", "method": method, "effort": effort, "config": config}
    if effort == "paper":
        config.pop("outlier_weight", None)  # it is 0 there, and the fit is that of `score`
        fit["augment"] = "none"
    return fit


def _on_mnist(results: Results, names: Iterable[str]) -> dict[str, Results]:
    return results.where(data="mnist").by("case", names)


def _report(results: Results) -> str:
    exploration = dict.fromkeys(["uniform-mixture", *_BY_NOISE.values(), *_BY_WARM_UP.values()])
    return paragraphs(
        _ABOUT,
        "### The VAE and beta (table 2, figure 3)",
        "`no-vae` gives outliers no weight in the search.",
        means_table(_on_mnist(results, ["no-vae", *_BY_BETA.values()]), _FIGURES, 4, _TABLE_2),
        "### Noise and warm-up (figures 5 and 6)",
        "These have the `gate` controller, since `score` needs paths that differ. The warm-up is "
        "0.2 of the search where it is not named, and the noise 0.1. At the reduced schedule, the "
        "row `uniform-mixture` has our own way to explore.",
        means_table(_on_mnist(results, exploration), _FIGURES, 4),
        "### The last n layers, picked by hand (figures 4 and 7)",
        "`architecture-alone` is `nas` without its training against outliers.",
        means_table(_on_mnist(results, _TIMED), (*_FIGURES, "blurred_accuracy", "batch_ms"), 4),
        "### Learning rates (table 11)",
        "The weights' rate is also that of the retraining.",
        means_table(_on_mnist(results, _BY_RATES.values()), ("accuracy",), 4, _TABLE_11),
        "### Controllers against random search",
        _ABOUT_CONTROLLERS,
        table(
            ["", "", "seeds", "nll", "objective", "over score", "cpu minutes"],
            (_controller_row(results, *each) for each in product(_SETS, _CONTROLLERS)),
            text_columns=2,
        ),
    )


def fresh_objective(results: Results, case: str) -> pd.Series:
    """[seed] of one controller's winner on one set, with the weights by which `score` chose."""
    alpha, gamma = (results.by_seed(weight, case="score") for weight in ("alpha", "gamma"))
    nll, ordinary, outlier, log_cost = (
        results.by_seed(term, case=case)
        for term in ("nll", "ordinary_variance", "outlier_variance", "log_cost")
    )
    cost_weight = 0.0 if results.schedule == "paper" else Recipe.cost_weight
    cost = cost_weight * (log_cost - results.by_seed("log_cost", case="score"))
    return (nll + alpha * ordinary - gamma * outlier + cost).dropna()


def _controller_row(results: Results, data: str, case: str) -> list[str]:
    results = results.where(study="controllers", data=data)
    try:
        objective = fresh_objective(results, case)
    except NotRun:
        return [data, case, "0", NOT_RUN, "", "", ""]
    excess, own = (objective - fresh_objective(results, "score")).dropna(), results.where(case=case)
    over = f"{excess.mean():+.3f}" + f" ± {excess.std() / len(excess) ** 0.5:.3f}" * (
        len(excess) > 1
    )
    figures = cell(own, "nll"), f"{objective.mean():.3f}", over * (case != "score")
    return [data, case, str(len(objective)), *figures, cell(own, "cpu_minutes", 2)]


def _leads(case: str, figure: str, *others: str) -> Callable[[Results], Verdict]:
    published = _TABLE_2["beta-1"][_FIGURES.index(figure)]
    return leads(figure, "case", case, others, 1, published, data="mnist")


_CLAIMS = (
    Claim(
        "Wang, table 2",
        "Delta certainty is higher with outliers at beta 1 than at beta 0 or without the VAE",
        _leads("beta-1", _DELTA, "beta-0", "no-vae"),
    ),
    Claim(
        "Wang, figure 4",
        "The searched architecture beats every hand-picked last n layers in accuracy and delta "
        "certainty",
        all_of({f: _leads("architecture-alone", f, *_BY_LAST_N.values()) for f in _FIGURES[:2]}),
    ),
)

SUITE = Suite("Ablations", _runs, _report, claims=_CLAIMS)
