"""scikit-learn's trees on the teacher's folds. They find sharp rules, which no network does."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self, final

import numpy as np
import torch
from sklearn import ensemble
from torch import Tensor

from dubito.arrays import Array, Floats, Ints
from dubito.fit.problem import EFFORT_FACTORS, Problem
from dubito.fit.run import Run, check_clock
from dubito.fit.tables import TableProblem
from dubito.nn.inputs import Batch, Examples, Rows, TableTensors
from dubito.nn.repeats import RepeatedValues

FORESTS: dict[str, dict[str, Any]] = {
    "boosted trees": {"max_leaf_nodes": 16, "min_samples_leaf": 5},
    "boosted trees on means": {"max_leaf_nodes": 20, "min_samples_leaf": 10, "max_features": 0.4},
    "extra trees": {"n_estimators": 40, "min_samples_leaf": 3, "max_features": 0.5},
    "pruned trees": {"n_estimators": 16, "min_samples_leaf": 2, "max_features": 0.7},
}
"""The second also sees the target's mean for each level of a long category, or repeated number."""

_MOST_COLUMNS, _MOST_OUTPUTS = 300, 10  # boosting grows a tree for each class
_MOST_CELLS, _MOST_CELLS_UNBINNED = 1_000_000, 120_000  # of one fold's training rows
_MOST_LEVELS = 32  # trees that split a longer category by its targets overfit
_ROUNDS, _RATE = 320, 0.06
_TREES_AT_ONCE = 4  # between two looks at the clock
_SLACK = 1.5  # the first folds may be so much slower than the time allows to each
_BITS_FOR_A_LEAF = 10.0  # that it must save in describing the labels
_LEAST_PROBABILITY = 0.003
_PRIOR_ROWS, _INNER_FOLDS = 20, 5  # of a level's mean


def suit(problem: Problem) -> bool:
    """Whether trees and a linear model are of a bearable cost here."""
    is_narrow = problem.data.inputs.columns <= _MOST_COLUMNS
    return is_narrow and problem.likelihood.n_outputs <= _MOST_OUTPUTS


def forests_for(problem: Problem) -> list[str]:
    """Pruning needs the cost of an error in bits, which for a number depends on its noise."""
    return [name for name in FORESTS if problem.strata is not None or name != "pruned trees"]


class _Rows(NamedTuple):
    cells: Floats  # [row, column]
    levels: Ints  # [row, column] of the columns that are also given as means
    targets: Array
    weights: Floats

    def take(self, rows: Array) -> "_Rows":
        return _Rows(self.cells[rows], self.levels[rows], self.targets[rows], self.weights[rows])


@final
@dataclass(frozen=True, eq=False)
class Forest:
    """A model for each fold."""

    levels: "_Levels"
    classes: int  # 0 for a number
    folds: list[tuple[Any, Floats]] = field(default_factory=list)  # each with its `_means`

    def __call__(self, batch: Batch) -> Tensor:
        """[1, fold, row, location] logits, or the mean. Trees say nothing of the noise."""
        cells, levels = _cells(batch), self.levels(batch)
        each = [self._locations(m, _beside(cells, levels, means)) for m, means in self.folds]
        return torch.tensor(np.stack(each)[None], dtype=torch.float32)

    def _locations(self, model: Any, X: Floats) -> Floats:
        if not self.classes:
            return np.asarray(model.predict(X))[:, None]
        probabilities = np.zeros((len(X), self.classes))
        probabilities[:, model.classes_] = model.predict_proba(X)
        is_boosted = isinstance(model, ensemble.HistGradientBoostingClassifier)
        return np.log(probabilities + _LEAST_PROBABILITY * (0.01 if is_boosted else 1))


def grow(problem: Problem, run: Run, name: str, time_share: float) -> Forest | None:
    """The forest of that name, or None if time runs out or a fold has but one class."""
    assert isinstance(problem, TableProblem)
    forest = run.if_in_time(name, partial(_grown, problem, run, name), time_share)
    run.progress.update(name, 1.0)
    return forest


