"""What a method is asked to solve. Tables, images and the user's network differ behind this."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from dubito.architecture import Architecture, Layer, Shape
from dubito.arrays import Bools, Ints
from dubito.config import FitOptions
from dubito.data.encoded import EncodedImages
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.fit.budget import LANES, multiply_adds, stored_weights
from dubito.fit.partition import MOST_HELD_OUT, Partition, partition, partition_in_time
from dubito.fit.recipe import Recipe
from dubito.fit.run import Run
from dubito.fit.training import Schedule, TransferSet
from dubito.nn.augmentation import Augmentation
from dubito.nn.inputs import Batch, Examples, Rows
from dubito.nn.likelihoods import Likelihood
from dubito.nn.network import Network
from dubito.nn.objectives import TrainingLoss
from dubito.nn.outliers import VAE
from dubito.runtime.file import check_can_be_saved

_LEAST_WEIGHT = 1e-9  # of the mean; smaller ones would vanish in float32


@dataclass(frozen=True, eq=False)
class Candidate:
    """A network, and a way to train it: on the targets under a loss, or on a teacher's answers."""

    architecture: Architecture
    schedule: Schedule
    objective: TrainingLoss | TransferSet
    weights: dict[str, Tensor] | None = None  # to start from
    build: Callable[["Problem", Architecture, torch.Generator], Network] | None = None

    def shortened(self, share: float) -> Self:
        """With this share of its steps."""
        steps = math.ceil(share * self.schedule.steps)
        return replace(self, schedule=replace(self.schedule, steps=steps))

    def network(self, problem: "Problem", generator: torch.Generator) -> Network:
        """As it is before its training."""
        network = (self.build or type(problem).network)(problem, self.architecture, generator)
        if self.weights is not None:
            network.load_state_dict(self.weights)
        return network


class NoveltyExamples(NamedTuple):
    """Made-up inputs that set the novelty detector's scale."""

    harmless: EncodedImages | None = None  # should not count as unfamiliar
    outliers: EncodedImages | None = None  # such as the network was trained against


