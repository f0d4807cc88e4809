"""Plots of how good the answers are."""

from collections.abc import Mapping

import numpy as np
from matplotlib.ticker import PercentFormatter

from dubito import metrics
from dubito.arrays import Floats
from dubito.report.style import BLUE, GREEN, GREY, INK, ORANGE, Plot, embedded, new_axes
from dubito.report.views import Reliability

_Z = 1.96
_CURVE_POINTS = 100
_FEWEST_KEPT = 10  # the mean error of fewer rows is noise, and would tell of single rows


def reliability_plot(points: Reliability) -> Plot:
    """Observed against stated probability, with Wilson intervals."""
    axes = new_axes()
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=1, linestyle="--")
    axes.vlines(points.stated, *_wilson(points.observed, points.rows), color=BLUE, alpha=0.35)
    axes.plot(points.stated, points.observed, "o-", color=BLUE, markersize=4.5)
    axes.set(xlabel="Stated probability", ylabel="Share that came true")
    reading = "Honest answers lie on the dashed line, within the bars (95% intervals)."
    return Plot("Reliability", f"{points.reading} {reading}", embedded(axes))


def risk_coverage_plot(errors: Floats, confidence: Floats, risk_name: str) -> Plot:
    """The error among the surest rows, as more and more are kept."""
    kept, risk = metrics.risk_coverage(errors, confidence)
    first = min(_FEWEST_KEPT, len(kept)) - 1
    shown = np.unique(np.linspace(first, len(kept) - 1, _CURVE_POINTS).astype(int))
    axes = new_axes()
    axes.axhline(risk[-1], color=GREY, linewidth=1, linestyle="--")
    axes.plot(kept[shown], risk[shown], color=BLUE)
    axes.fill_between(kept[shown], risk[shown], color=BLUE, alpha=0.08)
    axes.set(xlabel="Rows kept, surest first", ylabel=risk_name, xlim=(0, 1), ylim=(0, None))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return Plot(
        "Risk and coverage",
        "Keep only the answers that the model is surest of, and this is the error that remains. "
        "The further below the dashed line (all rows), the more it pays to refer the rest.",
        embedded(axes),
    )


def novelty_plot(ordinary: Floats, others: Mapping[str, Floats], false_alarm: float) -> Plot:
    """For each kind of row, the share that lies above each novelty score."""
    threshold = float(np.quantile(ordinary, 1 - false_alarm))
    highest = max(float(np.quantile(scores, 0.9)) for scores in (ordinary, *others.values()))
    low, span = float(ordinary.min()), max(threshold - float(ordinary.min()), 1e-6)
    grid = np.linspace(low, low + np.clip(highest - low, 1.5 * span, 4 * span), _CURVE_POINTS)
    axes = new_axes()
    curves = {"Held-out rows": ordinary, **others}
    for (name, scores), color in zip(curves.items(), (BLUE, ORANGE, GREEN, INK), strict=False):
        above = 1 - np.searchsorted(np.sort(scores), grid, side="right") / len(scores)
        axes.plot(grid, above, color=color, label=f"{name}: {np.mean(scores > threshold):.0%}")
    axes.axvline(threshold, color=GREY, linewidth=1, linestyle="--")
    axes.set(xlabel="Novelty score", ylabel="Rows with a higher score", ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0.2)
    return Plot(
        "Novelty",
        "Rows to the right of the dashed line are called unfamiliar, and the legend gives their "
        f"share; for ordinary rows it should be near {100 * false_alarm:g}%. Shuffling makes odd "
        "combinations of ordinary parts, as far as those parts are related.",
        embedded(axes),
    )


def _wilson(share: Floats, rows: Floats) -> tuple[Floats, Floats]:
    center = (share + _Z**2 / (2 * rows)) / (1 + _Z**2 / rows)
    half = _Z * np.sqrt(share * (1 - share) / rows + _Z**2 / (4 * rows**2)) / (1 + _Z**2 / rows)
    return center - half, center + half
