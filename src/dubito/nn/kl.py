"""The KL term of a whole model."""

import torch
from torch import Tensor, nn

from dubito.nn.convolution import VariationalConv2d
from dubito.nn.variational import VariationalLinear


def total_kl(module: nn.Module) -> Tensor:
    """The sum of KL(posterior || prior) over every variational layer in `module`."""
    layers = (m for m in module.modules() if isinstance(m, VariationalLinear | VariationalConv2d))
    return sum((layer.kl() for layer in layers), start=torch.zeros(()))
