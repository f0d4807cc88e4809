from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from dubito.architecture import Architecture, ConvBlock, Layer
from dubito.data.encoded import EncodedImages
from dubito.fit.budget import multiply_adds
from dubito.fit.images import chain_template, joint_template
from dubito.nn.conv_network import ConvNetwork, ImageEmbedding
from dubito.nn.inputs import ImageTensors
from dubito.nn.likelihoods import Categorical


def test_multiply_adds_are_counted_as_by_hand():
    block = ConvBlock((Layer(4, kernel=3, stride=2), Layer(6, kernel=1)), "projection")
    architecture = Architecture(input_convolutions=(block,), layers=(Layer(5),))
    assert multiply_adds(architecture, (7, 8, 3)) == 16 * (3 * 4 * 9 + 4 * 6 + 3 * 6 + 6 * 5)


def test_only_the_layers_from_the_first_random_one_run_for_each_draw():
    fixed = Architecture(layers=(Layer(4), Layer(5)), members=2)
    costs = [
        multiply_adds(architecture, (1, 1, 3), outputs=2, draws=10)
        for architecture in (fixed, replace(fixed, bayesian_layers=2), replace(fixed, dropout=0.1))
    ]
    assert costs == [2 * (12 + 20 + 10), 2 * (12 + 200 + 100), 2 * (12 + 200 + 100)]


@pytest.mark.parametrize(
    "architecture",
    [chain_template("resnet", 32), joint_template("lenet", 32, 2)],
)
def test_the_count_agrees_with_pytorchs(architecture):
    images = ImageEmbedding(EncodedImages(torch.zeros(2, 32, 32, 3, dtype=torch.uint8).numpy()))
    network = ConvNetwork(architecture, images, Categorical(7), torch.Generator()).eval()
    with FlopCounterMode(display=False) as counter:
        network(ImageTensors(torch.zeros(1, 3, 32, 32)))
    assert counter.get_total_flops() == 2 * multiply_adds(architecture, (32, 32, 3), outputs=7)
