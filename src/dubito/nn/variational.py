"""Bayes by Backprop (Blundell et al., 2015) with local reparameterisation."""

import math
from abc import ABC, abstractmethod
from typing import Self, final

import torch
from torch import Tensor, nn

from dubito.nn.inputs import default_device
from dubito.nn.linear import Linear, affine, corner

_NO_SPREAD = -20.0  # a log standard deviation whose square is still a float32


class Variational(nn.Module, ABC):
    """A layer with a posterior over its weights."""

    @abstractmethod
    def kl(self) -> Tensor:
        """KL(posterior || prior), summed over all its weights."""


def total_kl(module: nn.Module) -> Tensor:
    """The sum of KL(posterior || prior) over every variational layer in `module`."""
    layers = (layer for layer in module.modules() if isinstance(layer, Variational))
    return sum((layer.kl() for layer in layers), start=torch.zeros(()))


@final
class VariationalLinear(Variational):
    """A linear layer with an independent Gaussian posterior over each weight and bias.

    It samples in training and in evaluation mode alike: average several passes to predict.

    Args:
        in_features: Width of the input.
        out_features: Width of the output.
        bias: Whether it has one.
        device: Of the parameters.
        dtype: Of the parameters.
        prior_std: Of the zero-mean Gaussian prior. The default is sqrt(2 / in_features).
        initial_std: Of the posterior at the start, as a share of `prior_std`.
        members: Independent layers side by side. Above 1, the input is [member, ..., in].
        gain: Standard deviation of the initial means, times sqrt(in_features).
        generator: Source of the initial means. The default is PyTorch's global one.

    Examples:
        >>> layer, x = VariationalLinear(3, 2), torch.ones(1, 3)
        >>> torch.equal(layer(x), layer(x))
        False
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        prior_std: float | None = None,
        initial_std: float = 0.05,
        members: int = 1,
        gain: float = 1.0,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.prior_std, log_std = prior_and_initial_log_std(in_features, prior_std, initial_std)
        self.mean = Linear(
            in_features, out_features, members=members, gain=gain, generator=generator
        )
        self.weight_log_std = nn.Parameter(torch.full_like(self.mean.weight, log_std))
        self.bias_log_std = nn.Parameter(torch.full_like(self.mean.bias, log_std))
        self.in_features, self.out_features, self.has_bias = in_features, out_features, bias
        if not bias:  # it is then a constant 0
            zeros = self.mean.bias.detach()
            del self.mean.bias, self.bias_log_std
            self.mean.register_buffer("bias", zeros)
            self.register_buffer("bias_log_std", zeros + _NO_SPREAD)
        self.to(device=device, dtype=dtype)

    @classmethod
    def from_layer(
        cls, layer: nn.Linear, *, prior_std: float | None = None, initial_std: float = 0.05
    ) -> Self:
        """A layer whose means are the weights of `layer`. The prior is at least as wide as they."""
        weight, bias = layer.weight.detach(), layer.bias
        variational = cls(
            *(layer.in_features, layer.out_features, bias is not None, weight.device, weight.dtype),
            prior_std=prior_std_around(weight) if prior_std is None else prior_std,
            initial_std=initial_std,
            generator=torch.Generator(default_device()),  # its draws are overwritten
        )
        variational.mean.weight.data[:] = weight.T
        variational.mean.bias.data[:] = 0 if bias is None else bias.detach()
        return variational

    def forward(self, x: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """[..., in] -> [..., out], as if each row had drawn its own weights."""
        if x.shape[-1] != self.mean.weight.shape[1]:
            raise ValueError(
                f"The input's last axis must be {self.mean.weight.shape[1]} long, "
                f"but its shape is {tuple(x.shape)}."
            )
        return self.sample_outputs(x, None, generator)

    def sample_outputs(
        self, x: Tensor, width: int | None, generator: torch.Generator | None
    ) -> Tensor:
        """`forward`, for the layer or for a narrower corner of it."""
        # Local reparameterisation: Kingma, Salimans and Welling (2015), equation 6.
        stds = corner(self.weight_log_std.exp(), self.bias_log_std.exp(), x.shape[-1], width)
        mean = self.mean(x, width=width)
        variance = affine(x.square(), *(std.square() for std in stds))
        noise = torch.empty_like(variance).normal_(generator=generator)
        return torch.addcmul(mean, variance.sqrt(), noise)

    def sample_weights(
        self, draws: int, *, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Weights [member, draw, in, out] and biases [member, draw, 1, out]."""

        def sample(mean: Tensor, log_std: Tensor) -> Tensor:
            noise = mean.new_empty(len(mean), draws, *mean.shape[1:]).normal_(generator=generator)
            return mean[:, None] + log_std.exp()[:, None] * noise

        return (
            sample(self.mean.weight, self.weight_log_std),
            sample(self.mean.bias, self.bias_log_std),
        )

    def kl(self, fan_in: int | None = None, width: int | None = None) -> Tensor:
        """KL(posterior || prior), summed over all parameters or over a corner of them."""
        weights, biases = (..., slice(fan_in), slice(width)), (..., slice(width))
        of_weights = gaussian_kl(
            self.mean.weight[weights], self.weight_log_std[weights], self.prior_std
        )
        of_biases = gaussian_kl(self.mean.bias[biases], self.bias_log_std[biases], self.prior_std)
        return of_weights + of_biases if self.has_bias else of_weights


def gaussian_kl(mean: Tensor, log_std: Tensor, prior_std: float) -> Tensor:
    """KL(N(mean, std) || N(0, prior_std)), summed."""
    log_ratio = 2 * (log_std - math.log(prior_std))  # of the variances
    return 0.5 * (log_ratio.exp() + (mean / prior_std).square() - 1 - log_ratio).sum()


def prior_std_around(weight: Tensor) -> float:
    """The usual one for a `weight` [out, in, ...], unless that has grown larger in training."""
    return math.sqrt(max(2 / weight[0].numel(), float(weight.detach().square().mean())))


def prior_and_initial_log_std(
    fan_in: int, prior_std: float | None, initial_std: float
) -> tuple[float, float]:
    """The prior's standard deviation, and the log of the posterior's at the start."""
    prior_std = math.sqrt(2 / fan_in) if prior_std is None else prior_std
    if prior_std <= 0 or initial_std <= 0:
        raise ValueError(
            f"prior_std and initial_std must be above 0, but are {prior_std} and {initial_std}."
        )
    return prior_std, math.log(initial_std * prior_std)
