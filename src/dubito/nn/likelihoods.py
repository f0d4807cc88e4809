"""What a network's outputs say about a target. Classification and regression differ only here."""

import math
from dataclasses import dataclass
from typing import Protocol, final

import numpy as np
import torch
from torch import Tensor

from dubito.arrays import Array
from dubito.predictive.transform import TargetTransform

LOG_STD_RANGE = (-7.0, 4.0)
"""Bounds on the noise, in standardised units. They keep a spike on one value finite."""

_UNCHANGED = TargetTransform(0.0, 1.0)


class Likelihood(Protocol):
    """`outputs` is [..., row, output] and `targets` is [row] throughout."""

    @property
    def n_outputs(self) -> int: ...

    @property
    def n_scales(self) -> int:
        """How many of the last outputs are log standard deviations."""

    @property
    def transform(self) -> TargetTransform | None: ...

    def encode(self, targets: Array) -> Tensor:
        """A `TrainingSet`'s targets, as `log_prob` takes them."""

    def log_prob(self, outputs: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """[..., row]. A `temperature` above 1 widens each distribution."""

    def kl(self, teacher: Tensor, outputs: Tensor) -> Tensor:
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
    transform: None = None

    def encode(self, targets: Array) -> Tensor:
        return torch.as_tensor(targets.astype(np.int64))

    def log_prob(self, outputs: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        # The softmax is many times faster over a short axis when that axis is not the last.
        log_probs = (outputs.transpose(-1, -2) / temperature).log_softmax(-2)  # [..., class, row]
        return log_probs.gather(-2, targets.expand(*outputs.shape[:-2], 1, -1)).squeeze(-2)

    def kl(self, teacher: Tensor, outputs: Tensor) -> Tensor:
        log_p, log_q = (logits.transpose(-1, -2).log_softmax(-2) for logits in (teacher, outputs))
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
    n_outputs: int = 2
    n_scales: int = 1

    def encode(self, targets: Array) -> Tensor:
        return torch.as_tensor(self.transform.forward(targets).astype(np.float32))

    def log_prob(self, outputs: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        mean, log_std = outputs.unbind(-1)
        log_std = log_std.clamp(*LOG_STD_RANGE) + math.log(temperature)
        standardised = (targets - mean) * torch.exp(-log_std)
        return -0.5 * standardised.square() - log_std - 0.5 * math.log(2 * math.pi)

    def kl(self, teacher: Tensor, outputs: Tensor) -> Tensor:
        log_p, log_q = (each[..., 1].clamp(*LOG_STD_RANGE) for each in (teacher, outputs))
        gap = (teacher[..., 0] - outputs[..., 0]) * torch.exp(-log_q)
        return log_q - log_p + 0.5 * (torch.exp(2 * (log_p - log_q)) + gap.square() - 1)

    def prediction(self, outputs: Tensor) -> Tensor:
        return outputs[..., :1]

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
