"""Bayes by Backprop (Blundell et al., 2015): an independent Gaussian posterior over each weight.

The three formulas come first: `local_sample` trains, `weight_draws` freezes, and `gaussian_kl` is
the penalty. Every Bayesian layer uses them, in dubito's own networks and in the user's.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Self, TypeAlias, final

import numpy as np
import torch
from torch import Tensor, fx, nn

from dubito.nn.layers import Conv, Linear

ConvNd: TypeAlias = nn.Conv1d | nn.Conv2d | nn.Conv3d

INITIAL_STD = 0.05  # of a posterior, as a share of its prior's
_LEAST_VARIANCE = 1e-16  # an input of zeros gives none, and the square root has no slope there
_NO_SPREAD = -20.0  # a log standard deviation whose square is still a float32


def local_sample(
    affine: Callable[..., Tensor],
    x: Tensor,
    means: Sequence[Tensor],
    stds: Sequence[Tensor],
    generator: torch.Generator | None,
) -> Tensor:
    """`affine(x, *weights)`, as if each output had drawn its own weights."""
    # Local reparameterisation: Kingma, Salimans and Welling (2015), equation 6.
    variance = affine(x.square(), *(std.square() for std in stds))
    noise = torch.empty_like(variance)
    noise.as_strided([noise.numel()], [1]).normal_(generator=generator)  # slow in other layouts
    return affine(x, *means).addcmul(variance.clamp(min=_LEAST_VARIANCE).sqrt(), noise)


def weight_draws(
    mean: Tensor, log_std: Tensor, draws: int, generator: torch.Generator | None
) -> Tensor:
    """[draw, *mean.shape]"""
    return mean + log_std.exp() * mean.new_empty(draws, *mean.shape).normal_(generator=generator)


def gaussian_kl(mean: Tensor, log_std: Tensor, prior_std: float) -> Tensor:
    """KL(N(mean, std) || N(0, prior_std)), summed."""
    log_ratio = 2 * (log_std - math.log(prior_std))  # of the variances
    return 0.5 * (log_ratio.exp() + (mean / prior_std).square() - 1 - log_ratio).sum()


def prior_std_around(weight: Tensor) -> float:
    """The usual one for a `weight` [out, in, ...], unless that has grown larger in training."""
    return math.sqrt(max(2 / weight[0].numel(), float(weight.detach().square().mean())))


class Variational(nn.Module, ABC):
    """A layer with a posterior over its weights, and a zero-mean Gaussian prior."""

    def __init__(self, fan_in: int, prior_std: float | None, initial_std: float) -> None:
        super().__init__()
        self.prior_std = math.sqrt(2 / fan_in) if prior_std is None else prior_std
        if self.prior_std <= 0 or initial_std <= 0:
            raise ValueError(
                "prior_std and initial_std must be above 0, "
                f"but are {self.prior_std} and {initial_std}."
            )
        self._initial_log_std = math.log(initial_std * self.prior_std)

    @abstractmethod
    def kl(self) -> Tensor:
        """KL(posterior || prior), summed over all its weights."""

    def _log_std_for(self, mean: Tensor) -> nn.Parameter:
        return nn.Parameter(torch.full_like(mean, self._initial_log_std))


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
        initial_std: float = INITIAL_STD,
        members: int = 1,
        gain: float = 1.0,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(in_features, prior_std, initial_std)
        self.mean = Linear(
            in_features, out_features, members=members, gain=gain, generator=generator
        )
        self.weight_log_std = self._log_std_for(self.mean.weight)
        self.bias_log_std = self._log_std_for(self.mean.bias)
        self.in_features, self.out_features, self.has_bias = in_features, out_features, bias
        if not bias:  # it is then a constant 0
            zeros = self.mean.bias.detach()
            del self.mean.bias, self.bias_log_std
            self.mean.register_buffer("bias", zeros)
            self.register_buffer("bias_log_std", zeros + _NO_SPREAD)
        self.to(device=device, dtype=dtype)

    @classmethod
    def from_layer(
        cls, layer: nn.Linear, *, prior_std: float | None = None, initial_std: float = INITIAL_STD
    ) -> Self:
        """A layer whose means are the weights of `layer`. The prior is at least as wide as they."""
        weight, bias = layer.weight.detach(), layer.bias
        variational = cls(
            *(layer.in_features, layer.out_features, bias is not None, weight.device, weight.dtype),
            prior_std=prior_std_around(weight) if prior_std is None else prior_std,
            initial_std=initial_std,
            generator=torch.Generator(torch.get_default_device()),  # its draws are overwritten
        )
        variational.mean.weight.data[:] = weight.T
        variational.mean.bias.data[:] = 0 if bias is None else bias.detach()
        return variational

    def forward(self, x: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """[..., in] -> [..., out], as if each row had drawn its own weights."""
        if x.shape[-1] != self.in_features:
            raise ValueError(
                f"The input's last axis must be {self.in_features} long, "
                f"but its shape is {tuple(x.shape)}."
            )
        return self.sample_outputs(x, None, generator)

    def sample_outputs(
        self, x: Tensor, width: int | None, generator: torch.Generator | None
    ) -> Tensor:
        """`forward`, for the layer or for a narrower corner of it."""
        means = Linear.corner(self.mean.weight, self.mean.bias, x.shape[-1], width)
        stds = Linear.corner(self.weight_log_std.exp(), self.bias_log_std.exp(), x.shape[-1], width)
        return local_sample(Linear.affine, x, means, stds, generator)

    def sample_weights(
        self, draws: int, *, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Weights [member, draw, in, out] and biases [member, draw, 1, out]."""
        weights = weight_draws(self.mean.weight, self.weight_log_std, draws, generator)
        biases = weight_draws(self.mean.bias, self.bias_log_std, draws, generator)
        return weights.transpose(0, 1), biases.transpose(0, 1)

    def kl(self, fan_in: int | None = None, width: int | None = None) -> Tensor:
        """KL(posterior || prior), summed over all parameters or over a corner of them."""
        weights, biases = (..., slice(fan_in), slice(width)), (..., slice(width))
        of_weights = gaussian_kl(
            self.mean.weight[weights], self.weight_log_std[weights], self.prior_std
        )
        of_biases = gaussian_kl(self.mean.bias[biases], self.bias_log_std[biases], self.prior_std)
        return of_weights + of_biases if self.has_bias else of_weights


