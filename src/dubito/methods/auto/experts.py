"""scikit-learn's models on a table's folds.

Trees find sharp rules that no network does, and a linear model needs the fewest rows.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple, Self, final

import numpy as np
import torch
from sklearn import ensemble, linear_model
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.model_selection import KFold
from sklearn.preprocessing import TargetEncoder
from torch import Tensor

from dubito.architecture import Architecture
from dubito.arrays import Array, Floats
from dubito.fit.likelihood import PENALTIES
from dubito.fit.problem import Problem
from dubito.fit.recipe import EFFORT_FACTORS
from dubito.fit.run import Run
from dubito.fit.tables import TableProblem
from dubito.methods.auto.sparse import SparseLinear
from dubito.nn.inputs import Batch, Examples, Rows
from dubito.nn.likelihoods import Rate
from dubito.nn.terms import TermVectors

_MOST_CELLS = 1_000_000  # of one fold's rows; exact splits get a tenth of that
_AMPLE_SECONDS = 120  # of a time limit, for that many
_MOST_CLASSES = 10  # for boosting, which grows a tree for each
_MOST_LEVELS = 32  # trees that split a longer category by its targets overfit
_PRIOR_ROWS = 20  # by which a level's mean target is shrunk
_BITS_FOR_A_LEAF = 10.0
_INNER_FOLDS = 3
_COMPONENTS = 8  # of the texts, that trees see
_MOST_SPARSE_ROWS = 100_000

LEAST_PROBABILITY = 1e-4
"""A forest's vote may be 0, and the blend takes logarithms."""

FIXED_EMBEDDING = Architecture(family="joint")
"""An architecture whose embedding has nothing to train."""


class _Rows(NamedTuple):
    X: Floats
    y: Array
    weights: Floats | None  # with none, boosting is several times faster

    def take(self, rows: Array) -> Self:
        weights = None if self.weights is None else self.weights[rows]
        return type(self)(self.X[rows], self.y[rows], weights)


Folds = Iterator[tuple[_Rows, _Rows]]
"""Each fold's training rows, in random order, and its validation rows."""


@final
@dataclass(frozen=True, eq=False)
class CrossFitted:
    """An estimator for each fold."""

    view: Callable[[Batch], Any]  # the rows as the estimators take them
    locations: Callable[[Any, Any], Floats]  # [row, location] from an estimator and such rows
    estimators: list[Any]

    def __call__(self, batch: Batch) -> Tensor:
        """[1, fold, row, location] logits, or the mean. They say nothing of the noise."""
        X = self.view(batch)
        each = [self.locations(estimator, X) for estimator in self.estimators]
        return torch.tensor(np.stack(each)[None], dtype=torch.float32)


def as_array(features: Callable[[Batch], Tensor], batch: Batch) -> Floats:
    """[row, feature]"""
    return features(batch).cpu().numpy()


def _locations(classes: int, is_rate: bool, estimator: Any, X: Floats) -> Floats:
    if not classes:
        means = np.asarray(estimator.predict(X))[:, None]
        return np.log(np.maximum(means, LEAST_PROBABILITY)) if is_rate else means
    probabilities = np.zeros((len(X), classes))
    probabilities[:, estimator.classes_] = estimator.predict_proba(X)
    # A vote of so many trees cannot tell a smaller chance than this from none.
    least = 0.1 / getattr(estimator, "n_estimators", 0.1 / LEAST_PROBABILITY)
    return np.log(probabilities + least)


