"""The user's `Config` as a method reads it: each setting with its default at hand."""

import warnings
from dataclasses import replace
from typing import Any, TypeVar, cast

from dubito.architecture import Architecture
from dubito.config import Config, FitOptions
from dubito.errors import DubitoWarning, InputError

T = TypeVar("T")


class Settings:
    """It remembers which settings were read, so that none is ignored in silence."""

    def __init__(self, options: FitOptions) -> None:
        self.method, self.as_published = options.method, options.effort == "paper"
        self._given: dict[str, Any] = options.config.to_json()
        self._unread = set(self._given)

    def get(self, name: str, default: T, *, published: T | None = None) -> T:
        """The user's value; else `published` at the paper's effort; else `default`."""
        assert hasattr(Config, name), name
        self._unread.discard(name)
        usual = published if self.as_published and published is not None else default
        return cast(T, self._given.get(name, usual))

    def is_given(self, name: str) -> bool:
        return name in self._given

    def warn_of_unread(self) -> None:
        if self._unread:
            unread, self._unread = ", ".join(sorted(self._unread)), set()
            message = f"Method {self.method!r} has no use for {unread} on this data."
            warnings.warn(message, DubitoWarning, stacklevel=2)

    def template(self, default: str, choices: tuple[str, ...]) -> str:
        name = self.get("template", default)
        if name not in choices:
            raise InputError(
                f"Template {name!r} does not suit method {self.method!r} on this kind of "
                f"data. Choose from {', '.join(choices)}."
            )
        return name

    def unsearched(self, template: Architecture) -> Architecture:
        """`template` with the one width, activation and kernel size that the user may name."""
        width, activation = self._only("widths", 1.0), self._only("activations", "")
        kernel = self._only("kernels", 3) if template.convolutions else None
        hidden = [
            replace(
                layer,
                width=max(1, round(layer.width * width)),
                activation=activation or layer.activation,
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
                f"bayesian_layers is {chosen}, but method {self.method!r} has at most "
                f"{options[-1]} layers that can be Bayesian."
            )
        return tuple(options) if chosen is None else (chosen,)

    def _only(self, name: str, default: T) -> T:
        values = self.get(name, (default,))
        if len(values) > 1:
            raise InputError(
                f"Method {self.method!r} does not search, so {name} takes one value, "
                f"not {list(values)}. Or use method 'nas' or 'auto'."
            )
        return values[0]