def _grown(problem: TableProblem, run: Run, name: str) -> Forest | None:
    rng = np.random.default_rng(run.seed_for(name))
    classes = problem.likelihood.n_outputs if problem.strata is not None else 0
    forest = Forest(_Levels.of(problem, is_used=name.endswith("means")), classes)
    is_boosted = name.startswith("boosted")
    most = _MOST_CELLS if is_boosted else _MOST_CELLS_UNBINNED
    for fold in range(problem.members):
        # A forest that lacks a fold is of no use, so one that falls behind gives up its time.
        check = partial(check_clock, min(1.0, _SLACK * (fold + 1) / problem.members))
        run.progress.update(name, fold / problem.members)
        rows, held = (
            _of_fold(examples, fold, most // problem.table.columns, forest.levels, rng)
            for examples in (problem.training, problem.validation)
        )
        held = held.take(np.isin(held.targets, rows.targets)) if classes else held
        if len(np.unique(rows.targets)) < 2 or not len(held.cells):
            return None
        means, X = _means(rows, forest), _beside_others_means(rows, forest)
        settings = FORESTS[name] | {"random_state": int(rng.integers(2**31))}
        if not is_boosted:
            model, trees = _bagging(name, classes, len(X), settings), settings["n_estimators"]
            at_once = trees if problem.options.time_limit is None else _TREES_AT_ONCE
            for count in range(at_once, trees + 1, at_once):  # the same trees either way
                check()
                model.set_params(n_estimators=count, warm_start=True)
                model.fit(X, rows.targets, _uneven(rows.weights))
        else:
            model = _boosting(problem, classes, settings)
            model.check = check
            model.fit(
                X,
                rows.targets,
                _uneven(rows.weights),
                X_val=_beside(held.cells, held.levels, means),
                y_val=held.targets,
                sample_weight_val=_uneven(held.weights),
            )
        forest.folds.append((model, means))
    return forest


class _Watched:
    """Boosting that calls `check` after each round.

    scikit-learn has no public hook there, and a warm start would bin all the rows again each time.
    """

    check: Callable[[], None]

    def _should_stop(self, scores: list[float]) -> bool:
        self.check()
        return bool(super()._should_stop(scores))  # type: ignore[misc]


class _BoostedClassifier(_Watched, ensemble.HistGradientBoostingClassifier):  # type: ignore[misc]
    pass


class _BoostedRegressor(_Watched, ensemble.HistGradientBoostingRegressor):  # type: ignore[misc]
    pass


def _bagging(name: str, classes: int, rows: int, settings: dict[str, Any]) -> Any:
    if name == "pruned trees":
        price = _BITS_FOR_A_LEAF / rows
        return ensemble.RandomForestClassifier(criterion="entropy", ccp_alpha=price, **settings)
    return (ensemble.ExtraTreesClassifier if classes else ensemble.ExtraTreesRegressor)(**settings)


def _boosting(problem: TableProblem, classes: int, settings: dict[str, Any]) -> Any:
    is_short = np.array(problem.table.layout.cardinalities, dtype=int) <= _MOST_LEVELS
    short = problem.table.numbers.shape[1] + np.flatnonzero(is_short)
    pace = min(1.0, EFFORT_FACTORS[problem.options.effort]) ** 0.7 / max(1, classes / 2) ** 0.5
    return (_BoostedClassifier if classes else _BoostedRegressor)(
        max_iter=min(round(pace * _ROUNDS), problem.steps(10**6)),
        learning_rate=_RATE / pace**0.7,
        early_stopping=True,
        n_iter_no_change=15,
        l2_regularization=4.0,
        categorical_features=short.tolist() or None,
        **settings,
    )


@dataclass(frozen=True, eq=False)
class _Levels:
    """Numbers the levels of the long categories and the repeated numbers, all in one range."""

    categories: Ints
    offsets: Ints  # [category + 1]
    repeats: RepeatedValues | None

    @classmethod
    def of(cls, problem: TableProblem, *, is_used: bool) -> Self:
        sizes = np.array(problem.table.layout.cardinalities, dtype=int)
        long = np.flatnonzero((sizes > _MOST_LEVELS) & is_used)
        return cls(
            long, np.r_[0, sizes[long].cumsum()], problem.repeated_values if is_used else None
        )

    def __len__(self) -> int:
        return int(self.offsets[-1]) + 1 + len(self.repeats or ())

    def __call__(self, batch: Batch) -> Ints:
        """[row, column]"""
        assert isinstance(batch, TableTensors)
        levels = [batch.codes.cpu().numpy()[:, self.categories] + self.offsets[:-1]]
        if self.repeats:
            levels.append(self.repeats.codes(batch).cpu().numpy() + self.offsets[-1])
        return np.hstack(levels)


def _means(rows: _Rows, forest: Forest) -> Floats:
    """[level, value] how far the level's mean target lies from the table's, shrunk towards 0."""
    values = np.eye(forest.classes)[rows.targets, 1:] if forest.classes else rows.targets[:, None]
    deviations = rows.weights[:, None] * (values - np.average(values, 0, rows.weights))
    sums, counts = np.zeros((len(forest.levels), values.shape[1])), np.zeros(len(forest.levels))
    np.add.at(sums, rows.levels, deviations[:, None])
    np.add.at(counts, rows.levels, rows.weights[:, None])
    sums[forest.levels.offsets[-1]] = 0  # stands for every number that is not repeated
    means: Floats = sums / (counts[:, None] + _PRIOR_ROWS)
    return means


def _beside(cells: Floats, levels: Ints, means: Floats) -> Floats:
    return np.hstack([cells, *means[levels.T]])


def _beside_others_means(rows: _Rows, forest: Forest) -> Floats:
    """A mean that a row's own target is part of would give that target away."""
    parts = np.array_split(np.arange(len(rows.cells)), min(_INNER_FOLDS, len(rows.cells)))
    means = (_means(rows.take(np.delete(np.concatenate(parts), part)), forest) for part in parts)
    each = zip(parts, means, strict=True)
    return np.vstack([_beside(rows.cells[part], rows.levels[part], own) for part, own in each])


def _of_fold(
    examples: Examples[Rows], fold: int, most: int, levels: _Levels, rng: np.random.Generator
) -> _Rows:
    """In random order."""
    own = rng.permutation(examples.weights[fold].nonzero()[:, 0].cpu().numpy())[:most]
    rows = examples.take(torch.as_tensor(own))
    targets, weights = rows.targets.cpu().numpy(), rows.weights[fold].double().cpu().numpy()
    return _Rows(_cells(rows.inputs), levels(rows.inputs), targets, weights / weights.mean())


def _uneven(weights: Floats) -> Floats | None:
    """With no weights, boosting is several times faster."""
    return weights if np.ptp(weights) else None


def _cells(batch: Batch) -> Floats:
    """Numbers, then codes. A gap lies below every value, where a split can set it apart."""
    assert isinstance(batch, TableTensors)
    numbers, codes = batch
    return torch.cat([numbers.nan_to_num(-1e7), codes.float()], dim=1).cpu().numpy()
