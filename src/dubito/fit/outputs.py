"""What the outputs of the user's network stand for: which labels, at what scale, and what noise."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.optimize import linear_sum_assignment

from dubito.arrays import Array, Floats, Ints
from dubito.config import FitOptions
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.errors import InputError, counted, listed, warn
from dubito.predictive.classification import base_rates
from dubito.predictive.mixture import ClassMixture, fit_temperature

TRAINED_ERROR = 0.8
"""A network whose loss is under this share of a constant's knows something of the target."""

_MOST_TEMPERATURE, _TEMPERATURE_ROUNDS = 1.4, 4
_LOGIT_STDS = (0.3, 20.0)  # outside these, the likelihood is too flat to fit a temperature
_LEAST_SPREAD = 1e-30
_WIDEST_LOG = 30.0  # of a noise, from the usual one


def with_classes(
    data: TrainingSet, options: FitOptions, logits: int, own: Sequence[Any] = ()
) -> tuple[TrainingSet, Ints]:
    """The rows under every class that the network has, and [class] its logit.

    The logits stand for `options.classes`, for the network's `own`, for the labels in sorted
    order, or else logit i stands for the label i.
    """
    target = data.target
    assert isinstance(target, Labels)
    labels, count = target.classes, 2 if logits == 1 else logits
    own = own or _id2label(options, labels, count)
    names = list(own if options.classes is None else options.classes)
    if names and len({*names}) != count:
        raise InputError(
            f"The network has {count:,} classes, and classes names {len({*names}):,} different "
            "ones. Give one label for each logit, in order."
        )
    if names:
        places = Labels(np.fromiter(names, object)).find(labels)
    elif count == len(labels):
        return data, np.arange(count)
    elif logits > 1 and labels.dtype.kind in "iuf" and labels[0] >= 0 and labels[-1] < count:
        names, places = [*range(count)], labels.astype(int)
    else:
        raise InputError(
            f"The network gives {counted(logits, 'output')} for each row, and the target has "
            f"{len(labels)} classes. Give it one output for each class, or name its own with "
            "classes. If the target is a quantity, use Regressor, or give task='regression' "
            "(--task)."
        )
    if (places < 0).any() or len({*places}) < len(labels):
        if options.classes is None and options.method != "wrap" and count == len(labels):
            return data, np.arange(count)  # it is to learn other labels than it had
        raise InputError(
            f"The target has {listed(labels.tolist())}, and the network's classes are "
            f"{listed(names)}. Give y in those labels, or give as classes (--class) your own, in "
            "the order of the logits."
        )
    if count == len(labels):
        return data, places
    warn(
        f"The target has only {len(labels)} of the network's {count} classes. The others are "
        "kept, but nothing is known of how well they are predicted."
    )
    spelled = dict(zip(places.tolist(), target.labels, strict=True))
    every = np.array([spelled.get(i, name) for i, name in enumerate(names)])
    order = np.argsort(every)
    if every.dtype.kind == "U":
        every = every.astype(object)
    elif labels.dtype.kind in "iuf":
        every = every.astype(np.promote_types(labels.dtype, np.min_scalar_type(-abs(every).max())))
    return data.with_target(replace(target, classes=every[order])), order


def _id2label(options: FitOptions, labels: Array, count: int) -> list[str]:
    """Of a Hugging Face model, unless the labels are its logits' numbers or it names none."""
    network = getattr(options.network, "module", options.network)
    named = getattr(getattr(network, "config", None), "id2label", None)
    names = [str(name) for _, name in sorted((named or {}).items())]
    is_default = names == [f"LABEL_{i}" for i in range(len(names))]
    is_numbered = labels.dtype.kind in "iufb"
    if is_numbered or len(names) != count or (is_default and labels[0] not in names):
        return []
    seen = Counter[str]()
    for i, name in enumerate(names):  # ImageNet has a bird and a machine that are both "crane"
        names[i] += f" ({i})" * bool(seen[name])
        seen[name] += 1
    return names


