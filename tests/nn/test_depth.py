import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dubito.nn import DepthPosterior, DepthUncertainty


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def posterior_of(probs):
    posterior = DepthPosterior(len(probs) - 1)
    posterior.logits.data = torch.tensor(probs).log()
    return posterior


@pytest.mark.parametrize(("prior", "ratio"), [("uniform", 1.0), ("decaying", 0.85)])
def test_the_elbo_is_a_lower_bound_that_is_tight_at_the_exact_posterior(prior, ratio):
    log_likelihood = -torch.rand(5, 12, dtype=torch.float64)
    unnormalised = ratio ** torch.arange(1.0, 6.0, dtype=torch.float64)
    joint = unnormalised / unnormalised.sum() * log_likelihood.exp().prod(1)
    evidence = joint.sum().log() / 12
    posterior = DepthPosterior(4, prior=prior).double()

    assert_close(posterior.marginal_likelihood(log_likelihood, 12), evidence)
    for _ in range(50):
        posterior.logits.data.normal_()
        assert posterior.elbo(log_likelihood, 12) < evidence
    posterior.set_exact(log_likelihood)
    assert_close(posterior.probs, joint / joint.sum())
    assert_close(posterior.elbo(log_likelihood, 12), evidence)


@pytest.mark.parametrize("skips", [True, False])
def test_one_pass_equals_each_depth_alone(skips):
    first, last = nn.Linear(3, 8), nn.Linear(8, 2)
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)]
    x = torch.randn(6, 3)
    outputs = DepthUncertainty(first, blocks, last, skips=skips)(x)
    assert len(outputs) == 5
    for depth, output in enumerate(outputs):
        hidden = first(x)
        for block in blocks[:depth]:
            hidden = block(hidden) + skips * hidden
        assert_close(output, last(hidden))


def test_adapters_lie_off_the_main_path():
    first, block, adapter, last = nn.Linear(3, 4), nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(6, 2)
    model = DepthUncertainty(first, [block], last, adapters=[adapter, nn.Identity()], skips=False)
    x = torch.randn(5, 3)
    assert_close(model(x), torch.stack([last(adapter(first(x))), last(block(first(x)))]))


@pytest.mark.parametrize(("rule", "depth"), [("mode", 4), ("mean", 3), ("near_max", 1)])
def test_pruning_rules(rule, depth):
    assert posterior_of([0.02, 0.29, 0.09, 0.1, 0.3, 0.2]).choose_depth(rule) == depth


def test_pruning_moves_the_deeper_mass_and_leaves_the_original():
    model = DepthUncertainty(nn.Linear(3, 4), [nn.Linear(4, 4) for _ in range(3)], nn.Linear(4, 1))
    model.posterior = posterior_of([0.1, 0.5, 0.3, 0.1])
    pruned, x = model.pruned("mode"), torch.randn(5, 3)
    assert_close(pruned.posterior.probs, torch.tensor([0.1, 0.9]))
    assert_close(pruned(x), model(x)[:2])
    assert (len(pruned.blocks), len(model.blocks)) == (1, 3)


def test_misuse_is_explained():
    with pytest.raises(ValueError, match="need 2 adapters"):
        DepthUncertainty(nn.Identity(), [nn.Identity()], nn.Identity(), adapters=[nn.Identity()])
    with pytest.raises(ValueError, match="skips=False"):
        DepthUncertainty(nn.Identity(), [nn.Linear(3, 1)], nn.Identity())(torch.zeros(2, 3))
