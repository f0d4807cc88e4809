"""Head starts for the network of `auto`, on the kinds of table where networks do worst.

Each member's start is fitted on that member's own training rows, so its fold stays unseen.
"""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, RidgeCV
from torch import Tensor

from dubito.architecture import Architecture
from dubito.arrays import Array, Floats
from dubito.fit.problem import Problem
from dubito.fit.run import is_late
from dubito.nn.embedding import TableEmbedding
from dubito.nn.likelihoods import Categorical
from dubito.nn.table_network import TableNetwork

START_ROWS = 6_000
"""A start is fitted on a sample of at most this many rows."""

_ROWS_WHEN_LATE = 300
_TUNING_TIME_SHARE = 0.4
_TREES = 40
_LEAST_RELEVANCE = 0.02
_PENALTIES = np.logspace(3, -2, 11)  # precision of a Gaussian prior on the linear weights
_TUNING_FOLDS = 3
_ABSENT_LOGIT = -8.0  # for a class that a member has no row of


class _Rows(NamedTuple):
    features: Floats  # [row, plain feature]
    targets: Array
    weights: Floats

    def take(self, rows: Array) -> "_Rows":
        return _Rows(*(part[rows] for part in self))


@torch.no_grad()
def open_gates(problem: Problem, shape: Architecture, generator: torch.Generator) -> TableNetwork:
    """Open the ramps' gates, which a noisy table would not open before its training stops."""
    network, _ = _fresh(problem, shape, generator)
    network.columns.gates.fill_(1.0)
    return network


@torch.no_grad()
def screened(problem: Problem, shape: Architecture, generator: torch.Generator) -> TableNetwork:
    """Turn down the columns that randomised trees find no use for.

    Among many useless columns, a network memorises them before it finds the few that matter.
    """
    network, embedding = _fresh(problem, shape, generator)
    columns = embedding.groups[: embedding.plain_width].cpu()
    for member, (features, targets, weights) in enumerate(
        _by_member(problem, embedding, generator)
    ):
        if problem.strata is not None:
            targets = np.eye(network.likelihood.n_outputs)[targets]
        seed = int(torch.randint(2**31, (), generator=generator))
        trees = ExtraTreesRegressor(_TREES, max_features=0.3, min_samples_leaf=5, random_state=seed)
        importance = trees.fit(features, targets, weights).feature_importances_
        by_column = np.bincount(columns, weights=importance)
        excess = np.maximum(by_column - np.median(by_column), 0)  # over what chance gives
        relevance = np.sqrt(excess / max(excess.max(), 1e-12)).clip(min=_LEAST_RELEVANCE)
        network.columns.relevance[member] = torch.as_tensor(relevance)[embedding.plain_group_of]
    return network


@torch.no_grad()
def linear(problem: Problem, shape: Architecture, generator: torch.Generator) -> TableNetwork:
    """Start as a tuned ridge or logistic regression, so that the blocks only add to it."""
    network, embedding = _fresh(problem, shape, generator)
    shortcut = network.columns.shortcut
    members = _by_member(problem, embedding, generator)
    network.head.output_layer.weight.zero_()
    if problem.strata is not None:
        penalty = None
        for i, own in enumerate(members):
            penalty = penalty or _tuned_penalty(own, network.likelihood.n_outputs)
            weight, bias = _logistic(own, network.likelihood.n_outputs, penalty)
            shortcut.weight[i], shortcut.bias[i, 0] = weight, bias
        return network
    for i, own in enumerate(members):
        ridge = RidgeCV(_PENALTIES).fit(*own)
        shortcut.weight[i, :, 0] = torch.as_tensor(ridge.coef_)
        shortcut.bias[i, 0, 0] = float(ridge.intercept_)
        network.set_noise(i, max(float(-ridge.best_score_) ** 0.5, 1e-3))  # leave-one-out
    return network


def _fresh(
    problem: Problem, shape: Architecture, generator: torch.Generator
) -> tuple[TableNetwork, TableEmbedding]:
    embedding = problem.embedding(shape)
    assert isinstance(embedding, TableEmbedding)
    return TableNetwork(shape, embedding, problem.likelihood, generator), embedding


def _by_member(
    problem: Problem, embedding: TableEmbedding, generator: torch.Generator
) -> Iterator[_Rows]:
    rows = problem.training.take(
        torch.randperm(len(problem.training), generator=generator)[:START_ROWS]
    )
    plain = embedding(rows.inputs)[:, : embedding.plain_width]
    for member, weights in enumerate(rows.weights.double().cpu().numpy(), start=1):
        everyone = _Rows(plain.double().cpu().numpy(), rows.targets.cpu().numpy(), weights)
        own = everyone._replace(weights=weights / weights[weights > 0].mean()).take(weights > 0)
        # Another member's start would be quicker still, but has seen this member's fold.
        is_behind = is_late(member / len(rows.weights))
        yield own.take(np.arange(len(own.targets))[:_ROWS_WHEN_LATE]) if is_behind else own


def _tuned_penalty(rows: _Rows, classes: int) -> float:
    """Weaken the penalty until the cross-validated loss stops falling."""
    fold = np.arange(len(rows.targets)) % _TUNING_FOLDS
    best_loss, best = np.inf, _PENALTIES[0]
    for penalty in _PENALTIES:
        loss = 0.0
        for held in fold == np.arange(_TUNING_FOLDS)[:, None]:
            weight, bias = _logistic(rows.take(~held), classes, penalty)
            features, targets, weights = map(torch.as_tensor, rows.take(held))
            log_probs = Categorical(classes).log_prob(features @ weight + bias, targets)
            loss -= float(weights @ log_probs)
        if loss > best_loss:
            break
        best_loss, best = loss, penalty
        if is_late(_TUNING_TIME_SHARE):
            break
    return float(best)


def _logistic(rows: _Rows, classes: int, penalty: float) -> tuple[Tensor, Tensor]:
    """Weights [feature, class] and biases [class]."""
    weight, bias = np.zeros((rows.features.shape[1], classes)), np.full(classes, _ABSENT_LOGIT)
    present = np.unique(rows.targets)
    bias[present] = 0.0
    if len(present) > 1:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            # Weights set the penalty, whose parameter has another name from scikit-learn 1.10 on.
            fitted = LogisticRegression().fit(rows.features, rows.targets, rows.weights / penalty)
        scored = present[-len(fitted.coef_) :]  # of two classes, only the second has weights
        weight[:, scored], bias[scored] = fitted.coef_.T, fitted.intercept_
    return torch.as_tensor(weight), torch.as_tensor(bias)


def fit_in_time(problem: Problem) -> bool:
    """scikit-learn's fits cannot be cut short, so a tight time limit goes without them."""
    seconds = 15 + min(len(problem.data), START_ROWS) * problem.data.inputs.columns / 10_000
    return problem.options.time_limit is None or problem.options.time_limit > seconds
