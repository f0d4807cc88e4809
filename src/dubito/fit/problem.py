"""What a method is asked to solve. Tables and images differ behind this one interface."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
import torch
from torch import nn

from dubito.architecture import Architecture, Shape
from dubito.arrays import Bools, Ints
from dubito.config import FitOptions, Noise, PruningRule
from dubito.data.encoded import EncodedImages
from dubito.data.training import TrainingSet
from dubito.fit.partition import Partition, partition, partition_in_time
from dubito.fit.run import Run
from dubito.fit.settings import Settings
from dubito.fit.space import SearchSpace
from dubito.fit.training import Schedule
from dubito.nn.augmentation import Augmentation
from dubito.nn.inputs import Batch, Examples, Rows
from dubito.nn.likelihoods import Likelihood
from dubito.nn.network import Network
from dubito.nn.objectives import TrainingLoss
from dubito.nn.vae import VAE

PUBLISHED_EPOCHS = 100
EFFORT_FACTORS = {"quick": 0.25, "standard": 1.0, "thorough": 3.0}

_LEAST_WEIGHT = 1e-9  # of the mean; smaller ones would vanish in float32
_MOST_VALIDATION_ROWS = 5_000  # enough to stop on; more would cost as much as the training


class SearchScale(NamedTuple):
    """How much work a search, and the VAE before it, get on this data."""

    steps: int
    batch_size: int
    draws: int
    time_share: float  # of what a time limit leaves
    vae_steps: int
    vae_width: int
    vae_augmentation: Augmentation = Augmentation()
    learning_rate: float = 3e-3  # of the shared weights


class NoveltyExamples(NamedTuple):
    """Made-up inputs that set the novelty detector's scale."""

    harmless: EncodedImages | None = None  # should not count as unfamiliar
    outliers: EncodedImages | None = None  # such as the network was trained against