def fit_expert(problem: Problem, run: Run) -> CrossFitted | SparseLinear | None:
    """The one that the run is named after. None if time runs out, or it does not suit the rows.

    No checkpoint holds it, since that would take a pickle. A resumed fit makes it again, alike.
    """
    assert isinstance(problem, TableProblem)
    rng, (fit, most_cells) = np.random.default_rng(run.seed_for(run.name)), _EXPERTS[run.name]
    classes, is_rate = problem.n_classes, isinstance(problem.likelihood, Rate)
    if classes > _MOST_CLASSES and fit is _boosted:
        return None
    # A fold's fit cannot be cut short, so many classes or a short time limit give it fewer rows.
    share = min(1.0, (problem.options.time_limit or math.inf) / _AMPLE_SECONDS)
    if fit is _linear and problem.table.layout.terms and not is_rate:
        return SparseLinear.fit(problem, run, int(share * _MOST_SPARSE_ROWS))
    features = problem.embedding(FIXED_EMBEDDING) if fit is _linear else _TreeFeatures(problem)
    view = partial(as_array, features)
    width = view(problem.training.inputs.take(torch.arange(1))).shape[1]
    cells_per_row = width * max(1.0, classes / _MOST_CLASSES)
    most = max(int(share * most_cells / cells_per_row), problem.recipe.batch_size)

    def of_fold(examples: Examples[Rows], fold: int) -> _Rows:
        own = rng.permutation(examples.weights[fold].nonzero()[:, 0].cpu().numpy())[:most]
        rows = examples.take(torch.as_tensor(own))
        weights = rows.weights[fold].double().cpu().numpy()
        X, y = view(rows.inputs), rows.targets.cpu().numpy()
        return _Rows(X, y, weights / weights.mean() if np.ptp(weights) else None)

    sides = problem.as_rates(problem.training), problem.as_rates(problem.validation)
    folds = ((of_fold(sides[0], i), of_fold(sides[1], i)) for i in range(problem.members))
    # They warn of slow convergence, of rare classes and of defaults that will change.
    with warnings.catch_warnings(action="ignore"):
        estimators = run.in_time(fit(problem, folds, int(rng.integers(2**31))), problem.members)
    locations = partial(_locations, classes, is_rate)
    is_whole = len(estimators) == problem.members and None not in estimators
    return CrossFitted(view, locations, estimators) if is_whole else None


def _linear(problem: TableProblem, folds: Folds, seed: int) -> Iterator[Any]:
    """Ridge or logistic regression. The second is slow to tune, so the folds share one penalty."""
    strength = None
    for rows, held in folds:
        if isinstance(problem.likelihood, Rate):
            glms = (linear_model.PoissonRegressor(alpha=p / len(rows.y)) for p in PENALTIES)
            fits = (glm.fit(*rows) for glm in glms if rows.y.any())
            yield max(fits, key=methodcaller("score", *held), default=None)
            continue
        if not problem.n_classes:
            yield linear_model.RidgeCV(PENALTIES).fit(*rows)
            continue
        common = rows.take(np.bincount(rows.y)[rows.y] >= _INNER_FOLDS)
        if len(np.unique(common.y)) < 2:
            yield None
            continue
        if strength is None:
            strengths = np.geomspace(1 / PENALTIES[0], 1 / PENALTIES[-1], 2 * len(PENALTIES) - 1)
            tuner = linear_model.LogisticRegressionCV(
                Cs=strengths, cv=_INNER_FOLDS, scoring="neg_log_loss"
            )
            strength = float(np.ravel(tuner.fit(*common).C_)[0])
        yield linear_model.LogisticRegression(C=strength).fit(*rows)


def _pruned(problem: TableProblem, folds: Folds, seed: int) -> Iterator[Any]:
    """A forest of short rules for classes: each leaf must save some bits in describing them."""
    for rows, _ in folds:
        yield ensemble.RandomForestClassifier(
            n_estimators=16,
            criterion="entropy",
            min_samples_leaf=2,
            max_features=0.7,
            ccp_alpha=_BITS_FOR_A_LEAF / len(rows.y),
            monotonic_cst=problem.directions(rows.X.shape[1]),
            random_state=seed,
        ).fit(*rows)


