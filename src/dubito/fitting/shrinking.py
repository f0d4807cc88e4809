"""Ever cheaper versions of a network."""

import math
from collections.abc import Iterator
from dataclasses import replace

from dubito.architecture import Architecture

_STEP = 0.85
_LEAST_WIDTH = 8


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
    """Widths and embedding go first. Depth and members, which give the doubt, go more slowly."""

    def narrowed(width: int) -> int:
        return min(width, max(_LEAST_WIDTH, round(factor * width / _LEAST_WIDTH) * _LEAST_WIDTH))

    def fewer(count: int, least: int) -> int:
        return min(count, max(least, round(math.sqrt(factor) * count)))

    # Without a Bayesian tail, a lone depth or member would have no doubt to show.
    certain = not architecture.bayesian_layers
    hidden = [replace(layer, width=narrowed(layer.width)) for layer in architecture.hidden]
    narrow = architecture.with_hidden(hidden)
    return replace(
        narrow.pruned(fewer(narrow.depth, least=int(certain))) if narrow.depth else narrow,
        stream_width=architecture.stream_width and narrowed(architecture.stream_width),
        bins=round(factor * architecture.bins),
        members=fewer(architecture.members, least=1 + certain),
    )
