"""The linear expert of a table that has terms: ridge or logistic regression on TF-IDF.

scikit-learn's solvers take several times as long where there are many classes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self, final

import torch
from torch import Tensor
from torch.nn import functional

from dubito.fit.run import Run
from dubito.fit.tables import TableProblem
from dubito.nn.embedding import TableEmbedding
from dubito.nn.inputs import Batch, Examples, Rows, TableTensors
from dubito.nn.terms import Shares, TermVectors

_PENALTIES = (25.0, 5.0, 1.0, 0.2, 0.04)  # the precision of a Gaussian prior on the weights
_STEPS, _HISTORY = 30, 5  # of L-BFGS
_PRIOR_ROWS = 2  # by which a term's mean target is shrunk


class _Rows(NamedTuple):
    dense: Tensor  # [row, feature]
    sparse: Shares  # [row, id]
    targets: Tensor  # [row, location] one-hot, or about standardised
    weights: Tensor  # [row] of mean 1


class _Linear(NamedTuple):
    dense: Tensor  # [feature, location]
    sparse: Tensor  # [id, location]
    bias: Tensor  # [location]

    def __call__(self, dense: Tensor, sparse: Shares) -> Tensor:
        return dense @ self.dense + sparse @ self.sparse + self.bias

    def loss(self, rows: _Rows) -> tuple[Tensor, Tensor]:
        """The NLL of all the rows, and its gradient in their outputs [row, location]."""
        outputs = self(rows.dense, rows.sparse)
        if outputs.shape[1] == 1:
            errors = outputs - rows.targets
            return rows.weights @ errors[:, 0] ** 2 / 2, rows.weights[:, None] * errors
        logs = outputs.log_softmax(1)
        errors = logs.exp() - rows.targets
        return -rows.weights @ (rows.targets * logs).sum(1), rows.weights[:, None] * errors


@final
@dataclass(frozen=True, eq=False)
class SparseLinear:
    """A linear model for each fold, on the terms and on what a network sees of the other cells."""

    embedding: TableEmbedding
    terms: TermVectors
    folds: Sequence[_Linear] = ()

    @classmethod
    def fit(cls, problem: TableProblem, run: Run, most_rows: int) -> Self | None:
        """None if time runs out."""
        assert problem.table.layout.terms is not None
        expert = cls(TableEmbedding(problem.table, bins=0), TermVectors(problem.table.layout.terms))
        folds = run.in_time(expert._fitted(problem, run, most_rows), problem.members)
        return replace(expert, folds=folds) if len(folds) == problem.members else None

    def __call__(self, batch: Batch) -> Tensor:
        """[1, fold, row, location] logits, or the mean."""
        features = self._features(batch)
        return torch.stack([linear(*features) for linear in self.folds])[None]

    def _features(self, batch: Batch) -> tuple[Tensor, Shares]:
        assert isinstance(batch, TableTensors)
        dense = self.embedding.unscaled(batch) - self.embedding.centre
        return dense, self.terms.shares(batch.terms)

    def _fitted(self, problem: TableProblem, run: Run, most_rows: int) -> Iterator[_Linear]:
        """The first fold weakens the penalty while its own rows gain, and the others take that."""
        generator, penalties = run.generator(run.name), list(_PENALTIES)

        def of_fold(examples: Examples[Rows], fold: int) -> _Rows:
            own = examples.weights[fold].nonzero()[:, 0]
            rows = examples.take(own[torch.randperm(len(own), generator=generator)[:most_rows]])
            y, weights = rows.targets, rows.weights[fold]
            y = functional.one_hot(y, problem.n_classes) if problem.n_classes else y[:, None]
            return _Rows(*self._features(rows.inputs), y.float(), weights / weights.mean())

        for fold in range(problem.members):
            rows, held = of_fold(problem.training, fold), of_fold(problem.validation, fold)
            path = zip(penalties, _path(rows, self.terms.is_own, penalties), strict=True)
            chosen, best = next(path)
            for penalty, linear in path:
                if not linear.loss(held)[0] < best.loss(held)[0]:
                    break
                chosen, best = penalty, linear
            penalties = [chosen]
            yield best


def _path(rows: _Rows, is_own: Tensor, penalties: Sequence[float]) -> Iterator[_Linear]:
    """The solution at each penalty, each begun from the last."""
    scales = _relevance(rows, is_own)
    rows, outputs = rows._replace(sparse=rows.sparse.scaled(scales)), rows.targets.shape[1]
    transposed = rows.sparse.transposed(len(scales))  # autograd would sort it at every step
    linear = _Linear(*(torch.zeros(*n, outputs) for n in (rows.dense.shape[1:], scales.shape, ())))

    @torch.no_grad()
    def objective(penalty: float) -> Tensor:
        loss, errors = linear.loss(rows)
        linear.dense.grad = rows.dense.T @ errors + penalty * linear.dense
        linear.sparse.grad = (transposed @ errors).add_(linear.sparse, alpha=penalty)
        linear.bias.grad = errors.sum(0)
        squares: Tensor = linear.dense.norm() ** 2 + linear.sparse.norm() ** 2
        return loss + penalty * squares / 2

    for penalty in penalties:
        options = {"max_iter": _STEPS, "history_size": _HISTORY}
        solver = torch.optim.LBFGS(linear, line_search_fn="strong_wolfe", **options)
        solver.step(partial(objective, penalty))
        yield _Linear(linear.dense.clone(), linear.sparse * scales[:, None], linear.bias.clone())


def _relevance(rows: _Rows, is_own: Tensor) -> Tensor:
    """[id] the prior scale of each term's weights, from how far its rows' mean target lies out.

    This extends the naive Bayes features of Wang and Manning (2012) to any target.
    """
    ids, weights = rows.sparse.ids, rows.weights[:, None]
    counts = rows.sparse._replace(values=torch.ones(len(ids))).transposed(len(is_own))
    errors = weights * (rows.targets - (weights * rows.targets).mean(0))
    variances = is_own * (counts @ errors / (counts @ weights + _PRIOR_ROWS)).norm(dim=1)
    scales: Tensor = (variances / variances[ids].mean()).nan_to_num(0.0, 0.0).sqrt()
    return scales
