"""The record from which a network is built."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from html import escape
from itertools import islice
from typing import ClassVar, Literal, Self

ACTIVATIONS = ("relu", "elu", "selu", "sigmoid", "relu6", "leaky_relu", "silu")

Family = Literal["chain", "depth", "joint"]

Shape = tuple[int, int, int]
"""The height, width and channels of what enters. A table's embedding is (1, 1, features)."""


@dataclass(frozen=True)
class Layer:
    """One hidden layer or dense residual block. With a `kernel` it is a convolution."""

    width: int
    activation: str = "relu"
    kernel: int | None = None
    stride: int = 1
    padded: bool = True

    @property
    def window(self) -> str:
        """As in ` 5x5/2 unpadded`; nothing for a dense layer."""
        stride = f"/{self.stride}" * (self.stride > 1) + " unpadded" * (not self.padded)
        return f" {self.kernel}x{self.kernel}{stride}" if self.kernel else ""

    def side_after(self, side: int) -> int:
        """Of a convolution's maps, from those of its input."""
        lost = 0 if self.padded else (self.kernel or 1) - 1
        return -(-(side - lost) // self.stride)


@dataclass(frozen=True)
class ConvBlock:
    """Convolutions in a row. A `projection` skip is a 1x1 convolution, for a change of shape."""

    layers: tuple[Layer, ...]
    skip: Literal["identity", "projection"] | None = None


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A network's shape. It compares by value and prints as a table.

    Attributes:
        family: `chain` has one exit. `depth` is a Depth Uncertainty Network, and `joint` is the
            network of `auto`: both have an exit after every block.
        layers: The dense hidden layers of a chain, else the dense blocks.
        stream_width: Width of the dense input block and of the stream that the blocks add to.
        input_convolutions: On images, the blocks before the first exit.
        exit_convolutions: On images, the blocks that have an exit after them.
        pooled: Whether an exit averages its feature maps or flattens them.
        tail: The hidden layer of the output block that all exits share, if it has one.
        bayesian_layers: How many layers, counted back from the output layer, are variational.
        skips: Whether a dense block adds to its input or replaces it.
        dropout: Share of hidden units dropped, in training and in each frozen draw.
        bins: Most pieces in the piecewise-linear embedding of a number; 0 for no embedding.
        repeats: Whether each value that many rows share in a number has a weight of its own.
        noise: Whether regression noise depends on the `input` or is `constant`.
        members: Networks of this shape trained side by side: ensemble members or folds.
    """

    family: Family = "chain"
    layers: tuple[Layer, ...] = ()
    stream_width: int | None = None
    input_convolutions: tuple[ConvBlock, ...] = ()
    exit_convolutions: tuple[ConvBlock, ...] = ()
    pooled: bool = False
    tail: Layer | None = None
    bayesian_layers: int = 0
    skips: bool = True
    dropout: float = 0.0
    bins: int = 0
    repeats: bool = False
    noise: Literal["input", "constant"] = "input"
    members: int = 1

    @property
    def blocks(self) -> tuple[Layer, ...]:
        """The dense layers that have an exit after them."""
        return () if self.family == "chain" else self.layers

    @property
    def convolutions(self) -> tuple[ConvBlock, ...]:
        """All the convolutional blocks."""
        return self.input_convolutions + self.exit_convolutions

    @property
    def head(self) -> tuple[Layer, ...]:
        """The hidden layers between an exit and the output layer."""
        if self.family == "chain":
            return self.layers
        return (self.tail,) if self.tail else ()

    @property
    def hidden(self) -> tuple[Layer, ...]:
        """Every layer on the deepest path but the dense input block and the output layer."""
        convolutions = (layer for block in self.convolutions for layer in block.layers)
        return (*convolutions, *self.blocks, *self.head)

    @property
    def depth(self) -> int:
        """Blocks between the first exit and the last."""
        return len(self.blocks) + len(self.exit_convolutions)

    def with_hidden(self, hidden: Sequence[Layer]) -> Self:
        """The same wiring, with other layers in place of `self.hidden`."""
        source = iter(hidden)

        def refill(blocks: tuple[ConvBlock, ...]) -> tuple[ConvBlock, ...]:
            return tuple(replace(b, layers=tuple(islice(source, len(b.layers)))) for b in blocks)

        return replace(
            self,
            input_convolutions=refill(self.input_convolutions),
            exit_convolutions=refill(self.exit_convolutions),
            layers=tuple(islice(source, len(self.layers))),
            tail=next(source, None),
        )

    def pruned(self, depth: int) -> Self:
        """Without the blocks past `depth`."""
        exits = self.exit_convolutions[:depth]
        return replace(self, layers=self.layers[:depth], exit_convolutions=exits)

    def rows(self) -> list[tuple[str, str, str, str]]:
        """Name, width, activation and kind of weights of each layer, input first."""
        shapes = [("input", str(self.stream_width), "-")] if self.stream_width else []
        named = zip(self._names(), self.hidden, strict=True)
        shapes += [(name, str(layer.width), layer.activation) for name, layer in named]
        shapes += [("output", "-", "-")]
        first_bayesian = len(shapes) - self.bayesian_layers
        return [
            (*shape, "Bayesian" if i >= first_bayesian else "fixed")
            for i, shape in enumerate(shapes)
        ]

    def summary(self) -> str:
        """One line, as in `32 relu, 32 relu; 24 bins; 1 Bayesian` or `16 5x5/2 relu`."""
        stream = [str(self.stream_width)] if self.stream_width else []
        layers = ", ".join(stream + [f"{x.width}{x.window} {x.activation}" for x in self.hidden])
        counts = {"bins": self.bins, "Bayesian": self.bayesian_layers}
        counts["members"] = self.members * (self.members > 1)
        parts = [layers, *(f"{count} {name}" for name, count in counts.items() if count)]
        return "; ".join(parts + ["repeats"] * self.repeats)

    def __str__(self) -> str:
        rows = [("layer", "width", "activation", "weights"), *self.rows()]
        name_width = max(10, *(len(row[0]) for row in rows))
        lines = [f"{row[0]:<{name_width}}{row[1]:>6}  {row[2]:<12}{row[3]}" for row in rows]
        if self.bins:
            lines.append(f"numbers embedded in up to {self.bins} pieces")
        if self.repeats:
            lines.append("often repeated numbers are categories too")
        if self.dropout:
            lines.append(f"dropout {self.dropout:g}")
        if self.members > 1:
            lines.append(f"{self.members} such networks, mixed")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{escape(str(self))}</pre>"

    def _names(self) -> Iterator[str]:
        for noun, blocks in (("conv", self.input_convolutions), ("block", self.exit_convolutions)):
            for i, block in enumerate(blocks, start=1):
                yield from (f"{noun} {i}{layer.window}" for layer in block.layers)
        noun = "hidden" if self.family == "chain" else "block"
        yield from (f"{noun} {i}" for i in range(1, len(self.layers) + 1))
        if self.tail:
            yield "tail"


@dataclass(frozen=True)
class Site:
    """A hidden layer of the user's own network, as it came."""

    name: str
    layer: Layer  # its activation is "-" if it has none of its own
    weights: int
    positions: int  # at which it is applied to one row
    is_resizable: bool
    source: int | None  # the resizable layer that it reads


@dataclass(frozen=True, kw_only=True)
class OwnArchitecture(Architecture):
    """The shape of the user's own network. Its `layers` are all the hidden ones, as they run.

    Attributes:
        sites: What each layer was, and whether it can change.
        exits: For each exit, how many layers run before it.
        features: How many the output layer read.
    """

    sites: tuple[Site, ...]
    exits: tuple[int, ...]
    features: int

    KEPT: ClassVar[str] = "own"
    """In the place of an activation: whichever the layer came with."""

    @property
    def depth(self) -> int:
        return len(self.exits) - 1

    def with_hidden(self, hidden: Sequence[Layer]) -> Self:
        """A width or an activation that the graph does not let change stays as it came."""

        def allowed(layer: Layer, site: Site) -> Layer:
            is_kept = layer.activation == self.KEPT or site.layer.activation == "-"
            width = layer.width if site.is_resizable else site.layer.width
            return Layer(width, site.layer.activation if is_kept else layer.activation)

        return replace(self, layers=tuple(map(allowed, hidden, self.sites)))

    def pruned(self, depth: int) -> Self:
        layers, tail = self.layers[: self.exits[depth]], self.bayesian_layers
        tail = max(tail - len(self.layers) + len(layers), min(tail, 1))
        return replace(self, layers=layers, exits=self.exits[: depth + 1], bayesian_layers=tail)

    def _names(self) -> Iterator[str]:
        return (site.name for site in self.sites[: len(self.layers)])
