import pytest
import torch
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from dubito.nn import VariationalLinear, total_kl


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


@pytest.fixture
def layer(generator):
    layer = VariationalLinear(5, 3, prior_std=0.7, generator=generator)
    with torch.no_grad():
        for parameter in (layer.weight_log_std, layer.bias_log_std, layer.mean.bias):
            parameter.uniform_(-1.5, 0.0, generator=generator)
    return layer


def exact_kl(mean, log_std):
    return kl_divergence(Normal(mean, log_std.exp()), Normal(0.0, 0.7))


def test_kl_is_that_of_torch_distributions(layer):
    of_weights = exact_kl(layer.mean.weight, layer.weight_log_std)
    of_biases = exact_kl(layer.mean.bias, layer.bias_log_std)
    assert_close(layer.kl(), of_weights.sum() + of_biases.sum())
    assert_close(layer.kl(4, 2), of_weights[:, :4, :2].sum() + of_biases[..., :2].sum())


def test_total_kl_sums_over_layers(layer, generator):
    other = VariationalLinear(3, 2, generator=generator)
    model = torch.nn.Sequential(layer, torch.nn.ReLU(), other)
    assert_close(total_kl(model), layer.kl() + other.kl())


@torch.no_grad()
def test_local_reparameterisation_matches_sampled_weights(layer, generator):
    x, draws = torch.randn(4, 5, generator=generator), 100_000
    weight, bias = layer.sample_weights(draws, generator=generator)
    by_weights = x @ weight[0] + bias[0]
    by_outputs = layer(x.expand(draws, -1, -1), generator=generator)
    assert_close(by_outputs.mean(0), by_weights.mean(0), atol=0.03, rtol=0)
    assert_close(by_outputs.std(0), by_weights.std(0), atol=0, rtol=0.015)


@pytest.mark.slow
def test_a_linear_layer_finds_the_closed_form_posterior(generator):
    # Orthogonal columns make the exact posterior diagonal, so mean-field inference can reach it.
    rows, noise, prior_std = 40, 0.5, 0.3
    random = torch.randn(rows, 3, generator=generator)
    x = torch.linalg.qr(random - random.mean(0)).Q * torch.tensor([1.0, 3.0, 6.0])
    y = x @ torch.tensor([1.0, -0.5, 0.3]) + 0.4 + noise * torch.randn(rows, generator=generator)
    design = torch.column_stack([x, torch.ones(rows)])
    covariance = torch.linalg.inv(design.T @ design / noise**2 + torch.eye(4) / prior_std**2)

    layer = VariationalLinear(3, 1, prior_std=prior_std, generator=generator)
    optimiser = torch.optim.Adam(layer.parameters(), 0.05)
    annealing = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 800)
    for _ in range(800):
        outputs = layer(x.expand(64, -1, -1), generator=generator)[..., 0]
        optimiser.zero_grad()
        (layer.kl() - Normal(outputs, noise).log_prob(y).mean(0).sum()).backward()
        optimiser.step()
        annealing.step()

    means = torch.cat([layer.mean.weight.flatten(), layer.mean.bias.flatten()])
    stds = torch.cat([layer.weight_log_std.flatten(), layer.bias_log_std.flatten()]).exp()
    assert_close(means, covariance @ design.T @ y / noise**2, atol=0.01, rtol=0)
    assert_close(stds, covariance.diag().sqrt(), atol=0, rtol=0.05)


def test_an_input_of_the_wrong_width_is_refused(layer):
    with pytest.raises(ValueError, match="must be 5 long"):
        layer(torch.zeros(2, 4))
