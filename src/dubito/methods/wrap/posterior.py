"""A last-layer Laplace posterior around weights that stay as they are (MacKay, 1992).

With x a row's last features and 1, each output's variance under the posterior is

    v(x) = x' (sum_n c_n x_n x_n' + precision I)^-1 x,

where c_n is row n's curvature in an output. That is exact for a number and for two classes. With
more classes, the curvature is averaged over the directions in which the logits can differ.
The draws are made in the outputs, where a few give every row its exact variance.

All that answers is NumPy, which is traced into the model's graph.
"""

from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np
from scipy import linalg, optimize, special
from sklearn.utils.extmath import randomized_svd

from dubito.anonymity import winsorised
from dubito.arrays import Array, Floats, Ints
from dubito.fit.outputs import Noise
from dubito.predictive.gaussian import TargetTransform
from dubito.predictive.mixture import TINY

_LOG_PRECISIONS = (-12.0, 16.0)
_MOST_AXES = 256
_ROWS_PER_AXIS = 4  # with an axis for each row, the axes would give the rows away
_LEAST_PROBABILITY = 1e-30
_LOG_STDS = (-7.0, 4.0)  # of the standardised target, as in training


def prior_precision(eigenvalues: Floats, squared_norm: float) -> float:
    """That which maximises Laplace's estimate of log p(data | precision)."""

    def negative_log_evidence(log_precision: float) -> float:
        precision = np.exp(log_precision)
        return float(0.5 * (precision * squared_norm + np.log1p(eigenvalues / precision).sum()))

    return float(np.exp(optimize.minimize_scalar(negative_log_evidence, bounds=_LOG_PRECISIONS).x))


