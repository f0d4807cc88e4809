"""The look that all plots share, and the plots of how good the answers are."""

import base64
import io
import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_curve

from dubito import metrics
from dubito.arrays import Array, Bools, Floats, Ints
from dubito.data.encoded import EncodedImages, EncodedTensors
from dubito.display import format_score
from dubito.errors import DubitoWarning
from dubito.predictive.rates import RateRegression
from dubito.review.effects import Effect, each_column_shuffled
from dubito.review.evidence import FEWEST_ROWS, Evidence, Z, wilson

INK, MUTED = "#1c2733", "#5b6875"
BLUE, ORANGE, GREEN, GREY = "#2463a6", "#d9730d", "#1d8a6b", "#aab4bf"
THIRD = (3.3, 2.9)  # inches: three fit across the page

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
_GUIDE: dict[str, Any] = {"color": GREY, "linewidth": 1, "linestyle": "--"}
_DOTS: dict[str, Any] = {"marker": "o", "markersize": 4.5}
_CURVE_POINTS, _MOST_CURVE_CELLS = 100, 1_000_000
_BINS, _ROWS_PER_BIN = 10, 25
_LEVELS = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95])
_SHUFFLED_ROWS, _SHUFFLED_IMAGES = 5000, 300
_TILES = 4  # along each side of an image


@dataclass(frozen=True)
class Plot:
    """A picture with a title and a caption. The user's names and labels appear only in those."""

    axes: Axes
    title: str
    caption: str = ""

    @property
    def image(self) -> str:
        """The picture as the data URL of an SVG image."""
        figure, svg, no_metadata = self.axes.figure, io.BytesIO(), {"Date": None, "Creator": None}
        assert isinstance(figure, Figure)
        figure.savefig(svg, format="svg", metadata=no_metadata, transparent=True)
        return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def house_style() -> AbstractContextManager[None]:
    """Draw within this. The caller's own Matplotlib settings neither apply nor change."""
    return matplotlib.style.context(["default", _STYLE])


def new_axes(width: float = 4.6, height: float = 3.1, **settings: Any) -> Axes:
    """Axes on a figure that pyplot does not know, so that no window or backend is involved."""
    axes: Axes = Figure(figsize=(width, height), layout="constrained").add_subplot(**settings)
    return axes


