"""What every method yields: a weighted mixture of predictive distributions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self, TypeVar

import numpy as np

from dubito.arrays import Array, Floats, Ints

Summary_co = TypeVar("Summary_co", covariant=True)


@dataclass(frozen=True)
class Components:
    """A network's raw outputs. Members own equal runs of components, equally weighted."""

    outputs: Floats  # [component, row, output]
    weights: Floats  # [component], summing to 1
    members: int = 1
    remoteness: Floats | None = None  # [row] from the training rows; None if it is 0 for all

    def of_members(self, chosen: Ints) -> Self:
        """For each row, only the components of the members `chosen` [row, repeat]."""
        components, rows, _ = self.outputs.shape
        each, repeats = components // self.members, chosen.shape[1]
        picked = chosen.T[:, None, :] * each + np.arange(each)[:, None]  # [repeat, each, row]
        outputs = self.outputs[picked.reshape(repeats * each, rows), np.arange(rows)]
        weights = np.tile(self.weights[:each], repeats)
        return type(self)(outputs, weights / weights.sum(), repeats, self.remoteness)


class Mixture(Protocol[Summary_co]):
    """A predictive distribution for each of some rows."""

    def followed_by(self, others: Sequence[Self]) -> Self:
        """These rows, then those of the `others`."""

    def widened(self, factor: float) -> Self:
        """The same mixture, less sure of itself if `factor` is above 1."""

    def log_likelihood(self, targets: Array) -> Floats:
        """Natural log of the probability or density of each row's encoded target."""

    def losses(self, targets: Array) -> dict[str, Floats]:
        """The scores of each row that need the components, by name."""

    def location(self) -> Floats:
        """[row, axis] the network's own answer, in standard deviations of the target's marginal."""

    def disagreement(self) -> Floats:
        """The epistemic part of each row's uncertainty, free of the target's units."""

    def uncertainty(self) -> Floats:
        """The whole of each row's uncertainty, free of the target's units."""

    def summary(self) -> Summary_co:
        """All that answers need, as a record of arrays without the component axis."""


def joined_remoteness(parts: Sequence[tuple[Floats | None, int]]) -> Floats | None:
    """End to end, from each part's remoteness and its number of rows."""
    if all(remoteness is None for remoteness, _ in parts):
        return None
    return np.concatenate([np.zeros(rows) if part is None else part for part, rows in parts])


def log_weighted_sum(log_values: Floats, weights: Floats) -> Floats:
    """log sum_c weights[c] exp(log_values[c, row]). The weights may be [c, row] too.

    SciPy's would double the start-up time.
    """
    with np.errstate(divide="ignore"):  # a weight may be zero
        terms = log_values + np.log(weights).reshape(len(weights), -1)
    largest = terms.max(axis=0)
    total: Floats = largest + np.log(np.exp(terms - largest).sum(axis=0))
    return total
