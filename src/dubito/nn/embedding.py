"""The fixed features that a network sees of a table."""

import copy
from collections.abc import Sequence
from typing import final

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from dubito.anonymity import microaggregated
from dubito.architecture import Shape
from dubito.arrays import Floats
from dubito.data.encoded import UNSEEN, EncodedTable
from dubito.nn.inputs import TableTensors
from dubito.nn.layers import float_buffer, index_buffer
from dubito.nn.terms import TermVectors

SOFTENING = 5.0
"""Scaled numbers pass almost unchanged up to here, and grow as a logarithm beyond."""

_MOST_PIECES = 2048  # over all columns, which bounds the first layer of a wide table
_ROWS_FOR_STATISTICS = 20_000
_TEXT_SCALE = 4.0  # a text's fixed components together vary as much as 16 numbers
# Looking up a row of weights costs about as much as multiplying by eight.
_FEWEST_LEVELS, _FEWEST_RAMPS = 8, 16
_MOST_LOOKUPS = 24  # columns of each kind, since a lookup copies a row of weights for each row

# Of `RepeatedValues`
_FEWEST_DISTINCT = 32  # for fewer, a few ramps or splits tell all the values apart
_FEWEST_ROWS, _FEWEST_REPEATED = 10, 8  # rows that share a value, and such values in a column
_MOST_REPEATED = 1_024  # over all columns
_END_ROWS = 5  # `Calendar` takes its ends from so many
_ROUNDING = 1e-4  # in scaled units; a value that has been stored as float32 is still that value


