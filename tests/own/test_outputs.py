"""What a module's logits stand for, and their scale."""

import numpy as np
import pytest
import torch
from torch import nn

import dubito
from dubito import Config, DubitoWarning, InputError

pytestmark = pytest.mark.slow


def linear(weight):
    layer = nn.Linear(*weight.T.shape)
    layer.weight.data[:], layer.bias.data[:] = weight, 0
    return layer


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("scale", [1e-4, 1e3, 1e7])
def test_logits_of_any_scale_are_calibrated(scale):
    x = noise(2000, 2)
    truth = (2 * x[:, 0]).sigmoid().numpy()
    y = np.random.default_rng(0).random(len(x)) < truth
    model = dubito.wrap(linear(torch.tensor([[scale, 0.0]])), x, y, random_state=0)
    np.testing.assert_allclose(model.predict_proba(x)[:, 1], truth, atol=0.04)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_any_few_class_numbers_are_taken(dtype):
    y = np.repeat([3, 5, 9], 20)
    x = noise(len(y), 12) + 8 * torch.eye(12)[y]
    with pytest.warns(DubitoWarning, match="only 3 of the network's 300 classes"):
        model = dubito.wrap(
            linear(torch.eye(300, 12)), x, y.astype(dtype), task="classification", random_state=0
        )
    assert model.classes_.tolist() == list(range(300))
    assert model.score(x, y) == 1


def test_one_layer_may_score_each_of_several_candidates():
    module, x = nn.Sequential(linear(noise(1, 4)), nn.Flatten()), noise(200, 3, 4)
    y = module(x).argmax(1)
    assert dubito.wrap(module, x, y, random_state=0).score(x, y) > 0.97


def test_labels_in_another_order_than_the_logits_are_noticed():
    x, module = noise(400, 4), linear(torch.eye(4))
    y = np.array(["high", "medium", "low", "none"])[(x + 0.3 * x.roll(1, 0)).argmax(1)]
    order = "stand for 'high', 'medium', 'low'.*'none'"
    with pytest.raises(InputError, match=f"{order}.*Give as classes"):
        dubito.wrap(module, x, y)
    module.bias.data[:] = 0.01 * noise(4)  # as training leaves it
    model = dubito.Classifier(
        method="laplace", network=module, config=Config(epochs=1), random_state=0
    )
    with pytest.warns(DubitoWarning, match=order):
        model.fit(x, y, calibration="split")
    assert model.score(x, y) > 0.75