def checked_order(
    logits: Array, labels: Ints, target: Labels, stated: Ints, options: FitOptions
) -> Ints:
    """[class] its place in `logits`, which are in the `stated` order, unless another is right."""
    guesses, classes = logits.argmax(1), target.classes

    def matched(rows: slice) -> Ints:
        confusion = np.eye(len(classes)) / 2  # a tie leaves a class in its place
        np.add.at(confusion, (labels[rows], guesses[rows]), 1)
        return np.asarray(linear_sum_assignment(confusion, maximize=True)[1])

    # Some order suits any rows by chance, so each half is judged by the other's, in a sign test.
    halves, is_right = (slice(0, None, 2), slice(1, None, 2)), np.empty(len(labels), bool)
    for half, other in (halves, halves[::-1]):
        is_right[half] = matched(other)[labels[half]] == guesses[half]
    gains = is_right.astype(int) - (labels == guesses)
    is_useful = np.sum(~is_right) < TRAINED_ERROR * (len(labels) - np.bincount(labels).max())
    if not (is_useful and gains.sum() > 3 * math.sqrt(gains @ gains)):
        return np.arange(len(classes))
    order = matched(slice(None))
    seeming, taken = (listed(classes[x.argsort()].tolist(), 20) for x in (stated[order], stated))
    found = (
        f"The network's logits seem to stand for {seeming}, and not for {taken}: it gets "
        f"{np.mean(order[labels] == guesses):.0%} of the rows right that way, against "
        f"{np.mean(labels == guesses):.0%}."
    )
    if options.method == "wrap":
        raise InputError(f"{found} Give as classes (--class) the labels in the logits' order.")
    warn(f"{found} Its copy starts from that order.")
    return order


def logit_scale(logits: Array, labels: Array, *, is_fixed: bool) -> tuple[float, float]:
    """What to divide the logits by for a temperature near 1, and their loss over a constant's."""
    weights = np.ones(len(labels))
    shares = base_rates(labels, weights, logits.shape[1])
    mistakes = np.mean(logits.argmax(1) != labels) / (1 - shares.max())
    least = 0.0 if is_fixed or mistakes < TRAINED_ERROR else 1.0  # a new network is rightly unsure
    std = float(logits.std(axis=1, dtype=np.float64).mean()) or 1.0
    divisor = max(std / float(np.clip(std, *_LOGIT_STDS)), least)
    for _ in range(_TEMPERATURE_ROUNDS):  # the prior keeps each round's near 1
        raw = ClassMixture(logits[None] / divisor, np.ones(1))
        temperature = fit_temperature(raw, labels, weights)
        kept = float(np.clip(temperature, 1 / _MOST_TEMPERATURE, _MOST_TEMPERATURE))
        divisor = max(divisor * temperature / kept, least)
    # Where one class is rare, a good network makes about as many mistakes as a constant.
    nll = raw.tempered(temperature).log_likelihood(labels).sum() / np.log(shares[labels]).sum()
    return divisor, float(min(mistakes, nll))


def check_numbers(options: FitOptions, outputs: int) -> None:
    """Refuses what a regressor's network cannot have."""
    if options.classes is not None:
        raise InputError("classes is for a classifier, and this is a regressor. Leave it out.")
    if outputs > 2:
        raise InputError(
            f"The network gives {outputs} outputs for each row. dubito predicts one number, so a "
            "regressor's must give that, and at most its variance beside it. For several "
            "targets, make a model for each."
        )


def check_indices(missed: Array, kept: Ints, low: int, high: int) -> None:
    """The rows of a fit say what is ordinary, so none may have `missed` [row] a lookup's range."""
    if missed.any():
        raise InputError(
            f"Row {kept[missed.argmax()] + 1:,} of X gives the network an index outside {low:,} "
            f"to {high:,}, which it cannot take. Correct or remove such rows."
        )


@dataclass(frozen=True)
class Noise:
    """How a regressor's second output u gives its noise: log std = power * (u or log u) + shift."""

    name: str  # of u
    power: float
    is_log: bool  # whether u is a logarithm already
    shift: float = 0.0

    @classmethod
    def fit(cls, second: Floats, errors: Floats, weights: Floats, readings: Sequence[Self]) -> Self:
        """The reading under which the `errors` [row] are likeliest, each at its best shift."""
        fitted = {}
        for reading in (each for each in readings if each.is_log or (second > 0).all()):
            logs = reading.log_stds(second.astype(np.float64))
            centre = np.average(logs, weights=weights)
            scaled = errors * np.exp(np.clip(centre - logs, -_WIDEST_LOG, _WIDEST_LOG))
            log_std = 0.5 * math.log(np.average(scaled**2, weights=weights) + _LEAST_SPREAD)
            fitted[replace(reading, shift=float(log_std - centre))] = log_std
        return min(fitted, key=fitted.__getitem__)

    def log_stds(self, second: Floats) -> Floats:
        """In the units of the errors that it was fitted to."""
        logs = second if self.is_log else np.log(np.maximum(second, _LEAST_SPREAD))
        return self.power * logs + self.shift


CONSTANT = Noise("constant", 0.0, True)
READINGS = (
    Noise("log variance", 0.5, True),
    Noise("log standard deviation", 1.0, True),
    Noise("variance", 0.5, False),
    Noise("standard deviation", 1.0, False),
)
"""A module does not say which of these it returns, but its errors do."""
