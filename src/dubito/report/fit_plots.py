"""Plots of what the fit found, and of how it got there."""

import re
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from dubito.architecture import Architecture, OwnArchitecture
from dubito.data.inputs import Schema
from dubito.report.style import BLUE, GREY, INK, MUTED, ORANGE, Plot, embedded, new_axes
from dubito.runtime.record import Finalist, OutlierHistogram, SearchPoint

_HALF_BOX = 0.17
_RAIL = 1.35  # the tallest layer reaches 1
_KERNEL = re.compile(r" \d+x\d+\S*$")  # no room for it under a layer
_MOST_LABELS = 12
_SMALL = (3.3, 2.7)  # inches: three fit across the page


def network_plot(architecture: Architecture, schema: Schema, outputs: int) -> Plot:
    """The layers from left to right, each as tall as the root of its width."""
    name, width = schema.network_input
    rows = [(name, str(width), "-", "data"), *architecture.rows()]
    widths = np.array([int(width) for _, width, _, _ in rows[:-1]] + [outputs])
    halves = 0.12 + 0.88 * np.sqrt(widths / widths.max())
    axes = new_axes(9.4, 2.4)
    every = -(-len(rows) // _MOST_LABELS)
    for x, ((name, _, activation, kind), half) in enumerate(zip(rows, halves, strict=True)):
        color = {"data": GREY, "Bayesian": ORANGE}.get(kind, BLUE)
        axes.add_patch(Rectangle((x - _HALF_BOX, -half), 2 * _HALF_BOX, 2 * half, color=color))
        if (len(rows) - 1 - x) % every == 0:
            detail = f"{widths[x]}" if activation == "-" else f"{widths[x]} {activation}"
            axes.text(x, -1.25, _KERNEL.sub("", name), ha="center", va="top", color=INK)
            axes.text(x, -1.58, detail, ha="center", va="top", color=MUTED, fontsize=8.5)
        if x:
            ends = [x - 1 + _HALF_BOX, x - _HALF_BOX]
            between = halves[x - 1 : x + 1]
            axes.fill_between(ends, -between, between, color=GREY, alpha=0.2, linewidth=0)
    if architecture.depth:
        _draw_exits(axes, _exits(architecture), halves.tolist())
    axes.set(xlim=(-0.6, len(rows) - 0.4), ylim=(-1.9, _RAIL + 0.1))
    axes.set_axis_off()
    return Plot("The network", _network_reading(architecture), embedded(axes))


def _exits(architecture: Architecture) -> list[int]:
    """The places in the plot of the layers that have an exit after them."""
    if isinstance(architecture, OwnArchitecture):
        return list(architecture.exits)
    first = sum(len(block.layers) for block in architecture.input_convolutions) or 1
    lengths = [len(block.layers) for block in architecture.exit_convolutions]
    return list(accumulate([first, *(lengths or [1] * len(architecture.blocks))]))


def _draw_exits(axes: Axes, places: Sequence[int], halves: Sequence[float]) -> None:
    """A rail above the layers, from the input block and the early blocks to the shared head."""
    head, exits = places[-1] + 1, places[:-1]
    axes.vlines(exits, [halves[x] for x in exits], _RAIL, color=MUTED, linewidth=1)
    axes.hlines(_RAIL, exits[0], head, color=MUTED, linewidth=1)
    arrow = {"arrowstyle": "-|>", "color": MUTED, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", (head, halves[head]), (head, _RAIL), arrowprops=arrow)


def _network_reading(architecture: Architecture) -> str:
    sentences = [
        "Rows pass from left to right, and taller layers are wider. Blue layers have fixed "
        "weights; orange ones are Bayesian, and answer with several frozen draws."
    ]
    if architecture.depth:
        sentences.append(
            "The line above joins the early exits: one pass gives an answer at every depth."
        )
    if architecture.members > 1:
        sentences.append(f"{architecture.members} networks of this shape are mixed.")
    if architecture.dropout:
        sentences.append(f"Dropout is {architecture.dropout:g}.")
    if architecture.repeats:
        sentences.append("A number that many rows share is also a category.")
    if architecture.bins:
        sentences.append(f"Each number is embedded in up to {architecture.bins} linear pieces.")
    return " ".join(sentences)


def search_plots(points: Sequence[SearchPoint]) -> list[Plot]:
    """The fit of the sampled networks, and their uncertainty, as the search went on."""
    progress = [point.progress for point in points]
    fit, spread = new_axes(*_SMALL), new_axes(*_SMALL)
    fit.plot(progress, [point.nll for point in points], color=BLUE)
    fit.set_ylabel("Validation NLL", color=BLUE)
    undecided = fit.twinx()
    undecided.plot(progress, [point.entropy for point in points], color=ORANGE)
    undecided.set_ylabel("Controller's entropy", color=ORANGE)
    undecided.set_ylim(0, 1.05)
    undecided.grid(visible=False)
    spread.plot(progress, [p.ordinary_variance for p in points], color=BLUE, label="Ordinary rows")
    spread.plot(progress, [p.outlier_variance for p in points], color=ORANGE, label="Outliers")
    spread.set(ylabel="Variance over weight draws", ylim=(0, None))
    spread.legend()
    for axes in (fit, spread):
        axes.set_xlabel("Course of the search")
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return [
        Plot(
            "The search",
            "Blue is the loss of the networks that were tried, and should fall. Orange is 1 while "
            "every choice is equally likely, and falls as the search settles on a network.",
            embedded(fit),
        ),
        Plot(
            "What the search rewarded",
            "The search prefers networks whose draws agree on ordinary rows and disagree on "
            "made-up outliers, so orange should end above blue.",
            embedded(spread),
        ),
    ]


def finalists_plot(finalists: Sequence[Finalist]) -> Plot:
    """Quality against latency, or against multiply-adds where no latency was measured."""
    is_timed = finalists[0].latency_ms is not None
    costs = [finalist.latency_ms or finalist.multiply_adds for finalist in finalists]
    nlls = [finalist.nll for finalist in finalists]
    axes = new_axes(*_SMALL)
    axes.scatter(costs[1:], nlls[1:], color=GREY, label="Others")
    axes.scatter(costs[:1], nlls[:1], color=ORANGE, label="Chosen")
    for number, place in enumerate(zip(costs, nlls, strict=True), start=1):
        axes.annotate(str(number), place, xytext=(4, 3), textcoords="offset points", fontsize=8)
    axes.set_xlabel("Expected ms for one row" if is_timed else "Multiply-adds for one row")
    axes.set_ylabel("Validation NLL")
    axes.xaxis.set_major_locator(MaxNLocator(4))
    if not is_timed:
        axes.xaxis.set_major_formatter(EngFormatter())
    axes.legend()
    how = "The search also weighs doubt about outliers, which is not shown."
    if any(finalist.divergence is not None for finalist in finalists):
        how = (
            "A student's NLL is the teacher's plus its divergence from the teacher. Only the best "
            "student had the full training."
        )
    return Plot(
        "Quality against latency" if is_timed else "Quality against cost",
        f"The candidates, numbered as in the table. Lower and further left is better. {how}",
        embedded(axes),
    )


def depth_plot(posterior: Sequence[float], kept: int) -> Plot:
    """q(depth), with the pruned depths in grey."""
    depths = range(len(posterior))
    axes = new_axes(*_SMALL)
    axes.bar(depths, posterior, color=[BLUE if depth <= kept else GREY for depth in depths])
    axes.set(xlabel="Depth, in blocks", ylabel="Posterior probability")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(axis="x", visible=False)
    pruned = " Grey depths were pruned." if kept < len(posterior) - 1 else ""
    return Plot(
        "Depth posterior",
        "The weight of each depth's answer in the mixture. Several tall bars mean that the data "
        f"leaves the depth in doubt, and their disagreement counts as uncertainty.{pruned}",
        embedded(axes),
    )


def outlier_plot(histogram: OutlierHistogram) -> Plot:
    """One column in the training rows and in the outliers. Its reading is the section's."""
    axes = new_axes(3.0, 1.6)
    axes.stairs(histogram.ordinary, histogram.edges, fill=True, color=BLUE, alpha=0.45)
    axes.stairs(histogram.outliers, histogram.edges, color=ORANGE, linewidth=1.6)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    axes.grid(visible=False)
    return Plot(histogram.column, "", embedded(axes))
