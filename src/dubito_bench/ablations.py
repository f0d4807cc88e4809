"""The ablations of Wang et al., the controllers against random search, and the parts of `auto`."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from matplotlib.figure import Figure

from dubito_bench import ablation_runs as cases
from dubito_bench.harness import plots
from dubito_bench.harness.markdown import beside, cell, means, paragraphs, table
from dubito_bench.harness.results import Results
from dubito_bench.harness.suite import Claim, Suite, Verdict
from dubito_bench.harness.verdicts import all_of, among_highest, among_lowest

_DELTA = "foreign_delta_certainty"
_FIGURES = ("accuracy", "nll", _DELTA, "foreign_auroc")
_AUTO_FIGURES = (*_FIGURES, "foreign_unfamiliar", "noise_auroc", "blur_accuracy", "batch_ms")
_SETS = ("mnist", *cases.TABLES)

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
`no-search` leaves the search one path, the template; on tables the trials stay. `no-depth` has no
blocks, so it loses their capacity as well as their exits. `no-augmentation` also keeps the VAE's
blurred outliers out of the training. On MNIST:
"""


def _on_mnist(results: Results, names: Iterable[str]) -> dict[str, Results]:
    return results.where(data="mnist").by("case", names)


def _report(results: Results) -> str:
    exploration = dict.fromkeys(["gate", *cases.BY_NOISE.values(), *cases.BY_WARM_UP.values()])
    on_tables = results.where(study="auto")
    return paragraphs(
        _ABOUT,
        "### The VAE and beta (table 2, figure 3)",
        "`no-vae` gives outliers no weight in the search.",
        _outlier_table(results),
        "### Noise and warm-up (figures 5 and 6)",
        "These have the `gate` controller, since `score` needs paths that differ. The warm-up is "
        "0.2 of the search where it is not named, and the noise 0.1. At the reduced schedule, the "
        "row `gate` has our own way to explore.",
        means(_on_mnist(results, exploration), _FIGURES, 4),
        "### The last n layers, picked by hand (figures 4 and 7)",
        means(_on_mnist(results, [*cases.BY_LAST_N.values(), "score"]), (*_FIGURES, "batch_ms"), 4),
        "### Learning rates (table 11)",
        "Accuracy. The weights' rate is also that of the retraining.",
        _rate_table(results),
        "### Controllers against random search",
        "Test NLL of `nas`. Random search gets as many passes as `score`, over an eighth as many "
        "paths; `gate` makes a quarter as many, but with gradients. The departures of `nas` on "
        "tables were chosen with these tables in view.",
        _by_set(results.where(study="controllers"), cases.CONTROLLERS, _SETS, "nll"),
        "### auto without each of its parts",
        _ABOUT_PARTS,
        means(_on_mnist(results, cases.AUTO_ON_IMAGES), _AUTO_FIGURES, 4),
        "On tables, test NLL and then the AUROC of `novelty_score` against white noise:",
        _by_set(on_tables, cases.AUTO_ON_TABLES, cases.TABLES, "nll"),
        _by_set(on_tables, cases.AUTO_ON_TABLES, cases.TABLES, "noise_auroc"),
    )


def _outlier_table(results: Results) -> str:
    rows = []
    for case, group in _on_mnist(results, ["no-vae", *cases.BY_BETA.values()]).items():
        theirs = dict(zip(("accuracy", _DELTA), _TABLE_2.get(case, ()), strict=False))
        rows.append([case, *(beside(cell(group, f, 4), theirs.get(f), 4) for f in _FIGURES)])
    return table(["", *(figure.replace("_", " ") for figure in _FIGURES)], rows)


def _rate_table(results: Results) -> str:
    def accuracy(weights: float, controller: float) -> str:
        ours = cell(results.where(case=cases.BY_RATES[weights, controller]), "accuracy", 4)
        return beside(ours, _TABLE_11[controller][cases.RATES.index(weights)], 4)

    rows = ([f"controller {c:g}", *(accuracy(w, c) for w in cases.RATES)] for c in cases.RATES)
    return table(["", *(f"weights {rate:g}" for rate in cases.RATES)], rows)


def _by_set(results: Results, names: Iterable[str], sets: tuple[str, ...], figure: str) -> str:
    rows = (
        [case, *(cell(group.where(data=data), figure, 4) for data in sets)]
        for case, group in results.by("case", names).items()
    )
    return table(["", *sets], rows)


def _sweep(results: Results, names: Mapping[Any, str], setting: str) -> Figure:
    """Accuracy and delta certainty against one setting, whose values are evenly spaced."""
    figure, pair = plots.panels(1, 2, (3.6, 2.4))
    groups = {f"{value:g}": results.where(data="mnist", case=case) for value, case in names.items()}
    for axes, name in zip(pair, ("accuracy", _DELTA), strict=True):
        found = plots.having(groups, name)
        axes.plot(list(found), [group.mean(name) for group in found.values()], marker="o")
        axes.set(xlabel=setting, ylabel=name.replace("_", " "))
    return figure


def _against_latency(results: Results) -> Figure:
    figure, pair = plots.panels(1, 2)
    groups = _on_mnist(results, cases.BY_LAST_N.values())
    for axes, name in zip(pair, ("accuracy", _DELTA), strict=True):
        plots.points(
            axes, groups | {"nas": results.where(data="mnist", case="score")}, "batch_ms", name
        )
    return figure


def _is_highest(results: Results, figure: str, contender: str, among: Iterable[str]) -> Verdict:
    groups = _on_mnist(results, [contender, *among])
    return among_highest({case: group.mean(figure) for case, group in groups.items()}, contender)


def _beats_hand_picking(results: Results) -> Verdict:
    by_hand = cases.BY_LAST_N.values()
    figures = {"accuracy": "accuracy", "delta certainty": _DELTA}
    return all_of({name: _is_highest(results, f, "score", by_hand) for name, f in figures.items()})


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
            contender=cases.BY_RATES[1e-4, 1e-3],
            among=tuple(cases.BY_RATES.values()),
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
    runs=cases.runs,
    report=_report,
    plots={
        "beta": partial(_sweep, names=cases.BY_BETA, setting="beta"),
        "noise": partial(_sweep, names=cases.BY_NOISE, setting="noise"),
        "warm-up": partial(_sweep, names=cases.BY_WARM_UP, setting="warm-up"),
        "last-n": _against_latency,
    },
    claims=_CLAIMS,
)
