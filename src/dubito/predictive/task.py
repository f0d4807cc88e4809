"""The one object in which classification and regression differ."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

from dubito.arrays import Array, Bools, Floats
from dubito.predictive.design import Design
from dubito.predictive.mixture import Components, Mixture
from dubito.predictive.policy import Policy

Summary = TypeVar("Summary")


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


class Task(Protocol[Summary]):
    """Reads a network's outputs, and remembers how held-out rows fared."""

    @property
    def outputs(self) -> int:
        """How many numbers the network gives for each component and row."""

    def mixture(self, components: Components) -> Mixture[Summary]:
        """The calibrated mixture."""

    def with_widening(self, widening: float) -> Self:
        """The task whose mixtures are the network's own, widened by this factor."""

    def with_marginal(self, targets: Array, weights: Floats) -> Self:
        """The task whose mixtures fall back on the distribution of these targets at remote rows."""

    def balanced(self, mixtures: Iterable[Any], targets: Array, weights: Floats) -> Self:
        """The task whose answers for these rows add up to their targets, if that needs help.

        `mixtures` are this task's, a chunk at a time. They cost nothing unless they are read.
        """

    def recalibrated(self, raw: Any, targets: Array, weights: Floats) -> Self:
        """The task for fresh rows, from their `raw` mixture: this task's, at a widening of 1."""

    def with_held_out(
        self, summary: Summary, targets: Array, design: Design, coverage: float
    ) -> Self:
        """The task that takes its thresholds from these rows, and has one at this `coverage`."""

    @property
    def held_out_rows(self) -> int:
        """How many those were."""

    def coarse(self, coverage: float) -> Self:
        """The task without any exact threshold that an older file gave it."""

    def predictions(self, summary: Summary) -> Array:
        """One label or value for each row."""

    def answers(self, summary: Summary, policy: Policy) -> Answers:
        """The prediction, its spread, and its set, as a mask [row, class], or its interval."""

    def spelled_out(self, columns: dict[str, Array]) -> dict[str, Array]:
        """The columns of `answers` with one value for each row: a set becomes a tuple."""

    def probability_columns(self, summary: Summary) -> dict[str, Array]:
        """A column `p_<label>` for each label that the task has."""

    def acceptance(self, policy: Policy) -> Acceptance:
        """The share of held-out rows that the policy accepts."""

    def scores(
        self,
        summary: Summary,
        targets: Array,
        weights: Floats,
        policy: Policy,
        novelty: Floats,
        positive: object,
    ) -> dict[str, float]:
        """How good the answers are. A score that these rows leave undefined is left out."""

    def shift_scores(self, ordinary: Summary, shifted: Summary) -> dict[str, float]:
        """How the mixture's own uncertainty responds to foreign rows."""
