from itertools import product
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from dubito.data.encoded import EncodedImages
from dubito.fit.images import joint_template
from dubito.nn import layers
from dubito.nn.conv_network import ConvNetwork, ImageEmbedding
from dubito.nn.inputs import ImageTensors
from dubito.nn.layers import Conv, mixed_precision
from dubito.nn.likelihoods import Categorical


@pytest.fixture
def answer(monkeypatch):
    """Outputs and the first convolution's gradient. Any processor can emulate bfloat16."""
    pixels = torch.randint(256, (16, 12, 12, 1), generator=torch.Generator().manual_seed(0))
    images = ImageEmbedding(EncodedImages(pixels.byte().numpy()))

    def run(*, bfloat16, training):
        monkeypatch.setattr(layers, "has_bfloat16", lambda device: bfloat16)
        shape, generator = joint_template("lenet", 12, 1), torch.Generator()
        network = ConvNetwork(shape, images, Categorical(3), generator.manual_seed(0)).train(
            training
        )
        outputs = network(ImageTensors.of_stored(pixels))
        outputs.square().mean().backward()
        return outputs.detach(), next(network.body.input_block.parameters()).grad

    return run


def test_training_in_bfloat16_only_rounds_the_outputs_and_gradients(answer):
    rounded, exact = (answer(bfloat16=choice, training=True) for choice in (True, False))
    for ours, truth in zip(rounded, exact, strict=True):
        assert ours.dtype == torch.float32
        assert 0 < (ours - truth).norm() < 0.2 * truth.norm()


def test_evaluation_keeps_float32(answer):
    with_it, without = (answer(bfloat16=choice, training=False) for choice in (True, False))
    assert_close(with_it, without, atol=0, rtol=0)


def test_the_processor_is_judged_as_the_kernel_lists_it():
    listing = Path("/proc/cpuinfo")
    if not listing.exists():
        pytest.skip("needs Linux")
    assert layers.has_bfloat16(torch.device("cpu")) == ("avx512_bf16" in listing.read_text())


SIDES = [(1, 1), (1, 2), (4, 1), (2, 2), (3, 3), (2, 5), (4, 4), (7, 7), (8, 8)]


@pytest.mark.parametrize("kernel", [1, 3, 5])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_gradients_in_mixed_precision_are_those_of_float32(monkeypatch, kernel, stride, layout):
    monkeypatch.setattr(layers, "has_bfloat16", lambda device: True)
    generator = torch.Generator().manual_seed(0)
    for sides, channels in product(SIDES, (3, 32)):
        conv = Conv(channels, 24, kernel, stride=stride, generator=generator)
        x = torch.randn(16, channels, *sides, generator=generator).to(memory_format=layout)
        gradients = []
        for training in (True, False):
            with mixed_precision(x.device, training=training):
                loss = conv(x.requires_grad_()).float().square().sum()
            gradients.append(torch.autograd.grad(loss, [x, conv.weight]))
        for rounded, exact in zip(*gradients, strict=True):
            assert (rounded - exact).norm() < 0.02 * exact.norm(), sides


@pytest.mark.parametrize("sides", SIDES)
def test_a_map_of_one_pixel_never_reaches_the_bfloat16_kernel(monkeypatch, sides):
    """That kernel is wrong on some processors only, where the test above would show it."""
    monkeypatch.setattr(layers, "has_bfloat16", lambda device: True)
    x = torch.ones(2, 3, *sides, dtype=torch.bfloat16)
    with mixed_precision(x.device, training=True):
        outputs = Conv(3, 4, 3, stride=2)(x)
    assert outputs.dtype == (torch.float32 if 1 in sides else torch.bfloat16)
