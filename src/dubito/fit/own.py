"""The problem of a network that the user brings, on tensors, a table or images.

The network is traced, its outputs are brought into the likelihood's units and order, and it is
refused at once if it could not be served.
"""

import math
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, final

import numpy as np
import torch
from torch import Tensor, nn

from dubito.architecture import Architecture, OwnArchitecture, Shape
from dubito.arrays import Array, Ints
from dubito.config import FitOptions
from dubito.data.encoded import (
    Encoded,
    EncodedImages,
    EncodedTable,
    EncodedTensors,
    chunks,
    refusing_length,
)
from dubito.data.loaders import seeded
from dubito.data.targets import Labels
from dubito.data.tensors import input_names
from dubito.data.training import TrainingSet
from dubito.errors import InputError, gist
from dubito.fit import outputs as meanings
from dubito.fit.likelihood import plain_likelihood
from dubito.fit.problem import Candidate, Problem
from dubito.fit.recipe import for_own_network
from dubito.fit.workers import torch_settings
from dubito.nn.adapter import Adapter, agree, came_trained, largest_initial
from dubito.nn.anatomy import Anatomy
from dubito.nn.augmentation import Augmentation
from dubito.nn.embedding import TableEmbedding
from dubito.nn.freezing import freeze
from dubito.nn.inputs import AsGiven, PlainTensors, Rows, StoredRows, as_inputs, tensors_of
from dubito.nn.likelihoods import Gaussian
from dubito.nn.outliers import VAE, ImageVAE, TableVAE, TensorVAE
from dubito.nn.own_network import OwnNetwork
from dubito.nn.program import ROWS, Program, missed_rows, trace
from dubito.sessions import check_graph

_JUDGED_ROWS = 256  # that show what its outputs stand for, and whether it is trained
_EXAMPLE_ROWS = 5  # that are traced, and go through the network at once
_LAYERS_SEARCHED_IF_TRAINED = 6
_CUTS = (1, 0.75, 0.5, 0.25)  # shares of its blocks that a student may keep
_LOG_ADDED_NOISE = -4.0  # at the start, the log of the constant noise over a network's own
_TOLERANCE = 1e-3  # of the export, as a share of the largest output


