"""The problem of a network that the user brings, on tensors, a table or images."""

import math
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, final

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from dubito.architecture import Architecture, OwnArchitecture, Shape
from dubito.arrays import Array, Ints
from dubito.config import FitOptions
from dubito.data.encoded import Encoded, EncodedImages, EncodedTable, EncodedTensors
from dubito.data.names import listed
from dubito.data.targets import Labels, Target
from dubito.data.tensors import seeded
from dubito.data.training import TrainingSet
from dubito.errors import InputError, gist
from dubito.fit.candidates import DRAWS
from dubito.fit.devices import torch_settings
from dubito.fit.images import ImageProblem
from dubito.fit.problem import Problem, SearchScale
from dubito.fit.settings import Settings
from dubito.fit.space import SearchSpace
from dubito.fit.targets import plain_likelihood
from dubito.fit.training import Schedule
from dubito.freezing.network import freeze
from dubito.nn.anatomy import Anatomy
from dubito.nn.augmentation import Augmentation
from dubito.nn.embedding import TableEmbedding
from dubito.nn.inputs import AsGiven, Rows, StoredRows, default_device
from dubito.nn.likelihoods import Gaussian, Likelihood
from dubito.nn.objectives import TrainingLoss
from dubito.nn.own_network import OwnNetwork
from dubito.nn.program import Program, missed_rows
from dubito.nn.vae import VAE, ImageVAE, TableVAE, TensorVAE
from dubito.predictive.calibration import fit_widening
from dubito.predictive.class_mixture import ClassMixture, base_rates
from dubito.predictive.policy import warn
from dubito.runtime.graph_check import check_graph

_EXAMPLE_ROWS, _JUDGED_ROWS = 5, 256
_SMALLEST_BATCH = 8
_VALUES_PER_BATCH = 100_000_000  # of all layers' outputs together
_WIDTHS, _ACTIVATIONS = (0.5, 1.0, 1.5), (OwnArchitecture.KEPT, "relu", "silu", "elu")
_LONGEST_TAIL, _LAYERS_SEARCHED_IF_TRAINED = 4, 6
_SMALL_NETWORK, _RATE = 100_000, 3e-3  # weights; a larger one gets a lower rate
_TUNING_SHARE = 0.2  # of that rate, for one that came trained
# Epochs, and the fewest and the most steps.
_WORK_TO_TRAIN, _WORK_TO_TUNE, _WORK_FOR_EXITS = (20, 600, 3000), (4, 200, 600), (6, 400, 1500)
_TRAINED_ERROR, _LEAST_ERROR = 0.8, 1e-6
_MOST_TEMPERATURE, _TEMPERATURE_ROUNDS = 1.4, 4
_LOGIT_STDS = (0.3, 20.0)  # outside these, the likelihood is too flat to fit a temperature
_TOLERANCE = 1e-3  # of the largest output


