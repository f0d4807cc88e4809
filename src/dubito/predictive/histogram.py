"""A distribution over a target's bins: for counts, amounts, shares, spikes and heavy tails.

The network tilts the training rows' shares of the bins. With s a bin's normal score,

    log p(bin) = log share + s^2 / 2 - (s - location)^2 / (2 scale^2) + a spike's logit + constant,

so a location of 0 and a scale of 1 give the target's own distribution.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import NormalDist
from typing import Self

import numpy as np

from dubito.arrays import Array, Floats
from dubito.predictive.bands import band_counts, band_means, bands_of
from dubito.predictive.bins import Bins
from dubito.predictive.calibration import fit_widening, in_effective_rows
from dubito.predictive.conformal import Thresholds
from dubito.predictive.design import Design
from dubito.predictive.fallback import Shares
from dubito.predictive.mixture import Components, joined_remoteness, log_weighted_sum
from dubito.predictive.regression import KEPT_PRECISION, ValueTask

LOG_SCALE_RANGE = (-3.5, 4.0)
"""A narrower scale would only put all the weight on the nearest bin, with a steep gradient."""

_LARGEST_OUTPUT = 1e3
_ROWS_AT_ONCE = 2_000
_LEAST_RANK = 1e-12
_ROUNDS = 30
_GOLDEN = 0.6180339887498949  # its multiples cover the unit interval evenly
_TINY = 1e-300


def basis_of(bins: Bins) -> Floats:
    """[output, bin]. The tilt is (location / scale^2, the spikes' logits, 1 / scale^2 - 1) @ it."""
    return np.vstack([bins.scores, np.eye(len(bins))[bins.spikes], -0.5 * bins.scores**2])


@dataclass(frozen=True)
class BinSummary:
    """Moments in the target's units, each [row], and what quantiles are read from."""

    mean: Floats
    aleatoric_std: Floats
    epistemic_std: Floats
    probabilities: Floats  # [row, bin]

    @property
    def std(self) -> Floats:
        """The whole standard deviation."""
        return np.hypot(self.aleatoric_std, self.epistemic_std)


@dataclass(frozen=True)
class HistogramMixture:
    """Far from the training rows its components give way to the bins' own shares."""

    tilts: Floats  # [component, row, output] see `basis_of`
    weights: Floats  # [component]
    bins: Bins
    shifts: Floats | None = None  # [bin] added to the logits
    remoteness: Floats | None = None  # [row]

    @classmethod
    def of(cls, components: Components, bins: Bins, shifts: Floats | None = None) -> Self:
        """From outputs that are a location, a logit for each spike, and a log scale."""
        outputs = np.clip(components.outputs.astype(np.float64), -_LARGEST_OUTPUT, _LARGEST_OUTPUT)
        precision = np.exp(-2 * np.clip(outputs[:, :, -1:], *LOG_SCALE_RANGE))
        parts = [outputs[:, :, :1] * precision, outputs[:, :, 1:-1], precision - 1]
        tilts = np.concatenate(parts, axis=2)
        return cls(tilts, components.weights, bins, shifts, components.remoteness)

    def followed_by(self, others: Sequence[Self]) -> Self:
        """These rows, then those of the `others`."""
        parts = (self, *others)
        return replace(
            self,
            tilts=np.concatenate([part.tilts for part in parts], axis=1),
            remoteness=joined_remoteness([(p.remoteness, p.tilts.shape[1]) for p in parts]),
        )

    def widened(self, factor: float) -> Self:
        """Tempered towards the bins' shares. A narrow component's scale grows by `factor`."""
        return replace(self, tilts=self.tilts / factor**2)

    def log_likelihood(self, targets: Array) -> Floats:
        """Log probability of an atom or a whole number, and log density of any other value."""
        k, logs = self.bins.locate(targets), []
        for tilts in self.tilts:  # one at a time, since this may be given many rows
            logits = self._logits(tilts[None])[0]
            logs.append(logits[k, np.arange(len(k))] - np.log(np.exp(logits).sum(axis=0)))
        own = log_weighted_sum(np.stack(logs), self.weights)
        if (kept := self._kept) is not None:
            both = np.stack([own, np.log(self.bins.shares[k])])
            own = log_weighted_sum(both, np.stack([kept, 1 - kept]))
        return own + self.bins.log_within(targets)

    def losses(self, targets: Array) -> dict[str, Floats]:
        """Negative log-likelihood and continuous ranked probability score."""
        # E|X - y| - E|X - X'| / 2. Bins do not overlap, so between two of them their means do.
        bins, p, k = self.bins, self.probabilities, self.bins.locate(targets)
        errors = np.abs(bins.means - targets[:, None])
        errors[np.arange(len(k)), k] = np.abs(bins.nodes[k] - targets[:, None]).mean(axis=1)
        gaps = np.abs(bins.means - bins.means[:, None])
        np.fill_diagonal(gaps, np.abs(bins.nodes[:, None] - bins.nodes[:, :, None]).mean((1, 2)))
        return {"nll": -self.log_likelihood(targets), "crps": (p * (errors - p @ gaps / 2)).sum(1)}

    def location(self) -> Floats:
        """The mean normal score."""
        return (self.weights @ self._mean_scores)[:, None] / self._score_std

    def disagreement(self) -> Floats:
        """Standard deviation of the components' mean scores."""
        return np.sqrt(self.weights @ (self._mean_scores - self.weights @ self._mean_scores) ** 2)

    def uncertainty(self) -> Floats:
        """Standard deviation of the score."""
        gaps = self.bins.scores[:, None] - self.weights @ self._mean_scores
        std: Floats = np.sqrt((self._own * gaps**2).sum(axis=0))
        return std

    def summary(self) -> BinSummary:
        """All variance beyond the components' noise is epistemic."""
        bins = self.bins
        center = float(bins.shares @ bins.means)
        values = bins.means - center
        means, squares = values @ self._each, values**2 + bins.stds**2
        mean = self.weights @ means
        noise = np.maximum(squares @ self._own - self.weights @ means**2, 0)
        doubt = self.weights @ (means - mean) ** 2
        if (kept := self._kept) is not None:
            doubt = kept * doubt + (1 - kept) * (float(bins.shares @ squares) + kept * mean**2)
            mean, noise = kept * mean, kept * noise
        return BinSummary(center + mean, np.sqrt(noise), np.sqrt(doubt), self.probabilities)

    @property
    def probabilities(self) -> Floats:
        """[row, bin]"""
        if (kept := self._kept) is None:
            return self._own.T
        return (kept * self._own + (1 - kept) * self.bins.shares[:, None]).T

    def _logits(self, tilts: Floats) -> Floats:
        """[component, bin, row] with a maximum of 0. With the rows last, sums are faster."""
        base = np.log(self.bins.shares) + (0 if self.shifts is None else self.shifts)
        logits: Floats = basis_of(self.bins).T @ tilts.transpose(0, 2, 1)
        logits += base[:, None]
        logits -= logits.max(axis=1, keepdims=True)
        return logits

    @cached_property
    def _each(self) -> Floats:
        """[component, bin, row] probabilities."""
        odds: Floats = np.exp(self._logits(self.tilts))
        odds /= odds.sum(axis=1, keepdims=True)
        return odds

    @cached_property
    def _own(self) -> Floats:
        """[bin, row] the components together."""
        return self.weights @ self._each.transpose(1, 0, 2)

    @cached_property
    def _mean_scores(self) -> Floats:
        return self.bins.scores @ self._each

    @property
    def _score_std(self) -> float:
        return float(np.sqrt(self.bins.shares @ self.bins.scores**2))

    @cached_property
    def _kept(self) -> Floats | None:
        return None if self.remoteness is None else Shares.of(self.remoteness).kept_by_classes


def _no_rows() -> Floats:
    return np.empty(0)


@dataclass(frozen=True)
class HeldOutBins:
    """How held-out rows fared, by the rank of each target in its distribution."""

    count: int = 0
    below: Thresholds = field(default_factory=Thresholds)  # of minus the rank's log odds
    above: Thresholds = field(default_factory=Thresholds)  # of its log odds
    probabilities: Floats = field(default_factory=_no_rows)  # [band, bin]
    rows: Floats = field(default_factory=_no_rows)  # [band]

    @classmethod
    def of(
        cls,
        count: int,
        tails: Iterable[Thresholds],
        probabilities: Floats,
        weights: Floats,
        bins: Bins,
    ) -> Self:
        """From each row's `probabilities` [row, bin]."""
        deviations = np.abs(bins.means - (probabilities @ bins.means)[:, None])
        bands, (below, above) = bands_of((probabilities * deviations).sum(axis=1)), tails
        rows = band_counts(bands, np.ones(len(bands)), weights)
        return cls(count, below, above, band_means(bands, probabilities, weights), rows)

    @property
    def effective_rows(self) -> int:
        return self.below.rows

    def coarse(self, coverage: float) -> Self:
        below, above = (
            t.coarse((1 - coverage) / 2, KEPT_PRECISION) for t in (self.below, self.above)
        )
        return replace(self, below=below, above=above)

    def calibrated(self, level: float) -> float:
        """The level at which to read a distribution, so that its quantile at `level` is conformal.

        With too few rows, the outermost rank is extended in proportion.
        """
        tail, share = (self.above, 1 - level) if level > 0.5 else (self.below, level)
        if math.isfinite(bar := tail.bar(share)):
            beyond = 1 / (1 + math.exp(bar))
        else:
            beyond = min((tail.rows + 1) / (1 + math.exp(tail.bars[0])), 1.0) * share
        return 1 - beyond if level > 0.5 else beyond


def tail_scores(ranks: Floats) -> tuple[Floats, Floats]:
    """The scores of `HeldOutBins.below` and `above`."""
    ranks = ranks.clip(_LEAST_RANK, 1 - _LEAST_RANK)
    log_odds = np.log(ranks / (1 - ranks))
    return -log_odds, log_odds


@dataclass(frozen=True)
class HistogramRegression(ValueTask[BinSummary, HeldOutBins]):
    """Predicting a number by a distribution over its bins.

    Each end of an interval is conformal by itself (Chernozhukov, Wüthrich and Zhu, 2021), so a
    spike at one end does not let the other miss twice as often.
    """

    bins: Bins
    widening: float = 1.0
    held_out: HeldOutBins = field(default_factory=HeldOutBins)
    shifts: Floats | None = None  # [bin]

    @property
    def outputs(self) -> int:
        return 2 + len(self.bins.spikes)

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
        return HistogramMixture.of(components, self.bins, self.shifts).widened(self.widening)

    def with_widening(self, widening: float) -> Self:
        return replace(self, widening=widening)

    def with_marginal(self, targets: Array, weights: Floats) -> Self:
        return self  # the bins have it

    def balanced(
        self, mixtures: Iterable[HistogramMixture], targets: Array, weights: Floats
    ) -> Self:
        # The loss hardly notices the last bins, which may hold half of the target's total.
        probabilities = np.vstack([mixture.probabilities for mixture in mixtures])
        return self._shifted(probabilities, targets, weights / weights.mean(), prior_rows=0.5)

    def recalibrated(self, raw: HistogramMixture, targets: Array, weights: Floats) -> Self:
        """Bins are shifted as far as their counts differ by more than chance explains."""
        self.check_bounds(targets)
        weights = in_effective_rows(weights)
        task = self.with_widening(fit_widening(raw, targets, weights))
        chunks = np.array_split(raw.tilts, 1 + len(targets) // _ROWS_AT_ONCE, axis=1)
        parts = (replace(raw, tilts=tilts, remoteness=None) for tilts in chunks)
        probabilities = np.vstack([part.widened(task.widening).probabilities for part in parts])
        counts = np.bincount(self.bins.locate(targets), weights, len(self.bins))
        variances = weights @ (probabilities * (1 - probabilities)) + 1
        excess = ((counts - weights @ probabilities) ** 2 / variances).sum() - len(counts)
        if excess <= 0:
            return task
        return task._shifted(probabilities, targets, weights, max(variances.sum() / excess, 0.5))

    def with_held_out(
        self, summary: BinSummary, targets: Array, design: Design, coverage: float
    ) -> Self:
        scores = tail_scores(self._ranks(summary, targets))
        tails = (Thresholds.of(each, design, (1 - coverage) / 2) for each in scores)
        rows = summary.probabilities, design.weights
        return replace(self, held_out=HeldOutBins.of(len(targets), tails, *rows, self.bins))

    def unbounded_quantile(self, rows: BinSummary | HeldOutBins, level: float) -> Floats:
        level, p = self.held_out.calibrated(level), rows.probabilities
        before = p @ np.triu(np.ones((len(self.bins),) * 2), 1)  # [row, bin] the sum up to it
        k = (before[:, 1:] < level).sum(axis=1, keepdims=True)
        share, start = (np.take_along_axis(part, k, axis=1) for part in (p, before))
        return self.bins.values(k, (level - start) / np.maximum(share, 1e-30))[:, 0]

    def standardised(self, summary: BinSummary, targets: Array) -> Floats:
        ranks = self._ranks(summary, targets).clip(_LEAST_RANK, 1 - _LEAST_RANK)
        return np.array([*map(NormalDist().inv_cdf, ranks.tolist())])

    def _ranks(self, summary: BinSummary, targets: Array) -> Floats:
        """[row] the probability below each target, with ties spread evenly: uniform if right."""
        p, k = summary.probabilities, self.bins.locate(targets)
        below, up_to = self.bins.fractions(targets)
        within = below + (up_to - below) * ((0.5 + _GOLDEN * np.arange(len(k))) % 1)
        before = (p * (np.arange(len(self.bins)) < k[:, None])).sum(axis=1)
        ranks: Floats = before + within * p[np.arange(len(k)), k]
        return ranks

    def _shifted(
        self, probabilities: Floats, targets: Array, weights: Floats, prior_rows: float
    ) -> Self:
        """So that each bin is expected as often as it occurs, by iterative proportional fitting."""
        counts = np.bincount(self.bins.locate(targets), weights, len(self.bins))
        factors = np.ones(len(counts))
        for _ in range(_ROUNDS):
            exposure = (weights / (probabilities @ factors + _TINY)) @ probabilities
            factors = (counts + prior_rows) / (exposure + prior_rows)
        return replace(self, shifts=np.log(factors) + (0 if self.shifts is None else self.shifts))


RECORDS = {"histogram_regression": HistogramRegression, "held_out_bins": HeldOutBins, "bins": Bins}
"""What a model file may hold of this likelihood."""
