"""Taking in a network that is to train: whether it came trained, and its outputs in our units."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dubito.arrays import Array, Ints
from dubito.config import FitOptions
from dubito.data.targets import Labels
from dubito.data.tensor_rows import EncodedTensors, chunks, refusing_length
from dubito.data.tensors import input_names
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.fit import outputs as meanings
from dubito.fit.likelihood import plain_likelihood
from dubito.nn.adapter import Adapter, agree
from dubito.nn.anatomy import Anatomy
from dubito.nn.inputs import PlainTensors
from dubito.nn.likelihoods import Gaussian, Likelihood
from dubito.nn.program import ROWS, Program, missed_rows
from dubito.nn.tracing import trace

EXAMPLE_ROWS = 5
"""So many are traced, and go through the network at once."""


class Adopted(NamedTuple):
    anatomy: Anatomy  # its outputs are in the likelihood's units and order
    data: TrainingSet  # with every class that the network has
    likelihood: Likelihood
    error: float  # its loss, over that of a constant
    other_lengths: list[list[Tensor]]  # some rows, for each free axis


def adopt(data: TrainingSet, options: FitOptions, x: PlainTensors, rows: Ints) -> Adopted:
    """Traces `options.network`, and judges it on `x`, which is those rows of the data."""
    example, has_classes = x.take(slice(EXAMPLE_ROWS)), isinstance(data.target, Labels)
    module = Adapter.of(options.network, input_names(data.schema), has_classes=has_classes)
    axes = getattr(data.inputs, "axes", ())
    program = _traced(module, example, data)
    anatomy = Anatomy.of(program, example, has_classes=has_classes)
    if isinstance(data.inputs, EncodedTensors):
        _check_padding(program, data.inputs)
        _check_indices(anatomy.program, data.inputs, data.kept)
    if has_classes:
        anatomy, data, error = _for_classes(anatomy, data, options, x, rows)
        likelihood = plain_likelihood(data, options)
    else:
        meanings.check_numbers(options, len(anatomy.bias))
        likelihood = plain_likelihood(data, options)
        assert isinstance(likelihood, Gaussian)
        anatomy, error = _for_numbers(program, anatomy, likelihood, x, data.targets[rows])
    others = module.eval().at_other_lengths(example, axes)
    return Adopted(anatomy, data, likelihood, float(np.clip(error, 1e-6, 1)), others)


def came_trained(options: FitOptions) -> bool:
    """Whether its weights show it."""
    layers = list(options.network.modules())
    if not all(map(_is_as_initialised, layers)):
        return True
    # With no vector before the head, which may be new, only the matrices can tell.
    has_vectors = any(weight.ndim == 1 for weight in [*options.network.parameters()][:-1])
    bare = [m for m in layers if type(m) is nn.Linear and m.bias is None]
    matrices = [m.weight.detach() for m in bare if not has_vectors]
    return any(weight.abs().max() > _largest_initial(weight.shape[1]) for weight in matrices)


def knows_its_inputs(options: FitOptions) -> bool:
    """Whether it came trained, and does not begin with a lazy layer, which will take anything."""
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


def _traced(module: Adapter, example: PlainTensors, data: TrainingSet) -> Program:
    try:
        return trace(module, example, getattr(data.inputs, "axes", ()))
    except InputError as error:
        if data.inputs.table is not None and "fails on" in str(error):
            raise InputError(
                f"{error} This table is encoded as {example[0].shape[1]} columns: begin the "
                "network with nn.LazyLinear, or give your own tensor."
            ) from error
        raise


def _check_indices(program: Program, inputs: EncodedTensors, kept: Ints) -> None:
    for call in program.misses:
        part, batches = program.ending_at(call.name), map(_tensors, chunks(inputs))
        missed = torch.cat([missed_rows(part(*x), call, len(x[0])) for x in batches])
        _, low, high = program.calls[call.args[1].name].args
        meanings.check_indices(missed.numpy(), kept, low, high)


@torch.no_grad()
def _check_padding(program: Program, inputs: EncodedTensors) -> None:
    """Rows train in padded batches, and are answered as they come."""
    if not inputs.is_ragged:
        return
    some, alone = inputs.extremes(), []
    for row in chunks(some):
        with refusing_length(row):
            alone.append(program(*_tensors(row)))
    if not agree(program(*_tensors(some)), torch.cat(alone)):
        raise InputError(
            "The rows differ in length, so they would be padded with zeros to train, and that "
            "changes the network's answers. Give it a mask or the lengths as another input, or "
            "pad the rows to one length yourself."
        )


def _tensors(rows: EncodedTensors) -> list[Tensor]:
    return [torch.tensor(part) for part in rows.feeds().values()]


@torch.no_grad()
def _outputs(anatomy: Anatomy, x: PlainTensors) -> Array:
    batches = zip(*(part.split(EXAMPLE_ROWS) for part in x), strict=True)
    features = torch.cat([anatomy.program(*batch) for batch in batches])
    return (features @ anatomy.weight + anatomy.bias).numpy()


def _reordered(anatomy: Anatomy, order: Ints) -> Anatomy:
    places = order.tolist()
    return replace(anatomy, weight=anatomy.weight[:, places], bias=anatomy.bias[places])


def _for_classes(
    anatomy: Anatomy, data: TrainingSet, options: FitOptions, x: PlainTensors, rows: Ints
) -> tuple[Anatomy, TrainingSet, float]:
    """With a logit for each class in sorted order, at a temperature near 1."""
    data, order = meanings.with_classes(data, options, len(anatomy.bias))
    assert isinstance(data.target, Labels)
    if len(anatomy.bias) == 1:  # the log odds of the second
        weight, bias = (torch.cat([-v / 2, v / 2], -1) for v in (anatomy.weight, anatomy.bias))
        anatomy = replace(anatomy, weight=weight, bias=bias)
    anatomy = _reordered(anatomy, order)
    logits, labels = _outputs(anatomy, x), data.targets[rows]
    # A new output layer has no order of its own.
    is_new = anatomy.weight.abs().max() <= _largest_initial(len(anatomy.weight))
    if not is_new and came_trained(options):
        order = meanings.checked_order(logits, labels, data.target, order, options)
        anatomy, logits = _reordered(anatomy, order), logits[:, order]
    cut, error = meanings.logit_scale(logits, labels, is_fixed=False)
    return replace(anatomy, weight=anatomy.weight / cut, bias=anatomy.bias / cut), data, error


def _for_numbers(
    program: Program, anatomy: Anatomy, likelihood: Gaussian, x: PlainTensors, targets: Array
) -> tuple[Anatomy, float]:
    """With the standardised target and, if it has a second output, the log of its noise."""
    outputs, transform = _outputs(anatomy, x), likelihood.transform
    z = transform.forward(targets)
    as_given, as_standardised = z - transform.forward(outputs[:, 0]), z - outputs[:, 0]
    # One that is new, or that learnt a standardised target, goes on to learn that.
    has_units = np.mean(as_given**2) <= min(float(np.mean(as_standardised**2)), 1)
    errors = as_given if has_units else as_standardised
    error, lines = float(np.mean(errors**2)), [(transform.center, transform.scale)]
    lines = lines if has_units else [(0.0, 1.0)]
    if outputs.shape[1] == 2:
        readings = meanings.READINGS[: None if error < meanings.TRAINED_ERROR else 1]
        noise = meanings.Noise.fit(outputs[:, 1], errors, np.ones(len(z)), readings)
        if not noise.is_log:
            program = program.then(f"{__name__}:_second_logged", shape=(ROWS, 2))
            anatomy = Anatomy.of(program, x, has_classes=False)
        lines.append((-noise.shift / noise.power, 1 / noise.power))
    centres, scales = torch.tensor(lines, dtype=torch.float64).T
    bias = ((anatomy.bias.double() - centres) / scales).float()
    return replace(anatomy, weight=anatomy.weight / scales.float(), bias=bias), error


def _second_logged(outputs: Tensor) -> Tensor:
    mean, spread = outputs.reshape(-1, 2).unbind(1)
    return torch.stack([mean, spread.clamp(min=torch.finfo().tiny).log()], dim=1)
