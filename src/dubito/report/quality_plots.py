"""Plots of how good the answers are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import PercentFormatter
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_curve

from dubito import metrics
from dubito.arrays import Array, Bools, Floats, Ints
from dubito.display import format_score
from dubito.predictive.design import Design
from dubito.predictive.novelty.detector import Detector
from dubito.predictive.policy import Policy
from dubito.report.intervals import Z, wilson
from dubito.report.style import BLUE, GREEN, GREY, INK, ORANGE, Plot, embedded, new_axes

_CURVE_POINTS = 100
_THIRD = (3.3, 2.9)  # inches: three fit across the page
_FEWEST_KEPT = 10  # the mean error of fewer rows is noise, and would tell of single rows


@dataclass(frozen=True)
class Reliability:
    """Stated probabilities against what came true. All arrays are [point]."""

    stated: Floats
    observed: Floats
    rows: Floats
    reading: str


def ranking_plots(
    truth: Bools, stated: Floats, called: Bools, weights: Floats, subject: str
) -> list[Plot]:
    """The ROC and precision-recall curves of probabilities [row], and where the decisions lie."""
    roc, exact, weighted = new_axes(*_THIRD), new_axes(*_THIRD), {"sample_weight": weights}
    recall, fallout = (np.average(called, weights=weights * rows) for rows in (truth, ~truth))
    chance, precision = np.average(truth, weights=weights), ""
    roc.plot([0, 1], [0, 1], color=GREY, linewidth=1, linestyle="--")
    roc.plot(*_thinned(*roc_curve(truth, stated, **weighted)[:2]), color=BLUE)
    roc.plot(fallout, recall, "o", color=ORANGE)
    roc.set(xlabel="False positive rate", ylabel="Recall")
    precisions, recalls, _ = precision_recall_curve(truth, stated, **weighted)
    exact.axhline(chance, color=GREY, linewidth=1, linestyle="--")
    exact.plot(*_thinned(recalls[:-1], precisions[:-1]), color=BLUE)
    if called.any():
        right = np.average(truth, weights=weights * called)
        exact.plot(recall, right, "o", color=ORANGE)
        precision = f", at a precision of {right:.1%}"
    exact.set(xlabel="Recall", ylabel="Precision", xlim=(-0.03, 1.03), ylim=(0, 1.03))
    return [
        Plot(
            "ROC curve",
            f"For {subject}, at every threshold. The dashed line is chance, and the orange point "
            f"is the model's predictions: they find {recall:.1%}, and wrongly call "
            f"{fallout:.1%} of the rest.",
            embedded(roc),
        ),
        Plot(
            "Precision and recall",
            f"The predictions find {recall:.1%}{precision}. Average precision is "
            f"{average_precision_score(truth, stated, **weighted):.3f}, and chance (dashed) is "
            f"{chance:.3f}.",
            embedded(exact),
        ),
    ]


def cost_curve(
    truth: Bools, stated: Floats, weights: Floats, costs: Floats, thresholds: Floats
) -> Floats:
    """[threshold] the cost a row if those above it are called. `costs` is [truth, called]."""
    paid, order = np.zeros(len(thresholds)), np.argsort(stated)
    places = np.searchsorted(stated[order], thresholds, side="right")
    for (passed, called), rows in zip(costs, (~truth, truth), strict=True):
        running = np.r_[0, (weights * rows)[order].cumsum()]
        paid += passed * running[places] + called * (running[-1] - running[places])
    return paid / float(weights.sum())


def cost_plot(
    truth: Bools, stated: Floats, weights: Floats, costs: Floats | None, subject: str
) -> Plot:
    """The cost a row against the threshold. Without `costs`, every mistake costs 1."""
    matrix = 1 - np.eye(2) if costs is None else costs
    thresholds = np.linspace(0, 1, 4 * _CURVE_POINTS + 1)
    curve, axes = cost_curve(truth, stated, weights, matrix, thresholds), new_axes(*_THIRD)
    axes.plot(thresholds, curve, color=BLUE)
    axes.set(xlabel="Threshold", ylabel="Cost a row", ylim=(0, None))
    reading = f"A row is called {subject} above the threshold. "
    false_alarm, miss = matrix[0, 1] - matrix[0, 0], matrix[1, 0] - matrix[1, 1]
    if min(false_alarm, miss) > 0:
        used = np.array([false_alarm / (false_alarm + miss)])
        paid = cost_curve(truth, stated, weights, matrix, used)
        axes.plot(used, paid, "o", color=ORANGE)
        reading += f"The model's, {used[0]:.3g} (orange), costs {format_score(paid[0], 3)}. "
    best = curve.argmin()
    reading += f"With hindsight, {thresholds[best]:.3g} costs {format_score(curve[best], 3)}."
    unstated = " No costs were given, so each mistake counts 1." if costs is None else ""
    return Plot("Cost against threshold", reading + unstated, embedded(axes))


def bin_means(values: Array, design: Design, bins: Sequence[Ints]) -> Floats:
    """[bin] of `values` [row], by the rows' weights."""
    return np.array([np.average(values[rows], weights=design.weights[rows]) for rows in bins])


