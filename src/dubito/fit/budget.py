"""What a network costs, and which networks `max_latency_ms` allows.

Cost is counted and not timed, so that a seed gives one model. A budget turns it into milliseconds,
by timings of a few untrained models on this machine.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import singledispatch
from typing import NamedTuple, Self

import numpy as np

from dubito.architecture import Architecture, OwnArchitecture, Shape

HEADROOM = 0.85
"""The share of the limit that is planned for, since timings vary. It is also the ladder's step."""

LANES = 8
"""ONNX Runtime's fast kernels take channels in whole vectors of so many."""

_NEGLIGIBLE = 0.05  # of the least model's time, as with a backbone: not worth a smaller network


class _Product(NamedTuple):
    """One layer's multiplication by its weights."""

    weights: int
    positions: int  # at which it is applied to one row
    is_random: bool  # whether it, or a layer before it, differs from draw to draw


def multiply_adds(
    architecture: Architecture, shape: Shape, outputs: int = 0, draws: int = 1
) -> int:
    """For one row. Adaption layers and a table's linear path are small, and are left out."""
    products = _products(architecture, shape, outputs)
    return architecture.members * sum(
        p.weights * p.positions * draws**p.is_random for p in products
    )


def stored_weights(architecture: Architecture, shape: Shape, outputs: int, draws: int) -> int:
    """About how many a model file holds. Dropout's draws share theirs."""
    products = _products(replace(architecture, dropout=0.0), shape, outputs)
    return architecture.members * sum(p.weights * draws**p.is_random for p in products)


def _randomness(architecture: Architecture) -> Iterator[bool]:
    """For each hidden layer, and then the output layer."""
    layers = len(architecture.hidden) + 1
    first = 1 if architecture.dropout else layers - architecture.bayesian_layers
    return (i >= first for i in range(layers))


@singledispatch
def _products(architecture: Architecture, shape: Shape, outputs: int) -> Iterator[_Product]:
    (height, width, channels), randomness = shape, _randomness(architecture)
    for block in architecture.convolutions:
        block_channels = channels
        for layer in block.layers:
            height, width = layer.side_after(height), layer.side_after(width)
            weights, is_random = channels * layer.width * (layer.kernel or 1) ** 2, next(randomness)
            yield _Product(weights, height * width, is_random)
            channels = layer.width
        if block.skip == "projection":
            yield _Product(block_channels * channels, height * width, is_random)

    fan_in = channels if architecture.pooled else channels * height * width
    if architecture.stream_width:
        yield _Product(fan_in * architecture.stream_width, 1, False)
        fan_in = architecture.stream_width
    matrices = 2 if architecture.family == "joint" else 1  # such a block goes up and down
    for layer in architecture.blocks:
        yield _Product(matrices * fan_in * layer.width, 1, next(randomness))
    for fan_out in (*(layer.width for layer in architecture.head), outputs):
        yield _Product(fan_in * fan_out, architecture.depth + 1, next(randomness))
        fan_in = fan_out


@_products.register
def _own_products(own: OwnArchitecture, shape: Shape, outputs: int) -> Iterator[_Product]:
    """Of its linear layers and convolutions. What else it does is left to the timings."""
    sites, randomness = own.sites[: len(own.layers)], _randomness(own)
    growth = [now.width / site.layer.width for now, site in zip(own.layers, sites, strict=True)]
    for site, wider in zip(sites, growth, strict=True):
        scale = wider * (1 if site.source is None else growth[site.source])
        yield _Product(round(scale * site.weights), site.positions, next(randomness))
    yield _Product(own.features * outputs, len(own.exits), next(randomness))


def ladder(architecture: Architecture) -> Iterator[Architecture]:
    """From `architecture` itself down to the least that is still a network of its method."""
    rung, least, factor = architecture, _shrunk(architecture, 0.0), 1.0
    yield rung
    while rung != least:
        factor *= HEADROOM
        if (lower := _shrunk(architecture, factor)) != rung:
            yield (rung := lower)


def _shrunk(architecture: Architecture, factor: float) -> Architecture:
    """Widths and embedding go first. Depth and members make the mixture, and go more slowly."""

    def narrowed(width: int) -> int:
        return min(width, LANES * max(1, round(factor * width / LANES)))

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


@dataclass(frozen=True)
class Budget:
    """A filter on architectures. The default allows them all."""

    limit_ms: float = math.inf
    cost: Callable[[Architecture], int] = lambda _: 0
    costs: Sequence[float] = ()  # of the models that were timed, rising
    timings: Sequence[float] = ()  # their milliseconds

    def expected_ms(self, architecture: Architecture) -> float | None:
        """Between the timings, or past them along the line through the first and the last."""
        if not self.costs:
            return None
        cost, times = self.cost(architecture), np.maximum.accumulate(self.timings)
        slope = (times[-1] - times[0]) / max(self.costs[-1] - self.costs[0], 1)
        return float(np.interp(cost, self.costs, times) + slope * max(cost - self.costs[-1], 0))

    def allows(self, architecture: Architecture) -> bool:
        if (expected := self.expected_ms(architecture)) is None:
            return True
        least = self.timings[0]
        negligible = min(_NEGLIGIBLE * least, HEADROOM * (self.limit_ms - least))
        return expected <= max(HEADROOM * self.limit_ms, least + negligible)

    def largest_allowed(self, top: Architecture) -> Architecture:
        """The first rung from `top` down that is allowed, or else the last."""
        rungs = list(ladder(top))
        return next(filter(self.allows, rungs), rungs[-1])

    def filtered(self, space: Sequence[Architecture]) -> list[Architecture]:
        """Those that it allows or, if there are none, the cheapest made small enough."""
        return [*filter(self.allows, space)] or [self.largest_allowed(min(space, key=self.cost))]

    def corrected(self, architecture: Architecture, measured_ms: float) -> Self:
        """After `architecture` took longer than was expected of it."""
        error = max(1.0, measured_ms / (self.expected_ms(architecture) or measured_ms))
        return replace(self, timings=[error * timing for timing in self.timings])
