"""The ablations of Wang et al., the controllers against random search, and the parts of `auto`."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any

from matplotlib.figure import Figure

from dubito_bench import image_scores
from dubito_bench.datasets import UCI
from dubito_bench.report import (
    cell,
    draw_points,
    means_table,
    panels,
    paragraphs,
    table,
    with_figures,
    with_published,
)
from dubito_bench.results import Results
from dubito_bench.suite import (
    Claim,
    Run,
    Schedule,
    Suite,
    Verdict,
    all_of,
    among_highest,
    among_lowest,
)
from dubito_bench.table_scores import classification_scores, regression_scores

Cases = Mapping[str, Mapping[str, Any]]  # settings of `Config`, or `augment`, by case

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

_ONE_PATH = {"widths": (1.0,), "bayesian_layers": 1}
_AUTO_ON_IMAGES: Cases = {
    "whole": {},
    "no-depth": {"max_depth": 0},
    "no-bayesian-tail": {"bayesian_layers": 0},
    "papers-search": {"controller": "score"},
    "no-cost": {"cost_weight": 0.0},
    "no-search": _ONE_PATH | {"activations": ("relu",)},
    "no-outlier-training": {"outlier_weight": 0.0},
    "no-augmentation": {"augment": "none"},
}


def _noisy(noise: float) -> dict[str, Any]:
    """With `gate`, since `score` learns by comparing paths, and without noise they are all one."""
    return {"controller": "gate", "exploration_noise": noise}


_IMAGE_STUDIES: Mapping[str, tuple[str, Cases]] = {
    "controllers": ("nas", _CONTROLLERS),
    "auto": ("auto", _AUTO_ON_IMAGES),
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
_TABLE_STUDIES = {"controllers": ("nas", _CONTROLLERS)}
_TIMED = ("score", *_AUTO_ON_IMAGES, *_BY_LAST_N.values())

_IMAGE_SEEDS, _TABLE_SEEDS = {"reduced": 1, "paper": 3}, {"reduced": 3, "paper": 5}
_SHIFTED_IMAGES = {"reduced": 1_000, "paper": 10_000}
_IMAGE_MINUTES: dict[Schedule, dict[str, float]] = {
    "reduced": {"nas": 1.2, "auto": 2.5, "bayes": 0.8},
    "paper": {"nas": 5_000, "auto": 300, "bayes": 250},
}
_HALF_WIDTHS = {"nas": (0.25, 0.5, 0.75), "bayes": (0.5,)}  # at the reduced schedule
_MNIST = ("mnist", "fashion-mnist")


_DELTA = "foreign_delta_certainty"
_FIGURES = ("accuracy", "nll", _DELTA, "foreign_auroc")
_AUTO_FIGURES = (*_FIGURES, "foreign_unfamiliar", "noise_auroc", "blur_accuracy", "batch_ms")
_SETS = ("mnist", *_TABLES)

_TABLE_2 = {"no-vae": (0.9923, 0.0421), "beta-0": (0.9908, 0.0036), "score": (0.9910, 0.2026)}
# Accuracy, by the controller's rate and then the weights'.
_TABLE_11 = {
    1e-2: (0.3566, 0.9689, 0.9901),
    1e-3: (0.7728, 0.9883, 0.9910),
    1e-4: (0.8566, 0.9733, 0.9823),
}

_ABOUT = """
On MNIST, with Fashion-MNIST as the foreign set, unless a table is named. The reduced schedule gives
images one seed at the quick effort, and `nas` and `bayes` about half the width. So small
differences there are noise, a controller takes only about 20 steps, and a low rate mostly shows too
short a training. `score` is `nas` with its default controller and beta of 1; like the other cases
of `nas` here, it has no cost term.
"""
_ABOUT_PARTS = """
`no-search` leaves the search one path, the template. `no-depth` has no
blocks, so it loses their capacity as well as their exits. `no-augmentation` also keeps the VAE's
blurred outliers out of the training. The `search` suite has the parts of `auto` on tables.
"""


def _runs(schedule: Schedule) -> Iterator[Run]:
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
    for (study, (method, cases)), name in product(_TABLE_STUDIES.items(), _TABLES):
        measure = regression_scores if name in UCI else classification_scores
        for (case, changes), seed in product(cases.items(), range(_TABLE_SEEDS[schedule])):
            labels = {"study": study, "data": name, "case": case}
            on_table = {"table": name, "fit": _fit(method, changes, schedule, images=False)}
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
        if images and method in _HALF_WIDTHS:
            config["widths"] = _HALF_WIDTHS[method]
    if "augment" in config or (images and schedule == "paper" and method != "auto"):
        fit["augment"] = config.pop("augment", "none")
    return fit


def _on_mnist(results: Results, names: Iterable[str]) -> dict[str, Results]:
    return results.where(data="mnist").by("case", names)


def _report(results: Results) -> str:
    exploration = dict.fromkeys(["gate", *_BY_NOISE.values(), *_BY_WARM_UP.values()])
    return paragraphs(
        _ABOUT,
        "### The VAE and beta (table 2, figure 3)",
        "`no-vae` gives outliers no weight in the search.",
        _outlier_table(results),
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
        "Accuracy. The weights' rate is also that of the retraining.",
        _rate_table(results),
        "### Controllers against random search",
        "Test NLL of `nas`. Random search gets as many passes as `score`, over an eighth as many "
        "paths; `gate` makes a quarter as many, but with gradients. The departures of `nas` on "
        "tables were chosen with these tables in view.",
        _by_set(results.where(study="controllers"), _CONTROLLERS, _SETS, "nll"),
        "### auto without each of its parts",
        _ABOUT_PARTS,
        means_table(_on_mnist(results, _AUTO_ON_IMAGES), _AUTO_FIGURES, 4),
    )


def _outlier_table(results: Results) -> str:
    rows = []
    for case, group in _on_mnist(results, ["no-vae", *_BY_BETA.values()]).items():
        theirs = dict(zip(("accuracy", _DELTA), _TABLE_2.get(case, ()), strict=False))
        rows.append(
            [case, *(with_published(cell(group, f, 4), theirs.get(f), 4) for f in _FIGURES)]
        )
    return table(["", *(figure.replace("_", " ") for figure in _FIGURES)], rows)


def _rate_table(results: Results) -> str:
    def accuracy(weights: float, controller: float) -> str:
        ours = cell(results.where(case=_BY_RATES[weights, controller]), "accuracy", 4)
        return with_published(ours, _TABLE_11[controller][_RATES.index(weights)], 4)

    rows = ([f"controller {c:g}", *(accuracy(w, c) for w in _RATES)] for c in _RATES)
    return table(["", *(f"weights {rate:g}" for rate in _RATES)], rows)


def _by_set(results: Results, names: Iterable[str], sets: tuple[str, ...], figure: str) -> str:
    rows = (
        [case, *(cell(group.where(data=data), figure, 4) for data in sets)]
        for case, group in results.by("case", names).items()
    )
    return table(["", *sets], rows)


def _sweep(results: Results, names: Mapping[Any, str], setting: str) -> Figure:
    """Accuracy and delta certainty against one setting, whose values are evenly spaced."""
    plot, pair = panels(1, 2, (3.6, 2.4))
    groups = {f"{value:g}": results.where(data="mnist", case=case) for value, case in names.items()}
    for axes, name in zip(pair, ("accuracy", _DELTA), strict=True):
        found = with_figures(groups, name)
        axes.plot(list(found), [group.mean(name) for group in found.values()], marker="o")
        axes.set(xlabel=setting, ylabel=name.replace("_", " "))
    return plot


def _against_latency(results: Results) -> Figure:
    plot, pair = panels(1, 2)
    groups = _on_mnist(results, _BY_LAST_N.values())
    for axes, name in zip(pair, ("accuracy", _DELTA), strict=True):
        draw_points(
            axes, groups | {"nas": results.where(data="mnist", case="score")}, "batch_ms", name
        )
    return plot


def _is_highest(results: Results, figure: str, contender: str, among: Iterable[str]) -> Verdict:
    groups = _on_mnist(results, [contender, *among])
    return among_highest({case: group.mean(figure) for case, group in groups.items()}, contender)


def _beats_hand_picking(results: Results) -> Verdict:
    manual = _BY_LAST_N.values()
    figures = {"accuracy": "accuracy", "delta certainty": _DELTA}
    return all_of({name: _is_highest(results, f, "score", manual) for name, f in figures.items()})


def _beats_random_search(results: Results, controller: str) -> Verdict:
    def on(data: str) -> Verdict:
        nll = {case: results.mean("nll", data=data, case=case) for case in (controller, "random")}
        return among_lowest(nll, controller)

    verdicts = {data: on(data) for data in _SETS}
    wins = sum(verdict.held for verdict in verdicts.values())
    return Verdict(wins > len(verdicts) / 2, all_of(verdicts).evidence)


_CLAIMS = (
    Claim(
        "Wang, table 2",
        "Delta certainty is higher with outliers at beta 1 than at beta 0 or without the VAE",
        partial(_is_highest, figure=_DELTA, contender="score", among=("beta-0", "no-vae")),
    ),
    Claim(
        "Wang, figure 3",
        "A larger beta gives a higher delta certainty: 4 against 0.5",
        partial(_is_highest, figure=_DELTA, contender="beta-4", among=("beta-0.5",)),
    ),
    Claim(
        "Wang, appendix C",
        "Noise on the controller is needed: at 0.1 it finds a more accurate network than at 0",
        partial(_is_highest, figure="accuracy", contender="noise-0.1", among=("noise-0",)),
    ),
    Claim(
        "Wang, figure 4",
        "The search beats every hand-picked last n layers in accuracy and delta certainty",
        _beats_hand_picking,
    ),
    Claim(
        "Wang, table 11",
        "The most accurate rates are 0.0001 for the weights and 0.001 for the controller",
        partial(
            _is_highest,
            figure="accuracy",
            contender=_BY_RATES[1e-4, 1e-3],
            among=tuple(_BY_RATES.values()),
        ),
    ),
    *(
        Claim(
            "Our own test",
            f"The `{controller}` controller beats random search in NLL on most of four sets",
            partial(_beats_random_search, controller=controller),
        )
        for controller in ("score", "gate")
    ),
)

SUITE = Suite(
    title="Ablations",
    runs=_runs,
    report=_report,
    plots={
        "beta": partial(_sweep, names=_BY_BETA, setting="beta"),
        "noise": partial(_sweep, names=_BY_NOISE, setting="noise"),
        "warm-up": partial(_sweep, names=_BY_WARM_UP, setting="warm-up"),
        "last-n": _against_latency,
    },
    claims=_CLAIMS,
)
