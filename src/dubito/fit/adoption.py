"""Taking in the user's network: whether it came trained, and what its outputs stand for."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from dubito.arrays import Array, Ints
from dubito.config import FitOptions
from dubito.data.encoded import EncodedTensors
from dubito.data.targets import Labels, Target
from dubito.data.training import TrainingSet
from dubito.errors import InputError, listed, warn
from dubito.fit.likelihood import plain_likelihood
from dubito.nn.anatomy import Anatomy
from dubito.nn.likelihoods import Gaussian, Likelihood
from dubito.nn.program import Program, missed_rows
from dubito.nn.tracing import trace
from dubito.predictive.classification import base_rates
from dubito.predictive.mixture import ClassMixture, fit_temperature

TRAINED_ERROR = 0.8
"""A network whose loss is under this share of a constant's knows something of the target."""

EXAMPLE_ROWS = 5
"""So many are traced, and go through the network at once."""

_MOST_TEMPERATURE, _TEMPERATURE_ROUNDS = 1.4, 4
_LOGIT_STDS = (0.3, 20.0)  # outside these, the likelihood is too flat to fit a temperature


class Adopted(NamedTuple):
    anatomy: Anatomy  # its outputs are in the likelihood's units and order
    data: TrainingSet  # with every class that the network has
    likelihood: Likelihood
    error: float  # its loss, over that of a constant


def adopt(data: TrainingSet, options: FitOptions, x: Tensor, rows: Ints) -> Adopted:
    """Traces `options.network`, and judges it on `x`, which is those rows of the data."""
    example, has_classes = x[:EXAMPLE_ROWS], isinstance(data.target, Labels)
    anatomy = Anatomy.of(_traced(options, example, data), example, has_classes=has_classes)
    _check_indices(anatomy.program, data)
    if has_classes:
        anatomy, data = _for_classes(anatomy, data)
    likelihood = plain_likelihood(data, options)
    anatomy, error = _judged(anatomy, likelihood, x, data.targets[rows], data.target, options)
    return Adopted(anatomy, data, likelihood, float(np.clip(error, 1e-6, 1)))


def came_trained(options: FitOptions) -> bool:
    """Whether the user says so, by wrapping the network, or its weights show it."""
    layers = list(options.network.modules())
    if options.method == "wrap" or not all(map(_is_as_initialised, layers)):
        return True
    # With no vector before the head, which may be new, only the matrices can tell.
    has_vectors = any(weight.ndim == 1 for weight in [*options.network.parameters()][:-1])
    bare = [m for m in layers if type(m) is nn.Linear and m.bias is None]
    matrices = [m.weight.detach() for m in bare if not has_vectors]
    return any(weight.abs().max() > _largest_initial(weight.shape[1]) for weight in matrices)


def knows_its_inputs(options: FitOptions) -> bool:
    """Whether it came trained, and does not begin with a lazy layer, which will take anything."""
    if not isinstance(options.network, nn.Module):  # the trace will refuse it
        return False
    first = next(options.network.parameters(), None)
    return came_trained(options) and (first is None or not nn.parameter.is_lazy(first))


def _is_as_initialised(layer: nn.Module) -> bool:
    """Whether its own vectors, such as biases and running means, show no training.

    Those start out constant or, by PyTorch's default, as small as their layer's weights may be.
    """
    tensors = [
        *layer.parameters(recurse=False),
        *(b for name, b in layer.named_buffers(recurse=False) if name.startswith("running_")),
    ]
    tensors = [t.detach() for t in tensors if not nn.parameter.is_lazy(t) and t.numel()]
    if all(t.min() == t.max() for t in tensors if t.ndim == 1):
        return True
    fan_ins = [t[0].numel() for t in tensors if t.ndim > 1]
    largest = max(float(t.abs().max()) for t in tensors)
    return bool(fan_ins) and largest <= _largest_initial(min(fan_ins))


def _largest_initial(fan_in: int) -> float:
    return 1.001 / math.sqrt(fan_in)


def _traced(options: FitOptions, example: Tensor, data: TrainingSet) -> Program:
    try:
        return trace(options.network, example, will_train=options.method != "wrap")
    except InputError as error:
        if data.inputs.table is not None and "fails on" in str(error):
            raise InputError(
                f"{error} This table is encoded as {example.shape[1]} columns: begin the network "
                "with nn.LazyLinear, or give your own tensor."
            ) from error
        raise


def _check_indices(program: Program, data: TrainingSet) -> None:
    """The rows of a fit say what is ordinary, so none of them may be out of range."""
    if not isinstance(data.inputs, EncodedTensors):
        return
    for call in program.misses:
        part, batches = program.ending_at(call.name), map(torch.tensor, data.inputs.batches())
        missed = torch.cat([missed_rows(part(x), call, len(x)) for x in batches])
        if missed.any():
            _, low, high = program.calls[call.args[1].name].args
            raise InputError(
                f"Row {data.kept[int(missed.argmax())] + 1:,} of X gives the network an index "
                f"outside {low:,} to {high:,}, which it cannot take. Correct or remove such rows."
            )