def label_plots(evidence: Evidence) -> list[Plot]:
    """A classifier's ROC and precision-recall curves and, for two labels, its cost curve."""
    subject, classes = evidence.subject, evidence.classes
    about = np.arange(len(classes)) if subject is None else np.array([subject])
    rows = np.random.default_rng(0).permutation(evidence.rows)[: _MOST_CURVE_CELLS // len(about)]
    truth = (evidence.sample.targets[rows, None] == about).ravel()
    called = (evidence.choice.labels[rows, None] == about).ravel()
    if truth.all() or not truth.any():
        return []
    stated = evidence.outcomes.expectations[np.ix_(rows, about)].ravel()
    weights = evidence.weights[rows].repeat(len(about))
    name = "each label against the rest, pooled" if subject is None else f"“{classes[subject]}”"
    plots = _ranking_plots(truth, stated, called, weights, name)
    if len(classes) == 2:
        costs = evidence.policy.costs
        matrix = None if costs is None else np.array(costs) if subject else np.flip(costs)
        plots.append(_cost_plot(truth, stated, weights, matrix, name))
    return plots


def _ranking_plots(
    truth: Bools, stated: Floats, called: Bools, weights: Floats, name: str
) -> list[Plot]:
    recall, fallout = (np.average(called, weights=weights * rows) for rows in (truth, ~truth))
    roc = new_axes(*THIRD, xlabel="False positive rate", ylabel="Recall")
    roc.plot([0, 1], [0, 1], **_GUIDE)
    roc.plot(*_thinned(*roc_curve(truth, stated, sample_weight=weights)[:2]), color=BLUE)
    roc.plot(fallout, recall, "o", color=ORANGE)
    roc_caption = (
        f"For {name}, at every threshold. The dashed line is chance, and the orange point is the "
        f"model's predictions: they find {recall:.1%}, and wrongly call {fallout:.1%} of the rest."
    )

    precisions, recalls, _ = precision_recall_curve(truth, stated, sample_weight=weights)
    chance, found = np.average(truth, weights=weights), f"The predictions find {recall:.1%}"
    pr = new_axes(*THIRD, xlabel="Recall", ylabel="Precision", xlim=(-0.03, 1.03), ylim=(0, 1.03))
    pr.axhline(chance, **_GUIDE)
    pr.plot(*_thinned(recalls[:-1], precisions[:-1]), color=BLUE)
    if called.any():
        precision = np.average(truth, weights=weights * called)
        pr.plot(recall, precision, "o", color=ORANGE)
        found += f", at a precision of {precision:.1%}"
    average = average_precision_score(truth, stated, sample_weight=weights)
    caption = f"{found}. Average precision is {average:.3f}, and chance (dashed) is {chance:.3f}."
    return [Plot(roc, "ROC curve", roc_caption), Plot(pr, "Precision and recall", caption)]


def _thinned(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """A few hundred points, evenly spread along the curve."""
    along = np.r_[0, np.cumsum(np.abs(np.diff(x)) + np.abs(np.diff(y)))]
    kept = np.unique(np.searchsorted(along, np.linspace(0, along[-1], 3 * _CURVE_POINTS)))
    return x[kept], y[kept]


def cost_curve(
    truth: Bools, stated: Floats, weights: Floats, costs: Floats, thresholds: Floats
) -> Floats:
    """[threshold] the mean cost if the rows above it are called. `costs` is [truth, called]."""
    paid, order = np.zeros(len(thresholds)), np.argsort(stated)
    places = np.searchsorted(stated[order], thresholds, side="right")
    for (passed, called), rows in zip(costs, (~truth, truth), strict=True):
        running = np.r_[0, (weights * rows)[order].cumsum()]
        paid += passed * running[places] + called * (running[-1] - running[places])
    return paid / float(weights.sum())


def _cost_plot(
    truth: Bools, stated: Floats, weights: Floats, costs: Floats | None, name: str
) -> Plot:
    matrix = 1 - np.eye(2) if costs is None else costs
    thresholds = np.linspace(0, 1, 4 * _CURVE_POINTS + 1)
    curve = cost_curve(truth, stated, weights, matrix, thresholds)
    axes = new_axes(*THIRD, xlabel="Threshold", ylabel="Cost a row")
    axes.plot(thresholds, curve, color=BLUE)
    axes.set_ylim(0)
    caption = f"A row is called {name} above the threshold. "
    false_alarm, miss = matrix[0, 1] - matrix[0, 0], matrix[1, 0] - matrix[1, 1]
    if min(false_alarm, miss) > 0:
        used = np.array([false_alarm / (false_alarm + miss)])
        paid = cost_curve(truth, stated, weights, matrix, used)
        axes.plot(used, paid, "o", color=ORANGE)
        caption += f"The model's, {used[0]:.3g} (orange), costs {format_score(paid[0], 3)}. "
    best = curve.argmin()
    caption += f"With hindsight, {thresholds[best]:.3g} costs {format_score(curve[best], 3)}."
    unstated = " No costs were given, so each mistake counts 1." if costs is None else ""
    return Plot(axes, "Cost against threshold", caption + unstated)


def value_plots(evidence: Evidence) -> list[Plot]:
    """A regressor's predictions against the truth, and where its intervals miss."""
    if evidence.rows < _ROWS_PER_BIN:  # a point could reveal single rows
        return []
    actual, answers, design = evidence.sample.targets, evidence.answers, evidence.sample.design
    predicted, bins = answers["prediction"], _equal_bins(answers["prediction"])
    x, y = (_bin_means(values, evidence, bins) for values in (predicted, actual))
    errors = [Z * design.take(rows).standard_error((actual - predicted)[rows]) for rows in bins]
    lower, upper = np.array([np.quantile(actual[rows], [0.25, 0.75]) for rows in bins]).T
    means = new_axes(xlabel="Mean prediction", ylabel="Mean true value")
    means.fill_between(x, lower, upper, color=BLUE, alpha=0.1, linewidth=0)
    means.plot(x[[0, -1]], x[[0, -1]], **_GUIDE)
    means.vlines(x, y - errors, y + errors, color=BLUE, alpha=0.45)
    means.plot(x, y, color=BLUE, **_DOTS)
    total, expected = float(design.weights @ actual), float(design.weights @ predicted)
    ratio = f" ({expected / total:.1%} of it)" if actual.min() >= 0 < total else ""
    means_caption = (
        f"The true values total {format_score(total)}, and the predictions "
        f"{format_score(expected)}{ratio}. Rows are grouped by their prediction. Unbiased "
        "groups lie on the dashed line, within the bars (95% intervals). The band holds the middle "
        "half of the true values."
    )

    above = _bin_means(actual > answers["upper"], evidence, bins)
    below = _bin_means(actual < answers["lower"], evidence, bins)
    misses = new_axes(xlabel="Mean prediction", ylabel="True values")
    misses.axhline((1 - evidence.policy.coverage) / 2, **_GUIDE)
    misses.plot(x, above, color=ORANGE, label="Above the interval", **_DOTS)
    misses.plot(x, below, color=BLUE, label="Below it", **_DOTS)
    misses.set_ylim(0)
    misses.yaxis.set_major_formatter(PercentFormatter(1))
    misses.legend()
    misses_caption = (
        "The same groups. Intervals that suit small and large predictions alike, and miss equally "
        "on both sides, keep both curves near the dashed line."
    )
    return [
        Plot(means, "Predicted against actual", means_caption),
        Plot(misses, "Where the intervals miss", misses_caption),
        *([_lift_plot(evidence)] if isinstance(evidence.model.task, RateRegression) else []),
    ]


def lift(evidence: Evidence) -> tuple[Floats, Floats, Floats]:
    """[band] the expected and the actual rate, and what chance explains of their difference.

    The bands have about equal exposures, and run from the lowest predicted rates to the highest.
    """
    rates, mean = evidence.outcomes.expectations[:, 0], evidence.outcomes.summary.mean
    order, exposures = np.argsort(rates, kind="stable"), evidence.weights * mean / rates
    shares, count = exposures[order].cumsum() / exposures.sum(), len(_equal_bins(rates))
    starts = [0]
    for start in np.searchsorted(shares, np.arange(1, count) / count):
        if starts[-1] + FEWEST_ROWS <= start <= len(order) - FEWEST_ROWS:  # or it reveals rows
            starts.append(start)
    bands = np.split(order, starts[1:])
    expected, actual = (
        np.array([evidence.weights[rows] @ totals[rows] / exposures[rows].sum() for rows in bands])
        for totals in (mean, evidence.sample.targets)
    )
    return expected, actual, expected * [*map(evidence.margin_of_error, bands)]


def _lift_plot(evidence: Evidence) -> Plot:
    expected, actual, margins = lift(evidence)
    bands = 1 + np.arange(len(actual))
    axes = new_axes(xlabel="Band of exposure, lowest predicted rate first", ylabel="Rate")
    axes.bar(bands, actual, color=GREY, label="Actual")
    axes.errorbar(bands, expected, margins, color=BLUE, elinewidth=1, label="Expected", **_DOTS)
    axes.set(xticks=bands, ylim=(0, None))
    axes.legend()
    caption = (
        f"From the first band to the last, the actual rate goes from {format_score(actual[0], 3)} "
        f"to {format_score(actual[-1], 3)} for a unit of exposure, and the expected one from "
        f"{format_score(expected[0], 3)} to {format_score(expected[-1], 3)}. The blue lines show "
        "how far chance alone moves a band, 95% of the time."
    )
    return Plot(axes, "Lift", caption)


def _equal_bins(values: Floats) -> list[Ints]:
    """Positions, from those of the lowest values to the highest."""
    count = min(max(len(values) // _ROWS_PER_BIN, 1), _BINS)
    return np.array_split(np.argsort(values, kind="stable"), count)


def _bin_means(values: Array, evidence: Evidence, bins: list[Ints]) -> Floats:
    return np.array([np.average(values[rows], weights=evidence.weights[rows]) for rows in bins])


def reliability_plot(evidence: Evidence) -> Plot:
    """Stated probabilities against the shares that came true, with Wilson's intervals."""
    if evidence.classes:
        subject, labels, choice = evidence.subject, evidence.sample.targets, evidence.choice
        p = choice.confidence if subject is None else evidence.outcomes.expectations[:, subject]
        came_true, bins = labels == (choice.labels if subject is None else subject), _equal_bins(p)
        stated, observed = (_bin_means(values, evidence, bins) for values in (p, came_true))
        rows = np.array([evidence.sample.design.take(rows).effective_rows for rows in bins])
        name = "the predicted label" if subject is None else f"“{evidence.classes[subject]}”"
        caption = (
            f"Rows are grouped by the probability given to {name}, and each point shows how often "
            "that came true."
        )
    else:
        stated, rows = _LEVELS, np.array(evidence.effective_rows)
        observed = np.array([_interval_coverage(evidence, level) for level in _LEVELS])
        caption = (
            "Each point is the model's interval at one coverage, and shows how often it held the "
            "truth."
        )
    axes = new_axes(*THIRD, xlabel="Stated probability", ylabel="Share that came true")
    axes.plot([0, 1], [0, 1], **_GUIDE)
    axes.vlines(stated, *wilson(observed, rows), color=BLUE, alpha=0.35)
    axes.plot(stated, observed, color=BLUE, **_DOTS)
    caption += " Honest answers lie on the dashed line, within the bars (95% intervals)."
    return Plot(axes, "Reliability", caption)


def _interval_coverage(evidence: Evidence, level: float) -> float:
    # The user did not ask for this level, so do not warn if too few rows calibrate it.
    with warnings.catch_warnings(action="ignore", category=DubitoWarning):
        ends = evidence.outcomes.answers(replace(evidence.policy, coverage=level, max_width=None))
    actual = evidence.sample.targets
    return evidence.outcomes.mean((ends["lower"] <= actual) & (actual <= ends["upper"]))


def risk_coverage_plot(evidence: Evidence) -> Plot:
    """The error among the surest rows, as more and more are kept."""
    actual, answers = evidence.sample.targets, evidence.answers
    if evidence.classes:
        name, errors, sure = "Error rate", evidence.choice.labels != actual, answers["confidence"]
    else:
        name, errors = "Mean absolute error", abs(answers["prediction"] - actual)
        sure = -answers["std"]
    kept, risk = metrics.risk_coverage(errors, sure, sample_weight=evidence.weights)
    first = min(FEWEST_ROWS, len(kept)) - 1
    shown = np.unique(np.linspace(first, len(kept) - 1, _CURVE_POINTS).astype(int))
    axes = new_axes(*THIRD, xlabel="Rows kept, surest first", ylabel=name, xlim=(0, 1))
    axes.axhline(risk[-1], **_GUIDE)
    axes.plot(kept[shown], risk[shown], color=BLUE)
    axes.fill_between(kept[shown], risk[shown], color=BLUE, alpha=0.08)
    axes.set_ylim(0)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    caption = (
        "Keep only the answers that the model is surest of, and this is the error that remains. "
        "The further below the dashed line (all rows), the more it pays to refer the rest."
    )
    return Plot(axes, "Risk and coverage", caption)


def novelty_plot(evidence: Evidence) -> Plot:
    """For each kind of row, the share that lies above each novelty score."""
    detector, policy, curves = evidence.model.detector, evidence.policy, _novelty_scores(evidence)
    bars = detector.thresholds.bars
    threshold = float(bars[policy.unfamiliar(1 - detector.p_values)].min(initial=bars[0]))
    highest = max(float(np.quantile(scores, 0.9)) for scores in curves.values())
    low = float(curves["Held-out rows"].min())
    span = max(threshold - low, 1e-6)
    grid = np.linspace(low, low + np.clip(highest - low, 1.5 * span, 4 * span), _CURVE_POINTS)
    axes = new_axes(*THIRD, xlabel="Novelty score", ylabel="Rows with a higher score")
    for (name, scores), color in zip(curves.items(), (BLUE, ORANGE, GREEN, INK), strict=False):
        above = 1 - np.searchsorted(np.sort(scores), grid, side="right") / len(scores)
        flagged = policy.unfamiliar(detector.ranks(scores)).mean()
        axes.plot(grid, above, color=color, label=f"{name}: {flagged:.0%}")
    axes.axvline(threshold, **_GUIDE)
    axes.set_ylim(0, 1.02)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0.2)
    caption = (
        "Rows to the right of the dashed line are called unfamiliar, and the legend gives their "
        f"share; for ordinary rows it should be {100 * policy.false_alarm:g}% or less. Shuffling "
        "makes odd combinations of ordinary parts, as far as those parts are related."
    )
    return Plot(axes, "Novelty", caption)


def _novelty_scores(evidence: Evidence) -> dict[str, Floats]:
    """By their name in the legend. The held-out rows' are interpolated from their quantiles."""
    model, rng = evidence.model, np.random.default_rng(0)
    inputs, held_out = evidence.subsample(_SHUFFLED_ROWS).inputs, model.detector.thresholds
    few = inputs.take(slice(_SHUFFLED_IMAGES))
    if isinstance(few, EncodedImages):
        name, inputs = "Tiles shuffled (auto trains on such)", tiles_shuffled(few, rng)
    elif isinstance(few, EncodedTensors):
        name, inputs = "Values shuffled among rows", few.shuffled(rng)
    elif inputs.table is not None:
        name, inputs = "Columns shuffled", each_column_shuffled(inputs.table, rng)
    kinds = {
        name: model.outcomes(inputs),
        "These rows": evidence.outcomes if evidence.is_new else None,
        "Foreign rows": evidence.foreign,
    }
    ranks = np.linspace(1, held_out.rows, 4 * _CURVE_POINTS)
    ordinary = {"Held-out rows": np.interp(ranks, held_out.misses, held_out.bars)}
    return ordinary | {name: rows.novelty_scores for name, rows in kinds.items() if rows}


def tiles_shuffled(images: EncodedImages, rng: np.random.Generator) -> EncodedImages:
    """Ordinary parts in new places. A rim that fills no tile stays where it is."""
    pixels = images.load()
    count, height, width, channels = pixels.shape
    high, wide = height // _TILES, width // _TILES
    covered = pixels[:, : _TILES * high, : _TILES * wide]
    grid = covered.reshape(count, _TILES, high, _TILES, wide, channels).swapaxes(2, 3)
    tiles = grid.reshape(count, _TILES**2, high, wide, channels)
    moved = np.array([rng.permutation(of_image) for of_image in tiles])
    covered[:] = moved.reshape(grid.shape).swapaxes(2, 3).reshape(covered.shape)
    return EncodedImages(pixels)


def effect_plot(effect: Effect, low: float, mean: float, high: float) -> Plot:
    """One partial dependence curve. All share their limits, so that their sizes compare."""
    axes = new_axes(3.1, 2.1, ylim=(low, high))
    axes.axhline(mean, **_GUIDE)
    axes.plot(effect.values, effect.answers, "o-", color=BLUE, markersize=3)
    axes.locator_params(nbins=4)
    return Plot(axes, effect.column)
