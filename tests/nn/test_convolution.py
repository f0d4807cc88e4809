import pytest
import torch
from torch.distributions import Normal, kl_divergence
from torch.nn import functional
from torch.testing import assert_close

from dubito.nn import VariationalConv2d, total_kl
from dubito.nn.layers import Conv


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.fixture
def layer(generator):
    layer = VariationalConv2d(2, 3, 3, stride=2, prior_std=0.7, generator=generator)
    layer.weight_log_std.data.uniform_(-2, -1, generator=generator)
    return layer.requires_grad_(False)


def test_kl_is_that_of_torch_distributions(layer):
    each = kl_divergence(Normal(layer.mean.weight, layer.weight_log_std.exp()), Normal(0.0, 0.7))
    assert_close(total_kl(layer), each.sum())
    assert_close(layer.kl(1, 2, 1), each[0, :2, 0, 1, 1].sum())


def test_local_reparameterisation_matches_sampled_weights(layer, generator):
    x, draws = torch.randn(1, 2, 5, 5, generator=generator), 40_000
    weights = layer.sample_weights(draws, generator=generator).flatten(0, 1)
    by_weights = functional.conv2d(x, weights, stride=2, padding=1).view(draws, 3, 3, 3)
    by_outputs = layer(x.expand(draws, -1, -1, -1), generator=generator)
    assert_close(by_outputs.mean(0), by_weights.mean(0), atol=0.04, rtol=0)
    assert_close(by_outputs.std(0), by_weights.std(0), atol=0, rtol=0.025)


def test_members_do_not_mix(generator):
    conv, x = Conv(2, 3, 3, members=2, generator=generator), torch.rand(4, 4, 6, 6)
    alone = [
        functional.conv2d(part, w, padding=1)
        for part, w in zip(x.chunk(2, 1), conv.weight, strict=True)
    ]
    assert_close(conv(x), torch.cat(alone, 1))


@pytest.mark.parametrize("channels", [1, 3, 6, 12])
@pytest.mark.parametrize("side", [7, 32])
def test_a_strided_projection_of_few_channels_has_the_right_gradient(channels, side):
    generator = torch.Generator().manual_seed(0)
    conv = Conv(channels, 8, 1, stride=2, generator=generator)
    x = torch.randn(24, channels, side, side, generator=generator)
    conv(x.contiguous(memory_format=torch.channels_last)).square().sum().backward()
    pixels = x[:, :, ::2, ::2].double().movedim(1, 0).flatten(1)
    exact = 2 * conv.weight.detach().double().view(8, channels) @ pixels @ pixels.T
    torch.testing.assert_close(conv.weight.grad.view(8, -1).double(), exact, rtol=1e-3, atol=0.1)


@pytest.mark.parametrize("channels", [1, 3])
def test_maps_come_out_with_their_channels_last(channels, generator):
    maps = Conv(channels, 8, 3, generator=generator)(torch.rand(4, channels, 6, 6))
    assert maps.stride(1) == 1
