"""The end of the search: a few networks are judged by equation 4, on all the validation rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dubito.architecture import Architecture
from dubito.fit.problem import Candidate, Problem
from dubito.fit.run import Run
from dubito.fit.trials import SEARCH_TIME, finalist, served, successive_halving, within_budget
from dubito.methods.nas.bilevel import Search
from dubito.nn.inputs import Batch, joined
from dubito.nn.network import Network, Sampling
from dubito.nn.objectives import TEMPERATURES, draw_variance, row_nlls
from dubito.runtime.record import Finalist

_RIVALS = 7


class Scores(NamedTuple):
    """The terms of equation 4 for one network, before their means are taken."""

    nll: Tensor  # [row] times the row's weight, as is the next
    ordinary_variance: Tensor  # [row]
    outlier_variance: Tensor  # [outlier]


def race(
    problem: Problem, run: Run, search: Search, found: Candidate
) -> tuple[Candidate, tuple[Finalist, ...]]:
    """The finalist with the least objective, to go on from its weights, and every one's row.

    Each trains alone, since shared weights favour whatever learns fastest.
    """
    path, template, allows = found.architecture, problem.template, search.space.allows
    paths = [path, replace(path, bayesian_layers=problem.tails[0])]
    for tail in problem.tails:
        shape = replace(template, bayesian_layers=tail)
        # Draws of dense layers are cheap, but those of convolutions cost as an ensemble does.
        if tail <= 1 + len(template.head) or not allows or allows(shape) or shape == template:
            paths.append(shape)
    affordable = (within_budget(replace(found, architecture=each), run) for each in paths)
    candidates = list({each.architecture: each for each in affordable}.values())
    rungs, part = (problem.recipe.finalist_share,), run.part("finalists", SEARCH_TIME)
    trials = successive_halving(problem, part, "finalist", candidates, rungs)

    shapes = [trial.candidate.architecture for trial in trials]
    networks = (served(problem, trial).network for trial in trials)
    scores = [score(problem, run, each, each.architecture, search.outliers) for each in networks]
    rows = _rows(problem, run, shapes, scores)
    order = sorted(range(len(rows)), key=lambda i: rows[i].objective or 0.0)
    return trials[order[0]].candidate, tuple(rows[i] for i in order)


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
    for i, chunk in enumerate(map(rows.take, torch.arange(len(rows)).split(size))):
        strange = outliers.take(torch.arange(i * size, (i + 1) * size) % len(outliers[0]))
        outputs = network(joined(chunk.inputs, strange), sampling, path)
        ordinary, foreign = outputs.tensor_split([len(chunk)], dim=-2)
        nlls = row_nlls(network, ordinary, chunk, TEMPERATURES)
        parts.append((nlls, draw_variance(network, ordinary), draw_variance(network, foreign)))
    nlls, ordinary, foreign = (torch.cat(each, dim=-1) for each in zip(*parts, strict=True))
    weights = rows.weights[0]  # with a mean of 1
    return Scores(weights * nlls[(nlls @ weights).argmin()], weights * ordinary, foreign)


def balance(scores: Sequence[Scores]) -> float:
    """The alpha and gamma at which no variance can make up for a clearly worse NLL.

    The variance terms then span two standard errors of the difference from the best NLL.
    """
    best, *others = sorted(scores, key=lambda each: float(each.nll.mean()))
    gains = [float(each.outlier_variance.mean() - each.ordinary_variance.mean()) for each in scores]
    if (span := max(gains) - min(gains)) < 1e-12:
        return 0.0
    return 2 * min(_standard_error(other.nll - best.nll) for other in others) / span


def _rows(
    problem: Problem, run: Run, shapes: Sequence[Architecture], scores: Sequence[Scores]
) -> tuple[Finalist, ...]:
    recipe, cheapest = problem.recipe, min(map(problem.cost, shapes))
    alpha, gamma = (balance(scores) if w is None else w for w in (recipe.alpha, recipe.gamma))

    def row(shape: Architecture, each: Scores) -> Finalist:
        nll, ordinary, outlier = (float(term.mean()) for term in each)
        terms: dict[str, Any] = {
            "ordinary_term": alpha * ordinary,
            "outlier_term": -gamma * outlier,
            "cost_term": recipe.cost_weight * math.log(problem.cost(shape) / cheapest),
        }
        independent = (each.nll + alpha * each.ordinary_variance, gamma * each.outlier_variance)
        error = math.hypot(*map(_standard_error, independent))
        plain = finalist(problem, run, shape, nll)
        return replace(plain, objective=nll + sum(terms.values()), standard_error=error, **terms)

    return tuple(map(row, shapes, scores))


def _standard_error(values: Tensor) -> float:
    return float(values.std(correction=0)) / math.sqrt(max(len(values) - 1, 1))
