"""Choosing a backbone's model, image size and precision.

The candidates of each model are frozen from its own size down, and a latency budget drops those
that are too slow. A linear probe on the user's images judges the rest, by

    held-out NLL + (1 - AUROC against left-out classes) + 0.05 ln(multiply-adds).
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from scipy.stats import rankdata
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import normalize

from dubito.arrays import Array, Floats, Pixels
from dubito.backbones.graphs import freeze, quantized
from dubito.backbones.pretrained import Pretrained, Size
from dubito.data.features import Backbone, Trial
from dubito.data.images import Images
from dubito.errors import InputError
from dubito.metrics import ood_auroc
from dubito.progress import Progress
from dubito.runtime.latency import STOPWATCH

_SHORTLIST = 3  # sizes to keep of each model and precision, if its own size is too slow
_SMALLER_COST = 2 / 3  # else one smaller size is tried, at this share of its multiply-adds
_COMPARED_IMAGES = 16  # to compare two forms of one network
_HARMLESS_DISTORTION = 0.05
_COST_WEIGHT = 0.05
_HEADROOM = 0.95  # the share of the budget that is planned for
_HEAD_TIME = 3  # of the head, novelty and the DataFrame, in the stopwatch's reference times
_PENALTIES = np.logspace(-2, 1.5, 8)  # of the ridge, for rows of length 1
_PARTS = 5  # of the classes, or of a number's range, that are left out in turn
_TINY = 1e-12


@dataclass(eq=False)
class Candidate:
    """A frozen model at one size and precision."""

    backbone: Backbone
    precision: str  # float32 or int8
    multiply_adds: int
    # In the stopwatch's reference times, so that a change in the machine's pace favours none.
    time: float = 0.0
    nll: float | None = None
    auroc: float | None = None

    @property
    def latency_ms(self) -> float:
        return self.time and self.time * STOPWATCH.reference_ms

    @property
    def loss(self) -> float:
        if self.nll is None or self.auroc is None:
            return math.inf
        cost = self.multiply_adds / (2 if self.precision == "int8" else 1)
        return self.nll + (1 - self.auroc) + _COST_WEIGHT * math.log(cost)

    def trial(self) -> Trial:
        height, width, _ = self.backbone.shape
        measured = (self.multiply_adds, self.latency_ms or None, self.nll, self.auroc)
        return Trial(self.backbone.name, height, width, self.precision, *measured)


@dataclass
class Selection:
    """The search. Without a latency budget nothing is timed, so the choice is deterministic."""

    images: Images
    targets: Array  # [row] positions in the classes, or quantities
    features: Callable[[Backbone, Pixels], Floats]  # of one framed image
    progress: Progress
    limit_ms: float | None = None
    size: Size | None = None  # if the user has fixed it
    precision: str | None = None  # likewise

    def __post_init__(self) -> None:
        self._few = self.images.take(np.arange(len(self.images))[:_COMPARED_IMAGES])
        self._tried: list[Candidate] = []
        self._frozen = cache(self._freeze)
        self._deadline = math.inf

    def choose(self, models: Sequence[Pretrained], deadline: float) -> list[Trial]:
        """All that were tried, the best first. Past the deadline, the first that fits is best."""
        self._deadline = deadline
        shortlist = [candidate for model in models for candidate in self._shortlist(model)]
        for number, candidate in enumerate(shortlist, start=1):
            self.progress.update("backbone", number / (1 + len(shortlist)))
            if len(shortlist) > 1 and time.monotonic() < self._deadline:
                features = self._features(candidate.backbone, self.images)
                candidate.nll = held_out_nll(features, self.targets)
                candidate.auroc = separation(features, self.targets)
        ranked = sorted(shortlist, key=lambda candidate: candidate.loss)
        best = next(filter(self._still_fits, ranked), None)
        best = best or min(self._tried, key=lambda candidate: candidate.time)
        if self.limit_ms is not None:
            check_latency(str(best.trial()), best.latency_ms, self.limit_ms)
        self._tried.remove(best)
        return [each.trial() for each in (best, *self._tried)]

    def frozen(self, model: Pretrained, trials: tuple[Trial, ...]) -> Backbone:
        """The first of the trials, which may be those of an earlier run."""
        chosen = trials[0]
        forms = self._frozen(model, (chosen.height, chosen.width))
        return replace(forms[chosen.precision], trials=trials)

    def _still_fits(self, candidate: Candidate) -> bool:
        """Times it again, since the first timing may have caught the machine at its fastest."""
        if self.limit_ms is not None and time.monotonic() < self._deadline:
            again = latency_ms(candidate.backbone, self._deadline) / STOPWATCH.reference_ms
            candidate.time = max(candidate.time, again)
        return candidate.latency_ms <= self._room_ms

    def _shortlist(self, model: Pretrained) -> list[Candidate]:
        """The model's candidates that meet the budget."""
        sizes = [self.size] if self.size else model.sizes()
        if model.keeps_size and self.limit_ms is None:
            del sizes[1:]
        forms = self._frozen(model, sizes[0])  # a fault at this size is the user's to see
        own_cost, *costs = (model.resized(size)[0].multiply_adds() for size in sizes)
        smaller = {size: cost for size, cost in zip(sizes[1:], costs, strict=True) if cost}
        largest = [self._measured(forms, name, own_cost or 1) for name in forms]
        if len(largest) == 2:
            exact, rounded = largest
            lost = distortion(*(self._features(c.backbone, self._few) for c in (rounded, exact)))
            if self.precision != "int8" and rounded.time > exact.time:
                largest = [exact]
            elif self.precision == "int8" or lost <= _HARMLESS_DISTORTION:
                largest = [rounded]
        return [each for first in largest for each in self._downwards(model, first, smaller)]

    def _downwards(
        self, model: Pretrained, last: Candidate, costs: dict[Size, int]
    ) -> list[Candidate]:
        """From the largest candidate down the sizes in `costs`, until enough meet the budget."""
        self._tried.append(last)
        kept, wanted, most = [], _SHORTLIST, math.inf
        if last.latency_ms <= self._room_ms:
            kept, wanted = [last], 1 if model.keeps_size else 2
            most = _SMALLER_COST * last.multiply_adds
        for size, cost in costs.items():
            if len(kept) == wanted or (kept and time.monotonic() > self._deadline):
                break
            # Freezing takes seconds, so a size is skipped if even in proportion it is too slow.
            # If none has fitted, the smallest is timed anyway, so that a refusal can name it.
            is_too_slow = last.latency_ms * cost / last.multiply_adds > self._room_ms
            if cost > most or (is_too_slow and (kept or cost > min(costs.values()))):
                continue
            try:
                last = self._measured(self._frozen(model, size), last.precision, cost)
            except InputError as fault:
                self.progress.note(f"Leaving out {model.name} at {size[0]} x {size[1]}. {fault}")
                continue
            self._tried.append(last)
            if last.latency_ms <= self._room_ms:
                kept.append(last)
        return kept

    @property
    def _room_ms(self) -> float:
        """What the budget leaves the backbone."""
        return math.inf if self.limit_ms is None else _HEADROOM * self.limit_ms - _head_ms()

    def _freeze(self, model: Pretrained, size: Size) -> dict[str, Backbone]:
        """The graphs by precision. Of two ways to resize, the one that distorts less is taken."""
        ways = model.resized(size)
        if len(ways) > 1:
            own = _in_torch(model, self._few)
            ways.sort(key=lambda way: distortion(_in_torch(way, self._few), own))
        exact = freeze(ways[0])
        rounded = None if self.precision == "float32" else quantized(exact)
        return {"float32": exact} | ({"int8": rounded} if rounded else {})

    def _measured(self, forms: dict[str, Backbone], precision: str, cost: int) -> Candidate:
        candidate = Candidate(backbone := forms[precision], precision, cost)
        if self.limit_ms is not None:
            candidate.time = latency_ms(backbone, self._deadline) / STOPWATCH.reference_ms
        return candidate

    def _features(self, backbone: Backbone, images: Images) -> Floats:
        """[row, feature]"""
        return np.array([self.features(backbone, x) for x in images.framed(backbone.framing)])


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
    return _HEAD_TIME * STOPWATCH.reference_ms