def _boosted(problem: TableProblem, folds: Folds, seed: int) -> Iterator[Any]:
    """Gradient boosting, which stops early on the fold's own rows."""
    features, classes = _TreeFeatures(problem), problem.n_classes
    kind = HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor
    # Less effort, or a tree for each of many classes, means fewer and longer steps.
    share = math.sqrt(min(1.0, EFFORT_FACTORS[problem.options.effort]) / max(1, classes / 2))
    for rows, held in folds:
        held = held.take(np.isin(held.y, rows.y)) if classes else held
        if len(np.unique(rows.y)) < 2 or not len(held.y):
            yield None
            continue
        trees = kind(
            max_iter=min(round(250 * share), problem.recipe.steps),
            learning_rate=0.08 / share,
            early_stopping=True,
            max_leaf_nodes=8,
            min_samples_leaf=5,
            max_features=0.4,
            l2_regularization=1.0,
            categorical_features=features.short.tolist() or None,
            random_state=seed,
        )
        means = len(features.many_levelled)  # a monotone target has one mean for each
        trees.set_params(monotonic_cst=problem.directions(rows.X.shape[1] + means))
        if isinstance(problem.likelihood, Rate):
            trees.set_params(loss="poisson")
        yield _TargetEncodedTrees(trees, features.many_levelled, classes).fit(rows, held)


_EXPERTS = {
    "linear model": (_linear, 5 * _MOST_CELLS),
    "boosted trees": (_boosted, _MOST_CELLS),
    "pruned trees": (_pruned, _MOST_CELLS // 10),
}


@final
class _TreeFeatures:
    """What trees see: numbers, codes of categories, then codes of any often repeated numbers.

    A rare level of a long category has a code of its own. The first components of texts come last.
    """

    def __init__(self, problem: TableProblem) -> None:
        self.repeats, table = problem.repeated_values, problem.table
        codes = table.numbers.shape[1] + np.arange(table.codes.shape[1])
        is_short = np.array(table.layout.cardinalities, dtype=int) <= _MOST_LEVELS
        repeats = table.columns + np.arange(len(self.repeats.columns.unique()))
        self.short, self.many_levelled = codes[is_short], np.r_[codes[~is_short], repeats]
        self.texts, terms = None, table.layout.terms
        self.long = [bag for bag in terms.bags if bag.kinds == 1] if terms else []
        if terms and terms.texts:
            self.texts = TermVectors(replace(terms, axes=terms.axes[:, :_COMPONENTS].copy()))

    def __call__(self, batch: Any) -> Tensor:
        numbers = batch.numbers.nan_to_num(-1e7)  # a split can set a gap apart there
        parts = [numbers, batch.codes, self.repeats.codes(batch)]
        cells = torch.cat([*parts, self.texts(batch.terms)] if self.texts else parts, dim=1)
        for bag in self.long:
            ids = batch.terms[:, bag.slots.start]
            cells[:, bag.column] = torch.where(ids > 0, -ids, cells[:, bag.column])
        return cells


@final
@dataclass
class _TargetEncodedTrees:
    """Trees that also see the mean target of each level, in the columns that have many."""

    trees: Any
    columns: Array
    classes: int  # 0 for a number
    encoders: tuple[Any, ...] = ()

    def fit(self, rows: _Rows, held: _Rows) -> Self:
        # A mean that a row's own target is part of would give that target away.
        splits = KFold(min(5, len(rows.y))).split(rows.X)
        parts = (self._fitted(rows.take(rest))._with_means(rows.X[own]) for rest, own in splits)
        X, fitted = np.vstack([*parts]), self._fitted(rows)
        validation = {"y_val": held.y, "sample_weight_val": held.weights}
        self.trees.fit(X, rows.y, rows.weights, X_val=fitted._with_means(held.X), **validation)
        return fitted

    @property
    def classes_(self) -> Array:
        return np.asarray(self.trees.classes_)

    def predict(self, X: Floats) -> Any:
        return self.trees.predict(self._with_means(X))

    def predict_proba(self, X: Floats) -> Any:
        return self.trees.predict_proba(self._with_means(X))

    def _fitted(self, rows: _Rows) -> Self:
        if not len(self.columns):
            return self
        targets = np.eye(self.classes)[rows.y, 1:].T if self.classes else [rows.y]
        encoder = partial(TargetEncoder, target_type="continuous", smooth=_PRIOR_ROWS)
        encoders = (encoder().fit(rows.X[:, self.columns], target) for target in targets)
        return replace(self, encoders=tuple(encoders))

    def _with_means(self, X: Floats) -> Floats:
        return np.hstack([X, *(encoder.transform(X[:, self.columns]) for encoder in self.encoders)])
