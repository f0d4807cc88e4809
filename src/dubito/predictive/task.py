"""The one object in which classification and regression differ."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeAlias, TypeVar

import numpy as np

from dubito.arrays import Array, Bools, Floats, Ints
from dubito.predictive.conformal import Design, LevelThresholds
from dubito.predictive.mixture import Components, Mixture, fit_temperature
from dubito.predictive.policy import Policy

Summary = TypeVar("Summary")
Scores: TypeAlias = dict[str, float]


@dataclass(frozen=True)
class Answers:
    """A task's part of `assess`."""

    columns: dict[str, Array]
    doubtful: Bools  # [row] whether a person should look


@dataclass(frozen=True)
class Acceptance:
    """What a policy does to the held-out rows."""

    sentence: str
    is_reachable: bool = True  # whether its limit on errors or on width can be met


@dataclass(frozen=True)
class AnsweredRows(Generic[Summary]):
    """A model's answers beside the true targets, which is what a task scores."""

    summary: Summary
    novelty: Floats  # [row]
    targets: Array  # [row]; NaN for foreign rows
    weights: Floats  # [row]
    levels: Ints | None  # [row, column] of the subgroups

    def mean(self, values: Array) -> float:
        """The mean of `values` [row], by the rows' weights."""
        return float(np.average(values, weights=self.weights))


@dataclass(frozen=True)
class Task(ABC, Generic[Summary]):
    """Reads a network's outputs, and remembers how held-out rows fared.

    `subgroups` [row, column] are the rows' levels, if the fit was given subgroups.
    """

    temperature: float = field(default=1.0, kw_only=True)
    by_level: tuple[LevelThresholds, ...] = field(default=(), kw_only=True)  # for each score

    @property
    @abstractmethod
    def outputs(self) -> int:
        """How many numbers the network gives for each component and row."""

    @property
    def width(self) -> int:
        """How many numbers the mixture holds for each component and row."""
        return self.outputs

    @property
    @abstractmethod
    def held_out_rows(self) -> int:
        """How many rows set the thresholds."""

    @abstractmethod
    def mixture(self, components: Components) -> Mixture[Summary]:
        """The calibrated mixture."""

    def with_temperature(self, temperature: float) -> Self:
        """The task whose mixtures are the network's own, at this temperature."""
        return replace(self, temperature=temperature)

    def calibrated(self, components: Components, targets: Array, weights: Floats) -> Self:
        """The task at the temperature that suits these held-out rows."""
        raw = self.with_temperature(1.0).mixture(components)
        return self.with_temperature(fit_temperature(raw, targets, weights))

    def recalibrated(self, components: Components, targets: Array, weights: Floats) -> Self:
        """As `calibrated`, for fresh rows, whose targets may be distributed differently."""
        return self.calibrated(components, targets, weights)

    def with_marginal(self, targets: Array, weights: Floats) -> Self:
        """The task whose mixtures fall back on the distribution of these targets at remote rows."""
        return self

    def balanced(self, mixtures: Iterable[Any], targets: Array, weights: Floats) -> Self:
        """The task whose predictions for these rows add up to their targets, if it has a shift.

        `mixtures` are those of the rows, a chunk at a time, and are computed only if they are read.
        """
        return self

    @abstractmethod
    def with_held_out(
        self,
        summary: Summary,
        targets: Array,
        design: Design,
        coverage: float,
        *,
        add: bool = False,
    ) -> Self:
        """The task that takes its thresholds from these rows, and has one at this `coverage`.

        If it is to `add` them, its earlier rows still count.
        """

    @abstractmethod
    def expectations(self, summary: Summary) -> Floats:
        """[row, class] the probabilities, or [row, 1] the mean, for a unit of any exposure."""

    @abstractmethod
    def answers(self, summary: Summary, policy: Policy, subgroups: Ints | None = None) -> Answers:
        """The prediction, its spread, and its set, as a mask [row, class], or its interval."""

    def spelled_out(self, columns: dict[str, Array]) -> dict[str, Array]:
        """The columns of `answers` with one value for each row: a set becomes a tuple."""
        return columns

    def probability_columns(self, summary: Summary) -> dict[str, Array]:
        """A column `p_<label>` for each label that the task has."""
        return {}

    @abstractmethod
    def acceptance(self, policy: Policy) -> Acceptance:
        """The share of held-out rows that the policy accepts."""

    @abstractmethod
    def scores(self, rows: AnsweredRows[Summary], policy: Policy, positive: object) -> Scores:
        """How good the answers are. A score that these rows leave undefined is left out."""

    @abstractmethod
    def shift_scores(self, ordinary: Summary, shifted: Summary) -> Scores:
        """How the mixture's own uncertainty responds to foreign rows."""