def _in_torch(model: Pretrained, images: Images) -> Floats:
    """[row, feature]"""
    return np.vstack([model.features(pixels[None]) for pixels in images.framed(model.framing)])


def held_out_nll(features: Floats, targets: Array) -> float:
    """The leave-one-out NLL of a ridge regression on `features` [row, feature].

    Integer `targets` [row] are classes, whose outputs go through a softmax at the best temperature.
    Others are standardised, and get a Gaussian of the best width.
    """
    if _are_classes(targets):
        classes, labels = np.unique(targets, return_inverse=True)
        outputs = _left_out_outputs(features, np.eye(len(classes))[labels])

        def nll(log_sharpness: float) -> float:
            logs = log_softmax(np.exp(log_sharpness) * outputs, axis=1)
            return -float(logs[np.arange(len(labels)), labels].mean())

        return float(minimize_scalar(nll, bounds=(-3, 4)).fun)
    values = ((targets - targets.mean()) / (targets.std() + _TINY))[:, None]
    variance = ((_left_out_outputs(features, values) - values) ** 2).mean()
    return float((1 + np.log(2 * np.pi * variance + _TINY)) / 2)


def separation(features: Floats, targets: Array) -> float:
    """AUROC for telling outliers from ordinary rows, by the cosine to the nearest other row.

    The outliers are the user's own images: some of the classes, or a fifth of a number's range.
    """
    quantiles = _PARTS * (rankdata(targets, "min") - 1) // len(targets)
    parts = targets % _PARTS if _are_classes(targets) else quantiles
    directions = _directions(features)
    cosines, aurocs = directions @ directions.T, []
    np.fill_diagonal(cosines, -1)
    for is_outlier in parts == np.unique(parts)[:, None]:
        if (~is_outlier).sum() >= 2:
            distances = 1 - cosines[:, ~is_outlier].max(axis=1)
            aurocs.append(ood_auroc(distances[~is_outlier], distances[is_outlier]))
    return float(np.mean(aurocs)) if aurocs else 0.5


def distortion(features: Floats, original: Floats) -> float:
    """The share of the variance between images that is lost. A head undoes any common shift."""
    lost = (features - original).var(axis=0).sum()
    return float(lost / (original.var(axis=0).sum() + _TINY))


def _left_out_outputs(features: Floats, targets: Floats) -> Floats:
    """[row, output], at the penalty of least squared error."""
    ridge = RidgeCV(_PENALTIES, scoring="neg_mean_squared_error", store_cv_results=True)
    ridge.fit(_directions(features), targets)
    outputs: Floats = ridge.cv_results_[..., np.searchsorted(_PENALTIES, ridge.alpha_)]
    return outputs.reshape(targets.shape)


def _directions(features: Floats) -> Floats:
    directions: Floats = normalize(features - features.mean(axis=0, dtype=np.float64))
    return directions


def _are_classes(targets: Array) -> bool:
    return targets.dtype.kind in "iu"
