"""Effects that hold by construction: monotone columns, and an exposure.

The network does not see these columns. From the others it gives its usual outputs, and an offset b
and a gain g for each of a few units. With r the ramps of the monotone columns,

    location = the network's location + sum_k softplus(g_k) a_k(r @ |W_k| + b_k),

where a_k is relu(z) or -relu(-z) (Runje and Shankaranarayana, 2023). So it is monotone whatever the
weights are, and in every draw, exit and member. The path from a monotone column is made of sums,
products and clamps alone, whose rounding keeps the order too.
"""

from typing import final

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor, nn
from torch.nn import functional

from dubito.anonymity import microaggregated
from dubito.architecture import Architecture
from dubito.arrays import Floats
from dubito.data.encoded import EncodedTable
from dubito.nn.embedding import soften
from dubito.nn.inputs import TableTensors
from dubito.nn.layers import float_buffer, index_buffer
from dubito.nn.likelihoods import Categorical, Histogram, Likelihood

UNITS = 8

_KNOT_LEVELS = np.r_[0, ndtr(np.linspace(-2.4, 2.4, 13)), 1]  # finest in the tails


@final
class StatedEffects(nn.Module):
    """Hides the stated columns from a network, and then puts them into its outputs."""

    def __init__(
        self,
        table: EncodedTable,
        architecture: Architecture,
        likelihood: Likelihood,
        outputs: int,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        layout, self.outputs = table.layout, outputs
        self.is_free = nn.Buffer(torch.as_tensor(layout.is_free).float(), persistent=False)
        exposure = [] if layout.exposure is None else [layout.exposure]  # among the numbers
        self.exposure = nn.Buffer(torch.tensor(exposure).long(), persistent=False)
        columns = np.flatnonzero(layout.directions)
        knots = {int(i): _knots(table.numbers[:, i]) for i in columns}
        self.units, self.extra_outputs = None, 0
        if any(len(each) > 1 for each in knots.values()):
            members = architecture.members
            self.units = _MonotoneUnits(table, knots, likelihood, members, outputs, generator)
            self.extra_outputs = 2 * UNITS

    def masked(self, batch: TableTensors) -> TableTensors:
        """With the stated columns at 0. A gap stays a gap, so it can have an effect of its own."""
        return batch._replace(numbers=batch.numbers * self.is_free)

    def forward(self, head: Tensor, batch: TableTensors, parts: int) -> Tensor:
        """[member, depth, draw, row, output and extra] -> [member, depth, draw, row, output]

        The batch is in as many `parts` as there are members, or in one that they share.
        """
        outputs, numbers = head.narrow(4, 0, self.outputs), batch.numbers.nan_to_num(0.0)
        if self.units is not None:
            offsets, gains = (head.narrow(4, self.outputs + i, UNITS) for i in (0, UNITS))
            outputs = outputs + self.units(numbers, offsets, gains, parts)
        if not len(self.exposure):
            return outputs
        # It takes the place of the second output, where the likelihood looks for it.
        location, others = outputs.narrow(4, 0, 1), outputs.narrow(4, 2, self.outputs - 2)
        exposure = numbers.index_select(1, self.exposure).reshape(parts, 1, 1, -1, 1)
        return torch.cat([location, exposure * torch.ones_like(location), others], dim=4)


@final
class _MonotoneUnits(nn.Module):
    """A ramp rises from 0 to 1 between two knots, so past the outermost knots nothing changes."""

    def __init__(
        self,
        table: EncodedTable,
        knots: dict[int, Floats],
        likelihood: Likelihood,
        members: int,
        outputs: int,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        counts = [len(each) - 1 for each in knots.values()]
        columns = np.repeat([*knots], counts)
        starts = np.concatenate([each[:-1] for each in knots.values()])
        stops = np.concatenate([each[1:] for each in knots.values()])
        risen = (np.nan_to_num(table.numbers[:, columns]) - starts) / (stops - starts)
        lengths = soften(torch.as_tensor(stops)) - soften(torch.as_tensor(starts))
        self.columns = index_buffer(columns)  # [ramp] among the numbers
        self.owners = index_buffer(np.repeat(np.arange(len(knots)), counts))  # among the `knots`
        self.starts = float_buffer(starts)
        self.steepness = float_buffer(1 / (stops - starts))
        self.centres = float_buffer(risen.clip(0, 1).mean(axis=0))
        self.lengths = nn.Buffer(lengths.float()[:, None])  # [ramp, 1]
        self.directions = float_buffer(np.array(table.layout.directions)[columns, None])
        self.bends = float_buffer((-1) ** np.arange(UNITS))  # [unit] 1 if convex, -1 if concave

        # The first logit is that of the first label. The noise may follow a monotone column only
        # where the mean does not depend on it.
        is_first = np.arange(outputs) == 0
        sign = -1 if isinstance(likelihood, Categorical) else 1
        has_own_noise = not isinstance(likelihood, Categorical | Histogram)
        self.to_location = float_buffer(sign * is_first / UNITS**0.5)  # [output]
        self.to_others = float_buffer(has_own_noise * ~is_first / UNITS**0.5)

        noise = torch.randn(members, len(knots), UNITS, generator=generator)
        self.slopes = nn.Parameter(0.3 * noise.abs() / len(knots) ** 0.5)
        self.weight = nn.Parameter(torch.zeros(members, len(columns), UNITS))
        self.others = nn.Parameter(torch.zeros(members, 1, 1, UNITS, outputs))

    def forward(self, numbers: Tensor, offsets: Tensor, gains: Tensor, parts: int) -> Tensor:
        """[row, number] and [member, depth, draw, row, unit] -> what they add to the outputs."""
        risen = ((numbers.index_select(1, self.columns) - self.starts) * self.steepness).clamp(0, 1)
        ramps = (risen - self.centres).reshape(parts, 1, 1, -1, len(self.centres))
        # A column has one slope, from which each ramp departs only as far as that pays.
        rises = self.slopes[:, self.owners] * self.lengths + self.weight * self.lengths.sqrt()
        z = ramps @ (self.directions * rises.abs())[:, None, None] + offsets
        units = functional.softplus(gains) * (self.bends * functional.relu(self.bends * z))
        return units @ (self.to_location + self.to_others * self.others)


def _knots(column: Floats) -> Floats:
    """They go into the model file, so none is one row's own value. Rounding bounds the slopes."""
    values = np.unique(microaggregated(np.nan_to_num(column)).round(4))
    return np.unique(np.quantile(values, _KNOT_LEVELS, method="nearest")) if len(values) else values
