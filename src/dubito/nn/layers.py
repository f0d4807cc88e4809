"""The layers with fixed weights from which dubito's own networks are built.

`Linear` and `Conv` hold `members` independent layers and run them in one operation. Each can also
run a corner of its weights as a narrower layer, which is how a search's candidates share weights.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Self, final

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional


@final
class Linear(nn.Module):
    """`members` affine maps, applied as one batched product."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        members: int = 1,
        gain: float = 1.0,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        noise = torch.randn(members, in_features, out_features, generator=generator)
        self.weight = nn.Parameter(noise * gain / in_features**0.5)  # [member, in, out]
        self.bias = nn.Parameter(torch.zeros(members, 1, out_features))

    def forward(self, x: Tensor, *, width: int | None = None) -> Tensor:
        """[member, ..., in] -> [member, ..., out]. A lone member takes `x` of any shape."""
        return self.affine(x, *self.corner(self.weight, self.bias, x.shape[-1], width))

    @staticmethod
    def corner(weight: Tensor, bias: Tensor, fan_in: int, width: int | None) -> list[Tensor]:
        """The parameters of a narrower layer, scaled so that its outputs keep their variance."""
        if fan_in < weight.shape[1]:
            weight = weight[:, :fan_in] * (weight.shape[1] / fan_in) ** 0.5
        if width is not None and width < weight.shape[2]:
            weight, bias = weight[..., :width], bias[..., :width]
        return [weight, bias]

    @staticmethod
    def affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Each member's map on its own slice of `x`."""
        flat = x.reshape(len(weight), -1, x.shape[-1])
        return torch.baddbmm(bias, flat, weight).view(*x.shape[:-1], weight.shape[-1])


@final
class Conv(nn.Module):
    """`members` convolutions without bias, as the groups of one."""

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
        return self.convolve(x, self.corner(self.weight, x.shape[1] // self.members, width, kernel))

    @staticmethod
    def corner(weight: Tensor, fan_in: int | None, width: int | None, kernel: int | None) -> Tensor:
        """The first channels and the middle of the kernel, of [member, out, in, kernel, kernel]."""
        margin = (weight.shape[-1] - kernel) // 2 if kernel else 0
        middle = slice(margin, weight.shape[-1] - margin)
        return weight[:, :width, :fan_in, middle, middle]

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """With this layer's stride and padding."""
        weight = weight.flatten(0, 1)
        padding, stride = self.padded * (weight.shape[-1] // 2), self.stride
        if weight.shape[-1] == 1:
            # With AVX2, the gradient of a strided 1x1 kernel on under 8 channels corrupts memory.
            x, stride = x[:, :, ::stride, ::stride], 1
        # PyTorch trains fastest in this layout. `contiguous` would leave a lone channel as it is.
        x = x.to(memory_format=torch.channels_last)
        precision: AbstractContextManager[object] = nullcontext()
        if min(x.shape[2:]) == 1:
            # On processors with avx512_bf16, PyTorch's bfloat16 kernel gives a wrong weight
            # gradient where a strided kernel overhangs a map of one pixel.
            x, precision = x.to(weight.dtype), torch.autocast(x.device.type, enabled=False)
        with precision:
            return functional.conv2d(x, weight, None, stride, padding, groups=self.members)


@final
class Norm(nn.Module):
    """Batch norm over as many of its channels as the input has."""

    EPSILON = 1e-5

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(channels))
        self.shift = nn.Parameter(torch.zeros(channels))
        self.running_mean = nn.Buffer(torch.zeros(channels))
        self.running_var = nn.Buffer(torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        parts = (self.running_mean, self.running_var, self.scale, self.shift)
        mean, variance, scale, shift = (part[: x.shape[1]] for part in parts)
        training = self.training and x.numel() > x.shape[1]  # one value has no statistics
        return functional.batch_norm(x, mean, variance, scale, shift, training, eps=self.EPSILON)

    def folded(self) -> tuple[Tensor, Tensor]:
        """The scale and shift [channel] that it amounts to after training."""
        scale = self.scale / torch.sqrt(self.running_var + self.EPSILON)
        return scale, self.shift - scale * self.running_mean


@final
class ChannelDropout(nn.Module):
    """Monte Carlo dropout. Once frozen, it has a fixed mask for each draw."""

    masks: Tensor | None  # [draw, channel, 1, ...]

    def __init__(self, rate: float, channels: int, spatial_axes: int) -> None:
        super().__init__()
        self.rate, self.shape = rate, (channels, *[1] * spatial_axes)
        self.register_buffer("masks", None)

    def forward(
        self, x: Tensor, generator: torch.Generator | None, draw: int | None = None
    ) -> Tensor:
        """Frozen, it applies the mask of that `draw`, or else all of them along the channels."""
        if self.masks is None:
            if not (self.rate and generator):
                return x
            return dropout(x, self.rate, generator, spatial_axes=len(self.shape) - 1)
        if draw is not None:
            return x * self.masks[draw]
        masks = self.masks.flatten(0, 1)
        return tiled(x, len(masks)) * masks

    def frozen(self, draws: int, generator: torch.Generator) -> Self:
        if self.rate:
            self.masks = dropout_mask((draws, *self.shape), self.rate, generator)
        return self


def float_buffer(values: ArrayLike) -> Tensor:
    """A float32 copy that a module keeps as a buffer."""
    return nn.Buffer(torch.tensor(values, dtype=torch.float32))


def index_buffer(values: ArrayLike) -> Tensor:
    """An int64 copy that a module keeps as a buffer."""
    return nn.Buffer(torch.tensor(values, dtype=torch.int64))


def tiled(x: Tensor, channels: int) -> Tensor:
    """Maps [row, channel, h, w], repeated until they have so many channels."""
    return x if x.shape[1] == channels else x.repeat(1, channels // x.shape[1], 1, 1)


def activation(name: str) -> Callable[[Tensor], Tensor]:
    """The function behind one of `architecture.ACTIVATIONS`."""
    function: Callable[[Tensor], Tensor] = getattr(functional, name)
    return function


def dropout_mask(shape: Sequence[int], rate: float, generator: torch.Generator) -> Tensor:
    """Zero with probability `rate`, and of mean 1."""
    return (torch.rand(tuple(shape), generator=generator) >= rate) / (1 - rate)


def dropout(x: Tensor, rate: float, generator: torch.Generator, spatial_axes: int = 0) -> Tensor:
    """The last `spatial_axes` share a mask, so that a convolution loses whole channels."""
    return x * dropout_mask(x.shape[: x.ndim - spatial_axes] + (1,) * spatial_axes, rate, generator)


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
