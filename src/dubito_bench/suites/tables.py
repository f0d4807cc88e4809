"""Tables 5 and 6 of Wang et al.."""

from collections.abc import Iterator
from itertools import product

from dubito_bench.peers import peer_scores
from dubito_bench.report import NOT_RUN, means_table, nll_table, paragraphs
from dubito_bench.results import Results
from dubito_bench.suite import (
    METHODS,
    SEEDS,
    WANG_METHODS,
    Claim,
    Run,
    Schedule,
    Suite,
    Verdict,
    above_zero,
    leads,
)
from dubito_bench.table_scores import scores_against_noise

_AGAINST_NOISE = {
    "heart": "Heart disease, with each row's repeats on one side of the split",
    "heart-leaky": "Heart disease, split at random: a demonstration of the leak",
    "loan": "Loan approval",
}
_METHOD_MINUTES = {"auto": 0.6, "nas": 1.0, "ensemble": 0.2, "bayes": 0.2}

_FIGURES = ("f1", "auroc", "certainty", "nll", "delta_certainty", "noise_auroc", "leaked")
# The first five of those. Four delta certainties are recomputed from the paper's own certainties.
_PUBLISHED = {
    "heart-leaky": {
        "plain": (0.9785, 0.9792, 0.9893, 0.0821, 0.0819),
        "bayes": (0.9375, 0.9375, 0.9514, 0.1316, 0.2532),
        "dropout": (0.9882, 0.9877, 0.9919, 0.0377, 0.1351),
        "ensemble": (0.9892, 0.9896, 0.9913, 0.0649, 0.0727),
        "nas": (0.9936, 0.9918, 0.9977, 0.0000, 0.1746),
    },
    "loan": {
        "plain": (0.8087, 0.6365, 0.9222, 1.3513, 0.0331),
        "bayes": (0.8146, 0.5294, 0.8031, 0.6116, 0.0831),
        "dropout": (0.7679, 0.5540, 0.9079, 1.4507, 0.0129),
        "ensemble": (0.8454, 0.6381, 0.8024, 0.5694, 0.0599),
        "nas": (0.8298, 0.6393, 0.8715, 0.6914, 0.1836),
    },
}

_ABOUT_NOISE = """
Each seed has its own fold of five. Delta certainty and `noise auroc`, which is of `novelty_score`,
are against white noise: numbers are Gaussian with their column's mean and spread, and categories
are drawn evenly. `leaked` is the share of test rows that are also training rows. The heart table
has 1,025 rows, of which 302 are distinct, so the paper's figures stand beside the leaky split. Its
AUROC on loan looks computed from labels and not from probabilities. Four of its delta certainties
disagree with their own rows, and are recomputed here.

The leak helps our fits little: they keep repeats together when they hold rows out, and so stop
before they memorise. CatBoost, with its defaults, shows what the leak gives to a model that does
not stop.
"""


def _runs(schedule: Schedule) -> Iterator[Run]:
    effort = "paper" if schedule == "paper" else "standard"
    for name in _AGAINST_NOISE:
        for method in METHODS:
            labels = {"part": "noise", "table": name, "method": method}
            settings = {"table": name, "fit": {"method": method, "effort": effort}}
            needs, minutes = (name.removesuffix("-leaky"),), _METHOD_MINUTES.get(method, 0.1)
            for seed in range(SEEDS):
                yield Run(scores_against_noise, labels, seed, settings, needs, minutes)
    for name, seed in product(("heart", "heart-leaky"), range(SEEDS)):
        labels = {"part": "noise", "table": name, "method": "catboost"}
        yield Run(peer_scores, labels, seed, {"table": name, "peer": "catboost"}, ("heart",), 0.05)


def _report(results: Results) -> str:
    parts = ["### Heart disease and loans", _ABOUT_NOISE]
    for name, title in _AGAINST_NOISE.items():
        methods = results.where(table=name).by("method", (*METHODS, "catboost"))
        found = {method: group for method, group in methods.items() if group}
        scores = means_table(found, _FIGURES, published=_PUBLISHED.get(name))
        parts += [f"{title}:", scores.replace(NOT_RUN, "") if found else "Not run."]
    return paragraphs(*parts)


def _heart_is_nearly_solved(results: Results) -> Verdict:
    f1 = results.by_seed("f1", method="nas", table="heart")
    return above_zero(f1 - 0.97, f"{f1.mean():.4f} [0.9936]")


def _nas_claim(text: str, name: str, figure: str, places: int = 1, cause: str = "") -> Claim:
    number, theirs = (6, _PUBLISHED[name]) if name == "loan" else (5, _PUBLISHED["heart-leaky"])
    published = theirs["nas"][_FIGURES.index(figure)]
    decide = leads(figure, "method", "nas", WANG_METHODS, places, published, table=name)
    return Claim(f"Wang, table {number}", text, decide, cause)


_CLAIMS = (
    Claim(
        "Wang, table 5",
        "The searched network's F1 on heart disease is about 0.99: at least 0.97 without the leak",
        _heart_is_nearly_solved,
        "it takes the leak, with which CatBoost's F1 rises from 0.85 to 1",
    ),
    _nas_claim("Its F1 on heart disease is the best of the five", "heart", "f1"),
    _nas_claim("Its delta certainty on heart disease is the best", "heart", "delta_certainty"),
    _nas_claim(
        "Its F1 on loans is the best or second best",
        "loan",
        "f1",
        2,
        "credit history alone gives 0.87, and it leaves that rule on 7 rows, mostly wrongly",
    ),
    _nas_claim(
        "Its delta certainty on loans is the best",
        "loan",
        "delta_certainty",
        cause="half the noise has a bad credit history, of which it is 0.75 sure and `plain` 0.64",
    ),
)


def _summary(results: Results) -> str:
    return nll_table(results, ("table", ("heart", "loan")), ("method", METHODS))


SUITE = Suite("Every method on two small tables", _runs, _report, _summary, claims=_CLAIMS)