@dataclass(frozen=True)
class Problem(ABC):
    """Rows, their division and their likelihood, with the templates and schedules that suit them.

    Work is counted in steps and never in seconds, so that a seed gives one model.
    """

    data: TrainingSet
    options: FitOptions
    settings: Settings
    likelihood: Likelihood
    seed: int  # of the division of the rows
    members: int = 1
    by_folds: bool = False  # each member leaves out a fold of its own
    division: Partition | None = None  # in place of the usual one

    network_type: ClassVar[type[Any]]
    has_costly_rows: ClassVar[bool] = False
    """Whether a row takes so long that members gain nothing by training as one batch."""
    pruning: ClassVar[PruningRule | None] = None  # of `dun`, unless the user names a rule

    # The rows

    @cached_property
    def rows(self) -> Partition:
        if self.division is not None:
            return self.division
        groups, rng = self.data.groups, np.random.default_rng(self.seed)
        if self.data.times is not None:
            return partition_in_time(self.data.times, groups, self.strata, self.members, rng)
        return partition(
            groups, self.strata, self.members, self.by_folds, rng, costly_rows=self.has_costly_rows
        )

    @property
    def strata(self) -> Ints | None:
        """[row] what each side of a split should have its share of."""
        targets = self.data.targets
        return targets.astype(np.int64) if targets.dtype.kind == "i" else None

    def noise(self, *, published: Noise | None = None) -> Noise:
        """Classes have none, so there the setting stays unread, and the user is told."""
        if self.strata is not None:
            return "input"
        return self.settings.get("noise", "input", published=published)

    @cached_property
    def training(self) -> Examples[Rows]:
        return self._examples(self.rows.trains)

    @cached_property
    def validation(self) -> Examples[Rows]:
        return self._examples(self.rows.validates, _MOST_VALIDATION_ROWS)

    def for_members(self, members: int) -> Self:
        """With the rows divided for so many members."""
        return self if members == self.members else replace(self, members=members)

    def divided(self, trains: Bools, validates: Bools) -> Self:
        """With this division of the rows [row], for one member."""
        division = Partition(trains[None], validates[None], self.rows.held_out)
        return replace(self, members=1, division=division)

    @property
    def _trained_rows(self) -> Bools:
        return np.asarray(self.rows.trains.any(axis=0))

    def _examples(self, visible: Bools, most: int | None = None) -> Examples[Rows]:
        """The rows that some member may see, as `visible` [member, row] says."""
        rows = np.flatnonzero(visible.any(axis=0))
        if most is not None and len(rows) > most:
            rows = np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
        weights = visible[:, rows] * np.maximum(self.data.weights[rows], _LEAST_WEIGHT)
        weights = weights / np.maximum(weights.mean(axis=1, keepdims=True), 1e-12)
        return Examples(
            self.tensors(rows),
            self.likelihood.encode(self.data.targets[rows]),
            torch.as_tensor(weights, dtype=torch.float32),
        )

    @abstractmethod
    def tensors(self, rows: Ints) -> Rows:
        """The inputs at these positions."""

    # The models

    def network(self, architecture: Architecture, generator: torch.Generator) -> Network:
        """A fresh one."""
        embedding = self.embedding(architecture)
        network: Network = self.network_type(architecture, embedding, self.likelihood, generator)
        return network

    @abstractmethod
    def embedding(self, architecture: Architecture) -> nn.Module:
        """Fitted to the training rows. It has the `shape` of one embedded row."""

    def embedded_shape(self, architecture: Architecture) -> Shape:
        return cast(Shape, self.embedding(architecture).shape)

    @abstractmethod
    def vae(self, width: int, generator: torch.Generator) -> VAE: ...

    @abstractmethod
    def chain_template(self, *, searched: bool = False) -> Architecture:
        """The network of Wang et al., with one exit."""

    @abstractmethod
    def depth_template(self) -> Architecture:
        """The network of Antorán et al., with an exit after every block."""

    @abstractmethod
    def search_space(self, template: Architecture, bayesian_layers: tuple[int, ...]) -> SearchSpace:
        """That of Wang et al., around a chain."""

    # The work

    @property
    @abstractmethod
    def batch_size(self) -> int: ...

    @abstractmethod
    def usual_schedule(self, template: Architecture, loss: TrainingLoss) -> Schedule:
        """Before the user's and the paper's settings."""

    @abstractmethod
    def search_scale(self, template: Architecture) -> SearchScale: ...

    @property
    @abstractmethod
    def calibration_seconds(self) -> float:
        """An estimate from the size of the data alone, so that a resumed fit decides alike."""

    def schedule(
        self, template: Architecture, loss: TrainingLoss, rate: float | None = None
    ) -> Schedule:
        """How to train a network of that shape."""
        usual = self.usual_schedule(template, loss)
        rate = self.settings.get("learning_rate", rate or usual.learning_rate)
        if self.settings.as_published:
            usual = replace(usual, weight_decay=0.0, muon_boost=0.0, patience=None)
        return replace(usual, learning_rate=rate)

    def steps(self, standard: float) -> int:
        """For a stage that takes `standard` steps at the standard effort."""
        if epochs := self.settings.get("epochs", 0, published=PUBLISHED_EPOCHS):
            return epochs * -(-len(self.data) // self.batch_size)
        return round(standard * EFFORT_FACTORS[self.options.effort])

    # What the user is told, and the model keeps

    @property
    def pretrained(self) -> str | None:
        """The part that came trained, and so may have seen the rows that calibrate."""
        return None

    def announce(self, run: Run, multiply_adds: float) -> None:  # noqa: B027
        """Before training on rows of so many multiply-adds in all."""

    def outlier_record(self, outliers: Batch) -> dict[str, Any]:
        """The fields of a `FitRecord` that show the VAE's outliers."""
        return {}

    def novelty_examples(self, loss: TrainingLoss, run: Run) -> NoveltyExamples:
        return NoveltyExamples()
