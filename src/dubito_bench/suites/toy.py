"""The talk's pictures: one-dimensional fits, the functions of each depth, and depth search."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dubito_bench import toy_problems as toy
from dubito_bench.depths import PRUNING_CLAIM, draw_depths, pruning_is_free
from dubito_bench.report import cell, colour, means_table, panels, paragraphs, table, with_figures
from dubito_bench.results import Results
from dubito_bench.suite import (
    CORE_METHODS,
    SEEDS,
    Claim,
    Run,
    Schedule,
    Suite,
    Verdict,
    above_zero,
    all_of,
    leads,
    listed,
    together,
)

_MODELS = (*CORE_METHODS, "dun-mlp", "gp")
_WITH_FUNCTIONS = ("dun", "dun-mlp", "ensemble")
_MINUTES = {"auto": 1.1, "nas": 0.7, "bayes": 0.65, "plain": 0.3, "gp": 0.02}
_WITH_GAPS = ("clusters", "matern")
_OBJECTIVES = ("elbo", "marginal")
_STEPS = {"reduced": 2_000, "paper": 6_000}
_SEARCHED_BLOCKS = {"reduced": (10, 20), "paper": (10, 20, 35, 50)}
_FIXED_BLOCKS = {"reduced": (1, 2, 3, 5, 10), "paper": (*range(1, 16), 20, 35, 50)}

_ABOUT_CURVES = """
300 training points. Each cell is the test NLL, then the epistemic standard deviation at the test
points, and between the clusters. As in the talk, the baselines and `dun` have layers of 100 and one
level of noise. `dun-mlp` has no skips, and `gp` is a Gaussian process with an RBF kernel. `bayes`
is MFVI, with its KL term tempered by 0.1 at the reduced schedule. These are the networks' own
answers, without the fallback far from the training rows.
"""
_ABOUT_OBJECTIVES = """
Five blocks on the wiggle, where the talk used Concrete. `final evidence` is the log marginal
likelihood per training row, and `effective depths` is the exponential of the posterior's entropy,
from 1 to 6.
"""


def _fit(model: str, schedule: Schedule) -> dict[str, Any]:
    method = model.removesuffix("-mlp")
    config: dict[str, Any] = {} if method == "auto" else {"noise": "constant"}
    if method not in ("auto", "nas", "dun"):
        config["widths"] = (100 / 32,)
    if model == "dun-mlp":
        config["skips"] = False
    if (model, schedule) == ("bayes", "paper"):
        config["kl_weight"] = 1.0
    effort = "thorough" if schedule == "paper" else "standard"
    return {"method": method, "effort": effort, "config": config}


def _runs(schedule: Schedule) -> Iterator[Run]:
    steps, factor = _STEPS[schedule], 3 if schedule == "paper" else 1
    for seed in range(SEEDS):
        for curve, model in product(toy.CURVES, _MODELS):
            labels = {"part": "curves", "curve": curve, "model": model}
            minutes = factor * _MINUTES.get(model, 0.5)
            if model == "gp":
                yield Run(toy.gp_on_curve, labels, seed, {"curve": curve}, (), minutes)
                continue
            fit, functions = _fit(model, schedule), model in _WITH_FUNCTIONS
            settings = {"curve": curve, "fit": fit, "functions": functions}
            yield Run(toy.network_on_curve, labels, seed, settings, (), minutes)
        for objective in _OBJECTIVES:
            labels = {"part": "objectives", "objective": objective}
            history = {"objective": objective, "steps": steps}
            yield Run(toy.objective_history, labels, seed, history, (), factor * 0.22)
        for model, measure, depths in (
            ("dun", toy.spiral_search, _SEARCHED_BLOCKS[schedule]),
            ("fixed", toy.spiral_baseline, _FIXED_BLOCKS[schedule]),
        ):
            for blocks in depths:
                labels = {"part": "spirals", "model": model, "blocks": f"{blocks}-blocks"}
                sizes = {"blocks": blocks, "steps": steps}
                yield Run(measure, labels, seed, sizes, (), factor * (0.03 + 0.016 * blocks))


def _spirals(results: Results, model: str) -> dict[int, Results]:
    depths = (_SEARCHED_BLOCKS if model == "dun" else _FIXED_BLOCKS)[results.schedule]
    return {n: results.where(part="spirals", model=model, blocks=f"{n}-blocks") for n in depths}


def _report(results: Results) -> str:
    def scores(model: str, curve: str) -> str:
        group = results.where(curve=curve, model=model)
        figures = ["nll", "epistemic_near", *(["epistemic_between"] * (curve in _WITH_GAPS))]
        return " / ".join(cell(group, figure, 2) for figure in (figures if group else ["nll"]))

    rows = ([model, *(scores(model, curve) for curve in toy.CURVES)] for model in _MODELS)
    searched = {f"dun of {n}": group for n, group in _spirals(results, "dun").items()}
    fixed = _spirals(results, "fixed")
    by_depth = ([f, *(cell(group, f) for group in fixed.values())] for f in ("accuracy", "nll"))
    return paragraphs(
        "### One input",
        _ABOUT_CURVES,
        table(["", *toy.CURVES], rows),
        "### The ELBO against the marginal likelihood",
        _ABOUT_OBJECTIVES,
        means_table(results.by("objective", _OBJECTIVES), ("final_evidence", "effective_depths")),
        "### Depth search on spirals",
        "200 training points, blocks of 20 units, and a prior that decays with depth.",
        means_table(searched, ("chosen_depth", "pruned_accuracy", "whole_accuracy", "pruned_nll")),
        "Networks of one depth, trained in the same way:",
        table(["blocks", *map(str, fixed)], by_depth),
    )


def _draw_data(axes: Axes, curve: str) -> toy.Curve:
    points = toy.make_curve(curve, 0)
    margin = np.ptp(points.y) * 0.7
    axes.scatter(points.x, points.y, s=2, color="black", linewidths=0, zorder=3)
    axes.set(ylim=(points.y.min() - margin, points.y.max() + margin), xticks=[], yticks=[])
    return points


def _fits(results: Results) -> Figure:
    models = with_figures(results.by("model", (*CORE_METHODS, "gp")), "mean")
    plot, grid = panels(len(models), len(toy.CURVES), (3.2, 1.45))
    for axes, (model, curve) in zip(grid, product(models, toy.CURVES), strict=True):
        points, group = _draw_data(axes, curve), models[model].where(curve=curve)
        if group.has("mean"):
            mean, hue = group.curve("mean"), colour(model)
            axes.plot(points.grid, mean, color=hue, linewidth=1)
            for width in (2 * group.curve("std"), 2 * group.curve("epistemic_std")):
                axes.fill_between(points.grid, mean - width, mean + width, fc=hue, alpha=0.25)
        axes.set_title(f"{model}, {curve}", fontsize=9)
    plot.supxlabel("Two standard deviations: the epistemic part within the whole", fontsize=9)
    return plot


def _functions(results: Results) -> Figure:
    models = with_figures(results.where(curve="clusters").by("model", _WITH_FUNCTIONS), "functions")
    plot, row = panels(1, len(models))
    for axes, (model, group) in zip(row, models.items(), strict=True):
        points, weights = _draw_data(axes, "clusters"), group.curve("weights")
        for function, weight in zip(group.curve("functions"), weights / weights.max(), strict=True):
            axes.plot(points.grid, function, linewidth=1, alpha=max(0.2, weight))
        axes.set_title(f"{model}: each {'member' if model == 'ensemble' else 'depth'}")
    return plot


def _objectives(results: Results) -> Figure:
    plot, (evidence, *pair) = panels(1, 3)
    for axes, (name, group) in zip(pair, results.by("objective", _OBJECTIVES).items(), strict=True):
        steps, posteriors = group.curve("steps"), np.array(group.values("posteriors")[0])
        evidence.plot(steps, group.curve("evidence"), label=name)
        axes.stackplot(steps, posteriors.T, labels=[str(d) for d in range(posteriors.shape[1])])
        axes.set(title=f"trained on the {name}", xlabel="step", ylabel="posterior, first seed")
    evidence.set(xlabel="step", ylabel="log marginal likelihood per row")
    evidence.legend()
    pair[1].legend(title="depth", loc="center left", bbox_to_anchor=(1, 0.5))
    return plot


def _depths(results: Results) -> Figure:
    plot, (arms, posterior, accuracy) = panels(1, 3)
    points, arm = toy.spirals(np.random.default_rng(0), 200)
    arms.scatter(points[:, 0], points[:, 1], c=arm, s=8, cmap="coolwarm")
    arms.set(xticks=[], yticks=[], aspect="equal")
    fixed = {n: group.mean("accuracy") for n, group in _spirals(results, "fixed").items() if group}
    accuracy.scatter(list(fixed), list(fixed.values()), color="C1", label="one depth")
    draw_depths(posterior, accuracy, _deepest(results))
    return plot


def _deepest(results: Results) -> Results:
    return list(_spirals(results, "dun").values())[-1]


def _dun_leads(figure: str, *others: str) -> Callable[[Results], Verdict]:
    return all_of({c: leads(figure, "model", "dun", others, curve=c) for c in _WITH_GAPS})


def _only_the_marginal_collapses(results: Results) -> Verdict:
    depths = {name: results.by_seed("effective_depths", objective=name) for name in _OBJECTIVES}
    return together(map(above_zero, (1.1 - depths["marginal"], depths["elbo"] - 2)), listed(depths))


def _search_matches_the_best_depth(results: Results) -> Verdict:
    fixed = {n: group.by_seed("accuracy") for n, group in _spirals(results, "fixed").items()}
    best, pruned = max(fixed, key=lambda n: fixed[n].mean()), _deepest(results)
    pair = {"pruned": pruned.by_seed("pruned_accuracy"), f"{best} blocks": fixed[best]}
    return above_zero(pair["pruned"] - fixed[best] + 0.01, listed(pair))


_CLAIMS = (
    Claim(
        "Antorán, toy examples",
        "Between clusters a DUN's epistemic deviation is above that of dropout and MFVI",
        _dun_leads("epistemic_between", "dropout", "bayes"),
    ),
    Claim(
        "Antorán, toy examples",
        "Away from the data its depths differ more than an ensemble's members",
        _dun_leads("epistemic_away", "ensemble"),
    ),
    Claim(
        "Antorán, why VI",
        "On the marginal likelihood the posterior collapses, to under 1.1 effective depths; on "
        "the ELBO it keeps over 2",
        _only_the_marginal_collapses,
    ),
    Claim(
        "Antorán, why VI",
        "Training on the ELBO ends at the higher marginal likelihood",
        leads("final_evidence", "objective", "elbo", _OBJECTIVES),
    ),
    Claim(
        "Antorán, depth search",
        f"On spirals {PRUNING_CLAIM}",
        lambda results: pruning_is_free(_deepest(results)),
    ),
    Claim(
        "Antorán, depth search",
        "The pruned network is within 0.01 of the most accurate network of one depth",
        _search_matches_the_best_depth,
    ),
)

_PLOTS = {"fits": _fits, "functions": _functions, "objectives": _objectives, "spirals": _depths}

SUITE = Suite("Toy problems", _runs, _report, plots=_PLOTS, claims=_CLAIMS)
