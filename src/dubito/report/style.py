"""The look that all plots share, and their way into the page."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

INK, MUTED, RULE = "#1c2733", "#5b6875", "#d9dee4"
BLUE, ORANGE, GREEN, GREY = "#2463a6", "#d9730d", "#1d8a6b", "#aab4bf"

_STYLE: dict[str, Any] = {
    "font.size": 9.5,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#edf0f3",
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "lines.linewidth": 1.8,
    "text.parse_math": False,
    "svg.hashsalt": "dubito",  # the same plot gives the same bytes
}


@dataclass(frozen=True)
class Plot:
    """A picture and its words. The user's names and labels go in the words, never the picture."""

    title: str
    reading: str  # a sentence on how to read it
    image: str  # a data address


@contextmanager
def house_style() -> Iterator[None]:
    """Draw within this. The caller's own Matplotlib settings neither apply nor change."""
    with matplotlib.style.context(["default", _STYLE]):
        yield


def new_axes(width: float = 4.6, height: float = 3.1) -> Axes:
    """Axes on a figure that pyplot does not know, so that no window or backend is involved."""
    return Figure(figsize=(width, height), layout="constrained").add_subplot()


def embedded(axes: Axes) -> str:
    """The figure as the address of an SVG image."""
    figure, svg = axes.figure, io.BytesIO()
    assert isinstance(figure, Figure)
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None}, transparent=True)
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
