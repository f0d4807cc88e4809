"""The architectures that a search chooses among."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dubito.architecture import Architecture, Layer

Choices = Sequence[int]
"""For each decision of a space, the number of the option taken."""


@dataclass(frozen=True)
class SearchSpace:
    """A template, and the options for each of its hidden layers.

    The decisions are a width and an activation for each hidden layer in turn, then the number of
    Bayesian layers.
    """

    template: Architecture
    widths: tuple[float, ...]  # multiples of the template's
    activations: tuple[str, ...]
    bayesian_layers: tuple[int, ...]

    @property
    def option_counts(self) -> list[int]:
        """For each decision."""
        per_layer = [len(self.widths), len(self.activations)]
        return [*per_layer * len(self._hidden), len(self.bayesian_layers)]

    @property
    def widest(self) -> Architecture:
        """The architecture that holds the weights of all the others."""
        per_layer = [self.widths.index(max(self.widths)), 0]
        most_bayesian = self.bayesian_layers.index(max(self.bayesian_layers))
        return self.architecture([*per_layer * len(self._hidden), most_bayesian])

    def architecture(self, choices: Choices) -> Architecture:
        """The architecture that these choices spell."""
        hidden = tuple(
            Layer(max(1, round(base.width * self.widths[width])), self.activations[activation])
            for base, width, activation in zip(
                self._hidden, choices[:-1:2], choices[1::2], strict=True
            )
        )
        return replace(
            self.template,
            layers=hidden[: len(self.template.layers)],
            tail=self.template.tail and hidden[-1],
            bayesian_layers=self.bayesian_layers[choices[-1]],
        )

    @property
    def _hidden(self) -> tuple[Layer, ...]:
        return self.template.blocks + self.template.head
