"""The networks that `auto` chooses among on images: a quarter to four times its template."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product, zip_longest
from typing import NamedTuple, Self

from dubito.architecture import Architecture, Layer
from dubito.fit.cost import running_time
from dubito.fit.images import ImageProblem

_WIDTHS = tuple(2 ** (step / 4) for step in range(-6, 7))
_ACTIVATIONS = ("relu", "silu")  # in a LeNet the second is mostly cost
_CHANNELS_AT_ONCE = 8  # ONNX Runtime pads a convolution's channels to a multiple
_RANGE = (0.25, 4.0)
_ENTRANTS = (4, 2, 2, 2, 1)  # for each doubling of the cost in that range, as the cheap cost less
_CHANGE = 0.3  # one change of structure is as far from the template as so many doublings of width
_SMALLEST_MAP = 2


class Structure(NamedTuple):
    """All of a network's shape but its width."""

    stride: int  # of the first layer
    unpadded: int  # 0 for no layer, 1 for the first, 2 for every strided one too
    depth: int
    activation: str
    kernel: int | None  # None for the template's


@dataclass(frozen=True)
class ImageSpace:
    problem: ImageProblem
    template: Architecture
    draws: int
    widths: Sequence[float]
    structures: Sequence[Structure]  # the template's first
    cost_range: tuple[float, float]

    @classmethod
    def of(cls, problem: ImageProblem, template: Architecture, draws: int) -> Self:
        """Widths that the user names say how large it is, so the rest of its size then stays."""
        get, stride = problem.settings.get, template.hidden[0].stride
        is_free = not problem.settings.is_given("widths")
        structures = product(
            dict.fromkeys((stride, stride + 1, max(1, stride - 1))) if is_free else [stride],
            range(3) if is_free else [0],
            range(template.depth, -1, -1) if is_free else [template.depth],
            get("activations", _ACTIVATIONS[: 2 if template.pooled else 1]),
            get("kernels", (None,)),
        )
        choices = get("widths", _WIDTHS), [*map(Structure._make, structures)]
        return cls(problem, template, draws, *choices, _RANGE if is_free else (0, math.inf))

    @property
    def start(self) -> Architecture:
        """The template, as nearly as the user's settings allow."""
        return self._network(self.structures[0], min(self.widths, key=lambda w: abs(math.log(w))))

    def cost(self, shape: Architecture) -> float:
        """Its running time over that of `start`."""
        problem = self.problem
        rest = (problem.images.shape, problem.likelihood.n_outputs, self.draws)
        return running_time(shape, *rest) / running_time(self.start, *rest)

    def level(self, shape: Architecture) -> int:
        """How many doublings its cost lies above the least of the usual range."""
        return round(math.log2(min(max(self.cost(shape), _RANGE[0]), _RANGE[1]) / _RANGE[0]))

    def entrants(self) -> list[Architecture]:
        """`start`, and at each level of cost those most like it. Any first few span the levels."""
        levels: dict[int, dict[Structure, Architecture]] = defaultdict(dict)
        least, most = self.cost_range
        for structure, width in sorted(product(self.structures, self.widths), key=self._distance):
            shape = self._network(structure, width)
            if self._is_sound(shape) and least <= self.cost(shape) <= most:
                levels[self.level(shape)].setdefault(structure, shape)
        quotas = ([*levels[level].values()][:count] for level, count in enumerate(_ENTRANTS))
        by_turns = (shape for turn in zip_longest(*quotas) for shape in turn if shape)
        return list(dict.fromkeys([self.start, *by_turns]))

    def _distance(self, choice: tuple[Structure, float]) -> float:
        structure, width = choice
        changes = sum(a != b for a, b in zip(structure, self.structures[0], strict=True))
        return abs(math.log2(width)) + _CHANGE * changes

    def _network(self, structure: Structure, width: float) -> Architecture:
        template = self.template.pruned(structure.depth)
        return template.with_hidden(list(_layers(template.hidden, structure, width)))

    def _is_sound(self, shape: Architecture) -> bool:
        """Whether it skips no pixel, and its maps stay large enough."""

        def last_side(layers: Sequence[Layer]) -> int:
            side = min(self.problem.images.shape[:2])
            return reduce(lambda side, layer: layer.side_after(side), layers, side)

        first, least = shape.hidden[0], min(_SMALLEST_MAP, last_side(self.template.hidden))
        return first.stride <= (first.kernel or 1) and last_side(shape.hidden) >= least


def _layers(layers: Sequence[Layer], structure: Structure, width: float) -> Iterator[Layer]:
    for i, layer in enumerate(layers):
        channels = width * layer.width
        unit = _CHANNELS_AT_ONCE if channels >= _CHANNELS_AT_ONCE / 2 else 1
        layer = replace(
            layer, width=unit * max(1, round(channels / unit)), activation=structure.activation
        )
        if layer.kernel:
            first_unpadded = 1 if i == 0 else 2 if layer.stride > 1 else math.inf
            layer = replace(
                layer,
                kernel=structure.kernel or layer.kernel,
                stride=layer.stride if i else structure.stride,
                padded=structure.unpadded < first_unpadded,
            )
        yield layer