@final
@dataclass(frozen=True)
class OwnProblem(Problem):
    """The templates are the user's network, and every candidate starts from its weights."""

    anatomy: Anatomy = field(kw_only=True)  # its outputs are in the likelihood's units
    embedder: nn.Module = field(kw_only=True)
    error: float = field(kw_only=True)  # its loss, over that of a constant

    network_type = OwnNetwork
    has_costly_rows = True
    pruning = "validation"

    @classmethod
    def of(cls, data: TrainingSet, options: FitOptions, seed: int) -> Self:
        """Traces `options.network`, and refuses one that could not be served."""
        with torch_settings(torch.device("cpu"), None), seeded(seed):  # for lazy layers
            table = data.inputs.table
            embedder = AsGiven() if table is None else TableEmbedding(table, bins=0)
            rows = np.random.default_rng(0).permutation(len(data))[:_JUDGED_ROWS]
            x = embedder(StoredRows(data.inputs.take(rows)).take(torch.arange(len(rows))))
            example, has_classes = x[:_EXAMPLE_ROWS], isinstance(data.target, Labels)
            anatomy = Anatomy.of(_traced(options, example, data), example, has_classes=has_classes)
            _check_indices(anatomy.program, data)
            if has_classes:
                anatomy, data = _for_classes(anatomy, data)
            likelihood = plain_likelihood(data, options)
            anatomy, error = _judged(
                anatomy, likelihood, x, data.targets[rows], data.target, options
            )
            problem = cls(
                *(data, options, Settings(options), likelihood, seed),
                anatomy=anatomy,
                embedder=embedder,
                error=float(np.clip(error, _LEAST_ERROR, 1)),
            )
            problem._check_export(data.inputs.take(rows[:_EXAMPLE_ROWS]))
        embedder.to(default_device())
        return problem

    @property
    def is_trained(self) -> bool:
        """Whether the network came already knowing something of the target."""
        return self.error < _TRAINED_ERROR

    @property
    def pretrained(self) -> str | None:
        # A new output layer hides whatever lies under it, so the loss alone cannot tell.
        return "network" if self.is_trained or came_trained(self.options) else None

    def tensors(self, rows: Ints) -> Rows:
        return StoredRows(self.data.inputs.take(rows))

    def network(self, architecture: Architecture, generator: torch.Generator) -> OwnNetwork:
        assert isinstance(architecture, OwnArchitecture)
        batch_of, log_noise = StoredRows(self.data.inputs).batch_of, math.log(self.error) / 2
        parts = (architecture, self.embedder, self.likelihood, generator)
        return OwnNetwork(*parts, anatomy=self.anatomy, batch_of=batch_of, log_noise=log_noise)

    def embedding(self, architecture: Architecture) -> nn.Module:
        return self.embedder

    def embedded_shape(self, architecture: Architecture) -> Shape:
        return 1, 1, 1  # the architecture knows its own costs

    def vae(self, width: int, generator: torch.Generator) -> VAE:
        inputs = self.data.inputs.take(self._trained_rows)
        if isinstance(inputs, EncodedTable):
            return TableVAE(inputs, width, generator)
        if isinstance(inputs, EncodedImages):
            return ImageVAE(inputs.shape, width // 4, generator)
        sample = torch.arange(0, len(inputs), 1 + len(inputs) // _JUDGED_ROWS)
        return TensorVAE(StoredRows(inputs).take(sample)[0], width, generator)

    def chain_template(self, *, searched: bool = False) -> OwnArchitecture:
        return self.anatomy.architecture

    def depth_template(self) -> OwnArchitecture:
        exits = tuple(block.layers for block in self.anatomy.blocks)
        whole = replace(self.anatomy.architecture, exits=exits)
        return whole.pruned(min(whole.depth, self.settings.get("max_depth", whole.depth)))

    def search_space(self, template: Architecture, bayesian_layers: tuple[int, ...]) -> SearchSpace:
        # Changing many trained layers at once leaves nothing of the training to compare paths by.
        searched = _LAYERS_SEARCHED_IF_TRAINED if self.is_trained else len(template.hidden)
        return SearchSpace(
            template,
            self.settings.get("widths", _WIDTHS),
            self.settings.get("activations", _ACTIVATIONS),
            bayesian_layers[:_LONGEST_TAIL],
            kept_layers=max(len(template.hidden) - searched, 0),
        )

    @cached_property
    def batch_size(self) -> int:
        calls = self.anatomy.program.calls.values()
        values = sum(abs(math.prod(call.shape)) for call in calls if call.op != "reshape")
        most = 64 if len(self.data) < 10_000 else 128
        return int(np.clip(_VALUES_PER_BATCH // values, _SMALLEST_BATCH, most))

    def usual_schedule(self, template: Architecture, loss: TrainingLoss) -> Schedule:
        tuning = _WORK_FOR_EXITS if template.depth else _WORK_TO_TUNE
        epochs, fewest, most = tuning if self.is_trained else _WORK_TO_TRAIN
        steps = self.steps(min(max(epochs * len(self.data) / self.batch_size, fewest), most))
        return Schedule(
            steps=steps,
            batch_size=self.batch_size,
            learning_rate=self._rate,
            loss=replace(loss, augmentation=self._augmentation),
            patience=steps // 2,
            check_growth=1.25,
        )

    def search_scale(self, template: Architecture) -> SearchScale:
        return SearchScale(
            steps=self.steps(150 if self.is_trained else 400),
            batch_size=max(self.batch_size // 2, _SMALLEST_BATCH),
            draws=2,
            time_share=0.2,
            vae_steps=self.steps(300),
            vae_width=128,
            learning_rate=self._rate,
        )

    @property
    def calibration_seconds(self) -> float:
        return 1 + 5e-4 * min(len(self.data), 10_000)

    @property
    def _rate(self) -> float:
        """About 1e-3 for a million weights and 1e-4 for a hundred million, as is usual for Adam."""
        weights = sum(tensor.numel() for tensor in self.anatomy.program.tensors.values())
        rate = _RATE * math.sqrt(_SMALL_NETWORK / max(weights, _SMALL_NETWORK))
        return _TUNING_SHARE * rate if self.is_trained else rate

    @cached_property
    def _augmentation(self) -> Augmentation:
        if isinstance(self.data.inputs, EncodedImages):
            shared = (self.data, self.options, self.settings, self.likelihood, self.seed)
            return ImageProblem(*shared).augmentation
        if self.options.augment not in ("auto", "none"):
            raise InputError(
                "augment changes images that dubito reads, and these inputs reach the network "
                "as they are. Leave it at 'auto'."
            )
        return Augmentation()

    def _check_export(self, rows: Encoded) -> None:
        """The graph is kept, so a fit that ends in this shape need not export again."""
        architecture = replace(self.chain_template(), bayesian_layers=1)
        network = self.network(architecture, torch.Generator().manual_seed(0))
        try:
            frozen = freeze(network, DRAWS, torch.Generator().manual_seed(0), rows)
            check_graph(frozen.graph)
            for some in (rows.take(slice(1)), rows):
                feeds = map(torch.from_numpy, some.feeds().values())
                expected = network.frozen(DRAWS, torch.Generator().manual_seed(0))(*feeds)[0]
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
        return Program.of(options.network, example, will_train=options.method != "wrap")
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
    """The network in the likelihood's units, and its `OwnProblem.error` on these rows."""
    features = torch.cat([anatomy.program(part) for part in x.split(_SMALLEST_BATCH)])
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
    is_useful = np.sum(~is_right) < _TRAINED_ERROR * (len(labels) - np.bincount(labels).max())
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
    least = 0.0 if is_fixed or mistakes < _TRAINED_ERROR else 1.0  # a new network is rightly unsure
    std = float(logits.std(axis=1, dtype=np.float64).mean()) or 1.0
    cut = max(std / float(np.clip(std, *_LOGIT_STDS)), least)
    for _ in range(_TEMPERATURE_ROUNDS):  # the prior keeps each round's near 1
        raw = ClassMixture(logits[None] / cut, np.ones(1))
        temperature = fit_widening(raw, labels, weights)
        kept = float(np.clip(temperature, 1 / _MOST_TEMPERATURE, _MOST_TEMPERATURE))
        cut = max(cut * temperature / kept, least)
    # Where one class is rare, a good network makes about as many mistakes as a constant.
    nll = raw.widened(temperature).log_likelihood(labels).sum() / np.log(shares[labels]).sum()
    scaled = replace(anatomy, weight=anatomy.weight / cut, bias=anatomy.bias / cut)
    return scaled, float(min(mistakes, nll))
