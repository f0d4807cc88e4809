"""The ablations of Wang et al., and the controllers against random search."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product
from typing import Any

from dubito_bench import image_scores
from dubito_bench.datasets import UCI
from dubito_bench.report import means_table, nll_table, paragraphs
from dubito_bench.results import Results
from dubito_bench.suite import SEEDS, Claim, Run, Schedule, Suite, Verdict, all_of, leads
from dubito_bench.table_scores import regression_scores, scores_against_noise

Cases = Mapping[str, Mapping[str, Any]]  # settings of `Config`, by case

_TABLES = ("concrete", "energy", "loan")
_BETAS = (0.0, 0.5, 1.0, 2.0, 4.0)
_NOISES = (0.0, 0.01, 0.1, 1.0)
_WARM_UPS = (0.0, 0.2, 0.5)
_RATES = (1e-2, 1e-3, 1e-4)
_LAST_N = (1, 2, 3, 4, 5)

# `score` is `nas` unchanged, which has beta 1; `noise-0.1` has the warm-up of 0.2.
_CONTROLLERS: Cases = {"score": {}} | {kind: {"controller": kind} for kind in ("gate", "random")}
_BY_BETA = {beta: "score" if beta == 1 else f"beta-{beta:g}" for beta in _BETAS}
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
    "outliers": (
        "nas",
        {"no-vae": {"gamma": 0.0}}
        | {case: {"beta": beta} for beta, case in _BY_BETA.items() if case != "score"},
    ),
    "exploration": (
        "nas",
        {case: _noisy(0.1) | {"warm_up": share} for share, case in _BY_WARM_UP.items()}
        | {case: _noisy(noise) for noise, case in _BY_NOISE.items()},
    ),
    "last-n": ("bayes", {case: {"bayesian_layers": n} for n, case in _BY_LAST_N.items()}),
    "rates": (
        "nas",
        {case: {"learning_rate": w, "controller_rate": c} for (w, c), case in _BY_RATES.items()},
    ),
}
_TIMED = ("score", *_BY_LAST_N.values())

_TABLE_SEEDS = {"reduced": 3, "paper": 5}
_IMAGE_MINUTES: dict[Schedule, dict[str, float]] = {
    "reduced": {"nas": 1.2, "bayes": 0.8},
    "paper": {"nas": 5_000, "bayes": 250},
}
_REDUCED: Cases = {  # on images
    "nas": {"widths": (0.25, 0.5, 0.75), "outlier_weight": 0.0},
    "bayes": {"widths": (0.5,)},
}
_MNIST = ("mnist", "fashion-mnist")


_DELTA = "foreign_delta_certainty"
_FIGURES = ("accuracy", _DELTA, "nll", "foreign_auroc")
_SETS = ("mnist", *_TABLES)

_TABLE_2 = {"no-vae": (0.9923, 0.0421), "beta-0": (0.9908, 0.0036), "score": (0.9910, 0.2026)}
# Accuracy, in the order of `_BY_RATES`.
_ACCURACIES = (0.3566, 0.7728, 0.8566, 0.9689, 0.9883, 0.9733, 0.9901, 0.9910, 0.9823)
_TABLE_11 = {case: (value,) for case, value in zip(_BY_RATES.values(), _ACCURACIES, strict=True)}

_ABOUT = """
On MNIST, with Fashion-MNIST as the foreign set, unless a table is named. The reduced schedule gives
images the quick effort, and `nas` and `bayes` about half the width. So small
differences there are noise, a controller takes only about 20 steps, and a low rate mostly shows too
short a training. `score` is `nas` with its default controller and beta of 1; like the other cases
of `nas` here, it has no cost term, and its weights are not trained against outliers.
"""


def _runs(schedule: Schedule) -> Iterator[Run]:
    for study, (method, cases) in _IMAGE_STUDIES.items():
        for case, changes in cases.items():
            labels = {"study": study, "data": "mnist", "case": case}
            fit = {"fit": {"dataset": "mnist", **_fit(method, changes, schedule, images=True)}}
            minutes = _IMAGE_MINUTES[schedule][method]
            for seed in range(SEEDS):
                yield Run(image_scores.all_scores, labels, seed, fit, _MNIST, minutes)
            if case in _TIMED:
                labels, timed = labels | {"part": "latency"}, fit | {"batch": 128}
                yield Run(image_scores.latency, labels, 0, timed, _MNIST, 0.1, alone=True)
    for name in _TABLES:
        measure = regression_scores if name in UCI else scores_against_noise
        for (case, changes), seed in product(_CONTROLLERS.items(), range(_TABLE_SEEDS[schedule])):
            labels = {"study": "controllers", "data": name, "case": case}
            on_table = {"table": name, "fit": _fit("nas", changes, schedule, images=False)}
            yield Run(measure, labels, seed, on_table, (name,), 0.2 if schedule == "reduced" else 1)


def _fit(
    method: str, changes: Mapping[str, Any], schedule: Schedule, *, images: bool
) -> dict[str, Any]:
    config = dict(changes)
    fit = {"method": method, "effort": "paper", "config": config}
    if schedule == "reduced":
        # `nas` is cheap on a table, and a short search would hide a good controller.
        fit["effort"] = "standard" if method == "nas" and not images else "quick"
        if method == "nas":
            config["cost_weight"] = 0.0  # as in the paper, so that cases differ only in quality
        if images:
            config |= _REDUCED[method]
    elif images:
        fit["augment"] = "none"
    return fit


def _on_mnist(results: Results, names: Iterable[str]) -> dict[str, Results]:
    return results.where(data="mnist").by("case", names)


def _report(results: Results) -> str:
    exploration = dict.fromkeys(["gate", *_BY_NOISE.values(), *_BY_WARM_UP.values()])
    return paragraphs(
        _ABOUT,
        "### The VAE and beta (table 2, figure 3)",
        "`no-vae` gives outliers no weight in the search.",
        means_table(_on_mnist(results, ["no-vae", *_BY_BETA.values()]), _FIGURES, 4, _TABLE_2),
        "### Noise and warm-up (figures 5 and 6)",
        "These have the `gate` controller, since `score` needs paths that differ. The warm-up is "
        "0.2 of the search where it is not named, and the noise 0.1. At the reduced schedule, the "
        "row `gate` has our own way to explore.",
        means_table(_on_mnist(results, exploration), _FIGURES, 4),
        "### The last n layers, picked by hand (figures 4 and 7)",
        means_table(
            _on_mnist(results, [*_BY_LAST_N.values(), "score"]), (*_FIGURES, "batch_ms"), 4
        ),
        "### Learning rates (table 11)",
        "The weights' rate is also that of the retraining.",
        means_table(_on_mnist(results, _BY_RATES.values()), ("accuracy",), 4, _TABLE_11),
        "### Controllers against random search",
        "The method is `nas`. Random search gets as many passes as `score`, over an eighth as many "
        "paths; `gate` makes a quarter as many, but with gradients. The departures of `nas` on "
        "tables were chosen with these tables in view.",
        nll_table(results, ("case", [*_CONTROLLERS]), ("data", _SETS)),
    )


def _leads(figure: str, published: float, *others: str) -> Callable[[Results], Verdict]:
    return leads(figure, "case", "score", others, 1, published, data="mnist")


_CLAIMS = (
    Claim(
        "Wang, table 2",
        "Delta certainty is higher with outliers at beta 1 than at beta 0 or without the VAE",
        _leads(_DELTA, _TABLE_2["score"][1], "beta-0", "no-vae"),
    ),
    Claim(
        "Wang, figure 4",
        "The search beats every hand-picked last n layers in accuracy and delta certainty",
        all_of(
            {
                figure: _leads(figure, published, *_BY_LAST_N.values())
                for figure, published in zip(_FIGURES, _TABLE_2["score"], strict=False)
            }
        ),
    ),
)

SUITE = Suite("Ablations", _runs, _report, claims=_CLAIMS)