@dataclass(frozen=True)
class Posterior:
    """The covariance along the curvature's main axes, and one variance for all the others."""

    axes: Floats  # [feature and 1, axis]
    variances: Floats  # [axis, 1]
    elsewhere: float

    @classmethod
    def fit(cls, features: Floats, locations: Floats, curvatures: Floats) -> Self:
        """From [row, feature], the outputs that they gave [row, direction], and [row] each c_n."""
        x = np.column_stack([features, np.ones(len(features))])
        # A row that outweighed all others would be the first axis, and could be read off the file.
        squares = (x * x).sum(axis=1)
        most = winsorised(np.sort(curvatures * squares))[-1]
        roots = np.sqrt(np.minimum(curvatures, most / squares))[:, None]
        x = roots * x
        count = min(x.shape[1], _MOST_AXES, max(len(x) // _ROWS_PER_AXIS, 1))
        # Without QR between its iterations, the weak axes would be lost to rounding.
        left, values, axes = randomized_svd(
            x, count, n_iter=1, power_iteration_normalizer="QR", random_state=0
        )
        # The outputs are linear in the features, so they give the size of the layer's weights.
        is_used = values > 1e-6 * values[0]
        weights = left[:, is_used].T @ (roots * locations) / values[is_used, None]
        others = x.shape[1] - count
        rest = max(np.sum(x**2) - values @ values, 0) / max(others, 1)
        eigenvalues = np.r_[values**2, np.full(others, rest)]
        precision = prior_precision(eigenvalues, np.sum(weights**2) / locations.shape[1])
        variances = (1 / (values[:, None] ** 2 + precision)).astype(np.float32)
        return cls(axes.T.astype(np.float32), variances, float(bool(others) / (rest + precision)))

    def __call__(self, features: Floats) -> Floats:
        """[row, 1] v(x)"""
        along = features @ self.axes[:-1] + self.axes[-1]
        variances: Floats = (along * along) @ self.variances
        if self.elsewhere:
            whole, inside = ((x * x).sum(axis=1, keepdims=True) for x in (features, along))
            variances = variances + self.elsewhere * np.maximum(whole + 1 - inside, 0)
        return variances.astype(np.float64)


def standard_draws(count: int, directions: int, rng: np.random.Generator) -> Floats:
    """[draw, direction] each direction has a Gaussian's quantiles, in an order of its own."""
    quantiles = special.ndtri((np.arange(count) + 0.5) / count)
    quantiles /= quantiles.std() or 1.0
    return rng.permuted(np.tile(quantiles[:, None], directions), axis=0)


@dataclass(frozen=True)
class ClassHead:
    """From a classifier's outputs to draws of its log-probabilities.

    Their mean is softmax(logits / k), with k the probit approximation's sqrt(1 + pi / 8 * the
    variance of the log odds). So variance flattens the answer, and never changes its label.
    """

    order: Ints  # [class] its output
    are_probabilities: bool
    draws: Floats  # [draw, class]
    scale: float = 1.0

    @classmethod
    def of(cls, outputs: Floats, order: Ints, draws: int, rng: np.random.Generator) -> Self:
        """For a network that gave these `outputs` [row, output]."""
        sum_to_1 = outputs.shape[1] > 1 and np.allclose(outputs.sum(axis=1), 1, atol=1e-4)
        offsets = standard_draws(draws, len(order) - 1, rng) @ linalg.helmert(len(order))
        return cls(order, bool(sum_to_1 and (outputs > -1e-6).all()), offsets)

    def tempered(self, temperature: float) -> Self:
        return replace(self, scale=self.scale / temperature)

    def logits(self, outputs: Floats) -> Floats:
        """[row, class]"""
        outputs = outputs.astype(np.float64)
        if self.are_probabilities:
            outputs = np.log(np.maximum(outputs, _LEAST_PROBABILITY))
        if outputs.shape[1] == 1:  # the log odds of the second
            outputs = outputs * np.array([-0.5, 0.5])
        return self.scale * outputs[:, self.order]

    def curved(self, outputs: Floats) -> tuple[Floats, Floats]:
        """The `locations` and `curvatures` of `Posterior.fit`."""
        logits, classes = self.logits(outputs), len(self.order)
        spread = np.maximum(1 - (_softmax(logits) ** 2).sum(axis=1), _LEAST_PROBABILITY)
        return logits @ linalg.helmert(classes).T, spread / (classes - 1)

    @staticmethod
    def flattening(variances: Floats) -> Floats:
        """k. The log odds of two classes have twice the variance of one direction."""
        return np.sqrt(1 + np.pi / 4 * variances)

    def __call__(self, outputs: Floats, variances: Floats) -> Floats:
        """[draw, row, class]"""
        logits = self.logits(outputs)
        wanted = _softmax(logits / self.flattening(variances))
        drawn = _softmax(logits + self.draws[:, None] * np.sqrt(variances))
        # So few draws miss that mean. Each gives up its share of a class's excess to the classes
        # that fell short: the rounding of Altschuler, Weed and Rigollet (2017).
        mean = _positive(drawn.mean(axis=0))
        excess, lack = np.maximum(mean - wanted, 0), np.maximum(wanted - mean, 0)
        given = (drawn * (excess / mean)).sum(axis=2, keepdims=True)
        kept = drawn * (np.minimum(wanted, mean) / mean)
        return np.log(_positive(kept + given * (lack / _positive(lack.sum(axis=1, keepdims=True)))))


@dataclass(frozen=True)
class ValueHead:
    """From a regressor's mean, and perhaps its spread, to draws of a mean and a log noise."""

    transform: TargetTransform
    noise: Noise
    draws: Floats  # [draw, 1]

    def means(self, outputs: Floats) -> Floats:
        """[row, 1] standardised."""
        return (outputs[:, :1].astype(np.float64) - self.transform.center) / self.transform.scale

    def log_stds(self, outputs: Floats) -> Floats:
        """[row, 1]"""
        return np.clip(self.noise.log_stds(outputs[:, -1:].astype(np.float64)), *_LOG_STDS)

    def curved(self, outputs: Floats) -> tuple[Floats, Floats]:
        """The `locations` and `curvatures` of `Posterior.fit`."""
        return self.means(outputs), np.exp(-2 * self.log_stds(outputs)[:, 0])

    def __call__(self, outputs: Floats, variances: Floats) -> Floats:
        """[draw, row, 2]"""
        means = self.means(outputs) + self.draws[:, None] * np.sqrt(variances)
        both: Floats = means * np.array([1.0, 0.0]) + self.log_stds(outputs) * np.array([0.0, 1.0])
        return both


Head: TypeAlias = ClassHead | ValueHead


@dataclass(frozen=True)
class Tail:
    """All that `wrap` puts behind a network."""

    head: Head
    posterior: Posterior
    moments: Floats | None  # [2, feature] where the features are raw columns
    stripped: str | None  # the network's last operator, if the head reads from before it

    def __call__(
        self, outputs: Floats, features: Floats, variances: Floats | None = None
    ) -> tuple[Array, Floats]:
        """The components [draw, row, output], and the features as the posterior reads them."""
        features = standardised(features, self.moments)
        variances = self.posterior(features) if variances is None else variances
        return self.head(outputs, variances).astype(np.float32), features


def standardised(features: Floats, moments: Floats | None) -> Floats:
    """A gap becomes the mean."""
    if moments is None:
        return features
    return np.where(np.isnan(features), 0, (features - moments[0]) / moments[1])


def _positive(values: Floats) -> Floats:
    """Not by adding `TINY`, which ONNX Runtime would take for adding 0."""
    return np.maximum(values, TINY)


def _softmax(logits: Floats) -> Floats:
    """Along the last axis."""
    odds = np.exp(logits - logits.max(axis=logits.ndim - 1, keepdims=True))
    probabilities: Floats = odds / odds.sum(axis=logits.ndim - 1, keepdims=True)
    return probabilities
