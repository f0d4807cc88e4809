"""The end of the search: a few networks are judged by equation 4, on all the validation rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from dubito.architecture import Architecture
from dubito.arrays import Floats
from dubito.fit.problem import Candidate, Problem
from dubito.fit.run import Run
from dubito.fit.trials import MADE_SMALLER, SEARCH_TIME, finalist, served, successive_halving
from dubito.methods.nas.bilevel import Search
from dubito.nn.inputs import Batch, joined
from dubito.nn.network import Network, Sampling
from dubito.nn.objectives import TEMPERATURES, draw_variance, row_nlls
from dubito.predictive.conformal import Design
from dubito.runtime.record import Finalist

_RIVALS = 7


class Scores(NamedTuple):
    """The terms of equation 4 for one network, before their means are taken."""

    nll: Floats  # [row]
    ordinary_variance: Floats  # [row]
    outlier_variance: Floats  # [outlier]
    design: Design  # of the rows

    def means(self) -> tuple[float, float, float]:
        nll, ordinary = np.average(self[:2], axis=1, weights=self.design.weights).tolist()
        return nll, ordinary, float(self.outlier_variance.mean())


def race(
    problem: Problem, run: Run, search: Search, found: Candidate
) -> tuple[Candidate, tuple[Finalist, ...]]:
    """The finalist with the least objective, and every one's row.

    Each trains alone, since shared weights favour whatever learns fastest. If the problem's rows
    are divided into folds, it trains once for each. Otherwise the winner keeps its weights.
    """
    path, template, allows = found.architecture, problem.template, search.space.allows
    paths = [path, replace(path, bayesian_layers=problem.tails[0])]
    for tail in problem.tails:
        shape = replace(template, bayesian_layers=tail)
        # Draws of dense layers are cheap, but those of convolutions cost as an ensemble does.
        if tail <= 1 + len(template.head) or not allows or allows(shape) or shape == template:
            paths.append(shape)
    entered = (replace(run.budget.largest_allowed(each), members=problem.members) for each in paths)
    candidates = [replace(found, architecture=each) for each in dict.fromkeys(entered)]
    rungs, part = (problem.recipe.finalist_share,), run.part("finalists", SEARCH_TIME)
    trials = successive_halving(problem, part, "finalist", candidates, rungs)

    networks = (served(problem, trial).network for trial in trials)
    scores = [score(problem, run, each, each.architecture, search.outliers) for each in networks]
    shapes = [replace(trial.candidate.architecture, members=1) for trial in trials]
    rows = _rows(problem, run, shapes, scores)
    order = sorted(range(len(rows)), key=lambda i: rows[i].objective or 0.0)
    weights = trials[order[0]].candidate.weights if problem.members == 1 else None
    winner = replace(found, architecture=shapes[order[0]], weights=weights)
    if winner.architecture not in (replace(each, members=1) for each in paths):
        run.note(MADE_SMALLER)
    return winner, tuple(rows[i] for i in order)


def among_rivals(
    problem: Problem, run: Run, search: Search, found: Architecture
) -> tuple[Finalist, ...]:
    """Under the shared weights: the row of `found`, then those of paths drawn at random."""
    paths = list(dict.fromkeys([found, *search.rivals(_RIVALS)]))
    scores = [score(problem, run, search.network, path, search.outliers) for path in paths]
    return _rows(problem, run, paths, scores)


@torch.no_grad()
def score(
    problem: Problem, run: Run, network: Network, path: Architecture, outliers: Batch
) -> Scores:
    """Each batch of rows comes with as many outliers, so that a batch norm sees both."""
    rows, parts = problem.validation, []
    sampling = Sampling(run.generator("scores"), problem.recipe.draws)
    size = min(problem.recipe.batch_size, len(outliers[0]))
    for i, chunk in enumerate(rows.chunks(size)):
        some_outliers = outliers.take(torch.arange(i * size, (i + 1) * size) % len(outliers[0]))
        outputs = network(joined(chunk.inputs, some_outliers), sampling, path)
        ordinary, foreign = outputs.tensor_split([len(chunk)], dim=-2)
        # Only the member whose fold a row is in has not trained on it.
        weights, member = chunk.weights.max(0, keepdim=True)
        ordinary = ordinary.take_along_dim(member[:, None, None, :, None], dim=0)
        nlls = row_nlls(network, ordinary, replace(chunk, weights=weights), TEMPERATURES)
        parts.append((nlls, draw_variance(network, ordinary), draw_variance(network, foreign)))
    losses, of_rows, of_outliers = (
        torch.cat(each, dim=-1).cpu().double().numpy() for each in zip(*parts, strict=True)
    )
    groups = problem.validation_groups
    design = Design(rows.weights.amax(0).cpu().double().numpy(), groups, groups)
    return Scores(losses[(losses @ design.weights).argmin()], of_rows, of_outliers, design)


def balance(scores: Sequence[Scores], alpha: bool = True, gamma: bool = True) -> float:
    """The alpha, gamma or both at which no variance can make up for a clearly worse NLL.

    Their terms then span two standard errors of the difference from the best NLL.
    """
    best, *others = sorted(scores, key=Scores.means)
    means = map(Scores.means, scores)
    gains = [gamma * outlier - alpha * ordinary for _, ordinary, outlier in means]
    if (span := max(gains) - min(gains)) < 1e-12:
        return 0.0
    return 2 * min(best.design.standard_error(other.nll - best.nll) for other in others) / span


def _rows(
    problem: Problem, run: Run, shapes: Sequence[Architecture], scores: Sequence[Scores]
) -> tuple[Finalist, ...]:
    recipe, cheapest = problem.recipe, min(map(problem.cost, shapes))
    default = balance(scores, recipe.alpha is None, recipe.gamma is None)
    alpha, gamma = (default if w is None else w for w in (recipe.alpha, recipe.gamma))

    def row(shape: Architecture, each: Scores) -> Finalist:
        nll, ordinary, outlier = each.means()
        terms: dict[str, Any] = {
            "ordinary_term": alpha * ordinary,
            "outlier_term": -gamma * outlier,
            "cost_term": recipe.cost_weight * math.log(problem.cost(shape) / cheapest),
        }
        error = math.hypot(
            each.design.standard_error(each.nll + alpha * each.ordinary_variance),
            gamma * Design.simple(len(each.outlier_variance)).standard_error(each.outlier_variance),
        )
        plain = replace(finalist(problem, run, shape, nll), alpha=alpha, gamma=gamma)
        return replace(plain, objective=nll + sum(terms.values()), standard_error=error, **terms)

    return tuple(map(row, shapes, scores))
