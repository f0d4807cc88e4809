"""A distribution over a target's bins: for counts, amounts, shares, spikes and heavy tails.

The network tilts the training rows' shares of the bins. With s a bin's normal score,

    log p(bin) = log share + s^2 / 2 - (s - location)^2 / (2 scale^2) + a spike's logit + constant,

so a location of 0 and a scale of 1 give the target's own distribution.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from numbers import Real
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from dubito.anonymity import SMALLEST_CLUSTER, shared_mean, shared_moments
from dubito.arrays import Array, Floats, Ints, looked_up
from dubito.predictive.mixture import (
    ClassMixture,
    Components,
    fit_shifts,
    fit_temperature_and_shifts,
    weighted_std,
)
from dubito.predictive.value_task import LEVELS, Bounds, RankedTask, ValueSummary, atoms_of

LOG_SCALE_RANGE = (-3.5, 4.0)
"""A narrower scale would only put all the weight on the nearest bin, with a steep gradient."""

_CUTS = 29
_LEAST_TAIL = 5e-4  # of the rows lie beyond the outermost cut
_MOST_SPIKES = 2
_LARGEST_WHOLE = 1e12
_REACH = 40.0  # an open end bin stops at this multiple of its mean excess
_LEAST_EXCESS = 0.25  # of a bin's width, so that its density cannot spike on a repeated value
_PSEUDO_COUNT = 0.5  # the rows that an empty bin counts for


class _Shapes(NamedTuple):
    """In each bin the density decays exponentially from one edge. All are [bin]."""

    anchors: Floats  # that edge
    signs: Floats  # 1 if it is the lower one, else -1
    decays: Floats  # over the whole width


@dataclass(frozen=True, eq=False)
class Bins:
    """The cuts are evenly spaced in normal score, so the tails have the finest shares.

    A much repeated value has a bin to itself, of no width or, among whole numbers, of width 1.
    Within any other bin, values follow the distribution of most entropy that has the bin's mean.
    Every cut and mean is an average of at least ten rows, so none gives a row away.
    """

    edges: Floats  # [bin + 1]
    means: Floats  # [bin]
    shares: Floats  # [bin] of the training rows
    spikes: Ints  # the bins of the most repeated values, which get an output each
    is_whole: bool  # whether every value is a whole number; the edges then lie half-way

    @classmethod
    def fit(cls, y: Floats, weights: Floats, bounds: Bounds) -> Self:
        """From targets that vary, and that lie within the `bounds`."""
        is_whole = bool((y == np.round(y)).all() and np.abs(y).max() < _LARGEST_WHOLE)
        half, atoms = 0.5 * is_whole, atoms_of(y)
        low = -np.inf if bounds[0] is None else bounds[0]
        high = np.inf if bounds[1] is None else bounds[1]
        if is_whole:
            low, high = np.ceil(low) - half, np.floor(high) + half
        rest = np.sort(y[~np.isin(y, atoms)])
        fixed = np.unique(np.r_[low, atoms - half, atoms + half, high])
        edges = np.union1d(fixed, _cuts(rest, fixed, is_whole))
        edges = edges if is_whole else np.sort(np.r_[edges, atoms])

        position, count = _located(edges, y), len(edges) - 1
        rows, mass = np.bincount(position, minlength=count), np.bincount(position, weights, count)
        means = np.full(count, np.nan)
        for k in np.flatnonzero(rows >= SMALLEST_CLUSTER):
            means[k] = shared_mean(y[position == k], weights[position == k])
        mass = np.maximum(mass / weights.mean(), _PSEUDO_COUNT)
        spikes = _located(edges, atoms[:_MOST_SPIKES])
        edges, means = _closed(edges, means, shared_moments(y)[1])
        edges = np.floor(edges) + half if is_whole else edges
        return cls(edges, means, mass / mass.sum(), spikes, is_whole)

    def __len__(self) -> int:
        return len(self.means)

    @cached_property
    def scores(self) -> Floats:
        """[bin] the mean of a standard normal over the same share of its range."""
        normal = NormalDist()
        heights = [normal.pdf(normal.inv_cdf(level)) for level in np.cumsum(self.shares)[:-1]]
        scores: Floats = -np.diff(np.r_[0.0, heights, 0.0]) / self.shares
        return scores

    @cached_property
    def stds(self) -> Floats:
        """[bin] the standard deviation within it."""
        decays = self._shapes.decays
        spread = self._widths**2 * (1 / decays**2 - 0.25 / np.sinh(decays / 2) ** 2)
        if self.is_whole:  # Sheppard's correction
            spread = np.where(self._widths > 1, np.maximum(spread - 1 / 12, 0), 0)
        stds: Floats = np.sqrt(spread)
        return stds

    def locate(self, y: Floats) -> Ints:
        """[row] each value's bin, or the nearest."""
        return _located(self.edges, y)

    def values(self, positions: Ints, fractions: Floats) -> Floats:
        """The quantiles at these `fractions` of the bins at these `positions`."""
        anchors, signs, decays, widths = (
            looked_up(positions, part) for part in (*self._shapes, self._widths)
        )
        from_anchor = 0.5 + signs * (fractions - 0.5)
        remaining = np.maximum(1 + from_anchor * np.expm1(-decays), np.exp(-2 * _REACH))
        values: Floats = anchors + signs * widths * np.clip(-np.log(remaining) / decays, 0, 1)
        if self.is_whole:
            values = np.clip(np.floor(values + 0.5), self.edges[0] + 0.5, self.edges[-1] - 0.5)
        return values

    def fractions(self, y: Floats) -> tuple[Floats, Floats]:
        """[row] the share of its own bin that lies below each value, and that up to it."""
        k, half = self.locate(y), 0.5 * self.is_whole
        _, signs, decays = (part[k] for part in self._shapes)

        def below(values: Floats) -> Floats:
            from_anchor = np.expm1(-decays * self._depths(values, k).clip(0, 1)) / np.expm1(-decays)
            return np.asarray(0.5 + signs * (from_anchor - 0.5))

        is_point = self._widths[k] == 0
        return (
            np.where(is_point, y > self.edges[k], below(y - half)),
            np.where(is_point, y >= self.edges[k], below(y + half)),
        )

    def log_within(self, y: Floats) -> Floats:
        """[row] log density given the bin, or log probability of an atom or a whole number."""
        k = self.locate(y)
        decays, is_point = self._shapes.decays[k], self._widths[k] == 0
        rates = decays / np.where(is_point, 1, self._widths[k])
        peaks = 2 * np.sinh(rates / 2) if self.is_whole else rates
        logs = np.log(-peaks / np.expm1(-decays)) - decays * self._depths(y, k).clip(0, 1)
        is_outside = (y < self.edges[0]) | (y > self.edges[-1])  # finite, so that a mean is too
        return np.where(is_outside, -_REACH, 0) + np.where(is_point, 0, logs)

    def _depths(self, y: Floats, k: Ints) -> Floats:
        """How far each value lies from the anchor of bin `k`, in that bin's widths."""
        widths = np.where(self._widths > 0, self._widths, 1)[k]
        return self._shapes.signs[k] * (y - self._shapes.anchors[k]) / widths

    @cached_property
    def _widths(self) -> Floats:
        return np.diff(self.edges)

    @cached_property
    def _shapes(self) -> _Shapes:
        lows, highs = self.edges[:-1], self.edges[1:]
        place = np.divide(
            self.means - lows, self._widths, np.full(len(self), 0.5), where=highs > lows
        )
        decays = np.geomspace(2 * _REACH, 1e-3, 2000)
        places = 1 / decays - 1 / np.expm1(decays)  # of the mean, under each decay
        return _Shapes(
            np.where(place <= 0.5, lows, highs),
            np.where(place <= 0.5, 1.0, -1.0),
            np.interp(np.minimum(place, 1 - place), places, decays),
        )


