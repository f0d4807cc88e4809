"""What the user asked for, as the recipes read it."""

from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np

from dubito.architecture import Architecture
from dubito.config import Config, FitOptions
from dubito.data.training import TrainingSet
from dubito.errors import InputError

T = TypeVar("T")


class Order:
    """The options and the data of a fit. It remembers which settings a recipe looked at."""

    def __init__(self, options: FitOptions, data: TrainingSet) -> None:
        self.options, self.data = options, data
        self.groups = len(np.unique(data.groups))
        self.as_published = options.effort == "paper"
        self._given: dict[str, Any] = options.config.to_json()
        self.unused = set(self._given) - {"epochs"}

    def get(self, name: str, default: T) -> T:
        assert hasattr(Config, name), name
        self.unused.discard(name)
        return cast(T, self._given.get(name, default))

    def template(self, default: str, choices: tuple[str, ...]) -> str:
        name = self.get("template", default)
        if name not in choices:
            raise InputError(
                f"Template {name!r} does not suit method {self.options.method!r} on this kind of "
                f"data. Choose from {', '.join(choices)}."
            )
        return name

    def unsearched(self, template: Architecture) -> Architecture:
        """`template` with the one width, activation and kernel size that the user may name."""
        width, activation = self._only("widths", 1.0), self._only("activations", "relu")
        kernel = self._only("kernels", 3) if template.convolutions else None
        hidden = [
            replace(
                layer,
                width=max(1, round(layer.width * width)),
                activation=activation,
                kernel=kernel if layer.kernel == 3 else layer.kernel,
            )
            for layer in template.hidden
        ]
        stream_width = template.stream_width and max(1, round(template.stream_width * width))
        return replace(template.with_hidden(hidden), stream_width=stream_width)

    def bayesian_layers(self, options: range) -> tuple[int, ...]:
        """The user's number of Bayesian layers, or else all the `options`."""
        chosen = self.get("bayesian_layers", cast(int | None, None))
        if chosen is not None and chosen > options[-1]:
            raise InputError(
                f"bayesian_layers is {chosen}, but method {self.options.method!r} has at most "
                f"{options[-1]} layers that can be Bayesian."
            )
        return tuple(options) if chosen is None else (chosen,)

    def _only(self, name: str, default: T) -> T:
        values = self.get(name, (default,))
        if len(values) > 1:
            raise InputError(
                f"Method {self.options.method!r} does not search, so {name} takes one value, "
                f"not {list(values)}. Or use method 'nas' or 'auto'."
            )
        return values[0]
