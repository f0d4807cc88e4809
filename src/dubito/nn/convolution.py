"""Convolutions, fixed and variational, that can stand for several networks or narrower ones."""

import copy
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Literal, Self, TypeAlias, final

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.nn.inputs import default_device
from dubito.nn.variational import (
    Variational,
    gaussian_kl,
    prior_and_initial_log_std,
    prior_std_around,
)

ConvNd: TypeAlias = nn.Conv1d | nn.Conv2d | nn.Conv3d


@final
class Conv(nn.Module):
    """`members` convolutions side by side along the channels.

    A narrower input, a `width` or a smaller `kernel` selects a corner of the weights.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int | Sequence[int],
        *,
        stride: int = 1,
        padded: bool = True,
        members: int = 1,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        if isinstance(kernel, int) and kernel % 2 == 0:
            raise ValueError(f"The kernel size must be odd, but is {kernel}.")
        self.stride, self.padded, self.members = stride, padded, members
        sides = (kernel, kernel) if isinstance(kernel, int) else kernel
        noise = torch.randn(members, out_channels, in_channels, *sides, generator=generator)
        self.weight = nn.Parameter(noise / math.sqrt(in_channels * math.prod(sides)))

    def forward(self, x: Tensor, width: int | None = None, kernel: int | None = None) -> Tensor:
        """[row, member * in, h, w] -> [row, member * out, h / stride, w / stride]"""
        return self.apply_weight(x, self.weight, width, kernel)

    def apply_weight(
        self, x: Tensor, weight: Tensor, width: int | None, kernel: int | None
    ) -> Tensor:
        """`forward`, with another tensor in place of the weights."""
        weight = corner(weight, x.shape[1] // self.members, width, kernel).flatten(0, 1)
        padding, stride = self.padded * (weight.shape[-1] // 2), self.stride
        if weight.shape[-1] == 1:
            # With AVX2, the gradient of a strided 1x1 kernel on under 8 channels corrupts memory.
            x, stride = x[:, :, ::stride, ::stride], 1
        precision: AbstractContextManager[object] = nullcontext()
        if min(x.shape[2:]) == 1:
            # On processors with avx512_bf16, PyTorch's bfloat16 kernel gives a wrong weight
            # gradient where a strided kernel overhangs a map of one pixel.
            x, precision = x.to(weight.dtype), torch.autocast(x.device.type, enabled=False)
        with precision:
            return functional.conv2d(x, weight, None, stride, padding, groups=self.members)


class VariationalConv(Variational):
    """A convolution of any kind, with an independent Gaussian posterior over each weight.

    `like` gives its shape, and is not kept. The other arguments are those of `VariationalLinear`.
    """

    def __init__(
        self,
        like: ConvNd,
        *,
        prior_std: float | None = None,
        initial_std: float = 0.05,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        outputs, inputs, *kernel = like.weight.shape
        fan_in, self.in_channels = inputs * math.prod(kernel), like.in_channels
        self.prior_std, log_std = prior_and_initial_log_std(fan_in, prior_std, initial_std)
        self.mean = Conv(inputs, outputs, kernel, stride=like.stride[0], generator=generator)
        self.weight_log_std = nn.Parameter(torch.full_like(self.mean.weight, log_std))
        self.bias = self.bias_log_std = None
        if like.bias is not None:
            self.bias = nn.Parameter(torch.zeros(outputs))
            self.bias_log_std = nn.Parameter(torch.full((outputs,), log_std))
        self._convolve = copy.deepcopy(like).to("meta")._conv_forward

    @classmethod
    def from_layer(
        cls, layer: ConvNd, *, prior_std: float | None = None, initial_std: float = 0.05
    ) -> Self:
        """A layer whose means are the weights of `layer`. The prior is at least as wide as they."""
        weight, variational = layer.weight.detach(), cls.__new__(cls)
        VariationalConv.__init__(
            variational,
            layer,
            prior_std=prior_std_around(weight) if prior_std is None else prior_std,
            initial_std=initial_std,
            generator=torch.Generator(default_device()),  # its draws are overwritten
        )
        variational.to(weight).mean.weight.data[:] = weight
        if variational.bias is not None and layer.bias is not None:
            variational.bias.data[:] = layer.bias.detach()
        return variational

    def forward(self, x: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """[row, in, ...] -> [row, out, ...], as if each position had drawn its own weights."""
        weight, log_std = self.mean.weight[0], self.weight_log_std[0]
        if x.ndim != weight.ndim or x.shape[1] != self.in_channels:
            sides = ", ".join("dhw"[2 - weight.ndim :])
            raise ValueError(
                f"The input must be [row, {self.in_channels}, {sides}], "
                f"but its shape is {tuple(x.shape)}."
            )
        of_bias = None if self.bias_log_std is None else torch.exp(2 * self.bias_log_std)
        variance = self._convolve(x.square(), torch.exp(2 * log_std), of_bias)
        return sampled(self._convolve(x, weight, self.bias), variance, generator)

    def sample_weights(self, draws: int, *, generator: torch.Generator | None = None) -> Tensor:
        """[draw, out, in, kernel, ...]"""
        mean = self.mean.weight
        noise = mean.new_empty(draws, *mean.shape[1:]).normal_(generator=generator)
        return mean + self.weight_log_std.exp() * noise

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
        initial_std: float = 0.05,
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
        variances = torch.exp(2 * self.weight_log_std)
        variance = self.mean.apply_weight(x.square(), variances, width, kernel)
        return sampled(self.mean.forward(x, width, kernel), variance, generator)

    def kl(
        self, fan_in: int | None = None, width: int | None = None, kernel: int | None = None
    ) -> Tensor:
        """KL(posterior || prior), summed over all weights or over a corner of them."""
        if not (fan_in or width or kernel):
            return super().kl()
        mean, log_std = (
            corner(part, fan_in, width, kernel) for part in (self.mean.weight, self.weight_log_std)
        )
        return gaussian_kl(mean, log_std, self.prior_std)


def sampled(mean: Tensor, variance: Tensor, generator: torch.Generator | None) -> Tensor:
    """Local reparameterisation: Kingma, Salimans and Welling (2015), equation 6."""
    noise = torch.empty_like(variance).normal_(generator=generator)
    # A patch of zeros has no variance, where the square root has no slope.
    return mean + (variance + 1e-10).sqrt() * noise


@final
class Norm(nn.Module):
    """Batch norm over as many of its channels as the input has."""

    running_mean: Tensor
    running_var: Tensor

    EPSILON = 1e-5

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(channels))
        self.shift = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        parts = (self.running_mean, self.running_var, self.scale, self.shift)
        mean, variance, scale, shift = (part[: x.shape[1]] for part in parts)
        training = self.training and x.numel() > x.shape[1]  # one value has no statistics
        return functional.batch_norm(x, mean, variance, scale, shift, training, eps=self.EPSILON)

    def folded(self) -> tuple[Tensor, Tensor]:
        """The scale and shift [channel] that it amounts to after training."""
        scale = self.scale / torch.sqrt(self.running_var + self.EPSILON)
        return scale, self.shift - scale * self.running_mean


def corner(weight: Tensor, fan_in: int | None, width: int | None, kernel: int | None) -> Tensor:
    """The first channels, and the middle of the kernel, of [member, out, in, kernel, kernel]."""
    margin = (weight.shape[-1] - kernel) // 2 if kernel else 0
    middle = slice(margin, weight.shape[-1] - margin)
    return weight[:, :width, :fan_in, middle, middle]


def mixed_precision(device: torch.device, *, training: bool) -> AbstractContextManager[object]:
    """Convolutions inside it train in bfloat16. Weights, losses and evaluation keep float32."""
    if training and has_bfloat16(device):
        return torch.autocast(device.type, torch.bfloat16)
    return nullcontext()


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in it. Emulating it would be slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu" or not hasattr(torch.cpu, "get_capabilities"):  # an older PyTorch
        return False
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