def basis_of(bins: Bins) -> Floats:
    """[output, bin]. The tilt is (location / scale^2, the spikes' logits, 1 / scale^2 - 1) @ it."""
    return np.vstack([bins.scores, np.eye(len(bins))[bins.spikes], -0.5 * bins.scores**2])


@dataclass(frozen=True)
class HistogramMixture:
    """A categorical mixture over the bins, with the bins' own shares for base rates."""

    categorical: ClassMixture
    bins: Bins

    @property
    def probabilities(self) -> Floats:
        """[row, bin]"""
        return self.categorical.probabilities

    def tempered(self, temperature: float) -> Self:
        """Pulled towards the bins' shares: `temperature` multiplies a narrow component's scale."""
        return replace(self, categorical=self.categorical.tempered(temperature**2))

    def log_likelihood(self, targets: Array) -> Floats:
        """Log probability of an atom or a whole number, and log density of any other value."""
        of_bin = self.categorical.log_likelihood(self.bins.locate(targets))
        return of_bin + self.bins.log_within(targets)

    def losses(self, targets: Array) -> dict[str, Floats]:
        """Negative log-likelihood and continuous ranked probability score."""
        # E|X - y| - E|X - X'| / 2. Bins do not overlap, so between two of them their means do.
        bins, p, k = self.bins, self.probabilities, self.bins.locate(targets)
        draws = bins.values(np.arange(len(bins))[:, None], LEVELS)  # [bin, draw] rising
        errors = np.abs(bins.means - targets[:, None])
        errors[np.arange(len(k)), k] = np.abs(draws[k] - targets[:, None]).mean(axis=1)
        gaps = np.abs(bins.means - bins.means[:, None])
        np.fill_diagonal(gaps, 4 * (draws * (LEVELS - 0.5)).mean(axis=1))  # Gini's mean difference
        return {"nll": -self.log_likelihood(targets), "crps": (p * (errors - p @ gaps / 2)).sum(1)}

    def location(self) -> Floats:
        """The mean normal score."""
        scores = self.bins.scores
        location: Floats = scores @ self.categorical.mixed / np.sqrt(self.bins.shares @ scores**2)
        return location[:, None]

    def disagreement(self) -> Floats:
        """Standard deviation of the components' mean scores."""
        means = self.categorical.component_means(self.bins.scores)
        return weighted_std(means, self.categorical.weights)

    def uncertainty(self) -> Floats:
        """Standard deviation of the score."""
        scores, mixed = self.bins.scores, self.categorical.mixed
        std: Floats = np.sqrt((mixed * (scores[:, None] - scores @ mixed) ** 2).sum(axis=0))
        return std

    def summary(self) -> ValueSummary:
        """All variance beyond the components' noise is epistemic."""
        bins, categorical, weights = self.bins, self.categorical, self.categorical.weights
        center = float(bins.shares @ bins.means)
        values = bins.means - center
        means, squares = categorical.component_means(values), values**2 + bins.stds**2
        mean = weights @ means
        noise = np.maximum(squares @ categorical.mixed - weights @ means**2, 0)
        doubt = weights @ (means - mean) ** 2
        if (kept := categorical.kept) is not None:
            doubt = kept * doubt + (1 - kept) * (float(bins.shares @ squares) + kept * mean**2)
            mean, noise = kept * mean, kept * noise
        return ValueSummary(center + mean, np.sqrt(noise), np.sqrt(doubt), self.probabilities)