class VariationalConv(Variational):
    """A convolution of any kind, with an independent Gaussian posterior over each weight.

    `like` gives its shape, and is not kept. The other arguments are those of `VariationalLinear`.
    """

    def __init__(
        self,
        like: ConvNd,
        *,
        prior_std: float | None = None,
        initial_std: float = INITIAL_STD,
        generator: torch.Generator | None = None,
    ) -> None:
        outputs, inputs, *kernel = like.weight.shape
        super().__init__(inputs * math.prod(kernel), prior_std, initial_std)
        self.in_channels = like.in_channels
        self.mean = Conv(inputs, outputs, kernel, stride=like.stride[0], generator=generator)
        self.weight_log_std = self._log_std_for(self.mean.weight)
        self.bias = self.bias_log_std = None
        if like.bias is not None:
            self.bias = nn.Parameter(torch.zeros(outputs))
            self.bias_log_std = self._log_std_for(self.bias)
        self._convolve = copy.deepcopy(like).to("meta")._conv_forward

    @classmethod
    def from_layer(
        cls, layer: ConvNd, *, prior_std: float | None = None, initial_std: float = INITIAL_STD
    ) -> Self:
        """A layer whose means are the weights of `layer`. The prior is at least as wide as they."""
        weight, variational = layer.weight.detach(), cls.__new__(cls)
        VariationalConv.__init__(
            variational,
            layer,
            prior_std=prior_std_around(weight) if prior_std is None else prior_std,
            initial_std=initial_std,
            generator=torch.Generator(torch.get_default_device()),  # its draws are overwritten
        )
        variational.to(weight).mean.weight.data[:] = weight
        if variational.bias is not None and layer.bias is not None:
            variational.bias.data[:] = layer.bias.detach()
        return variational

    def forward(self, x: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """[row, in, ...] -> [row, out, ...], as if each position had drawn its own weights."""
        means, stds = [self.mean.weight[0]], [self.weight_log_std[0].exp()]
        if x.ndim != means[0].ndim or x.shape[1] != self.in_channels:
            sides = ", ".join("dhw"[2 - means[0].ndim :])
            raise ValueError(
                f"The input must be [row, {self.in_channels}, {sides}], "
                f"but its shape is {tuple(x.shape)}."
            )
        if self.bias is None or self.bias_log_std is None:
            return local_sample(partial(self._convolve, bias=None), x, means, stds, generator)
        means, stds = [*means, self.bias], [*stds, self.bias_log_std.exp()]
        return local_sample(self._convolve, x, means, stds, generator)

    def sample_weights(self, draws: int, *, generator: torch.Generator | None = None) -> Tensor:
        """[draw, out, in, kernel, ...]"""
        return weight_draws(self.mean.weight[0], self.weight_log_std[0], draws, generator)

    def kl(self) -> Tensor:
        """KL(posterior || prior), summed over all weights and biases."""
        total = gaussian_kl(self.mean.weight, self.weight_log_std, self.prior_std)
        if self.bias is None or self.bias_log_std is None:
            return total
        return total + gaussian_kl(self.bias, self.bias_log_std, self.prior_std)


@final
class VariationalConv2d(VariationalConv):
    """The counterpart of `nn.Conv2d`, with its arguments. It samples in evaluation mode too.

    Two defaults differ: it pads to keep the size, and has no bias since batch norm usually follows.
    The arguments after `dtype` are those of `VariationalLinear`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: str | int | tuple[int, int] | None = None,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = False,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        prior_std: float | None = None,
        initial_std: float = INITIAL_STD,
        generator: torch.Generator | None = None,
    ) -> None:
        if padding is None:
            high, wide = (np.multiply(dilation, np.subtract(kernel_size, 1)) // (2, 2)).tolist()
            padding = (high, wide)
        geometry = (kernel_size, stride, padding, dilation, groups, bias, padding_mode)
        like = nn.Conv2d(in_channels, out_channels, *geometry, device="meta")
        super().__init__(like, prior_std=prior_std, initial_std=initial_std, generator=generator)
        self.to(device=device, dtype=dtype)

    def sample_outputs(
        self, x: Tensor, width: int | None, kernel: int | None, generator: torch.Generator | None
    ) -> Tensor:
        """`forward` under the default geometry, for the layer or for a corner of it."""
        mean, log_std = self._corner(x.shape[1], width, kernel)
        return local_sample(self.mean.convolve, x, [mean], [log_std.exp()], generator)

    def kl(
        self, fan_in: int | None = None, width: int | None = None, kernel: int | None = None
    ) -> Tensor:
        """KL(posterior || prior), summed over all weights or over a corner of them."""
        if not (fan_in or width or kernel):
            return super().kl()
        return gaussian_kl(*self._corner(fan_in, width, kernel), self.prior_std)

    def _corner(self, *sizes: int | None) -> tuple[Tensor, Tensor]:
        return Conv.corner(self.mean.weight, *sizes), Conv.corner(self.weight_log_std, *sizes)


_COUNTERPARTS: dict[type, Any] = {
    nn.Linear: VariationalLinear,
    nn.Conv1d: VariationalConv,
    nn.Conv2d: VariationalConv2d,
    nn.Conv3d: VariationalConv,
}


def to_bayesian(
    network: nn.Module,
    last: int | None = 1,
    *,
    example: Tensor | None = None,
    prior_std: float | None = None,
    initial_std: float = INITIAL_STD,
) -> nn.Module:
    """A copy of `network` whose last linear layers and convolutions are variational.

    Each starts at its trained weights. Train the copy with `total_kl(copy) / rows` in its loss.

    Args:
        network: Any module. The projections inside `nn.MultiheadAttention` stay fixed.
        last: How many layers, counted back from the output; None for all.
        example: A batch of inputs, to find the order in which the layers run. Without it that is
            traced symbolically or, where that fails, taken to be the order of their definition.
        prior_std: Of the zero-mean Gaussian prior. By default it suits each layer's weights.
        initial_std: Of the posterior at the start, as a share of `prior_std`.

    Examples:
        >>> network = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> [type(layer).__name__ for layer in to_bayesian(network)]
        ['Linear', 'ReLU', 'VariationalLinear']
    """
    root = nn.Sequential(copy.deepcopy(network))  # so that a lone layer has a parent too
    layers = _in_running_order(root, example)
    last = len(layers) if last is None else last
    if not 1 <= last <= len(layers):
        raise ValueError(
            f"last must be from 1 to {len(layers)}, the number of linear layers and convolutions "
            f"that the network runs, but is {last}."
        )
    converted = {
        layer: _COUNTERPARTS[type(layer)].from_layer(
            layer, prior_std=prior_std, initial_std=initial_std
        )
        for layer in layers[-last:]
    }
    for name, module in list(root.named_modules(remove_duplicate=False)):
        if module in converted:
            root.set_submodule(name, converted[module])
        # Their fused paths would read the weights, and never call the layers.
        elif isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return root[0]


def _in_running_order(root: nn.Module, example: Tensor | None) -> list[nn.Module]:
    """The layers that can be converted, each at its last call."""
    layers = [module for module in root.modules() if type(module) in _COUNTERPARTS]
    if example is not None:
        twin, called = copy.deepcopy(root).eval(), list[nn.Module]()
        for layer, copied in zip(root.modules(), twin.modules(), strict=True):
            copied.register_forward_hook(lambda *_, layer=layer: called.append(layer))
        with torch.no_grad():
            twin(example)
    else:
        called = layers
        with suppress(Exception):  # the user's code may raise anything on a symbolic input
            nodes = fx.Tracer().trace(root).nodes
            leaves = (root.get_submodule(node.target) for node in nodes if node.op == "call_module")
            called = [module for leaf in leaves for module in leaf.modules()]
    return [layer for layer in dict.fromkeys(reversed(called)) if layer in layers][::-1]
