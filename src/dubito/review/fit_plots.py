"""Plots of the network that a fit found, and of how it got there."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
from matplotlib.patches import Rectangle
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from dubito.architecture import Architecture, OwnArchitecture
from dubito.review.plots import BLUE, GREY, INK, MUTED, ORANGE, THIRD, Plot, new_axes
from dubito.runtime.model import Model
from dubito.runtime.record import Finalist, OutlierHistogram, SearchPoint

_HALF_BOX = 0.17
_RAIL = 1.35  # the height of the line that joins the early exits; the tallest layer reaches 1
_KERNEL = re.compile(r" \d+x\d+\S*$")  # no room for it under a layer
_MOST_LABELS = 12


def network_plot(model: Model) -> Plot:
    """The layers from left to right, each as tall as the root of its width."""
    architecture, (name, width) = model.architecture, model.schema.network_input
    rows = [(name, str(width), "-", "data"), *architecture.rows()]
    widths = np.array([int(width) for _, width, _, _ in rows[:-1]] + [model.task.outputs])
    halves, every = 0.12 + 0.88 * np.sqrt(widths / widths.max()), -(-len(rows) // _MOST_LABELS)
    axes = new_axes(9.4, 2.4, xlim=(-0.6, len(rows) - 0.4), ylim=(-1.9, _RAIL + 0.1))
    axes.set_axis_off()
    for x, ((name, _, activation, kind), half) in enumerate(zip(rows, halves, strict=True)):
        color = {"data": GREY, "Bayesian": ORANGE}.get(kind, BLUE)
        axes.add_patch(Rectangle((x - _HALF_BOX, -half), 2 * _HALF_BOX, 2 * half, color=color))
        if (len(rows) - 1 - x) % every == 0:
            detail = f"{widths[x]}" if activation == "-" else f"{widths[x]} {activation}"
            axes.text(x, -1.25, _KERNEL.sub("", name), ha="center", va="top", color=INK)
            axes.text(x, -1.58, detail, ha="center", va="top", color=MUTED, fontsize=8.5)
        if x:
            ends, between = [x - 1 + _HALF_BOX, x - _HALF_BOX], halves[x - 1 : x + 1]
            axes.fill_between(ends, -between, between, color=GREY, alpha=0.2, linewidth=0)
    if architecture.depth:
        *exits, last = _exits(architecture)
        axes.vlines(exits, halves[exits], _RAIL, color=MUTED, linewidth=1)
        axes.hlines(_RAIL, exits[0], head := last + 1, color=MUTED, linewidth=1)
        arrow = {"arrowstyle": "-|>", "color": MUTED, "shrinkA": 0, "shrinkB": 0}
        axes.annotate("", (head, halves[head]), (head, _RAIL), arrowprops=arrow)
    return Plot(axes, "The network", " ".join(_network_caption(architecture)))


def _exits(architecture: Architecture) -> list[int]:
    """The places in the plot of the layers that have an exit after them."""
    if isinstance(architecture, OwnArchitecture):
        return list(architecture.exits)
    first = sum(len(block.layers) for block in architecture.input_convolutions) or 1
    lengths = [len(block.layers) for block in architecture.exit_convolutions]
    return list(accumulate([first, *(lengths or [1] * len(architecture.blocks))]))


def _network_caption(architecture: Architecture) -> Iterator[str]:
    yield "Rows pass from left to right, and taller layers are wider."
    yield "Blue layers have fixed weights."
    yield "Orange ones are Bayesian, and answer with several frozen draws."
    if architecture.depth:
        yield "The line above joins the early exits: one pass gives an answer at every depth."
    if architecture.members > 1:
        yield f"{architecture.members} networks of this shape are mixed."
    if architecture.dropout:
        yield f"Dropout is {architecture.dropout:g}."
    if architecture.repeats:
        yield "A number that many rows share is also a category."
    if architecture.bins:
        yield f"Each number is embedded in up to {architecture.bins} linear pieces."


def search_plots(model: Model) -> Iterator[Plot]:
    """Those that the model's method has a record for."""
    record = model.record
    if record.search:
        yield from _controller_plots(record.search)
    if record.finalists:
        yield _finalists_plot(record.finalists)
    if record.depth_posterior:
        yield _depth_plot(record.depth_posterior, model.architecture.depth)