@dataclass(frozen=True)
class HistogramRegression(RankedTask):
    """Predicting a number by a distribution over its bins."""

    bins: Bins
    shifts: Floats | None = None  # [bin] added to the logits

    most_misses = 2.0

    @property
    def outputs(self) -> int:
        return 2 + len(self.bins.spikes)

    @property
    def width(self) -> int:
        return len(self.bins)

    @property
    def likelihood(self) -> str:
        bins = self.bins
        spikes = " and ".join(f"{value:g}" for value in np.sort(bins.means[bins.spikes]))
        return (
            f"histogram of {len(bins)} bins"
            + " of whole numbers" * bins.is_whole
            + f", with an output for the chance of {spikes}" * bool(spikes)
        )

    @property
    def has_density(self) -> bool:
        return not (self.bins.is_whole or len(self.bins.spikes))

    def mixture(self, components: Components) -> HistogramMixture:
        """From outputs that are a location, a logit for each spike, and a log scale."""
        outputs, bins = components.outputs.astype(np.float64), self.bins
        precision = np.exp(-2 * np.clip(outputs[:, :, -1:], *LOG_SCALE_RANGE))
        parts = [outputs[:, :, :1] * precision, outputs[:, :, 1:-1], precision - 1]
        logits = basis_of(bins).T @ np.concatenate(parts, axis=2).transpose(0, 2, 1)
        categorical = ClassMixture(
            logits.transpose(0, 2, 1),  # the rows stay last in memory, as the softmax wants them
            components.weights,
            shifts=np.log(bins.shares) + (0 if self.shifts is None else self.shifts),
            base_rates=bins.shares,
            remoteness=components.remoteness,
        )
        return HistogramMixture(categorical, bins).tempered(self.temperature)

    def balanced(
        self, mixtures: Iterable[HistogramMixture], targets: Array, weights: Floats
    ) -> Self:
        # The loss hardly notices the last bins, which may hold half of the target's total.
        probabilities = np.vstack([mixture.probabilities for mixture in mixtures])
        rows = probabilities, self.bins.locate(targets), weights / weights.mean()
        return self._shifted(fit_shifts(*rows, prior_variance=1 / _PSEUDO_COUNT))

    def recalibrated(self, components: Components, targets: Array, weights: Floats) -> Self:
        raw = self.with_temperature(1.0).mixture(components).categorical
        squared, shifts = fit_temperature_and_shifts(raw, self.bins.locate(targets), weights)
        return self.with_temperature(math.sqrt(squared))._shifted(shifts)

    def dispersion(self, parameters: Floats) -> Floats:
        deviations = np.abs(self.bins.means - (parameters @ self.bins.means)[:, None])
        mean_deviation: Floats = (parameters * deviations).sum(axis=1)
        return mean_deviation

    def ranks_around(self, parameters: Floats, targets: Array) -> tuple[Floats, Floats]:
        k, (below, up_to) = self.bins.locate(targets), self.bins.fractions(targets)
        before = (parameters * (np.arange(len(self.bins)) < k[:, None])).sum(axis=1)
        share = parameters[np.arange(len(k)), k]
        return before + below * share, before + up_to * share

    def nominal_quantile(self, parameters: Floats, level: Floats | float) -> Floats:
        k, start, share = self._bin_at(parameters, level)
        return self.bins.values(k, (level - start) / np.maximum(share, 1e-30))

    def step_at(self, parameters: Floats, level: Floats | float) -> tuple[Floats, Floats]:
        """Only a bin of one value counts as a step."""
        k, start, share = self._bin_at(parameters, level)
        is_step = looked_up(k, np.diff(self.bins.edges)) <= float(self.bins.is_whole)
        return np.where(is_step, start, level), np.where(is_step, start + share, level)

    def _bin_at(self, parameters: Floats, level: Floats | float) -> tuple[Ints, Floats, Floats]:
        """[row] the bin that holds the quantile, the probability before it, and its own."""
        before = parameters @ np.triu(np.ones((len(self.bins),) * 2), 1)  # [row, bin]
        levels = level if isinstance(level, float | Real) else level[:, None]
        k = (before[:, 1:] < levels).sum(axis=1, keepdims=True)
        start, share = (np.take_along_axis(part, k, axis=1) for part in (before, parameters))
        return k[:, 0], start[:, 0], share[:, 0]

    def _shifted(self, shifts: Floats) -> Self:
        return replace(self, shifts=shifts if self.shifts is None else self.shifts + shifts)