def _for_classes(anatomy: Anatomy, data: TrainingSet) -> tuple[Anatomy, TrainingSet]:
    """Output i stands for the i-th label in sorted order, or for the label i."""
    assert isinstance(data.target, Labels)
    classes, outputs = data.target.classes, len(anatomy.bias)
    if (outputs, len(classes)) == (1, 2):  # the log odds of the second
        weight, bias = (torch.cat([-v / 2, v / 2], -1) for v in (anatomy.weight, anatomy.bias))
        return replace(anatomy, weight=weight, bias=bias), data
    if outputs == len(classes):
        return anatomy, data
    if not (classes.dtype.kind in "iuf" and classes[0] >= 0 and classes[-1] < outputs):
        raise InputError(
            f"The network gives {outputs} output{'s' * (outputs > 1)} for each row, and the target "
            f"has {len(classes)} classes. Give it one output for each class, in sorted order. If "
            "the target is a quantity, use Regressor, or give task='regression' (--task)."
        )
    warn(
        f"The target has only {len(classes)} of the network's {outputs} classes. The others are "
        "kept, but nothing is known of how well they are predicted."
    )
    dtype = np.promote_types(classes.dtype, np.min_scalar_type(-outputs))
    return anatomy, data.with_target(replace(data.target, classes=np.arange(outputs, dtype=dtype)))


@torch.no_grad()
def _judged(
    anatomy: Anatomy,
    likelihood: Likelihood,
    x: Tensor,
    targets: Array,
    target: Target,
    options: FitOptions,
) -> tuple[Anatomy, float]:
    """The network in the likelihood's units, and its `Adopted.error` on these rows."""
    features = torch.cat([anatomy.program(part) for part in x.split(EXAMPLE_ROWS)])
    outputs = (features @ anatomy.weight + anatomy.bias).numpy()
    if isinstance(target, Labels):
        is_fixed = options.method == "wrap"
        # A new output layer has no order of its own.
        if is_fixed or anatomy.weight.abs().max() > _largest_initial(len(anatomy.weight)):
            order = _checked_order(outputs, targets, target.classes, options)
            anatomy = replace(anatomy, weight=anatomy.weight[:, order], bias=anatomy.bias[order])
            outputs = outputs[:, order]
        return _judged_classes(anatomy, outputs, targets, is_fixed)
    assert isinstance(likelihood, Gaussian)
    if outputs.shape[1] != 1:
        raise InputError(
            f"The network gives {outputs.shape[1]} outputs for each row, and a regressor's must "
            "give one: the prediction. dubito adds the noise."
        )
    transform, z = likelihood.transform, likelihood.transform.forward(targets)
    as_given = float(np.mean((transform.forward(outputs[:, 0]) - z) ** 2))
    as_standardised = float(np.mean((outputs[:, 0] - z) ** 2))
    # One that is new, or that learnt a standardised target, goes on to learn that.
    if options.method != "wrap" and as_given > min(as_standardised, 1):
        return anatomy, as_standardised
    bias = ((anatomy.bias.double() - transform.center) / transform.scale).float()
    return replace(anatomy, weight=anatomy.weight / transform.scale, bias=bias), as_given


def _checked_order(logits: Array, labels: Ints, classes: Array, options: FitOptions) -> list[int]:
    """[class] its logit: the one in its sorted place, unless another order is clearly right."""
    guesses, own = logits.argmax(1), list(range(len(classes)))

    def matched(rows: slice) -> Ints:
        confusion = np.eye(len(classes)) / 2  # a tie leaves a class in its place
        np.add.at(confusion, (labels[rows], guesses[rows]), 1)
        return np.asarray(linear_sum_assignment(confusion, maximize=True)[1])

    if not came_trained(options):
        return own
    # Some order suits any rows by chance, so each half is judged by the other's, in a sign test.
    halves, is_right = (slice(0, None, 2), slice(1, None, 2)), np.empty(len(labels), bool)
    for half, other in (halves, halves[::-1]):
        is_right[half] = matched(other)[labels[half]] == guesses[half]
    gains = is_right.astype(int) - (labels == guesses)
    is_useful = np.sum(~is_right) < TRAINED_ERROR * (len(labels) - np.bincount(labels).max())
    if not (is_useful and gains.sum() > 3 * math.sqrt(gains @ gains)):
        return own
    order = matched(slice(None))
    found = (
        f"The network's logits seem to stand for {listed(classes[order.argsort()].tolist(), 20)}, "
        f"and not for the labels in sorted order: it gets {np.mean(order[labels] == guesses):.0%} "
        f"of the rows right that way, against {np.mean(labels == guesses):.0%}."
    )
    if options.method == "wrap":
        raise InputError(f"{found} Give as y the number of each row's logit, counted from 0.")
    warn(f"{found} Its copy starts from that order.")
    return list(order.tolist())


def _judged_classes(
    anatomy: Anatomy, logits: Array, labels: Array, is_fixed: bool
) -> tuple[Anatomy, float]:
    """Validation and calibration expect a temperature near 1, and a network's may be anything."""
    weights = np.ones(len(labels))
    shares = base_rates(labels, weights, logits.shape[1])
    mistakes = np.mean(logits.argmax(1) != labels) / (1 - shares.max())
    least = 0.0 if is_fixed or mistakes < TRAINED_ERROR else 1.0  # a new network is rightly unsure
    std = float(logits.std(axis=1, dtype=np.float64).mean()) or 1.0
    cut = max(std / float(np.clip(std, *_LOGIT_STDS)), least)
    for _ in range(_TEMPERATURE_ROUNDS):  # the prior keeps each round's near 1
        raw = ClassMixture(logits[None] / cut, np.ones(1))
        temperature = fit_temperature(raw, labels, weights)
        kept = float(np.clip(temperature, 1 / _MOST_TEMPERATURE, _MOST_TEMPERATURE))
        cut = max(cut * temperature / kept, least)
    # Where one class is rare, a good network makes about as many mistakes as a constant.
    nll = raw.tempered(temperature).log_likelihood(labels).sum() / np.log(shares[labels]).sum()
    scaled = replace(anatomy, weight=anatomy.weight / cut, bias=anatomy.bias / cut)
    return scaled, float(min(mistakes, nll))
