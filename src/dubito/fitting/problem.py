"""A training set as the networks see it: tensors, and a likelihood in standard units."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import stats
from sklearn.linear_model import RidgeCV

from dubito.arrays import Array, Bools, Floats, Ints
from dubito.data.encoded import EncodedTable
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.fitting.modalities import Modality, modality_of
from dubito.nn.embedding import TableEmbedding
from dubito.nn.inputs import Source, TableTensors
from dubito.nn.jobs import Examples
from dubito.nn.likelihoods import Categorical, Gaussian, Likelihood
from dubito.predictive.transform import TargetTransform

_LEAST_WEIGHT = 1e-9  # of the mean; smaller ones would vanish in float32
_LEAST_SKEW = 1.0  # below this, input-dependent noise does as well as a transform
_LEAST_GAIN = 0.1  # nats per row, under a linear model
_ROWS_TO_CHOOSE_TRANSFORM = 2_000
_MOST_VALIDATION_ROWS = 5_000  # enough to stop on; more would cost as much as the training


@dataclass(frozen=True)
class Problem:
    """All that differs between classification and regression is settled here."""

    data: TrainingSet
    likelihood: Likelihood
    targets: Array  # [row] class numbers, or the transformed target
    strata: Ints | None
    transform: TargetTransform | None

    @classmethod
    def of(cls, data: TrainingSet, *, may_bend_target: bool) -> Self:
        if isinstance(data.target, Labels):
            classes = data.targets.astype(np.int64)
            return cls(data, Categorical(len(data.target.classes)), classes, classes, None)
        if np.ptp(data.targets) == 0:
            raise InputError(
                f"Every target is {data.targets[0]:g}, so there is nothing to learn. "
                "Check that the right column is the target."
            )
        transform = _standardising(data.targets, knee=None)
        if may_bend_target and abs(stats.skew(transform.forward(data.targets))) > _LEAST_SKEW:
            assert isinstance(data.inputs, EncodedTable)
            transform = _better_transform(data.inputs, data.targets, transform)
        standardised = transform.forward(data.targets).astype(np.float32)
        return cls(data, Gaussian(), standardised, None, transform)

    @property
    def inputs(self) -> Modality:
        return modality_of(self.data.inputs)

    def examples(self, visible: Bools, most: int | None = None) -> Examples[Source]:
        """The rows that some member may see, as `visible` [member, row] says."""
        rows = np.flatnonzero(visible.any(axis=0))
        if most is not None and len(rows) > most:
            rows = np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
        weights = visible[:, rows] * np.maximum(self.data.weights[rows], _LEAST_WEIGHT)
        weights = weights / np.maximum(weights.mean(axis=1, keepdims=True), 1e-12)
        return Examples(
            self.inputs.take(rows).source(),
            torch.as_tensor(self.targets[rows]),
            torch.as_tensor(weights, dtype=torch.float32),
        )

    def training_and_validation(
        self, trains: Bools, validates: Bools
    ) -> tuple[Examples[Source], Examples[Source]]:
        return self.examples(trains), self.examples(validates, _MOST_VALIDATION_ROWS)


def _standardising(y: Floats, knee: float | None) -> TargetTransform:
    bent = y if knee is None else np.arcsinh(y / knee)
    unit = float(np.abs(bent).max()) or 1.0  # so that huge and tiny targets can be squared
    scaled = bent / unit
    return TargetTransform(unit * float(scaled.mean()), unit * (float(scaled.std()) or 1.0), knee)


def _better_transform(table: EncodedTable, y: Floats, straight: TargetTransform) -> TargetTransform:
    """A logarithm-like transform, if it makes the target likelier under a ridge regression."""
    # The knee lies among the values: far below a cluster of zeros, it would spike on them.
    knee = float(np.quantile(np.abs(y), 0.05)) or float(np.median(np.abs(y[y != 0])))
    bent = _standardising(y, knee)
    rows = slice(None, None, 1 + len(y) // _ROWS_TO_CHOOSE_TRANSFORM)
    sample = table.take(rows)
    features = TableEmbedding(sample, bins=0)(TableTensors.of(sample)).double().numpy()

    def log_likelihood(transform: TargetTransform) -> float:
        ridge = RidgeCV(alphas=np.logspace(-2, 4, 7)).fit(features, transform.forward(y[rows]))
        left_out_mse = max(-float(ridge.best_score_), 1e-12)
        return float(transform.log_jacobian(y[rows]).mean() - 0.5 * np.log(left_out_mse))

    return bent if log_likelihood(bent) > log_likelihood(straight) + _LEAST_GAIN else straight
