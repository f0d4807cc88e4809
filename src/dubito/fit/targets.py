"""Choosing the likelihood that suits a target."""

import numpy as np
from scipy import stats
from sklearn.linear_model import RidgeCV

from dubito.arrays import Floats
from dubito.data.encoded import EncodedTable
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.nn.embedding import TableEmbedding
from dubito.nn.inputs import TableTensors
from dubito.nn.likelihoods import Categorical, Gaussian, Likelihood
from dubito.predictive.transform import TargetTransform

_LEAST_SKEW = 1.0  # below this, input-dependent noise does as well as a transform
_LEAST_GAIN = 0.1  # nats per row, under a linear model
_ROWS_TO_CHOOSE_TRANSFORM = 2_000


def choose_likelihood(data: TrainingSet, *, may_bend: bool) -> Likelihood:
    if isinstance(data.target, Labels):
        return Categorical(len(data.target.classes))
    if np.ptp(data.targets) == 0:
        raise InputError(
            f"Every target is {data.targets[0]:g}, so there is nothing to learn. "
            "Check that the right column is the target."
        )
    transform, table = _standardising(data.targets, knee=None), data.inputs.table
    is_skewed = abs(stats.skew(transform.forward(data.targets))) > _LEAST_SKEW
    if may_bend and is_skewed and table is not None:
        transform = _better_transform(table, data.targets, transform)
    return Gaussian(transform)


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
