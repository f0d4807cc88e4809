import pickle

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from dubito.nn import VariationalConv2d, VariationalLinear, to_bayesian, total_kl
from dubito.nn.variational import Variational


def variational_names(module):
    return [name for name, layer in module.named_modules() if isinstance(layer, Variational)]


@pytest.mark.parametrize("name", ["resnet", "lenet", "signals", "patches", "shared", "linear"])
@torch.no_grad()
def test_a_converted_module_starts_at_its_function_and_samples(zoo, name):
    module, x = zoo(name)

    def answer(network):
        output = network.eval()(x.clone())
        return output[0] if isinstance(output, tuple) else output

    assert_close(
        answer(to_bayesian(module, None, initial_std=1e-7)), answer(module), atol=1e-3, rtol=0
    )
    bayesian = (
        pickle.loads(pickle.dumps(to_bayesian(module)))
        if name == "signals"
        else to_bayesian(module)
    )
    assert not answer(bayesian).equal(answer(bayesian))
    assert not variational_names(module)


@torch.no_grad()
def test_the_last_layers_are_those_that_run_last(zoo):
    module, x = zoo("resnet")
    for example in (None, x):
        assert variational_names(to_bayesian(module, 2, example=example)) == [
            "fc",
            "blocks.2.conv2",
        ]
    with pytest.raises(ValueError, match="from 1 to 9"):
        to_bayesian(module, 10)


@torch.no_grad()
def test_a_transformers_fused_path_does_not_skip_the_draws(zoo):
    module, x = zoo("patches")
    bayesian = to_bayesian(module, 2, example=x).eval()
    assert not bayesian(x)[1].equal(bayesian(x)[1])  # the states before the output layer


@torch.no_grad()
def test_a_convolution_of_any_geometry_has_the_moments_of_its_posterior():
    generator = torch.Generator().manual_seed(0)
    arguments = (4, 6, (2, 3), (2, 1), (0, 2), (1, 2), 2, True, "circular")
    layer, plain = (
        VariationalConv2d(*arguments, prior_std=0.7, initial_std=0.5),
        nn.Conv2d(*arguments),
    )
    x, outputs = torch.randn(1, 4, 4, 5, generator=generator), []
    for weight in layer.sample_weights(2000, generator=generator):
        plain.weight[:], plain.bias[:] = weight, 0.35 * torch.randn(6, generator=generator)
        outputs.append(plain(x))
    by_weights, by_outputs = (
        torch.cat(outputs),
        layer(x.expand(2000, -1, -1, -1), generator=generator),
    )
    assert_close(by_outputs.mean(0), by_weights.mean(0), atol=0.25, rtol=0)
    assert_close(by_outputs.std(0), by_weights.std(0), atol=0, rtol=0.1)
    means = torch.cat([layer.mean.weight.flatten(), layer.bias])
    assert_close(total_kl(layer), kl_divergence(Normal(means, 0.35), Normal(0.0, 0.7)).sum())


def test_a_linear_layer_without_a_bias_never_gains_one():
    layer = VariationalLinear(3, 2, False, dtype=torch.float64, prior_std=0.5, initial_std=0.2)
    assert [weight.numel() for weight in layer.parameters()] == [6, 6]
    outputs = layer(torch.zeros(4, 3, dtype=torch.float64))
    outputs.sum().backward()
    assert outputs.abs().max() < 1e-7
    assert all(weight.grad.isfinite().all() for weight in layer.parameters())
    assert_close(layer.kl(), kl_divergence(Normal(layer.mean.weight, 0.1), Normal(0.0, 0.5)).sum())
