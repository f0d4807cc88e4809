import numpy as np
import torch

from dubito.architecture import Architecture, Layer
from dubito.methods.mimo import mimo_network


def test_in_training_each_answer_comes_back_to_the_row_in_its_place(problem_of, values):
    problem = problem_of(values, method="mimo")
    network = mimo_network(problem, Architecture(), torch.Generator())
    batch = problem.training.inputs.take(torch.arange(9))
    weights = network.head[-1].layers.weight.data  # [place, place * feature, output]
    blocks = torch.eye(3).repeat_interleave(weights.shape[1] // 3, dim=1)[..., None]
    assert not torch.allclose(network.train()(batch), network.eval()(batch), atol=1e-4)
    weights *= blocks  # each output layer now reads its own place alone
    torch.testing.assert_close(network.train()(batch), network.eval()(batch))


def test_the_subnetworks_all_learn_and_differ(fit, values):
    model = fit(values, "mimo", epochs=60, members=2)
    means = model.network.run(values.inputs)[0].outputs[..., 0]
    assert len(means) == 2
    assert all(np.corrcoef(mean, values.targets)[0, 1] > 0.95 for mean in means)
    assert np.abs(means[0] - means[1]).mean() > 0.01
    assert model.architecture.layers == (Layer(96),) * 3
