"""An affine map that can stand for several networks at once, and for narrower ones."""

from typing import final

import torch
from torch import Tensor, nn


@final
class Linear(nn.Module):
    """`members` independent affine maps, applied as one batched product.

    A narrower input, or a `width`, selects the top left corner of the weights. That is how all
    the candidates of a search share one network.
    """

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
        """[member, ..., in] -> [member, ..., out]"""
        return affine(x, *corner(self.weight, self.bias, x.shape[-1], width))


def corner(weight: Tensor, bias: Tensor, fan_in: int, width: int | None) -> tuple[Tensor, Tensor]:
    """The parameters of a narrower layer, scaled so that its outputs keep their variance."""
    if fan_in < weight.shape[1]:
        weight = weight[:, :fan_in] * (weight.shape[1] / fan_in) ** 0.5
    if width is not None and width < weight.shape[2]:
        weight, bias = weight[..., :width], bias[..., :width]
    return weight, bias


def affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Each member's map on its own slice of `x`. A lone member takes `x` of any shape."""
    flat = x.reshape(len(weight), -1, x.shape[-1])
    return torch.baddbmm(bias, flat, weight).view(*x.shape[:-1], weight.shape[-1])
