import numpy as np
import torch
from torch import distributions
from torch.testing import assert_close

from dubito.data.targets import Quantity
from dubito.nn.likelihoods import Categorical, Gaussian, Histogram
from dubito.predictive.histogram import Bins
from dubito.predictive.mixture import Components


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


def test_the_histogram_trains_what_its_mixture_answers():
    rng = np.random.default_rng(0)
    y = rng.negative_binomial(0.7, 0.2, 500).astype(float)
    likelihood = Histogram(Bins.fit(y, np.ones(len(y)), (0, None)))
    task, bins = likelihood.task(Quantity()), likelihood.bins
    p, q = torch.from_numpy(rng.normal(size=(2, 1, len(y), likelihood.n_outputs)))

    def meaning(outputs, temperature=1.0):
        mixture = task.mixture(Components(outputs.numpy(), np.ones(1))).tempered(temperature)
        return distributions.Categorical(torch.from_numpy(mixture.probabilities)[None])

    positions = torch.from_numpy(bins.locate(y))
    tempered = likelihood.log_prob(p, likelihood.encode(y), 1.3)
    is_likely = tempered > -30  # `distributions` clamps smaller probabilities
    assert_close(tempered[is_likely], meaning(p, 1.3).log_prob(positions)[is_likely])
    assert_close(
        likelihood.kl(p / 5, q / 5), distributions.kl_divergence(meaning(p / 5), meaning(q / 5))
    )
