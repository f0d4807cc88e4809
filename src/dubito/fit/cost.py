"""What a network costs to run, counted and so repeatable; and ever cheaper versions of it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import singledispatch
from typing import NamedTuple

from dubito.architecture import Architecture, OwnArchitecture, Shape

_STEP = 0.85  # from one rung of the ladder to the next
_LEAST_WIDTH = 8
# Writing and reading one value of a map takes as long as so many multiply-adds. With it, the cost
# is within about 12% of the times of 48 networks in ONNX Runtime, to which it was fitted.
_COST_OF_A_VALUE = 60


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


def running_time(architecture: Architecture, shape: Shape, outputs: int, draws: int) -> int:
    """Of a convolutional network, for one row of a batch, in the time of a multiply-add."""
    (height, width, _), values = shape, 0
    for layer in (layer for layer in architecture.hidden if layer.kernel):
        height, width = layer.side_after(height), layer.side_after(width)
        # ONNX Runtime fuses a rectifier into its convolution, and the others pass once more.
        values += height * width * layer.width * (1 if "relu" in layer.activation else 2)
    return multiply_adds(architecture, shape, outputs, draws) + _COST_OF_A_VALUE * values


@singledispatch
def work(architecture: Architecture, shape: Shape, outputs: int = 0, draws: int = 1) -> Work:
    """A layer runs once for each draw if it, or a layer before it, is random."""
    hidden = len(architecture.hidden)
    first_random = 1 if architecture.dropout else hidden + 1 - architecture.bayesian_layers
    runs = (draws if i >= first_random else 1 for i in range(hidden + 1))

    (height, width, channels), convolutional = shape, 0
    for block in architecture.convolutions:
        block_channels = channels
        for layer in block.layers:
            height, width = layer.side_after(height), layer.side_after(width)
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


@singledispatch
def stored_weights(architecture: Architecture, shape: Shape, outputs: int, draws: int) -> int:
    """About how many a model file holds: the trained ones, and the graph's with every draw."""
    architecture = replace(architecture, dropout=0.0)  # its draws share their weights
    return sum(
        work(architecture, (1, 1, shape[2]), outputs, copies).convolutional
        + work(architecture, shape, outputs, copies).dense
        for copies in (1, draws)
    )


@work.register
def _own_work(own: OwnArchitecture, shape: Shape, outputs: int = 0, draws: int = 1) -> Work:
    """Of its linear layers and convolutions. What else it does is left to the timings."""
    hidden = sum(
        weights * site.positions
        for weights, site in zip(_own_weights(own, draws), own.sites, strict=False)
    )
    last = len(own.exits) * own.features * outputs * draws
    return Work(own.members * hidden, own.members * last, len(own.layers) + len(own.exits))


@stored_weights.register
def _own_stored_weights(own: OwnArchitecture, shape: Shape, outputs: int, draws: int) -> int:
    own = replace(own, dropout=0.0)
    return own.members * sum(sum(_own_weights(own, copies)) for copies in (1, draws))


def _own_weights(own: OwnArchitecture, draws: int) -> Iterator[int]:
    """Of each hidden layer, times the draws that it runs for."""
    first_random = 1 if own.dropout else len(own.layers) + 1 - own.bayesian_layers
    growth = [
        now.width / site.layer.width for now, site in zip(own.layers, own.sites, strict=False)
    ]
    for i, site in enumerate(own.sites[: len(growth)]):
        scale = growth[i] * (1 if site.source is None else growth[site.source])
        yield round(scale * site.weights) * (draws if i >= first_random else 1)


def ladder(architecture: Architecture) -> Iterator[Architecture]:
    """From `architecture` itself down to the least that is still a network of its method."""
    rung, least = architecture, _scaled(architecture, 0.0)
    yield rung
    factor = 1.0
    while rung != least:
        factor *= _STEP
        if (lower := _scaled(architecture, factor)) != rung:
            rung = lower
            yield rung


def _scaled(architecture: Architecture, factor: float) -> Architecture:
    """Widths and embedding go first. Depth and members make the mixture, and go more slowly."""

    def narrowed(width: int) -> int:
        return min(width, max(_LEAST_WIDTH, round(factor * width / _LEAST_WIDTH) * _LEAST_WIDTH))

    def fewer(count: int, least: int) -> int:
        return min(count, max(least, round(math.sqrt(factor) * count)))

    # Without a Bayesian tail, a lone depth or member would have no epistemic uncertainty.
    certain = not architecture.bayesian_layers
    hidden = [replace(layer, width=narrowed(layer.width)) for layer in architecture.hidden]
    narrow = architecture.with_hidden(hidden)
    return replace(
        narrow.pruned(fewer(narrow.depth, least=int(certain))) if narrow.depth else narrow,
        stream_width=architecture.stream_width and narrowed(architecture.stream_width),
        bins=round(factor * architecture.bins),
        repeats=architecture.repeats and factor > 0.5,
        members=fewer(architecture.members, least=1 + certain),
    )
