"""A target's range cut into bins, and how its values lie within each."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from dubito.anonymity import SMALLEST_CLUSTER, shared_mean, shared_moments
from dubito.arrays import Floats, Ints, looked_up
from dubito.predictive.bounds import Bounds, atoms_of

_CUTS = 29
_LEAST_TAIL = 5e-4  # of the rows lie beyond the outermost cut
_MOST_SPIKES = 2
_LARGEST_WHOLE = 1e12
_REACH = 40.0  # an open end bin stops at this multiple of its mean excess
_LEAST_EXCESS = 0.25  # of a bin's width, so that its density cannot spike on a repeated value
_UNSEEN_ROWS = 0.5  # what an empty bin counts for
_NODES = 32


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
        low, high = (
            open_end if end is None else end
            for end, open_end in zip(bounds, (-np.inf, np.inf), strict=True)
        )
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
        mass = np.maximum(mass / weights.mean(), _UNSEEN_ROWS)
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

    @cached_property
    def nodes(self) -> Floats:
        """[bin, node] evenly spread values within it: a sample without randomness."""
        levels = (np.arange(_NODES) + 0.5) / _NODES
        return self.values(np.arange(len(self))[:, None], levels)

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
        depths: Floats = self._shapes.signs[k] * (y - self._shapes.anchors[k]) / widths
        return depths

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


def _located(edges: Floats, y: Floats) -> Ints:
    """A bin holds its lower edge, unless that is an atom."""
    right = np.searchsorted(edges[1:-1], y, side="right")
    positions: Ints = right - ((right > 0) & (y == edges[right - 1]))
    return positions


def _cuts(ordered: Floats, fixed: Floats, is_whole: bool) -> Floats:
    """Among the `ordered` values. Each leaves enough rows on both sides, up to the next edge."""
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