def _controller_plots(points: Sequence[SearchPoint]) -> Iterator[Plot]:
    """The fit of the sampled networks, and their uncertainty, as the search went on."""
    progress = [point.progress for point in points]
    fit, spread = (new_axes(*THIRD, xlabel="Course of the search") for _ in range(2))
    for axes in (fit, spread):
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    fit.plot(progress, [point.nll for point in points], color=BLUE)
    fit.set_ylabel("Validation NLL", color=BLUE)
    entropy = fit.twinx()
    entropy.plot(progress, [point.entropy for point in points], color=ORANGE)
    entropy.set_ylabel("Controller's entropy", color=ORANGE)
    entropy.set_ylim(0, 1.05)
    entropy.grid(visible=False)
    caption = (
        "Blue is the loss of the networks that were tried, and should fall. Orange is 1 while "
        "every choice is equally likely, and falls as the search settles on a network."
    )
    yield Plot(fit, "The search", caption)

    spread.plot(progress, [p.ordinary_variance for p in points], color=BLUE, label="Ordinary rows")
    spread.plot(progress, [p.outlier_variance for p in points], color=ORANGE, label="Outliers")
    spread.set(ylabel="Variance over weight draws", ylim=(0, None))
    spread.legend()
    caption = (
        "The search prefers networks whose draws agree on ordinary rows and disagree on "
        "made-up outliers, so orange should end above blue."
    )
    yield Plot(spread, "What the search rewarded", caption)


def _finalists_plot(finalists: Sequence[Finalist]) -> Plot:
    """Quality against latency, or against multiply-adds where no latency was measured."""
    is_timed = finalists[0].latency_ms is not None
    costs = [finalist.latency_ms or finalist.multiply_adds for finalist in finalists]
    has_objective = finalists[0].objective is not None
    losses = [each.nll if each.objective is None else each.objective for each in finalists]
    unit = "Expected ms" if is_timed else "Multiply-adds"
    label = "Objective" if has_objective else "Validation NLL"
    axes = new_axes(*THIRD, xlabel=f"{unit} for one row", ylabel=label)
    axes.scatter(costs[1:], losses[1:], color=GREY, label="Others")
    axes.scatter(costs[:1], losses[:1], color=ORANGE, label="Chosen")
    for number, place in enumerate(zip(costs, losses, strict=True), start=1):
        axes.annotate(str(number), place, xytext=(4, 3), textcoords="offset points", fontsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    if not is_timed:
        axes.xaxis.set_major_formatter(EngFormatter())
    axes.legend()
    how = "The search also weighs doubt about outliers, which is not shown."
    if has_objective:
        how = "The objective is the validation NLL, less a reward for doubt about outliers."
    elif any(finalist.divergence is not None for finalist in finalists):
        how = (
            "A student's NLL is the teacher's plus its divergence from the teacher. Only the best "
            "student had the full training."
        )
    caption = f"The candidates, numbered as in the table. Lower and further left is better. {how}"
    return Plot(axes, f"Quality against {'latency' if is_timed else 'cost'}", caption)


def _depth_plot(posterior: Sequence[float], kept: int) -> Plot:
    """q(depth), with the pruned depths in grey."""
    depths = range(len(posterior))
    axes = new_axes(*THIRD, xlabel="Depth, in blocks", ylabel="Posterior probability")
    axes.bar(depths, posterior, color=[BLUE if depth <= kept else GREY for depth in depths])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(axis="x", visible=False)
    pruned = " Grey depths were pruned." if kept < len(posterior) - 1 else ""
    caption = (
        "The weight of each depth's answer in the mixture. Several tall bars mean that the data "
        f"leaves the depth in doubt, and their disagreement counts as uncertainty.{pruned}"
    )
    return Plot(axes, "Depth posterior", caption)


def outlier_plot(histogram: OutlierHistogram) -> Plot:
    """One column in the training rows and in the outliers. Its section has the caption."""
    axes = new_axes(3.0, 1.6, yticks=[])
    axes.stairs(histogram.ordinary, histogram.edges, fill=True, color=BLUE, alpha=0.45)
    axes.stairs(histogram.outliers, histogram.edges, color=ORANGE, linewidth=1.6)
    axes.spines["left"].set_visible(False)
    axes.grid(visible=False)
    return Plot(axes, histogram.column)
