import torch
from torch import distributions
from torch.testing import assert_close

from dubito.nn.likelihoods import Categorical, Gaussian


def test_log_probabilities_are_those_of_torch_distributions():
    generator = torch.Generator().manual_seed(0)
    outputs = torch.randn(2, 3, 7, 2, generator=generator)
    labels, values = torch.randint(2, (7,), generator=generator), torch.linspace(-1, 1, 7)
    tempered = distributions.Categorical(logits=outputs / 1.5)
    widened = distributions.Normal(outputs[..., 0], 1.5 * outputs[..., 1].exp())
    assert_close(Categorical(2).log_prob(outputs, labels, 1.5), tempered.log_prob(labels))
    assert_close(Gaussian().log_prob(outputs, values, 1.5), widened.log_prob(values))


def test_divergences_are_those_of_torch_distributions():
    p, q = torch.randn(2, 3, 7, 2, generator=torch.Generator().manual_seed(0))
    for likelihood, meaning in (
        (Categorical(2), lambda outputs: distributions.Categorical(logits=outputs)),
        (Gaussian(), lambda outputs: distributions.Normal(outputs[..., 0], outputs[..., 1].exp())),
    ):
        assert_close(likelihood.kl(p, q), distributions.kl_divergence(meaning(p), meaning(q)))
