"""The architectures that a search chooses among."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from dubito.architecture import ACTIVATIONS, Architecture, Layer

_LANES = 8  # ONNX Runtime's fast convolutions take channels in whole vectors

# Wang et al., table 1.
PUBLISHED_WIDTHS = (0.5, 1.0, 1.5, 2.0, 4.0, 6.0, 8.0)
PUBLISHED_ACTIVATIONS = tuple(name for name in ACTIVATIONS if name != "silu")

Choices = Sequence[int]
"""For each decision of a space, the number of the option taken."""


@dataclass(frozen=True)
class SearchSpace:
    """A template, and the options for each of its hidden layers.

    The decisions are a width, an activation and, on images, a kernel size for each hidden layer
    in turn, then the number of Bayesian layers.
    """

    template: Architecture
    widths: tuple[float, ...]  # multiples of the template's
    activations: tuple[str, ...]
    bayesian_layers: tuple[int, ...]
    kernels: tuple[int, ...] = ()
    kernel_layers: int | None = None  # only so many may change their kernel, and only to widen it
    may_skip_pixels: bool = True  # by a kernel that is smaller than its layer's stride
    affordable: Callable[[Architecture], bool] | None = None  # other paths are never run
    cost: Callable[[Architecture], int] = lambda path: 1  # multiply-adds at prediction
    # Narrow paths learn fastest, so a short search would always choose them if it were let.
    least_cost: float = 0.0  # as a share of the template's
    kept_layers: int = 0  # so many first ones keep their width, and take the first activation

    @property
    def option_counts(self) -> list[int]:
        """For each decision."""
        return [len(options) for options in self._options]

    @property
    def widest(self) -> Architecture:
        """The architecture that holds the weights of all the others."""
        return self.architecture([options.index(max(options)) for options in self._options])

    @property
    def cheapest(self) -> Choices:
        """The fewest channels, the smallest kernels and the fewest Bayesian layers."""
        return [options.index(min(options)) for options in self._options]

    @property
    def last_resort(self) -> Choices:
        """For when allowed paths are too rare to draw: the cheapest, unless that is too cheap."""
        if not self.least_cost:
            return self.cheapest
        # A first option is the template's, but for the widths.
        return [options.index(1.0) if options is self.widths else 0 for options in self._options]

    @property
    def narrowest(self) -> Architecture:
        """The cheapest path whose kernels are nearest to 3: strided 1x1 ones miss most pixels."""
        kernels = sorted(self.kernels, key=lambda kernel: (abs(kernel - 3), -kernel))[:1]
        space = replace(self, kernels=tuple(kernels))
        return space.architecture(space.cheapest)

    @property
    def is_bounded(self) -> bool:
        return self.affordable is not None or self.least_cost > 0

    def allows(self, choices: Choices) -> bool:
        path = self.architecture(choices)
        is_affordable = self.affordable is None or self.affordable(path)
        return is_affordable and self.cost(path) >= self.least_cost * self.cost(self.template)

    def nearest(self, path: Architecture) -> Choices:
        """For each decision, the option most like that of `path`."""
        wanted: list[Any] = []
        for base, layer in zip(self.template.hidden, path.hidden, strict=True):
            wanted += [layer.width / base.width, layer.activation]
            wanted += [layer.kernel or 1] if self.kernels else []
        distances = (
            [_unlikeness(option, value) for option in options]
            for options, value in zip(self._options, [*wanted, path.bayesian_layers], strict=True)
        )
        return [each.index(min(each)) for each in distances]

    def architecture(self, choices: Choices) -> Architecture:
        """The architecture that these choices spell."""
        values = (options[i] for options, i in zip(self._options, choices, strict=True))
        hidden = []
        for base in self.template.hidden:
            factor, activation, *kernel = islice(values, 3 if self.kernels else 2)
            width = max(1, round(base.width * factor))
            if base.kernel and width > _LANES:
                width = _LANES * round(width / _LANES)
            hidden.append(Layer(width, activation, base.kernel and kernel[0], base.stride))
        return replace(self.template.with_hidden(hidden), bayesian_layers=next(values))

    @property
    def _options(self) -> list[tuple[Any, ...]]:
        options: list[tuple[Any, ...]] = []
        pinned = self._pinned
        for i, layer in enumerate(self.template.hidden):
            is_kept = i < self.kept_layers
            options.append((1.0,) if is_kept or i in pinned else self.widths)
            options.append(self.activations[:1] if is_kept else self.activations)
            if self.kernels:
                options.append(self._kernels_for(i, layer))
        return [*options, self.bayesian_layers]

    def _kernels_for(self, position: int, layer: Layer) -> tuple[int, ...]:
        if not layer.kernel:
            return (1,)
        if self.kernel_layers is None:
            least = 1 if self.may_skip_pixels else layer.stride
            return tuple(kernel for kernel in self.kernels if kernel >= least)
        wider = (kernel for kernel in self.kernels if kernel > layer.kernel)
        return (layer.kernel, *wider) if position < self.kernel_layers else (layer.kernel,)

    @property
    def _pinned(self) -> set[int]:
        """Where several exits feed one head, the layers that end at an exit keep their width."""
        ends, passed = [], 0
        for block in self.template.convolutions:
            passed += len(block.layers)
            ends.append(passed - 1)
        exits = len(self.template.exit_convolutions)
        return set(ends[-exits - 1 :]) if exits else set()


def _unlikeness(option: Any, wanted: Any) -> float:
    """Of two numbers, by their ratio."""
    if isinstance(wanted, str) or not (option and wanted):
        return float(option != wanted)
    return abs(math.log(option / wanted))
