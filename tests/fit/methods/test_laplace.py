import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from scipy.stats import multivariate_normal

from dubito.architecture import Architecture
from dubito.data.encoded import EncodedTable, TableLayout
from dubito.methods.laplace import Curvature, LaplaceLayer
from dubito.nn.embedding import TableEmbedding
from dubito.nn.inputs import Examples, TableTensors
from dubito.nn.likelihoods import Categorical, Gaussian
from dubito.nn.table_network import TableNetwork

ROWS, NOISE = 40, 0.5


def linear_model(likelihood):
    """A network with no hidden layer, its inputs, and the same as a design matrix."""
    numbers = np.random.default_rng(0).normal(size=(ROWS, 3)).astype(np.float32)
    numbers[:, 1] += numbers[:, 0]
    table = EncodedTable(numbers, np.empty((ROWS, 0), np.int64), TableLayout(tuple("abc"), (), ()))
    embedding, inputs = TableEmbedding(table, bins=0), TableTensors.of(table)
    network = TableNetwork(Architecture(noise="constant"), embedding, likelihood, torch.Generator())
    return network.requires_grad_(False), inputs, np.c_[embedding(inputs), np.ones(ROWS)]


def posterior(network, inputs, targets, weights, row_weights):
    last, weights = network.head.output_layer, torch.tensor(weights, dtype=torch.float32)
    last.weight[0], last.bias[0] = weights[:-1], weights[-1:]
    rows = Examples(inputs, torch.tensor(targets), torch.tensor(row_weights)[None].float())
    layer = LaplaceLayer(weights, Curvature.of(network, rows))
    frozen = layer.frozen(200_000, torch.Generator().manual_seed(0))
    return layer, torch.cat([frozen.weight, frozen.bias], dim=3)[0, 0].flatten(1).double().numpy()


def test_on_a_linear_model_it_is_the_exact_posterior_under_the_best_prior():
    network, inputs, X = linear_model(Gaussian())
    network.log_noise.fill_(np.log(NOISE))
    y = X @ [1.0, -0.5, 0.0, 0.3] + NOISE * np.random.default_rng(1).normal(size=ROWS)

    def negative_log_evidence(precision):
        return -multivariate_normal.logpdf(y, cov=X @ X.T / precision + NOISE**2 * np.eye(ROWS))

    precision = minimize_scalar(negative_log_evidence, bounds=(0.01, 100)).x
    covariance = np.linalg.inv(X.T @ X / NOISE**2 + precision * np.eye(4))
    mean = covariance @ X.T @ y / NOISE**2

    layer, draws = posterior(network, inputs, y, mean[:, None], np.ones(ROWS))
    assert layer.precision == pytest.approx(precision, rel=1e-3)
    np.testing.assert_allclose(draws.mean(0), mean, atol=1e-6)
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.02 * covariance.max())


def test_for_two_classes_the_kronecker_product_is_the_whole_hessian():
    network, inputs, X = linear_model(Categorical(2))
    rng = np.random.default_rng(1)
    weights, y, counts = rng.normal(size=(4, 2)), rng.integers(2, size=ROWS), rng.random(ROWS) * 2

    def loss(flat):
        logits = torch.tensor(X) @ flat.view(4, 2)
        each = torch.nn.functional.cross_entropy(logits, torch.tensor(y), reduction="none")
        return each @ torch.tensor(counts)

    hessian = torch.autograd.functional.hessian(loss, torch.tensor(weights).flatten()).numpy()
    layer, draws = posterior(network, inputs, y, weights, counts)
    covariance = np.linalg.inv(hessian + layer.precision * np.eye(8))
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.02 * covariance.max())


def test_the_answer_keeps_the_plain_networks_mean_and_gains_an_epistemic_part(fit, values):
    plain, laplace = (fit(values, method, epochs=10) for method in ("plain", "laplace"))
    (centre,), draws = (m.network.run(values.inputs)[0].outputs for m in (plain, laplace))
    np.testing.assert_allclose(draws.mean(0), centre, atol=1e-5)
    assert len(draws) == 10
    assert draws[..., 0].std(0).min() > 0
    assert laplace.architecture.bayesian_layers == 1
