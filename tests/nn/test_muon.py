import pytest
import torch

from dubito.nn.muon import Muon, orthogonalised


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_singular_vectors_stay_and_singular_values_come_near_one(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    matrices[1] *= 1e-4
    u, _, v = torch.linalg.svd(matrices, full_matrices=False)
    inner = u.mT @ orthogonalised(matrices) @ v.mT
    values = inner.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(inner, values.diag_embed(), atol=1e-4, rtol=0)
    assert 0.65 < values.min() < values.max() < 1.25


def test_a_gradient_of_low_rank_is_not_blown_up():
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(1, n, 2, generator=generator) for n in (256, 2304))
    values = torch.linalg.svdvals(orthogonalised(left @ right.mT))[0]
    assert 0.6 < values[1] <= values[0] < 1.3
    assert values[2] < 0.01


def test_it_descends_and_leaves_alone_a_weight_with_no_gradient():
    goal = torch.randn(2, 4, 3, 3, 3, generator=torch.Generator().manual_seed(0))
    weight, idle = torch.zeros_like(goal, requires_grad=True), goal.clone().requires_grad_()
    optimiser = Muon([weight, idle], rate=0.05, weight_decay=0.01)
    for _ in range(200):
        optimiser.zero_grad()
        (weight - goal).square().sum().backward()
        optimiser.step()
    assert (weight - goal).abs().max() < 0.1
    assert idle.equal(goal)
