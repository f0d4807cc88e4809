from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from dubito.data.encoded import EncodedImages
from dubito.fitting.modalities import modality_of
from dubito.fitting.recipes import templates
from dubito.nn import precision
from dubito.nn.likelihoods import Categorical


@pytest.fixture
def answer(monkeypatch):
    """Outputs and the first convolution's gradient. Any processor can emulate bfloat16."""
    pixels = torch.randint(256, (16, 12, 12, 1), generator=torch.Generator().manual_seed(0))
    images = modality_of(EncodedImages(pixels.byte().numpy()))

    def run(*, bfloat16, training):
        monkeypatch.setattr(precision, "has_bfloat16", lambda device: bfloat16)
        shape, generator = templates.joint_template("lenet", 12, 1), torch.Generator()
        network = images.network(shape, Categorical(3), generator.manual_seed(0)).train(training)
        outputs = network(images.source().take(torch.arange(16)))
        outputs.square().mean().backward()
        return outputs.detach(), next(network.stem.parameters()).grad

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
    assert precision.has_bfloat16(torch.device("cpu")) == ("avx512_bf16" in listing.read_text())
