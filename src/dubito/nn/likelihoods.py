"""What a network's outputs say about a target. Classification and regression differ only here."""

import math
from dataclasses import dataclass
from typing import Any, Protocol, final

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Gamma, kl_divergence

from dubito.arrays import Array
from dubito.data.targets import Labels, Target
from dubito.predictive.classification import Classification
from dubito.predictive.gaussian import Regression, TargetTransform
from dubito.predictive.histogram import LOG_SCALE_RANGE, Bins, HistogramRegression, basis_of
from dubito.predictive.rates import Claims, Portfolio, RateRegression
from dubito.predictive.task import Task
from dubito.predictive.value_task import UNBOUNDED, Bounds

LOG_STD_RANGE = (-7.0, 4.0)
"""Bounds on the noise, in standardised units. They keep a spike on one value finite."""

_UNCHANGED = TargetTransform(0.0, 1.0)


class Likelihood(Protocol):
    """`outputs` is [..., row, output] and `targets` is [row] throughout.

    For a number, the encoded target is about standardised. The first output is its location, the
    last is its log standard deviation, and any between them may be left at 0.
    """

    @property
    def n_outputs(self) -> int: ...

    @property
    def n_scales(self) -> int:
        """How many of the last outputs are log standard deviations."""

    def task(self, target: Target) -> Task[Any]:
        """What reads the same outputs in NumPy, to calibrate and to answer."""

    def encode(self, targets: Array) -> Tensor:
        """A `TrainingSet`'s targets, as `log_prob` takes them."""

    def log_prob(self, outputs: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """[..., row]. A `temperature` above 1 widens each distribution."""

    def kl(self, teacher: Tensor, outputs: Tensor, temperature: float = 1.0) -> Tensor:
        """[..., row] KL(teacher || outputs), between the distributions that they stand for."""

    def prediction(self, outputs: Tensor) -> Tensor:
        """[..., row, value]: the quantity whose variance over draws is epistemic."""

    def beta_weights(self, outputs: Tensor, beta: float) -> Tensor | float:
        """[..., row] of beta-NLL, with mean 1. They stop hard rows from passing for noise."""

    def marginal_log_prob(self, outputs: Tensor) -> Tensor:
        """[..., row] the expected log-probability of a target that ignores the inputs."""


@final
@dataclass(frozen=True)
class Categorical:
    """Outputs are class logits."""

    n_outputs: int
    n_scales: int = 0

    def task(self, target: Target) -> Classification:
        assert isinstance(target, Labels)
        return Classification(target.classes, grades=target.grades)

    def encode(self, targets: Array) -> Tensor:
        return torch.as_tensor(targets.astype(np.int64))

    def log_prob(self, outputs: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        # The softmax is many times faster over a short axis when that axis is not the last.
        log_probs = (outputs.transpose(-1, -2) / temperature).log_softmax(-2)  # [..., class, row]
        return log_probs.gather(-2, targets.expand(*outputs.shape[:-2], 1, -1)).squeeze(-2)

    def kl(self, teacher: Tensor, outputs: Tensor, temperature: float = 1.0) -> Tensor:
        log_p, log_q = (
            (logits.transpose(-1, -2) / temperature).log_softmax(-2)
            for logits in (teacher, outputs)
        )
        return (log_p.exp() * (log_p - log_q)).sum(-2)

    def prediction(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def beta_weights(self, outputs: Tensor, beta: float) -> float:
        return 1.0

    def marginal_log_prob(self, outputs: Tensor) -> Tensor:
        return outputs.log_softmax(-1).mean(-1)


@final
@dataclass(frozen=True)
class Gaussian:
    """Outputs are a mean and a log standard deviation."""

    transform: TargetTransform = _UNCHANGED
    bounds: Bounds = UNBOUNDED
    n_outputs: int = 2
    n_scales: int = 1

    def task(self, target: Target) -> Regression:
        return Regression(self.transform, bounds=self.bounds)

    def encode(self, targets: Array) -> Tensor:
        return torch.as_tensor(self.transform.forward(targets).astype(np.float32))

    def log_prob(self, outputs: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        mean, log_std = outputs.unbind(-1)
        log_std = log_std.clamp(*LOG_STD_RANGE) + math.log(temperature)
        standardised = (targets - mean) * torch.exp(-log_std)
        return -0.5 * standardised.square() - log_std - 0.5 * math.log(2 * math.pi)

    def kl(self, teacher: Tensor, outputs: Tensor, temperature: float = 1.0) -> Tensor:
        log_p, log_q = (each[..., 1].clamp(*LOG_STD_RANGE) for each in (teacher, outputs))
        gap = (teacher[..., 0] - outputs[..., 0]) * torch.exp(-log_q) / temperature
        return log_q - log_p + 0.5 * (torch.exp(2 * (log_p - log_q)) + gap.square() - 1)

    def prediction(self, outputs: Tensor) -> Tensor:
        return outputs[..., :1]

    def mean(self, outputs: Tensor, temperature: float) -> Tensor:
        """[..., row] in the target's units."""
        center, scale, knee = self.transform.center, self.transform.scale, self.transform.knee
        location = center + scale * outputs[..., 0]
        std = scale * temperature * outputs[..., 1].exp()
        return location if knee is None else knee * location.sinh() * (std.square() / 2).exp()

    def beta_weights(self, outputs: Tensor, beta: float) -> Tensor:
        # Seitzer, Tavakoli, Antic and Martius (2022). Each row counts variance ** beta.
        weights = torch.exp(2 * beta * outputs[..., 1].detach().clamp(*LOG_STD_RANGE))
        return weights / weights.mean(-1, keepdim=True)

    def marginal_log_prob(self, outputs: Tensor) -> Tensor:
        # Targets are standardised, and -1 and 1 give the same expectation as N(0, 1).
        ones = torch.ones(outputs.shape[-2])
        expected = (self.log_prob(outputs, ones) + self.log_prob(outputs, -ones)) / 2
        # A sharp answer is unboundedly wrong here, and must not drown the labelled rows.
        return -torch.log1p(-expected)


@final
@dataclass(frozen=True)
class Histogram:
    """Outputs are a location, a logit for each spike, and a log scale, in normal scores.

    `dubito.predictive.histogram` has the formula. A target is encoded as the score of its bin.
    """

    bins: Bins
    bounds: Bounds = UNBOUNDED
    n_scales: int = 1

    @property
    def n_outputs(self) -> int:
        return 2 + len(self.bins.spikes)

    def task(self, target: Target) -> HistogramRegression:
        return HistogramRegression(self.bins, bounds=self.bounds)

    def encode(self, targets: Array) -> Tensor:
        return torch.as_tensor(self.bins.scores[self.bins.locate(targets)].astype(np.float32))

    def log_prob(self, outputs: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        scores = self.bins.scores
        between = _constant((scores[1:] + scores[:-1]) / 2, targets)
        positions = (targets > between[:, None]).sum(0).expand(*outputs.shape[:-2], 1, -1)
        return self._log_probs(outputs, temperature).gather(-2, positions).squeeze(-2)

    def kl(self, teacher: Tensor, outputs: Tensor, temperature: float = 1.0) -> Tensor:
        log_p, log_q = (self._log_probs(each, temperature) for each in (teacher, outputs))
        return (log_p.exp() * (log_p - log_q)).sum(-2)

    def prediction(self, outputs: Tensor) -> Tensor:
        return (_constant(self.bins.scores, outputs) @ self._log_probs(outputs).exp())[..., None]

    def mean(self, outputs: Tensor, temperature: float, shifts: Tensor | float = 0.0) -> Tensor:
        """[..., row] in the target's units. Calibration's `shifts` [bin, 1] add to the logits."""
        logits = self._log_probs(outputs, temperature) + shifts
        return _constant(self.bins.means, outputs) @ logits.softmax(-2)

    def beta_weights(self, outputs: Tensor, beta: float) -> float:
        return 1.0

    def marginal_log_prob(self, outputs: Tensor) -> Tensor:
        # As for the Gaussian, a sharp answer must not drown the labelled rows.
        return -torch.log1p(-_constant(self.bins.shares, outputs) @ self._log_probs(outputs))

    def _log_probs(self, outputs: Tensor, temperature: float = 1.0) -> Tensor:
        """[..., bin, row]"""
        location, spikes, log_scale = outputs.transpose(-1, -2).tensor_split([1, -1], dim=-2)
        precision = torch.exp(-2 * log_scale.clamp(*LOG_SCALE_RANGE))
        tilts = torch.cat([location * precision, spikes, precision - 1], dim=-2) / temperature**2
        basis, base = basis_of(self.bins).T, np.log(self.bins.shares)[:, None]
        return (_constant(basis, outputs) @ tilts + _constant(base, outputs)).log_softmax(-2)


@final
@dataclass(frozen=True)
class Rate:
    """A count or an amount at each row's exposure, which the network passes on as an output.

    `dubito.predictive.rates` has the formula. A target is encoded over the portfolio's mean, so
    the first output is the logarithm of its mean at an exposure of 1.
    """

    portfolio: Portfolio

    @property
    def n_outputs(self) -> int:
        return self.portfolio.outputs

    @property
    def n_scales(self) -> int:
        return self.portfolio.n_scales

    def task(self, target: Target) -> RateRegression:
        return RateRegression(self.portfolio, bounds=(0.0, None))

    def encode(self, targets: Array) -> Tensor:
        return torch.as_tensor((targets / self.portfolio.mean).astype(np.float32))

    def log_prob(self, outputs: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        claims = self._claims(outputs, outputs[..., 1].detach(), temperature)
        logs: Tensor = claims.log_prob(self.portfolio.mean * targets.double())
        return logs.to(outputs.dtype)

    def kl(self, teacher: Tensor, outputs: Tensor, temperature: float = 1.0) -> Tensor:
        """At a usual exposure. For a count it is exact only if the two have one frailty."""
        p, q = (self._claims(each, torch.ones(()), temperature) for each in (teacher, outputs))
        if self.portfolio.is_count:
            shape, ratio = 1 / p.frailty, p.variance / (q.frailty + 1 / p.mean)
            total = p.mean * torch.log(p.mean / q.mean) + (ratio - 1 - ratio.log()) / 2
            total = total + (p.mean + shape) * torch.log1p((q.mean - p.mean) / (p.mean + shape))
        else:
            gammas = [Gamma(k, k / mean, validate_args=False) for _, mean, k in (p.gamma, q.gamma)]
            of_amount = torch.log(p.gamma[0] / q.gamma[0]) + kl_divergence(*gammas)
            total = p.log_none.exp() * (p.log_none - q.log_none) + p.gamma[0] * of_amount
        divergence: Tensor = total.to(outputs.dtype)
        return divergence

    def prediction(self, outputs: Tensor) -> Tensor:
        return outputs[..., :1]

    def mean(self, outputs: Tensor, temperature: float) -> Tensor:
        """[..., row] in the target's units."""
        means: Tensor = self._claims(outputs, outputs[..., 1], temperature).mean
        return means.to(outputs.dtype)

    def beta_weights(self, outputs: Tensor, beta: float) -> float:
        return 1.0

    def marginal_log_prob(self, outputs: Tensor) -> Tensor:
        return -torch.log1p(self.kl(torch.zeros_like(outputs), outputs))

    def _claims(self, outputs: Tensor, exposure: Tensor, temperature: float) -> Claims:
        """In float64, since the log-gamma functions of a slight frailty nearly cancel."""
        location, _, *others = outputs.double().unbind(-1)
        scales = [scale + math.log(temperature) for scale in others[-self.n_scales :]]
        parts = [location, exposure.double(), *others[: -self.n_scales], *scales]
        return self.portfolio.claims(parts, torch)


def _constant(values: Array, like: Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=like.dtype, device=like.device)
