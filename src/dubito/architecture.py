"""The record from which a network is built."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

ACTIVATIONS = ("relu", "elu", "selu", "sigmoid", "relu6", "leaky_relu", "silu")

Family = Literal["chain", "depth", "joint"]


@dataclass(frozen=True)
class Layer:
    """One hidden layer or residual block."""

    width: int
    activation: str = "relu"


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A network's shape. It compares by value and prints as a table.

    Attributes:
        family: `chain` is a stack of layers with one exit. `depth` is a Depth Uncertainty
            Network, and `joint` is the network of `auto`: both have an exit after every block.
        layers: The hidden layers of a chain, else the blocks.
        stream_width: Width of the input block and of the stream that the blocks add to.
        tail: The hidden layer of the output block that all exits share, if it has one.
        bayesian_layers: How many layers, counted back from the output layer, are variational.
        skips: Whether a block adds to its input or replaces it.
        dropout: Share of hidden units dropped, in training and in each frozen draw.
        bins: Most pieces in the piecewise-linear embedding of a number; 0 for no embedding.
        noise: Whether regression noise depends on the `input` or is `constant`.
        members: Networks of this shape trained side by side: ensemble members or folds.
    """

    family: Family = "chain"
    layers: tuple[Layer, ...]
    stream_width: int | None = None
    tail: Layer | None = None
    bayesian_layers: int = 0
    skips: bool = True
    dropout: float = 0.0
    bins: int = 0
    noise: Literal["input", "constant"] = "input"
    members: int = 1

    @property
    def blocks(self) -> tuple[Layer, ...]:
        """The layers that have an exit after them."""
        return () if self.family == "chain" else self.layers

    @property
    def head(self) -> tuple[Layer, ...]:
        """The hidden layers between an exit and the output layer."""
        if self.family == "chain":
            return self.layers
        return (self.tail,) if self.tail else ()

    def to_json(self) -> dict[str, Any]:
        """Plain values that `json.dumps` takes."""
        return asdict(self) | {"layers": [asdict(layer) for layer in self.layers]}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `to_json`."""
        parts: dict[str, Any] = {
            "layers": tuple(Layer(**layer) for layer in fields["layers"]),
            "tail": fields["tail"] and Layer(**fields["tail"]),
        }
        return cls(**fields | parts)

    def rows(self) -> list[tuple[str, str, str, str]]:
        """Name, width, activation and kind of weights of each layer, input first."""
        noun = "hidden" if self.family == "chain" else "block"
        named = [(f"{noun} {i}", layer) for i, layer in enumerate(self.layers, start=1)]
        named += [("tail", self.tail)] if self.tail else []
        shapes = [("input", str(self.stream_width), "-")] if self.stream_width else []
        shapes += [(name, str(layer.width), layer.activation) for name, layer in named]
        shapes += [("output", "-", "-")]
        first_bayesian = len(shapes) - self.bayesian_layers
        return [
            (*shape, "Bayesian" if i >= first_bayesian else "fixed")
            for i, shape in enumerate(shapes)
        ]

    def __str__(self) -> str:
        rows = [("layer", "width", "activation", "weights"), *self.rows()]
        lines = ["{:<10}{:>6}  {:<12}{}".format(*row) for row in rows]
        if self.bins:
            lines.append(f"numbers embedded in up to {self.bins} pieces")
        if self.dropout:
            lines.append(f"dropout {self.dropout:g}")
        if self.members > 1:
            lines.append(f"{self.members} such networks, mixed")
        return "\n".join(lines)
