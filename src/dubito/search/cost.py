"""What a network costs to run, counted and so repeatable."""

from typing import NamedTuple

from dubito.architecture import Architecture

Shape = tuple[int, int, int]
"""The height, width and channels of what enters. A table's embedding is (1, 1, features)."""


class Work(NamedTuple):
    """For one row. Adaption layers and a table's shortcut are small, and are left out."""

    convolutional: int  # multiply-adds
    dense: int
    layers: int


def multiply_adds(
    architecture: Architecture, shape: Shape, outputs: int = 0, draws: int = 1
) -> int:
    """Both kinds together."""
    counted = work(architecture, shape, outputs, draws)
    return counted.convolutional + counted.dense


def work(architecture: Architecture, shape: Shape, outputs: int = 0, draws: int = 1) -> Work:
    """A layer runs once for each draw if it, or a layer before it, is random."""
    hidden = len(architecture.hidden)
    first_random = 1 if architecture.dropout else hidden + 1 - architecture.bayesian_layers
    runs = (draws if i >= first_random else 1 for i in range(hidden + 1))

    (height, width, channels), convolutional = shape, 0
    for block in architecture.convolutions:
        block_channels = channels
        for layer in block.layers:
            height, width = -(-height // layer.stride), -(-width // layer.stride)
            positions = next(runs) * height * width
            convolutional += positions * channels * layer.width * (layer.kernel or 1) ** 2
            channels = layer.width
        if block.skip == "projection":
            convolutional += positions * block_channels * channels

    fan_in, dense = channels if architecture.pooled else channels * height * width, 0
    if architecture.stream_width:
        fan_in, dense = architecture.stream_width, fan_in * architecture.stream_width
    products = 2 if architecture.family == "joint" else 1  # a searched block goes up and down
    dense += sum(next(runs) * products * fan_in * block.width for block in architecture.blocks)
    for fan_out in (*(layer.width for layer in architecture.head), outputs):
        dense += next(runs) * (architecture.depth + 1) * fan_in * fan_out
        fan_in = fan_out
    return Work(architecture.members * convolutional, architecture.members * dense, hidden + 1)
