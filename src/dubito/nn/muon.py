"""Muon (Jordan et al., 2024): momentum, with each layer's update made nearly orthogonal.

PyTorch's own takes only plain matrices and computes in bfloat16, which most CPUs emulate.
"""

from collections.abc import Iterable
from typing import final

import torch
from torch import Tensor

_MOMENTUM = 0.9
_QUINTIC = (3.4445, -4.7750, 2.0315)  # pushes every singular value into about 0.7 to 1.2
_ITERATIONS = 5


@final
class Muon(torch.optim.Optimizer):
    """For weights [member, out, ...]. Each member's is one matrix [out, the rest]."""

    def __init__(self, weights: Iterable[Tensor], rate: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(self._direction(weight, weight.grad), alpha=group["lr"])

    def _direction(self, weight: Tensor, gradient: Tensor) -> Tensor:
        state = self.state[weight]
        if not state:
            state["velocity"] = torch.zeros_like(weight)
        velocity = state["velocity"].mul_(_MOMENTUM).add_(gradient)
        ahead = gradient.add(velocity, alpha=_MOMENTUM)  # Nesterov's
        return orthogonalised(ahead.flatten(2)).reshape(weight.shape)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Roughly U V' for each U S V' of [matrix, row, column], by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:  # the Gram matrix below should be the smaller one
        return orthogonalised(matrices.mT).mT
    a, b, c = _QUINTIC
    x: Tensor = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    # Each step multiplies x by a polynomial in x x'. Kernels are wide, so x itself waits for the
    # product of them all.
    gram, product = x @ x.mT, None
    for left in reversed(range(_ITERATIONS)):
        step = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        step.diagonal(dim1=1, dim2=2).add_(a)
        product = step if product is None else step @ product
        if left:
            gram = step @ gram @ step
    assert product is not None
    return product @ x