@final
@dataclass(frozen=True)
class OwnProblem(Problem):
    """The template is the user's network, and every candidate starts from its weights."""

    anatomy: Anatomy = field(kw_only=True)  # its outputs are in the likelihood's units and order
    embedder: nn.Module = field(kw_only=True)
    error: float = field(kw_only=True)  # its loss, over that of a constant

    @classmethod
    def of(cls, data: TrainingSet, options: FitOptions, seed: int) -> Self:
        """Refuses a network that could not be served."""
        with torch_settings(torch.device("cpu"), None), seeded(seed):  # for lazy layers
            problem = cls._adopted(data, options, seed)
        problem.embedder.to(torch.get_default_device())
        return problem

    @classmethod
    def _adopted(cls, data: TrainingSet, options: FitOptions, seed: int) -> Self:
        inputs, has_classes = data.inputs, isinstance(data.target, Labels)
        embedder = AsGiven() if inputs.table is None else TableEmbedding(inputs.table, bins=0)
        rows = np.random.default_rng(0).permutation(len(data))[:_JUDGED_ROWS]
        x = as_inputs(embedder(StoredRows(inputs.take(rows)).take(torch.arange(len(rows)))))
        example = x.take(slice(_EXAMPLE_ROWS))

        module = Adapter.of(options.network, input_names(data.schema), has_classes=has_classes)
        program = _traced(module, example, inputs)
        anatomy = Anatomy.of(program, example, has_classes=has_classes)
        if isinstance(inputs, EncodedTensors):
            _check_padding(program, inputs)
            _check_indices(anatomy.program, inputs, data.kept)
        if has_classes:
            anatomy, data, error = _for_classes(anatomy, data, options, x, rows)
            likelihood = plain_likelihood(data, options)
        else:
            meanings.check_numbers(options, len(anatomy.bias))
            likelihood = plain_likelihood(data, options)
            assert isinstance(likelihood, Gaussian)
            anatomy, error = _for_numbers(program, anatomy, likelihood, x, data.targets[rows])
        error = float(np.clip(error, 1e-6, 1))
        resized = module.eval().at_other_lengths(example, getattr(inputs, "axes", ()))

        calls = [call for call in anatomy.program.calls.values() if call.op != "reshape"]
        recipe = for_own_network(
            options,
            len(data),
            weights=sum(tensor.numel() for tensor in anatomy.program.tensors.values()),
            values=sum(map(anatomy.program.size, calls)),
            is_trained=error < meanings.TRAINED_ERROR,
            has_classes=has_classes,
        )
        shared = data, options, recipe, likelihood, seed
        problem = cls(*shared, anatomy=anatomy, embedder=embedder, error=error)
        some = inputs.take(rows[:_EXAMPLE_ROWS])
        others = (some.with_arrays(*(part.numpy() for part in each)) for each in resized)
        problem._check_export([some.take(slice(1)), some, *others])
        return problem

    @property
    def is_trained(self) -> bool:
        """Whether the network came already knowing something of the target."""
        return self.error < meanings.TRAINED_ERROR

    @property
    def pretrained(self) -> str | None:
        # A new output layer hides whatever lies under it, so the loss alone cannot tell.
        return "network" if self.is_trained or came_trained(self.options.network) else None

    def tensors(self, rows: Ints) -> Rows:
        return StoredRows(self._padded.take(rows))

    @cached_property
    def _padded(self) -> Encoded:
        """Batches are joined and mixed, so all have one shape."""
        inputs = self.data.inputs
        return inputs.padded() if isinstance(inputs, EncodedTensors) else inputs

    @cached_property
    def augmentation(self) -> Augmentation:
        if isinstance(self.data.inputs, EncodedImages):
            return Augmentation.of(self.options.augment, self.data.inputs, self.strata)
        if self.options.augment not in ("auto", "none"):
            raise InputError(
                "augment changes images that dubito reads, and these inputs reach the network "
                "as they are. Leave it at 'auto'."
            )
        return Augmentation()

    @property
    def base(self) -> OwnArchitecture:
        return self.anatomy.architecture if self.recipe.family == "chain" else self._with_exits()

    @property
    def fixed_layers(self) -> int:
        # Changing many trained layers at once leaves nothing of the training to compare paths by.
        return max(len(self.base.hidden) - _LAYERS_SEARCHED_IF_TRAINED, 0) * self.is_trained

    def teachers(self) -> list[Candidate]:
        """The whole network, with no exits, so that it can stay as it came."""
        whole, tail = self.anatomy.architecture, self.tails[0]
        return [self.candidate(replace(whole, bayesian_layers=tail, noise=self.recipe.noise))]

    @property
    def may_serve_teacher(self) -> bool:
        return self.anatomy.architecture.hidden in [shape.hidden for shape in self.students()]

    def students(self) -> list[Architecture]:
        """The network, and some of its first blocks, with an exit after each."""
        whole = self._with_exits()
        depths = dict.fromkeys(round(share * whole.depth) for share in _CUTS)
        return [shape for depth in depths for shape in self._variants(whole.pruned(depth))]

    def _with_exits(self) -> OwnArchitecture:
        exits = tuple(block.layers for block in self.anatomy.blocks)
        whole, most = replace(self.anatomy.architecture, exits=exits), self.recipe.max_depth
        return whole if most is None else whole.pruned(min(whole.depth, most))

    def network_on(
        self, embedding: nn.Module, architecture: Architecture, generator: torch.Generator
    ) -> OwnNetwork:
        assert isinstance(architecture, OwnArchitecture)
        batch_of, log_noise = StoredRows(self.data.inputs).batch_of, math.log(self.error) / 2
        if len(self.anatomy.bias) > self.likelihood.n_outputs - self.likelihood.n_scales:
            log_noise += _LOG_ADDED_NOISE * (architecture.noise == "input")
        parts = (architecture, embedding, self.likelihood, generator)
        return OwnNetwork(*parts, anatomy=self.anatomy, batch_of=batch_of, log_noise=log_noise)

    def embedding(self, architecture: Architecture) -> nn.Module:
        return self.embedder

    def input_shape(self, architecture: Architecture) -> Shape:
        return 1, 1, 1  # the architecture knows its own costs

    def vae(self, generator: torch.Generator) -> VAE:
        inputs, width = self._padded.take(self._trained_rows), self.recipe.vae_width
        if isinstance(inputs, EncodedTable):
            return TableVAE(inputs, width, generator)
        if isinstance(inputs, EncodedImages):
            return ImageVAE(inputs.shape, width // 4, generator)
        sample = torch.arange(0, len(inputs), 1 + len(inputs) // _JUDGED_ROWS)
        return TensorVAE(StoredRows(inputs).take(sample)[0], width, generator)

    def _check_export(self, cases: list[Encoded]) -> None:
        """The graph is kept, so a fit that ends in this shape need not export again."""
        architecture = replace(self.anatomy.architecture, bayesian_layers=1)
        generator, draws = torch.Generator(), self.recipe.draws
        network = self.network(architecture, generator.manual_seed(0))
        try:
            frozen = freeze(network, draws, generator.manual_seed(0), self.data.inputs)
            check_graph(frozen.graph)
            module = network.frozen(draws, generator.manual_seed(0))
            for some in cases:
                expected = module(*tensors_of(some))[0]
                gap = np.abs(frozen.run(some)[0].outputs - expected.numpy()).max()
                if not gap <= _TOLERANCE * float(expected.abs().max()):
                    raise ValueError(f"its outputs differ from PyTorch's by {gap:.2g}")
        except Exception as error:  # the exporter and ONNX Runtime raise anything
            said, calls = gist(error), self.anatomy.program.calls.values()
            blamed = (call.module for call in calls if call.op in re.split(r"\W", said.lower()))
            place = next((f", in layer {module!r}" for module in blamed if module), "")
            raise InputError(
                f"The network cannot be exported to ONNX{place}: {said}. Write that step with "
                "other operators, or take it before the network."
            ) from error


def _traced(module: Adapter, example: PlainTensors, inputs: Encoded) -> Program:
    try:
        return trace(module, example, getattr(inputs, "axes", ()))
    except InputError as error:
        if inputs.table is not None and "fails on" in str(error):
            raise InputError(
                f"{error} This table is encoded as {example[0].shape[1]} columns: begin the "
                "network with nn.LazyLinear, or give your own tensor."
            ) from error
        raise


def _check_indices(program: Program, inputs: EncodedTensors, kept: Ints) -> None:
    for call in program.misses:
        part, batches = program.ending_at(call.name), map(tensors_of, chunks(inputs))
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
            alone.append(program(*tensors_of(row)))
    if not agree(program(*tensors_of(some)), torch.cat(alone)):
        raise InputError(
            "The rows differ in length, so they would be padded with zeros to train, and that "
            "changes the network's answers. Give it a mask or the lengths as another input, or "
            "pad the rows to one length yourself."
        )


@torch.no_grad()
def _outputs(anatomy: Anatomy, x: PlainTensors) -> Array:
    batches = zip(*(part.split(_EXAMPLE_ROWS) for part in x), strict=True)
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
    is_new = anatomy.weight.abs().max() <= largest_initial(len(anatomy.weight))
    if not is_new and came_trained(options.network):
        order = meanings.checked_order(logits, labels, data.target, order, options)
        anatomy, logits = _reordered(anatomy, order), logits[:, order]
    divisor, error = meanings.logit_scale(logits, labels, is_fixed=False)
    anatomy = replace(anatomy, weight=anatomy.weight / divisor, bias=anatomy.bias / divisor)
    return anatomy, data, error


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