@dataclass(frozen=True)
class Problem(ABC):
    """Rows, their division and their likelihood, with the networks that suit them."""

    data: TrainingSet
    options: FitOptions
    recipe: Recipe
    likelihood: Likelihood
    seed: int  # of the division of the rows
    members: int = 1  # for which the rows are divided
    division: Partition | None = None  # in place of the usual one

    has_costly_rows: ClassVar[bool] = True
    """Whether a row takes so long that members gain nothing by training as one batch."""

    # The rows

    @cached_property
    def rows(self) -> Partition:
        """Members of `auto` leave out a fold each. Those of other methods all see the same rows."""
        if self.division is not None:
            return self.division
        groups, rng = self.data.groups, np.random.default_rng(self.seed)
        if self.data.times is not None:
            return partition_in_time(self.data.times, groups, self.strata, self.members, rng)
        by_folds = self.recipe.family == "joint"
        return partition(
            groups, self.strata, self.members, by_folds, rng, costly_rows=self.has_costly_rows
        )

    @property
    def strata(self) -> Ints | None:
        """[row] what each side of a split should have its share of."""
        return self.data.target.strata(self.data.targets)

    @property
    def n_classes(self) -> int:
        """0 for a number."""
        return len(self.data.target.labels)

    @cached_property
    def training(self) -> Examples[Rows]:
        return self._examples(self.rows.trains)

    @cached_property
    def validation(self) -> Examples[Rows]:
        return self._examples(self.rows.validates, MOST_HELD_OUT)

    @property
    def validation_groups(self) -> Ints:
        """[row] of `validation`."""
        return self.data.groups[_positions(self.rows.validates, MOST_HELD_OUT)]

    def divided(self, trains: Bools, validates: Bools) -> Self:
        """With this division of the rows [row], for one member."""
        division = Partition(trains[None], validates[None], self.rows.held_out)
        return replace(self, members=1, division=division)

    @property
    def _trained_rows(self) -> Bools:
        return np.asarray(self.rows.trains.any(axis=0))

    def _examples(self, visible: Bools, most: int | None = None) -> Examples[Rows]:
        """The rows that some member may see, as `visible` [member, row] says."""
        rows = _positions(visible, most)
        weights = visible[:, rows] * np.maximum(self.data.weights[rows], _LEAST_WEIGHT)
        weights = weights / np.maximum(weights.mean(axis=1, keepdims=True), 1e-12)
        return Examples(
            self.tensors(rows),
            self.likelihood.encode(self.data.targets[rows]),
            torch.as_tensor(weights, dtype=torch.float32),
        )

    def __getstate__(self) -> dict[str, Any]:
        """For another process: without the cached tensors, or a cluster's client."""
        fields = vars(replace(self))
        return fields | {"options": replace(self.options, scheduler=None)}

    @abstractmethod
    def tensors(self, rows: Ints) -> Rows:
        """The inputs at these positions."""

    @property
    def augmentation(self) -> Augmentation:
        """Random changes that leave a row's target alone."""
        return Augmentation()

    def perturbed(self, batch: Batch, generator: torch.Generator) -> Batch:
        """New rows near these, for a teacher to label."""
        return self.augmentation(batch, generator)

    # The networks

    @property
    def head_width(self) -> int:
        """How many outputs the last layer has."""
        return self.likelihood.n_outputs

    @property
    @abstractmethod
    def base(self) -> Architecture:
        """The shape of the recipe's family, to which widths are relative."""

    @property
    def tails(self) -> list[int]:
        """The numbers of Bayesian layers that the recipe allows, and `base` has room for."""
        base, asked = self.base, self.options.config.bayesian_layers
        most = 1 + len(base.hidden if base.family == "chain" else base.head)
        if self.recipe.tails == (asked,) and asked is not None and asked > most:
            raise InputError(
                f"bayesian_layers is {asked}, but method {self.options.method!r} has at most "
                f"{most} layers that can be Bayesian."
            )
        return sorted({min(tail, most) for tail in self.recipe.tails})

    @cached_property
    def template(self) -> Architecture:
        """`base` as the recipe has it: of a search's options, those most like its own."""
        recipe = self.recipe
        width = min(recipe.widths, key=lambda factor: abs(math.log(factor)))
        kernel = min(recipe.kernels, key=lambda side: (abs(side - 3), -side), default=0)
        shape = _resized(self.base, width, next(iter(recipe.activations), ""), kernel)
        return replace(
            shape,
            bayesian_layers=self.tails[0],
            dropout=recipe.dropout,
            noise=recipe.noise,
            members=recipe.members if recipe.family == "chain" else 1,
        )

    @property
    def fixed_layers(self) -> int:
        """How many of the first layers a search must leave as they are."""
        return 0

    @property
    def loss(self) -> TrainingLoss:
        return TrainingLoss(
            kl_weight=self.recipe.kl_weight,
            depth_objective=self.recipe.depth_objective,
            beta_nll=self.recipe.beta_nll,
            augmentation=self.augmentation,
        )

    def candidate(self, architecture: Architecture, **penalties: Any) -> Candidate:
        """To be trained on the targets, as the recipe says."""
        return Candidate(architecture, self.recipe, replace(self.loss, **penalties))

    def teachers(self) -> list[Candidate]:
        """The networks from which `auto` makes its teacher."""
        return [self.candidate(self.template)]

    @property
    def may_serve_teacher(self) -> bool:
        """Whether the teacher's networks keep to the user's widths, activations and depth."""
        return True

    @abstractmethod
    def students(self) -> list[Architecture]:
        """The space in which `auto` searches."""

    @property
    def servable(self) -> list[Architecture]:
        """The networks that the fit sets out to serve."""
        return self.students() if self.recipe.distils else [self.template]

    def _variants(self, shape: Architecture) -> list[Architecture]:
        """`shape` in each of the recipe's widths, activations and kernels."""
        recipe = self.recipe
        shape = replace(shape, bayesian_layers=self.tails[0], noise=recipe.noise)
        options = product(recipe.widths, recipe.activations or [""], recipe.kernels or [0])
        return list(dict.fromkeys(_resized(shape, *option) for option in options))

    def network(self, architecture: Architecture, generator: torch.Generator) -> Network:
        """A fresh one."""
        return self.network_on(self.embedding(architecture), architecture, generator)

    @abstractmethod
    def network_on(
        self, embedding: nn.Module, architecture: Architecture, generator: torch.Generator
    ) -> Network:
        """A fresh one that reads this embedding."""

    def student(self, architecture: Architecture, generator: torch.Generator) -> Network:
        """A fresh one that can learn the answers of every fold's teacher."""
        return self.network(architecture, generator)

    @abstractmethod
    def embedding(self, architecture: Architecture) -> nn.Module:
        """Fitted to the training rows. It has the `shape` of one embedded row."""

    def input_shape(self, architecture: Architecture) -> Shape:
        """Of what the first layer multiplies, once it is frozen."""
        return cast(Shape, self.embedding(architecture).shape)

    def cost(self, architecture: Architecture) -> int:
        """Multiply-adds for one row, with every member and draw."""
        shape, outputs = self.input_shape(architecture), self.head_width
        return multiply_adds(architecture, shape, outputs, self.recipe.draws)

    def check_size(self, architecture: Architecture, shape: Shape | None = None) -> None:
        """Refuse a network that no model file could hold."""
        sizes = shape or self.input_shape(architecture), self.head_width
        check_can_be_saved(
            self.data.schema, stored_weights(architecture, *sizes, self.recipe.draws)
        )

    @abstractmethod
    def vae(self, generator: torch.Generator) -> VAE: ...

    # What the user is told, and the model keeps

    @property
    def calibration_seconds(self) -> float:
        """An estimate from the size of the data alone, so that a resumed fit decides alike."""
        return 1 + 5e-4 * min(len(self.data), 10_000)

    @property
    def pretrained(self) -> str | None:
        """The part that came trained, and so may have seen the rows that calibrate."""
        return None

    def outlier_record(self, outliers: Batch) -> dict[str, Any]:
        """The fields of a `FitRecord` that show the VAE's outliers."""
        return {}

    def novelty_examples(self, candidate: Candidate, run: Run) -> NoveltyExamples:
        return NoveltyExamples()


def _positions(visible: Bools, most: int | None) -> Ints:
    rows = np.flatnonzero(visible.any(axis=0))
    if most is not None and len(rows) > most:
        return np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
    return rows


def scaled_width(layer: Layer, factor: float) -> int:
    """A convolution's is a whole number of vectors."""
    width = max(1, round(layer.width * factor))
    return LANES * round(width / LANES) if layer.kernel and width > LANES else width


def _resized(shape: Architecture, factor: float, activation: str, kernel: int) -> Architecture:
    """With all its layers alike. Only the usual 3x3 kernels change, and "" or 0 changes nothing."""
    hidden = [
        replace(
            layer,
            width=scaled_width(layer, factor) if factor != 1 else layer.width,
            activation=activation or layer.activation,
            kernel=kernel if kernel and layer.kernel == 3 else layer.kernel,
        )
        for layer in shape.hidden
    ]
    stream_width = shape.stream_width and max(1, round(shape.stream_width * factor))
    return replace(shape.with_hidden(hidden), stream_width=stream_width)
