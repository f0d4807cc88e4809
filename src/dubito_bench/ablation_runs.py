"""The runs of the `ablations` suite: each case is a change to `nas`, `bayes` or `auto`."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from dubito_bench import image_scores
from dubito_bench.harness.suite import Run, Schedule
from dubito_bench.public.tables import UCI
from dubito_bench.table_scores import classification_scores, regression_scores

Cases = Mapping[str, Mapping[str, Any]]  # settings of `Config`, or `augment`, by case

TABLES = ("concrete", "energy", "loan")
BETAS = (0.0, 0.5, 1.0, 2.0, 4.0)
NOISES = (0.0, 0.01, 0.1, 1.0)
WARM_UPS = (0.0, 0.2, 0.5)
RATES = (1e-2, 1e-3, 1e-4)
LAST_N = (1, 2, 3, 4, 5)

# `score` is `nas` unchanged, which has beta 1; `noise-0.1` has the warm-up of 0.2.
CONTROLLERS: Cases = {"score": {}} | {kind: {"controller": kind} for kind in ("gate", "random")}
BY_BETA = {beta: "score" if beta == 1 else f"beta-{beta:g}" for beta in BETAS}
BY_NOISE = {noise: f"noise-{noise:g}" for noise in NOISES}
BY_WARM_UP = {share: "noise-0.1" if share == 0.2 else f"warm-up-{share:g}" for share in WARM_UPS}
BY_RATES = {rates: "weights-{:g}-controller-{:g}".format(*rates) for rates in product(RATES, RATES)}
BY_LAST_N = {n: f"last-{n}" for n in LAST_N}

_ONE_PATH = {"widths": (1.0,), "bayesian_layers": 1}
_AUTO_ANYWHERE: Cases = {
    "whole": {},
    "no-depth": {"max_depth": 0},
    "no-bayesian-tail": {"bayesian_layers": 0},
    "no-outliers-in-search": {"gamma": 0.0},
    "no-cost": {"cost_weight": 0.0},
}
AUTO_ON_IMAGES: Cases = {
    **_AUTO_ANYWHERE,
    "no-search": _ONE_PATH | {"activations": ("relu",)},
    "no-outlier-training": {"outlier_weight": 0.0},
    "no-augmentation": {"augment": "none"},
}
AUTO_ON_TABLES: Cases = {
    **_AUTO_ANYWHERE,
    "no-search": _ONE_PATH | {"activations": ("silu",)},
    "no-folds": {"members": 1},
}


def _noisy(noise: float) -> dict[str, Any]:
    """With `gate`, since `score` learns by comparing paths, and without noise they are all one."""
    return {"controller": "gate", "exploration_noise": noise}


_IMAGE_STUDIES: Mapping[str, tuple[str, Cases]] = {
    "controllers": ("nas", CONTROLLERS),
    "auto": ("auto", AUTO_ON_IMAGES),
    "outliers": (
        "nas",
        {"no-vae": {"gamma": 0.0}}
        | {case: {"beta": beta} for beta, case in BY_BETA.items() if case != "score"},
    ),
    "exploration": (
        "nas",
        {case: _noisy(0.1) | {"warm_up": share} for share, case in BY_WARM_UP.items()}
        | {case: _noisy(noise) for noise, case in BY_NOISE.items()},
    ),
    "last-n": ("bayes", {case: {"bayesian_layers": n} for n, case in BY_LAST_N.items()}),
    "rates": (
        "nas",
        {case: {"learning_rate": w, "controller_rate": c} for (w, c), case in BY_RATES.items()},
    ),
}
_TABLE_STUDIES = {"controllers": ("nas", CONTROLLERS), "auto": ("auto", AUTO_ON_TABLES)}
_TIMED = ("score", *AUTO_ON_IMAGES, *BY_LAST_N.values())

_IMAGE_SEEDS, _TABLE_SEEDS = {"reduced": 1, "paper": 3}, {"reduced": 3, "paper": 5}
_SHIFTED_IMAGES = {"reduced": 1_000, "paper": 10_000}
_IMAGE_MINUTES: dict[Schedule, dict[str, float]] = {
    "reduced": {"nas": 1.2, "auto": 2.5, "bayes": 0.8},
    "paper": {"nas": 5_000, "auto": 300, "bayes": 250},
}
_HALF_WIDTHS = {"nas": (0.25, 0.5, 0.75), "bayes": (0.5,)}  # at the reduced schedule
_MNIST = ("mnist", "fashion-mnist")


def runs(schedule: Schedule) -> Iterator[Run]:
    for study, (method, cases) in _IMAGE_STUDIES.items():
        for case, changes in cases.items():
            labels = {"study": study, "data": "mnist", "case": case}
            fit = {"fit": {"dataset": "mnist", **_fit(method, changes, schedule, images=True)}}
            settings = fit | {"shifted": _SHIFTED_IMAGES[schedule]}
            minutes = _IMAGE_MINUTES[schedule][method]
            for seed in range(_IMAGE_SEEDS[schedule]):
                yield Run(image_scores.brief_scores, labels, seed, settings, _MNIST, minutes)
            if case in _TIMED:
                labels, timed = labels | {"part": "latency"}, fit | {"batch": 128}
                yield Run(image_scores.latency, labels, 0, timed, _MNIST, 0.1, alone=True)
    for (study, (method, cases)), table in product(_TABLE_STUDIES.items(), TABLES):
        measure = regression_scores if table in UCI else classification_scores
        for (case, changes), seed in product(cases.items(), range(_TABLE_SEEDS[schedule])):
            labels = {"study": study, "data": table, "case": case}
            on_table = {"table": table, "fit": _fit(method, changes, schedule, images=False)}
            yield Run(
                measure, labels, seed, on_table, (table,), 0.2 if schedule == "reduced" else 1
            )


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
        if images and method in _HALF_WIDTHS:
            config["widths"] = _HALF_WIDTHS[method]
    if "augment" in config or (images and schedule == "paper" and method != "auto"):
        fit["augment"] = config.pop("augment", "none")
    return fit