@final
class TableEmbedding(nn.Module):
    """Softened numbers, missing-cell flags, any terms' vector, one-hot categories, then ramps.

    A ramp rises from 0 to 1 between two neighbouring knots of one column (Gorishniy, Rubachev
    and Babenko, 2022). The ramps let a smooth network follow the steps that trees find.
    Nothing here is trained, but for `trained` terms. Without those, a text has its components.
    """

    def __init__(self, table: EncodedTable, bins: int, trained: TermVectors | None = None) -> None:
        super().__init__()
        terms = table.layout.terms
        self.terms = trained or (TermVectors(terms) if terms and terms.texts else None)
        gappy = np.flatnonzero(np.isnan(table.numbers).any(axis=0))
        sample = table.take(slice(None, None, 1 + len(table) // _ROWS_FOR_STATISTICS))
        n_numbers = table.numbers.shape[1]
        bins = min(bins, _MOST_PIECES // max(n_numbers, 1))
        knots = [_knots(column, bins) for column in np.nan_to_num(sample.numbers).T]
        n_ramps = np.array([len(column) - 1 for column in knots], dtype=np.int64)
        n_levels = np.array(table.layout.cardinalities, dtype=np.int64) - 1
        first = n_numbers + len(gappy)
        of_terms = slice(first, first + (self.terms.width if self.terms else 0))
        plain_sizes = np.r_[np.ones(of_terms.stop, dtype=np.int64), n_levels]
        self.plain_width, self.plain_groups = int(plain_sizes.sum()), len(plain_sizes)
        sizes = np.r_[plain_sizes, n_ramps[n_ramps > 0]]
        self.width, self.n_groups = int(sizes.sum()), len(sizes)

        self.gappy = index_buffer(gappy)  # [flag] the numbers that had a missing cell
        self.level_columns = index_buffer(np.repeat(np.arange(len(n_levels)), n_levels))  # [level]
        self.levels = index_buffer([UNSEEN + 1 + i for count in n_levels for i in range(count)])
        self.ramp_columns = index_buffer(np.repeat(np.arange(n_numbers), n_ramps))  # [ramp]
        self.ramp_starts = float_buffer([start for column in knots for start in column[:-1]])
        self.ramp_slopes = float_buffer([1 / step for column in knots for step in np.diff(column)])
        # [feature] the same number for a category's levels, or for a column's ramps
        self.groups = index_buffer(np.repeat(np.arange(len(sizes)), sizes))
        self.centre = float_buffer(np.zeros(self.width))
        # A column's ramps together vary about as much as one standardised number.
        ramp_scales = 2 / np.sqrt(np.repeat(n_ramps, n_ramps))
        self.scale = float_buffer(np.r_[np.ones(self.plain_width), ramp_scales])
        self.scale[of_terms] = 1.0 if trained else _TEXT_SCALE
        with torch.no_grad():
            self.centre = self(TableTensors.of(sample)).flatten(0, -2).mean(0) / self.scale

    @property
    def shape(self) -> Shape:
        return 1, 1, self.width

    @property
    def frozen_width(self) -> int:
        """The features that `EmbeddedAffine` multiplies, with each lookup counted by its cost."""
        width = self.width
        for columns, fewest in (
            (self.level_columns, _FEWEST_LEVELS),
            (self.ramp_columns, _FEWEST_RAMPS),
        ):
            looked_up = columns[_worth_a_lookup(columns, fewest)]
            width += fewest * len(looked_up.unique()) - len(looked_up)
        return width

    def forward(self, table: TableTensors, ramps: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """-> [row, feature]. `ramps` are other starts and slopes than its own."""
        return self.unscaled(table, ramps).sub_(self.centre).mul_(self.scale)

    def unscaled(self, table: TableTensors, ramps: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """The features before they are centred and scaled."""
        numbers = table.numbers.nan_to_num(0.0)
        starts, slopes = ramps or (self.ramp_starts, self.ramp_slopes)
        risen = (numbers.index_select(1, self.ramp_columns) - starts) * slopes
        parts = [
            soften(numbers),
            table.numbers.index_select(1, self.gappy).isnan(),
            *([self.terms(table.terms)] if self.terms else []),
            table.codes.index_select(1, self.level_columns) == self.levels,
            risen.clamp_(0, 1),
        ]
        return _side_by_side([part.float() for part in parts])


@final
class RepeatedValues(nn.Module):
    """One-hot flags for the values that many training rows share, in columns of many values.

    Such a number acts as a category: a stormy day, a round amount, a code. A column's outermost
    values get no flag, since dates past the training period are held there.
    """

    def __init__(self, table: EncodedTable) -> None:
        super().__init__()
        found = []
        for j, column in enumerate(table.numbers.T):
            values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
            below = counts.cumsum() - counts
            is_inner = np.minimum(below, counts.sum() - counts - below) >= _END_ROWS
            common = np.flatnonzero(is_inner & (counts >= _FEWEST_ROWS))
            common = common[np.diff(values[common], prepend=-np.inf) > 2 * _ROUNDING]
            if len(values) >= _FEWEST_DISTINCT and len(common) >= _FEWEST_REPEATED:
                found += [(-counts[i], j, values[i]) for i in common]
        kept = sorted(found)[:_MOST_REPEATED]
        self.columns = index_buffer([j for _, j, _ in kept])  # [value]
        self.values = float_buffer([value for *_, value in kept])

    def __len__(self) -> int:
        return len(self.values)

    def forward(self, table: TableTensors) -> Tensor:
        """-> [row, value]"""
        gaps = table.numbers.index_select(1, self.columns) - self.values
        return (gaps.abs() < _ROUNDING).float()

    def codes(self, table: TableTensors) -> Tensor:
        """[row, column that has such values] 0, or one more than the number of the row's value."""
        in_column: Tensor = self.columns[:, None] == self.columns.unique()
        numbers = in_column * torch.arange(1.0, len(self) + 1)[:, None]
        return (self.forward(table) @ numbers).long()


@final
class StudentEmbedding(nn.Module):
    """A `TableEmbedding` whose few ramps are trained to slide and to steepen; then any `repeats`.

    A few such ramps do the work of many fixed ones. Many stay fixed, and can be looked up.
    """

    def __init__(self, embedding: TableEmbedding, repeats: RepeatedValues | None) -> None:
        super().__init__()
        self.embedding, self.repeats = embedding, repeats
        self.shape = (1, 1, embedding.width + len(repeats or ()))
        self.frozen_width = embedding.frozen_width + len(repeats or ())
        self.is_moving = not _worth_a_lookup(embedding.ramp_columns, _FEWEST_RAMPS).any()
        self.shifts = nn.Parameter(torch.zeros_like(embedding.ramp_starts))  # in first lengths
        self.log_factors = nn.Parameter(torch.zeros_like(embedding.ramp_slopes))

    def forward(self, table: TableTensors) -> Tensor:
        """-> [row, feature]"""
        features = self.embedding(table, self._ramps() if self.is_moving else None)
        return _side_by_side([features, self.repeats(table)]) if self.repeats else features

    def fused_with(self, weight: Tensor, bias: Tensor) -> "EmbeddedAffine":
        settled = copy.deepcopy(self.embedding)
        if self.is_moving:
            settled.ramp_starts, settled.ramp_slopes = self._ramps()
        return EmbeddedAffine(settled, weight, bias, self.repeats)

    def _ramps(self) -> tuple[Tensor, Tensor]:
        starts, slopes = self.embedding.ramp_starts, self.embedding.ramp_slopes
        middles, slopes = starts + (0.5 + self.shifts) / slopes, slopes * self.log_factors.exp()
        return middles - 0.5 / slopes, slopes


@final
class EmbeddedAffine(nn.Module):
    """embedding(table) @ weight + bias, computed faster once the weights are fixed.

    Of a category's levels, one is set. Of a number's ramps, those below it are 1, those above are
    0, and one lies between. So a column's product with the weights is a row of a table, or a point
    between two rows. For a column of many features, looking those up is cheaper than multiplying.
    """

    def __init__(
        self,
        embedding: TableEmbedding,
        weight: Tensor,
        bias: Tensor,
        repeats: RepeatedValues | None = None,
    ) -> None:
        super().__init__()
        self.repeats, self.of_repeats = repeats, weight[embedding.width :]
        weight = weight[: embedding.width]
        weight = embedding.scale[:, None] * weight.double()  # [feature, out]
        self.bias = (bias - embedding.centre.double() @ weight).float()
        levels = _worth_a_lookup(embedding.level_columns, _FEWEST_LEVELS)
        ramps = _worth_a_lookup(embedding.ramp_columns, _FEWEST_RAMPS)
        n_numbers = embedding.plain_width - len(levels)
        of_numbers, of_levels, of_ramps = weight.split([n_numbers, len(levels), len(ramps)])

        self.multiplied = copy.deepcopy(embedding)
        for name in ("level_columns", "levels", "ramp_columns", "ramp_starts", "ramp_slopes"):
            kept = ~levels if name.startswith("level") else ~ramps
            setattr(self.multiplied, name, getattr(embedding, name)[kept])
        self.weight = torch.cat([of_numbers, of_levels[~levels], of_ramps[~ramps]]).float()

        self.categories, n_levels = embedding.level_columns[levels].unique(return_counts=True)
        self.numbers, n_ramps = embedding.ramp_columns[ramps].unique(return_counts=True)
        self.starts, self.slopes = embedding.ramp_starts[ramps], embedding.ramp_slopes[ramps]
        self.first_ramps = n_ramps.cumsum(0) - n_ramps
        later = [starts[1:] for starts in self.starts.split(n_ramps.tolist())]
        self.later_starts = pad_sequence(later, True, torch.inf) if later else torch.empty(0, 0)
        sums = [part.cumsum(0) for part in of_ramps[ramps].split(n_ramps.tolist())]
        self.table, offsets = _under_zeros([*of_levels[levels].split(n_levels.tolist()), *sums])
        self.level_offsets, self.ramp_offsets = offsets.split([len(n_levels), len(n_ramps)])
        for name in [name for name, value in vars(self).items() if isinstance(value, Tensor)]:
            self.register_buffer(name, vars(self).pop(name))  # so that `to` moves it

    def forward(self, table: TableTensors) -> Tensor:
        """-> [row, out]"""
        total = self._looked_up(table) + self.bias if len(self.table) else self.bias
        if self.repeats:
            total = torch.addmm(total, self.repeats(table), self.of_repeats)
        if not len(self.weight):
            return total
        return torch.addmm(total, self.multiplied.unscaled(table), self.weight)

    def _looked_up(self, table: TableTensors) -> Tensor:
        levels = table.codes.index_select(1, self.categories) + self.level_offsets
        numbers = table.numbers.nan_to_num(0.0).index_select(1, self.numbers)
        passed = (numbers.unsqueeze(2) > self.later_starts).float().sum(2).long()  # whole ramps
        ramp, below = passed + self.first_ramps, passed + self.ramp_offsets
        risen = ((numbers - self.starts.take(ramp)) * self.slopes.take(ramp)).clamp(0, 1)
        rows = functional.embedding(torch.cat([levels, below, below + 1], dim=1), self.table)
        shares = torch.cat([torch.ones_like(levels).float(), 1 - risen, risen], dim=1)
        return (shares.unsqueeze(1) @ rows).squeeze(1)


def soften(numbers: Tensor) -> Tensor:
    """Tame a column's tails without making far values look alike."""
    return SOFTENING * torch.asinh(numbers / SOFTENING)


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """Each is [row, feature]. If one is [member, row, feature], every member gets the others."""
    if members := [len(part) for part in parts if part.ndim == 3]:
        parts = [x if x.ndim == 3 else x.unsqueeze(0).repeat(members[0], 1, 1) for x in parts]
    return torch.cat(list(parts), dim=parts[0].ndim - 1)


def _knots(column: Floats, bins: int) -> Floats:
    """Half follow the rows and half the distinct values, so a mostly-zero column keeps some.

    They go into the model file, so none is one row's own value.
    """
    if bins < 2:
        return column[:1]
    values = microaggregated(column).round(4)  # rounding bounds the slopes
    knots = np.unique(values)
    if len(knots) > bins + 1:
        shares = np.linspace(0, 1, bins + 1)
        by_rows = np.quantile(values, shares[::2], method="nearest")
        knots = np.union1d(by_rows, np.quantile(knots, shares[1::2], method="nearest"))
    return knots if len(knots) > 2 else column[:1]  # a lone ramp would repeat the number itself


def _worth_a_lookup(columns: Tensor, fewest: int) -> Tensor:
    """[feature] whether its column is among those for which a lookup pays most."""
    sizes = columns.bincount()
    sizes[sizes.argsort(descending=True, stable=True)[_MOST_LOOKUPS:]] = 0
    return sizes[columns] >= fewest


def _under_zeros(parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The parts end to end, each under a row of zeros, and the positions of those rows."""
    sizes = torch.tensor([len(part) + 1 for part in parts], dtype=torch.int64)
    padded = [functional.pad(part, (0, 0, 1, 0)) for part in parts]
    return torch.cat(padded or [torch.empty(0)]).float(), sizes.cumsum(0) - sizes
