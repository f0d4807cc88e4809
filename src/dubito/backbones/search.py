"""Choosing the model, the size of its images and its precision, within any latency budget.

Freezing a candidate takes many seconds, so few are timed. The rest are expected to take time in
proportion to their multiply-adds, and are judged in PyTorch where that is quicker:

1. Freeze each model at its own size, in float32 and in int8.
2. Shortlist the largest sizes that are expected to meet the budget. The largest need not be best.
3. Judge each on the user's images: held-out NLL + (1 - AUROC against outliers) + a cost term.
4. Freeze and time the best. That corrects what is expected of the others, so go back to 2, until
   the best is one that has been timed.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import islice
from operator import attrgetter

import numpy as np
from torch.utils.flop_counter import FlopCounterMode

from dubito.arrays import Array, Floats
from dubito.backbones.cache import FeatureCache
from dubito.backbones.exporting import freeze
from dubito.backbones.judging import distortion, held_out_nll, separation
from dubito.backbones.pretrained import Pretrained
from dubito.backbones.quantization import quantized
from dubito.backbones.resizing import resized, sizes_up_to
from dubito.data.images.backbone import Backbone, Trial
from dubito.data.images.collection import Images
from dubito.errors import InputError
from dubito.progress import Progress
from dubito.runtime.latency import STOPWATCH

_SHORTLIST = 3  # sizes of each model and precision
_COMPARED_IMAGES = 16  # for two forms of one network, which needs no labels and varies little
_HARMLESS_DISTORTION = 0.05
_RIVAL_COST = 2 / 3  # of the multiply-adds at the model's own size
_FREEZING_COST = 4e11  # multiply-adds that take about as long
_COST_WEIGHT = 0.05  # nats for e times the multiply-adds, of which one in int8 counts half
_HEADROOM = 0.95  # of the limit is planned for; more than for a head, whose time is only expected
_HEAD_REFERENCES = 3  # about what the head, novelty and the DataFrame take


class _UnfreezableError(Exception):
    """A size that PyTorch runs and ONNX does not. The shortlist must be drawn up again."""


@dataclass(eq=False)
class Candidate:
    """A model at one size and precision, and what is known of it so far."""

    original: Pretrained
    size: tuple[int, int]
    precision: str  # float32 or int8
    is_lossy: bool = False  # so that PyTorch's features cannot stand for its own
    backbone: Backbone | None = None
    references: float | None = None  # its time, in a unit that later spells leave alone
    scores: tuple[float, float] | None = None  # NLL and AUROC

    @cached_property
    def multiply_adds(self) -> int:
        """For one image. Zero if the model cannot take this size."""
        model = resized(self.original, self.size)[0]
        try:
            with FlopCounterMode(display=False) as counter:
                model.features(np.zeros((1, *model.framing.shape), np.uint8))
        except InputError:
            return 0
        return max(int(counter.get_total_flops()) // 2, 1)

    @property
    def latency_ms(self) -> float | None:
        return None if self.references is None else self.references * STOPWATCH.reference_ms

    @property
    def loss(self) -> float:
        assert self.scores is not None
        nll, auroc = self.scores
        cost = self.multiply_adds / (2 if self.precision == "int8" else 1)
        return nll + (1 - auroc) + _COST_WEIGHT * math.log(cost)

    def trial(self) -> Trial:
        nll, auroc = self.scores or (None, None)
        known = (self.multiply_adds, self.latency_ms, nll, auroc)
        return Trial(self.original.name, self.size[0], self.size[1], self.precision, *known)


@dataclass
class Search:
    """Without a budget nothing is timed, so the same images give the same choice."""

    images: Images
    targets: Array  # [row] positions in the classes, or quantities
    progress: Progress
    open_cache: Callable[[Backbone], FeatureCache]
    limit_ms: float | None = None
    size: tuple[int, int] | None = None  # if the user has fixed it
    precision: str | None = None  # likewise
    deadline: float = math.inf  # on the clock of time.monotonic; later, nothing more is judged

    def __post_init__(self) -> None:
        self._few = self.images.take(np.arange(len(self.images))[:_COMPARED_IMAGES])
        self._few_in_torch = cache(partial(_in_torch, images=self._few))
        self._resized = cache(self._closest_resizing)

    def choose(self, models: Sequence[Pretrained]) -> Backbone:
        """The best, with the record of all that were tried."""
        ladders = [ladder for model in models for ladder in self._ladders(model)]
        while True:
            shortlist = [each for ladder in ladders for each in self._shortlist(ladder)]
            with suppress(_UnfreezableError):
                best = self._best(shortlist) if shortlist else self._fastest(ladders)
                if best.backbone is not None:
                    break
                self._freeze(best)
        if self.limit_ms is not None and best.latency_ms is not None:
            check_latency(str(best.trial()), best.latency_ms, self.limit_ms)
        others = [each for ladder in ladders for each in ladder[::-1] if each is not best]
        tried = [best, *(each for each in others if each.scores or each.latency_ms)]
        return replace(best.backbone, trials=tuple(each.trial() for each in tried))

    def repeat(self, model: Pretrained, trials: tuple[Trial, ...]) -> Backbone:
        """What an earlier search chose, whatever the timings would say now."""
        chosen = trials[0]
        backbone = freeze(self._resized(model, (chosen.height, chosen.width)))
        rounded = quantized(backbone) if chosen.precision == "int8" else None
        return replace(rounded or backbone, trials=trials)

    def _ladders(self, model: Pretrained) -> list[list[Candidate]]:
        """For each precision that is worth trying, the sizes, rising. The last is frozen."""
        sizes = [self.size] if self.size else sizes_up_to(model)
        exact = freeze(self._resized(model, sizes[-1]))
        rounded = None if self.precision == "float32" else quantized(exact)
        tops = [self._timed(Candidate(model, sizes[-1], "float32"), exact)]
        if rounded is not None:
            lost = distortion(self._through(rounded, self._few), self._through(exact, self._few))
            int8 = Candidate(model, sizes[-1], "int8", is_lossy=lost > _HARMLESS_DISTORTION)
            self._timed(int8, rounded)
            is_faster = (int8.latency_ms or 0) <= (tops[0].latency_ms or 0)
            if self.precision == "int8" or (is_faster and not int8.is_lossy):
                tops = [int8]
            elif is_faster:
                tops.append(int8)
        return [
            [*(Candidate(model, size, top.precision, top.is_lossy) for size in sizes[:-1]), top]
            for top in tops
        ]

    def _shortlist(self, ladder: list[Candidate]) -> list[Candidate]:
        """The largest first. Where its own size is fast enough, that has one cheaper rival."""
        is_allowed, top = partial(self._is_allowed, ladder), ladder[-1]
        if not is_allowed(top):
            return [*islice(filter(is_allowed, _possible(ladder[::-1])), _SHORTLIST)]
        if top.original.keeps_size:
            return [top]
        most = _RIVAL_COST * top.multiply_adds
        rivals = (each for each in _possible(ladder[::-1]) if each.multiply_adds <= most)
        return [top, *islice(filter(is_allowed, rivals), 1)]

    def _is_allowed(self, ladder: list[Candidate], candidate: Candidate) -> bool:
        if self.limit_ms is None:
            return True
        if candidate.latency_ms is not None:
            return candidate.latency_ms + _head_ms() <= _HEADROOM * self.limit_ms
        timed = [(each.multiply_adds, each.latency_ms) for each in ladder if each.latency_ms]
        counts, timings = zip((0, 0.0), *timed, strict=True)
        # No room is asked of a guess, since the one that wins will be timed.
        return bool(np.interp(candidate.multiply_adds, counts, timings) <= self.limit_ms)

    def _best(self, shortlist: list[Candidate]) -> Candidate:
        if len(shortlist) > 1:
            for number, candidate in enumerate(shortlist):
                self.progress.update("backbone", (1 + number) / (1 + len(shortlist)))
                if candidate.scores is None and time.monotonic() < self.deadline:
                    self._judge(candidate)
        judged = [candidate for candidate in shortlist if candidate.scores]
        return min(judged, key=attrgetter("loss")) if judged else shortlist[0]

    def _fastest(self, ladders: list[list[Candidate]]) -> Candidate:
        """Where nothing leaves the usual room. One that has not been timed may be the fastest."""
        least = (next(_possible(ladder)) for ladder in ladders)
        return min(least, key=lambda candidate: candidate.latency_ms or 0)

    def _judge(self, candidate: Candidate) -> None:
        is_dear = len(self.images) * candidate.multiply_adds > _FREEZING_COST
        if candidate.backbone is None and (candidate.is_lossy or is_dear):
            self._freeze(candidate)
        if candidate.backbone is not None:
            features = self._through(candidate.backbone, self.images)
        else:
            features = _in_torch(self._resized(candidate.original, candidate.size), self.images)
        candidate.scores = held_out_nll(features, self.targets), separation(features, self.targets)

    def _freeze(self, candidate: Candidate) -> None:
        try:
            self._timed(candidate, self.repeat(candidate.original, (candidate.trial(),)))
        except InputError as fault:
            self.progress.note(f"Leaving out {candidate.trial()}. {fault}")
            candidate.multiply_adds, candidate.scores = 0, None
            raise _UnfreezableError from fault

    def _timed(self, candidate: Candidate, backbone: Backbone) -> Candidate:
        candidate.backbone = backbone
        if self.limit_ms is not None:
            candidate.references = latency_ms(backbone, self.deadline) / STOPWATCH.reference_ms
        return candidate

    def _closest_resizing(self, model: Pretrained, size: tuple[int, int]) -> Pretrained:
        """The way whose features stay closest to those at the model's own size."""
        ways, features = resized(model, size), self._few_in_torch
        if len(ways) == 1:
            return ways[0]
        return min(ways, key=lambda way: distortion(features(way), features(model)))

    def _through(self, backbone: Backbone, images: Images) -> Floats:
        """[row, feature]. The cache spares the winner from seeing these images again."""
        with closing(self.open_cache(backbone)) as kept:
            return np.array([kept.features(pixels) for pixels in images.framed(backbone.framing)])


def latency_ms(backbone: Backbone, deadline: float = math.inf) -> float:
    """For one image."""
    STOPWATCH.watch(deadline)
    return STOPWATCH.milliseconds(partial(backbone.features, np.zeros(backbone.shape, np.uint8)))


def check_latency(name: str, took_ms: float, limit_ms: float) -> None:
    """Refuse a budget that the fastest backbone exceeds even without a head."""
    message = (
        f"max_latency_ms is {limit_ms:g}, but on this machine the fastest choice, {name}, "
        f"alone takes {took_ms:.3g} ms for one image. Allow "
        f"{(took_ms + _head_ms()) / _HEADROOM:.3g} or more, or choose a smaller backbone."
    )
    STOPWATCH.check(took_ms, limit_ms, message)


def _head_ms() -> float:
    return _HEAD_REFERENCES * STOPWATCH.reference_ms


def _possible(ladder: list[Candidate]) -> Iterator[Candidate]:
    return (candidate for candidate in ladder if candidate.multiply_adds)


def _in_torch(model: Pretrained, images: Images) -> Floats:
    """[row, feature]"""
    return np.vstack([model.features(pixels[None]) for pixels in images.framed(model.framing)])