def actual_plot(predicted: Floats, actual: Floats, design: Design, bins: Sequence[Ints]) -> Plot:
    """Mean true value against mean prediction in `bins` of rows, and the two totals."""
    x, y = (bin_means(values, design, bins) for values in (predicted, actual))
    errors = [Z * design.take(rows).standard_error((actual - predicted)[rows]) for rows in bins]
    total, expected = float(design.weights @ actual), float(design.weights @ predicted)
    axes = new_axes()
    lower, upper = np.array([np.quantile(actual[rows], [0.25, 0.75]) for rows in bins]).T
    axes.fill_between(x, lower, upper, color=BLUE, alpha=0.1, linewidth=0)
    axes.plot(x[[0, -1]], x[[0, -1]], color=GREY, linewidth=1, linestyle="--")
    axes.vlines(x, y - errors, y + errors, color=BLUE, alpha=0.45)
    axes.plot(x, y, "o-", color=BLUE, markersize=4.5)
    axes.set(xlabel="Mean prediction", ylabel="Mean true value")
    ratio = f" ({expected / total:.1%} of it)" if actual.min() >= 0 < total else ""
    return Plot(
        "Predicted against actual",
        f"The true values total {format_score(total)}, and the predictions "
        f"{format_score(expected)}{ratio}. Rows are grouped by their prediction. Unbiased "
        "groups lie on the dashed line, within the bars (95% intervals). The band holds the middle "
        "half of the true values.",
        embedded(axes),
    )


def misses_plot(
    predicted: Floats, sides: Ints, design: Design, bins: Sequence[Ints], coverage: float
) -> Plot:
    """The share of true values above (`sides` 1) and below (-1) their intervals, by prediction."""
    axes, x = new_axes(), bin_means(predicted, design, bins)
    axes.axhline((1 - coverage) / 2, color=GREY, linewidth=1, linestyle="--")
    for side, name, color in ((1, "Above the interval", ORANGE), (-1, "Below it", BLUE)):
        shares = bin_means(sides == side, design, bins)
        axes.plot(x, shares, "o-", color=color, markersize=4.5, label=name)
    axes.set(xlabel="Mean prediction", ylabel="True values", ylim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    return Plot(
        "Where the intervals miss",
        "The same groups. Intervals that suit small and large predictions alike, and miss equally "
        "on both sides, keep both curves near the dashed line.",
        embedded(axes),
    )


def reliability_plot(points: Reliability) -> Plot:
    """Observed against stated probability, with Wilson intervals."""
    axes = new_axes(*_THIRD)
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=1, linestyle="--")
    axes.vlines(points.stated, *wilson(points.observed, points.rows), color=BLUE, alpha=0.35)
    axes.plot(points.stated, points.observed, "o-", color=BLUE, markersize=4.5)
    axes.set(xlabel="Stated probability", ylabel="Share that came true")
    reading = "Honest answers lie on the dashed line, within the bars (95% intervals)."
    return Plot("Reliability", f"{points.reading} {reading}", embedded(axes))


def risk_coverage_plot(errors: Floats, confidence: Floats, weights: Floats, risk_name: str) -> Plot:
    """The error among the surest rows, as more and more are kept."""
    kept, risk = metrics.risk_coverage(errors, confidence, sample_weight=weights)
    first = min(_FEWEST_KEPT, len(kept)) - 1
    shown = np.unique(np.linspace(first, len(kept) - 1, _CURVE_POINTS).astype(int))
    axes = new_axes(*_THIRD)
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


def novelty_plot(detector: Detector, others: Mapping[str, Floats], policy: Policy) -> Plot:
    """For each kind of row, the share that lies above each novelty score."""
    kept, false_alarm = detector.thresholds, policy.false_alarm
    ranks = np.linspace(1, kept.rows, 4 * _CURVE_POINTS)
    ordinary = np.interp(ranks, kept.misses, kept.bars)  # scores that lie as the held-out ones did
    threshold = float(kept.bars[policy.unfamiliar(1 - detector.p_values)].min(initial=kept.bars[0]))
    highest = max(float(np.quantile(scores, 0.9)) for scores in (ordinary, *others.values()))
    low, span = float(ordinary.min()), max(threshold - float(ordinary.min()), 1e-6)
    grid = np.linspace(low, low + np.clip(highest - low, 1.5 * span, 4 * span), _CURVE_POINTS)
    axes = new_axes(*_THIRD)
    curves = {"Held-out rows": ordinary, **others}
    for (name, scores), color in zip(curves.items(), (BLUE, ORANGE, GREEN, INK), strict=False):
        above = 1 - np.searchsorted(np.sort(scores), grid, side="right") / len(scores)
        flagged = policy.unfamiliar(detector.ranks(scores)).mean()
        axes.plot(grid, above, color=color, label=f"{name}: {flagged:.0%}")
    axes.axvline(threshold, color=GREY, linewidth=1, linestyle="--")
    axes.set(xlabel="Novelty score", ylabel="Rows with a higher score", ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0.2)
    return Plot(
        "Novelty",
        "Rows to the right of the dashed line are called unfamiliar, and the legend gives their "
        f"share; for ordinary rows it should be {100 * false_alarm:g}% or less. Shuffling makes "
        "odd combinations of ordinary parts, as far as those parts are related.",
        embedded(axes),
    )


def _thinned(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """A few hundred points, evenly spread along the curve."""
    along = np.r_[0, np.cumsum(np.abs(np.diff(x)) + np.abs(np.diff(y)))]
    kept = np.unique(np.searchsorted(along, np.linspace(0, along[-1], 3 * _CURVE_POINTS)))
    return x[kept], y[kept]