def _located(edges: Floats, y: Floats) -> Ints:
    """[row] each value's bin. A bin includes its lower edge, unless that is an atom."""
    right = np.searchsorted(edges[1:-1], y, side="right")
    positions: Ints = right - ((right > 0) & (y == edges[right - 1]))
    return positions


def _cuts(ordered: Floats, fixed: Floats, is_whole: bool) -> Floats:
    """Edges to add to the `fixed` ones, such that each bin gets enough `ordered` values."""
    rows, normal, few = len(ordered), NormalDist(), SMALLEST_CLUSTER
    if rows < 2 * few:
        return np.empty(0)
    farthest = normal.inv_cdf(1 - max(few / rows, _LEAST_TAIL))
    ranks = [round(rows * normal.cdf(z)) for z in np.linspace(-farthest, farthest, _CUTS)]
    cuts = np.array([ordered[rank - few // 2 : rank + few // 2].mean() for rank in ranks])
    if is_whole:
        cuts = np.floor(cuts) + 0.5
    else:  # a cut on a rounded value would give it a sliver, so it moves between two of them
        after = np.searchsorted(ordered, cuts, side="right").clip(2, rows - 2)
        is_between_ties = (ordered[after - 2] == ordered[after - 1]) & (
            ordered[after] == ordered[after + 1]
        )
        cuts = np.where(is_between_ties, (ordered[after - 1] + ordered[after]) / 2, cuts)
    kept = []
    for start, stop in pairwise(fixed):
        below, end = np.searchsorted(ordered, start), np.searchsorted(ordered, stop, side="right")
        for cut in np.unique(cuts[(start < cuts) & (cuts < stop)]):
            if below + few <= (rank := np.searchsorted(ordered, cut)) <= end - few:
                kept.append(cut)
                below = rank
    return np.array(kept)


def _closed(edges: Floats, means: Floats, std: float) -> tuple[Floats, Floats]:
    """Finite edges, and a mean well inside each bin. `means` is NaN where rows are too few."""
    edges, means = edges.copy(), means.copy()
    inner = np.diff(edges[1:-1])
    inner = inner[inner > 0] if inner.any() else np.array([std])
    least = _LEAST_EXCESS * np.diff(edges)
    for end, near, sign in ((0, 1, -1), (-1, -2, 1)):
        excess = inner[end] if np.isnan(means[end]) else sign * (means[end] - edges[near])
        least[end] = min(least[end], _LEAST_EXCESS * inner[end])
        excess, room = max(excess, least[end]), sign * (edges[end] - edges[near])
        if room > _REACH * excess:
            edges[end] = edges[near] + sign * _REACH * excess
        if np.isnan(means[end]):
            means[end] = edges[near] + sign * min(excess, room / 2)
    means = np.where(np.isnan(means), (edges[:-1] + edges[1:]) / 2, means)
    return edges, np.clip(means, edges[:-1] + least, edges[1:] - least)
